"""What a sync makes of rows, and how that may change."""

import pytest

from support.checks import StreamTable, raises
from support.streams import create_stream
from support.syncs import CHANGES, Sync, prepare
from support.waiting import WaitPoint, until

REKEY = """ALTER TABLE item DROP CONSTRAINT item_pkey; UPDATE item SET id = id + 1;
    ALTER TABLE item ADD PRIMARY KEY (id)"""
SHOUT = "CREATE OR REPLACE FUNCTION shout(text) RETURNS text IMMUTABLE LANGUAGE sql RETURN {}($1)"


def test_tables_targets_key_and_columns(session, destination):
    session.execute("CREATE SCHEMA shop; CREATE TABLE shop.part (code text NOT NULL UNIQUE, name text, cost int)")
    session.execute("CREATE TABLE log (line text); INSERT INTO shop.part VALUES ('a', 'nut', 1), ('b', 'bolt', 2)")
    create_stream(session, "item", "shop.part", "log", name="all")
    options = {"targets": {"shop.part": "Parts"}, "key": {"shop.part": ["code"]}, "columns": {"shop.part": ["name"]}}
    sync = Sync(session, destination).create("all", tables=["item", "shop.part"], **options)
    session.execute(f"UPDATE shop.part SET code = 'c' WHERE code = 'a'; INSERT INTO log VALUES (''); {CHANGES}")
    sync.catch_up("SELECT code, name FROM shop.part", "Parts")
    sync.catch_up()

    written = sync.shown("last_written_at")
    session.execute("UPDATE shop.part SET cost = 0")
    sync.wait_for("acknowledged_position = 3")
    assert sync.shown("last_written_at") == written


def test_transform_computes_and_filters(session, destination):
    session.execute(SHOUT.format("upper"))
    query = "SELECT i.id AS number, shout(note) AS note, to_jsonb(i) AS whole FROM public.item i WHERE amount % 2 = 1"
    sync = Sync(session, destination).create(transform=query)
    for change in [CHANGES, "UPDATE item SET amount = amount + 1, note = 'x'", "UPDATE item SET id = -id", CHANGES]:
        session.execute(change)
        sync.catch_up(query)
    assert sync.reconcile() == []


def test_rows_do_not_depend_on_the_callers_settings(database, session, destination):
    query = "SELECT id, (timestamptz '2020-01-02 03:04' + id * interval '1 day')::text AS day FROM item"
    odd = database.connect(options="-c TimeZone=Asia/Tokyo -c DateStyle=German")
    Sync(odd, destination).create(transform=query)
    Sync(session, destination).catch_up(query)
    assert Sync(odd, destination).reconcile() == []


def test_stream_table_of_one_row(session, destination):
    total = StreamTable(session, "total", "SELECT sum(amount) AS amount FROM item")
    create_stream(session, "total", name="total")
    sync = Sync(session, destination).create("total")
    for change in [CHANGES, "TRUNCATE item"]:
        session.execute(change)
        total.refresh()
        sync.catch_up("TABLE total", "total")
    assert sync.reconcile() == []


@pytest.mark.parametrize(
    "options, sqlstate",
    [
        ({"colums": []}, "22023"),
        ({"columns": ["nothing"]}, "42703"),
        ({"targets": {"nothing": "x"}}, "42P01"),
        ({"targets": ""}, "22023"),
        ({"key": ["kind"]}, "42P10"),
        ({"format": "json"}, "22023"),
        ({"timeout": "2h"}, "22023"),
        ({"max_document_size": "1GB"}, "22023"),
        ({"columns": ["kind"], "transform": "SELECT id"}, "22023"),
        ({"transform": "SELECT id + 1 AS id"}, "22023"),
        ({"transform": "SELECT id, kind AS id"}, "22023"),
        ({"transform": "SELECT id, now()"}, "0A000"),
        ({"transform": "SELECT id, (SELECT 1)"}, "0A000"),
        ({"transform": "SELECT id FROM item, pg_class"}, "0A000"),
        ({"transform": "SELECT id FROM item LIMIT 1"}, "0A000"),
        ({"transform": "SELECT id; DROP TABLE item"}, "0A000"),
        ({"transform": "DELETE FROM item"}, "0A000"),
        ({"transform": "SELECT id,"}, "42601"),
    ],
    ids=str,
)
def test_bad_options_are_refused(session, destination, options, sqlstate):
    with raises(sqlstate):
        Sync(session, destination).create(**options)
    assert session.rows("TABLE trickle.subscriptions") == []


@pytest.mark.parametrize("columns", ["id int", "id int PRIMARY KEY DEFERRABLE"])
def test_keyed_destination_refuses_a_keyless_source(session, destination, columns):
    session.execute(f"CREATE TABLE loose ({columns})")
    create_stream(session, "loose", name="loose")
    with raises("42P16", "has no key"):
        Sync(session, destination).create("loose")
    with raises("42P10"):
        Sync(session, destination).create("loose", key=["id"])


def test_names_and_targets_are_not_shared(session, destination, sync):
    session.execute("SELECT trickle.create_sync('out', 's', 'far', if_not_exists => true)")
    for statement in ["create_sync('out', 's', 'far')", "create_sync('twin', 's', 'far')", "create_group('s', 'out')"]:
        with raises("42710"):
            session.execute(f"SELECT trickle.{statement}")
    for statement in ["drop_group('s', 'out')", "acquire_lease('s', 'out', 'me')"]:
        with raises("42809"):
            session.execute(f"SELECT trickle.{statement}")
    assert session.rows("TABLE trickle.groups") == []
    assert session.rows("SELECT kind, consumer, state FROM trickle.subscriptions") == [("SYNC", "out", "ACTIVE")]


def test_fingerprint_is_stable_and_changing_it_needs_a_migration(session, destination, sync):
    fingerprint, old = sync.shown("mapping_fingerprint"), sync.expected(
        "SELECT *, NULL AS twice FROM item WHERE id > 1"
    )
    session.execute("SELECT trickle.drop_sync('out')")
    sync.create(on_existing="replace").alter(max_rows=7, columns=["id", "kind", "amount", "note"])
    assert sync.shown("mapping_fingerprint") == fingerprint
    sync.catch_up()

    query = "SELECT *, amount * 2 AS twice FROM item"
    with raises("TK051", "old way"):
        sync.alter(columns=None, transform=query)
    for moved in ({"key": ["id", "kind"]}, {"targets": "other"}):
        with raises("TK051", "keys"):
            sync.alter(**moved, migrate=True)
    sync.alter(columns=None, transform=query, migrate=True)
    session.execute("UPDATE item SET amount = 50 WHERE id = 1")
    until(lambda: sync.contents() == old + sync.expected(f"{query} WHERE id = 1"))
    assert sync.shown("mapping_fingerprint") != fingerprint and len(sync.reconcile(repair=True)) == 8
    sync.catch_up(query)


def test_schema_change_can_be_migrated(session, sync):
    session.execute(f"ALTER TABLE item ADD price numeric; {CHANGES}; UPDATE item SET price = 1.50 WHERE id = 4")
    sync.wait_for_status("PAUSED")
    with raises("55000", "mapping"):
        sync.reconcile()
    sync.alter("ACTIVE", migrate=True)
    sync.catch_up()
    assert sync.reseeds() == (0, None)


def test_schema_change_that_the_mapping_does_not_read_passes(session, destination):
    sync = Sync(session, destination).create(columns=["amount"])
    session.execute("ALTER TABLE item ADD price numeric, DROP kind; UPDATE item SET amount = 0")
    sync.catch_up("SELECT id, amount FROM item")
    assert sync.reseeds() == (0, None)


@pytest.mark.parametrize("change", ["UPDATE item SET note = 'Ho' WHERE id = 1", "SELECT"])
def test_replaced_function_is_a_change_of_mapping(session, destination, change):
    session.execute(f"{SHOUT.format('upper')}; UPDATE item SET note = 'Hey'")
    query = "SELECT id, shout(note) FROM item"
    sync = Sync(session, destination).create(transform=query)
    sync.catch_up(query)
    session.execute(SHOUT.format("lower"))
    session.execute(change)
    sync.wait_for_status("PAUSED")
    sync.alter("ACTIVE")
    sync.catch_up(query)


def test_key_that_is_no_longer_unique_stops_it(session, destination):
    session.execute("CREATE UNIQUE INDEX by_amount ON item (amount)")
    sync = Sync(session, destination).create(key=["amount"])
    sync.catch_up()
    before = sync.contents()
    session.execute("DROP INDEX by_amount; UPDATE item SET amount = 1")
    sync.wait_for_status("PAUSED")
    assert sync.contents() == before
    sync.rebuild(key=None)
    sync.catch_up()


def test_tables_that_come_and_go_are_rebuilt(session, sync):
    sync.alter(on_schema_change="rebuild")
    session.execute("CREATE TABLE part (id int PRIMARY KEY); INSERT INTO part VALUES (1)")
    session.execute("SELECT trickle.alter_stream('s', '{item, part}')")
    sync.catch_up("TABLE part", "part")
    session.execute("DROP TABLE item; INSERT INTO part VALUES (2)")
    sync.catch_up("TABLE part", "part")


def test_rows_that_change_unseen_are_reseeded(session, destination):
    session.execute(
        """CREATE TABLE part (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF part FOR VALUES FROM (0) TO (5);
        CREATE TABLE high PARTITION OF part FOR VALUES FROM (5) TO (10);
        INSERT INTO part SELECT generate_series(0, 9)"""
    )
    create_stream(session, "part", name="part")
    sync = Sync(session, destination).create("part")
    for change in [
        "DELETE FROM part WHERE id = 8",
        "TRUNCATE low; DELETE FROM part WHERE id = 9",
        "ALTER TABLE part DETACH PARTITION high",
    ]:
        session.execute(change)
        sync.catch_up("TABLE part", "part")
    assert sync.reseeds() == (
        2,
        "rows changed unseen, or a column, the index of a key or what a transform may use was replaced",
    )


def test_database_in_another_encoding(cluster, far_cluster):
    cluster.database().connect().execute("CREATE DATABASE latin ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    database = cluster.database("latin")
    try:
        session = database.connect(client_encoding="UTF8")
        session.execute("CREATE EXTENSION trickle")
        prepare(session, far_cluster)
        session.execute("""CREATE TABLE "café" ("clé" text PRIMARY KEY); INSERT INTO "café" VALUES ('é'), ('ü')""")
        create_stream(session, "café", name="café")
        sync = Sync(session, far_cluster, "é").create("café")
        sync.catch_up('TABLE "café"', "café")
        far_cluster.session.execute("""UPDATE "café" SET "clé" = 'ñ' WHERE "clé" = 'ü'""")
        assert sync.reconcile(repair=True) == [({"clé": "ñ"}, "EXTRA"), ({"clé": "ü"}, "MISSING")]
        sync.catch_up('TABLE "café"', "café")
    finally:
        cluster.drop_database(database)


@pytest.mark.parametrize("mapping", [{"columns": ["amount"]}, {"transform": "SELECT id, amount"}], ids=str)
def test_column_that_another_has_replaced_is_reseeded(session, destination, mapping):
    sync = Sync(session, destination).create(**mapping)
    for step in ("ALTER TABLE item ADD next int", "UPDATE item SET next = -amount"):
        session.execute(step)
    sync.catch_up("SELECT id, amount FROM item")
    session.execute("ALTER TABLE item DROP amount; ALTER TABLE item RENAME next TO amount")
    sync.catch_up("SELECT id, amount FROM item")


def test_key_that_was_not_unique_for_a_while_is_reseeded(session, destination, sync):
    session.execute("CREATE UNIQUE INDEX by_amount ON item (amount)")
    named = Sync(session, destination, "named").create(key=["amount"], targets="named")
    named.catch_up(target="named")
    session.execute("REINDEX INDEX CONCURRENTLY item_pkey")
    session.execute("DROP INDEX by_amount; UPDATE item SET amount = amount + 1; CREATE UNIQUE INDEX ON item (amount)")
    named.catch_up(target="named")
    sync.catch_up()
    assert sync.reseeds()[0] == 0
    session.execute(REKEY)
    sync.catch_up()


def test_stream_that_has_lost_its_only_table_pauses_it(session, sync):
    sync.alter(on_schema_change="rebuild")
    session.execute("DROP TABLE item")
    sync.wait_for("status = 'PAUSED' AND last_error ~ 'has no tables'")


@pytest.mark.parametrize(
    "change",
    [
        REKEY,
        "ALTER TABLE item DROP amount; ALTER TABLE item RENAME kind TO amount",
    ],
)
def test_migration_does_not_hide_a_replaced_key_or_column(session, destination, change):
    sync = Sync(session, destination).create(columns=["amount"])
    sync.catch_up("SELECT id, amount FROM item")
    sync.pause()
    session.execute(change)
    sync.alter("ACTIVE", columns=["amount", "note"], migrate=True)
    sync.catch_up("SELECT id, amount, note FROM item")
    assert sync.reseeds()[0] == 1


def test_index_that_is_replaced_during_a_rebuild(database, session, sync):
    with WaitPoint(database, "sync_written") as stop:
        sync.rebuild()
        until(stop.stopped)
        session.execute("ALTER TABLE item DROP CONSTRAINT item_pkey, ADD PRIMARY KEY (id)")
    sync.catch_up()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "CREATE OR REPLACE FUNCTION helper(text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT lower($1)'",
        "ALTER FUNCTION wrapper STRICT",
        "ALTER TEXT SEARCH CONFIGURATION words ALTER MAPPING FOR asciiword WITH simple",
    ],
)
def test_transform_notices_what_it_rests_on(session, destination, change):
    session.execute(
        """UPDATE item SET note = CASE WHEN id % 2 = 0 THEN 'Running' END;
        CREATE TEXT SEARCH CONFIGURATION words (COPY = english);
        CREATE FUNCTION helper(text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT upper($1)';
        CREATE FUNCTION wrapper(text) RETURNS text IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN RETURN coalesce(helper($1), chr(63)); END'"""
    )
    query = "SELECT id, wrapper(note) AS note, to_tsvector('words', note) AS words FROM item"
    sync = Sync(session, destination).create(transform=query)
    sync.catch_up(query)
    before = sync.contents()
    session.execute(change)
    sync.wait_for_status("PAUSED")
    sync.alter("ACTIVE")
    sync.catch_up(query)
    assert sync.contents() != before


def test_only_its_columns_are_captured_until_it_is_given_more(session, destination):
    sync = Sync(session, destination).create(columns=["amount"])
    sync.catch_up("SELECT id, amount FROM item")
    until(lambda: session.value("SELECT bool_and(0 > ANY (column_numbers)) FROM trickle_store.subscription"))
    sync.pause()
    session.execute(CHANGES)
    sync.alter("ACTIVE", columns=["amount", "note"], migrate=True)
    sync.catch_up("SELECT id, amount, note FROM item")
    reseeds = sync.reseeds()
    session.execute(CHANGES)
    sync.catch_up("SELECT id, amount, note FROM item")
    assert sync.reseeds() == reseeds


def test_functions_that_a_transform_does_not_call_pause_nothing(session, destination):
    session.execute(
        """CREATE FUNCTION helper(int) RETURNS int IMMUTABLE RETURN $1 + 1;
        CREATE FUNCTION named(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN helper(n); END';
        CREATE FUNCTION computed(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS $$BEGIN EXECUTE 'SELECT ' || n INTO n; RETURN n; END$$"""
    )
    sync = Sync(session, destination).create(transform="SELECT id, named(id)")
    for function, reseeds in (("named", 0), ("computed", 1)):
        query = f"SELECT id, {function}(id) AS named FROM item"
        sync.rebuild(transform=query)
        sync.catch_up(query)
        before, _ = sync.reseeds()
        session.execute(f"CREATE SCHEMA of_{function}; CREATE FUNCTION of_{function}.helper() RETURNS int RETURN 0")
        session.execute(CHANGES)
        sync.catch_up(query)
        assert sync.reseeds()[0] == before + reseeds
