"""A client of a test cluster's own HTTP server."""

import http.client
import json
import socket
import ssl
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote, urlencode

from psycopg.types.json import Jsonb

from .database import Session
from .services import LOOPBACK
from .waiting import until


def access_token(session: Session, role: str = "trickle_viewer", ttl: str = "1h", **scope: Any) -> str:
    return str(session.value("SELECT trickle.create_access_token(%s, %s, %s)", (role, ttl, Jsonb(scope))))


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self) -> Any:
        return json.loads(self.text)


class EventStream:
    def __init__(self, connection: http.client.HTTPConnection) -> None:
        self.connection, self.socket = connection, connection.sock
        self.response = connection.getresponse()
        self.status = self.response.status

    def message(self) -> dict[str, str]:
        """Its fields, with a comment under "". Empty once the stream has ended."""
        fields = {}
        while line := self.response.readline().decode().rstrip("\n"):
            name, _, value = line.partition(":")
            fields[name] = value[1:]
        return fields

    def event(self) -> Any:
        """The next one, like a row of live_events()."""
        while "data" not in (fields := self.message()):
            if not fields:
                raise EOFError("the stream has ended")
        data = json.loads(fields["data"])
        assert data.get("event", "FAILED") == fields["event"]
        return SimpleNamespace(**{**data, "event": fields["event"], "resume_token": fields.get("id")})

    def close(self) -> None:
        self.response.close()
        self.connection.close()


class Web:
    def __init__(self, port: Any, tls: ssl.SSLContext | None = None) -> None:
        self.port, self.tls = int(port), tls
        self.url = f"http://{LOOPBACK}:{port}"

    def is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def wait_until_listening(self) -> "Web":
        until(self.is_listening)
        return self

    def socket(self) -> socket.socket:
        return socket.create_connection((LOOPBACK, self.port), timeout=30)

    def send(self, method: str, path: str, token: str | None, body: Any = None, **headers: str) -> Any:
        """Header names have _ for -."""
        connection = (
            http.client.HTTPSConnection("localhost", self.port, timeout=30, context=self.tls)
            if self.tls
            else http.client.HTTPConnection(LOOPBACK, self.port, timeout=30)
        )
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, body, {**headers, **({"Authorization": f"Bearer {token}"} if token else {})})
        return connection

    def answer(self, connection: http.client.HTTPConnection) -> Answer:
        try:
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def get(self, path: str, token: str | None = None, **headers: str) -> Answer:
        return self.answer(self.send("GET", path, token, **headers))

    def act(self, token: str, kind: str, action: str, **members: str) -> Answer:
        return self.answer(
            self.send("POST", "/api/action", token, json.dumps({"kind": kind, "action": action, **members}))
        )

    def follow(self, name: str, token: str, parameters: list[Any] | None = None, **headers: str) -> EventStream:
        arguments = {"access_token": token, **({} if parameters is None else {"parameters": json.dumps(parameters)})}
        return EventStream(self.send("GET", f"/live/{quote(name)}?{urlencode(arguments)}", None, **headers))
