"""Queries whose work could multiply are planned in proportion to their text, or refused, under a cap on memory."""

import os
import subprocess

import pytest

from support.checks import StreamTable, raises

MEMORY = 600 << 20
ROWS = "SELECT id, v FROM t"
SELF_JOIN = "SELECT id, a.v + b.v AS v FROM {0} a JOIN {0} b USING (id)"
TWO_ARMS = "SELECT id, v FROM {0} UNION ALL SELECT id, v FROM {0} WHERE v < 0"
DOUBLING = "SELECT id, v + v - 1 AS v FROM {0}"


def many(count, part, between=" "):
    return between.join(part.format(n=n, next=n + 1) for n in range(count))


def ctes(count, link, first=ROWS):
    links = "".join(f", c{n + 1} AS ({link.format(f'c{n}')})" for n in range(count))
    return f"WITH c0 AS ({first}){links} SELECT id, v FROM c{count}"


def views(count, link):
    links = "".join(f"; CREATE VIEW c{n + 1} AS {link.format(f'c{n}')}" for n in range(count))
    return f"CREATE VIEW c0 AS {ROWS}{links}; SELECT id, v FROM c{count}"


def correlated(count, link):
    return f"SELECT s.* FROM t o, LATERAL ({ctes(count, link, f'{ROWS} WHERE id = o.id')}) s"


def self_joins(count):
    return "SELECT id, t.v FROM t " + many(count, "JOIN t u{n} USING (id)")


LATERAL_CHAIN = many(30, ", LATERAL (SELECT s{n}.v + s{n}.v - 1 AS v OFFSET 0) s{next}")
# Each with the action of its first refresh.
PLANNED = {
    "joined_ctes": (ctes(20, SELF_JOIN), "DIFFERENTIAL"),
    "outer_joined_ctes": (ctes(6, SELF_JOIN.replace("JOIN", "LEFT JOIN")), "DIFFERENTIAL"),
    "recomputed_ctes": (ctes(20, SELF_JOIN.replace("+", "+ sign(pg_backend_pid()) +")), "FULL"),
    "correlated_ctes": (correlated(20, "SELECT id, v + 1 AS v FROM {0}"), "DIFFERENTIAL"),
    "grouped_ctes": (ctes(30, f"SELECT id, max(v) AS v FROM ({TWO_ARMS}) u GROUP BY id"), "DIFFERENTIAL"),
    "lateral_expressions": (f"SELECT id, s30.v FROM t s0 {LATERAL_CHAIN}", "DIFFERENTIAL"),
    "joined_views": (views(5, SELF_JOIN), "DIFFERENTIAL"),
    "eleven_reads": (self_joins(10), "DIFFERENTIAL"),
    "thirty_reads": (self_joins(29), "FULL"),
    "scalar_subqueries": (
        f"SELECT id, {many(60, '(SELECT sum(v + {n}) FROM t u WHERE u.v = t.v)', '+')} AS v FROM t",
        "FULL",
    ),
    "outer_joins": ("SELECT t.* FROM t " + many(40, "LEFT JOIN t u{n} ON u{n}.v = t.v + {next}"), "FULL"),
}
REFUSED = {
    "joined_views": (views(20, SELF_JOIN), "uses of views"),
    "wide_views": (views(11, f"{SELF_JOIN} WHERE a.v IN ({many(2000, '{n}', ',')})"), "repeated uses of views"),
    "correlated_ctes": (correlated(20, SELF_JOIN), "tables in one join"),
    "cube": (f"SELECT count(*) FROM t GROUP BY CUBE ({many(12, 'v + {n}', ',')})", "stages"),
    "windows": (f"SELECT {many(150, 'lag(v, v) OVER (PARTITION BY v + {n})', '+')} FROM t", "columns"),
    "correlated_expressions": (
        f"SELECT (SELECT max(s30.v) FROM t u, LATERAL (SELECT u.v + t.v AS v) s0 {LATERAL_CHAIN}) FROM t",
        "MB of memory",
    ),
}


@pytest.fixture(autouse=True)
def capped(session):
    pid = session.info.backend_pid
    # Even root may lack the right to limit another user's process.
    owner = os.stat(f"/proc/{pid}")
    as_owner = {"user": owner.st_uid, "group": owner.st_gid} if os.geteuid() == 0 else {}
    # The address sanitizer reserves terabytes.
    with open(f"/proc/{pid}/maps") as maps:
        if "libasan" not in maps.read():
            subprocess.run(["prlimit", f"--pid={pid}", f"--data={MEMORY}"], check=True, **as_owner)
    session.execute("SET statement_timeout = '60s'; SET jit = off")
    session.execute("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1)")


def prepared(session, statements):
    """Runs all but the last, which is the query."""
    setup, _, query = statements.rpartition(";")
    session.execute(setup)
    return query


@pytest.mark.parametrize("name", PLANNED)
def test_planned_in_proportion(session, name):
    statements, action = PLANNED[name]
    query = prepared(session, statements)
    session.execute("SELECT trickle.explain(%s)", (query,))
    table = StreamTable(session, "result", query, refresh_mode="AUTO")
    session.execute("INSERT INTO t VALUES (2, 1); UPDATE t SET v = 0 WHERE id = 1")
    # Otherwise the server would spend longer on its own answer than we do.
    session.execute("SET join_collapse_limit = 1; SET from_collapse_limit = 1")
    table.follow(action)


@pytest.mark.slow
@pytest.mark.parametrize("mode, action", [("DIFFERENTIAL", "DIFFERENTIAL"), ("FULL", "FULL"), ("IMMEDIATE", "NO_DATA")])
def test_thousands_of_branches(session, mode, action):
    query = many(3000, "SELECT id + {n} AS id, v FROM t", " UNION ALL ")
    table = StreamTable(session, "result", query, refresh_mode=mode)
    session.execute("INSERT INTO t VALUES (2, 5)")
    assert table.refresh().action == action
    # The server cannot plan the query itself under the cap.
    assert table.contents() == session.contents("SELECT id + n, v FROM t, generate_series(0, 2999) n")


def test_live_queries_of_those_shapes(session):
    for name, query in {"ctes": ctes(20, SELF_JOIN), "branches": many(3000, ROWS, " UNION ALL ")}.items():
        session.execute("SELECT trickle.create_live_query(%s, %s, '{id}')", (name, f"{query} ORDER BY id LIMIT 5"))


def test_expression_that_doubles_in_each_cte(session):
    table = StreamTable(session, "result", ctes(30, DOUBLING))
    session.execute("INSERT INTO t VALUES (2, 1)")
    assert table.refresh().action == "DIFFERENTIAL"
    assert table.contents() == session.contents(ROWS)


@pytest.mark.parametrize("name", REFUSED)
def test_refused(session, name):
    statements, limit = REFUSED[name]
    query = prepared(session, statements)
    for call in ("explain(%s)", "create_stream_table('result', %s)"):
        with raises("54001", limit):
            session.execute(f"SELECT trickle.{call}", (query,))


def test_live_query_of_doubling_views(session):
    query = prepared(session, views(20, SELF_JOIN))
    with raises("54001", "uses of views"):
        session.execute("SELECT trickle.create_live_query('q', %s, '{id}')", (query,))
