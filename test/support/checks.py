"""What the tests assert most: a stream table equals its query, an error has its SQLSTATE, nothing is left behind."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

from .database import Row, Session
from .waiting import until

ITEMS = """
    CREATE TABLE item (id int PRIMARY KEY, kind int NOT NULL DEFAULT 0, amount int NOT NULL DEFAULT 1, note text);
    INSERT INTO item SELECT n, n % 3, n FROM generate_series(1, 9) n
"""
TOTALS = "SELECT kind, count(*) AS items, sum(amount) AS total FROM item GROUP BY kind"
VIEWS = ["stream_tables", "refresh_history", "sources", "subscriptions", "arrangements"]


class StreamTable:
    """Creates a stream table, and compares it with PostgreSQL's own answer to its query."""

    def __init__(self, session: Session, name: str, query: str, **options: Any) -> None:
        self.session, self.name, self.query = session, name, query
        self.refresh_statement = f"SELECT action FROM trickle.refresh_stream_table('{name}')"
        options = {"schedule": "manual", "refresh_mode": "DIFFERENTIAL", **options}
        session.execute(*self._call("create_stream_table", {"query": query, **options}))

    @classmethod
    def totals(cls, session: Session, **options: Any) -> "StreamTable":
        """Creates the table item too."""
        session.execute(ITEMS)
        return cls(session, "totals", TOTALS, **options)

    def _call(self, function: str, arguments: dict[str, Any]) -> tuple[str, list[Any]]:
        named = "".join(f", {name} => %s" for name in arguments)
        return f"SELECT * FROM trickle.{function}(%s{named})", [self.name, *arguments.values()]

    def alter(self, **options: Any) -> None:
        self.session.execute(*self._call("alter_stream_table", options))
        self.query = options.get("query", self.query)

    def repair(self) -> None:
        self.session.execute(*self._call("repair_stream_table", {}))

    def refresh(self, **options: Any) -> Any:
        """Returns the result row, with its columns as attributes."""
        cursor = self.session.cursor(row_factory=psycopg.rows.namedtuple_row)
        return cursor.execute(*self._call("refresh_stream_table", options)).fetchone()

    def contents(self) -> Counter[str]:
        return self.session.contents(f"TABLE {self.name}")

    def is_current(self) -> bool:
        return self.contents() == self.session.contents(self.query)

    def check(self) -> None:
        assert self.contents() == self.session.contents(self.query)

    def follow(self, action: str = "DIFFERENTIAL", **options: Any) -> Any:
        """Refreshes, and checks the path taken and the rows. A fallback to FULL would hide a lost change."""
        outcome = self.refresh(**options)
        assert outcome.action == action, outcome.reason
        self.check()
        return outcome

    def catch_up(self, seconds: float = 20) -> None:
        """Waits for the scheduler. Unlike trickle.wait_until_fresh(), it does nothing to wake it."""
        until(self.is_current, seconds)

    def shown(self, column: str) -> Any:
        """A column of its row in trickle.stream_tables."""
        return self.session.value(
            f"SELECT {column} FROM trickle.stream_tables WHERE stream_table = %s::regclass", (self.name,)
        )

    def history(self, columns: str) -> list[Row]:
        return self.session.rows(
            f"SELECT {columns} FROM trickle.refresh_history WHERE stream_table = %s::regclass ORDER BY refresh_id",
            (self.name,),
        )


@contextmanager
def raises(sqlstate: str, words: str = "") -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        assert error.sqlstate == sqlstate, str(error)
        assert words in str(error)
    else:
        raise AssertionError(f"there was no error {sqlstate}")


def retained(session: Session, source: str = "item") -> int:
    """How many changes the source's buffer holds."""
    return int(session.value("SELECT retained_changes FROM trickle.sources WHERE source = %s::regclass", (source,)))


def call_janitor(session: Session) -> None:
    """It cleans up after a FULL refresh at once, and after a small one only when its time has come."""
    session.execute("CREATE TABLE chore (n int)")
    StreamTable(session, "chores", "TABLE chore")


def buffer_of(session: Session, source: str = "item") -> str:
    query = "SELECT active_segment::regclass::text FROM trickle_store.source WHERE source = %s::regclass"
    return str(session.value(query, (source,)))


def alter_unseen(session: Session, statement: str) -> None:
    """Runs DDL that the extension would refuse, as where event triggers do not fire."""
    trigger = "ALTER EVENT TRIGGER trickle_ddl_command_start"
    session.execute(f"{trigger} DISABLE; {statement}; {trigger} ENABLE ALWAYS")


def triggers_off(table: str, action: str = "DISABLE") -> str:
    """A statement that switches the extension's triggers by name, since DISABLE TRIGGER ALL spares them."""
    return f"""DO $$ BEGIN EXECUTE 'ALTER TABLE {table} ' || (
        SELECT string_agg('{action} TRIGGER ' || quote_ident(tgname), ', ') FROM pg_trigger
        WHERE tgrelid = '{table}'::regclass AND tgname ~ '^trickle_'); END $$"""


def triggers_on(table: str) -> str:
    return triggers_off(table, "ENABLE")


def tamper(session: Session, statements: str, table: str = "totals") -> None:
    """Hides the table's triggers without touching them, for that alone would be noticed."""
    has_triggers = f"UPDATE pg_class SET relhastriggers = {{}} WHERE oid = '{table}'::regclass"
    for statement in (has_triggers.format(False), statements, has_triggers.format(True)):
        session.execute(statement)


def set_capture(session: Session, method: str, source: str = "item") -> None:
    session.execute("SELECT trickle.set_capture(%s::regclass, %s)", (source, method))


def capture_of(session: Session, source: str = "item") -> str:
    return str(session.value("SELECT capture FROM trickle.sources WHERE source = %s::regclass", (source,)))


def settings_of(session: Session) -> list[Row]:
    """Those that something has set, as they are and as RESET would leave them."""
    return session.rows("SELECT name, setting, reset_val, source FROM pg_settings WHERE source <> 'default'")


def inventory(session: Session) -> dict[str, int]:
    """The number of rows in each catalog that a stream table adds to: the server's, and the extension's."""
    own = session.rows(
        "SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname LIKE 'trickle%' AND tablename <> 'audit'"
    )
    catalogs = ["pg_class", "pg_type", "pg_trigger", "pg_rewrite", "pg_depend", "pg_constraint", "pg_event_trigger"]
    return {name: session.value(f"SELECT count(*) FROM {name}") for name in catalogs + [name for (name,) in own]}
