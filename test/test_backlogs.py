"""A backlog that can be read is delivered, and only a confirmed call discards one."""

import re
import threading
from contextlib import suppress

import psycopg
import pytest

from conftest import LOGICAL
from support.checks import ITEMS, StreamTable, capture_of, raises, set_capture, triggers_off, triggers_on
from support.replication import standby_of
from support.streams import Group, Mirror, brief, create_stream
from support.waiting import WaitPoint, until

OUTBOX = "CREATE TABLE outbox (id int PRIMARY KEY)"
MIGRATION = "ALTER TABLE item ADD gift boolean NOT NULL DEFAULT false"


def emit(session, number):
    session.execute(f"INSERT INTO outbox VALUES ({number}); DELETE FROM outbox WHERE id = {number}")


def emitted(rows):
    return [row.new["id"] for row in rows if (row.relation, row.op) == ("public.outbox", "INSERT")]


def start(session, start="SNAPSHOT", **options):
    session.execute(ITEMS + ";" + OUTBOX)
    create_stream(session, "item", "outbox")
    group = Group.create(session, start, **options)
    group.take()
    return group


def ordered(group):
    """Returns once the relay has given positions to all that is committed."""
    group.read(10000)


def check_copy(session, rows):
    """From the last snapshot on, the rows give the table exactly."""
    mirror = Mirror()
    for row in rows[max(i for i, row in enumerate(rows) if row.op == "SNAPSHOT_BEGIN") :]:
        mirror.apply(row)
    mirror.check(session, "item")


def follow_advice(group):
    advice = until(
        lambda: group.session.rows("SELECT next_step FROM trickle.health() WHERE component = 'checkpoint'")[0][0]
    )
    group.session.execute("SELECT " + re.search(r"trickle\.reset_group\(.*?\)", advice)[0])
    group.lease()


@pytest.fixture
def group(session):
    return start(session)


def test_a_resumed_group_gets_its_backlog_and_then_a_snapshot(session, group):
    session.execute(MIGRATION)
    emit(session, 1)
    assert brief(group.take()) == ["SCHEMA."]
    group.alter("ACTIVE")
    emit(session, 2)
    rows = group.take(max_rows=2)
    assert brief(rows[:3]) == ["INSERT 1", "DELETE 1.", "SNAPSHOT_BEGIN"] and emitted(rows) == [1, 2]
    check_copy(session, rows)
    assert not group.shown("is_in_snapshot")


def test_no_change_is_lost_or_repeated_around_a_snapshot_that_is_taken_under_load(database, session, group):
    stop, counts = threading.Event(), [0, 0]

    def write(writer):
        with database.connect() as own:
            while not stop.is_set():
                counts[writer] += 1
                with own.transaction(), own.transaction():
                    own.execute("UPDATE item SET amount = amount + 1 WHERE id = %s", (writer + 1,))
                    emit(own, counts[writer] * 2 + writer)

    writers = [threading.Thread(target=write, args=(writer,)) for writer in (0, 1)]
    rows = []
    try:
        for writer in writers:
            writer.start()
        for number in range(4):
            session.execute(f"ALTER TABLE item ADD c{number} int DEFAULT 1")
            while group.shown("status") == "ACTIVE":
                rows += group.take(100000)
            group.alter("ACTIVE")
    finally:
        stop.set()
        for writer in writers:
            writer.join()
    rows += group.take()
    assert sorted(emitted(rows)) == sorted(n * 2 + writer for writer in (0, 1) for n in range(1, counts[writer] + 1))
    check_copy(session, rows)


def test_the_resuming_transactions_own_writes_follow_the_snapshot(session, group):
    session.execute(MIGRATION)
    group.take()
    with session.transaction():
        emit(session, 1)
        session.execute("DELETE FROM item WHERE id = 1")
        group.alter("ACTIVE")
    rows = group.take()
    assert emitted(rows) == [1]
    check_copy(session, rows)


def test_another_selection_keeps_the_backlog_behind_an_unread_snapshot(session):
    session.execute(ITEMS + ";" + OUTBOX)
    create_stream(session, "item", "outbox")
    group = Group.create(session, "SNAPSHOT", tables=["outbox"])
    emit(session, 1)
    group.alter(tables=["item", "outbox"])
    group.lease()
    rows = group.take()
    assert emitted(rows) == [1]
    check_copy(session, rows)


def test_the_backlog_of_a_table_that_a_copy_has_replaced_is_delivered(session):
    group = start(session, "LATEST", tables=["outbox"])
    emit(session, 1)
    ordered(group)
    session.execute(f"ALTER TABLE outbox RENAME TO old; ALTER INDEX outbox_pkey RENAME TO old_pkey; {OUTBOX}")
    session.execute("SELECT trickle.alter_stream('s', '{item, outbox}')")
    group.alter("ACTIVE")
    emit(session, 2)
    assert emitted(group.take()) == [1, 2]


@pytest.mark.parametrize("is_mended_by_a_table", [False, True])
def test_what_precedes_a_gap_is_delivered_and_so_is_what_follows(session, other, group, is_mended_by_a_table):
    totals = StreamTable(session, "totals", "SELECT count(*) FROM outbox")
    emit(session, 1)
    ordered(group)
    with session.transaction():
        session.execute(f"{triggers_off('outbox')}; INSERT INTO outbox VALUES (-1)")
        session.execute(f"DELETE FROM outbox; {triggers_on('outbox')}")
        if is_mended_by_a_table:
            totals.follow("REINITIALIZE")
    until(lambda: session.value("SELECT head_position FROM trickle.streams") > 2)
    assert group.shown("status") == "RESEED_REQUIRED"
    emit(session, 2)
    before = group.read()
    assert emitted(before) == [1]
    with raises("TK046"):
        group.ack(before[-1].stream_position + 1)
    group.ack(before[-1].stream_position)
    with raises("TK041"):
        group.read()
    follow_advice(group)
    rows = group.take()
    assert emitted(rows) == [2]
    check_copy(session, rows)


@pytest.mark.slow
def test_the_advice_after_a_failover_loses_nothing(new_cluster, method):
    primary = new_cluster(LOGICAL)
    database = primary.create_database()
    session = database.connect()
    group = start(session)
    set_capture(session, method, "outbox")
    until(lambda: capture_of(session, "outbox") == method)
    with standby_of(primary) as standby:
        emit(session, 1)
        ordered(group)
        written = session.value("SELECT pg_logical_emit_message(true, 'test', '')")
        group.session = session = standby.database(database.name).connect()
        until(lambda: session.value("SELECT pg_last_wal_replay_lsn() >= %s", (written,)))
        primary.stop("immediate")
        session.execute("SELECT pg_promote()")
        until(lambda: method == "TRIGGER" or session.value("SELECT head_position FROM trickle.streams") > 2)
        emit(session, 2)
        follow_advice(group)
        assert emitted(group.take()) == [1, 2]


def test_reading_from_before_the_checkpoint_is_an_error(session, group):
    emit(session, 1)
    emit(session, 2)
    rows = group.take()
    for row in rows[:-1]:
        with raises("TK046", "before the checkpoint"):
            group.read(after=row)
    assert group.read(after=rows[-1]) == []


@pytest.mark.parametrize(
    "drop, confirmed",
    [
        ("SELECT trickle.drop_group('s', 'g')", "SELECT trickle.drop_group('s', 'g', confirm => 'g')"),
        ("SELECT trickle.drop_stream('s')", "SELECT trickle.drop_stream('s', confirm => 's')"),
        ("DROP VIEW trickle_streams.s", "DROP VIEW trickle_streams.s CASCADE"),
    ],
)
def test_dropping_a_backlog_takes_a_confirmation(session, drop, confirmed):
    group = start(session, tables=["outbox"])
    session.execute("DELETE FROM item")
    session.execute(f"BEGIN; {drop}; ROLLBACK")
    emit(session, 1)
    with raises("22023"):
        session.execute(drop)
    assert emitted(group.read()) == [1]
    session.execute(confirmed)
    assert session.rows("TABLE trickle.groups") == []


def test_so_does_dropping_a_transformation_that_has_one(session, group):
    session.execute("CREATE FUNCTION fail(jsonb) RETURNS int RETURN 1 / (jsonb_array_length($1) * 0)")
    session.execute("""SELECT trickle.create_transformation('t', 's', 'fail(jsonb)', '{"on_error": "quarantine"}')""")
    emit(session, 1)
    until(lambda: session.rows("TABLE trickle.quarantine"))
    with raises("22023"):
        session.execute("SELECT trickle.drop_transformation('t')")
    session.execute("SELECT trickle.drop_transformation('t', confirm => 't')")


@pytest.mark.slow
def test_large_transactions_cut_off_no_consumer_that_had_no_backlog(new_cluster, method):
    session = new_cluster({**LOGICAL, "trickle.max_retention": "256kB"}).create_database().connect()
    group = start(session, "LATEST")
    set_capture(session, method)
    fill = "INSERT INTO item SELECT n, 0, 0, repeat('x', 100) FROM generate_series({}, {}) n"
    session.execute(fill.format(100, 20099))
    session.execute("UPDATE item SET kind = 1 WHERE id >= 100")
    # A janitor that has moved the writers on has looked at the cap first.
    until(lambda: session.value("SELECT max(cardinality(segments)) FROM trickle_store.source") > 1)
    assert len(group.take()) == 40000

    for first in (30000, 40000):
        session.execute(fill.format(first, first + 4999))
    assert len(group.take()) == 10000

    # Only writes call the janitor here, so they go on while the reader stays away.
    write = "UPDATE item SET amount = amount + 1 WHERE id < 2000; SELECT pg_sleep(0.2)"
    until(lambda: session.execute(write) and group.shown("status") == "RESEED_REQUIRED")


@pytest.mark.parametrize("waits_for_a_writer", [False, True])
def test_a_break_in_one_table_loses_no_change_to_another(new_cluster, method, waits_for_a_writer):
    database = new_cluster(LOGICAL).create_database()
    session, other = database.connect(), database.connect()
    group = start(session, "LATEST")
    set_capture(session, method, "outbox")
    with other.transaction():
        if not waits_for_a_writer:
            other.execute("INSERT INTO outbox VALUES (1)")
            other.execute(triggers_off("item"))
        else:
            session.execute(f"INSERT INTO outbox VALUES (1); {triggers_off('item')}")
            other.execute("DELETE FROM item")
            until(lambda: group.shown("status") == "RESEED_REQUIRED")
        emit(session, 2)
    emit(session, 3)
    with raises("22023"):
        session.execute("SELECT trickle.drop_group('s', 'g')")
    until(lambda: session.value("SELECT status FROM trickle.streams") == "ACTIVE" != group.shown("status"))
    until(lambda: session.rows("SELECT FROM pg_trigger WHERE tgrelid = 'item'::regclass AND tgenabled = 'D'") == [])
    rows = []
    with suppress(psycopg.Error):
        rows = group.read()
        group.ack(rows[-1].stream_position)
    follow_advice(group)
    assert sorted(emitted(rows + group.take())) == [1, 2, 3]


def test_a_change_that_the_relay_has_yet_to_order_is_a_backlog(session, group):
    with raises("22023"):
        session.execute("INSERT INTO outbox VALUES (1); SELECT trickle.drop_stream('s')")


@pytest.mark.slow
def test_a_change_that_has_yet_to_be_decoded_is_a_backlog(new_cluster):
    database = new_cluster(LOGICAL).create_database()
    session = database.connect()
    group = start(session, "LATEST")
    set_capture(session, "WAL", "outbox")
    with WaitPoint(database, "decoder_stored") as stop:
        emit(session, 1)
        until(stop.stopped)
        with raises("22023"):
            session.execute("SELECT trickle.drop_group('s', 'g')")
    assert emitted(group.take()) == [1]


def test_drop_owned_needs_cascade_for_a_backlog(session, new_user):
    owner = new_user()
    start(owner)
    emit(owner, 1)
    with raises("22023", "CASCADE"):
        session.execute(f"DROP OWNED BY {owner.value('SELECT current_user')}")


def test_reading_from_within_an_acknowledged_snapshot_is_an_error(session):
    group = start(session, "LATEST")
    for how in ("SNAPSHOT", "RESUME"):
        group.reset(how)
        rows = group.take()
        with raises("TK046"):
            group.read(after=rows[-2])
        assert group.read(after=rows[-1]) == []


def test_a_selected_key_is_followed_through_the_rename_of_its_label(session):
    session.execute("CREATE TYPE size AS ENUM ('s', 'l'); CREATE TABLE box (size size PRIMARY KEY, n int)")
    create_stream(session, "box")
    group = Group.create(session, tables=["box"], keys={"box": [{"size": "s"}]}, on_schema_change="dynamic")
    session.execute("INSERT INTO box VALUES ('s', 1), ('l', 1)")
    session.execute("ALTER TYPE size RENAME VALUE 's' TO 'small'")
    session.execute("UPDATE box SET n = 2")
    assert [row.key for row in group.take() if row.key] == [{"size": "s"}, {"size": "small"}]
