"""The four order views at '1s' under 30 minutes of steady writes: the last fifth of the time / the second fifth.
Each refresh time is taken relative to the writer's statements of that period, so a machine's drift cancels out."""

import statistics
import time
from collections.abc import Iterator

from support import Cluster, Session
from support.processes import private_kilobytes

from .measure import Figure, check_contents, timed
from .shop import QUERIES, STATUS, Shop, among

PERIODS = 5
MEASURES = {"refresh time": "", "worker memory": " kB", "buffer size": " kB"}


def sample(session: Session, write_seconds: float) -> tuple[float, float, float]:
    refresh = session.value(
        """SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY extract(epoch FROM duration)) FROM trickle.refresh_history
           WHERE started_at > now() - interval '5s'"""
    )
    workers = session.rows("SELECT pid FROM pg_stat_activity WHERE backend_type ~ '^trickle (worker|launcher)'")
    buffers = session.value(
        "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relname ~ '^buffer' AND relkind = 'r'"
    )
    return refresh / write_seconds, max(private_kilobytes(pid) for (pid,) in workers), float(buffers) / 1024


def write_for(shop: Shop, seconds: float) -> float:
    """Updates 100 orders 20 times a second, and returns the median time of that."""
    times = []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        update = f"UPDATE orders SET amount = 1 + random() * 499, quantity = 1 + floor(random() * 5), status = {STATUS}"
        times.append(timed(shop.session.execute, f"{update} WHERE {among(shop.pick(100))}"))
        time.sleep(max(0, 0.05 - times[-1]))
    return statistics.median(times)


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    session = cluster.create_database().connect()
    shop = Shop(session, 0.1)
    for name, query in QUERIES.items():
        session.create_stream_table(name, query, schedule="1s")
    shop.settle()
    samples = max(1, round(1800 * scale / PERIODS / 5))
    periods = [[sample(session, write_for(shop, 5)) for _ in range(samples)] for _ in range(PERIODS)]
    for name, query in QUERIES.items():
        session.refresh(name)
        check_contents(session, name, query)
    for index, (label, unit) in enumerate(MEASURES.items()):
        means = [statistics.fmean(each[index] for each in period) for period in periods]
        yield Figure(label, means[-1] / means[1], ", ".join(f"{mean:.5g}" for mean in means) + unit, at_most=1.25)
