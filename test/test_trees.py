"""The aggregates that need more than a sum, over groups that fill many pages."""

from fractions import Fraction
from random import Random

import pytest

from support import churn
from support.checks import StreamTable, raises

OWN = """
    CREATE FUNCTION add_square(numeric, numeric) RETURNS numeric IMMUTABLE STRICT RETURN $1 + $2 * $2;
    CREATE AGGREGATE squares(numeric) (sfunc = add_square, stype = numeric, combinefunc = numeric_add, initcond = 0);
    CREATE AGGREGATE plain_squares(numeric) (sfunc = add_square, stype = numeric, initcond = 0);
    CREATE AGGREGATE from_ten(int) (sfunc = int4pl, stype = int, combinefunc = int4pl, initcond = 10);
    CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int, combinefunc = int4pl);
    CREATE AGGREGATE mean(int8) (sfunc = int8_avg_accum, stype = internal, finalfunc = numeric_poly_avg,
        combinefunc = int8_avg_combine, serialfunc = int8_avg_serialize, deserialfunc = int8_avg_deserialize);
    CREATE FUNCTION size(anycompatiblearray) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT cardinality($1)';
    CREATE AGGREGATE how_many(anycompatible) (sfunc = array_append, stype = anycompatiblearray, finalfunc = size);
    CREATE FUNCTION earlier(anyelement, anyelement) RETURNS anyelement STRICT LANGUAGE sql AS 'SELECT $1';
    CREATE FUNCTION later(anyelement, anyelement) RETURNS anyelement STRICT LANGUAGE sql AS 'SELECT $2';
    CREATE AGGREGATE first(anyelement) (sfunc = earlier, stype = anyelement);
    CREATE AGGREGATE last(anyelement) (sfunc = later, stype = anyelement);
    CREATE FUNCTION decay(float8, float8) RETURNS float8 IMMUTABLE STRICT RETURN $1 * 0.9 + $2;
    CREATE AGGREGATE smoothed(float8) (sfunc = decay, stype = float8)
"""
AGGREGATES = [
    "percentile_cont(0.37) WITHIN GROUP (ORDER BY score), percentile_disc(0.95) WITHIN GROUP (ORDER BY score)",
    "percentile_disc('{{0, 0.5}, {NULL, 1}}'::float8[]) WITHIN GROUP (ORDER BY amount DESC) FILTER (WHERE tag = 'a')",
    "percentile_cont('{0.1, 0.9}'::float8[]) WITHIN GROUP (ORDER BY at - '2024-01-01')",
    "mode() WITHIN GROUP (ORDER BY rank), mode() WITHIN GROUP (ORDER BY (score * 8)::int::text DESC) AS other",
    "(array_agg(tag ORDER BY at, id))[1] AS first, (array_agg(amount ORDER BY at DESC, id DESC))[2:4] AS last",
    "first(tag ORDER BY at, id), last(rank ORDER BY id) FILTER (WHERE tag > 'a')",
    "squares(amount), plain_squares(amount), from_ten(rank), total(part), mean(id), how_many(tag)",
    "smoothed(score ORDER BY id), sum(score / 3 ORDER BY at, id)",
    "count(*), string_agg(DISTINCT tag, ','), count(DISTINCT (tag, rank)) AS pairs, squares(DISTINCT amount)",
    "min(amount), max(at), bit_or(rank), bit_and(rank | 64), bit_xor(-id::int8)",
    "sum(score), round(stddev(score)::numeric, 6) AS spread, round(regr_slope(score, id)::numeric, 9) AS slope",
]


@pytest.mark.parametrize("grouped", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["grouped", "whole"])
@pytest.mark.parametrize("aggregates", AGGREGATES, ids=range(len(AGGREGATES)))
def test_aggregates_follow_changes_in_large_groups(session, aggregates, grouped):
    session.execute(OWN)
    churn.create(session, "entry", 4000)
    query = f"SELECT part, {aggregates} FROM entry GROUP BY part" if grouped else f"SELECT {aggregates} FROM entry"
    table = StreamTable(session, "summary", query)
    churn.follow(table, "entry")
    for rest in ("id % 50 > 0", "true"):
        session.execute(f"DELETE FROM entry WHERE {rest}")
        table.follow()
    assert session.value("SELECT coalesce(sum(row_count), 0) FROM trickle.arrangements WHERE kind = 'tree'") == 0


def test_a_tree_of_several_levels_is_built_in_batches_and_torn_down(session):
    session.execute(
        """SET trickle.refresh_memory = '256kB';
           CREATE TABLE word AS SELECT n, repeat(md5((n % 7000)::text), 4) AS word FROM generate_series(1, 9000) n"""
    )
    query = "SELECT percentile_disc(0.7) WITHIN GROUP (ORDER BY word), mode() WITHIN GROUP (ORDER BY word) FROM word"
    table = StreamTable(session, "summary", query)
    table.check()
    for change in ("UPDATE word SET word = 'z' || word WHERE n % 2 = 0", "DELETE FROM word WHERE word < 'z9'"):
        session.execute(change)
        table.follow()


def test_the_mode_counts_equal_values_together_and_a_group_shows_a_key_that_it_has(session):
    session.execute(
        """CREATE TABLE price AS SELECT 1.0 AS lot, n::numeric AS price FROM generate_series(1, 2000) n;
           INSERT INTO price SELECT 1.00, 5 FROM generate_series(1, 50)
           UNION ALL SELECT 1.00, round(900, n) FROM generate_series(1, 60) n"""
    )
    query = "SELECT lot, trim_scale(mode() WITHIN GROUP (ORDER BY price)) FROM price GROUP BY lot"
    table = StreamTable(session, "summary", query)
    session.execute("DELETE FROM price WHERE scale(lot) = 1")
    table.follow()


@pytest.mark.parametrize("index", ["", "CREATE INDEX ON job (queue, id)"], ids=["scanned", "indexed"])
def test_a_queue_loses_its_minimum_again_and_again(session, index):
    session.execute(
        f"CREATE TABLE job AS SELECT n / 2 AS id, nullif(n % 7, 0) AS queue FROM generate_series(1, 14000) n; {index}"
    )
    table = StreamTable(
        session, "oldest", "SELECT queue, min(id), max(id) FILTER (WHERE id % 3 > 0) FROM job GROUP BY queue"
    )
    for done in (10, 100, 110, 900, 1000, 3400):
        session.execute(
            f"DELETE FROM job WHERE id < {done} OR id > 7000 - {done}; INSERT INTO job VALUES ({done + 1}, 1)"
        )
        table.follow()


def test_a_float_sum_is_the_exact_one_rounded_whatever_came_and_went(session):
    random = Random(1)
    values = [random.uniform(-1, 1) * 10.0 ** random.randint(-320, 300) for _ in range(300)]
    session.execute("CREATE TABLE reading AS SELECT * FROM unnest(%s::float8[]) x", (values,))
    table = StreamTable(session, "summary", "SELECT sum(x) FROM reading")
    for limit in (1e301, 1e100, 1.0, 1e-200, 1e-310):
        session.execute("DELETE FROM reading WHERE abs(x) > %s", (limit,))
        table.refresh()
        assert session.value("TABLE summary") == float(sum(Fraction(x) for x in values if abs(x) <= limit))


def test_an_aggregate_that_the_owner_may_not_call_is_refused(session, new_user):
    session.execute(f"{OWN}; REVOKE EXECUTE ON FUNCTION total FROM public")
    user = new_user()
    churn.create(user, "entry", 10)
    for call in ("total(rank)", "total(rank) OVER (ORDER BY id)"):
        with raises("42501"):
            StreamTable(user, "summary", f"SELECT {call} FROM entry")
