"""Reconciling on a schedule."""

import pytest

from support.checks import raises
from support.kills import kill_everything
from support.streams import create_stream
from support.syncs import Sync, prepare
from support.waiting import Pending, WaitPoint, impatient, until


@pytest.fixture
def both(session, destination):
    session.execute("CREATE TABLE tag (id int PRIMARY KEY); INSERT INTO tag SELECT generate_series(1, 9)")
    create_stream(session, "item", "tag", name="both")
    sync = Sync(session, destination).create("both")
    sync.catch_up()
    sync.catch_up("TABLE tag", "tag")
    return sync


def test_drift_in_any_table_reaches_health_and_leaves_it_when_mended(session, destination, both):
    destination.session.execute("DELETE FROM item WHERE id = 1; UPDATE tag SET id = 0 WHERE id = 1")
    both.alter(reconcile_every="10ms")
    until(lambda: session.rows("SELECT FROM trickle.health() WHERE problem ~ 'last comparison: 3$'"))
    both.reconcile(repair=True)
    both.wait_for("last_difference_count = 0")


def test_sync_goes_on_while_it_is_compared_and_its_changes_are_no_drift(database, session, both):
    with WaitPoint(database, "sync_scanned") as stop:
        both.alter(reconcile_every="1d")
        until(stop.stopped)
        session.execute("DELETE FROM item WHERE id = 1; UPDATE item SET kind = 77; INSERT INTO item VALUES (0)")
        both.catch_up()
    both.wait_for("last_reconciled_at IS NOT NULL")
    assert both.shown("last_difference_count") == 0


def compared(sync):
    sync.alter(reconcile_every="1d")
    sync.wait_for("last_reconciled_at IS NOT NULL")
    return sync.shown("last_difference_count")


def test_changes_between_pieces_are_no_drift_and_no_lock_is_held_meanwhile(database, session, destination, sync):
    session.execute("INSERT INTO item SELECT generate_series(10, 70000)")
    until(lambda: destination.session.value("SELECT count(*) FROM item") == 70000)
    destination.session.execute("UPDATE item SET id = 0 WHERE id = 69999")
    other = impatient(database)
    with WaitPoint(database, "sync_scanned") as stop:
        sync.alter(reconcile_every="1d")
        until(stop.stopped)
        # Seven pieces of rows, and then those of keys.
        for piece in range(1, 9):
            other.execute("BEGIN; LOCK item; REINDEX TABLE item; COMMIT")
            other.execute(f"DELETE FROM item WHERE id = {piece * 8000}; INSERT INTO item VALUES (-{piece})")
            other.execute(f"UPDATE item SET amount = -1 WHERE id % 1000 = {piece}")
            stop.let_one_pass()
    sync.wait_for("last_reconciled_at IS NOT NULL")
    assert sync.shown("last_difference_count") == 2


@pytest.mark.parametrize("pieces_before", [0, 4], ids=["source", "destination"])
def test_rewrite_between_pieces_hides_no_drift(database, session, destination, sync, pieces_before):
    session.execute("INSERT INTO item SELECT generate_series(10, 40000)")
    until(lambda: destination.session.value("SELECT count(*) FROM item") == 40000)
    destination.session.execute("UPDATE item SET id = 50000 WHERE id = 39999")
    with WaitPoint(database, "sync_scanned") as stop:
        sync.alter(reconcile_every="1d")
        until(stop.stopped)
        for _ in range(pieces_before):
            stop.let_one_pass()
        rewriter = destination.session if pieces_before else session
        rewriter.execute("CREATE INDEX back ON item (id DESC); CLUSTER item USING back")
    sync.wait_for("last_reconciled_at IS NOT NULL")
    assert sync.shown("last_difference_count") == 2


def test_comparison_goes_on_where_it_was_after_a_crash(new_cluster, far_cluster):
    cluster = new_cluster()
    database = cluster.create_database()
    session = database.connect()
    sync, far = Sync(session, prepare(session, far_cluster)).create(), far_cluster.session
    session.execute("INSERT INTO item SELECT generate_series(10, 40000)")
    sync.catch_up()
    far.execute("UPDATE item SET kind = 77 WHERE id IN (10, 39999)")
    with WaitPoint(database, "sync_scanned") as stop:
        sync.alter(reconcile_every="1d")
        until(stop.stopped)
        stop.let_one_pass()
        # To begin again would find this mended.
        far.execute("UPDATE item SET kind = 0 WHERE id = 10")
        session.execute("CHECKPOINT")
        kill_everything(cluster, None)
    sync.session = database.connect()
    sync.wait_for("last_reconciled_at IS NOT NULL")
    assert sync.shown("last_difference_count") == 2


def partitioned(strategy, *bounds):
    made = f"CREATE TABLE t (gone int, v int, k text PRIMARY KEY) PARTITION BY {strategy} (k); ALTER TABLE t DROP gone"
    return ";".join([made, *(f"CREATE TABLE t{i} PARTITION OF t {bound}" for i, bound in enumerate(bounds))])


HALF = "FOR VALUES WITH (MODULUS 2, REMAINDER {})"
FILL = "INSERT INTO t (k, v) SELECT 'k:' || n, n FROM generate_series(1, 9) n"
# Each has the rows of FILL, and the rest of the sync's options.
SOURCES = {
    "hash": (f"{partitioned('HASH', HALF.format(0), HALF.format(1))}; {FILL}", {}),
    "list": (f"""{partitioned('LIST', "FOR VALUES IN ('k:2', 'k:7')", 'DEFAULT')}; {FILL}""", {}),
    "range": (
        f"""{partitioned('RANGE', "FOR VALUES FROM ('k:1') TO ('k:5')", "DEFAULT PARTITION BY HASH (k)")};
        CREATE TABLE t2 PARTITION OF t1 {HALF.format(0)}; CREATE TABLE t3 PARTITION OF t1 {HALF.format(1)}; {FILL}""",
        {},
    ),
    "wider key": (f"CREATE TABLE t (v int, w int DEFAULT 1, k text UNIQUE); {FILL}", {"key": ["w", "k"]}),
    "null key": (
        f"CREATE TABLE t (v int, k text UNIQUE NULLS NOT DISTINCT); {FILL}; INSERT INTO t VALUES (0)",
        {"key": ["k"]},
    ),
    "long key": (f"CREATE TABLE t (v int, k text PRIMARY KEY); {FILL}; INSERT INTO t VALUES (0, repeat('x', 500))", {}),
    "filter": (
        f"CREATE TABLE t (v int, k text PRIMARY KEY); {FILL}; INSERT INTO t VALUES (-1, 'extra'), (-1, 'hidden')",
        {"transform": "SELECT k, v WHERE v >= 0"},
    ),
    "stream table": (
        f"""CREATE TABLE b (v int, k text); {FILL.replace('INTO t', 'INTO b')}; INSERT INTO b VALUES (0);
        SELECT trickle.create_stream_table('t', 'SELECT max(v) AS v, k FROM b GROUP BY k')""",
        {},
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_destinations_keys_lead_to_their_rows(session, destination, source):
    statements, options = SOURCES[source]
    session.execute(statements)
    create_stream(session, "t", name="ts")
    sync = Sync(session, destination).create("ts", **options)
    sync.wait_for("last_written_at IS NOT NULL AND NOT is_in_snapshot")
    destination.session.execute("UPDATE t SET k = 'extra' WHERE v = 2; UPDATE t SET v = 70 WHERE v = 7")
    assert compared(sync) == len(sync.reconcile()) == 3


def test_parent_is_locked_before_its_partitions(database, session, destination):
    session.execute(SOURCES["hash"][0])
    create_stream(session, "t", name="ts")
    sync = Sync(session, destination).create("ts")
    sync.catch_up("TABLE t", "t")
    with session.transaction():
        session.execute("LOCK ONLY t")
        comparison = Pending(database.connect(), "SELECT trickle.reconcile_sync('out')").wait_until_blocked(session)
        session.execute("LOCK t NOWAIT")
    comparison.finish()


def test_key_that_the_destinations_type_refuses_is_missing(session, destination):
    destination.session.execute("CREATE TABLE item (id smallint PRIMARY KEY, kind int, amount int, note text)")
    sync = Sync(session, destination).create(on_error="quarantine")
    sync.catch_up()
    session.execute("INSERT INTO item VALUES (100000)")
    until(sync.quarantined)
    sync.catch_up("SELECT * FROM item WHERE id < 100")
    assert compared(sync) == 1


def test_comparison_that_outlasts_the_resume_window_is_put_off(database, session, both):
    session.execute("SELECT trickle.alter_stream('both', options => %s)", ('{"resume_window": "0"}',))
    with WaitPoint(database, "sync_scanned") as stop:
        both.alter(reconcile_every="1d")
        until(stop.stopped)
        session.execute("DELETE FROM item WHERE id = 1")
        both.catch_up()
        until(
            lambda: session.value(
                "SELECT retained_after_position = head_position FROM trickle.streams WHERE stream::text ~ 'both'"
            )
        )
    until(lambda: session.rows("SELECT FROM trickle.health() WHERE problem ~ 'put off'"))
    assert both.shown("last_difference_count") is None


def test_period_has_to_be_a_time(both):
    with raises("22023"):
        both.alter(reconcile_every="nightly")


@pytest.mark.only_for("nats")
def test_log_cannot_be_reconciled(session, nats):
    with raises("0A000"):
        Sync(session, nats).create(reconcile_every="1d")
    with raises("0A000"):
        Sync(session, nats).create().alter(reconcile_every="1d")
