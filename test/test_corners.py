"""Corners of SQL that the fuzzer does not generate, most of them where the order of rows or of clauses matters."""

import pytest

from support.checks import StreamTable, raises

POSTS = """
    CREATE TABLE post (id int PRIMARY KEY, topic int, parent int, tags int[]);
    INSERT INTO post VALUES (1, 1, NULL, '{3,1,2}'), (2, 1, 1, '{9}'), (3, 2, 2, '{}'), (4, NULL, 3, '{7,7,5}')
"""
CHANGES = [
    "UPDATE post SET tags = '{8,6,4,0}' WHERE id IN (1, 3)",
    "INSERT INTO post VALUES (0, 1, 4, '{2,9,1}'), (5, 2, 1, NULL)",
    "DELETE FROM post WHERE id = 2",
]
LEFT_CHAIN = " ".join(f"LEFT JOIN post p{n + 1} ON p{n + 1}.id = p{n}.parent" for n in range(10))
FULL_CHAIN = " ".join(f"FULL JOIN (SELECT parent AS id FROM post WHERE id = {n}) p{n} USING (id)" for n in range(9))
INCREMENTAL = {
    "array_of_function": "SELECT id, ARRAY(SELECT 2 * t FROM unnest(tags) t) FROM post",
    "array_of_values": "SELECT id, ARRAY(VALUES (topic), (id), (-1)) FROM post",
    "first_of_function": "SELECT id, (SELECT t FROM unnest(tags) t LIMIT 1) FROM post",
    "numbered_function": "SELECT id, n.* FROM post, LATERAL (SELECT t, row_number() OVER () FROM unnest(tags) t) n",
    "regrouped_function": "SELECT id, array_agg(t) FROM post, unnest(tags) t GROUP BY id",
    "sets_after_distinct_on": "SELECT DISTINCT ON (topic) topic, unnest(tags) FROM post ORDER BY topic, id",
    "sets_as_group_key": "SELECT unnest(tags), count(*) FROM post GROUP BY 1",
    "direct_argument": "SELECT topic, rank(topic) WITHIN GROUP (ORDER BY id) FROM post GROUP BY ROLLUP (topic)",
    "distinct_rows": "SELECT count(DISTINCT (topic, parent)) FROM post",
    "first_of_sorted": "SELECT id, first_value(id) OVER () FROM (SELECT id FROM post ORDER BY id DESC) sorted",
    "left_join_chain": f"SELECT p0.id, p2.id AS grandparent, p10.topic FROM post p0 {LEFT_CHAIN}",
    "full_join_chain": f"SELECT id FROM post {FULL_CHAIN}",
}
ANCESTORS = "WITH RECURSIVE up(id) AS (SELECT p.id UNION ALL SELECT parent FROM up JOIN post USING (id))"
RECOMPUTED = {
    "order_of_recursion": f"SELECT id, ARRAY({ANCESTORS} SELECT id FROM up) FROM post p",
    "order_of_arms": "SELECT id, (SELECT topic FROM post WHERE id = p.parent UNION ALL SELECT -1 LIMIT 1) FROM post p",
    "order_of_sets": "SELECT id, unnest(tags) FROM post ORDER BY id LIMIT 2",
    "endless_recursion": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
    " SELECT id FROM post WHERE EXISTS (SELECT FROM n WHERE i > 3)",
}


def follow(session, query, actions, **options):
    table = StreamTable(session, "result", query, **options)
    table.check()
    for change in CHANGES:
        session.execute(change)
        assert table.refresh().action in actions
        table.check()


@pytest.fixture(autouse=True)
def posts(session):
    session.execute(POSTS)
    session.execute("SET statement_timeout = '60s'")


@pytest.mark.parametrize("name", INCREMENTAL)
def test_incremental(session, name):
    follow(session, INCREMENTAL[name], ("DIFFERENTIAL", "NO_DATA"))


@pytest.mark.parametrize("name", RECOMPUTED)
def test_recomputed(session, name):
    with raises("0A000", "because of"):
        session.create_stream_table("refused", RECOMPUTED[name])
    follow(session, RECOMPUTED[name], ("FULL", "NO_DATA"), refresh_mode="AUTO")


@pytest.mark.slow
def test_cycle_that_the_query_never_enters(session):
    session.execute("INSERT INTO post VALUES (10, 9, 11), (11, 9, 10)")
    query = f"SELECT id, CASE WHEN id < 10 THEN ({ANCESTORS} SELECT count(*) FROM up) END FROM post p"
    follow(session, query, ("FULL", "NO_DATA"))


def test_nested_expressions_do_not_multiply(session):
    query = "SELECT id AS n FROM post"
    for _ in range(20):
        query = f"SELECT CASE WHEN n > 0 THEN n + 1 ELSE -n END AS n FROM ({query} OFFSET 0) fenced"
    follow(session, query, ("DIFFERENTIAL", "NO_DATA"))
