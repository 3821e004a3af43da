"""Changes a second with which a paused sync drains its backlog / the same for built-in logical replication, or for the
service's own bulk client on the same documents: redis-cli --pipe, nats.c's js_PublishAsync, curl with _bulk, curl with
a webhook's requests, and kcat. A log's client is given the sync's messages, and then the bare rows. The relay has
ordered the backlog beforehand. Then the worker's most private memory (RssAnon, read every 5 ms) for one transaction of
a million rows, and the time from a commit until the destination has the row. Kafka is librdkafka's mock cluster, unless
TRICKLE_KAFKA_BROKERS names brokers."""

import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from support import Cluster, Session
from support.clients import http_json, jetstream
from support.destinations import ALL_KINDS, Destination, Kafka, Nats, OpenSearch, Postgres, Redis, Webhook, running
from support.streams import create_stream
from support.syncs import Sync, create_server
from support.waiting import until

from .bulk_clients import CLIENTS, Documents, as_messages
from .measure import Figure, take_turns, timed
from .memory import peak_megabytes
from .streams import INSERT, ORDERS, STEPS

SETTINGS = {"wal_level": "logical", "trickle.max_retention": "8GB"}
# How many orders there are, and how many of them each transaction changes.
WORKLOADS = {"small": (50_000, 1), "bulk": (200_000, 100_000)}
DOCUMENTS = 300_000
REPETITIONS = 3
LAST = -1


def write(session: Session, steps: list[str], orders: int, each: int) -> None:
    session.execute("SET synchronous_commit = off")
    for step in steps:
        change = step.format("low", f"least(low + {each - 1}, {orders})")
        session.execute(f"DO $$BEGIN FOR low IN 1..{orders} BY {each} LOOP {change}; COMMIT; END LOOP; END$$")
    session.execute(f"RESET synchronous_commit; {INSERT.format(LAST, LAST)}")


def start_paused(session: Session, destination: Destination) -> Sync:
    """On an empty table."""
    session.execute(f"SELECT trickle.drop_stream('s', true, 's'); DROP TABLE IF EXISTS orders; {ORDERS}")
    destination.wipe()
    # That may have changed its options.
    session.execute("DROP SERVER IF EXISTS far CASCADE")
    create_server(session, destination.kind, destination.options())
    create_stream(session, "orders")
    sync = Sync(session, destination).create()
    sync.catch_up("TABLE orders", "orders")
    sync.pause()
    return sync


def poll(condition: Callable[[], object]) -> None:
    """Seldom, since the two cores are needed."""
    until(lambda: condition() or time.sleep(0.02), 600)  # type: ignore[func-returns-value]


def settle(session: Session) -> int:
    """Returns the stream's last position, once the relay has come to it."""
    session.execute("CHECKPOINT; SELECT trickle.create_group('s', 'probe', 'LATEST')")
    session.execute("SELECT trickle.wait_for_stream('s', 'probe', '1s')")
    session.execute("SELECT trickle.drop_group('s', 'probe', confirm => 'probe')")
    return int(session.value("SELECT head_position FROM trickle.streams"))


def drain(sync: Sync, head: int) -> None:
    sync.alter("ACTIVE")
    poll(lambda: sync.session.value("SELECT stream_position FROM trickle_relay.checkpoint") == head)


def against_replication(
    cluster: Cluster, session: Session, far: Postgres, orders: int, each: int
) -> tuple[float, float]:
    far.session.execute("DROP DATABASE IF EXISTS peer")
    peer = far.cluster.create_database("peer", extension=False).connect()
    source = cluster.database(session.info.dbname).dsn.replace("'", "''")
    syncs, replications = [], []
    for turn in range(REPETITIONS):
        sync = start_paused(session, far)
        session.execute("DROP PUBLICATION IF EXISTS peer; CREATE PUBLICATION peer FOR TABLE orders")
        peer.execute(f"DROP TABLE IF EXISTS orders; {ORDERS}")
        peer.execute(
            f"CREATE SUBSCRIPTION peer CONNECTION '{source}' PUBLICATION peer WITH (enabled = false, copy_data = false)"
        )
        write(session, [*STEPS[:2], STEPS[2] + " AND id % 2 = 0"], orders, each)
        head = settle(session)

        def replicate() -> None:
            peer.execute("ALTER SUBSCRIPTION peer ENABLE")
            poll(lambda: peer.rows(f"SELECT FROM orders WHERE id = {LAST}"))

        trials: list[Callable[[], None]] = [
            lambda: syncs.append(timed(drain, sync, head)),
            lambda: replications.append(timed(replicate)),
        ]
        for trial in reversed(trials) if turn % 2 else trials:
            far.session.execute("CHECKPOINT")
            trial()
        if not (
            far.session.contents("TABLE orders") == peer.contents("TABLE orders") == session.contents("TABLE orders")
        ):
            raise AssertionError("a copy differs from its source")
        peer.execute("DROP SUBSCRIPTION peer")
    peer.close()
    return statistics.median(syncs), statistics.median(replications)


def against_client(session: Session, destination: Destination, count: int) -> Iterator[Figure]:
    def by_sync() -> float:
        sync = start_paused(session, destination)
        write(session, [INSERT], count - 1, 1000)
        seconds = timed(drain, sync, settle(session))
        if destination.is_keyed and sync.reconcile():
            raise AssertionError("the destination differs from its source")
        sync.pause()
        return seconds

    def by_client(documents: Documents) -> float:
        destination.wipe()
        with tempfile.TemporaryDirectory() as folder:
            return CLIENTS[destination.kind](destination, documents, Path(folder))

    by_sync()
    rows = session.rows("SELECT id, to_jsonb(o)::text FROM orders o")
    loads = [rows] if destination.is_keyed else [as_messages(destination, rows), rows]
    trials = take_turns(REPETITIONS, by_sync, *(partial(by_client, load) for load in loads))
    ours, same, *bare = [statistics.median(times) for times in trials]
    yield rates(destination.kind, count, (ours, same), 0.8)
    for seconds in bare:
        yield rates(f"{destination.kind}, to bare rows", count, (ours, seconds), None)


def memory_for(session: Session, destination: Destination, rows: int) -> float:
    sync = start_paused(session, destination)
    write(session, [INSERT], rows, rows)
    head, is_over = settle(session), threading.Event()
    sync.alter("ACTIVE")
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_megabytes, until(sync.workers)[0], is_over)
        try:
            poll(lambda: sync.shown("acknowledged_position") == head)
        finally:
            is_over.set()
        return peak.result()


def has_arrived(destination: Destination, key: int) -> object:
    """Rows are numbered from 1."""
    if isinstance(destination, Postgres):
        return destination.session.rows(f"SELECT FROM orders WHERE id = {key}")
    if isinstance(destination, Redis):
        return destination.client.exists(f"orders:{key}")
    if isinstance(destination, Nats):
        return jetstream(destination.port, "STREAM.INFO.trickle_out")["state"]["last_seq"] > key
    if isinstance(destination, Webhook):
        latest = http_json(destination.port, "GET", "/latest")["data"]["transactions"][-1]["changes"][-1]
        return latest.get("key") == {"id": key}
    assert isinstance(destination, OpenSearch)
    return destination.call("GET", f"/orders/_doc/{key}")["found"]


def latencies(session: Session, destination: Destination, count: int) -> list[float]:
    start_paused(session, destination).alter("ACTIVE")
    chance, times = random.Random(1), []
    for key in range(1, count + 2):
        time.sleep(chance.uniform(0, 0.04))
        session.execute(INSERT.format(key, key))
        start = time.perf_counter()
        while not has_arrived(destination, key):
            time.sleep(0.0002)
        times.append(time.perf_counter() - start)
    # The first has waited for the worker to start.
    return times[1:]


def rates(label: str, changes: int, seconds: tuple[float, float], at_least: float | None) -> Figure:
    ours, theirs = (changes / each for each in seconds)
    return Figure(label, ours / theirs, f"{ours:,.0f} / {theirs:,.0f} a second", at_least=at_least)


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    for kind in ALL_KINDS:
        with running(kind, for_speed=True) as destination, cluster.scratch_database() as database:
            session = database.connect()
            if isinstance(destination, Postgres):
                for name, (orders, each) in WORKLOADS.items():
                    orders = int(orders * scale)
                    yield rates(
                        f"postgres, {name}",
                        orders * 5 // 2,
                        against_replication(cluster, session, destination, orders, each),
                        1.0,
                    )
            else:
                yield from against_client(session, destination, int(DOCUMENTS * scale))
            yield Figure(
                f"{kind}, memory", memory_for(session, destination, int(1_000_000 * scale)), "", at_most=128, unit=" MB"
            )
            # Starting kcat to look for a row takes longer than the row does.
            if isinstance(destination, Kafka):
                continue
            cuts = statistics.quantiles(latencies(session, destination, max(int(500 * scale), 20)), n=100)
            yield Figure(f"{kind}, latency", cuts[49] * 1000, f"at p50; {cuts[98] * 1000:.2f} ms at p99", unit=" ms")
