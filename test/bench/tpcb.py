"""pgbench's TPC-B from one client, with capture on accounts, tellers and branches / without."""

import re
import subprocess
from collections.abc import Iterator
from functools import partial

from support import Cluster, Database

from .measure import Figure, check_contents, interleave, ratio, refresh_incrementally

QUERIES = {
    "account_balances": "SELECT aid, bid, abalance FROM pgbench_accounts WHERE abalance <> 0",
    "teller_balances": "SELECT bid, sum(tbalance) FROM pgbench_tellers GROUP BY bid",
    "branch_balances": "SELECT bid, bbalance FROM pgbench_branches",
}


def pgbench(cluster: Cluster, database: Database, *options: str) -> str:
    command = [cluster.program("pgbench"), *options, database.dsn]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode != 0:
        raise RuntimeError(finished.stderr)
    return finished.stdout


def time_transaction(cluster: Cluster, database: Database, count: int) -> float:
    (rate,) = re.findall(r"tps = ([\d.]+)", pgbench(cluster, database, "--no-vacuum", f"--transactions={count}"))
    return 1 / float(rate)


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    databases = [cluster.create_database(), cluster.create_database(extension=False)]
    for database in databases:
        pgbench(cluster, database, "--initialize", f"--scale={max(1, round(10 * scale))}")
    session = databases[0].connect()
    for name, query in QUERIES.items():
        session.create_stream_table(name, query)
    session.execute("CHECKPOINT")
    captured, plain = (partial(time_transaction, cluster, database, round(2000 * scale)) for database in databases)

    # A slow disk hides the cost of capture, so the second figure leaves the disk out.
    for label, synchronous, target in (("TPC-B", "on", 1.1), ("synchronous_commit off", "off", None)):
        for database in databases:
            session.execute(f"ALTER DATABASE {database.name} SET synchronous_commit = {synchronous}")
        times = interleave(9, captured, plain)
        for name, query in QUERIES.items():
            refresh_incrementally(session, name)
            check_contents(session, name, query)
        yield ratio(label, *times, at_most=target)
