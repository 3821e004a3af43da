"""A refresh after 100 orders change, with 2 million orders / with 200,000."""

from collections.abc import Iterator
from functools import partial

from support import Cluster

from .measure import ABOUT_THE_SAME, Figure, check_contents, interleave, ratio
from .shop import QUERIES, Shop


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    large, small = shops = [Shop(cluster.create_database().connect(), size) for size in (scale, scale / 10)]
    for name, query in QUERIES.items():
        for shop in shops:
            shop.session.create_stream_table(name, query)
            shop.settle()
        times = interleave(21, partial(large.time_refresh, name, 100), partial(small.time_refresh, name, 100))
        for shop in shops:
            check_contents(shop.session, name, query)
            shop.session.execute(f"SELECT trickle.drop_stream_table('{name}')")
        yield ratio(name, *times, at_most=ABOUT_THE_SAME)
