"""REFRESH MATERIALIZED VIEW / an incremental refresh, after 1% of 2 million orders change.
Of the changes 50% are inserts, 40% updates and 10% deletes, the last two spread evenly over the table.
Both sides run in one session, and the materialized view has no index to rebuild."""

from collections.abc import Iterator
from functools import partial

from support import Cluster

from .measure import Figure, check_contents, interleave, ratio, timed
from .shop import QUERIES, Shop


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    session = cluster.create_database().connect()
    shop = Shop(session, scale)
    # One at a time, so that each pays in full for cleaning up the changes it has read.
    for name, query in QUERIES.items():
        session.create_stream_table(name, query)
        session.execute(f"CREATE MATERIALIZED VIEW baseline AS {query} WITH NO DATA")
        shop.settle()
        full, incremental = interleave(
            5,
            partial(timed, session.execute, "REFRESH MATERIALIZED VIEW baseline"),
            partial(shop.time_refresh, name, shop.orders // 100),
        )
        check_contents(session, name, query)
        yield ratio(name, full, incremental, at_least=10)
        session.execute(f"DROP MATERIALIZED VIEW baseline; SELECT trickle.drop_stream_table('{name}')")
