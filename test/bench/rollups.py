"""A daily rollup on day 100 / on day 10, while pg_partman keeps seven days of events."""

import statistics
import time
from collections.abc import Iterator
from datetime import date, timedelta
from functools import partial

from support import Cluster

from .measure import Figure, interleave, ratio, refresh_incrementally, timed

SETTINGS = {"synchronous_commit": "off", "TimeZone": "UTC"}
EVENTS_A_DAY = 10_000
TARGET = 1.2
QUERY = """SELECT at::date AS day, shop, count(*) AS events, sum(amount) AS total, count(DISTINCT visitor) AS visitors
           FROM {} GROUP BY 1, 2"""


class History:
    def __init__(self, cluster: Cluster, events: int, days: int) -> None:
        self.database, self.events = cluster.create_database(), events
        self.session = self.database.connect()
        # All its days are in the past, so that pg_partman can be told how far back to keep.
        self.today = date.today() - timedelta(days=200)
        self.drops: list[float] = []
        self.set_clock()
        self.session.execute(
            f"""CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman;
                CREATE TABLE event (at timestamptz NOT NULL, shop int NOT NULL, visitor int NOT NULL, amount int)
                    PARTITION BY RANGE (at);
                CREATE UNLOGGED TABLE unpruned (LIKE event);
                SELECT partman.create_parent('public.event', 'at', 'native', 'daily', p_premake => 1);
                SELECT partman.create_partition_time('public.event', '{{{self.today}}}')"""
        )
        self.session.execute(
            "SELECT trickle.create_stream_table('daily', %s, 'manual', 'DIFFERENTIAL', "
            "frozen => 'day < current_date - 6', partition_by => 'day, 1 month')",
            (QUERY.format("event"),),
        )
        for _ in range(days):
            self.time_day()
        self.session.execute("VACUUM ANALYZE")

    def set_clock(self) -> None:
        noon = (self.today - date(1970, 1, 1)).days * 86_400 + 43_200
        self.session.execute(f"SET trickle.clock_offset = {noon - round(time.time())}")

    def add_events(self, count: int) -> None:
        self.session.execute(
            f"""WITH added AS (INSERT INTO event SELECT '{self.today}'::timestamptz + random() * interval '23 hours',
                               random() * 199, random() * 5000, random() * 100 FROM generate_series(1, {count})
                               RETURNING *)
                INSERT INTO unpruned TABLE added"""
        )

    def time_day(self) -> float:
        """All the refreshes of one, among them the one that freezes a day and releases its state."""
        self.today += timedelta(days=1)
        self.set_clock()
        self.session.execute(f"SELECT partman.create_partition_time('public.event', '{{{self.today}}}')")
        seconds = timed(self.session.refresh, "daily")
        kept = (date.today() - self.today).days + 7
        drop = f"SELECT partman.drop_partition_time('public.event', '{kept} days', p_keep_table => false)"
        self.drops.append(timed(self.session.execute, drop))
        for _ in range(2):
            self.add_events(self.events // 2)
            seconds += timed(refresh_incrementally, self.session, "daily")
        return seconds

    def time_refresh(self) -> float:
        self.add_events(100)
        return timed(refresh_incrementally, self.session, "daily")

    def state_bytes(self) -> int:
        query = "SELECT sum(bytes) FROM trickle.arrangements WHERE relation <> stream_table"
        return int(self.session.value(query))

    def check(self) -> None:
        assert self.session.value("SELECT count(DISTINCT at::date) FROM event") <= 8
        assert self.session.contents("TABLE daily") == self.session.contents(QUERY.format("unpruned"))


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    drops = []
    for events in (round(EVENTS_A_DAY * scale), round(10 * EVENTS_A_DAY * scale)):
        old, young = both = History(cluster, events, 100), History(cluster, events, 10)
        sizes = old.state_bytes(), young.state_bytes()
        yield Figure(f"{events}, state", sizes[0] / sizes[1], f"{sizes[0] >> 10} kB / {sizes[1] >> 10} kB", TARGET)
        yield ratio(f"{events}, 100 events", *interleave(51, old.time_refresh, young.time_refresh), at_most=TARGET)
        yield ratio(f"{events}, a whole day", *interleave(5, old.time_day, young.time_day), at_most=TARGET)
        full = "SELECT trickle.refresh_stream_table('daily', force_full => true)"
        times = interleave(5, *(partial(timed, each.session.execute, full) for each in both))
        yield ratio(f"{events}, FULL", *times, at_most=TARGET)
        drops.append(statistics.median(old.drops[-50:]))
        for history in both:
            history.check()
            cluster.drop_database(history.database)
    yield ratio("a drop, at 10x / 1x", drops[1], drops[0])
