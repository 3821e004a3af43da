"""The longest that a transaction takes while a table over 5 million accounts is created, redefined or converted.
pgbench runs TPC-B from two clients and reads the table from a third, 200 times a second in all."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from support import Cluster, Database
from support.waiting import until

from .measure import Figure, check_contents, timed
from .tpcb import pgbench

SETTINGS = {"synchronous_commit": "off"}
NARROW = "SELECT aid, abalance FROM pgbench_accounts"
WIDE = "SELECT aid, bid, abalance FROM pgbench_accounts"
WIDER = "SELECT aid, bid, abalance, abalance > 0 AS is_in_credit FROM pgbench_accounts"
# Each is a statement, its query, and the relation to read meanwhile.
STEPS = {
    "create": (f"SELECT trickle.create_stream_table('copy', '{NARROW}')", NARROW, "pgbench_accounts"),
    "another column": (f"SELECT trickle.alter_stream_table('copy', '{WIDE}')", WIDE, "copy"),
    "to IMMEDIATE": ("SELECT trickle.alter_stream_table('copy', refresh_mode => 'IMMEDIATE')", WIDE, "copy"),
    "another one, IMMEDIATE": (f"SELECT trickle.alter_stream_table('copy', '{WIDER}')", WIDER, "copy"),
    "convert": ("SELECT trickle.convert_materialized_view('copy')", NARROW, "copy"),
}


def longest_during(cluster: Cluster, database: Database, statement: str, read: str) -> tuple[float, float]:
    """In milliseconds, and the seconds that the statement took."""
    session = database.connect()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "read.sql").write_text(f"\\set aid random(1, 50000)\nSELECT * FROM {read} WHERE aid = :aid;\n")
        options = "--no-vacuum --client=3 --rate=200 --time=3600 --log --builtin=tpcb-like@2 --file=read.sql@1"
        load = subprocess.Popen(
            [cluster.program("pgbench"), *options.split(), database.dsn], cwd=folder, stdout=subprocess.DEVNULL
        )

        def latencies() -> list[float]:
            lines = [line for log in folder.glob("pgbench_log.*") for line in log.read_text().splitlines()[:-1]]
            # The time that a transaction started late for is that of the ones before it.
            return [(int(fields[2]) - int(fields[6])) / 1000 for fields in map(str.split, lines)]

        try:
            until(latencies)
            seconds = timed(session.execute, statement)
            count = len(latencies())
            until(lambda: len(latencies()) > count + 400, 60)
            assert load.poll() is None
        finally:
            load.terminate()
            load.wait()
        return max(latencies()), seconds


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    database = cluster.create_database()
    pgbench(cluster, database, "--initialize", f"--scale={max(1, round(50 * scale))}")
    session = database.connect()
    for label, (statement, query, read) in STEPS.items():
        if label == "convert":
            session.execute(f"DROP TABLE copy; CREATE MATERIALIZED VIEW copy AS {query}; CREATE INDEX ON copy (aid)")
        longest, seconds = longest_during(cluster, database, statement, read)
        session.refresh("copy")
        check_contents(session, "copy", query)
        yield Figure(label, longest, f"the call took {seconds:.1f} s", at_most=200, unit=" ms")
