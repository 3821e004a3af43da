"""A log gets a table with no key, or no index on it, in pieces, while the changes of all tables go on."""

import random
from collections import Counter
from contextlib import contextmanager

import pytest

from support.checks import StreamTable, raises
from support.destinations import ALL_KINDS, running
from support.kills import kill_everything
from support.streams import create_stream, frozen
from support.syncs import Sync, prepare
from support.waiting import WaitPoint, until

# Each row comes three times, far apart. The relay copies some 4,000 at a time.
VISITS = """CREATE TABLE visit AS SELECT n % 4000 AS page, (n % 4000)::varchar(9) AS name, 0 AS spare
    FROM generate_series(0, 11999) n;
    INSERT INTO visit VALUES (-1, NULL, 0)"""
QUERY = "SELECT page, name FROM visit"


@pytest.fixture(scope="module", params=[kind for kind in ("webhook", "nats") if kind in ALL_KINDS])
def server(request):
    with running(request.param) as destination:
        yield destination


@pytest.fixture
def destination(server, session):
    return prepare(session, server)


def on(kind):
    return pytest.mark.parametrize("server", [kind] if kind in ALL_KINDS else [], indirect=True)


def start(session, destination, more="", **options):
    session.execute(f"{VISITS}; {more}")
    create_stream(session, "item", "visit", name="both")
    sync = Sync(session, destination).create("both", **options)
    sync.wait_for("last_written_at IS NOT NULL AND NOT is_in_snapshot")
    return sync


@contextmanager
def copying(database, sync, **options):
    """The first pieces are out, and what is written meanwhile comes before the last."""
    with WaitPoint(database, "backfill_copied") as stop:
        sync.rebuild(**options or {"columns": {"visit": ["page", "name"]}})
        until(stop.stopped, 10)
        yield stop


def changes_of(destination):
    return destination.changes("out") if destination.kind == "webhook" else destination.messages("out")


def require_right(sync, most=None):
    """Also that no DELETE has come before its row, no row more than `most` times, and that the counts have gone."""
    sync.wait_for("NOT is_in_snapshot AND queued_transactions = 0")
    sync.catch_up(QUERY, "visit")
    rows = Counter()
    for change in changes_of(sync.destination):
        if change.get("relation") == "public.visit" and change["op"] == "TRUNCATE":
            rows.clear()
        elif change.get("relation") == "public.visit":
            row = frozen(change.get("new") or change["old"])
            rows[row] += 1 if change["op"] == "INSERT" else -1
            assert rows[row] >= 0 and not (most and rows[row] > most)
    left = "SELECT EXISTS (TABLE trickle_relay.tally) OR EXISTS (TABLE trickle_relay.tally_count)"
    until(lambda: not sync.session.value(left))


def test_whole_transactions_go_on_while_a_table_with_no_key_is_copied(database, session, destination):
    sync = start(session, destination)
    with copying(database, sync) as stop:
        session.execute(
            """DELETE FROM visit WHERE page = 999; UPDATE visit SET name = 'last' WHERE page = -1;
            INSERT INTO visit VALUES (8, '8'); INSERT INTO item VALUES (100)"""
        )
        stop.let_one_pass()
        stop.let_one_pass()
        until(lambda: sync.contents() == sync.expected("TABLE item"))
        assert sync.shown("is_in_snapshot") and sync.contents("visit").total() < 11_000
    require_right(sync)
    changes = changes_of(destination)
    (last,) = [n for n, change in enumerate(changes) if change.get("key") == {"id": 100}]
    shown = [(change["op"][0], (change.get("new") or change["old"]).get("page")) for change in changes[last - 9 : last]]
    # Only one row of page 999 had been sent. Each of the others comes just before its DELETE.
    assert shown == [("D", 999), *[("I", 999), ("D", 999)] * 2, ("I", -1), ("D", -1), ("I", -1), ("I", 8)]


@on("webhook")
@pytest.mark.parametrize("seed", range(2))
def test_any_changes_between_the_pieces_leave_the_right_rows(database, session, destination, seed):
    sync, draw = start(session, destination, max_rows=seed * 5000 + 1), random.Random(seed)
    with copying(database, sync) as stop:
        for turn in range(12):
            some = f"page % 500 = {draw.randrange(4)} AND ctid::text::point <-> '(0,0)' > {draw.randrange(200)}"
            session.execute(
                draw.choice(
                    [
                        f"DELETE FROM visit WHERE {some}",
                        f"INSERT INTO visit SELECT * FROM visit WHERE {some}",
                        f"UPDATE visit SET page = page + 1, name = page + 1 WHERE {some}",
                        f"UPDATE visit SET spare = spare + 1 WHERE {some}",
                    ]
                )
            )
            if turn in (3, 7):
                stop.let_one_pass()
    require_right(sync)


@on("webhook")
def test_a_transaction_of_several_batches_deletes_rows_that_are_yet_to_come(database, session, destination):
    sync = start(session, destination)
    with copying(database, sync):
        session.execute("UPDATE visit SET name = 'x'; UPDATE visit SET page = page / 2 WHERE page > 0")
    require_right(sync)


@on("webhook")
def test_no_piece_follows_a_truncate(database, session, destination):
    sync = start(session, destination)
    with copying(database, sync):
        session.execute("TRUNCATE visit; INSERT INTO visit VALUES (1, '1'), (2, '2'); DELETE FROM visit WHERE page = 1")
    require_right(sync)


@on("webhook")
@pytest.mark.parametrize("has_begun, rebuilds", [(False, 1), (True, 1), (True, 2)])
def test_more_rebuilds_leave_no_row_doubled_or_deleted_early(database, session, destination, has_begun, rebuilds):
    sync = start(session, destination, transform={"visit": QUERY})
    if not has_begun:
        sync.pause()
    with copying(database, sync, transform={"visit": f"{QUERY} WHERE page > -2"}) as stop:
        if has_begun:
            stop.let_one_pass()
            # A batch that is not acknowledged may come again.
            until(lambda: 0 < sync.contents("visit").total() < 5000 and sync.shown("queued_transactions = 0"))
            sync.alter("PAUSED")
    for turn in range(rebuilds):
        session.execute(f"DELETE FROM visit WHERE page = {999 + turn}")
        sync.rebuild(transform={"visit": f"{QUERY} WHERE page > {-3 - turn}"})
        until(lambda: session.value("SELECT bool_and(copied_rows > 0) IS NOT FALSE FROM trickle_relay.insertion"))
    session.execute("DELETE FROM visit WHERE page = 2000")
    sync.alter("ACTIVE")
    require_right(sync, most=3)


@on("webhook")
def test_a_partition_that_is_dropped_takes_no_equal_row_of_another_along(database, session, destination):
    parted = """ALTER TABLE visit RENAME TO recent;
        CREATE TABLE old AS SELECT page, name, 1 AS spare FROM recent WHERE page < 0;
        CREATE TABLE visit (LIKE recent) PARTITION BY LIST (spare);
        ALTER TABLE visit ATTACH PARTITION recent FOR VALUES IN (0);
        ALTER TABLE visit ATTACH PARTITION old FOR VALUES IN (1)"""
    sync = start(session, destination, parted)
    with copying(database, sync) as stop:
        session.execute("DROP TABLE old")
        stop.let_one_pass()
        session.execute("CREATE TABLE new PARTITION OF visit FOR VALUES IN (2)")
    require_right(sync)
    assert sync.reseeds()[0] == 1


@on("webhook")
def test_nothing_is_left_of_the_copy_of_an_empty_table(session, destination):
    sync = start(session, destination)
    session.execute("TRUNCATE visit")
    sync.rebuild(columns={"visit": ["page", "name"]})
    require_right(sync)


def test_the_copy_goes_on_after_a_crash(new_cluster, server):
    cluster = new_cluster()
    database = cluster.create_database()
    sync = start(session := database.connect(), prepare(session, server))
    with copying(database, sync) as stop:
        session.execute("DELETE FROM visit WHERE page < 10")
        stop.let_one_pass()
        stop.let_one_pass()
        until(lambda: sync.session.value("SELECT max(early) FROM trickle_relay.tally_count"))
        kill_everything(cluster, None)
    sync.session = database.connect()
    sync.session.execute("DELETE FROM visit WHERE page < 20")
    sync.wait_for("NOT is_in_snapshot AND queued_transactions = 0")
    assert sync.contents("visit") == sync.expected(QUERY) and sync.reseeds()[0] == 1


@on("nats")
def test_a_server_that_lacks_the_counts_of_a_written_batch_reseeds(database, session, destination):
    sync = start(session, destination)
    with copying(database, sync) as stop:
        stop.let_one_pass()
        until(lambda: 0 < sync.contents("visit").total() < 5000 and sync.shown("queued_transactions = 0"))
        session.execute("DELETE FROM visit WHERE page = 7")
        with WaitPoint(database, "sync_written") as written:
            stop.let_one_pass()
            until(written.stopped)
            # As on a standby that had the batch's transactions, and nothing later.
            session.execute("UPDATE trickle_relay.tally SET through = since; DELETE FROM trickle_relay.tally_count")
            session.execute("SELECT pg_terminate_backend(%s, 10000)", (written.stopped()[0],))
    until(lambda: sync.reseeds() == (2, "the destination is ahead of this database"))
    sync.catch_up(QUERY, "visit")


@on("webhook")
@pytest.mark.parametrize(
    "ddl, policy, reseeds",
    [
        ("ALTER TABLE visit ALTER name TYPE varchar(20), DROP spare", "pause", 1),
        ("ALTER TABLE item ADD more int; COMMIT; ALTER TABLE item RENAME more TO most", "evolve", 1),
        ("ALTER TABLE visit ALTER page TYPE bigint", "evolve", 2),
    ],
)
def test_only_a_migration_of_its_own_columns_starts_the_copy_again(
    database, session, destination, ddl, policy, reseeds
):
    sync = start(session, destination, on_schema_change=policy)
    with copying(database, sync) as stop:
        stop.let_one_pass()
        session.execute(f"DELETE FROM visit WHERE page = 7; {ddl}; DELETE FROM visit WHERE page = 8")
    until(lambda: sync.reseeds()[0] == reseeds)
    sync.catch_up(QUERY, "visit")
    assert sync.reseeds()[0] == reseeds


@on("webhook")
def test_the_mapping_cannot_be_migrated_during_the_copy(database, session, destination):
    sync = start(session, destination)
    sync.pause()
    sync.rebuild(columns={"visit": ["page", "name"]})
    with raises("TK051", "cannot change a sync's mapping"):
        sync.alter(columns={"visit": ["page"]}, migrate=True)
    sync.drop("out")
    until(lambda: not session.value("SELECT EXISTS (TABLE trickle_relay.tally)"))


@on("webhook")
def test_a_stored_row_does_not_undo_a_later_change_of_its_key(database, session, destination):
    """A table of at most one row has a key of no columns, and so no index."""
    StreamTable(session, "total", "SELECT count(*) AS n FROM item")
    create_stream(session, "item", "total", name="both")
    sync = Sync(session, destination).create("both")
    sync.catch_up("TABLE total", "total")
    query, writer = "SELECT -n AS n FROM total", database.connect()
    with session.transaction():
        sync.rebuild(transform={"total": query})
        writer.execute("DELETE FROM item WHERE id = 1; SELECT trickle.refresh_stream_table('total')")
    sync.wait_for("NOT is_in_snapshot AND queued_transactions = 0")
    assert sync.contents("total") == sync.expected(query)
