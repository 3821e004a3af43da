"""What a stream makes of DDL, of partitions and publications, and of a change that cannot be decoded."""

from contextlib import contextmanager

import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import ITEMS, TOTALS, StreamTable, raises, set_capture
from support.streams import Group, brief, create_stream, shown_of_stream
from support.waiting import Pending, WaitPoint, until

PARTS = """
    CREATE TABLE part (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF part FOR VALUES FROM (0) TO (10);
    CREATE TABLE high (note text, id int NOT NULL);
    ALTER TABLE part ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
    INSERT INTO part VALUES (1, 'a'), (11, 'b')
"""
DECIDE = """CREATE FUNCTION decide(event jsonb) RETURNS boolean LANGUAGE sql
    RETURN event ->> 'event' = 'DECODE_FAILED' OR jsonb_array_length(event #> '{new,columns}') = 5"""


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster(LOGICAL, results / "stream_schemas.log") as cluster:
        yield cluster


@pytest.fixture
def items(session, method):
    session.execute(ITEMS)
    create_stream(session, "item")
    set_capture(session, method)


@pytest.fixture
def parts(session, method):
    """A group that has mirrored a partitioned table."""
    session.execute(PARTS)
    create_stream(session, "part")
    set_capture(session, method, "part")
    group = Group.create(session, "SNAPSHOT")
    group.follow("part")
    return group


def add_column(session):
    for statement in ["INSERT INTO item VALUES (10)", "ALTER TABLE item ADD extra int", "INSERT INTO item VALUES (11)"]:
        session.execute(statement)


def test_schema_change_pauses_a_group_after_its_marker(session, items):
    group = Group.create(session)
    add_column(session)
    before, marker = group.read()
    assert "extra" not in before.new and (marker.op, marker.relation) == ("SCHEMA", "public.item")
    assert marker.new["columns"][-1] == {"name": "extra", "type": "integer", "previous_name": None}
    assert (marker.new["change"], marker.new["rows_changed"], marker.new["key"]) == ("ALTERED", False, ["id"])
    with raises("TK046"):
        group.ack(marker.stream_position + 1)
    group.ack(marker.stream_position)
    with raises("TK043", "alter_group"):
        group.read()
    assert group.shown("status") == "PAUSED"
    group.alter("ACTIVE")
    (after,) = group.take()
    assert after.new["extra"] is None and after.key == {"id": 11}


def test_fail_policy_stops_before_the_marker(session, items):
    group = Group.create(session, on_schema_change="fail")
    add_column(session)
    (before,) = group.read()
    group.ack(before.stream_position)
    with raises("TK044"):
        group.read()
    assert group.shown("status") == "FAILED"
    group.alter("ACTIVE")
    assert brief(group.take()) == ["SCHEMA.", "INSERT 11."]


def test_dynamic_policy_goes_on(session, items):
    group = Group.create(session, on_schema_change="dynamic")
    add_column(session)
    assert brief(group.take()) == ["INSERT 10.", "SCHEMA.", "INSERT 11."]


def test_callback_decides(session, items):
    session.execute(DECIDE)
    group = Group.create(session, on_schema_change="callback", callback="decide")
    add_column(session)
    assert brief(group.take()) == ["INSERT 10.", "SCHEMA.", "INSERT 11."]
    session.execute("ALTER TABLE item DROP extra; INSERT INTO item VALUES (12)")
    (marker,) = group.read()
    group.ack(marker.stream_position)
    with raises("TK043"):
        group.read()


@pytest.mark.parametrize(
    "ddl",
    [
        "ADD extra int DEFAULT 7",
        "ADD extra int DEFAULT 7; ALTER TABLE item ALTER extra DROP DEFAULT; CLUSTER item USING item_pkey",
        "ALTER amount TYPE numeric USING amount / 2.0",
        "ALTER amount TYPE int USING -amount",
        "DROP amount, ADD amount int",
    ],
)
def test_ddl_that_changes_rows_is_followed_by_a_snapshot_on_resuming(session, items, ddl):
    group = Group.create(session, "SNAPSHOT")
    group.follow("item")
    session.execute(f"ALTER TABLE item {ddl}")
    (marker,) = group.take()
    assert marker.new["rows_changed"]
    group.alter("ACTIVE")
    assert group.read(after=marker)[0].op == "SNAPSHOT_BEGIN"
    session.execute("DELETE FROM item WHERE id = 1")
    group.follow("item")


def test_backlog_keeps_the_names_and_types_that_it_had(session, items):
    group = Group.create(session, on_schema_change="dynamic")
    steps = ["RENAME note TO remark", "ALTER remark TYPE int USING length(remark)", "DROP remark", "RENAME TO thing"]
    for n, step in enumerate(steps):
        session.execute(f"INSERT INTO item VALUES ({n} + 10, 0, 0{', ' + repr('42') if n < 3 else ''})")
        session.execute(f"ALTER TABLE item {step}")
    session.execute("INSERT INTO thing VALUES (20)")
    rows = group.take()
    assert [(row.relation, row.new.get("note"), row.new.get("remark")) for row in rows[::2]] == [
        ("public.item", "42", None),
        ("public.item", None, "42"),
        ("public.item", None, 42),
        ("public.item", None, None),
        ("public.thing", None, None),
    ]
    assert rows[1].new["columns"][-1] == {"name": "remark", "type": "text", "previous_name": "note"}
    assert rows[-2].new["previous_relation"] == "public.item"


def test_each_command_has_its_marker_though_the_relay_finds_them_together(database, session, items):
    group = Group.create(session, on_schema_change="dynamic")
    with WaitPoint(database, "stream_ordered") as stop:
        session.execute("INSERT INTO item VALUES (10)")
        until(stop.stopped)
        for n, step in enumerate(["ADD extra int", "RENAME extra TO more", "ALTER more TYPE text"], start=11):
            session.execute(f"ALTER TABLE item {step}")
            session.execute(f"INSERT INTO item VALUES ({n}, 0, 0, NULL, '{n}')")
        session.execute("ALTER TABLE item DROP more")
    rows = group.take()
    assert brief(rows) == [
        "INSERT 10.",
        "SCHEMA.",
        "INSERT 11.",
        "SCHEMA.",
        "INSERT 12.",
        "SCHEMA.",
        "INSERT 13.",
        "SCHEMA.",
    ]
    assert (rows[2].new["extra"], rows[4].new["more"], rows[6].new["more"]) == (11, 12, "13")
    assert [row.new["rows_changed"] for row in rows[1::2]] == [False, False, True, False]


def test_group_is_not_stopped_by_what_does_not_concern_it(session, items):
    narrow = Group.create(session, columns={"item": ["kind"]})
    session.execute("CREATE INDEX ON item (kind); ALTER TABLE item SET (fillfactor = 50), ADD extra int")
    late = Group.create(session, "SNAPSHOT", "late")
    session.execute("VACUUM FULL item")
    session.execute("INSERT INTO item VALUES (10)")
    assert brief(narrow.take()) == ["INSERT 10."]
    assert "SCHEMA." not in brief(late.follow("item"))


def test_dropped_table_delivers_its_backlog_and_a_marker(session, items):
    group = Group.create(session)
    session.execute("INSERT INTO item VALUES (10)")
    session.execute("DROP TABLE item")
    insert, marker = group.take()
    assert insert.key == {"id": 10} and marker.new["change"] == "REMOVED"
    session.execute("""SELECT trickle.alter_stream('s', options => '{"resume_window": "0"}')""")
    group.alter("ACTIVE")
    until(lambda: session.value("SELECT count(*) FROM trickle_store.source") == 0)
    assert shown_of_stream(session, "status") == "ACTIVE"


def test_stream_takes_and_loses_tables(session, items):
    session.execute("CREATE TABLE line (id int PRIMARY KEY); INSERT INTO line VALUES (1)")
    group = Group.create(session, "SNAPSHOT")
    group.follow("item")
    session.execute("SELECT trickle.alter_stream('s', '{item, line}')")
    session.execute("INSERT INTO line VALUES (2)")
    assert [row.new["change"] for row in group.take()] == ["ADDED"]
    group.alter("ACTIVE")
    assert {row.key["id"] for row in group.take()} == {1, 2}
    session.execute("INSERT INTO item VALUES (10)")
    session.execute("SELECT trickle.alter_stream('s', '{line}')")
    session.execute("INSERT INTO item VALUES (11); INSERT INTO line VALUES (3)")
    assert brief(group.take()) == ["INSERT 10.", "SCHEMA."]
    group.alter("ACTIVE")
    assert brief(group.take()) == ["INSERT 3."]


def test_stream_table_that_gets_another_query(session):
    session.execute(ITEMS)
    table = StreamTable(session, "picked", "SELECT id, amount FROM item")
    create_stream(session, "picked")
    group = Group.create(session, "SNAPSHOT")
    group.follow("picked")
    table.alter(query="SELECT id, amount * 2 AS amount FROM item WHERE id > 3")
    group.follow("picked")
    table.alter(query="SELECT id, kind, amount::text FROM item")
    assert "SCHEMA" in {row.op for row in group.follow()}
    group.alter("ACTIVE")
    group.follow("picked")


@pytest.mark.parametrize(
    "ddl", ["mood RENAME VALUE 'calm' TO 'still'", "pair RENAME ATTRIBUTE n TO number", "pair ADD ATTRIBUTE extra int"]
)
def test_type_that_changes_how_rows_read_is_told(session, ddl):
    session.execute(
        """CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE pair AS (n int, moods mood[]);
        CREATE TABLE t AS SELECT ROW(1, '{calm}')::pair AS p"""
    )
    create_stream(session, "t")
    group = Group.create(session, "SNAPSHOT")
    group.follow("t")
    session.execute("ALTER TYPE mood ADD VALUE 'glad'")
    assert group.take() == []
    session.execute(f"ALTER TYPE {ddl}")
    assert group.take()[0].new["rows_changed"]
    group.alter("ACTIVE")
    group.follow("t")


def test_rows_written_while_the_table_was_unlogged_are_not_lost(session, items):
    group = Group.create(session, "SNAPSHOT")
    group.follow("item")
    session.execute("ALTER TABLE item SET UNLOGGED; INSERT INTO item VALUES (10); ALTER TABLE item SET LOGGED")
    group.alter("ACTIVE")
    group.follow("item")


@contextmanager
def relay_held(database, session):
    with WaitPoint(database, "stream_ordered") as stop:
        session.execute("INSERT INTO line VALUES (0)")
        until(stop.stopped)
        yield


def test_marker_keeps_its_place_among_other_ddl_while_the_relay_is_behind(database, session, other):
    session.execute(f"{ITEMS}; CREATE TABLE line (id int)")
    create_stream(session, "item", "line")
    early = Group.create(session, name="early", tables=["item"])
    with relay_held(database, session):
        session.execute("ALTER TABLE line SET (fillfactor = 90)")
        session.execute("INSERT INTO item VALUES (10, 0, 333)")
        other.execute("BEGIN; ALTER TABLE item DROP amount")
        session.execute("ALTER TABLE line ADD extra int")
        late = Group.create(session, name="late", tables=["item"])
        other.execute("COMMIT")
    insert, marker = early.take()
    assert (insert.new["amount"], marker.op) == (333, "SCHEMA")
    assert late.take() == [marker]


@pytest.mark.parametrize(
    "options, ddl",
    [
        (
            {"tables": ["item"]},
            "CREATE TABLE copy (LIKE item INCLUDING ALL); INSERT INTO copy TABLE item; DROP TABLE item;"
            "ALTER TABLE copy RENAME TO item; SELECT trickle.alter_stream('s', '{item}')",
        ),
        ({"keys": {"item": [{"id": 1}]}}, "ALTER TABLE item ALTER id TYPE text"),
        (
            {"columns": {"item": ["amount"]}},
            "ALTER TABLE item RENAME amount TO was; ALTER TABLE item RENAME kind TO amount",
        ),
    ],
    ids=["table", "key", "column"],
)
def test_resuming_reloads_what_the_selection_names(session, options, ddl):
    session.execute(ITEMS)
    create_stream(session, "item")
    group = Group.create(session, "SNAPSHOT", **options)
    group.take()
    session.execute(ddl)
    assert group.take()[0].op == "SCHEMA"
    group.alter("ACTIVE")
    group.lease()
    assert group.take()[1].new["amount"] == 1
    session.execute("UPDATE item SET amount = 50 WHERE id = '1'")
    assert [row.new["amount"] for row in group.take()] == [50]


def test_resuming_does_not_pass_a_partial_truncate_that_lies_ahead(session, parts):
    session.execute("ALTER TABLE part RENAME note TO remark")
    parts.take()
    session.execute("TRUNCATE low")
    parts.alter("ACTIVE")
    with raises("TK045"):
        parts.read()
    parts.alter(on_decode_failure="dynamic")
    assert brief(parts.take()) == ["SCHEMA."]


def test_ddl_on_partitions_keeps_its_place_among_the_transactions_writes(session, parts):
    session.execute("CREATE TABLE rest PARTITION OF part DEFAULT; INSERT INTO part VALUES (25)")
    parts.follow("part")
    session.execute(
        """DELETE FROM part WHERE id = 25; CREATE TABLE top PARTITION OF part FOR VALUES FROM (20) TO (30);
        INSERT INTO part VALUES (25), (2); DROP TABLE low"""
    )
    assert brief(parts.follow("part")) == ["DELETE 25", "INSERT 25", "INSERT 2", "DELETE 1", "DELETE 2."]


def test_ddl_on_other_tables_does_not_wait_for_a_stream(database, session):
    session.execute(f"{ITEMS}; CREATE PUBLICATION p FOR TABLE item; CREATE TABLE unrelated ()")
    create_stream(session, publication="p")
    with session.transaction():
        session.execute("SELECT trickle.drop_stream('s')")
        other = database.connect(options="-c statement_timeout=5s")
        assert other.execute("ALTER TABLE unrelated ADD id int").statusmessage == "ALTER TABLE"


def test_partitions_come_under_their_parents_name(session, parts):
    session.execute("UPDATE part SET id = 12 WHERE id = 1; INSERT INTO high VALUES ('c', 13)")
    assert brief(parts.follow("part")) == ["DELETE 1", "INSERT 12", "INSERT 13."]
    session.execute("CREATE TABLE top PARTITION OF part FOR VALUES FROM (20) TO (30); INSERT INTO part VALUES (21)")
    assert brief(parts.follow("part")) == ["INSERT 21."]
    session.execute("DROP TABLE high")
    assert sorted(brief(parts.follow("part"))) == ["DELETE 11", "DELETE 12", "DELETE 13."]
    session.execute("TRUNCATE part; INSERT INTO part VALUES (2)")
    assert brief(parts.follow("part")) == ["TRUNCATE", "INSERT 2."]


@pytest.mark.parametrize(
    "ddl",
    [
        "ALTER TABLE part DETACH PARTITION high",
        "ALTER TABLE part DETACH PARTITION high CONCURRENTLY",
        "CREATE TABLE top AS SELECT 21 AS id, 'c' AS note; ALTER TABLE top ALTER id SET NOT NULL;"
        "ALTER TABLE part ATTACH PARTITION top FOR VALUES FROM (20) TO (30)",
        "TRUNCATE part; ALTER TABLE part DETACH PARTITION high; INSERT INTO high VALUES ('c', 14)",
        "ALTER TABLE part ADD extra int DEFAULT 5; ALTER TABLE part ALTER extra DROP DEFAULT",
    ],
    ids=["detach", "concurrently", "attach", "written_after_detach", "default"],
)
def test_rows_that_come_go_or_change_with_a_partition_are_told(session, parts, ddl):
    session.execute(ddl)
    session.execute("INSERT INTO high VALUES ('c', 15)")
    assert parts.take()[-1].new["rows_changed"]
    parts.alter("ACTIVE")
    parts.follow("part")
    session.execute("DELETE FROM high; UPDATE part SET note = 'z'")
    parts.follow("part")


def test_truncating_one_partition_is_not_a_truncate_of_the_table(session, parts):
    dynamic = Group.create(session, name="dynamic", on_decode_failure="dynamic")
    session.execute("TRUNCATE low")
    with raises("TK045", "Only some partitions"):
        parts.read()
    assert [(row.op, row.new["rows_changed"]) for row in dynamic.take()] == [("SCHEMA", True)]
    parts.alter("ACTIVE")
    parts.lease()
    parts.follow("part")


@pytest.mark.parametrize(
    "policy, status", [(None, "PAUSED"), ("fail", "FAILED"), ("dynamic", None), ("callback", None)]
)
def test_change_that_cannot_be_decoded(session, policy, status):
    session.execute(f"CREATE TABLE t (id int PRIMARY KEY, m json[]); {DECIDE}")
    create_stream(session, "t")
    group = Group.create(session, on_schema_change="dynamic", on_decode_failure=policy, callback="decide")
    session.execute("INSERT INTO t VALUES (1)")
    session.execute(r"""INSERT INTO t VALUES (2, ARRAY['"\u0000"'::json])""")
    if status:
        (first,) = group.read()
        group.ack(first.stream_position)
        with raises("TK045", 'Column "m"'):
            group.read()
        with raises("TK046"):
            group.ack(first.stream_position + 1)
        assert group.shown("status") == status
        group.alter("ACTIVE")
    row = group.take()[-1]
    assert (row.new, row.column_states) == ({"id": 2}, {"m": "DECODE_FAILED"})


def test_stream_follows_a_publication(session):
    session.execute(f"{ITEMS}; CREATE SCHEMA shop; CREATE PUBLICATION p FOR TABLE item (id, amount)")
    create_stream(session, publication="p")
    group = Group.create(session, on_schema_change="dynamic")
    session.execute("INSERT INTO item VALUES (10, 1, 2, 'secret')")
    (row,) = group.take()
    assert (row.new, row.column_states) == ({"id": 10, "amount": 2}, {"kind": "NOT_PUBLISHED", "note": "NOT_PUBLISHED"})
    session.execute("ALTER PUBLICATION p SET TABLES IN SCHEMA shop")
    assert [row.new["change"] for row in group.take()] == ["REMOVED"]
    session.execute("CREATE TABLE shop.line (id int PRIMARY KEY); INSERT INTO shop.line VALUES (1); DELETE FROM item")
    assert brief(group.take()) == ["SCHEMA.", "INSERT 1."]

    session.execute("DROP PUBLICATION p; INSERT INTO shop.line VALUES (2)")
    until(lambda: shown_of_stream(session, "status") == "ERROR")
    with raises("55000", "does not exist"):
        group.read()
    session.execute("CREATE PUBLICATION p FOR TABLE shop.line")
    assert brief(group.take()) == ["INSERT 2."]


def test_a_stream_with_a_publication_has_a_new_partition_captured_once(session):
    session.execute("CREATE TABLE visit (id int PRIMARY KEY) PARTITION BY LIST (id)")
    session.execute("CREATE TABLE early PARTITION OF visit FOR VALUES IN (1); CREATE PUBLICATION p")
    visits = StreamTable(session, "visits", "SELECT count(*) FROM visit")
    create_stream(session, "visit", publication="p")
    group = Group.create(session, on_schema_change="dynamic")
    session.execute("CREATE TABLE late PARTITION OF visit DEFAULT")
    for number in (2, 3):
        session.execute(f"INSERT INTO visit VALUES ({number})")
        visits.follow()
        assert brief(group.take()) == [f"INSERT {number}."]
    assert session.value("SELECT count(*) FROM pg_tables WHERE tablename LIKE 'buffer%'") == 2


@pytest.mark.parametrize(
    "making",
    [
        f"SELECT trickle.create_stream_table('shop.sums', '{TOTALS}', 'manual')",
        "SELECT trickle.create_stream_table('shop.sums', 'SELECT id, amount FROM item', 'manual')",
        f"CREATE MATERIALIZED VIEW shop.sums AS {TOTALS};"
        " SELECT trickle.convert_materialized_view('shop.sums', 'manual')",
    ],
    ids=["hashed", "keyed", "converted"],
)
def test_a_stream_table_joins_a_published_schema(session, making):
    session.execute(f"{ITEMS}; CREATE SCHEMA shop; CREATE PUBLICATION p FOR TABLES IN SCHEMA shop")
    create_stream(session, publication="p")
    group = Group.create(session, on_schema_change="dynamic")
    session.execute(making)
    until(lambda: any(row.op == "SCHEMA" for row in group.take()), 10)
    group.reset("SNAPSHOT")
    group.lease()
    for amount in (70, 80):
        session.execute(f"UPDATE item SET amount = {amount} WHERE id = 1")
        session.refresh("shop.sums")
        group.follow("shop.sums")


@pytest.mark.parametrize(
    "publication",
    [
        "FOR ALL TABLES",
        "FOR TABLES IN SCHEMA trickle_relay",
        "FOR TABLES IN SCHEMA public, trickle_store",
        "FOR TABLE item, trickle_relay.checkpoint",
        "FOR TABLE item WHERE (id > 1)",
        "FOR TABLE item WITH (publish = 'insert')",
    ],
)
def test_publication_that_a_stream_cannot_follow_is_rejected(session, publication):
    session.execute(f"{ITEMS}; CREATE PUBLICATION p {publication}")
    with raises("0A000", "HINT"):
        create_stream(session, publication="p")


def test_streams_view_stays_in_its_schema(session, items):
    with raises("0A000"):
        session.execute("ALTER VIEW trickle_streams.s SET SCHEMA public")
    Group.create(session)
    session.execute("ALTER VIEW trickle_streams.s RENAME TO renamed; INSERT INTO item VALUES (10)")
    group = Group(session, stream="renamed")
    group.lease()
    assert brief(group.take()) == ["INSERT 10."]


def test_publication_that_gains_a_control_table_stops_its_stream(session):
    session.execute(f"{ITEMS}; CREATE PUBLICATION p FOR TABLE item")
    create_stream(session, publication="p")
    group = Group.create(session)
    session.execute("ALTER PUBLICATION p ADD TABLE trickle_relay.checkpoint; INSERT INTO item VALUES (10)")
    until(lambda: shown_of_stream(session, "status") == "ERROR")
    session.execute("ALTER PUBLICATION p DROP TABLE trickle_relay.checkpoint")
    until(lambda: shown_of_stream(session, "status") == "ACTIVE")
    assert brief(group.take()) == ["INSERT 10."]


@pytest.mark.slow
@pytest.mark.parametrize("ddl", ["SELECT", "ALTER TABLE tag ADD name text"])
def test_commit_lsn_grows_though_a_commit_shows_late(new_cluster, ddl):
    """One that waits for a standby is in the WAL, but in nobody's snapshot."""
    settings = {**LOGICAL, "synchronous_standby_names": "absent", "synchronous_commit": "local"}
    database = new_cluster(settings).create_database()
    session, late = database.connect(), database.connect(options="-c synchronous_commit=on")
    session.execute(f"{ITEMS}; CREATE TABLE tag (id int PRIMARY KEY)")
    set_capture(session, "WAL")
    create_stream(session, "item", "tag")
    group = Group.create(session, on_schema_change="dynamic")
    waiting = Pending(late, "INSERT INTO item VALUES (10)")
    until(lambda: session.rows("SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
    session.execute(f"INSERT INTO item VALUES (11); {ddl}")
    group.read()
    session.execute("ALTER SYSTEM SET synchronous_standby_names = ''")
    session.execute("SELECT pg_reload_conf()")
    waiting.finish()
    expected = ["INSERT 10.", "INSERT 11."] if ddl == "SELECT" else ["SCHEMA.", "INSERT 11.", "INSERT 10."]
    assert brief(group.take()) == expected
