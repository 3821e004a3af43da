"""Who may make, read and manage a stream, and whose code runs as whom."""

import pytest

from support.checks import ITEMS, StreamTable, raises
from support.streams import Group, brief, create_stream, shown_of_stream
from support.waiting import until


def name_of(user):
    return user.value("SELECT current_user")


@pytest.fixture
def owner(session, new_user):
    """Owns the stream, but not its table."""
    user = new_user()
    session.execute(f"{ITEMS}; GRANT SELECT, TRIGGER ON item TO {name_of(user)}")
    create_stream(user, "item")
    return user


@pytest.fixture
def reader(owner, new_user):
    user = new_user()
    owner.execute(f"GRANT SELECT ON trickle_streams.s TO {name_of(user)}")
    return user


@pytest.mark.parametrize("granted", ["SELECT", "TRIGGER", "SELECT (id), TRIGGER"])
def test_owner_needs_privileges_on_the_tables(session, new_user, granted):
    user = new_user()
    session.execute(f"{ITEMS}; GRANT {granted} ON item TO {name_of(user)}")
    with raises("42501"):
        create_stream(user, "item")


def test_reading_needs_a_grant_on_the_stream_and_none_on_the_tables(session, owner, reader):
    group = Group.create(reader, "SNAPSHOT", tables=["public.item"])
    assert len(group.read()) == 11
    owner.execute(f"REVOKE SELECT ON trickle_streams.s FROM {name_of(reader)}")
    for call in (
        group.read,
        group.lease,
        lambda: group.ack(1),
        lambda: group.call("wait_for_stream"),
        lambda: Group.create(reader, name="h"),
    ):
        with raises("42501"):
            call()
    for view in ("streams", "groups", "subscriptions"):
        assert reader.rows(f"TABLE trickle.{view}") == [] != owner.rows(f"TABLE trickle.{view}")


def test_only_owners_manage(owner, reader):
    Group.create(owner)
    reader.execute("CREATE FUNCTION f(jsonb) RETURNS boolean RETURN true")
    for call in [
        "alter_stream('s')",
        "drop_stream('s')",
        "alter_group('s', 'g', 'PAUSED')",
        "reset_group('s', 'g', 'LATEST', 'g')",
        "drop_group('s', 'g')",
        "create_transformation('t', 's', 'f(jsonb)')",
        """create_group('s', 'h', options => '{"callback": "f"}')""",
    ]:
        with raises("42501"):
            reader.execute(f"SELECT trickle.{call}")
    own = Group.create(reader, name="own")
    with raises("42501"):
        own.alter(callback="f")
    own.alter("PAUSED")
    Group(owner, "own").call("drop_group")


def test_control_tables_are_closed(owner):
    for statement in ("TABLE trickle_relay.snapshot_batch", "CREATE VIEW trickle_streams.mine AS SELECT '{}'::jsonb"):
        with raises("42501"):
            owner.execute(statement)


@pytest.mark.parametrize(
    "take, give",
    [
        ("REVOKE SELECT ON item FROM {}", "GRANT SELECT ON item TO {}"),
        ("ALTER TABLE item ENABLE ROW LEVEL SECURITY", "ALTER TABLE item DISABLE ROW LEVEL SECURITY"),
    ],
    ids=["revoke", "row_security"],
)
def test_nothing_is_delivered_that_the_owner_may_not_read(session, owner, reader, take, give):
    group, snapshot = Group.create(reader), Group.create(reader, "SNAPSHOT", "snapshot")
    session.execute("INSERT INTO item VALUES (10)")
    group.read()
    session.execute(take.format(name_of(owner)))
    session.execute("INSERT INTO item VALUES (11)")
    for call in (group.read, snapshot.read, lambda: Group.create(reader, "SNAPSHOT", "new")):
        with raises("42501"):
            call()
    until(lambda: shown_of_stream(owner, "status") == "ERROR")
    session.execute(give.format(name_of(owner)))
    assert brief(group.take()) == ["INSERT 10.", "INSERT 11."]


def test_row_security_is_followed_through_a_stream_table(session, new_user):
    user = new_user()
    session.execute(
        f"""{ITEMS}; GRANT SELECT, TRIGGER ON item TO {name_of(user)}; ALTER TABLE item ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON item USING (kind = 1)"""
    )
    with raises("42501", "row security"):
        create_stream(user, "item")
    mine = StreamTable(user, "mine", "SELECT id FROM item", refresh_mode="AUTO")
    create_stream(user, "mine")
    group = Group.create(user)
    session.execute("INSERT INTO item VALUES (10, 0), (11, 1)")
    mine.refresh()
    assert brief(group.take()) == ["INSERT 11."]


def test_another_roles_function_is_not_called_in_place_of_the_handler(session, owner, reader):
    define = "CREATE FUNCTION h(jsonb) RETURNS void LANGUAGE sql AS 'CREATE TABLE public.called ()'"
    owner.execute(f"{define}; SELECT trickle.create_transformation('t', 's', 'h(jsonb)'); DROP FUNCTION h")
    reader.execute(define)
    session.execute("INSERT INTO item VALUES (10)")
    assert "another owner" in until(lambda: owner.value("SELECT last_error FROM trickle.transformations"))
    assert session.value("SELECT to_regclass('called')") is None


def test_new_owner_of_a_stream_needs_privileges_of_its_own(session, owner, reader, new_user):
    group, heir = Group.create(reader), name_of(new_user())
    session.execute(f"INSERT INTO item VALUES (10); REASSIGN OWNED BY {name_of(owner)} TO {heir}")
    with raises("42501"):
        group.read()
    session.execute(f"GRANT SELECT ON item TO {heir}")
    assert brief(group.take()) == ["INSERT 10."]


def test_handler_and_callback_run_as_the_streams_owner(session, owner, reader):
    owner.execute(
        """CREATE TABLE caller (name name, argument text);
        CREATE FUNCTION note(jsonb) RETURNS boolean LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO caller VALUES (current_user, jsonb_typeof($1)); RETURN true; END';
        SELECT trickle.create_transformation('t', 's', 'note(jsonb)')"""
    )
    made = Group.create(owner, on_schema_change="callback", callback="note")
    made.call("release_lease", made.token)
    session.execute("ALTER TABLE item ADD extra int")
    reader.execute("CREATE TEMP TABLE caller (name name, argument text)")
    group = Group(reader)
    group.lease()
    assert brief(group.read()) == ["SCHEMA."]
    until(lambda: session.value("SELECT count(DISTINCT argument) FROM caller") == 2)
    assert session.rows("SELECT DISTINCT name FROM caller") == [(name_of(owner),)]
