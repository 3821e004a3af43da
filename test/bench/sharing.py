"""Ten tables that each show a few groups of one fold over a join / one such table, after 1% of the orders change."""

from collections.abc import Iterator
from functools import partial

from support import Cluster, Session

from .measure import Figure, check_contents, interleave, ratio, refresh_incrementally, timed
from .shop import JOINED, Shop

SETTINGS = {"synchronous_commit": "off", "autovacuum": "off"}


def query(number: int) -> str:
    return f"SELECT c.region, sum(o.quantity * p.price) FROM {JOINED} GROUP BY c.region HAVING count(*) > {number}"


def refresh_all(session: Session, tables: int) -> None:
    for number in range(tables):
        refresh_incrementally(session, f"shown_{number}")


def time_change(shop: Shop, tables: int) -> float:
    shop.change(shop.orders // 100)
    return timed(refresh_all, shop.session, tables)


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    shops = {tables: Shop(cluster.create_database().connect(), scale) for tables in (10, 1)}
    for tables, shop in shops.items():
        shop.settle()
        for number in range(tables):
            shop.session.create_stream_table(f"shown_{number}", query(number))
    times = interleave(7, *(partial(time_change, shop, tables) for tables, shop in shops.items()))
    yield ratio("ten tables", *times, at_most=2)
    check_contents(shops[10].session, "shown_9", query(9))
