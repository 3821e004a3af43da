"""What each kind of stage promises beyond the right rows for everyday queries, which the cases and the fuzzer check."""

import pytest

from support.checks import ITEMS, StreamTable, raises

# Key 0 is hot, with half of the rows.
VISITS = """
    CREATE TABLE page (id int PRIMARY KEY);
    CREATE TABLE visit (id int PRIMARY KEY, page int NOT NULL, score int NOT NULL, at timestamptz);
    INSERT INTO page SELECT generate_series(0, 999);
    INSERT INTO visit SELECT n, n % 2 * (n / 20), n, now() - n * interval '1 min' FROM generate_series(1, 20000) n;
    CREATE INDEX ON visit (page); CREATE INDEX ON visit (score); CREATE INDEX ON visit (at); ANALYZE page, visit
"""
HOT_CHANGES = ["INSERT INTO visit VALUES (0, 0, 5)", "DELETE FROM visit WHERE id = 10000"]
COLD_CHANGES = ["INSERT INTO visit VALUES (0, 7, 5)", "DELETE FROM visit WHERE id = 141"]
LEADER_CHANGES = ["DELETE FROM visit WHERE id = 20000", "UPDATE visit SET score = 20001 WHERE id = 2"]
SMALL_CHANGES = {
    "count_and_sum": ("SELECT page, count(*), sum(score) FROM visit GROUP BY page", HOT_CHANGES),
    "semi_join": ("SELECT id FROM page p WHERE EXISTS (SELECT FROM visit WHERE page = p.id)", HOT_CHANGES),
    "not_in": ("SELECT id FROM page WHERE id NOT IN (SELECT page FROM visit)", HOT_CHANGES),
    "outer_join": ("SELECT p.id, v.id AS visit FROM page p LEFT JOIN visit v ON v.page = p.id", HOT_CHANGES),
    "correlated_sum": ("SELECT id, (SELECT sum(score) FROM visit WHERE page = p.id) FROM page p", HOT_CHANGES),
    "both_sides_of_a_join": (
        "SELECT p.id, v.id AS visit FROM page p JOIN visit v ON v.page = p.id",
        ["INSERT INTO page VALUES (1000); INSERT INTO visit VALUES (0, 1000, 5)"],
    ),
    "null_keys": ("SELECT nullif(score, 5), at, count(*) FROM visit GROUP BY 1, 2", COLD_CHANGES),
    "top_k": ("SELECT id FROM visit ORDER BY score DESC LIMIT 10", LEADER_CHANGES),
    "top_per_group": (
        "SELECT * FROM (SELECT id, rank() OVER (PARTITION BY page ORDER BY score DESC) FROM visit) v WHERE rank <= 2",
        LEADER_CHANGES,
    ),
    "threshold": ("SELECT id FROM visit WHERE score > (SELECT max(score) - 5 FROM visit)", LEADER_CHANGES),
    "threshold_of_another_type": ("SELECT id FROM visit WHERE score > (SELECT avg(score) FROM visit)", LEADER_CHANGES),
    "above_all": ("SELECT id FROM visit WHERE score > ALL (SELECT score - 5 FROM visit)", LEADER_CHANGES),
    "clock_in_filter": ("SELECT count(*) FILTER (WHERE at > now() - interval '1 week') FROM visit", LEADER_CHANGES),
    "clock": ("SELECT id FROM visit WHERE at > now() - interval '1 week'", LEADER_CHANGES),
    "window": ("SELECT id, lag(score) OVER (PARTITION BY page ORDER BY id) FROM visit", COLD_CHANGES),
    "ordered_aggregate": ("SELECT page, md5(array_agg(id ORDER BY id)::text) FROM visit GROUP BY page", COLD_CHANGES),
}


def rows_and_entries_read(session):
    """Rows and index entries of sources, arrangements and stream tables. Compare only within a transaction."""
    return session.value("SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE oid >= 16384")


def follow_changes(table, *changes, actions=("DIFFERENTIAL",)):
    table.check()
    for change in changes:
        table.session.execute(change)
        outcome = table.refresh()
        assert outcome.action in actions, outcome.reason
        table.check()


@pytest.fixture
def items(session):
    session.execute(ITEMS)


def follow_items(session, query, **options):
    """Follows rows of item as they come, change and go, to the last."""
    follow_changes(
        StreamTable(session, "result", query),
        "INSERT INTO item VALUES (10, 0, -4), (11, 3, 20), (12, 1, 0)",
        "UPDATE item SET amount = 15 - 3 * amount, kind = id % 2 WHERE id IN (2, 3, 7)",
        "DELETE FROM item WHERE id IN (1, 9, 11)",
        "DELETE FROM item",
        "INSERT INTO item VALUES (1, 1, 1)",
        **options,
    )


@pytest.mark.parametrize("name", SMALL_CHANGES)
def test_work_follows_the_change(session, name):
    query, changes = SMALL_CHANGES[name]
    session.execute(VISITS)
    table = StreamTable(session, "result", query)
    for change in changes:
        session.execute(change)
        with session.transaction():
            before = rows_and_entries_read(session)
            assert table.refresh().action == "DIFFERENTIAL"
            assert 0 < rows_and_entries_read(session) - before < 500, change
    # PostgreSQL compares every pair of rows for ALL. With no NULLs, the other query has the same answer.
    if name == "above_all":
        table.query, _ = SMALL_CHANGES["threshold"]
    table.check()


@pytest.mark.parametrize(
    "creation, query, cause",
    [
        (
            """CREATE FUNCTION twice(a int) RETURNS int LANGUAGE plpgsql STABLE
               AS 'BEGIN RETURN 2 * a + (SELECT count(*) FROM item); END'""",
            "SELECT id FROM item WHERE id IN (SELECT twice(amount) FROM item)",
            "stable function twice()",
        ),
        (
            "CREATE MATERIALIZED VIEW frozen AS TABLE item",
            "SELECT id FROM item LEFT JOIN frozen USING (id)",
            'materialized view "frozen"',
        ),
        (
            """CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
               CREATE FOREIGN TABLE far (id int) SERVER nowhere""",
            "SELECT id FROM item EXCEPT TABLE far",
            'foreign table "far"',
        ),
        ("", "SELECT rank() OVER (ORDER BY clock_timestamp()) FROM item", "volatile function clock_timestamp()"),
    ],
    ids=["stable", "materialized", "foreign", "volatile"],
)
def test_differential_refuses_and_names_the_construct(session, items, creation, query, cause):
    session.execute(creation)
    with raises("0A000", cause):
        StreamTable(session, "refused", query)


def test_functions_of_pinned_settings_are_incremental(session, items):
    follow_items(
        session,
        """SELECT to_char(at, 'Day HH24'), at::date, at + interval '1 month' AS later, extract(hour FROM at),
                  concat(at, amount), format('%s', at), to_jsonb(at), amount::money
           FROM item, to_timestamp(amount * 1e5) AS at""",
    )


@pytest.mark.parametrize(
    "expression, alteration",
    [
        ("mood::text", "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"),
        ("concat(ARRAY[mood])", "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"),
        ("to_jsonb(p)", "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"),
        ("to_jsonb(p)", "ALTER TABLE person RENAME mood TO temper"),
        ("home::text", "ALTER TYPE place ADD ATTRIBUTE z int"),
        ("row_to_json(home)", "ALTER TYPE place RENAME ATTRIBUTE x TO east"),
    ],
    ids=["enum", "enum_array", "enum_in_row", "column_name", "new_attribute", "attribute_name"],
)
def test_output_of_a_type_follows_its_definition(session, expression, alteration):
    session.execute(
        """CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE place AS (x int, y int);
           CREATE TABLE person (id int PRIMARY KEY, mood mood, home place);
           INSERT INTO person VALUES (1, 'sad', (1, 2)), (2, 'glad', NULL)"""
    )
    table = StreamTable(session, "printed", f"SELECT id, {expression} AS text FROM person p")
    follow_changes(table, "INSERT INTO person VALUES (3, 'sad', (3, 4))")
    session.execute(alteration)
    table.refresh()
    follow_changes(table, "DELETE FROM person WHERE id = 1")


def nested(levels):
    return "SELECT id, amount FROM (" * levels + "TABLE item" + ") s" * levels


def grouped_arms(count):
    arms = [f"SELECT {n} AS n, count(*) FROM item GROUP BY kind" for n in range(count)]
    return " UNION ALL ".join(f"({' UNION ALL '.join(arms[first::25])})" for first in range(25))


def joined(count):
    return "SELECT i0.id FROM item i0" + "".join(f" JOIN item i{n} ON i{n}.id = i0.id" for n in range(1, count))


@pytest.mark.parametrize(
    "build, limit, unit",
    [
        (nested, 100, "levels"),
        (grouped_arms, 500, "stages"),
        (joined, 100, "tables"),
    ],
    ids=["nested", "grouped_arms", "joined"],
)
def test_query_beyond_a_limit_is_refused_quickly(session, items, build, limit, unit):
    session.execute("SET statement_timeout = '10s'")
    for call in ("explain(%s)", "create_stream_table('huge', %s)"):
        with raises("54001", f"more than {limit} {unit}"):
            session.execute(f"SELECT trickle.{call}", (build(limit + 1),))


def test_query_just_within_the_depth_limit_is_followed(session, items):
    follow_items(session, nested(98))


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id FROM page ORDER BY body DESC, id LIMIT 3",
        "SELECT id, md5(body) FROM page ORDER BY id % 2, body, id OFFSET 1 LIMIT 3",
        "SELECT DISTINCT ON (left(body, 9000)) id FROM page ORDER BY left(body, 9000), body, id",
    ],
    ids=["limit", "offset", "distinct_on"],
)
def test_sort_values_too_long_for_an_index(session, query):
    # They do not compress, and differ only after 10 kB.
    insert = """INSERT INTO page SELECT id, (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 320) n)
                                            || md5(id::text) FROM generate_series({}, {}) id"""
    session.execute("CREATE TABLE page (id int PRIMARY KEY, body text);" + insert.format(1, 8))
    follow_changes(
        StreamTable(session, "result", query),
        "DELETE FROM page WHERE id IN (SELECT id FROM result)",
        insert.format(9, 20),
        "UPDATE page SET body = CASE WHEN id % 2 = 0 THEN 'z' END WHERE id % 5 = 0",
    )


@pytest.mark.parametrize("type", ["int2", "int4", "int8", "numeric"])
def test_variance_is_exact_to_the_digit(session, type):
    extremes = {"int2": "32767", "int4": "2147483647", "int8": "9223372036854775807", "numeric": "1e40 + 1e-30"}
    functions = ", ".join(f"{name}(x)" for name in ("var_pop", "var_samp", "stddev_pop", "stddev_samp", "avg"))
    session.execute(f"CREATE TABLE sample (k int, x {type}); INSERT INTO sample VALUES (1, 1.5), (1, 7), (2, 3)")
    follow_changes(
        StreamTable(session, "spread", f"SELECT k, {functions} FROM sample GROUP BY k"),
        f"INSERT INTO sample VALUES (1, {extremes[type]}), (2, 3), (3, NULL), (1, -11.125)",
        *(["INSERT INTO sample VALUES (1, 'NaN'), (2, 'Infinity')"] if type == "numeric" else []),
        "DELETE FROM sample WHERE x > 100",
        "DELETE FROM sample WHERE x < 5",
    )


@pytest.mark.parametrize(
    "query",
    [
        "SELECT kind, product(amount), product(DISTINCT id % 2) FILTER (WHERE id > 3) AS odd FROM item GROUP BY kind",
        "SELECT product(amount), count(*) FROM item",
        "SELECT kind, product(amount) FROM item GROUP BY ROLLUP (kind)",
        "SELECT id, (SELECT product(amount) FROM item b WHERE b.kind = a.id) FROM item a",
        "SELECT id, product(amount) OVER (PARTITION BY kind ORDER BY id) FROM item",
    ],
    ids=["grouped", "one_group", "rollup", "correlated", "window"],
)
def test_aggregate_of_a_user(session, items, query):
    # Over no rows it gives 1, not NULL.
    session.execute("CREATE AGGREGATE product(numeric) (sfunc = numeric_mul, stype = numeric, initcond = 1)")
    follow_items(session, query)


ORDERED = "(SELECT id, kind FROM item ORDER BY amount DESC, id) s"
ORDER_KEEPING = {
    "array_agg": f"SELECT array_agg(id), string_agg(id::text, ',') FROM {ORDERED}",
    "limit": f"SELECT id FROM {ORDERED} LIMIT 3",
    "row_number": f"SELECT id, row_number() OVER () FROM {ORDERED}",
    "over_a_limit": "SELECT json_agg(id) FROM (SELECT id FROM item ORDER BY amount DESC, id LIMIT 4) s",
    "array": "SELECT ARRAY(SELECT id FROM item ORDER BY amount DESC, id)",
    "correlated_array": "SELECT id, ARRAY(SELECT id FROM item WHERE kind = a.id ORDER BY amount DESC, id) FROM item a",
}


@pytest.mark.parametrize("name", ORDER_KEEPING)
def test_order_of_a_subquery_is_kept(session, items, name):
    follow_items(session, ORDER_KEEPING[name])


def test_correlated_recursion(session, items):
    follow_items(
        session,
        """SELECT id, (WITH RECURSIVE up AS (SELECT a.kind AS id UNION SELECT kind FROM item JOIN up USING (id))
                       SELECT sum(id) FROM up) FROM item a""",
    )


GUARDED = {
    "case": "SELECT id, CASE WHEN kind > 2 THEN (SELECT id FROM item b WHERE b.kind = a.kind) END FROM item a",
    "or": "SELECT id, amount FROM item WHERE id > 0 OR id = (SELECT id FROM item)",
    "pushed_filter": """SELECT * FROM (SELECT amount, 100 / amount AS ratio, count(*) FROM item GROUP BY amount) s
                        WHERE amount <> 0""",
    "unused_column": "SELECT kind FROM (SELECT kind, sum(100 / amount) FROM item GROUP BY kind) s",
    "beyond_the_limit": "SELECT id, 100 / amount AS ratio FROM item ORDER BY id LIMIT 1",
    "unmatched_group": "SELECT id, (SELECT sum(100 / amount) FROM item b WHERE b.id = a.id - 1) FROM item a",
}


@pytest.mark.parametrize("name", GUARDED)
def test_error_that_postgresql_never_reaches(session, items, name):
    follow_items(session, GUARDED[name], actions=("DIFFERENTIAL", "FULL"))


SPILLING = {
    "full_join": "SELECT a.id, b.id AS other, b.label FROM node a FULL JOIN node b ON b.id = a.parent + 3000",
    "window": "SELECT id, lag(label) OVER (PARTITION BY parent ORDER BY id) FROM node",
    "recursion": """WITH RECURSIVE below AS (SELECT id, label FROM node WHERE id < 9
                        UNION SELECT n.id, b.label FROM below b JOIN node n ON n.parent = b.id) TABLE below""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPILLING)
def test_stage_spills(session, name):
    insert = "INSERT INTO node SELECT n, n / 9, md5(n::text) FROM generate_series({}, {}) n"
    session.execute("CREATE TABLE node (id int PRIMARY KEY, parent int, label text);" + insert.format(1, 6000))
    table = StreamTable(session, "spilled", SPILLING[name])
    session.execute(
        f"""UPDATE node SET parent = parent + 1, label = upper(label) WHERE id % 3 > 0;
            DELETE FROM node WHERE id % 37 = 0; {insert.format(6001, 8000)}"""
    )
    logged = []
    session.add_notice_handler(lambda notice: logged.append(notice.message_primary))
    session.execute("SET trickle.refresh_memory = '256kB'; SET log_temp_files = 0; SET client_min_messages = log")
    assert table.refresh().action == "DIFFERENTIAL"
    assert any(message.startswith("temporary file") for message in logged)
    table.check()


def test_arrangements_account_for_each_stage(session, items):
    query = "SELECT kind, sum(amount) AS total FROM item GROUP BY kind ORDER BY total DESC LIMIT 2"
    table = StreamTable(session, "best", query)

    def shown(columns):
        return session.rows(
            f"SELECT {columns} FROM trickle.arrangements WHERE stream_table = 'best'::regclass ORDER BY stage"
        )

    assert shown("stage, kind") == [(1, "fold"), (2, "linear"), (3, "top-k"), (4, "linear")]
    assert shown("relation::text")[-1] == ("best",)
    assert shown("row_count, changes_in, deltas_out") == [(3, 0, 3), (3, 0, 3), (2, 0, 2), (2, 0, 2)]

    # One group is replaced, among the best, and one is new, outside them.
    session.execute("INSERT INTO item VALUES (10, 1, 100), (11, 1, 1), (12, 5, 1), (13, 5, 2)")
    refresh_id = table.follow().refresh_id
    assert shown("row_count, changes_in, deltas_out") == [(4, 4, 6), (4, 3, 6), (2, 3, 4), (2, 2, 4)]
    assert set(shown("generation, latest_refresh_id, bytes > 0")) == {(1, refresh_id, True)}
    for relation, row_count in shown("relation::text, row_count"):
        assert session.value(f"SELECT count(*) FROM {relation}") == row_count

    assert shown("subscribers")[-1] == ({"STREAM_TABLE": 0},)
    for reader in ("first_reader", "second_reader"):
        StreamTable(session, reader, "SELECT count(*) FROM best")
    assert shown("subscribers") == [({"STREAM_TABLE": count},) for count in (1, 1, 1, 2)]

    table.repair()
    assert set(shown("generation")) == {(2,)}
