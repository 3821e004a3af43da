"""A rebuild or a reseed copies only the tables concerned, while the others go on."""

import random

import pytest

from support.checks import StreamTable
from support.destinations import ALL_KINDS, KINDS, running
from support.kills import kill_everything
from support.streams import Group, create_stream, frozen
from support.syncs import Sync, prepare
from support.waiting import Pending, WaitPoint, until

TAG = """CREATE TABLE tag (id int PRIMARY KEY, name text, weight int);
    INSERT INTO tag SELECT n, 'a', n FROM generate_series(1, 20) n"""
# A copy of its table would remove it.
WITNESS = {"id": 999, "kind": 0, "amount": 0, "note": None}
WITH_WITNESS = "TABLE item UNION ALL SELECT 999, 0, 0, NULL"
HALVES = {"tag": "SELECT id, weight / 2 AS half"}
CAUSES = ["a dropped column", "new values", "a transform", "a new table"]


@pytest.fixture(
    scope="module",
    params=[pytest.param(kind, marks=[pytest.mark.slow] if kind == "opensearch" else []) for kind in KINDS],
)
def server(request):
    with running(request.param) as destination:
        yield destination


@pytest.fixture
def destination(server, session):
    return prepare(session, server)


def only(*kinds):
    marks = {"opensearch": [pytest.mark.slow]}
    wanted = [pytest.param(kind, marks=marks.get(kind, [])) for kind in kinds if kind in ALL_KINDS]
    return pytest.mark.parametrize("server", wanted, indirect=True)


copies = only("postgres", "redis", "opensearch")


def start(session, destination, **options):
    session.execute(TAG)
    create_stream(session, "item", "tag", name="both")
    sync = Sync(session, destination).create("both", **options)
    sync.catch_up()
    if destination.is_keyed:
        destination.put("item", WITNESS)
    return sync


def cause_rebuild(session, sync, cause):
    """Returns the query and the name of the target concerned."""
    if cause == "a transform":
        sync.rebuild(transform=HALVES)
        return HALVES["tag"] + " FROM tag", "tag"
    if cause == "a new table":
        session.execute("CREATE TABLE more AS SELECT 1 AS id; ALTER TABLE more ADD PRIMARY KEY (id)")
        session.execute("SELECT trickle.alter_stream('both', '{item, tag, more}')")
        return "TABLE more", "more"
    session.execute(
        "ALTER TABLE tag " + ("DROP name" if cause == "a dropped column" else "ALTER weight TYPE int USING -weight")
    )
    return "TABLE tag", "tag"


def add_item(session, sync, key):
    session.execute("INSERT INTO item VALUES (%s)", (key,))
    until(lambda: frozen({"id": key, "kind": 0, "amount": 1, "note": None}) in sync.contents())


@copies
@pytest.mark.parametrize("cause", CAUSES)
def test_other_tables_go_on_and_are_not_copied(database, session, destination, cause):
    sync = start(session, destination, on_schema_change="rebuild")
    with WaitPoint(database, "sync_verifying") as stop:
        query, target = cause_rebuild(session, sync, cause)
        until(stop.stopped)
        session.execute("DELETE FROM tag WHERE id = 1")
        add_item(session, sync, 100)
        assert sync.shown("status") == ("ACTIVE" if cause == "a transform" else "REBUILDING")
    sync.catch_up(query, target)
    add_item(session, sync, 101)
    sync.catch_up(WITH_WITNESS)
    assert sync.reseeds()[0] == 1

    # A rebuild that nothing singles a table out for copies them all.
    sync.rebuild()
    sync.catch_up()
    assert sync.reconcile() == []


@only("nats")
@pytest.mark.parametrize("cause", CAUSES)
def test_log_gets_a_snapshot_of_only_that_table(session, destination, cause):
    sync = start(session, destination, on_schema_change="rebuild")
    before = len(destination.messages("out"))
    query, target = cause_rebuild(session, sync, cause)
    session.execute("INSERT INTO item VALUES (100)")
    sync.catch_up(query, target)
    sync.catch_up()
    assert sum("item" in message["subject"] for message in destination.messages("out")[before:]) == 1


MANY_TAGS = "INSERT INTO tag SELECT n, 'a', n FROM generate_series(100, 9000) n"


@only("nats", "webhook", "kafka")
def test_logs_other_tables_go_on_while_one_is_copied(database, session, destination):
    sync = start(session, destination)
    session.execute(MANY_TAGS)
    sync.catch_up("TABLE tag", "tag")
    with WaitPoint(database, "backfill_copied") as stop:
        query, target = cause_rebuild(session, sync, "a transform")
        until(stop.stopped, 10)
        session.execute("UPDATE tag SET id = -id WHERE id > 8990; INSERT INTO item VALUES (100)")
        stop.let_one_pass()
        stop.let_one_pass()
        sync.wait_for("is_in_snapshot")
        until(lambda: sync.contents() == sync.expected("TABLE item"))
        assert sync.contents(target).total() < sync.expected(query).total()
    sync.catch_up(query, target)
    if destination.kind == "kafka":
        sources = [each["value"]["source"] for each in destination.messages(target) if each["value"]]
        assert [source["snapshot"] for source in sources].count("last") <= 1


@only("nats")
def test_relay_does_not_skip_a_log_past_the_snapshot_that_it_is_being_given(database, session, destination):
    sync = start(session, destination)
    Group.create(session, name="quiet", stream="both", holder=None)
    skipped = "SELECT max(skipped_through) FROM trickle_relay.hold"
    before = session.value("SELECT head FROM trickle_relay.progress WHERE stream = 'trickle_streams.both'::regclass")
    with WaitPoint(database, "snapshot_taken") as stop:
        options = '{"transform": {"tag": "SELECT id WHERE id > 10"}}'
        rebuild = Pending(database.connect(), f"SELECT trickle.rebuild_sync('out', '{options}')")
        until(stop.stopped)
        # It has been round the groups, and has found nothing at the snapshot's position.
        until(lambda: session.value(skipped) > before)
    rebuild.finish()
    sync.catch_up("SELECT id FROM tag WHERE id > 10", "tag", 10)


@only("nats", "webhook", "kafka")
def test_logs_backfill_goes_on_after_a_crash(new_cluster, server):
    cluster = new_cluster()
    database = cluster.create_database()
    session = database.connect()
    sync = start(session, prepare(session, server))
    session.execute(MANY_TAGS)
    with WaitPoint(database, "backfill_copied") as stop:
        query, target = cause_rebuild(session, sync, "a transform")
        until(stop.stopped)
        stop.let_one_pass()
        kill_everything(cluster, None)
    sync.session = database.connect()
    sync.session.execute("UPDATE tag SET id = -id WHERE id > 8990")
    sync.catch_up(query, target)
    sync.catch_up()


def start_keyed_by_weight(session, destination, **options):
    session.execute(f"{TAG}; {MANY_TAGS}; ALTER TABLE tag ADD UNIQUE (weight), ALTER weight SET NOT NULL")
    create_stream(session, "item", "tag", name="both")
    sync = Sync(session, destination).create("both", key={"tag": ["weight"]}, on_schema_change="evolve", **options)
    sync.catch_up()
    return sync


@only("nats", "redis")
def test_backfill_goes_by_the_key_that_the_sync_reads(database, session, destination):
    """By the primary key, a row could move to where the backfill has been in a change that the sync leaves out."""
    sync = start_keyed_by_weight(session, destination, columns={"tag": ["name"]})
    with WaitPoint(database, "backfill_copied") as stop:
        if destination.is_keyed:
            session.execute("ALTER TABLE tag RENAME name TO label")
        else:
            sync.rebuild(columns={"tag": ["weight"]})
        until(stop.stopped)
        session.execute("UPDATE tag SET id = -id WHERE id > 8990; UPDATE tag SET weight = -weight WHERE id > 8980")
    sync.catch_up(f"SELECT weight{', label' * destination.is_keyed} FROM tag", "tag", 10)


without_primary_key = pytest.mark.parametrize(
    "key",
    [
        "a stream table's",
        "partitioned",
        "a, b",
        "a NULLS FIRST, b NULLS FIRST",
        "a DESC, b DESC NULLS LAST",
        "b DESC, a",
    ],
)


def start_without_primary_key(session, destination, key):
    """Each piece ends at another mix of nulls and values."""
    rows = """SELECT nullif(a, 0) AS a, nullif(b, 0)::text AS b, 1 AS v
        FROM generate_series(0, 2) a, generate_series(0, 4499) b
        UNION ALL SELECT a, NULL, 1 FROM generate_series(3, 4502) a"""
    if key == "a stream table's":
        session.execute(f"CREATE TABLE raw AS {rows}")
        StreamTable(session, "tag", "SELECT a, b, max(v) AS v FROM raw GROUP BY a, b")
    elif key == "partitioned":
        session.execute(
            f"""CREATE TABLE tag (a int, b text, v int, UNIQUE NULLS NOT DISTINCT (a, b)) PARTITION BY LIST (a);
            CREATE TABLE ones PARTITION OF tag FOR VALUES IN (1);
            CREATE TABLE others PARTITION OF tag DEFAULT PARTITION BY HASH (b);
            CREATE TABLE rest PARTITION OF others FOR VALUES WITH (MODULUS 1, REMAINDER 0); INSERT INTO tag {rows}"""
        )
    else:
        session.execute(f"CREATE TABLE tag AS {rows}; CREATE UNIQUE INDEX ON tag ({key}) NULLS NOT DISTINCT")
    create_stream(session, "item", "tag", name="both")
    sync = Sync(session, destination).create("both", key={"tag": ["a", "b"]}, on_schema_change="evolve")
    sync.catch_up("TABLE tag", "tag")
    return sync


@only("postgres")
@without_primary_key
def test_table_with_no_primary_key_is_backfilled(session, destination, key):
    sync = start_without_primary_key(session, destination, key)
    if key == "a stream table's":
        StreamTable(session, "twin", "SELECT DISTINCT a, b FROM raw")
        session.execute("SELECT trickle.alter_stream('both', '{item, tag, twin}')")
        sync.catch_up("TABLE twin", "twin")
    else:
        session.execute("ALTER TABLE tag ADD rank int DEFAULT 7")
    sync.catch_up("TABLE tag", "tag")
    assert sync.reseeds()[0] == 0


@only("nats")
@without_primary_key
def test_log_goes_on_while_a_table_with_no_primary_key_is_copied(database, session, destination, key):
    sync = start_without_primary_key(session, destination, key)
    before = len(destination.messages("out"))
    with WaitPoint(database, "backfill_copied") as stop:
        sync.rebuild(columns={"tag": ["a", "b"]})
        until(stop.stopped, 10)
        session.execute("INSERT INTO item VALUES (100)")
        stop.let_one_pass()
        stop.let_one_pass()
        until(lambda: sync.contents() == sync.expected("TABLE item"))
        assert sync.contents("tag").total() < 18000
    sync.catch_up("SELECT a, b FROM tag", "tag")
    # With the TRUNCATE and the item, each row has come once.
    assert len(destination.messages("out")) - before == 18002


@only("nats", "redis")
@pytest.mark.parametrize("rest", ["pkey", "pkey, ADD PRIMARY KEY (id) DEFERRABLE", "weight_key, ADD UNIQUE (weight)"])
def test_table_that_loses_a_key_during_a_backfill_is_copied_whole(database, session, destination, rest):
    sync = start_keyed_by_weight(session, destination)
    with WaitPoint(database, "backfill_copied") as stop:
        if destination.is_keyed:
            session.execute("ALTER TABLE tag ADD rank int DEFAULT 7")
        else:
            sync.rebuild(columns={"tag": ["id"]})
        until(stop.stopped)
        change = Pending(database.connect(), f"ALTER TABLE tag DROP CONSTRAINT tag_{rest}")
        change.wait_until_blocked(session)
    change.finish()
    sync.catch_up("TABLE tag" if destination.is_keyed else "SELECT id, weight FROM tag", "tag", 10)
    sync.wait_for("NOT is_in_snapshot")


@only("nats")
def test_log_that_is_lost_before_its_rebuild_gets_every_table(session, destination):
    sync = start(session, destination)
    sync.pause()
    destination.wipe()
    sync.rebuild(transform=HALVES)
    sync.alter("ACTIVE")
    sync.catch_up()


@only("postgres", "opensearch")
def test_target_that_is_lost_is_copied_alone(session, destination):
    sync = start(session, destination)
    if destination.kind == "postgres":
        destination.session.execute("DROP TABLE tag")
    else:
        destination.call("DELETE", f"/tag-trickle-{sync.shown('generation')}")
    sync.wait_for("rebuild_status IS NULL AND generation > " + str(sync.shown("generation")))
    sync.catch_up("TABLE tag", "tag")
    sync.catch_up(WITH_WITNESS)


@copies
@pytest.mark.parametrize("point", ["sync_level", "sync_swapped"])
def test_no_change_is_lost_when_the_worker_is_killed_in_the_swap(database, session, destination, point):
    sync = start(session, destination)
    with WaitPoint(database, point) as stop:
        sync.rebuild(transform=HALVES)
        (worker,) = until(stop.stopped)
        session.execute("INSERT INTO item VALUES (100); DELETE FROM tag WHERE id = 1")
        session.execute("SELECT pg_terminate_backend(%s, 10000)", (worker,))
    sync.catch_up(HALVES["tag"] + " FROM tag", "tag")
    sync.catch_up(WITH_WITNESS)


@copies
def test_changes_that_the_live_generation_is_behind_with_are_written_before_the_swap(database, session, destination):
    sync = start(session, destination, max_rows=1)
    with WaitPoint(database, "sync_verifying") as stop:
        sync.rebuild(transform=HALVES)
        until(stop.stopped)
        for key in range(100, 300):
            session.execute("INSERT INTO item VALUES (%s)", (key,))
    sync.catch_up(WITH_WITNESS)


@copies
def test_table_whose_rows_change_unseen_during_a_rebuild_joins_it(database, session, destination):
    sync = start(session, destination)
    with WaitPoint(database, "sync_verifying") as stop:
        sync.rebuild(transform=HALVES)
        until(stop.stopped)
        session.execute("ALTER TABLE item ALTER kind TYPE int USING kind + 5")
        sync.wait_for_status("REBUILDING")
    sync.catch_up()
    sync.catch_up(HALVES["tag"] + " FROM tag", "tag")


@only("postgres")
@pytest.mark.parametrize("on_error", ["pause", "quarantine"])
def test_table_that_refers_to_one_that_stands_still_joins_the_rebuild(database, session, destination, on_error):
    session.execute("CREATE TABLE note (id int PRIMARY KEY, tag int)")
    sync = start(session, destination, on_schema_change="rebuild", on_error=on_error)
    session.execute("SELECT trickle.alter_stream('both', '{item, tag, note}')")
    sync.wait_for("rebuild_status IS NULL AND generation > " + str(sync.shown("generation")))
    destination.session.execute("ALTER TABLE note ADD FOREIGN KEY (tag) REFERENCES tag")
    with WaitPoint(database, "sync_verifying") as stop:
        session.execute("ALTER TABLE tag DROP name")
        until(stop.stopped)
        session.execute("INSERT INTO tag VALUES (50); INSERT INTO note VALUES (1, 50)")
        add_item(session, sync, 100)
    sync.catch_up("TABLE note", "note")
    sync.catch_up(WITH_WITNESS)
    assert sync.quarantined() == []


@only("postgres")
def test_table_of_the_users_own_may_be_migrated_before_the_sync_is_resumed(session, destination):
    destination.session.execute(TAG.split(";")[0])
    sync = start(session, destination)
    for side in (session, destination.session):
        side.execute("ALTER TABLE tag DROP name")
    sync.wait_for("status <> 'ACTIVE' AND reason ~ 'mapping'")
    sync.alter("ACTIVE")
    sync.catch_up("TABLE tag", "tag")
    sync.catch_up(WITH_WITNESS)


@only("postgres")
def test_quarantine_of_the_other_tables_stays(session, destination):
    sync = start(session, destination, on_error="quarantine")
    destination.session.execute("ALTER TABLE item ADD CONSTRAINT small CHECK (id <> 100)")
    session.execute("INSERT INTO item VALUES (100)")
    ((change,),) = until(sync.quarantined)
    sync.rebuild(transform=HALVES)
    sync.catch_up(HALVES["tag"] + " FROM tag", "tag")
    destination.session.execute("ALTER TABLE item DROP CONSTRAINT small")
    sync.resolve(change, "REPLAY")
    sync.catch_up(WITH_WITNESS)


@only("postgres")
def test_rebuild_gets_past_poison_of_its_table_and_waits_for_that_of_another(database, session, destination):
    sync = start(session, destination, transform={"tag": "SELECT id, 100 / weight AS share"})
    session.execute("UPDATE tag SET weight = 0 WHERE id = 1")
    sync.wait_for_status("PAUSED")
    sync.rebuild(transform=HALVES)
    sync.catch_up(HALVES["tag"] + " FROM tag", "tag")

    destination.session.execute("ALTER TABLE item ADD CONSTRAINT small CHECK (id <> 100)")
    with WaitPoint(database, "sync_verifying") as stop:
        sync.rebuild(transform=None)
        until(stop.stopped)
        session.execute("INSERT INTO item VALUES (100)")
        sync.wait_for_status("PAUSED")
    sync.wait_for("rebuild_reason ~ 'other tables'")
    destination.session.execute("ALTER TABLE item DROP CONSTRAINT small")
    sync.alter("ACTIVE")
    sync.catch_up("TABLE tag", "tag")
    sync.catch_up(WITH_WITNESS)


@only(*ALL_KINDS)
@pytest.mark.parametrize("seed", [1, 2])
def test_random_migrations_under_writes_leave_every_table_right(session, destination, seed):
    chance = random.Random(seed)
    sync = start(session, destination, on_schema_change="rebuild", max_rows=3)
    if destination.is_keyed:
        destination.remove("item", 999)
    for step in range(120):
        table, column = chance.choice([("item", "kind"), ("tag", "weight")])
        key = chance.randrange(30)
        statements = {
            f"INSERT INTO {table} (id) VALUES ({key}) ON CONFLICT (id) DO UPDATE SET {column} = {step}": 20,
            f"DELETE FROM {table} WHERE id = {key}": 8,
            f"ALTER TABLE {table} ALTER {column} TYPE int USING {column} + 1": 1,
            f"ALTER TABLE {table} ADD c{step} int DEFAULT {step}": destination.is_keyed,
            "SELECT pg_sleep(0.05)": 6,
        }
        session.execute(chance.choices(list(statements), list(statements.values()))[0])
    sync.catch_up()
    sync.catch_up("TABLE tag", "tag")


def start_shop(session, destination, action, **options):
    """Lines refer to baskets, and those to customers, on both sides."""
    keys = f"""ALTER TABLE basket ADD FOREIGN KEY (customer) REFERENCES customer {action};
        ALTER TABLE line ADD FOREIGN KEY (basket) REFERENCES basket {action}"""
    session.execute(
        """CREATE TABLE customer (id int PRIMARY KEY); CREATE TABLE line (id int PRIMARY KEY, basket int);
        CREATE TABLE basket (id int PRIMARY KEY, customer int, note text, total int);
        INSERT INTO customer VALUES (1), (2); INSERT INTO basket VALUES (1, 1, 'a', 5), (2, 2, 'b', 6);
        INSERT INTO line VALUES (1, 1), (2, 2)"""
    )
    session.execute(keys)
    create_stream(session, "item", "customer", "basket", "line", name="shop")
    sync = Sync(session, destination).create("shop", on_schema_change="rebuild", **options)
    sync.catch_up()
    destination.session.execute(keys)
    return sync


def check_shop(sync):
    for table in ("item", "customer", "basket", "line"):
        sync.catch_up(f"TABLE {table}", table, 10)


@only("postgres")
def test_action_does_not_reach_through_a_table_that_stands_still(database, session, destination):
    sync = start_shop(session, destination, "ON DELETE CASCADE")
    destination.put("item", WITNESS)
    with WaitPoint(database, "sync_verifying") as stop:
        session.execute("ALTER TABLE basket DROP note")
        until(stop.stopped)
        session.execute("UPDATE basket SET customer = 2; DELETE FROM customer WHERE id = 1")
        add_item(session, sync, 100)
    sync.catch_up("TABLE line", "line", 10)
    sync.catch_up(WITH_WITNESS)
    destination.remove("item", 999)
    check_shop(sync)


@only("postgres")
def test_swap_sets_off_no_action_on_a_table_that_keeps_its_rows(session, destination):
    sync = start_shop(session, destination, "ON DELETE CASCADE")
    sync.rebuild(transform={"basket": "SELECT id, customer, note, total WHERE total > 5"})
    sync.wait_for("coalesce(rebuild_status, 'PAUSED') = 'PAUSED'")
    assert sync.contents("line") == sync.expected("TABLE line")
    sync.rebuild(transform=None)
    check_shop(sync)


@only("postgres")
@pytest.mark.parametrize("action", ["", "DEFERRABLE", "ON DELETE CASCADE"])
@pytest.mark.parametrize("point", ["sync_verifying", "sync_claiming"])
def test_truncate_of_a_table_that_one_which_stands_still_refers_to(database, session, destination, action, point):
    sync = start_shop(session, destination, action)
    with WaitPoint(database, "sync_verifying") as verifying:
        session.execute("ALTER TABLE basket DROP note")
        until(verifying.stopped)
        add_item(session, sync, 100)
        truncate = "TRUNCATE customer CASCADE; INSERT INTO customer VALUES (2); INSERT INTO basket VALUES (2, 2)"
        if point == "sync_verifying":
            session.execute(truncate)
            sync.wait_for("queued_transactions = 0 OR reason !~ 'others go on' OR last_error IS NOT NULL")
        else:
            # The task that swaps has taken over the live generation.
            with WaitPoint(database, point) as claiming:
                verifying.holder.close()
                until(claiming.stopped)
                session.execute(truncate)
                sync.wait_for("queued_transactions > 0")
    check_shop(sync)


@only("postgres")
@pytest.mark.parametrize("action", ["", "ON DELETE CASCADE"])
@pytest.mark.parametrize("change", ["total TYPE text", "id TYPE bigint"])
def test_column_of_a_table_that_others_refer_to_gets_another_type(session, destination, action, change):
    sync = start_shop(session, destination, action)
    session.execute(f"ALTER TABLE basket ALTER {change}")
    session.execute("INSERT INTO basket VALUES (3, 1)")
    sync.catch_up("TABLE basket", "basket", 10)
    check_shop(sync)


@copies
def test_replay_is_refused_while_its_table_stands_still(database, session, destination):
    sync = start(session, destination, on_error="quarantine", max_document_size="1kB")
    session.execute("INSERT INTO tag VALUES (50, repeat('x', 2000), 1)")
    ((change,),) = until(sync.quarantined)
    sync.alter(max_document_size="1MB")
    with WaitPoint(database, "sync_verifying") as stop:
        cause_rebuild(session, sync, "new values")
        until(stop.stopped)
        sync.resolve(change, "REPLAY")
        add_item(session, sync, 100)
        until(lambda: sync.quarantined("error ~ 'stands still'") == [(True,)], 10)
    sync.catch_up("TABLE tag", "tag")
    assert sync.quarantined() == []


@only("postgres")
def test_table_that_takes_the_place_of_a_lost_target_keeps_its_rows(database, session, destination):
    sync = start(session, destination)
    with WaitPoint(database, "sync_verifying") as stop:
        destination.session.execute("DROP TABLE tag")
        until(stop.stopped)
        add_item(session, sync, 100)
        destination.session.execute(TAG.split(";")[0] + "; INSERT INTO tag VALUES (77)")
    sync.wait_for("rebuild_status IS DISTINCT FROM 'ACTIVE'")
    assert destination.session.rows("SELECT id FROM tag") == [(77,)]
    sync.wait_for_refusal()
    add_item(session, sync, 101)
    destination.remove("tag", 77)
    sync.catch_up("TABLE tag", "tag")
    sync.catch_up(WITH_WITNESS)


@only("nats")
def test_no_batch_takes_a_log_past_the_snapshot_of_an_uncommitted_rebuild(database, session, destination):
    sync = start(session, destination)
    writer = database.connect()
    head = "SELECT head_position FROM trickle.streams WHERE stream = 'both'"
    with session.transaction():
        with WaitPoint(database, "sync_collecting") as stop:
            writer.execute("INSERT INTO item VALUES (100)")
            until(stop.stopped)
            sync.rebuild(transform={"tag": "SELECT id WHERE id > 10"})
            snapshot = writer.value(head)
            writer.execute("INSERT INTO item VALUES (101)")
            until(lambda: writer.value(head) > snapshot)
        is_waited_for = "SELECT bool_or(%s = ANY (pg_blocking_pids(pid))) FROM pg_stat_activity"
        until(lambda: writer.value(is_waited_for, (session.info.backend_pid,)))
    sync.catch_up("SELECT id FROM tag WHERE id > 10", "tag", 10)
    sync.catch_up()
    assert sync.reseeds()[0] == 1
