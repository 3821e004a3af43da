"""Output deltas: batches, acknowledgements, resnapshots and retention."""

import re
from uuid import uuid4

import pytest

from support import ROOT
from support.checks import ITEMS, TOTALS, StreamTable, raises
from support.outputs import Consumer, call, digest_of, refresh_graph
from support.waiting import Pending

EXTERNAL = {"orchestration_mode": "EXTERNAL"}


@pytest.fixture
def totals(session):
    return StreamTable.totals(session, **EXTERNAL)


@pytest.fixture
def consumer(session, totals):
    return Consumer(session, "totals").resnapshot()


def change(session, statement="UPDATE item SET amount = amount + 1", table="totals"):
    session.execute(statement)
    return refresh_graph(session, table)


def kept_tokens(session):
    return [token for (token,) in session.rows("SELECT token FROM trickle_store.output_batch ORDER BY 1")]


def standing(consumer):
    return consumer.status().state, consumer.status().state_reason


def test_registration(session, totals):
    consumer = Consumer(session, "totals")
    assert standing(consumer) == ("RESNAPSHOT_REQUIRED", "INITIAL_BASELINE_REQUIRED")
    assert Consumer(session, "totals").registration == consumer.registration
    assert consumer.registration.row_identity_version == 1
    columns = [column.name for column in session.execute(f"TABLE {consumer.relation}").description]
    assert columns == ["_batch_token", "_ordinal", "_action", "_row_identity", "kind", "items", "total"]
    StreamTable(session, "managed", TOTALS)
    for sqlstate, attempt in [
        ("TK021", lambda: Consumer(session, "totals", start="CURRENT")),
        ("TK022", lambda: Consumer(session, "totals", "late", "CURRENT")),
        ("TK010", lambda: Consumer(session, "managed")),
        ("22023", lambda: Consumer(session, "totals", "")),
        ("TK011", lambda: call(session, "register_output_delta_consumer", "totals", "other", b"wrong")),
        ("TK023", consumer.batches),
    ]:
        with raises(sqlstate):
            attempt()


def test_current_start_and_the_invalidation_of_a_fill(session):
    StreamTable.totals(session, initialize=False, **EXTERNAL)
    consumer = Consumer(session, "totals", start="current")
    refresh_graph(session, "totals")
    assert [(batch.batch_token, batch.mode, batch.row_count) for batch in consumer.batches()] == [
        (1, "FULL_INVALIDATION", 0)
    ]
    assert not session.rows(f"TABLE {consumer.relation}")
    with raises("TK026"):
        consumer.call("ack_output_delta", 1)
    with raises("TK027"):
        consumer.call("ack_output_delta", 1, "RESYNCHRONIZED")
    with session.transaction():
        refresh_graph(session, "totals")
        with raises("TK025"), session.transaction():
            consumer.call("ack_output_delta", 1, "RESYNCHRONIZED")
        consumer.copy = session.contents("TABLE totals")
        consumer.call("ack_output_delta", 2, "RESYNCHRONIZED")
    change(session)
    assert consumer.catch_up() == ["EXACT"]


def test_one_batch_for_each_refresh_and_an_update_has_one_identity(session, consumer):
    first = change(session, "UPDATE item SET amount = 0 WHERE id = 1")
    change(session, "SELECT")
    change(session, "TRUNCATE item; INSERT INTO item VALUES (1)")
    batches = consumer.batches()
    assert [(b.batch_token, b.mode, b.rows_inserted, b.rows_deleted) for b in batches] == [
        (1, "EXACT", 1, 1),
        (2, "EXACT", 0, 0),
        (3, "EXACT", 1, 3),
    ]
    assert (batches[0].graph_refresh_id, batches[0].producing_refresh_id, batches[0].source_boundary_digest) == (
        first.graph_refresh_id,
        first.node_results[0]["refresh_id"],
        first.source_boundary_digest,
    )
    assert batches[0].output_contract_digest == digest_of(session, "totals")
    rows = session.rows(f"SELECT _action, total, _row_identity FROM {consumer.relation} WHERE _batch_token = 1")
    assert [row[:2] for row in rows] == [("DELETE", 12), ("INSERT", 11)] and rows[0][2] == rows[1][2]
    assert session.value(f"SELECT count(DISTINCT _row_identity) FROM {consumer.relation}") == 3
    assert len(consumer.call("output_delta_batches", 2)) == 2
    status = consumer.status()
    assert (status.lag_batches, status.lag_rows) == (3, 6) and status.lag_bytes and status.lag_age
    consumer.catch_up()


@pytest.mark.parametrize("mode", ["DIFFERENTIAL", "FULL"])
def test_duplicates_large_values_own_types_and_many_chunks(session, mode):
    session.execute(f"{ITEMS}; CREATE TYPE mood AS ENUM ('a'); SET trickle.refresh_memory = 256")
    query = """SELECT kind, note COLLATE "C" AS "A note", 'a'::mood, point(amount, 1), i AS whole
               FROM (SELECT kind, note, amount, NULL::item AS i FROM item) i"""
    StreamTable(session, "shown", query, refresh_mode=mode, **EXTERNAL)
    consumer = Consumer(session, "shown").resnapshot()
    for statement in [
        "INSERT INTO item SELECT n, n % 2, n / 4 FROM generate_series(10, 9000) n",
        "UPDATE item SET note = repeat(md5(id::text), 9000) WHERE id < 12",
        "DELETE FROM item WHERE id % 3 = 0",
    ]:
        change(session, statement, "shown")
        assert consumer.catch_up() == ["EXACT"]
    session.execute("DROP TYPE mood CASCADE")
    assert call(session, "output_delta_consumer_status") == []


def test_rollback_restores_payload_cursor_and_head(session, consumer):
    change(session)
    with session.transaction(force_rollback=True):
        change(session)
        consumer.call("ack_output_delta", 2)
        assert kept_tokens(session) == []
    change(session)
    assert [batch.batch_token for batch in consumer.batches()] == [1, 2]
    consumer.catch_up()


def test_two_transactions_cannot_both_acknowledge_a_batch(session, other, consumer):
    change(session)
    for token in (0, 2):
        with raises("TK025"):
            consumer.call("ack_output_delta", token)
    with session.transaction():
        consumer.call("ack_output_delta", 1)
        second = Pending(other, f"SELECT trickle.ack_output_delta('{consumer.id}', 1)").wait_until_blocked(session)
    with raises("TK025"):
        second.finish()


def test_resnapshot_holds_the_table_still_and_its_token_serves_once(database, session, other, consumer):
    with session.transaction():
        (begun,) = consumer.call("begin_output_delta_resnapshot")
        digest = call(other, "graph_contract", ["totals"])[0].graph_digest.hex()
        refresh = Pending(other, f"SELECT trickle.refresh_graph_strict('{{totals}}', '\\x{digest}')")
        refresh.wait_until_blocked(session)
        with raises("TK028"), session.transaction():
            consumer.call("ack_output_delta_resnapshot", uuid4())
        consumer.call("ack_output_delta_resnapshot", begun.resnapshot_token)
        with raises("TK028"), session.transaction():
            consumer.call("ack_output_delta_resnapshot", begun.resnapshot_token)
    refresh.finish()
    assert consumer.catch_up() == ["EXACT"]
    (begun,) = consumer.call("begin_output_delta_resnapshot")
    with raises("TK028"):
        consumer.call("ack_output_delta_resnapshot", begun.resnapshot_token)


def test_resnapshot_under_a_snapshot_older_than_a_refresh(session, other, consumer):
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    change(other)
    with raises("40001"):
        consumer.call("begin_output_delta_resnapshot")


def test_payload_is_stored_once_and_kept_for_the_slowest(session, other, consumer):
    paused, prepared = (Consumer(session, "totals", name).resnapshot() for name in ("paused", "prepared"))
    Consumer(session, "totals", "never_started")
    paused.call("set_output_delta_consumer_state", "PAUSED")
    for _ in range(2):
        change(session)
    assert session.value("SELECT count(*) FROM trickle_store.output_chunk") == 2
    consumer.catch_up()
    with raises("TK023", "PAUSED"):
        paused.call("ack_output_delta", 1)
    other.execute(f"BEGIN; SELECT trickle.ack_output_delta('{prepared.id}', 2); PREPARE TRANSACTION 'ack'")
    paused.call("set_output_delta_consumer_state", "ACTIVE")
    paused.catch_up()
    assert kept_tokens(session) == [1, 2]
    other.execute("ROLLBACK PREPARED 'ack'")
    prepared.catch_up()
    assert kept_tokens(session) == [] and not session.rows("TABLE trickle_store.output_chunk")


def test_resnapshot_rolls_back_and_can_be_prepared(session, other, totals):
    consumer = Consumer(session, "totals")
    with session.transaction(force_rollback=True):
        assert standing(consumer.resnapshot()) == ("ACTIVE", None)
    assert standing(consumer) == ("RESNAPSHOT_REQUIRED", "INITIAL_BASELINE_REQUIRED")

    digest = call(session, "graph_contract", ["totals"])[0].graph_digest.hex()
    session.execute("BEGIN")
    consumer.resnapshot()
    session.execute("PREPARE TRANSACTION 'baseline'")
    other.execute("DELETE FROM item WHERE id = 1")
    refresh = Pending(other, f"SELECT trickle.refresh_graph_strict('{{totals}}', '\\x{digest}')")
    refresh.wait_until_blocked(session)
    session.execute("COMMIT PREPARED 'baseline'")
    refresh.finish()
    assert [(batch.batch_token, batch.row_identity_version) for batch in consumer.batches()] == [(1, 1)]
    assert consumer.catch_up() == ["EXACT"]


def test_nothing_is_logged_without_a_consumer(session, totals):
    change(session)
    assert kept_tokens(session) == [] and not session.rows("TABLE trickle_store.output_chunk")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT kind FROM item",
        "SELECT a.id, b.amount FROM item a FULL JOIN item b ON a.kind = b.id",
        "SELECT kind FROM item EXCEPT ALL SELECT amount FROM item",
        "SELECT kind FROM item INTERSECT SELECT amount FROM item",
        "SELECT id, amount FROM item ORDER BY amount DESC, id LIMIT 3",
    ],
)
@pytest.mark.parametrize("mode", ["DIFFERENTIAL", "FULL"])
def test_batches_turn_the_old_rows_into_the_new(session, query, mode):
    session.execute(ITEMS)
    table = StreamTable(session, "totals", query, refresh_mode=mode, **EXTERNAL)
    consumer = Consumer(session, "totals").resnapshot()
    for statement in (
        "INSERT INTO item VALUES (10, 1, 2), (11, 1, 50)",
        "UPDATE item SET kind = amount % 4, amount = kind",
        "UPDATE item SET kind = kind",
        "DELETE FROM item WHERE id % 2 = 1",
    ):
        change(session, statement)
        assert consumer.catch_up() == ["EXACT"]
        table.check()


def test_lost_delta_relation_invalidates(session, consumer):
    session.execute("DELETE FROM pg_depend WHERE objid = %s::regclass AND deptype = 'e'", (consumer.relation,))
    session.execute(f"DROP VIEW {consumer.relation}")
    assert standing(consumer) == ("INVALIDATED", "LOG_INCOMPLETE")
    with raises("TK024"):
        consumer.batches()


def test_limits(session, totals, consumer):
    warnings = []
    session.add_notice_handler(lambda notice: warnings.append(notice.sqlstate))
    change(session)
    size = consumer.status().lag_bytes
    call(session, "set_output_delta_limits", "totals", size, 2 * size)
    change(session)
    assert warnings == ["TK031"]
    before = totals.contents(), session.rows("TABLE trickle_store.consumer_cursor")
    with raises("TK030"):
        change(session)
    with raises("TK030"), session.transaction():
        consumer.call("set_output_delta_consumer_state", "RESNAPSHOT_REQUIRED")
        refresh_graph(session, "totals")
    assert (totals.contents(), session.rows("TABLE trickle_store.consumer_cursor")) == before
    consumer.call("set_output_delta_consumer_state", "RESNAPSHOT_REQUIRED")
    assert standing(consumer) == ("RESNAPSHOT_REQUIRED", "ADMIN_RESET")
    assert consumer.status().discarded_through_token == 2
    with raises("TK023"):
        consumer.call("set_output_delta_consumer_state", "ACTIVE")
    assert refresh_graph(session, "totals").node_results[0]["batch_token"] == 3
    assert kept_tokens(session) == []
    totals.check()
    with raises("22023"):
        call(session, "set_output_delta_limits", "totals", 2, 1)


def test_coordinator_in_the_manual(session):
    setup, usage = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/coordination.md").read_text("utf-8"), re.S)[:2]
    session.execute(setup)
    for statement in [
        "INSERT INTO orders VALUES (1, 'ada', 30), (2, 'bob', 5)",
        "UPDATE orders SET customer = 'ada' WHERE id = 2",
        "SELECT",
        "INSERT INTO orders VALUES (3, 'cy', 1); SELECT trickle.repair_stream_table('totals')",
        "TRUNCATE orders",
    ]:
        session.execute(statement)
        session.execute(usage)
        assert session.contents("TABLE report") == session.contents(
            "SELECT customer, sum(amount) FROM orders GROUP BY 1"
        )


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_batch_that_another_transaction_has_taken_cannot_be_acknowledged_with_a_later_one(
    session, other, consumer, isolation
):
    for _ in range(2):
        change(session)
    other.execute(f"BEGIN ISOLATION LEVEL {isolation}")
    assert len(call(other, "output_delta_batches", consumer.id)) == 2
    consumer.call("ack_output_delta", 1)
    with raises("TK025", "another transaction"):
        call(other, "ack_output_delta", consumer.id, 2)


@pytest.mark.parametrize(
    "statement, outcome",
    [
        ("SELECT count(*) FROM wait, trickle.output_delta_batches(id)", "0"),
        ("SELECT trickle.ack_output_delta(id, 1) FROM wait", None),
        (
            "SELECT trickle.ack_output_delta_resnapshot(id, resnapshot_token)"
            " FROM wait, trickle.begin_output_delta_resnapshot(id)",
            None,
        ),
    ],
)
def test_one_statement_takes_no_batch_or_baseline_that_its_snapshot_lacks(session, other, consumer, statement, outcome):
    session.execute("SELECT pg_advisory_lock(1)")
    wait = f"WITH wait AS MATERIALIZED (SELECT '{consumer.id}'::uuid AS id, pg_advisory_lock(1))"
    pending = Pending(other, f"{wait} {statement}").wait_until_blocked(session)
    change(session)
    session.execute("SELECT pg_advisory_unlock(1)")
    if outcome:
        assert pending.finish() == outcome
    else:
        with raises("40001"):
            pending.finish()


def test_refresh_past_the_hard_limit_writes_no_rows_and_beginning_a_resnapshot_is_no_way_round(session, consumer):
    change(session)
    call(session, "set_output_delta_limits", "totals", 0, 400)
    size = "SELECT pg_relation_size('trickle_store.output_chunk')"
    before = session.value(size)
    with raises("TK030"):
        change(session, "INSERT INTO item SELECT n, n FROM generate_series(10, 5000) n")
    assert session.value(size) == before
    session.execute("DELETE FROM item WHERE id > 9")
    call(session, "set_output_delta_limits", "totals", 0, 200)
    with raises("TK030"), session.transaction():
        consumer.call("begin_output_delta_resnapshot")
        refresh_graph(session, "totals")
