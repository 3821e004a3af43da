"""Live queries as an application uses them, checked against PostgreSQL's own answer."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from psycopg.rows import namedtuple_row
from psycopg.types.json import Jsonb

from .database import Session
from .waiting import until, workers_of

TICKETS = """
    CREATE TABLE ticket (
        id int PRIMARY KEY, tenant int NOT NULL, state text NOT NULL DEFAULT 'open', rank int NOT NULL DEFAULT 0,
        title text, note text
    );
    INSERT INTO ticket (id, tenant, rank, title) SELECT n, n % 3, n, 't' || n FROM generate_series(1, 18) n
"""
NEWEST = "SELECT id, rank, title FROM ticket WHERE tenant = $1 AND state = 'open' ORDER BY rank DESC, id LIMIT 4"


class LiveQuery:
    def __init__(self, session: Session, query: str, key: Sequence[str] = ("id",), name: str = "q", **options: Any):
        self.session, self.query, self.key, self.name = session, query, list(key), name
        session.execute("SELECT trickle.create_live_query(%s, %s, %s, %s)", (name, query, self.key, Jsonb(options)))

    def grant(self, role: str = "PUBLIC") -> "LiveQuery":
        self.session.execute(f"GRANT EXECUTE ON FUNCTION trickle_live.{self.name} TO {role}")
        return self

    def subscribe(self, *parameters: Any, session: Session | None = None) -> "Subscription":
        return Subscription(self, session or self.session, parameters)

    def follow(self, *parameters: Any, session: Session | None = None) -> "Subscription":
        """Subscribes, and takes the initial result."""
        subscription = self.subscribe(*parameters, session=session)
        assert subscription.kinds("20s") == ["INITIAL"]
        subscription.check()
        return subscription

    def shown(self, column: str) -> Any:
        return self.session.value(f"SELECT {column} FROM trickle.live_queries WHERE name = %s", (self.name,))

    def requeries(self) -> Counter[str]:
        """By reason, with "key" for those by key."""
        return +Counter(self.shown("full_requery_reasons || jsonb_build_object('key', key_requeries)"))


class Subscription:
    """Keeps a list of rows in step, and checks each event against it."""

    def __init__(self, query: LiveQuery, session: Session, parameters: Sequence[Any]) -> None:
        self.query, self.session, self.parameters = query, session, parameters
        self.token = session.value("SELECT trickle.live_subscribe(%s, %s)", (query.name, Jsonb(list(parameters))))
        self.sequence = 0
        self.rows: list[Any] = []

    def peek(self, wait: str = "0") -> list[Any]:
        cursor = self.session.cursor(row_factory=namedtuple_row)
        return cursor.execute("SELECT * FROM trickle.live_events(%s, %s)", (self.token, wait)).fetchall()

    def apply(self, event: Any) -> None:
        assert event.sequence == self.sequence + 1
        self.sequence, self.token = event.sequence, event.resume_token
        if event.event in ("INITIAL", "RESET"):
            assert event.is_last and event.key is None and (event.event == "RESET" or event.sequence == 1)
            self.rows = event.data
            return
        assert event.key == {name: event.data[name] for name in self.query.key}
        places = [i for i, row in enumerate(self.rows) if event.key == {name: row[name] for name in self.query.key}]
        assert len(places) == (event.event != "ADD")
        assert event.event in ("ADD", "REORDER") or places == [event.row_index]
        for place in places:
            del self.rows[place]
        if event.event != "REMOVE":
            assert 0 <= event.row_index <= len(self.rows)
            self.rows.insert(event.row_index, event.data)

    def kinds(self, wait: str = "0") -> list[str]:
        """Applies the events that there are."""
        events = self.peek(wait)
        assert not events or events[-1].is_last
        for event in events:
            self.apply(event)
        return [event.event for event in events]

    def expected(self) -> list[Any]:
        """The subscriber's own query, with literals for the parameters."""

        def literal(match: re.Match[str]) -> str:
            value = self.parameters[int(match[1]) - 1]
            text = "{" + json.dumps(value)[1:-1] + "}" if isinstance(value, list) else str(value)
            return "NULL" if value is None else "'" + text.replace("'", "''") + "'"

        sql = self.session.value("SELECT trickle.graph_sql(%s)", (re.sub(r"\$(\d+)", literal, self.query.query),))
        return [row for (row,) in self.session.rows(f"SELECT to_jsonb(own) FROM ({sql}) own")]

    def check(self) -> None:
        assert self.rows == self.expected()

    def after(self, statement: str, session: Session | None = None) -> list[str]:
        """Runs the statement, by default as the query's owner, and returns the kinds of the events that follow."""
        (session or self.query.session).execute(statement)
        kinds = self.kinds()
        # A call waits only a moment for a worker that is slow.
        self.catch_up(kinds)
        return kinds

    def catch_up(self, kinds: list[str] | None = None) -> None:
        """For what the worker finds out by the clock."""
        kinds = [] if kinds is None else kinds
        try:
            until(lambda: self.rows == self.expected() or kinds.extend(self.kinds("50ms")), 10)  # type: ignore
        except TimeoutError:
            self.check()


def live_worker(session: Session) -> int:
    return until(lambda: workers_of(session, "live"))[0]
