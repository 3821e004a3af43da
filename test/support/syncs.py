"""Creates a sync, and compares its destination with PostgreSQL's own JSON of the source."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from psycopg.sql import SQL, Identifier, Literal
from psycopg.types.json import Jsonb

from .checks import ITEMS
from .database import Row, Session
from .destinations import Destination
from .streams import create_stream, exact_json, frozen
from .waiting import until, workers_of

CHANGES = """
    INSERT INTO item SELECT max(id) + 1, 1, 1, 'new' FROM item;
    UPDATE item SET amount = amount + 1 WHERE id % 2 = 0;
    DELETE FROM item WHERE id = (SELECT min(id) FROM item)"""
OF_USER = {"user", "password", "token", "nkey", "nkey_seed", "jwt", "cert_file", "key_file", "password_required"}
OF_USER |= {"secret", "previous_secret"}


def create_server(
    session: Session, kind: str, options: dict[str, Any], name: str = "far", role: str = "PUBLIC"
) -> None:
    def listed(is_of_user: bool) -> Any:
        pairs = [
            SQL("{} {}").format(Identifier(k), Literal(str(v)))
            for k, v in options.items()
            if (k in OF_USER) == is_of_user
        ]
        return SQL("OPTIONS ({})").format(SQL(", ").join(pairs)) if pairs else SQL("")

    session.execute(f"CREATE EXTENSION IF NOT EXISTS trickle_{kind}")
    session.execute(SQL(f"CREATE SERVER {name} FOREIGN DATA WRAPPER trickle_{kind} {{}}").format(listed(False)))
    session.execute(SQL(f"CREATE USER MAPPING FOR {role} SERVER {name} {{}}").format(listed(True)))


def prepare(session: Session, destination: Destination) -> Destination:
    """Empties it, makes it the server far, and creates the table item with the stream s."""
    destination.wipe()
    create_server(session, destination.kind, destination.options())
    session.execute(ITEMS)
    create_stream(session, "item")
    return destination


def with_field(checkpoint: str, name: str, change: int) -> str:
    """Adds to one of its numbers."""
    return re.sub(rf"(?<={name}=)\d+", lambda number: str(int(number[0]) + change), checkpoint)


class Sync:
    def __init__(self, session: Session, destination: Destination, name: str = "out") -> None:
        self.session, self.destination, self.name = session, destination, name

    def create(self, stream: str = "s", server: str = "far", **options: Any) -> "Sync":
        self.session.execute("SELECT trickle.create_sync(%s, %s, %s, %s)", (self.name, stream, server, Jsonb(options)))
        return self

    def alter(self, status: str | None = None, **options: Any) -> None:
        self.session.execute("SELECT trickle.alter_sync(%s, %s, %s)", (self.name, Jsonb(options), status))

    def pause(self) -> None:
        """Returns once no batch is on its way."""
        self.alter("PAUSED")
        until(lambda: not self.workers())

    def rebuild(self, **options: Any) -> None:
        self.session.execute("SELECT trickle.rebuild_sync(%s, %s)", (self.name, Jsonb(options)))

    def resolve(self, change_id: str, action: str) -> None:
        self.session.execute("SELECT trickle.resolve_poison(%s, %s, %s)", (self.name, change_id, action))

    def reconcile(self, repair: bool = False) -> list[Row]:
        return self.session.rows(
            "SELECT key, problem FROM trickle.reconcile_sync(%s, %s) ORDER BY key", (self.name, repair)
        )

    def shown(self, columns: str) -> Any:
        """A column of its row in trickle.syncs, or several."""
        (row,) = self.session.rows(f"SELECT {columns} FROM trickle.syncs WHERE name = %s", (self.name,))
        return row if len(row) > 1 else row[0]

    def reseeds(self) -> tuple[int, str | None]:
        ((count, reason),) = self.session.rows(
            "SELECT reseed_count, reseed_reason FROM trickle.subscriptions WHERE consumer = %s", (self.name,)
        )
        return count, reason

    def quarantined(self, columns: str = "change_id") -> list[Row]:
        return self.session.rows(f"SELECT {columns} FROM trickle.quarantine ORDER BY stream_position, change_id")

    def workers(self) -> list[int]:
        return workers_of(self.session, "sync")

    def wait_for(self, condition: str, seconds: float = 30) -> None:
        with suppress(TimeoutError):
            until(lambda: bool(self.shown(condition)), seconds)
            return
        raise AssertionError(
            f"not {condition}: {self.shown('status, reason, rebuild_status, rebuild_reason, last_error')}"
        )

    def wait_for_status(self, status: str) -> None:
        self.wait_for(f"status = '{status}'")

    def wait_for_refusal(self, why: str = "is not empty") -> None:
        """Of the sync or of its rebuild."""
        said = "concat(reason, rebuild_reason)"
        self.wait_for(f"{said} ~ 'on_existing' AND concat({said}, last_error) ~ '{why}'")

    def drop(self, confirm: str | None = None) -> None:
        self.session.execute("SELECT trickle.drop_sync(%s, confirm => %s)", (self.name, confirm))

    def contents(self, target: str = "item") -> Counter[str]:
        return Counter(map(frozen, self.destination.rows(target, self.name)))

    def expected(self, query: str) -> Counter[str]:
        return Counter(
            frozen(exact_json(row)) for (row,) in self.session.rows(f"SELECT to_jsonb(q.*)::text FROM ({query}) q")
        )

    def catch_up(self, query: str = "TABLE item", target: str = "item", seconds: float = 30) -> None:
        """Waits until the target has the query's rows, and the sync has nothing left to do."""
        wanted = self.expected(query)
        is_idle = "status = 'ACTIVE' AND queued_transactions = 0 AND rebuild_status IS NULL"
        with suppress(TimeoutError):
            until(lambda: self.shown(is_idle) and self.contents(target) == wanted, seconds)
            return
        self.wait_for(is_idle, 0)
        assert self.contents(target) == wanted
