"""A query runs as its table's owner and with the settings of its creation, whoever refreshes it."""

import pytest

from support.checks import ITEMS, TOTALS, VIEWS, StreamTable, raises
from support.waiting import until


@pytest.fixture
def connect_as(cluster, database, session):
    """Connects as a new role without privileges, except to create in the public schema."""
    roles = []

    def connect(role):
        session.execute(f"CREATE ROLE {role} LOGIN; GRANT CREATE ON SCHEMA public TO {role}")
        roles.append(role)
        return database.connect(user=role)

    session.execute(ITEMS)
    yield connect
    cluster.drop_database(database)
    with cluster.database().connect() as outside:
        for role in roles:
            outside.execute(f"DROP ROLE {role}")


@pytest.fixture
def owned(session, connect_as):
    owner = connect_as("keeper")
    session.execute("GRANT SELECT, TRIGGER ON item TO keeper")
    return StreamTable(owner, "totals", TOTALS)


@pytest.mark.parametrize(
    "setting, pinned, later, expression",
    [
        ("TimeZone", "Asia/Tokyo", "America/Lima", "date_trunc('day', to_timestamp(amount))::timestamp"),
        ("DateStyle", "German", "ISO", "(date '2000-01-01' + amount)::text"),
        ("IntervalStyle", "iso_8601", "postgres", "(amount * interval '1 day')::text"),
        ("extra_float_digits", "-10", "1", "(amount / 7::float8)::text"),
        ("bytea_output", "escape", "hex", "int4send(amount)::text"),
    ],
)
def test_settings_are_pinned(session, other, totals, setting, pinned, later, expression):
    session.execute(f"SET {setting} = '{pinned}'")
    table = StreamTable(session, "pinned", f"SELECT id, {expression} FROM item", refresh_mode="AUTO")
    other.execute(f"SET {setting} = '{later}'; UPDATE item SET amount = amount + 1")
    before = other.value(f"SHOW {setting}")
    other.execute("BEGIN")
    assert other.refresh("pinned") == "DIFFERENTIAL"
    assert other.value(f"SHOW {setting}") == before
    other.execute("COMMIT")
    table.check()


def test_search_path_is_pinned_and_temporary_tables_cannot_shadow_it(session, other):
    session.execute(
        """CREATE SCHEMA app; SET search_path = app; CREATE TABLE rate AS SELECT 1 AS value;
           CREATE FUNCTION rate() RETURNS int LANGUAGE plpgsql STABLE AS 'BEGIN RETURN (SELECT value FROM rate); END'"""
    )
    table = StreamTable(session, "rates", "SELECT rate()", refresh_mode="AUTO")
    other.execute("UPDATE app.rate SET value = 2; CREATE TEMPORARY TABLE rate AS SELECT 666 AS value")
    assert other.refresh("app.rates") == "FULL"
    table.check()


def test_ordinary_role_manages_its_own_table(session, connect_as, owned):
    writer = connect_as("writer")
    session.execute("GRANT INSERT ON item TO writer")
    writer.execute("INSERT INTO item VALUES (10)")
    owned.follow()
    owned.repair()
    owned.alter(query="SELECT note, max(amount) FROM item GROUP BY note HAVING count(*) > 1", schedule="0s")
    writer.execute("INSERT INTO item VALUES (11, 1, 99)")
    assert owned.session.value("SELECT trickle.wait_until_fresh('totals')")
    assert owned.session.rows("SELECT * FROM trickle.verify_stream_table('totals')") == [(0, 0)]
    owned.session.execute("DROP TABLE totals")
    assert session.rows("TABLE trickle.sources") == []


@pytest.mark.parametrize("privileges", ["SELECT", "TRIGGER", "TRIGGER, SELECT (kind)"])
def test_creation_needs_select_and_trigger(session, connect_as, privileges):
    role = connect_as("keeper")
    session.execute(f"GRANT {privileges} ON item TO keeper")
    for initialize in (True, False):
        with raises("42501"):
            StreamTable(role, "totals", TOTALS, initialize=initialize)


def test_revoked_privilege_stops_refreshes_by_anyone(session, owned):
    owned.follow("NO_DATA")
    session.execute("INSERT INTO item VALUES (10); REVOKE SELECT ON item FROM keeper")
    for refresher in (session, owned.session):
        with raises("42501"):
            refresher.refresh("totals")
    session.execute("GRANT SELECT ON item TO keeper")
    owned.follow()


def test_query_runs_as_the_owner_for_a_superuser_and_for_the_scheduler(session, owned):
    owned.alter(query="SELECT id, current_user::text, random() < 2 AS polled FROM item", refresh_mode="AUTO")
    session.execute("INSERT INTO item VALUES (10)")
    session.refresh("totals")
    owned.check()
    owned.alter(schedule="10ms")
    session.execute("INSERT INTO item VALUES (11)")
    owned.catch_up()


def test_other_roles_neither_manage_nor_see_a_table(session, connect_as, owned):
    stranger = connect_as("stranger")
    for function in ("refresh", "alter", "repair", "verify", "drop", "explain"):
        with raises("42501"):
            stranger.execute(f"SELECT trickle.{function}_stream_table('totals')")
    for statement in ("SELECT trickle.wait_until_fresh('totals')", "SELECT trickle.explain('TABLE item')"):
        with raises("42501"):
            stranger.execute(statement)
    with raises("42501"):
        stranger.execute("TABLE trickle_store.source")
    for view in VIEWS:
        assert stranger.rows(f"TABLE trickle.{view}") == []
        assert owned.session.rows(f"TABLE trickle.{view}") != []


def test_reader_sees_the_status_but_not_an_error_that_quotes_data(session, connect_as, owned):
    reader = connect_as("reader")
    owned.alter(query="SELECT note::int FROM item", schedule="0s")
    session.execute("GRANT SELECT ON totals TO reader; UPDATE item SET note = 'secret'")
    assert "secret" in until(lambda: owned.shown("last_error"))
    assert reader.rows("SELECT status, last_error FROM trickle.stream_tables") == [("ERROR", None)]
    assert reader.rows("SELECT DISTINCT error FROM trickle.refresh_history") == [(None,)]


def test_row_security_that_is_switched_on_later_applies(session, owned):
    owned.alter(refresh_mode="AUTO")
    session.execute("ALTER TABLE item ENABLE ROW LEVEL SECURITY; CREATE POLICY odd ON item USING (id % 2 = 1)")
    for change in ("SELECT", "INSERT INTO item VALUES (10), (11)", "ALTER POLICY odd ON item USING (id < 3)"):
        session.execute(change)
        session.refresh("totals")
        owned.check()
    assert owned.session.value("SELECT sum(items) FROM totals") == 2


def test_table_can_be_handed_on_and_its_old_owner_dropped(session, connect_as, owned):
    owned.session = connect_as("heir")
    session.execute("GRANT SELECT, TRIGGER ON item TO heir; REASSIGN OWNED BY keeper TO heir; DROP OWNED BY keeper")
    session.execute("INSERT INTO item VALUES (10)")
    owned.refresh()
    owned.check()
    session.execute("DROP OWNED BY heir")
    assert session.rows("TABLE trickle.sources") == []
