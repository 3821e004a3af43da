"""The examples of a destination and of a codec build, pass their kits and work. The kits fail faulty ones."""

import json
import sqlite3
from contextlib import closing

import pytest

from conftest import LOGICAL
from support.checks import ITEMS, StreamTable, buffer_of, raises, set_capture
from support.destinations import Destination
from support.examples import build, build_aes, compile_module, write_key
from support.outputs import Consumer, refresh_graph
from support.streams import Group, brief, create_stream, exact_json
from support.syncs import CHANGES, Sync, prepare
from support.waiting import until, workers_of

SECRET = "a rather secret note"


def failures(session, kit, argument):
    results = session.rows(f"SELECT test, passed FROM trickle.{kit}(%s)", (argument,))
    assert len(results) >= 5
    return [test for test, passed in results if not passed]


class Sqlite(Destination):
    kind = "sqlite"

    def __init__(self, path):
        self.path = path

    def options(self):
        return {"path": str(self.path)}

    def wipe(self):
        self.path.unlink(missing_ok=True)

    def rows(self, target, sync):
        with closing(sqlite3.connect(self.path)) as file:
            return [exact_json(row) for (row,) in file.execute("SELECT document FROM row WHERE target = ?", (target,))]


@pytest.fixture
def sqlite(cluster, session, tmp_path):
    build(cluster, tmp_path, "destination", "trickle_sqlite")
    return prepare(session, Sqlite(cluster.folder / "example.db"))


def test_example_destination_passes_the_kit_and_follows(session, sqlite):
    assert failures(session, "check_destination", "far") == []
    assert "RECONCILIATION" in session.value("SELECT capabilities FROM trickle.destinations")
    sync = Sync(session, sqlite).create()
    session.execute(CHANGES)
    sync.catch_up()
    sync.rebuild(columns=["kind"])
    sync.catch_up("SELECT id, kind FROM item")
    assert sync.reconcile() == []


@pytest.mark.parametrize("has_scan", [True, False])
def test_module_of_the_first_version_replaces_nothing_unasked(cluster, session, sqlite, tmp_path, has_scan):
    # What follows the members of that version must not be read.
    first = "static TrickleDestination old; old = destination; old.version = 1; memset(&old.disconnect + 1, 1, 8);"
    blind = "" if has_scan else "old.scan = NULL; old.capabilities &= ~TRICKLE_RECONCILIATION;"
    name = f"old_sqlite_{has_scan}"
    records = ("&batch->records[i]", "(const TrickleRecord *)((const char *)batch->records + i * 104)")
    build(cluster, tmp_path, "destination", name, "return &destination;", f"{{{first} {blind} return &old;}}", *records)
    session.execute(f"ALTER FOREIGN DATA WRAPPER trickle_sqlite OPTIONS (SET trickle_destination '{name}')")
    sync = Sync(session, sqlite).create()
    if not has_scan:
        sync.wait_for_refusal("cannot tell")
        sync.alter(on_existing="replace")
    sync.wait_for("NOT is_in_snapshot")
    sync.rebuild(columns=["kind"], on_existing="refuse")
    sync.catch_up("SELECT id, kind FROM item")

    with closing(sqlite3.connect(sqlite.path)) as file, file:
        file.execute("INSERT INTO row VALUES ('taken', '77', '{}')")
    sync.rebuild(targets="taken")
    sync.wait_for_refusal("is not empty" if has_scan else "cannot tell")
    assert sqlite.rows("taken", "out") == [{}]


def test_destination_with_no_checkpoint_gets_old_rows_and_commits(cluster, database, session):
    log = cluster.folder / f"{database.name}.jsonl"
    session.execute(
        f"""CREATE FOREIGN DATA WRAPPER log
        OPTIONS (trickle_destination '{compile_module(cluster, "log_destination")}');
        CREATE SERVER far FOREIGN DATA WRAPPER log OPTIONS (path '{log}');
        CREATE TABLE item (id int PRIMARY KEY, n int); INSERT INTO item VALUES (1, 10)"""
    )
    create_stream(session, "item")
    sync = Sync(session, None).create(on_existing="replace")

    def write(statement):
        with session.transaction():
            session.execute(statement)
            xid, began = session.rows("SELECT txid_current(), (extract(epoch FROM now()) * 1e6)::bigint")[0]
        until(lambda: str(xid) in log.read_text().split("]\n")[-2].split(", ")[-1])
        sync.wait_for("queued_transactions = 0")
        return xid, began

    sync.wait_for("NOT is_in_snapshot")
    commits = [write("UPDATE item SET n = 11")]
    # The next worker goes on from the checkpoint that trickle has kept, with no new snapshot.
    session.execute("SELECT pg_terminate_backend(%s, 9000)", workers_of(session, "sync"))
    commits.append(write("DELETE FROM item"))
    records = [json.loads(line) for line in log.read_text().splitlines()]
    before, after = {"id": 1, "n": 10}, {"id": 1, "n": 11}
    assert [record[:3] for record in records] == [
        [3, None, None],
        [0, None, before],
        [1, before, after],
        [2, after, None],
    ]
    assert 0 == records[1][4] < records[2][4] < records[3][4]
    for (xid, began), (*_, committed_at, _, shown_xid) in zip(commits, records[2:]):
        assert shown_xid == xid and began <= committed_at < began + 60e6
    assert failures(session, "check_destination", "far") == []


def test_destination_kit_leaves_a_table_with_its_targets_name_alone(session, destination):
    destination.session.execute("CREATE TABLE trickle_check (k text PRIMARY KEY, v text)")
    destination.session.execute("INSERT INTO trickle_check VALUES ('own')")
    with raises("TK055", "is not empty"):
        session.execute("SELECT trickle.check_destination('far')")
    assert destination.session.rows("SELECT k FROM trickle_check") == [("own",)]


@pytest.mark.parametrize(
    "fault, test",
    [
        (("strcmp(found, batch->expected) != 0", "false"), "a stale writer changes nothing"),
        (('"DELETE FROM row WHERE target = ?"', '"DELETE FROM row"'), "a truncate empties one target"),
        (("? AND id = ?", "? AND id LIKE '' || ? || 'x'"), "text in keys"),
    ],
)
def test_destination_kit_finds_a_fault(cluster, session, sqlite, tmp_path, fault, test):
    build(cluster, tmp_path, "destination", "faulty_sqlite", *fault)
    session.execute("ALTER FOREIGN DATA WRAPPER trickle_sqlite OPTIONS (SET trickle_destination 'faulty_sqlite')")
    assert any(failure.startswith(test) for failure in failures(session, "check_destination", "far"))


@pytest.fixture(scope="module")
def aes(shared_cluster, tmp_path_factory):
    return build_aes(shared_cluster, tmp_path_factory.mktemp("aes"))


def test_example_codec_passes_the_kit_and_a_faulty_one_does_not(cluster, database, session, new_user, aes, tmp_path):
    build(cluster, tmp_path, "codec", "faulty_aes", "return has_worked ?", "return has_worked || true ?")
    for name, expected in [("trickle_aes", []), ("faulty_aes", ["it refuses a batch with any byte changed"])]:
        keyed = database.connect(options=f"-c trickle_aes.key_file={aes['trickle_aes.key_file']}")
        assert failures(keyed, "check_codec", name) == expected
    for statement in ("SELECT trickle.check_codec('trickle_aes')", "SET trickle.batch_codecs = 'trickle_aes'"):
        with raises("42501"):
            new_user().execute(statement)
    with raises("58P01"):
        session.execute("ALTER SYSTEM SET trickle.batch_codecs = 'missing'")


def test_batches_are_stored_encrypted_and_read_by_every_consumer(new_cluster, aes, method):
    session = new_cluster({**LOGICAL, **aes}).create_database().connect()
    session.execute(f"{ITEMS}; UPDATE item SET note = '{SECRET}'")
    notes = StreamTable(session, "notes", "SELECT id, note FROM item", orchestration_mode="EXTERNAL")
    set_capture(session, method)
    consumer = Consumer(session, "notes").resnapshot()
    create_stream(session, "item")
    group = Group.create(session, "SNAPSHOT")
    session.execute("UPDATE item SET id = id + 10")
    session.execute("INSERT INTO item SELECT n, 0, 0, repeat(md5(n::text), n) FROM generate_series(100, 400) n")
    refresh_graph(session, "notes")
    notes.check()
    for table in (buffer_of(session), "trickle_relay.snapshot_batch", "trickle_store.output_chunk"):
        stored = [text for (text,) in session.rows(f"SELECT t::text FROM {table} t")]
        assert stored and not any(SECRET.encode().hex() in text for text in stored)
    assert consumer.catch_up() == ["EXACT"]
    group.follow("item")


def test_wrong_key_or_missing_codec_loses_nothing(cluster, session, totals, aes):
    key = aes["trickle_aes.key_file"]
    create_stream(session, "item")
    group = Group.create(session)
    session.execute("INSERT INTO item VALUES (10)")
    assert len(group.read()) == 1
    session.execute("SET trickle.batch_codecs = 'trickle_aes'")
    with raises("TK005", "could not encode"):
        session.execute("INSERT INTO item VALUES (11)")
    session.execute(f"SET trickle_aes.key_file = '{key}'")
    session.execute("INSERT INTO item VALUES (11)")
    for setting in (f"trickle_aes.key_file = '{write_key(cluster, 'other')}'", "trickle.batch_codecs = ''"):
        session.execute(f"SET {setting}")
        with raises("TK005"):
            group.read()
    totals.follow("FULL")
    session.execute(f"SET trickle_aes.key_file = '{key}'; SET trickle.batch_codecs = none, trickle_aes")
    session.execute("INSERT INTO item VALUES (12)")
    assert brief(group.read()) == ["INSERT 10.", "INSERT 11.", "INSERT 12."]


def test_decoder_waits_for_a_codec_that_fails(new_cluster, aes):
    cluster = new_cluster({**LOGICAL, **aes, "trickle_aes.key_file": "late.key"})
    session = cluster.create_database().connect()
    session.execute(ITEMS)
    create_stream(session, "item")
    set_capture(session, "WAL")
    group = Group.create(session)
    session.execute("INSERT INTO item VALUES (10)")
    until(lambda: "could not encode" in cluster.log.read_text())
    write_key(cluster, "data/late.key")
    assert brief(until(group.read)) == ["INSERT 10."]
