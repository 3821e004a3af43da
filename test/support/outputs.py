"""A coordinator's side of graph refreshes and output deltas."""

from collections import Counter
from typing import Any

import psycopg

from .database import Session


def call(session: Session, function: str, *arguments: Any) -> list[Any]:
    """The rows that one of the extension's functions returns, with their columns as attributes."""
    cursor = session.cursor(row_factory=psycopg.rows.namedtuple_row)
    marks = ", ".join("%s::regclass[]" if isinstance(value, list) else "%s" for value in arguments)
    return cursor.execute(f"SELECT * FROM trickle.{function}({marks})", arguments).fetchall()


def digest_of(session: Session, table: str) -> bytes:
    return bytes(call(session, "stream_table_contract", table)[0].contract_digest)


def refresh_graph(session: Session, *roots: str, full_policy: str = "ALLOW") -> Any:
    digest = call(session, "graph_contract", list(roots))[0].graph_digest
    return call(session, "refresh_graph_strict", list(roots), digest, full_policy)[0]


class Consumer:
    """Keeps a copy of a table from its output deltas."""

    def __init__(self, session: Session, table: str, name: str = "copy", start: str = "RESNAPSHOT_REQUIRED") -> None:
        self.session, self.table = session, table
        (self.registration,) = call(
            session, "register_output_delta_consumer", table, name, digest_of(session, table), start
        )
        self.id, self.relation = self.registration.consumer_id, self.registration.delta_relation
        self.copy: Counter[str] = Counter()

    def call(self, function: str, *arguments: Any) -> list[Any]:
        return call(self.session, function, self.id, *arguments)

    def status(self) -> Any:
        return next(row for row in call(self.session, "output_delta_consumer_status") if row.consumer_id == self.id)

    def batches(self) -> list[Any]:
        return self.call("output_delta_batches")

    def resnapshot(self) -> "Consumer":
        with self.session.transaction():
            (begun,) = self.call("begin_output_delta_resnapshot")
            self.copy = self.session.contents(f"TABLE {self.table}")
            self.call("ack_output_delta_resnapshot", begun.resnapshot_token)
        return self

    def apply(self, batch: Any) -> None:
        names = [column.name for column in self.session.execute(f"TABLE {self.table} LIMIT 0").description or []]
        row = ", ".join('"' + name.replace('"', '""') + '"' for name in names)
        changes = self.session.rows(
            f"""SELECT _ordinal, _action, ROW({row})::text FROM {self.relation}
                WHERE _batch_token = {batch.batch_token} ORDER BY _ordinal"""
        )
        assert [ordinal for ordinal, _, _ in changes] == list(range(1, batch.row_count + 1))
        for _, action, text in changes:
            self.copy[text] += 1 if action == "INSERT" else -1
            assert self.copy[text] >= 0, f"{text} is deleted, but the copy does not have it"
        self.copy = +self.copy

    def catch_up(self) -> list[str]:
        """Returns the modes of the batches that it took."""
        batches = self.batches()
        if all(batch.mode == "EXACT" for batch in batches):
            for batch in batches:
                self.apply(batch)
                self.call("ack_output_delta", batch.batch_token)
        else:
            self.resnapshot()
        assert self.copy == self.session.contents(f"TABLE {self.table}")
        return [batch.mode for batch in batches]
