"""Live graph queries: which changes are followed by key, and why the others are not."""

import random

import pytest

from conftest import LOGICAL
from support.checks import raises, set_capture
from support.graphs import SOCIAL, SOCIAL_GRAPH
from support.live import LiveQuery
from support.waiting import WaitPoint, until

OLDEST = """SELECT * FROM GRAPH_TABLE (
        social MATCH (a IS person WHERE a.age > $1)-[k IS knows]->(b) COLUMNS (k.id, k.since, b.name)
    ) ORDER BY since, id LIMIT 3"""
REACH = """SELECT id, count(*) AS routes FROM GRAPH_TABLE (
        social MATCH (a IS person WHERE a.id = $1)-[IS knows]->{1,3}(b) COLUMNS (b.id)
    ) GROUP BY id HAVING count(*) < 40 ORDER BY routes DESC, id LIMIT 3"""


def prepare(session):
    session.execute(SOCIAL)
    session.execute("SELECT trickle.create_property_graph(%s)", (SOCIAL_GRAPH,))


@pytest.fixture(autouse=True)
def social(session):
    prepare(session)


def unhurried(session, *args, **options):
    """A live query that starts in a task of its own. On a busy machine the shared task would hand it over at some
    point, and a full requery would follow."""
    with session.transaction():
        query = LiveQuery(session, *args, **options)
        assert session.execute("UPDATE trickle_store.live_query SET is_slow = true").rowcount == 1
    return query


def requeries_for(subscription, change):
    before = subscription.query.requeries()
    subscription.after(change)
    return subscription.query.requeries() - before


def test_it_depends_on_exactly_the_element_tables_that_it_uses(session):
    for elements, sqlstate, words in [(["person", "knows", "likes"], "42704", "likes"), (["person"], "22023", "knows")]:
        with raises(sqlstate, words):
            LiveQuery(session, OLDEST, elements=elements)
    query = LiveQuery(session, OLDEST, elements=["knows", "person"])
    assert (query.shown("graph_elements"), query.shown("tables::text")) == (["person", "knows"], "{person,knows}")
    assert requeries_for(query.follow(0), "DELETE FROM works_at; UPDATE person SET secret = 'x'") == {}


@pytest.mark.parametrize(
    "change, kind",
    [
        ("INSERT INTO knows VALUES (10, 5, 6, 1999)", "key"),
        ("INSERT INTO knows VALUES (10, 5, 6, 2020)", "key"),
        ("UPDATE knows SET since = 1980 WHERE id IN (3, 7)", "key"),
        ("UPDATE person SET name = 'Bob' WHERE id = 2", "key"),
        ("UPDATE person SET age = 1 WHERE id = 4; UPDATE knows SET since = 0 WHERE id = 5", "key"),
        ("DELETE FROM knows WHERE id = 7", "key"),
        ("DELETE FROM knows WHERE id = 2", "removal"),
        ("UPDATE person SET age = -5 WHERE id = 2", "left the predicate"),
        ("UPDATE knows SET since = 2050 WHERE id = 1", "worse rank"),
        ("TRUNCATE knows", "uncertain coverage"),
        ("INSERT INTO knows SELECT n, 1, 2, -n FROM generate_series(10, 2000) n", "resource limit"),
    ],
)
def test_a_change_is_requeried_by_key_or_in_full_for_a_reason(session, change, kind):
    mine = unhurried(session, OLDEST).follow(0)
    counted = requeries_for(mine, change)
    assert set(counted) == {kind} and (counted[kind] == 1 or change.startswith("TRUNCATE"))
    assert kind == "key" or kind in session.value("SELECT full_requery_reasons FROM trickle.live_subscriptions")


def test_groups_that_gain_rows_are_requeried_by_key(session):
    mine = unhurried(session, REACH).follow(1)
    assert requeries_for(mine, "INSERT INTO knows VALUES (10, 2, 5, 0), (11, 2, 5, 0), (12, 1, 5, 0)") == {"key": 1}
    assert mine.rows[0]["id"] == 5
    assert requeries_for(mine, "DELETE FROM knows WHERE id = 12") == {"removal": 1}
    assert requeries_for(mine, "INSERT INTO knows SELECT n, 1, 5 FROM generate_series(20, 60) n") == {
        "left the predicate": 1
    }


def test_a_requery_by_key_that_meets_a_lock_is_tried_by_key_again(database, session):
    session.execute(
        """CREATE FUNCTION passes(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN true; END'"""
    )
    mine = unhurried(session, OLDEST.replace("IS knows", "IS knows WHERE passes(k.id)")).follow(0)
    before = mine.query.requeries()
    with WaitPoint(database, "live_put_back") as point:
        session.execute("SELECT pg_advisory_lock(7)")
        session.execute("INSERT INTO knows VALUES (10, 5, 6, 1)")
        until(point.stopped)
        session.execute("SELECT pg_advisory_unlock(7)")
        session.execute("UPDATE person SET name = 'Bob' WHERE id = 2")
    mine.catch_up()
    assert mine.rows[0]["id"] == 10
    assert set(mine.query.requeries() - before) == {"key"}


def test_a_change_that_can_take_rows_away_from_elsewhere_has_uncertain_coverage(session):
    query = OLDEST.replace("ORDER BY", "g WHERE NOT EXISTS (SELECT FROM works_at w WHERE w.since = g.id) ORDER BY")
    mine = unhurried(session, query).follow(0)
    assert requeries_for(mine, "INSERT INTO works_at VALUES (5, 1, 1)") == {"uncertain coverage": 1}
    assert requeries_for(mine, "INSERT INTO knows VALUES (10, 5, 6, 0)") == {"key": 1}


def test_a_two_phase_commit_forces_a_full_requery(new_cluster, method):
    with new_cluster(LOGICAL).scratch_database() as database:
        prepare(session := database.connect())
        query = unhurried(session, OLDEST)
        set_capture(session, method, "knows")
        mine = query.follow(0)
        assert requeries_for(mine, "INSERT INTO knows VALUES (9, 5, 6, 1)")["key"] == 1
        assert mine.after("BEGIN; INSERT INTO knows VALUES (10, 5, 6, 0); PREPARE TRANSACTION 'p'") == []
        assert requeries_for(mine, "COMMIT PREPARED 'p'") == {"two-phase commit": 1}


def test_periodic_repair_finds_what_the_feed_cannot(session):
    session.execute("CREATE FUNCTION lag() RETURNS int STABLE LANGUAGE sql AS 'SELECT 0'")
    session.execute(
        "CREATE FUNCTION least_age() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN public.lag(); END'"
    )
    query = LiveQuery(session, OLDEST.replace("$1", "least_age()"), repair_interval="200ms")
    mine = query.follow()
    assert mine.after("CREATE OR REPLACE FUNCTION lag() RETURNS int STABLE LANGUAGE sql AS 'SELECT 35'")
    until(lambda: query.requeries()["periodic repair"] > 1)


def test_a_requery_by_key_runs_as_the_subscriber(session, new_user):
    session.execute(
        """GRANT SELECT ON person, knows, social TO PUBLIC; ALTER TABLE person ENABLE ROW LEVEL SECURITY;
        CREATE POLICY open ON person USING (secret IS NULL); UPDATE person SET secret = 'spy' WHERE id = 6"""
    )
    mine = unhurried(session, OLDEST).grant().follow(0, session=new_user())
    assert requeries_for(mine, "INSERT INTO knows VALUES (10, 5, 6, 0), (11, 5, 1, 1)") == {"key": 1}
    assert mine.rows[0]["id"] == 11
    assert requeries_for(mine, "UPDATE person SET secret = NULL") == {"key": 1} and mine.rows[0]["name"] == "Flo"


SHAPES = {
    "edges": (OLDEST, ["id"]),
    "groups": (REACH, ["id"]),
    "distinct": (
        """SELECT DISTINCT id, name FROM GRAPH_TABLE (
            social MATCH (a WHERE a.id = $1)-[IS knows]-{1,2}(b WHERE b.age > 20) COLUMNS (b.id, b.name)
        ) ORDER BY name DESC NULLS LAST, id LIMIT 4""",
        ["id"],
    ),
    "paths": (
        """SELECT path, far FROM GRAPH_TABLE (
            social MATCH TRAIL (a WHERE a.id >= $1)-[k IS knows]->{1,2}(b)
            COLUMNS (array_agg(k.id) AS path, sum(k.since) AS cost, b.name AS far)
        ) ORDER BY cost, path LIMIT 5""",
        ["path"],
    ),
    "outer join": (
        """SELECT g.*, w.role FROM GRAPH_TABLE (social MATCH (a)-[k IS knows]->(b) COLUMNS (k.id, a.age, b.id AS b)) g
        LEFT JOIN works_at w ON (w.person, w.company) = (g.b, $1) ORDER BY age DESC, b, id LIMIT 5""",
        ["b", "id"],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_random_changes_keep_the_result_exact(session, shape):
    query, dice = LiveQuery(session, *SHAPES[shape]), random.Random(shape)
    subscriptions = [query.follow(1), query.follow(2)]
    for step in range(60):
        for _ in range(dice.choice([1, 1, 3])):
            a, b, edge, number = dice.randint(1, 6), dice.randint(1, 6), dice.randint(1, 25), dice.randint(1990, 2010)
            changes = [
                *[f"INSERT INTO knows VALUES ({edge}, {a}, {b}, {number}) ON CONFLICT DO NOTHING"] * 3,
                f"DELETE FROM knows WHERE id = {edge}",
                f"UPDATE knows SET since = nullif({number}, 2000) WHERE id = {edge}",
                f"UPDATE knows SET dst = {a} WHERE id = {edge}",
                f"UPDATE person SET age = {edge * 2}, name = nullif('n{b}', 'n1') WHERE id = {a}",
                f"INSERT INTO works_at VALUES ({a}, 1, 0, 'r') "
                f"ON CONFLICT (person, company) DO UPDATE SET role = 'r{step}'",
            ]
            session.execute(dice.choice(changes))
        for each in subscriptions:
            each.kinds()
            each.check()
    assert query.requeries()["key"] >= 10


def test_a_second_match_with_the_same_key_is_an_error_at_once(session):
    query = """SELECT * FROM GRAPH_TABLE (social MATCH (a WHERE a.id = 3)-[IS knows]->(b) COLUMNS (b.id))
        ORDER BY id LIMIT 2"""
    mine = LiveQuery(session, query).follow()
    with raises("TK062"):
        mine.after("INSERT INTO knows VALUES (20, 3, 1)")
