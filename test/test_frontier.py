"""Each committed change is applied exactly once, however writers and refreshes interleave."""

import pytest

from conftest import LOGICAL
from support.checks import TOTALS, VIEWS, StreamTable, raises, set_capture
from support.streams import Group, brief, create_stream
from support.waiting import Pending, WaitPoint, impatient, stopped_at, until

# Dropping a table cleans up its sources there and then.
REFRESH_AND_CLEAN_UP = f"""SELECT trickle.refresh_stream_table('totals');
                           SELECT trickle.create_stream_table('brief', '{TOTALS}'); DROP TABLE brief"""
REFRESH_POINTS = ["refresh_locked", "refresh_snapshot", "refresh_applied", "refresh_finalized"]


@pytest.mark.parametrize("rows", [1, 40_000], ids=["in_memory", "flushed"])
def test_idle_writer_holds_back_nothing_and_loses_nothing(session, other, totals, rows):
    other.execute(f"BEGIN; INSERT INTO item SELECT generate_series(100, 99 + {rows})")
    for id in (10, 11):
        session.execute("INSERT INTO item VALUES (%s)", (id,))
        totals.follow()
    other.execute("COMMIT")
    assert totals.follow().rows_inserted == 1


def test_commits_in_the_reverse_order_of_their_writes(database, totals):
    writers = [database.connect() for _ in range(4)]
    for number, writer in enumerate(writers):
        writer.execute(f"BEGIN; INSERT INTO item VALUES ({10 + number})")
    for writer in reversed(writers):
        writer.execute("COMMIT")
        totals.follow()


def test_writer_that_has_flushed_but_not_committed(database, totals):
    with stopped_at(database, "capture_flushed", "INSERT INTO item VALUES (10)"):
        impatient(database).execute("INSERT INTO item VALUES (11)")
        totals.follow()
    totals.follow()


@pytest.mark.parametrize("end, action", [("COMMIT", "DIFFERENTIAL"), ("ROLLBACK", "NO_DATA")])
def test_prepared_writer(session, other, totals, end, action):
    other.execute("BEGIN; INSERT INTO item VALUES (10); SAVEPOINT a; DELETE FROM item WHERE id = 1")
    other.execute("PREPARE TRANSACTION 'writer'")
    other.execute("INSERT INTO item VALUES (11)")
    totals.follow()
    session.execute(f"{end} PREPARED 'writer'")
    totals.follow(action)


@pytest.mark.every_turn
def test_writer_in_the_middle_of_its_prepare_is_applied_once(new_cluster, method):
    """While it waits for a standby, a snapshot lists it twice: as a backend's, and as a prepared transaction."""
    settings = {"max_prepared_transactions": 1, "synchronous_standby_names": "absent", "synchronous_commit": "local"}
    database = new_cluster({**LOGICAL, **settings}).create_database()
    session, writer = database.connect(), database.connect()
    totals = StreamTable.totals(session)
    set_capture(session, method)
    create_stream(session, "item")
    group = Group.create(session)

    def let_relay_queue(transactions):
        """It waits for the standby too."""
        waiting = "pg_stat_activity WHERE wait_event = 'SyncRep' AND backend_type ~ '^trickle'"
        session.execute(f"SELECT pg_cancel_backend(pid) FROM {waiting}")
        return group.shown("queued_transactions") >= transactions

    writer.execute("SET synchronous_commit = on; BEGIN; INSERT INTO item VALUES (10)")
    preparing = Pending(writer, "PREPARE TRANSACTION 'writer'")
    until(lambda: session.rows("SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query ~ '^PREPARE'"))
    session.execute("INSERT INTO item VALUES (11)")
    totals.follow()
    until(lambda: let_relay_queue(1))
    session.execute("SELECT pg_cancel_backend(%s)", (preparing.pid,))
    preparing.finish()
    session.execute("COMMIT PREPARED 'writer'")
    until(lambda: let_relay_queue(2))
    assert brief(group.take()) == ["INSERT 11.", "INSERT 10."]
    totals.follow()


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_prepared_transaction_that_refreshed(session, other, totals, end):
    session.execute("BEGIN; INSERT INTO item VALUES (10)")
    totals.follow()
    session.execute("INSERT INTO item VALUES (11); PREPARE TRANSACTION 'refresher'")
    other.execute("INSERT INTO item VALUES (12)")
    waiting = Pending(other, totals.refresh_statement).wait_until_blocked(session)
    session.execute(f"{end} PREPARED 'refresher'")
    assert waiting.finish() == "DIFFERENTIAL"
    totals.check()


def test_write_refresh_write_among_other_commits(session, other, totals):
    slower = StreamTable(session, "slower", TOTALS)
    session.execute("BEGIN")
    for id in (10, 20):
        session.execute("INSERT INTO item VALUES (%s)", (id,))
        other.execute("INSERT INTO item VALUES (%s)", (id + 1,))
        totals.follow()
    session.execute("INSERT INTO item VALUES (30); COMMIT")
    totals.follow()
    slower.follow()
    assert totals.history("changes_read")[1:] == [(2,), (2,), (1,)]


@pytest.mark.parametrize("force_full", [False, True], ids=["differential", "full"])
@pytest.mark.parametrize("point", REFRESH_POINTS)
def test_writers_and_readers_pass_a_refresh(database, session, totals, point, force_full):
    before = totals.contents()
    session.execute("UPDATE item SET amount = amount + 1")
    passer = impatient(database)
    with stopped_at(database, point, f"SELECT trickle.refresh_stream_table('totals', {force_full})"):
        passer.execute("UPDATE item SET amount = amount * 2; INSERT INTO item VALUES (10)")
        assert passer.contents("TABLE totals") == before
        for view in VIEWS:
            passer.execute(f"TABLE trickle.{view}")
    totals.follow("NO_DATA" if point == "refresh_locked" else "DIFFERENTIAL")


def test_writers_and_readers_pass_a_rebuild(database, totals):
    passer = impatient(database)
    with stopped_at(database, "refresh_finalized", "SELECT trickle.repair_stream_table('totals')"):
        assert passer.contents("TABLE totals") == passer.contents(TOTALS)
        passer.execute("INSERT INTO item VALUES (10)")
        for view in VIEWS:
            passer.execute(f"TABLE trickle.{view}")
    totals.follow()


def test_first_fill_after_initialize_false_blocks_no_writer(database, session):
    totals = StreamTable.totals(session, initialize=False)
    with stopped_at(database, "refresh_finalized", totals.refresh_statement):
        impatient(database).execute("INSERT INTO item VALUES (10)")
    totals.follow()


def test_open_reader_does_not_hold_up_a_refresh(session, other, totals):
    other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    before = other.contents("TABLE totals")
    session.execute("SET lock_timeout = '1s'; DELETE FROM item WHERE id > 3")
    totals.follow("FULL", force_full=True)
    totals.repair()
    assert other.contents("TABLE totals") == before


@pytest.mark.parametrize("force_full", [False, True], ids=["differential", "full"])
@pytest.mark.parametrize("tables", [1, 2])
def test_slow_refresh_shows_its_snapshot_and_keeps_later_commits(database, session, other, totals, tables, force_full):
    session.execute("CREATE TABLE rate AS SELECT n AS kind, 1 AS factor FROM generate_series(0, 2) n")
    joined = "SELECT kind, sum(amount * factor) FROM item JOIN rate USING (kind) GROUP BY kind"
    table = StreamTable(session, "slow", joined if tables == 2 else TOTALS)
    other.execute("BEGIN; INSERT INTO item VALUES (10); UPDATE rate SET factor = 7 WHERE kind = 0")
    session.execute("UPDATE item SET amount = 3; UPDATE rate SET factor = 2 WHERE kind = 1")
    at_snapshot = session.contents(table.query)
    with stopped_at(database, "refresh_snapshot", f"SELECT trickle.refresh_stream_table('slow', {force_full})"):
        other.execute("COMMIT")
        other.execute("UPDATE item SET amount = 5; UPDATE rate SET factor = factor + 1")
    assert table.contents() == at_snapshot
    table.follow()


def test_second_refresh_waits_and_starts_from_the_first(database, session, other, totals):
    session.execute("INSERT INTO item VALUES (10)")
    with stopped_at(database, "refresh_applied", totals.refresh_statement):
        second = Pending(other, totals.refresh_statement).wait_until_blocked(session)
    assert second.finish() == "NO_DATA"
    totals.check()


@pytest.mark.parametrize("signal, sqlstate", [("cancel", "57014"), ("terminate", "57P01")])
def test_refresh_stopped_at_its_end_consumes_nothing(database, session, other, totals, signal, sqlstate):
    session.execute("INSERT INTO item VALUES (10)")
    with WaitPoint(database, "refresh_finalized"):
        refresh = Pending(other, totals.refresh_statement).wait_until_blocked(session)
        session.execute(f"SELECT pg_{signal}_backend({refresh.pid})")
        with raises(sqlstate):
            refresh.finish()
    totals.follow()


@pytest.mark.parametrize(
    "capture, query",
    [("new", "SELECT a FROM fresh"), ("wider", "SELECT id, note FROM item")],
    ids=["new", "wider"],
)
def test_new_or_wider_capture_waits_for_an_open_writer(database, session, other, totals, capture, query):
    session.execute("CREATE TABLE fresh (a int)")
    other.execute("BEGIN; UPDATE item SET note = 'open'; INSERT INTO fresh VALUES (1)")
    create = f"SELECT trickle.create_stream_table('late', '{query}', 'manual')"
    creating = Pending(database.connect(), create).wait_until_blocked(session)
    other.execute("COMMIT")
    creating.finish()
    other.execute("UPDATE item SET note = note || ' and later' WHERE id = 1; INSERT INTO fresh VALUES (2)")
    assert session.refresh("late") == "DIFFERENTIAL"
    assert session.contents("TABLE late") == session.contents(query)


def test_subscriber_to_captured_columns_does_not_wait_for_an_open_writer(database, other, totals):
    other.execute("BEGIN; INSERT INTO item VALUES (10)")
    second = StreamTable(impatient(database), "second", TOTALS)
    other.execute("COMMIT")
    second.follow()


def begin(session, level="REPEATABLE READ"):
    session.execute(f"BEGIN ISOLATION LEVEL {level}")
    session.execute("SELECT 1")


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_transaction_snapshot_is_the_frontier(session, other, totals, level):
    session.execute("INSERT INTO item VALUES (10)")
    begin(session, level)
    other.execute("INSERT INTO item VALUES (11)")
    totals.follow()
    session.execute("INSERT INTO item VALUES (12)")
    totals.follow()
    session.execute("COMMIT")
    totals.follow()


@pytest.mark.parametrize(
    "meanwhile",
    [
        "INSERT INTO item VALUES (10); SELECT trickle.refresh_stream_table('totals')",
        "TRUNCATE item; INSERT INTO item VALUES (1)",
        "ALTER TABLE item ALTER note TYPE int USING 0",
        f"DROP TABLE totals; SELECT trickle.create_stream_table('totals', '{TOTALS}', 'manual')",
    ],
    ids=["refreshed", "truncated", "rewritten", "created"],
)
@pytest.mark.parametrize("own", ["SELECT", "GRANT SELECT ON item TO PUBLIC"], ids=["alone", "after own DDL"])
def test_snapshot_that_is_too_old_is_a_serialization_failure(session, other, totals, meanwhile, own):
    begin(session)
    other.execute(meanwhile)
    session.execute(own)
    with raises("40001"):
        totals.refresh()
    session.execute("ROLLBACK")
    totals.refresh()
    totals.check()


@pytest.mark.parametrize(
    "query, meanwhile",
    [
        ("SELECT a FROM fresh", "INSERT INTO fresh VALUES (1)"),
        ("SELECT id, note FROM item", "UPDATE item SET note = 'not captured'"),
        (TOTALS, f"INSERT INTO item VALUES (10); {REFRESH_AND_CLEAN_UP}"),
    ],
    ids=["new_capture", "wider_capture", "cleaned_up"],
)
def test_creation_under_a_snapshot_older_than_the_feed(session, other, totals, query, meanwhile):
    session.execute("CREATE TABLE fresh (a int)")
    begin(session)
    other.execute(meanwhile)
    with raises("40001"):
        StreamTable(session, "late", query)


def test_creation_under_repeatable_read(session, totals):
    begin(session)
    notes = StreamTable(session, "notes", "SELECT id, note FROM item")
    session.execute("UPDATE item SET note = 'own'; COMMIT")
    notes.follow()


def test_serializable_refresh_aborts_no_writer(session, other, totals):
    """The writer must come before the refresher. Had the refresher read the buffer too, there would be a cycle."""
    session.execute("CREATE TABLE flag AS SELECT 0 AS value; INSERT INTO item VALUES (10)")
    begin(other, "SERIALIZABLE")
    other.execute("TABLE flag")
    begin(session, "SERIALIZABLE")
    assert totals.refresh().action == "DIFFERENTIAL"
    session.execute("UPDATE flag SET value = 1")
    other.execute("INSERT INTO item VALUES (11)")
    session.execute("COMMIT")
    other.execute("COMMIT")
    totals.follow()


def test_key_that_an_old_snapshot_shows_twice(database, session):
    session.execute("CREATE TABLE shelf (id int PRIMARY KEY, room text); INSERT INTO shelf VALUES (1, 'hall')")
    table = StreamTable(session, "rooms", "SELECT n, room FROM (VALUES (1), (2)) v(n) LEFT JOIN shelf ON id = n")
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    database.connect().execute("DELETE FROM shelf")
    session.execute("INSERT INTO shelf VALUES (1, 'den')")
    with raises("40001"):
        table.refresh()
    session.execute("ROLLBACK")
    table.follow()
