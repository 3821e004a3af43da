"""Property graphs, and the SQL that GRAPH_TABLE compiles to."""

import psycopg
import pytest

from support.checks import StreamTable, raises
from support.graphs import SOCIAL, SOCIAL_GRAPH, graph_rows


@pytest.fixture(autouse=True)
def social(session):
    session.execute(SOCIAL)
    session.execute("SELECT trickle.create_property_graph(%s)", (SOCIAL_GRAPH,))


def walks(least, most, step="k.src = w.at", to="k.dst"):
    """The oracle for quantifiers."""
    return f"""WITH RECURSIVE w (start, at, edges, seen, total) AS (
            SELECT id, id, '{{}}'::int[], ARRAY[id], NULL::bigint FROM person
            UNION ALL
            SELECT start, {to}, edges || k.id, seen || {to}, coalesce(total, 0) + k.since FROM w JOIN knows k ON {step}
            WHERE cardinality(edges) < {most}
        ), walk AS (SELECT * FROM w WHERE cardinality(edges) >= {least})"""


EITHER = ("w.at IN (k.src, k.dst)", "k.src + k.dst - w.at")
PAIRS = "COLUMNS (a.id AS a, b.id AS b)"
MATCHES = {
    "(a IS person) COLUMNS (a.*)": "SELECT id, name, age FROM person",
    "(a:company WHERE a.name > 'A') COLUMNS (a.name, a.loud)": "SELECT name, upper(name) FROM company WHERE name > 'A'",
    "(a IS person|company) COLUMNS (a.name, a.age)": "SELECT name, age FROM person UNION ALL SELECT name, NULL "
    "FROM company",
    "(a IS named & !person) COLUMNS (a.name)": "SELECT name FROM company",
    "(a IS %) COLUMNS (a.name)": "SELECT name FROM person UNION ALL SELECT name FROM company",
    f"(a)-[IS knows]->(b) {PAIRS}": "SELECT src, dst FROM knows",
    f"(a)<-[IS knows]-(b) {PAIRS}": "SELECT dst, src FROM knows",
    f"(a)-[:knows]-(b) {PAIRS}": "SELECT src, dst FROM knows UNION ALL SELECT dst, src FROM knows WHERE src <> dst",
    f"(a IS company)<->(b) {PAIRS}": "SELECT company, person FROM works_at",
    f"(a)->(b) {PAIRS}": "SELECT src, dst FROM knows UNION ALL SELECT person, company FROM works_at",
    "(a)-[e IS knows|employment WHERE e.since > 2001]->() COLUMNS (e.since, e.role)": """
        SELECT since, NULL FROM knows WHERE since > 2001 UNION ALL SELECT since, role FROM works_at
        WHERE since > 2001""",
    f"(a)-[IS knows]->(b) WHERE a.age < b.age OR b.age IS NULL {PAIRS}": """
        SELECT a.id, b.id FROM person a, knows, person b WHERE (a.id, b.id) = (src, dst)
        AND (a.age < b.age OR b.age IS NULL)""",
    f"(a)-[IS knows]->(b), (a)-[IS employment]->(c), (b)-[IS employment]->(c) {PAIRS}": """
        SELECT src, dst FROM knows, works_at x, works_at y
        WHERE (x.person, y.person, x.company) = (src, dst, y.company)""",
    f"(a IS person), (b IS company) {PAIRS}": "SELECT p.id, c.id FROM person p, company c",
    "(a)-[IS knows]->()-[IS knows]->(a) COLUMNS (a.id)": "SELECT x.src FROM knows x, knows y "
    "WHERE (x.dst, y.dst) = (y.src, x.src)",
    f"(a IS company)-[IS knows]->(b) {PAIRS}": "SELECT 1, 1 WHERE false",
    f"(a)-[IS knows]->{{1,4}}(b) {PAIRS}": f"{walks(1, 4)} SELECT start, at FROM walk",
    f"(a IS person)-[IS knows]->{{,2}}(b) {PAIRS}": f"{walks(0, 2)} SELECT start, at FROM walk",
    f"(a IS person)-[IS knows]->?(b) {PAIRS}": f"{walks(0, 1)} SELECT start, at FROM walk",
    "(a IS person)-[k IS knows]->?() COLUMNS (k.id)": f"{walks(0, 1)} SELECT edges[1] FROM walk",
    f"(a)-[IS knows]-{{3}}(b) {PAIRS}": f"{walks(3, 3, *EITHER)} SELECT start, at FROM walk",
    f"(a)-[e IS knows WHERE e.since > 2001]->{{1,3}}(b) {PAIRS}": f"""
        {walks(1, 3, 'k.src = w.at AND k.since > 2001')} SELECT start, at FROM walk""",
    f"(a)((x)-[IS knows]->(y) WHERE x.id < y.id){{1,3}}(b) {PAIRS}": f"""
        {walks(1, 3, 'k.src = w.at AND k.src < k.dst')} SELECT start, at FROM walk""",
    "(a IS person)-[e IS knows]->{0,3}(b) COLUMNS (a.id, count(e) AS n, array_agg(e.id) AS path, sum(e.since) AS "
    "total, max(e.id) AS top)": f"""
        {walks(0, 3)} SELECT start, cardinality(edges), nullif(edges, '{{}}'), total,
        (SELECT max(x) FROM unnest(edges) x) FROM walk""",
    f"TRAIL (a)-[IS knows]-{{1,3}}(b) {PAIRS}": f"""
        {walks(1, 3, *EITHER)} SELECT start, at FROM walk
        WHERE cardinality(edges) = (SELECT count(DISTINCT x) FROM unnest(edges) x)""",
    f"ACYCLIC (a)-[IS knows]->{{1,4}}(b) {PAIRS}": f"""
        {walks(1, 4)} SELECT start, at FROM walk
        WHERE cardinality(seen) = (SELECT count(DISTINCT x) FROM unnest(seen) x)""",
    f"SIMPLE (a)-[IS knows]->{{1,4}}(b) {PAIRS}": f"""
        {walks(1, 4)} SELECT start, at FROM walk
        WHERE cardinality(seen) - (start = at)::int = (SELECT count(DISTINCT x) FROM unnest(seen) x)""",
    f"TRAIL (a)-[IS knows]->+(b) {PAIRS}": f"""
        {walks(1, 20, 'k.src = w.at AND k.id <> ALL (edges)')} SELECT start, at FROM walk""",
    "ACYCLIC (a IS person WHERE a.age > 28)-[e IS knows]-*(b) "
    "COLUMNS (a.id, array_agg(e.id) AS path, sum(e.since) AS total)": f"""
        {walks(0, 20, f'{EITHER[0]} AND {EITHER[1]} <> ALL (seen)', EITHER[1])}
        SELECT start, nullif(edges, '{{}}'), total FROM walk WHERE start IN (SELECT id FROM person WHERE age > 28)""",
    f"SIMPLE (a)-[IS knows]->{{2,}}(b) {PAIRS}": f"""
        {walks(2, 7)} SELECT start, at FROM walk
        WHERE cardinality(seen) - (start = at)::int = (SELECT count(DISTINCT x) FROM unnest(seen) x)""",
    "ANY SHORTEST (a IS person)-[e IS knows]->*(b) COLUMNS (a.id AS a, b.id AS b, count(e) AS n)": f"""
        {walks(0, 7)} SELECT start, at, min(cardinality(edges)) FROM walk GROUP BY 1, 2""",
    "ANY SHORTEST (a)-[e IS knows]->{2,4}(b) COLUMNS (a.id AS a, b.id AS b, count(e.id) AS n)": f"""
        {walks(2, 4)} SELECT start, at, min(cardinality(edges)) FROM walk GROUP BY 1, 2""",
    "ANY (a)(()-[IS knows]->()-[e IS knows]->())+(b), (b)-[IS employment]->(c) "
    "COLUMNS (a.id, c.name, count(e) AS n)": f"""
        {walks(1, 8)} SELECT start, name, min(cardinality(edges)) / 2 FROM walk, works_at, company
        WHERE cardinality(edges) % 2 = 0 AND person = at AND company = id GROUP BY start, at, name""",
    """("A b" IS person /* ) */ WHERE "A b".name <> ')' -- ]
        AND EXISTS (SELECT FROM works_at w WHERE w.person = "A b".id)) COLUMNS ($x$,$x$ || "A b".name AS "from")""": """
        SELECT ',' || name FROM person WHERE id IN (SELECT person FROM works_at)""",
}
CHANGES = [
    "INSERT INTO person VALUES (7, 'Gil', 20); INSERT INTO knows VALUES (20, 7, 1, 2010), (21, 3, 7, 2011)",
    "UPDATE person SET age = 99 WHERE id = 2; UPDATE knows SET dst = 5, since = 1990 WHERE id = 2",
    "DELETE FROM knows WHERE id = 1; DELETE FROM works_at WHERE person = 1; UPDATE company SET name = 'Z' WHERE id = 1",
]


@pytest.mark.parametrize("pattern", MATCHES, ids=range(len(MATCHES)))
def test_a_pattern_matches_what_plain_sql_does_also_in_a_stream_table(session, pattern):
    query = f"SELECT * FROM GRAPH_TABLE (social MATCH {pattern})"
    assert graph_rows(session, query) == session.contents(MATCHES[pattern])
    table = StreamTable(session, "matches", query)
    for change in CHANGES:
        session.execute(change)
        assert table.refresh().action in ("DIFFERENTIAL", "NO_DATA")
        assert table.contents() == session.contents(MATCHES[pattern])


def test_shortest_paths_follow_edges_that_come_and_go_in_a_graph_with_cycles(session):
    edges = "SELECT {} + n, 1 + floor(random() * 30), 1 + floor(random() * 30) FROM generate_series(1, {}) n".format
    session.execute(
        f"""SELECT setseed(0.5); INSERT INTO person SELECT generate_series(7, 30);
            INSERT INTO knows {edges(100, 45)}"""
    )
    table = StreamTable(
        session,
        "routes",
        """SELECT * FROM GRAPH_TABLE (social MATCH ANY SHORTEST (a WHERE a.id < 9)-[e IS knows]->+(b)
           COLUMNS (a.id AS a, b.id AS b, count(e) AS n, array_agg(e.src) AS sources, array_agg(e.dst) AS ends))""",
    )
    distances = """WITH RECURSIVE w (a, b, n) AS (SELECT src, dst, 1 FROM knows WHERE src < 9
                   UNION SELECT a, dst, n + 1 FROM w JOIN knows ON src = b WHERE n < 30)
                   SELECT a, b, min(n) FROM w GROUP BY a, b"""
    for round in range(2, 20):
        session.execute(f"DELETE FROM knows WHERE random() < 0.1; INSERT INTO knows {edges(100 * round, 5)}")
        assert table.refresh().action == "DIFFERENTIAL"
        routes = "SELECT a, b, n FROM routes WHERE a || ends = sources || b AND cardinality(ends) = n"
        assert session.contents(routes) == session.contents(distances)
    assert session.rows("SELECT * FROM trickle.verify_stream_table('routes')") == [(0, 0)]


def test_it_stands_wherever_a_table_can(session):
    query = """WITH x AS (SELECT * FROM graph_table(public.social MATCH (c IS company) COLUMNS (c.id)))
        SELECT p.id, g.n, 'graph_table(' FROM person p, GRAPH_TABLE (social MATCH (a
        WHERE a.id = p.id)-[IS knows]->(b) COLUMNS (b.name)) g (n)
        LEFT JOIN GRAPH_TABLE (social MATCH (c IS company) COLUMNS (c.name AS firm)) ON false WHERE p.id IN (TABLE x)"""
    expected = (
        "SELECT src, name, 'graph_table(' FROM knows, person p WHERE p.id = dst AND src IN (SELECT id FROM company)"
    )
    assert graph_rows(session, query) == session.contents(expected)
    assert session.value("SELECT trickle.graph_sql('SELECT 1 AS graph_table')") == "SELECT 1 AS graph_table"


def fails_at(session, call, marked, sqlstate):
    """The error must point where the text has a ^."""
    with pytest.raises(psycopg.Error) as caught:
        session.execute(call, (marked.replace("^", ""),))
    error = caught.value
    assert (error.sqlstate, error.diag.internal_query) == (sqlstate, marked.replace("^", "")), str(error)
    assert int(error.diag.internal_position) == marked.index("^") + 1, str(error)


@pytest.mark.parametrize(
    "marked, sqlstate",
    [
        ("^nothing MATCH (a) COLUMNS (a.id)", "42P01"),
        ("^person MATCH (a) COLUMNS (a.id)", "42809"),
        ("social ^(a) COLUMNS (a.id)", "42601"),
        ("social MATCH (é IS ^robot) COLUMNS (é.id)", "42704"),
        ("social MATCH ^(a IS knows) COLUMNS (a.id)", "42704"),
        ("social MATCH (a IS person) COLUMNS (a.^secret)", "42703"),
        ("social MATCH (a IS person) COLUMNS (^secret AS s)", "42703"),
        ("social MATCH (a IS company) COLUMNS (a.^age)", "42703"),
        ("social MATCH (a IS person WHERE 'é' || a.name ^+ 1 > 0) COLUMNS (a.id)", "42883"),
        ("social MATCH (a) COLUMNS (^nope(a.id) AS x)", "42883"),
        ("social MATCH (a) COLUMNS (^b.id)", "42P01"),
        ("social MATCH (a) COLUMNS (^a.id + 1)", "42601"),
        ("social MATCH (a)-[e]^>(b) COLUMNS (a.id)", "42601"),
        ("social MATCH (a)^-[a]->(b) COLUMNS (a.id)", "42712"),
        ("social MATCH (a)-[e]->^{3,2}(b) COLUMNS (a.id)", "42601"),
        ("social MATCH (a)-[e]->{1,^99999999999}(b) COLUMNS (a.id)", "54001"),
        ("social MATCH (a)-[e]->{1,2}(b) COLUMNS (^e.since)", "42803"),
        ("social MATCH (a)-[e]->{1,2}(b) COLUMNS (^count(*) AS n)", "42803"),
        ("social MATCH (a) COLUMNS (a.id, ^row_number() OVER () AS n)", "42803"),
        ("social MATCH (a)-[e]->{2}(b) COLUMNS ((SELECT max(id + ^e.since) FROM company) AS n)", "42803"),
        ("social MATCH (a)-[e]->{2}(b) COLUMNS (array_agg(e.since ^ORDER BY 1) AS n)", "0A000"),
        ("social MATCH (a WHERE a.age > ^id) COLUMNS (a.id)", "42703"),
        ("social MATCH ^(a)-{1,9}(b) COLUMNS (a.id)", "54001"),
        ("social MATCH ^ANY SHORTEST (a)->(b) COLUMNS (a.id)", "0A000"),
        ("social MATCH ^ALL SHORTEST (a)->+(b) COLUMNS (a.id)", "0A000"),
        ("social MATCH ^(a)-[IS knows]->+(b) COLUMNS (a.id)", "42601"),
        ("social MATCH TRAIL (a)^->+(b) COLUMNS (a.id)", "0A000"),
        ("social MATCH TRAIL (a)-[e IS knows WHERE e.since > ^a.age]->+(b) COLUMNS (a.id)", "0A000"),
        ("social MATCH (a WHERE EXISTS (SELECT FROM knows ^a)) COLUMNS (a.id)", "42601"),
        ("social MATCH (a WHERE a.name = ^') COLUMNS (a.id)", "42601"),
    ],
)
def test_errors_point_at_their_place(session, marked, sqlstate):
    fails_at(
        session, "SELECT trickle.create_stream_table('t', %s)", f"SELECT 'ü', * FROM GRAPH_TABLE ({marked})", sqlstate
    )


def test_errors_after_a_graph_table_do_too(session):
    marked = "SELECT * FROM GRAPH_TABLE (social MATCH (a)->{1,3}(b) COLUMNS (a.id)) ORDER BY ^nope"
    fails_at(session, "SELECT trickle.explain(%s)", marked, "42703")


@pytest.mark.parametrize(
    "marked, sqlstate",
    [
        ("VERTEX TABLES (^nothing)", "42P01"),
        ("VERTEX TABLES (^bare)", "42P17"),
        ("VERTEX TABLES (bare KEY (^nope))", "42703"),
        ("VERTEX TABLES (person, company AS ^person)", "42712"),
        ("VERTEX TABLES (person PROPERTIES (^age + 1))", "42601"),
        ("VERTEX TABLES (person PROPERTIES (age + ^nope AS x))", "42703"),
        ("VERTEX TABLES (person PROPERTIES (^max(age) AS x))", "0A000"),
        ("VERTEX TABLES (person PROPERTIES (age, id AS ^age))", "42710"),
        ("VERTEX TABLES (person, company PROPERTIES (name AS ^age))", "42804"),
        ("VERTEX TABLES (person LABEL x, company LABEL ^x)", "42P17"),
        ("VERTEX TABLES (person) EDGE TABLES (knows SOURCE ^person DESTINATION person)", "42P17"),
        ("VERTEX TABLES (person) EDGE TABLES (works_at SOURCE person DESTINATION ^company)", "42704"),
        (
            "VERTEX TABLES (person) EDGE TABLES (knows SOURCE KEY (src, dst) REFERENCES ^person DESTINATION person)",
            "42P17",
        ),
        (
            "VERTEX TABLES (person) EDGE TABLES (knows SOURCE KEY (^src) REFERENCES person (name) DESTINATION person)",
            "42883",
        ),
        ("VERTEX TABLES (person); ^DROP TABLE person", "42601"),
    ],
)
def test_a_bad_graph_is_refused_at_its_place(session, marked, sqlstate):
    session.execute("CREATE TABLE bare (id int)")
    fails_at(session, "SELECT trickle.create_property_graph(%s)", f"CREATE PROPERTY GRAPH g {marked}", sqlstate)


EVERYTHING = "SELECT * FROM GRAPH_TABLE (social MATCH (a)-[e]->(b) COLUMNS (a.name, e.since, b.loud))"


def definition(session):
    return session.value("SELECT definition FROM trickle.property_graphs")


def test_the_view_shows_a_statement_with_the_defaults_filled_in(session):
    before, rows = definition(session), graph_rows(session, EVERYTHING)
    assert "works_at AS works_at KEY (person, company) SOURCE KEY (person) REFERENCES person (id)" in before
    assert session.rows("SELECT graph::text, vertex_tables, edge_tables FROM trickle.property_graphs") == [
        ("social", ["person", "company"], ["knows", "works_at"])
    ]
    with raises("42P07"):
        session.execute("SELECT trickle.create_property_graph(%s)", (before,))
    session.execute("SELECT trickle.create_property_graph(%s, true)", (before,))
    session.execute("SELECT trickle.drop_property_graph('social'), trickle.drop_property_graph('social', true)")
    session.execute("SELECT trickle.create_property_graph(%s)", (before,))
    assert (definition(session), graph_rows(session, EVERYTHING)) == (before, rows)


def test_a_graph_follows_renames_and_guards_its_tables(session):
    rows = graph_rows(session, EVERYTHING)
    session.execute(
        """CREATE SCHEMA "Else"; ALTER TABLE company RENAME name TO "Na me"; ALTER TABLE company RENAME TO firm;
        ALTER TABLE person RENAME id TO "select"; ALTER TABLE knows RENAME src TO a;
        ALTER TABLE knows SET SCHEMA "Else";
        ALTER TABLE person DROP secret; ALTER VIEW social RENAME TO net"""
    )
    assert graph_rows(session, EVERYTHING.replace("social", "net")) == rows
    for drop in ["DROP TABLE works_at", "ALTER TABLE person DROP age"]:
        with raises("2BP01", "net"):
            session.execute(drop)
    with raises("42809"):
        session.execute("SELECT trickle.drop_property_graph('person')")
    session.execute("DROP TABLE works_at CASCADE")
    assert session.rows("TABLE trickle.property_graphs") == []


def test_a_graph_takes_a_grant_and_so_do_the_columns_that_are_read(session, new_user):
    user, query = new_user(), "SELECT * FROM GRAPH_TABLE (social MATCH (a IS person) COLUMNS (a.name))"
    with raises("42501", "social"):
        graph_rows(user, query)
    assert user.rows("TABLE trickle.property_graphs") == []
    session.execute("GRANT SELECT ON social TO PUBLIC")
    with raises("42501", "person"):
        graph_rows(user, query)
    session.execute("GRANT SELECT (name) ON person TO PUBLIC")
    assert graph_rows(user, query) == session.contents("SELECT name FROM person")


def test_a_view_that_only_looks_like_a_graph_does_no_harm(session):
    session.execute(
        "CREATE VIEW fake AS SELECT 'CREATE PROPERTY GRAPH g VERTEX TABLES (t)'::text AS trickle_property_graph"
    )
    with raises("42P17"):
        graph_rows(session, "SELECT * FROM GRAPH_TABLE (fake MATCH (a) COLUMNS (1 AS x))")
    assert session.value("SELECT count(*) FROM trickle.property_graphs") == 1


def test_the_capabilities_say_that_we_compile_it(session):
    assert (
        session.value(
            "SELECT details -> 'native' FROM trickle.integration_capabilities() WHERE capability = 'sql_pgq' "
            "AND enabled"
        )
        is False
    )
