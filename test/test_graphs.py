"""EXTERNAL orchestration, contracts, and refreshing a graph inside the caller's transaction."""

import hashlib
import json
import re

import pytest

from support.checks import TOTALS, StreamTable, raises
from support.outputs import call, digest_of, refresh_graph
from support.waiting import Pending, WaitPoint, impatient, stopped_at, until

EXTERNAL = {"orchestration_mode": "EXTERNAL"}
SHARES = "SELECT id, amount * 100 / total AS share FROM item JOIN totals USING (kind)"
# All of a contract that does not depend on the database.
FIXTURE = (
    '{"owner": 10, "columns": [{"name": "é", "type": 23, "typmod": -1, "collation": 0}], "sources": [], '
    '"functions": [], "refresh_mode": "DIFFERENTIAL", "contract_version": 1, "identity_columns": [], '
    '"batch_format_version": 1, "row_identity_version": 1}'
)


@pytest.fixture
def totals(session):
    return StreamTable.totals(session, schedule="0s", **EXTERNAL)


@pytest.fixture
def shares(session, totals):
    return StreamTable(session, "shares", SHARES, **EXTERNAL)


def strict(session, *roots):
    digest = call(session, "graph_contract", list(roots))[0].graph_digest.hex()
    return f"SELECT graph_refresh_id FROM trickle.refresh_graph_strict('{{{','.join(roots)}}}', '\\x{digest}')"


def test_capabilities(session):
    found = {row.capability: (row.major_version, row.enabled) for row in call(session, "integration_capabilities")}
    assert found == dict.fromkeys(
        ["external_graph_refresh", "output_delta_consumer", "live_query", "sql_pgq"], (1, True)
    )


def test_nothing_but_a_graph_refreshes_an_external_table(session, totals):
    follower = StreamTable(session, "follower", "TABLE totals", schedule="0s")
    witness = StreamTable(session, "witness", TOTALS, schedule="0s")
    session.execute("INSERT INTO item VALUES (10)")
    witness.catch_up()
    follower.follow("NO_DATA")
    assert not totals.is_current() and totals.shown("orchestration_mode") == "EXTERNAL"
    for function, sqlstate in [
        ("refresh_stream_table", "TK010"),
        ("verify_stream_table", "TK010"),
        ("wait_until_fresh", "55000"),
    ]:
        with raises(sqlstate, "EXTERNAL"):
            call(session, function, "totals")
    refresh_graph(session, "totals")
    totals.check()
    follower.catch_up()
    session.execute("INSERT INTO item VALUES (11)")
    call(session, "set_orchestration_mode", "totals", "managed")
    totals.catch_up()


def test_job_that_is_already_under_way_leaves_it_alone(session, other, totals):
    witness = StreamTable(session, "witness", TOTALS, schedule="0s")
    call(session, "set_orchestration_mode", "totals", "MANAGED")
    other.execute("BEGIN")
    call(other, "set_orchestration_mode", "totals", "EXTERNAL")
    session.execute("INSERT INTO item VALUES (10)")
    until(lambda: session.rows("SELECT FROM pg_locks WHERE NOT granted AND objid = 'totals'::regclass"))
    other.commit()
    until(lambda: not session.rows("SELECT FROM pg_locks WHERE objid = 'totals'::regclass"))
    witness.catch_up()
    assert not totals.is_current()


def test_digest_is_sha256_of_the_canonical_text(session):
    StreamTable(session, "one", 'SELECT 1 AS "é"')
    ((text, digest),) = session.rows("SELECT contract::text, contract_digest FROM trickle.stream_table_contract('one')")
    assert hashlib.sha256(text.encode()).digest() == digest
    varying = r'"(settings": \[.*?\]|instance_id": ".*?"|\w+_digest": ".*?"|stream_table": \d+), '
    assert re.sub(varying, "", text) == FIXTURE
    assert "TimeZone=UTC" in json.loads(text)["settings"]


@pytest.mark.parametrize(
    "change, is_new",
    [
        ("CREATE INDEX ON item (kind); CREATE INDEX ON doubled (twice); ANALYZE", False),
        (
            "ALTER TABLE item RENAME amount TO price; ALTER TABLE doubled RENAME TO d; ALTER TABLE d RENAME TO doubled",
            False,
        ),
        (
            "ALTER TABLE item DROP note, ADD extra int; SELECT trickle.alter_stream_table('doubled', schedule => '1h')",
            False,
        ),
        ("SELECT trickle.repair_stream_table('doubled')", False),
        ("SELECT trickle.alter_stream_table('doubled', 'SELECT id, twice(-amount) FROM shown')", True),
        ("SELECT trickle.alter_stream_table('doubled', key => '{twice}')", True),
        ("ALTER TABLE doubled RENAME twice TO more", True),
        ("ALTER TABLE doubled OWNER TO pg_monitor", True),
        ("CREATE OR REPLACE VIEW shown AS SELECT id, kind, amount FROM item WHERE id > 1", True),
        ("CREATE OR REPLACE FUNCTION twice(int) RETURNS int IMMUTABLE RETURN $1 + $1", True),
        ("SELECT trickle.adopt_instance(current_database())", True),
    ],
)
def test_what_changes_a_contract(session, totals, change, is_new):
    session.execute("CREATE VIEW shown AS SELECT id, kind, amount FROM item")
    session.execute("CREATE FUNCTION twice(int) RETURNS int IMMUTABLE RETURN $1 * 2")
    StreamTable(session, "doubled", "SELECT id, twice(amount) FROM shown")
    (before,) = call(session, "stream_table_contract", "doubled")
    session.execute(change)
    for _ in range(2):
        (after,) = call(session, "stream_table_contract", "doubled")
        assert (after.contract_digest != before.contract_digest, after.contract_generation) == (is_new, 1 + is_new)


def test_graph_covers_what_its_roots_are_built_on(session, totals, shares):
    (graph,) = call(session, "graph_contract", ["shares", "shares"])
    assert [bytes.fromhex(member["contract_digest"]) for member in graph.contract["members"]] == [
        digest_of(session, name) for name in ("totals", "shares")
    ]
    totals.alter(query=f"{TOTALS} HAVING count(*) > 0")
    with raises("TK011"):
        call(session, "refresh_graph_strict", ["shares"], graph.graph_digest)


def test_members_are_refreshed_at_one_snapshot_with_the_callers_writes_and_roll_back(database, session, totals, shares):
    count = StreamTable(session, "count", "SELECT count(*) FROM item", **EXTERNAL)
    with stopped_at(database, "refresh_applied", strict(session, "shares", "count")):
        session.execute("INSERT INTO item VALUES (10)")
    assert session.rows("SELECT count, (SELECT count(*) FROM shares) FROM count") == [(9, 9)]
    with session.transaction(force_rollback=True):
        session.execute("INSERT INTO item VALUES (11)")
        result = refresh_graph(session, "shares", "count")
        for table in (totals, shares, count):
            table.check()
        assert session.value("SELECT pg_current_xact_id()::text") == result.source_boundary["own_xid"]
        boundary = json.dumps(result.source_boundary)
        digest = "SELECT sha256(convert_to(%s::jsonb::text, 'UTF8')), (%s::jsonb ->> 'snapshot')::pg_snapshot IS NULL"
        assert session.rows(digest, (boundary, boundary)) == [(result.source_boundary_digest, False)]
    assert [(node["stream_table"], node["action"]) for node in result.node_results] == [
        (f"public.{name}", "DIFFERENTIAL") for name in ("totals", "shares", "count")
    ]
    assert session.value("TABLE count") == 9


@pytest.mark.parametrize(
    "change, sqlstate",
    [
        ("SELECT trickle.set_orchestration_mode('totals', 'MANAGED')", "TK010"),
        ("SELECT trickle.alter_stream_table('totals', status => 'SUSPENDED')", "TK013"),
        ("ALTER TABLE shares OWNER TO pg_monitor; SET ROLE pg_monitor", "42501"),
    ],
)
def test_every_member_is_checked_before_any_change(session, totals, shares, change, sqlstate):
    totals.alter(schedule="manual")
    statement = strict(session, "shares")
    session.execute(f"INSERT INTO item VALUES (10); {change}")
    with raises(sqlstate):
        session.execute(statement)
    session.execute("RESET ROLE")
    assert session.value("SELECT last_value FROM trickle_store.refresh_id") == 2


@pytest.mark.parametrize("roots", ["NULL", "'{}'", "'{NULL}'", "'{item}'", "'{{totals}}'"])
def test_bad_roots(session, totals, roots):
    with raises({"NULL": "22004", "'{item}'": "42809"}.get(roots, "22023")):
        session.execute(f"SELECT trickle.graph_contract({roots})")


def test_busy_member_means_waiting_or_an_error(database, session, other, shares):
    statement = strict(session, "shares")
    other.execute(f"BEGIN; {strict(session, 'totals')}")
    session.execute("INSERT INTO item VALUES (10)")
    with raises("55P03"):
        impatient(database).execute(statement)
    waiting = Pending(database.connect(), statement).wait_until_blocked(session)
    other.commit()
    waiting.finish()
    shares.check()


def test_graphs_with_roots_in_either_order_do_not_deadlock(database, session, totals):
    StreamTable(session, "count", "SELECT count(*) FROM item", **EXTERNAL)
    with WaitPoint(database, "refresh_locked"):
        both = [
            Pending(database.connect(), strict(session, *roots)).wait_until_blocked(session)
            for roots in (("totals", "count"), ("count", "totals"))
        ]
    assert all(pending.finish() for pending in both)


def test_full_policy(session, totals):
    totals.alter(refresh_mode="AUTO")
    session.execute("UPDATE trickle_store.state SET differential_ms_per_change = 1, full_ms_per_source_row = 0.001")
    session.execute("INSERT INTO item SELECT generate_series(10, 3000)")
    assert refresh_graph(session, "totals", full_policy="error").node_results[0]["action"] == "DIFFERENTIAL"
    for change, action in [("TRUNCATE item", "FULL"), ("SELECT trickle.repair_stream_table('totals')", "REINITIALIZE")]:
        session.execute(change)
        with raises("TK012", action):
            refresh_graph(session, "totals", full_policy="ERROR")
        assert refresh_graph(session, "totals").node_results[0]["action"] == action
        totals.check()
