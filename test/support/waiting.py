"""Puts concurrent sessions in a known order, without sleeping for luck."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import psycopg

from .database import Database, Session

T = TypeVar("T")


def until(condition: Callable[[], T], seconds: float = 20) -> T:
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was still {result!r} after {seconds} s")
        time.sleep(0.005)
    return result


class Pending:
    """A statement that runs while the test goes on."""

    def __init__(self, session: Session, statement: str) -> None:
        self.session = session
        self.pid = session.info.backend_pid
        session.pgconn.send_query(statement.encode())

    def is_done(self) -> bool:
        self.session.pgconn.consume_input()
        return not self.session.pgconn.is_busy()

    def wait_until_blocked(self, observer: Session) -> "Pending":
        until(lambda: self.is_done() or observer.value("SELECT pg_blocking_pids(%s)", (self.pid,)))
        assert not self.is_done(), f"the statement did not wait, and gave {self.finish()!r}"
        return self

    def finish(self) -> str | None:
        """Returns the first value of the result as text, or raises the statement's error."""
        until(self.is_done)
        result, *_ = iter(self.session.pgconn.get_result, None)
        if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
        value = result.get_value(0, 0) if result.ntuples else None
        return None if value is None else value.decode()


class WaitPoint:
    """Inside a `with` block, backends of the database stop at this named point of the extension's code."""

    def __init__(self, database: Database, name: str) -> None:
        self.database = database
        self.name = name

    def __enter__(self) -> "WaitPoint":
        self.holder = self.database.connect()
        self.holder.execute("SELECT pg_advisory_lock(hashtext('trickle'), hashtext(%s))", (self.name,))
        return self

    def __exit__(self, *_: object) -> None:
        self.holder.close()

    def stopped(self) -> list[int]:
        """The process ids of the backends that are waiting here."""
        waiting = "SELECT pid FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))"
        return [pid for (pid,) in self.holder.rows(waiting)]

    def let_one_pass(self) -> None:
        """Returns when the backend that is waiting here has come round to here again."""
        successor = self.database.connect()
        claim = Pending(successor, f"SELECT pg_advisory_lock(hashtext('trickle'), hashtext('{self.name}'))")
        claim.wait_until_blocked(self.holder)
        self.holder.close()
        self.holder = successor
        claim.finish()
        until(self.stopped)


@contextmanager
def stopped_at(database: Database, point: str, statement: str) -> Iterator[Pending]:
    """Runs the statement in a new session as far as the wait point, and to its end after the block."""
    with WaitPoint(database, point) as stop:
        pending = Pending(database.connect(), statement).wait_until_blocked(stop.holder)
        yield pending
    pending.finish()


def workers_of(session: Session, task: str) -> list[int]:
    """The process ids of the workers that have this database's tasks of that name."""
    return [
        pid for (pid,) in session.rows("SELECT pid FROM trickle.tasks WHERE task = %s AND pid IS NOT NULL", (task,))
    ]


def has_task(session: Session, task: str) -> bool:
    return bool(session.rows("SELECT FROM trickle.tasks WHERE task = %s", (task,)))


def impatient(database: Database) -> Session:
    """A session that passes every wait point, and fails rather than wait for a lock."""
    return database.connect(options="-c trickle.wait_points=off -c lock_timeout=1s")
