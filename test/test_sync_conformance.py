"""What every destination has to get right, against real servers."""

import itertools
import os
import random
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from guarded import GUARDED, PASSWORD
from support.checks import ITEMS, StreamTable, raises
from support.destinations import KINDS, LARGEST_ROW, STRANGE_ROW, running
from support.services import LOOPBACK, Proxy
from support.streams import create_stream, frozen
from support.syncs import CHANGES, Sync, create_server, prepare, with_field
from support.tls import Certificates
from support.waiting import WaitPoint, until

HOSTILE = [
    "",
    " ",
    "a",
    "A",
    "a:b",
    "a%3Ab",
    "%",
    "%00",
    "*",
    "{a}",
    "../x",
    "?#&",
    "'; DROP TABLE item; --",
    '"}\n{"',
    "\\",
    "\r\nFLUSHALL\r\n",
    "é😀\u2028",
]


@pytest.fixture(
    scope="module", params=[pytest.param(kind, marks=[] if kind == "postgres" else pytest.mark.slow) for kind in KINDS]
)
def server(request):
    with running(request.param) as destination:
        yield destination


@pytest.fixture
def destination(server, session):
    return prepare(session, server)


def test_it_passes_the_kit(session, destination):
    results = session.rows("SELECT test, passed, detail FROM trickle.check_destination('far')")
    assert len(results) >= 7 and [each for each in results if not each[1]] == []


def test_it_advertises_its_capabilities(session, destination):
    keyed = {"IDEMPOTENT_UPSERTS", "DELETES", "RECONCILIATION", "PARTIAL_SWAP"}
    atomic = {"TRANSACTIONAL_BATCHES", "COLOCATED_CHECKPOINT"}
    expected = {
        "postgres": keyed | atomic | {"ALIAS_SWAP", "WHOLE_TRANSACTIONS"},
        "redis": keyed | atomic,
        "opensearch": keyed | {"ALIAS_SWAP"},
        "nats": {"DELETES"},
    }
    assert set(session.value("SELECT capabilities FROM trickle.destinations")) == expected[destination.kind]


def test_it_follows_changes_keys_and_truncates(session, sync):
    for change in [
        CHANGES,
        "UPDATE item SET id = id + 100 WHERE id > 5",
        "; ".join(f"UPDATE item SET id = {new} WHERE id = {old}" for old, new in [(2, -2), (3, 2), (-2, 3)]),
        "INSERT INTO item VALUES (50); TRUNCATE item; INSERT INTO item VALUES (2, 2, 2), (51, 1, 1)",
        "TRUNCATE item",
    ]:
        session.execute(change)
        sync.catch_up()
    assert sync.reseeds() == (0, None)


def test_it_keeps_a_joined_and_aggregated_document(session, destination):
    query = """SELECT k.name, count(*) AS items, sum(amount * 1.5) AS total, jsonb_agg(i.id ORDER BY i.id) AS ids
        FROM item i LEFT JOIN kind k ON k.id = i.kind GROUP BY k.name"""
    session.execute(
        "CREATE TABLE kind (id int PRIMARY KEY, name text); INSERT INTO kind VALUES (0, 'nut'), (1, 'bolt')"
    )
    document = StreamTable(session, "document", query)
    create_stream(session, "document", name="documents")
    sync = Sync(session, destination).create("documents")
    for change in [CHANGES, "INSERT INTO kind VALUES (2, 'gear')", "DELETE FROM kind WHERE id = 0", CHANGES]:
        session.execute(change)
        document.refresh()
        sync.catch_up(query, "document")


def test_a_transaction_larger_than_a_batch_arrives_whole(session, sync):
    session.execute("INSERT INTO item SELECT n, 0, n, repeat('x', 9000) FROM generate_series(10, 1000) n")
    session.execute("UPDATE item SET amount = 0 WHERE id IN (10, 1000)")
    sync.catch_up()
    if sync.destination.kind == "nats":
        changes = [message for message in sync.destination.messages(sync.name) if not message["is_snapshot"]]
        assert [message["key"]["id"] for message in changes if message["is_last"]] == [1000, 1000]


@pytest.mark.parametrize("point", ["sync_written", "sync_claimed"])
def test_a_worker_that_is_killed_before_its_checkpoint_loses_and_repeats_nothing(database, session, sync, point):
    with WaitPoint(database, point) as stop:
        sync.alter(max_rows=2)
        for _ in range(3):
            session.execute(CHANGES)
        (worker,) = until(stop.stopped)
        session.execute("SELECT pg_terminate_backend(%s, 10000)", (worker,))
    sync.catch_up()
    assert sync.reseeds() == (0, None)


def test_it_replays_to_a_destination_that_has_gone_back(session, destination, sync):
    before, old_rows = destination.checkpoint("out"), destination.rows("item", "out")
    session.execute(CHANGES)
    session.execute(CHANGES)
    sync.catch_up()
    sync.pause()
    position = sync.shown("acknowledged_position")
    # Some of what followed the checkpoint is still there, and so is delivered twice.
    for row in old_rows if destination.is_keyed else []:
        destination.put("item", row)
    destination.set_checkpoint("out", before)
    sync.alter("ACTIVE")
    until(lambda: f"position={position} " in destination.checkpoint("out"))
    sync.catch_up()
    assert sync.reseeds() == (0, None)


def test_it_reseeds_a_destination_that_has_gone_ahead(session, destination, sync):
    if destination.is_keyed:
        destination.put("item", {"id": 99})
    destination.set_checkpoint("out", with_field(destination.checkpoint("out"), "position", 1000))
    until(lambda: sync.reseeds()[0])
    sync.catch_up()
    assert sync.reseeds() == (1, "the destination is ahead of this database")


@pytest.mark.parametrize("is_busy", [False, True])
def test_it_reseeds_a_destination_that_is_wiped(session, destination, sync, is_busy):
    destination.wipe()
    if is_busy:
        session.execute(CHANGES)
    sync.catch_up()
    assert sync.reseeds()[0] == 1


def test_it_waits_out_a_restart_and_calls_nothing_poison(session, destination, sync):
    sync.alter(on_error="quarantine")
    destination.crash()
    try:
        session.execute(CHANGES)
        sync.wait_for("status = 'RETRYING' AND last_error ~ 'server \"far\"'")
    finally:
        destination.start()
    sync.alter("ACTIVE")
    sync.catch_up()
    assert sync.shown("last_error, failure_count") == (None, 0) and sync.quarantined() == []


def test_a_writer_that_another_has_overtaken_stops(session, destination, sync):
    before = sync.contents()
    destination.set_checkpoint("out", taken := with_field(destination.checkpoint("out"), "token", 1))
    if destination.kind != "opensearch":
        # There, the newer writer would also have moved an alias. The kit has a test of that.
        session.execute(CHANGES)
    sync.wait_for_status("SUSPENDED")
    assert sync.shown("reason") == "a copy of this database has written to the destination"
    assert (sync.contents(), destination.checkpoint("out")) == (before, taken)
    sync.alter("ACTIVE")
    sync.catch_up()


def test_a_schema_change_pauses_it_until_it_is_rebuilt(session, sync):
    session.execute(CHANGES)
    before = sync.expected("TABLE item")
    session.execute("ALTER TABLE item RENAME note TO remark; ALTER TABLE item ADD price numeric DEFAULT 1.50")
    session.execute("UPDATE item SET price = 2 WHERE id = 5")
    sync.wait_for("status = 'PAUSED' AND reason = 'the mapping of table public.item has changed'")
    assert sync.contents() == before
    sync.alter("ACTIVE", on_schema_change="rebuild")
    sync.catch_up()
    session.execute("ALTER TABLE item DROP remark, DROP CONSTRAINT item_pkey, ADD PRIMARY KEY (kind, id)")
    session.execute("UPDATE item SET kind = 7 WHERE id = 5")
    sync.catch_up()


def oversize(session, destination, key):
    """Makes a row that this destination refuses."""
    if destination.kind == "postgres":
        destination.session.execute(f"ALTER TABLE item ADD CHECK (length(note) < {LARGEST_ROW})")
    session.execute(f"UPDATE item SET amount = 0, note = repeat('x', {LARGEST_ROW} * (id = {key})::int) WHERE id <= 4")


def test_a_record_that_the_destination_refuses_pauses_it(session, destination, sync):
    sync.pause()
    session.execute("UPDATE item SET amount = 90 WHERE id = 9")
    before = sync.expected("TABLE item")
    oversize(session, destination, 3)
    session.execute("UPDATE item SET amount = 80 WHERE id = 8")
    sync.alter("ACTIVE")
    sync.wait_for_status("PAUSED")
    poison = sync.shown("poison_change_id")
    assert poison.endswith(":3") and sync.shown("last_error") and sync.quarantined() == []
    assert sync.shown("queued_transactions") == 2
    if destination.kind != "opensearch":
        assert sync.contents() == before

    sync.resolve(poison, "RETRY")
    sync.wait_for_status("PAUSED")
    sync.resolve(poison, "QUARANTINE")
    sync.catch_up("SELECT * FROM item WHERE id <> 3 UNION ALL SELECT 3, 0, 3, NULL")
    assert sync.quarantined("change_id, changes -> 0 -> 'key', is_superseded") == [(poison, {"id": 3}, False)]

    session.execute("UPDATE item SET note = 'short' WHERE id = 3")
    sync.catch_up()
    assert sync.quarantined("is_superseded") == [(True,)]
    sync.resolve(poison, "REPLAY")
    assert sync.quarantined() == []
    sync.catch_up()


def test_poison_is_quarantined_by_choice_and_can_be_replayed(session, destination):
    session.execute("UPDATE item SET note = repeat('x', 300) WHERE id IN (2, 7)")
    sync = Sync(session, destination).create(on_error="quarantine", max_document_size=200)
    session.execute("INSERT INTO item VALUES (10, 0, 0, repeat('y', 300)), (11, 0, 0, 'fine')")
    sync.catch_up("SELECT * FROM item WHERE id NOT IN (2, 7, 10)")
    assert [key["id"] for (key,) in sync.quarantined("changes -> 0 -> 'key'")] == [2, 7, 10]

    sync.alter(max_document_size="1MB")
    session.execute("SELECT trickle.resolve_poison(name, change_id, 'REPLAY') FROM trickle.quarantine")
    sync.catch_up()
    until(lambda: sync.quarantined() == [])


def test_text_in_keys_and_names_stays_text(session, destination):
    name = "Odd\"; *{x}> /%'\n:é"
    table = '"' + name.replace('"', '""') + '"'
    columns = '"k ""1""" text, "K:2\'" text, "v\\ $1" text, PRIMARY KEY ("k ""1""", "K:2\'")'
    session.execute(f"CREATE TABLE {table} ({columns})")
    texts = [*HOSTILE, "x" * 600, "x" * 601]
    insert = (
        f"INSERT INTO {table.replace('%', '%%')} SELECT a, b, a || b FROM unnest(%s::text[]) a, unnest(%s::text[]) b"
    )
    session.execute(insert, (texts, texts[:5]))
    create_stream(session, table, name="odd")
    sync = Sync(session, destination, name).create("odd")
    session.execute(insert, (texts, texts[5:]))
    sync.catch_up(f"TABLE {table}", name)
    session.execute(f'DELETE FROM {table} WHERE length("v\\ $1") % 2 = 0')
    sync.rebuild()
    sync.catch_up(f"TABLE {table}", name)


def test_values_arrive_with_every_digit(session, destination):
    session.execute(
        """CREATE TABLE typed AS SELECT 1 AS id, 9223372036854775807 AS big, 1e40 + 0.000000000000000000010 AS exact,
            'NaN'::float8 AS nan, 0.1::float4 AS tenth, '\\x00ff'::bytea AS bytes, '{{1,NULL},{3,4}}'::int[] AS grid,
            E'{"a":\\n 1.0}'::json AS loose, timestamptz '2020-02-29 23:59:59.999999+05' AS moment,
            'ab'::char(4) AS pad, interval '-1 day +2 hours' AS span, '2020-01-01' AS looks_like_a_date, true AS flag,
            int4range(1, 5) AS range;
        ALTER TABLE typed ADD PRIMARY KEY (id)"""
    )
    create_stream(session, "typed", name="typed")
    sync = Sync(session, destination).create("typed")
    session.execute("INSERT INTO typed (id, exact, nan, looks_like_a_date) VALUES (2, 1, 1, 'no'), (3, 1.5, 1e30, '')")
    sync.catch_up("TABLE typed", "typed")
    if destination.is_keyed:
        assert sync.reconcile() == []


def test_reconciling_lists_and_repairs(session, destination, sync):
    if not destination.is_keyed:
        with raises("0A000", "cannot be reconciled"):
            sync.reconcile()
        return
    assert sync.reconcile() == []
    destination.remove("item", 2)
    destination.put("item", {"id": 3, "kind": 0, "amount": -3, "note": None})
    destination.put("item", {"id": 77, "kind": 0, "amount": 0, "note": None})
    problems = [({"id": 2}, "MISSING"), ({"id": 3}, "DIFFERENT"), ({"id": 77}, "EXTRA")]
    assert sync.reconcile() == sync.reconcile(repair=True) == problems
    assert sync.reconcile() == [] and sync.contents() == sync.expected("TABLE item")
    session.execute(CHANGES)
    sync.catch_up()
    assert sync.reseeds() == (0, None)


def test_scheduled_reconciling_finds_drift_in_every_piece(database, session, destination, sync):
    if not destination.is_keyed:
        pytest.skip("a log cannot be reconciled")
    before = sync.shown("acknowledged_position")
    session.execute("INSERT INTO item SELECT generate_series(10, 22000)")
    sync.wait_for(f"acknowledged_position > {before}", 90)
    for key in (1, 11_000, 21_999):
        destination.remove("item", key)
        destination.put("item", {"id": key + 1, "kind": 0, "amount": -3, "note": None})
        destination.put("item", {"id": -key, "kind": 0, "amount": 0, "note": None})
    with WaitPoint(database, "sync_scanned") as stop:
        sync.alter(reconcile_every="1s")
        until(stop.stopped)
        # Three pieces of the source's rows come before the first of the destination's keys.
        for _ in range(3):
            stop.let_one_pass()
    sync.wait_for("last_difference_count > 0")
    assert sync.shown("last_difference_count") == 9


def write_until(database, is_over):
    writer, chance = database.connect(), random.Random(7)
    while not is_over.wait(0.005):
        key = chance.randrange(1, 300)
        writer.execute(
            chance.choice(
                [
                    f"INSERT INTO item VALUES ({key}) ON CONFLICT (id) DO UPDATE SET amount = item.amount + 1",
                    f"DELETE FROM item WHERE id = {key}",
                    f"UPDATE item SET id = -id WHERE id = {key} AND NOT EXISTS (SELECT FROM item WHERE id = -{key})",
                ]
            )
        )


def test_a_rebuild_under_load_swaps_in_the_new_mapping(database, session, destination, sync):
    query = "SELECT id, amount * 2 AS twice FROM item"
    session.execute("INSERT INTO item SELECT generate_series(10, 300)")
    generation, is_over = sync.shown("generation"), Event()
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(write_until, database, is_over)
        try:
            with WaitPoint(database, "sync_verifying") as stop:
                sync.rebuild(transform=query)
                if destination.is_keyed:
                    until(stop.stopped)
                    # Meanwhile readers have the old mapping, and it is kept current.
                    session.execute("INSERT INTO item VALUES (1000)")
                    until(lambda: frozen({"id": 1000, "kind": 0, "amount": 1, "note": None}) in sync.contents())
            sync.wait_for(f"generation > {generation} AND NOT is_in_snapshot")
            for _ in range(3 * destination.is_keyed):
                assert sync.reconcile() == []
        finally:
            is_over.set()
        load.result()
    sync.catch_up(query)


def test_a_worker_that_is_killed_in_the_swap_finishes_it(database, session, destination, sync):
    with WaitPoint(database, "sync_swapped" if destination.is_keyed else "sync_written") as stop:
        sync.rebuild(columns=["amount"])
        (worker,) = until(stop.stopped)
        session.execute(CHANGES)
        session.execute("SELECT pg_terminate_backend(%s, 10000)", (worker,))
    sync.catch_up("SELECT id, amount FROM item")
    assert sync.reseeds()[0] == 1


def test_tls_is_verified_and_logins_work(cluster, session, destination, new_user):
    files, user, numbers = Certificates(cluster.folder), new_user(), itertools.count()
    role = user.value("SELECT current_user")
    session.execute(f"GRANT SELECT ON trickle_streams.s TO {role}")

    def error_with(url, login, authority="ca.crt"):
        name = f"n{next(numbers)}"
        create_server(session, destination.kind, {"url": url, "ca_file": files[authority], **login}, name, role)
        session.execute(f"GRANT USAGE ON FOREIGN SERVER {name} TO {role}")
        sync = Sync(user, destination, name).create(server=name, targets=name)
        sync.wait_for("last_written_at IS NOT NULL OR last_error IS NOT NULL")
        error = sync.shown("last_error")
        assert PASSWORD not in str(user.rows("TABLE trickle.syncs"))
        sync.drop(confirm=name)
        return error

    with GUARDED[destination.kind](files, destination) as ways:
        assert [error_with(url, login) for url, login in ways] == [None] * len(ways)
        url, login = ways[0]
        assert re.search("(?i)auth|wrongpass", error_with(url, {**login, "password": f"{PASSWORD}?"}))
        for error in (error_with(url, login, "stranger.crt"), error_with(url.replace("localhost", "127.0.0.1"), login)):
            assert re.search("(?i)certificate|ssl", error)
    assert PASSWORD not in cluster.log.read_text(errors="replace")


@pytest.mark.slow
@pytest.mark.only_for("opensearch")
def test_opensearch_checks_each_item_and_waits_out_a_block(session, destination, sync):
    sync.alter(on_error="quarantine")
    destination.call("PUT", "/item/_mapping", {"properties": {"note": {"type": "integer"}}})
    session.execute("UPDATE item SET note = CASE WHEN id = 4 THEN 'four' ELSE id::text END")
    sync.catch_up("SELECT id, kind, amount, nullif(note, 'four') AS note FROM item")
    assert sync.quarantined("changes -> 0 -> 'key', error ~ 'mapper_parsing'") == [({"id": 4}, True)]

    sync.alter(timeout="500ms")
    for block, error in [("read_only_allow_delete", "429"), ("write", "cluster_block")]:
        destination.call("PUT", "/item/_settings", {f"index.blocks.{block}": True})
        session.execute("UPDATE item SET amount = amount + 1, note = NULL")
        sync.wait_for(f"last_error ~ '{error}'")
        destination.call("PUT", "/item/_settings", {f"index.blocks.{block}": None})
        sync.catch_up()
    assert len(sync.quarantined()) == 1


@pytest.mark.slow
@pytest.mark.only_for("opensearch")
def test_opensearch_swaps_the_alias_between_versioned_indexes(session, destination, sync):
    def indexes():
        return {name: "item" in found["aliases"] for name, found in destination.call("GET", "/item*/_alias").items()}

    assert indexes() == {f"item-trickle-{sync.shown('generation')}": True}
    version = destination.call("GET", "/item/_doc/1")["_version"]
    sync.rebuild()
    sync.catch_up()
    assert indexes() == {f"item-trickle-{sync.shown('generation')}": True}
    assert destination.call("GET", "/item/_doc/1")["_version"] > version > 1

    destination.call("DELETE", "/item-trickle-*/_alias/item")
    sync.catch_up()
    assert sync.reseeds()[0] == 1
    destination.call("DELETE", "/item-trickle-*")
    session.execute(CHANGES)
    sync.catch_up()
    destination.call("PUT", "/taken")
    Sync(session, destination, "other").create(targets="taken").wait_for("last_error ~ 'trickle has not made'")


def test_sync_whose_target_another_takes_is_suspended(session, destination, sync):
    create_server(session, destination.kind, destination.options(), "same")
    newcomer = Sync(session, destination, "newcomer").create(server="same", columns=["kind"], on_existing="replace")
    newcomer.catch_up("SELECT id, kind FROM item")
    session.execute(CHANGES)
    if destination.is_keyed:
        sync.wait_for("status = 'SUSPENDED' AND reason ~ 'another sync'")
        newcomer.catch_up("SELECT id, kind FROM item")
        sync.alter("ACTIVE")
        sync.wait_for_refusal('belongs to sync "newcomer"')
        sync.alter(on_existing="replace")
        # Both may replace now, and still they do not take turns.
        newcomer.wait_for_status("SUSPENDED")
    sync.catch_up()


@pytest.mark.parametrize("remedy", ["replace", "empty"])
def test_first_sync_refuses_a_target_that_is_not_empty(session, destination, remedy):
    destination.occupy()
    before = destination.dump()
    sync = Sync(session, destination).create()
    sync.wait_for_refusal()
    assert sync.shown("status, last_error ~ 'on_existing'") == ("RETRYING", True)
    sync.rebuild()
    sync.wait_for("coalesce(rebuild_status, status) = 'RETRYING'")
    assert destination.dump() == before
    sync.alter(on_existing="replace") if remedy == "replace" else destination.vacate()
    sync.catch_up()
    assert sync.shown("reason, last_error") == (None, None)


@pytest.mark.parametrize("name", ["out", "other"])
def test_sync_of_another_database_is_left_alone_though_it_has_no_rows(cluster, session, destination, name):
    if name == "other" and not destination.is_keyed:
        return
    session.execute("TRUNCATE item")
    sync = Sync(session, destination).create()
    sync.catch_up()
    before = destination.dump()
    with cluster.scratch_database() as database:
        stranger = Sync(database.connect(), destination, name)
        stranger.session.execute(f"{ITEMS}; SELECT trickle.create_stream('s', '{{item}}')")
        create_server(stranger.session, destination.kind, destination.options())
        stranger.create()
        for _ in range(2):
            stranger.wait_for_refusal("another database")
            stranger.alter("ACTIVE")
        stranger.wait_for_refusal("another database")
        assert destination.dump() == before
        session.execute("INSERT INTO item VALUES (100)")
        sync.catch_up()
        stranger.alter(on_existing="replace")
        stranger.catch_up()
        session.execute(CHANGES)
        sync.wait_for_status("SUSPENDED")


def test_rows_of_a_dropped_sync_are_kept_from_its_successor(session, destination, sync):
    session.execute("SELECT trickle.drop_sync('out')")
    before = destination.dump()
    sync.create(columns=["kind"]).wait_for_refusal()
    assert destination.dump() == before
    sync.alter(on_existing="replace")
    sync.catch_up("SELECT id, kind FROM item")
    if destination.is_keyed:
        session.execute("TRUNCATE item")
        sync.catch_up()
        session.execute("SELECT trickle.drop_sync('out'); INSERT INTO item VALUES (1)")
        Sync(session, destination, "other").create().catch_up()


@pytest.mark.parametrize("how", ["targets", "rename", "stream"])
def test_target_that_joins_a_sync_must_be_empty(session, destination, how):
    if not destination.is_keyed:
        return
    destination.occupy()
    before = destination.rows("item", "out")
    session.execute("ALTER TABLE item RENAME TO first")
    sync = Sync(session, destination).create(on_schema_change="rebuild")
    sync.catch_up("TABLE first", "first")
    if how == "targets":
        sync.rebuild(targets="item")
    elif how == "rename":
        session.execute("ALTER TABLE first RENAME TO item")
    else:
        session.execute("CREATE TABLE item (LIKE first INCLUDING ALL); INSERT INTO item TABLE first")
        session.execute("SELECT trickle.alter_stream('s', '{first, item}')")
    sync.wait_for_refusal()
    assert destination.rows("item", "out") == before
    sync.alter(on_existing="replace")
    sync.catch_up("TABLE first" if how == "targets" else "TABLE item")


def test_target_that_is_filled_during_a_rebuild_is_not_swapped_away(database, session, destination):
    if not destination.is_keyed:
        return
    sync = Sync(session, destination).create(targets="first")
    sync.catch_up(target="first")
    with WaitPoint(database, "sync_verifying") as stop:
        sync.rebuild(targets="item")
        until(stop.stopped)
        destination.occupy()
    sync.wait_for_refusal()
    assert destination.rows("item", "out") == [STRANGE_ROW]
    destination.vacate()
    sync.catch_up()


def test_rows_whose_checkpoint_is_gone_are_replaced_only_if_they_show_whose_they_are(session, destination, sync):
    sync.pause()
    destination.forget_checkpoints()
    session.execute(CHANGES)
    before = destination.dump()
    sync.alter("ACTIVE")
    # An index has its generation in its name.
    if destination.kind != "opensearch":
        sync.wait_for_refusal()
        assert destination.dump() == before
        sync.alter(on_existing="replace")
    sync.catch_up()


def test_worker_that_is_killed_in_its_first_snapshot_goes_on(database, session, destination):
    session.execute("UPDATE item SET note = repeat('x', 1000000)")
    sync = Sync(session, destination)
    with WaitPoint(database, "sync_written_in_part") as stop:
        sync.create()
        session.execute("SELECT pg_terminate_backend(%s, 10000)", until(stop.stopped, 5))
    sync.wait_for("NOT is_in_snapshot")
    assert sync.contents() == sync.expected("TABLE item") and sync.reseeds() == (0, None)


def test_of_two_first_syncs_at_once_one_is_refused(database, session, destination):
    if not destination.is_keyed:
        return
    create_server(session, destination.kind, destination.options(), "same")
    late = Sync(session, destination, "late")
    with WaitPoint(database, "sync_claiming") as stop:
        late.create(server="same")
        (worker,) = until(stop.stopped, 5)
        os.kill(worker, signal.SIGSTOP)
    try:
        sync = Sync(session, destination).create()
        sync.catch_up()
    finally:
        os.kill(worker, signal.SIGCONT)
    late.wait_for_refusal('belongs to sync "out"')
    session.execute(CHANGES)
    sync.catch_up()


def test_checkpoint_of_a_later_format_is_left_alone(session, destination, sync):
    assert destination.checkpoint("out").startswith("format=1 ")
    sync.pause()
    destination.set_checkpoint("out", later := with_field(destination.checkpoint("out"), "format", 1))
    session.execute(CHANGES)
    for _ in range(2):
        sync.alter("ACTIVE")
        sync.wait_for_refusal("version of trickle")
    assert destination.checkpoint("out") == later


class SkipsRefreshes(Proxy):
    """A refresh waits a minute for a shard that is down. With this, it is as if the shard went down just afterwards."""

    def pass_requests(self, client, server):
        while data := client.recv(65536):
            server.sendall(data.replace(b"/_refresh?", b"-absent/_refresh?"))


@pytest.mark.only_for("opensearch")
def test_opensearch_shard_that_is_down_is_not_taken_for_empty(session, destination):
    template = {"index_patterns": ["item-trickle-*"], "template": {"settings": {"number_of_shards": 2}}}
    destination.call("PUT", "/_index_template/two", template)
    sync = Sync(session, destination).create()
    sync.catch_up()
    destination.call("DELETE", "/_index_template/two")
    index = f"item-trickle-{sync.shown('generation')}"
    cancel = {"index": index, "shard": 0, "node": next(iter(destination.call("GET", "/_nodes")["nodes"]))}
    sync.pause()
    # A primary that has lost its files stays unassigned.
    uuid = destination.call("GET", f"/{index}/_settings")[index]["settings"]["index"]["uuid"]
    shutil.rmtree(destination.server.folder / "data/nodes/0/indices" / uuid / "0/_state")
    destination.call("POST", "/_cluster/reroute", {"commands": [{"cancel": {**cancel, "allow_primary": True}}]})
    until(lambda: destination.call("GET", f"/{index}/_count")["_shards"]["successful"] == 1)
    with SkipsRefreshes(destination.port) as proxy:
        session.execute(f"ALTER SERVER far OPTIONS (SET url 'http://{LOOPBACK}:{proxy.port}')")
        with raises("TK050", "search"):
            sync.reconcile()
        session.execute("TRUNCATE item")
        sync.alter("ACTIVE")
        sync.wait_for("status = 'RETRYING' OR acknowledged_position = 2")
        assert sync.shown("acknowledged_position") == 1


@pytest.mark.only_for("opensearch")
def test_opensearch_is_read_at_its_primaries(session, destination):
    with Proxy(destination.port) as proxy:
        session.execute(f"ALTER SERVER far OPTIONS (SET url 'http://{LOOPBACK}:{proxy.port}')")
        sync = Sync(session, destination).create()
        sync.catch_up()
        assert sync.reconcile() == []
    reads = re.findall(rb"(?:GET|POST) /[^/ ]+/(?:_search|_delete_by_query|_doc)\S*", proxy.sent)
    assert len(reads) >= 3 and all(b"preference=_primary" in read for read in reads)


@pytest.mark.only_for("opensearch")
def test_opensearch_refuses_a_column_with_the_name_of_its_own_field(session, destination):
    sync = Sync(session, destination).create(transform="SELECT id, note AS _id", on_error="quarantine")
    sync.wait_for("last_error IS NOT NULL OR NOT is_in_snapshot")
    assert sync.quarantined() == [] and 'column "_id"' in sync.shown("last_error")


def test_random_writes_ddl_and_commands(session, destination, sync):
    sync.alter(on_schema_change="rebuild", max_rows=3)
    dice, added = random.Random(destination.kind), []
    for step in range(40):
        key = dice.randrange(20)
        writes = [f"INSERT INTO item VALUES ({key}) ON CONFLICT (id) DO UPDATE SET amount = item.amount + 1"] * 4
        writes += [f"DELETE FROM item WHERE id = {key}", "UPDATE item SET kind = kind + 1", "TRUNCATE item"]
        ddl = [f"ADD c{step} int DEFAULT {key}", "ALTER amount TYPE bigint USING amount + 1", *added[:1]]
        calls = [
            "rebuild_sync('out')",
            *(f"alter_sync('out', status => '{s}')" for s in ("PAUSED", "ACTIVE", "ACTIVE")),
        ]
        kill = "SELECT pg_terminate_backend(pid) FROM trickle.tasks WHERE task = 'sync'"
        statement = dice.choice(
            [*writes, *(f"ALTER TABLE item {d}" for d in ddl), *(f"SELECT trickle.{c}" for c in calls), kill]
        )
        session.execute(statement)
        added = added[1:] if " DROP " in statement else added + [f"DROP c{step}"] * (" ADD " in statement)
        time.sleep(dice.choice([0, 0.01, 0.05]))
    sync.alter("ACTIVE")
    sync.catch_up()
