"""Circuits are tuned to the data and to the changes that come, and large changes are followed in parallel."""

import pytest

from support.checks import StreamTable

SHOP = """
    CREATE TABLE customer (id int PRIMARY KEY, region int NOT NULL);
    CREATE TABLE sale (id int PRIMARY KEY, customer int NOT NULL, amount int NOT NULL);
    INSERT INTO customer SELECT n, n % 5 FROM generate_series(0, 19) n;
    CREATE INDEX ON sale (customer)
"""
SALES = "INSERT INTO sale SELECT n, n % 20, n % 13 FROM generate_series(1, 60000) n; ANALYZE"
TOTALS = "SELECT region, count(*), sum(amount) FROM sale s JOIN customer c ON c.id = s.customer GROUP BY region"
MOVE = "UPDATE customer SET region = region + 1 WHERE id = 3"


def stages(session):
    return session.value("SELECT count(*) FROM trickle.arrangements")


def test_a_table_that_was_made_empty_is_tuned_when_a_change_proves_costly(session):
    session.execute(SHOP)
    totals = StreamTable(session, "totals", TOTALS)
    session.execute(SALES)
    totals.follow()
    before = stages(session)
    for _ in range(3):
        session.execute(MOVE)
        totals.follow()
    assert stages(session) > before
    session.execute(f"DELETE FROM sale WHERE id % 7 = 0; {MOVE}")
    totals.follow()


def test_a_trigger_that_writes_to_a_source_is_counted_once(session):
    session.execute(f"{SHOP}; {SALES}")
    totals = StreamTable(session, "totals", TOTALS)
    session.execute(
        """CREATE FUNCTION charge() RETURNS trigger LANGUAGE plpgsql
           AS 'BEGIN UPDATE public.sale SET amount = amount + 1 WHERE id = 1; RETURN NULL; END';
           CREATE TRIGGER charge AFTER UPDATE ON totals FOR EACH ROW EXECUTE FUNCTION charge()"""
    )
    session.execute(MOVE)
    totals.refresh()
    session.execute("DROP TRIGGER charge ON totals")
    totals.refresh()
    totals.check()


@pytest.mark.parametrize(
    "query",
    [TOTALS.replace("amount", "s.id"), "SELECT s.id, region FROM sale s JOIN customer c ON c.id = s.customer"],
    ids=["fold", "join"],
)
def test_a_large_change_in_parallel(session, query):
    session.execute(f"{SHOP}; {SALES}")
    table = StreamTable(session, "kept", query)
    session.execute("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET max_parallel_workers_per_gather = 2")
    plans = []
    session.add_notice_handler(lambda notice: plans.append(notice.message_primary))
    session.execute("LOAD 'auto_explain'; SET auto_explain.log_nested_statements = on")
    session.execute("SET auto_explain.log_min_duration = 0; SET auto_explain.log_level = notice")
    for more in ("SELECT", MOVE, "SET max_parallel_workers = 0"):
        session.execute(f"UPDATE sale SET customer = (customer + 1) % 20 WHERE id % 3 = 0; {more}")
        table.follow()
    assert any("Parallel Custom Scan" in plan for plan in plans)
    assert all(plan.startswith("duration") for plan in plans)
