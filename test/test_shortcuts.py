"""Work that a refresh spares itself, and the cases in which it must not."""

import pytest

from support.checks import StreamTable

SALES = """
    CREATE TABLE sale (id int PRIMARY KEY, shop int NOT NULL, price numeric(8, 2) NOT NULL, tip numeric NOT NULL,
                       n int);
    INSERT INTO sale SELECT i, i % 3, i, i, i FROM generate_series(1, 30) i
"""
TOTALS = "SELECT shop, count(*), sum(price) FROM sale GROUP BY shop"


def stages(session):
    return session.value("SELECT count(*) FROM trickle.arrangements")


@pytest.mark.parametrize(
    "query, expected",
    [
        (TOTALS, 1),
        ("SELECT shop, sum(price) FROM sale GROUP BY shop", 2),
        ("SELECT shop, count(*), avg(price) FROM sale GROUP BY shop", 2),
        ("SELECT shop, count(*), sum(tip) FROM sale GROUP BY shop", 2),
        ("SELECT shop, count(*), sum(n) FROM sale GROUP BY shop", 2),
        (f"{TOTALS} HAVING count(*) > 9", 2),
    ],
)
def test_a_fold_has_no_table_of_its_own_if_the_result_tells_its_state(session, query, expected):
    session.execute(SALES)
    table = StreamTable(session, "totals", query)
    assert stages(session) == expected
    for change in ("INSERT INTO sale VALUES (0, 9, 1, 1.000, NULL)", "DELETE FROM sale WHERE id % 3 = 1 OR id = 0"):
        session.execute(change)
        table.follow()


def test_a_fold_gets_its_own_table_when_nulls_become_possible(session):
    session.execute(SALES)
    table = StreamTable(session, "totals", TOTALS)
    session.execute("ALTER TABLE sale ALTER price DROP NOT NULL; UPDATE sale SET price = NULL WHERE shop = 1")
    table.follow("REINITIALIZE")
    assert stages(session) == 2


def test_groups_can_swap_values_under_a_unique_index(session):
    session.execute(SALES)
    table = StreamTable(session, "totals", TOTALS)
    session.execute("CREATE UNIQUE INDEX ON totals (sum); UPDATE sale SET shop = (shop + 1) % 3")
    table.follow()


def test_changes_that_no_condition_lets_through_reach_no_stage(session):
    session.execute(SALES)
    table = StreamTable(session, "dear", "SELECT id FROM sale WHERE price > 100")
    session.execute("UPDATE sale SET price = price + 72")
    table.follow()
    assert session.value("SELECT changes_in FROM trickle.arrangements") == 2


def test_a_condition_may_fail_on_a_row_that_came_and_went(session):
    session.execute(SALES)
    table = StreamTable(session, "cheap", "SELECT id FROM sale WHERE 10 / n > 1")
    session.execute("UPDATE sale SET n = 0 WHERE id = 1; UPDATE sale SET n = 20 WHERE id = 1")
    table.follow()


def test_a_first_fill_uses_parallel_workers(session):
    session.execute(SALES)
    session.execute(
        """
        SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;
        LOAD 'auto_explain';
        SET auto_explain.log_min_duration = 0; SET auto_explain.log_nested_statements = on;
        SET auto_explain.log_level = notice
        """
    )
    plans = []
    session.add_notice_handler(lambda notice: plans.append(notice.message_primary))
    StreamTable(session, "totals", TOTALS).check()
    assert any("stream table refresh" in plan and "Parallel Seq Scan on sale" in plan for plan in plans)
