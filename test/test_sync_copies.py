"""A copy of the database never writes to the original's destination, until someone says so."""

import shutil

import pytest

from backups import PRIMARY, recovering, started
from conftest import SETTINGS
from support.checks import raises
from support.replication import Recovering, base_backup, restored
from support.syncs import CHANGES, Sync, create_server, prepare
from support.waiting import until


def check_is_suspended(copy, reason):
    """Writes there, and lets the relay look after its syncs, which it does whenever it lets go of a position."""
    before = copy.contents(), copy.destination.checkpoint("out")
    copy.session.execute("""SELECT trickle.alter_stream('s', options => '{"resume_window": "0"}')""")
    copy.session.execute("INSERT INTO item VALUES (500)")
    until(lambda: copy.session.value("SELECT window_after = head AND head > 1 FROM trickle_relay.progress"))
    assert copy.shown("status") == "SUSPENDED" and reason in copy.shown("reason") and copy.workers() == []
    for call in (copy.rebuild, copy.reconcile):
        with raises("55000", "suspended"):
            call()
    assert (copy.contents(), copy.destination.checkpoint("out")) == before


def check_takes_over(copy, original):
    copy.alter("ACTIVE")
    copy.catch_up()
    original.session.execute(CHANGES)
    original.wait_for_status("SUSPENDED")
    copy.session.execute(CHANGES)
    copy.catch_up()


def test_restored_dump(cluster, database, session, destination, sync):
    with restored(cluster, database) as target:
        copy = Sync(target.connect(), destination)
        assert copy.shown("server, options") == sync.shown("server, options")
        check_is_suspended(copy, "restored from a dump")
        check_takes_over(copy, sync)


def test_adopted_instance(session, sync):
    session.execute("SELECT trickle.adopt_instance(current_database()::text)")
    until(lambda: not sync.workers())
    check_is_suspended(sync, "copy")
    sync.alter("ACTIVE")
    sync.catch_up()


def test_sync_of_the_same_name_in_another_database_does_not_take_over(cluster, destination, sync):
    with cluster.scratch_database() as database:
        stranger = Sync(database.connect(), destination)
        stranger.session.execute("CREATE TABLE item (id int PRIMARY KEY); SELECT trickle.create_stream('s', '{item}')")
        create_server(stranger.session, "postgres", destination.options())
        stranger.create().wait_for("status = 'SUSPENDED' AND reason ~ 'another database'")
        # Nor does a copy of it, though that cannot tell the checkpoint from its original's.
        with restored(cluster, database) as copy:
            copy = Sync(copy.connect(), destination)
            copy.alter("ACTIVE")
            copy.wait_for_refusal("another database")
    sync.catch_up()


@pytest.fixture
def primary(new_cluster, far_cluster):
    cluster = new_cluster(PRIMARY)
    sync = Sync(cluster.create_database("shop").connect(), far_cluster)
    prepare(sync.session, far_cluster)
    sync.create().catch_up()
    return cluster, sync


class FileCopy(Recovering):
    """It starts on its original's timeline."""

    def make_data(self):
        shutil.move(self.backup, self.data)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Recovering, FileCopy])
def test_physical_copy(primary, results, kind):
    cluster, sync = primary
    backup = base_backup(cluster, "copy")
    sync.session.execute(CHANGES)
    sync.catch_up()
    settings = {**SETTINGS, **PRIMARY, "restore_command": "false"}
    with started(kind(backup, "recovery", settings), results / f"sync.{kind.__name__}.log") as server:
        copy = Sync(server.database("shop").connect(), sync.destination)
        until(lambda: not copy.session.value("SELECT pg_is_in_recovery()"))
        check_is_suspended(copy, "recovered")
        # It has a position as great as the destination's, but another transaction there.
        check_takes_over(copy, sync)
        assert copy.reseeds() == (1, "the destination is ahead of this database")


def test_failover_goes_on_by_choice_with_no_snapshot(primary, results):
    cluster, sync = primary
    sync.alter(on_failover="resume")
    sync.session.execute(CHANGES)
    sync.catch_up()
    backup = base_backup(cluster, "standby")
    cluster.stop()
    with started(recovering(backup, "standby", {}), results / "sync.failover.log") as standby:
        sync.session = standby.database("shop").connect()
        assert sync.shown("status, reason") == ("ACTIVE", "this server is a standby")
        assert sync.session.value("SELECT pg_promote()")
        sync.session.execute(CHANGES)
        sync.catch_up()
        assert sync.reseeds() == (0, None)


@pytest.mark.slow
def test_switched_off_server_runs_no_sync(primary):
    cluster, sync = primary
    cluster.restart({"trickle.enabled": "off"})
    sync.session = cluster.database("shop").connect()
    before = sync.contents()
    sync.session.execute(CHANGES)
    sync.wait_for("queued_transactions = 1 AND reason = 'trickle.enabled is off'")
    assert sync.contents() == before
    sync.session.execute("ALTER SYSTEM SET trickle.enabled = on")
    sync.session.execute("SELECT pg_reload_conf()")
    sync.catch_up()


def test_restored_transform_runs_no_other_roles_function_unasked(cluster, database, session, destination, new_user):
    new_user().execute("CREATE FUNCTION who(int) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN user; END'")
    query = "SELECT id, who(id) FROM item"
    Sync(session, destination).create(transform=query).catch_up(query)
    with restored(cluster, database) as target:
        copy = Sync(target.connect(), destination)
        with raises("42501", "who(integer)"):
            copy.alter("ACTIVE")
        copy.alter("ACTIVE", transform=query)
        copy.catch_up(query)
