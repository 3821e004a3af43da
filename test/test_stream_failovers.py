"""Groups through switchovers and promotions, with what is and is not known to be lost."""

import pytest

from backups import started
from conftest import LOGICAL
from support.checks import ITEMS, raises, set_capture
from support.replication import standby_of
from support.streams import Group, brief, create_stream, hold_shares
from support.waiting import WaitPoint, until

CAPTURE = "SELECT capture FROM trickle.sources"


class Pair:
    """A primary with a group that has handled one change and has one to read, and a standby."""

    def __init__(self, primary, standby, database):
        self.primary, self.standby, self.database = primary, standby, database
        self.session = database.connect()
        self.group = Group.create(self.session)
        self.session.execute("INSERT INTO item VALUES (10)")
        (self.handled,) = self.group.take()
        self.session.execute("INSERT INTO item VALUES (11)")

    def catch_up(self):
        end = self.session.value("SELECT pg_current_wal_insert_lsn()")
        self.session.execute("CHECKPOINT")
        until(lambda: self.session.value("SELECT bool_and(replay_lsn >= %s) FROM pg_stat_replication", (end,)))

    def cut_off(self):
        self.catch_up()
        self.standby.configure({"primary_conninfo": ""})
        self.standby.database().connect().execute("SELECT pg_reload_conf()")
        until(lambda: not self.session.rows("TABLE pg_stat_replication"))

    def promote(self):
        self.session = self.group.session = self.standby.database(self.database.name).connect()
        assert self.session.value("SELECT pg_promote()")
        self.session.execute("INSERT INTO item VALUES (12)")


@pytest.fixture
def new_pair(new_cluster, results, request):
    def start(method, **standby_settings):
        primary = new_cluster({**LOGICAL, "wal_keep_size": "1GB"})
        database = primary.create_database()
        with database.connect() as session:
            session.execute(ITEMS)
            create_stream(session, "item")
            set_capture(session, method)
            session.execute("SELECT pg_create_physical_replication_slot('standby', true)")
        standby = standby_of(primary)
        standby.settings.update(primary_slot_name="standby", **standby_settings)
        standby.settings["primary_conninfo"] += " application_name=second"
        running = started(standby, results / f"{request.node.name}.standby.log")
        running.__enter__()
        request.addfinalizer(lambda: running.__exit__(None, None, None))
        return Pair(primary, standby, database)

    return start


def test_group_goes_on_after_a_clean_switchover(new_pair, method):
    pair = new_pair(method)
    pair.catch_up()
    # The decoder is in the middle of this one when it is told to stop.
    with WaitPoint(pair.database, "decoder_stored") as stop:
        pair.session.execute("INSERT INTO item VALUES (20)")
        until(lambda: method == "TRIGGER" or stop.stopped())
        pair.primary.stop()
    pair.promote()
    assert brief(pair.group.take()) == ["INSERT 11.", "INSERT 20.", "INSERT 12."]
    until(lambda: pair.session.value(CAPTURE) == method)
    # The proof is on record by now, also for a group that has been idle.
    pair.standby.restart()
    session = pair.group.session = pair.standby.database(pair.database.name).connect()
    session.execute("INSERT INTO item VALUES (13)")
    assert brief(pair.group.take()) == ["INSERT 13."]


def require_standby(pair, names):
    pair.primary.configure({"synchronous_standby_names": names})
    pair.session.execute("SELECT pg_reload_conf()")
    until(lambda: pair.session.value("SELECT sync_state <> 'async' FROM pg_stat_replication"))
    pair.session.execute("UPDATE item SET amount = 0 WHERE id = 1")
    return pair.group.read()


@pytest.mark.parametrize("names", ["second", "*", "ANY 1 (second)"])
def test_group_goes_on_when_the_synchronous_standby_is_promoted(new_pair, names):
    pair = new_pair("TRIGGER")
    delivered = require_standby(pair, names)
    until(lambda: pair.session.value("SELECT standbys FROM trickle_relay.progress"))
    pair.primary.kill()
    pair.promote()
    assert brief(pair.group.read(after=delivered[-1])) == ["INSERT 12."] and pair.group.read()[:2] == delivered


def test_position_from_a_future_that_the_standby_cannot_know_of_skips_nothing(new_pair):
    pair = new_pair("TRIGGER")
    require_standby(pair, "second")
    until(lambda: pair.session.value("SELECT standbys FROM trickle_relay.progress"))
    pair.cut_off()
    pair.primary.restart({"synchronous_standby_names": ""})
    pair.group.session = pair.database.connect()
    pair.group.session.execute("INSERT INTO item VALUES (20)")
    lost = pair.group.read()[-1]
    pair.primary.kill()
    pair.promote()
    until(lambda: pair.session.value("SELECT head_position FROM trickle.streams") == lost.stream_position)
    for call in (lambda: pair.group.ack(lost.stream_position), lambda: pair.group.read(after=lost)):
        with raises("TK040"):
            call()
    with raises("TK042"):
        pair.group.lease("me", "1h", lost.change_id)


def test_one_of_several_standbys_that_could_have_answered_proves_nothing(new_pair):
    pair = new_pair("TRIGGER")
    require_standby(pair, "ANY 1 (second, third)")
    pair.primary.kill()
    pair.promote()
    with raises("TK042"):
        pair.group.read()


def test_reader_that_names_its_last_change_goes_on_if_the_server_has_it(new_pair):
    pair = new_pair("TRIGGER")
    group, shared = pair.group, Group.create(pair.session, name="shared", holder=None, partitions=2)
    (last,) = group.take()
    shares = hold_shares(pair.session, "ab", shared.name)
    pair.cut_off()
    pair.session.execute("INSERT INTO item VALUES (20)")
    (lost,) = group.read()
    pair.primary.stop()
    pair.promote()
    with raises("TK042", "does not have change"):
        group.lease("me", "1h", lost.change_id)
    with raises("22023"):
        group.lease("me", "1h", "the last one")
    # It has acknowledged a later one, which someone else must have handled.
    group.lease("me", "1h", pair.handled.change_id)
    with raises("TK042", "failover"):
        group.read()
    group.lease("me", "1h", last.change_id)
    (new,) = group.take()
    assert (new.key, new.stream_position) == ({"id": 12}, lost.stream_position) and new.epoch > lost.epoch
    with raises("TK042", "does not have change"):
        group.reset("POSITION", lost.change_id)

    for share in shares:
        share.session = pair.session
    shares[0].lease("a", "1h", last.change_id)
    with raises("TK040"):
        shares[1].read()
    assert brief(shares[0].take()) == ["INSERT 12."]


def test_wal_capture_through_a_kill(new_pair, cluster):
    """From 17 on the standby can have the slot. Before that, the reader is told what is missing."""
    has_slot = cluster.version >= 17
    pair = new_pair("WAL", hot_standby_feedback="on", **({"sync_replication_slots": "on"} if has_slot else {}))
    on_standby = pair.standby.database(pair.database.name).connect()

    def is_synced():
        pair.session.execute("CREATE TEMP TABLE filler AS SELECT generate_series(1, 3000); DROP TABLE filler")
        pair.session.execute("SELECT pg_log_standby_snapshot()")
        return on_standby.rows("SELECT FROM pg_replication_slots WHERE synced AND NOT temporary")

    until(lambda: not has_slot or is_synced(), 60)
    require_standby(pair, "second")
    until(lambda: pair.session.value("SELECT standbys FROM trickle_relay.progress"))
    with WaitPoint(pair.database, "decoder_stored") as stop:
        pair.session.execute("INSERT INTO item VALUES (20)")
        until(stop.stopped)
        pair.primary.kill()
    pair.promote()
    if has_slot:
        assert brief(pair.group.take()) == ["INSERT 11.", "UPDATE 1.", "INSERT 20.", "INSERT 12."]
    else:
        rows = pair.group.read()
        assert brief(rows) == ["INSERT 11.", "UPDATE 1."]
        with raises("TK041", f"changes to public.item that were committed after position {rows[-1].stream_position}"):
            pair.group.read(after=rows[-1])
