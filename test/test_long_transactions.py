"""Manual and scheduled refreshes, under either capture, acknowledge no row that they could not see."""

import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import ITEMS, TOTALS, StreamTable, retained, set_capture
from support.waiting import Pending, WaitPoint, until


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster(LOGICAL, results / "long_transactions.log") as cluster:
        yield cluster


@pytest.fixture(params=["TRIGGER", "WAL"], autouse=True)
def items(request, session):
    session.execute(ITEMS)
    # A first reader, so that later ones need not wait for open writers.
    StreamTable(session, "first", TOTALS, schedule="0s")
    set_capture(session, request.param)


@pytest.fixture(params=["manual", "0s"])
def schedule(request):
    return request.param


def settle(table):
    if table.shown("schedule") == "manual":
        table.refresh()
    else:
        assert table.session.value("SELECT trickle.wait_until_fresh(%s)", (table.name,))
    table.check()


def assert_never_rebuilt(table):
    assert {action for (action,) in table.history("action")[1:]} <= {"DIFFERENTIAL", "NO_DATA"}


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("is_first_tick", [False, True])
def test_open_writer_is_taken_when_it_commits(session, other, schedule, is_prepared, is_first_tick):
    def begin():
        other.execute("BEGIN; UPDATE item SET amount = 0 WHERE id = 1")
        other.execute("PREPARE TRANSACTION 'open'" if is_prepared else "SELECT")

    if is_first_tick:
        begin()
    totals = StreamTable(session, "totals", TOTALS, schedule=schedule, initialize=False)
    settle(totals)
    if not is_first_tick:
        begin()
    session.execute("INSERT INTO item VALUES (10)")
    settle(totals)
    other.execute("COMMIT PREPARED 'open'" if is_prepared else "COMMIT")
    settle(totals)
    assert_never_rebuilt(totals)


def test_writers_that_replace_each_other(database, session, schedule):
    """One is open at every refresh, and it is never the same one twice."""
    totals = StreamTable(session, "totals", TOTALS, schedule=schedule)
    writers = [database.connect(), database.connect()]
    writers[0].execute("BEGIN; INSERT INTO item VALUES (10)")
    for number in range(1, 6):
        writers[number % 2].execute(f"BEGIN; INSERT INTO item VALUES ({10 + number})")
        writers[1 - number % 2].commit()
        settle(totals)
    assert_never_rebuilt(totals)


@pytest.mark.parametrize("count", [1, 2])
def test_slow_full_refreshes_converge(database, session, other, schedule, count):
    session.execute("SELECT trickle.alter_stream_table('first', schedule => 'manual')")
    tables = [StreamTable(session, f"full_{n}", TOTALS, refresh_mode="FULL", schedule=schedule) for n in range(count)]
    other.execute("BEGIN; INSERT INTO item VALUES (10)")
    with WaitPoint(database, "refresh_snapshot") as stop:
        session.execute("INSERT INTO item VALUES (11)")
        manual = [Pending(database.connect(), table.refresh_statement) for table in tables if schedule == "manual"]
        until(lambda: len(stop.stopped()) == count)
        other.commit()
        session.execute("INSERT INTO item VALUES (12)")
    assert [refresh.finish() for refresh in manual] == ["FULL"] * len(manual)
    for table in tables:
        settle(table)


def test_top_k_in_a_chain_that_shares_a_transaction_is_finalized_like_any_table(session, schedule):
    upstream = "manual" if schedule == "manual" else "downstream"
    top = StreamTable(session, "top", "SELECT id, kind FROM item ORDER BY amount DESC LIMIT 2", schedule=upstream)
    joined = StreamTable(session, "joined", "SELECT id, amount FROM top JOIN item USING (id)", schedule=schedule)
    for number in range(10, 13):
        before = top.shown("data_timestamp")
        session.execute("INSERT INTO item VALUES (%s, 0, %s)", (number, number))
        settle(joined)
        top.check()
        assert top.shown("data_timestamp") == joined.shown("data_timestamp") > before
        assert top.shown("last_refresh_at") > before
        for table in (top, joined):
            assert table.history("action, rows_inserted, rows_deleted")[-1] == ("DIFFERENTIAL", 1, 1)
        assert retained(session, "top") == 0
    session.refresh("first")
    assert retained(session) == 0
