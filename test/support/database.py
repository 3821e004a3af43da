"""A database of a throwaway cluster, and connections to it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import psycopg

Row = tuple[Any, ...]


class Session(psycopg.Connection[Row]):
    """A psycopg connection with shorthands."""

    def rows(self, query: str, params: Sequence[Any] | None = None) -> list[Row]:
        return self.execute(query, params).fetchall()

    def value(self, query: str, params: Sequence[Any] | None = None) -> Any:
        ((value,),) = self.rows(query, params)
        return value

    def contents(self, query: str) -> Counter[str]:
        """The query's rows as a multiset of text, which needs no equality operator and tells 1.0 from 1.00."""
        return Counter(text for (text,) in self.rows(f"SELECT ROW(q.*)::text FROM ({query}) q"))

    def create_stream_table(self, name: str, query: str, schedule: str = "manual", mode: str = "DIFFERENTIAL") -> None:
        self.execute("SELECT trickle.create_stream_table(%s, %s, %s, %s)", (name, query, schedule, mode))

    def refresh(self, stream_table: str) -> str:
        """Refreshes the table and returns the action taken."""
        return str(self.value("SELECT action FROM trickle.refresh_stream_table(%s::regclass)", (stream_table,)))


@dataclass
class Database:
    name: str
    dsn: str
    sessions: list[Session] = field(default_factory=list)

    def connect(self, **options: Any) -> Session:
        """Opens a session in autocommit mode, which close() ends if the caller has not."""
        # Without automatic PREPARE a statement behaves the same however often it has been run.
        options = {"autocommit": True, "prepare_threshold": None, **options}
        session = Session.connect(self.dsn, **options)
        assert isinstance(session, Session)
        self.sessions.append(session)
        return session

    def close(self) -> None:
        while self.sessions:
            self.sessions.pop().close()
