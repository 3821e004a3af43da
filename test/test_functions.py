"""Queries that call functions which are not IMMUTABLE."""

import pytest

from support import churn
from support.checks import StreamTable, raises
from support.waiting import until

HELPERS = """
    CREATE FUNCTION shout(word text, times int = 2) RETURNS text LANGUAGE sql AS 'SELECT repeat(upper(word), times)';
    CREATE FUNCTION tag_of(who int) RETURNS varchar STRICT LANGUAGE sql AS 'SELECT tag FROM other WHERE id = who';
    CREATE FUNCTION best(who int) RETURNS int IMMUTABLE LANGUAGE sql
        BEGIN ATOMIC SELECT amount FROM other WHERE part = who ORDER BY score DESC, id; END;
    CREATE FUNCTION via_best(who int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT best(who)';
    CREATE FUNCTION twice(n int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 2 * n; END';
    CREATE FUNCTION larger(int, int) RETURNS int LANGUAGE sql AS 'SELECT greatest($1, $2)';
    CREATE AGGREGATE largest(int) (sfunc = larger, stype = int, combinefunc = larger);
    CREATE FUNCTION size_of(who int) RETURNS bigint STRICT RETURN (SELECT count(*) FROM other WHERE part = who);
    CREATE FUNCTION either(anyelement, anyelement) RETURNS anyelement LANGUAGE sql AS 'SELECT coalesce($1, $2)';
    CREATE FUNCTION both_tags(who int) RETURNS text LANGUAGE sql AS 'SELECT shout(tag_of(who)) || tag_of(who + 1)';
    CREATE FUNCTION peers(who int) RETURNS TABLE (peer bigint, label text) STRICT LANGUAGE sql
        AS 'SELECT id, shout(tag) FROM other WHERE rank = who';
    CREATE FUNCTION rows_of(who int) RETURNS SETOF other STABLE LANGUAGE sql AS 'SELECT * FROM other WHERE id = who'
"""


@pytest.fixture(autouse=True)
def tables(session):
    churn.create(session, "entry", 60)
    churn.create(session, "other", 90)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, shout(tag), shout(times => part, word => 'x') AS named, either(amount, 0.0) FROM entry",
        "SELECT id, tag_of(rank), via_best(part), size_of(part), both_tags(id) FROM entry",
        "SELECT tag_of(id) AS label, tag_of(count(*)::int) FROM entry GROUP BY tag_of(id) HAVING tag_of(id) > 'a'",
        "SELECT e.id, p.*, r.amount FROM entry e, peers(e.rank) p LEFT JOIN LATERAL rows_of(e.id) r ON true",
        "SELECT part, largest(twice(rank)), largest(part) OVER (ORDER BY part) AS so_far FROM entry GROUP BY part",
    ],
    ids=["pure", "scalar", "grouped", "sets", "unlabelled"],
)
def test_sql_functions_are_part_of_the_query(session, query):
    session.execute(HELPERS)
    churn.follow(StreamTable(session, "called", query), "entry", "other")


def test_a_replaced_body_or_table_takes_effect(session):
    session.execute(HELPERS)
    table = StreamTable(session, "called", "SELECT id, tag_of(id) FROM entry", refresh_mode="AUTO")
    session.execute(
        """ALTER TABLE other RENAME TO old; CREATE TABLE other AS SELECT id, 'new' AS tag FROM old;
           DROP TABLE old CASCADE"""
    )
    table.follow("REINITIALIZE")
    session.execute("UPDATE other SET tag = 'newer' WHERE id = 1")
    table.follow()
    session.execute("ALTER TABLE other DROP tag")
    with raises("42703"):
        table.refresh()
    session.execute("CREATE OR REPLACE FUNCTION tag_of(who int) RETURNS varchar RETURN who")
    table.follow("REINITIALIZE")


@pytest.mark.parametrize(
    "definition",
    [
        "SECURITY DEFINER RETURN (SELECT count(*) FROM other)",
        "SET search_path = public RETURN (SELECT count(*) FROM other)",
        "LANGUAGE sql AS 'SELECT CASE WHEN $1 > 0 THEN hidden($1 - 1) ELSE (SELECT count(*) FROM other) END'",
        "LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM seen); END'",
    ],
    ids=["definer", "setting", "recursive", "plpgsql"],
)
def test_an_opaque_function_runs_only_when_a_table_that_it_names_has_changed(session, definition):
    session.execute(f"CREATE VIEW seen AS TABLE other; CREATE FUNCTION hidden(int) RETURNS bigint {definition}")
    table = StreamTable(session, "called", "SELECT id, hidden(part) FROM entry", refresh_mode="AUTO")
    table.follow("NO_DATA")
    session.execute("DELETE FROM other WHERE id = 1")
    table.follow("FULL")
    table.follow("NO_DATA")


@pytest.mark.parametrize(
    "value",
    [
        "random()",
        "length(current_setting(''work_mem''))",
        "(SELECT count(*) FROM pg_class)",
        "$1::date - ''2000-01-01''",
    ],
    ids=["volatile", "setting", "catalog", "date"],
)
def test_a_function_that_reads_anything_else_runs_at_every_refresh(session, value):
    session.execute(f"CREATE FUNCTION hidden(text) RETURNS float8 LANGUAGE plpgsql AS 'BEGIN RETURN {value}; END'")
    table = StreamTable(session, "called", "SELECT hidden('2001-01-01') FROM entry", refresh_mode="AUTO")
    assert table.refresh().action == "FULL"


@pytest.mark.parametrize(
    "definition",
    [
        "(word text, OUT a timestamptz, OUT b int) LANGUAGE plpgsql AS 'BEGIN a := word; END'",
        "(word text) RETURNS text LANGUAGE plpgsql AS 'DECLARE z other.at%type := word; BEGIN RETURN z; END'",
        "(word text) RETURNS text LANGUAGE plpgsql AS 'BEGIN RETURN word::instant; END'",
    ],
    ids=["out", "column", "domain"],
)
def test_a_body_that_may_read_now_as_a_time_runs_at_every_refresh(session, definition):
    session.execute(f"CREATE DOMAIN instant AS timestamptz; CREATE FUNCTION hidden {definition}")
    assert StreamTable(session, "called", "SELECT hidden('now')::text", refresh_mode="AUTO").refresh().action == "FULL"


@pytest.mark.parametrize(
    "definition",
    [
        "LANGUAGE sql RETURN (SELECT max(tag) || length(version()) FROM other WHERE id = who)",
        "LANGUAGE sql SECURITY DEFINER AS 'SELECT max(tag) FROM public.other WHERE id = who'",
        "LANGUAGE sql SET work_mem = '8MB' AS 'SELECT max(tag) FROM generate_series(1, 2), ONLY other WHERE id = who'",
        "LANGUAGE sql SECURITY DEFINER AS 'SELECT tag_of(who)'",
        "LANGUAGE sql SECURITY DEFINER RETURN tag_of(who)",
        "LANGUAGE plpgsql AS 'DECLARE t text; BEGIN SELECT tag INTO t FROM other WHERE id = who; RETURN t; END'",
    ],
    ids=["mutable", "definer", "set", "nested", "nested tree", "plpgsql"],
)
@pytest.mark.parametrize("argument", ["id", "1"])
def test_an_immutable_function_that_reads_a_table_is_not_believed(session, definition, argument):
    session.execute(f"{HELPERS}; CREATE FUNCTION label(who int) RETURNS text IMMUTABLE {definition}")
    table = StreamTable(session, "called", f"SELECT id, label({argument}) FROM entry", refresh_mode="AUTO")
    for tag in ("new", "newer"):
        session.execute("UPDATE other SET tag = %s", (tag,))
        table.refresh()
        assert session.value("SELECT label FROM called WHERE id = 1").startswith(tag)
        table.check()


def test_an_immutable_function_with_only_a_word_like_a_table_is_believed(session):
    session.execute(
        """
        CREATE FUNCTION year_of(other date, entry int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN -- Not from entry.
            RETURN (SELECT extract(year FROM other) + (1 IS DISTINCT FROM entry)::int FROM unnest('{1}'::int[]));
        END $$"""
    )
    churn.follow(StreamTable(session, "called", "SELECT id, year_of('2024-01-01', id) FROM entry"), "entry", rounds=2)


def test_a_table_that_the_owner_may_only_read_is_left_to_the_function(session, new_user):
    session.execute(f"{HELPERS}; GRANT SELECT ON other TO public")
    table = StreamTable(new_user(), "called", "SELECT tag_of(1)", refresh_mode="AUTO")
    session.execute("UPDATE other SET tag = 'new'")
    table.follow("FULL")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, (doc ->> 'due')::date FROM note",
        "SELECT r.due, count(*) FROM note, jsonb_to_record(doc) r (due timestamp, said text) GROUP BY 1",
    ],
    ids=["cast", "record"],
)
def test_a_word_such_as_today_has_the_query_itself_run_while_it_is_there(session, query):
    session.execute("""CREATE TABLE note AS SELECT 1 AS id, '{"due": "2024-03-01", "said": "now"}'::jsonb AS doc""")
    table = StreamTable(session, "due", query)
    session.execute("""INSERT INTO note VALUES (2, '{"due": "March 2, 2024"}')""")
    table.follow()
    session.execute("""INSERT INTO note VALUES (3, '{"due": "\\tTomorrow"}')""")
    for _ in range(2):
        assert "'today'" in table.follow("FULL").reason
    session.execute("DELETE FROM note WHERE id = 3")
    table.follow("FULL")
    table.follow("NO_DATA")


def test_the_scheduler_keeps_up_with_a_now_in_the_data(session):
    session.execute("CREATE TABLE note AS SELECT '2024-03-01' AS due")
    StreamTable(session, "due", "SELECT due::timestamptz FROM note", schedule="0s")
    session.execute("UPDATE note SET due = 'now'")
    seen = set()
    until(lambda: seen.add(session.value("TABLE due")) or len(seen) > 3)


def test_labels_and_dictionaries_are_part_of_the_query(session):
    session.execute("CREATE TYPE letter AS ENUM ('a', 'b', 'c', 'dd'); CREATE EXTENSION unaccent")
    table = StreamTable(session, "called", "SELECT id, tag::letter < 'c' AS early, unaccent(tag || 'é') FROM entry")
    churn.follow(table, "entry", rounds=2)
    session.execute(
        "; ".join(f"ALTER TYPE letter RENAME VALUE '{a}' TO '{b}'" for a, b in ("ax", ("dd", "a"), ("x", "dd")))
    )
    table.follow("REINITIALIZE")


def test_a_trigram_threshold_is_pinned(session, other):
    session.execute(
        """CREATE EXTENSION pg_trgm; SET pg_trgm.similarity_threshold = 0.7;
           CREATE TABLE firm AS SELECT 'acme limited' AS name"""
    )
    table = StreamTable(session, "alike", "SELECT name FROM firm WHERE name % 'acme limited'")
    other.execute("INSERT INTO firm VALUES ('acme ltd'), ('acme limited co')")
    assert other.value(table.refresh_statement) == "DIFFERENTIAL"
    assert table.contents().total() == 2
    table.check()


def test_function_of_a_rolled_up_expression_gets_a_null_in_the_total(session):
    """As a subquery it would see the column that the key is made from."""
    session.execute(
        "CREATE FUNCTION above(x int) RETURNS bigint STABLE LANGUAGE sql AS 'SELECT min(id) FROM other WHERE part > x'"
    )
    query = "SELECT above(part - 1), count(*) FROM entry GROUP BY ROLLUP (part - 1)"
    StreamTable(session, "rolled_up", query, refresh_mode="AUTO").check()
