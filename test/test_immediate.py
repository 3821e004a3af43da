"""IMMEDIATE tables, which the writer's own transaction maintains."""

import random
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from support.checks import ITEMS, TOTALS, StreamTable, inventory, raises, set_capture, triggers_off
from support.waiting import Pending, WaitPoint, impatient, until

KINDS = """
    CREATE TABLE kind (id int PRIMARY KEY, name text);
    INSERT INTO kind VALUES (0, 'a'), (1, 'b'), (2, 'c')
"""
NAMED = "SELECT k.name, count(*) AS items, sum(i.amount) FROM item i JOIN kind k ON k.id = i.kind GROUP BY k.name"


def immediate(session, name, query, **options):
    return StreamTable(session, name, query, refresh_mode="IMMEDIATE", **options)


@pytest.fixture
def totals(session):
    return StreamTable.totals(session, refresh_mode="IMMEDIATE")


@pytest.mark.every_turn
def test_lastval_stays_the_writers_own(new_user):
    user = new_user()
    user.execute("CREATE TABLE sale (id int GENERATED ALWAYS AS IDENTITY (START 1000), amount int)")
    immediate(user, "total", "SELECT sum(amount) FROM sale")
    user.execute("INSERT INTO sale (amount) VALUES (1)")
    assert user.value("SELECT lastval()") == 1000
    user.execute("SELECT trickle.refresh_stream_table('total'), trickle.drop_stream_table('total')")
    assert user.value("SELECT lastval()") == 1000


def test_writers_never_share_a_refresh_id(session, database):
    for name in "ab":
        session.execute(f"CREATE TABLE {name} (n int)")
        immediate(session, f"{name}_count", f"SELECT count(*) FROM {name}")
    with WaitPoint(database, "sequence_read") as stop:
        first = Pending(database.connect(), "INSERT INTO a VALUES (1)").wait_until_blocked(stop.holder)
        second = Pending(database.connect(), "INSERT INTO b VALUES (1)").wait_until_blocked(stop.holder)
    first.finish(), second.finish()
    assert session.rows("SELECT refresh_id FROM trickle.refresh_history ORDER BY 1") == [(1,), (2,), (3,), (4,)]


def test_each_statement_reads_the_writes_of_the_last(session, other, totals):
    before = totals.contents()
    with session.transaction():
        for statement in [
            "INSERT INTO item VALUES (10, 7, 1)",
            "UPDATE item SET amount = amount + 1 RETURNING *",
            "DELETE FROM item WHERE id = 3",
            "INSERT INTO item VALUES (10) ON CONFLICT (id) DO UPDATE SET kind = 8",
            "MERGE INTO item USING (VALUES (1), (11)) v (n) ON id = n "
            "WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (n)",
            "WITH gone AS (DELETE FROM item WHERE id = 2 RETURNING *) INSERT INTO item SELECT 12, 5 FROM gone",
            "WITH more AS (INSERT INTO item VALUES (13, 9)) SELECT 1",
            "EXPLAIN ANALYZE DELETE FROM item WHERE id = 4",
        ]:
            session.execute(statement)
            totals.check()
        with session.cursor().copy("COPY item (id) FROM STDIN") as copy:
            copy.write("14\n")
        totals.check()
        assert other.contents("TABLE totals") == before
    assert set(totals.history("initiated_by, action")[1:]) == {("WRITER", "DIFFERENTIAL")}
    with session.transaction():
        session.execute("TRUNCATE item")
        assert not totals.contents()


def test_statements_of_a_function(session, totals):
    session.execute(
        """
        CREATE FUNCTION add_item(n int) RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO item VALUES (n, 7);
            BEGIN
                INSERT INTO item VALUES (n + 100, 7);
                RAISE division_by_zero;
            EXCEPTION WHEN division_by_zero THEN END;
            RETURN (SELECT items FROM totals WHERE kind = 7);
        END $$
        """
    )
    assert session.rows("SELECT add_item(n) FROM generate_series(21, 23) n") == [(1,), (2,), (3,)]
    # Here the outer statement has rows that are not captured yet.
    session.execute("UPDATE item SET amount = add_item(id + 30) WHERE id < 4")
    totals.check()


def test_a_rollback_takes_back_a_refresh_but_not_the_need_for_it(session, totals):
    session.execute(
        """
        CREATE TABLE job (id int);
        CREATE FUNCTION add_item() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO item VALUES (NEW.id, 7); RETURN NEW; END';
        CREATE TRIGGER add_item BEFORE INSERT ON job FOR EACH ROW EXECUTE FUNCTION add_item();
        CREATE TABLE aside (id int);
        CREATE FUNCTION try_write(n int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
            BEGIN
                INSERT INTO aside VALUES (1);
                RAISE division_by_zero;
            EXCEPTION WHEN division_by_zero THEN END;
            RETURN n;
        END $$
        """
    )
    with session.transaction():
        session.execute("INSERT INTO job VALUES (20) RETURNING try_write(id)")
        totals.check()
        session.execute("SAVEPOINT s; DELETE FROM item; ROLLBACK TO s")
        totals.check()


@pytest.mark.parametrize("deferral", ["", "DEFERRABLE INITIALLY DEFERRED"])
def test_a_cascade_is_one_refresh(session, deferral):
    session.execute(f"{ITEMS}; {KINDS}")
    session.execute(f"ALTER TABLE item ADD FOREIGN KEY (kind) REFERENCES kind ON DELETE CASCADE {deferral}")
    table = immediate(session, "named", NAMED)
    with session.transaction():
        session.execute("INSERT INTO item VALUES (10, 1)")
        table.check()
        session.execute("DELETE FROM kind WHERE id = 1")
        table.check()
    assert table.history("changes_read")[1:] == [(1,), (5,)]


@pytest.mark.parametrize("end", ["COMMIT", "PREPARE TRANSACTION 'immediate'"])
def test_a_deferred_trigger_is_followed_before_the_commit(session, totals, end):
    session.execute(
        """
        CREATE TABLE job (id int);
        CREATE FUNCTION add_item() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO item VALUES (NEW.id, 7); RETURN NEW; END';
        CREATE CONSTRAINT TRIGGER add_item AFTER INSERT ON job INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION add_item()
        """
    )
    session.execute(f"BEGIN; INSERT INTO job VALUES (20); {end}")
    if end != "COMMIT":
        session.execute("COMMIT PREPARED 'immediate'")
    totals.check()
    assert totals.history("initiated_by, changes_read")[1:] == [("WRITER", 1)]


def test_chains_and_diamonds(session, totals):
    top = immediate(session, "top", "SELECT max(total) AS most FROM totals")
    shares = immediate(session, "shares", "SELECT id, amount, total, most FROM item JOIN totals USING (kind), top")
    deferred = StreamTable(session, "deferred", "SELECT count(*) FROM shares WHERE total = most")
    with session.transaction():
        session.execute("UPDATE item SET amount = 100 WHERE id = 1")
        for table in (totals, top, shares):
            table.check()
    assert shares.history("initiated_by").count(("WRITER",)) == 1
    deferred.follow()


def test_on_a_deferred_table(session, new_user):
    totals = StreamTable.totals(session)
    top = immediate(session, "top", "SELECT max(total) AS most FROM totals")
    session.execute("UPDATE item SET amount = 100 WHERE id = 1")
    assert not totals.is_current()
    with session.transaction():
        totals.follow()
        top.check()

    joined = immediate(session, "joined", "SELECT id, total FROM item JOIN totals USING (kind)")
    session.execute("DELETE FROM item WHERE id = 1")
    for table in (totals, top, joined):
        table.check()

    user = new_user()
    session.execute("GRANT SELECT ON totals TO public")
    with raises("42501", "TRIGGER"):
        immediate(user, "foreign_top", "SELECT max(total) FROM totals")


def test_ddl_is_followed_as_it_ends(session):
    session.execute(
        """
        CREATE TABLE event (day int, amount int) PARTITION BY LIST (day);
        CREATE TABLE loose (LIKE event);
        INSERT INTO loose VALUES (2, 20);
        CREATE FUNCTION weigh(int) RETURNS numeric IMMUTABLE RETURN $1;
        CREATE VIEW counted AS SELECT day FROM event
        """
    )
    table = immediate(session, "days", "SELECT day, sum(weigh(day)) FROM counted GROUP BY day")
    with session.transaction():
        for statement in [
            "CREATE TABLE first PARTITION OF event FOR VALUES IN (1)",
            "INSERT INTO first VALUES (1, 10)",
            "ALTER TABLE event ATTACH PARTITION loose FOR VALUES IN (2)",
            "INSERT INTO event VALUES (2, 5)",
            "CREATE OR REPLACE FUNCTION weigh(int) RETURNS numeric IMMUTABLE RETURN $1 * 2",
            "CREATE OR REPLACE VIEW counted AS SELECT day FROM event WHERE amount > 5",
            triggers_off("loose"),
            "INSERT INTO loose VALUES (2, 30)",
            "TRUNCATE first",
            "INSERT INTO event VALUES (1, 10)",
            "ALTER TABLE event DETACH PARTITION loose",
            "DROP TABLE first",
        ]:
            before = table.contents()
            session.execute(statement)
            table.check()
            assert table.contents() != before or "CREATE TABLE" in statement or "DISABLE" in statement


def test_a_failure_is_the_writers(session, totals):
    ratios = immediate(session, "ratios", "SELECT id, 100 / amount AS ratio FROM item")
    with raises("22012", 'stream table "ratios"'):
        session.execute("UPDATE item SET amount = 0 WHERE id = 1")
    ratios.alter(status="SUSPENDED")
    session.execute("UPDATE item SET amount = 0 WHERE id = 1; UPDATE item SET amount = 50 WHERE id = 1")
    totals.check()
    assert not ratios.is_current()
    ratios.alter(status="ACTIVE")
    ratios.check()
    session.execute("DELETE FROM item WHERE id = 2")
    ratios.check()


def test_a_trigger_that_feeds_its_own_table_is_stopped(session, totals):
    session.execute(
        """
        CREATE FUNCTION echo() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN UPDATE item SET amount = amount + 1 WHERE id = 1; RETURN NULL; END';
        CREATE TRIGGER echo AFTER UPDATE ON totals EXECUTE FUNCTION echo()
        """
    )
    with raises("54001"):
        session.execute("UPDATE item SET amount = 5 WHERE id = 1")
    totals.check()


def test_what_is_refused(new_cluster):
    session = new_cluster({"wal_level": "logical"}).create_database().connect()
    totals = StreamTable.totals(session, refresh_mode="IMMEDIATE")
    with raises("0A000", "cannot refresh this query differentially"):
        immediate(session, "lucky", "SELECT id FROM item WHERE random() < 0.5")
    with raises("0A000", "EXTERNAL"):
        session.execute("SELECT trickle.set_orchestration_mode('totals', 'EXTERNAL')")
    with raises("0A000", "totals"):
        set_capture(session, "WAL")
    totals.alter(refresh_mode="AUTO")
    set_capture(session, "WAL")
    with raises("0A000", "captured from the WAL"):
        totals.alter(refresh_mode="IMMEDIATE")


def test_a_switch_waits_for_open_writers_and_leaves_nothing(database, session, other):
    session.execute(ITEMS)
    before = inventory(session)
    totals = StreamTable(session, "totals", TOTALS)
    switch = "SELECT trickle.alter_stream_table('totals', refresh_mode => 'IMMEDIATE')"
    with other.transaction():
        other.execute("DELETE FROM item WHERE id = 1")
        switching = Pending(session, switch).wait_until_blocked(database.connect())
    switching.finish()
    totals.check()
    other.execute("DELETE FROM item WHERE id = 2")
    totals.check()

    totals.alter(refresh_mode="DIFFERENTIAL")
    other.execute("DELETE FROM item WHERE id = 3")
    assert not totals.is_current()
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    other.execute("DELETE FROM item WHERE id = 4")
    with raises("40001"):
        session.execute(switch)
    session.execute(f"ROLLBACK; {switch}; DROP TABLE totals")
    other.execute("DELETE FROM item")
    assert inventory(session) == before


def test_who_waits(database, session, totals):
    session.execute(f"{KINDS}; CREATE TABLE apart (id int)")
    immediate(session, "named", NAMED)
    immediate(session, "apart_count", "SELECT count(*) FROM apart")
    hasty = impatient(database)
    with session.transaction():
        session.execute("UPDATE item SET amount = 2 WHERE id = 1")
        hasty.execute("INSERT INTO apart VALUES (1); TABLE totals; TABLE item; SELECT FROM item FOR UPDATE SKIP LOCKED")
        hasty.execute("SET lock_timeout = '10ms'")
        for statement in ["INSERT INTO kind VALUES (3)", "SELECT FROM item WHERE id = 2 FOR UPDATE"]:
            with raises("55P03"):
                hasty.execute(statement)


def test_a_write_through_the_parent_of_a_source_waits_before_it_begins(database, session):
    session.execute(
        """
        CREATE TABLE whole (id int, n int) PARTITION BY LIST (id);
        CREATE TABLE piece PARTITION OF whole DEFAULT;
        INSERT INTO whole VALUES (1, 0)
        """
    )
    copy = immediate(session, "copy", "TABLE piece")
    with session.transaction():
        session.execute("INSERT INTO whole VALUES (2, 0)")
        copy.check()
        # Had it begun, it would have divided by zero.
        with raises("55P03"), impatient(database) as hasty:
            hasty.execute("SET lock_timeout = '10ms'; INSERT INTO whole SELECT 3, 1 / (count(*) - 1) FROM copy")


def test_the_holder_of_the_turn_may_truncate_while_another_waits(database, session, other):
    session.execute(f"{ITEMS}; {KINDS}")
    named = immediate(session, "named", NAMED)
    with session.transaction():
        session.execute("INSERT INTO item VALUES (10)")
        waiter = Pending(other, "INSERT INTO kind VALUES (3, 'd')").wait_until_blocked(database.connect())
        session.execute("TRUNCATE item; INSERT INTO item VALUES (1, 3)")
    assert waiter.finish() is None
    named.check()


def test_a_writer_that_waits_for_a_locked_source_leaves_the_turn_to_its_holder(database, session, other):
    session.execute(f"{ITEMS}; {KINDS}")
    named = immediate(session, "named", NAMED)
    with session.transaction():
        session.execute("LOCK item")
        waiter = Pending(other, "INSERT INTO kind VALUES (3, 'd')").wait_until_blocked(database.connect())
        session.execute("INSERT INTO item VALUES (10, 3)")
    assert waiter.finish() is None
    named.check()


def test_ddl_that_cannot_concern_a_table_does_not_wait_for_its_sources(database, session, totals, new_user):
    role = new_user().value("SELECT current_user")
    hasty = impatient(database)
    with session.transaction():
        session.execute("LOCK item")
        hasty.execute(f"CREATE OR REPLACE FUNCTION one() RETURNS int RETURN 1; ALTER ROLE {role} PASSWORD NULL")


def test_ddl_that_locks_no_relation_is_followed(session, new_user):
    owner = new_user()
    session.execute(
        f"""
        {ITEMS}; GRANT ALL ON item TO public;
        CREATE TYPE mood AS ENUM ('glum'); CREATE TABLE diary AS SELECT 'glum'::mood AS mood;
        CREATE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN n; CREATE VIEW shown AS SELECT amount FROM item;
        """
    )
    tables = [
        immediate(owner, "secured", TOTALS),
        immediate(session, "moods", "SELECT mood::text FROM diary"),
        immediate(session, "amounts", "TABLE shown"),
    ]
    for command in [
        "ALTER TYPE mood RENAME VALUE 'glum' TO 'glad'",
        "CREATE OR REPLACE VIEW shown AS SELECT f(amount) AS amount FROM item",
        "CREATE OR REPLACE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN -n",
        "ALTER TABLE item ENABLE ROW LEVEL SECURITY",
        f"ALTER ROLE {owner.value('SELECT current_user')} BYPASSRLS",
    ]:
        session.execute(command)
        for table in tables:
            table.check()


def test_an_open_cursor_and_a_deferred_key_hold_nothing_back(session, totals):
    session.execute(f"{KINDS}; ALTER TABLE item ADD FOREIGN KEY (kind) REFERENCES kind INITIALLY DEFERRED")
    with session.transaction():
        session.execute("DECLARE items CURSOR FOR TABLE item; INSERT INTO item VALUES (10)")
        totals.check()


@pytest.mark.parametrize("write", ["INSERT INTO whole SELECT generate_series(1, 3)", "COPY whole (id) FROM STDIN"])
def test_a_statement_may_call_a_function_that_writes_to_other_sources(session, totals, write):
    session.execute(
        """
        CREATE TABLE log (id int);
        CREATE FUNCTION noted() RETURNS bigint LANGUAGE sql AS $$
            INSERT INTO log VALUES (1);
            INSERT INTO item SELECT max(id) + 1 FROM item;
            SELECT sum(items) FROM totals $$;
        CREATE TABLE whole (id int, items bigint DEFAULT noted()) PARTITION BY LIST (id);
        CREATE TABLE piece PARTITION OF whole DEFAULT
        """
    )
    joined = immediate(session, "joined", "SELECT * FROM whole JOIN log USING (id)")
    if write.startswith("COPY"):
        with session.cursor().copy(write) as copy:
            copy.write("1\n2\n3\n")
    else:
        session.execute(write)
    joined.check()
    # That is another circle, where the function has read its own writes.
    assert session.rows("SELECT items FROM whole ORDER BY id") == [(10,), (11,), (12,)]


def test_an_older_transaction_does_not_turn_the_clock_back(session, other):
    session.execute("CREATE TABLE event (id int, at timestamptz DEFAULT now())")
    past = immediate(session, "past", "SELECT id FROM event WHERE at <= now()", schedule="1h")
    with session.transaction():
        other.execute("INSERT INTO event VALUES (1)")
        session.execute("INSERT INTO event VALUES (2)")
    past.check()
    assert past.shown("data_timestamp") >= session.value("SELECT max(at) FROM event")


@pytest.mark.parametrize("command", ["ALTER TABLE whole DETACH PARTITION piece", "INSERT INTO job DEFAULT VALUES"])
def test_ddl_in_a_trigger_or_that_loads_the_library_is_followed_by_the_commit(new_cluster, command):
    database = new_cluster({"shared_preload_libraries": ""}).create_database()
    session = database.connect()
    session.execute(
        """
        CREATE TABLE whole (id int) PARTITION BY LIST (id);
        CREATE TABLE piece PARTITION OF whole DEFAULT;
        INSERT INTO whole VALUES (1);
        CREATE TABLE job ();
        CREATE FUNCTION detach() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN ALTER TABLE whole DETACH PARTITION piece; RETURN NULL; END';
        CREATE TRIGGER detach AFTER INSERT ON job EXECUTE FUNCTION detach()
        """
    )
    copy = immediate(session, "copy", "TABLE whole")
    (database.connect() if command.startswith("ALTER") else session).execute(command)
    copy.check()


def test_it_is_filled_without_being_asked(session):
    totals = StreamTable.totals(session, refresh_mode="IMMEDIATE", initialize=False)
    until(lambda: totals.shown("status") == "ACTIVE")
    with session.transaction():
        session.execute("DELETE FROM item WHERE id = 1")
        totals.check()


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_every_snapshot_is_right_under_concurrent_writers(database, session, totals, isolation):
    session.execute(KINDS)
    named = immediate(session, "named", NAMED)
    differences = f"SELECT count(*) FROM (({NAMED} EXCEPT TABLE named) UNION (TABLE named EXCEPT {NAMED})) d"

    def write(seed):
        writer, chance, commits = database.connect(), random.Random(seed), 0
        for _ in range(40):
            statements = [
                f"UPDATE item SET kind = {chance.randrange(3)}, amount = amount + 1 WHERE id = {chance.randint(1, 9)}",
                f"UPDATE kind SET name = '{chance.choice('ab')}' WHERE id = {chance.randrange(3)}",
            ]
            chance.shuffle(statements)
            try:
                writer.execute(f"BEGIN ISOLATION LEVEL {isolation}; {'; '.join(statements)}; COMMIT")
                commits += 1
            except psycopg.errors.SerializationFailure:
                assert isolation != "READ COMMITTED"
                writer.execute("ROLLBACK")
            assert writer.value(differences) == 0
        return commits

    with ThreadPoolExecutor(3) as pool:
        commits = sum(pool.map(write, range(3)))
    assert session.value("SELECT sum(total) FROM totals") == 45 + commits > 45
    named.check()
