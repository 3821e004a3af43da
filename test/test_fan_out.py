"""Many tables on one source, and many partitions in one."""

from contextlib import ExitStack

import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import StreamTable, call_janitor, retained, set_capture
from support.streams import Group, create_stream
from support.waiting import WaitPoint, until

TENANTS = 12


@pytest.fixture(scope="module")
def shared_cluster(results, worker_id):
    # Refreshes that a test holds up must leave a worker for the router.
    with logged_cluster({**LOGICAL, "trickle.max_workers": 2}, results / f"fan_out.{worker_id}.log") as cluster:
        yield cluster


@pytest.fixture
def tenants(session):
    session.execute("CREATE TABLE item (id int PRIMARY KEY, tenant int, amount int NOT NULL DEFAULT 0)")
    session.execute(f"INSERT INTO item SELECT n, n % {TENANTS} FROM generate_series(0, 99) n")
    query = "SELECT count(*), sum(amount) FROM item WHERE tenant = {}"
    tables = [StreamTable(session, f"tenant_{n}", query.format(n), schedule="0s") for n in range(TENANTS)]

    def is_routed():
        session.execute("UPDATE item SET amount = amount + 1 WHERE id = 0")
        return session.value("SELECT count(*) FROM trickle_store.route") == TENANTS

    until(is_routed)
    until(lambda: not lagging(session))
    return tables


def lagging(session):
    return {name for (name,) in session.rows("SELECT stream_table::text FROM trickle.stream_tables WHERE lag > '0'")}


def histories(tables):
    return [table.history("refresh_id") for table in tables]


def change_for_tenant_1(database, session, tenants):
    # The scheduler also looks at tables by the clock, and one that got ahead of the router would read the change.
    with WaitPoint(database, "refresh_snapshot"):
        session.execute("UPDATE item SET amount = amount + 1 WHERE id = 1")
        until(lambda: lagging(session) == {"tenant_1"})
    tenants[1].catch_up()


def test_a_change_refreshes_only_the_tables_that_it_concerns(database, session, tenants):
    before = histories(tenants[2:])
    for _ in range(3):
        change_for_tenant_1(database, session, tenants)
    assert histories(tenants[2:]) == before
    assert not lagging(session)
    call_janitor(session)
    until(lambda: retained(session) == 0)


def test_a_table_that_read_its_change_before_the_router_is_passed_over_the_next(database, session, tenants):
    session.execute("UPDATE item SET amount = 7 WHERE id = 0; SELECT trickle.refresh_stream_table('tenant_0')")
    until(lambda: not lagging(session))
    before = histories(tenants[:1])
    change_for_tenant_1(database, session, tenants)
    assert histories(tenants[:1]) == before


def test_a_table_is_passed_over_a_change_that_came_during_its_refresh(database, session, tenants):
    with ExitStack() as first:
        finishing = first.enter_context(WaitPoint(database, "refresh_finalized"))
        session.execute("UPDATE item SET amount = 7 WHERE id = 0")
        until(finishing.stopped)
        with WaitPoint(database, "refresh_snapshot"):
            session.execute("UPDATE item SET amount = 7 WHERE id = 1")
            until(lambda: lagging(session) == {"tenant_0", "tenant_1"})
            first.close()
            until(lambda: lagging(session) == {"tenant_1"})
    for table in tenants:
        table.catch_up()


def test_every_kind_of_change_reaches_its_tables(session, other, tenants, method):
    set_capture(session, method)
    other.execute("BEGIN; UPDATE item SET amount = 5 WHERE id = 7")
    for change in (
        "UPDATE item SET tenant = 2 WHERE id = 3",
        "UPDATE item SET tenant = NULL WHERE id = 4",
        "DELETE FROM item WHERE id = 5; INSERT INTO item VALUES (100, 6, 1)",
        None,
        "TRUNCATE item",
        "INSERT INTO item VALUES (1, 8, 3)",
    ):
        session.execute(change) if change else other.execute("COMMIT")
        for table in tenants:
            table.catch_up()


def test_a_routed_table_that_is_suspended_or_given_another_query(session, tenants):
    tenants[1].alter(status="SUSPENDED")
    tenants[2].alter(query=tenants[3].query)
    for id in (1, 3, 4, 1):
        session.execute("UPDATE item SET amount = amount + 1 WHERE id = %s", (id,))
        tenants[2].catch_up()
        tenants[4].catch_up()
    call_janitor(session)
    tenants[1].alter(status="ACTIVE")
    tenants[1].catch_up()
    assert tenants[1].history("action")[-1] == ("DIFFERENTIAL",)


def make_partitions(session, count):
    session.execute("CREATE TABLE event (day int, id int, PRIMARY KEY (day, id)) PARTITION BY LIST (day)")
    for day in range(count):
        session.execute(f"CREATE TABLE event_{day} PARTITION OF event FOR VALUES IN ({day})")
    session.execute(f"INSERT INTO event SELECT n % {count}, n FROM generate_series(1, 200) n")
    return StreamTable(session, "counts", "SELECT day % 7 AS weekday, count(*), sum(id) FROM event GROUP BY 1")


def buffers(session):
    return session.value("SELECT count(*) FROM pg_class WHERE relname ~ '^(buffer|shared)_' AND relkind = 'r'")


def test_many_partitions_share_a_buffer_and_only_the_changed_are_locked(session):
    counts = make_partitions(session, 40)
    assert buffers(session) == 1
    for day in (1, 2, 3):
        session.execute("INSERT INTO event VALUES (%s, 0)", (day,))
        session.execute("BEGIN")
        counts.refresh()
        locked = session.rows(
            "SELECT relation::regclass::text FROM pg_locks WHERE relation::regclass::text ~ '^event_'"
        )
        session.execute("COMMIT")
    assert {name for (name,) in locked if not name.endswith("pkey")} == {"event_3"}
    counts.check()
    session.execute("DROP TABLE counts")
    until(lambda: buffers(session) == 0)


def test_partitions_that_share_a_buffer_come_and_go(session, method):
    counts = make_partitions(session, 40)
    set_capture(session, method, "event")
    create_stream(session, "event")
    group = Group.create(session, "SNAPSHOT")
    group.follow("event")
    for change, action in (
        ("UPDATE event SET day = day + 1 WHERE day < 5", "DIFFERENTIAL"),
        ("INSERT INTO event VALUES (9, 0); DROP TABLE event_9", "DIFFERENTIAL"),
        ("ALTER TABLE event DETACH PARTITION event_10", "DIFFERENTIAL"),
        ("TRUNCATE event_11", "FULL"),
        ("DELETE FROM event WHERE id % 3 = 0", "DIFFERENTIAL"),
    ):
        session.execute(change)
        counts.follow(action)
        if change.startswith("UPDATE"):
            group.follow("event")


@pytest.mark.slow
def test_creation_works_on_as_many_partitions_as_a_materialized_view(new_cluster):
    session = new_cluster({"max_connections": 100, "max_locks_per_transaction": 64}).create_database().connect()
    counts = make_partitions(session, 2000)
    session.execute("INSERT INTO event VALUES (5, 0)")
    counts.follow()
    session.execute("DROP TABLE counts")
