"""Just enough of a client for NATS, which Debian has none of for Python, and for OpenSearch."""

import base64
import http.client
import json
import socket
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from .services import LOOPBACK
from .streams import exact_json


def nats_requests(port: int, requests: Sequence[tuple[str, str]]) -> list[Any]:
    """Sends each subject its body, and returns the answers in their order."""
    with socket.create_connection((LOOPBACK, port), timeout=20) as server, server.makefile("rb") as replies:
        lines = ['CONNECT {"verbose": false}', "SUB reply.* 1"]
        lines += [
            f"PUB {subject} reply.{i} {len(body.encode())}\r\n{body}" for i, (subject, body) in enumerate(requests)
        ]
        server.sendall("\r\n".join([*lines, ""]).encode())
        answers: dict[int, Any] = {}
        while len(answers) < len(requests):
            if (head := replies.readline().split())[0] == b"MSG":
                answers[int(head[1].split(b".")[1])] = json.loads(replies.read(int(head[-1]) + 2))
        return [answers[i] for i in range(len(requests))]


def jetstream(port: int, call: str, **body: object) -> Any:
    return nats_requests(port, [(f"$JS.API.{call}", json.dumps(body) if body else "")])[0]


def stored_messages(port: int, stream: str, sequences: range) -> list[dict[str, Any]]:
    """Each has its subject, and its headers and data as text."""
    messages = []
    for start in range(0, len(sequences), 500):
        asked = [(f"$JS.API.STREAM.MSG.GET.{stream}", json.dumps({"seq": n})) for n in sequences[start:][:500]]
        messages += [answer["message"] for answer in nats_requests(port, asked)]
    return [{**m, **{part: base64.b64decode(m.get(part, "")).decode() for part in ("hdrs", "data")}} for m in messages]


def http_json(port: int, method: str, path: str, body: object = None) -> Any:
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=60)) as server:
        text = None if body is None else json.dumps(body)
        server.request(method, path, text, {"Content-Type": "application/json"})
        return exact_json(server.getresponse().read())
