"""A consumer of a stream that checks every row against the protocol, and keeps a mirror of the tables."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import psycopg
from psycopg.types.json import Jsonb, set_json_loads

from .database import Session

MARKERS = {"SNAPSHOT_BEGIN", "SNAPSHOT_END", "SCHEMA"}


def create_stream(session: Session, *tables: str, name: str = "s", **options: Any) -> None:
    session.execute("SELECT trickle.create_stream(%s, %s::regclass[], %s)", (name, list(tables), Jsonb(options)))


def shown_of_stream(session: Session, column: str) -> Any:
    return session.value(f"SELECT {column} FROM trickle.streams WHERE stream = 's'")


def exact_json(text: str | bytes) -> Any:
    return json.loads(text, parse_float=Decimal)


def frozen(row: Any) -> str:
    return json.dumps(row, sort_keys=True, default=str)


class Mirror:
    """Each table as a multiset of whole rows, so that a change that is missed, repeated or out of order fails."""

    def __init__(self) -> None:
        self.tables: dict[str, Counter[str]] = defaultdict(Counter)
        # Their rows have changed unseen, so until the next snapshot a change may be of a row that is not here.
        self.stale: set[str] = set()

    def apply(self, change: Any) -> None:
        if change.op == "SNAPSHOT_BEGIN":
            self.tables.clear()
            self.stale.clear()
        if change.op == "SCHEMA" and change.new["rows_changed"]:
            self.stale.add(change.relation)
        if change.op in MARKERS:
            return
        rows = self.tables[change.relation]
        if change.op == "TRUNCATE":
            rows.clear()
        if change.old is not None:
            assert rows[frozen(change.old)] > 0 or change.relation in self.stale, f"{change} is of a missing row"
            rows[frozen(change.old)] -= 1
        if change.new is not None:
            rows[frozen(change.new)] += 1

    def check(self, session: Session, *tables: str) -> None:
        for table in tables:
            rows = session.rows(f"SELECT to_jsonb(t)::text FROM {table} t")
            name = table if "." in table else f"public.{table}"
            assert +self.tables[name] == Counter(frozen(exact_json(row)) for (row,) in rows)


class Group:
    def __init__(self, session: Session, name: str = "g", stream: str = "s") -> None:
        self.session, self.name, self.stream = session, name, stream
        self.token: int | None = None
        self.mirror = Mirror()

    @classmethod
    def create(
        cls,
        session: Session,
        start: str = "LATEST",
        name: str = "g",
        stream: str = "s",
        holder: str | None = "me",
        **options: Any,
    ) -> "Group":
        group = cls(session, name, stream)
        group.call("create_group", start, Jsonb(options))
        if holder:
            group.lease(holder)
        return group

    def call(self, function: str, *arguments: Any) -> Any:
        places = ", %s" * len(arguments)
        return self.session.value(f"SELECT trickle.{function}(%s, %s{places})", (self.stream, self.name, *arguments))

    def lease(self, holder: str = "me", ttl: str = "1h", *last_change_id: str) -> int | None:
        self.token = self.call("acquire_lease", holder, ttl, *last_change_id)
        return self.token

    def read(self, max_rows: int = 1000, after: Any = None) -> list[Any]:
        """One page, after the row given. The columns are attributes."""
        cursor = self.session.cursor(row_factory=psycopg.rows.namedtuple_row)
        set_json_loads(exact_json, cursor)
        place = (after.stream_position, after.ordinal) if after else (None, None)
        call = "SELECT * FROM trickle.read_stream(%s, %s, %s, %s, %s, %s)"
        return cursor.execute(call, (self.stream, self.name, self.token, max_rows, *place)).fetchall()

    def ack(self, position: int) -> None:
        self.call("ack_stream", self.token, position)

    def read_all(self, max_rows: int = 1000) -> list[Any]:
        """All that is not acknowledged, or as much as comes before a marker that may pause the group."""
        rows: list[Any] = []
        while page := self.read(max_rows, rows[-1] if rows else None):
            rows += page
            if rows[-1].op == "SCHEMA" and rows[-1].is_last and self.shown("status") != "ACTIVE":
                break
        check_history(rows)
        return rows

    def take(self, max_rows: int = 1000) -> list[Any]:
        """The same, acknowledged."""
        rows = self.read_all(max_rows)
        if rows:
            self.ack(rows[-1].stream_position)
        return rows

    def follow(self, *tables: str, max_rows: int = 1000) -> list[Any]:
        """The same, applied to the mirror, which must then equal these tables."""
        rows = self.take(max_rows)
        for row in rows:
            self.mirror.apply(row)
        self.mirror.check(self.session, *tables)
        return rows

    def alter(self, status: str | None = None, **options: Any) -> None:
        self.call("alter_group", status, Jsonb(options) if options else None)

    def reset(self, start: str, *at: str) -> None:
        self.call("reset_group", start, self.name, *at)
        self.lease()

    def shown(self, column: str) -> Any:
        """A column of its row in trickle.groups."""
        query = f"SELECT {column} FROM trickle.groups WHERE stream = %s AND group_name = %s"
        return self.session.value(query, (self.stream, self.name))


def hold_shares(session: Session, holders: Sequence[str], name: str = "g") -> list[Group]:
    """Has each take a lease, and renew it until the shares have settled."""
    groups = [Group(session, name) for _ in holders]
    while [group.token for group in groups] != [group.lease(holder) for group, holder in zip(groups, holders)]:
        pass
    return groups


def check_history(rows: list[Any]) -> None:
    """Transactions are whole, each at one position, and in order; so are their changes; no id comes twice."""
    for row, following in zip(rows, [*rows[1:], None]):
        if row.is_last:
            assert following is None or following.stream_position > row.stream_position, (row, following)
        else:
            assert following is not None, f"the transaction of {row} has no end"
            assert following[:2] == row[:2] and following.xid == row.xid and following.ordinal > row.ordinal
    ends = [row for row in rows if row.is_last and row.xid is not None]
    assert len({row.xid for row in ends}) == len(ends)
    stamps = [tuple(int(half, 16) for half in row.commit_lsn.split("/")) for row in ends]
    assert stamps == sorted(set(stamps))
    assert len({row.change_id for row in rows}) == len(rows)


def brief(rows: list[Any]) -> list[str]:
    """Each change as its operation and the id in its key, with a full stop at the end of a transaction."""
    return [f"{row.op}{' ' + str(row.key['id']) if row.key else ''}{'.' * row.is_last}" for row in rows]
