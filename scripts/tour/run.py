"""Runs the tour in a throwaway cluster and, at a terminal, leaves the user in psql."""

import signal
import subprocess
import sys
from pathlib import Path

from support import Cluster, interrupt_on_termination
from support.demo import leaderboard_site, shoppers
from support.services import free_port
from support.web import Web, access_token

HERE = Path(__file__).parent
ADDRESSES = """4. While the cluster runs, these are open in a browser:

    dashboard    {web}/#token={admin}
    leaderboard  {site}/#server={web}"""
INVITATION = """
Your turn. Orders keep coming in, and both stream tables follow within a second. Try:

    INSERT INTO orders (customer_id, amount) VALUES (20001, 50000);
    UPDATE customers SET region = 'Moon' WHERE id <= 100;
    TABLE revenue_by_region;
    TABLE trickle.stream_tables;
    SELECT trickle.explain_stream_table('revenue_by_region');

\\q leaves, and removes the cluster.
"""


def main() -> int:
    print("==> starting a throwaway cluster", flush=True)
    web = Web(free_port())

    def visitors_token() -> str:
        with database.connect() as session:
            return access_token(session, "visitor", "15 min", live_query="leaderboard")

    with leaderboard_site(visitors_token) as site, Cluster(
        {"max_worker_processes": 16, "trickle.http_port": web.port, "trickle.http_cors_origins": site}
    ) as cluster:
        database = cluster.create_database("shop")
        psql = [cluster.program("psql"), "--no-psqlrc", database.dsn]
        scripts = [f"--file={HERE / name}" for name in ("shop.sql", "tour.sql", "leaderboard.sql")]
        status = subprocess.call([*psql, "--quiet", "--set=ON_ERROR_STOP=1", "--pset=pager=off", *scripts])
        if status == 0:
            with database.connect() as session:
                admin = access_token(session, "trickle_admin", "1 day")
            print(ADDRESSES.format(web=web.wait_until_listening().url, site=site, admin=admin), flush=True)
        if status == 0 and sys.stdin.isatty() and sys.stdout.isatty():
            print(INVITATION, flush=True)
            # From here Ctrl-C is psql's, to cancel a query with.
            signal.signal(signal.SIGINT, lambda *_: None)
            with shoppers(database):
                subprocess.call(psql)
    print("==> the cluster is stopped and removed")
    return status


interrupt_on_termination()
try:
    sys.exit(main())
except KeyboardInterrupt:
    sys.exit(130)
