"""A relation that takes another's name takes its place, and other migrations of sources that nothing of ours blocks."""

import pytest

from conftest import LOGICAL
from support.checks import ITEMS, TOTALS, StreamTable, raises, set_capture
from support.live import LiveQuery
from support.streams import Group, brief, create_stream
from support.syncs import CHANGES, Sync
from support.waiting import Pending, until

NEW = """CREATE TABLE item_new (note text, amount int, kind int NOT NULL, id int PRIMARY KEY);
    INSERT INTO item_new SELECT 'new', n * 10, n % 2, n FROM generate_series(3, 12) n"""
SWAP = "ALTER TABLE item RENAME TO item_old; ALTER TABLE item_new RENAME TO item"
WRITE = "INSERT INTO item (id, kind, amount) SELECT max(id) + 1, 1, 5 FROM item"
GRAPH = """CREATE PROPERTY GRAPH chain VERTEX TABLES (item)
    EDGE TABLES (item AS link SOURCE KEY (id) REFERENCES item (id) DESTINATION KEY (kind) REFERENCES item (id))"""
LINKS = "SELECT * FROM GRAPH_TABLE (chain MATCH (a)-[]->(b) COLUMNS (a.id, b.amount))"
LARGEST = "SELECT id, amount FROM item WHERE kind = $1 ORDER BY amount DESC, id LIMIT 3"


@pytest.mark.parametrize(
    "swap",
    [
        f"{SWAP}; DROP TABLE item_old CASCADE",
        "CREATE SCHEMA a; CREATE SCHEMA b; ALTER TABLE item_new SET SCHEMA b; ALTER TABLE b.item_new RENAME TO item;"
        "ALTER TABLE item SET SCHEMA a; ALTER TABLE b.item SET SCHEMA public; DROP SCHEMA a CASCADE",
        "CREATE SCHEMA b; ALTER TABLE item_new SET SCHEMA b; ALTER TABLE b.item_new RENAME TO item;"
        "ALTER SCHEMA public RENAME TO a; ALTER SCHEMA b RENAME TO public; DROP TABLE a.item CASCADE",
        "ALTER TABLE item RENAME TO item_old; CREATE TABLE item (id int); ALTER TABLE item ADD kind int;"
        "ALTER TABLE item ADD amount int; INSERT INTO item SELECT id, kind, amount FROM item_new;"
        "DROP TABLE item_old CASCADE",
        "ALTER TABLE item RENAME TO item_old; CREATE VIEW item AS TABLE item_new; DROP TABLE item_old CASCADE",
        f"BEGIN; SAVEPOINT s; {SWAP}; ROLLBACK TO s; ALTER TABLE item RENAME TO item_old; SAVEPOINT t;"
        "ALTER TABLE item_new RENAME TO item; ROLLBACK TO t; ALTER TABLE item_new RENAME TO item; COMMIT",
    ],
    ids=["rename", "set_schema", "rename_schema", "create", "view", "savepoints"],
)
def test_tables_follow_the_name(session, swap):
    session.execute(f"{ITEMS}; {NEW}; CREATE SCHEMA ours")
    later = StreamTable(session, "ours.later", TOTALS)
    at_once = StreamTable(session, "ours.at_once", TOTALS, refresh_mode="IMMEDIATE")
    session.execute(swap)
    at_once.check()
    assert later.shown("lag > '0'")
    later.follow("REINITIALIZE")
    session.execute(WRITE)
    at_once.check()
    later.follow()


def test_the_scheduler_applies_the_difference(session):
    session.execute(f"{ITEMS}; CREATE TABLE item_new AS TABLE item; ALTER TABLE item_new ADD PRIMARY KEY (id)")
    session.execute("UPDATE item_new SET amount = 0 WHERE id = 1")
    copy = StreamTable(session, "copy", "SELECT id, amount FROM item", schedule="0s")
    create_stream(session, "copy")
    group = Group.create(session)
    session.execute(SWAP)
    session.execute("DROP TABLE item_old CASCADE")
    copy.catch_up()
    assert brief(group.take()) == ["UPDATE 1."]


def test_a_view_is_swapped_as_dbt_does_it(session):
    session.execute(f"{ITEMS}; CREATE VIEW model AS TABLE item")
    counted = StreamTable(session, "counted", "SELECT count(*) FROM model")
    session.execute(
        """CREATE VIEW model_tmp AS SELECT id FROM item WHERE id > 4;
        ALTER TABLE model RENAME TO model_backup; ALTER TABLE model_tmp RENAME TO model"""
    )
    session.execute("DROP VIEW model_backup CASCADE")
    counted.follow("REINITIALIZE")


def test_the_same_view_built_again_costs_no_refill(session):
    session.execute(f"{ITEMS}; CREATE VIEW model AS SELECT * FROM item WHERE id > 2")
    tables = [
        StreamTable(session, mode, TOTALS.replace("FROM item", "FROM model"), refresh_mode=mode)
        for mode in ("auto", "immediate")
    ]
    session.execute(
        """CREATE VIEW model_tmp AS SELECT * FROM item WHERE id > 2;
        ALTER TABLE model RENAME TO model_backup; ALTER TABLE model_tmp RENAME TO model"""
    )
    session.execute(f"DROP VIEW model_backup CASCADE; {WRITE}")
    tables[0].follow()
    tables[1].check()
    assert tables[1].history("action").count(("REINITIALIZE",)) == 1


def test_a_plain_rename_is_followed_as_by_a_view(session, totals):
    session.execute("ALTER TABLE item RENAME TO article")
    session.execute("CREATE TABLE item (LIKE article); DELETE FROM article WHERE id = 1")
    totals.query = TOTALS.replace("FROM item", "FROM article")
    totals.follow()
    # Its text no longer means its query.
    session.execute(
        """CREATE TABLE copy AS SELECT * FROM article WHERE id > 5;
        ALTER TABLE article RENAME TO old; ALTER TABLE copy RENAME TO article; DROP TABLE old CASCADE"""
    )
    totals.follow("REINITIALIZE")


def test_two_tables_exchange_their_names(session):
    session.execute("CREATE TABLE a AS SELECT 1 AS n; CREATE TABLE b AS SELECT 5 AS n")
    tables = [
        StreamTable(session, "of_both", "SELECT a.n - b.n AS n FROM a, b", refresh_mode="IMMEDIATE"),
        StreamTable(session, "of_a", "TABLE a", refresh_mode="IMMEDIATE"),
    ]
    session.execute("ALTER TABLE a RENAME TO c; ALTER TABLE b RENAME TO a; ALTER TABLE c RENAME TO b")
    for table in tables:
        table.check()
    session.execute("CREATE VIEW v AS TABLE a; CREATE VIEW w AS TABLE b")
    of_views = StreamTable(session, "of_views", "SELECT v.n - w.n AS n FROM v, w", refresh_mode="IMMEDIATE")
    session.execute("ALTER VIEW v RENAME TO c; ALTER VIEW w RENAME TO v; ALTER VIEW c RENAME TO w")
    of_views.check()
    # Nothing takes the name b this time, so the commit has to see to it.
    session.execute("ALTER TABLE a RENAME TO c; ALTER TABLE b RENAME TO a")
    tables[1].check()


def test_columns_are_those_of_the_query_with_the_new_types(session):
    session.execute(ITEMS)
    whole = StreamTable(session, "whole", "SELECT *, coalesce(amount, 0::bigint) AS known FROM item")
    above = StreamTable(session, "above", "SELECT max(known) FROM whole")
    session.execute(
        f"""CREATE TABLE item_new AS SELECT 1 AS extra, id, kind, amount + 0.5 AS amount, note FROM item; {SWAP}"""
    )
    whole.query = "SELECT id, kind, amount, note, amount AS known FROM item"
    whole.check()
    above.check()


def test_a_stream_table_can_take_the_name_of_its_own_source(session, totals):
    session.execute("ALTER TABLE item RENAME TO raw; ALTER TABLE totals RENAME TO item; DELETE FROM raw WHERE id = 1")
    totals.name, totals.query = "item", TOTALS.replace("FROM item", "FROM raw")
    totals.follow()


@pytest.mark.parametrize("ending", ["", "; DROP TABLE item_old CASCADE"])
def test_one_that_does_not_fit_is_refused(session, totals, ending):
    session.execute(f"{NEW}; ALTER TABLE item_new DROP amount")
    with raises("0A000", "amount"):
        session.execute(SWAP + ending)
    session.execute(WRITE)
    totals.follow()


@pytest.mark.parametrize("source", ["item", "item_old"])
def test_a_query_that_is_given_amid_a_swap_stays(session, totals, source):
    session.execute(NEW)
    totals.query = TOTALS.replace("FROM item", f"FROM {source} WHERE id > 5")
    with session.transaction():
        session.execute("ALTER TABLE item RENAME TO item_old; CREATE TABLE item AS TABLE item_new")
        totals.alter(query=totals.query)
        session.execute("ALTER TABLE item RENAME TO x; ALTER TABLE x RENAME TO item")
    totals.refresh()
    totals.check()


def test_a_swap_that_queues_behind_two_writers_of_an_immediate_table(database, session, other):
    session.execute(f"{ITEMS}; {NEW}")
    totals = StreamTable(session, "totals", TOTALS, refresh_mode="IMMEDIATE")
    with other.transaction():
        other.execute("DELETE FROM item WHERE id = 1")
        statements = ["UPDATE item SET amount = 0 WHERE id = 2", SWAP]
        waiting = [Pending(database.connect(), sql).wait_until_blocked(session) for sql in statements]
    for pending in waiting:
        pending.finish()
    totals.check()


@pytest.mark.slow
def test_wal_capture_goes_to_the_new_table(new_cluster):
    session = new_cluster(LOGICAL).create_database().connect()
    totals = StreamTable.totals(session)
    set_capture(session, "WAL")
    session.execute(f"{NEW}; {SWAP}; {WRITE}; DROP TABLE item_old")
    until(lambda: session.rows("SELECT source::text, capture FROM trickle.sources") == [("item", "WAL")])
    totals.follow("REINITIALIZE")
    session.execute(WRITE)
    totals.follow()


def test_the_owner_needs_the_privileges_of_creation(session, new_user):
    session.execute(f"{ITEMS}; {NEW}; GRANT SELECT, TRIGGER ON item TO PUBLIC")
    totals = StreamTable(new_user(), "totals", TOTALS)
    for privilege in ("SELECT", "TRIGGER"):
        with raises("42501", "totals"):
            session.execute(f"{SWAP}; GRANT {privilege} ON item TO PUBLIC")
    session.execute(f"{SWAP}; GRANT SELECT, TRIGGER ON item TO PUBLIC; DROP TABLE item_old CASCADE")
    totals.follow("REINITIALIZE")


def test_a_group_hears_that_the_rows_have_changed(session):
    session.execute(f"{ITEMS}; {NEW}")
    create_stream(session, "item")
    whole = Group.create(session, "SNAPSHOT")
    choice = {"tables": ["item"], "columns": {"item": ["amount"]}, "keys": {"item": [{"id": 13}]}}
    narrow = Group.create(session, name="narrow", on_schema_change="dynamic", **choice)
    whole.follow("item")
    session.execute(f"UPDATE item SET amount = 0 WHERE id = 1; {SWAP}; DROP TABLE item_old CASCADE")
    session.execute(WRITE)
    session.execute(WRITE)
    marker, insert = narrow.take()
    assert (marker.relation, marker.new["change"], marker.new["rows_changed"]) == ("public.item", "ALTERED", True)
    assert insert.new == {"id": 13, "amount": 5}
    assert {row.op for row in whole.take()} <= {"UPDATE", "SCHEMA"}
    whole.alter("ACTIVE")
    whole.lease()
    whole.mirror.stale.add("public.item")
    whole.follow("item")


def test_a_stream_stays_with_a_table_whose_old_name_becomes_a_view_of_it(session):
    session.execute(ITEMS)
    create_stream(session, "item")
    group = Group.create(session, on_schema_change="dynamic")
    session.execute("ALTER TABLE item RENAME TO article; CREATE VIEW item AS TABLE article")
    session.execute(WRITE)
    assert brief(group.take())[-1] == "INSERT 10."


@pytest.mark.parametrize("options", [{}, {"tables": ["item"]}])
def test_a_sync_follows_by_itself(session, destination, options):
    sync = Sync(session, destination).create(**options)
    sync.catch_up()
    session.execute("CREATE TABLE item_new (LIKE item INCLUDING ALL); INSERT INTO item_new VALUES (1), (20)")
    session.execute(SWAP)
    session.execute("DROP TABLE item_old CASCADE")
    session.execute(CHANGES)
    sync.catch_up()


@pytest.mark.parametrize(
    "migration",
    [
        f"{NEW}; {SWAP}; DROP TABLE item_old CASCADE",
        "ALTER TABLE item ALTER id TYPE bigint, ALTER kind TYPE bigint, ALTER amount TYPE numeric USING amount / 2.0",
    ],
    ids=["swap", "retype"],
)
def test_live_queries_and_graphs_follow(session, new_user, migration):
    session.execute(
        f"{ITEMS}; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC; GRANT SELECT ON item TO PUBLIC"
    )
    session.execute("SELECT trickle.create_property_graph(%s)", (GRAPH,))
    links = StreamTable(session, "links", LINKS)
    mine = LiveQuery(session, LARGEST).grant().follow(1, session=new_user())
    linked = LiveQuery(session, f"{LINKS} ORDER BY id LIMIT 9", name="linked").follow()
    session.execute(migration)
    session.execute(WRITE)
    links.query = session.value("SELECT trickle.graph_sql(%s)", (LINKS,))
    links.refresh()
    links.check()
    for subscription in (mine, linked):
        subscription.catch_up()
        subscription.after("UPDATE item SET amount = amount + 1")


def test_a_type_that_a_live_query_cannot_use_is_refused(session):
    session.execute(ITEMS)
    mine = LiveQuery(session, "SELECT id, amount + 1 AS more FROM item ORDER BY id LIMIT 3").follow()
    with raises("0A000", 'live query "q"'):
        session.execute("ALTER TABLE item ALTER amount TYPE text")
    with raises("2BP01"):
        session.execute("ALTER TABLE item DROP amount")
    assert mine.after("UPDATE item SET amount = 0 WHERE id = 1") == ["UPDATE"]


@pytest.mark.parametrize("change", ["ADD gift boolean NOT NULL DEFAULT false", "ALTER amount TYPE numeric(9, 2)"])
def test_stored_whole_rows_block_no_change_of_columns(session, change):
    session.execute(ITEMS)
    lists = StreamTable(session, "lists", "SELECT kind, to_jsonb(array_agg(i ORDER BY id)) FROM item i GROUP BY kind")
    session.execute(f"ALTER TABLE item {change}")
    lists.follow("REINITIALIZE")
    session.execute(WRITE)
    lists.follow()
