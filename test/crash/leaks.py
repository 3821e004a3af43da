"""Ways to make a statement fail at a wait point, and what a session holds afterwards."""

from contextlib import contextmanager

from support.checks import raises
from support.waiting import Pending, WaitPoint, until

MEMORY = "SELECT sum(used_bytes)::bigint FROM pg_backend_memory_contexts"
WARM_UP, REPETITIONS = 10, 20
# For each failure, which is less than an error's report or an empty memory context takes.
TOLERATED_BYTES = 64


@contextmanager
def cancellation(database, point, session):
    """Gives a function that runs a statement as far as the point, and makes it fail there."""
    with WaitPoint(database, point) as stop:

        def fail(statement):
            pending = Pending(session, statement).wait_until_blocked(stop.holder)
            assert until(stop.stopped) == [pending.pid]
            stop.holder.execute("SELECT pg_cancel_backend(%s)", (pending.pid,))
            with raises("57014"):
                pending.finish()

        yield fail


@contextmanager
def deadlock(database, point, session):
    """Likewise with an ordinary error, which code may treat differently: the point's holder waits for the session."""
    session.execute("SET deadlock_timeout = 1; SELECT pg_advisory_lock(0)")
    with WaitPoint(database, point) as stop:
        stop.holder.execute("SET deadlock_timeout = '1h'")
        holder = Pending(stop.holder, "SELECT pg_advisory_lock(0)").wait_until_blocked(session)

        def fail(statement):
            with raises("40P01"):
                session.execute(statement)

        yield fail
        session.execute("SELECT pg_advisory_unlock(0)")
        holder.finish()


def locks_of(pid, observer):
    query = "SELECT locktype, relation, classid, objid, objsubid, mode FROM pg_locks WHERE pid = %s"
    return set(observer.rows(query, (pid,)))


def check_memory_is_steady(step, used_bytes):
    """Caches fill and hash tables double now and then, but a leak shows in every stretch."""
    for _ in range(WARM_UP):
        step()
    growths = []
    for _ in range(3):
        before = used_bytes()
        for _ in range(REPETITIONS):
            step()
        growths.append(used_bytes() - before)
        if growths[-1] <= REPETITIONS * TOLERATED_BYTES:
            return
    raise AssertionError(f"memory grew by {growths} bytes, each in {REPETITIONS} failures")


def check_nothing_leaks(session, observer, fail, memory=MEMORY):
    pid = session.info.backend_pid
    before = locks_of(pid, observer)

    def step():
        fail()
        assert locks_of(pid, observer) == before

    check_memory_is_steady(step, lambda: session.value(memory))
