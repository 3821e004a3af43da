"""A refresh after 100 rows change and an hour's refreshes before it, with a transaction open all along / without."""

from collections.abc import Iterator

from support import Cluster
from support.checks import set_capture

from .measure import ABOUT_THE_SAME, Figure, check_contents, interleave, ratio, time_refresh_after, twin_of

SETTINGS = {"wal_level": "logical", "synchronous_commit": "off"}
QUERY = "SELECT kind, count(*), sum(amount) FROM item GROUP BY kind"
ROWS, KINDS = 100_000, 1000
# At the default schedule of one a second.
REFRESHES_IN_AN_HOUR = 3600


class Items:
    def __init__(self, cluster: Cluster, method: str) -> None:
        self.database = cluster.create_database()
        self.session = self.database.connect()
        self.changed = 0
        self.session.execute(
            f"""CREATE TABLE item (id int PRIMARY KEY, kind int NOT NULL, amount int NOT NULL);
                INSERT INTO item SELECT n, n % {KINDS}, 1 FROM generate_series(0, {ROWS - 1}) n;
                ANALYZE item"""
        )
        self.session.create_stream_table("measured", QUERY)
        set_capture(self.session, method)

    def time_refresh(self) -> float:
        first, self.changed = self.changed, (self.changed + 100) % ROWS
        change = f"UPDATE item SET amount = amount + 1 WHERE id BETWEEN {first} AND {first + 99}"
        return time_refresh_after(self.session, change)


def compare(cluster: Cluster, other: Cluster, method: str, refreshes: int) -> Figure:
    held, free = both = Items(cluster, method), Items(other, method)
    old = held.database.connect()
    old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    # Enough for triggers to write batches before the commit.
    old.execute(f"INSERT INTO item SELECT -n, n % {KINDS}, 1 FROM generate_series(1, 50000) n")
    for _ in range(refreshes):
        for items in both:
            items.time_refresh()
    times = interleave(51, held.time_refresh, free.time_refresh)
    old.execute("COMMIT")
    for items in both:
        items.time_refresh()
        check_contents(items.session, "measured", QUERY)
    cluster.drop_database(held.database)
    other.drop_database(free.database)
    return ratio(f"{method} capture", *times, at_most=ABOUT_THE_SAME)


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    # An open transaction id holds back the removal of dead rows in every database of its cluster.
    with twin_of(cluster) as other:
        for method in ("TRIGGER", "WAL"):
            yield compare(cluster, other, method, round(REFRESHES_IN_AN_HOUR * scale))
