"""health() names each problem, its object and a next step."""

import os
import signal

import pytest

from conftest import LOGICAL
from support.checks import ITEMS, StreamTable, buffer_of, raises, set_capture, settings_of, triggers_off, triggers_on
from support.live import NEWEST, TICKETS, LiveQuery
from support.outputs import Consumer, refresh_graph
from support.services import free_port
from support.streams import Group, create_stream
from support.syncs import Sync
from support.waiting import WaitPoint, has_task, impatient, stopped_at, until

COMPONENTS = """source slot wal buffer scheduler stream_table output_consumer relay group checkpoint snapshot sync retry
    quarantine reconciliation live quota replay http""".split()
REPORTS = ["SELECT * FROM trickle.health()", "SELECT trickle_store.metrics()", "SELECT trickle_store.overview()"]


def problems(session, patience="1 min"):
    return session.rows("SELECT * FROM trickle.health(%s) WHERE severity <> 'OK'", (patience,))


def expect(session, severity, component, name, words, patience="1 min"):
    """Returns its next step."""

    def steps():
        return [
            row[4] for row in problems(session, patience) if row[:3] == (severity, component, name) and words in row[3]
        ]

    try:
        (step,) = until(steps, 15)
    except TimeoutError:
        raise AssertionError(problems(session, patience)) from None
    assert step.endswith(".")
    return step


def follow(session, step):
    """Makes the call that the step spells out."""
    session.execute("SELECT " + step[step.index("trickle.") : step.index(")") + 1])


def heals(session):
    until(lambda: problems(session) == [])


def test_a_sound_database_has_a_row_for_each_component(session, sync):
    StreamTable(session, "copy", "TABLE item", schedule="1s")
    LiveQuery(session, "TABLE item ORDER BY id LIMIT 3").follow()
    until(
        lambda: session.rows("SELECT * FROM trickle.health()")
        == [("OK", name, None, None, None) for name in COMPONENTS]
    )


def test_a_source_and_its_buffer(session, totals, new_user):
    session.execute(triggers_off("item"))
    expect(session, "ERROR", "source", "public.item", "interrupted")
    assert problems(new_user()) == []
    totals.follow("REINITIALIZE")
    heals(session)
    session.execute(f"TRUNCATE {buffer_of(session)}")
    expect(session, "ERROR", "buffer", "public.item", "emptied")
    totals.repair()
    session.execute("INSERT INTO item SELECT generate_series(10, 30000)")
    session.execute("SET trickle.max_retention = '512kB'")
    expect(session, "WARNING", "buffer", "public.item", "cut off past 512 kB")


def test_a_stream_table(session, database):
    session.execute(ITEMS)
    table = StreamTable(session, "ratios", "SELECT id, 1 / amount FROM item", initialize=False)
    follow(session, expect(session, "WARNING", "stream_table", "public.ratios", "not been filled"))
    table.alter(schedule="0s", status="SUSPENDED")
    session.execute("UPDATE item SET amount = 0")
    follow(session, expect(session, "WARNING", "stream_table", "public.ratios", "suspended, and"))
    expect(session, "ERROR", "stream_table", "public.ratios", "division by zero")
    session.execute("UPDATE item SET amount = 1")
    heals(session)
    with WaitPoint(database, "refresh_applied") as stop:
        session.execute("UPDATE item SET amount = 2")
        (pid,) = until(stop.stopped)
        expect(session, "WARNING", "stream_table", "public.ratios", "behind, with a target of 0s", "0")
        step = expect(session, "WARNING", "stream_table", "public.ratios", f"process {pid} has been at a refresh", "0")
        assert step == f"End the transaction of process {stop.holder.info.backend_pid}."


@pytest.fixture
def viewer(session, new_user):
    user = new_user()
    session.execute(f"GRANT trickle_viewer TO {user.value('SELECT current_user')}")
    return user


@pytest.mark.parametrize("call", ["refresh_stream_table", "repair_stream_table"])
def test_a_manual_refresh_that_fails_is_on_record(session, viewer, call):
    session.execute("CREATE TABLE t (note text)")
    table = StreamTable(session, "numbers", "SELECT note::int FROM t")
    session.execute("INSERT INTO t VALUES ('confidential')")
    with raises("22P02"):
        session.execute(f"SELECT trickle.{call}('numbers')")
    step = expect(session, "ERROR", "stream_table", "public.numbers", "confidential")
    expect(viewer, "ERROR", "stream_table", "public.numbers", "not valid for the type")
    assert "confidential" not in str(problems(viewer))
    assert table.history("initiated_by, action")[-1] == ("MANUAL", None)
    session.execute("DELETE FROM t")
    follow(session, step)
    assert problems(session) == []


def test_a_refresh_that_fails_on_its_transactions_own_writes_is_not(session):
    session.execute(ITEMS)
    table = StreamTable(session, "ratios", "SELECT id, 1 / amount FROM item")
    with raises("22012"):
        session.execute("UPDATE item SET amount = 0; SELECT trickle.refresh_stream_table('ratios')")
    until(lambda: not has_task(session, "failure"))
    assert table.shown("status") == "ACTIVE"


def test_the_upstream_that_fails_is_named_to_those_who_may_see_it(session, new_user):
    session.execute(ITEMS)
    StreamTable(session, "ratios", "SELECT id, 1 / amount AS ratio FROM item")
    StreamTable(session, "middle", "TABLE ratios")
    StreamTable(session, "top", "SELECT sum(ratio) FROM middle")
    session.execute("GRANT SELECT ON top TO PUBLIC; UPDATE item SET amount = 0")
    with raises("22012"):
        session.refresh("top")
    step = expect(session, "ERROR", "stream_table", "public.top", "built on public.ratios")
    assert step == "See to public.ratios first."
    reader = new_user()
    expect(reader, "ERROR", "stream_table", "public.top", "a stream table that this one reads")
    assert "ratios" not in str(problems(reader))


def test_a_table_that_is_late_names_its_suspended_upstream(session, totals):
    StreamTable(session, "above", "TABLE totals", schedule="0s")
    totals.alter(status="SUSPENDED")
    session.execute("DELETE FROM item")
    expect(session, "WARNING", "stream_table", "public.above", "built on public.totals, which is suspended", "0")


@pytest.mark.parametrize("ending", ["", f"; {triggers_on('item')}"])
def test_disabled_triggers_are_blamed_even_once_another_table_has_mended_them(session, totals, ending):
    sibling = StreamTable(session, "sibling", "TABLE item")
    session.execute(f"{triggers_off('item')}; DELETE FROM item WHERE id = 1" + ending)
    for mended in (sibling, totals):
        expect(session, "ERROR", "stream_table", "public.totals", "public.item was interrupted, as by DISABLE TRIGGER")
        assert session.value("SELECT lag > '0' FROM trickle_store.watched_table WHERE name = 'public.totals'")
        mended.follow("REINITIALIZE")
    assert problems(session) == []


def test_a_viewer_is_told_the_kind_of_a_syncs_error(session, destination, viewer):
    destination.session.execute("CREATE TABLE item (id int PRIMARY KEY CHECK (id <> 20), ratio numeric)")
    sync = Sync(session, destination).create(transform="SELECT id, 1.0 / amount AS ratio FROM item")
    sync.wait_for("NOT is_in_snapshot")
    for row, cause in [("(10, 1, 0)", "division by zero"), ("(20, 1, 1)", "refuses the record")]:
        session.execute(f"INSERT INTO item VALUES {row}")
        follow(session, expect(viewer, "ERROR", "sync", "out", cause).replace("'RETRY'", "'QUARANTINE'"))
    session.execute(f"ALTER SERVER far OPTIONS (SET url 'postgresql:///missing?host={destination.cluster.folder}')")
    session.execute("DELETE FROM item")
    expect(viewer, "ERROR", "retry", "out", "cannot be reached")
    assert "missing" not in str(problems(viewer))


@pytest.mark.slow
def test_a_table_that_is_cut_off(session, new_user):
    owner = new_user()
    session.execute(f"ALTER ROLE {owner.value('SELECT current_user')} SET trickle.max_retention = '256kB'")
    StreamTable.totals(owner)
    session.execute("SET trickle.max_retention = '256kB'; INSERT INTO item SELECT generate_series(10, 100000)")
    session.execute("UPDATE item SET amount = id")
    session.execute("RESET trickle.max_retention")
    follow(session, expect(session, "ERROR", "stream_table", "public.totals", "further behind"))
    heals(session)


def test_running_work_shows_its_process_and_progress(session, database, totals, new_user):
    create_stream(session, "item")
    shown = "SELECT pid, work, object::text, step, steps, rows_done > 0 FROM trickle.progress"
    with stopped_at(database, "refresh_applied", "SELECT trickle.refresh_stream_table('totals', true)") as refresh:
        ((pid, work, name, step, steps, has_rows),) = session.rows(shown)
        assert (pid, work, name, has_rows) == (refresh.pid, "REFRESH", "totals", True) and step == steps > 0
        assert new_user().rows(shown) == []
    with stopped_at(database, "snapshot_taken", "SELECT trickle.create_group('s', 'g')") as snapshot:
        assert session.rows(shown) == [(snapshot.pid, "SNAPSHOT", "trickle_streams.s", 0, 1, False)]
        running = session.value("SELECT problem FROM trickle.health() WHERE component = 'snapshot' AND severity = 'OK'")
        assert f"process {snapshot.pid} has been at a snapshot" in running
    assert session.rows(shown) == []


def test_an_output_consumer(session):
    StreamTable.totals(session, orchestration_mode="EXTERNAL")
    consumer = Consumer(session, "totals")
    expect(session, "WARNING", "output_consumer", "public.totals/copy", "resnapshot")
    consumer.resnapshot().call("set_output_delta_consumer_state", "PAUSED")
    expect(session, "WARNING", "output_consumer", "public.totals/copy", "paused")
    session.execute("SELECT trickle.set_output_delta_limits('totals', 1, NULL); DELETE FROM item")
    refresh_graph(session, "totals")
    expect(session, "WARNING", "output_consumer", "public.totals/copy", "to acknowledge")
    session.execute("SELECT trickle.adopt_instance(current_database())")
    expect(session, "ERROR", "output_consumer", "public.totals/copy", "DATABASE_INSTANCE_CHANGED")


def test_a_group_its_snapshot_and_its_checkpoint(session):
    session.execute(ITEMS)
    create_stream(session, "item")
    group = Group.create(session, "SNAPSHOT")
    expect(session, "WARNING", "snapshot", "s/g", "snapshot of 9 rows", "0")
    group.follow("item")
    session.execute("DELETE FROM item WHERE id = 1")
    group.call("release_lease", group.token)
    assert "nobody holds" in expect(session, "WARNING", "group", "s/g", "1 transactions to go", "0")
    group.call("alter_group", "PAUSED")
    follow(session, expect(session, "WARNING", "group", "s/g", "paused"))
    heals(session)
    session.execute("SELECT trickle.adopt_instance(current_database())")
    follow(session, expect(session, "ERROR", "checkpoint", "s/g", "cannot go on"))
    heals(session)


def test_a_stream_that_cannot_go_on(session, new_user):
    owner = new_user()
    session.execute(f"{ITEMS}; GRANT SELECT, TRIGGER ON item TO PUBLIC")
    create_stream(owner, "item")
    session.execute("REVOKE SELECT ON item FROM PUBLIC; DELETE FROM item")
    expect(session, "ERROR", "relay", "s", "permission denied")


def test_poison_and_quarantine(session, viewer):
    session.execute(f"{ITEMS}; CREATE FUNCTION fail(jsonb) RETURNS void LANGUAGE plpgsql AS 'BEGIN PERFORM 1 / 0; END'")
    create_stream(session, "item")
    session.execute("SELECT trickle.create_transformation('t', 's', 'fail(jsonb)')")
    session.execute("DELETE FROM item")
    expect(viewer, "ERROR", "group", "t", "division by zero (SQLSTATE 22012)")
    follow(session, expect(session, "ERROR", "group", "t", "division by zero").replace("'RETRY'", "'QUARANTINE'"))
    expect(session, "WARNING", "quarantine", "t", "in quarantine: 1")


def test_a_sync_its_retries_and_its_reconciliation(session, sync):
    sync.pause()
    follow(session, expect(session, "WARNING", "sync", "out", "paused"))
    sync.destination.remove("item", 1)
    sync.reconcile()
    follow(session, expect(session, "WARNING", "reconciliation", "out", "comparison: 1"))
    assert sync.reconcile() == [] == problems(session)
    session.execute(
        f"ALTER SERVER far OPTIONS (SET url 'postgresql:///missing?host={sync.destination.cluster.folder}'); DELETE "
        "FROM item"
    )
    expect(session, "ERROR", "retry", "out", "missing")
    session.execute("SELECT trickle.adopt_instance(current_database())")
    expect(session, "ERROR", "sync", "out", "suspended")


def test_live_subscriptions_quotas_and_replay(session, new_user):
    session.execute(f"{TICKETS}; GRANT SELECT ON ticket TO PUBLIC")
    user, query = (
        new_user(),
        LiveQuery(session, NEWEST.replace("id, rank,", "id, rank, 1 / rank AS r,"), replay_events=1).grant(),
    )
    role = user.value("SELECT current_user")
    session.execute(
        f"ALTER ROLE {role} SET trickle.max_live_subscriptions = 1; ALTER ROLE {role} SET trickle.max_live_result = 1"
    )
    mine = query.follow(1, session=user)
    expect(session, "ERROR", "quota", role, "1 of the 1")
    for title in "ab":
        mine.after(f"UPDATE ticket SET title = '{title}'")
    expect(session, "WARNING", "replay", "q", "RESET")
    session.execute("UPDATE ticket SET title = repeat('x', 999)")
    expect(session, "ERROR", "quota", "q", "larger")
    session.execute("UPDATE ticket SET rank = 0")
    expect(session, "ERROR", "live", "q", "requery fails: 1. One cause: division by zero")


@pytest.mark.slow
def test_the_slot_and_the_wal(new_cluster):
    cluster = new_cluster({**LOGICAL, "max_wal_size": "32MB", "min_wal_size": "32MB", "trickle.max_retention": "1MB"})
    database = cluster.create_database()
    session, old = database.connect(), database.connect()
    StreamTable.totals(session)
    with old.transaction():
        old.execute("SELECT pg_current_xact_id()")
        with session.transaction():
            session.execute("SELECT pg_current_xact_id()")
            set_capture(session, "WAL")
        expect(session, "WARNING", "source", "public.item", "WAL capture was asked for")
    heals(session)
    slot = session.value("SELECT slot_name FROM pg_replication_slots")
    with old.transaction():
        old.execute("CREATE TABLE held ()")
        session.execute("SELECT pg_logical_emit_message(false, 'filler', repeat('x', 17000000))")
        assert str(old.info.backend_pid) in expect(session, "WARNING", "wal", slot, "holds back")
    # No decoder starts again while the launcher is stopped.
    launcher = session.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'trickle launcher'")
    os.kill(launcher, signal.SIGSTOP)
    try:
        session.execute("SELECT pg_terminate_backend(active_pid, 9000) FROM pg_replication_slots")
        expect(session, "WARNING", "slot", slot, "no decoder")
        session.execute("SELECT pg_drop_replication_slot(%s)", (slot,))
        expect(session, "ERROR", "slot", slot, "gone")
    finally:
        os.kill(launcher, signal.SIGCONT)


def test_processes_that_are_not_running(new_cluster):
    cluster = new_cluster()
    database = cluster.create_database("shop")
    session = database.connect()
    StreamTable.totals(session, schedule="1s")
    create_stream(session, "item")
    LiveQuery(session, "TABLE item ORDER BY id LIMIT 3").follow()
    cluster.restart({"max_worker_processes": 2, "trickle.http_port": free_port()})
    session = database.connect()
    for component in ["scheduler", "relay", "live"]:
        expect(session, "ERROR", component, "shop", "not running")
    expect(session, "ERROR", "http", f"port {cluster.settings['trickle.http_port']}", "no room")


@pytest.mark.parametrize("report", REPORTS)
def test_a_report_waits_for_no_lock_and_leaves_the_sessions_settings(session, other, report):
    StreamTable.totals(session, orchestration_mode="EXTERNAL")
    Consumer(session, "totals").resnapshot()
    before = settings_of(other)
    with session.transaction(), other.transaction():
        session.execute("LOCK item")
        assert other.rows(report)
        assert settings_of(other) == before
    assert settings_of(other) == before


@pytest.mark.parametrize("drop", ["SELECT trickle.drop_stream_table('totals')", "DROP TABLE item CASCADE"])
def test_no_report_waits_for_a_drop_to_commit(session, database, drop):
    StreamTable.totals(session, schedule="0s")
    watcher = impatient(database)
    with session.transaction():
        session.execute(drop)
        for report in REPORTS:
            assert watcher.rows(report)
        assert watcher.rows("SELECT * FROM trickle.health('0') WHERE problem ~ 'behind'") == []
        assert watcher.rows("SELECT lag FROM trickle.stream_tables") == [(None,)]
        assert watcher.rows("SELECT state, queued_changes, lag FROM trickle.subscriptions") == [("ACTIVE", None, None)]
        assert watcher.rows("SELECT capture, retained_changes FROM trickle.sources") == [("TRIGGER", None)]


@pytest.mark.parametrize("report", REPORTS)
def test_no_buffer_is_scanned(session, totals, report):
    create_stream(session, "item")
    Group.create(session)
    session.execute("DO $$ BEGIN FOR n IN 10..509 LOOP INSERT INTO item VALUES (n); COMMIT; END LOOP; END $$")
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_all_tables WHERE relid = %s::regclass"
    with session.transaction():
        before = session.value(read, (buffer_of(session),))
        session.execute(report)
        assert session.value(read, (buffer_of(session),)) - before < 25
