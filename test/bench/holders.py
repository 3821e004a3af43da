"""The processor time of the backends of four holders / of one, to read and acknowledge the same changes of a group with
eight partitions. The client takes every row, in pages of 1,000, and renews its lease for each. The holders take turns,
and each trial is of changes that nobody has read yet. Then a backfill: its time / that of a whole snapshot."""

from collections.abc import Iterator
from pathlib import Path

from support import Cluster, Session
from support.streams import Group, create_stream, hold_shares

from .measure import Figure, interleave, ratio, timed

SETTINGS = {"trickle.max_retention": "8GB"}
OUTBOX = "CREATE TABLE outbox (id bigserial PRIMARY KEY, order_id bigint, topic text, payload jsonb)"
POST = """INSERT INTO outbox (order_id, topic, payload)
    SELECT n * 7919::bigint % 10007, 'order.paid', jsonb_build_object('order', n, 'total', n % 997, 'currency', 'EUR')
    FROM generate_series({}, {}) n"""
READ = "SELECT * FROM trickle.read_stream('s', %s, %s, 1000, %s, %s)"


def post(session: Session, events: int, each: int) -> None:
    insert = POST.format("low", f"low + {each - 1}")
    session.execute("SET synchronous_commit = off")
    session.execute(f"DO $$BEGIN FOR low IN 1..{events} BY {each} LOOP {insert}; COMMIT; END LOOP; END$$")


def processor_seconds(holders: list[Group]) -> float:
    stats = (Path(f"/proc/{holder.session.info.backend_pid}/schedstat").read_text() for holder in holders)
    return sum(int(stat.split()[0]) for stat in stats) / 1e9


def consume(holders: list[Group], events: int) -> None:
    places: list[tuple[int | None, int | None]] = [(None, None)] * len(holders)
    while events > 0:
        for number, holder in enumerate(holders):
            holder.lease(str(number))
            page = holder.session.execute(READ, (holder.name, holder.token, *places[number])).pgresult
            assert page is not None
            events -= page.ntuples
            if page.ntuples:
                position, ordinal, is_last = (page.get_value(page.ntuples - 1, column) or b"" for column in (1, 2, 3))
                places[number] = (int(position), int(ordinal))
                if is_last == b"t":
                    holder.ack(int(position))
    if events != 0:
        raise AssertionError("the holders got more changes than were made")


def compare(cluster: Cluster, events: int, each: int) -> Figure:
    with cluster.scratch_database() as database:
        session = database.connect()
        session.execute(OUTBOX)
        create_stream(session, "outbox")

        def trial(count: int) -> float:
            group = Group.create(session, holder=None, partitions=8, partition_by={"outbox": ["order_id"]})
            holders = hold_shares(session, [str(number) for number in range(count)])
            post(session, events, each)
            for holder in holders:
                holder.session = database.connect(prepare_threshold=0)
                holder.call("wait_for_stream", "1 min")
            before = processor_seconds(holders)
            consume(holders, events)
            spent = processor_seconds(holders) - before
            group.call("drop_group", False, group.name)
            for holder in holders:
                holder.session.close()
            return spent

        four, one = interleave(5, lambda: trial(4), lambda: trial(1))
        return ratio(f"{events:,}, by {each}", four, one, at_most=1.3)


def backfill(cluster: Cluster, rows: int) -> Figure:
    with cluster.scratch_database() as database:
        session = database.connect()
        session.execute(f"{OUTBOX}; {POST.format(1, rows)}")
        create_stream(session, "outbox")
        group = Group.create(session, holder="0")

        def in_pieces() -> None:
            group.call("backfill_group", ["outbox"])
            consume([group], rows)

        def whole() -> None:
            session.execute("UPDATE outbox SET topic = topic WHERE id = 1")
            group.call("reset_group", "SNAPSHOT", group.name)
            consume([group], rows + 2)

        return ratio(f"backfill of {rows:,}", *interleave(3, lambda: timed(in_pieces), lambda: timed(whole)))


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    for events in (50_000, 500_000):
        for each in (1, 10, 1000):
            yield compare(cluster, max(round(events * scale) // each, 1) * each, each)
    for rows in (100_000, 1_000_000):
        yield backfill(cluster, max(round(rows * scale), 1))
