"""A client of live queries on a WebSocket."""

import json
from typing import Any

import websocket

from .web import Web


def sees(snapshot: str | None, xid: int) -> bool:
    _, xmax, running = (snapshot or "0:0:").split(":")
    return xid < int(xmax) and str(xid) not in running.split(",")


class Socket:
    """Keeps the rows of each query of each subscription in step."""

    def __init__(self, web: Web, arguments: str = "", **options: Any) -> None:
        url = f"{'wss://localhost' if web.tls else 'ws://127.0.0.1'}:{web.port}/live{arguments}"
        options |= {"sslopt": {"context": web.tls}} if web.tls else {}
        self.socket = websocket.create_connection(url, 30, http_no_proxy=["*"], skip_utf8_validation=True, **options)
        self.rows: dict[int, list[list[Any]]] = {}
        self.queries: dict[int, list[dict[str, Any]]] = {}

    def send(self, kind: str, number: int, **members: Any) -> None:
        self.socket.send(json.dumps({"type": kind, "id": number, **members}))

    def subscribe(self, number: int, token: str, *queries: str | dict[str, Any]) -> None:
        self.queries[number] = [{"name": query} if isinstance(query, str) else dict(query) for query in queries]
        self.rows.setdefault(number, [[] for _ in queries])
        self.send("subscribe", number, token=token, queries=self.queries[number])

    def apply(self, message: dict[str, Any]) -> None:
        for index, news in enumerate(message.get("results", [])):
            rows = self.rows[message["id"]][index]
            for event in news["events"] if news else []:
                if event["event"] in ("INITIAL", "RESET"):
                    rows[:] = event["data"]
                    continue
                rows[:] = [row for row in rows if not event["key"].items() <= row.items()]
                if event["event"] != "REMOVE":
                    rows.insert(event["row_index"], event["data"])
            if news:
                self.queries[message["id"]][index]["resume_token"] = news["resume_token"]

    def next_frame(self) -> dict[str, Any]:
        """Its message, once that has been applied. Empty for a keep-alive."""
        kind, data = self.socket.recv_data(control_frame=True)
        if kind == websocket.ABNF.OPCODE_CLOSE:
            raise EOFError("the server has closed the socket")
        message: dict[str, Any] = json.loads(data) if kind == websocket.ABNF.OPCODE_TEXT else {}
        self.apply(message)
        return message

    def message(self) -> dict[str, Any]:
        while not (message := self.next_frame()):
            pass
        return message

    def close(self) -> None:
        self.socket.close()
