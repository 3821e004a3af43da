"""Whose privileges users' code runs with, and who gets to see what it says."""

import psycopg
import pytest

from support.checks import triggers_off

# It claims to be immutable, so the server calls it wherever it simplifies an expression.
ONLY_AS = """
    CREATE FUNCTION only_as(expected name) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$
    BEGIN
        IF current_user <> expected THEN RAISE 'called as %', current_user; END IF;
        RETURN 0;
    END $$
"""


@pytest.fixture
def owner(new_user):
    """An ordinary role with a table t."""
    user = new_user()
    user.execute("CREATE TABLE t (id int PRIMARY KEY, x int); INSERT INTO t VALUES (1, 1), (2, 2)")
    user.execute(ONLY_AS)
    return user


def owner_check(owner):
    return f"only_as('{owner.value('SELECT current_user')}')"


@pytest.mark.parametrize("index", ["s (x) WHERE x > {}", "t (x) WHERE x > {}"])
@pytest.mark.parametrize("function", ["refresh_stream_table", "explain_stream_table"])
def test_index_expressions_run_as_the_owner(session, owner, index, function):
    owner.create_stream_table("s", "SELECT t.id, t.x FROM t JOIN t u ON t.x = u.id")
    owner.execute(f"CREATE INDEX ON {index.format(owner_check(owner))}")
    session.execute(f"SELECT trickle.{function}('s')")


def test_check_constraints_run_as_the_owner_when_a_key_is_added(session, owner):
    owner.create_stream_table("s", "SELECT id, x FROM t")
    owner.execute(f"ALTER TABLE s ADD CHECK (x > {owner_check(owner)})")
    session.execute("SELECT trickle.alter_stream_table('s', key => '{x}')")


@pytest.fixture
def reader(owner, new_user):
    """Another role, whose stream table reads one of the owner's that keeps quiet about a column."""
    owner.execute("CREATE TABLE private (id int PRIMARY KEY, code text); INSERT INTO private VALUES (1, '1')")
    owner.create_stream_table("up", "SELECT id, code::int > 0 AS is_set FROM private")
    owner.execute("GRANT SELECT ON up TO public")
    user = new_user()
    user.create_stream_table("down", "SELECT id FROM up")
    return user


def messages_to(session):
    messages = []
    session.add_notice_handler(lambda notice: messages.append(f"{notice.message_primary} {notice.message_detail}"))
    session.execute("SET client_min_messages = log")
    return messages


def test_an_upstream_error_is_shown_only_to_its_owner(cluster, owner, reader):
    owner.execute("INSERT INTO private VALUES (2, 'swordfish')")
    messages = messages_to(reader)
    with pytest.raises(psycopg.errors.InvalidTextRepresentation) as raised:
        reader.refresh("down")
    assert "swordfish" not in f"{raised.value} {messages}"
    assert '"swordfish"' in cluster.log.read_text()
    with pytest.raises(psycopg.errors.InvalidTextRepresentation, match="swordfish"):
        owner.refresh("up")


def test_an_upstream_warning_is_shown_only_to_its_owner(session, owner, reader):
    session.execute(f"{triggers_off('up')}; UPDATE up SET is_set = false")
    owner.execute("DELETE FROM private")
    messages = messages_to(reader)
    reader.refresh("down")
    assert session.value("SELECT last_action FROM trickle.stream_tables WHERE stream_table = 'up'::regclass") == (
        "REINITIALIZE"
    )
    assert messages == []


def test_an_upstream_lock_timeout_is_shown_as_it_is(owner, reader):
    with owner.transaction():
        owner.execute("LOCK private")
        reader.execute("SET lock_timeout = '10ms'")
        with pytest.raises(psycopg.errors.LockNotAvailable, match="lock timeout"):
            reader.refresh("down")


def test_a_former_owner_is_left_with_nothing(session, owner, new_user):
    owner.create_stream_table("s", "SELECT x, count(*) FROM t GROUP BY x")
    former, heir = owner.value("SELECT current_user"), new_user().value("SELECT current_user")
    session.execute(f"ALTER TABLE s OWNER TO {heir}; ALTER TABLE t OWNER TO {heir}")
    assert session.rows("SELECT relname FROM pg_class WHERE relowner = %s::regrole", (former,)) == []
