"""Runs the tour in a throwaway cluster and, at a terminal, leaves the user in psql."""

import signal
import subprocess
import sys
from pathlib import Path

from support import Cluster, interrupt_on_termination

HERE = Path(__file__).parent
INVITATION = """
Your turn. Both stream tables now follow within a second. Try:

    UPDATE customers SET region = 'Moon' WHERE id <= 100;
    TABLE revenue_by_region;
    TABLE trickle.stream_tables;
    SELECT trickle.explain_stream_table('revenue_by_region');

\\q leaves, and removes the cluster.
"""


def main() -> int:
    print("==> starting a throwaway cluster", flush=True)
    with Cluster() as cluster:
        psql = [cluster.program("psql"), "--no-psqlrc", cluster.create_database("shop").dsn]
        scripts = [f"--file={HERE / name}" for name in ("shop.sql", "tour.sql")]
        status = subprocess.call([*psql, "--quiet", "--set=ON_ERROR_STOP=1", "--pset=pager=off", *scripts])
        if status == 0 and sys.stdin.isatty() and sys.stdout.isatty():
            print(INVITATION, flush=True)
            # From here Ctrl-C is psql's, to cancel a query with.
            signal.signal(signal.SIGINT, lambda *_: None)
            subprocess.call(psql)
    print("==> the cluster is stopped and removed")
    return status


interrupt_on_termination()
try:
    sys.exit(main())
except KeyboardInterrupt:
    sys.exit(130)
