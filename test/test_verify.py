"""verify_stream_table() tells another valid answer from a wrong one."""

import pytest

from support.checks import StreamTable, tamper

QUERIES = {
    "SELECT kind, sum(weight) AS v FROM item GROUP BY kind": "v * 2",
    "SELECT kind, string_agg(name, ',') AS v FROM item GROUP BY kind": "v || 'x'",
    "SELECT kind, id AS v FROM item ORDER BY kind LIMIT 5": "-v",
    "SELECT id, lag(id) OVER (ORDER BY kind) AS v FROM item": "-v",
    "SELECT kind, string_agg(name, ',' ORDER BY id / 200) AS v FROM item GROUP BY kind": "v || 'x'",
    "SELECT id, (SELECT id FROM item WHERE kind <= i.kind ORDER BY kind DESC LIMIT 1) AS v FROM item i": "-v",
    "SELECT kind, (array_agg(name ORDER BY kind))[1] AS v FROM item GROUP BY kind": "v || 'x'",
}


def verified(session):
    return session.rows("SELECT * FROM trickle.verify_stream_table('checked')")[0]


@pytest.fixture(autouse=True)
def items(session):
    session.execute(
        """CREATE TABLE item (id int PRIMARY KEY, kind int, weight float8, name text);
           INSERT INTO item SELECT n, n % 2, 1.0 / n, md5(n::text) FROM generate_series(1, 300) n"""
    )


@pytest.mark.parametrize("query", QUERIES, ids=range(len(QUERIES)))
def test_scan_order_is_no_fault_but_a_changed_value_is(session, query):
    table = StreamTable(session, "checked", query)
    session.execute("UPDATE item SET id = id WHERE id < 200")
    assert not table.is_current()
    assert verified(session) == (0, 0)
    tamper(session, f"UPDATE checked SET v = {QUERIES[query]}", "checked")
    assert min(verified(session)) > 0


def test_a_list_with_no_ties_must_be_in_its_order(session):
    session.execute(
        """CREATE TABLE way AS SELECT 1 AS sign;
           CREATE FUNCTION way() RETURNS int IMMUTABLE LANGUAGE plpgsql
           AS $$ DECLARE n int; BEGIN EXECUTE 'TABLE way' INTO n; RETURN n; END $$"""
    )
    StreamTable(session, "checked", "SELECT array_agg(id ORDER BY id * (way() + kind * 0)) FROM item")
    session.execute("UPDATE way SET sign = -1; DISCARD PLANS")
    assert verified(session) == (1, 1)
