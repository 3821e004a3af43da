"""Streams through killed consumers, crashes, failovers, clones and dumps."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from random import Random

import psycopg
import pytest

from backups import PRIMARY, recovering, started
from conftest import logged_cluster
from crash.points import METHODS, STREAM_POINTS
from support import ROOT
from support.checks import ITEMS, raises, set_capture
from support.kills import kill_everything, kill_process
from support.replication import base_backup
from support.streams import Group, brief, check_history, create_stream, shown_of_stream
from support.waiting import Pending, WaitPoint, until

BANK = """
    CREATE TABLE account (id int PRIMARY KEY, balance int NOT NULL DEFAULT 0, version int NOT NULL DEFAULT 0);
    INSERT INTO account SELECT generate_series(1, 8);
    CREATE TABLE transfer (amount int);
    CREATE TABLE total AS SELECT 0::bigint AS transfers;
    CREATE FUNCTION count_transfers(changes jsonb) RETURNS void LANGUAGE sql AS $$
        UPDATE total SET transfers = transfers + (
            SELECT count(*) FROM jsonb_array_elements(changes) c WHERE c ->> 'relation' = 'public.transfer'
        ) $$
"""
PAY = "UPDATE account SET balance = balance + %s, version = version + 1 WHERE id = %s"


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster(PRIMARY, results / "stream_recovery.log") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def doomed_cluster(results):
    with logged_cluster({**PRIMARY, "shared_buffers": "16MB"}, results / "stream_crashes.log") as cluster:
        yield cluster
        assert not re.search(rb"terminated by signal (?!9:)", cluster.log.read_bytes())


def open_bank(session, method):
    session.execute(BANK)
    create_stream(session, "account", "transfer", resume_window="0")
    set_capture(session, method, "account")
    set_capture(session, method, "transfer")
    session.execute("SELECT trickle.create_transformation('t', 's', 'count_transfers(jsonb)')")


def transfer(session, dice):
    amount, (payer, payee) = dice.randrange(1, 100), sorted(dice.sample(range(1, 9), 2))
    with session.transaction(force_rollback=dice.random() < 0.1):
        session.execute(PAY, (-amount, payer))
        session.execute("INSERT INTO transfer SELECT %s FROM generate_series(1, %s)", (amount, dice.choice([1, 1, 40])))
        session.execute(PAY, (amount, payee))


@contextmanager
def tellers(database):
    """Gives a function that has three sessions make so many transfers between them, and does not wait for them."""
    orders = SimpleQueue()

    def serve(seed):
        session, dice = database.connect(), Random(seed)
        while orders.get():
            transfer(session, dice)

    def order(count, goes_on=True):
        for _ in range(count):
            orders.put(goes_on)

    with ThreadPoolExecutor(3) as pool:
        runs = pool.map(serve, range(3))
        try:
            yield order
        finally:
            order(3, goes_on=False)
            list(runs)


def check_bank(session, group, history):
    """The mirror's old rows show a gap or a wrong order, and the balances a transaction that was split."""
    check_history(history)
    balance = 0
    for row in history:
        group.mirror.apply(row)
        if row.relation == "public.account":
            balance += row.new["balance"] - (row.old["balance"] if row.old else 0)
        assert balance == 0 or not row.is_last
    group.mirror.check(session, "account", "transfer")
    until(lambda: session.value("SELECT transfers = (SELECT count(*) FROM transfer) FROM total"))


def read_whole_transactions(group, dice):
    page = until(lambda: group.read(dice.choice([3, 50, 200])))
    while not page[-1].is_last:
        page += group.read(20, page[-1])
    return page


def apply_and_acknowledge(group, page, is_killed):
    try:
        with group.session.transaction():
            ids = [row.change_id for row in page]
            group.session.execute("INSERT INTO applied (change_id) SELECT unnest(%s::text[])", (ids,))
            group.ack(page[-1].stream_position)
            if is_killed:
                group.session.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        return "applied"
    except psycopg.Error as error:
        return "killed" if group.session.closed else error.sqlstate


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_competing_consumers_that_are_killed_or_lose_their_leases(database, session, method):
    open_bank(session, method)
    # Like a consumer's own store, it gets a transaction's rows only with the acknowledgement.
    session.execute("CREATE TABLE applied (serial bigint GENERATED ALWAYS AS IDENTITY, change_id text)")
    rows = {}
    # The dice decide how a turn ends. Only a hurried one leaves it to the clock, and either end is right.
    ends = {"calm": {"applied"}, "killed": {"killed"}, "late": {"TK040"}, "hurried": {"applied", "TK040"}}

    def consume(seed):
        dice, group, holder = Random(seed), Group(database.connect()), f"consumer {seed}"
        for fate in dice.sample(list(ends), counts=[4, 2, 2, 8], k=16):
            until(lambda: group.lease(holder), 60)
            order_transfers(6)
            page = read_whole_transactions(group, dice)
            assert all(rows.setdefault(row.change_id, row) == row for row in page)
            if fate in ("late", "hurried"):
                group.lease(holder, dice.choice(["2ms", "10ms", "40ms"]))
            if fate == "late":
                until(lambda: group.shown("lease_holder") != holder)
            assert apply_and_acknowledge(group, page, fate == "killed") in ends[fate]
            if group.session.closed:
                group.session = database.connect()
            group.call("release_lease", group.token)

    with tellers(database) as order_transfers:
        order_transfers(30)
        until(lambda: session.value("SELECT count(*) > 5 FROM transfer"))
        session.execute("SELECT trickle.create_group('s', 'g')")
        with ThreadPoolExecutor(3) as consumers:
            list(consumers.map(consume, range(3)))
    group = Group(session)
    group.lease()
    history = [rows[id] for (id,) in session.rows("SELECT change_id FROM applied ORDER BY serial")]
    check_bank(session, group, history + group.take())


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_crash_at_each_wait_point(doomed_cluster, method):
    cluster, dice = doomed_cluster, Random(1)
    database = cluster.create_database()
    open_bank(database.connect(), method)
    group = Group.create(database.connect(), "SNAPSHOT")
    history = group.take()
    for point in STREAM_POINTS:
        for kill in (kill_process, kill_everything):
            transfer(group.session, dice)
            group.session.execute("INSERT INTO transfer VALUES (0)")
            delivered = group.read_all()
            with WaitPoint(database, point) as stop:
                if point == "snapshot_taken":
                    Pending(database.connect(), "SELECT trickle.create_group('s', 'doomed')")
                if point == "stream_acknowledged":
                    Pending(
                        database.connect(),
                        f"SELECT trickle.ack_stream('s', 'g', {group.token}, {delivered[-1].stream_position})",
                    )
                group.session.execute("INSERT INTO transfer VALUES (0)")
                kill(cluster, until(stop.stopped)[0])
            group.session = session = database.connect()
            # With no reader and no writer to call for them.
            until(lambda: session.value("SELECT transfers = (SELECT count(*) FROM transfer) FROM total"))
            again = group.take()
            assert again[:-1] == delivered
            history += again
    check_bank(group.session, group, history)


@pytest.mark.slow
def test_crash_that_empties_an_unlogged_buffer_is_no_silent_gap(new_cluster):
    cluster = new_cluster({"trickle.change_buffer_durability": "unlogged"})
    database = cluster.create_database()
    session = database.connect()
    session.execute(ITEMS)
    create_stream(session, "item")
    group = Group.create(session)
    session.execute("INSERT INTO item VALUES (10)")
    group.read()
    kill_everything(cluster, None)
    group.session = database.connect()
    with raises("TK041"):
        group.read()
    group.reset("SNAPSHOT")
    group.session.execute("INSERT INTO item VALUES (11)")
    group.follow("item")


@pytest.mark.parametrize("method", METHODS)
def test_failover(cluster, database, session, results, method):
    open_bank(session, method)
    group, dice = Group.create(session, "SNAPSHOT"), Random(2)
    history = group.take()
    Group.create(session, name="resumed")
    session.execute("INSERT INTO transfer VALUES (1)")
    (kept,) = group.read()
    backup = base_backup(cluster, f"standby_{method}")
    # The standby never gets these.
    session.execute("INSERT INTO transfer VALUES (2)")
    group.call("release_lease", group.token)
    old_token, lost = group.lease("old"), group.take()[-1]

    with started(recovering(backup, "standby", {}), results / f"stream_recovery.{method}.log") as standby:
        session = group.session = standby.database(database.name).connect()
        assert group.shown("status") == "ACTIVE" and len(session.rows("TABLE trickle.subscriptions")) == 3
        with raises("25006"):
            group.read()
        assert session.value("SELECT pg_promote()")
        assert group.lease() > old_token
        with raises("TK042", "failover"):
            group.read()
        session.execute("INSERT INTO transfer VALUES (3)")
        resumed = Group(session, "resumed")
        if method == "TRIGGER":
            resumed.reset("CHECKPOINT")
            again, new = resumed.take()
            assert again == kept and new.stream_position == lost.stream_position and new.epoch > lost.epoch
        else:
            # The slot has not come along.
            resumed.reset("CHECKPOINT")
            assert resumed.read() == [kept]
            resumed.ack(kept.stream_position)
            with raises("TK041"):
                resumed.read()
            assert session.value("SELECT status FROM trickle.transformations") == "RESEED_REQUIRED"
            session.execute("UPDATE total SET transfers = 2; SELECT trickle.reset_group('s', 't', 'LATEST', 't')")
        group.reset("SNAPSHOT")
        history = group.take()
        transfer(session, dice)
        check_bank(session, group, history + group.take())


def test_checkpoint_names_the_slot(session):
    open_bank(session, "WAL")
    slot = "SELECT ARRAY[slot_name, plugin]::text[] FROM pg_replication_slots WHERE database = current_database()"
    assert Group.create(session).shown("ARRAY[slot, plugin]") == session.value(slot)


def test_clone_does_not_take_over_its_originals_checkpoints(cluster, database, session):
    session.execute(ITEMS)
    create_stream(session, "item")
    group = Group.create(session)
    session.execute("INSERT INTO item VALUES (10)")
    (original,) = group.read()
    database.close()
    clone = cluster.database("clone")
    cluster.database().connect().execute(f"CREATE DATABASE clone TEMPLATE {database.name}")
    try:
        copy = Group(clone.connect())
        assert copy.lease() > group.token
        for call in (copy.read, lambda: copy.reset("CHECKPOINT")):
            with raises("TK042", "copy"):
                call()
        copy.reset("EARLIEST")
        assert copy.read()[0].change_id != original.change_id
    finally:
        cluster.drop_database(clone)
    group.session = database.connect()
    assert group.read() == [original]
    group.session.execute("SELECT trickle.adopt_instance(current_database()::text)")
    with raises("TK042"):
        group.read()


@pytest.mark.parametrize("options", [[], ["--single-transaction"], ["--jobs=3"]], ids=str)
def test_dump_brings_back_streams_whose_groups_have_to_be_reset(cluster, database, session, new_user, options):
    owner, reader = new_user(), new_user()
    owner.execute(BANK)
    create_stream(owner, "account", "transfer", resume_window="5 min")
    owner.execute(f"GRANT SELECT ON trickle_streams.s TO {reader.value('SELECT current_user')}")
    owner.execute("SELECT trickle.create_transformation('t', 's', 'count_transfers(jsonb)')")
    old = Group.create(owner, tables=["account"])
    owner.execute("ALTER TABLE transfer RENAME TO payment")
    until(lambda: "public.payment" in owner.value("SELECT definition -> 'tables' FROM trickle_streams.s"))
    path = cluster.folder / f"{database.name}.dump"
    cluster.run("pg_dump", f"--dbname={database.dsn}", "--format=custom", f"--file={path}")

    with cluster.scratch_database(extension=False) as target:
        assert cluster.run("pg_restore", f"--dbname={target.dsn}", *options, path).stderr == ""
        restored = target.connect()
        assert shown_of_stream(restored, "status") == "RESTORED"
        group = Group(restored)
        assert group.lease() > old.token
        with raises("TK042", "restored"):
            group.read()
        assert restored.rows("SELECT DISTINCT state FROM trickle.subscriptions") == [("RESEED_REQUIRED",)]
        group.reset("SNAPSHOT")
        restored.execute("INSERT INTO payment VALUES (1); DELETE FROM account WHERE id = 1")
        assert brief(group.follow("account"))[-2:] == ["SNAPSHOT_END.", "DELETE 1."]
        for query in (
            "SELECT tables::text, resume_window, owner FROM trickle.streams",
            "SELECT relacl::text FROM pg_class WHERE relname = 's'",
        ):
            assert restored.rows(query) == session.rows(query)
        restored.execute("SELECT trickle.reset_group('s', 't', 'EARLIEST', 't')")
        until(lambda: restored.value("SELECT queued_transactions = 0 FROM trickle.transformations"))


@pytest.mark.parametrize("reader", ["stream", "stream table"])
def test_dump_keeps_a_sources_method_of_capture(cluster, database, session, reader):
    session.execute(BANK)
    if reader == "stream":
        create_stream(session, "account", "transfer")
    else:
        session.create_stream_table("joined", "SELECT * FROM account, transfer")
    set_capture(session, "WAL", "account")
    session.execute("ALTER TABLE transfer REPLICA IDENTITY FULL")
    path = cluster.folder / f"{database.name}.dump"
    with cluster.scratch_database(extension=False) as first, cluster.scratch_database(extension=False) as second:
        # The first copy is dumped before anything has used it.
        for origin, target in ((database, first), (first, second)):
            cluster.run("pg_dump", f"--dbname={origin.dsn}", "--format=custom", f"--file={path}")
            cluster.run("pg_restore", f"--dbname={target.dsn}", "--jobs=2", path)
        restored = second.connect()
        if reader == "stream":
            Group.create(restored)
        else:
            until(lambda: restored.refresh("joined"))
        methods = "SELECT source::text, capture FROM trickle.sources ORDER BY 1"
        until(lambda: restored.rows(methods) == [("account", "WAL"), ("transfer", "TRIGGER")])


@pytest.mark.slow
@pytest.mark.parametrize("partitions", [None, 4])
def test_example_workers_share_a_group_and_take_over_from_one_that_is_killed(database, session, tmp_path, partitions):
    session.execute("CREATE TABLE outbox (id serial PRIMARY KEY, payload text)")
    create_stream(session, "outbox")
    group, output = Group.create(session, holder=None, partitions=partitions), tmp_path / "changes"

    @contextmanager
    def running():
        with open(output, "a") as lines:
            process = subprocess.Popen(
                [sys.executable, ROOT / "examples/consumer.py", database.dsn, "s", "g"], stdout=lines
            )
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def await_consumer():
        until(lambda: not group.call("wait_for_stream", "0"))

    with running() as first:
        until(lambda: group.shown("lease_holder"))
        with running():
            until(
                lambda: not partitions
                or session.value("SELECT count(DISTINCT lease_holder) = 2 FROM trickle.group_partitions")
            )
            session.execute(
                "INSERT INTO outbox SELECT generate_series(1, 2500); INSERT INTO outbox VALUES (0, 'poison')"
            )
            await_consumer()
            first.kill()
            session.execute("INSERT INTO outbox SELECT generate_series(2501, 2520)")
            await_consumer()
    assert sorted(json.loads(line)["key"]["id"] for line in output.read_text().splitlines()) == [*range(1, 2521)]
    assert session.rows("SELECT error FROM trickle.quarantine") == [("the payload is poison",)]
