"""DDL on stream tables and on what they depend on, and the refreshes that follow it."""


import psycopg
import pytest

from support.checks import alter_unseen, triggers_off
from support.waiting import until

QUERY = "SELECT id, x, price FROM t"


@pytest.fixture(autouse=True)
def tables(session):
    session.execute("CREATE TABLE t (id int PRIMARY KEY, x int, price numeric)")
    session.execute("INSERT INTO t VALUES (1, 10, 1.25), (2, 20, 2.5), (3, 30, 3.75)")
    session.create_stream_table("s", QUERY)


@pytest.fixture
def messages(session):
    received = []
    session.add_notice_handler(lambda notice: received.append(f"{notice.severity}: {notice.message_primary}"))
    return received


def assert_follows(session, query=QUERY):
    assert session.contents("TABLE s") == session.contents(query)
    counted = session.value("SELECT row_count FROM trickle.arrangements WHERE relation = 's'::regclass")
    assert counted == session.value("SELECT count(*) FROM s")


def test_a_key_can_be_reordered(session):
    for key in ("id, x", "x, id"):
        session.execute("SELECT trickle.alter_stream_table('s', key => %s)", (f"{{{key}}}",))
        keys = session.rows(
            "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 's'::regclass AND contype = 'p'"
        )
        assert keys == [(f"PRIMARY KEY ({key})",)]


@pytest.mark.parametrize(
    "change, action",
    [
        ("ALTER x TYPE int USING x + 1", "FULL"),
        ("ALTER price TYPE numeric(5, 0)", "REINITIALIZE"),
        ("DROP price, ADD price numeric", "REINITIALIZE"),
        ("RENAME x TO y", "NO_DATA"),
    ],
)
def test_rows_changed_by_ddl_are_put_back(session, change, action):
    alter_unseen(session, f"ALTER TABLE s {change}")
    assert session.refresh("s") == action
    assert_follows(session)
    assert session.refresh("s") == "NO_DATA"


def test_columns_that_changed_places_need_a_repair(session):
    session.create_stream_table("pair", "SELECT id, x FROM t")
    alter_unseen(session, "ALTER TABLE pair DROP id, ADD id int")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        session.refresh("pair")
    session.execute("SELECT trickle.repair_stream_table('pair')")
    assert session.contents("SELECT id, x FROM pair") == session.contents("SELECT id, x FROM t")


def test_a_snapshot_older_than_a_rewrite_of_the_table_is_refused(database, session):
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    alter_unseen(database.connect(), "ALTER TABLE s ALTER x TYPE int USING x + 1")
    with pytest.raises(psycopg.errors.SerializationFailure):
        session.refresh("s")


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE s SET UNLOGGED",
        "CREATE TABLE parent (id int); ALTER TABLE s INHERIT parent",
        "CREATE TABLE parent (LIKE s) PARTITION BY LIST (id); ALTER TABLE parent ATTACH PARTITION s DEFAULT",
        "CREATE TABLE child () INHERITS (s)",
        "CREATE TEMPORARY TABLE child () INHERITS (s)",
        "CREATE SCHEMA other CREATE TABLE child () INHERITS (public.s)",
        "CREATE TABLE child (LIKE s); ALTER TABLE child INHERIT s",
        "CREATE FOREIGN DATA WRAPPER w; CREATE SERVER v FOREIGN DATA WRAPPER w;"
        "CREATE FOREIGN TABLE child () INHERITS (s) SERVER v",
    ],
)
def test_ddl_that_would_let_rows_change_unseen_is_refused(session, statement):
    with pytest.raises(psycopg.errors.WrongObjectType, match='stream table "s"') as raised:
        session.execute(statement)
    assert raised.value.diag.message_hint
    session.execute("DROP TABLE s; CREATE TABLE s (id int)")
    session.execute(statement)


def index_on_function_that_calls_another(session):
    session.execute("CREATE FUNCTION twice(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1 * 2")
    session.execute("CREATE FUNCTION f(int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN twice($1); END'")
    session.execute("TRUNCATE t")
    session.refresh("s")
    session.execute("CREATE INDEX by_f ON s (f(x))")


@pytest.mark.every_turn
def test_analyze_does_not_fail_a_refresh(cluster, session, messages):
    index_on_function_that_calls_another(session)
    session.execute("INSERT INTO t SELECT i, i FROM generate_series(1, 2000) i")
    session.refresh("s")
    assert_follows(session)
    # From 17 on, ANALYZE itself sets the search path aside.
    if cluster.version >= 17:
        assert [message.split(":")[0] for message in messages] == ["WARNING"]
    else:
        assert messages == []
        assert session.value("SELECT count(*) FROM pg_stats WHERE tablename = 'by_f'") == 1


def test_a_scheduled_table_with_nothing_to_do_shows_its_upstreams_moment(session):
    session.create_stream_table("b", "SELECT id, x FROM s", "0s")
    session.create_stream_table("c0", "SELECT id, x > 0 AS is_set FROM s", "0s")
    session.create_stream_table("c", "SELECT id, is_set FROM c0", "0s")
    session.create_stream_table("d", "SELECT id, x, is_set FROM b JOIN c USING (id)", "0s")
    with session.transaction():
        session.execute("UPDATE t SET x = 100")
        session.refresh("s")
        session.execute("UPDATE t SET x = 200")
    until(lambda: session.value("SELECT min(x) FROM d") == 100)


def test_a_refill_leaves_unchanged_rows_alone(session):
    session.execute("CREATE TABLE note (id int REFERENCES s ON DELETE CASCADE); INSERT INTO note VALUES (1), (2), (3)")
    session.execute("SELECT trickle.repair_stream_table('s')")
    assert_follows(session)
    query = "SELECT id, x + id / 2 AS x, price FROM t WHERE id < 3"
    session.execute("SELECT trickle.alter_stream_table('s', query => %s)", (query,))
    assert_follows(session, query)
    assert session.rows("SELECT id FROM note ORDER BY id") == [(1,), (2,)]


def test_a_refill_replaces_rows_that_the_index_cannot_find(session):
    unready = "UPDATE pg_index SET indisready = %s WHERE indrelid = 's'::regclass"
    session.execute(unready, (False,))
    session.execute(f"{triggers_off('s')}; INSERT INTO s VALUES (4, 4, 4)")
    session.execute(unready, (True,))
    session.execute("SELECT trickle.repair_stream_table('s')")
    assert_follows(session)


def test_a_differential_table_warns_when_it_comes_to_need_recomputing(session, messages):
    session.execute("CREATE VIEW v AS SELECT id FROM t")
    session.create_stream_table("over_view", "SELECT id FROM v")
    session.execute("CREATE OR REPLACE VIEW v AS SELECT id FROM t WHERE random() < 2")
    session.refresh("over_view")
    session.refresh("over_view")
    assert len(messages) == 1 and messages[0].startswith('WARNING: stream table "over_view" now needs FULL')


def test_a_new_query_says_which_columns_it_drops(session, messages):
    session.execute("SELECT trickle.alter_stream_table('s', query => 'SELECT id, price FROM t')")
    assert messages == ['NOTICE: dropping column "x" of stream table "s"']
