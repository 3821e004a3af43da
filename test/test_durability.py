"""trickle.change_buffer_durability, and sources that are unlogged themselves."""

import pytest

from support.checks import ITEMS, TOTALS, StreamTable, buffer_of, raises

SETTING = "trickle.change_buffer_durability"


def persistence(session):
    return session.value("SELECT relpersistence FROM pg_class WHERE oid = %s::regclass", (buffer_of(session),))


def test_default_is_logged_and_nothing_unknown_is_taken(session, totals):
    assert (session.value(f"SHOW {SETTING}"), persistence(session)) == ("logged", "p")
    with raises("22023", "logged, sync, unlogged"):
        session.execute(f"SET {SETTING} = 'fast'")


@pytest.mark.parametrize("durability, is_flushed", [("sync", True), ("logged", False)])
def test_sync_flushes_the_commit_of_a_capturing_transaction(new_cluster, durability, is_flushed):
    settings = {"synchronous_commit": "off", "wal_writer_delay": "10s", "autovacuum": "off", SETTING: durability}
    session = new_cluster({**settings, "fsync": "on"}).create_database().connect()
    StreamTable.totals(session)

    def commit_is_flushed(table):
        session.execute(f"BEGIN; INSERT INTO {table} SELECT max(id) + 1 FROM item")
        before_commit = session.value("SELECT pg_current_wal_insert_lsn()")
        session.execute("COMMIT")
        return session.value("SELECT pg_current_wal_flush_lsn() > %s", (before_commit,))

    # The WAL writer may happen to flush any one of them.
    session.execute("CREATE TABLE uncaptured (id int)")
    assert all(commit_is_flushed("item") for _ in range(20)) == is_flushed
    assert not all(commit_is_flushed("uncaptured") for _ in range(20))
    assert session.value("SHOW synchronous_commit") == "off"


def test_repair_converts_a_buffer_and_keeps_what_others_have_yet_to_read(session, totals):
    second = StreamTable(session, "second", TOTALS)
    for number, (durability, expected) in enumerate([("unlogged", "u"), ("logged", "p")]):
        session.execute(f"INSERT INTO item VALUES ({10 + number}); SET {SETTING} = {durability}")
        totals.repair()
        assert persistence(session) == expected
        second.follow()


@pytest.mark.parametrize("what", ["buffer", "source"])
def test_crash_is_found_despite_new_writes_and_a_clean_restart_is_no_alarm(new_cluster, what):
    cluster = new_cluster({SETTING: "unlogged" if what == "buffer" else "logged"})
    database = cluster.create_database()
    session = database.connect()
    session.execute(ITEMS + ("; ALTER TABLE item SET UNLOGGED" if what == "source" else ""))
    totals = StreamTable(session, "totals", TOTALS)
    assert persistence(session) == "u"

    for pending, action in [("SELECT", "NO_DATA"), ("UPDATE item SET amount = 5", "DIFFERENTIAL")]:
        session.execute(pending)
        cluster.restart()
        session = totals.session = database.connect()
        totals.follow(action)

    session.execute("UPDATE item SET amount = 6")
    cluster.kill()
    cluster.start()
    session = totals.session = database.connect()
    session.execute("INSERT INTO item VALUES (10)")
    with raises("TK001", "crash"):
        totals.refresh()
    totals.alter(schedule="0s")
    totals.catch_up()
    session.execute("INSERT INTO item VALUES (11)")
    totals.catch_up()
    assert totals.history("action")[-2:] == [("REINITIALIZE",), ("DIFFERENTIAL",)]


@pytest.mark.parametrize("source, first", [("LOGGED", "DIFFERENTIAL"), ("UNLOGGED", "REINITIALIZE")])
def test_writers_maintain_immediate_tables_after_a_crash(new_cluster, source, first):
    cluster = new_cluster({SETTING: "unlogged", "trickle.enabled": "off"})
    database = cluster.create_database()
    session = database.connect()
    session.execute(f"{ITEMS}; ALTER TABLE item SET {source}")
    earlier = StreamTable(session, "earlier", TOTALS)
    session.execute("DELETE FROM item WHERE id = 1")
    tables = [StreamTable(session, name, TOTALS, refresh_mode="IMMEDIATE") for name in ("totals", "twin")]
    StreamTable(session, "later", "SELECT note FROM item")
    earlier.follow()
    cluster.kill()
    cluster.start()
    session = database.connect()
    for number, action in [(10, first), (11, "DIFFERENTIAL")]:
        session.execute(f"INSERT INTO item VALUES ({number})")
        for table in tables:
            table.session = session
            table.check()
            assert table.history("action")[-1] == (action,)


def test_source_that_becomes_unlogged_gets_an_unlogged_buffer(session, totals):
    session.execute("ALTER TABLE item SET UNLOGGED")
    totals.follow("REINITIALIZE")
    assert persistence(session) == "u"
