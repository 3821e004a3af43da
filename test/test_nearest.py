"""As-of and nearest lookups, and outer joins with no equality."""

import pytest

from support import churn
from support.checks import StreamTable

SUBQUERIES = [
    "WHERE q.part = t.part AND q.at <= t.at ORDER BY q.at DESC, q.id LIMIT 1",
    "WHERE q.rank > t.rank AND q.tag > 'a' ORDER BY q.rank, q.id LIMIT 3 OFFSET 1",
    "WHERE q.tag = t.tag AND q.at < t.at AND q.at > t.at - interval '9 hours' ORDER BY q.at DESC, q.id LIMIT 2",
    "WHERE q.rank::int8 <= t.id AND t.part > 0 ORDER BY q.rank::int8 DESC, q.id DESC LIMIT 1",
    "JOIN trade other ON other.id = q.id WHERE q.score >= t.score ORDER BY q.score, q.id LIMIT 1",
    "ORDER BY q.place <-> t.place, q.id LIMIT 1",
    "WHERE q.part = t.part ORDER BY t.place <-> q.place, q.id LIMIT 3",
    "WHERE q.tag <> t.tag ORDER BY abs(q.rank - t.rank) NULLS FIRST, q.id LIMIT 2",
]


@pytest.mark.parametrize("key", ["PRIMARY KEY", pytest.param("", marks=pytest.mark.slow)], ids=["keyed", "keyless"])
@pytest.mark.parametrize("subquery", SUBQUERIES, ids=range(len(SUBQUERIES)))
def test_answers_follow_changes_on_both_sides(session, subquery, key):
    churn.create(session, "quote", 150)
    churn.create(session, "trade", 200, key)
    session.execute("UPDATE quote SET place = NULL WHERE id < 3; UPDATE trade SET place = NULL, at = NULL WHERE id < 3")
    query = f"""SELECT t.id, found.* FROM trade t
                LEFT JOIN LATERAL (SELECT q.id AS quote, q.amount FROM quote q {subquery}) found ON true"""
    table = StreamTable(session, "priced", query)
    assert "nearest" in churn.kinds_of(table)
    churn.follow(table, "quote", "trade", rounds=5)
    changes = ("amount = 1", "part = part + 1", "tag = 'b'")
    for change in (
        *(f"UPDATE quote SET {each} WHERE id % 3 = 0" for each in changes),
        "DELETE FROM quote WHERE id > 2",
    ):
        session.execute(change)
        assert table.refresh().action != "FULL"
        table.check()


@pytest.mark.parametrize(
    "value",
    [
        "(SELECT max(at) FROM quote q WHERE q.part = t.part AND q.at <= t.at)",
        "(SELECT amount FROM quote q WHERE q.at > t.at ORDER BY at, id LIMIT 1)",
    ],
    ids=["max", "limit"],
)
def test_a_scalar_lookup_takes_one_stage(session, value):
    churn.create(session, "quote", 150)
    churn.create(session, "trade", 200)
    table = StreamTable(session, "priced", f"SELECT id, {value} FROM trade t")
    assert churn.kinds_of(table) == ["nearest", "linear"]
    churn.follow(table, "quote", "trade")


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""], ids=["keyed", "keyless"])
def test_an_outer_join_on_ranges_counts_its_matches(session, key):
    churn.create(session, "quote", 60)
    churn.create(session, "trade", 200, key)
    query = "SELECT t.id, q.id AS quote FROM trade t LEFT JOIN quote q ON t.score BETWEEN q.rank AND q.rank + 2"
    churn.follow(StreamTable(session, "matched", query), "quote", "trade")
