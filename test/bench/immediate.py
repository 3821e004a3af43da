"""TPC-B transactions a second with three IMMEDIATE stream tables / with pg_ivm's views of the same queries.
Commits do not wait for the disk, which would hide the difference."""

from collections.abc import Iterator
from functools import partial

from support import Cluster

from .measure import Figure, check_contents, create_pg_ivm_view, has_pg_ivm, interleave, ratio
from .tpcb import QUERIES, pgbench, time_transaction

SETTINGS = {"synchronous_commit": "off"}


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    ours, peer, bare = cluster.create_database(), *(cluster.create_database(extension=False) for _ in range(2))
    for database in (ours, peer, bare):
        pgbench(cluster, database, "--initialize", f"--scale={max(1, round(10 * scale))}")
    session, peer_session = ours.connect(), peer.connect()
    has_peer = has_pg_ivm(session)
    for name, query in QUERIES.items():
        session.create_stream_table(name, query, mode="IMMEDIATE")
        if has_peer:
            create_pg_ivm_view(peer_session, name, query)
    session.execute("CHECKPOINT")
    immediate, pg_ivm, plain = (partial(time_transaction, cluster, each, 1000) for each in (ours, peer, bare))

    yield ratio("time / with no views", *interleave(5, immediate, plain))
    if has_peer:
        yield ratio("faster than pg_ivm", *interleave(5, pg_ivm, immediate), at_least=2)
    for name, query in QUERIES.items():
        check_contents(session, name, query)
