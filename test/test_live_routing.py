"""A write requeries the subscriptions that it can affect, and no others."""

import pytest

from support.live import NEWEST, TICKETS, LiveQuery
from support.waiting import until

COMMENTS = """
    CREATE TABLE comment (id int PRIMARY KEY, tenant bigint, ticket int, body text);
    INSERT INTO comment SELECT n, n % 3, n, 'c' FROM generate_series(1, 9) n;
    CREATE VIEW visible WITH (security_barrier) AS SELECT id, tenant, title FROM ticket
"""
RETITLE = "UPDATE ticket SET title = 'x' WHERE id = 1"
COMMENT = "INSERT INTO comment VALUES (20, 1, 1, 'new')"
PAIRS = "SELECT t.id * 100 + coalesce(c.id, 0) AS id, t.title, c.body FROM ticket t"

# There is a subscription for each of the tenants 0, 1 and 2. The write is to tenant 1.
CASES = {
    "parameter": ("SELECT id, title FROM ticket WHERE tenant = $1", RETITLE, 1),
    "wider type": ("SELECT id, title FROM ticket WHERE $1::bigint = tenant", RETITLE, 1),
    "expression": ("SELECT id, title FROM ticket WHERE tenant = ($1::int + 1) % 3", RETITLE, 1),
    "text": ("SELECT id, rank FROM ticket WHERE title = 't' || $1::int", "UPDATE ticket SET rank = 9 WHERE id = 1", 1),
    "moved row": ("SELECT id FROM ticket WHERE tenant = $1", "UPDATE ticket SET tenant = 2 WHERE id = 1", 2),
    "unused column": ("SELECT id, rank FROM ticket WHERE tenant > $1", RETITLE, 0),
    "constant": (
        "SELECT id FROM ticket WHERE tenant = $1 AND state = 'open'",
        "INSERT INTO ticket VALUES (30, 1, 'shut')",
        0,
    ),
    "null": ("SELECT id FROM comment WHERE tenant = $1", "INSERT INTO comment VALUES (30)", 0),
    "view": ("SELECT id, title FROM visible WHERE tenant = $1", RETITLE, 1),
    "join": (f"{PAIRS} JOIN comment c ON (c.tenant, c.ticket) = (t.tenant, t.id) WHERE t.tenant = $1", COMMENT, 1),
    "using": (f"{PAIRS} JOIN comment c USING (tenant) WHERE t.tenant = $1", COMMENT, 1),
    "left join": (f"{PAIRS} LEFT JOIN comment c ON c.tenant = t.tenant WHERE t.tenant = $1", COMMENT, 1),
    "exists": (
        "SELECT id FROM ticket t WHERE tenant = $1 AND EXISTS (SELECT FROM comment WHERE tenant = t.tenant "
        "AND id > t.id)",
        COMMENT,
        1,
    ),
    "group": ("SELECT * FROM (SELECT tenant AS id, max(title) FROM ticket GROUP BY 1) g WHERE id = $1", RETITLE, 1),
    "union": (
        "SELECT * FROM (SELECT id, tenant, title FROM ticket UNION SELECT -id, ticket, body FROM comment) u "
        "WHERE tenant = $1",
        RETITLE,
        1,
    ),
    # An equality that is no bound on the rows that matter.
    "or": ("SELECT id, title FROM ticket WHERE tenant = $1 OR id = 1", RETITLE, 3),
    "preserved side": (f"{PAIRS} LEFT JOIN comment c ON t.tenant = $1 AND c.ticket = t.id", RETITLE, 3),
    "full join": (
        "SELECT coalesce(t.id, -c.id) AS id, body FROM ticket t FULL JOIN comment c ON c.id = t.id AND c.tenant = $1",
        COMMENT,
        3,
    ),
    "window": ("SELECT * FROM (SELECT id, tenant, max(title) OVER () FROM ticket) w WHERE tenant = $1", RETITLE, 3),
    "limit": (
        "SELECT * FROM (SELECT id, tenant FROM ticket ORDER BY title DESC LIMIT 3) l WHERE tenant = $1",
        RETITLE,
        3,
    ),
    "distinct on": (
        "SELECT * FROM (SELECT DISTINCT ON (state) id, tenant FROM ticket ORDER BY state, title DESC) d "
        "WHERE tenant = $1",
        RETITLE,
        3,
    ),
    "second place": ("SELECT id, (SELECT max(title) FROM ticket) FROM ticket WHERE tenant = $1", RETITLE, 3),
    "with": ("WITH w AS (SELECT max(title) FROM ticket) SELECT id, max FROM ticket, w WHERE tenant = $1", RETITLE, 3),
    "function's argument": (
        "SELECT id, x FROM comment, upper((SELECT max(title) FROM ticket)) x WHERE tenant = $1",
        RETITLE,
        3,
    ),
    "whole row": (
        "SELECT id, to_jsonb(t) FROM ticket t WHERE tenant = $1",
        "UPDATE ticket SET note = 'x' WHERE id = 1",
        1,
    ),
}


@pytest.fixture(autouse=True)
def tables(session):
    session.execute(f"{TICKETS}; {COMMENTS}")


def requeries_for(query, subscriptions, change):
    before = query.requeries().total()
    query.session.execute(change)
    for each in subscriptions:
        each.kinds()
        each.check()
    return query.requeries().total() - before


@pytest.mark.parametrize("case", CASES)
def test_how_many_results_a_write_requeries(session, case):
    sql, change, expected = CASES[case]
    # So that every column is captured.
    LiveQuery(session, "TABLE ticket ORDER BY id LIMIT 1", name="wide")
    query = LiveQuery(session, f"{sql} ORDER BY id LIMIT 99")
    assert requeries_for(query, [query.follow(tenant) for tenant in range(3)], change) == expected


@pytest.mark.parametrize(
    "column, stored, given",
    [
        ("numeric", "1.00", "1.0"),
        ("float8", "-0", "0"),
        ("char(5)", "a", "a  "),
        ("varchar(9)", "a", "a"),
        ("interval", "1 day", "24 hours"),
        ("jsonb", "1.0", 1),
        ("text COLLATE blind", "ANN", "ann"),
    ],
)
def test_values_that_are_equal_but_not_the_same_meet(session, column, stored, given):
    session.execute("CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    session.execute(f"CREATE TABLE t (id int, value {column})")
    mine = LiveQuery(session, "SELECT id FROM t WHERE value = $1 ORDER BY id LIMIT 5").follow(given)
    assert mine.after(f"INSERT INTO t VALUES (1, '{stored}')") == ["ADD"]


def test_a_policy_routes_by_user_and_by_its_own_tables(session, new_user):
    users = [new_user() for _ in range(3)]
    session.execute(
        """GRANT SELECT ON ticket, comment TO PUBLIC; ALTER TABLE ticket ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON ticket USING (note = current_user AND id NOT IN (SELECT ticket FROM comment
        WHERE body = current_user))"""
    )
    query = LiveQuery(session, "SELECT id FROM ticket ORDER BY id LIMIT 9").grant()
    subscriptions, name = [query.follow(session=user) for user in users], users[0].value("SELECT current_user")
    for change in [
        f"UPDATE ticket SET note = '{name}' WHERE id < 3",
        f"UPDATE comment SET body = '{name}' WHERE id = 1",
    ]:
        assert requeries_for(query, subscriptions, change) == 1
    assert subscriptions[0].rows == [{"id": 2}]


def test_only_the_columns_used_are_captured(session):
    LiveQuery(session, NEWEST)
    assert session.value("SELECT captured_columns FROM trickle.sources") == ["id", "tenant", "state", "rank", "title"]


def test_a_route_follows_what_its_function_gives(new_cluster):
    session = new_cluster({"app.region": "1"}).create_database().connect()
    session.execute(
        """CREATE TABLE t (id int, region int);
        CREATE FUNCTION shift() RETURNS int STABLE LANGUAGE sql AS 'SELECT 0';
        CREATE FUNCTION here() RETURNS int STABLE LANGUAGE sql AS $$SELECT current_setting('app.region')::int +
        shift()$$"""
    )
    query = LiveQuery(session, "SELECT id FROM t WHERE region = here() ORDER BY id LIMIT 5", repair_interval="1s")
    mine = query.follow()

    def is_routed(region):
        """False also if a periodic repair has come first, and found the row by itself."""
        before = query.requeries()["change"]
        assert mine.after(f"INSERT INTO t SELECT -count(*), {region} FROM t") in (["ADD"], ["REMOVE", "ADD"])
        return query.requeries()["change"] == before + 1

    until(lambda: is_routed(1))
    assert mine.after("CREATE OR REPLACE FUNCTION shift() RETURNS int STABLE LANGUAGE sql AS 'SELECT 1'") == ["RESET"]
    until(lambda: is_routed(2))
