"""The feed's size stays in bounds: the cap on retention, and the rotation of buffers."""

import pytest

from conftest import logged_cluster
from support.checks import ITEMS, StreamTable, buffer_of, raises
from support.waiting import WaitPoint, impatient, until

CAP = 1024 * 1024
NOTES = "SELECT id, length(note) FROM item"
# About 180 kB of changes.
CHURN = "UPDATE item SET note = repeat(md5(random()::text), 300)"


@pytest.fixture(scope="module")
def shared_cluster(results):
    """With no scheduler and no vacuum, which must not be needed."""
    settings = {"trickle.max_retention": f"{CAP}B", "shared_preload_libraries": "", "autovacuum": "off"}
    with logged_cluster(settings, results / "disk.log") as cluster:
        yield cluster


@pytest.fixture
def notes(session):
    session.execute(ITEMS)
    return StreamTable(session, "notes", NOTES)


def buffer_size(session):
    return session.value("SELECT sum(pg_table_size(s)) FROM trickle_store.source, unnest(segments) s")


def state_of(table):
    return table.session.value("SELECT state FROM trickle.subscriptions WHERE consumer = %s", (table.name,))


def churn_until(session, condition, *followers):
    def step():
        session.execute(CHURN)
        for table in followers:
            table.follow()
        return condition()

    until(step)


def test_consumer_past_the_cap_is_told_and_the_others_go_on(session, notes):
    suspended = StreamTable(session, "suspended", NOTES)
    suspended.alter(status="SUSPENDED")
    churn_until(session, lambda: state_of(suspended) == "RESEED_REQUIRED", notes)
    before = suspended.contents()
    with raises("TK001", "trickle.max_retention"):
        suspended.refresh()
    assert suspended.contents() == before
    suspended.repair()
    session.execute("UPDATE item SET note = 'short'")
    suspended.follow()
    notes.follow()


def test_consumer_within_the_cap_keeps_its_changes(session, notes):
    slow = StreamTable(session, "slow", NOTES)
    for _ in range(6):
        for _ in range(4):
            session.execute(CHURN)
            notes.follow()
        slow.follow()


def test_cap_is_each_owners_own(database, session, notes):
    owner = f"{database.name}_patient"
    patient = StreamTable(session, "patient", NOTES)
    session.execute(f"CREATE ROLE {owner} SUPERUSER; ALTER ROLE {owner} SET trickle.max_retention = '1GB'")
    session.execute(f"ALTER TABLE patient OWNER TO {owner}; CREATE TABLE second (LIKE item)")
    session.execute("INSERT INTO second TABLE item")
    patient.refresh()
    hasty = StreamTable(session, "hasty", NOTES.replace("item", "second"))
    for _ in range(12):
        session.execute(CHURN)
    until(lambda: session.execute(CHURN.replace("item", "second")) and state_of(hasty) == "RESEED_REQUIRED")
    patient.follow()


def test_disk_is_given_back_though_nothing_ever_refreshes(session, notes):
    for _ in range(60):
        session.execute(CHURN)
    churn_until(session, lambda: buffer_size(session) < 2 * CAP)


def test_old_transactions_do_not_keep_the_buffer_from_shrinking(database, session, notes):
    database.connect().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    writer = database.connect()
    writer.execute("BEGIN; INSERT INTO item SELECT n, 0, 0, repeat('x', 9000) FROM generate_series(10, 50) n")
    for _ in range(60):
        session.execute(CHURN)
        notes.follow()
    churn_until(session, lambda: buffer_size(session) < 3 * CAP, notes)
    writer.commit()
    notes.follow()


def test_writer_does_not_wait_for_a_segment_that_is_being_emptied(database, session, notes):
    writer = impatient(database)
    writer.execute("BEGIN; INSERT INTO item VALUES (10)")
    with WaitPoint(database, "segment_spent") as stop:
        churn_until(session, stop.stopped)
        # Its change was made while that segment was the one to write to.
        writer.execute("COMMIT; INSERT INTO item VALUES (11)")
        assert (
            session.value(f"SELECT count(*) FROM {buffer_of(session)} WHERE length(batch) < 100 AND changes = 1") == 2
        )


def test_what_was_given_up_is_freed_in_small_buffers_too(session):
    session.execute("CREATE TABLE sale (zone int, note text) PARTITION BY LIST (zone)")
    for zone in range(12):
        session.execute(f"CREATE TABLE p{zone} PARTITION OF sale FOR VALUES IN ({zone})")
    StreamTable(session, "notes", "SELECT length(note) FROM sale")
    # They take ten times the cap on disk. The four partitions that are not cut off keep both, though only one counts.
    for _ in range(2):
        session.execute("INSERT INTO sale SELECT n % 12, repeat('x', 5000) FROM generate_series(1, 600) n")
    until(lambda: buffer_size(session) < 4 * CAP)


def test_superusers_own_cap_is_not_everyones(database, session, notes):
    session.execute(f"ALTER ROLE postgres IN DATABASE {database.name} SET trickle.max_retention = '256kB'")
    session.execute(f"CREATE ROLE {database.name}_other SUPERUSER; ALTER TABLE notes OWNER TO {database.name}_other")
    notes.refresh()
    session.execute("CREATE TABLE second AS TABLE item")
    own = StreamTable(session, "own", NOTES.replace("item", "second"))
    for _ in range(4):
        session.execute(CHURN)
    until(lambda: session.execute(CHURN.replace("item", "second")) and state_of(own) == "RESEED_REQUIRED")
    notes.follow()
