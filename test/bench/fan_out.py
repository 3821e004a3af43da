"""A change of one row, with many tables on its source or many partitions in it / with few."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

from support import Cluster, Session
from support.waiting import until

from .measure import Figure, check_contents, interleave, ratio, refresh_incrementally, timed, twin_of

SETTINGS = {"autovacuum": "off"}
TABLES = PARTITIONS = 2000
ROUNDS = 101
PRIVATE_MEGABYTES = """
    SELECT max(substring(pg_read_file(format('/proc/%s/status', pid)) FROM 'RssAnon:\\s*(\\d+)')::int) / 1024.0
    FROM pg_stat_activity WHERE backend_type LIKE 'trickle%'"""


class Tenants:
    """A '0s' table for each tenant of one source."""

    def __init__(self, cluster: Cluster, tables: int) -> None:
        self.session = cluster.create_database().connect()
        self.session.execute(
            f"""CREATE TABLE item (id int PRIMARY KEY, tenant int NOT NULL, amount int NOT NULL);
                INSERT INTO item SELECT n, n % {TABLES}, 0 FROM generate_series(0, {TABLES * 5}) n;
                CREATE INDEX ON item (tenant)"""
        )
        for tenant in range(tables):
            self.create(tenant)
        self.amount = 0
        until(self.is_idle, 300)

    def create(self, tenant: int) -> None:
        query = f"SELECT id, amount FROM item WHERE tenant = {tenant}"
        self.session.create_stream_table(f"tenant_{tenant}", query, schedule="0s")

    def is_idle(self) -> bool:
        return statistics.median(self.time_change() for _ in range(20)) < 0.05

    def time_change(self) -> float:
        self.amount += 1
        start = time.perf_counter()
        self.session.execute("UPDATE item SET amount = %s WHERE id = 0", (self.amount,))
        while self.session.value("SELECT amount FROM tenant_0 WHERE id = 0") != self.amount:
            time.sleep(0.0002)
        return time.perf_counter() - start

    def counters(self) -> tuple[int, int]:
        query = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::int, pg_current_wal_insert_lsn() - '0/0'"
        ((xids, wal),) = self.session.rows(query)
        return xids, int(wal)


def many_tables(cluster: Cluster, count: int) -> Iterator[Figure]:
    with twin_of(cluster) as other:
        both = Tenants(cluster, count), Tenants(other, 1)
        before = [each.counters() for each in both]
        yield ratio(f"{count} tables, time", *interleave(ROUNDS, *(each.time_change for each in both)), at_most=3)
        for index, name in enumerate(("xids", "WAL bytes")):
            many, one = ((each.counters()[index] - start[index]) / (ROUNDS + 1) for each, start in zip(both, before))
            yield Figure(f"{count} tables, {name}", many / one, f"{many:.0f} / {one:.0f}", at_most=3)
        yield Figure("a worker's memory", float(both[0].session.value(PRIVATE_MEGABYTES)), "", unit="MB")


def partitioned(cluster: Cluster, count: int) -> Session:
    session = cluster.create_database().connect()
    session.execute("SET synchronous_commit = off")
    session.execute("CREATE TABLE event (day int NOT NULL, kind int NOT NULL) PARTITION BY LIST (day)")
    for day in range(count):
        session.execute(f"CREATE TABLE event_{day} PARTITION OF event FOR VALUES IN ({day})")
    session.execute(f"INSERT INTO event SELECT n % {count}, n % 7 FROM generate_series(1, 20000) n")
    session.create_stream_table("counts", "SELECT day, kind, count(*) FROM event GROUP BY day, kind")
    return session


def time_insert(session: Session) -> float:
    session.execute("INSERT INTO event VALUES (3, 1)")
    return timed(refresh_incrementally, session, "counts")


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    count = round(PARTITIONS * scale)
    sessions = partitioned(cluster, count), partitioned(cluster, 20)
    yield ratio(
        f"{count} partitions", *interleave(ROUNDS, *(partial(time_insert, each) for each in sessions)), at_most=2
    )
    check_contents(sessions[0], "counts", "SELECT day, kind, count(*) FROM event GROUP BY day, kind")
    sessions[0].execute("SELECT trickle.drop_stream_table('counts')")
    with twin_of(cluster) as own:
        yield from many_tables(own, round(TABLES * scale))
