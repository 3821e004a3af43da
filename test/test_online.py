"""Nobody waits for a fill: not when a table is created, converted or redefined."""

import pytest

from support.checks import ITEMS, TOTALS, StreamTable, inventory, raises
from support.streams import Group, create_stream
from support.waiting import Pending, WaitPoint, impatient, stopped_at, until

MANY = f"{ITEMS}; INSERT INTO item SELECT n, n % 50, n FROM generate_series(10, 5000) n"
WRITE = "UPDATE item SET amount = amount + 1, note = repeat(md5(amount::text), 2) WHERE id % 7 = 0"
WIDER = "SELECT kind, max(note) AS note, sum(amount::numeric) AS total, count(*) AS items FROM item GROUP BY kind"


def existing(session, name, query):
    table = object.__new__(StreamTable)
    table.session, table.name, table.query = session, name, query
    return table


@pytest.fixture
def user(database, session):
    """Of a source that is too large for a fill to be over at once. It fails rather than wait."""
    session.execute(MANY)
    return impatient(database)


def assert_follows(table, user, mode):
    if mode == "IMMEDIATE":
        table.check()
    else:
        table.refresh()
    user.execute("UPDATE item SET amount = 0, note = 'z' WHERE id < 20")
    table.check() if mode == "IMMEDIATE" else table.follow()
    table.session.execute("CREATE EXTENSION IF NOT EXISTS amcheck")
    table.session.execute(
        "SELECT bt_index_check(indexrelid, true) FROM pg_index WHERE indrelid = %s::regclass", (table.name,)
    )


@pytest.mark.parametrize("mode", ["AUTO", "IMMEDIATE"])
def test_writers_pass_a_first_fill(database, session, user, mode):
    with stopped_at(
        database, "refresh_applied", f"SELECT trickle.create_stream_table('t', '{TOTALS}', 'manual', '{mode}')"
    ):
        user.execute(WRITE)
        assert user.rows("SELECT work, rows_done > 0 FROM trickle.progress") == [("REFRESH", True)]
    assert_follows(existing(session, "t", TOTALS), user, mode)


def test_they_do_not_queue_while_an_open_writer_is_waited_for(database, session, other, user):
    with other.transaction():
        other.execute("DELETE FROM item WHERE id = 1")
        creation = Pending(database.connect(), f"SELECT trickle.create_stream_table('t', '{TOTALS}', 'manual')")
        creation.wait_until_blocked(session)
        user.execute(WRITE)
        with raises("55P03"):
            impatient(database).execute(f"SELECT trickle.create_stream_table('u', '{TOTALS}', 'manual')")
    creation.finish()
    existing(session, "t", TOTALS).check()


def test_ddl_that_queues_behind_the_creation_does_not_keep_its_worker_out(database, session, other, user):
    with other.transaction():
        other.execute("SELECT FROM item")
        ddl = Pending(database.connect(), "ALTER TABLE item ADD extra int").wait_until_blocked(session)
        StreamTable(other, "t", TOTALS)
    ddl.finish()


def test_capture_ends_if_the_creation_is_rolled_back(session, user):
    before = inventory(session)
    with raises("22012"):
        StreamTable(session, "t", "SELECT 1 / (id - 4000) FROM item")
    until(lambda: session.value("SELECT count(*) FROM pg_trigger") == before["pg_trigger"])
    assert inventory(session) == before


def test_a_transaction_that_has_written_to_the_source_fills_as_well(session, user):
    with session.transaction():
        session.execute(WRITE)
        totals = StreamTable(session, "totals", TOTALS)
    assert_follows(totals, user, "AUTO")


@pytest.mark.every_turn
@pytest.mark.parametrize("mode", ["AUTO", "IMMEDIATE"])
@pytest.mark.parametrize(
    "query", [WIDER, "SELECT id, kind, repeat(note, 999) AS note, amount AS total FROM item"], ids=["columns", "key"]
)
def test_readers_and_writers_pass_a_redefinition(database, session, user, mode, query):
    totals = StreamTable(session, "totals", TOTALS, refresh_mode=mode)
    session.execute("CREATE INDEX by_total ON totals (total)")
    above = StreamTable(session, "above", "SELECT sum(total) FROM totals")
    old = totals.contents()
    with stopped_at(database, "replacement_built", f"SELECT trickle.alter_stream_table('totals', '{query}')"):
        assert user.contents("TABLE totals") == old
        user.execute(WRITE)
        assert (user.contents("TABLE totals") == user.contents(TOTALS)) == (mode == "IMMEDIATE")
        assert user.rows("SELECT object::text FROM trickle.progress") == [("totals",)]
    totals.query = query
    totals.check()
    assert ("REINITIALIZE", "its query was changed") in totals.history("action, reason")
    assert_follows(totals, user, mode)
    assert session.value("SELECT to_regclass('by_total') IS NOT NULL AND to_regclass('totals_new') IS NULL")
    above.refresh()
    above.check()


def test_readers_do_not_queue_while_an_open_reader_is_waited_for(database, session, other, user):
    totals = StreamTable(session, "totals", TOTALS)
    with other.transaction():
        old = other.contents("TABLE totals")
        change = Pending(database.connect(), f"SELECT trickle.alter_stream_table('totals', '{WIDER}')")
        until(lambda: session.rows("SELECT FROM pg_locks WHERE locktype = 'virtualxid' AND NOT granted"))
        assert user.contents("TABLE totals") == old
    change.finish()
    totals.query = WIDER
    assert_follows(totals, user, "AUTO")


def test_an_older_snapshot_finds_the_new_rows_and_not_none(session, other, user):
    totals = StreamTable(session, "totals", TOTALS)
    other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    totals.alter(query=WIDER)
    assert other.contents("TABLE totals") == totals.contents() == other.contents(WIDER)


def test_new_rows_have_to_satisfy_the_users_constraints(session, user):
    totals = StreamTable(session, "totals", "SELECT id, amount FROM item")
    session.execute("CREATE UNIQUE INDEX ON totals (amount); ALTER TABLE totals ALTER amount SET NOT NULL")
    for amount, sqlstate in [("1", "23505"), ("nullif(amount, 9)", "23502")]:
        with raises(sqlstate):
            totals.alter(query=f"SELECT id, {amount} AS amount, kind FROM item")
    user.execute("DELETE FROM item WHERE id = 1")
    totals.follow()


def test_a_group_hears_of_a_replacement(session, user):
    totals = StreamTable(session, "totals", TOTALS, refresh_mode="IMMEDIATE")
    create_stream(session, "totals")
    group = Group.create(session)
    totals.alter(query=TOTALS.replace("FROM item", "FROM item WHERE id > 9"))
    assert [row.new["rows_changed"] for row in group.take()] == [True]


def test_a_function_that_is_replaced_during_the_fill_counts(database, session, user):
    define = "CREATE OR REPLACE FUNCTION scaled(int) RETURNS int IMMUTABLE RETURN $1 * {}"
    session.execute(define.format(2))
    # The server may lock a function that the query names itself.
    session.execute("CREATE FUNCTION shown(int) RETURNS int IMMUTABLE RETURN scaled($1)")
    totals = StreamTable(session, "totals", TOTALS)
    totals.query = "SELECT id, shown(amount) FROM item"
    with stopped_at(database, "replacement_built", f"SELECT trickle.alter_stream_table('totals', '{totals.query}')"):
        user.execute(define.format(3))
    totals.check()


@pytest.mark.every_turn
def test_readers_and_writers_pass_a_conversion(database, session, user):
    query = "SELECT id, amount FROM item"
    session.execute(f"CREATE MATERIALIZED VIEW copy AS {query}; CREATE UNIQUE INDEX ON copy (id); {WRITE}")
    old, size = session.contents("TABLE copy"), session.value("SELECT pg_relation_size('copy')")
    with stopped_at(database, "replacement_built", "SELECT trickle.convert_materialized_view('copy', 'manual')"):
        user.execute("DELETE FROM item WHERE id = 1")
        assert user.contents("TABLE copy") == old
    copy = existing(session, "copy", query)
    copy.check()
    assert session.value("SELECT pg_relation_size('copy')") <= size
    assert_follows(copy, user, "AUTO")


@pytest.mark.slow
def test_a_crash_leaves_the_old_table_or_the_new(new_cluster):
    cluster = new_cluster({"wal_level": "minimal", "max_wal_senders": 0, "wal_skip_threshold": 0})
    database = cluster.create_database()
    session = database.connect()
    session.execute(MANY)
    StreamTable(session, "totals", TOTALS)
    change = f"SELECT trickle.alter_stream_table('totals', '{WIDER}')"
    with WaitPoint(database, "replacement_built") as stop:
        Pending(database.connect(), change).wait_until_blocked(stop.holder)
        cluster.kill()
    cluster.start()
    for query in (TOTALS, WIDER):
        session = database.connect()
        totals = existing(session, "totals", query)
        totals.check()
        session.execute(WRITE)
        totals.refresh()
        assert_follows(totals, session, "AUTO")
        session.execute(change)
        cluster.kill()
        cluster.start()
