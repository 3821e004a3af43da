"""Folded aggregates have the server's own digits, and their stored state says what format it is in."""

import os
import random

import pytest

from conftest import logged_cluster
from support.checks import StreamTable, raises
from support.cluster import Installation

SPREADS = ["var_pop", "var_samp", "stddev_pop", "stddev_samp"]
# For each kind of group, the powers of ten that its values are made of.
POWERS = [
    [0, -1, -2, 3],
    [0, -30, -61, 20],
    [-480, -495, -499, -500],
    [-500, -501, -8200, -16383],
    [0, -999, 500],
    [0, -5000, -2001],
    [3000, 0, -3],
]


def aggregates_of(column):
    return ", ".join(f"{name}({column}) AS {name}" for name in [*SPREADS, "sum", "avg"])


def random_value(dice, type, group):
    if dice.random() < 0.06:
        return dice.choice(["NULL", "0"] + (["'NaN'", "'inf'", "'-inf'", "0.000"] if type == "numeric" else []))
    if type == "numeric":
        powers = dice.sample(POWERS[group], dice.randint(1, 2))
        return " + ".join(f"{dice.randint(-9999, 9999) // dice.choice([1, 1000])}e{power}" for power in powers)
    digits, scale = {"int8": (18, 0), "numeric(38, 18)": (38, 18), "numeric(90, 45)": (90, 45)}[type]
    bound = 10 ** max(digits * (group + 1) // len(POWERS), 1) - 1
    return f"{dice.randint(-bound, bound)}e-{scale}"


@pytest.mark.every_turn
@pytest.mark.parametrize("type", ["numeric", "int8", "numeric(38, 18)", "numeric(90, 45)"])
def test_random_values_give_the_servers_digits(session, type):
    dice = random.Random(type)
    session.execute(f"CREATE TABLE sample (id serial, k int, x {type})")
    table = StreamTable(session, "result", f"SELECT k, {aggregates_of('x')} FROM sample GROUP BY k")
    for step in range(12):
        keys = [dice.randrange(4 * len(POWERS)) for _ in range(40)]
        rows = ", ".join(f"({key}, ({random_value(dice, type, key % len(POWERS))})::{type})" for key in keys)
        session.execute(f"DELETE FROM sample WHERE id % 3 = {step % 3}; INSERT INTO sample (k, x) VALUES {rows}")
        table.follow()
    table.follow("FULL", force_full=True)


@pytest.mark.every_turn
@pytest.mark.parametrize(
    "values",
    [
        pytest.param("(1e70000), (1e70000 + 1), (1e70000 - 7.5)", id="squares_overflow"),
        pytest.param("(2), (-2), (2e-35), (-2e-35), (0), (0), (0), (0)", id="root_just_below_a_half"),
    ],
)
def test_spread_at_the_edges(session, values):
    session.execute("CREATE TABLE sample (x numeric)")
    table = StreamTable(session, "result", f"SELECT {aggregates_of('x')} FROM sample")
    session.execute(f"INSERT INTO sample VALUES {values}")
    table.follow()


@pytest.mark.parametrize("name", ["sum", "avg", "variance"])
def test_overflow_is_an_error_where_the_server_has_one(session, name):
    session.execute("CREATE TABLE sample (x numeric); INSERT INTO sample VALUES (1)")
    table = StreamTable(session, "result", f"SELECT {name}(x) FROM sample")
    session.execute("INSERT INTO sample VALUES (9e131071), (9e131071)")
    for statement in (table.query, table.refresh_statement):
        with raises("22003"):
            session.execute(statement)
    session.execute("UPDATE sample SET x = 2")
    table.follow()


def test_parallel_workers_give_the_same_digits(session):
    session.execute("CREATE TABLE sample AS SELECT n % 3 AS k, (n - 700) / 7.0 AS x FROM generate_series(1, 2000) n")
    session.execute("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0")
    StreamTable(session, "result", f"SELECT k, {aggregates_of('x')} FROM sample GROUP BY k").check()


@pytest.mark.parametrize(
    "state, words",
    [
        pytest.param("set_byte({0}, 0, 3)", "does not know", id="next_version"),
        pytest.param("{0} || '\\x00'", "corrupt", id="longer"),
    ],
)
def test_state_of_an_unknown_format_is_rebuilt(session, state, words):
    session.execute("CREATE TABLE sample (x numeric); INSERT INTO sample VALUES (1), (2.5)")
    table = StreamTable(session, "result", "SELECT sum(x), max(x) FROM sample")
    fold = session.value("SELECT relation::text FROM trickle.arrangements WHERE kind = 'fold'")
    # Version 1, negated, with its sign in the lowest bit.
    assert session.value(f"SELECT get_byte(c4, 0) FROM {fold}") == 1
    session.execute(f"UPDATE {fold} SET c4 = {state.format('c4')}; INSERT INTO sample VALUES (4)")
    assert words in table.follow("REINITIALIZE").reason


@pytest.mark.slow
@pytest.mark.skipif("TRICKLE_RELEASE_BINDIR" not in os.environ, reason="it runs along with test_updates.py")
def test_state_of_the_release_is_followed_unless_it_may_be_wrong(results):
    kept = [
        "SELECT k, sum(x), avg(x), min(x), max(x::text), sum(k * interval '1 day') AS span FROM sample GROUP BY k",
        f"SELECT k, {aggregates_of('price')}, variance(k) FROM sample GROUP BY k",
    ]
    with logged_cluster({}, results / "accumulators.log", Installation.exported("TRICKLE_RELEASE")) as cluster:
        database = cluster.create_database()
        session = database.connect()
        session.execute("CREATE TABLE sample (k int, x numeric, price numeric(9, 2), f float8)")
        session.execute("INSERT INTO sample SELECT n % 2, n / 7.0, n / 3.0, n FROM generate_series(1, 20) n")
        tables = [StreamTable(session, f"kept{number}", query) for number, query in enumerate(kept)]
        spread = StreamTable(session, "spread", "SELECT variance(x), avg(f) FROM sample")
        session.execute("DELETE FROM sample WHERE f < 3")

        cluster.stop()
        cluster.installation = Installation.exported()
        cluster.start()
        session = database.connect()
        session.execute("ALTER EXTENSION trickle UPDATE")
        for table in (*tables, spread):
            table.session = session
            table.follow("REINITIALIZE" if table is spread else "DIFFERENTIAL")
        session.execute("DELETE FROM sample WHERE f > 17")
        for table in (*tables, spread):
            table.follow()
