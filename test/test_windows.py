"""Window stages, over partitions that are far larger than any frame."""

import pytest

from support import churn
from support.checks import StreamTable

BY_ID = "OVER (PARTITION BY part ORDER BY rank DESC NULLS LAST, id {})".format
BY_RANK = "OVER (PARTITION BY part ORDER BY rank {})".format

FUNCTIONS = [
    f"lag(amount) {BY_ID('')}, lead(tag, 3, 'none') {BY_ID('')}, lag(id, -2) {BY_ID('')}",
    f"avg(amount) {BY_ID('ROWS BETWEEN 5 PRECEDING AND 2 FOLLOWING')}, row_number() {BY_ID('')}",
    f"array_agg(id) {BY_ID('ROWS BETWEEN 2 FOLLOWING AND 4 FOLLOWING')}, sum(score / 3) {BY_ID('ROWS 9 PRECEDING')}",
    f"count(tag) {BY_RANK('GROUPS BETWEEN 2 PRECEDING AND 1 FOLLOWING EXCLUDE TIES')}",
    f"max(amount) {BY_RANK('DESC RANGE BETWEEN 10 PRECEDING AND 3 PRECEDING')}",
    "sum(amount) OVER (ORDER BY score RANGE BETWEEN CURRENT ROW AND 2.5 FOLLOWING)",
    "count(*) OVER (PARTITION BY part ORDER BY at RANGE BETWEEN '1 day' PRECEDING AND '2 days' FOLLOWING)",
    "sum(amount) OVER (PARTITION BY part, tag ORDER BY at RANGE '1 month' PRECEDING)",
    f"rank() {BY_RANK('')}, dense_rank() {BY_RANK('')}, sum(amount) {BY_RANK('')}",
    "dense_rank() OVER (ORDER BY rank), rank() OVER (PARTITION BY tag ORDER BY amount DESC)",
    f"sum(score / 3) {BY_ID('')}, stddev(score) {BY_ID('')}, avg(rank) FILTER (WHERE tag > 'a') {BY_ID('')}",
    f"sum(amount) {BY_ID('ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING')}, min(tag) {BY_ID('')}",
    f"first_value(tag) {BY_ID('')}, last_value(rank) {BY_RANK('')}, latest(tag) {BY_ID('')}",
    f"sum(amount) {BY_ID('ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING')}",
    f"percent_rank() {BY_RANK('')}, cume_dist() {BY_RANK('')}, ntile(7) {BY_ID('')}",
    f"last_value(amount) {BY_ID('ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING')}, lag(id) {BY_ID('')}",
    "amount - avg(amount) OVER (PARTITION BY part, tag), count(*) OVER ()",
]


def named(functions):
    columns = ", ".join(f"c{number}" for number in range(functions.count(" OVER ") + 1))
    return f"SELECT * FROM (SELECT id, {functions} FROM entry) e ({columns})"


@pytest.mark.parametrize("functions", FUNCTIONS, ids=range(len(FUNCTIONS)))
def test_functions_follow_changes_anywhere_in_a_partition(session, functions):
    session.execute(
        """SET TimeZone = 'America/New_York';
           CREATE FUNCTION second(text, text) RETURNS text IMMUTABLE STRICT RETURN $2;
           CREATE AGGREGATE latest(text) (sfunc = second, stype = text)"""
    )
    churn.create(session, "entry", 1200)
    table = StreamTable(session, "windowed", named(functions))
    assert "keyed recompute" not in churn.kinds_of(table)
    churn.follow(table, "entry")


def test_identical_rows_each_have_a_place(session):
    churn.create(session, "entry", 900, key="")
    window = "OVER (PARTITION BY part ORDER BY tag ROWS {} PRECEDING)".format
    query = f"SELECT part, tag, count(*) {window('UNBOUNDED')} AS n, min(tag) {window(3)} AS least FROM entry"
    churn.follow(StreamTable(session, "windowed", query), "entry")


def test_rows_too_long_for_an_index_are_merged_in(session):
    churn.create(session, "entry", 300)
    long = "CASE WHEN id % 5 = 0 THEN (SELECT string_agg(md5(n::text), '') FROM generate_series(id, id + 150) n) END"
    session.execute(
        f"CREATE VIEW titled AS SELECT id, part, amount, coalesce({long}, md5(id::text)) AS title FROM entry"
    )
    query = """SELECT id, lag(id) OVER w, lead(id) OVER w, sum(amount) OVER w FROM titled
               WINDOW w AS (PARTITION BY part ORDER BY title)"""
    churn.follow(StreamTable(session, "windowed", query), "entry")


def test_a_change_larger_than_memory_spills(session):
    churn.create(session, "entry", 6000)
    table = StreamTable(session, "windowed", named(f"lag(amount) {BY_ID('')}, sum(amount) OVER (ORDER BY part)"))
    session.execute("SET trickle.refresh_memory = '256kB'; UPDATE entry SET amount = amount + 1, rank = -rank")
    table.follow()


def test_ties_keep_their_order_when_another_column_changes(session):
    session.execute(
        """CREATE TABLE player (id int PRIMARY KEY, score int, name text);
           INSERT INTO player SELECT n, 0, '' FROM generate_series(1, 500) n"""
    )
    table = StreamTable(session, "board", "SELECT id, name, row_number() OVER (ORDER BY score) FROM player")
    session.execute("UPDATE player SET name = 'x' WHERE id = 7; INSERT INTO player VALUES (501, 0, '')")
    outcome = table.refresh()
    assert (outcome.rows_inserted, outcome.rows_deleted) == (2, 1)


def test_a_function_with_no_bound_on_its_reach_is_evaluated_for_its_partition(session):
    churn.create(session, "entry", 200)
    table = StreamTable(session, "windowed", named(f"lag(amount, part) {BY_ID('')}, row_number() {BY_ID('')}"))
    assert churn.kinds_of(table) == ["linear", "keyed recompute", "linear"]
    churn.follow(table, "entry")
