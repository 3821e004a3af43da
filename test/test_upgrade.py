"""pg_upgrade from the oldest version to the newest. scripts/check runs this with the newest, and provides both."""

import shutil

import pytest

from conftest import LOGICAL, SETTINGS
from support import Cluster, invariants
from support.checks import ITEMS, StreamTable, set_capture
from support.cluster import Installation
from support.live import LiveQuery
from support.outputs import Consumer, refresh_graph
from support.rollups import EVENTS, Clock, Rollup, add_event
from support.shop import ROLES, Shop, instance_id
from support.streams import Group, brief, create_stream
from support.syncs import Sync, create_server
from support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.every_turn]

BOTH = {**SETTINGS, **LOGICAL}

# The old server may be the later minor release, which gives every column an option that the new one refuses.
FIT_FOR_THE_TEST_SERVERS = """
    UPDATE pg_attribute SET attoptions = NULL WHERE attrelid >= 16384 AND attoptions[1] LIKE 'pg_attver=%'
"""


class Upgraded(Cluster):
    def __init__(self, old, initdb_options=("--no-data-checksums",)):
        super().__init__(BOTH)
        self.old, self.initdb_options = old, initdb_options

    def make_data(self):
        super().make_data(*self.initdb_options)
        self.configure()
        folders = {"old-bindir": self.old.bindir, "old-datadir": self.old.data, "new-datadir": self.data}
        folders |= {"new-bindir": self.bindir, "socketdir": self.folder}
        options = [f"--{name}={folder}" for name, folder in folders.items()]
        try:
            self.run("pg_upgrade", "--username=postgres", "--no-sync", *options)
        except RuntimeError:
            for report in self.data.glob("pg_upgrade_output.d/**/*"):
                if report.suffix in (".txt", ".log"):
                    print(report.name, report.read_text(errors="replace")[-1000:], sep="\n")
            raise


def check_consumer_starts_afresh(session, consumer):
    consumer.session = session
    assert (consumer.status().state, consumer.status().state_reason) == ("INVALIDATED", "CONTRACT_CHANGED")
    consumer.call("drop_output_delta_consumer")
    refresh_graph(session, "totals")
    consumer = Consumer(session, "totals").resnapshot()
    session.execute("DELETE FROM item WHERE id = 2")
    refresh_graph(session, "totals")
    assert consumer.catch_up() == ["EXACT"]


def check_group_goes_on(session, group):
    group.session = session
    session.execute("INSERT INTO item VALUES (10)")
    assert brief(group.follow("item"))[-1] == "INSERT 10."


def open_outbox(cluster, method):
    """A group with a backlog, of which the decoder has yet to see a part when the server stops."""
    session = cluster.create_database(f"outbox_{method.lower()}").connect()
    session.execute(ITEMS)
    create_stream(session, "item")
    set_capture(session, method)
    group = Group.create(session, where={"item": "id % 2 = 0"}, partitions=2)
    session.execute("INSERT INTO item VALUES (10), (11)")
    group.take()
    session.execute(f"INSERT INTO item VALUES (12), (13); {FIT_FOR_THE_TEST_SERVERS}")
    return group


def check_outbox(cluster, method, group):
    session = group.session = cluster.database(f"outbox_{method.lower()}").connect()
    session.execute("INSERT INTO item VALUES (16), (17)")
    assert brief(group.take()) == ["INSERT 12.", "INSERT 14.", "INSERT 16."]
    until(lambda: session.value("SELECT capture FROM trickle.sources") == method)


def check_sync_waits_to_be_resumed(session, destination):
    sync = Sync(session, destination)
    assert sync.shown("status") == "SUSPENDED"
    sync.alter("ACTIVE")
    sync.catch_up()


def test_tables_follow_after_an_upgrade(results, far_cluster):
    far_cluster.wipe()
    with Cluster(BOTH, Installation.exported("TRICKLE_OLD")) as old:
        old.database().connect().execute(ROLES)
        shops = {method: Shop(old.create_database(method.lower())) for method in ("TRIGGER", "WAL")}
        shops["WAL"].capture_from_wal()
        identities = {method: instance_id(shop.database) for method, shop in shops.items()}
        with old.create_database("coordinated").connect() as session:
            StreamTable.totals(session, orchestration_mode="EXTERNAL")
            consumer = Consumer(session, "totals").resnapshot()
            session.execute("DELETE FROM item WHERE id = 1")
            refresh_graph(session, "totals")
            create_stream(session, "item")
            group = Group.create(session, "SNAPSHOT")
            create_server(session, "postgres", far_cluster.options())
            Sync(session, far_cluster).create().catch_up()
            live = LiveQuery(session, "SELECT id, amount FROM item WHERE kind = $1 ORDER BY id LIMIT 9").follow(1)
            session.execute(FIT_FOR_THE_TEST_SERVERS)
        clock = Clock(old.create_database("history").connect())
        clock.session.execute(EVENTS)
        rollup = Rollup(clock, partition_by="day, 1 week")
        add_event(clock.session, 9)
        clock.advance(days=3)
        rollup.follow()
        clock.session.execute(f"DELETE FROM event WHERE at < '2030-01-10'; {FIT_FOR_THE_TEST_SERVERS}")
        outboxes = {method: open_outbox(old, method) for method in shops}
        old.restart({"trickle.enabled": "off"})
        for shop in shops.values():
            shop.moved_to(shop.database).write()
            shop.database.connect().execute(FIT_FOR_THE_TEST_SERVERS)
        for method in outboxes:
            session = old.database(f"outbox_{method.lower()}").connect()
            until(lambda: session.value("SELECT capture FROM trickle.sources") == method)
            session.execute("INSERT INTO item VALUES (14), (15)")
        old.stop()

        with Upgraded(old) as new:
            try:
                assert new.version > old.version
                for method, reader in outboxes.items():
                    check_outbox(new, method, reader)
                for method, shop in shops.items():
                    moved = shop.moved_to(new.database(shop.database.name))
                    assert instance_id(moved.database) == identities[method]
                    # The server gives back no trigger of ours, so at first nothing captures this.
                    moved.write()
                    moved.tables["totals"].catch_up()
                    moved.check_writes_are_refused()
                    assert set(moved.catch_up().values()) <= {"REINITIALIZE", "NO_DATA"}
                    until(lambda: moved.capture_methods() == {method})
                    moved.check_it_follows()

                    assert "trickle_store" not in new.run("pg_dump", moved.database.dsn).stdout
                    moved.session.execute("DROP SCHEMA shop, rented CASCADE")
                    private = "SELECT tablename FROM pg_tables WHERE tablename ~ '^(buffer|arrangement)_'"
                    assert moved.session.rows(private) == []
                rollup.session = new.database("history").connect()
                clock.set(rollup.session)
                add_event(rollup.session, 28)
                rollup.follow("REINITIALIZE")
                check_consumer_starts_afresh(new.database("coordinated").connect(), consumer)
                check_group_goes_on(new.database("coordinated").connect(), group)
                check_sync_waits_to_be_resumed(new.database("coordinated").connect(), far_cluster)
                live.session = live.query.session = new.database("coordinated").connect()
                assert live.kinds() == ["RESET"] and live.after("DELETE FROM item WHERE id = 4") == ["REMOVE"]
            finally:
                shutil.copyfile(new.log, results / "upgrade.log")
            invariants.check_log(new.log.read_bytes())


def test_upgrade_from_a_version_that_checks_its_slots():
    """From 17 on, pg_upgrade refuses a logical slot that has changes left to read."""
    with Cluster(BOTH) as old:
        group = open_outbox(old, "WAL")
        group.session.execute("INSERT INTO item VALUES (14), (15)")
        old.stop()
        with Upgraded(old, []) as new:
            check_outbox(new, "WAL", group)
