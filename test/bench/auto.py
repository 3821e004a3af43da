"""A refresh in AUTO mode / the better of DIFFERENTIAL and FULL, after a share of 500,000 orders is updated.
AUTO has seen one refresh of each size before it is timed."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from support import Cluster

from .measure import Figure, check_contents, take_turns, timed
from .shop import QUERIES, Shop

SETTINGS = {"synchronous_commit": "off", "autovacuum": "off"}
MODES = ("AUTO", "DIFFERENTIAL", "FULL")


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    for name, query in QUERIES.items():
        with ExitStack() as databases:
            shops = {
                mode: Shop(databases.enter_context(cluster.scratch_database()).connect(), scale / 4) for mode in MODES
            }
            for mode, shop in shops.items():
                shop.session.create_stream_table(name, query, mode=mode)
                shop.settle()

            def time_refresh(shop: Shop, rows: int) -> float:
                some = f"id % {shop.orders // rows} = 0"
                shop.session.execute(f"UPDATE orders SET quantity = quantity + 1, amount = amount + 1 WHERE {some}")
                shop.session.execute("VACUUM")
                return timed(shop.session.refresh, name)

            orders = shops["AUTO"].orders
            for rows in (1, orders // 100, orders // 10, orders // 3, orders):
                times = take_turns(3, *(partial(time_refresh, shop, rows) for shop in shops.values()))
                auto, *others = medians = [statistics.median(each) for each in times]
                chosen = shops["AUTO"].session.value("SELECT last_action FROM trickle.stream_tables")
                detail = ", ".join(f"{mode} {time * 1000:.1f} ms" for mode, time in zip(MODES, medians))
                yield Figure(f"{name}, {rows}", auto / min(others), f"{detail}; took {chosen}", at_most=1.25)
            for shop in shops.values():
                check_contents(shop.session, name, query)
