"""or_replace: the same definition does nothing, and another keeps what belongs to the object."""

import pytest
from psycopg.types.json import Jsonb

from support.checks import ITEMS, TOTALS, StreamTable, raises
from support.live import NEWEST, TICKETS, LiveQuery
from support.streams import Group, brief, create_stream
from support.syncs import CHANGES
from support.waiting import Pending, stopped_at, until

GRAPH = """CREATE PROPERTY GRAPH chain VERTEX TABLES (item PROPERTIES ({}))
    EDGE TABLES (item AS link SOURCE KEY (id) REFERENCES item (id) DESTINATION KEY (kind) REFERENCES item (id))"""


def declare(session, kind, *arguments, **named):
    places = ["%s"] * len(arguments) + [f"{name} => %s" for name in named]
    values = [Jsonb(value) if isinstance(value, dict) else value for value in (*arguments, *named.values())]
    session.execute(f"SELECT trickle.create_{kind}({', '.join(places)}, or_replace => true)", values)


def assert_does_nothing(session, kind, *arguments, **named):
    """It writes nothing, and has no lock on a relation that keeps anyone out."""
    with session.transaction():
        declare(session, kind, *arguments, **named)
        assert session.value("SELECT pg_current_xact_id_if_assigned()") is None
        # The other locks are on names, and on a stream's retention.
        assert not session.rows(
            """SELECT locktype, mode, objsubid FROM pg_locks WHERE pid = pg_backend_pid() AND mode <> 'AccessShareLock'
            AND locktype <> 'virtualxid' AND coalesce(objsubid, 0) NOT IN (x'740c'::int, x'740a'::int)"""
        )


@pytest.mark.parametrize("mode", ["AUTO", "IMMEDIATE"])
def test_the_same_table_however_it_is_spelled(session, mode):
    session.execute(ITEMS)
    declare(session, "stream_table", "totals", TOTALS, "1 min", mode)
    session.execute("ALTER TABLE item ADD extra int")
    respelled = "select I.kind, COUNT(*) items, sum((amount)) total /* all */ from public.item as i group by 1;"
    assert_does_nothing(session, "stream_table", "public.TOTALS", respelled, "60s", mode.lower())


def test_a_table_gets_what_the_call_says(session):
    totals = StreamTable.totals(session, key=["kind"], notify_channel="news", orchestration_mode="EXTERNAL")
    totals.alter(status="SUSPENDED")
    totals.query = TOTALS.replace("FROM item", "FROM item WHERE id > 2")
    differences = session.value("SELECT trickle.compare_stream_table('totals', %s, 'MANUAL')", (totals.query,))
    assert differences == ["query", "refresh_mode", "orchestration_mode", "key", "notify_channel"]
    declare(session, "stream_table", "totals", totals.query, "5s")
    totals.check()
    shown = "concat_ws(' ', schedule, refresh_mode, notify_channel, orchestration_mode, status)"
    assert totals.shown(shown) == "5s AUTO MANAGED SUSPENDED"
    assert_does_nothing(session, "stream_table", "totals", totals.query, "5s")


@pytest.mark.parametrize("rows", [9, 9000])
def test_columns_that_move_keep_their_indexes_grants_and_readers(session, totals, new_user, rows):
    session.execute(f"INSERT INTO item SELECT n, n % 3 FROM generate_series(10, {rows}) n")
    session.execute(
        """CREATE INDEX by_total ON totals (total) WHERE items > 0; ALTER TABLE totals ADD UNIQUE (kind, total);
        GRANT SELECT (total) ON totals TO PUBLIC;
        CREATE VIEW large AS SELECT kind, total FROM totals WHERE total > 13"""
    )
    above = StreamTable(session, "above", "SELECT sum(total) FROM totals")
    top = LiveQuery(session, "SELECT kind, total FROM totals ORDER BY kind LIMIT 5", key=["kind"]).follow()
    indexes = "SELECT indexdef FROM pg_indexes WHERE tablename = 'totals' ORDER BY 1"
    before = session.rows(indexes)
    totals.query = "SELECT kind, min(id), sum(amount + 1) AS total, count(*) AS items FROM item GROUP BY kind"
    declare(session, "stream_table", "totals", totals.query, "manual")
    totals.check()
    assert session.rows(indexes) == before
    assert len(new_user().rows("SELECT total FROM totals")) == 3
    assert session.contents("TABLE large") == session.contents("SELECT kind, total FROM totals WHERE total > 13")
    session.execute(CHANGES)
    totals.follow()
    above.refresh()
    above.check()
    top.catch_up()


@pytest.mark.parametrize("rows", [9, 9000])
@pytest.mark.parametrize("check", ["", "ALTER TABLE copy ADD CHECK (amount IS NOT NULL)"], ids=["plain", "checked"])
def test_they_keep_their_settings_too(session, new_user, rows, check):
    session.execute(f"{ITEMS}; INSERT INTO item SELECT n, n % 3, n FROM generate_series(10, {rows}) n")
    copy = StreamTable(session, "copy", "SELECT id, amount, note FROM item")
    first, second = new_user(), new_user()
    session.execute(
        f"""ALTER TABLE copy ALTER amount SET NOT NULL, ALTER amount SET STATISTICS 7, ALTER note SET STORAGE EXTERNAL,
            SET (toast.autovacuum_enabled = off), ENABLE ROW LEVEL SECURITY;
        CREATE UNIQUE INDEX by_amount ON copy (amount); COMMENT ON INDEX by_amount IS 'it''s mine';
        ALTER TABLE copy CLUSTER ON by_amount, REPLICA IDENTITY USING INDEX by_amount;
        COMMENT ON COLUMN copy.note IS 'a note'; CREATE STATISTICS pair ON id, amount FROM copy;
        CREATE POLICY small ON copy FOR SELECT USING (amount < 3);
        GRANT SELECT (amount) ON copy TO {first.value("SELECT user")} WITH GRANT OPTION; {check}"""
    )
    first.execute(f"GRANT SELECT (amount) ON copy TO {second.value('SELECT user')}")

    def settings():
        return [
            session.rows(f"{query} ORDER BY 1")
            for query in [
                """SELECT attname, attnotnull, attstattarget, attstorage, attacl::text,
                col_description(attrelid, attnum)
                FROM pg_attribute WHERE attrelid = 'copy'::regclass AND attname IN ('amount', 'note')""",
                """SELECT indexrelid::regclass::text, indisclustered, indisreplident, obj_description(indexrelid)
                FROM pg_index WHERE indrelid = 'copy'::regclass""",
                "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'copy'::regclass",
                "SELECT pg_get_statisticsobjdef(oid) FROM pg_statistic_ext",
                "SELECT * FROM pg_policies WHERE tablename = 'copy'",
                "SELECT t.reloptions FROM pg_class c JOIN pg_class t ON t.oid = c.reltoastrelid AND c.relname = 'copy'",
            ]
        ]

    before = settings()
    copy.query = "SELECT id, kind, amount, note FROM item"
    copy.alter(query=copy.query)
    copy.check()
    assert settings() == before
    assert len(second.rows("SELECT amount FROM copy")) == 2
    with raises("2BP01"):
        session.execute(f"DROP ROLE {second.value('SELECT user')}")


def test_of_two_deploys_the_second_waits_and_does_nothing(database, session):
    session.execute(f"{ITEMS}; INSERT INTO item SELECT n, n % 3 FROM generate_series(10, 9000) n")
    for query, point in [(TOTALS, "refresh_applied"), ("SELECT id, kind FROM item", "replacement_built")]:
        call = f"SELECT trickle.create_stream_table('t', '{query}', 'manual', or_replace => true)"
        with stopped_at(database, point, call):
            second = Pending(database.connect(), call).wait_until_blocked(session)
        second.finish()
    assert session.value("SELECT count(*) FROM trickle.refresh_history WHERE action = 'REINITIALIZE'") == 2


def test_what_cannot_be_replaced(session, totals, new_user):
    with raises("42P07"):
        declare(session, "stream_table", "item", "SELECT 1")
    with raises("22023", "if_not_exists"):
        declare(session, "stream_table", "totals", TOTALS, if_not_exists=True)
    create_stream(session, "item")
    Group.create(session)
    LiveQuery(session, "SELECT id FROM item ORDER BY id LIMIT 1")
    declare(session, "property_graph", GRAPH.format("id"))
    session.execute("GRANT ALL ON item, trickle_streams.s TO PUBLIC")
    stranger = new_user()
    for call in [
        ("stream_table", "totals", TOTALS),
        ("stream", "s", "{item}"),
        ("group", "s", "g"),
        ("live_query", "q", "SELECT id FROM item ORDER BY id LIMIT 1", ["id"]),
        ("property_graph", GRAPH.format("id")),
    ]:
        with raises("42501"):
            declare(stranger, *call)


def test_a_stream_and_its_group_keep_their_backlog(session):
    session.execute(f"{ITEMS}; CREATE TABLE tag (id int PRIMARY KEY)")
    declare(session, "stream", "s", "{item}", {"resume_window": "2h"})
    group = Group.create(session, tables=["item"], on_schema_change="fail")
    session.execute("INSERT INTO item VALUES (10)")
    declare(session, "stream", "s", "{item, tag}")
    declare(session, "group", "s", "g", "LATEST", {"tables": ["item"], "columns": {"item": ["kind"]}})
    assert_does_nothing(session, "stream", "s", "{tag, public.item}", {"resume_window": None})
    assert_does_nothing(session, "group", "s", "g", options={"columns": {"item": ["kind"]}, "tables": ["item"]})
    (change,) = group.take()
    assert change.new == {"id": 10, "kind": 0}
    session.execute("ALTER TABLE item ALTER kind TYPE bigint")
    assert brief(group.take()) == ["SCHEMA."]


def test_a_transformation_goes_on_with_another_handler(session):
    session.execute(f"{ITEMS}; CREATE TABLE seen (handler text, id int)")
    for name in ("first", "second"):
        session.execute(
            f"""CREATE FUNCTION {name}(changes jsonb) RETURNS void LANGUAGE sql AS $$
            INSERT INTO seen SELECT '{name}', (c #>> '{{new,id}}')::int FROM jsonb_array_elements(changes) c $$"""
        )
    create_stream(session, "item")
    create_stream(session, "item", name="other")
    declare(session, "transformation", "t", "s", "first(jsonb)")
    assert_does_nothing(session, "transformation", "t", "s", "public.first(jsonb)")
    session.execute("SELECT trickle.alter_transformation('t', 'PAUSED'); INSERT INTO item VALUES (10)")
    declare(session, "transformation", "t", "s", "second(jsonb)")
    session.execute("SELECT trickle.alter_transformation('t', 'ACTIVE')")
    assert until(lambda: session.rows("TABLE seen")) == [("second", 10)]
    with raises("0A000", "another stream"):
        declare(session, "transformation", "t", "other", "second(jsonb)")


def test_a_sync_is_rebuilt_only_for_another_mapping(session, sync):
    declare(session, "sync", "out", "s", "far", {"max_rows": 7, "tables": ["item"]})
    sync.catch_up()
    reseeds = sync.reseeds()
    with session.transaction():
        declare(session, "sync", "out", "s", "far", {"tables": ["public.item"], "max_rows": "7"})
        assert session.value("SELECT pg_current_xact_id_if_assigned()") is None
    declare(session, "sync", "out", "s", "far", {"tables": ["item"]})
    session.execute(CHANGES)
    sync.catch_up()
    assert sync.reseeds() == reseeds and "max_rows" not in sync.shown("jsonb_strip_nulls(options)")
    declare(session, "sync", "out", "s", "far", {"columns": ["kind"]})
    sync.catch_up("SELECT id, kind FROM item")


def test_a_live_query_keeps_its_grants_and_subscribers(session, new_user):
    session.execute(f"{TICKETS}; GRANT SELECT ON ticket TO PUBLIC")
    query = LiveQuery(session, NEWEST, timeout="5s").grant()
    mine = query.follow(1, session=new_user())
    respelled = NEWEST.replace("FROM ticket", "from public.ticket t")
    assert_does_nothing(session, "live_query", "q", respelled, ["id"], {"timeout": "5000ms"})
    query.query = NEWEST.replace("rank, title", "rank, note, tenant")
    declare(session, "live_query", "q", query.query, ["id"])
    assert mine.kinds("20s") == ["RESET"]
    assert mine.after("UPDATE ticket SET note = 'seen' WHERE id = 16") == ["UPDATE"]
    session.execute("CREATE VIEW first_tenant AS SELECT * FROM trickle_live.q(1)")
    with raises("2BP01"):
        declare(session, "live_query", "q", NEWEST, ["id"])


def test_a_graph_keeps_its_grants(session, new_user):
    session.execute(ITEMS)
    declare(session, "property_graph", GRAPH.format("id"))
    session.execute("GRANT SELECT ON item, chain TO PUBLIC")
    assert_does_nothing(session, "property_graph", GRAPH.format("ID AS id").replace("chain", "public.chain"))
    declare(session, "property_graph", GRAPH.format("id, amount"))
    reader = new_user()
    sql = reader.value("SELECT trickle.graph_sql('SELECT * FROM GRAPH_TABLE (chain MATCH (a) COLUMNS (a.amount))')")
    assert len(reader.rows(sql)) == 9
