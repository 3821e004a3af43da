"""What roles that pass over grants, and tools that copy tables, can do to the extension's own tables: nothing."""

import psycopg
import pytest

from conftest import LOGICAL
from support.checks import StreamTable, buffer_of, raises, set_capture
from support.live import LiveQuery
from support.streams import Group, create_stream
from support.waiting import until

OWN = """
    SELECT oid::regclass::text FROM pg_class
    WHERE relnamespace::regnamespace::text ~ '^trickle(_store|_relay)?$' AND relkind = ANY (%s::"char"[])
"""


@pytest.fixture
def member_of(session, new_user):
    def connect(role):
        user = new_user()
        session.execute(f"GRANT {role} TO {user.value('SELECT current_user')}")
        return user

    return connect


@pytest.fixture
def secrets(session):
    """Rows that row security hides from everyone, in every place where the extension keeps rows."""
    session.execute(
        "CREATE TABLE secret (id text PRIMARY KEY, filler text); ALTER TABLE secret ENABLE ROW LEVEL SECURITY"
    )
    filler = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 900) n)"
    session.execute(f"INSERT INTO secret VALUES ('SSN-1', {filler})")
    StreamTable(session, "ranked", "SELECT id, rank() OVER (ORDER BY id) FROM secret")
    session.execute("ALTER TABLE ranked ENABLE ROW LEVEL SECURITY")
    create_stream(session, "secret")
    Group.create(session, "SNAPSHOT")
    LiveQuery(session, "SELECT * FROM secret ORDER BY id LIMIT 5").follow()
    session.execute("CREATE FUNCTION fail(jsonb) RETURNS void LANGUAGE plpgsql AS $$ BEGIN RAISE '%', $1; END $$")
    session.execute("""SELECT trickle.create_transformation('t', 's', 'fail(jsonb)', '{"start": "SNAPSHOT"}')""")
    session.execute(f"INSERT INTO secret VALUES ('SSN-2', {filler})")
    session.execute("SELECT trickle.create_access_token('trickle_viewer')")
    until(lambda: session.value("SELECT status FROM trickle.transformations") == "PAUSED")


def test_pg_read_all_data_finds_nothing_that_row_security_hides(cluster, database, session, secrets, member_of):
    analyst = member_of("pg_read_all_data")
    for (table,) in session.rows(OWN, ("{r}",)):
        assert analyst.value(f"SELECT count(*) FROM {table}") == 0, table
    for (view,) in session.rows(OWN, ("{v}",)):
        assert analyst.value(f"SELECT count(*) FROM {view} v WHERE v::text ~ 'SSN-'") == 0, view
    toast = f"SELECT reltoastrelid::regclass::text FROM pg_class WHERE oid = '{buffer_of(session, 'secret')}'::regclass"
    with raises("42501"):
        analyst.execute(f"TABLE {session.value(toast)}")
    for call in ("create_group('s', 'mine')", "acquire_lease('s', 'g', 'me')"):
        with raises("42501"):
            analyst.execute(f"SELECT trickle.{call}")

    role = analyst.value("SELECT current_user")
    dump = cluster.run("pg_dump", f"--role={role}", "--enable-row-security", database.dsn).stdout
    assert "trickle_query" in dump and "SSN-" not in dump and "trickle_store" not in dump


@pytest.mark.slow
def test_pg_write_all_data_changes_nothing(session, secrets, member_of):
    loader = member_of("pg_write_all_data")
    for (relation,) in session.rows(OWN, ("{r,v}",)):
        column = session.value(
            "SELECT quote_ident(attname) FROM pg_attribute WHERE attrelid = %s::regclass AND attnum = 1", (relation,)
        )
        for statement in (
            f"DELETE FROM {relation}",
            f"UPDATE {relation} SET {column} = NULL",
            f"INSERT INTO {relation} DEFAULT VALUES",
        ):
            try:
                assert loader.execute(statement).rowcount == 0, statement
            except psycopg.Error as error:
                assert error.sqlstate in ("42501", "55000", "0A000"), statement


def test_a_superusers_delete_of_some_changes_is_found(session, totals):
    session.execute("UPDATE item SET amount = 0 WHERE id = 1")
    session.execute("UPDATE item SET amount = 0 WHERE id = 2")
    buffer = buffer_of(session)
    session.execute(f"DELETE FROM {buffer} WHERE xid = (SELECT max(xid) FROM {buffer})")
    with raises("TK001"):
        totals.refresh()


@pytest.mark.parametrize("table", ["consumer_cursor", "state"])
def test_a_row_that_is_put_back_is_found(session, totals, table):
    StreamTable(session, "lagging", "SELECT sum(amount) FROM item")
    session.execute(f"CREATE TABLE earlier AS TABLE trickle_store.{table}")
    session.execute("INSERT INTO item VALUES (10)")
    totals.follow()
    session.execute(f"DELETE FROM trickle_store.{table}; INSERT INTO trickle_store.{table} TABLE earlier")
    totals.follow("REINITIALIZE")


def test_pg_repack_passes_over_the_extensions_tables(cluster, database, session, totals):
    if not session.value("SELECT count(*) FROM pg_available_extensions WHERE name = 'pg_repack'"):
        pytest.skip("Debian has pg_repack for 15 only")
    session.execute("CREATE EXTENSION pg_repack; UPDATE item SET amount = 2")
    repacked = cluster.run("pg_repack", "-U", "postgres", "-h", cluster.folder, database.name).stderr
    assert "public.totals" in repacked and "trickle_" not in repacked
    totals.follow("FULL")
    session.execute("DELETE FROM item WHERE id = 1")
    totals.follow()


def test_a_pinned_custom_setting_is_for_the_owner_and_for_backups(cluster, database, session, new_user):
    stranger = new_user()
    query = "SELECT n || current_setting('app.key') AS k, count(*) FROM number GROUP BY 1"
    session.execute("CREATE TABLE number (n int); INSERT INTO number VALUES (1); SET app.key = 'hunter2, \"x\"'")
    StreamTable(session, "keyed", f"SELECT count FROM ({query}) q WHERE k LIKE '%2, \"x\"'")
    session.execute("GRANT SELECT ON keyed, number TO public")

    def seen_by(user):
        shown = "SELECT pg_get_ruledef(oid), ev_action::text FROM pg_rewrite WHERE ev_class = 'keyed'::regclass"
        return str(user.rows(shown))

    in_tree = " ".join(str(byte) for byte in b"hunter2")
    assert "hunter2" not in seen_by(stranger) and in_tree not in seen_by(session)
    with raises("42501"):
        stranger.execute("SELECT trickle.explain_stream_table('keyed')")

    for role in ("postgres", stranger.value("SELECT current_user")):
        cluster.run("pg_dump", f"--role={role}", "--no-owner", "--format=custom", "--file=keyed.dump", database.dsn)
        with cluster.scratch_database(extension=False) as copy:
            cluster.run("pg_restore", "--exit-on-error", f"--dbname={copy.dsn}", "keyed.dump")
            restored = copy.connect()
            assert in_tree not in restored.value("SELECT ev_action FROM pg_rewrite WHERE rulename = 'trickle_query'")
            if role != "postgres":
                with raises("42704", "may not know that value"):
                    restored.refresh("keyed")
                restored.execute("SET app.key = '2, \"x\"'")
                again = restored.value("SELECT query FROM trickle.stream_tables")
                restored.execute("SELECT trickle.alter_stream_table('keyed', %s)", (again,))
            restored.refresh("keyed")
            assert restored.rows("TABLE keyed") == [(1,)]


def test_the_keys_that_a_group_selects_are_not_public(session, totals, new_user):
    create_stream(session, "item")
    Group.create(session, keys={"item": [{"id": 123456}]})
    definition = "SELECT pg_get_viewdef('trickle_streams.s')"
    assert "123456" in session.value(definition) and "123456" not in new_user().value(definition)


def test_a_dump_has_a_group_that_was_made_while_its_stream_was_in_use(cluster, database, session, other, totals):
    create_stream(session, "item")
    with other.transaction():
        other.execute("TABLE trickle_streams.s")
        Group.create(session, name="latecomer")
        assert "latecomer" in cluster.run("pg_dump", "--schema-only", database.dsn).stdout


def test_a_dump_shows_a_stream_as_it_was_at_its_start(cluster, database, session, other, totals):
    create_stream(session, "item")
    Group.create(session, name="leaver")
    other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    snapshot = other.value("SELECT pg_export_snapshot()")
    session.execute("SELECT trickle.drop_group('s', 'leaver')")
    session.execute("CREATE TABLE latecomer (); SELECT trickle.alter_stream('s', '{item, latecomer}')")
    dump = cluster.run("pg_dump", f"--snapshot={snapshot}", database.dsn).stdout
    assert "leaver" in dump and "latecomer" not in dump


@pytest.mark.parametrize("number", [1, 2**63 - 1])
def test_setting_a_sequence_stops_nothing(session, totals, member_of, number):
    totals.repair()
    for sequence in ("audit_id", "refresh_id"):
        member_of("pg_write_all_data").execute(f"SELECT setval('trickle_store.{sequence}', {number})")
    totals.repair()
    assert session.value("SELECT count(*) FROM trickle.audit_log") == 3


def test_a_definition_from_a_later_release_is_refused(session, totals):
    rule = session.value("SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = 'totals'::regclass")
    session.execute("DROP RULE trickle_query ON totals")
    with raises("TK006", "format 9"):
        session.execute(rule.replace('"format": 2', '"format": 9'))
    with raises("TK006", "format 9"):
        session.execute("""CREATE VIEW trickle_streams.s AS SELECT '{"format": 9}'::jsonb AS definition""")


def test_a_scheduled_refresh_keeps_to_its_owners_temp_file_limit(session, new_user):
    user = new_user()
    session.execute(f"ALTER ROLE {user.value('SELECT current_user')} SET temp_file_limit = '64kB'")
    user.execute("CREATE TABLE size (n int)")
    query = "SELECT count(*) FROM size, LATERAL (SELECT * FROM generate_series(1, n)) AS each"
    table = StreamTable(user, "large", query, schedule="0s")
    user.execute("INSERT INTO size VALUES (400000)")
    assert "temp_file_limit" in until(lambda: table.shown("last_error"))


@pytest.mark.slow
def test_the_audit_log_is_pruned_and_says_so(new_cluster):
    cluster = new_cluster({"trickle.max_audit_records": 10})
    database = cluster.create_database()
    session = database.connect()
    StreamTable.totals(session)
    session.execute("CREATE ROLE noisy; SET ROLE noisy")
    for name in ("audit_retention", "max_audit_records"):
        with raises("55P02"):
            session.execute(f"SET trickle.{name} = 10")
    session.execute("SELECT trickle.create_access_token('noisy') FROM generate_series(1, 50); RESET ROLE")
    counts = "SELECT action, count(*) FROM trickle.audit_log GROUP BY 1 ORDER BY 1"
    until(lambda: ("create_access_token", 10) in session.rows(counts))
    assert session.rows(counts)[1:] == [("create_stream_table", 1), ("prune_audit_log", 1)]
    details = session.value("SELECT details FROM trickle.audit_log WHERE action = 'prune_audit_log'")
    assert (details["records"], details["crowded"]) == (40, [{"actor": "noisy", "action": "create_access_token"}])

    cluster.restart({"trickle.audit_retention": "1s", "trickle.max_audit_records": 100000})
    session = database.connect()
    until(lambda: session.value("SELECT now() - max(recorded_at) > '1.1s' FROM trickle.audit_log"))
    session.execute("SELECT trickle.repair_stream_table('totals')")
    until(lambda: ("create_stream_table", 1) not in session.rows(counts))
    assert "prune_audit_log" in dict(session.rows(counts))


def test_the_library_declares_each_table_as_the_script_does(session):
    own = """SELECT array_agg(oid ORDER BY oid) FROM pg_class
        WHERE relkind = 'r' AND relnamespace::regnamespace::text IN ('trickle_store', 'trickle_relay')"""
    assert sorted(session.value("SELECT trickle_store.declared_tables()")) == session.value(own)
    for change in ("ADD extra int", "DROP stored_through", "ALTER origin TYPE text"):
        with raises("XX001", "declares it"), session.transaction():
            session.execute(f"ALTER TABLE trickle_store.slot {change}; SELECT trickle_store.declared_tables()")


def test_the_audit_log_is_pruned_with_no_room_for_a_process(new_cluster):
    session = new_cluster({"trickle.max_audit_records": 10, "max_worker_processes": 0}).create_database().connect()
    for _ in range(3):
        session.execute("SELECT trickle.create_access_token('trickle_viewer') FROM generate_series(1, 20)")
    assert session.value("SELECT count(*) FROM trickle.audit_log WHERE action = 'create_access_token'") < 30


def test_dropping_the_extension_drops_the_slot_though_the_library_is_not_preloaded(new_cluster):
    cluster = new_cluster(LOGICAL)
    database = cluster.create_database()
    session = database.connect()
    StreamTable.totals(session)
    set_capture(session, "WAL")
    # A clean shutdown would give the slot up.
    session.execute("CHECKPOINT")
    cluster.stop("immediate")
    cluster.start({"shared_preload_libraries": ""})
    session = database.connect()
    session.execute("BEGIN; DROP EXTENSION trickle CASCADE; ROLLBACK")
    assert session.value("SELECT count(*) FROM pg_replication_slots") == 1
    database.connect().execute("DROP EXTENSION trickle CASCADE; CREATE EXTENSION trickle")
    assert session.value("SELECT count(*) FROM pg_replication_slots") == 0


def test_an_oid_that_is_no_table_is_never_an_internal_error(session, totals):
    session.execute("CREATE SEQUENCE q; CREATE VIEW v AS SELECT 1; CREATE TYPE c AS (a int)")
    values = {"text": "'TRIGGER'", "interval": "'0'", "boolean": "false", "bytea": "''", "bigint": "1"}
    functions = session.rows(
        "SELECT proname, proargtypes::regtype[]::text[] FROM pg_proc "
        "WHERE pronamespace = 'trickle'::regnamespace "
        "AND proargtypes[0] IN ('regclass'::regtype, 'regclass[]'::regtype)"
    )
    for name, (first, *others) in functions:
        for oid in ("0", "4000000000", "q", "v", "c", "item_pkey", "pg_class"):
            target = f"'{{{oid}}}'::regclass[]" if first.endswith("[]") else f"'{oid}'::regclass"
            call = f"SELECT trickle.{name}({', '.join([target, *(values.get(kind, 'NULL') for kind in others)])})"
            with pytest.raises(psycopg.Error) as caught:
                session.execute(call)
            assert not caught.value.sqlstate.startswith("XX"), call
