"""What a stream delivers, and in which order, under both capture methods."""

from decimal import Decimal

import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import ITEMS, TOTALS, StreamTable, buffer_of, raises, set_capture
from support.streams import Group, brief, create_stream
from support.waiting import Pending, WaitPoint, impatient, stopped_at, until

BIG_NOTE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 1000) n)"


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster({**LOGICAL, "logical_decoding_work_mem": "64kB"}, results / "stream_delivery.log") as cluster:
        yield cluster


@pytest.fixture
def stream(session, method):
    """Creates the stream s of these tables, with their whole old rows."""

    def create(*tables):
        create_stream(session, *tables)
        for table in tables:
            session.execute(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
            set_capture(session, method, table)

    session.execute(ITEMS)
    return create


@pytest.fixture
def group(session, stream):
    stream("item")
    return Group.create(session)


def test_changes_carry_their_rows(session, group):
    session.execute(
        "INSERT INTO item VALUES (10, 1, 5); UPDATE item SET amount = 6, note = 'x' WHERE id = 10;"
        "DELETE FROM item WHERE id = 10; TRUNCATE item"
    )
    first, second = {"id": 10, "kind": 1, "amount": 5, "note": None}, {"id": 10, "kind": 1, "amount": 6, "note": "x"}
    rows = group.take()
    assert [(row.ordinal, row.relation, row.op, *row[10:]) for row in rows] == [
        (1, "public.item", "INSERT", {"id": 10}, None, first, {}, None),
        (2, "public.item", "UPDATE", {"id": 10}, first, second, {}, ["amount", "note"]),
        (3, "public.item", "DELETE", {"id": 10}, second, None, {}, None),
        (4, "public.item", "TRUNCATE", None, None, None, None, None),
    ]
    assert [row.is_last for row in rows] == [False, False, False, True]


def test_transactions_come_in_the_order_of_their_commits(session, other, group):
    other.execute("BEGIN; INSERT INTO item VALUES (10)")
    session.execute("INSERT INTO item VALUES (11)")
    other.execute("INSERT INTO item VALUES (12); COMMIT")
    session.execute("BEGIN; INSERT INTO item VALUES (13); ROLLBACK")
    session.execute("INSERT INTO item VALUES (14)")
    assert brief(group.take()) == ["INSERT 11.", "INSERT 10", "INSERT 12.", "INSERT 14."]


@pytest.mark.slow
def test_open_and_prepared_transactions_hold_up_nothing_and_come_when_they_commit(session, other, group):
    session.execute("BEGIN; INSERT INTO item SELECT generate_series(100, 20000); PREPARE TRANSACTION 'p'")
    other.execute("BEGIN; INSERT INTO item SELECT generate_series(30000, 50000)")
    session.execute("INSERT INTO item VALUES (10)")
    assert brief(group.take()) == ["INSERT 10."]
    other.execute("ROLLBACK")
    session.execute("COMMIT PREPARED 'p'")
    assert [row.new["id"] for row in group.take()] == list(range(100, 20001))


def test_changes_to_several_tables_come_in_the_order_made(session, stream):
    session.execute("CREATE TABLE line (id int PRIMARY KEY)")
    stream("item", "line")
    group = Group.create(session)
    session.execute(
        """DO $$BEGIN FOR n IN 10..9000 LOOP
            IF n % 3 = 0 THEN INSERT INTO line VALUES (n); ELSE INSERT INTO item VALUES (n); END IF;
            IF n % 1000 = 0 THEN
                BEGIN INSERT INTO line VALUES (-n); RAISE 'undone'; EXCEPTION WHEN raise_exception THEN END;
            END IF;
        END LOOP; END$$"""
    )
    rows = group.take(max_rows=777)
    assert [(row.ordinal + 9, row.key["id"]) for row in rows] == [(n, n) for n in range(10, 9001)]


@pytest.mark.parametrize("max_rows", [1, 2, 3, 1000])
def test_pages_of_any_size_give_the_same_rows_and_ids(session, stream, max_rows):
    stream("item")
    group = Group.create(session, "SNAPSHOT")
    for statement in ["UPDATE item SET amount = 0 WHERE id < 4", "DELETE FROM item WHERE id = 9", "TRUNCATE item"]:
        session.execute(statement)
    whole = group.read()
    assert len(whole) == 11 + 3 + 1 + 1
    assert group.read_all(max_rows) == whole


def test_only_an_acknowledgement_moves_the_cursor(session, group):
    session.execute("INSERT INTO item VALUES (10)")
    session.execute("INSERT INTO item VALUES (11)")
    with session.transaction():
        session.execute("SET TRANSACTION READ ONLY")
        first, second = group.read()
        assert session.value("SELECT pg_current_xact_id_if_assigned()") is None
    with session.transaction(force_rollback=True):
        group.ack(second.stream_position)
    assert group.read() == [first, second]
    group.ack(first.stream_position)
    assert group.read() == [second]


def test_change_id_names_the_source_and_the_commit(session, method, group):
    before = session.value("SELECT pg_current_wal_insert_lsn()")
    with session.transaction():
        session.execute("INSERT INTO item VALUES (10), (11)")
        xid = session.value("SELECT pg_current_xact_id()::text")
        written = session.value("SELECT pg_current_wal_insert_lsn()")
    after = session.value("SELECT pg_current_wal_insert_lsn()")
    row = group.read()[1]
    assert row.change_id == f"{group.shown('instance_id')}:{row.epoch}:{row.commit_lsn}:{xid}:2"
    assert session.value("SELECT %s::pg_lsn BETWEEN %s AND %s", (row.commit_lsn, written, after)) and before != after
    assert Group.create(session, "EARLIEST", "another").read()[1] == row


def test_commit_lsn_is_the_end_of_the_commit_record(session):
    session.execute(ITEMS)
    create_stream(session, "item")
    set_capture(session, "WAL")
    group = Group.create(session)
    session.execute("SELECT pg_create_logical_replication_slot('peek', 'test_decoding')")
    session.execute("INSERT INTO item VALUES (10)")
    (row,) = group.read()
    commits = "SELECT lsn FROM pg_logical_slot_get_changes('peek', NULL, NULL) WHERE data = 'COMMIT ' || %s"
    assert session.value(commits, (row.xid,)) == row.commit_lsn
    session.execute("SELECT pg_drop_replication_slot('peek')")


def test_keyed_row_arrives_with_its_toasted_values(session, group):
    session.execute(f"UPDATE item SET note = {BIG_NOTE} WHERE id = 1")
    session.execute("UPDATE item SET amount = 7 WHERE id = 1")
    row = group.take()[1]
    assert row.new["note"] == row.old["note"] == session.value(f"SELECT {BIG_NOTE}")
    assert (row.column_states, row.changed_columns) == ({}, ["amount"])


def test_what_the_wal_lacks_is_named(session):
    session.execute(f"{ITEMS}; UPDATE item SET note = {BIG_NOTE} WHERE id = 1")
    create_stream(session, "item")
    set_capture(session, "WAL")
    session.execute("ALTER TABLE item REPLICA IDENTITY DEFAULT")
    group = Group.create(session)
    session.execute("UPDATE item SET amount = 7 WHERE id = 1; DELETE FROM item WHERE id = 2")
    update, delete = group.take()
    assert (update.key, update.new) == ({"id": 1}, {"id": 1, "kind": 1, "amount": 7})
    assert (update.column_states["note"], update.column_states["amount"]) == ("UNCHANGED_TOAST", "OLD_UNAVAILABLE")
    assert update.changed_columns is None
    assert delete.old == {"id": 2} and delete.column_states == dict.fromkeys(
        ["kind", "amount", "note"], "OLD_UNAVAILABLE"
    )


def test_stream_gets_whole_old_rows_from_the_wal_by_default(session):
    session.execute(f"{ITEMS}; UPDATE item SET note = {BIG_NOTE} WHERE id = 1")
    create_stream(session, "item")
    set_capture(session, "WAL")
    group = Group.create(session, "SNAPSHOT")
    session.execute("UPDATE item SET amount = 7 WHERE id = 1; DELETE FROM item WHERE id = 2")
    group.follow("item")


LONG_NUMBER = "123456789012345678901234567890.000000000000000000010"
VALUES = [
    ("numeric", LONG_NUMBER, Decimal(LONG_NUMBER)),
    ("numeric", "NaN", "NaN"),
    ("bigint", "9223372036854775807", 9223372036854775807),
    ("float8", "0.30000000000000004", Decimal("0.30000000000000004")),
    ("float8", "-Infinity", "-Infinity"),
    ("float4", "-0", "-0"),
    ("bytea", r"\x00ff5c", r"\x00ff5c"),
    ("int[]", "{{1,NULL},{3,4}}", [[1, None], [3, 4]]),
    ("int[]", "[0:1]={5,6}", "[0:1]={5,6}"),
    ("float8[]", "{NaN,1.5}", ["NaN", Decimal("1.5")]),
    ("timestamptz", "2026-01-02 03:04:05.000006+00", "2026-01-02T03:04:05.000006+00:00"),
    ("daterange", "[2026-01-02,2026-02-01)", "[2026-01-02,2026-02-01)"),
    ("interval", "P-1Y2DT3H", "-1 years +2 days 03:00:00"),
    ("text", 'a "b" \\ é\n', 'a "b" \\ é\n'),
    ("jsonb", '{"a": [1.10, null]}', {"a": [Decimal("1.10"), None]}),
    ("regclass", "public.item", "public.item"),
    ("pair", "(1,x)", {"word": "x", "number": 1}),
    ("mood", "calm", "calm"),
]
ODD_SETTINGS = """SET TimeZone = 'Asia/Kolkata'; SET DateStyle = 'ISO, DMY'; SET IntervalStyle = 'sql_standard';
    SET extra_float_digits = -10; SET bytea_output = escape; SET quote_all_identifiers = on"""


def test_json_is_lossless_whatever_the_settings(session, other, stream):
    columns = ", ".join(f"c{n} {type}" for n, (type, _, _) in enumerate(VALUES))
    session.execute("CREATE TYPE pair AS (number int, word text); CREATE TYPE mood AS ENUM ('calm')")
    session.execute(f"CREATE TABLE wide ({columns})")
    stream("wide")
    group = Group.create(session)
    other.execute(ODD_SETTINGS)
    other.execute(f"INSERT INTO wide VALUES ({', '.join(['%s'] * len(VALUES))})", [text for _, text, _ in VALUES])
    expected = {f"c{n}": value for n, (_, _, value) in enumerate(VALUES)}
    assert repr(sorted(group.read()[0].new.items())) == repr(sorted(expected.items()))
    session.execute(f"{ODD_SETTINGS}; SET DateStyle = 'German'")
    text = session.value("SELECT new::text FROM trickle.read_stream('s', 'g', %s)", (group.token,))
    assert text == other.value("SELECT new::text FROM trickle.read_stream('s', 'g', %s)", (group.token,))
    session.execute("SET DateStyle = ISO")
    assert group.read()[0].new == Group.create(session, "SNAPSHOT", "fresh").read()[1].new == expected


def test_wide_row_is_the_jsonb_that_the_server_would_make(session, stream):
    kinds = [
        "int DEFAULT -7",
        "text DEFAULT 'abc'",
        "numeric DEFAULT 1.50",
        "bool DEFAULT true",
        "bool DEFAULT false",
        "int",
    ]
    columns = ", ".join(f"{'c' * (n % 7 + 1)}{n} {kinds[n % 6]}" for n in range(100))
    session.execute(f"CREATE TABLE wide ({columns})")
    stream("wide")
    group = Group.create(session)
    session.execute("INSERT INTO wide DEFAULT VALUES")
    same = "SELECT ROW(new)::record *= ROW(to_jsonb(wide))::record FROM trickle.read_stream('s', 'g', %s), wide"
    assert session.value(same, (group.token,))


def test_json_null_and_odd_json_text_are_told_apart(session, stream):
    session.execute("CREATE TABLE doc (a jsonb, b jsonb, c json)")
    stream("doc")
    group = Group.create(session)
    session.execute(r"""INSERT INTO doc VALUES ('null', NULL, '"\u0000"')""")
    (row,) = group.take()
    assert (row.key, row.new) == (None, {"a": None, "b": None, "c": r'"\u0000"'})
    assert row.column_states == {"a": "JSON_NULL", "c": "JSON_TEXT"}


def test_snapshot_joins_the_stream_with_no_gap_and_blocks_no_writer(database, session, other, stream):
    stream("item")
    other.execute("BEGIN; UPDATE item SET amount = 100 WHERE id = 1")
    session.execute("DELETE FROM item WHERE id = 2")
    with stopped_at(database, "snapshot_taken", "SELECT trickle.create_group('s', 'g')"):
        impatient(database).execute("DELETE FROM item WHERE id = 3; INSERT INTO item VALUES (10)")
        other.execute("COMMIT")
    group = Group(session)
    group.lease()
    rows = group.follow("item")
    snapshot = [f"SNAPSHOT {n}" for n in (1, 3, 4, 5, 6, 7, 8, 9)]
    assert brief(rows) == ["SNAPSHOT_BEGIN", *snapshot, "SNAPSHOT_END.", "DELETE 3", "INSERT 10.", "UPDATE 1."]
    assert rows[1].change_id == f'{rows[1].epoch}:public.item:{{"id": 1}}'


def test_snapshot_leaves_out_what_the_relay_has_yet_to_order(database, session, stream):
    stream("item")
    with WaitPoint(database, "stream_ordered") as stop:
        session.execute("INSERT INTO item VALUES (10)")
        until(stop.stopped)
        session.execute("INSERT INTO item VALUES (11)")
        group = Group.create(session, "SNAPSHOT")
    assert {row.op for row in group.follow("item")} == {"SNAPSHOT_BEGIN", "SNAPSHOT", "SNAPSHOT_END"}


def test_interrupted_snapshot_starts_again_under_a_new_epoch(session, stream):
    stream("item")
    group = Group.create(session, "SNAPSHOT")
    first = group.read(4)
    group.lease()
    assert group.read(4) == first
    group.call("release_lease", group.token)
    session.execute("DELETE FROM item WHERE id = 1")
    group.lease("successor")
    again = group.follow("item")
    assert again[0].op == "SNAPSHOT_BEGIN" and again[0].epoch > first[0].epoch
    assert not {row.change_id for row in first} & {row.change_id for row in again}


def test_stream_mixes_capture_methods_and_survives_a_switch(session, other):
    session.execute(f"{ITEMS}; CREATE TABLE line (id int PRIMARY KEY)")
    create_stream(session, "item", "line")
    group = Group.create(session, "SNAPSHOT")
    group.follow()
    for n, (table, method) in enumerate([("item", "WAL"), ("line", "WAL"), ("item", "TRIGGER"), ("line", "TRIGGER")]):
        set_capture(session, method, table)
        other.execute(f"BEGIN; INSERT INTO item VALUES ({n} + 10); INSERT INTO line VALUES ({n} + 10)")
        session.execute(f"INSERT INTO line VALUES ({n} + 20)")
        other.execute("COMMIT")
        rows = group.follow("item", "line")
        assert brief(rows) == [f"INSERT {n + 20}.", f"INSERT {n + 10}", f"INSERT {n + 10}."]


@pytest.fixture
def mixed(session):
    """A stream of item, from the WAL, and line, by triggers."""
    session.execute(f"{ITEMS}; CREATE TABLE line (id int PRIMARY KEY)")
    create_stream(session, "item", "line")
    set_capture(session, "WAL")


@pytest.mark.slow
@pytest.mark.parametrize("max_rows", [7, 5000])
def test_mixed_transaction_comes_in_the_order_made(session, mixed, max_rows):
    group, narrow = Group.create(session), Group.create(session, name="narrow", tables=["line"])
    last = 500 if max_rows < 10 else 60000
    session.execute(
        f"""DO $$DECLARE n int = 10; size int; BEGIN WHILE n <= {last} LOOP
            size = least(1 + abs(hashint4(n)) % 9 * (n % 7) * (n % 5), {last} - n + 1);
            EXECUTE format('INSERT INTO %s SELECT generate_series(%s, %s)',
                CASE WHEN hashint4(-n) > 0 THEN 'item' ELSE 'line' END, n, n + size - 1);
            n = n + size;
        END LOOP; END$$"""
    )
    rows = group.take(max_rows)
    assert [(row.ordinal + 9, row.key["id"]) for row in rows] == [(n, n) for n in range(10, last + 1)]
    lines = [row.change_id for row in rows if row.relation == "public.line"]
    assert [row.change_id for row in narrow.take(max_rows)] == lines and 0 < len(lines) < len(rows)


def test_transaction_comes_after_one_that_it_saw_under_the_other_method(database, session, other, mixed):
    group = Group.create(session)
    with WaitPoint(database, "stream_ordered") as stop:
        session.execute("INSERT INTO line VALUES (0)")
        until(stop.stopped)
        for n in range(10, 30):
            with other.transaction():
                other.execute("INSERT INTO line VALUES (%s)", (n,))
                session.execute("INSERT INTO item VALUES (%s)", (n,))
    assert [row.relation for row in group.take()[1:]] == ["public.item", "public.line"] * 20


def test_what_a_trigger_writes_comes_after_the_change_that_fired_it(session, stream):
    session.execute(
        """CREATE FUNCTION seed() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO item VALUES (0); RETURN NULL; END';
        CREATE TRIGGER a_first AFTER TRUNCATE OR DELETE ON item EXECUTE FUNCTION seed()"""
    )
    stream("item")
    group = Group.create(session, "SNAPSHOT")
    group.follow("item")
    session.execute("TRUNCATE item; DELETE FROM item")
    assert brief(group.follow("item")) == ["TRUNCATE", "INSERT 0", "DELETE 0", "INSERT 0."]


def test_page_has_changes_of_more_partitions_than_are_kept_open(session):
    session.execute("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id)")
    for n in range(40):
        session.execute(f"CREATE TABLE t{n} PARTITION OF t FOR VALUES WITH (MODULUS 40, REMAINDER {n})")
    create_stream(session, "t")
    group = Group.create(session)
    session.execute("DO $$BEGIN FOR n IN 1..500 LOOP INSERT INTO t VALUES (n); COMMIT; END LOOP; END$$")
    session.execute("INSERT INTO t SELECT generate_series(501, 1000)")
    assert [row.key["id"] for row in group.take()] == list(range(1, 1001))


def test_stream_of_a_stream_table_has_a_transaction_for_each_refresh(session):
    session.execute(ITEMS)
    totals = StreamTable(session, "totals", TOTALS)
    create_stream(session, "totals")
    group = Group.create(session, "SNAPSHOT")
    group.follow("totals")
    session.execute("UPDATE item SET amount = 0 WHERE id = 1; INSERT INTO item VALUES (10, 7)")
    totals.follow()
    rows = group.follow("totals")
    assert sorted((row.key["kind"], row.op) for row in rows) == [(1, "UPDATE"), (7, "INSERT")]
    assert len({row.xid for row in rows}) == 1
    session.execute("DELETE FROM item WHERE kind = 2")
    totals.follow("FULL", force_full=True)
    group.follow("totals")
    assert session.value("SELECT subscribers -> 'STREAM' FROM trickle.arrangements WHERE relation = stream_table") == 1


def test_wait_for_stream_returns_when_there_is_something_for_the_group(session, other, stream):
    session.execute("CREATE TABLE line (id int)")
    stream("item", "line")
    group = Group.create(session, tables=["item"])
    session.execute("INSERT INTO line VALUES (1)")
    assert group.call("wait_for_stream", "100ms") is False
    waiting = Pending(other, "SELECT trickle.wait_for_stream('s', 'g', '1h')")
    until(lambda: session.value("SELECT wait_event = 'Extension' FROM pg_stat_activity WHERE pid = %s", (waiting.pid,)))
    session.execute("INSERT INTO item VALUES (10)")
    assert waiting.finish() == "t"
    assert group.call("wait_for_stream", "0") is True


def test_nothing_is_delivered_before_it_is_flushed(session, other, group):
    other.execute("SET synchronous_commit = off")
    other.execute("INSERT INTO item VALUES (10)")
    (row,) = group.read()
    assert session.value("SELECT pg_current_wal_flush_lsn() >= %s", (row.commit_lsn,))


@pytest.mark.slow
@pytest.mark.parametrize("method, rows", [pytest.param("TRIGGER", 5_000_000, marks=pytest.mark.slow), ("WAL", 300_000)])
def test_large_transaction_is_read_in_pages_with_bounded_memory(session, other, stream, rows):
    def private_kilobytes():
        with open(f"/proc/{session.info.backend_pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("RssAnon"))

    session.execute("CREATE TABLE number (n int)")
    stream("number")
    group = Group.create(session)
    other.execute("INSERT INTO number SELECT generate_series(1, %s::int)", (rows,))
    assert group.call("wait_for_stream", "1 min")
    # Row n is the nth change, so a mirror would equal the table.
    page = """SELECT count(*) FILTER (WHERE (new -> 'n')::int = ordinal), max(stream_position), max(ordinal),
        bool_or(is_last) FROM trickle.read_stream('s', 'g', %s, 10000, %s, %s)"""
    total, position, ordinal, is_last = 0, None, None, False
    while not is_last:
        ((count, position, ordinal, is_last),) = session.rows(page, (group.token, position, ordinal))
        total += count
        assert total == ordinal and private_kilobytes() < 30_000
    assert total == rows


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE trickle_relay.envelope SET transactions = set_bit(transactions, 200, 1 - get_bit(transactions, 200))",
        "UPDATE trickle_relay.envelope SET transactions = set_byte(transactions, 8, 9)",
        "UPDATE trickle_relay.envelope SET epoch = epoch + 1",
        "UPDATE trickle_relay.shape SET tables = set_byte(tables, 9, 99)",
        "UPDATE {buffer} SET batch = set_bit(batch, 300, 1 - get_bit(batch, 300)) WHERE changes > 0",
    ],
    ids=["envelope", "version", "address", "shape", "batch"],
)
def test_damage_is_found_before_delivery(session, damage):
    session.execute(ITEMS)
    create_stream(session, "item")
    group = Group.create(session)
    session.execute("INSERT INTO item VALUES (10)")
    assert len(group.read()) == 1
    session.execute(damage.format(buffer=buffer_of(session)))
    with raises("TK002"):
        group.read()
