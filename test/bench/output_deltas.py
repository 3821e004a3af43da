"""A graph refresh after 1% of 500,000 orders change, with output delta consumers / without; the WAL and the buffers of
a refresh that has no consumer, as an EXTERNAL table / as a MANAGED one; and reading a batch of 100 rows beside a
million retained rows / alone."""

from collections.abc import Iterator
from functools import partial

from support import Cluster, Session
from support.outputs import Consumer, call, refresh_graph

from .measure import ABOUT_THE_SAME, Figure, check_contents, interleave, ratio, timed
from .shop import QUERIES, Shop


def create_external(session: Session, name: str, query: str) -> str:
    """Returns the statement that refreshes it."""
    session.create_stream_table(name, query)
    call(session, "set_orchestration_mode", name, "EXTERNAL")
    digest = call(session, "graph_contract", [name])[0].graph_digest.hex()
    return f"SELECT trickle.refresh_graph_strict('{{{name}}}', '\\x{digest}', 'ERROR')"


def with_consumers(shop: Shop, name: str) -> Iterator[Figure]:
    session = shop.session
    statement = create_external(session, name, QUERIES[name])
    shop.settle()

    def time_refresh(count: int) -> float:
        consumers = [Consumer(session, name, f"reader_{number}") for number in range(count)]
        for consumer in consumers:
            with session.transaction():
                (begun,) = consumer.call("begin_output_delta_resnapshot")
                consumer.call("ack_output_delta_resnapshot", begun.resnapshot_token)
        # Registering has made the session forget its plans.
        for _ in range(2):
            shop.change(shop.orders // 100)
            seconds = timed(session.execute, statement)
        for consumer in consumers:
            consumer.call("drop_output_delta_consumer")
        return seconds

    for count in (1, 10):
        times = interleave(5, partial(time_refresh, count), partial(time_refresh, 0))
        yield ratio(f"{name}, {count}", *times, at_most=1.4)
    check_contents(session, name, QUERIES[name])
    session.execute(f"DROP TABLE {name}")


def without_consumers(shop: Shop) -> Iterator[Figure]:
    session = shop.session
    external = create_external(session, "measured", QUERIES["filter"])

    def cost(mode: str, counters: list[str]) -> float:
        call(session, "set_orchestration_mode", "measured", mode)
        statement = external if mode == "EXTERNAL" else "SELECT trickle.refresh_stream_table('measured')"
        for _ in range(2):
            shop.change(shop.orders // 100)
            plan = session.value(f"EXPLAIN (ANALYZE, BUFFERS, WAL, FORMAT JSON) {statement}")[0]["Plan"]
        return float(sum(plan[counter] for counter in counters))

    for label, counters in (("WAL bytes", ["WAL Bytes"]), ("buffers", ["Shared Hit Blocks", "Shared Read Blocks"])):
        above, below = interleave(5, partial(cost, "EXTERNAL", counters), partial(cost, "MANAGED", counters))
        yield Figure(f"no consumer, {label}", above / below, f"{above:.0f} / {below:.0f}", at_most=1.05)
    session.execute("DROP TABLE measured")


def batch_reader(session: Session, name: str, retained: int) -> str:
    """Returns a query for a batch of 100 rows that follows so many others."""
    session.execute(f"CREATE TABLE {name}_source (id int PRIMARY KEY)")
    create_external(session, name, f"TABLE {name}_source")
    consumer = Consumer(session, name).resnapshot()
    for first, last in ((1, retained), (-100, -1)):
        session.execute(f"INSERT INTO {name}_source SELECT generate_series({first}, {last})")
        refresh_graph(session, name)
    return f"SELECT count(id) FROM {consumer.relation} WHERE _batch_token = 2"


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    shop = Shop(cluster.create_database().connect(), scale / 4)
    for name in ("filter", "by_customer"):
        yield from with_consumers(shop, name)
    yield from without_consumers(shop)

    sessions = [cluster.create_database().connect() for _ in range(2)]
    readers = [
        partial(timed, session.execute, batch_reader(session, "numbers", retained))
        for session, retained in zip(sessions, (round(1_000_000 * scale), 0))
    ]
    yield ratio("reading a batch", *interleave(51, *readers), at_most=ABOUT_THE_SAME)
