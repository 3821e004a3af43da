"""From sending a one-row INSERT until a '0s' stream table shows it on another server / the same on one server alone.
All the servers share this machine, so a network's round trips come on top."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from support import Cluster, Session
from support.destinations import Postgres
from support.replication import PUBLISHER, SUBSCRIBER, standby_of, subscribe
from support.streams import create_stream
from support.syncs import Sync, create_server
from support.waiting import until

from .latency import create_source, time_until_visible, watch
from .measure import Figure, Trial, check_contents, ratio, take_turns

SHARDS = 3


def trial(writer: Session, reader: Session, stream_table: str) -> Trial:
    return partial(time_until_visible, writer, "event", stream_table, reader)


def subscriber(servers: ExitStack, shards: int) -> tuple[Session, Session, str]:
    """Writes go to the first of the shards."""
    reader = servers.enter_context(Cluster(SUBSCRIBER)).create_database().connect()
    watch(reader, "event")
    for number in reversed(range(shards)):
        source = servers.enter_context(Cluster(PUBLISHER)).database()
        writer = source.connect()
        create_source(writer, "event")
        writer.execute("CREATE PUBLICATION everything FOR TABLE event")
        subscribe(reader, source, f"shard_{number}")
    return writer, reader, "event_0"


def standby(servers: ExitStack, wal_writer_delay: str) -> tuple[Session, Session, str]:
    primary = servers.enter_context(Cluster({"wal_writer_delay": wal_writer_delay}))
    database = primary.create_database()
    watch(writer := database.connect(), "event")
    return writer, servers.enter_context(standby_of(primary)).database(database.name).connect(), "event_0"


def synced(servers: ExitStack) -> tuple[Session, Session, str]:
    writer, far = servers.enter_context(Cluster()).create_database().connect(), Postgres(
        servers.enter_context(Cluster())
    )
    create_stream(writer, watch(writer, "event"))
    create_server(writer, "postgres", far.options())
    Sync(writer, far).create()
    until(lambda: far.session.rows("SELECT FROM pg_tables WHERE tablename = 'event_0'"))
    far.session.execute("CREATE EXTENSION trickle")
    far.session.create_stream_table("further", "SELECT kind, events FROM event_0", schedule="0s")
    return writer, far.session, "further"


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    alone = cluster.create_database().connect()
    base = trial(alone, alone, watch(alone, "event"))
    layouts: dict[str, Callable[[ExitStack], tuple[Session, Session, str]]] = {
        "a subscriber": partial(subscriber, shards=1),
        f"one of {SHARDS} shards": partial(subscriber, shards=SHARDS),
        "a standby": partial(standby, wal_writer_delay="200ms"),
        "  wal_writer_delay 5ms": partial(standby, wal_writer_delay="5ms"),
        "a synced server": synced,
    }
    for label, layout in layouts.items():
        with ExitStack() as servers:
            writer, reader, last = layout(servers)
            far, near = take_turns(max(5, round(200 * scale)), trial(writer, reader, last), base)
            check_contents(reader, last, "VALUES (1, {})".format(writer.value("SELECT count(*) FROM event")))
            figure = ratio(label, statistics.median(far), statistics.median(near))
            figure.detail += f"; p99 {statistics.quantiles(far, n=100, method='inclusive')[-1] * 1000:.1f} ms"
            yield figure
