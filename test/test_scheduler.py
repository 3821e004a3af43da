"""When the scheduler refreshes which table."""

from datetime import datetime, timedelta, timezone

import pytest

from support.checks import TOTALS, StreamTable, raises, retained
from support.waiting import Pending, WaitPoint, until

# The scheduler looks at every table each five seconds anyway, so anything quicker shows that it was woken.
WOKEN_SECONDS = 4
RATIOS = "SELECT id, 100 / amount AS ratio FROM item"


def let_scheduler_pass(session):
    """Returns once the scheduler has had its chance with all that was committed before."""
    session.execute("CREATE TABLE pulse (beat int)")
    probe = StreamTable(session, "probe", "TABLE pulse", schedule="0s")
    for _ in range(2):
        session.execute("INSERT INTO pulse VALUES (1)")
        probe.catch_up()
    session.execute("DROP TABLE pulse CASCADE")


@pytest.mark.parametrize("end", [["COMMIT"], ["PREPARE TRANSACTION 'p'", "COMMIT PREPARED 'p'"]], ids=["plain", "2pc"])
def test_commit_wakes_the_scheduler(session, end):
    totals = StreamTable.totals(session, schedule="0s")
    for id in range(10, 14):
        for statement in (f"BEGIN; INSERT INTO item VALUES ({id})", *end):
            session.execute(statement)
        totals.catch_up(WOKEN_SECONDS)
    assert totals.history("initiated_by, action")[1:] == [("SCHEDULER", "DIFFERENTIAL")] * 4
    assert retained(session) == 0


def test_commit_during_a_job_gets_another(database, session):
    totals = StreamTable.totals(session, schedule="0s")
    for id in (10, 20):
        with WaitPoint(database, "refresh_applied") as point:
            session.execute("INSERT INTO item VALUES (%s)", (id,))
            until(point.stopped)
            session.execute("INSERT INTO item VALUES (%s)", (id + 1,))
        totals.catch_up(WOKEN_SECONDS)


def test_readers_of_one_source_each_get_its_changes(session):
    tables = [StreamTable.totals(session, schedule="0s")]
    tables += [StreamTable(session, f"every_{lag}", TOTALS, schedule=lag) for lag in ("50ms", "200ms")]
    for id in range(10, 13):
        session.execute("INSERT INTO item VALUES (%s)", (id,))
        for table in tables:
            table.catch_up(WOKEN_SECONDS)


@pytest.mark.parametrize("schedule", ["1 hour", "0 0 29 2 *", "manual", "downstream"])
def test_table_that_is_not_due_is_left_alone(session, schedule):
    totals = StreamTable.totals(session, schedule=schedule)
    session.execute("INSERT INTO item VALUES (10)")
    let_scheduler_pass(session)
    assert not totals.is_current()
    totals.alter(schedule="10ms")
    totals.catch_up(WOKEN_SECONDS)


@pytest.mark.slow
def test_cron_fires_in_the_pinned_time_zone(session):
    session.execute("SET TimeZone = 'Etc/GMT-6'")
    hour = datetime.now(timezone(timedelta(hours=6))).hour
    schedule = f"* * {hour},{(hour + 1) % 24} * * *"
    local = StreamTable.totals(session, schedule=schedule)
    session.execute("SET TimeZone = 'UTC'")
    utc = StreamTable(session, "utc", TOTALS, schedule=schedule)
    for id in (10, 11):
        session.execute("INSERT INTO item VALUES (%s)", (id,))
        local.catch_up()
    assert len(utc.history("action")) == 1


def test_uninitialized_table_is_filled_at_once(session):
    totals = StreamTable.totals(session, schedule="1 hour", initialize=False)
    totals.catch_up(WOKEN_SECONDS)
    assert totals.shown("status") == "ACTIVE"


def test_suspended_table_keeps_its_changes(session):
    totals = StreamTable.totals(session, schedule="0s")
    totals.alter(status="suspended")
    session.execute("INSERT INTO item VALUES (10)")
    let_scheduler_pass(session)
    assert (totals.shown("status"), totals.is_current()) == ("SUSPENDED", False)
    totals.alter(status="active")
    totals.catch_up(WOKEN_SECONDS)
    assert totals.shown("last_action") == "DIFFERENTIAL"


def test_source_that_cannot_be_captured_is_polled(session):
    session.execute("CREATE MATERIALIZED VIEW clock AS SELECT clock_timestamp()")
    copy = StreamTable(session, "copy", "TABLE clock", schedule="100ms", refresh_mode="AUTO")
    for _ in range(2):
        session.execute("REFRESH MATERIALIZED VIEW clock")
        copy.catch_up(WOKEN_SECONDS)


@pytest.mark.parametrize("upstream", ["downstream", "1 hour", "0s"])
def test_chain_is_refreshed_in_dependency_order(session, upstream):
    totals = StreamTable.totals(session, schedule=upstream)
    middle = StreamTable(session, "middle", "SELECT kind, total FROM totals", schedule=upstream)
    last = StreamTable(session, "last", "SELECT sum(total) FROM middle", schedule="0s")
    for id in range(10, 13):
        session.execute("INSERT INTO item VALUES (%s)", (id,))
        until(lambda: last.contents() == session.contents("SELECT sum(amount) FROM item"), WOKEN_SECONDS)
    ids = [table.history("refresh_id")[-1] for table in (totals, middle, last)]
    assert ids == sorted(ids)


def test_diamond_is_refreshed_in_one_transaction_at_one_snapshot(database, session):
    StreamTable.totals(session, schedule="downstream")
    StreamTable(session, "overall", "SELECT sum(amount) FROM item", schedule="downstream")
    StreamTable(session, "shares", "SELECT kind, total, sum FROM totals, overall", schedule="0s")
    with WaitPoint(database, "refresh_applied") as point:
        session.execute("INSERT INTO item VALUES (10)")
        until(point.stopped)
        session.execute("INSERT INTO item VALUES (11)")
    assert session.value("SELECT trickle.wait_until_fresh('shares')")
    assert session.rows("SELECT sum(total), sum FROM shares GROUP BY sum") == [(47, 47)]
    assert session.value("SELECT count(DISTINCT data_timestamp) FROM trickle.stream_tables") == 1


def test_manual_upstream_is_left_alone_and_followed(session, totals):
    follower = StreamTable(session, "follower", "TABLE totals", schedule="0s")
    session.execute("INSERT INTO item VALUES (10)")
    let_scheduler_pass(session)
    assert not totals.is_current()
    totals.follow()
    follower.catch_up(WOKEN_SECONDS)


@pytest.mark.slow
def test_failing_table_backs_off_alone_and_recovers(session):
    totals = StreamTable.totals(session, schedule="0s")
    ratios = StreamTable(session, "ratios", RATIOS, schedule="0s")
    before = ratios.contents()
    session.execute("INSERT INTO item VALUES (10, 0, 0)")
    until(lambda: ratios.shown("status") == "ERROR")
    assert "division by zero" in ratios.shown("last_error")

    def commit_and_count_failures():
        session.execute("UPDATE item SET amount = amount + 1 WHERE id = 1")
        totals.catch_up(WOKEN_SECONDS)
        return len(ratios.history("error")) > 4

    until(commit_and_count_failures)
    times = [time for (time,) in ratios.history("started_at")[1:5]]
    for step in range(3):
        assert times[step + 1] - times[step] >= timedelta(milliseconds=100 * 2**step)
    assert ratios.contents() == before

    session.execute("DELETE FROM item WHERE id = 10")
    ratios.catch_up()
    assert (ratios.shown("status"), ratios.shown("last_error")) == ("ACTIVE", None)


@pytest.mark.parametrize("query", ["TABLE ratios", "SELECT * FROM ratios JOIN item USING (id)"], ids=["chain", "join"])
def test_dependant_recovers_with_its_failing_upstream(session, totals, query):
    ratios = StreamTable(session, "ratios", RATIOS, schedule="downstream")
    dependant = StreamTable(session, "dependant", query, schedule="0s")
    session.execute("INSERT INTO item VALUES (10, 0, 0)")
    until(lambda: ratios.shown("status") == "ERROR")
    session.execute("UPDATE item SET amount = 5 WHERE id = 10")
    ratios.catch_up()
    dependant.catch_up()
    assert session.rows("SELECT DISTINCT status FROM trickle.stream_tables") == [("ACTIVE",)]


def test_failing_dependant_does_not_hold_up_its_upstream(session):
    totals = StreamTable.totals(session, schedule="0s")
    query = "SELECT id, total / amount FROM totals JOIN item USING (kind)"
    dependant = StreamTable(session, "dependant", query, schedule="0s")
    session.execute("INSERT INTO item VALUES (10, 0, 0)")
    until(lambda: dependant.shown("status") == "ERROR")
    session.execute("INSERT INTO item VALUES (11)")
    totals.catch_up(WOKEN_SECONDS)


def test_locked_table_is_retried_without_an_error(session, other):
    totals = StreamTable.totals(session, schedule="0s")
    other.execute("BEGIN; LOCK totals")
    session.execute("INSERT INTO item VALUES (10)")
    waiters = "SELECT count(*) FROM pg_locks WHERE relation = 'totals'::regclass AND NOT granted"
    until(lambda: session.value(waiters))
    until(lambda: not session.value(waiters))
    other.execute("COMMIT")
    totals.catch_up()
    assert set(totals.history("error")) == {(None,)}


@pytest.mark.parametrize(
    "command",
    [
        "DROP TABLE totals",
        "DROP TABLE item CASCADE",
        "DROP SCHEMA public CASCADE; CREATE SCHEMA public",
        "SELECT trickle.drop_stream_table('totals')",
        "SELECT trickle.alter_stream_table('totals', status => 'SUSPENDED')",
        "SELECT trickle.alter_stream_table('totals', query => 'TABLE item', status => 'SUSPENDED')",
    ],
)
def test_dropping_or_suspending_a_table_cancels_its_refresh(database, session, command):
    StreamTable.totals(session, schedule="0s")
    with WaitPoint(database, "refresh_snapshot") as point:
        session.execute("INSERT INTO item VALUES (10)")
        until(point.stopped)
        database.connect(options="-c lock_timeout=10s -c trickle.wait_points=off").execute(command)
    let_scheduler_pass(session)
    left = session.rows("SELECT status, last_error FROM trickle.stream_tables WHERE stream_table::text = 'totals'")
    assert left == [("SUSPENDED", None)] * ("SUSPENDED" in command)


@pytest.mark.parametrize("dropped", ["VIEW shown", "FUNCTION twice", "EXTENSION trickle"])
def test_a_cascade_cancels_the_refresh_that_it_reaches(database, session, dropped):
    session.execute(
        """CREATE TABLE t (n int); CREATE VIEW shown AS TABLE t;
        CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE RETURN 2 * n"""
    )
    StreamTable(session, "doubled", "SELECT twice(n) FROM shown", schedule="0s")
    with WaitPoint(database, "refresh_applied") as point:
        session.execute("INSERT INTO t VALUES (1)")
        until(point.stopped)
        database.connect(options="-c lock_timeout=10s").execute(f"DROP {dropped} CASCADE")
    assert session.value("SELECT to_regclass('doubled')") is None


def test_workers_ignore_the_defaults_of_the_database(database, session):
    for default in ("default_transaction_isolation = serializable", "default_transaction_read_only = on"):
        session.execute(f"ALTER DATABASE {database.name} SET {default}")
    totals = StreamTable.totals(session, schedule="0s")
    session.execute("INSERT INTO item VALUES (10)")
    totals.catch_up()


def test_wait_until_fresh_covers_earlier_commits_only(database, session, other):
    totals = StreamTable.totals(session, schedule="0s")
    other.execute("BEGIN; INSERT INTO item VALUES (11)")
    with WaitPoint(database, "refresh_finalized"):
        session.execute("INSERT INTO item VALUES (10)")
        assert not session.value("SELECT trickle.wait_until_fresh('totals', '0')")
        assert not session.value("SELECT trickle.wait_until_fresh('totals', '60ms')")
        waiting = Pending(session, "SELECT trickle.wait_until_fresh('totals')")
    assert waiting.finish() == "t"
    totals.check()


@pytest.mark.parametrize(
    "options", [{"schedule": "manual"}, {"schedule": "downstream"}, {"schedule": "0s", "status": "SUSPENDED"}], ids=str
)
def test_wait_until_fresh_raises_where_nothing_will_refresh(session, totals, options):
    totals.alter(**options)
    assert session.value("SELECT trickle.wait_until_fresh('totals')")
    session.execute("INSERT INTO item VALUES (10)")
    with raises("55000", "nothing will refresh"):
        session.execute("SELECT trickle.wait_until_fresh('totals', '1 hour')")


def test_wait_until_fresh_names_a_manual_upstream(session, totals):
    StreamTable(session, "follower", "TABLE totals", schedule="0s")
    session.execute("INSERT INTO item VALUES (10)")
    with raises("55000", '"totals"'):
        session.execute("SELECT trickle.wait_until_fresh('follower', '1 hour')")


@pytest.mark.slow
def test_refill_for_a_replaced_view_locks_no_source(database, session):
    session.execute("CREATE TABLE old (n int); CREATE TABLE new (n int); CREATE VIEW latest AS TABLE old")
    table = StreamTable(session, "copy", "TABLE latest", schedule="0s")
    with WaitPoint(database, "refresh_applied") as point:
        session.execute("CREATE OR REPLACE VIEW latest AS TABLE new")
        until(point.stopped)
        session.execute("SET lock_timeout = '1s'; INSERT INTO old VALUES (1); INSERT INTO new VALUES (2)")
    table.catch_up()


def test_waiting_keeps_to_its_timeout_behind_a_lock(database, session):
    StreamTable.totals(session, schedule="0s")
    holder = database.connect()
    session.execute("CREATE TABLE unrelated (); SET statement_timeout = '10s'")
    holder.execute("BEGIN; LOCK item")
    assert not session.value("SELECT trickle.wait_until_fresh('totals', '100ms')")


def test_a_job_that_waited_for_a_suspension_leaves_the_table_alone(session, other):
    totals = StreamTable.totals(session, schedule="0s")
    workers = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'trickle worker' AND "
    with session.transaction():
        totals.alter(status="SUSPENDED")
        other.execute("INSERT INTO item VALUES (10)")
        until(lambda: other.rows(f"{workers} wait_event_type = 'Lock'"))
    until(lambda: not other.rows(f"{workers} state = 'active'"))
    assert not totals.is_current()
