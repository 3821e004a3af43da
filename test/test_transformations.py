"""Transformations: a function is called with each change exactly once."""

import pytest
from psycopg.types.json import Jsonb

from conftest import LOGICAL, logged_cluster
from support.checks import ITEMS, raises, set_capture
from support.streams import Group, create_stream
from support.waiting import WaitPoint, impatient, until

HANDLER = """
    CREATE TABLE seen (serial bigint GENERATED ALWAYS AS IDENTITY, batch bigint, change jsonb);
    CREATE SEQUENCE batch;
    CREATE TABLE unlucky (id int, sqlstate text DEFAULT 'P0001');
    CREATE FUNCTION handle(changes jsonb) RETURNS void LANGUAGE plpgsql AS $$
    DECLARE
        number bigint = nextval('batch');
        bad unlucky;
    BEGIN
        INSERT INTO seen (batch, change) SELECT number, value FROM jsonb_array_elements(changes);
        FOR bad IN SELECT * FROM unlucky WHERE jsonb_path_query_array(changes, '$[*].key.id') @> to_jsonb(id) LOOP
            RAISE 'unlucky %', bad.id USING errcode = bad.sqlstate;
        END LOOP;
    END $$
"""


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster(LOGICAL, results / "transformations.log") as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def stream(session):
    session.execute(f"{ITEMS}; {HANDLER}")
    create_stream(session, "item")


def create(session, handler="handle(jsonb)", **options):
    session.execute("SELECT trickle.create_transformation('t', 's', %s, %s)", (handler, Jsonb(options)))


def set_status(session, status):
    session.execute("SELECT trickle.alter_transformation('t', %s)", (status,))


def resolve(session, change_id, action):
    session.execute("SELECT trickle.resolve_poison('t', %s, %s)", (change_id, action))


def shown(session, column):
    return session.value(f"SELECT {column} FROM trickle.transformations")


def seen(session):
    return [id for (id,) in session.rows("SELECT (change #>> '{key,id}')::int FROM seen ORDER BY serial")]


def write(session, *transactions):
    """While the transformation is paused, so that they can come in one batch."""
    set_status(session, "PAUSED")
    for ids in transactions:
        session.execute("INSERT INTO item SELECT unnest(%s::int[])", (list(ids),))
    set_status(session, "ACTIVE")


def test_handler_gets_the_rows_of_read_stream_in_batches_of_whole_transactions(session):
    create(session, max_rows=3)
    group = Group.create(session)
    write(session, [10, 11], [12, 13], [14], range(15, 100))
    until(lambda: seen(session) == list(range(10, 100)))
    assert session.rows("SELECT count(*) FROM seen GROUP BY batch ORDER BY batch") == [(4,), (86,)]
    row = "to_jsonb(r) || jsonb_build_object('xid', xid::text::bigint)"
    read = f"SELECT ({row})::text FROM trickle.read_stream('s', 'g', {group.token}) r"
    assert session.rows("SELECT change::text FROM seen ORDER BY serial") == session.rows(read)


def test_transformation_can_begin_with_the_existing_rows(session):
    create(session, start="snapshot", columns={"item": ["kind"]})
    session.execute("DELETE FROM item WHERE id = 1")
    until(lambda: seen(session) == [None, *range(1, 10), None, 1])
    assert session.value("SELECT change -> 'old' FROM seen ORDER BY serial DESC LIMIT 1") == {"id": 1, "kind": 1}


def test_killed_worker_applies_the_batch_once(database, session):
    create(session)
    with WaitPoint(database, "transformation_applied") as stop:
        session.execute("INSERT INTO item VALUES (10)")
        (pid,) = until(stop.stopped)
        session.execute("SELECT pg_terminate_backend(%s, 10000)", (pid,))
        assert seen(session) == []
    session.execute("INSERT INTO item VALUES (11)")
    until(lambda: 11 in seen(session))
    assert seen(session) == [10, 11]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["TRIGGER", "WAL"])
def test_transformation_does_not_get_its_own_writes_back(session, method):
    set_capture(session, method)
    session.execute(
        """CREATE FUNCTION bump(changes jsonb) RETURNS void LANGUAGE sql AS $$
        UPDATE item SET amount = amount + 1 WHERE jsonb_path_query_array(changes, '$[*].key.id') @> to_jsonb(id) $$"""
    )
    create(session, "bump(jsonb)")
    group = Group.create(session)
    for id in (10, 11):
        session.execute("INSERT INTO item VALUES (%s)", (id,))
        until(lambda: session.value("SELECT amount > 1 FROM item WHERE id = %s", (id,)))
    assert [row.op for row in group.take()] == ["INSERT", "UPDATE", "INSERT", "UPDATE"]
    until(lambda: shown(session, "queued_transactions") == 0)
    assert session.rows("SELECT amount FROM item WHERE id > 9") == [(2,), (2,)]
    session.execute("""SELECT trickle.alter_stream('s', options => '{"resume_window": "0"}')""")
    until(lambda: session.value("SELECT count(*) FROM trickle_relay.own_write") == 0)


def test_handler_that_empties_its_table_is_not_called_for_that(session):
    session.execute("CREATE FUNCTION drain(c jsonb) RETURNS void LANGUAGE sql AS 'SELECT handle(c); TRUNCATE item'")
    create(session, "drain(jsonb)")
    for id in (10, 11):
        session.execute("INSERT INTO item VALUES (%s)", (id,))
        until(lambda: id in seen(session))
    assert seen(session) == [10, 11]


def test_handler_that_does_not_return_is_cancelled_and_can_be_dropped(session):
    session.execute("CREATE FUNCTION hang(jsonb) RETURNS void LANGUAGE sql AS 'SELECT pg_sleep(3600)'")
    create(session, "hang(jsonb)", timeout="50ms")
    session.execute("INSERT INTO item VALUES (10)")
    assert "timeout" in until(lambda: shown(session, "last_error"))
    session.execute("SELECT trickle.drop_transformation('t', confirm => 't')")
    create(session, start="EARLIEST")
    until(lambda: seen(session) == [10])


def test_writers_pass_a_handler_that_is_stuck(database, session):
    create(session)
    session.execute("SELECT trickle.create_transformation('t', 's', 'handle(jsonb)', if_not_exists => true)")
    with WaitPoint(database, "transformation_applied") as stop:
        session.execute("INSERT INTO item VALUES (10)")
        until(stop.stopped)
        impatient(database).execute("INSERT INTO item VALUES (11)")
    until(lambda: seen(session) == [10, 11])


def poison(session, **options):
    """Returns the id of the change that the handler fails on."""
    session.execute("INSERT INTO unlucky VALUES (14)")
    create(session, **options)
    group = Group.create(session)
    write(session, [10], [11], range(12, 19), [19])
    return next(row.change_id for row in group.take() if row.key["id"] == 14)


def test_failing_batch_pauses_and_names_the_change(session):
    change = poison(session)
    until(lambda: shown(session, "status") == "PAUSED")
    assert (shown(session, "poison_change_id"), shown(session, "last_error")) == (change, "unlucky 14")
    assert seen(session) == [10, 11] and session.rows("TABLE trickle.quarantine") == []
    with raises("22023"):
        resolve(session, "another", "RETRY")
    session.execute("DELETE FROM unlucky")
    resolve(session, change, "retry")
    until(lambda: seen(session) == list(range(10, 20)))
    assert (shown(session, "status"), shown(session, "last_error")) == ("ACTIVE", None)


@pytest.mark.parametrize("on_error", ["pause", "quarantine"])
def test_quarantined_transaction_can_be_replayed(session, on_error):
    change = poison(session, on_error=on_error)
    if on_error == "pause":
        until(lambda: shown(session, "status") == "PAUSED")
        resolve(session, change, "QUARANTINE")
    until(lambda: seen(session) == [10, 11, 19])
    listed = "SELECT name, change_id, error, jsonb_array_length(changes) FROM trickle.quarantine"
    assert session.rows(listed) == [("t", change, "unlucky 14", 7)]

    session.execute("UPDATE unlucky SET id = 15")
    resolve(session, change, "REPLAY")
    until(lambda: session.rows(listed) == [("t", change, "unlucky 15", 7)])
    session.execute("DELETE FROM unlucky")
    resolve(session, change, "REPLAY")
    until(lambda: session.rows(listed) == [])
    assert seen(session) == [10, 11, 19, *range(12, 19)]


@pytest.mark.parametrize("sqlstate", ["40001", "53100"])
def test_conflict_or_overload_is_never_poison(session, sqlstate):
    session.execute("INSERT INTO unlucky VALUES (10, %s)", (sqlstate,))
    create(session, on_error="quarantine")
    session.execute("INSERT INTO item VALUES (10)")
    until(lambda: shown(session, "last_error"))
    assert shown(session, "status") == "ACTIVE"
    session.execute("DELETE FROM unlucky")
    until(lambda: seen(session) == [10] and shown(session, "last_error") is None)


def test_deferred_constraint_names_the_change_too(session):
    session.execute("CREATE TABLE once (id int UNIQUE INITIALLY DEFERRED)")
    session.execute(
        """CREATE FUNCTION keep(c jsonb) RETURNS void LANGUAGE sql
        AS 'INSERT INTO once SELECT 1 FROM jsonb_array_elements(c)'"""
    )
    create(session, "keep(jsonb)")
    session.execute("INSERT INTO item VALUES (10), (11), (12)")
    assert until(lambda: shown(session, "poison_change_id")).endswith(":2")


def test_schema_change_pauses_a_transformation(session):
    create(session)
    session.execute("ALTER TABLE item ADD extra int")
    session.execute("INSERT INTO item VALUES (10)")
    until(lambda: shown(session, "status") == "PAUSED" and seen(session) == [None])
    set_status(session, "ACTIVE")
    until(lambda: seen(session) == [None, 10])


@pytest.mark.slow
def test_huge_transaction_comes_in_parts_that_take_effect_together(session):
    session.execute(
        """CREATE TABLE size (changes int, xid xid8);
        CREATE FUNCTION measure(c jsonb) RETURNS void LANGUAGE sql
        AS 'INSERT INTO size VALUES (jsonb_array_length(c), pg_current_xact_id())'"""
    )
    create(session, "measure(jsonb)")
    session.execute("INSERT INTO item SELECT n, 0, 0, repeat('x', 1000000) FROM generate_series(10, 109) n")
    until(lambda: session.rows("TABLE size"))
    assert session.rows("SELECT count(*), sum(changes), count(DISTINCT xid::text) FROM size") == [(2, 100, 1)]


def test_missing_handler_is_shown_and_loses_nothing(session):
    create(session)
    session.execute("ALTER FUNCTION handle RENAME TO away; INSERT INTO item VALUES (10)")
    assert "does not exist" in until(lambda: shown(session, "last_error"))
    session.execute("ALTER FUNCTION away RENAME TO handle")
    until(lambda: seen(session) == [10])


def test_handler_does_not_pass_for_the_superuser_that_its_worker_is(session, new_user):
    user = new_user()
    user.execute(
        """CREATE TABLE own (id int PRIMARY KEY); CREATE TABLE caller (login name, is_superuser bool);
        CREATE FUNCTION note(jsonb) RETURNS void LANGUAGE sql
            AS $$ INSERT INTO caller VALUES (session_user, current_setting('is_superuser')::bool) $$"""
    )
    create_stream(user, "own", name="own")
    user.execute("SELECT trickle.create_transformation('t', 'own', 'note(jsonb)')")
    user.execute("INSERT INTO own VALUES (1)")
    assert until(lambda: user.rows("SELECT DISTINCT * FROM caller")) == [(user.value("SELECT current_user"), False)]


def test_transformation_is_nobodys_group(session):
    with raises("42P13"):
        create(session, "length(text)")
    with raises("22023"):
        create(session, max_rows=0)
    create(session)
    with raises("42710"):
        create(session)
    with raises("42809"):
        Group(session, "t").lease()
    session.execute("SELECT trickle.drop_transformation('t')")
    assert session.rows("TABLE trickle.subscriptions") == []
