"""What a team needs around a group: dead letters, selection, backfills, seeking and migrations."""

from itertools import groupby
from random import Random

import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import ITEMS, raises, set_capture
from support.streams import Group, brief, create_stream, hold_shares, shown_of_stream
from support.waiting import WaitPoint, impatient, until

LETTERS = "SELECT name, stream, change_id, error, changes -> 0 -> 'new' FROM trickle.quarantine ORDER BY quarantined_at"


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster(LOGICAL, results / "stream_outbox.log") as cluster:
        yield cluster


@pytest.fixture
def items(session):
    session.execute(ITEMS)
    create_stream(session, "item")


def reject(group, row, reason="bad"):
    group.call("reject_change", group.token, row.change_id, reason)


def resolve(session, row, action):
    session.execute("SELECT trickle.resolve_poison('g', %s, %s)", (row.change_id, action))


def content(row):
    return row[4:]


# Dead letters


def test_rejected_change_is_set_aside_in_the_callers_transaction(session, items):
    group = Group.create(session)
    session.execute("INSERT INTO item VALUES (10), (11), (12)")
    rows = group.read()
    with session.transaction(force_rollback=True):
        reject(group, rows[1])
    assert session.rows(LETTERS) == [] and group.read() == rows
    for _ in range(2):
        reject(group, rows[2], "no such customer")
    assert session.rows(LETTERS) == [("g", "s", rows[2].change_id, "no such customer", rows[2].new)]
    assert brief(group.take()) == ["INSERT 10", "INSERT 11."]
    assert session.rows("SELECT FROM trickle.health() WHERE component = 'quarantine' AND severity = 'WARNING'")
    with raises("22023"):
        group.call("drop_group")
    resolve(session, rows[2], "DROP")
    assert session.rows(LETTERS) == [] and group.read() == []
    group.call("drop_group")


def test_dead_letter_is_replayed_after_what_has_come_since(session):
    session.execute(ITEMS)
    create_stream(session, "item", resume_window="0")
    group, bystander = Group.create(session, "SNAPSHOT"), Group.create(session, name="other")
    session.execute("UPDATE item SET note = 'é\"', amount = 0 WHERE id = 1")
    rows = group.read()
    letters = [rows[3], rows[-1]]
    for row in letters:
        reject(group, row)
    group.ack(rows[-1].stream_position)
    bystander.take()
    until(lambda: shown_of_stream(session, "retained_after_position = head_position"))
    session.execute("INSERT INTO item VALUES (10)")
    group.read()
    with session.transaction():
        for row in letters:
            resolve(session, row, "REPLAY")
    _, *again = group.read()
    assert list(map(content, again)) == list(map(content, letters)) and all(row.is_last for row in again)
    assert brief(bystander.take()) == ["INSERT 10."]
    reject(group, again[0], "still bad")
    group.ack(again[-1].stream_position)
    assert session.rows("SELECT change_id, error FROM trickle.quarantine") == [(letters[0].change_id, "still bad")]
    until(lambda: session.value("SELECT count(*) FROM trickle_relay.quarantine") == 1)


def test_replay_outlives_a_reset_and_comes_to_its_own_partition(session, items):
    group = Group.create(session, holder=None, partitions=2)
    a, b = hold_shares(session, "ab")
    session.execute("INSERT INTO item SELECT generate_series(10, 30)")
    letter = b.read()[0]
    with raises("TK046"):
        reject(a, letter)
    reject(b, letter)
    resolve(session, letter, "REPLAY")
    assert content(b.read()[-1]) == content(letter) and letter.change_id not in [row.change_id for row in a.read()]
    group.call("reset_group", "LATEST", "g")
    assert [content(row) for holder in hold_shares(session, "ab") for row in holder.take()] == [content(letter)]


def test_only_an_unacknowledged_change_can_be_rejected(session, items, new_user):
    group = Group.create(session, "SNAPSHOT")
    session.execute("INSERT INTO item VALUES (10)")
    marker, kept, *_, last = group.read()
    with raises("22023", "marker"):
        reject(group, marker)
    reject(group, kept)
    group.ack(last.stream_position)
    for change_id in (last.change_id, "", "x", last.change_id + "9" * 30):
        with raises("TK046"):
            reject(group, last._replace(change_id=change_id))
    with raises("22023"):
        resolve(session, last, "REPLAY")
    stranger = new_user()
    assert stranger.rows(LETTERS) == []
    with raises("42704"):
        resolve(stranger, kept, "DROP")


# Selection


def test_row_that_enters_or_leaves_the_condition_is_inserted_or_deleted(session, items, method):
    set_capture(session, method)
    group = Group.create(session, "SNAPSHOT", where={"item": "amount > 7 OR note LIKE 'a%'"})
    inserts = Group.create(session, name="i", where={"item": "amount > 7"}, ops=["insert"], columns={"item": ["kind"]})
    session.execute("UPDATE item SET amount = 16 - amount WHERE id IN (1, 8)")
    session.execute("UPDATE item SET kind = 5 WHERE id IN (2, 9); INSERT INTO item VALUES (10); DELETE FROM item")
    assert brief(group.take()) == [
        *["SNAPSHOT_BEGIN", "SNAPSHOT 8", "SNAPSHOT 9", "SNAPSHOT_END."],
        *["INSERT 1", "UPDATE 8.", "UPDATE 9", "DELETE 1", "DELETE 8", "DELETE 9."],
    ]
    session.execute("INSERT INTO item VALUES (1, 0, 8); UPDATE item SET amount = 0; TRUNCATE item")
    assert brief(group.take()) == ["INSERT 1", "DELETE 1", "TRUNCATE."]
    assert [row.new for row in inserts.take()] == [{"id": 1, "kind": 1}, {"id": 1, "kind": 0}]


def test_condition_follows_renames_and_other_types(session):
    session.execute("CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TABLE t (id int PRIMARY KEY, m mood, n int)")
    create_stream(session, "t")
    group = Group.create(session, where={"t": "m = 'glad' AND n > 1"}, on_schema_change="dynamic")
    rows = "INSERT INTO t VALUES ({0}, '{1}', 2), ({0} + 1, 'sad', 2), ({0} + 2, '{1}', 1)"
    session.execute(rows.format(10, "glad"))
    session.execute("ALTER TYPE mood RENAME VALUE 'glad' TO 'happy'; ALTER TABLE t RENAME m TO feeling")
    session.execute("ALTER TABLE t ALTER n TYPE bigint")
    session.execute(rows.format(20, "happy"))
    assert [row.key["id"] for row in group.take() if row.key] == [10, 20]


def test_condition_follows_a_column_that_takes_the_place_of_its_own(session, items):
    group = Group.create(session, where={"item": "kind = 1"})
    session.execute("INSERT INTO item VALUES (10, 1), (11, 2)")
    session.execute("ALTER TABLE item ADD k bigint; ALTER TABLE item DROP kind; ALTER TABLE item RENAME k TO kind")
    session.execute("INSERT INTO item (id, kind) VALUES (12, 1), (13, 2)")
    group.alter("ACTIVE")
    assert brief(group.take()) == ["INSERT 10.", "SCHEMA.", "INSERT 12."]


@pytest.mark.parametrize("change", ["UPDATE item SET amount = 0", "ALTER TABLE item DROP amount; DELETE FROM item"])
def test_condition_that_cannot_be_evaluated_stops_the_group(session, items, change):
    group = Group.create(session, where={"item": "10 / amount > 100"}, on_schema_change="dynamic")
    session.execute(change)
    for _ in range(2):
        with raises("TK045", "condition"):
            group.take()
            group.take()
        group.alter("ACTIVE")
    group.alter(where=None)
    assert len([row for row in group.take() if row.key]) == 9


@pytest.mark.parametrize(
    "options, sqlstate",
    [
        *[({"ops": ops}, "22023") for ops in ([], ["UPSERT"], "INSERT", [1])],
        *[({"where": where}, "22023") for where in ("id > 0", {"item": 1}, {"item": None})],
        *[({"where": {"item": text}}, "42601") for text in ("", "true; DROP TABLE item", "true FROM item", "1) OR (1")],
        *[
            ({"where": {"item": text}}, "0A000")
            for text in ("id IN (SELECT 1)", "random() < 1", "now() > '2020-1-1'", "own(id)", "id::positive > 0")
        ],
        ({"where": {"item": "'{1}'::positive[] IS NULL"}}, "0A000"),
        ({"where": {"item": "none > 0"}}, "42703"),
        ({"where": {"item": "id"}}, "42804"),
        ({"where": {"item": "count(*) > 0"}}, "42803"),
        ({"where": {"item": "1 / 0 > id"}}, "22012"),
    ],
    ids=str,
)
def test_bad_selection_is_refused(session, items, options, sqlstate):
    session.execute("CREATE FUNCTION own(int) RETURNS bool IMMUTABLE RETURN true")
    session.execute("CREATE DOMAIN positive AS int CHECK (VALUE > 0)")
    with raises(sqlstate):
        Group.create(session, **options)


# Backfills


def upsert(copy, rows):
    for row in rows:
        if row.old:
            copy.pop((row.relation, *(row.old[name] for name in row.key)), None)
        if row.key and row.new:
            copy[row.relation, *row.key.values()] = row.new


def rows_in(session, table):
    return sorted(str(row) for (row,) in session.rows(f"SELECT to_jsonb(t) FROM {table} t"))


def drain(group, copy):
    """Returns the rows."""
    rows = []

    def step():
        is_over = not group.shown("backfilling::text[]")
        rows.extend(group.take())
        return is_over

    until(step)
    upsert(copy, rows)
    return rows


TABLES = {
    "plain": "CREATE TABLE big (a int, b text, v int, hidden int, PRIMARY KEY (b, a))",
    "partitioned": """CREATE TABLE big (a int, b text, v int, hidden int, PRIMARY KEY (a, b)) PARTITION BY HASH (a);
        CREATE TABLE big0 PARTITION OF big FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE big1 PARTITION OF big FOR VALUES WITH (MODULUS 2, REMAINDER 1)""",
    "descending": """CREATE TABLE big (a int NOT NULL, b varchar NOT NULL, v int, hidden int);
        CREATE UNIQUE INDEX big_key ON big (b DESC, a); ALTER TABLE big REPLICA IDENTITY USING INDEX big_key""",
}


@pytest.mark.parametrize("kind, method", [("plain", "WAL"), *((kind, "TRIGGER") for kind in TABLES)])
def test_backfill_comes_in_pieces_between_changes_and_after_the_backlog(session, kind, method):
    session.execute(f"{TABLES[kind]}; INSERT INTO big SELECT n, n % 7, 0 FROM generate_series(1, 20000) n")
    create_stream(session, "big")
    set_capture(session, method, "big")
    group = Group.create(session, columns={"big": ["v"]})
    session.execute("UPDATE big SET v = -1 WHERE a = 1")
    group.call("backfill_group", ["big"])
    dice, copy, rows = Random(1), {}, []
    writes = [
        "UPDATE big SET v = v + 1 WHERE a % 100 = {0}",
        "UPDATE big SET hidden = 1 WHERE a % 10 = {0} % 10",
        "UPDATE big SET a = -a, b = 6 - b::int WHERE a % 100 = {0}",
        "DELETE FROM big WHERE a % 100 = {0}",
    ]
    while group.shown("backfilling::text[]") == ["big"]:
        for write in writes:
            session.execute(write.format(dice.randrange(100)))
        session.execute("VACUUM FULL big" if len(rows) % 2 else "VACUUM big")
        # Reading to the end would have the relay copy all that is left.
        page = group.read(4000)
        rows += (page := page[: max(i for i, row in enumerate(page) if row.is_last) + 1])
        group.ack(page[-1].stream_position)
    upsert(copy, rows)
    rows += drain(group, copy)
    assert rows[0].op == "UPDATE" and max(row.ordinal for row in rows if row.op == "SNAPSHOT") == 1000
    assert len(list(groupby(row.op == "SNAPSHOT" for row in rows))) > 4
    assert sorted(map(str, copy.values())) == rows_in(session, "(SELECT a, b, v FROM big)")
    until(lambda: not session.rows("SELECT FROM trickle_relay.snapshot_batch"))


def test_backfill_blocks_no_writer_and_waits_for_none(database, session, other, items):
    group = Group.create(session)
    with other.transaction():
        other.execute("UPDATE item SET note = 'late' WHERE id = 1")
        with WaitPoint(database, "backfill_copied") as stop:
            group.call("backfill_group", ["item"])
            until(stop.stopped)
            impatient(database).execute("DELETE FROM item WHERE id = 2")
        assert brief(group.follow())[-2:] == ["SNAPSHOT 9.", "DELETE 2."]
    assert brief(group.follow("item")) == ["UPDATE 1."]


def test_backfill_keeps_pace_with_its_reader_and_goes_with_a_reset(session, items):
    session.execute("INSERT INTO item SELECT generate_series(10, 50000)")
    group = Group.create(session)
    group.call("backfill_group", ["item"])
    pieces = "SELECT count(*) FROM trickle_relay.snapshot"
    for id in (1, 2, 3):
        session.execute("DELETE FROM item WHERE id = %s", (id,))
        Group.create(session, name=f"other{id}").read()
    assert session.value(pieces) == 4
    group.reset("LATEST")
    assert session.value(pieces) == 0 and group.read() == [] and group.shown("backfilling::text[]") == []


@pytest.mark.parametrize("policy", ["pause", "dynamic"])
def test_added_table_is_backfilled_for_groups_that_began_with_a_snapshot(session, items, policy):
    group = Group.create(session, "SNAPSHOT", on_schema_change=policy)
    late = Group.create(session, name="late", on_schema_change="dynamic")
    narrow = Group.create(session, "SNAPSHOT", name="narrow", tables=["item"])
    group.follow("item")
    narrow.take()
    session.execute("CREATE TABLE more (id int PRIMARY KEY); INSERT INTO more VALUES (1), (2)")
    session.execute("SELECT trickle.alter_stream('s', '{item, more}')")
    rows = group.follow()
    session.execute("SELECT trickle.alter_stream('s', status => 'ACTIVE')")
    assert brief(rows + drain(group, {})) == ["SCHEMA.", "SNAPSHOT 1", "SNAPSHOT 2."]
    assert brief(late.take()) == ["SCHEMA."] and narrow.take() == []


def test_backfill_follows_a_swap_and_says_when_it_lacks_a_key(session, items):
    session.execute("INSERT INTO item SELECT generate_series(10, 9000); CREATE TABLE next (LIKE item INCLUDING ALL)")
    session.execute("INSERT INTO next TABLE item")
    group = Group.create(session, on_schema_change="dynamic")
    group.call("backfill_group", ["item"])
    session.execute("ALTER TABLE item DROP CONSTRAINT item_pkey")
    until(lambda: session.rows("SELECT FROM trickle.health() WHERE problem ~ 'backfill is waiting'"))
    session.execute("ALTER TABLE item RENAME TO past; ALTER TABLE next RENAME TO item")
    assert {row.new["id"] for row in drain(group, {}) if row.op == "SNAPSHOT"} == set(range(1, 9001))
    with raises("TK046", "backfill"):
        group.reset("TIME", "2000-01-01")


def test_bad_backfill_is_refused(session, new_user):
    session.execute(f"{ITEMS}; CREATE TABLE keyless (n int); CREATE TABLE outside (n int PRIMARY KEY)")
    create_stream(session, "item", "keyless")
    group = Group.create(session)
    for tables, sqlstate in [(["keyless"], "55000"), (["item", "outside"], "42P01"), ("{}", "22023"), (None, "22004")]:
        with raises(sqlstate):
            group.call("backfill_group", tables)
    session.execute("GRANT SELECT ON trickle_streams.s TO public")
    with raises("42501"):
        Group(new_user()).call("backfill_group", ["item"])
    assert group.read() == []


# Seeking


@pytest.mark.parametrize("partitions", [None, 3])
def test_group_goes_back_to_a_position_a_change_or_a_time(session, items, partitions):
    session.execute("INSERT INTO item VALUES (10)")
    group = Group.create(session, partitions=partitions)
    for id in (20, 30, 40):
        session.execute("INSERT INTO item VALUES (%s), (%s)", (id, id + 1))
    rows = group.take()
    places = [
        ("POSITION", str(rows[1].stream_position), rows[2:]),
        ("position", rows[3].change_id, rows[4:]),
        ("POSITION", rows[2].change_id, rows[2:]),
        ("TIME", str(rows[2].committed_at), rows[2:]),
        ("TIME", "infinity", []),
    ]
    for start, at, expected in places:
        old = Group(session)
        old.token = group.token
        group.reset(start, at)
        with raises("TK040"):
            old.read()
        assert group.take() == expected
    group.reset("TIME", "2000-01-01")
    assert brief(group.take()) == ["INSERT 10.", *brief(rows)] and group.shown("start") == "LATEST"


def test_seek_outside_what_is_kept_is_refused_and_loses_nothing(session):
    session.execute(ITEMS)
    create_stream(session, "item", resume_window="0")
    group = Group.create(session)
    session.execute("INSERT INTO item VALUES (10)")
    (gone,) = group.take()
    until(lambda: shown_of_stream(session, "retained_after_position = head_position"))
    session.execute("INSERT INTO item VALUES (11)")
    for start, at, sqlstate in [
        *[("POSITION", at, "TK046") for at in ("1", "-5", "99", gone.change_id)],
        ("TIME", str(gone.committed_at), "TK046"),
        ("POSITION", gone.change_id.replace(str(gone.epoch), "5"), "TK042"),
        *[("POSITION", at, "22023") for at in ("", "2x", "9" * 30, None)],
        ("LATEST", "1", "22023"),
        ("TIME", "noon-ish", "22007"),
    ]:
        with raises(sqlstate):
            group.reset(start, at)
    assert brief(group.take()) == ["INSERT 11."]


# Migrations

WIDE = """
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE TABLE t (id int PRIMARY KEY, name varchar(5), price numeric(5, 2), hidden int, feeling mood);
    CREATE TABLE another (id int PRIMARY KEY);
    INSERT INTO t VALUES (1, 'a', 1.25, 1, 'sad')
"""
MIGRATIONS = {
    "ALTER TABLE t ALTER name TYPE varchar(50)": [],
    "ALTER TABLE t ALTER name TYPE text": [],
    "ALTER TABLE t ALTER price TYPE numeric(9, 2)": [],
    "CREATE INDEX ON t (name); ALTER TABLE t ALTER name SET NOT NULL; ALTER TYPE mood ADD VALUE 'calm'": [],
    "ALTER TABLE another ADD n int DEFAULT 1": [],
    "ALTER TABLE t ADD extra int": ["all"],
    "ALTER TABLE t ADD extra int NOT NULL DEFAULT 1": ["all"],
    "ALTER TABLE t ALTER name TYPE text; ALTER TABLE t ADD extra float8 DEFAULT random()": ["all"],
    "ALTER TABLE t ALTER hidden TYPE bigint": ["all"],
    "ALTER TABLE t ALTER hidden TYPE int USING hidden + 1": ["all"],
    "ALTER TABLE t DROP hidden": ["all"],
    "ALTER TABLE t RENAME hidden TO secret": ["all"],
    "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'": ["all"],
    "ALTER TABLE t ALTER price TYPE numeric(5, 1)": ["all", "some"],
    "ALTER TABLE t ALTER name TYPE varchar(5) USING upper(name)": ["all", "some"],
    "ALTER TABLE t ADD extra int DEFAULT 1; ALTER TABLE t ALTER name TYPE text USING 'x'": ["all", "some"],
    "ALTER TABLE t RENAME name TO title": ["all", "some"],
}


@pytest.mark.parametrize("migration", MIGRATIONS)
def test_ddl_pauses_only_the_groups_to_which_it_shows(session, migration):
    session.execute(WIDE)
    create_stream(session, "t", "another")
    selections = {"all": {}, "some": {"columns": {"t": ["name", "price"]}}}
    groups = [Group.create(session, "SNAPSHOT", name, tables=["t"], **more) for name, more in selections.items()]
    for group in groups:
        group.follow()
    session.execute(migration)
    session.execute("INSERT INTO t VALUES (2, 'b')")
    assert [group.name for group in groups if group.follow()[0].op == "SCHEMA"] == MIGRATIONS[migration]
    session.execute("SELECT trickle.alter_stream('s', status => 'active')")
    for group in groups:
        group.follow()
        assert group.shown("status") == "ACTIVE"
    if "title" not in migration:
        session.execute("ALTER TABLE t RENAME TO whole; CREATE VIEW t AS SELECT id, name, price FROM whole")
        groups[1].mirror.check(session, "t")


def test_one_call_pauses_or_resumes_all_the_groups_of_a_stream(session, items, new_user):
    for name in "ab":
        Group.create(session, name=name)
    for status in ("PAUSED", "ACTIVE"):
        session.execute("SELECT trickle.alter_stream('s', status => %s)", (status,))
        assert session.rows("SELECT status FROM trickle.groups") == [(status,)] * 2
    with raises("22023"):
        session.execute("SELECT trickle.alter_stream('s', '{item}', status => 'PAUSED')")
    with raises("42501"):
        new_user().execute("SELECT trickle.alter_stream('s', status => 'PAUSED')")
