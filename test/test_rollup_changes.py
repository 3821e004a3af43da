"""Frozen rows through changes to the rollup itself: its query, its history, its partitions, and dumps."""

import pytest

from support.checks import StreamTable, inventory, raises
from support.replication import standby_of
from support.rollups import DAILY, EVENTS, Clock, Rollup, add_event
from support.streams import Group, create_stream
from support.waiting import impatient, stopped_at, until

WITH_TOP = "SELECT at::date AS day, max(amount) AS top, count(*) AS events, sum(amount) AS total FROM event GROUP BY 1"
PARTITIONS = "SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = 'daily'::regclass ORDER BY 1"


@pytest.fixture
def clock(session):
    made = Clock(session)
    session.execute(EVENTS)
    return made


@pytest.fixture(params=[None, "day, 1 week"], ids=["whole", "partitioned"])
def daily(request, session, clock):
    """Its first five days have lost their sources."""
    made = Rollup(clock, partition_by=request.param)
    session.execute("DROP TABLE event_1, event_2, event_3, event_4, event_5")
    return made


@pytest.fixture
def weekly(clock):
    return Rollup(clock, partition_by="day, 1 week")


def test_a_new_column_is_null_in_frozen_rows_until_they_are_rewritten(session, daily):
    kept = daily.contents()
    daily.alter(query=WITH_TOP)
    assert session.contents("SELECT day, events, total FROM daily") == kept
    assert session.value("SELECT count(top) FROM daily") == 3
    assert daily.rewrite("day >= '2030-01-06'") == (2, 2)
    assert session.value("SELECT count(top) FROM daily") == 5
    daily.accept()
    add_event(session, 10)
    daily.follow()


def test_a_new_key_column_is_null_in_frozen_rows(session, clock):
    session.execute("CREATE TABLE sale AS SELECT at::date AS day, shop FROM event")
    session.execute("ALTER TABLE sale ALTER day SET NOT NULL, ALTER shop SET NOT NULL")
    table = Rollup(clock, query="SELECT day, count(*) FROM sale GROUP BY 1")
    table.alter(query="SELECT day, shop, count(*) FROM sale GROUP BY 1, 2")
    assert session.value("SELECT sum(count) FROM daily WHERE shop IS NULL") == 7 * 12
    table.accept()
    session.execute("DELETE FROM sale WHERE shop = 1")
    table.follow()


@pytest.mark.parametrize(
    "change",
    [
        {"query": "SELECT at::date AS day, count(*) AS events FROM event GROUP BY 1"},
        {"query": DAILY.replace("sum(amount)", "sum(amount) > 0")},
        {"frozen": ""},
        {"frozen": "day < current_date - 30"},
    ],
    ids=["column", "type", "none", "longer"],
)
def test_losing_frozen_values_needs_a_confirmation(session, daily, change):
    with raises("22023", "confirm"):
        daily.alter(**change)
    with raises("22023", "not the table's name"):
        daily.alter(**change, confirm="yes")
    daily.query = DAILY
    daily.follow()
    daily.alter(**change, confirm="daily")
    if "frozen" in change:
        assert daily.contents() == session.contents(DAILY)
    assert session.rows("SELECT * FROM trickle.verify_stream_table('daily')") == [(0, 0)]


def test_a_wider_type_keeps_the_values(session, daily):
    session.execute("ALTER TABLE event ALTER amount TYPE numeric(10, 2)")
    assert session.value("SELECT count(total) FROM daily") == 10
    assert session.value("SELECT DISTINCT pg_typeof(total)::text FROM daily") == "numeric"
    assert not daily.status("is_in_doubt")


def test_a_source_cannot_get_a_type_that_would_lose_frozen_values(session, clock):
    session.execute("ALTER TABLE event ALTER amount TYPE numeric; UPDATE event SET amount = amount + 0.01")
    Rollup(clock)
    with raises("22023", "lose frozen values"):
        session.execute("ALTER TABLE event ALTER amount TYPE int")


def test_a_deploy_that_leaves_out_the_condition_is_refused(session, daily):
    options = {"frozen": daily.frozen, "partition_by": daily.shown("partition_by"), "or_replace": True}
    StreamTable(session, "daily", DAILY, **options)
    with raises("22023", "unfreeze"):
        StreamTable(session, "daily", DAILY, **{**options, "frozen": None})
    with raises("0A000", "partitioned"):
        StreamTable(session, "daily", DAILY, **{**options, "partition_by": "day, 1 year"})
    daily.follow()


def test_rows_are_up_to_date_when_a_new_condition_freezes_them(session, clock):
    table = StreamTable(session, "daily", DAILY)
    add_event(session, 2)
    table.alter(query=WITH_TOP, frozen="day < current_date - 5")
    table.check()
    add_event(session, 7)
    table.alter(frozen="day < current_date")
    table.check()
    kept = table.contents()
    session.execute("DELETE FROM event WHERE at < '2030-01-10'")
    assert table.refresh().action == "DIFFERENTIAL" and table.contents() == kept


def test_the_condition_follows_a_renamed_column(session, clock, daily):
    session.execute('ALTER TABLE daily RENAME day TO "The Day"; ALTER TABLE daily RENAME "The Day" TO since')
    assert daily.shown("frozen") == "since < current_date - 2"
    assert daily.status("frozen_range") == "since < '2030-01-08'"
    add_event(session, 10)
    daily.follow()


def test_a_new_owner_keeps_them(session, daily, new_user):
    session.execute(
        f"GRANT ALL ON event TO public; ALTER TABLE daily OWNER TO {new_user().value('SELECT current_user')}"
    )
    add_event(session, 28)
    daily.follow("REINITIALIZE")


def test_dropping_the_source_leaves_a_plain_table(session, daily):
    kept = daily.contents()
    session.execute("DROP TABLE event CASCADE")
    assert daily.contents() == kept
    assert session.value("SELECT count(*) FROM trickle.stream_tables") == 0
    session.execute("DELETE FROM daily")


def test_dropping_the_extension_leaves_a_plain_table(session, daily):
    kept = daily.contents()
    session.execute("DROP EXTENSION trickle CASCADE")
    assert daily.contents() == kept


def test_dropping_it_leaves_nothing(session, clock):
    before = inventory(session)
    Rollup(clock, partition_by="day, 1 day")
    session.execute("DROP TABLE daily")
    assert inventory(session) == before


def test_a_rewrite_refuses_to_empty_a_range_unless_told_to(session, daily):
    with raises("22023", "would empty"):
        daily.rewrite("day >= '2030-01-05'")
    daily.follow()
    assert daily.rewrite("day >= '2030-01-05'", confirm="daily") == (0, 1)


def test_a_rewrite_imports_and_purges_only_frozen_rows_that_meet_its_condition(session, daily):
    session.execute(
        "CREATE TABLE old AS SELECT date '2029-12-25' + n AS day, 1 AS a, 2.0 AS b FROM generate_series(0, 30) n"
    )
    assert daily.rewrite("day < '2030-01-01'", rows="TABLE old") == (7, 0)
    assert daily.rewrite("total = 2 AND day <> '2029-12-31'", rows="SELECT NULL, 0, 0 WHERE false") == (0, 6)
    assert daily.rewrite("true", rows="SELECT * FROM daily WHERE false") == (0, 8)
    daily.accept()
    daily.follow()
    assert len(daily.contents()) == 3


@pytest.mark.parametrize(
    ("options", "sqlstate"),
    [
        ({"condition": "true; DROP TABLE event"}, "42601"),
        ({"condition": "true", "rows": "SELECT 1"}, "42804"),
        ({"condition": "true", "rows": "SELECT true, 1, 1"}, "42804"),
        ({"condition": "true", "rows": "DELETE FROM event RETURNING at, 1, 1"}, "0A000"),
    ],
)
def test_a_bad_rewrite_is_refused(weekly, options, sqlstate):
    with raises(sqlstate):
        weekly.rewrite(**options)


def test_only_the_owner_rewrites_and_only_from_what_it_may_read(session, weekly, new_user):
    user = new_user()
    with raises("42501"):
        user.execute("SELECT trickle.rewrite_history('daily', 'true')")
    session.execute(f"GRANT ALL ON event TO public; ALTER TABLE daily OWNER TO {user.value('SELECT current_user')}")
    with raises("42501", "shop"):
        user.execute("SELECT trickle.rewrite_history('daily', 'true', 'SELECT current_date, id, id FROM shop')")


def test_partitions_appear_as_they_are_needed_and_keep_no_reader_waiting(database, session, weekly):
    assert session.rows(PARTITIONS) == [("daily_p20291231",), ("daily_p20300107",)]
    add_event(session, 28)
    with session.transaction():
        weekly.follow()
        assert impatient(database).value("SELECT count(*) FROM daily") == 10
    assert session.rows(PARTITIONS)[-1] == ("daily_p20300128",)
    add_event(session, 28)
    weekly.follow()
    for statement in ("DELETE FROM daily", "DELETE FROM daily_p20300128", "TRUNCATE daily_p20291231"):
        with raises("42809"):
            session.execute(statement)


@pytest.mark.parametrize(
    ("value", "width"),
    [
        ("at", "3 hours"),
        ("at", "1 month"),
        ("at::timestamp", "1 year"),
        ("id - 50", "25"),
        ("nullif(shop, 1)::int8", "2"),
    ],
)
def test_other_widths_without_a_condition(session, clock, value, width):
    session.execute("SET TimeZone = 'Asia/Kolkata'")
    table = StreamTable(
        session, "daily", f"SELECT {value} AS v, id FROM event WHERE id < 20", partition_by=f"v, {width}"
    )
    session.execute("UPDATE event SET at = at + interval '20 days', shop = shop + 5 WHERE id IN (1, 2, 3)")
    table.follow()


def test_values_without_a_range_go_to_a_default_partition(session):
    session.execute(
        "CREATE TABLE odd AS SELECT unnest('{infinity, -infinity, NULL, 2030-01-01, 9999-01-01}'::date[]) AS day"
    )
    table = StreamTable(session, "daily", "TABLE odd", partition_by="day, 1 month")
    assert session.rows(PARTITIONS) == [("daily_default",), ("daily_p20300101",)]
    session.execute("DELETE FROM odd")
    table.follow()


@pytest.mark.parametrize(
    ("partition_by", "sqlstate"),
    [
        ("day", "22023"),
        ("week, 1 day", "42703"),
        ("day, 1 hour", "22023"),
        ("day, -1 month", "22023"),
        ("day, x", "22007"),
    ],
)
def test_a_bad_partitioning_is_refused(clock, partition_by, sqlstate):
    with raises(sqlstate):
        Rollup(clock, partition_by=partition_by)


@pytest.mark.parametrize(
    "statement", ["DROP TABLE daily_p20291231", "ALTER TABLE daily DETACH PARTITION daily_p20291231"]
)
def test_consumers_hear_of_partitions_that_come_and_go(session, weekly, statement):
    sums = StreamTable(session, "sums", "SELECT count(*), sum(total) FROM daily")
    create_stream(session, "daily")
    group = Group.create(session, "SNAPSHOT")
    group.follow("daily")
    add_event(session, 28)
    sums.follow()
    group.follow("daily")
    session.execute(statement)
    weekly.accept()
    sums.follow()
    weekly.check()
    assert session.value("SELECT count FROM sums") == 5
    if statement.startswith("DROP"):
        group.follow("daily")
    else:
        assert [row.op for row in group.take()] == ["SCHEMA"]


def test_a_detached_partition_is_a_plain_table_and_can_come_back(session, weekly):
    session.execute("ALTER TABLE daily DETACH PARTITION daily_p20291231")
    session.execute("UPDATE daily_p20291231 SET total = total")
    session.execute(
        "ALTER TABLE daily ATTACH PARTITION daily_p20291231 FOR VALUES FROM ('2029-12-31') TO ('2030-01-07')"
    )
    with raises("42809"):
        session.execute("DELETE FROM daily_p20291231")
    weekly.refresh()
    weekly.check()


def test_live_rows_come_back_if_their_partition_is_dropped(session, clock, weekly):
    session.execute("DROP TABLE daily_p20300107")
    weekly.accept()
    clock.advance(days=2)
    weekly.follow("FULL")


def test_a_table_above_follows_a_new_partition_on_a_busy_server(database, session, other, weekly):
    sums = StreamTable(session, "sums", "SELECT sum(total) FROM daily")
    add_event(session, 28)
    with stopped_at(database, "refresh_snapshot", sums.refresh_statement):
        other.execute("CREATE TABLE noise (n int)")
    add_event(session, 28)
    sums.follow()


def test_a_mistake_in_a_new_condition_is_named(weekly):
    with raises("42703"):
        weekly.alter(frozen="dya < current_date")


def test_a_partition_moves_to_another_tablespace(cluster, session, weekly):
    session.execute("SET allow_in_place_tablespaces = on")
    session.execute(f"CREATE TABLESPACE cold_{session.info.dbname} LOCATION ''")
    session.execute(f"ALTER TABLE daily_p20291231 SET TABLESPACE cold_{session.info.dbname}")
    add_event(session, 10)
    weekly.refresh()
    weekly.check()
    session.execute("DROP TABLE daily")
    session.execute("CHECKPOINT")
    session.execute(f"DROP TABLESPACE cold_{session.info.dbname}")


def test_a_schedule_drives_a_table_on_a_partitioned_one(session, clock):
    StreamTable(session, "daily", DAILY, partition_by="day, 1 day", schedule="downstream")
    sums = StreamTable(session, "sums", "SELECT sum(total) FROM daily", schedule="0s")
    for day in (20, 21):
        add_event(session, day)
        until(lambda: sums.contents() == session.contents("SELECT sum(amount)::numeric FROM event"))


def restore(cluster, database, target, *options):
    path = cluster.folder / f"{target.name}.sql"
    cluster.run("pg_dump", "--no-sync", f"--file={path}", f"--dbname={database.dsn}", *options)
    cluster.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", f"--file={path}", f"--dbname={target.dsn}")


@pytest.mark.parametrize(
    "steps", [[[]], [["--schema-only"], ["--data-only", "--disable-triggers"]]], ids=["whole", "in two"]
)
def test_a_dump_has_them(cluster, database, clock, daily, steps):
    with cluster.scratch_database(extension=False) as target:
        for options in steps:
            restore(cluster, database, target, *options)
        daily.session = clock.session = target.connect()
        clock.advance(days=1)
        add_event(daily.session, 11)
        daily.follow("REINITIALIZE")
        add_event(daily.session, 28)
        daily.follow()


def test_a_schema_without_rows_is_filled_afresh(cluster, database, clock, weekly):
    with cluster.scratch_database(extension=False) as target:
        restore(cluster, database, target, "--schema-only")
        session = target.connect()
        add_event(session, 1)
        session.refresh("daily")
        assert session.contents("TABLE daily") == session.contents(DAILY)


def test_a_crash_and_a_failover_keep_them(new_cluster):
    primary = new_cluster()
    database = primary.create_database("shop")
    clock = Clock(database.connect())
    clock.session.execute(EVENTS)
    daily = Rollup(clock, partition_by="day, 1 week")
    add_event(clock.session, 9)
    clock.advance(days=3)
    clock.session.execute("DELETE FROM event WHERE at < '2030-01-10'")
    primary.kill()
    primary.start()
    with standby_of(primary) as standby:
        daily.session = standby.database("shop").connect()
        daily.session.execute("SELECT pg_promote()")
        clock.set(daily.session)
        daily.follow()
