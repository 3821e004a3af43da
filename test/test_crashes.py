"""Processes are killed, cancelled and given errors while money moves; no change may be lost or repeated.

TRICKLE_CRASH_SEED picks the random choices. TRICKLE_CRASH_ROUNDS multiplies the number of crashes.
"""

import os
import random
import re
import select
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from psycopg.errors import LockNotAvailable

from conftest import LOGICAL, logged_cluster
from crash.bank import SHIFT, Bank
from crash.leaks import MEMORY, cancellation, check_memory_is_steady, check_nothing_leaks, deadlock
from crash.points import (
    DRIFT_POINTS,
    GRAPH_POINTS,
    REBUILD_POINTS,
    LIVE_POINTS,
    METHODS,
    ONLINE_POINTS,
    OUTBOX_POINTS,
    POINTS,
    STREAM_POINTS,
    SYNC_POINTS,
    WAL_POINTS,
    names_in_the_source,
)
from crash.workload import Workload, switch
from support.checks import capture_of, raises
from support.kills import KILLS, kill_everything, kill_postmaster, kill_process
from support.waiting import Pending, WaitPoint, has_task, impatient, until

SEED = os.environ.get("TRICKLE_CRASH_SEED", "1")
ROUNDS = int(os.environ.get("TRICKLE_CRASH_ROUNDS", "1"))
SETTINGS = {**LOGICAL, "trickle.max_retention": "256kB", "logical_decoding_work_mem": "64kB", "shared_buffers": "16MB"}
UNINTENDED = re.compile(rb".*(was terminated by signal (?!9:)|PANIC|TRAP:|WARNING:.*(leak|not closed|still)).*")
WORKERS_LOCKS = "FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE backend_type LIKE 'trickle%'"
TRIGGER = "CREATE TRIGGER t AFTER INSERT ON turnover FOR EACH ROW WHEN (new.account = 13) EXECUTE FUNCTION refuse()"
# What keeps account 13 out of a stream table, and its SQLSTATE.
OBSTACLES = {
    "constraint": ("ALTER TABLE turnover ADD CHECK (account <> 13)", "23514"),
    "trigger": (
        f"CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'unlucky'; END$$; {TRIGGER}",
        "P0001",
    ),
}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300 * ROUNDS)]


@pytest.fixture
def dice(request):
    return random.Random(f"{SEED} {request.node.name}")


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster(SETTINGS, results / "crashes.log") as cluster:
        yield cluster


@pytest.fixture
def bank(shared_cluster):
    start = shared_cluster.log.stat().st_size
    bank = Bank(shared_cluster)
    yield bank
    written = shared_cluster.log.read_bytes()[start:]
    print(written.decode(errors="replace")[-4000:])
    shared_cluster.drop_database(bank.database)
    unintended = UNINTENDED.search(written)
    assert not unintended, unintended[0]


@pytest.fixture
def quiet_bank(bank):
    """With nothing scheduled, so that no worker takes a session's place at a wait point."""
    for table in bank.tables:
        table.alter(schedule="manual")
    # The survey brings the scheduler the new timetable.
    until(lambda: not has_task(bank.session, "survey"))
    until(lambda: not has_task(bank.session, "refresh"))
    return bank


def at_points(condition):
    cases = [(point, method) for point in POINTS if condition(point) for method in point.methods]
    return pytest.mark.parametrize("point, method", cases, ids=[f"{point.name}-{method}" for point, method in cases])


def test_every_wait_point_is_covered():
    elsewhere = {
        *STREAM_POINTS,
        *SYNC_POINTS,
        *LIVE_POINTS,
        *GRAPH_POINTS,
        *ONLINE_POINTS,
        *OUTBOX_POINTS,
        *DRIFT_POINTS,
        *REBUILD_POINTS,
        *WAL_POINTS,
    }
    assert {point.name for point in POINTS} | elsewhere == names_in_the_source()


@at_points(lambda point: True)
def test_crash_at_a_wait_point(bank, dice, point, method):
    bank.capture_by(method)
    for kill in [kill_process, dice.choice(KILLS[1:])] * ROUNDS:
        with Workload(bank, dice) as workload:
            workload.warm_up()
            with WaitPoint(bank.database, point.name) as stop:
                if not point.is_routine:
                    Pending(bank.database.connect(), point.statement_under(method))
                victim = dice.choice(workload.until(stop.stopped))
                workload.is_doomed.set()
                kill(bank.cluster, victim)
        bank.check_recovery(dice)


@pytest.mark.parametrize("is_committed", [False, True])
def test_crash_while_the_slot_is_made(bank, dice, is_committed):
    """A switch that was promised is made after all; otherwise the slot goes."""
    # A transaction that has an id does not wait for the slot.
    request = "SELECT trickle.set_capture('account', 'WAL')"
    request = f"SELECT pg_current_xact_id(); {request}" if is_committed else request
    for kill in [kill_process, kill_everything] * ROUNDS:
        bank.capture_by("TRIGGER")
        with Workload(bank, dice) as workload, WaitPoint(bank.database, "slot_created") as stop:
            workload.warm_up()
            pending = Pending(bank.database.connect(), request)
            if is_committed:
                pending.finish()
            (decoder,) = workload.until(stop.stopped)
            workload.is_doomed.set()
            kill(bank.cluster, decoder)
        bank.check_recovery(dice)
        assert capture_of(bank.session, "account") == ("WAL" if is_committed else "TRIGGER")


def test_slot_whose_making_is_cancelled_is_made_again(quiet_bank):
    session = quiet_bank.session
    with WaitPoint(quiet_bank.database, "slot_created") as stop:
        session.execute(f"{SHIFT}; SELECT trickle.set_capture('account', 'WAL')")
        session.execute("SELECT pg_cancel_backend(%s)", until(stop.stopped))
    quiet_bank.wait_for_capture()
    session.execute(SHIFT)
    quiet_bank.check()


@pytest.mark.parametrize("method", [*METHODS, "switching"])
def test_crashes_at_random_moments(bank, dice, method):
    bank.capture_by(method if method in METHODS else "WAL")
    for kill in KILLS * ROUNDS:
        with Workload(bank, dice, *([] if method in METHODS else [switch])) as workload:
            time.sleep(dice.random())
            processes = bank.session.rows("SELECT backend_type, min(pid) FROM pg_stat_activity GROUP BY 1 ORDER BY 1")
            victim = dice.choice([pid for kind, pid in processes if kind.startswith(("trickle", "client"))])
            workload.is_doomed.set()
            kill(bank.cluster, victim)
        bank.check_recovery(dice)


@at_points(lambda point: point.statement)
def test_failure_at_a_wait_point_leaks_nothing(quiet_bank, point, method):
    bank = quiet_bank
    bank.capture_by(method)
    bank.session.execute(SHIFT)
    # That waits for the decoder, which would otherwise stop at capture_flushed too.
    bank.session.refresh("by_branch")
    session = bank.database.connect()
    # The server remembers each relation that was rolled back as one that does not exist.
    memory = f"{MEMORY} WHERE name <> 'CacheMemoryContext'" if point.name == "subscribed" else MEMORY
    for failure in (cancellation, deadlock):
        with failure(bank.database, point.name, session) as fail:
            check_nothing_leaks(session, bank.session, lambda: fail(point.statement_under(method)), memory)
    session.execute(point.statement_under(method))
    bank.check()


@at_points(lambda point: not point.statement)
def test_background_process_that_is_cancelled(quiet_bank, point, method):
    bank = quiet_bank
    bank.capture_by(method)
    writer = impatient(bank.database)

    def provoke():
        writer.execute("INSERT INTO ledger SELECT 0, n, repeat('x', 300) FROM generate_series(1, 300) n")
        if point.name in ("cleanup", "segment_spent"):
            # It would wait for a janitor that has stopped.
            with suppress(LockNotAvailable):
                writer.refresh("turnover")
        return stop.stopped()

    with WaitPoint(bank.database, point.name) as stop:
        for _ in range(2):
            for pid in until(provoke):
                writer.execute("SELECT pg_cancel_backend(%s)", (pid,))
    bank.check()
    until(lambda: not writer.rows(f"SELECT {WORKERS_LOCKS}"))


@pytest.mark.parametrize("obstacle, sqlstate", OBSTACLES.values(), ids=OBSTACLES)
@pytest.mark.parametrize("begin, undo", [("BEGIN", "ROLLBACK"), ("SAVEPOINT s", "ROLLBACK TO s; RELEASE s")])
def test_refresh_that_the_user_makes_fail_leaks_nothing(quiet_bank, obstacle, sqlstate, begin, undo):
    bank, session = quiet_bank, quiet_bank.database.connect()
    bank.session.execute(f"{obstacle}; INSERT INTO ledger VALUES (0, 1), (13, 1)")

    def fail():
        session.execute(begin)
        with raises(sqlstate):
            session.refresh("turnover")
        session.execute(undo)

    if begin != "BEGIN":
        session.execute("BEGIN; SELECT pg_current_xact_id()")
        session.execute(MEMORY)
    # The fallback's rebuild, once rolled back, leaves about 2 kB there until the transaction ends.
    check_nothing_leaks(session, bank.session, fail, f"{MEMORY} WHERE name <> 'TopTransactionContext'")
    session.commit()
    bank.session.execute("DELETE FROM ledger WHERE account = 13")
    bank.check()


def test_worker_whose_refreshes_fail_leaks_nothing(quiet_bank):
    session, turnover = quiet_bank.session, next(each for each in quiet_bank.tables if each.name == "turnover")
    # Only the worker itself can see its memory, and only a sequence keeps what a failed transaction wrote.
    session.execute(
        f"""CREATE SEQUENCE used_bytes;
            CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS
            $$BEGIN PERFORM setval('public.used_bytes', ({MEMORY})); RAISE 'unlucky'; END$$;
            {TRIGGER}"""
    )
    turnover.alter(schedule="0s")

    def fail_and_succeed():
        session.execute("INSERT INTO ledger VALUES (13, 1)")
        until(lambda: turnover.shown("status") == "ERROR")
        session.execute("DELETE FROM ledger WHERE account = 13")
        until(lambda: turnover.shown("status") == "ACTIVE")

    check_memory_is_steady(fail_and_succeed, lambda: session.value("SELECT last_value FROM used_bytes"))
    until(lambda: not session.rows(f"SELECT {WORKERS_LOCKS}"))


def test_decoder_leaves_the_queue_of_a_lock_when_the_postmaster_dies(quiet_bank):
    """It waits outside a transaction. Whoever released the lock after it has gone would try to wake it, and crash."""
    quiet_bank.capture_by("WAL")
    with WaitPoint(quiet_bank.database, "decoder_confirming") as stop, ThreadPoolExecutor() as threads:
        quiet_bank.session.execute(SHIFT)
        decoder, holder = os.pidfd_open(until(stop.stopped)[0]), stop.holder.info.backend_pid
        os.kill(holder, signal.SIGSTOP)
        threads.submit(lambda: (select.select([decoder], [], [], 20), os.kill(holder, signal.SIGCONT)))
        kill_postmaster(quiet_bank.cluster, None)
    os.close(decoder)
