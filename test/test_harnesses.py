"""What test harnesses do to all tables: TRUNCATE, DISABLE TRIGGER ALL, and a transaction that is rolled back."""

import pytest

from conftest import LOGICAL
from support.checks import ITEMS, TOTALS, StreamTable, raises, set_capture
from support.outputs import Consumer, refresh_graph
from support.streams import Group, brief, create_stream


def for_all_tables(session, statement):
    for (name,) in session.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
        session.execute(statement.format(name))


def truncate_all(session):
    names = session.value("SELECT string_agg(tablename, ', ') FROM pg_tables WHERE schemaname = 'public'")
    session.execute(f"TRUNCATE {names} RESTART IDENTITY CASCADE")


@pytest.fixture
def tables(session, totals):
    return [
        totals,
        StreamTable(session, "at_once", "SELECT count(*) FROM item", refresh_mode="IMMEDIATE"),
        StreamTable(session, "chained", "SELECT count(*), sum(total) FROM totals", schedule="1h"),
        StreamTable(session, "constant", "VALUES (1), (2)"),
    ]


@pytest.mark.parametrize("disables", [False, True])
def test_truncating_all_tables_leaves_each_equal_to_its_query(session, tables, disables):
    for _ in range(2):
        if disables:
            for_all_tables(session, "ALTER TABLE {} DISABLE TRIGGER ALL")
        truncate_all(session)
        for_all_tables(session, "ALTER TABLE {} ENABLE TRIGGER ALL")
        assert session.value("SELECT count(*) FROM item") == 0
        for table in tables:
            table.check()
        session.execute("INSERT INTO item VALUES (1)")
        tables[0].follow()
        tables[1].check()


@pytest.mark.slow
def test_so_it_does_under_wal_capture(new_cluster):
    session = new_cluster(LOGICAL).create_database().connect()
    totals = StreamTable.totals(session)
    set_capture(session, "WAL")
    session.execute("INSERT INTO item VALUES (10)")
    truncate_all(session)
    totals.check()
    session.execute("INSERT INTO item VALUES (1)")
    totals.refresh()
    totals.check()


def test_a_stream_table_is_not_truncated_alone_or_without_the_privilege(session, tables, new_user):
    with raises("42809"):
        session.execute("TRUNCATE totals, at_once")
    session.execute("GRANT TRUNCATE ON item TO PUBLIC")
    with raises("42501"):
        new_user().execute("TRUNCATE item, totals")


def test_readers_of_a_truncated_stream_table_get_its_changes(session, totals):
    create_stream(session, "totals")
    group = Group.create(session, "SNAPSHOT")
    group.follow("totals")
    truncate_all(session)
    assert {row.op for row in group.follow("totals")} == {"DELETE"}


def test_fixtures_are_captured_and_stream_tables_ignore_theirs(session, tables):
    session.execute("CREATE TABLE part (item int REFERENCES item)")
    parts = StreamTable(session, "parts", "TABLE part")
    create_stream(session, "item")
    group = Group.create(session)
    with session.transaction():
        for_all_tables(session, "ALTER TABLE {} DISABLE TRIGGER ALL")
        for_all_tables(session, "DELETE FROM {}")
        session.execute("INSERT INTO part VALUES (7); INSERT INTO item VALUES (1); INSERT INTO totals VALUES (5, 5, 5)")
        tables[1].check()
        for_all_tables(session, "ALTER TABLE {} ENABLE TRIGGER ALL")
    assert brief(group.take())[-2:] == ["DELETE 9", "INSERT 1."]
    for table in (tables[0], parts):
        table.follow()
    tables[3].check()
    with raises("23503"):
        session.execute("INSERT INTO part VALUES (7)")
    with raises("42809"):
        session.execute("DELETE FROM totals")


def test_disabling_all_triggers_reseeds_nobody(session, totals):
    StreamTable(session, "external", TOTALS, orchestration_mode="EXTERNAL")
    consumer = Consumer(session, "external").resnapshot()
    create_stream(session, "item", "totals")
    group = Group.create(session)
    for action in ("DISABLE", "ENABLE"):
        for_all_tables(session, f"ALTER TABLE {{}} {action} TRIGGER ALL")
    session.execute("INSERT INTO item VALUES (10)")
    assert brief(group.take()) == ["INSERT 10."]
    totals.follow()
    refresh_graph(session, "external")
    assert consumer.catch_up() == ["EXACT"]


def test_an_owner_who_is_no_superuser_can_disable_all_triggers(new_user):
    owner = new_user()
    totals = StreamTable.totals(owner)
    owner.execute(
        """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
        CREATE TRIGGER refuse BEFORE DELETE ON item EXECUTE FUNCTION refuse();
        ALTER TABLE item DISABLE TRIGGER ALL; DELETE FROM item WHERE id < 5; ALTER TABLE item ENABLE TRIGGER ALL"""
    )
    totals.follow()
    with raises("P0001"):
        owner.execute("DELETE FROM item")


def test_tables_are_made_current_inside_a_transaction(session, tables):
    with session.transaction(force_rollback=True):
        session.execute("DELETE FROM item WHERE id < 5")
        session.execute("SELECT trickle.refresh_stream_table(stream_table) FROM trickle.stream_tables")
        for table in tables:
            table.check()
            assert session.value("SELECT trickle.wait_until_fresh(%s)", (table.name,))
    for table in tables:
        table.check()


@pytest.mark.parametrize(
    "write",
    ["INSERT INTO item VALUES (10)", "TRUNCATE item", "CREATE OR REPLACE VIEW some_items AS TABLE item LIMIT 1"],
)
def test_a_table_is_not_fresh_without_the_callers_own_writes(session, write):
    session.execute(f"{ITEMS}; CREATE VIEW some_items AS TABLE item; CREATE TABLE unrelated (n int)")
    StreamTable(session, "counted", "SELECT count(*) FROM some_items", schedule="0s")
    StreamTable(session, "above", "TABLE counted", schedule="0s")
    with session.transaction(force_rollback=True):
        session.execute("INSERT INTO unrelated VALUES (1)")
        assert session.value("SELECT trickle.wait_until_fresh('above')")
        session.execute(write)
        for name in ("counted", "above"):
            assert not session.value("SELECT trickle.wait_until_fresh(%s, '0')", (name,))
