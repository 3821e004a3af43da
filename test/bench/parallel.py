"""The four order views without parallel workers / with them: a fill, and a refresh after 10% of the orders change."""

from collections.abc import Callable, Iterator
from functools import partial

from support import Cluster, Session

from .fills import time_stream_table
from .measure import Figure, check_contents, interleave, ratio
from .shop import QUERIES, Shop

SETTINGS = {"synchronous_commit": "off", "autovacuum": "off"}


def with_workers(session: Session, workers: int, trial: Callable[[], float]) -> float:
    session.execute(f"SET max_parallel_workers_per_gather = {workers}")
    session.execute(f"SET max_parallel_maintenance_workers = {workers}")
    # Plans are kept whatever the settings.
    session.execute("ALTER TABLE IF EXISTS filled SET (parallel_workers = 0)")
    return trial()


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    for name, query in QUERIES.items():
        database = cluster.create_database()
        session = database.connect()
        shop = Shop(session, scale)
        shop.settle()
        fill, refresh = partial(time_stream_table, session, name), partial(
            shop.time_refresh, "filled", shop.orders // 10
        )
        for label, trial in (("fill", fill), ("10% change", refresh)):
            times = interleave(3, *(partial(with_workers, session, workers, trial) for workers in (0, 2)))
            yield ratio(f"{name}, {label}", *times, at_least=1.4)
            session.execute("SELECT trickle.alter_stream_table('filled', refresh_mode => 'DIFFERENTIAL')")
        check_contents(session, "filled", query)
        cluster.drop_database(database)
