"""A rebuild or a reseed copies only the tables concerned, while the others go on."""

import random

import pytest

from support.destinations import KINDS, running
from support.streams import create_stream, frozen
from support.syncs import Sync, prepare
from support.waiting import WaitPoint, until

TAG = """CREATE TABLE tag (id int PRIMARY KEY, name text, weight int);
    INSERT INTO tag SELECT n, 'a', n FROM generate_series(1, 20) n"""
# A copy of its table would remove it.
WITNESS = {"id": 999, "kind": 0, "amount": 0, "note": None}
WITH_WITNESS = "TABLE item UNION ALL SELECT 999, 0, 0, NULL"
HALVES = {"tag": "SELECT id, weight / 2 AS half"}
CAUSES = ["a dropped column", "new values", "a transform", "a new table"]


@pytest.fixture(
    scope="module",
    params=[pytest.param(kind, marks=[pytest.mark.slow] if kind == "opensearch" else []) for kind in KINDS],
)
def server(request):
    with running(request.param) as destination:
        yield destination


@pytest.fixture
def destination(server, session):
    return prepare(session, server)


def only(*kinds):
    marks = {"opensearch": [pytest.mark.slow]}
    wanted = [pytest.param(kind, marks=marks.get(kind, [])) for kind in kinds if kind in KINDS]
    return pytest.mark.parametrize("server", wanted, indirect=True)


copies = only("postgres", "redis", "opensearch")


def start(session, destination, **options):
    session.execute(TAG)
    create_stream(session, "item", "tag", name="both")
    sync = Sync(session, destination).create("both", **options)
    sync.catch_up()
    if destination.is_keyed:
        destination.put("item", WITNESS)
    return sync


def cause_rebuild(session, sync, cause):
    """Returns the query and the name of the target concerned."""
    if cause == "a transform":
        sync.rebuild(transform=HALVES)
        return HALVES["tag"] + " FROM tag", "tag"
    if cause == "a new table":
        session.execute("CREATE TABLE more AS SELECT 1 AS id; ALTER TABLE more ADD PRIMARY KEY (id)")
        session.execute("SELECT trickle.alter_stream('both', '{item, tag, more}')")
        return "TABLE more", "more"
    session.execute(
        "ALTER TABLE tag " + ("DROP name" if cause == "a dropped column" else "ALTER weight TYPE int USING -weight")
    )
    return "TABLE tag", "tag"


def add_item(session, sync, key):
    session.execute("INSERT INTO item VALUES (%s)", (key,))
    until(lambda: frozen({"id": key, "kind": 0, "amount": 1, "note": None}) in sync.contents())


@copies
@pytest.mark.parametrize("cause", CAUSES)
def test_other_tables_go_on_and_are_not_copied(database, session, destination, cause):
    sync = start(session, destination, on_schema_change="rebuild")
    with WaitPoint(database, "sync_verifying") as stop:
        query, target = cause_rebuild(session, sync, cause)
        until(stop.stopped)
        session.execute("DELETE FROM tag WHERE id = 1")
        add_item(session, sync, 100)
        assert sync.shown("status") == ("ACTIVE" if cause == "a transform" else "REBUILDING")
    sync.catch_up(query, target)
    add_item(session, sync, 101)
    sync.catch_up(WITH_WITNESS)
    assert sync.reseeds()[0] == 1

    # A rebuild that nothing singles a table out for copies them all.
    sync.rebuild()
    sync.catch_up()
    assert sync.reconcile() == []


@only("nats")
@pytest.mark.parametrize("cause", CAUSES)
def test_log_gets_a_snapshot_of_only_that_table(session, destination, cause):
    sync = start(session, destination, on_schema_change="rebuild")
    before = len(destination.messages("out"))
    query, target = cause_rebuild(session, sync, cause)
    session.execute("INSERT INTO item VALUES (100)")
    sync.catch_up(query, target)
    sync.catch_up()
    assert sum("item" in message["subject"] for message in destination.messages("out")[before:]) == 1


@only("nats")
def test_log_that_is_lost_before_its_rebuild_gets_every_table(session, destination):
    sync = start(session, destination)
    sync.pause()
    destination.wipe()
    sync.rebuild(transform=HALVES)
    sync.alter("ACTIVE")
    sync.catch_up()


@only("postgres", "opensearch")
def test_target_that_is_lost_is_copied_alone(session, destination):
    sync = start(session, destination)
    if destination.kind == "postgres":
        destination.session.execute("DROP TABLE tag")
    else:
        destination.call("DELETE", f"/tag-trickle-{sync.shown('generation')}")
    sync.wait_for("rebuild_status IS NULL AND generation > " + str(sync.shown("generation")))
    sync.catch_up("TABLE tag", "tag")
    sync.catch_up(WITH_WITNESS)


@copies
@pytest.mark.parametrize("point", ["sync_level", "sync_swapped"])
def test_no_change_is_lost_when_the_worker_is_killed_in_the_swap(database, session, destination, point):
    sync = start(session, destination)
    with WaitPoint(database, point) as stop:
        sync.rebuild(transform=HALVES)
        (worker,) = until(stop.stopped)
        session.execute("INSERT INTO item VALUES (100); DELETE FROM tag WHERE id = 1")
        session.execute("SELECT pg_terminate_backend(%s, 10000)", (worker,))
    sync.catch_up(HALVES["tag"] + " FROM tag", "tag")
    sync.catch_up(WITH_WITNESS)


@copies
def test_changes_that_the_live_generation_is_behind_with_are_written_before_the_swap(database, session, destination):
    sync = start(session, destination, max_rows=1)
    with WaitPoint(database, "sync_verifying") as stop:
        sync.rebuild(transform=HALVES)
        until(stop.stopped)
        for key in range(100, 300):
            session.execute("INSERT INTO item VALUES (%s)", (key,))
    sync.catch_up(WITH_WITNESS)


@copies
def test_table_whose_rows_change_unseen_during_a_rebuild_joins_it(database, session, destination):
    sync = start(session, destination)
    with WaitPoint(database, "sync_verifying") as stop:
        sync.rebuild(transform=HALVES)
        until(stop.stopped)
        session.execute("ALTER TABLE item ALTER kind TYPE int USING kind + 5")
        sync.wait_for_status("REBUILDING")
    sync.catch_up()
    sync.catch_up(HALVES["tag"] + " FROM tag", "tag")


@only("postgres")
@pytest.mark.parametrize("on_error", ["pause", "quarantine"])
def test_table_that_refers_to_one_that_stands_still_joins_the_rebuild(database, session, destination, on_error):
    session.execute("CREATE TABLE note (id int PRIMARY KEY, tag int)")
    sync = start(session, destination, on_schema_change="rebuild", on_error=on_error)
    session.execute("SELECT trickle.alter_stream('both', '{item, tag, note}')")
    sync.wait_for("rebuild_status IS NULL AND generation > " + str(sync.shown("generation")))
    destination.session.execute("ALTER TABLE note ADD FOREIGN KEY (tag) REFERENCES tag")
    with WaitPoint(database, "sync_verifying") as stop:
        session.execute("ALTER TABLE tag DROP name")
        until(stop.stopped)
        session.execute("INSERT INTO tag VALUES (50); INSERT INTO note VALUES (1, 50)")
        add_item(session, sync, 100)
    sync.catch_up("TABLE note", "note")
    sync.catch_up(WITH_WITNESS)
    assert sync.quarantined() == []


@only("postgres")
def test_table_of_the_users_own_may_be_migrated_before_the_sync_is_resumed(session, destination):
    destination.session.execute(TAG.split(";")[0])
    sync = start(session, destination)
    for side in (session, destination.session):
        side.execute("ALTER TABLE tag DROP name")
    sync.wait_for("status <> 'ACTIVE' AND reason ~ 'mapping'")
    sync.alter("ACTIVE")
    sync.catch_up("TABLE tag", "tag")
    sync.catch_up(WITH_WITNESS)


@only("postgres")
def test_quarantine_of_the_other_tables_stays(session, destination):
    sync = start(session, destination, on_error="quarantine")
    destination.session.execute("ALTER TABLE item ADD CONSTRAINT small CHECK (id <> 100)")
    session.execute("INSERT INTO item VALUES (100)")
    ((change,),) = until(sync.quarantined)
    sync.rebuild(transform=HALVES)
    sync.catch_up(HALVES["tag"] + " FROM tag", "tag")
    destination.session.execute("ALTER TABLE item DROP CONSTRAINT small")
    sync.resolve(change, "REPLAY")
    sync.catch_up(WITH_WITNESS)


@only("postgres")
def test_rebuild_gets_past_poison_of_its_table_and_waits_for_that_of_another(database, session, destination):
    sync = start(session, destination, transform={"tag": "SELECT id, 100 / weight AS share"})
    session.execute("UPDATE tag SET weight = 0 WHERE id = 1")
    sync.wait_for_status("PAUSED")
    sync.rebuild(transform=HALVES)
    sync.catch_up(HALVES["tag"] + " FROM tag", "tag")

    destination.session.execute("ALTER TABLE item ADD CONSTRAINT small CHECK (id <> 100)")
    with WaitPoint(database, "sync_verifying") as stop:
        sync.rebuild(transform=None)
        until(stop.stopped)
        session.execute("INSERT INTO item VALUES (100)")
        sync.wait_for_status("PAUSED")
    sync.wait_for("rebuild_reason ~ 'other tables'")
    destination.session.execute("ALTER TABLE item DROP CONSTRAINT small")
    sync.alter("ACTIVE")
    sync.catch_up("TABLE tag", "tag")
    sync.catch_up(WITH_WITNESS)


@pytest.mark.parametrize("seed", [1, 2])
def test_random_migrations_under_writes_leave_every_table_right(session, destination, seed):
    chance = random.Random(seed)
    sync = start(session, destination, on_schema_change="rebuild", max_rows=3)
    if destination.is_keyed:
        destination.remove("item", 999)
    for step in range(120):
        table, column = chance.choice([("item", "kind"), ("tag", "weight")])
        key = chance.randrange(30)
        statements = {
            f"INSERT INTO {table} (id) VALUES ({key}) ON CONFLICT (id) DO UPDATE SET {column} = {step}": 20,
            f"DELETE FROM {table} WHERE id = {key}": 8,
            f"ALTER TABLE {table} ALTER {column} TYPE int USING {column} + 1": 1,
            f"ALTER TABLE {table} ADD c{step} int DEFAULT {step}": destination.is_keyed,
            "SELECT pg_sleep(0.05)": 6,
        }
        session.execute(chance.choices(list(statements), list(statements.values()))[0])
    sync.catch_up()
    sync.catch_up("TABLE tag", "tag")
