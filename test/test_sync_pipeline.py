"""The pipeline that all destinations share: transactions, poison, workers, and destinations that do not answer."""

import random
import socket

import pytest

from conftest import LOGICAL
from support.checks import inventory, raises, set_capture, triggers_off, triggers_on
from support.destinations import KINDS
from support.processes import private_kilobytes
from support.services import LOOPBACK
from support.streams import create_stream
from support.syncs import CHANGES, Sync, create_server, prepare
from support.waiting import Pending, WaitPoint, impatient, until

DIVIDED = "SELECT id, 100 / amount AS share FROM item"
STAMP = "ALTER TABLE item ADD written xid8 DEFAULT pg_current_xact_id()"
HUGE = "INSERT INTO item SELECT n, 0, n, repeat('x', 2000) FROM generate_series(10, {}) n"


def test_small_transactions_are_batched_and_none_is_split(session, destination, sync):
    destination.session.execute(STAMP)
    sync.alter(max_rows=10)
    sync.pause()
    for kind in range(10, 22):
        session.execute(f"INSERT INTO item SELECT {kind} * 10 + n, {kind} FROM generate_series(1, 3) n")
    sync.wait_for("queued_transactions = 12")
    sync.alter("ACTIVE")
    sync.wait_for("queued_transactions = 0")
    batches = "SELECT count(*), count(DISTINCT kind) FROM item WHERE kind >= 10 GROUP BY written"
    assert destination.session.rows(batches) == [(12, 4)] * 3


@pytest.mark.slow
def test_huge_transaction_is_written_at_once_in_bounded_memory(database, session, destination, sync):
    destination.session.execute(STAMP)
    with WaitPoint(database, "sync_written") as stop:
        session.execute(HUGE.format(60_000))
        (worker,) = until(stop.stopped, 60)
        kilobytes = private_kilobytes(worker)
    assert kilobytes < 64 * 1024
    assert destination.session.rows("SELECT count(*), count(DISTINCT written) FROM item WHERE id > 9") == [(59_991, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("on_error", ["pause", "quarantine"])
def test_poison_at_the_end_of_a_huge_transaction(session, destination, sync, on_error):
    destination.session.execute("ALTER TABLE item ADD CHECK (id <> 6000)")
    sync.alter(on_error=on_error)
    session.execute(HUGE.format(6000))
    if on_error == "pause":
        sync.wait_for_status("PAUSED")
        assert destination.session.value("SELECT count(*) FROM item") == 9
        sync.resolve(sync.shown("poison_change_id"), "QUARANTINE")
    until(lambda: destination.session.value("SELECT count(*) FROM item") == 5999)
    assert sync.reconcile() == [({"id": 6000}, "MISSING")]


def test_failing_transform_is_poison_until_it_is_mended(session, destination):
    session.execute("UPDATE item SET amount = 0 WHERE id = 4")
    sync = Sync(session, destination).create(transform=DIVIDED)
    sync.wait_for("status = 'PAUSED' AND last_error = 'division by zero'")
    poison = sync.shown("poison_change_id")
    assert poison.endswith(':public.item:{"id": 4}') and sync.contents() == {}
    for change_id, action in [("other", "RETRY"), (poison, "REPLAY")]:
        with raises("22023"):
            sync.resolve(change_id, action)
    sync.resolve(poison, "QUARANTINE")
    sync.catch_up(f"{DIVIDED} WHERE id <> 4")

    (first,) = sync.quarantined("quarantined_at")
    sync.resolve(poison, "REPLAY")
    until(lambda: sync.quarantined("quarantined_at") > [first])
    mended = DIVIDED.replace("amount", "nullif(amount, 0)")
    sync.alter(transform=mended, migrate=True)
    sync.resolve(poison, "REPLAY")
    sync.catch_up(mended)


@pytest.mark.parametrize(
    "later", ["UPDATE item SET amount = 5 WHERE id = 4", "DELETE FROM item WHERE id = 4", "TRUNCATE item"]
)
def test_replay_never_writes_over_a_later_change(database, session, destination, sync, later):
    destination.session.execute("ALTER TABLE item ADD CONSTRAINT positive CHECK (amount > 0)")
    sync.alter(on_error="quarantine")
    session.execute("UPDATE item SET amount = 0 WHERE id = 4")
    ((poison,),) = until(sync.quarantined)
    sync.wait_for("queued_transactions = 0")
    # The later change is written, and the worker dies before it can say so.
    with WaitPoint(database, "sync_written") as stop:
        session.execute(later)
        session.execute("SELECT pg_terminate_backend(%s, 10000)", until(stop.stopped))
    destination.session.execute("ALTER TABLE item DROP CONSTRAINT positive")
    sync.catch_up()
    sync.resolve(poison, "REPLAY")
    until(lambda: not sync.quarantined())
    assert sync.reconcile() == []


def test_a_lock_at_the_destination_is_not_poison(session, destination, sync):
    sync.alter(on_error="quarantine", timeout="300ms")
    with destination.session.transaction():
        destination.session.execute("LOCK item IN SHARE MODE")
        session.execute(CHANGES)
        sync.wait_for_status("RETRYING")
    sync.catch_up()
    assert sync.quarantined() == []


@pytest.mark.slow
def test_destination_that_has_gone_back_too_far_is_reseeded(session, destination, sync):
    before = destination.checkpoint("out")
    session.execute("""SELECT trickle.alter_stream('s', options => '{"resume_window": "0"}')""")
    session.execute(CHANGES)
    until(lambda: session.value("SELECT retained_after_position > 1 FROM trickle.streams"))
    destination.set_checkpoint("out", before)
    session.execute(CHANGES)
    sync.catch_up()
    assert sync.reseeds() == (1, "the destination has gone back further than the stream is kept")


def test_broken_capture_is_reseeded(session, sync):
    session.execute(f"{triggers_off('item')}; DELETE FROM item WHERE id = 1; {triggers_on('item')}")
    sync.catch_up()
    assert sync.reseeds()[0] == 1


def test_rebuild_that_differs_is_not_swapped_in_unless_resumed(database, session, destination, sync):
    with WaitPoint(database, "sync_verifying") as stop:
        sync.rebuild(columns=["kind"])
        until(stop.stopped)
        staged = destination.session.value("SELECT tables[1]::regclass::text FROM trickle_checkpoint WHERE is_staged")
        destination.session.execute(f"DELETE FROM {staged} WHERE id = 5")
    sync.wait_for("rebuild_status = 'PAUSED' AND rebuild_reason ~ '1 keys'")
    assert sync.contents() == sync.expected("TABLE item")
    sync.alter("ACTIVE")
    sync.catch_up("SELECT id, kind FROM item WHERE id <> 5")


def test_reconciling_leaves_out_what_is_on_its_way(database, session, other, sync):
    with other.transaction():
        sync.session = other
        assert sync.reconcile() == []
        # The worker cannot acknowledge while this transaction is open.
        for change in (CHANGES, "UPDATE item SET id = -id"):
            session.execute(change)
            assert sync.reconcile() == []
        other.execute("DELETE FROM item")
        with raises("25001"), other.transaction():
            sync.reconcile()
    sync.catch_up()
    sync.pause()
    session.execute("INSERT INTO item VALUES (1)")
    assert sync.reconcile() == [({"id": 1}, "MISSING")]


@pytest.fixture
def silent_port():
    """It takes connections, and never answers."""
    with socket.create_server((LOOPBACK, 0), backlog=100) as listener:
        yield listener.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_silent_destination_times_out_and_holds_up_nothing(database, session, destination, sync, silent_port, kind):
    scheme = {"postgres": "postgresql", "opensearch": "http"}.get(kind, kind)
    create_server(session, kind, {"url": f"{scheme}://{LOOPBACK}:{silent_port}"}, "silent")
    (healthy,) = sync.workers()
    stuck = Sync(session, destination, "stuck").create(server="silent", timeout="200ms")
    stuck.wait_for("status = 'RETRYING' AND failure_count > 1")
    stuck.alter(timeout="10min")
    session.execute(CHANGES)
    sync.catch_up()

    (worker,) = set(sync.workers()) - {healthy}
    until(lambda: session.value("SELECT backend_xmin IS NULL FROM pg_stat_activity WHERE pid = %s", (worker,)))
    hasty = database.connect(options="-c statement_timeout=10s")
    hasty.execute("SELECT trickle.drop_sync('stuck', confirm => 'stuck')")
    assert session.value("SELECT pg_terminate_backend(%s, 10000)", (worker,))


def test_reconciling_can_be_cancelled_while_it_waits(database, session, destination, sync):
    with destination.session.transaction():
        destination.session.execute("LOCK item")
        call = Pending(database.connect(), "SELECT trickle.reconcile_sync('out')")
        until(lambda: destination.session.rows("SELECT FROM pg_locks WHERE NOT granted"))
        session.execute("SELECT pg_cancel_backend(%s)", (call.pid,))
        with raises("57014"):
            call.finish()
    assert call.session.rows("SELECT trickle.reconcile_sync('out')") == []


@pytest.mark.parametrize("successor", ["create_sync('out', 's', 'far')", "create_group('s', 'g')"])
def test_reconciling_ends_if_its_sync_is_replaced_meanwhile(database, session, destination, sync, successor):
    with destination.session.transaction():
        destination.session.execute("LOCK item")
        call = Pending(database.connect(), "SELECT trickle.reconcile_sync('out', true)")
        until(lambda: destination.session.rows("SELECT FROM pg_locks WHERE NOT granted"))
        # The new group gets the old one's number.
        session.execute("SELECT trickle.drop_sync('out')")
        session.execute(f"SELECT trickle.{successor}")
    with raises("55000"):
        call.finish()


def test_more_syncs_than_processes_take_turns(session, destination):
    syncs = [Sync(session, destination, f"n{i}").create(targets=f"n{i}") for i in range(5)]
    session.execute(CHANGES)
    for sync in syncs:
        sync.catch_up(target=sync.name)
        assert len(set(sync.workers())) < len(syncs)


def test_dropping_leaves_nothing_behind(session, destination):
    session.execute("SELECT trickle.drop_stream('s'); UPDATE item SET amount = 0 WHERE id = 1")
    before = inventory(session)
    for drop in ["SELECT trickle.drop_sync('out'); SELECT trickle.drop_sync('out', true)", "SELECT 1"]:
        create_stream(session, "item")
        sync = Sync(session, destination).create(transform=DIVIDED, on_error="quarantine", on_existing="replace")
        sync.catch_up(f"{DIVIDED} WHERE id > 1")
        sync.rebuild()
        session.execute(f"{drop}; SELECT trickle.drop_stream('s')")
        until(lambda: inventory(session) == before and not sync.workers())


@pytest.mark.slow
def test_random_writes_through_crashes(new_cluster, far_cluster, method):
    cluster, dice = new_cluster({**LOGICAL, "fsync": "on"}), random.Random(method)
    database = cluster.create_database()
    sync = Sync(database.connect(), far_cluster)
    prepare(sync.session, far_cluster)
    set_capture(sync.session, method)
    sync.create(max_rows=3).catch_up()
    for _ in range(3):
        for _ in range(40):
            key = dice.randrange(30)
            upsert = f"INSERT INTO item VALUES ({key}) ON CONFLICT (id) DO UPDATE SET amount = item.amount + 1"
            move = f"UPDATE item SET id = (SELECT max(id) + 1 FROM item) WHERE id = {key}"
            sync.session.execute(
                ";".join(dice.choices([upsert, upsert, move, f"DELETE FROM item WHERE id = {key}"], k=3))
            )
        cluster.kill()
        cluster.start()
        sync.session = database.connect()
    sync.catch_up()
    assert sync.reseeds() == (0, None)


def test_worker_that_is_ended_while_it_waits_leaves_no_lock(session, destination, sync):
    with destination.session.transaction():
        destination.session.execute("LOCK item IN SHARE MODE")
        session.execute(CHANGES)
        until(lambda: destination.session.rows("SELECT FROM pg_locks WHERE NOT granted"))
        (worker,) = sync.workers()
        assert session.value("SELECT pg_terminate_backend(%s, 10000)", (worker,))
        assert session.rows("SELECT FROM pg_locks WHERE pid = %s", (worker,)) == []
    sync.catch_up()


def test_silent_destinations_give_up_their_turns(session, destination, silent_port):
    create_server(session, "postgres", {"url": f"postgresql://{LOOPBACK}:{silent_port}"}, "silent")
    stuck = [
        Sync(session, destination, f"n{i}").create(server="silent", targets=f"n{i}", timeout="1h") for i in range(3)
    ]
    until(lambda: len(stuck[0].workers()) == 3)
    Sync(session, destination).create().catch_up()


def test_replay_after_a_migration_has_the_columns_that_were_not_read(session, destination):
    sync = Sync(session, destination).create(transform=DIVIDED, on_error="quarantine")
    for change in ("amount = 0, note = 'old'", "note = 'new'"):
        session.execute(f"UPDATE item SET {change} WHERE id = 4")
    until(lambda: sync.quarantined("is_superseded") == [(True,), (False,)])
    sync.wait_for("queued_transactions = 0")
    sync.alter(transform="SELECT id, amount AS share, note", migrate=True)
    session.execute("SELECT trickle.resolve_poison(name, change_id, 'REPLAY') FROM trickle.quarantine")
    until(lambda: not sync.quarantined())
    assert destination.session.value("SELECT note FROM item WHERE id = 4") == "new"


def test_rebuild_that_is_replaced_in_its_swap(database, session, sync):
    with WaitPoint(database, "sync_swapped") as stop, WaitPoint(database, "sync_verifying") as verifying:
        sync.rebuild()
        until(verifying.stopped)
        verifying.holder.execute("SELECT pg_advisory_unlock_all()")
        until(stop.stopped)
        verifying.holder.execute("SELECT pg_advisory_lock(hashtext('trickle'), hashtext('sync_verifying'))")
        sync.rebuild(columns=["kind"])
        stop.holder.execute("SELECT pg_advisory_unlock_all()")
        session.execute(CHANGES)
        sync.wait_for_status("REBUILDING")
    sync.catch_up("SELECT id, kind FROM item")


def test_slow_reconciling_holds_no_lock_on_the_source(database, session, destination, sync):
    with destination.session.transaction():
        destination.session.execute("LOCK item")
        call = Pending(database.connect(), "SELECT count(*) FROM trickle.reconcile_sync('out')")
        until(lambda: destination.session.rows("SELECT FROM pg_locks WHERE NOT granted"))
        impatient(database).execute("TRUNCATE item")
    assert call.finish() == "0"


@pytest.mark.slow
def test_oversized_row_is_listed_by_its_key_alone_and_can_be_replayed(session, sync):
    sync.alter(on_error="quarantine")
    session.execute("UPDATE item SET note = repeat('x', 17000000) WHERE id = 1")
    ((poison, change),) = until(lambda: sync.quarantined("change_id, changes -> 0"))
    assert (change["key"], change["new"]) == ({"id": 1}, None)
    sync.alter(max_document_size="20MB")
    sync.resolve(poison, "REPLAY")
    until(lambda: sync.quarantined("error ~ 'max_document_size'") != [(True,)])
    assert sync.quarantined() == [] and sync.reconcile() == []


def test_copy_that_is_behind_is_dropped_with_no_confirmation(session, sync):
    sync.pause()
    session.execute(CHANGES)
    sync.drop()
