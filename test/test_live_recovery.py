"""Live queries through DDL, lost changes, restarts and copies."""

import pytest

from backups import PRIMARY, recovering, started
from conftest import LOGICAL
from crash.points import LIVE_POINTS
from support.checks import raises, set_capture, triggers_off, triggers_on
from support.graphs import SOCIAL, SOCIAL_GRAPH, graph_rows
from support.live import NEWEST, TICKETS, LiveQuery, live_worker
from support.replication import base_backup
from support.waiting import Pending, WaitPoint, impatient, until

RETITLE = "UPDATE ticket SET title = title || '+' WHERE id = 16"


@pytest.fixture
def mine(session):
    session.execute(TICKETS)
    return LiveQuery(session, NEWEST).follow(1)


def test_it_follows_renames_and_guards_what_it_uses(mine, session):
    for ddl in ["DROP TABLE ticket", "ALTER TABLE ticket DROP rank"]:
        with raises("2BP01", "trickle_live.q"):
            session.execute(ddl)
    session.execute(
        "ALTER TABLE ticket RENAME title TO subject; ALTER TABLE ticket RENAME TO issue; ALTER TABLE issue DROP note"
    )
    session.execute("UPDATE issue SET subject = 'renamed' WHERE id = 16")
    assert mine.kinds("10s") == ["UPDATE"] and mine.rows[0]["title"] == "renamed"
    session.execute("DROP TABLE issue CASCADE")
    assert session.rows("TABLE trickle_store.live_query") == session.rows("TABLE trickle_store.source") == []


def test_a_renamed_live_query_starts_afresh(mine, session):
    session.execute("ALTER FUNCTION trickle_live.q RENAME TO r")
    with raises("42704"):
        mine.kinds()
    mine.query.name = "r"
    assert mine.query.follow(1).after(RETITLE) == ["UPDATE"]
    until(lambda: session.rows("SELECT name FROM trickle_store.live_query") == [("r",)])


def test_writes_that_fire_no_trigger_are_found(mine, session):
    assert mine.after(f"{triggers_off('ticket')}; {RETITLE}; {triggers_on('ticket')}") == ["UPDATE"]
    assert mine.after(RETITLE) == ["UPDATE"]


def test_partitions_come_and_go(session):
    session.execute(
        """CREATE TABLE part (id int, tenant int, label text) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF part FOR VALUES FROM (0) TO (10); INSERT INTO part VALUES (1, 1, 'a');
        CREATE TABLE high (label text, tenant int, id int); INSERT INTO high VALUES ('b', 1, 11)"""
    )
    mine = LiveQuery(session, "SELECT id, label FROM part WHERE tenant = $1 ORDER BY id LIMIT 9").follow(1)
    assert mine.after("ALTER TABLE part ATTACH PARTITION high FOR VALUES FROM (10) TO (20)") == ["ADD"]
    assert mine.after("UPDATE part SET label = 'c'") == ["UPDATE"] * 2
    assert mine.after("INSERT INTO high VALUES ('d', 1, 12), ('e', 12, 13)") == ["ADD"]
    assert mine.after("DROP TABLE low") == ["REMOVE"]
    assert mine.after("ALTER TABLE part DETACH PARTITION high") == ["REMOVE"] * 2
    until(lambda: mine.query.shown("cardinality(tables)") == 0)


def test_a_replaced_view_brings_its_new_tables(session):
    session.execute("CREATE TABLE a AS SELECT 1 AS id; CREATE TABLE b AS SELECT 2 AS id; CREATE VIEW v AS TABLE a")
    mine = LiveQuery(session, "TABLE v ORDER BY id LIMIT 9").follow()
    assert mine.after("CREATE OR REPLACE VIEW v AS TABLE b") == ["RESET"]
    assert mine.after("INSERT INTO b VALUES (3)") == ["ADD"]
    until(lambda: mine.query.shown("tables::text") == "{b}")


@pytest.mark.slow
def test_it_is_polled_while_a_writer_keeps_capture_out(session, other):
    session.execute("CREATE TABLE a (id int); CREATE TABLE b (id int); CREATE VIEW v AS TABLE a")
    query = LiveQuery(session, "TABLE v ORDER BY id LIMIT 9")
    with other.transaction():
        other.execute("INSERT INTO b VALUES (1)")
        session.execute("CREATE OR REPLACE VIEW v AS TABLE b")
        mine = query.follow()
        assert "capture" in until(lambda: query.shown("polled_for"))
        assert mine.after("INSERT INTO b VALUES (2)") == ["ADD"]
    until(lambda: query.shown("polled_for IS NULL AND last_error IS NULL"))
    mine.catch_up()


def test_a_locked_table_holds_up_only_its_own_queries(mine, session, other):
    session.execute("CREATE TABLE free (id int)")
    another = LiveQuery(session, "TABLE free ORDER BY id LIMIT 9", name="another").follow()
    with other.transaction():
        other.execute(f"LOCK ticket; {RETITLE}")
        assert another.after("INSERT INTO free VALUES (1)") == ["ADD"]
    assert mine.kinds() == ["UPDATE"]


def test_lost_changes_cost_a_requery_and_no_row(mine, session):
    buffer = session.value("SELECT active_segment::regclass::text FROM trickle_store.source")
    with session.transaction():
        session.execute(f"{RETITLE}; TRUNCATE {buffer}")
    mine.catch_up()
    until(lambda: mine.after(RETITLE) and mine.query.requeries()["change"] > 0)


def test_wal_capture(new_cluster):
    with new_cluster(LOGICAL).scratch_database() as database:
        (session := database.connect()).execute(TICKETS)
        query = LiveQuery(session, NEWEST)
        mine = query.follow(1)
        set_capture(session, "WAL", "ticket")
        assert mine.after(RETITLE) == ["UPDATE"] and mine.after("DELETE FROM ticket WHERE id = 16") == ["REMOVE", "ADD"]
        assert query.requeries()["change"] == 2


def test_nothing_is_written_while_nothing_changes(mine, session):
    mine.after(RETITLE)
    until(lambda: session.value("SELECT retained_changes FROM trickle.sources") == 0)
    tables = (
        "SELECT array_agg(xmin::text) FROM (SELECT xmin FROM trickle_store.live_query UNION ALL SELECT xmin "
        "FROM trickle_store.consumer_cursor) t"
    )
    versions = session.value(tables)
    assert mine.kinds("1s") == [] and session.value(tables) == versions


def test_a_worker_that_is_ended_comes_back(mine, session):
    session.execute("SELECT pg_terminate_backend(%s, 10000)", (live_worker(session),))
    assert mine.after(RETITLE) == ["UPDATE"]


def move_to(subscription, database):
    subscription.session = subscription.query.session = database.connect()


@pytest.mark.parametrize("point", LIVE_POINTS)
def test_a_crash_loses_no_change(new_cluster, point):
    cluster = new_cluster()
    database = cluster.create_database()
    (session := database.connect()).execute(TICKETS)
    mine = LiveQuery(session, NEWEST).follow(1)
    with WaitPoint(database, point) as stop:
        impatient(database).execute(RETITLE)
        Pending(database.connect(), "SELECT trickle.live_subscribe('q', '[2]')")
        until(stop.stopped)
        cluster.kill()
    cluster.start()
    move_to(mine, database)
    mine.catch_up()
    assert mine.after(RETITLE) == ["UPDATE"] and mine.rows[0]["title"] == "t16++"


def test_after_a_failover_a_token_from_a_lost_future_gives_a_reset(new_cluster, results):
    primary = new_cluster(PRIMARY)
    database = primary.create_database()
    (session := database.connect()).execute(TICKETS)
    query = LiveQuery(session, NEWEST)
    early, late = query.follow(1), query.follow(1)
    backup = base_backup(primary, "standby")
    late.after("DELETE FROM ticket WHERE id = 13")
    with started(recovering(backup, "standby", {}), results / "live_failover.log") as standby:
        for each in (early, late):
            move_to(each, standby.database(database.name))
        with raises("25006", "standby"):
            early.kinds()
        assert query.session.value("SELECT pg_promote()") and query.shown("subscriptions") == 2
        assert early.after(RETITLE) == ["UPDATE"] and late.kinds() == ["RESET"]
        late.check()


@pytest.mark.parametrize("part", ["--format=custom", "--schema-only"])
def test_live_queries_and_graphs_survive_a_dump(cluster, database, session, new_user, part):
    session.execute(f"{SOCIAL}; GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC")
    session.execute("SELECT trickle.create_property_graph(%s)", (SOCIAL_GRAPH,))
    edges = "SELECT * FROM GRAPH_TABLE (social MATCH (a)-[k IS knows]->(b) COLUMNS (k.id, a.age, b.name))"
    reader = new_user().value("SELECT current_user")
    query = LiveQuery(session, f"{edges} WHERE age > $1 ORDER BY id LIMIT $2", max_limit=9).grant(reader)
    old = query.follow(0, 3)
    shown = (
        "SELECT to_jsonb(g) || (SELECT to_jsonb(q) FROM (SELECT query, key, options, graph_elements "
        "FROM trickle.live_queries) q) FROM trickle.property_graphs g"
    )
    path = cluster.folder / f"{database.name}.dump"
    cluster.run("pg_dump", f"--dbname={database.dsn}", "--format=custom", part, f"--file={path}")
    with cluster.scratch_database(extension=False) as target:
        assert cluster.run("pg_restore", f"--dbname={target.dsn}", path).stderr == ""
        move_to(old, target)
        assert old.session.value(shown) == session.value(shown)
        assert part == "--schema-only" or graph_rows(old.session, edges) == graph_rows(session, edges)
        with raises("TK060"):
            old.kinds()
        may = "SELECT has_function_privilege(%s, function_name, 'EXECUTE') FROM trickle.live_queries"
        assert [old.session.value(may, (role,)) for role in (reader, "public")] == [True, False]
        mine = query.follow(0, 3)
        assert "ADD" in mine.after("INSERT INTO person VALUES (9, 'Io', 9); INSERT INTO knows VALUES (0, 9, 9)")
        until(lambda: mine.after("UPDATE person SET age = age + 1 WHERE id = 9") and query.requeries()["key"])


def test_without_the_worker_it_says_what_is_missing(new_cluster):
    session = new_cluster({"shared_preload_libraries": ""}).create_database().connect()
    with raises("55000", "shared_preload_libraries"):
        LiveQuery(session, "SELECT 1 AS id ORDER BY 1 LIMIT 1")


def test_a_renamed_enum_label_shows(session):
    session.execute("CREATE TYPE mood AS ENUM ('low'); CREATE TABLE t AS SELECT 1 AS id, 'low'::mood")
    mine = LiveQuery(session, "TABLE t ORDER BY id LIMIT 1").follow()
    assert mine.after("ALTER TYPE mood RENAME VALUE 'low' TO 'calm'") == ["RESET"]


def test_a_locked_index_delays_a_requery_and_fails_nothing(mine, session, other):
    session.execute("CREATE TABLE pick (id int)")
    joined = LiveQuery(
        session, "SELECT id, title FROM ticket JOIN pick USING (id) ORDER BY id LIMIT 5", name="j"
    ).follow()
    with other.transaction():
        other.execute("REINDEX TABLE ticket")
        session.execute("INSERT INTO pick VALUES (1)")
        assert joined.kinds() == []
    assert joined.kinds("10s") == ["ADD"]
