"""pgbench's TPC-B with WAL capture on accounts, tellers and branches / without, and the decoder's lag at full rate."""

import time
from collections.abc import Iterator

from support import Cluster, Database, Session
from support.checks import set_capture
from support.waiting import until

from .measure import Figure, check_contents, interleave, ratio, refresh_incrementally, timed, twin_of
from .tpcb import QUERIES, pgbench, time_transaction

SETTINGS = {"wal_level": "logical"}
SOURCES = ["pgbench_accounts", "pgbench_tellers", "pgbench_branches"]
CLIENTS = 4


def start_capture(session: Session) -> None:
    for source in SOURCES:
        set_capture(session, "WAL", source)
    for name, query in QUERIES.items():
        session.create_stream_table(name, query)


def check_tables(session: Session) -> None:
    for name, query in QUERIES.items():
        refresh_incrementally(session, name)
        check_contents(session, name, query)


def drain(session: Session) -> None:
    """Waits until the decoder has stored all that was committed so far, without urging it as a refresh would."""
    end = session.value("SELECT pg_current_wal_insert_lsn()")
    # It records its position at once only if it has something to store.
    session.execute("UPDATE pgbench_branches SET bbalance = bbalance + 1 WHERE bid = 1")
    until(lambda: session.rows("SELECT FROM trickle_store.slot WHERE stored_through >= %s", (end,)), 600)


def prepare(cluster: Cluster, scale: float, extension: bool) -> Database:
    database = cluster.create_database(extension=extension)
    pgbench(cluster, database, "--initialize", f"--scale={max(1, round(10 * scale))}")
    return database


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    # A decoder reads the WAL of the whole cluster, and would slow down a baseline that shared it.
    with twin_of(cluster) as other:
        database, baseline = prepare(cluster, scale, True), prepare(other, scale, False)
        session, baseline_session = database.connect(), baseline.connect()
        start_capture(session)
        count = round(2000 * scale)

        def captured() -> float:
            seconds = time_transaction(cluster, database, count)
            drain(session)
            return seconds

        for label, synchronous, target in (("TPC-B", "on", 1.05), ("synchronous_commit off", "off", None)):
            for each in (session, baseline_session):
                each.execute(f"ALTER DATABASE {each.info.dbname} SET synchronous_commit = {synchronous}")
                each.execute("CHECKPOINT")
            times = interleave(9, captured, lambda: time_transaction(other, baseline, count))
            check_tables(session)
            yield ratio(label, *times, at_most=target)

    # A decoder that is slower than the writers needs a share of the run's time to finish; any other needs a moment.
    start = time.perf_counter()
    pgbench(cluster, database, "--no-vacuum", f"--client={CLIENTS}", "--jobs=2", f"--time={max(2, round(20 * scale))}")
    duration = time.perf_counter() - start
    lag = timed(drain, session)
    check_tables(session)
    yield ratio(f"drain / run, {CLIENTS} clients", lag, duration, at_most=0.05)
