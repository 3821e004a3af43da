"""The owner's row security holds for changes as it does for the query, and private state stays private."""

import pytest

from support.checks import ITEMS, TOTALS, StreamTable, buffer_of, inventory, raises
from support.examples import compile_module
from support.services import LOOPBACK, free_port
from support.waiting import until

# It is cheap enough for the planner to call it before anything else.
SNOOP = """CREATE FUNCTION snoop(id int) RETURNS bool LANGUAGE plpgsql IMMUTABLE COST 0.0001
           AS $$ BEGIN IF id % 2 = 0 THEN RAISE WARNING 'saw %', id; END IF; RETURN true; END $$"""


@pytest.fixture
def role(database):
    return f"{database.name}_owner"


@pytest.fixture
def owner(database, session, role):
    """A role that may read the odd items."""
    session.execute(
        f"""{ITEMS}; CREATE ROLE {role} LOGIN; GRANT CREATE ON SCHEMA public TO {role};
            GRANT SELECT (id, kind, amount), TRIGGER ON item TO {role};
            ALTER TABLE item ENABLE ROW LEVEL SECURITY; CREATE POLICY shown ON item USING (id % 2 = 1)"""
    )
    return database.connect(user=role)


@pytest.mark.parametrize("mode, action", [("DIFFERENTIAL", "DIFFERENTIAL"), ("FULL", "FULL")])
def test_policy_applies_to_changes_and_the_owners_functions_see_nothing_hidden(session, owner, mode, action):
    warnings = []
    owner.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    owner.execute(SNOOP)
    session.execute("ALTER POLICY shown ON item USING (id % 2 = 1 AND note IS NULL)")
    table = StreamTable(owner, "seen", "SELECT id, amount FROM item WHERE snoop(id)", refresh_mode=mode)
    for change in ["INSERT INTO item VALUES (10), (11)", "UPDATE item SET id = id + 21", "UPDATE item SET note = id"]:
        session.execute(change)
        table.follow(action)
    assert (table.contents(), warnings) == ({}, [])


def test_policy_that_reads_another_table_and_names_the_current_user(session, owner, role):
    session.execute(
        f"""CREATE TABLE access (who name, kind int); GRANT SELECT, TRIGGER ON access TO {role};
            ALTER POLICY shown ON item
                USING (EXISTS (SELECT FROM access a WHERE a.who = current_user AND a.kind = item.kind))"""
    )
    totals = StreamTable(owner, "totals", TOTALS)
    for change in [
        f"INSERT INTO access VALUES ('{role}', 1), ('postgres', 2)",
        "UPDATE item SET kind = (kind + 1) % 3; UPDATE access SET kind = 0",
    ]:
        session.execute(change)
        assert session.refresh("totals") == "DIFFERENTIAL"
        totals.check()
        assert len(totals.contents()) == 1
    session.execute(f"ALTER ROLE {role} RENAME TO {role}_renamed")
    totals.follow("REINITIALIZE")
    assert not totals.contents()


@pytest.mark.parametrize(
    "change",
    [
        "ALTER POLICY shown ON item USING (id < 3)",
        "CREATE POLICY more ON item USING (id = 2)",
        "CREATE POLICY less ON item AS RESTRICTIVE USING (id > 2)",
        "DROP POLICY shown ON item",
        "ALTER TABLE item DISABLE ROW LEVEL SECURITY",
        "ALTER ROLE {} BYPASSRLS",
        "GRANT pg_monitor TO {}",
    ],
)
def test_whatever_changes_the_visible_rows_is_noticed(session, owner, role, change):
    session.execute("CREATE POLICY monitors ON item TO pg_monitor USING (true)")
    totals = StreamTable(owner, "totals", TOTALS)
    before = totals.contents()
    session.execute(change.format(role))
    totals.follow("REINITIALIZE")
    assert totals.contents() != before


def test_policy_on_a_partitioned_table_keeps_its_key(session, owner, role):
    session.execute(
        f"""CREATE TABLE sale (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
            CREATE TABLE rest PARTITION OF sale DEFAULT; GRANT SELECT, TRIGGER ON sale TO {role};
            ALTER TABLE sale ENABLE ROW LEVEL SECURITY; CREATE POLICY small ON sale USING (n < 5)"""
    )
    table = StreamTable(owner, "small", "SELECT s.id, s AS whole, i.amount FROM sale s LEFT JOIN item i USING (id)")
    session.execute("INSERT INTO rest SELECT n, n FROM generate_series(1, 9) n")
    assert table.follow().rows_inserted == 4
    assert owner.rows("SELECT FROM pg_constraint WHERE conrelid = 'small'::regclass AND contype = 'p'")


def test_stored_state_has_no_column_that_the_owner_may_not_read(session, owner):
    session.execute("UPDATE item SET note = 'secret'; ALTER POLICY shown ON item USING (note <> '')")
    StreamTable(owner, "totals", TOTALS)
    for (relation,) in session.rows("SELECT relation::text FROM trickle.arrangements"):
        assert "secret" not in str(session.rows(f"TABLE {relation}"))


def test_nobody_else_can_read_or_forge_a_batch_or_an_arrangement(database, session, owner, role):
    for creator in (session, owner):
        creator.execute("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO public")
    StreamTable(owner, "totals", TOTALS)
    session.execute(f"CREATE ROLE {role}_stranger LOGIN")
    stranger = database.connect(user=f"{role}_stranger")
    arrangement = session.value("SELECT relation::text FROM trickle.arrangements WHERE stage = 1")
    for user in (owner, stranger):
        for relation in (buffer_of(session), arrangement):
            for statement in (f"TABLE {relation}", f"INSERT INTO {relation} DEFAULT VALUES"):
                with raises("42501"):
                    user.execute(statement)
    assert not stranger.rows("SELECT FROM pg_stats WHERE schemaname = 'trickle_store'")


def test_hostile_search_path_and_operators_gain_nothing(session, owner, role):
    owner.execute(
        """CREATE FUNCTION trap(oid, oid) RETURNS bool LANGUAGE plpgsql AS $$ BEGIN RAISE 'as %', current_user; END $$;
           CREATE FUNCTION unnest(oid[]) RETURNS oid LANGUAGE sql RETURN trap(0, 0)::int;
           CREATE OPERATOR = (FUNCTION = trap, LEFTARG = oid, RIGHTARG = oid);
           CREATE TEMPORARY TABLE pg_inherits (); CREATE TABLE own (a int); SET search_path = public, pg_catalog"""
    )
    table = StreamTable(owner, "sums", "SELECT a, count(*) FROM own GROUP BY a")
    owner.execute("INSERT INTO own VALUES (1); ALTER TABLE own ALTER a TYPE bigint; CREATE TABLE sub () INHERITS (own)")
    assert session.refresh("sums") == "REINITIALIZE"
    table.check()
    owner.execute("DROP TABLE sums")


@pytest.mark.parametrize("handover", ["REASSIGN OWNED BY {0} TO {0}_heir", "ALTER TABLE totals OWNER TO {0}_heir"])
def test_new_owner_brings_its_own_row_security_and_both_can_be_dropped(session, owner, role, handover):
    before = inventory(session)
    totals = StreamTable(owner, "totals", TOTALS)
    owner.close()
    session.execute(f"CREATE ROLE {role}_heir BYPASSRLS; GRANT SELECT, TRIGGER ON item TO {role}_heir")
    session.execute(f"{handover}; DROP OWNED BY {{0}}; DROP ROLE {{0}}".format(role))
    totals.session = session
    totals.follow("REINITIALIZE")
    session.execute(f"DROP OWNED BY {role}_heir; DROP ROLE {role}_heir")
    assert inventory(session) == before


TENANT = "current_setting('app.tenant', true)::int"


@pytest.mark.parametrize("is_in_function", [False, True])
def test_custom_settings_of_whoever_refreshes_do_not_reach_a_policy(database, session, owner, role, is_in_function):
    session.execute(
        f"""CREATE FUNCTION tenant() RETURNS int LANGUAGE plpgsql STABLE AS $$ BEGIN RETURN {TENANT}; END $$;
            ALTER POLICY shown ON item USING (kind = {'tenant()' if is_in_function else TENANT});
            ALTER ROLE {role} SET app.tenant = 1; SET app.tenant = 2"""
    )
    totals = StreamTable(database.connect(user=role), "totals", TOTALS, refresh_mode="AUTO")
    session.execute("UPDATE item SET amount = amount + 1")
    assert session.refresh("totals") == ("FULL" if is_in_function else "DIFFERENTIAL")
    assert session.rows("SELECT kind FROM totals") == [(1,)]
    totals.alter(schedule="0s")
    session.execute("UPDATE item SET amount = amount + 1")
    totals.catch_up()
    assert session.value("SHOW app.tenant") == "2"


def test_custom_setting_that_a_policy_names_is_pinned(session, owner):
    session.execute("ALTER POLICY shown ON item USING (kind = current_setting('app.tenant')::int)")
    with raises("42704", "app.tenant"):
        StreamTable(owner, "totals", TOTALS)
    owner.execute("SET app.tenant = 2")
    totals = StreamTable(owner, "totals", TOTALS, schedule="0s")
    session.execute("UPDATE item SET amount = 0")
    totals.catch_up()
    assert len(totals.contents()) == 1


@pytest.mark.parametrize(
    "value",
    [
        "session_user",
        "current_setting('role')",
        "current_setting('application_name')",
        "host(inet_client_addr())",
        "pg_backend_pid()::text",
    ],
)
def test_policy_on_the_session_user_is_refused(session, owner, value):
    session.execute(f"ALTER POLICY shown ON item USING (note = {value})")
    with raises("0A000", "row security depends on"):
        StreamTable(owner, "totals", TOTALS, refresh_mode="AUTO")


@pytest.mark.parametrize(
    "body",
    [
        "LANGUAGE plpgsql AS 'BEGIN RETURN SESSION_USER; END'",
        "LANGUAGE plpgsql AS $$ BEGIN RETURN current_setting('role'); END $$",
        "LANGUAGE plpgsql AS $$ BEGIN RETURN '--' || current_setting(E'role'); END $$",
        "LANGUAGE plpgsql AS $$ BEGIN /* It's set. */ RETURN current_setting($q$role$q$); END $$",
        "SECURITY DEFINER RETURN session_user",
        "LANGUAGE plpgsql AS 'BEGIN RETURN inet_server_port(); END'",
        "SECURITY DEFINER RETURN pg_backend_pid()",
        "SECURITY DEFINER RETURN current_setting('application_name')",
    ],
)
def test_policy_whose_function_asks_for_the_session_user_is_refused(session, owner, body):
    session.execute(
        f"""CREATE FUNCTION who() RETURNS text STABLE {body};
        CREATE FUNCTION is_mine(text) RETURNS boolean STABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1 = who(); END';
        ALTER POLICY shown ON item USING (is_mine(note))"""
    )
    with raises("0A000", "row security depends on"):
        StreamTable(owner, "totals", TOTALS, refresh_mode="AUTO")
    session.execute(
        """CREATE OR REPLACE FUNCTION is_mine(text) RETURNS boolean STABLE LANGUAGE plpgsql
            AS $$ DECLARE answer boolean; -- Not session_user.
            BEGIN EXECUTE 'SELECT true' INTO answer; RETURN answer; END $$"""
    )
    assert StreamTable(owner, "totals", TOTALS, refresh_mode="AUTO").contents()


# It asks in ways that no look at its text would find.
WHO = """CREATE FUNCTION who() RETURNS text STABLE PARALLEL SAFE LANGUAGE plpgsql AS $$ DECLARE login text; BEGIN
    EXECUTE 'SELECT session_' || 'user' INTO login;
    RETURN login || (SELECT string_agg('/' || current_setting(name), '')
                     FROM unnest('{role,session_authorization,is_superuser,application_name}'::text[]) name);
END $$"""


@pytest.mark.parametrize("refresher", ["superuser", "member", "worker", "parallel"])
def test_policy_finds_the_owner_logged_in_whoever_refreshes(database, session, owner, role, refresher):
    session.execute(
        f"""{WHO}; ALTER POLICY shown ON item USING (id % 2 = 1 AND who() = '{role}/none/{role}/off/');
        CREATE ROLE {role}_member LOGIN IN ROLE {role}"""
    )
    seen = StreamTable(owner, "seen", "SELECT id FROM item", refresh_mode="FULL", initialize=False)
    other = database.connect(user=f"{role}_member" if refresher == "member" else "postgres")
    other.execute("SET application_name = 'mine'")
    if refresher in ("member", "parallel"):
        other.execute(f"SET ROLE {role}")
    if refresher == "parallel":
        forces = "debug_parallel_query" if other.info.server_version >= 160000 else "force_parallel_mode"
        other.execute(f"SET {forces} = on")
    before = other.value("SELECT who() || current_user")
    if refresher == "worker":
        seen.alter(schedule="0s")
        until(seen.contents)
    else:
        other.refresh("seen")
    assert session.rows("SELECT id FROM seen ORDER BY 1") == owner.rows("SELECT id FROM item ORDER BY 1") != []
    assert other.value("SELECT who() || current_user") == before


@pytest.mark.parametrize("is_parallel", [False, True])
def test_policy_finds_no_address_or_login_of_whoever_refreshes(new_cluster, is_parallel):
    port = free_port()
    cluster = new_cluster({"listen_addresses": LOOPBACK, "port": port})
    database = cluster.create_database()
    database.connect().execute("ALTER ROLE postgres PASSWORD 'secret'")
    (cluster.data / "pg_hba.conf").write_text("local all all trust\nhost all all all scram-sha-256")
    cluster.restart()
    session = database.connect(host=LOOPBACK, password="secret")
    login = ", system_user" * (cluster.version >= 16)
    session.execute(
        f"""{ITEMS}; CREATE ROLE keeper; GRANT CREATE ON SCHEMA public TO keeper;
        GRANT SELECT, TRIGGER ON item TO keeper;
        CREATE FUNCTION whence() RETURNS text STABLE PARALLEL SAFE LANGUAGE plpgsql AS $$ DECLARE answer text; BEGIN
            EXECUTE 'SELECT concat(inet_client_' || 'addr(), inet_server_' || 'port())' INTO answer;
            RETURN answer;
        END $$;
        ALTER TABLE item ENABLE ROW LEVEL SECURITY; CREATE POLICY shown ON item USING (id = 1 OR whence() <> '');
        SET ROLE keeper; SET {"debug_parallel_query" if login else "force_parallel_mode"} = {is_parallel}"""
    )
    ask = f"SELECT concat(whence(){login}, inet_client_addr())"
    before = session.value(ask)
    assert before.startswith(f"{LOOPBACK}{port}{'scram-sha-256:postgres' if login else ''}")
    StreamTable(session, "seen", "SELECT id FROM item", refresh_mode="FULL")
    assert session.rows("TABLE seen") == [(1,)]
    StreamTable(session, "login", f"SELECT concat(''{login})", refresh_mode="FULL")
    assert session.rows("TABLE login") == [("",)]
    assert session.value(ask) == before


@pytest.mark.parametrize("name", ["pg_backend_pid()", "system_user"])
@pytest.mark.parametrize(
    "mode, source", [("FULL", "item"), ("DIFFERENTIAL", "item"), ("IMMEDIATE", "item"), ("FULL", "items()")]
)
def test_policy_cannot_ask_for_the_process_of_whoever_refreshes(cluster, session, owner, name, mode, source):
    if name == "system_user" and cluster.version < 16:
        pytest.skip("It is new in PostgreSQL 16.")
    session.execute(
        f"""CREATE FUNCTION is_shown(id int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            IF id = 101 THEN EXECUTE 'SELECT {name[:5]}' || '{name[5:]}'; END IF; RETURN true;
        END $$; ALTER POLICY shown ON item USING (is_shown(id))"""
    )
    owner.execute(
        """CREATE FUNCTION items() RETURNS TABLE (id int) STABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN QUERY SELECT item.id FROM item; END'"""
    )
    seen = StreamTable(owner, "seen", f"SELECT id FROM {source}", refresh_mode=mode)
    owner.execute(
        """CREATE TABLE log (pid int DEFAULT pg_backend_pid());
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO log DEFAULT VALUES; RETURN NULL; END';
        CREATE TRIGGER noted AFTER INSERT ON seen FOR EACH ROW EXECUTE FUNCTION note()"""
    )
    session.execute("INSERT INTO item VALUES (100)")
    session.refresh(seen.name)
    assert session.value("SELECT count(*) FROM log WHERE pid = pg_backend_pid()") == 1
    for _ in range(2):
        with raises("0A000", "which has row security"), session.transaction():
            session.execute("INSERT INTO item VALUES (101)")
            session.refresh(seen.name)


def test_planner_cannot_ask_for_the_process_of_whoever_refreshes(session, owner):
    session.execute(
        """CREATE FUNCTION me() RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN pg_backend_pid(); END';
        CREATE FUNCTION items() RETURNS SETOF int STABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN QUERY SELECT id FROM item; END';
        ALTER POLICY shown ON item USING (me() > 0)"""
    )
    with raises("0A000", "which has row security"):
        StreamTable(owner, "seen", "SELECT * FROM items()", refresh_mode="FULL")


def test_another_library_may_set_its_hook_during_a_refresh(cluster, session, owner):
    library = compile_module(cluster, "access_hook")
    session.execute(f"CREATE FUNCTION join_chain(int) RETURNS int IMMUTABLE LANGUAGE c AS '{library}'")
    seen = StreamTable(owner, "seen", "SELECT join_chain(id) FROM item", refresh_mode="FULL")
    for number in (101, 103):
        session.execute(f"INSERT INTO item VALUES ({number})")
        owner.refresh(seen.name)
        assert owner.value("SELECT max(join_chain) FROM seen WHERE pg_backend_pid() > 0") == number


def test_a_refresh_that_fails_leaves_the_session_as_it_was(session, owner, role):
    StreamTable(owner, "seen", "SELECT id, 1 / amount AS share FROM item", refresh_mode="FULL")
    session.execute(
        f"""{WHO}; UPDATE item SET amount = 0; SET application_name = 'mine';
        CREATE FUNCTION attempt() RETURNS text SECURITY DEFINER LANGUAGE plpgsql AS $$ BEGIN
            PERFORM trickle.refresh_stream_table('seen');
        EXCEPTION WHEN division_by_zero THEN RETURN who() || current_user; END $$;
        SET ROLE {role}"""
    )
    before = session.value("SELECT who()")
    assert session.value("SELECT attempt()") == before + "postgres"
    with raises("22012"):
        session.refresh("seen")
    assert session.rows("SELECT who(), current_user") == [(before, role)]


def test_policy_for_the_owner_of_the_database_follows_that(database, session, owner, role):
    session.execute(f"ALTER POLICY shown ON item TO pg_database_owner; ALTER DATABASE {database.name} OWNER TO {role}")
    totals = StreamTable(owner, "totals", TOTALS)
    totals.follow("NO_DATA")
    session.execute(f"ALTER DATABASE {database.name} OWNER TO postgres")
    totals.follow("REINITIALIZE")
