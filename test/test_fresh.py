"""A SELECT of a FRESH table gives what its query would in the same snapshot."""

import random
import re
from collections import Counter

import pytest

from conftest import LOGICAL
from support import churn
from support.checks import TOTALS, StreamTable, buffer_of, raises, set_capture, triggers_off
from support.live import LiveQuery
from support.replication import standby_of
from support.rollups import EVENTS, Clock, Rollup, add_event
from support.waiting import Pending, impatient, stopped_at, until

SHOP = """
    CREATE TABLE client (id int PRIMARY KEY, region int NOT NULL);
    CREATE TABLE sale (id int PRIMARY KEY, client int, amount int NOT NULL);
    INSERT INTO client SELECT n, n % 3 FROM generate_series(0, 7) n;
    INSERT INTO sale SELECT n, n % 10, n % 13 FROM generate_series(1, 200) n
"""
# Each has a column k. Whether its changes can always be merged follows.
QUERIES = {
    "filter": ("SELECT id AS k, amount FROM sale WHERE amount > 3", True),
    "duplicates": ("SELECT client AS k, amount / 4 AS size FROM sale", True),
    "join": ("SELECT s.id AS k, region, amount FROM sale s JOIN client c ON c.id = client", True),
    "fold": ("SELECT client AS k, count(*), sum(amount) FROM sale GROUP BY 1", True),
    "extremes": ("SELECT client AS k, max(amount), avg(amount) FROM sale GROUP BY 1", True),
    "total": ("SELECT count(*)::int AS k, sum(amount) FROM sale", True),
    "outer": ("SELECT c.id AS k, count(s.id) FROM client c LEFT JOIN sale s ON c.id = client GROUP BY 1", True),
    "share": ("SELECT id AS k, amount * 100 / (SELECT sum(amount) FROM sale) AS share FROM sale", True),
    "lookup": ("SELECT id AS k, (SELECT sum(amount) FROM sale WHERE client = c.id) FROM client c", True),
    "distinct": (
        "SELECT region AS k, count(DISTINCT amount) FROM sale JOIN client c ON c.id = client GROUP BY 1",
        False,
    ),
    "top": ("SELECT id AS k, amount FROM sale ORDER BY amount DESC, id LIMIT 5", True),
    "top of each": (
        """SELECT client AS k, id FROM (SELECT *, row_number() OVER (PARTITION BY client ORDER BY amount, id)
           FROM sale) s WHERE row_number <= 2""",
        True,
    ),
    "window": ("SELECT id AS k, sum(amount) OVER (PARTITION BY client ORDER BY id) FROM sale", False),
    "median": ("SELECT client AS k, percentile_disc(0.5) WITHIN GROUP (ORDER BY amount) FROM sale GROUP BY 1", False),
}
READS = [
    "SELECT * FROM {} t",
    "SELECT count(*) FROM {} t",
    "SELECT t::text FROM {} t WHERE k = 3",
    "SELECT * FROM {} t WHERE k IN (1, 2, 7) AND 7 > k",
    "SELECT n, (SELECT count(*) FROM {} t WHERE k = n) FROM generate_series(0, 9) n",
    """SELECT n, t.* FROM generate_series(0, 30, 3) n
       LEFT JOIN LATERAL (SELECT * FROM {} t WHERE k > n ORDER BY t LIMIT 2) t ON true""",
    "SELECT array(SELECT k FROM {} t ORDER BY k DESC LIMIT 7)",
    "SELECT min(k) FROM {} t",
    "SELECT k FROM (SELECT k FROM {} t UNION ALL SELECT 5) u WHERE k < 6",
    "SELECT k FROM {} t WHERE k % 2 + (random() * 0)::int = 0",
]


def change(rng):
    key, client, amount = rng.randint(1, 210), rng.randint(0, 9), rng.randint(0, 14)
    return rng.choice(
        [
            f"INSERT INTO sale VALUES ({key}, {client}, {amount}) ON CONFLICT (id) DO UPDATE SET amount = {amount}",
            f"UPDATE sale SET client = nullif({client}, 0) WHERE id = {key}",
            f"DELETE FROM sale WHERE id = (SELECT id FROM sale ORDER BY amount * {rng.choice([1, -1])}, id LIMIT 1)",
            f"INSERT INTO client VALUES ({client}, {amount % 3}) ON CONFLICT (id) DO UPDATE SET region = {amount % 3}",
            f"DELETE FROM client WHERE id = {client}",
        ]
    )


def how(session, query="TABLE totals"):
    """What EXPLAIN says of the first fresh scan."""

    def scans(node):
        if node.get("Custom Plan Provider") == "TrickleFresh":
            yield node
        for child in node.get("Plans", []):
            yield from scans(child)

    return next(scans(session.value(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}")[0]["Plan"]))


def path(session, query="TABLE totals"):
    return how(session, query)["Rows"]


@pytest.fixture
def totals(session):
    return StreamTable.totals(session, reads="fresh")


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize("partition_by", [None, "k, 50"], ids=["whole", "partitioned"])
def test_any_read_equals_that_of_the_query(session, name, partition_by):
    rng, (query, merges) = random.Random(name), QUERIES[name]
    session.execute(f"{SHOP}; SET jit = off")
    table = StreamTable(session, "shown", query, reads="FRESH", partition_by=partition_by)
    session.execute("CREATE INDEX ON shown (k); SET enable_seqscan = off" if rng.random() < 0.7 else "")

    def check():
        for read in READS:
            assert session.contents(read.format("shown")) == session.contents(read.format(f"({query})")), read
        assert not merges or path(session, "TABLE shown") != "evaluated", how(session, "TABLE shown")

    for _ in range(4):
        session.execute(";".join(change(rng) for _ in range(4)))
        check()
        with session.transaction():
            session.execute(";".join(change(rng) for _ in range(4)))
            check()
        if rng.random() < 0.5:
            table.refresh()


def test_the_setting_and_the_option_decide_also_for_a_prepared_statement(session):
    table = StreamTable.totals(session)
    session.execute("PREPARE counted AS SELECT sum(items) FROM totals; INSERT INTO item VALUES (10)")

    def counts(statement):
        session.execute(statement)
        return session.value("EXECUTE counted")

    assert counts("") == 9
    assert counts("SET trickle.reads = fresh") == 10
    assert counts("RESET trickle.reads") == 9
    table.alter(reads="FRESH")
    assert counts("") == 10 and table.shown("reads") == "FRESH"
    assert counts("SET trickle.reads = stored") == 9
    table.alter(reads="STORED")
    assert counts("RESET trickle.reads") == 9
    assert session.value("SELECT count(*) FROM pg_statistic_ext") == 0


def test_a_read_writes_nothing_and_locks_what_a_view_would(session, totals):
    session.execute("INSERT INTO item VALUES (10)")
    with session.transaction():
        session.execute("SET TRANSACTION READ ONLY")
        assert session.value("SELECT sum(items) FROM totals") == 10
        locked = "SELECT relation::regclass::text FROM pg_locks WHERE pid = pg_backend_pid() AND relation > 16384"
        assert [name for (name,) in session.rows(locked) if re.search("item|buffer|arrangement", name)] == ["item"]
        assert session.value("SELECT pg_current_xact_id_if_assigned()") is None


@pytest.mark.parametrize("call", ["refresh_stream_table", "repair_stream_table"])
def test_a_read_waits_for_no_refresh(database, session, call):
    churn.create(session, "entry", 60)
    table = StreamTable(session, "shown", "SELECT part, max(amount) FROM entry GROUP BY 1", reads="FRESH")
    session.execute("UPDATE entry SET amount = amount + 1000 WHERE id < 9")
    with stopped_at(database, "refresh_finalized", f"SELECT trickle.{call}('shown')"):
        assert impatient(database).contents("TABLE shown") == session.contents(table.query)


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize(
    "later",
    [
        "SELECT trickle.refresh_stream_table('shown')",
        "SELECT trickle.repair_stream_table('shown')",
        "SELECT trickle.refresh_stream_table('shown', true); TRUNCATE {buffer}",
    ],
    ids=["refresh", "rebuild", "cleanup"],
)
def test_an_old_snapshot_gets_its_own_answer(session, other, level, later):
    session.execute(SHOP)
    table = StreamTable(session, "shown", QUERIES["extremes"][0], reads="FRESH")
    session.execute("DELETE FROM sale WHERE amount > 10")
    other.execute(f"BEGIN ISOLATION LEVEL {level}")
    expected = other.contents(table.query)
    session.execute(f"DELETE FROM sale WHERE amount > 5; {later.format(buffer=buffer_of(session, 'sale'))}")
    assert other.contents("TABLE shown") == expected


def test_serializable_readers_conflict_as_they_would_on_the_query(session, other, totals):
    for each, key in ((session, 10), (other, 11)):
        each.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE totals")
        each.execute(f"INSERT INTO item VALUES ({key})")
    session.execute("COMMIT")
    with raises("40001"):
        other.execute("COMMIT")


def test_own_writes_count_by_their_command(session, totals):
    with session.transaction():
        session.execute("INSERT INTO item VALUES (10); SAVEPOINT a; INSERT INTO item VALUES (11); ROLLBACK TO a")
        session.execute("DECLARE early CURSOR FOR SELECT sum(items) FROM totals")
        same = "WITH added AS (INSERT INTO item VALUES (12) RETURNING id) SELECT sum(items) FROM added, totals"
        assert session.value(same) == 10
        assert session.value("FETCH early") == 10
        totals.check()
        totals.refresh()
        session.execute("INSERT INTO item VALUES (13)")
        assert how(session)["Pending Changes"] == 1
        totals.check()


def test_a_function_sees_what_its_volatility_says(session, totals):
    for label in ("stable", "volatile"):
        session.execute(
            f"""CREATE FUNCTION {label}_gap() RETURNS numeric {label} LANGUAGE plpgsql
                AS 'BEGIN RETURN (SELECT sum(items) FROM totals) - (SELECT count(*) FROM item); END'"""
        )
    session.execute("CREATE FUNCTION add(int) RETURNS int LANGUAGE sql AS 'INSERT INTO item VALUES ($1) RETURNING 0'")
    gaps = "stable_gap(), volatile_gap()"
    assert set(session.rows(f"INSERT INTO item SELECT generate_series(20, 23) RETURNING {gaps}")) == {(0, 0)}
    assert set(session.rows(f"SELECT add(n), {gaps} FROM generate_series(30, 33) n")) == {(0, 0, 0)}


def test_a_write_that_joins_it_is_rechecked_with_fresh_rows(database, session, other, totals):
    session.execute("CREATE TABLE copy AS SELECT 7 AS kind, 0 AS n; INSERT INTO item VALUES (10, 7, 5)")
    with session.transaction():
        session.execute("UPDATE copy SET n = 1")
        update = Pending(other, "UPDATE copy SET n = n + total FROM totals WHERE totals.kind = copy.kind")
        update.wait_until_blocked(database.connect())
    assert update.finish() is None and session.value("SELECT n FROM copy") == 6


def test_a_lookup_follows_only_the_changes_of_its_key_also_over_a_large_source(session):
    session.execute(f"{SHOP}; INSERT INTO sale SELECT n, n % 10, 1 FROM generate_series(201, 20000) n")
    query = "SELECT client, sum(100 / (amount + 1)) FROM sale JOIN client c ON c.id = client GROUP BY 1"
    session.execute("SELECT trickle.create_stream_table('shown', %s, 'manual', reads => 'FRESH')", (query,))
    session.execute("INSERT INTO sale VALUES (-1, 1, -1), (-2, 2, 0)")
    assert path(session, "SELECT * FROM shown WHERE client = 2") == "merged"
    with raises("22012"):
        session.execute("SELECT * FROM shown WHERE client = 1")


@pytest.mark.parametrize("read", ["SELECT sum(items) FROM shown", "SELECT reading()"])
@pytest.mark.parametrize("ddl", ["TRUNCATE item; INSERT INTO item VALUES (1)", "ALTER TABLE item ADD x serial"])
def test_a_read_that_waits_for_a_source_sees_what_was_done_to_it(database, session, other, totals, ddl, read):
    session.execute("CREATE VIEW middle AS TABLE totals")
    StreamTable(session, "shown", "TABLE middle", reads="FRESH")
    body = "BEGIN RETURN (SELECT sum(items) FROM shown); END"
    other.execute(f"CREATE FUNCTION reading() RETURNS int LANGUAGE plpgsql AS '{body}'")
    other.execute("SELECT reading()")
    with session.transaction():
        session.execute(ddl)
        waiting = Pending(other, read).wait_until_blocked(database.connect())
    assert waiting.finish() == session.value("SELECT count(*)::text FROM item")


def test_a_cursor_does_not_show_a_source_that_was_emptied_since(session, totals):
    session.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; DECLARE c CURSOR FOR TABLE totals; TRUNCATE item")
    with raises("40001"):
        session.execute("FETCH ALL c")


@pytest.mark.parametrize("partition_by", [None, "k, 50"], ids=["whole", "partitioned"])
def test_of_the_system_columns_only_the_table_can_be_read(session, partition_by):
    session.execute(SHOP)
    StreamTable(session, "shown", "SELECT id AS k FROM sale", reads="FRESH", partition_by=partition_by)
    session.execute("DELETE FROM sale WHERE id > 10")
    assert session.value("SELECT count(*) FROM shown WHERE tableoid <> 0") == 10
    for read in ("SELECT xmin FROM shown", "SELECT FROM shown WHERE ctid > '(0,0)'"):
        with raises("0A000"):
            session.execute(read)
        session.execute("SET trickle.reads = stored")
        assert len(session.rows(read)) == 200
        session.execute("RESET trickle.reads")


def test_an_upstream_change_that_cancels_its_pending_one(session):
    session.execute("CREATE TABLE y AS SELECT 1 AS a; CREATE TABLE z (a int)")
    StreamTable(session, "lower", "TABLE y")
    StreamTable(session, "upper", "SELECT a FROM lower JOIN z USING (a)", reads="FRESH")
    session.execute("DELETE FROM y; SELECT trickle.refresh_stream_table('lower')")
    session.execute("INSERT INTO y VALUES (1); INSERT INTO z VALUES (1)")
    assert session.rows("TABLE upper") == [(1,)]


@pytest.mark.parametrize(
    "whole", ["row_to_json(s) FROM shown s", "a FROM (SELECT) o LEFT JOIN (SELECT ARRAY[s] a FROM shown s) i ON true"]
)
def test_a_whole_row_with_a_compressed_value_is_removed(session, whole):
    session.execute("CREATE TABLE note AS SELECT 1 AS id, repeat('x', 5000) AS body")
    StreamTable(session, "shown", "TABLE note", reads="FRESH")
    session.execute("UPDATE note SET id = 2")
    assert len(session.rows(f"SELECT {whole}")) == 1


def test_a_condition_is_evaluated_when_the_scan_runs_and_only_for_fresh_rows(session, totals):
    session.execute("INSERT INTO item VALUES (10, 7), (11, 0); SET app.kind = 1")
    lookup = "(SELECT items FROM totals WHERE kind = current_setting('app.kind')::int)"
    assert session.rows(f"SELECT set_config('app.kind', '7', true), {lookup}") == [("7", 1)]
    session.execute("SET plan_cache_mode = force_generic_plan")
    session.execute(
        "PREPARE q (int) AS SELECT CASE WHEN $1 <> 0 THEN (SELECT items FROM totals WHERE kind = 2 / $1) END"
    )
    assert session.value("EXECUTE q (0)") is None
    assert session.value("SELECT count(*) FROM totals WHERE kind = 0 AND 10 / (items - 3) > 0") == 1


@pytest.mark.parametrize(
    ("column", "forms", "test"),
    [("numeric", ("1.0", "1.00"), "k::text"), ("text COLLATE folded", ("a", "A"), 'k COLLATE "C"')],
)
def test_a_condition_does_not_split_a_group_whose_key_has_several_forms(session, column, forms, test):
    session.execute(
        f"""CREATE COLLATION folded (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
            CREATE TABLE entry (k {column}); INSERT INTO entry VALUES ('{forms[0]}')"""
    )
    query = f"SELECT {test} AS k, n FROM (SELECT k, count(*) AS n FROM entry GROUP BY 1) s"
    StreamTable(session, "shown", query, reads="FRESH")
    session.execute(f"INSERT INTO entry VALUES ('{forms[1]}')")
    assert session.rows("SELECT n FROM shown WHERE k = %s UNION ALL SELECT n FROM shown WHERE k = %s", forms) == [(2,)]


def test_pending_rows_show_also_if_they_break_a_constraint(session):
    session.execute("CREATE TABLE entry AS SELECT 1 AS k, 1 AS v")
    StreamTable(session, "shown", "TABLE entry", reads="FRESH", key=["k"])
    session.execute(
        "ALTER TABLE shown ALTER v SET NOT NULL, ADD CHECK (v < 5); INSERT INTO entry VALUES (1, NULL), (2, 9)"
    )
    assert session.value("SELECT count(*) FROM (SELECT 1 AS k OFFSET 0) o LEFT JOIN shown USING (k)") == 2
    assert session.value("SELECT count(*) FROM shown WHERE v IS NULL") == 1
    assert session.value("SELECT count(*) FROM (SELECT FROM shown WHERE k = 1 GROUP BY k, v) g") == 2
    grouped = "SELECT v, k, count(*) FROM (TABLE {}) t GROUP BY v, k ORDER BY v DESC, k"
    assert session.rows(grouped.format("shown")) == session.rows(grouped.format("entry"))
    assert session.value("SELECT count(*) FROM (SELECT v FROM shown UNION ALL SELECT 0) u WHERE v > 5") == 1
    session.execute("SET constraint_exclusion = on")
    assert session.value("SELECT count(*) FROM shown WHERE v > 5") == 1
    assert session.value("SHOW constraint_exclusion") == "on"


def test_a_function_that_ddl_calls_reads_fresh_rows(session, totals):
    session.execute("INSERT INTO item VALUES (10)")
    session.execute("CREATE FUNCTION total() RETURNS numeric LANGUAGE sql AS 'SELECT sum(items) FROM totals'")
    session.execute("CREATE TABLE copied AS SELECT 1; ALTER TABLE copied ADD n int DEFAULT total()")
    assert session.value("SELECT n FROM copied") == 10


def test_its_rows_cannot_be_locked_unless_stored_ones_are_asked_for(session, totals):
    session.execute("INSERT INTO item VALUES (10, 7); SET trickle.reads = stored")
    session.execute("PREPARE locking AS SELECT FROM totals FOR UPDATE")
    assert len(session.rows("EXECUTE locking")) == 3
    session.execute("RESET trickle.reads")
    for statement in ("EXECUTE locking", "SELECT FROM totals FOR KEY SHARE"):
        with raises("0A000"):
            session.execute(statement)


def test_copies_and_foreign_keys_see_stored_rows(session):
    table = StreamTable.totals(session, reads="FRESH", key=["kind"])
    session.execute("INSERT INTO item VALUES (10, 7); CREATE TABLE child AS SELECT 7 AS kind")
    with session.cursor().copy("COPY totals TO STDOUT") as copy:
        assert len(list(copy.rows())) == 3
    with raises("23503"):
        session.execute("ALTER TABLE child ADD FOREIGN KEY (kind) REFERENCES totals")
    session.execute("TRUNCATE child; ALTER TABLE child ADD FOREIGN KEY (kind) REFERENCES totals")
    with raises("23503"):
        session.execute("INSERT INTO child VALUES (7)")
    table.follow()
    session.execute("INSERT INTO child VALUES (7)")


@pytest.mark.parametrize(
    "mishap",
    [
        "SELECT trickle.alter_stream_table('totals', status => 'SUSPENDED')",
        "TRUNCATE item",
        "VACUUM FULL item",
        triggers_off("item"),
        "TRUNCATE {buffer}",
        "SELECT trickle.alter_stream_table('totals', refresh_mode => 'FULL')",
    ],
    ids=["suspended", "truncated", "rewritten", "uncaptured", "cut off", "full"],
)
def test_it_is_exact_whatever_state_the_table_is_in(session, totals, mishap):
    assert path(session) == path(session) == "stored"
    session.execute("INSERT INTO item VALUES (10)")
    session.execute(mishap.replace("{buffer}", buffer_of(session)))
    session.execute("INSERT INTO item VALUES (11)")
    totals.check()


def test_an_unfilled_table(session):
    StreamTable.totals(session, reads="FRESH", initialize=False).check()


def test_a_table_that_reads_the_clock(session):
    session.execute("CREATE TABLE pass AS SELECT now() + interval '0.3s' AS until")
    table = StreamTable(session, "valid", "SELECT count(*) FROM pass WHERE until > now()", reads="FRESH")
    until(lambda: session.value(table.query) == 0)
    assert session.value("TABLE valid") == 0 and path(session, "TABLE valid") == "merged"


def test_a_chain_is_traced_down_to_its_tables(session):
    rng = random.Random(1)
    session.execute(SHOP)
    low = StreamTable(session, "low", QUERIES["fold"][0])
    query = "SELECT region, sum(sum), max(count) FROM {} JOIN client ON id = k GROUP BY 1"
    high = StreamTable(session, "high", query.format("low"), reads="FRESH")
    paths = Counter()
    for _ in range(30):
        session.execute(change(rng))
        assert high.contents() == session.contents(query.format(f"({low.query}) low"))
        paths[path(session, "TABLE high")] += 1
        if rng.random() < 0.3:
            rng.choice([low, high]).refresh()
    assert paths["merged"] > 10


def test_a_refresh_builds_on_stored_rows_also_in_a_function(session, totals):
    session.execute(
        """CREATE FUNCTION counted() RETURNS numeric STABLE LANGUAGE plpgsql
           AS 'BEGIN RETURN sum(items) FROM totals; END'"""
    )
    totals.alter(status="SUSPENDED")
    above = StreamTable(session, "above", "SELECT counted()", refresh_mode="AUTO")
    session.execute("INSERT INTO item VALUES (10)")
    assert session.value("SELECT counted()") == 10
    above.refresh()
    assert session.value("TABLE above") == 9


def test_a_live_query_follows_stored_rows(session, totals):
    session.execute("INSERT INTO item VALUES (10)")
    session.execute("SET trickle.reads = stored")
    live = LiveQuery(session, "SELECT kind AS id, items FROM totals WHERE kind = $1 ORDER BY 1 LIMIT 9").follow(0)
    assert live.after("SELECT trickle.refresh_stream_table('totals')") == ["UPDATE"]


def test_frozen_rows_stay_as_they_are(session):
    clock = Clock(session)
    session.execute(EVENTS)
    table = Rollup(clock, reads="FRESH")
    add_event(session, 2)
    add_event(session, 9)
    table.check()
    clock.advance(days=3)
    session.execute("DELETE FROM event WHERE at < '2030-01-10' AND id % 2 = 0")
    add_event(session, 13)
    assert path(session, "TABLE daily") == "merged"
    table.check()
    session.execute("VACUUM FULL event_13")
    assert path(session, "TABLE daily") == "evaluated"
    table.check()
    table.refresh()
    session.execute("UPDATE event SET amount = 0 WHERE id % 10 = 1")
    assert path(session, "TABLE daily") == "merged"
    table.check()


def test_grants_and_policies_hold_and_errors_quote_nothing(session, new_user):
    session.execute(SHOP)
    StreamTable(session, "shown", "SELECT id, client, 100 / (amount - 50) AS ratio FROM sale", reads="FRESH")
    reader = new_user()
    with raises("42501"):
        reader.execute("TABLE shown")
    session.execute(
        """GRANT SELECT ON shown TO public; ALTER TABLE shown ENABLE ROW LEVEL SECURITY;
           CREATE POLICY own ON shown USING (client = 1); INSERT INTO sale VALUES (300, 1, 0), (301, 2, 0)"""
    )
    seen = []
    reader.add_notice_handler(lambda notice: seen.append(notice.message_primary))
    reader.execute(
        """CREATE FUNCTION peek(int) RETURNS bool COST 0.001 STABLE LANGUAGE plpgsql
           AS $$ BEGIN RAISE NOTICE '%', $1; RETURN true; END $$"""
    )
    for statement in ("", "VACUUM FULL sale"):
        session.execute(statement)
        assert reader.value("SELECT count(*) FROM shown WHERE peek(client)") == 21
    assert set(seen) == {"1"}
    session.execute("INSERT INTO sale VALUES (302, 1, 50)")
    with raises("22012", "only its owner"):
        reader.execute("TABLE shown")


def test_the_query_runs_with_its_pinned_settings(session):
    session.execute("SET TimeZone = 'UTC'; CREATE TABLE tick (at timestamptz)")
    StreamTable(session, "shown", "SELECT at::date::text FROM tick", reads="FRESH")
    session.execute("INSERT INTO tick VALUES ('2030-01-01 01:00'); SET TimeZone = 'America/Lima'")
    for statement in ("", "VACUUM FULL tick"):
        session.execute(statement)
        assert session.value("TABLE shown") == "2030-01-01"


def test_a_backlog_is_evaluated_counted_and_reported(session, totals):
    session.execute("INSERT INTO item VALUES (10)")
    assert how(session)["Pending Changes"] == 1
    assert session.rows("SELECT FROM trickle.health() WHERE severity <> 'OK'") == []
    session.execute("INSERT INTO item SELECT generate_series(100, 5000)")
    assert "too many changes" in how(session)["Evaluated Because"]
    assert totals.shown("ARRAY[merged_reads, evaluated_reads]") == [1, 1]
    assert "faster schedule" in session.value("SELECT next_step FROM trickle.health() WHERE object ~ 'totals'")
    totals.alter(schedule="0s")
    assert session.rows("SELECT FROM trickle.health() WHERE next_step ~ 'faster'") == []


def test_within_a_parallel_query(session, totals):
    session.execute(
        """CREATE FUNCTION counted(int) RETURNS numeric STABLE PARALLEL SAFE LANGUAGE plpgsql
           AS 'BEGIN RETURN sum(items) FROM totals; END';
           CREATE TABLE many AS SELECT generate_series(1, 20) n; INSERT INTO item VALUES (10);
           SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0"""
    )
    assert session.value("SELECT min(counted(n)) FROM many") == 10
    assert session.value("SELECT sum(items) FROM totals, many WHERE n = 1") == 10


def test_under_wal_capture_and_on_a_standby(new_cluster, method):
    primary = new_cluster(LOGICAL)
    session = primary.create_database("shop").connect()
    table = StreamTable.totals(session, reads="FRESH")
    set_capture(session, method)
    session.execute("INSERT INTO item VALUES (10)")
    table.check()
    assert path(session) == "merged"
    with standby_of(primary) as standby:
        reader, writer = standby.database("shop").connect(), primary.database("shop").connect()
        writer.execute("BEGIN; INSERT INTO item SELECT generate_series(100, 30000)")
        with session.transaction():
            session.execute("INSERT INTO item VALUES (11)")
            table.check()
        until(lambda: reader.value("SELECT count(*) FROM item") == 11)
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM item")
        writer.execute("COMMIT")
        until(lambda: standby.database("shop").connect().value("SELECT count(*) FROM item") > 11)
        assert reader.contents("TABLE totals") == reader.contents(TOTALS)
        assert path(reader) == ("merged" if method == "TRIGGER" else "evaluated")


@pytest.mark.parametrize("partition_by", [None, "kind, 2"])
def test_a_session_that_has_not_loaded_the_library(new_cluster, partition_by):
    database = new_cluster({"shared_preload_libraries": ""}).create_database()
    session = database.connect()
    StreamTable.totals(session, reads="FRESH", partition_by=partition_by)
    session.execute("INSERT INTO item VALUES (10, 77); DROP STATISTICS totals_fresh")
    assert database.connect().value("SELECT items FROM totals WHERE kind = 77") == 1


def test_a_dump_keeps_the_option(cluster, database, totals):
    with cluster.scratch_database(extension=False) as target:
        file = cluster.folder / f"{target.name}.sql"
        cluster.run("pg_dump", "--no-sync", f"--file={file}", f"--dbname={database.dsn}")
        cluster.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", f"--file={file}", f"--dbname={target.dsn}")
        totals.session = target.connect()
        totals.session.execute("INSERT INTO item VALUES (10)")
        totals.check()


@pytest.mark.parametrize("beside", ["part", "shown", None])
@pytest.mark.parametrize("parent", ["part", "low"])
@pytest.mark.parametrize("rows", [0, 1])
def test_a_partition_that_is_attached_meanwhile_is_in_all_of_a_statement_or_none(session, other, beside, parent, rows):
    session.execute(
        f"""CREATE TABLE part (n int) PARTITION BY RANGE (n);
        CREATE TABLE low PARTITION OF part FOR VALUES FROM (0) TO (10) PARTITION BY RANGE (n);
        CREATE TABLE first PARTITION OF low FOR VALUES FROM (0) TO (5); INSERT INTO part VALUES (1);
        CREATE TABLE late AS SELECT {7 if parent == "low" else 17} AS n LIMIT {rows}"""
    )
    StreamTable(session, "shown", "TABLE part", reads="FRESH")
    session.execute("TRUNCATE part; INSERT INTO part VALUES (1)")
    with session.transaction():
        session.execute("DECLARE later CURSOR FOR TABLE shown" + (f" UNION ALL TABLE {beside}" if beside else ""))
        other.execute(f"ALTER TABLE {parent} ATTACH PARTITION late DEFAULT")
        if beside and rows:
            with raises("40001"), session.transaction():
                session.execute("FETCH ALL later")
        else:
            assert len(session.rows("FETCH ALL later")) == (2 if beside else 1 + rows)
