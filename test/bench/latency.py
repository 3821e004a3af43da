"""From sending a one-row INSERT until a '0s' stream table shows it / that INSERT and its commit on a bare table."""

import time
from collections.abc import Iterator
from functools import partial

from support import Cluster, Session

from .measure import Figure, check_contents, interleave, ratio, timed

QUERY = "SELECT kind, count(*) AS events FROM watched GROUP BY kind"
# Lets the workers fall asleep, so that waking them is part of what is measured.
REST_SECONDS = 0.02
# Polling without a pause would take a core from the refresh.
POLL_SECONDS = 0.0001
PATIENCE_SECONDS = 30


def insert(session: Session, table: str) -> None:
    session.execute(f"INSERT INTO {table} (kind) VALUES (1)")


def time_bare_commit(session: Session) -> float:
    time.sleep(REST_SECONDS)
    return timed(insert, session, "bare")


def time_until_visible(session: Session) -> float:
    read = "SELECT sum(events) FROM counts"
    before = session.value(read)
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    insert(session, "watched")
    while session.value(read) == before:
        if time.perf_counter() - start > PATIENCE_SECONDS:
            raise TimeoutError("the stream table did not follow")
        time.sleep(POLL_SECONDS)
    return time.perf_counter() - start


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    session = cluster.create_database().connect()
    for table in ("bare", "watched"):
        session.execute(f"CREATE TABLE {table} (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, kind int NOT NULL)")
    session.create_stream_table("counts", QUERY, schedule="0s")
    repetitions = max(5, round(200 * scale))
    times = interleave(repetitions, partial(time_until_visible, session), partial(time_bare_commit, session))
    check_contents(session, "counts", QUERY)
    yield ratio("commit to visible", *times, at_most=50)
