"""Changes a second that read_stream() gives, in pages of 1,000 / that wal2json (format 2) decodes from the same writes.
The server counts the rows of both. wal2json runs in a cluster without the extension, with no old rows to print.
"With ordering" adds the relay's work, which otherwise is done in the background. Then: the size of the extension's
tables with ten groups / one; and the most private memory (RssAnon, read every 5 ms) of the writer, the relay, the
decoder or the reader of one transaction of 5 million rows."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from support import Cluster, Database, Session
from support.checks import set_capture
from support.streams import Group, create_stream

from .measure import Figure, interleave, timed, twin_of
from .memory import peak_megabytes

SETTINGS = {"wal_level": "logical", "trickle.max_retention": "8GB"}
METHODS = ["TRIGGER", "WAL"]
ORDERS = "CREATE TABLE orders (id bigint PRIMARY KEY, customer int, amount numeric, status text, placed timestamptz)"
INSERT = "INSERT INTO orders SELECT n, n % 1000, n % 9973 / 100.0, 'new', now() FROM generate_series({}, {}) n"
STEPS = [
    INSERT,
    "UPDATE orders SET status = 'paid' WHERE id BETWEEN {} AND {}",
    "DELETE FROM orders WHERE id BETWEEN {} AND {}",
]
# How many orders there are, and how many of them each transaction changes.
WORKLOADS = {"small": (30_000, 1), "bulk": (200_000, 100_000)}
PAGE = """
    SELECT count(*), max(stream_position), max(ordinal) FILTER (WHERE ordinality = 1000),
        sum(jsonb_hash(new)) FILTER (WHERE %s)
    FROM trickle.read_stream('s', %s, %s, 1000, %s, %s) WITH ORDINALITY"""
WORKERS = "SELECT task, pid FROM trickle.tasks WHERE task IN ('relay', 'decoder') AND pid IS NOT NULL"
DECODE = """SELECT count(*) FROM pg_logical_slot_peek_changes(
    'peer', NULL, NULL, 'format-version', '2', 'include-transaction', 'false')"""


def write(session: Session, orders: int, each: int) -> int:
    """Returns the number of changes."""
    session.execute("SET synchronous_commit = off")
    for step in STEPS:
        change = step.format("low", f"least(low + {each - 1}, {orders})")
        session.execute(f"DO $$BEGIN FOR low IN 1..{orders} BY {each} LOOP {change}; COMMIT; END LOOP; END$$")
    session.execute("RESET synchronous_commit; CHECKPOINT")
    return orders * len(STEPS)


def read(group: Group, changes: int, with_digest: bool = False) -> int:
    """Returns the sum of the hashes of the new rows."""
    position, ordinal, digest = None, None, 0
    while changes > 0:
        arguments = (with_digest, group.name, group.token, position, ordinal)
        ((count, last, last_ordinal, hashes),) = group.session.execute(PAGE, arguments).fetchall()
        if count > 0:
            position, ordinal, changes, digest = last, last_ordinal, changes - count, digest + (hashes or 0)
    if changes != 0:
        raise AssertionError("the stream has more changes than were made")
    return digest


def await_changes(group: Group) -> None:
    if not group.call("wait_for_stream", "10 min"):
        raise AssertionError("the stream has no changes")


def prepare(database: Database, method: str) -> Session:
    session = database.connect(prepare_threshold=5)
    session.execute(ORDERS)
    create_stream(session, "orders")
    set_capture(session, method, "orders")
    return session


def compare(cluster: Cluster, peer: Cluster, name: str, scale: float) -> Iterator[Figure]:
    orders, each = round(WORKLOADS[name][0] * scale), WORKLOADS[name][1]
    with peer.scratch_database(extension=False) as baseline:
        decoder = baseline.connect()
        decoder.execute(ORDERS)
        # Recent minor versions want to be told which plug-ins may be used.
        decoder.execute(
            "SELECT set_config(name, 'wal2json', false) FROM pg_settings WHERE name = 'output_plugin_libraries'"
        )
        decoder.execute("SELECT pg_create_logical_replication_slot('peer', 'wal2json', temporary => true)")
        changes = write(decoder, orders, each)

        def decode() -> None:
            if decoder.value(DECODE) != changes:
                raise AssertionError("wal2json has another number of changes than were made")

        for method in METHODS:
            with cluster.scratch_database() as database:
                group = Group.create(prepare(database, method))
                # The relay leaves a stream alone while it is being altered.
                with database.connect() as holder, holder.transaction():
                    holder.execute("SELECT trickle.alter_stream('s')")
                    write(database.connect(), orders, each)
                ordering = timed(await_changes, group)
                ours, theirs = interleave(5, lambda: timed(read, group, changes), lambda: timed(decode))
                detail = f"{changes / ours:,.0f} / {changes / theirs:,.0f} a second"
                yield Figure(f"{name}, {method}", theirs / ours, detail, at_least=1.0)
                yield Figure("  with ordering", theirs / (ours + ordering), f"{ordering * 1000:.0f} ms more")
        decoder.execute("SELECT pg_drop_replication_slot('peer')")


def stored_bytes(cluster: Cluster, groups: int, scale: float) -> int:
    size = """SELECT sum(pg_total_relation_size(oid)) FROM pg_class
        WHERE relkind = 'r' AND relnamespace IN ('trickle_store'::regnamespace, 'trickle_relay'::regnamespace)"""
    with cluster.scratch_database() as database:
        session = prepare(database, "TRIGGER")
        session.execute(INSERT.format(-round(100_000 * scale), -1))
        readers = [Group.create(session, "SNAPSHOT", f"g{number}") for number in range(groups)]
        changes = write(session, round(200_000 * scale), 100) + round(100_000 * scale) + 2
        for reader in readers:
            read(reader, changes)
        return int(session.value(size))


def huge_transaction(cluster: Cluster, method: str, rows: int) -> Figure:
    with cluster.scratch_database() as database, ThreadPoolExecutor(4) as pool:
        group, writer = Group.create(prepare(database, method)), database.connect()
        group.read()
        pids = {name: pid for name, pid in writer.rows(WORKERS)}
        pids.update(writer=writer.info.backend_pid, reader=group.session.info.backend_pid)
        done = threading.Event()
        peaks = {name: pool.submit(peak_megabytes, pid, done) for name, pid in pids.items()}
        try:
            writer.execute(INSERT.format(1, rows))
            await_changes(group)
            digest = read(group, rows, with_digest=True)
        finally:
            done.set()
        if digest != writer.value("SELECT sum(jsonb_hash(to_jsonb(orders))) FROM orders"):
            raise AssertionError("the stream differs from its table")
        detail = ", ".join(f"{name} {peak.result():.0f}" for name, peak in peaks.items())
        return Figure(
            f"5 million rows, {method}", max(peak.result() for peak in peaks.values()), detail, at_most=128, unit=" MB"
        )


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    if (cluster.pkglibdir / "wal2json.so").exists():
        with twin_of(cluster) as peer:
            for name in WORKLOADS:
                yield from compare(cluster, peer, name, scale)
    else:
        print("  wal2json is not installed for this server, so there is no comparison with it")
    ten, one = stored_bytes(cluster, 10, scale), stored_bytes(cluster, 1, scale)
    yield Figure("ten groups / one", round(ten / one, 2), f"{ten:,} / {one:,} bytes", at_most=1.0)
    for method in METHODS:
        yield huge_transaction(cluster, method, round(5_000_000 * scale))
