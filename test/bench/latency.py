"""From sending a one-row INSERT until a '0s' stream table shows it / that INSERT and its commit on a bare table.
The same at the end of a chain of ten. Then among 1,000 such tables, each on a source of its own / alone."""

import time
from collections.abc import Iterator
from functools import partial

from support import Cluster, Session

from .measure import Figure, check_contents, interleave, ratio, timed, twin_of

QUERY = "SELECT kind, count(*) AS events FROM {} GROUP BY kind"
# Lets the workers fall asleep, so that waking them is part of what is measured.
REST_SECONDS = 0.02
# Polling without a pause would take a core from the refresh.
POLL_SECONDS = 0.0001
PATIENCE_SECONDS = 30
# The scheduler looks at every table twice in this time.
IDLE_SECONDS = 11


def create_source(session: Session, table: str) -> None:
    session.execute(f"CREATE TABLE {table} (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, kind int NOT NULL)")


def watch(session: Session, source: str, links: int = 1) -> str:
    """Creates the source and a chain of stream tables on it, and returns the last of them."""
    create_source(session, source)
    query = QUERY.format(source)
    for link in range(links):
        session.create_stream_table(f"{source}_{link}", query, schedule="0s")
        query = f"SELECT kind, events FROM {source}_{link}"
    return f"{source}_{links - 1}"


def insert(session: Session, table: str) -> None:
    session.execute(f"INSERT INTO {table} (kind) VALUES (1)")


def time_bare_commit(session: Session) -> float:
    time.sleep(REST_SECONDS)
    return timed(insert, session, "bare")


def time_until_visible(session: Session, source: str, stream_table: str, reader: Session | None = None) -> float:
    read = partial((reader or session).value, f"SELECT sum(events) FROM {stream_table}")
    before = read()
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    insert(session, source)
    while read() == before:
        if time.perf_counter() - start > PATIENCE_SECONDS:
            raise TimeoutError("the stream table did not follow")
        time.sleep(POLL_SECONDS)
    return time.perf_counter() - start


def idle_wal_bytes(session: Session) -> int:
    """The least of three periods, since the server writes a record of its own some time after the last activity."""
    written = []
    for _ in range(3):
        before = session.value("SELECT pg_current_wal_insert_lsn()::text")
        time.sleep(IDLE_SECONDS)
        written.append(int(session.value("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", (before,))))
    return min(written)


def among_many(cluster: Cluster, tables: int, repetitions: int) -> Iterator[Figure]:
    with twin_of(cluster) as other:
        crowded, alone = (each.create_database().connect() for each in (other, cluster))
        for number in range(tables - 1):
            watch(crowded, f"quiet{number}")
        trials = [partial(time_until_visible, each, "busy", watch(each, "busy")) for each in (crowded, alone)]
        crowded.execute("VACUUM ANALYZE")
        yield ratio(f"among {tables} tables", *interleave(repetitions, *trials), at_most=2)
        check_contents(crowded, "busy_0", QUERY.format("busy"))
        yield Figure("their WAL when idle", idle_wal_bytes(crowded), f"in {IDLE_SECONDS} s", at_most=0, unit=" B")


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    session = cluster.create_database().connect()
    create_source(session, "bare")
    repetitions = max(5, round(200 * scale))
    for label, source, links, target in (("commit to visible", "watched", 1, 15), ("chain of ten", "chained", 10, 80)):
        last = watch(session, source, links)
        visible = partial(time_until_visible, session, source, last)
        times = interleave(repetitions, visible, partial(time_bare_commit, session))
        check_contents(session, last, QUERY.format(source))
        yield ratio(label, *times, at_most=target)
    yield from among_many(cluster, round(1000 * scale), 2 * repetitions)
