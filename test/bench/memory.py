"""Peak private memory (RssAnon, read every 5 ms) of a new backend that refreshes 5 million changed rows.
Half of the rows are inserted and half updated."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from support import Cluster
from support.processes import private_kilobytes

from .measure import Figure, check_contents, refresh_incrementally, timed

QUERIES = {
    "row_for_row_join": "SELECT e.id, k.name, e.amount FROM events e JOIN kinds k ON k.id = e.kind",
    "million_groups": "SELECT account, count(*), sum(amount) FROM events GROUP BY account",
}


def peak_megabytes(pid: int, done: threading.Event) -> float:
    peak = 0
    while True:
        peak = max(peak, private_kilobytes(pid))
        if done.wait(0.005):
            return peak / 1024


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    half = round(2_500_000 * scale)
    insert = f"INSERT INTO events SELECT i, i % {half * 2 // 5}, i % 1000, i % 977 FROM generate_series({{}}, {{}}) i"
    database = cluster.create_database()
    session = database.connect()
    session.execute(
        """
        CREATE TABLE kinds (id int PRIMARY KEY, name text NOT NULL);
        CREATE TABLE events (id int PRIMARY KEY, account int NOT NULL, kind int NOT NULL, amount bigint NOT NULL);
        INSERT INTO kinds SELECT i, 'kind ' || i FROM generate_series(0, 999) i;
        """
    )
    session.execute(insert.format(1, half))
    session.execute("ANALYZE")
    for name, query in QUERIES.items():
        session.create_stream_table(name, query)
    session.execute("UPDATE events SET amount = amount + 1")
    session.execute(insert.format(half + 1, 2 * half))

    for name, query in QUERIES.items():
        refresher = database.connect()
        done = threading.Event()
        with ThreadPoolExecutor() as pool:
            peak = pool.submit(peak_megabytes, refresher.info.backend_pid, done)
            try:
                seconds = timed(refresh_incrementally, refresher, name)
            finally:
                done.set()
        check_contents(session, name, query)
        yield Figure(name, peak.result(), f"in {seconds:.1f} s", at_most=256, unit=" MB")
