"""Partitioned and inherited sources, and sources that a subscription fills."""

import random

import pytest

from conftest import LOGICAL
from support.checks import ITEMS, TOTALS, StreamTable, inventory, raises, triggers_off
from support.waiting import Pending, impatient, stopped_at, until

SALES = """
    CREATE TABLE sale (id int, zone int, n int NOT NULL, PRIMARY KEY (id, zone)) PARTITION BY LIST (zone);
    CREATE TABLE one PARTITION OF sale FOR VALUES IN (1);
    CREATE TABLE two (junk text, n int NOT NULL, zone int NOT NULL, id int NOT NULL);
    ALTER TABLE two DROP junk;
    ALTER TABLE sale ATTACH PARTITION two FOR VALUES IN (2);
    INSERT INTO sale SELECT n, n % 2 + 1, n * 10 FROM generate_series(1, 8) n;
    CREATE TABLE three (n int NOT NULL, id int NOT NULL, zone int NOT NULL);
    INSERT INTO three VALUES (7, 1, 3), (8, 2, 3)
"""
ATTACH = "ALTER TABLE sale ATTACH PARTITION three FOR VALUES IN (3)"
SUMS = "SELECT zone, count(*), sum(n) FROM sale GROUP BY zone"


@pytest.fixture
def sums(session):
    session.execute(SALES)
    return StreamTable(session, "sums", SUMS)


def captured(session):
    return {name for (name,) in session.rows("SELECT source::text FROM trickle.sources")}


def test_direct_writes_and_row_movement_with_other_column_orders(session, sums):
    for change in [
        "INSERT INTO two (id, zone, n) VALUES (20, 2, 5)",
        "UPDATE one SET n = n + 1",
        "UPDATE sale SET zone = 3 - zone WHERE id < 5",
        "DELETE FROM sale WHERE id % 3 = 0",
    ]:
        session.execute(change)
        sums.follow()


def test_attach_and_detach_cost_only_that_partition(session, sums):
    session.execute(f"{ATTACH}; UPDATE three SET n = n + 1")
    assert sums.follow().rows_inserted == 1
    session.execute("UPDATE three SET n = n + 1")
    sums.follow()
    session.execute("UPDATE two SET n = 0; ALTER TABLE sale DETACH PARTITION two; DELETE FROM two WHERE id = 1")
    assert sums.follow().rows_deleted == 1
    assert captured(session) == {"one", "three"}
    session.execute("CREATE TABLE four PARTITION OF sale FOR VALUES IN (4)")
    sums.follow()
    sums.follow("NO_DATA")
    session.execute("ALTER TABLE sale DETACH PARTITION three CONCURRENTLY")
    sums.follow()


@pytest.mark.parametrize(
    "change",
    [
        "SET trickle.max_retention = '256kB'; INSERT INTO two SELECT 1, 2, generate_series(9, 3000); DROP TABLE two",
        f"{triggers_off('two')}; DELETE FROM two; DROP TABLE two",
        "CREATE SCHEMA old; ALTER TABLE two SET SCHEMA old; DROP SCHEMA old CASCADE",
        "TRUNCATE two; DROP TABLE two",
        "TRUNCATE two",
        "ALTER TABLE sale DETACH PARTITION two; TRUNCATE two",
        "ALTER TABLE sale DETACH PARTITION two; ALTER TABLE two DROP n, ADD n int",
        f"ALTER TABLE sale DETACH PARTITION two; {triggers_off('two')}; DELETE FROM two",
    ],
)
def test_partition_whose_old_rows_are_gone_takes_a_full_refresh(session, sums, change):
    session.execute(change)
    sums.follow("FULL")
    session.execute("UPDATE sale SET n = 1")
    sums.follow()


@pytest.mark.parametrize(
    "change",
    [
        "DROP TABLE two",
        "DROP TABLE two, two, three",
        "UPDATE sale SET n = n + 1, zone = 3 - zone WHERE id < 4; DROP TABLE two",
        "ALTER TABLE sale DETACH PARTITION two; DELETE FROM two WHERE id = 1; DROP TABLE two",
        "DROP TABLE two; ALTER TABLE sale ADD extra int; CREATE TABLE two PARTITION OF sale DEFAULT",
        "BEGIN; DROP TABLE two; ROLLBACK; DELETE FROM two WHERE id = 1; DROP TABLE one",
    ],
)
def test_dropped_partition_takes_its_rows_away_incrementally(session, sums, change):
    slower = StreamTable(session, "slower", "SELECT id, n FROM sale")
    session.execute("UPDATE two SET n = n + 5")
    sums.follow()
    session.execute(change)
    sums.follow()
    slower.follow()
    until(lambda: not session.rows("TABLE trickle_store.remains"))
    session.execute("UPDATE sale SET n = 1")
    sums.follow()


def test_partition_is_dropped_and_the_table_refreshed_in_one_transaction(session, sums):
    with session.transaction():
        session.execute("UPDATE two SET n = 3; DROP TABLE two")
        sums.follow()
    sums.follow("NO_DATA")


def test_detached_table_that_is_dropped_after_the_snapshot_is_not_lost(database, session, sums):
    session.execute("ALTER TABLE sale DETACH PARTITION two")
    with stopped_at(database, "refresh_snapshot", sums.refresh_statement):
        impatient(database).execute("DROP TABLE two")
    sums.check()


def test_dropping_leaves_nothing(session):
    before = inventory(session)
    session.execute(SALES)
    StreamTable(session, "sums", SUMS)
    session.execute("DROP TABLE two")
    session.execute("DROP TABLE sale, three CASCADE")
    assert inventory(session) == before


def test_partition_that_is_attached_during_a_refresh(database, session, sums):
    pairs = StreamTable(session, "pairs", "SELECT a.id, a.zone, b.n FROM sale a JOIN sale b USING (id)")
    session.execute("UPDATE one SET n = 0")
    with stopped_at(database, "refresh_snapshot", pairs.refresh_statement):
        impatient(database).execute(ATTACH)
    pairs.check()
    pairs.follow("NO_DATA")


def test_rows_that_are_attached_during_a_refresh_raise_no_alarm(cluster, database, session, sums):
    session.execute("CREATE TABLE shop (zone int PRIMARY KEY); INSERT INTO shop VALUES (1), (3)")
    sold = StreamTable(session, "sold", "SELECT zone, id FROM shop JOIN sale USING (zone)")
    session.execute("DELETE FROM shop WHERE zone = 3")
    logged = cluster.log.stat().st_size
    with stopped_at(database, "refresh_snapshot", sold.refresh_statement):
        impatient(database).execute(ATTACH)
    sold.check()
    assert b"WARNING" not in cluster.log.read_bytes()[logged:]


def test_writer_of_a_detached_table_holds_up_no_refresh(database, session, other, sums):
    session.execute("ALTER TABLE sale DETACH PARTITION two")
    other.execute("BEGIN; DELETE FROM two")
    assert impatient(database).refresh("sums") == "DIFFERENTIAL"
    other.commit()
    session.execute("INSERT INTO two VALUES (5, 2, 50); ALTER TABLE sale ATTACH PARTITION two FOR VALUES IN (2)")
    sums.follow()
    session.execute("UPDATE two SET n = 6")
    sums.follow()


def test_scheduler_follows_a_new_partition_at_once(session, sums):
    sums.alter(schedule="0s")
    for change in (ATTACH, "UPDATE three SET n = 1", "DROP TABLE one"):
        session.execute(change)
        sums.catch_up(3)


def test_privileges_on_the_parent_are_enough(database, session, sums):
    role = f"{database.name}_analyst"
    session.execute(f"CREATE ROLE {role}; GRANT CREATE ON SCHEMA public TO {role}; GRANT SELECT ON sale TO {role}")
    session.execute(f"SET ROLE {role}")
    with raises("42501", "TRIGGER"):
        StreamTable(session, "own", SUMS)
    session.execute(f"RESET ROLE; GRANT TRIGGER ON sale TO {role}; SET ROLE {role}")
    own = StreamTable(session, "own", SUMS)
    session.execute(f"RESET ROLE; {ATTACH}; SET ROLE {role}")
    own.follow()


def test_keys_of_a_parent_by_inheritance_are_not_trusted(session):
    session.execute(ITEMS)
    query = "SELECT a.id, b.amount FROM ONLY item a LEFT JOIN item b USING (id)"
    pairs = StreamTable(session, "pairs", query)
    session.execute("CREATE TABLE child (extra int) INHERITS (item); INSERT INTO child VALUES (1, 0, 50)")
    pairs.follow("REINITIALIZE")
    for change in [
        "INSERT INTO child VALUES (1, 0, 50), (2, 0, 60)",
        "CREATE TABLE grandchild () INHERITS (child); INSERT INTO grandchild VALUES (3, 0, 70)",
        "UPDATE item SET amount = amount + 1",
        "ALTER TABLE grandchild NO INHERIT child",
    ]:
        session.execute(change)
        pairs.follow()


def test_random_changes_to_nested_partitions(session):
    rng = random.Random(4)
    session.execute("CREATE TABLE sale (id int, zone int, n int) PARTITION BY RANGE (zone)")
    session.execute("CREATE TABLE high PARTITION OF sale FOR VALUES FROM (3) TO (6) PARTITION BY LIST (zone)")
    for zone in range(6):
        columns = rng.sample(["id int", f"zone int DEFAULT {zone}", "n int"], 3)
        session.execute(f"CREATE TABLE p{zone} ({', '.join(columns)})")
    queries = [
        SUMS,
        "SELECT a.id, a.n, b.zone FROM sale a LEFT JOIN sale b ON a.n = b.id",
        "SELECT id, rank() OVER (PARTITION BY id ORDER BY n) FROM sale WHERE n NOT IN (SELECT n FROM p1)",
    ]
    tables = [StreamTable(session, f"s{number}", query) for number, query in enumerate(queries)]
    attached = set()
    for _ in range(150):
        zone = rng.randrange(6)
        parent, bound = ("sale", f"FROM ({zone}) TO ({zone + 1})") if zone < 3 else ("high", f"IN ({zone})")
        if rng.random() < 0.3:
            attached ^= {zone}
            action = f"ATTACH PARTITION p{zone} FOR VALUES {bound}" if zone in attached else f"DETACH PARTITION p{zone}"
            session.execute(f"ALTER TABLE {parent} {action}")
        elif rng.random() < 0.3 and zone in attached:
            session.execute(f"UPDATE sale SET zone = {zone}, n = n + 1 WHERE id = {rng.randrange(5)}")
        else:
            session.execute(f"DELETE FROM p{zone} WHERE id = {rng.randrange(9)}")
            session.execute(f"INSERT INTO p{zone} (id, n) VALUES ({rng.randrange(5)}, {rng.randrange(5)})")
        table = rng.choice(tables)
        assert table.refresh().action in ("DIFFERENTIAL", "NO_DATA")
        table.check()


@pytest.mark.parametrize("method", ["TRIGGER", "WAL"])
def test_source_that_a_subscription_fills(new_cluster, method):
    cluster = new_cluster(LOGICAL)
    origin, copy = cluster.create_database(extension=False), cluster.create_database()
    publisher, subscriber = origin.connect(), copy.connect()
    publisher.execute(f"{ITEMS}; CREATE PUBLICATION items FOR TABLE item; ALTER TABLE item REPLICA IDENTITY FULL")
    publisher.execute("SELECT pg_create_logical_replication_slot('items', 'pgoutput')")
    subscriber.execute(f"{ITEMS}; TRUNCATE item")
    totals = StreamTable(subscriber, "totals", TOTALS)
    subscriber.execute("SELECT trickle.set_capture('item', %s)", (method,))
    subscriber.execute(
        f"CREATE SUBSCRIPTION items CONNECTION '{origin.dsn}' PUBLICATION items WITH (create_slot = off)"
    )
    for change, action in [
        ("SELECT", "DIFFERENTIAL"),
        ("UPDATE item SET amount = 0 WHERE id < 5; DELETE FROM item WHERE id = 9", "DIFFERENTIAL"),
        ("TRUNCATE item; INSERT INTO item VALUES (1)", "FULL"),
    ]:
        publisher.execute(change)
        until(lambda: subscriber.contents("TABLE item") == publisher.contents("TABLE item"))
        totals.follow(action)


def test_small_change_to_both_sides_of_a_join_reads_no_partition_whole(session):
    session.execute(f"{SALES}; INSERT INTO sale SELECT n, n % 2 + 1, n FROM generate_series(9, 20000) n")
    session.execute(
        "CREATE TABLE remark AS SELECT generate_series(1, 20000) AS id; CREATE INDEX ON remark (id); ANALYZE"
    )
    joined = StreamTable(session, "joined", "SELECT id, n FROM remark JOIN sale USING (id)")
    session.execute("INSERT INTO remark VALUES (5); UPDATE one SET n = 0 WHERE id = 6")
    read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE oid >= 16384"
    with session.transaction():
        before = session.value(read)
        joined.refresh()
        assert session.value(read) - before < 200
    joined.check()


def test_detach_concurrently_while_a_refresh_waits(database, session, other, sums):
    reader = database.connect()
    reader.execute("BEGIN; TABLE sale")
    other.execute(f"BEGIN; {sums.refresh_statement}")
    refresh = Pending(database.connect(), sums.refresh_statement).wait_until_blocked(session)
    detach = Pending(database.connect(), "ALTER TABLE sale DETACH PARTITION two CONCURRENTLY")
    detach.wait_until_blocked(session)
    other.commit()
    assert refresh.finish() == "DIFFERENTIAL"
    reader.commit()
    detach.finish()
    sums.check()


def test_snapshot_older_than_a_detach_is_refused(session, other, sums):
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    other.execute("UPDATE sale SET zone = 1; ALTER TABLE sale DETACH PARTITION two")
    with raises("40001"):
        sums.refresh()


@pytest.mark.parametrize("addition", [ATTACH, "DROP TABLE three; CREATE TABLE three PARTITION OF sale DEFAULT"])
def test_open_writer_of_a_new_partition_holds_up_no_refresh(database, session, other, sums, addition):
    session.execute(addition)
    other.execute("BEGIN; INSERT INTO sale VALUES (30, 3, 1)")
    assert impatient(database).refresh("sums") == "DIFFERENTIAL"
    other.commit()
    sums.follow()


def test_partition_that_comes_and_goes_between_refreshes_is_let_go(session, sums):
    session.execute(f"{ATTACH}; ALTER TABLE sale DETACH PARTITION three")
    sums.follow("NO_DATA")
    assert captured(session) == {"one", "two"}
    until(lambda: not session.rows("SELECT FROM pg_trigger WHERE tgrelid = 'three'::regclass"))


def test_refresh_after_a_detach_keeps_no_lock_on_that_table(database, session, sums):
    session.execute("ALTER TABLE sale DETACH PARTITION two")
    with session.transaction():
        sums.follow()
        impatient(database).execute("DELETE FROM two; TABLE trickle.sources")


def test_starting_capture_does_not_deadlock_with_a_writer(session, other):
    session.execute(SALES)
    other.execute("BEGIN; INSERT INTO sale VALUES (20, 2, 1)")
    creation = Pending(session, f"SELECT trickle.create_stream_table('sums', '{SUMS}')").wait_until_blocked(other)
    other.execute("INSERT INTO sale VALUES (20, 1, 1); COMMIT")
    assert creation.finish() == "sums"
