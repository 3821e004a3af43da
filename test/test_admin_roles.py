"""What viewers, operators and admins may do, and the audit log."""

from contextlib import suppress

import psycopg
import pytest

from conftest import LOGICAL
from support import files
from support.checks import StreamTable, capture_of, raises, set_capture
from support.live import LiveQuery
from support.streams import Group, create_stream
from support.waiting import until

FAILING = "SELECT id, note::int AS number FROM item"


@pytest.fixture
def staff(session, new_user):
    def connect(admin_role):
        user = new_user()
        session.execute(f"GRANT trickle_{admin_role} TO {user.value('SELECT current_user')}")
        return user

    return connect


@pytest.fixture
def group(session, totals):
    create_stream(session, "item")
    return Group.create(session, keys={"item": [{"id": 7}]})


def audited(session, columns="action, target"):
    return session.rows(f"SELECT {columns} FROM trickle.audit_log ORDER BY id")


def test_a_viewer_sees_every_object_and_changes_none(session, totals, group, staff, new_user):
    LiveQuery(session, "SELECT id FROM item ORDER BY id LIMIT 5")
    viewer, stranger = staff("viewer"), new_user()
    for view in ["stream_tables", "refresh_history", "sources", "streams", "groups", "live_queries", "audit_log"]:
        assert viewer.rows(f"TABLE trickle.{view}") and not stranger.rows(f"TABLE trickle.{view}")
    assert viewer.rows("SELECT trickle.explain_stream_table('totals')")
    for call in [
        "refresh_stream_table('totals')",
        "alter_stream_table('totals', status => 'SUSPENDED')",
        "alter_group('s', 'g', 'PAUSED')",
    ]:
        with raises("42501"):
            viewer.execute(f"SELECT trickle.{call}")


def test_no_admin_role_gives_row_data(session, totals, group, staff):
    failing = StreamTable(session, "numbers", FAILING, schedule="0s")
    LiveQuery(session, "SELECT id FROM item WHERE note = $1 ORDER BY id LIMIT 5").follow("confidential")
    session.execute("UPDATE item SET note = 'confidential'")
    assert "confidential" in until(lambda: failing.shown("last_error"))
    admin = staff("admin")
    for statement in [
        "TABLE item",
        "TABLE totals",
        "TABLE trickle_store.audit",
        "SELECT trickle.acquire_lease('s', 'g', 'me')",
        "SELECT trickle.create_group('s', 'mine')",
        "SELECT trickle.live_subscribe('q', '[1]')",
        "SELECT trickle.verify_stream_table('totals')",
    ]:
        with raises("42501"):
            admin.execute(statement)
    with pytest.raises(Exception, match="only its owner may see") as caught:
        admin.execute("SELECT trickle.refresh_stream_table('numbers')")
    views = admin.rows("SELECT 'trickle.' || viewname FROM pg_views WHERE schemaname = 'trickle'")
    seen = [admin.rows(f"SELECT t::text FROM {name} t") for (name,) in [*views, ("trickle.health()",)]]
    assert "confidential" not in f"{seen}{caught.value}" and "SQLSTATE 22P02" in str(seen)
    assert admin.value("SELECT options FROM trickle.groups") == {}


def test_an_operator_pauses_resumes_and_refreshes_as_the_owner(session, new_user, staff):
    owner, operator = new_user(), staff("operator")
    owner.execute("CREATE TABLE t (id int)")
    table = StreamTable(owner, "mine", "SELECT id, current_user AS who FROM t")
    owner.execute("INSERT INTO t VALUES (1)")
    for status in ["SUSPENDED", "ACTIVE"]:
        operator.execute("SELECT trickle.alter_stream_table('mine', status => %s)", (status,))
        assert table.shown("status") == status
    assert operator.refresh("mine") == "DIFFERENTIAL"
    operator.execute("SELECT trickle.repair_stream_table('mine')")
    table.check()
    for call in [
        "alter_stream_table('mine', schedule => '1s')",
        "alter_stream_table('mine', 'SELECT 1')",
        "drop_stream_table('mine')",
    ]:
        with raises("42501"):
            operator.execute(f"SELECT trickle.{call}")


def test_no_operator_touches_an_external_table(session, staff):
    StreamTable.totals(session, orchestration_mode="EXTERNAL")
    admin = staff("admin")
    for call in [
        "refresh_stream_table('totals')",
        "repair_stream_table('totals')",
        "alter_stream_table('totals', status => 'SUSPENDED')",
    ]:
        with raises("42501", "EXTERNAL"):
            admin.execute(f"SELECT trickle.{call}")


def test_only_an_admin_rewinds_or_removes_a_group_and_must_name_it(group, staff):
    operator, admin = Group(staff("operator")), Group(staff("admin"))
    for status in ["PAUSED", "ACTIVE"]:
        operator.call("alter_group", status)
        assert group.shown("status") == status
    for call in [("reset_group", "EARLIEST", "g"), ("drop_group", False, "g"), ("alter_group", "ACTIVE", "{}")]:
        with raises("42501"):
            operator.call(*call)
    for call in [("reset_group", "EARLIEST", "yes"), ("drop_group",), ("drop_group", False, "s")]:
        with raises("22023", "group's name"):
            admin.call(*call)
    admin.call("reset_group", "SNAPSHOT", "g")
    assert group.shown("is_in_snapshot")
    admin.call("drop_group", False, "g")
    assert group.session.rows("TABLE trickle.groups") == []


def test_an_operator_handles_syncs_and_poison(session, sync, staff):
    operator = staff("operator")
    session.execute("CREATE FUNCTION fail(jsonb) RETURNS void LANGUAGE plpgsql AS 'BEGIN PERFORM 1 / 0; END'")
    session.execute("SELECT trickle.create_transformation('t', 's', 'fail(jsonb)'); INSERT INTO item VALUES (20)")
    poison = until(lambda: operator.value("SELECT poison_change_id FROM trickle.transformations"))
    operator.execute("SELECT trickle.resolve_poison('t', %s, 'QUARANTINE')", (poison,))
    until(lambda: session.rows("TABLE trickle.quarantine"))
    assert operator.rows("TABLE trickle.quarantine") == []
    operator.execute(
        "SELECT trickle.alter_transformation('t', 'PAUSED'), trickle.alter_sync('out', status => 'PAUSED')"
    )
    assert sync.shown("status") == "PAUSED" == session.value("SELECT status FROM trickle.transformations")
    operator.execute("SELECT trickle.alter_sync('out', status => 'ACTIVE')")
    sync.catch_up()
    for call in [
        "alter_sync('out', '{}')",
        "rebuild_sync('out')",
        "drop_sync('out')",
        "reconcile_sync('out')",
        "drop_transformation('t')",
        f"resolve_poison('t', '{poison}', 'REPLAY')",
        f"resolve_poison('out', '{poison}', 'REPLAY')",
    ]:
        with raises("42501"):
            operator.execute(f"SELECT trickle.{call}")


def test_only_an_admin_drops_the_slot_and_must_name_it(new_cluster):
    session = new_cluster(LOGICAL).create_database().connect()
    totals = StreamTable.totals(session)
    with raises("42704"):
        session.execute("SELECT trickle.drop_slot('any')")
    set_capture(session, "WAL")
    slot = session.value("SELECT slot_name FROM pg_replication_slots")
    session.execute("INSERT INTO item VALUES (20)")
    for role, confirmation, sqlstate in [("operator", slot, "42501"), ("admin", "yes", "22023")]:
        session.execute(f"SET ROLE trickle_{role}")
        with raises(sqlstate):
            session.execute("SELECT trickle.drop_slot(%s)", (confirmation,))
    session.execute(f"SELECT trickle.drop_slot('{slot}'); RESET ROLE")
    until(lambda: not session.rows("TABLE pg_replication_slots"))
    assert capture_of(session) == "TRIGGER" and audited(session)[-1] == ("drop_slot", slot)
    totals.follow()


def test_each_mutation_is_recorded(session, totals, group, staff):
    operator = staff("operator")
    totals.refresh()
    operator.refresh("totals")
    operator.execute("SELECT trickle.alter_group('s', 'g', 'PAUSED')")
    with raises("22023"):
        totals.alter(schedule="never")
    session.execute("SELECT trickle.drop_stream_table('totals')")
    for kind in ["stream_table", "stream", "transformation", "sync", "live_query", "property_graph"]:
        session.execute(f"SELECT trickle.drop_{kind}('missing', if_exists => true)")
    session.execute("SELECT trickle.create_stream('s', if_not_exists => true)")
    assert audited(session) == [
        ("create_stream_table", "totals"),
        ("create_stream", "s"),
        ("create_group", "s/g"),
        ("refresh_stream_table", "public.totals"),
        ("alter_group", "s/g"),
        ("drop_stream_table", "totals"),
    ]
    name = operator.value("SELECT current_user")
    assert audited(session, "actor, origin, outcome, details")[4] == (name, "SQL", "DONE", {"status": "PAUSED"})


def test_every_function_that_manages_something_writes_a_record(session):
    """By their names; the tests of each would pass without one."""
    source = "".join(file.read_text() for file in files("src/*/**/*.cpp"))
    managing = "^(create|alter|drop|reset|rebuild|repair|resolve|set|register|revoke|rotate|adopt)_"
    symbols = session.rows(
        "SELECT prosrc FROM pg_proc WHERE pronamespace = 'trickle'::regnamespace AND proname ~ %s", (managing,)
    )
    bodies = {name: source.split(f"TRICKLE_SQL_FUNCTION({name})")[1].split("\n}\n")[0] for (name,) in symbols}
    assert len(bodies) > 30 and [name for name, body in bodies.items() if "audit::record(" not in body] == []


@pytest.mark.parametrize("replication_role", ["origin", "replica"])
def test_the_log_cannot_be_changed_even_by_a_superuser(session, totals, replication_role):
    session.execute(f"SET session_replication_role = {replication_role}")
    for statement in [
        "UPDATE trickle_store.audit SET actor = 'nobody'",
        "DELETE FROM trickle_store.audit",
        "TRUNCATE trickle_store.audit",
        "INSERT INTO trickle_store.audit SELECT * FROM trickle_store.audit",
    ]:
        with raises("42501", "audit log"):
            session.execute(statement)
    with suppress(psycopg.errors.InsufficientPrivilege):
        session.execute("DELETE FROM trickle.audit_log")
    assert len(audited(session)) == 1
