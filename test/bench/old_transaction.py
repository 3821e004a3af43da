"""A refresh after 100 rows change and an hour's refreshes before it, with a transaction open all along / without."""

from collections.abc import Iterator
from functools import partial

from support import Cluster
from support.checks import set_capture

from .measure import ABOUT_THE_SAME, Figure, check_contents, interleave, ratio, refresh_incrementally, timed, twin_of

SETTINGS = {"wal_level": "logical", "synchronous_commit": "off"}
ROWS = 100_000
# At the default schedule of one a second.
REFRESHES_IN_AN_HOUR = 3600
# Query and target. The ten rows of the second change at each refresh, and the server has to keep every version of them.
TABLES = {
    "spread": ("SELECT id / 10 AS kind, count(*), sum(amount) FROM item GROUP BY 1", ABOUT_THE_SAME),
    "hot": ("SELECT id % 10 AS kind, count(*), sum(amount) FROM item GROUP BY 1", 2),
}


class Items:
    def __init__(self, cluster: Cluster, method: str) -> None:
        self.database = cluster.create_database()
        self.session = self.database.connect()
        self.changed = 0
        self.session.execute(
            f"""CREATE TABLE item (id int PRIMARY KEY, amount int NOT NULL);
                INSERT INTO item SELECT n, 1 FROM generate_series(0, {ROWS - 1}) n;
                ANALYZE item"""
        )
        for name, (query, _) in TABLES.items():
            self.session.create_stream_table(name, query)
        set_capture(self.session, method)

    def time_refresh(self, name: str) -> float:
        """Refreshes the other table afterwards, so that neither falls behind."""
        first, self.changed = self.changed, (self.changed + 100) % ROWS
        self.session.execute(f"UPDATE item SET amount = amount + 1 WHERE id BETWEEN {first} AND {first + 99}")
        seconds = timed(refresh_incrementally, self.session, name)
        for other in TABLES.keys() - {name}:
            refresh_incrementally(self.session, other)
        return seconds


def compare(cluster: Cluster, other: Cluster, method: str, refreshes: int) -> Iterator[Figure]:
    held, free = both = Items(cluster, method), Items(other, method)
    old = held.database.connect()
    old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    # Enough for triggers to write batches before the commit.
    old.execute(f"INSERT INTO item SELECT {ROWS} + n, 1 FROM generate_series(1, 50000) n")
    for _ in range(refreshes):
        for items in both:
            items.time_refresh("spread")
    for name, (_, target) in TABLES.items():
        times = interleave(51, partial(held.time_refresh, name), partial(free.time_refresh, name))
        yield ratio(f"{method}, {name} rows", *times, at_most=target)
    old.execute("COMMIT")
    for items in both:
        items.time_refresh("spread")
        for name, (query, _) in TABLES.items():
            check_contents(items.session, name, query)
    cluster.drop_database(held.database)
    other.drop_database(free.database)


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    # An open transaction id holds back the removal of dead rows in every database of its cluster.
    with twin_of(cluster) as other:
        for method in ("TRIGGER", "WAL"):
            yield from compare(cluster, other, method, round(REFRESHES_IN_AN_HOUR * scale))
