"""Stream tables that read stream tables always show one real moment of the base tables."""

import pytest

from support.checks import StreamTable, raises, retained
from support.waiting import Pending, stopped_at

SHARES = "SELECT kind, total, sum FROM totals, overall"


@pytest.fixture
def shares(session, totals):
    """The foot of a diamond."""
    StreamTable(session, "overall", "SELECT sum(amount) FROM item")
    return StreamTable(session, "shares", SHARES)


@pytest.mark.parametrize("how", ["differential", "full", "repair", "truncate"])
def test_every_path_feeds_the_next_table(session, totals, how):
    follower = StreamTable(session, "follower", "SELECT sum(total) AS total, count(*) FROM totals")
    session.execute(("TRUNCATE item;" if how == "truncate" else "") + "INSERT INTO item VALUES (10, 7), (11, 1)")
    if how == "repair":
        totals.repair()
    else:
        totals.refresh(force_full=how == "full")
    follower.follow(upstream=False)
    assert retained(session, "totals") == 0


def test_refresh_brings_the_whole_chain_along(session, totals):
    middle = StreamTable(session, "middle", "SELECT kind, total FROM totals WHERE total > 12")
    last = StreamTable(session, "last", "SELECT sum(total) FROM middle")
    session.execute("INSERT INTO item VALUES (10, 1, 50)")
    last.follow()
    middle.check()
    totals.check()


def test_follower_alone_takes_the_moment_of_its_upstream(session, totals):
    follower = StreamTable(session, "follower", "TABLE totals")
    session.execute("INSERT INTO item VALUES (10)")
    totals.follow()
    session.execute("INSERT INTO item VALUES (11)")
    follower.follow(upstream=False)
    assert not totals.is_current()
    assert follower.shown("data_timestamp") == totals.shown("data_timestamp")


def test_commit_between_the_sides_of_a_diamond_reaches_neither(database, session, shares):
    session.execute("INSERT INTO item VALUES (10)")
    with stopped_at(database, "refresh_applied", shares.refresh_statement):
        session.execute("INSERT INTO item VALUES (11)")
    assert session.rows("SELECT sum(total), sum FROM shares GROUP BY sum") == [(46, 46)]
    shares.follow()


def test_diamond_whose_sides_disagree_is_refused_without_upstream(session, totals, shares):
    session.execute("INSERT INTO item VALUES (10)")
    totals.follow()
    with raises("TK004"):
        shares.refresh(upstream=False)
    session.refresh("overall")
    shares.follow(upstream=False)


@pytest.mark.parametrize("suspended", [False, True])
def test_join_of_a_stale_table_with_its_source_is_refused(session, totals, suspended):
    joined = StreamTable(session, "joined", "SELECT id, total FROM item JOIN totals USING (kind)")
    totals.alter(status="SUSPENDED" if suspended else "ACTIVE")
    session.execute("INSERT INTO item VALUES (10)")
    with raises("TK004"):
        joined.refresh(upstream=suspended)
    totals.follow()
    joined.follow(upstream=suspended)


def test_upstream_that_was_never_filled(session):
    totals = StreamTable.totals(session, initialize=False)
    follower = StreamTable(session, "follower", "TABLE totals", initialize=False)
    with raises("TK004"):
        follower.refresh(upstream=False)
    follower.follow("REINITIALIZE")
    totals.check()


def test_failure_downstream_undoes_the_upstream_refresh(session, totals):
    follower = StreamTable(session, "follower", "SELECT 1 / total FROM totals")
    session.execute("INSERT INTO item VALUES (10, 7, 0)")
    with raises("22012"):
        follower.refresh()
    totals.follow()


def test_refreshes_that_share_upstream_tables_do_not_deadlock(database, session, other, shares):
    mirrored = StreamTable(session, "mirrored", "SELECT kind, total, sum FROM overall, totals")
    session.execute("INSERT INTO item VALUES (10)")
    other.execute("BEGIN")
    other.refresh("totals")
    waiting = [
        Pending(database.connect(), table.refresh_statement).wait_until_blocked(session) for table in (shares, mirrored)
    ]
    other.execute("COMMIT")
    assert [pending.finish() for pending in waiting] == ["DIFFERENTIAL"] * 2


def test_follower_alone_passes_a_refresh_of_its_upstream(database, session, totals):
    follower = StreamTable(session, "follower", "TABLE totals")
    session.execute("SET trickle.wait_points = off; SET lock_timeout = '1s'; INSERT INTO item VALUES (10)")
    with stopped_at(database, "refresh_finalized", totals.refresh_statement):
        follower.follow("NO_DATA", upstream=False)
    follower.follow(upstream=False)
