"""WAL capture: the decoder, its slot, and the switch to and from triggers."""

import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import ITEMS, TOTALS, StreamTable, capture_of, raises, retained, set_capture
from support.streams import Group, create_stream
from support.waiting import Pending, WaitPoint, impatient, stopped_at, until

SPILLING = {"logical_decoding_work_mem": "64kB", "work_mem": "64kB"}
SLOT = "FROM pg_replication_slots WHERE database = current_database()"
DECODER = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'trickle decoder' AND datname = current_database()"


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster({**LOGICAL, **SPILLING}, results / "wal.log") as cluster:
        yield cluster


@pytest.fixture
def decoded(session, totals):
    set_capture(session, "WAL")
    assert capture_of(session) == "WAL"
    return totals


def slots(session):
    return session.value(f"SELECT count(*) {SLOT}")


def triggers(session):
    return session.value("SELECT count(*) FROM pg_trigger WHERE tgrelid = 'item'::regclass")


def sleeping_decoder(session):
    return until(lambda: session.rows(f"{DECODER} AND wait_event = 'Extension'"))[0][0]


def tamper_with_slot(session, call):
    """Ends the decoder, and gets at the slot before the next one does."""

    def attempt():
        session.execute(f"SELECT pg_terminate_backend(pid, 1000) FROM ({DECODER}) d")
        try:
            return session.execute(f"SELECT {call} {SLOT}")
        except Exception as error:
            assert getattr(error, "sqlstate", None) == "55006"

    until(attempt)


def test_dropped_partition_is_followed(session):
    session.execute(
        """CREATE TABLE sale (n int) PARTITION BY LIST (n); CREATE TABLE one PARTITION OF sale FOR VALUES IN (1);
           CREATE TABLE rest PARTITION OF sale DEFAULT; INSERT INTO sale VALUES (1), (2)"""
    )
    sums = StreamTable(session, "sums", "SELECT count(*), sum(n) FROM sale")
    set_capture(session, "WAL", "sale")
    session.execute("INSERT INTO sale VALUES (1), (3); DROP TABLE rest")
    sums.follow()


@pytest.mark.parametrize("old_write", ["INSERT INTO unrelated VALUES ('')", "INSERT INTO item VALUES (20)"])
def test_old_transaction_cannot_make_the_slot_fill_the_disk(new_cluster, old_write):
    settings = {"max_wal_size": "32MB", "min_wal_size": "32MB", "trickle.max_retention": "1MB"}
    database = new_cluster({**LOGICAL, **settings}).create_database()
    session, old = database.connect(), database.connect()
    totals = StreamTable.totals(session)
    session.execute("CREATE TABLE unrelated (filler text)")
    set_capture(session, "WAL")
    old.execute(f"BEGIN; {old_write}")
    session.execute("UPDATE item SET amount = 5")
    segments = 3 if "unrelated" in old_write else 9
    for _ in range(segments):
        session.execute("INSERT INTO unrelated VALUES (''); SELECT pg_switch_wal()")
    until(lambda: slots(session) == 0)

    if "unrelated" in old_write:
        assert capture_of(session) == "TRIGGER"
        session.execute("DELETE FROM item WHERE id = 1")
        totals.follow()
        old.commit()
    else:
        with raises("TK001"):
            totals.refresh()
        old.commit()
        totals.repair()
    until(lambda: capture_of(session) == "WAL")
    session.execute("DELETE FROM item WHERE id = 2")
    totals.follow()


def test_every_kind_of_write_is_decoded(session, decoded):
    assert triggers(session) == 0
    for change in [
        "INSERT INTO item VALUES (10), (11)",
        "UPDATE item SET amount = amount * 2, id = id + 100 WHERE id < 4",
        "DELETE FROM item WHERE kind = 1",
        "INSERT INTO item VALUES (10), (12) ON CONFLICT (id) DO UPDATE SET amount = 7",
        "BEGIN; INSERT INTO item VALUES (13); SAVEPOINT s; DELETE FROM item; ROLLBACK TO s; COMMIT",
        "SET synchronous_commit = off; INSERT INTO item VALUES (14)",
    ]:
        session.execute(change)
        decoded.follow()
    with session.cursor().copy("COPY item (id) FROM STDIN") as copy:
        copy.write("20\n21\n")
    decoded.follow()
    session.execute("BEGIN; DELETE FROM item; ROLLBACK; UPDATE item SET note = 'unread'")
    decoded.follow("NO_DATA")
    session.execute("TRUNCATE item; INSERT INTO item VALUES (1)")
    decoded.follow("FULL")
    assert retained(session) == 0


def test_large_values_that_an_update_leaves_alone(session, decoded):
    notes = StreamTable(session, "notes", "SELECT id, amount, note FROM item")
    large = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 3000) n)"
    for change in [f"UPDATE item SET note = {large}", "UPDATE item SET amount = 0", "DELETE FROM item WHERE id < 5"]:
        session.execute(change)
        session.execute("VACUUM item")
        notes.follow()


@pytest.mark.slow
def test_transaction_that_spills_past_the_limit_for_queries(database, session, totals):
    session.execute(f"ALTER DATABASE {database.name} SET temp_file_limit = '1MB'")
    set_capture(session, "WAL")
    session.execute("BEGIN; INSERT INTO item SELECT n, n % 7, n FROM generate_series(10, 150000) n")
    session.execute("UPDATE item SET amount = -amount; COMMIT")
    assert totals.follow().rows_inserted == 7
    assert totals.history("changes_read")[-1] == (2 * 150000 - 9,)


def test_idle_and_prepared_writers_delay_nothing(database, session, other, decoded):
    other.execute("BEGIN; INSERT INTO item VALUES (10)")
    database.connect().execute("BEGIN; INSERT INTO item VALUES (11); PREPARE TRANSACTION 'later'")
    session.execute("INSERT INTO item VALUES (12)")
    decoded.follow()
    for end in (lambda: session.execute("COMMIT PREPARED 'later'"), other.commit):
        end()
        decoded.follow()


def test_commit_during_a_full_refresh_is_kept_for_every_dependant(database, session, decoded):
    second = StreamTable(session, "second", TOTALS)
    session.execute("INSERT INTO item VALUES (10)")
    with stopped_at(database, "refresh_snapshot", "SELECT trickle.refresh_stream_table('totals', force_full => true)"):
        session.execute("INSERT INTO item VALUES (11)")
    decoded.follow()
    second.follow()


def test_refresh_after_own_write_is_refused(session, decoded):
    session.execute("BEGIN; INSERT INTO item VALUES (10)")
    with raises("55006", "Commit first"):
        decoded.refresh()
    session.rollback()


def test_write_after_own_refresh_is_not_taken_for_read(session, decoded):
    StreamTable(session, "follower", "TABLE totals")
    session.execute("INSERT INTO item VALUES (10)")
    session.execute("BEGIN; SELECT trickle.refresh_stream_table('totals'), trickle.refresh_stream_table('totals')")
    session.execute("INSERT INTO item VALUES (11); COMMIT")
    decoded.follow()


def test_scheduler_is_woken_and_waiting_sees_the_commit(session, decoded):
    decoded.alter(schedule="0s")
    session.execute("INSERT INTO item VALUES (10)")
    decoded.catch_up(3)
    session.execute("INSERT INTO item VALUES (11)")
    assert session.value("SELECT trickle.wait_until_fresh('totals')")
    decoded.check()


def test_wider_subscription_and_ddl_on_other_columns(session, decoded):
    session.execute("INSERT INTO item VALUES (10); ALTER TABLE item ADD extra int DEFAULT 5, DROP note")
    wide = StreamTable(session, "wide", "SELECT id, extra FROM item")
    session.execute("ALTER TABLE item RENAME TO renamed; UPDATE renamed SET extra = extra + id, amount = 2")
    session.execute("ALTER TABLE renamed RENAME TO item")
    wide.follow()
    decoded.follow()


def test_rewrite_of_the_catalogs_while_the_decoder_is_behind(database, session, decoded):
    with WaitPoint(database, "decoder_confirming") as stop:
        session.execute("INSERT INTO item VALUES (10)")
        until(stop.stopped)
        session.execute("CREATE TABLE unseen AS SELECT 1; INSERT INTO item VALUES (11)")
        session.execute("VACUUM FULL trickle_store.source")
    decoded.follow()


def test_replica_identity_is_set_with_a_notice_and_its_loss_is_noticed(session, totals):
    notices = []
    session.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    session.execute("ALTER TABLE item REPLICA IDENTITY USING INDEX item_pkey")
    set_capture(session, "wal")
    assert notices == ['setting REPLICA IDENTITY FULL on table "item"']
    assert not session.value("SELECT indisreplident FROM pg_index WHERE indrelid = 'item'::regclass")
    session.execute("ALTER TABLE item REPLICA IDENTITY DEFAULT; UPDATE item SET id = 0, amount = 9 WHERE id = 1")
    session.execute("ALTER TABLE item REPLICA IDENTITY FULL")
    assert "REPLICA IDENTITY" in totals.follow("FULL").reason


def test_what_cannot_be_decoded_is_refused(session, totals):
    session.execute("CREATE UNLOGGED TABLE scratch (a int); CREATE VIEW shown AS TABLE item")
    for source in ("scratch", "shown", "totals", "pg_class"):
        with raises("42809"):
            set_capture(session, "WAL", source)
    with raises("22023", "TRIGGER or WAL"):
        set_capture(session, "REFRESH")
    session.execute("CREATE PUBLICATION keys FOR TABLE item (id)")
    with raises("42P10"):
        set_capture(session, "WAL")
    session.execute("SET ROLE pg_read_all_data")
    with raises("42501"):
        set_capture(session, "WAL")
    session.execute("RESET ROLE")
    until(lambda: slots(session) == 0)


@pytest.mark.parametrize(
    "settings, sqlstate, words",
    [
        ({}, "55000", "wal_level = logical"),
        ({**LOGICAL, "shared_preload_libraries": ""}, "55000", "shared_preload_libraries"),
        ({**LOGICAL, "max_replication_slots": 0}, "53400", "max_replication_slots"),
    ],
)
def test_server_that_cannot_decode_says_what_to_set(new_cluster, settings, sqlstate, words):
    session = new_cluster(settings).create_database().connect()
    session.execute(ITEMS)
    with raises(sqlstate, words):
        set_capture(session, "WAL")


def test_no_other_client_can_use_the_plugin(session):
    if session.rows("SELECT FROM pg_settings WHERE name = 'output_plugin_libraries'"):
        session.execute("SET output_plugin_libraries = trickle")
    with raises("0A000"):
        session.execute("SELECT pg_create_logical_replication_slot('mine', 'trickle')")


def test_capture_can_be_chosen_before_the_first_stream_table(session):
    session.execute(ITEMS)
    set_capture(session, "WAL")
    session.execute("INSERT INTO item VALUES (10)")
    totals = StreamTable(session, "totals", TOTALS)
    session.execute("INSERT INTO item VALUES (11)")
    totals.follow()
    assert (capture_of(session), totals.history("changes_read")[-1]) == ("WAL", (1,))


def test_switches_lose_and_repeat_nothing(session, decoded):
    for number, method in enumerate(["TRIGGER", "WAL", "WAL", "TRIGGER", "TRIGGER"]):
        session.execute("UPDATE item SET amount = amount + 1")
        with session.transaction():
            set_capture(session, method)
            session.execute("INSERT INTO item VALUES (%s)", (100 + number,))
        session.execute("UPDATE item SET amount = amount + 1")
        until(lambda: capture_of(session) == method)
        decoded.follow()


@pytest.mark.parametrize(
    "farewell",
    [
        "DROP TABLE totals",
        "SELECT trickle.alter_stream_table('totals', query => 'SELECT 1 AS one')",
        "DROP EXTENSION trickle CASCADE; CREATE EXTENSION trickle",
    ],
)
def test_write_before_the_capture_is_made_anew_is_not_applied_again(session, decoded, farewell):
    session.execute("CREATE TABLE bystander (n int)")
    with session.transaction():
        session.execute(f"INSERT INTO item VALUES (10, 0, 1000); {farewell}")
        successor = StreamTable(session, "successor", TOTALS)
        set_capture(session, "WAL", "bystander")
    # By the end of this refresh the decoder has got past that transaction.
    until(lambda: capture_of(session, "bystander") == "WAL")
    StreamTable(session, "watcher", "TABLE bystander").refresh()
    session.execute("INSERT INTO item VALUES (11)")
    successor.follow()


def test_write_in_the_transaction_that_starts_the_capture_is_decoded_before_it_shows(new_cluster):
    cluster = new_cluster({**LOGICAL, "synchronous_standby_names": "absent", "synchronous_commit": "local"})
    database = cluster.create_database()
    session, other = database.connect(), database.connect()
    other.execute("CREATE TABLE bystander (n int)")
    set_capture(other, "WAL", "bystander")
    session.execute("BEGIN; SET LOCAL synchronous_commit = on")
    totals = StreamTable.totals(session)
    set_capture(session, "WAL")
    session.execute("INSERT INTO item VALUES (10)")
    commit = Pending(session, "COMMIT")
    until(lambda: other.value("SELECT wait_event = 'SyncRep' FROM pg_stat_activity WHERE pid = %s", (commit.pid,)))
    end = other.value("SELECT pg_current_wal_flush_lsn()")
    is_past = f"SELECT confirmed_flush_lsn >= %s {SLOT}"
    until(lambda: other.rows(f"{DECODER} AND wait_event_type = 'Lock'") or other.value(is_past, (end,)))
    other.execute("SELECT pg_cancel_backend(%s)", (commit.pid,))
    commit.finish()
    totals.follow()


@pytest.mark.parametrize("write", ["INSERT INTO item VALUES (10)", "TRUNCATE item"])
def test_leaving_the_wal_after_own_write_is_refused(session, decoded, write):
    session.execute(f"BEGIN; {write}")
    with raises("55006"):
        set_capture(session, "TRIGGER")
    session.rollback()


def test_leaving_the_wal_after_truncating_a_new_table_is_refused(session, decoded):
    session.execute("BEGIN; CREATE TABLE fresh AS TABLE item")
    set_capture(session, "WAL", "fresh")
    StreamTable(session, "copy", "TABLE fresh")
    session.execute("TRUNCATE fresh")
    with raises("55006"):
        set_capture(session, "TRIGGER", "fresh")
    session.rollback()


@pytest.mark.parametrize("start, end", [("TRIGGER", "WAL"), ("WAL", "TRIGGER")])
@pytest.mark.parametrize("is_killed", [False, True])
def test_switch_with_a_writer_on_each_side_and_refreshes_throughout(
    database, session, other, totals, start, end, is_killed
):
    session.execute("CREATE TABLE keeps_the_slot (a int)")
    set_capture(session, "WAL", "keeps_the_slot")
    set_capture(session, start)
    other.execute("BEGIN; UPDATE item SET amount = amount + 1")
    with WaitPoint(database, "capture_switched") as stop:
        switch = Pending(database.connect(), f"SELECT trickle.set_capture('item', '{end}')").wait_until_blocked(session)
        totals.follow("NO_DATA")
        other.commit()
        until(stop.stopped)
        writer = Pending(other, "UPDATE item SET amount = amount * 2").wait_until_blocked(session)
        totals.follow()
        if is_killed:
            session.execute("SELECT pg_terminate_backend(%s, 5000)", (switch.pid,))
    writer.finish()
    totals.follow()
    assert capture_of(session) == (start if is_killed else end)


def test_relay_loses_nothing_if_the_slot_goes_with_a_switch_to_triggers(database, session):
    session.execute(ITEMS)
    create_stream(session, "item")
    group = Group.create(session)
    set_capture(session, "WAL")
    with WaitPoint(database, "capture_draining") as stop:
        session.execute("DELETE FROM item WHERE id = 1")
        until(stop.stopped)
        set_capture(impatient(database), "TRIGGER")
        until(lambda: slots(session) == 0)
    session.execute("DELETE FROM item WHERE id = 2")
    group.lease()
    until(lambda: [row.op for row in group.read_all()] == ["DELETE", "DELETE"])


def test_switch_behind_an_open_transaction_is_finished_by_the_decoder(session, totals):
    session.execute("BEGIN; INSERT INTO item VALUES (10)")
    set_capture(session, "WAL")
    assert session.rows("SELECT capture, requested_capture FROM trickle.sources") == [("TRIGGER", "WAL")]
    session.execute("INSERT INTO item VALUES (11); COMMIT")
    until(lambda: capture_of(session) == "WAL")
    session.execute("INSERT INTO item VALUES (12)")
    totals.follow()


def test_decoder_waits_for_the_transaction_that_creates_the_extension(cluster):
    with cluster.scratch_database(extension=False) as database:
        session, other = database.connect(), database.connect()
        session.execute(f"BEGIN; CREATE EXTENSION trickle; {ITEMS}")
        set_capture(session, "WAL")
        decoder = sleeping_decoder(other)
        session.execute("COMMIT")
        until(lambda: capture_of(session) == "WAL")
        assert other.value(DECODER) == decoder


def test_decoder_that_is_ended_before_it_has_a_slot_is_back_after_a_refresh(new_cluster):
    # A scheduler would start one too.
    database = new_cluster({**LOGICAL, "trickle.enabled": "off"}).create_database()
    session, other = database.connect(), database.connect()
    totals = StreamTable.totals(session)
    with other.transaction():
        other.execute("SELECT pg_current_xact_id()")
        session.execute("INSERT INTO item VALUES (10); SELECT trickle.set_capture('item', 'WAL')")
        session.execute("SELECT pg_terminate_backend(%s, 20000)", (sleeping_decoder(session),))
    until(lambda: totals.refresh() and capture_of(session) == "WAL")
    totals.check()


@pytest.mark.parametrize(
    "last_use", ["SELECT trickle.set_capture('item', 'TRIGGER')", "DROP EXTENSION trickle CASCADE"]
)
def test_decoder_that_waits_for_an_old_transaction_is_in_nobodys_way(database, session, other, totals, last_use):
    other.execute("BEGIN; SELECT pg_current_xact_id()")
    session.execute("BEGIN; INSERT INTO item VALUES (10)")
    set_capture(session, "WAL")
    sleeping_decoder(database.connect())
    session.execute(f"SET LOCAL lock_timeout = '10s'; {last_use}; COMMIT")
    until(lambda: not session.rows(DECODER))


def test_partitions_are_switched_together_and_new_ones_follow(session):
    session.execute("CREATE TABLE sale (zone int, n int) PARTITION BY LIST (zone)")
    with raises("55000", "no partitions"):
        set_capture(session, "WAL", "sale")
    session.execute("CREATE TABLE one PARTITION OF sale FOR VALUES IN (1)")
    sums = StreamTable(session, "sums", "SELECT zone, sum(n) FROM sale GROUP BY zone")
    set_capture(session, "WAL", "sale")
    session.execute("CREATE TABLE two PARTITION OF sale FOR VALUES IN (2); INSERT INTO sale VALUES (1, 1), (2, 2)")
    sums.follow()
    until(lambda: capture_of(session, "two") == "WAL")
    session.execute("UPDATE sale SET zone = 3 - zone")
    sums.follow()


@pytest.mark.parametrize(
    "last_use",
    [
        "SELECT trickle.set_capture('item', 'TRIGGER')",
        "DROP TABLE totals",
        "DROP TABLE item CASCADE",
        "DROP EXTENSION trickle CASCADE",
    ],
)
def test_slot_goes_with_its_last_user(session, decoded, last_use):
    session.execute(f"BEGIN; {last_use}; ROLLBACK")
    session.execute("INSERT INTO item VALUES (10)")
    decoded.follow()
    session.execute(last_use)
    until(lambda: slots(session) == 0 and not session.rows(DECODER))


def test_database_with_a_decoder_can_be_dropped(cluster):
    database = cluster.create_database()
    with database.connect() as session:
        session.execute(ITEMS)
        set_capture(session, "WAL")
    with cluster.database().connect() as outside:
        outside.execute(f"DROP DATABASE {database.name}")
        assert not outside.rows("SELECT FROM pg_replication_slots WHERE database = %s", (database.name,))


def test_slot_advances_while_the_captured_tables_are_quiet(session, decoded):
    session.execute("CREATE TABLE noise AS SELECT generate_series(1, 50000)")
    end = session.value("SELECT pg_current_wal_insert_lsn()")
    session.execute("CHECKPOINT")
    until(lambda: session.value(f"SELECT confirmed_flush_lsn >= %s AND restart_lsn >= %s {SLOT}", (end, end)))


def test_slot_is_not_confirmed_past_what_is_stored(database, session, decoded):
    with WaitPoint(database, "decoder_stored") as stop:
        session.execute("INSERT INTO item VALUES (10)")
        end = session.value("SELECT pg_current_wal_insert_lsn()")
        until(stop.stopped)
        assert session.value(f"SELECT confirmed_flush_lsn < %s {SLOT}", (end,))
        refresh = Pending(database.connect(), decoded.refresh_statement)
    assert refresh.finish() == "DIFFERENTIAL"
    decoded.check()


@pytest.mark.parametrize("point", ["decoder_stored", "decoder_confirming"])
def test_decoder_that_dies_neither_loses_nor_repeats(database, session, decoded, point):
    session.execute("INSERT INTO item VALUES (10)")
    decoded.follow()
    with WaitPoint(database, point) as stop:
        session.execute("UPDATE item SET amount = amount + 1")
        (pid,) = until(stop.stopped)
        session.execute("UPDATE item SET amount = amount * 3")
        session.execute("SELECT pg_terminate_backend(%s, 5000)", (pid,))
    decoded.follow()


@pytest.mark.parametrize(
    "call", ["pg_drop_replication_slot(slot_name)", "pg_replication_slot_advance(slot_name, pg_current_wal_lsn())"]
)
def test_slot_that_was_dropped_or_moved_rebuilds_every_dependant(database, session, decoded, call):
    scheduled = StreamTable(session, "scheduled", TOTALS)
    with WaitPoint(database, "decoder_stored"):
        session.execute("UPDATE item SET amount = 0")
        tamper_with_slot(session, call)
    before = decoded.contents()
    with raises("TK001", "replication slot"):
        decoded.refresh()
    assert decoded.contents() == before
    scheduled.alter(schedule="0s")
    scheduled.catch_up()
    decoded.follow("REINITIALIZE")
    until(lambda: capture_of(session) == "WAL")
    session.execute("UPDATE item SET amount = 1")
    decoded.follow()


def test_leaving_the_wal_without_a_proven_drain_rebuilds_every_dependant(database, session, decoded):
    second = StreamTable(session, "second", "SELECT id, amount FROM item")
    with WaitPoint(database, "decoder_stored"):
        session.execute("UPDATE item SET amount = 0")
        tamper_with_slot(session, "pg_drop_replication_slot(slot_name)")
    set_capture(session, "TRIGGER")
    decoded.follow("REINITIALIZE")
    second.follow("REINITIALIZE")
    session.execute("UPDATE item SET amount = 1")
    decoded.follow()


@pytest.mark.slow
def test_slot_that_the_server_invalidates(new_cluster):
    database = new_cluster({**LOGICAL, "max_slot_wal_keep_size": "1MB"}).create_database()
    session = database.connect()
    totals = StreamTable.totals(session, schedule="0s")
    set_capture(session, "WAL")
    with WaitPoint(database, "decoder_stored") as stop:
        session.execute("UPDATE item SET amount = 0")
        until(stop.stopped)
        for _ in range(3):
            session.execute("UPDATE item SET amount = amount + 1; SELECT pg_switch_wal()")
        session.execute("CHECKPOINT")
    totals.catch_up()
    assert ("REINITIALIZE",) in totals.history("action")[1:]
    until(lambda: capture_of(session) == "WAL")


@pytest.mark.slow
def test_refresh_gives_up_on_a_stalled_decoder_and_loses_nothing(database, session, decoded):
    with WaitPoint(database, "decoder_stored") as stop:
        session.execute("UPDATE item SET amount = 0")
        until(stop.stopped)
        with raises("55000", "no progress"):
            decoded.refresh()
    decoded.follow()
