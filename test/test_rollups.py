"""Frozen rows keep the value that they had when they froze, whatever then happens to the sources."""

import random

import pytest

from support.checks import StreamTable, buffer_of, raises, set_capture, tamper, triggers_off, triggers_on
from support.outputs import Consumer, refresh_graph
from support.rollups import DAILY, EVENTS, Clock, Rollup, add_event
from support.waiting import until

BY_REGION = """SELECT at::date AS day, region, sum(amount) AS total, max(amount) AS top
               FROM event JOIN shop ON shop.id = event.shop GROUP BY 1, 2"""
QUERIES = {
    "sums": DAILY,
    "join": BY_REGION,
    "percentile": """SELECT date_trunc('day', at) AS day, count(DISTINCT shop) AS shops,
                     percentile_cont(0.5) WITHIN GROUP (ORDER BY amount) AS median FROM event GROUP BY 1""",
    "rows": "SELECT id, at AS day, amount FROM event WHERE amount > 2",
    "window": """SELECT day, shop, rank() OVER (PARTITION BY day ORDER BY total DESC, shop) FROM
                 (SELECT at::date AS day, shop, sum(amount) AS total FROM event GROUP BY 1, 2) totals""",
    "gaps": f"""WITH totals AS ({DAILY}) SELECT day, coalesce(total, 0) AS total
                FROM (SELECT date '2030-01-01' + n FROM generate_series(0, 27) n) days (day)
                LEFT JOIN totals USING (day)""",
    "full join": f"""WITH totals AS ({DAILY}), large AS (SELECT at::date AS day, count(*) FROM event WHERE amount > 5
                     GROUP BY 1) SELECT * FROM totals FULL JOIN large USING (day)""",
    "union": """SELECT at::date AS day, 'in' AS way, count(*) FROM event GROUP BY 1
                UNION ALL SELECT at::date, region, count(*) FROM event, shop WHERE shop.id = shop GROUP BY 1, 2""",
    "sets": "SELECT at::date AS day, shop, count(*) FROM event GROUP BY at::date, ROLLUP (shop)",
    "subquery": """SELECT at::date AS day, count(*) FROM event
                   WHERE NOT EXISTS (SELECT FROM shop WHERE shop.id = shop AND region = 'r1') GROUP BY 1""",
    "yesterday": f"""WITH totals AS ({DAILY}) SELECT a.day, a.total - b.total AS growth
                     FROM totals a LEFT JOIN totals b ON b.day = a.day - 1""",
    "local": """SELECT date_trunc('day', at AT TIME ZONE 'America/New_York') AS day, min(amount) FROM event
                GROUP BY 1""",
}


@pytest.fixture
def clock(session):
    made = Clock(session)
    session.execute(EVENTS)
    return made


@pytest.fixture
def daily(clock):
    return Rollup(clock)


def state_rows(session):
    return session.value("SELECT sum(row_count) FROM trickle.arrangements")


def take_a_step(session, clock, rng):
    today = clock.now.day
    day, old = rng.randint(max(1, today - 4), today), rng.randint(1, today)
    if not session.value(f"SELECT to_regclass('event_{day}')"):
        day = today
    match rng.choice("iiiuudddssccccpt"):
        case "i":
            add_event(session, day, rng.randint(0, 9), rng.randint(0, 3))
        case "u":
            session.execute(f"UPDATE event SET at = '2030-01-{day} 07:00', amount = amount + 1 WHERE id % 40 = {old}")
        case "d":
            session.execute(f"DELETE FROM event WHERE at < '2030-01-{day} 12:00' AND id % 2 = {old % 2}")
        case "s":
            session.execute(f"UPDATE shop SET region = 'r{rng.randint(0, 2)}' WHERE id = {rng.randint(0, 3)}")
        case "c":
            clock.advance(hours=rng.choice([5, 12, 24]) if today < 27 else 0)
        case "p" if old < today and session.value(f"SELECT to_regclass('event_{old}')"):
            session.execute(f"ALTER TABLE event DETACH PARTITION event_{old}" if rng.random() < 0.4 else "")
            session.execute(f"DROP TABLE event_{old}")
        case "t":
            session.execute(f"TRUNCATE event_{day}")


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize("seed", range(2))
def test_any_history_leaves_each_row_as_it_was_when_it_froze(session, clock, name, seed):
    rng = random.Random(f"{name} {seed}")
    frozen = "day < now() - interval '2 days'" if seed else "day < current_date - 2"
    table = Rollup(clock, "daily", QUERIES[name], frozen, partition_by="day, 1 week" if seed else None)
    table.check()
    for _ in range(8):
        for _ in range(rng.choice([1, 3, 12])):
            take_a_step(session, clock, rng)
        assert table.refresh(force_full=rng.random() < 0.1).action != "REINITIALIZE"
        table.check()
    assert session.rows("SELECT * FROM trickle.verify_stream_table('daily')") == [(0, 0)]


@pytest.mark.parametrize(
    "loss",
    [
        "DELETE FROM event WHERE at < '2030-01-10'",
        "TRUNCATE event",
        "DROP TABLE event_8, event_9",
        "ALTER TABLE event DETACH PARTITION event_9",
        "ALTER TABLE event DETACH PARTITION event_9 CONCURRENTLY",
    ],
)
@pytest.mark.parametrize("query", [DAILY, BY_REGION], ids=["sums", "join"])
def test_a_table_that_is_far_behind_counts_what_came_in_time(session, clock, query, loss):
    table = Rollup(clock, query=query)
    add_event(session, 9, 1000)
    session.execute("UPDATE shop SET region = 'early' WHERE id = 1")
    clock.advance(days=5)
    add_event(session, 9, 5000)
    session.execute("UPDATE shop SET region = 'late'")
    session.execute(loss)
    table.refresh()
    table.check()
    assert 1000 <= session.value("SELECT sum(total) FROM daily WHERE day = '2030-01-09'") < 5000


def test_a_backlog_that_spills_is_undone_all_the_same(session, clock):
    session.execute("SET trickle.refresh_memory = 256")
    session.execute("INSERT INTO event (at, shop, amount) SELECT '2030-01-09', 1, n FROM generate_series(1, 30000) n")
    table = Rollup(clock, query=BY_REGION)
    add_event(session, 9)
    clock.advance(days=3)
    session.execute("DELETE FROM event")
    table.refresh()
    table.check()


def test_a_long_transaction_is_dated_by_its_commit(session, clock, daily):
    with session.transaction():
        # Its last row fills the writer's memory, so nothing is left to write at the commit.
        session.execute(
            f"""DO $$ BEGIN WHILE NOT EXISTS (SELECT FROM {buffer_of(session, "event_9")} WHERE changes > 0) LOOP
                    INSERT INTO event (at, shop, amount) VALUES ('2030-01-09', 1, 1);
                END LOOP; END $$"""
        )
        clock.now = clock.now.replace(day=15)
        clock.set(session)
    daily.refresh()
    assert session.value("SELECT events FROM daily WHERE day = '2030-01-09'") == 12


def test_commits_are_dated_under_either_capture(new_cluster, method):
    session = new_cluster({"wal_level": "logical"}).create_database().connect()
    session.execute("CREATE TABLE tick (at timestamptz NOT NULL); ALTER TABLE tick REPLICA IDENTITY FULL")
    set_capture(session, method, "tick")
    table = StreamTable(session, "ticks", "SELECT at, count(*) FROM tick GROUP BY 1", frozen="at < now()")
    session.execute("INSERT INTO tick VALUES (now() + interval '1s')")
    until(lambda: session.value("SELECT max(at) < now() FROM tick"))
    session.execute("DELETE FROM tick")
    table.refresh()
    assert session.rows("SELECT count FROM ticks") == [(1,)]


def test_late_changes_are_counted_with_their_range_until_they_are_rewritten(session, daily):
    add_event(session, 2)
    add_event(session, 4)
    session.execute("UPDATE event SET at = '2030-01-10 01:00' WHERE id = 30")
    daily.follow()
    late = "day >= '2030-01-02' AND day <= '2030-01-04'"
    assert daily.status("late_delete_range") == "day >= '2030-01-03' AND day <= '2030-01-03'"
    assert daily.status("ARRAY[late_inserts, late_deletes]") == [2, 1]
    assert daily.status("late_insert_range") == late
    assert daily.rewrite(late) == (3, 3)
    assert daily.contents() == session.contents(DAILY)
    assert daily.status("late_inserts") == 0 and daily.status("late_insert_range") is None


def test_a_row_that_moves_out_of_a_frozen_range_is_in_both(session, clock):
    session.execute(
        "CREATE TABLE visit AS SELECT 1 AS id, date '2030-01-01' AS day; ALTER TABLE visit ADD PRIMARY KEY (id)"
    )
    table = Rollup(clock, query="TABLE visit")
    session.execute("UPDATE visit SET day = '2030-01-10'")
    table.follow()
    assert len(table.contents()) == 2
    with raises("42P16", "must include"):
        Rollup(clock, "keyed", "TABLE visit", key=["id"])


def test_null_keys_never_freeze(session, clock):
    table = Rollup(clock, query="SELECT nullif(at::date, '2030-01-03') AS day, count(*) FROM event GROUP BY 1")
    add_event(session, 3)
    table.follow()
    assert session.value("SELECT count FROM daily WHERE day IS NULL") == 13


def test_a_full_refresh_and_a_repair_leave_frozen_rows_and_mend_live_ones(session, daily):
    session.execute("DELETE FROM event WHERE at < '2030-01-08'")
    tamper(session, "UPDATE daily SET total = 0 WHERE day = '2030-01-10'", "daily")
    daily.follow("FULL", force_full=True)
    daily.repair()
    daily.check()


@pytest.mark.parametrize(
    "action", ["refresh_stream_table('daily', true)", "repair_stream_table('daily')", "verify_stream_table('daily')"]
)
def test_only_the_live_range_is_read(session, clock, action):
    session.execute("INSERT INTO event (at, shop, amount) SELECT '2030-01-02', 1, n FROM generate_series(1, 5000) n")
    Rollup(clock, query="SELECT at::date AS day, amount, count(*) FROM event GROUP BY 1, 2")
    read = """SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables
              WHERE relname ~ '^(daily|event)'"""
    with session.transaction():
        before = session.value(read)
        session.execute(f"SELECT trickle.{action}")
        assert 0 < session.value(read) - before < 500


def test_state_is_released_and_a_partition_of_frozen_rows_leaves_without_a_copy(session, clock):
    table = Rollup(clock, query=QUERIES["percentile"], frozen="day < now() - interval '3 days'")
    before = state_rows(session)
    clock.advance(days=2)
    table.follow("NO_DATA")
    assert state_rows(session) < before / 2
    with session.transaction():
        scanned = "SELECT pg_stat_get_xact_tuples_returned(%s)"
        oid = session.value("SELECT 'event_9'::regclass::oid")
        count = session.value(scanned, (oid,))
        session.execute("DROP TABLE event_9")
        assert session.value(scanned, (oid,)) in (0, count)
        assert session.value("SELECT count(*) FROM trickle_store.remains") == 0
    add_event(session, 10)
    assert table.follow().rows_inserted == 1
    assert session.value("SELECT count(*) FROM trickle_store.departure") == 0


def test_a_partition_is_still_copied_for_a_table_that_needs_its_rows(session, daily):
    plain = StreamTable(session, "plain", DAILY)
    session.execute("DROP TABLE event_2")
    plain.follow()
    daily.follow()


def test_the_scheduler_freezes_rows_though_nothing_is_written(session):
    session.execute("CREATE TABLE tick AS SELECT now() + interval '1s' AS at")
    query = "SELECT at, count(*) FROM tick GROUP BY 1"
    StreamTable(session, "ticks", query, frozen="at < now()", schedule="0s")
    assert state_rows(session) == 2
    until(lambda: state_rows(session) == 0, 40)
    assert session.value("SELECT count FROM ticks") == 1


def test_lost_changes_leave_the_rows_and_a_doubt(session, clock, daily):
    kept = daily.contents()
    session.execute(triggers_off("event_9"))
    add_event(session, 9)
    session.execute(triggers_on("event_9"))
    clock.advance(days=2)
    assert daily.refresh().action == "REINITIALIZE"
    assert daily.contents() == kept
    doubt = "day >= '2030-01-08' AND day < '2030-01-10'"
    assert session.value("SELECT problem FROM trickle.health() WHERE object ~ 'daily'").endswith(doubt)
    daily.rewrite(doubt)
    daily.check()


def test_a_table_that_was_cut_off_is_in_doubt_whatever_the_sources_say_now(session, clock, daily):
    add_event(session, 9)
    clock.advance(days=2)
    buffer = buffer_of(session, "event_9")
    session.execute(f"DELETE FROM event WHERE amount = 100; TRUNCATE {buffer}")
    daily.repair()
    assert daily.status("is_in_doubt")
    daily.rewrite("true", rows="TABLE daily")
    assert not daily.status("is_in_doubt")


@pytest.mark.parametrize("partition_by", [None, "hour, 1 day"])
def test_rollups_on_rollups_each_have_their_horizon(session, clock, partition_by):
    query = "SELECT date_trunc('hour', at) AS hour, sum(amount) AS total FROM event GROUP BY 1"
    hourly = Rollup(clock, "hourly", query, "hour < now() - interval '6 hours'", partition_by=partition_by)
    daily = Rollup(clock, "daily", "SELECT hour::date AS day, sum(total) AS total FROM hourly GROUP BY 1")
    for day in (11, 12, 13):
        clock.advance(days=1)
        add_event(session, day, day)
    clock.advance(days=6)
    session.execute("DELETE FROM event")
    daily.refresh()
    hourly.check()
    assert daily.contents() == session.contents(daily.query)
    assert session.value("SELECT total FROM daily WHERE day = '2030-01-11'") == 11
    assert not daily.status("is_in_doubt")
    kept = daily.contents()
    assert hourly.rewrite("hour < '2030-01-13'", rows="SELECT * FROM hourly WHERE false")[1] > 100
    daily.refresh()
    assert daily.contents() == kept


def test_changes_keep_their_dates_through_a_plain_stream_table(session, clock):
    plain = StreamTable(session, "plain", "SELECT at, amount FROM event")
    daily = Rollup(clock, query="SELECT at::date AS day, sum(amount) AS total FROM plain GROUP BY 1")
    add_event(session, 9, 1000)
    clock.advance(days=5)
    plain.refresh()
    session.execute("DELETE FROM event")
    daily.refresh()
    assert session.value("SELECT total FROM daily WHERE day = '2030-01-09'") > 1000
    assert not daily.status("is_in_doubt")


def test_changes_that_a_plain_stream_table_has_merged_are_in_doubt(session, clock):
    StreamTable(session, "plain", "SELECT at, amount FROM event")
    daily = Rollup(clock, query="SELECT at::date AS day, sum(amount) AS total FROM plain GROUP BY 1")
    kept = daily.contents()
    add_event(session, 9, 1000)
    clock.advance(days=5)
    session.execute("DELETE FROM event")
    daily.refresh()
    assert daily.contents() == kept and daily.status("is_in_doubt")


def test_an_immediate_rollup(session, clock):
    table = Rollup(clock, refresh_mode="IMMEDIATE", partition_by="day, 1 day")
    for statement in ("DELETE FROM event WHERE at < '2030-01-10'", "TRUNCATE event"):
        clock.advance(days=1)
        add_event(session, clock.now.day)
        table.check()
        session.execute(statement)
        table.check()


def test_output_deltas_have_the_rows_that_were_settled(session, clock):
    table = Rollup(clock, orchestration_mode="EXTERNAL")
    consumer = Consumer(session, "daily").resnapshot()
    add_event(session, 9)
    add_event(session, 12)
    clock.advance(days=2)
    refresh_graph(session, "daily")
    assert consumer.catch_up() == ["EXACT"]
    table.check()
    table.rewrite("day < '2030-01-03'", rows="SELECT * FROM daily WHERE false")
    refresh_graph(session, "daily")
    assert [batch.mode for batch in consumer.batches()] == ["FULL_INVALIDATION"]


def test_a_policy_holds_for_rows_that_are_undone(session, clock, new_user):
    user = new_user()
    session.execute(
        """GRANT SELECT, TRIGGER ON event, shop TO public; ALTER TABLE shop ENABLE ROW LEVEL SECURITY;
           CREATE POLICY few ON shop USING (id < 3)"""
    )
    session.execute(f"SET ROLE {user.value('SELECT current_user')}")
    table = Rollup(clock, query=BY_REGION)
    session.execute("RESET ROLE; UPDATE shop SET region = 'early'")
    clock.advance(days=5)
    session.execute("UPDATE shop SET region = 'late'")
    table.refresh()
    visible = session.value("SELECT sum(amount) FROM event WHERE shop < 3 AND at::date = '2030-01-09'")
    assert session.rows("SELECT region, total FROM daily WHERE day = '2030-01-09'") == [("early", visible)]


@pytest.mark.parametrize(
    ("query", "frozen", "sqlstate", "words"),
    [
        (DAILY, "day > current_date - 7", "0A000", "below the bound"),
        (DAILY, "total < 5", "0A000", "aggregate"),
        (DAILY, "day < current_date AND total > 0", "0A000", "one comparison"),
        (DAILY, "now() - day > interval '7 days'", "0A000", "one side"),
        (DAILY, "extract(day FROM day) < extract(day FROM now())", "0A000", "falls"),
        (DAILY, "day < 'today'", "0A000", "current_date"),
        (DAILY, "day < current_date - (random() * 7)::int", "0A000", "random"),
        (DAILY, "day < (SELECT max(at) FROM event)", "0A000", "subquery"),
        (DAILY, "day < NULL", "22004", "null"),
        (DAILY, "month < now()", "42703", "month"),
        (DAILY, "day < now() FROM event", "42601", "one expression"),
        (DAILY, "day", "42804", "boolean"),
        (f"{DAILY} ORDER BY 2 LIMIT 3", "day < now()", "0A000", "LIMIT"),
        (f"SELECT day, sum(total) OVER (ORDER BY day) FROM ({DAILY}) d", "day < now()", "0A000", "window"),
        ("SELECT at::date AS day, count(*) FROM event GROUP BY ROLLUP (1)", "day < now()", "0A000", "total"),
        ("SELECT DISTINCT ON (shop) shop, at AS day FROM event", "day < now()", "0A000", "DISTINCT ON"),
        ("SELECT amount::numeric AS n, count(*) FROM event GROUP BY 1", "scale(n) < 2", "0A000", "equal"),
        ("SELECT DISTINCT amount::numeric AS n FROM event", "length((n + 1)::text) < 2", "0A000", "equal"),
        ("SELECT amount::numeric AS n FROM event UNION SELECT 1.0", "n / 3 < 2", "0A000", "equal"),
        ("SELECT DISTINCT at - '2030-01-01' AS age FROM event", "date '2030-02-01' + age < now()", "0A000", "equal"),
        (
            "SELECT id, n, count(*) OVER (PARTITION BY n) FROM (SELECT id, amount::numeric AS n FROM event) e",
            "scale(n) < 2",
            "0A000",
            "equal",
        ),
    ],
)
def test_a_condition_that_cannot_work_is_refused(clock, query, frozen, sqlstate, words):
    with raises(sqlstate, words):
        Rollup(clock, "refused", query, frozen)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT a.n, b.label FROM a JOIN b ON a.n = b.n",
        "SELECT a.n, b.label FROM a LEFT JOIN b ON a.n = b.n",
        "SELECT n, b.label FROM a FULL JOIN (SELECT * FROM b WHERE n > 0) b USING (n)",
    ],
)
def test_a_join_keeps_partners_that_are_equal_but_written_otherwise(session, clock, query):
    session.execute("CREATE TABLE a (n numeric); CREATE TABLE b (n numeric, label text)")
    session.execute("INSERT INTO a VALUES (1.000), (2.0); INSERT INTO b VALUES (1.0, 'one'), (2.000, 'two')")
    table = Rollup(clock, query=query, frozen="scale(n) < 2")
    session.execute("UPDATE b SET label = 'other'")
    table.refresh()
    table.check()


@pytest.mark.parametrize(
    ("key", "frozen"),
    [
        ("at::date", "current_date - 2 >= day"),
        ("at::date", "day + 2 < current_date"),
        ("at::date", "day < date_trunc('week', now())"),
        ("date_bin('6 hours', at, '2001-01-01')", "day + interval '6 hours' <= now() - interval '1 day'"),
        ("to_char(at, 'YYYY-MM-DD')", "day < to_char(now() - interval '2 days', 'YYYY-MM-DD')"),
        ("extract(epoch FROM at)::bigint / 3600", "day < extract(epoch FROM now()) / 3600 - 48"),
        ("id / 10", "day < 5"),
        ("floor(extract(epoch FROM at) / 3600)", "to_timestamp((day + 1) * 3600) < now() - interval '2 days'"),
    ],
)
def test_other_keys_and_bounds(session, clock, key, frozen):
    table = Rollup(clock, query=f"SELECT {key} AS day, sum(amount) FROM event GROUP BY 1", frozen=frozen)
    for _ in range(2):
        session.execute("UPDATE event SET amount = amount + 1")
        clock.advance(days=2)
        session.execute("UPDATE event SET amount = amount * 2")
        table.follow()


def test_a_key_in_local_time_where_the_clocks_go_back(session, clock):
    session.execute(
        """CREATE TABLE tick AS
           SELECT generate_series(timestamptz '2029-11-04 04:00', '2029-11-04 08:00', '10 min') at"""
    )
    query = "SELECT date_trunc('minute', at AT TIME ZONE 'America/New_York') AS local, count(*) FROM tick GROUP BY 1"
    table = Rollup(clock, query=query, frozen="local < '2029-11-04 01:30'")
    table.check()
    session.execute("INSERT INTO tick TABLE tick")
    table.follow()


def test_a_source_that_is_read_by_a_function_cannot_be_undone(session, clock):
    session.execute(
        """CREATE FUNCTION region_of(int) RETURNS text STABLE LANGUAGE plpgsql
           AS 'BEGIN RETURN (SELECT region FROM shop WHERE id = $1); END'"""
    )
    table = Rollup(
        clock, query="SELECT at::date AS day, region_of(shop), count(*) FROM event GROUP BY 1, 2", refresh_mode="AUTO"
    )
    session.execute("UPDATE shop SET region = 'early'")
    clock.advance(days=5)
    session.execute("UPDATE shop SET region = 'late'")
    table.refresh()
    assert session.value("SELECT count(*) FROM daily WHERE region_of = 'late'") == 0
    assert table.status("is_in_doubt")


@pytest.mark.parametrize("loss", ["DROP TABLE event_{}", "TRUNCATE event_{}"])
def test_changes_still_count_after_a_command_has_settled_other_rows(session, clock, daily, loss):
    for day in (8, 9, 10):
        add_event(session, day + 2)
        add_event(session, 2)
        clock.advance(days=1)
        session.execute(loss.format(day))
    clock.advance(days=5)
    daily.refresh()
    daily.check()
    assert daily.status("late_inserts") == 3


def test_late_rows_that_come_with_a_partition_are_counted(session, daily):
    session.execute("ALTER TABLE event DETACH PARTITION event_2")
    daily.follow()
    session.execute("ALTER TABLE event ATTACH PARTITION event_2 FOR VALUES FROM ('2030-01-02') TO ('2030-01-03')")
    daily.follow()
    assert daily.status("late_inserts") == 12


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE OR REPLACE VIEW shown AS SELECT at, amount * 100 AS amount FROM event",
        "CREATE OR REPLACE FUNCTION net(int) RETURNS int IMMUTABLE RETURN 100 * $1",
    ],
    ids=["view", "function"],
)
def test_a_replaced_definition_counts_only_for_rows_that_were_live(session, clock, statement):
    session.execute("CREATE VIEW shown AS SELECT at, amount FROM event")
    session.execute("CREATE FUNCTION net(int) RETURNS int IMMUTABLE RETURN $1")
    table = Rollup(clock, query="SELECT at::date AS day, sum(net(amount)) FROM shown GROUP BY 1")
    add_event(session, 8)
    clock.advance(days=1)
    session.execute(statement)
    clock.advance(days=1)
    table.follow("REINITIALIZE")


def test_a_definition_that_has_changed_at_no_known_time_is_a_doubt(session, clock):
    session.execute("CREATE TYPE size AS ENUM ('small')")
    table = Rollup(clock, query="SELECT at::date AS day, ('small'::size)::text, count(*) FROM event GROUP BY 1")
    clock.advance(days=1)
    session.execute("ALTER TYPE size RENAME VALUE 'small' TO 'tiny'")
    table.refresh()
    assert session.value("SELECT text FROM daily WHERE day = '2030-01-08'") == "small"
    assert table.status("is_in_doubt")


@pytest.fixture
def above(clock):
    """A rollup on daily, whose partitions are of a day."""
    Rollup(clock, partition_by="day, 1 day")
    return Rollup(clock, "above", "SELECT day, sum(total) AS total FROM daily GROUP BY 1", "day < current_date - 3")


@pytest.mark.parametrize(
    "purge", ["SELECT trickle.rewrite_history('daily', 'true', 'TABLE daily LIMIT 0')", "DROP TABLE daily_p20300109"]
)
def test_a_purge_of_a_rollup_that_is_behind_does_not_reach_the_one_above(session, clock, above, purge):
    add_event(session, 9)
    expected = session.contents(f"SELECT day, total::numeric FROM ({DAILY}) daily")
    clock.advance(days=6)
    session.execute(purge)
    above.refresh()
    assert above.contents() == expected and not above.status("is_in_doubt")
    assert session.value("SELECT count(*) FROM daily WHERE day = '2030-01-09'") == 0


def test_a_doubt_reaches_the_rollup_above_and_outlasts_another_key(session, clock, above):
    session.execute(triggers_off("event_9"))
    add_event(session, 9)
    clock.advance(days=3)
    above.refresh()
    assert above.status("doubtful_range") == "day >= '2030-01-08' AND day < '2030-01-10'"
    above.alter(frozen="day + 3 < current_date")
    assert above.status("is_in_doubt")


def test_a_coarser_key_may_freeze_before_the_rows_that_it_is_made_of(session, clock):
    Rollup(clock, frozen="day < current_date - 7")
    query = "SELECT date_trunc('week', day::timestamp) AS week, sum(total) AS total FROM daily GROUP BY 1"
    weekly = Rollup(clock, "weekly", query, "week < current_date - 8")
    add_event(session, 13, 1000)
    clock.advance(days=7)
    add_event(session, 13, 5000)
    weekly.refresh()
    assert session.value("SELECT max(total) FROM weekly") < 5000 and weekly.status("is_in_doubt")
