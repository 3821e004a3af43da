"""ALTER EXTENSION UPDATE from the latest release, and the restore of a dump that it has made."""

import shutil

import pytest

from conftest import LOGICAL, logged_cluster
from support import invariants
from support.checks import StreamTable, raises
from support.cluster import Installation
from support.destinations import KINDS, running
from support.live import LiveQuery
from support.outputs import Consumer, refresh_graph
from support.services import free_port
from support.shop import ROLES, Shop
from support.streams import Group, create_stream
from support.syncs import CHANGES, Sync, prepare
from support.waiting import until
from support.web import Web, access_token

pytestmark = [pytest.mark.slow, pytest.mark.every_turn]

UPDATE = "ALTER EXTENSION trickle UPDATE"

# All that the extension consists of, but for the private tables and views that it makes as it goes.
SCHEMA = """
    WITH member AS (
        SELECT classid, objid FROM pg_depend
        WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'trickle')
            AND pg_describe_object(classid, objid, 0) !~ '(buffer|arrangement|delta)_[0-9]'
    )
    SELECT pg_describe_object(classid, objid, 0), obj_description(objid, classid::regclass::name), concat(
        (SELECT ROW(CASE WHEN prokind <> 'a' THEN pg_get_functiondef(oid) END, proacl) FROM pg_proc WHERE oid = objid),
        (
            SELECT ROW(relkind, relacl, reloptions, relreplident, relrowsecurity, pg_get_viewdef(oid))
            FROM pg_class WHERE oid = objid
        ),
        ARRAY(SELECT ROW(polname, polcmd, pg_get_expr(polqual, objid)) FROM pg_policy WHERE polrelid = objid),
        (SELECT ROW(evtevent, evtfoid::regproc, evtenabled, evttags) FROM pg_event_trigger WHERE oid = objid),
        (SELECT nspacl FROM pg_namespace WHERE oid = objid),
        ARRAY(
            SELECT ROW(attname, format_type(atttypid, atttypmod), attnotnull, attstorage, pg_get_expr(adbin, adrelid))
            FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
            WHERE attrelid IN (objid, (SELECT typrelid FROM pg_type WHERE oid = objid)) AND attnum > 0
                AND NOT attisdropped
            ORDER BY attnum
        ),
        ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = objid ORDER BY 1),
        ARRAY(SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = objid ORDER BY 1),
        ARRAY(SELECT ROW(pg_get_triggerdef(oid), tgenabled) FROM pg_trigger WHERE tgrelid = objid ORDER BY tgname)
    )
    FROM member ORDER BY 1
"""
PENDING = "SELECT consumer, source, queued_transactions, queued_changes FROM trickle.subscriptions ORDER BY 1, 2"

SOCIETY = """
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE TABLE person (id int PRIMARY KEY, mood mood, team text, score numeric, seen timestamptz);
    CREATE TABLE knows (id int PRIMARY KEY, src int REFERENCES person, dst int REFERENCES person);
    INSERT INTO person VALUES (1, 'sad', 'red', 1.5, now());
    SELECT trickle.create_property_graph($$
        CREATE PROPERTY GRAPH social VERTEX TABLES (person)
        EDGE TABLES (knows SOURCE KEY (src) REFERENCES person DESTINATION KEY (dst) REFERENCES person)$$);
    CREATE TABLE handled (change_id text PRIMARY KEY, new jsonb);
    CREATE FUNCTION handle(changes jsonb) RETURNS void LANGUAGE sql
    AS 'INSERT INTO handled SELECT * FROM jsonb_populate_recordset(NULL::handled, changes)'
"""
MEETING = """
    INSERT INTO person SELECT max(id) + 1, 'glad', 'red', max(id) / 3.0, now() FROM person;
    UPDATE person SET score = score + 1;
    INSERT INTO knows SELECT max(id), max(id) - 1, max(id) FROM person
"""
# With those of the shop, they have every kind of stage and of accumulator.
STAGES = {
    "recent": "SELECT id FROM person WHERE seen > now() - interval '1 day'",
    "top": "SELECT id, score FROM person ORDER BY score DESC, id LIMIT 2",
    "spread": "SELECT mood, avg(score), stddev(score), min(score), count(DISTINCT team) FROM person GROUP BY mood",
    "listed": "SELECT team, array_agg(id ORDER BY id), bool_and(id > 1) FROM person GROUP BY team",
    "ranked": "SELECT id, rank() OVER (ORDER BY score), sum(score::float8) OVER (PARTITION BY team) FROM person",
    "middle": "SELECT team, percentile_disc(0.5) WITHIN GROUP (ORDER BY score), sum(id::float8) FROM person GROUP BY 1",
    "before": "SELECT id, (SELECT id FROM person WHERE id < p.id ORDER BY id DESC LIMIT 1) AS other FROM person p",
    "chain": "WITH RECURSIVE c (id) AS (SELECT 1 UNION SELECT p.id FROM c JOIN person p ON p.id = c.id + 1) TABLE c",
    "recomputed": "SELECT count(*) FROM person TABLESAMPLE BERNOULLI (100) REPEATABLE (1)",
    "pinned": "SELECT id FROM person WHERE team = current_setting('app.team')",
}
PAIRS = "SELECT * FROM GRAPH_TABLE (social MATCH (a)-[k]->{1,2}(b) COLUMNS (a.id AS who, b.id AS whom))"


@pytest.fixture
def cluster(results, request):
    with logged_cluster(LOGICAL, results / f"{request.node.name}.log", Installation.exported("TRICKLE_RELEASE")) as old:
        old.database().connect().execute(ROLES)
        yield old


@pytest.fixture
def database(cluster):
    return cluster.create_database()


def install_later_release(cluster):
    cluster.stop()
    cluster.installation = Installation.exported()
    cluster.start()


def dump(cluster, database, *options):
    """Without its comments and psql's commands, which differ each time."""
    lines = cluster.run("pg_dump", *options, database.dsn).stdout.splitlines()
    return [line for line in lines if not line.startswith(("--", "\\"))]


def test_fresh_updated_and_restored_databases_agree(cluster):
    cluster.restart({"trickle.enabled": "off"})
    updated = Shop(cluster.create_database("updated"))
    updated.write()
    cluster.run("pg_dump", "--format=custom", "--file=dump", updated.database.dsn)

    install_later_release(cluster)
    updated = updated.moved_to(updated.database)
    updated.write()
    updated.database.connect().execute(UPDATE)

    fresh = Shop(cluster.create_database("fresh"))
    fresh.write()
    fresh.write()

    database = cluster.create_database("restored", extension=False)
    cluster.run("pg_restore", "--exit-on-error", f"--dbname={database.dsn}", "dump")
    restored = updated.moved_to(database)
    restored.write()

    def seen_in(shop, query):
        return shop.database.connect().rows(query)

    assert seen_in(updated, SCHEMA) == seen_in(fresh, SCHEMA) == seen_in(restored, SCHEMA)
    assert dump(cluster, updated.database, "--schema-only") == dump(cluster, fresh.database, "--schema-only")
    assert seen_in(updated, PENDING) == seen_in(fresh, PENDING)
    assert any(transactions == 2 for _, _, transactions, _ in seen_in(fresh, PENDING))

    cluster.restart({"trickle.enabled": "on"})
    updated, fresh, restored = (shop.moved_to(shop.database) for shop in (updated, fresh, restored))
    # A dump has no changes, so what was pending comes with the rebuild.
    assert set(restored.catch_up().values()) <= {"REINITIALIZE", "NO_DATA"}
    # A window and a recursion have other stages now.
    assert updated.catch_up() == fresh.catch_up() | {"ranked": "REINITIALIZE", "bosses": "REINITIALIZE"}
    assert seen_in(updated, "SELECT sum(reseed_count) FROM trickle.subscriptions") == [(2,)]
    for name, table in fresh.tables.items():
        assert table.contents() == updated.tables[name].contents() == restored.tables[name].contents()
    for shop in (updated, restored):
        shop.check_it_follows()


@pytest.mark.parametrize("relay_schema", ["trickle_relay", 'My "relay"'])
def test_every_kind_of_object_goes_on_when_updated_and_when_restored(cluster, relay_schema):
    cluster.restart({"trickle.http_port": free_port(), "trickle.relay_schema": relay_schema})
    database = cluster.create_database()
    session = database.connect(options="-c app.team=red")
    session.execute(SOCIETY)
    tables = [StreamTable(session, name, query, refresh_mode="AUTO") for name, query in STAGES.items()]
    tables.append(
        StreamTable(session, "at_once", "SELECT src, count(*) FROM knows GROUP BY 1", refresh_mode="IMMEDIATE")
    )
    tables.append(StreamTable(session, "pairs", PAIRS))
    tables[-1].query = session.value("SELECT trickle.graph_sql(%s)", (PAIRS,))
    StreamTable(session, "external", "SELECT id, score, mood FROM person", orchestration_mode="EXTERNAL")
    session.execute("GRANT ALL ON person TO keeper; ALTER TABLE external OWNER TO keeper")
    refresh_graph(session, "external")
    consumer = Consumer(session, "external").resnapshot()
    create_stream(session, "person")
    group = Group.create(session, "SNAPSHOT")
    session.execute("SELECT trickle.create_transformation('t', 's', 'handle(jsonb)')")
    session.execute("SELECT trickle.alter_transformation('t', 'PAUSED')")
    live = LiveQuery(session, "SELECT id, score FROM person WHERE team = $1 ORDER BY id LIMIT 9").follow("red")
    token = access_token(session)
    session.execute(MEETING)
    refresh_graph(session, "external")
    session.execute(MEETING)
    until(lambda: group.shown("queued_transactions") >= 2)
    backlog = group.read_all()
    # The release writes them into their stream's definition up to a second late.
    until(lambda: session.value("SELECT jsonb_array_length(definition -> 'groups') FROM trickle_streams.s") == 2)
    cluster.run("pg_dump", "--format=custom", "--file=dump", database.dsn)

    def go_on_in(database):
        session = database.connect(options="-c app.team=red")
        for user in (*tables, consumer, group, live, live.query):
            user.session = session
        session.execute(MEETING)
        with database.connect() as without_the_setting:
            actions = {
                table.name: without_the_setting.value(
                    "SELECT action FROM trickle.refresh_stream_table(%s)", [table.name]
                )
                for table in tables
            }
        for table in tables:
            table.check()
        return session, actions

    install_later_release(cluster)
    database.connect().execute(UPDATE)
    session, actions = go_on_in(database)
    # These have other stages now.
    rebuilt = {name for name, action in actions.items() if action == "REINITIALIZE"}
    assert rebuilt == {"spread", "ranked", "middle", "before", "chain"}
    refresh_graph(session, "external")
    assert consumer.catch_up() == ["EXACT", "EXACT"]
    assert group.follow("person")[: len(backlog)] == backlog
    session.execute("SELECT trickle.alter_transformation('t', 'ACTIVE')")
    until(lambda: session.value("SELECT count(*) FROM handled") == 3 + 2 + 3 + 4)
    live.catch_up()
    invariants.check_stored_state(session)
    assert Web(cluster.settings["trickle.http_port"]).wait_until_listening().get("/metrics", token).status == 200
    assert session.value("SELECT sum(reseed_count) FROM trickle.subscriptions WHERE kind <> 'STREAM_TABLE'") == 0

    restored = cluster.create_database("restored", extension=False)
    cluster.run("pg_restore", "--exit-on-error", f"--dbname={restored.dsn}", "dump")
    session, _ = go_on_in(restored)
    group.reset("RESUME")
    group.follow("person")
    live.query.follow("red").check()
    assert session.rows("SELECT name FROM trickle.transformations") == [("t",)]


@pytest.mark.parametrize("kind", KINDS)
def test_sync_of_the_release_goes_on_when_updated_and_when_restored(cluster, database, session, kind):
    query = "SELECT id, amount, upper(note) AS note FROM item"
    with running(kind) as destination:
        sync = Sync(session, prepare(session, destination)).create(transform=query)
        sync.catch_up(query)
        # The release writes a sync into its stream's definition up to a second late.
        until(lambda: session.value("SELECT jsonb_array_length(definition -> 'groups') FROM trickle_streams.s"))
        cluster.run("pg_dump", "--format=custom", "--file=dump", database.dsn)
        sync.alter("PAUSED")
        until(lambda: not session.rows("SELECT FROM pg_stat_activity WHERE backend_type = 'trickle sync'"))
        session.execute(CHANGES)
        install_later_release(cluster)
        sync.session = database.connect()
        sync.session.execute(f"{UPDATE}; ALTER EXTENSION trickle_{kind} UPDATE")
        sync.alter("ACTIVE")
        sync.session.execute(CHANGES)
        sync.catch_up(query)
        assert sync.reseeds() == (0, None)
        sync.rebuild()
        sync.catch_up(query)

        restored = cluster.create_database("restored", extension=False)
        cluster.run("pg_restore", "--exit-on-error", f"--dbname={restored.dsn}", "dump")
        sync.session = restored.connect()
        sync.alter("ACTIVE")
        sync.catch_up(query)


def test_both_quarantines_of_the_release_can_be_replayed(cluster, database, session, far_cluster):
    sync = Sync(session, prepare(session, far_cluster)).create(on_error="quarantine")
    sync.catch_up()
    sync.destination.session.execute("ALTER TABLE item ADD CONSTRAINT small CHECK (id < 10)")
    session.execute(
        """CREATE TABLE handled (id int CONSTRAINT small CHECK (id < 10));
        CREATE FUNCTION handle(changes jsonb) RETURNS void LANGUAGE sql
        AS $$INSERT INTO handled SELECT jsonb_path_query(changes, '$[*].key.id')::int$$;
        SELECT trickle.create_transformation('t', 's', 'handle(jsonb)', '{"on_error": "quarantine"}')"""
    )
    session.execute("INSERT INTO item VALUES (10), (11)")
    listed = "SELECT name, change_id, error, changes, quarantined_at FROM trickle.quarantine ORDER BY 1, 2"
    until(lambda: [name for name, *_ in session.rows(listed)] == ["out", "out", "t"])
    before = session.rows(listed)

    install_later_release(cluster)
    session = sync.session = database.connect()
    session.execute(f"{UPDATE}; ALTER EXTENSION trickle_postgres UPDATE")
    assert session.rows(listed) == before
    sync.destination.session.execute("ALTER TABLE item DROP CONSTRAINT small")
    session.execute("ALTER TABLE handled DROP CONSTRAINT small")
    session.execute("SELECT trickle.resolve_poison(name, change_id, 'REPLAY') FROM trickle.quarantine")
    until(lambda: not session.rows(listed))
    assert session.rows("TABLE handled ORDER BY id") == [(10,), (11,)]
    sync.catch_up()
    invariants.check_stored_state(session)


def test_functions_that_are_made_anew_keep_their_grants(cluster, database, session):
    session.execute(
        """CREATE ROLE deploy; REVOKE ALL ON FUNCTION trickle.create_stream_table, trickle.drop_stream FROM PUBLIC;
        GRANT EXECUTE ON FUNCTION trickle.create_stream_table TO deploy WITH GRANT OPTION"""
    )
    grants = "SELECT proname, proacl::text FROM pg_proc WHERE proname IN ('create_stream_table', 'drop_stream')"
    before = sorted(session.rows(grants))
    install_later_release(cluster)
    database.connect().execute(UPDATE)
    assert sorted(database.connect().rows(grants)) == before
    assert len([line for line in dump(cluster, database) if " ON FUNCTION trickle." in line]) == 3


def test_a_token_of_the_release_ends_with_its_makers_login(cluster, database, session):
    cluster.restart({"trickle.http_port": free_port()})
    tokens = {}
    for name in ("stays", "dropped", "leaves"):
        database.connect().execute(f"CREATE ROLE {name} LOGIN IN ROLE trickle_viewer")
        with database.connect(user=name, options="-c role=trickle_viewer") as maker:
            tokens[name] = access_token(maker)
    database.connect().execute("DROP ROLE dropped")
    install_later_release(cluster)
    database.connect().execute(f"{UPDATE}; REVOKE trickle_viewer FROM leaves")
    web = Web(cluster.settings["trickle.http_port"]).wait_until_listening()
    assert [web.get("/metrics", token).status for token in tokens.values()] == [200, 401, 401]


def test_writers_go_on_under_another_library_and_nothing_is_lost(cluster, database, session, far_cluster, method):
    prepare(session, far_cluster)
    session.execute("CREATE TABLE tag (name text)")
    session.execute("SELECT trickle.set_capture('item', %s)", (method,))
    timed = StreamTable(session, "timed", "SELECT kind, sum(amount) FROM item GROUP BY 1", schedule="0s")
    at_once = StreamTable(session, "at_once", "SELECT count(*) FROM tag", refresh_mode="IMMEDIATE")
    StreamTable(session, "external", "SELECT amount FROM item", orchestration_mode="EXTERNAL")
    consumer, group = Consumer(session, "external").resnapshot(), Group.create(session, "SNAPSHOT")
    group.follow("item")
    sync = Sync(session, far_cluster).create()
    sync.catch_up()
    live = LiveQuery(session, "SELECT id, amount FROM item WHERE kind = $1 ORDER BY id LIMIT 9").follow(1)

    install_later_release(cluster)
    session, warnings = database.connect(), []
    for user in (timed, at_once, consumer, group, sync, live, live.query):
        user.session = session
    session.add_notice_handler(lambda notice: warnings.append(notice.sqlstate))
    session.execute("INSERT INTO item VALUES (10, 1); UPDATE item SET amount = 7 WHERE id < 5")
    session.execute("DELETE FROM item WHERE id = 7; INSERT INTO tag VALUES ('new')")
    with session.cursor().copy("COPY tag FROM STDIN") as copy:
        copy.write("copied\n")
    session.execute("CREATE TEMP TABLE own (a int); ALTER TABLE own ADD b int; DROP TABLE own")
    session.execute("REINDEX TABLE external")
    assert warnings == ["TK006"]
    until(lambda: b"the loaded trickle library is version" in cluster.log.read_bytes())
    for statement in (
        timed.refresh_statement,
        "SELECT * FROM trickle.health()",
        "TABLE trickle.stream_tables",
        "ALTER TABLE item ALTER note TYPE text USING 'unseen'",
        "DROP TABLE timed",
    ):
        with raises("TK006", "ALTER EXTENSION trickle UPDATE"):
            session.execute(statement)
    assert not timed.is_current() and not at_once.is_current()

    database.connect().execute(UPDATE)
    session.execute("INSERT INTO tag VALUES ('later')")
    at_once.check()
    timed.catch_up()
    refresh_graph(session, "external")
    assert consumer.catch_up() == ["EXACT"]
    assert "SNAPSHOT" not in {row.op for row in group.follow("item")}
    sync.catch_up()
    live.catch_up()
    assert session.value("SELECT sum(reseed_count) FROM trickle.subscriptions") == 0


def test_families_and_rules_stay_as_they_are_meanwhile(cluster, database, session, totals):
    session.execute("CREATE TABLE visit (day int PRIMARY KEY) PARTITION BY RANGE (day)")
    session.execute("CREATE TABLE early PARTITION OF visit FOR VALUES FROM (0) TO (10)")
    session.execute("CREATE FOREIGN DATA WRAPPER none; CREATE SERVER none FOREIGN DATA WRAPPER none")
    session.execute("CREATE FOREIGN TABLE far () INHERITS (item) SERVER none; ALTER TABLE far NO INHERIT item")
    visits = StreamTable(session, "visits", "SELECT count(*) FROM visit")

    install_later_release(cluster)
    visits.session = session = database.connect()
    for statement in (
        "CREATE TABLE late PARTITION OF visit DEFAULT",
        "CREATE SCHEMA more CREATE TABLE late PARTITION OF public.visit DEFAULT",
        "CREATE TABLE child () INHERITS (totals)",
        "ALTER TABLE visit DETACH PARTITION early CONCURRENTLY",
        "ALTER RULE trickle_query ON totals RENAME TO other",
        "ALTER VIEW totals RENAME COLUMN total TO other",
        "ALTER MATERIALIZED VIEW totals RENAME COLUMN total TO other",
        "ALTER FOREIGN TABLE far INHERIT item",
    ):
        with raises("TK006"):
            session.execute(statement)
    session.execute("CREATE TABLE own (LIKE visit) PARTITION BY LIST (day); CREATE TABLE part PARTITION OF own DEFAULT")
    session.execute("ALTER TABLE own DETACH PARTITION part; ALTER TABLE IF EXISTS absent DETACH PARTITION part")
    session.execute("INSERT INTO visit VALUES (1)")
    session.execute(UPDATE)
    visits.follow()


def test_a_first_partition_that_comes_meanwhile_is_not_missed(cluster, database, session):
    session.execute("CREATE TABLE visit (day int PRIMARY KEY) PARTITION BY RANGE (day)")
    visits = StreamTable(session, "visits", "SELECT count(*) FROM visit")
    create_stream(session, "visit")
    group = Group.create(session, on_schema_change="dynamic")

    install_later_release(cluster)
    visits.session = group.session = session = database.connect()
    session.execute("CREATE TABLE late PARTITION OF visit DEFAULT; INSERT INTO visit VALUES (1), (20)")
    session.execute(UPDATE)
    visits.refresh()
    visits.check()
    until(lambda: any(row.op == "SCHEMA" and row.new["rows_changed"] for row in group.read_all()))


def test_an_update_is_refused_until_its_library_is_loaded(cluster, session, totals):
    later = Installation.exported().sharedir / "extension"
    own = cluster.installation.sharedir / "extension"
    control = (own / "trickle.control").read_text()
    try:
        for file in later.glob("trickle[.-]*"):
            shutil.copy(file, own)
        with raises("TK006", "Restart the server"):
            session.execute(UPDATE)
    finally:
        (own / "trickle.control").write_text(control)
    session.execute("DELETE FROM item WHERE id = 1")
    totals.follow()


def test_the_extension_can_be_dropped_under_another_library(cluster, database, totals):
    install_later_release(cluster)
    session = database.connect()
    session.execute("DROP EXTENSION trickle CASCADE; DELETE FROM item")
    assert session.rows("SELECT tgname FROM pg_trigger WHERE tgrelid = 'item'::regclass") == []
