"""Every feature through PgBouncer in transaction mode, and set up inside one transaction."""

import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import ITEMS, TOTALS, StreamTable, capture_of, inventory, raises, set_capture, settings_of
from support.live import LiveQuery
from support.outputs import Consumer, refresh_graph
from support.services import PgBouncer
from support.streams import Group, create_stream
from support.syncs import CHANGES, Sync, create_server
from support.waiting import until

TRANSFORMATION = """
    CREATE TABLE seen (op text);
    CREATE FUNCTION note(changes jsonb) RETURNS void LANGUAGE sql
        AS $$ INSERT INTO seen SELECT change ->> 'op' FROM jsonb_array_elements(changes) change $$;
    SELECT trickle.create_transformation('note', 's', 'note(jsonb)')
"""
GRAPH = """CREATE PROPERTY GRAPH chain VERTEX TABLES (item)
    EDGE TABLES (item AS link SOURCE KEY (id) REFERENCES item (id) DESTINATION KEY (kind) REFERENCES item (id))"""
ADVISORY_LOCKS = """SELECT pid FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND datname = current_database() AND backend_type = 'client backend'"""
LINKS = "SELECT * FROM GRAPH_TABLE (chain MATCH (a)-[]->(b) COLUMNS (a.id, b.amount))"


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster(LOGICAL, results / "migration_tools.log") as cluster:
        yield cluster


@pytest.fixture
def database(cluster):
    with cluster.scratch_database(extension=False) as empty:
        yield empty


class Everything:
    """One of each thing that a migration can make, with writes between them."""

    def __init__(self, session, destination):
        self.session = session
        destination.wipe()
        session.execute(f"CREATE EXTENSION trickle; {ITEMS}; CREATE MATERIALIZED VIEW converted AS {TOTALS}")
        session.execute("SELECT trickle.convert_materialized_view('converted', '0s')")
        session.execute(CHANGES)
        session.execute("CREATE TABLE tag (name text)")
        self.at_once = StreamTable(session, "at_once", "SELECT count(*) FROM tag", refresh_mode="IMMEDIATE")
        self.chained = StreamTable(session, "chained", "SELECT sum(items) FROM converted", schedule="0s")
        self.later = StreamTable(session, "later", "SELECT id FROM item", schedule="0s", initialize=False)
        session.execute("ALTER TABLE item ADD extra int DEFAULT 1; ALTER TABLE item ALTER amount TYPE bigint")
        self.chained.alter(query="SELECT sum(total) FROM converted")
        session.execute("CREATE INDEX ON converted (total)")
        StreamTable(session, "external", TOTALS, orchestration_mode="EXTERNAL")
        self.consumer = Consumer(session, "external").resnapshot()
        session.execute("SELECT trickle.create_property_graph(%s)", (GRAPH,))
        self.links = StreamTable(session, "links", LINKS, schedule="0s")
        self.links.query = session.value("SELECT trickle.graph_sql(%s)", (LINKS,))
        create_stream(session, "item")
        session.execute(CHANGES)
        self.group = Group.create(session, "SNAPSHOT")
        session.execute(TRANSFORMATION)
        create_server(session, "postgres", destination.options())
        self.sync = Sync(session, destination).create()
        self.live = LiveQuery(session, "SELECT id, amount FROM item WHERE kind = $1 ORDER BY id LIMIT 9").follow(1)
        self.token = session.value("SELECT trickle.create_access_token(current_user::regrole)")
        session.execute(CHANGES)

    def check_it_follows(self):
        session = self.session
        session.execute(f"{CHANGES}; INSERT INTO tag VALUES ('new')")
        self.at_once.check()
        for table in (self.chained, self.later, self.links):
            assert session.value("SELECT trickle.wait_until_fresh(%s)", (table.name,))
            table.check()
        assert session.contents("TABLE converted") == session.contents(TOTALS)
        refresh_graph(session, "external")
        assert self.consumer.catch_up() == ["EXACT"]
        assert self.group.call("wait_for_stream")
        self.group.follow("item", max_rows=3)
        self.sync.catch_up()
        assert self.sync.reconcile() == []
        self.live.catch_up()
        until(lambda: session.rows("TABLE seen"))
        until(lambda: session.rows("SELECT * FROM trickle.health() WHERE severity <> 'OK'") == [])

    def drop(self):
        self.session.execute("SELECT trickle.revoke_access_token(%s)", (self.token,))
        self.session.execute(
            """SELECT trickle.drop_live_query('q'), trickle.drop_sync('out'), trickle.drop_transformation('note'),
                trickle.drop_group('s', 'g'), trickle.drop_stream('s'), trickle.drop_stream_table('links'),
                trickle.drop_property_graph('chain'), trickle.drop_stream_table('external', cascade => true);
            DROP TABLE item, tag CASCADE"""
        )


@pytest.mark.slow
@pytest.mark.parametrize("lifetime", [0, 3600], ids=["new backends", "shared backends"])
def test_through_pgbouncer(cluster, database, far_cluster, lifetime):
    with PgBouncer(cluster, f"server_lifetime = {lifetime}") as pooler:
        pooled = pooler.pool(database)
        session = pooled.connect()
        with pooled.connect() as other, other.transaction():
            other.execute("SELECT 1")
            session.execute("SELECT 1")
        assert len({session.value("SELECT pg_backend_pid()") for _ in range(4)}) > 1
        before = settings_of(session)
        everything = Everything(session, far_cluster)
        everything.check_it_follows()
        set_capture(session, "WAL")
        everything.check_it_follows()
        everything.drop()
        assert session.rows(ADVISORY_LOCKS) == []
        for _ in range(4):
            assert settings_of(session) == before
        pooled.close()


@pytest.mark.slow
def test_in_one_transaction(session, far_cluster):
    with session.transaction(force_rollback=True):
        Everything(session, far_cluster)
    assert session.rows("SELECT nspname FROM pg_namespace WHERE nspname LIKE 'trickle%'") == []

    with session.transaction():
        everything = Everything(session, far_cluster)
        set_capture(session, "WAL")
    until(lambda: capture_of(session) == "WAL")
    everything.check_it_follows()

    before = inventory(session)
    with session.transaction(force_rollback=True):
        everything.drop()
    assert inventory(session)["pg_trigger"] == before["pg_trigger"]
    everything.check_it_follows()
    with session.transaction():
        everything.drop()
    assert session.rows("TABLE trickle.subscriptions") == []


def test_waiting_for_a_table_that_is_not_committed_fails_at_once(session):
    session.execute("CREATE EXTENSION trickle; BEGIN")
    StreamTable.totals(session, schedule="0s", initialize=False)
    with raises("55000"):
        session.execute("SELECT trickle.wait_until_fresh('totals', '1min')")


@pytest.mark.parametrize("messages", [["BEGIN", "{}", "COMMIT"], ["BEGIN; {}; COMMIT"], ["{}"]], ids=" / ".join)
def test_a_schema_loaded_in_one_transaction_is_followed_while_its_session_lasts(cluster, session, messages):
    with cluster.scratch_database() as original:
        totals = StreamTable.totals(original.connect(), schedule="0s")
        dump = cluster.run("pg_dump", "--schema-only", original.dsn).stdout
    for message in messages:
        session.execute(message.format("\n".join(line for line in dump.splitlines() if not line.startswith("\\"))))
    session.execute("RESET ALL; INSERT INTO item VALUES (1)")
    totals.session = session
    totals.catch_up()
