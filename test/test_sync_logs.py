"""A sync to a log delivers every change that can be read, whatever else it has to do."""

import pytest

from support.checks import raises, triggers_off, triggers_on
from support.streams import create_stream
from support.syncs import Sync, create_server
from support.waiting import WaitPoint, until

pytestmark = pytest.mark.only_for("nats")


@pytest.fixture
def sync(session, nats):
    session.execute("CREATE TYPE mood AS ENUM ('sad', 'glad')")
    session.execute("CREATE TABLE outbox (id int PRIMARY KEY, mood mood DEFAULT 'sad', size int DEFAULT 1)")
    create_stream(session, "outbox", name="events")
    created = Sync(session, nats).create("events")
    created.catch_up("TABLE outbox", "outbox")
    return created


def emit(session, *ids):
    for number in ids:
        session.execute(f"INSERT INTO outbox (id) VALUES ({number}); DELETE FROM outbox WHERE id = {number}")


def events(sync):
    return [m["new"] for m in sync.destination.messages("out") if m["op"] == "INSERT" and not m["is_snapshot"]]


def resume_until_idle(sync, query="TABLE outbox", last_id=100):
    sync.alter("ACTIVE")
    # The queue is also empty while the commits have yet to enter it, and the pause is then still to come.
    until(lambda: sync.shown("status = 'PAUSED'") or last_id in [row["id"] for row in events(sync)], 30)
    sync.alter("ACTIVE")
    sync.catch_up(query, "outbox")


@pytest.mark.parametrize(
    "migration",
    [
        "ALTER TABLE outbox ADD extra int DEFAULT 7",
        "ALTER TABLE outbox ALTER size TYPE bigint USING size * 2",
        "ALTER TABLE outbox ALTER size TYPE int USING size * 2",
        f"{triggers_off('outbox')}; INSERT INTO outbox VALUES (9); {triggers_on('outbox')}",
        "SELECT trickle.rebuild_sync('out')",
    ],
)
def test_backlog_precedes_the_snapshot(session, sync, migration):
    sync.pause()
    session.execute("INSERT INTO outbox VALUES (100)")
    emit(session, 1, 2)
    sync.wait_for("queued_transactions = 3")
    session.execute(migration)
    emit(session, 3, 4)
    resume_until_idle(sync, last_id=4)
    emit(session, 5)
    sync.wait_for("queued_transactions = 0 AND lag = '0'")
    session.execute("INSERT INTO outbox VALUES (101)")
    sync.catch_up("TABLE outbox", "outbox")
    assert [row["id"] for row in events(sync)] == [100, 1, 2, 3, 4, 5, 101]


def test_batch_that_a_rebuild_overtakes_comes_once(database, session, sync):
    with WaitPoint(database, "sync_written") as stop:
        emit(session, 1)
        until(stop.stopped)
        sync.rebuild(columns=["size"])
    session.execute("INSERT INTO outbox VALUES (100)")
    sync.catch_up("SELECT id, size FROM outbox", "outbox")
    assert [row["id"] for row in events(sync)] == [1, 100]


def test_backlog_reaches_a_log_that_was_deleted(session, sync):
    sync.pause()
    emit(session, 1, 2)
    sync.destination.wipe()
    session.execute("INSERT INTO outbox VALUES (100)")
    resume_until_idle(sync)
    assert [row["id"] for row in events(sync)] == [1, 2, 100]


@pytest.mark.parametrize(
    "migration",
    [
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TABLE outbox ALTER mood DROP DEFAULT, ALTER mood TYPE text",
    ],
)
def test_event_shows_its_value_as_it_was_written(session, sync, migration):
    sync.pause()
    emit(session, 1)
    session.execute(migration)
    if "TYPE text" in migration:
        session.execute("DROP TYPE mood")
    session.execute("INSERT INTO outbox VALUES (100, 'glad')")
    resume_until_idle(sync)
    assert [(row["id"], row["mood"]) for row in events(sync)] == [(1, "sad"), (100, "glad")]


def test_backlog_that_new_options_do_not_suit_is_mapped_the_old_way(session, sync):
    sync.pause()
    emit(session, 1)
    session.execute("ALTER TABLE outbox ADD extra int DEFAULT 7; INSERT INTO outbox VALUES (100)")
    sync.rebuild(columns=["extra"], targets="renamed")
    sync.alter("ACTIVE")
    sync.catch_up("SELECT id, extra FROM outbox", "renamed")
    assert events(sync) == [{"id": 1, "mood": "sad", "size": 1}, {"id": 100, "extra": 7}]


@pytest.mark.parametrize("options", [{}, {"tables": ["outbox"], "columns": ["size"]}])
def test_backlog_of_a_table_that_was_swapped_and_dropped(session, sync, options):
    sync.rebuild(**options)
    sync.catch_up("TABLE outbox", "outbox")
    sync.pause()
    emit(session, 1)
    session.execute("ALTER TABLE outbox RENAME TO old; CREATE TABLE outbox (LIKE old INCLUDING ALL)")
    session.execute("INSERT INTO old VALUES (2)")
    session.execute("SELECT trickle.alter_stream('events', '{outbox}'); DROP TABLE old")
    emit(session, 3)
    resume_until_idle(sync, last_id=3)
    until(lambda: len(events(sync)) == 3)
    assert [(row["id"], "mood" in row) for row in events(sync)] == [(n, not options) for n in (1, 2, 3)]


def test_transform_gets_a_value_whose_type_is_gone_as_text(session, sync):
    query = "SELECT id, upper(mood::text) AS mood FROM outbox"
    session.execute("CREATE FUNCTION shout(anyelement) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT upper($1::text)'")
    sync.rebuild(transform="SELECT id, shout(mood) AS mood")
    sync.catch_up(query, "outbox")
    sync.pause()
    emit(session, 1)
    session.execute("ALTER TABLE outbox ALTER mood DROP DEFAULT, ALTER mood TYPE text; DROP TYPE mood")
    session.execute("INSERT INTO outbox VALUES (100, 'glad')")
    resume_until_idle(sync, query)
    assert events(sync) == [{"id": 1, "mood": "SAD"}, {"id": 100, "mood": "GLAD"}]


def test_transform_sees_labels_as_they_were_written(session, sync):
    session.execute(
        "CREATE FUNCTION shout(mood) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN upper($1::text); END'"
    )
    query = "SELECT id, mood::text || 'x' AS a, shout(mood) AS b, ARRAY[mood] AS c, mood < 'glad' AS d FROM outbox"
    sync.rebuild(transform=query)
    sync.catch_up(query, "outbox")
    sync.pause()
    emit(session, 1)
    session.execute("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")
    session.execute("INSERT INTO outbox VALUES (100)")
    resume_until_idle(sync, query)
    assert events(sync) == [
        {"id": 1, "a": "sadx", "b": "SAD", "c": ["sad"], "d": True},
        {"id": 100, "a": "bluex", "b": "BLUE", "c": ["blue"], "d": True},
    ]


def test_stream_is_not_dropped_with_its_backlog(session, sync):
    sync.pause()
    emit(session, 1)
    with raises("22023", "changes to read"):
        session.execute("SELECT trickle.drop_stream('events')")
    session.execute("SELECT trickle.drop_stream('events', confirm => 'events')")
    assert session.rows("TABLE trickle.syncs") == []


def test_a_large_snapshot_shows_its_labels_though_freed_memory_is_overwritten(monkeypatch, new_cluster, nats):
    monkeypatch.setenv("MALLOC_PERTURB_", "165")
    session = new_cluster().create_database().connect()
    create_server(session, "nats", nats.options())
    session.execute(
        """CREATE TYPE mood AS ENUM ('calm', 'glad');
        CREATE TABLE visit (id int PRIMARY KEY, spare int, m mood);
        INSERT INTO visit SELECT n, 0, 'glad' FROM generate_series(1, 9000) n"""
    )
    create_stream(session, "visit", name="visits")
    Sync(session, nats).create("visits").catch_up("TABLE visit", "visit")
