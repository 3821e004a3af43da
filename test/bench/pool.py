"""At the default max_worker_processes. First 100 databases, each with a '1s' table that is written to all the time:
how old is the oldest write that a table lacks? Then one role's '0s' table beside another's six that take 3 s each."""

import time
from collections.abc import Iterator

from support import Cluster, Session

from .latency import QUERY, create_source, time_until_visible, watch
from .measure import Figure, check_contents

SETTINGS = {"max_connections": 200}
SECONDS = 30
SLOW = """
    CREATE ROLE slow; GRANT CREATE ON SCHEMA public TO slow; SET ROLE slow;
    CREATE TABLE heavy (n int);
    CREATE FUNCTION crawl(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(3); RETURN n; END'
"""


def staleness(session: Session, written_at: list[float]) -> float:
    shown: int = session.value("SELECT coalesce(sum(events), 0)::int FROM counted")
    return time.monotonic() - written_at[shown] if shown < len(written_at) else 0


def many_databases(cluster: Cluster, count: int) -> Iterator[Figure]:
    sessions = [cluster.create_database().connect() for _ in range(count)]
    for session in sessions:
        create_source(session, "event")
        session.create_stream_table("counted", QUERY.format("event"), schedule="1s")
    writes: list[list[float]] = [[] for _ in sessions]
    seen = []
    for _ in range(2 * SECONDS):
        for session, written_at in zip(sessions, writes):
            seen.append(staleness(session, written_at))
            session.execute("INSERT INTO event (kind) VALUES (1)")
            written_at.append(time.monotonic())
        time.sleep(0.5)
    for session in sessions:
        session.execute("SELECT trickle.wait_until_fresh('counted')")
        check_contents(session, "counted", QUERY.format("event"))
    yield Figure(f"{count} databases", max(seen), f"the worst of {len(seen)} looks", at_most=5, unit=" s")


def beside_slow_tables(cluster: Cluster) -> Iterator[Figure]:
    database = cluster.create_database()
    session, hog = database.connect(), database.connect()
    fast = watch(session, "busy")
    hog.execute(SLOW)
    for number in range(6):
        hog.create_stream_table(f"slow{number}", "SELECT crawl(n) FROM heavy", schedule="0s")
    waits = []
    for _ in range(3):
        hog.execute("INSERT INTO heavy VALUES (1)")
        end = time.monotonic() + SECONDS / 3
        while time.monotonic() < end:
            waits.append(time_until_visible(session, "busy", fast))
    check_contents(session, fast, QUERY.format("busy"))
    yield Figure("beside slow tables", max(waits), f"the worst of {len(waits)} writes", at_most=1, unit=" s")


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    yield from beside_slow_tables(cluster)
    yield from many_databases(cluster, max(2, round(100 * scale)))
