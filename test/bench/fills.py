"""Creating a stream table over 2 million orders / CREATE MATERIALIZED VIEW and a unique index on the same key."""

from collections.abc import Iterator
from functools import partial

from support import Cluster, Session

from .by_hand import KEYS
from .measure import Figure, check_contents, interleave, ratio, timed
from .shop import QUERIES, Shop


def time_stream_table(session: Session, name: str) -> float:
    session.execute("DROP TABLE IF EXISTS filled")
    return timed(session.create_stream_table, "filled", QUERIES[name])


def time_materialized_view(session: Session, name: str) -> float:
    session.execute("DROP MATERIALIZED VIEW IF EXISTS baseline")
    statements = f"CREATE MATERIALIZED VIEW baseline AS {QUERIES[name]}; CREATE UNIQUE INDEX ON baseline ({KEYS[name]})"
    return timed(session.execute, statements)


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    session = cluster.create_database().connect()
    Shop(session, scale).settle()
    for name in QUERIES:
        times = interleave(3, partial(time_stream_table, session, name), partial(time_materialized_view, session, name))
        check_contents(session, "filled", QUERIES[name])
        yield ratio(name, *times, at_most=1.5)
