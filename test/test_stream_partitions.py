"""Groups and transformations whose changes are shared among partitions."""

from collections import defaultdict
from random import Random

import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import ITEMS, raises, set_capture
from support.streams import Group, brief, create_stream, hold_shares
from support.waiting import WaitPoint, impatient, stopped_at, until

OUTBOX = "CREATE TABLE outbox (id serial PRIMARY KEY, order_id int, body text)"
BY_ORDER = {"partitions": 8, "partition_by": {"outbox": ["order_id"]}}


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster(LOGICAL, results / "stream_partitions.log") as cluster:
        yield cluster


@pytest.fixture
def outbox(session):
    session.execute(OUTBOX)
    create_stream(session, "outbox")
    Group.create(session, holder=None, **BY_ORDER)


def post(session, orders):
    session.execute("INSERT INTO outbox (order_id) SELECT unnest(%s::int[])", (list(orders),))


def orders_of(rows):
    return {row.new["order_id"] for row in rows}


def share_sizes(session):
    return dict(session.rows("SELECT lease_holder, count(*) FROM trickle.group_partitions GROUP BY 1"))


def test_holders_get_each_change_once_and_each_key_in_order(session, outbox, method):
    set_capture(session, method, "outbox")
    whole = Group.create(session, name="whole")
    holders = hold_shares(session, "abc")
    for _ in range(3):
        post(session, range(40))
    for order in range(40):
        post(session, [order])
    expected, shares = whole.take(), [holder.take(7) for holder in holders]
    assert sorted(share_sizes(session).values()) == [2, 3, 3]
    assert sum(len(orders_of(rows)) for rows in shares) == 40
    for rows in shares:
        own = [row for row in expected if row.new["order_id"] in orders_of(rows)]
        assert own and [row._replace(is_last=0) for row in rows] == [row._replace(is_last=0) for row in own]
    until(lambda: holders[0].shown("queued_transactions") == 0)


def test_shares_move_as_holders_come_and_go(session, outbox):
    a, b = Group(session), Group(session)
    first = a.lease("a")
    assert a.lease("a") == first and share_sizes(session) == {"a": 8}
    # It has nothing in hand, so the newcomer need not wait for it.
    assert b.lease("b") > first and share_sizes(session) == {"a": 4, "b": 4}
    for call in (a.read, lambda: a.ack(1), lambda: a.call("reject_change", first, "x", "y")):
        with raises("TK040"):
            call()
    second = a.lease("a")
    b.call("release_lease", b.token)
    assert a.lease("a") > second and share_sizes(session) == {"a": 8}
    b.lease("b", "1ms")
    until(lambda: a.lease("a") and share_sizes(session) == {"a": 8})
    assert [Group(session).lease(f"h{n}") is not None for n in range(9)] == [True] * 7 + [False] * 2


def test_share_that_is_being_worked_on_moves_only_when_its_holder_calls(session, outbox):
    a, b = Group(session), Group(session)
    a.lease("a")
    post(session, range(40))
    rows = a.read()
    assert b.lease("b") is None
    a.ack(rows[-1].stream_position)
    post(session, range(40))
    unacknowledged = a.read()
    a.lease("a")
    b.lease("b")
    # Under the new token that would pass what it has not been given.
    for call in (lambda: b.ack(unacknowledged[-1].stream_position), lambda: b.read(after=unacknowledged[-1])):
        with raises("TK046", "has not been read"):
            call()
    assert sorted(row.change_id for row in a.take() + b.take()) == sorted(row.change_id for row in unacknowledged)


def test_share_that_is_being_taken_gives_its_old_holder_nothing(database, session, outbox):
    (a,) = hold_shares(session, "a")
    post(session, range(40))
    with stopped_at(database, "share_acquired", "SELECT trickle.acquire_lease('s', 'g', 'b')"):
        with raises("TK040"):
            a.read()
    assert share_sizes(session) == {"a": 4, "b": 4}


def test_slow_holder_holds_up_no_other(database, session, other, outbox):
    slow, quick = hold_shares(session, "ab")
    slow.session, quick.session = other, impatient(database)
    post(session, range(40))
    with other.transaction(force_rollback=True):
        own = slow.take()
        for _ in range(3):
            quick.lease("b")
            assert len(quick.take()) == 40 - len(own)
            post(session, range(40))
    quick.take()
    assert not quick.call("wait_for_stream", "0", quick.token) and quick.call("wait_for_stream", "0")
    # Its successor gets only what it has left.
    slow.call("release_lease", slow.token)
    quick.lease("b")
    rest = quick.take()
    assert orders_of(rest) == orders_of(own) and len(rest) == 4 * len(own)


def test_row_that_changes_partition_leaves_the_one_and_enters_the_other(session, outbox):
    a, b = hold_shares(session, "ab")
    post(session, range(40))
    (stays, *_), (old, *_) = sorted(orders_of(a.take())), sorted(orders_of(b.take()))
    session.execute("UPDATE outbox SET order_id = %s WHERE order_id = %s", (stays, old))
    (entered,), (left,) = a.read(), b.read()
    assert (entered.op, entered.new["order_id"], left.op, left.old["order_id"]) == ("INSERT", stays, "DELETE", old)
    assert entered.change_id != left.change_id
    b.call("release_lease", b.token)
    a.lease("a")
    assert brief(a.take()) == [f"UPDATE {old + 1}."]


def test_truncate_and_markers_reach_every_holder(session):
    session.execute(ITEMS)
    create_stream(session, "item")
    group = Group.create(session, "SNAPSHOT", holder=None, partitions=4)
    holders = hold_shares(session, "ab")
    session.execute("TRUNCATE item")
    session.execute("ALTER TABLE item ADD extra int")
    session.execute("INSERT INTO item SELECT generate_series(1, 20)")
    ids = []
    for holder in holders:
        assert group.shown("is_in_snapshot")
        rows = holder.take()
        assert [row.op for row in rows if not row.key] == ["SNAPSHOT_BEGIN", "SNAPSHOT_END", "TRUNCATE", "SCHEMA"]
        ids += [row.key["id"] for row in rows if row.key]
        with raises("TK043"):
            holder.read()
    assert sorted(ids) == list(range(1, 10)) and not group.shown("is_in_snapshot")
    group.alter("ACTIVE")
    assert sum(len(holder.take()) for holder in holders) == 20


def test_tables_share_a_partition_by_equal_values_of_other_types(session):
    session.execute(
        "CREATE TABLE a (k int PRIMARY KEY); CREATE TABLE b (k numeric, secret int); CREATE TABLE c (k text)"
    )
    create_stream(session, "a", "b", "c")
    by = {"b": ["k"], "c": ["k"]}
    Group.create(session, holder=None, partitions=4, partition_by=by, columns={"b": ["secret"]})
    holders = hold_shares(session, "abcd")
    session.execute("INSERT INTO a SELECT generate_series(1, 30); INSERT INTO b SELECT k * 1.00, k FROM a")
    session.execute("INSERT INTO c SELECT k FROM a")
    for holder in holders:
        values = defaultdict(set)
        for row in holder.take():
            (value,) = row.new.values()
            values[row.relation].add(int(value))
        assert values["public.a"] == values["public.b"] == values["public.c"]


def test_quiet_partitions_hold_nothing_back(session):
    session.execute(OUTBOX)
    create_stream(session, "outbox", resume_window="0")
    Group.create(session, holder=None, **BY_ORDER)
    holders = hold_shares(session, "abc")
    post(session, [7])
    assert sum(len(holder.take()) for holder in holders) == 1
    until(lambda: session.value("SELECT retained_after_position = head_position FROM trickle.streams"))


def test_partitions_change_only_while_they_are_level(session, outbox):
    a, b = hold_shares(session, "ab")
    post(session, range(40))
    a.take()
    with raises("55000", "ahead"):
        a.alter(partitions=3)
    b.take()
    post(session, range(40))
    a.alter(partitions=3)
    with raises("TK040"):
        a.read()
    assert sum(len(holder.read()) for holder in hold_shares(session, "abc")) == 40
    a.alter(partitions=None, partition_by=None)
    a.lease("a")
    assert len(a.take()) == 40 and b.lease("b") is None


@pytest.mark.parametrize(
    "options, sqlstate",
    [
        *[({"partitions": count}, "22023") for count in (0, -1, 257, 1.5, "many", [2])],
        ({"partition_by": {"outbox": ["id"]}}, "22023"),
        ({"partitions": 2, "partition_by": {"outbox": []}}, "22023"),
        ({"partitions": 2, "partition_by": ["id"]}, "22023"),
        ({"partitions": 2, "partition_by": {"outbox": ["none"]}}, "42703"),
        ({"partitions": 2, "partition_by": {"none": ["id"]}}, "42P01"),
    ],
    ids=str,
)
def test_bad_options_are_refused(session, outbox, options, sqlstate):
    with raises(sqlstate):
        Group.create(session, name="bad", **options)


@pytest.mark.parametrize("seed", range(4))
def test_random_holders_skip_nothing_and_repeat_nothing_that_was_acknowledged(session, seed):
    dice = Random(seed)
    session.execute(ITEMS)
    create_stream(session, "item", resume_window="0")
    Group.create(session, "SNAPSHOT", holder=None, partitions=dice.choice([2, 5, 70]))
    holders, copy = {name: Group(session) for name in "abcd"}, {}

    def work(name, max_rows):
        holder = holders[name]
        rows = holder.read(max_rows) if holder.lease(name) else []
        while rows and not rows[-1].is_last:
            rows += holder.read(max_rows, rows[-1])
        if rows and dice.random() < 0.8:
            holder.ack(rows[-1].stream_position)
            for row in rows:
                assert row.old is None or copy.pop(row.old["id"]) == row.old
                assert row.new is None or copy.setdefault(row.new["id"], row.new) is row.new

    writes = [
        "INSERT INTO item SELECT n FROM generate_series({0}, {0} + 3) n ON CONFLICT DO NOTHING",
        "UPDATE item SET amount = amount + 1 WHERE id % 5 = {0} % 5",
        "UPDATE item SET id = {0} WHERE id = (SELECT min(id) FROM item) AND {0} NOT IN (SELECT id FROM item)",
        "DELETE FROM item WHERE id = {0}",
    ]
    for _ in range(150):
        session.execute(dice.choice(writes).format(dice.randrange(30)))
        name = dice.choice("abcd")
        if dice.random() < 0.2 and holders[name].token:
            holders[name].call("release_lease", holders[name].token)
        elif dice.random() < 0.6:
            work(name, dice.choice([1, 3, 50]))
    table = {row["id"]: row for (row,) in session.rows("SELECT to_jsonb(item) FROM item")}
    until(lambda: [work(name, 1000) for name in holders] and not holders["a"].call("wait_for_stream", "0"))
    assert copy == table


HANDLER = """
    CREATE TABLE seen (serial serial, id int UNIQUE, order_id int);
    CREATE TABLE refused (order_id int);
    CREATE FUNCTION handle(changes jsonb) RETURNS void LANGUAGE sql AS $$
        INSERT INTO seen (id, order_id)
        SELECT id, order_id / (order_id NOT IN (TABLE refused))::int
        FROM jsonb_array_elements(changes) c, jsonb_populate_record(NULL::outbox, c -> 'new') $$;
    SELECT trickle.create_transformation('t', 's', 'handle(jsonb)',
        '{"partitions": 4, "partition_by": {"outbox": ["order_id"]}}')
"""


def count_seen(session):
    return session.value("SELECT count(*) FROM seen")


@pytest.mark.parametrize("remedy", ["RETRY", "REPLAY", "DROP"])
def test_partition_of_a_transformation_pauses_alone(session, outbox, remedy):
    session.execute(f"{HANDLER}; INSERT INTO refused VALUES (7)")
    post(session, [7])
    change_id = until(lambda: session.value("SELECT poison_change_id FROM trickle.transformations"))
    assert session.rows("SELECT status, last_error FROM trickle.transformations") == [("PAUSED", "division by zero")]
    post(session, range(8, 48))
    places = "SELECT count(*) FROM trickle.group_partitions p, trickle.streams WHERE group_name = 't' AND "
    until(lambda: session.value(places + "acknowledged_position = head_position") == 3)
    assert 20 < count_seen(session) < 40
    session.execute("DELETE FROM refused")
    for action in [remedy] if remedy == "RETRY" else ["QUARANTINE", remedy]:
        session.execute("SELECT trickle.resolve_poison('t', %s, %s)", (change_id, action))
    until(lambda: count_seen(session) == 40 + (remedy != "DROP") and not session.rows("TABLE trickle.quarantine"))
    assert session.value("SELECT status FROM trickle.transformations") == "ACTIVE"


def test_partitions_of_a_transformation_run_at_once(database, session, outbox):
    session.execute(HANDLER)
    with WaitPoint(database, "transformation_applied") as stop:
        post(session, range(40))
        until(lambda: len(stop.stopped()) > 1)
    for _ in range(20):
        post(session, range(0, 40, 3))
    until(lambda: count_seen(session) == session.value("SELECT count(*) FROM outbox"))
    disorder = "SELECT id < lag(id) OVER (PARTITION BY order_id ORDER BY serial) FROM seen"
    assert (True,) not in session.rows(disorder)


@pytest.mark.parametrize("ahead", [0, 1])
def test_column_that_takes_the_place_of_the_partitions_own_loses_nothing(session, outbox, ahead):
    holders = hold_shares(session, "ab")
    for order in range(20):
        post(session, [order])
    session.execute(
        "ALTER TABLE outbox ADD wide bigint; ALTER TABLE outbox DROP order_id;"
        "ALTER TABLE outbox RENAME wide TO order_id"
    )
    post(session, range(20, 40))
    rows = holders[ahead].take()
    # Its later changes would overtake the other's earlier ones.
    assert "SCHEMA" not in [row.op for row in rows]
    holders[0].alter("ACTIVE", columns={"outbox": ["order_id"]})

    def take():
        rows.extend(row for holder in holders for row in holder.take() if row.key)
        return len(rows) >= 40

    until(take)
    assert sorted(row.key["id"] for row in rows) == list(range(1, 41)) and not holders[0].call("wait_for_stream", "0")


def test_dead_letters_hold_up_no_other_holder_and_follow_a_share(database, session, other, outbox):
    (a,) = hold_shares(session, "a")
    post(session, range(40))
    a.take()
    session.execute("UPDATE outbox SET order_id = order_id + 1")
    for row in a.read():
        a.call("reject_change", a.token, row.change_id, "bad")
    a, b = hold_shares(session, "ab")
    assert a.read() == b.read() == []
    a.session = other
    post(session, range(40))
    with other.transaction():
        a.take()
        impatient(database).execute("SELECT trickle.resolve_poison('g', %s, 'DROP')", (row.change_id,))


def test_restored_group_says_that_it_has_to_be_reset(cluster, database, session, outbox):
    path = cluster.folder / f"{database.name}.dump"
    cluster.run("pg_dump", f"--dbname={database.dsn}", "--format=custom", f"--file={path}")
    with cluster.scratch_database(extension=False) as target:
        cluster.run("pg_restore", f"--dbname={target.dsn}", path)
        group = Group(target.connect())
        group.lease()
        with raises("TK042", "restored"):
            group.read()
        group.reset("RESUME")
        post(group.session, range(40))
        assert sorted(len(holder.take()) > 0 for holder in hold_shares(group.session, ["me", "b"])) == [True, True]
