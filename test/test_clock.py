"""Queries that read the time: rows come and go as it passes, with no write."""

import time

import pytest

from support.checks import StreamTable
from support.waiting import until

RECENT = "SELECT id FROM event WHERE at > now() - interval '1 hour'"


@pytest.fixture(autouse=True)
def events(session):
    session.execute(
        """CREATE TABLE event (id int PRIMARY KEY, at timestamptz NOT NULL);
           INSERT INTO event VALUES (1, now() - interval '3 days'), (2, now()), (3, now() + interval '3 days')"""
    )


def check_at_data_timestamp(table):
    moment = table.shown("quote_literal(data_timestamp)")
    assert table.contents() == table.session.contents(table.query.replace("now()", f"timestamptz {moment}"))


@pytest.mark.parametrize(
    "query",
    [
        RECENT,
        "SELECT id FROM event WHERE at + interval '1 hour' <= now()",
        "SELECT id, now() - at < interval '1 hour' AS is_recent FROM event",
        "SELECT count(*), min(at) FROM event WHERE at BETWEEN now() - interval '1 hour' AND now()",
        f"SELECT id FROM event WHERE id NOT IN ({RECENT})",
        "SELECT id FROM event WHERE now() - interval '1 hour' * sign(id) < at",
        "SELECT id FROM event WHERE floor(extract(epoch FROM at - now()) * 1000 / 2) >= -1800000",
        "SELECT id FROM event WHERE age(now(), at) > interval '1 hour'",
        "SELECT id, now() <@ tstzrange(nullif(at, at), at + interval '1 hour', '(]') AS is_valid FROM event",
    ],
    ids=["leaves", "enters", "select_list", "fold", "subquery", "own_lifetime", "epoch", "age", "range"],
)
def test_window_slides_with_no_write(session, query):
    table = StreamTable(session, "sliding", query)
    # Rows cross the edge at ever longer gaps, for two minutes.
    session.execute(
        """INSERT INTO event SELECT 10 + n, now() - interval '1 hour' + (1.01 ^ n) * interval '1 ms'
           FROM generate_series(1, 1200) n"""
    )
    table.refresh()
    for _ in range(2):
        before = table.contents()
        outcome = until(lambda: (outcome := table.refresh()).rows_inserted + outcome.rows_deleted and outcome)
        assert outcome.action == "DIFFERENTIAL"
        assert table.contents() != before
        check_at_data_timestamp(table)


@pytest.mark.parametrize("schedule", ["0s", "100ms"])
def test_scheduler_wakes_for_a_row_that_leaves(session, schedule):
    table = StreamTable(session, "recent", RECENT, schedule=schedule)
    count = StreamTable(session, "counted", "SELECT count(*) FROM recent", schedule=schedule)
    about_to_leave = "UPDATE event SET at = now() - interval '59 minutes 59 seconds' WHERE id = 1"
    until(lambda: session.execute(about_to_leave) and session.value("TABLE counted") == 3)
    # Sooner than the scheduler's look at every table, which comes each five seconds.
    until(lambda: session.value("TABLE counted") == 2, seconds=4)
    table.check()
    count.check()
    assert table.history("initiated_by, action")[-1] == ("SCHEDULER", "DIFFERENTIAL")


@pytest.mark.parametrize("mode", ["DIFFERENTIAL", "FULL"])
def test_now_is_the_data_timestamp(session, mode):
    query = "SELECT id, now() AS a, current_timestamp AS b, transaction_timestamp() AS c FROM event"
    table = StreamTable(session, "stamped", query, refresh_mode=mode)
    stamps = "SELECT DISTINCT a, b, c FROM stamped"
    assert session.rows(stamps) == [(table.shown("data_timestamp"),) * 3]
    table.refresh()
    assert session.rows(stamps) == [(table.shown("data_timestamp"),) * 3]
    with session.transaction():
        session.execute("INSERT INTO event VALUES (4, now())")
        table.follow(mode)
        assert table.shown("data_timestamp") == session.value("SELECT now()")


def test_current_date_changes_nothing_within_a_day(session):
    # A zone where it is about noon.
    session.execute(f"SET TimeZone = 'Etc/GMT{time.gmtime().tm_hour - 12:+d}'")
    table = StreamTable(session, "today", "SELECT id, current_date FROM event WHERE at::date = current_date")
    table.follow("NO_DATA")
    session.execute("INSERT INTO event VALUES (4, now())")
    assert table.follow().rows_inserted == 1
    table.follow("NO_DATA")


@pytest.mark.slow
@pytest.mark.parametrize(
    "condition",
    [
        "at > now() - interval '1 hour'",
        "at + interval '1 hour' > now()",
        "now() - at < interval '1 hour'",
        "tstzrange(at - interval '1 year', at + interval '1 hour') @> now()",
    ],
    ids=["column", "expression", "mixed", "range"],
)
def test_a_table_sleeps_until_its_next_row_is_due(session, condition):
    table = StreamTable(session, "recent", f"SELECT id FROM event WHERE {condition}", schedule="0s")
    due = "SELECT due_at - now() > interval '{}' FROM trickle_store.state".format
    until(lambda: session.value(due("5 min")))
    refreshes = len(table.history("1"))
    session.execute("SELECT trickle.wait_until_fresh('recent')")
    assert table.shown("lag = interval '0'")
    assert len(table.history("1")) == refreshes

    session.execute("INSERT INTO event VALUES (4, now() - interval '1 hour' + interval '4 s')")
    until(lambda: not session.value(due("5 min")))
    until(lambda: session.value(due("5 min")))
    assert session.rows("SELECT id FROM recent ORDER BY id") == [(2,), (3,)]
