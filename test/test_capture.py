"""What one session's writes put in the feed."""

import random

import pytest

from support.checks import TOTALS, StreamTable, buffer_of, raises, retained

# More than a backend keeps before it writes batches in mid-transaction.
MANY = 40_000


def insert_many(first):
    return f"INSERT INTO item SELECT n, n % 5, n FROM generate_series({first}, {first + MANY - 1}) n"


def test_every_kind_of_write_is_captured(session, totals):
    session.execute("INSERT INTO item VALUES (10, 7, 70)")
    session.execute("UPDATE item SET kind = 8 WHERE id = 1")
    session.execute("DELETE FROM item WHERE id = 2")
    with session.cursor().copy("COPY item (id, kind) FROM STDIN") as copy:
        copy.write("11\t9\n12\t9\n")
    assert retained(session) == 5
    totals.follow()
    totals.follow("NO_DATA")


def test_rolled_back_transaction_leaves_no_change(session, totals):
    session.execute(f"BEGIN; {insert_many(100)}; INSERT INTO item VALUES (10); ROLLBACK")
    session.execute("INSERT INTO item VALUES (11)")
    assert retained(session) == 1
    totals.follow()


SAVEPOINT_SCRIPTS = {
    "rollback": "write; SAVEPOINT a; write; ROLLBACK TO a; write",
    "release": "write; SAVEPOINT a; write; RELEASE a; write",
    "released_into_a_rollback": "write; SAVEPOINT a; write; SAVEPOINT b; write; RELEASE b; ROLLBACK TO a",
    "size_flush_rolled_back": "write; SAVEPOINT a; bulk; ROLLBACK TO a; write",
    "size_flush_rolled_back_twice": "write; SAVEPOINT a; bulk; ROLLBACK TO a; bulk; ROLLBACK TO a",
    "size_flush_released_into_a_rollback": "write; SAVEPOINT a; write; SAVEPOINT b; bulk; RELEASE b; ROLLBACK TO a",
    "size_flush_before_an_inner_rollback": "write; SAVEPOINT a; bulk; SAVEPOINT b; write; ROLLBACK TO b; RELEASE a",
    "write_refresh_write": "write; refresh; write; refresh; write",
    "refresh_rolled_back": "write; SAVEPOINT a; write; refresh; ROLLBACK TO a; write",
    "refresh_rolled_back_and_repeated": "write; SAVEPOINT a; refresh; ROLLBACK TO a; refresh; write",
    "refresh_released": "write; SAVEPOINT a; write; refresh; write; RELEASE a; write",
    "inner_refresh_rolled_back": "write; SAVEPOINT a; refresh; write; SAVEPOINT b; refresh; ROLLBACK TO b",
}


def play(totals, steps):
    for number, step in enumerate(steps, 1):
        if step == "refresh":
            assert totals.refresh().action in ("DIFFERENTIAL", "NO_DATA")
            totals.check()
        else:
            writes = {"write": f"INSERT INTO item VALUES (-{number}, {number % 4})", "bulk": insert_many(number * MANY)}
            totals.session.execute(writes.get(step, step))


@pytest.mark.parametrize("script", SAVEPOINT_SCRIPTS)
def test_savepoints(totals, script):
    play(totals, ["BEGIN", *SAVEPOINT_SCRIPTS[script].split("; "), "COMMIT"])
    totals.follow()


def test_random_nests_of_savepoints(session, totals):
    choose = random.Random(1).choice
    steps = []
    for _ in range(40):
        steps.append("BEGIN")
        depth = 0
        for _ in range(25):
            step = choose(["write", "write", "refresh", "SAVEPOINT", "SAVEPOINT", "RELEASE", "ROLLBACK TO"])
            if step == "SAVEPOINT":
                depth += 1
                steps.append(f"SAVEPOINT s{depth}")
            elif step.islower():
                steps.append(step)
            elif depth:
                level = choose(range(1, depth + 1))
                steps.append(f"{step} s{level}")
                depth = level - (step == "RELEASE")
        steps.append(choose(["COMMIT", "COMMIT", "ROLLBACK"]))
    play(totals, [*steps, "refresh"])


def test_exception_block_for_each_row(session, totals):
    session.execute(
        """DO $$ BEGIN FOR n IN 100..3099 LOOP
               BEGIN INSERT INTO item VALUES (n, n % 7, n); PERFORM 1 / (n % 3);
               EXCEPTION WHEN division_by_zero THEN END;
           END LOOP; END $$"""
    )
    assert retained(session) == 2000
    assert session.value(f"SELECT count(*) FROM {buffer_of(session)}") < 100
    totals.follow()


def test_exception_block_that_flushed_keeps_the_outer_rows(session, totals):
    session.execute(
        f"""DO $$ BEGIN
                INSERT INTO item VALUES (10);
                BEGIN {insert_many(100)}; RAISE division_by_zero; EXCEPTION WHEN division_by_zero THEN END;
            END $$"""
    )
    assert retained(session) == 1
    totals.follow()


def test_deferred_trigger_writes_at_commit(session, totals):
    session.execute(
        """CREATE TABLE request (id int);
           CREATE FUNCTION grant_request() RETURNS trigger LANGUAGE plpgsql
               AS 'BEGIN INSERT INTO item VALUES (NEW.id); RETURN NULL; END';
           CREATE CONSTRAINT TRIGGER late AFTER INSERT ON request INITIALLY DEFERRED
               FOR EACH ROW EXECUTE FUNCTION grant_request()"""
    )
    session.execute("INSERT INTO request VALUES (10)")
    totals.follow()


@pytest.mark.parametrize("rest", ["", "INSERT INTO item VALUES (1, 5, 5)"])
def test_truncate_is_a_change(session, totals, rest):
    session.execute(f"INSERT INTO item VALUES (10); TRUNCATE item; {rest}")
    assert "truncated" in totals.follow("FULL").reason
    session.execute("INSERT INTO item VALUES (2)")
    totals.follow()


def test_truncate_in_place_of_a_table_new_in_this_transaction(session):
    """The table keeps its file, so only the captured TRUNCATE tells of it."""
    session.execute("BEGIN")
    totals = StreamTable.totals(session)
    session.execute("TRUNCATE item; COMMIT")
    totals.follow("FULL")


def test_rolled_back_truncate_is_no_change(session, totals):
    session.execute("BEGIN; INSERT INTO item VALUES (10); SAVEPOINT a; TRUNCATE item; ROLLBACK TO a; COMMIT")
    totals.follow()


def test_keyless_duplicates_are_counted(session):
    session.execute("CREATE TABLE bag (a int, b text); INSERT INTO bag SELECT 1, NULL FROM generate_series(1, 4)")
    copy = StreamTable(session, "copy", "TABLE bag")
    session.execute("DELETE FROM bag WHERE ctid = (SELECT min(ctid) FROM bag)")
    assert copy.follow().rows_deleted == 1
    session.execute("INSERT INTO bag TABLE bag")
    assert copy.follow().rows_inserted == 3


@pytest.mark.parametrize("storage", ["EXTERNAL", "EXTENDED"])
def test_toasted_values_outlive_their_rows(session, storage):
    session.execute(f"CREATE TABLE page (version int, body text); ALTER TABLE page ALTER body SET STORAGE {storage}")
    copy = StreamTable(session, "copy", "TABLE page")
    session.execute(
        "INSERT INTO page SELECT n % 2 + 1, string_agg(md5(n::text), '') FROM generate_series(1, 6000) n GROUP BY 1"
    )
    session.execute("INSERT INTO page VALUES (3, repeat('compressible', 50000))")
    copy.follow()
    session.execute("UPDATE page SET version = version + 10; DELETE FROM page WHERE version = 11")
    session.execute("VACUUM page")
    copy.follow()


def test_types_without_equality(session):
    session.execute("CREATE TABLE odd (j json, p point, js json[])")
    copy = StreamTable(session, "copy", "TABLE odd")
    session.execute("""INSERT INTO odd SELECT '{"a": 1}', '(1,2)', ARRAY['1'::json] FROM generate_series(1, 2)""")
    copy.follow()
    session.execute("""UPDATE odd SET j = '{"a":  1}' WHERE ctid = (SELECT min(ctid) FROM odd)""")
    copy.follow()


def test_wide_rows_and_columns_added_with_a_default(session):
    columns = ", ".join(f"c{n} int DEFAULT {n}" for n in range(70))
    session.execute(f"CREATE TABLE wide ({columns}); INSERT INTO wide (c0, c69) VALUES (1, NULL), (2, 2)")
    session.execute("ALTER TABLE wide DROP c5, ADD late text DEFAULT 'not in the tuple'")
    copy = StreamTable(session, "copy", "TABLE wide")
    session.execute("DELETE FROM wide WHERE c0 = 1; UPDATE wide SET c68 = NULL")
    copy.follow()


def test_query_that_reads_no_column(session, totals):
    session.execute("CREATE TABLE tick (at int)")
    count = StreamTable(session, "ticks", "SELECT count(*) FROM tick")
    session.execute("INSERT INTO tick VALUES (1), (2), (3); DELETE FROM tick WHERE at = 1; UPDATE tick SET at = 0")
    assert retained(session, "tick") == 4
    count.follow()


@pytest.mark.parametrize("assignment", ["note = 'unread'", "amount = amount"])
def test_update_that_changes_no_subscribed_value_writes_nothing(session, totals, assignment):
    session.execute(f"UPDATE item SET {assignment}")
    assert retained(session) == 0
    totals.follow("NO_DATA")


def test_consumers_share_one_buffer(session, totals):
    buffer = buffer_of(session)
    notes = StreamTable(session, "notes", "SELECT id, note FROM item")
    session.execute("INSERT INTO item VALUES (10, 1, 1, 'once')")
    assert (buffer_of(session), retained(session)) == (buffer, 1)
    assert session.value("SELECT count(*) FROM pg_class WHERE relname ~ '^buffer' AND relkind = 'r'") == 1
    totals.follow()
    notes.follow()


def test_capture_narrows_when_a_consumer_leaves(session, totals):
    StreamTable(session, "notes", "SELECT id, note FROM item")
    session.execute("BEGIN; UPDATE item SET amount = 0; DROP TABLE notes; UPDATE item SET kind = 5; COMMIT")
    assert session.value("SELECT captured_columns FROM trickle.sources") == ["kind", "amount"]
    totals.follow()


def test_capture_widens_between_two_writes_of_a_transaction(session, totals):
    session.execute("BEGIN; INSERT INTO item VALUES (10, 1, 1, 'narrow')")
    notes = StreamTable(session, "notes", "SELECT id, note FROM item")
    session.execute("UPDATE item SET note = 'wide', amount = 2; COMMIT")
    notes.follow()
    totals.follow()


def test_commit_after_the_buffer_was_dropped(session, totals):
    session.execute("BEGIN; INSERT INTO item VALUES (10); DROP TABLE totals; INSERT INTO item VALUES (11)")
    again = StreamTable(session, "totals", TOTALS)
    session.execute("INSERT INTO item VALUES (12); COMMIT")
    again.follow()


def test_capture_survives_a_drop_that_is_rolled_back(session, totals):
    session.execute(
        """BEGIN; INSERT INTO item VALUES (10);
           SAVEPOINT a; DROP TABLE totals; INSERT INTO item VALUES (11); ROLLBACK TO a;
           INSERT INTO item VALUES (12); COMMIT"""
    )
    totals.follow()


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO item VALUES (10) RETURNING trickle.refresh_stream_table('totals')",
        "WITH gone AS (DELETE FROM item RETURNING 1) SELECT trickle.refresh_stream_table('totals') FROM gone",
    ],
    ids=["returning", "with"],
)
def test_refresh_inside_a_statement_on_its_source_is_refused(session, totals, statement):
    with raises("55006"):
        session.execute(statement)
    totals.follow("NO_DATA")


def test_refresh_from_a_trigger_on_its_source_is_refused(session, totals):
    session.execute(
        """CREATE FUNCTION refresh_totals() RETURNS trigger LANGUAGE plpgsql
               AS $$ BEGIN PERFORM trickle.refresh_stream_table('totals'); RETURN NULL; END $$;
           CREATE TRIGGER "A" AFTER INSERT ON item FOR EACH ROW EXECUTE FUNCTION refresh_totals()"""
    )
    with raises("55006"):
        session.execute("INSERT INTO item VALUES (10), (11)")


def test_pending_deferred_constraint_does_not_stop_a_refresh(session, totals):
    session.execute("ALTER TABLE item ADD FOREIGN KEY (amount) REFERENCES item INITIALLY DEFERRED")
    session.execute("BEGIN; INSERT INTO item VALUES (10, 1, 11)")
    totals.follow()


def test_users_trigger_that_fires_first_and_changes_the_row_again(session, totals):
    session.execute(
        """CREATE FUNCTION again() RETURNS trigger LANGUAGE plpgsql
               AS 'BEGIN UPDATE item SET amount = amount + 1 WHERE id = NEW.id AND amount < 103; RETURN NULL; END';
           CREATE TRIGGER "A first" AFTER INSERT OR UPDATE ON item FOR EACH ROW EXECUTE FUNCTION again()"""
    )
    rows = StreamTable(session, "rows", "SELECT id, amount FROM item")
    session.execute("INSERT INTO item VALUES (10, 0, 100); UPDATE item SET amount = 100 WHERE id < 3")
    totals.follow()
    rows.follow()


@pytest.mark.every_turn
def test_generated_columns(cluster, session):
    kind = "VIRTUAL" if cluster.version >= 18 else "STORED"
    session.execute(f"CREATE TABLE box (side int, area int GENERATED ALWAYS AS (side * side) {kind})")
    areas = StreamTable(session, "areas", "SELECT sum(area) FROM box")
    for change in (
        "INSERT INTO box VALUES (2), (3)",
        "UPDATE box SET side = side + 1",
        "DELETE FROM box WHERE side = 3",
    ):
        session.execute(change)
        areas.follow()
