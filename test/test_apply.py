"""How a refresh writes the stream table, and what the finalizer does afterwards."""

import json

import pytest

from support.checks import TOTALS, StreamTable, raises, tamper
from support.waiting import until

PATHS = pytest.mark.parametrize("force_full", [False, True], ids=["differential", "full"])
COPY = "SELECT id, amount FROM item"


def follow(table, force_full):
    return table.follow("FULL" if force_full else "DIFFERENTIAL", force_full=force_full)


def watch(session, table):
    """Logs the row operations on the table in the table seen."""
    session.execute(
        f"""CREATE TABLE seen (operation text);
            CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN INSERT INTO seen VALUES (TG_OP); RETURN NULL; END';
            CREATE TRIGGER see AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION see()"""
    )


@PATHS
@pytest.mark.parametrize(
    "query, key, operations",
    [
        (COPY, None, ["UPDATE"]),
        (TOTALS, None, ["UPDATE"]),
        ("SELECT id + 0 AS id, amount FROM item", ["id"], ["UPDATE"]),
        ("SELECT id + 0 AS id, amount FROM item", None, ["DELETE", "INSERT"]),
    ],
    ids=["inferred", "grouped", "declared", "keyless"],
)
def test_row_that_keeps_its_key_is_updated(session, totals, query, key, operations, force_full):
    table = StreamTable(session, "watched", query, key=key)
    watch(session, "watched")
    session.execute("UPDATE item SET amount = 100 WHERE id = 1")
    outcome = follow(table, force_full)
    assert [operation for (operation,) in session.rows("TABLE seen")] == operations
    assert (outcome.rows_inserted, outcome.rows_deleted) == (1, 1)


@PATHS
def test_row_counts_are_those_of_the_net_change(session, totals, force_full):
    table = StreamTable(session, "copy", COPY)
    versions = "SELECT id, xmin::text FROM copy WHERE id BETWEEN 4 AND 9 ORDER BY id"
    untouched = session.rows(versions)
    session.execute(
        """INSERT INTO item VALUES (10), (11), (12), (13); DELETE FROM item WHERE id IN (1, 2, 13);
           UPDATE item SET amount = -amount WHERE id IN (3, 4); UPDATE item SET amount = 4 WHERE id = 4"""
    )
    outcome = follow(table, force_full)
    assert (outcome.rows_inserted, outcome.rows_deleted) == (4, 3)
    assert table.history("refresh_id, rows_inserted, rows_deleted")[-1] == (outcome.refresh_id, 4, 3)
    assert session.value("SELECT row_count FROM trickle.arrangements WHERE relation = 'copy'::regclass") == 10
    assert session.rows(versions) == untouched


@PATHS
def test_values_can_be_swapped_under_a_unique_index(session, totals, force_full):
    table = StreamTable(session, "copy", COPY)
    session.execute("CREATE UNIQUE INDEX ON copy (amount); UPDATE item SET amount = 10 - amount")
    follow(table, force_full)


@PATHS
def test_indexes_of_the_user_are_maintained(session, totals, force_full):
    session.execute("CREATE INDEX ON totals ((total * 2)) WHERE items > 0; UPDATE item SET amount = 100 WHERE id = 1")
    follow(totals, force_full)
    session.execute("SET enable_seqscan = off")
    assert session.rows("SELECT kind FROM totals WHERE total * 2 = 222 AND items > 0") == [(1,)]


@PATHS
@pytest.mark.parametrize(
    "sqlstate, constraint",
    [
        ("23514", "CHECK (amount < 10)"),
        ("23505", "UNIQUE (amount)"),
        ("23P01", "EXCLUDE (amount WITH =)"),
        ("23503", "FOREIGN KEY (amount) REFERENCES item"),
    ],
)
def test_constraint_of_the_user_fails_the_refresh_until_it_holds(session, totals, sqlstate, constraint, force_full):
    table = StreamTable(session, "copy", COPY)
    session.execute(f"ALTER TABLE copy ADD {constraint}; UPDATE item SET amount = 50 WHERE id < 3")
    with raises(sqlstate):
        table.refresh(force_full=force_full)
    session.execute("UPDATE item SET amount = 3 - id WHERE id < 3")
    follow(table, force_full)


def test_duplicate_under_a_declared_key_is_an_error(session, totals):
    table = StreamTable(session, "amounts", "SELECT amount, id FROM item", key=["amount"])
    session.execute("INSERT INTO item VALUES (10, 0, 1)")
    with raises("23505"):
        table.refresh()


@pytest.mark.parametrize("body", ["RETURN NULL", "NEW.total = 0; RETURN NEW"], ids=["skips", "changes"])
def test_trigger_may_not_make_the_table_differ_from_its_query(session, totals, body):
    session.execute(
        f"""CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {body}; END';
            CREATE TRIGGER meddle BEFORE UPDATE ON totals FOR EACH ROW EXECUTE FUNCTION meddle();
            INSERT INTO item VALUES (10)"""
    )
    with raises("09000"):
        totals.refresh()


def test_trigger_that_writes_a_source_is_followed_by_the_next_refresh(session, totals):
    table = StreamTable(session, "copy", COPY)
    session.execute(
        """CREATE FUNCTION echo() RETURNS trigger LANGUAGE plpgsql
               AS 'BEGIN INSERT INTO item VALUES (-NEW.id); RETURN NULL; END';
           CREATE TRIGGER echo AFTER INSERT ON copy FOR EACH ROW WHEN (NEW.id > 0) EXECUTE FUNCTION echo();
           INSERT INTO item VALUES (10)"""
    )
    assert table.refresh().rows_inserted == 1
    assert table.follow().rows_inserted == 1


def test_verify_counts_rows_changed_by_hand_and_repair_mends_them(session, totals):
    verify = "SELECT missing_rows, extra_rows FROM trickle.verify_stream_table('totals')"
    session.execute("INSERT INTO item VALUES (10)")
    assert session.rows(verify) == [(0, 0)]
    tamper(session, "DELETE FROM totals WHERE kind = 0; UPDATE totals SET total = 0 WHERE kind = 1")
    assert session.rows(verify) == [(2, 1)]
    totals.repair()
    assert session.rows(verify) == [(0, 0)]


def test_missing_row_is_a_typed_warning_and_a_rebuild(session, totals):
    warnings = []
    session.add_notice_handler(lambda notice: warnings.append(notice.sqlstate))
    tamper(session, "DELETE FROM totals WHERE kind = 0")
    session.execute("DELETE FROM item WHERE id = 3")
    totals.follow("REINITIALIZE")
    assert warnings == ["TK003"]


def test_history_keeps_the_latest_hundred(session, totals):
    ids = [totals.refresh().refresh_id for _ in range(130)]
    assert [id for (id,) in totals.history("refresh_id")] == ids[-100:]


def test_only_a_large_change_is_analyzed(session, totals):
    table = StreamTable(session, "copy", COPY)
    session.execute("ALTER TABLE copy SET (autovacuum_enabled = off)")
    for first, last, estimate in [(10, 20, 9), (21, 3000, 3000)]:
        session.execute(f"INSERT INTO item SELECT generate_series({first}, {last})")
        table.follow()
        assert session.value("SELECT reltuples FROM pg_class WHERE oid = 'copy'::regclass") == estimate


def test_notification_is_sent_where_asked_for_and_rows_changed(session, other, totals):
    payloads = []
    other.add_notify_handler(lambda notification: payloads.append(json.loads(notification.payload)))
    other.execute("LISTEN changes")
    session.execute("INSERT INTO item VALUES (10)")
    totals.follow()
    totals.alter(notify_channel="changes")
    totals.follow("NO_DATA")
    totals.follow("FULL", force_full=True)
    session.execute("INSERT INTO item VALUES (11, 7)")
    outcome = totals.follow()
    until(lambda: other.execute("SELECT") and payloads)
    counts = {"rows_inserted": 1, "rows_deleted": 0}
    assert payloads == [
        {"stream_table": "public.totals", "refresh_id": outcome.refresh_id, "action": "DIFFERENTIAL", **counts}
    ]


def test_publication_of_all_tables_breaks_nothing(session, totals):
    keyless = StreamTable(session, "keyless", "SELECT count(*) FROM item GROUP BY note")
    session.execute("CREATE PUBLICATION everything FOR ALL TABLES; DELETE FROM item WHERE id < 5")
    totals.follow()
    keyless.follow()


@pytest.mark.parametrize("mode, action", [("AUTO", "FULL"), ("DIFFERENTIAL", "DIFFERENTIAL")])
def test_only_auto_picks_full_for_cost(session, totals, mode, action):
    session.execute("INSERT INTO item SELECT generate_series(10, 2000); ANALYZE item")
    table = StreamTable(session, "costed", TOTALS, refresh_mode=mode)
    # One stalled measurement must not decide the test, so they are given.
    session.execute("UPDATE trickle_store.state SET differential_ms_per_change = 1, full_ms_per_source_row = 0.001")
    session.execute("UPDATE item SET amount = 2")
    reason = table.follow(action).reason
    assert mode != "AUTO" or "cheaper" in reason
    session.execute("UPDATE item SET amount = 3 WHERE id < 50")
    table.follow()


def test_costs_are_measured(session, totals):
    session.execute("INSERT INTO item SELECT generate_series(10, 3000); ANALYZE item")
    totals.follow()
    totals.follow("FULL", force_full=True)
    assert session.value("SELECT differential_ms_per_change * full_ms_per_source_row FROM trickle_store.state") > 0


ORDERS = """CREATE TABLE customer (id int PRIMARY KEY, name text); INSERT INTO customer VALUES (1, 'ada'), (2, 'bob');
    CREATE TABLE orders (id int PRIMARY KEY, customer int); INSERT INTO orders VALUES (1, 1), (2, 1), (3, 2);
    CREATE TABLE line (orders int, price int); INSERT INTO line VALUES (1, 5), (1, 6), (2, 7), (3, 8)"""
BILLS = """SELECT o.id, c.name, {} AS value FROM orders o JOIN line ON orders = o.id {} JOIN customer c
    ON c.id = o.customer GROUP BY 1, 2"""
KEY = "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'bill'::regclass AND contype = 'p'"


@pytest.mark.parametrize("join", ["", "LEFT"])
@pytest.mark.parametrize("value", ["count(*)", "array_agg(price ORDER BY price)"])
def test_key_leaves_out_what_follows_from_it_for_as_long_as_it_does(session, value, join):
    session.execute(ORDERS)
    table = StreamTable(session, "bill", BILLS.format(value, join))
    assert session.rows(KEY) == [("PRIMARY KEY (id)",)]
    watch(session, "bill")
    session.execute("UPDATE orders SET customer = 3 - customer")
    table.follow()
    assert session.rows("TABLE seen") == [("UPDATE",)] * 3
    session.execute("ALTER TABLE orders DROP CONSTRAINT orders_pkey; INSERT INTO orders VALUES (1, 1)")
    table.follow("REINITIALIZE")
    assert session.rows(KEY) == []

    session.execute("DELETE FROM orders WHERE (id, customer) = (1, 1); ALTER TABLE orders ADD PRIMARY KEY (id)")
    table.refresh()
    table.check()
    assert session.rows(KEY) == []


@pytest.mark.parametrize("match", ["c.id = price", "c.id = o.customer AND price > 5"])
def test_key_keeps_a_column_that_the_lines_of_an_order_decide(session, match):
    session.execute(f"{ORDERS}; INSERT INTO line VALUES (1, 1)")
    table = StreamTable(session, "bill", BILLS.format("count(*)", "LEFT").replace("c.id = o.customer", match))
    assert session.rows(KEY) == [] and session.value("SELECT count(*) FROM bill WHERE id = 1") == 2
    session.execute("INSERT INTO line VALUES (2, 2)")
    table.follow()


def test_partitioned_table_has_its_key_from_the_start(session):
    session.execute("CREATE TABLE visit (id int PRIMARY KEY, day date NOT NULL)")
    query = "SELECT id, day, count(*) FROM visit GROUP BY 1, 2"
    table = StreamTable(session, "bill", query, partition_by="day, 1 month")
    session.execute("INSERT INTO visit VALUES (1, '2020-01-01')")
    assert table.refresh().action != "REINITIALIZE" and session.rows(KEY) == [("PRIMARY KEY (id, day)",)]
