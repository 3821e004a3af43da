"""A refresh with nothing to do / a single-row INSERT. Then what writers pay for 20 stream tables on a source / for one,
and the WAL of a one-row UPDATE under one table / under none.
Commits do not wait for the disk, which would hide the times."""

import statistics
from collections.abc import Iterator
from functools import partial

from support import Cluster, Session

from .measure import Figure, check_contents, interleave, ratio, timed

SETTINGS = {"synchronous_commit": "off"}
TOTALS = "SELECT kind, sum(amount) AS total FROM {} WHERE amount >= {} GROUP BY kind"


def time_insert(session: Session, table: str, rows: int) -> float:
    values = "VALUES (1, 50)" if rows == 1 else f"SELECT i % 10, i FROM generate_series(1, {rows}) i"
    return timed(session.execute, f"INSERT INTO {table} (kind, amount) {values}")


def wal_of_update(session: Session, table: str) -> float:
    """In bytes. The rows are new, so that no page is written whole."""
    session.execute(f"INSERT INTO {table} VALUES (0, 1, 0)")
    place = "SELECT pg_current_wal_insert_lsn() - '0/0'"
    sizes = []
    for _ in range(101):
        before = session.value(place)
        session.execute(f"UPDATE {table} SET amount = amount + 1 WHERE id = 0")
        sizes.append(float(session.value(place) - before))
    return statistics.median(sizes)


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    session = cluster.create_database().connect()
    readers = {"bare": 0, "one": 1, "twenty": 20}
    queries = {f"{table}_{n}": TOTALS.format(table, n) for table, count in readers.items() for n in range(count)}
    for table in readers:
        session.execute(f"CREATE TABLE {table} (id bigserial PRIMARY KEY, kind int NOT NULL, amount int NOT NULL)")
    for name, query in queries.items():
        session.create_stream_table(name, query)

    idle = partial(timed, session.refresh, "one_0")
    yield ratio("nothing to do", *interleave(2000, idle, partial(time_insert, session, "bare", 1)), at_most=3)
    captured, bare = wal_of_update(session, "one"), wal_of_update(session, "bare")
    yield Figure("WAL of an update", captured / bare, f"{captured:.0f} / {bare:.0f} bytes", at_most=2.5)
    for rows, repetitions in ((1, 2000), (round(100_000 * scale), 7)):
        twenty, one = (partial(time_insert, session, table, rows) for table in ("twenty", "one"))
        yield ratio(f"20 tables, {rows} rows", *interleave(repetitions, twenty, one), at_most=1.1)
    for name, query in queries.items():
        session.refresh(name)
        check_contents(session, name, query)
