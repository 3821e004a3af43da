"""The launcher and its pool of workers: where they run, how many, and how they come back."""

import re
from pathlib import Path

import pytest

from support.checks import TOTALS, StreamTable, raises
from support.waiting import WaitPoint, has_task, until


def processes(session, role):
    query = """SELECT pid FROM pg_stat_activity
               WHERE backend_type = %s AND (datname IS NULL OR datname = current_database()) ORDER BY pid"""
    return [pid for (pid,) in session.rows(query, (f"trickle {role}",))]


def see_it_follow(table, session=None):
    table.session = session or table.session
    table.session.execute("UPDATE item SET amount = amount + 1")
    table.catch_up()


def running_table(database):
    totals = StreamTable.totals(database.connect(), schedule="0s")
    see_it_follow(totals)
    return totals


def configure(session, name, value):
    session.execute(f"ALTER SYSTEM SET {name} = {value}")
    session.execute("SELECT pg_reload_conf()")
    until(lambda: session.value(f"SHOW {name}") == str(value))


def warnings_of(session):
    hints = []
    session.add_notice_handler(lambda notice: notice.severity == "WARNING" and hints.append(notice.message_hint))
    return hints


def test_a_database_does_not_wait_for_another(cluster, database):
    with cluster.scratch_database() as second:
        tables = [running_table(each) for each in (database, second)]
        with WaitPoint(database, "refresh_applied") as point:
            tables[0].session.execute("DELETE FROM item WHERE id = 1")
            until(point.stopped)
            see_it_follow(tables[1])
        tables[0].catch_up()
        assert all(processes(table.session, "worker") for table in tables)


def refresher(database, session):
    """The worker that runs the next refresh."""
    until(lambda: not session.rows("SELECT FROM trickle.tasks WHERE state <> 'IDLE'"))
    with WaitPoint(database, "refresh_applied") as point:
        session.execute("UPDATE item SET amount = amount + 1")
        (pid,) = until(point.stopped)
    return pid


def test_worker_serves_job_after_job(database, session):
    running_table(database)
    # A refresh goes to another of the pool's four workers whenever the janitor or the pruner has the first.
    assert len({refresher(database, session) for _ in range(10)}) <= 4


def test_a_table_is_scheduled_again_after_a_time_without(database, session):
    totals = running_table(database)
    totals.alter(schedule="manual")
    until(lambda: not has_task(session, "survey") and not has_task(session, "refresh"))
    totals.alter(schedule="0s")
    see_it_follow(totals)


@pytest.mark.parametrize("role", ["worker", "launcher"])
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_terminated_process_is_replaced(database, session, role, busy):
    totals = running_table(database)
    victim = refresher(database, session) if role == "worker" else processes(session, role)[0]
    totals.catch_up()
    with WaitPoint(database, "refresh_finalized") as point:
        if busy:
            session.execute("INSERT INTO item VALUES (10)")
            until(point.stopped)
        session.execute("SELECT pg_terminate_backend(%s)", (victim,))
        until(lambda: victim not in processes(session, role))
    totals.catch_up()
    see_it_follow(totals)
    until(lambda: processes(session, role))
    see_it_follow(totals)
    until(lambda: len(processes(session, "launcher")) == 1)


def test_cancelled_job_is_done_again(database, session):
    totals = running_table(database)
    with WaitPoint(database, "refresh_finalized") as point:
        session.execute("INSERT INTO item VALUES (10)")
        session.execute("SELECT pg_cancel_backend(%s)", until(point.stopped))
        until(lambda: totals.shown("status") == "ERROR")
    totals.catch_up()


def test_extension_can_be_dropped_and_created_under_the_scheduler(database, session):
    running_table(database)
    session.execute("DROP EXTENSION trickle CASCADE")
    session.execute("CREATE EXTENSION trickle")
    see_it_follow(StreamTable(session, "totals", TOTALS, schedule="0s"))


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_drop_database_is_not_blocked(cluster, database, busy):
    totals = running_table(database)
    if busy:
        totals.session.execute(
            """CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(600); END';
               CREATE TRIGGER stall AFTER UPDATE ON totals FOR EACH ROW EXECUTE FUNCTION stall();
               UPDATE item SET amount = 0"""
        )
        until(lambda: totals.session.rows("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
    database.close()
    with cluster.database().connect() as outside:
        outside.execute(f"DROP DATABASE {database.name}")


def test_a_command_that_cannot_run_in_its_database_ends_no_worker(database, session):
    running_table(database)
    worker = refresher(database, session)
    with raises("55006"):
        session.execute(f"DROP DATABASE {database.name}")
    assert worker in processes(session, "worker")


def test_only_its_owner_sees_which_table_a_task_refreshes(database, session, new_user):
    running_table(database)
    with WaitPoint(database, "refresh_applied") as point:
        session.execute("DELETE FROM item")
        until(point.stopped)
        running = "SELECT stream_table::text FROM trickle.tasks WHERE task = 'refresh' AND is_slow"
        assert until(lambda: session.rows(running)) == [("totals",)]
        assert new_user().rows(running) == [(None,)]


def test_scheduler_returns_after_a_drop_database_that_fails(cluster, database):
    totals = running_table(database)
    totals.session.execute("BEGIN")
    with raises("25001"):
        totals.session.execute(f"DROP DATABASE {database.name}")
    totals.session.execute("ROLLBACK")
    see_it_follow(totals)


@pytest.mark.parametrize("command", ["CREATE DATABASE moved TEMPLATE {}", "ALTER DATABASE {} RENAME TO moved"])
def test_schedules_go_on_in_a_copied_or_renamed_database(cluster, database, command):
    totals = running_table(database)
    database.close()
    moved = cluster.database("moved")
    try:
        with cluster.database().connect() as outside:
            outside.execute(command.format(database.name))
        see_it_follow(totals, moved.connect())
        if "TEMPLATE" in command:
            see_it_follow(totals, database.connect())
    finally:
        cluster.drop_database(moved)


@pytest.mark.slow
def test_pool_is_bounded_by_max_workers(new_cluster):
    cluster = new_cluster({"trickle.max_workers": 2})
    database = cluster.create_database()
    session = database.connect()
    tables = [running_table(database), *(StreamTable(session, f"t{n}", TOTALS, schedule="0s") for n in range(4))]
    with WaitPoint(database, "refresh_applied") as point:
        session.execute("INSERT INTO item VALUES (10)")
        until(lambda: len(point.stopped()) >= 2)
        # Once another database's refresh has come and gone, the scheduler has had its chance to start a third.
        running_table(cluster.create_database())
        assert session.value("SELECT count(*) FROM trickle.tasks WHERE task = 'refresh'") == 2
    for table in tables:
        table.catch_up()

    configure(session, "trickle.max_workers", 1)
    see_it_follow(tables[-1])


@pytest.mark.slow
def test_one_slot_is_enough_for_several_databases(new_cluster):
    cluster = new_cluster({"max_worker_processes": 2, "max_logical_replication_workers": 0})
    for table in [running_table(cluster.create_database()) for _ in range(3)]:
        see_it_follow(table)
        assert len(table.session.rows("SELECT FROM pg_stat_activity WHERE backend_type = 'trickle worker'")) <= 1


def test_many_databases_take_turns_and_leave_slots_for_parallel_queries(new_cluster):
    cluster = new_cluster()
    tables = [running_table(cluster.create_database()) for _ in range(12)]
    session = tables[0].session
    session.execute("CREATE TABLE big WITH (parallel_workers = 2) AS SELECT generate_series(1, 1000) AS n")
    session.execute("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0")
    for table in tables:
        table.session.execute("UPDATE item SET amount = amount + 1")
    assert session.value("EXPLAIN (ANALYZE, FORMAT JSON) TABLE big")[0]["Plan"]["Workers Launched"] == 2
    for table in tables:
        table.catch_up()


def test_one_roles_slow_tables_do_not_hold_up_anothers(new_cluster):
    database = new_cluster().create_database()
    fast = running_table(database)
    session = fast.session
    session.execute(
        """CREATE ROLE slow; GRANT CREATE ON SCHEMA public TO slow; SET ROLE slow; CREATE TABLE heavy (n int);
        CREATE FUNCTION stall(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN n; END' SET lock_timeout = 0"""
    )
    slow = [StreamTable(session, f"slow{n}", "SELECT stall(n) FROM heavy", schedule="0s") for n in range(6)]
    session.execute("RESET ROLE; SELECT pg_advisory_lock(1); INSERT INTO heavy VALUES (1)")
    until(lambda: session.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted") >= 3)
    for _ in range(3):
        see_it_follow(fast)
    session.execute("SELECT pg_advisory_unlock(1)")
    for table in slow:
        table.catch_up()
        assert table.shown("last_error") is None


def test_switching_off_and_on(new_cluster):
    totals = running_table(new_cluster().create_database())
    session = totals.session
    configure(session, "trickle.enabled", "off")
    hints = warnings_of(session)
    totals.alter(schedule="1ms")
    assert ["trickle.enabled" in hint for hint in hints] == [True]
    session.execute("INSERT INTO item VALUES (10)")
    with raises("55000", "switched off"):
        session.execute("SELECT trickle.wait_until_fresh('totals')")
    configure(session, "trickle.enabled", "on")
    totals.catch_up()


@pytest.mark.slow
def test_idle_scheduler_writes_nothing(new_cluster):
    # At this level the server itself writes no WAL while idle.
    cluster = new_cluster({"wal_level": "minimal", "max_wal_senders": 0, "autovacuum": "off"})
    totals = running_table(cluster.create_database())
    session = totals.session
    totals.alter(schedule="* * * * * *")
    # Reading a page with dead rows may prune it.
    session.execute("VACUUM")

    def pass_a_job():
        now = session.value("SELECT clock_timestamp()")
        done = (
            "SELECT FROM pg_stat_activity WHERE backend_type = 'trickle worker' AND state = 'idle' AND query_start > %s"
        )
        until(lambda: session.rows(done, (now,)))
        return session.rows("SELECT pg_current_wal_insert_lsn(), pg_snapshot_xmax(pg_current_snapshot())")

    assert pass_a_job() == pass_a_job()


def test_without_preloading_only_manual_refresh_works(new_cluster):
    database = new_cluster({"shared_preload_libraries": ""}).create_database()
    session = database.connect()
    hints = warnings_of(session)
    totals = StreamTable.totals(session)
    assert hints == []
    StreamTable(session, "scheduled", TOTALS, schedule="1s")
    assert ["shared_preload_libraries" in hint for hint in hints] == [True]

    # Each of these sessions loads the library in the middle of a subtransaction.
    database.connect().execute("BEGIN; SAVEPOINT a; INSERT INTO item VALUES (10); COMMIT")
    database.connect().execute("BEGIN; SAVEPOINT a; DELETE FROM item; ROLLBACK TO a; COMMIT")
    totals.follow()
    with raises("55000", "shared_preload_libraries"):
        session.execute("SELECT trickle.wait_until_fresh('scheduled')")


@pytest.mark.slow
def test_worker_does_not_grow_as_it_plans_again_and_again(database, session):
    totals = running_table(database)
    worker = refresher(database, session)

    def memory_after(rounds):
        for _ in range(rounds):
            session.execute("ANALYZE item")
            see_it_follow(totals)
        return int(re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{worker}/status").read_text())[1])

    warm = memory_after(20)
    assert memory_after(100) - warm < 1024
