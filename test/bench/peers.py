"""The four order views, each in a copy of the shop for each way to maintain it, under the same changes.
A refresh is timed beside hand-written delta SQL (by_hand.py). Against pg_ivm, it is the time that each adds to the
bare change; ours is capture and the refresh together. Commits do not wait for the disk, which hides small costs."""

import copy
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import psycopg

from support import Cluster, Database, Session

from . import by_hand, chart
from .measure import Figure, check_contents, create_pg_ivm_view, has_pg_ivm, ratio, refresh_incrementally, timed
from .shop import QUERIES, Change, Shop

SETTINGS = {"synchronous_commit": "off", "autovacuum": "off", "checkpoint_timeout": "1h", "shared_buffers": "4GB"}
# The planner does not always find the better plan, so both are run and the quicker one counts.
BY_HAND = {"by_hand": "", "by_index": "SET enable_hashjoin = off; SET enable_mergejoin = off"}
# pg_ivm can take many minutes for the largest change, which comes last.
PATIENCE_SECONDS = 30


def copy_of(cluster: Cluster, original: Database, copies: ExitStack) -> Session:
    database = cluster.copy_database(original)
    copies.callback(cluster.drop_database, database)
    return database.connect()


def set_up_pg_ivm(session: Session, name: str) -> None:
    create_pg_ivm_view(session, name, QUERIES[name])
    # It finds no key for the join, and would scan the view at each change.
    if not session.rows("SELECT FROM pg_index WHERE indrelid = %s::regclass", (name,)):
        session.execute(f"CREATE INDEX ON {name} ({by_hand.KEYS[name]})")
    session.execute(f"SET statement_timeout = '{PATIENCE_SECONDS}s'")


def time_change(way: str, session: Session, name: str, change: Change) -> dict[str, float]:
    if way in BY_HAND:
        return {way: by_hand.time_change(session, change)}
    # As by_hand does, so that every way finds the same pages in its caches.
    session.execute(f"SELECT count(amount) FROM orders WHERE {change.deleted} OR {change.updated}")
    try:
        written = timed(session.execute, change.sql)
    except psycopg.errors.QueryCanceled:
        print(f"  {way} was stopped after {PATIENCE_SECONDS} s in one statement.")
        return {}
    if way != "trickle":
        return {way: written}
    refresh = timed(refresh_incrementally, session, name)
    return {"refresh": refresh, "trickle": written + refresh}


def measure(sessions: dict[str, Session], shop: Shop, name: str, size: int) -> dict[str, float]:
    times: dict[str, list[float]] = defaultdict(list)
    ways = list(sessions)
    for _ in range(1 + (200 if size <= 100 else 11 if size < 100_000 else 5)):
        change = shop.plan_change(size)
        taken = {part: time for way in ways for part, time in time_change(way, sessions[way], name, change).items()}
        for part, time in taken.items():
            times[part].append(time - taken["bare"] if part in ("trickle", "pg_ivm") else time)
        if "pg_ivm" in ways and "pg_ivm" not in taken:
            ways.remove("pg_ivm")
            times.pop("pg_ivm", None)
        ways.append(ways.pop(0))
    return {part: statistics.median(each[1:]) for part, each in times.items()}


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    original = cluster.create_database()
    with original.connect() as session:
        loaded = Shop(session, scale)
        loaded.settle()
        ways = ["bare", "trickle", *BY_HAND, *(["pg_ivm"] if has_pg_ivm(session) else [])]
    panels: dict[str, chart.Lines] = {}
    for name, query in QUERIES.items():
        with ExitStack() as copies:
            sessions = {way: copy_of(cluster, original, copies) for way in ways}
            shop = copy.copy(loaded)
            shop.deleted = set()
            sessions["trickle"].create_stream_table(name, query)
            for way, settings in BY_HAND.items():
                sessions[way].execute(settings)
                by_hand.create(sessions[way], name)
            if "pg_ivm" in sessions:
                set_up_pg_ivm(sessions["pg_ivm"], name)
            for session in sessions.values():
                session.execute("VACUUM ANALYZE")
            sessions["by_hand"].execute(f"CREATE MATERIALIZED VIEW whole AS {query}; CHECKPOINT")
            whole = timed(sessions["by_hand"].execute, "REFRESH MATERIALIZED VIEW whole")

            lines = panels[name] = defaultdict(dict)
            for size in (1, 100, shop.orders // 100, shop.orders // 10):
                times = measure(sessions, shop, name, size)
                lines["trickle: refresh"][size] = times["refresh"]
                floor = lines["hand-written SQL"][size] = min(times[way] for way in BY_HAND)
                lines["REFRESH MATERIALIZED VIEW"][size] = whole
                yield ratio(f"{name}, {size}", times["refresh"], floor, at_most=1.5 if size > 1 else None)
                lines["trickle: capture and refresh"][size] = times["trickle"]
                if "pg_ivm" in times:
                    lines["pg_ivm"][size] = times["pg_ivm"]
                    yield ratio(
                        "  faster than pg_ivm", times["pg_ivm"], times["trickle"], at_least=1.5 if size > 1 else 1
                    )
            for way in ("trickle", *BY_HAND):
                check_contents(sessions[way], name, query)
    path = Path(os.environ["BUILD"]) / "peers.png"
    chart.draw(panels, "orders changed", path)
    print(f"  The chart is in {path}.")
