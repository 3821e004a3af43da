"""Timing, checking and reporting."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from support import Cluster, Session

# Does one repetition, and returns the seconds that its timed part took.
Trial = Callable[[], float]
# Work that followed the table would show as 10; deeper indexes and colder caches account for a little over 1.
ABOUT_THE_SAME = 1.5


@dataclass
class Figure:
    label: str
    value: float
    detail: str
    at_most: float | None = None
    at_least: float | None = None
    unit: str = "x"

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least

    def __str__(self) -> str:
        bound = f"<= {self.at_most}" if self.at_most is not None else f">= {self.at_least}"
        target = "no target" if self.met is None else f"{bound}{self.unit} {'met' if self.met else 'MISSED'}"
        return f"  {self.label:<24}{self.value:8.2f}{self.unit:<4} {target:<17} {self.detail}"


def ratio(
    label: str, above: float, below: float, *, at_most: float | None = None, at_least: float | None = None
) -> Figure:
    return Figure(label, above / below, f"{above * 1000:.2f} ms / {below * 1000:.2f} ms", at_most, at_least)


def timed(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def take_turns(repetitions: int, *trials: Trial) -> list[list[float]]:
    """The times of each trial, after a round to warm up. They take turns to lead, so that drift favours none."""
    times: list[list[float]] = [[] for _ in trials]
    for lead in range(repetitions + 1):
        for turn in range(len(trials)):
            index = (lead + turn) % len(trials)
            times[index].append(trials[index]())
    return [each[1:] for each in times]


def interleave(repetitions: int, first: Trial, second: Trial) -> tuple[float, float]:
    firsts, seconds = take_turns(repetitions, first, second)
    return statistics.median(firsts), statistics.median(seconds)


def has_pg_ivm(session: Session) -> bool:
    found = bool(session.rows("SELECT FROM pg_available_extensions WHERE name = 'pg_ivm'"))
    if not found:
        print("  The server has no pg_ivm, so it is left out.")
    return found


def create_pg_ivm_view(session: Session, name: str, query: str) -> None:
    session.execute("CREATE EXTENSION IF NOT EXISTS pg_ivm")
    session.execute("SELECT pgivm.create_immv(%s, %s)", (name, query))


def twin_of(cluster: Cluster) -> Cluster:
    """For a baseline that must not share a cluster with what it is compared with."""
    return Cluster({name: value for name, value in cluster.settings.items() if name != "unix_socket_directories"})


def refresh_incrementally(session: Session, stream_table: str) -> None:
    action = session.refresh(stream_table)
    if action != "DIFFERENTIAL":
        raise AssertionError(f"{stream_table} was refreshed by {action}")


def check_contents(session: Session, stream_table: str, query: str) -> None:
    """Compares counts and sums of row hashes, which unlike EXCEPT ALL needs no sort of millions of rows."""
    digest = "SELECT count(*), sum(hashtextextended(ROW(q.*)::text, 0)) FROM ({}) q"
    if session.rows(digest.format(f"TABLE {stream_table}")) != session.rows(digest.format(query)):
        raise AssertionError(f"{stream_table} differs from its query")


@contextmanager
def advised_table(session: Session, query: str) -> Iterator[None]:
    """Inside the block there is a stream table of the query, measured, and the indexes that trickle.explain advises."""
    advice = [line for (line,) in session.rows("SELECT trickle.explain(%s)", (query,)) if "CREATE INDEX" in line]
    for number, statement in enumerate(advice):
        session.execute(statement.replace("CREATE INDEX", f"CREATE INDEX advised_{number}"))
    session.create_stream_table("measured", query)
    yield
    moment = session.value("SELECT quote_literal(data_timestamp) FROM trickle.stream_tables")
    check_contents(session, "measured", query.replace("now()", f"timestamptz {moment}"))
    session.execute("SELECT trickle.drop_stream_table('measured')")
    for number in range(len(advice)):
        session.execute(f"DROP INDEX advised_{number}")


def time_refresh_after(session: Session, change: str) -> float:
    """Makes the change, and times the refresh of the table that advised_table made."""
    session.execute(change)
    return timed(refresh_incrementally, session, "measured")
