"""Gives each case an empty schema, in a database that is replaced before it grows slow."""

import secrets
import time

import psycopg
from psycopg.conninfo import make_conninfo

from support import Session, invariants

CLUSTER_SETTINGS = {
    "fsync": "off",
    "full_page_writes": "off",
    "autovacuum": "off",
    "log_checkpoints": "off",
    "log_min_error_statement": "log",
    **invariants.SETTINGS,
}
SESSION_SETTINGS = "SET jit = off; SET synchronous_commit = off; SET timezone = UTC; SET statement_timeout = '60s'"
QUERIES_PER_DATABASE = 200
PATIENCE_SECONDS = 60


def connect(dsn: str) -> Session:
    """Waits for a server that is recovering from a crash."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            session = Session.connect(dsn, autocommit=True, prepare_threshold=None)
            assert isinstance(session, Session)
            return session
        except psycopg.OperationalError as error:
            is_there = "recovery" in str(error) or psycopg.pq.PGconn.ping(dsn.encode()) != psycopg.pq.Ping.NO_RESPONSE
            if time.monotonic() > deadline or not is_there:
                raise
            time.sleep(0.1)


class Server:
    """Runs inside a `with` block, and leaves nothing behind."""

    def __init__(self, dsn: str) -> None:
        self.notices: list[tuple[str, str]] = []  # each with its severity
        self._dsn = dsn
        self._database = f"fuzz_{secrets.token_hex(4)}"
        self._session: Session | None = None
        self._load = 0

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._drop_database()

    def empty_schema(self, queries: int) -> Session:
        """A session in a new schema, in which this many queries are about to run."""
        if self._session is None or self._session.closed or self._load >= QUERIES_PER_DATABASE:
            self._session = self._new_database()
        schema = f"case_{self._load}"
        self._load += queries
        self._session.execute(f"DEALLOCATE ALL; CREATE SCHEMA {schema}; SET search_path = {schema}")
        return self._session

    def _new_database(self) -> Session:
        self._drop_database()
        with connect(self._dsn) as session:
            session.execute(f"CREATE DATABASE {self._database} TEMPLATE template0 ENCODING UTF8")
        session = connect(make_conninfo(self._dsn, dbname=self._database))
        session.execute(f"CREATE EXTENSION trickle; {SESSION_SETTINGS}")
        session.add_notice_handler(
            lambda notice: self.notices.append((notice.severity_nonlocalized or "", notice.message_primary or ""))
        )
        self._load = 0
        return session

    def _drop_database(self) -> None:
        if self._session is None:
            return
        self._session.close()
        self._session = None
        with connect(make_conninfo(self._dsn, dbname=self._database)) as session:
            invariants.check_stored_state(session)
        with connect(self._dsn) as session:
            session.execute(f"DROP DATABASE IF EXISTS {self._database} WITH (FORCE)")
