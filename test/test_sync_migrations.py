"""Syncs through migrations of their tables."""

import pytest

from support.checks import StreamTable
from support.destinations import KINDS, running
from support.streams import create_stream
from support.syncs import Sync, prepare
from support.waiting import WaitPoint, until


def on(*kinds):
    return pytest.mark.parametrize("server", [kind for kind in kinds if kind in KINDS])


@pytest.fixture
def any_destination(request, session, server):
    if server == "postgres":
        yield request.getfixturevalue("destination")
    else:
        with running(server) as destination:
            yield prepare(session, destination)


TAG = """CREATE TABLE tag (id int PRIMARY KEY, name varchar(5), weight real, hidden int);
    INSERT INTO tag SELECT n, 'a', n / 10.0, n FROM generate_series(1, 1500) n"""
MIGRATIONS = [
    "ALTER TABLE tag ADD note text",
    "ALTER TABLE tag ADD rank int NOT NULL DEFAULT 7",
    "ALTER TABLE tag RENAME name TO title",
    "ALTER TABLE tag ALTER id TYPE bigint USING id::bigint",
    "ALTER TABLE tag ALTER weight TYPE float8, ALTER title TYPE text",
]


def start(session, destination, query="TABLE tag", **options):
    session.execute(TAG)
    create_stream(session, "item", "tag", name="both")
    sync = Sync(session, destination).create("both", **options)
    sync.catch_up(query, "tag")
    return sync, sync.shown("generation")


@on("postgres", "redis", "nats")
def test_change_that_the_destination_cannot_notice_is_none(session, any_destination):
    query = "SELECT id, name FROM tag"
    sync, generation = start(session, any_destination, query, columns={"tag": ["name"]})
    session.execute("ALTER TABLE tag ALTER name TYPE varchar(20)")
    session.execute("ALTER TABLE tag ADD extra int DEFAULT 1, ALTER hidden TYPE text")
    session.execute("INSERT INTO tag VALUES (0, 'rather longer')")
    sync.catch_up(query, "tag")
    assert sync.shown("generation") == generation and sync.reseeds()[0] == 0


@on("postgres", "redis")
def test_sync_evolves_by_itself_and_copies_no_other_table(session, any_destination):
    sync, generation = start(session, any_destination, on_schema_change="evolve")
    for number, migration in enumerate(MIGRATIONS):
        session.execute(migration)
        session.execute("INSERT INTO tag VALUES (%s, 'b')", (-number,))
        sync.catch_up("TABLE tag", "tag")
    session.execute("CREATE TABLE more (id int PRIMARY KEY); INSERT INTO more VALUES (1), (2)")
    session.execute("SELECT trickle.alter_stream('both', '{item, tag, more}')")
    session.execute("DELETE FROM more WHERE id = 1; DELETE FROM item WHERE id = 1")
    sync.catch_up("TABLE more", "more")
    sync.catch_up()
    assert sync.shown("generation") == generation and sync.reseeds()[0] == 0 and sync.reconcile() == []


@on("postgres", "nats")
@pytest.mark.parametrize("key", ["primary", "named", "proven"])
def test_sync_with_a_backlog_evolves_to_a_wider_key(database, session, any_destination, key):
    source = "raw" if key == "proven" else "tag"
    session.execute(
        f"""CREATE TABLE {source} (id int {"PRIMARY KEY" if key == "primary" else "UNIQUE"}, v int);
        INSERT INTO {source} VALUES (1, 1), (2, 2)"""
    )
    if key == "proven":
        StreamTable(session, "tag", "SELECT id, max(v) AS v FROM raw GROUP BY id", refresh_mode="IMMEDIATE")
    create_stream(session, "item", "tag", name="both")
    options = {"key": {"tag": ["id"]}} if key == "named" else {}
    sync = Sync(session, any_destination).create("both", on_schema_change="evolve", **options)
    sync.catch_up("TABLE tag", "tag")
    sync.pause()
    session.execute("INSERT INTO item VALUES (100)")
    session.execute(f"UPDATE {source} SET v = 5 WHERE id = 1")
    if key == "named":
        # Its deletion takes its twin from the destination.
        session.execute("ALTER TABLE tag DROP CONSTRAINT tag_id_key; INSERT INTO tag VALUES (2, 0)")
        session.execute("DELETE FROM tag WHERE v = 0; ALTER TABLE tag ADD UNIQUE (id)")
    sync.wait_for(f"queued_transactions >= {4 if key == 'named' else 2}")
    # The sync gets to its backlog before the relay has placed the marker.
    with WaitPoint(database, "stream_ordered") as stop:
        session.execute(f"ALTER TABLE {source} ALTER id TYPE bigint; INSERT INTO {source} VALUES (5000000000, 3)")
        until(stop.stopped)
        sync.alter("ACTIVE")
        until(lambda: sync.contents() == sync.expected("TABLE item"))
    sync.catch_up("TABLE tag", "tag", 10)
    assert sync.reseeds()[0] == (key == "named")


@pytest.mark.parametrize(
    "policy, first, last",
    [("pause", "", ""), ("evolve", "", ", DROP w"), ("evolve", "ALTER TABLE tag ADD x int", ", DROP w")],
)
def test_sync_that_will_pause_writes_nothing_of_rows_that_shared_its_key(session, destination, policy, first, last):
    session.execute("CREATE TABLE tag (id int UNIQUE, v int, w int); INSERT INTO tag VALUES (1, 1), (2, 2)")
    create_stream(session, "tag", name="tags")
    sync = Sync(session, destination).create("tags", key={"tag": ["id"]}, on_schema_change=policy)
    sync.catch_up("TABLE tag", "tag")
    before = sync.contents("tag")
    sync.pause()
    session.execute(first)
    session.execute("ALTER TABLE tag DROP CONSTRAINT tag_id_key; INSERT INTO tag VALUES (2, 0)")
    session.execute("DELETE FROM tag WHERE v = 0; ALTER TABLE tag ADD UNIQUE (id)")
    sync.wait_for("queued_transactions > 1")
    session.execute(f"ALTER TABLE tag ALTER id TYPE bigint{last}")
    sync.alter("ACTIVE")
    sync.wait_for("status = 'PAUSED'")
    assert sync.contents("tag") == before


@on("nats")
def test_new_table_with_no_key_joins_a_log(session, any_destination):
    sync, _ = start(session, any_destination, on_schema_change="evolve")
    before = len(any_destination.messages("out"))
    session.execute("CREATE TABLE visit AS SELECT n / 2 AS page FROM generate_series(1, 6) n")
    session.execute("SELECT trickle.alter_stream('both', '{item, tag, visit}')")
    session.execute("INSERT INTO item VALUES (100)")
    sync.catch_up()
    until(lambda: sum("visit" in message["subject"] for message in any_destination.messages("out")) >= 7)
    assert len(any_destination.messages("out")) - before == 8


@on("postgres", "nats")
@pytest.mark.parametrize("is_dropped", [False, True])
def test_new_table_that_cannot_be_backfilled_is_rebuilt_unless_more_has_changed(session, any_destination, is_dropped):
    sync, _ = start(session, any_destination, on_schema_change="evolve")
    StreamTable(session, "total", "SELECT count(*) FROM item")
    sync.pause()
    session.execute("SELECT trickle.alter_stream('both', '{item, tag, total}')")
    if is_dropped:
        # Or the two would share a marker.
        session.execute("INSERT INTO item VALUES (100)")
        sync.wait_for("queued_transactions > 1")
        session.execute("ALTER TABLE tag DROP hidden")
    sync.alter("ACTIVE")
    if is_dropped:
        sync.wait_for("status = 'PAUSED' AND reason ~ 'mapping'")
        assert sync.shown("rebuild_status IS NULL") and sync.reseeds()[0] == 0
    else:
        sync.catch_up("TABLE total", "total", 10)
        assert any_destination.is_keyed or len(any_destination.messages("out")) < 2 * 1500


@pytest.mark.parametrize("refers_to", ["node", "zone"])
def test_rows_of_new_tables_may_refer_to_those_of_later_pieces(session, destination, refers_to):
    tables = f"""CREATE TABLE node (id int PRIMARY KEY, next int); CREATE TABLE zone (id int PRIMARY KEY);
        ALTER TABLE node ADD FOREIGN KEY (next) REFERENCES {refers_to}"""
    destination.session.execute(tables)
    sync, _ = start(session, destination, on_schema_change="evolve")
    versions = destination.session.rows("SELECT xmin FROM tag ORDER BY id")
    session.execute(
        f"""{tables}; INSERT INTO zone SELECT generate_series(1, 9000);
        INSERT INTO node SELECT n, 9001 - n FROM generate_series(1, 9000) n"""
    )
    session.execute("SELECT trickle.alter_stream('both', '{item, tag, node, zone}')")
    session.execute("DELETE FROM item WHERE id = 1")
    for table in ("node", "zone", "item"):
        sync.catch_up(f"TABLE {table}", table)
    assert destination.session.rows("SELECT xmin FROM tag ORDER BY id") == versions


@pytest.mark.parametrize("parent", ["zone", "tag"])
def test_orphan_stays_in_quarantine_through_a_backfill(session, destination, parent):
    sync, generation = start(session, destination, on_schema_change="evolve", on_error="quarantine")
    destination.session.execute(
        f"""CREATE TABLE zone AS SELECT id FROM tag; ALTER TABLE zone ADD UNIQUE (id);
        ALTER TABLE tag ADD FOREIGN KEY (hidden) REFERENCES {parent} (id)"""
    )
    session.execute("INSERT INTO tag VALUES (-1, 'bad', 0, 99999)")
    until(sync.quarantined)
    session.execute("ALTER TABLE tag ADD rank int NOT NULL DEFAULT 7")
    if parent == "zone":
        session.execute("INSERT INTO tag VALUES (-2, 'bad', 0, 99999)")
    sync.catch_up("SELECT * FROM tag WHERE id > 0", "tag")
    assert sync.shown("generation") == generation


def test_evolving_alters_a_table_of_the_users_own(session, destination):
    destination.session.execute(TAG.split(";")[0])
    sync, _ = start(session, destination, on_schema_change="evolve")
    for migration in MIGRATIONS:
        session.execute(migration)
    session.execute("INSERT INTO tag VALUES (3000000000, 'rather longer', 0.123456789012)")
    sync.catch_up("TABLE tag", "tag")


@pytest.mark.parametrize(
    "migration",
    [
        "ALTER TABLE tag DROP hidden",
        "ALTER TABLE tag ALTER id TYPE bigint USING -id",
        "ALTER TABLE tag ALTER hidden TYPE text",
    ],
)
def test_any_other_change_pauses_a_sync_that_evolves(session, destination, migration):
    sync, _ = start(session, destination, on_schema_change="evolve")
    session.execute(migration)
    sync.wait_for_status("PAUSED")
    sync.alter("ACTIVE")
    sync.catch_up("TABLE tag", "tag")


def test_resuming_after_a_new_column_copies_only_its_table(session, destination):
    sync, generation = start(session, destination)
    versions = destination.session.rows("SELECT xmin FROM tag ORDER BY id")
    session.execute("ALTER TABLE item ADD extra int DEFAULT 1")
    sync.wait_for_status("PAUSED")
    sync.alter("ACTIVE")
    sync.catch_up()
    assert sync.shown("generation") == generation
    assert destination.session.rows("SELECT xmin FROM tag ORDER BY id") == versions


def test_sync_can_be_rebuilt_after_its_key_was_renamed(session, destination):
    sync, _ = start(session, destination, on_schema_change="evolve")
    session.execute("ALTER TABLE tag RENAME id TO number; DELETE FROM tag WHERE number = 1")
    sync.catch_up("TABLE tag", "tag")
    sync.rebuild()
    sync.wait_for("rebuild_status IS NULL")


@pytest.mark.parametrize("migration", ["RENAME name TO title", "ADD title text"])
def test_column_that_the_destination_had_already_gets_the_sources_values(session, destination, migration):
    destination.session.execute(f"{TAG.split(';')[0]}; ALTER TABLE tag ADD title text DEFAULT 'its own'")
    sync = Sync(session, destination)
    session.execute(TAG)
    create_stream(session, "tag", name="tags")
    sync.create("tags", on_schema_change="evolve").wait_for("NOT is_in_snapshot")
    session.execute(f"ALTER TABLE tag {migration}")
    query = "SELECT id, title FROM tag"
    until(lambda: destination.session.contents(query) == session.contents(query))


def test_sync_evolves_past_rows_of_the_transaction_that_widens_their_columns(session, destination):
    sync, generation = start(session, destination, on_schema_change="evolve")
    session.execute(
        """INSERT INTO tag VALUES (-1, 'b', 0.1, -5); UPDATE tag SET hidden = 0 WHERE id = 1;
        ALTER TABLE tag ALTER id TYPE bigint, ALTER weight TYPE float8, ALTER hidden TYPE bigint;
        INSERT INTO tag VALUES (3000000000, 'c', 0.1)"""
    )
    sync.catch_up("TABLE tag", "tag")
    assert sync.shown("generation") == generation


def test_sync_evolves_to_a_numeric_with_more_decimals(session, destination):
    session.execute("ALTER TABLE item ADD price numeric(6, 2) DEFAULT 1.5")
    sync, generation = start(session, destination, on_schema_change="evolve")
    session.execute("ALTER TABLE item ALTER price TYPE numeric(9, 4)")
    session.execute("UPDATE item SET price = 12345.6789 WHERE id = 1")
    sync.catch_up()
    assert sync.shown("generation") == generation and sync.reconcile() == []


def test_options_follow_a_column_that_is_renamed(session, destination):
    options = {"columns": {"tag": ["name"]}, "key": {"tag": ["id"]}, "on_schema_change": "evolve"}
    sync, generation = start(session, destination, "SELECT id, name FROM tag", **options)
    session.execute("ALTER TABLE tag RENAME name TO title; ALTER TABLE tag RENAME id TO number")
    session.execute("UPDATE tag SET title = 'b' WHERE number = 1")
    sync.catch_up("SELECT number, title FROM tag", "tag")
    assert sync.shown("generation, options -> 'columns'") == (generation, {"public.tag": ["title"]})
