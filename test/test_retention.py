"""A buffer keeps what some consumer still needs, and a refresh fails closed when it has not."""

import pytest

from support.checks import TOTALS, StreamTable, buffer_of, call_janitor, raises, retained, triggers_off, triggers_on
from support.waiting import Pending, WaitPoint, impatient, stopped_at, until

DAMAGE = {
    "flipped_bit": ("TK002", "UPDATE {} SET batch = set_bit(batch, 300, 1 - get_bit(batch, 300)) WHERE changes > 0"),
    "cut_short": ("TK002", "UPDATE {} SET batch = substr(batch, 1, 5) WHERE changes > 0"),
    "null_batch": ("TK002", "UPDATE {} SET batch = NULL WHERE changes > 0"),
    "emptied": ("TK001", "DELETE FROM {}"),
    "truncated": ("TK001", "TRUNCATE {}"),
    "dropped": ("TK001", "DELETE FROM pg_depend WHERE objid = '{0}'::regclass AND deptype = 'e'; DROP TABLE {0}"),
    "retention_lost": ("TK001", "DELETE FROM trickle_store.retention"),
    "cursor_corrupt": ("TK001", "UPDATE trickle_store.consumer_cursor SET frontier = 'x'"),
    "retention_corrupt": ("TK001", "UPDATE trickle_store.retention SET cleaned_through = 'x'"),
}


def await_cleanup(session):
    call_janitor(session)
    until(lambda: not session.rows(f"SELECT FROM {buffer_of(session)} WHERE changes > 0"))


def test_cleanup_stays_behind_the_slowest_consumer(session, totals):
    slow = StreamTable(session, "slow", TOTALS)
    session.execute("INSERT INTO item VALUES (10), (11)")
    totals.follow()
    assert retained(session) == 2
    session.execute("INSERT INTO item VALUES (12)")
    slow.follow()
    assert retained(session) == 1
    totals.follow()
    await_cleanup(session)


def test_dropping_the_slowest_consumer_frees_its_backlog(session, totals):
    StreamTable(session, "slow", TOTALS)
    session.execute("INSERT INTO item VALUES (10)")
    totals.follow()
    session.execute("DROP TABLE slow")
    assert retained(session) == 0


def test_cleanup_spares_a_subscriber_that_has_not_committed(database, other, totals):
    other.execute("BEGIN")
    late = StreamTable(other, "late", TOTALS)
    passer = impatient(database)
    passer.execute("INSERT INTO item VALUES (10)")
    assert passer.refresh("totals") == "DIFFERENTIAL"
    other.execute("COMMIT")
    late.follow()


@pytest.mark.parametrize("point, action", [("subscribed", "NO_DATA"), ("refresh_snapshot", "DIFFERENTIAL")])
def test_cleanup_spares_a_subscriber_that_is_still_filling(database, session, totals, point, action):
    session.execute("SET trickle.wait_points = off")
    with stopped_at(database, point, f"SELECT trickle.create_stream_table('late', '{TOTALS}', 'manual')"):
        session.execute("INSERT INTO item VALUES (10)")
        totals.follow()
    assert session.refresh("late") == action
    assert session.contents("TABLE late") == totals.contents()


def test_subscriber_that_arrives_during_cleanup(database, session, other, totals):
    session.execute("INSERT INTO item VALUES (10)")
    with WaitPoint(database, "cleanup") as stop:
        totals.follow()
        call_janitor(session)
        until(stop.stopped)
        creating = Pending(other, f"SELECT trickle.create_stream_table('late', '{TOTALS}', 'manual')")
        session.execute("INSERT INTO item VALUES (11)")
    creating.finish()
    session.execute("INSERT INTO item VALUES (12)")
    totals.follow()
    assert session.refresh("late") == "DIFFERENTIAL"
    assert session.contents("TABLE late") == totals.contents()


def test_cleanup_spares_a_consumer_whose_refresh_rolls_back(session, other, totals):
    second = StreamTable(other, "second", TOTALS)
    session.execute("INSERT INTO item VALUES (10)")
    other.execute("BEGIN")
    second.follow()
    totals.follow()
    other.execute("ROLLBACK")
    second.follow()


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_feed_fails_closed_until_repaired(session, totals, kind):
    sqlstate, damage = DAMAGE[kind]
    session.execute("UPDATE item SET amount = 0")
    session.execute(damage.format(buffer_of(session)))
    before = totals.contents(), session.rows("TABLE trickle_store.consumer_cursor")
    session.execute("INSERT INTO item VALUES (10)")
    for _ in range(2):
        with raises(sqlstate):
            totals.refresh()
    assert (totals.contents(), session.rows("TABLE trickle_store.consumer_cursor")) == before

    totals.repair()
    totals.check()
    session.execute("INSERT INTO item VALUES (11)")
    totals.follow()


def test_repair_of_one_consumer_makes_the_other_reseed(session, totals):
    second = StreamTable(session, "second", TOTALS)
    session.execute("INSERT INTO item VALUES (10)")
    session.execute(f"TRUNCATE {buffer_of(session)}")
    assert session.rows("SELECT DISTINCT state FROM trickle.subscriptions") == [("RESEED_REQUIRED",)]
    totals.repair()
    second.follow("REINITIALIZE")


def test_cursor_behind_the_cleanup_is_lost_history(session, totals):
    session.execute("CREATE TABLE saved AS TABLE trickle_store.consumer_cursor; INSERT INTO item VALUES (10)")
    totals.follow()
    await_cleanup(session)
    session.execute("UPDATE trickle_store.consumer_cursor SET frontier = (SELECT frontier FROM saved)")
    session.execute("UPDATE trickle_store.state SET cursor = (SELECT frontier FROM saved)")
    with raises("TK001"):
        totals.refresh()


@pytest.mark.parametrize("kind", ["flipped_bit", "dropped"])
def test_scheduler_rebuilds_after_damage_and_records_it(session, totals, kind):
    session.execute("UPDATE item SET amount = 0")
    session.execute(DAMAGE[kind][1].format(buffer_of(session)))
    totals.alter(schedule="0s")
    totals.catch_up()
    assert totals.history("action, error IS NOT NULL")[1:] == [(None, True), ("REINITIALIZE", False)]


def test_writes_while_triggers_were_disabled_cause_a_rebuild(session, totals):
    session.execute(f"{triggers_off('item')}; DELETE FROM item WHERE id = 1")
    session.execute(f"{triggers_on('item')}")
    totals.follow("REINITIALIZE")
    session.execute("SET session_replication_role = replica; DELETE FROM item WHERE id = 2")
    totals.follow()


def test_buffer_works_throughout_a_concurrent_reindex(database, session, other, totals):
    buffer = buffer_of(session)
    # An open writer keeps it before the new index is built, an open reader before the old one is dropped.
    writer, reader = database.connect(), database.connect()
    writer.execute(f"BEGIN; LOCK {buffer} IN ROW EXCLUSIVE MODE")
    reader.execute(f"BEGIN; LOCK {buffer} IN ACCESS SHARE MODE")
    reindex = Pending(other, f"REINDEX TABLE CONCURRENTLY {buffer}")
    for holder in (writer, reader):
        blockers = f"SELECT pg_blocking_pids({reindex.pid})"
        until(lambda: session.value(blockers) == [holder.info.backend_pid])
        session.execute("UPDATE item SET amount = amount + 1")
        totals.follow()
        session.execute("UPDATE item SET amount = amount + 1")
        holder.execute("COMMIT")
    reindex.finish()
    totals.follow()


def test_pending_changes_survive_a_rewrite_of_the_buffer(session, totals):
    session.execute("INSERT INTO item VALUES (10)")
    session.execute(f"VACUUM (FULL, FREEZE) {buffer_of(session)}")
    totals.follow()
