"""What `make demo` runs beside its cluster."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import psycopg

from . import ROOT
from .database import Database
from .services import LOOPBACK


@contextmanager
def leaderboard_site(make_token: Callable[[], str]) -> Iterator[str]:
    """Serves the example's files and its tokens, as an application would. Yields its origin."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path != "/token":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(make_token().encode())

        def log_message(self, *_: Any) -> None:
            pass

    handler = partial(Handler, directory=str(ROOT / "examples/leaderboard"))
    with ThreadingHTTPServer((LOOPBACK, 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def shoppers(database: Database) -> Iterator[None]:
    """A few keen customers go on ordering."""
    closing_time = threading.Event()

    def shop() -> None:
        with database.connect() as session:
            while not closing_time.wait(0.25):
                # The user may be doing anything to the table.
                with suppress(psycopg.Error):
                    order = (random.randint(101, 116), random.randint(20, 400))
                    session.execute("INSERT INTO orders (customer_id, amount) VALUES (%s, %s)", order)

    threading.Thread(target=shop, daemon=True).start()
    try:
        yield
    finally:
        closing_time.set()
