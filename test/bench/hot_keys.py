"""A refresh after one row changes under a key with a million matches / under a key with ten.
Then a refresh after the leader of a top 100 is deleted, with 2 million rows / with 200,000."""

from collections.abc import Iterator
from functools import partial

from support import Cluster, Session

from .measure import ABOUT_THE_SAME, Figure, advised_table, interleave, ratio, time_refresh_after

QUERIES = {
    "count": "SELECT page, count(*) FROM visits GROUP BY page",
    "sum": "SELECT page, sum(seconds) FROM visits GROUP BY page",
    "semi_join": "SELECT id FROM pages p WHERE EXISTS (SELECT FROM visits v WHERE v.page = p.id)",
    "outer_join": "SELECT p.id, v.id AS visit, v.seconds FROM pages p LEFT JOIN visits v ON v.page = p.id",
}
HOT_PAGE, COLD_PAGE = 0, 1
TOP = "SELECT id, points FROM scores ORDER BY points DESC, id LIMIT 100"
DELETE_LEADER = "DELETE FROM scores WHERE id = (SELECT id FROM measured ORDER BY points DESC LIMIT 1)"


def time_visit(session: Session, page: int) -> float:
    """Adds a visit to the page and takes it away again: the mean of the two refreshes."""
    changes = (f"INSERT INTO visits VALUES (0, {page}, 1)", "DELETE FROM visits WHERE id = 0")
    return sum(time_refresh_after(session, change) for change in changes) / 2


def with_scores(cluster: Cluster, size: int) -> Session:
    session = cluster.create_database().connect()
    session.execute(
        f"""CREATE TABLE scores AS SELECT i AS id, hashint4(i) AS points FROM generate_series(1, {size}) i;
            ALTER TABLE scores ADD PRIMARY KEY (id)"""
    )
    session.execute("VACUUM ANALYZE")
    return session


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    session = cluster.create_database().connect()
    session.execute(
        f"""
        CREATE TABLE pages (id int PRIMARY KEY);
        CREATE TABLE visits (id int NOT NULL, page int NOT NULL, seconds numeric NOT NULL);
        INSERT INTO pages SELECT generate_series(0, 1000);
        INSERT INTO visits SELECT i, {HOT_PAGE}, i % 60 FROM generate_series(1, {round(1_000_000 * scale)}) i;
        INSERT INTO visits SELECT -i, 1 + i % 1000, i % 60 FROM generate_series(1, 10000) i;
        ALTER TABLE visits ADD PRIMARY KEY (id);
        """
    )
    session.execute("VACUUM ANALYZE")
    for name, query in QUERIES.items():
        with advised_table(session, query):
            times = interleave(21, partial(time_visit, session, HOT_PAGE), partial(time_visit, session, COLD_PAGE))
        yield ratio(name, *times, at_most=ABOUT_THE_SAME)

    large, small = (with_scores(cluster, round(size * scale)) for size in (2_000_000, 200_000))
    with advised_table(large, TOP), advised_table(small, TOP):
        times = interleave(21, *(partial(time_refresh_after, side, DELETE_LEADER) for side in (large, small)))
    yield ratio("top_100", *times, at_most=ABOUT_THE_SAME)
