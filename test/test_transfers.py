"""Money moves between accounts while everything else happens; no reader may ever see a different total."""

import random
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from support.checks import StreamTable
from support.waiting import until

ACCOUNTS, BRANCHES, OPENING_BALANCE = 60, 6, 1000
TOTAL = ACCOUNTS * OPENING_BALANCE
WRITERS, TRANSFERS = 3, 150

# Name, schedule, query. The last joins two tables that are built on the same one.
TABLES = [
    ("located", "0s", "SELECT a.id, b.region, a.balance FROM account a JOIN branch b ON b.id = a.branch"),
    ("by_branch", "20ms", "SELECT branch, sum(balance) AS balance FROM account GROUP BY branch"),
    ("by_region", "0s", "SELECT region, sum(balance) AS balance FROM located GROUP BY region"),
    ("evens", "downstream", "SELECT sum(balance) FROM account WHERE id % 2 = 0"),
    ("odds", "30ms", "SELECT sum(balance) FROM account WHERE id % 2 = 1"),
    ("diamond", "0s", "SELECT evens.sum + odds.sum AS balance FROM evens, odds"),
]
BALANCED = ["located", "by_branch", "by_region", "diamond"]


def transfer(session, dice, accounts):
    """Leaves its transaction open. Rows are locked in order, so that writers never deadlock."""
    low, high = sorted(dice.sample(accounts, 2))
    amount = dice.randint(-50, 50)
    session.execute("BEGIN")
    session.execute(f"UPDATE account SET balance = balance - {amount} WHERE id = {low}")
    if dice.random() < 0.2:
        session.execute(f"SAVEPOINT a; UPDATE account SET balance = 0 WHERE id = {low}; ROLLBACK TO a")
    branch = dice.randrange(BRANCHES)
    session.execute(f"UPDATE account SET balance = balance + {amount}, branch = {branch} WHERE id = {high}")


def write(session, dice):
    for _ in range(TRANSFERS):
        transfer(session, dice, range(10, ACCOUNTS))
        if dice.random() < 0.2:
            session.execute(f"UPDATE branch SET region = {dice.randrange(3)} WHERE id = {dice.randrange(BRANCHES)}")
        session.execute("COMMIT" if dice.random() < 0.9 else "ROLLBACK")


def linger(session, dice, observer, is_prepared):
    """One transfer, which stays undecided while refreshes go by."""
    transfer(session, dice, range(5) if is_prepared else range(5, 10))
    if is_prepared:
        session.execute("PREPARE TRANSACTION 'lingering'")
    assert observer.value("SELECT trickle.wait_until_fresh(%s, '60s')", (dice.choice(BALANCED),))
    session.execute(dice.choice(["COMMIT", "COMMIT", "ROLLBACK"]) + (" PREPARED 'lingering'" if is_prepared else ""))


def refresh(session, dice):
    session.execute("SELECT trickle.refresh_stream_table(%s, %s)", (dice.choice(TABLES)[0], dice.random() < 0.15))


def read(session, _):
    for name in BALANCED:
        assert session.value(f"SELECT sum(balance) FROM {name}") == TOTAL, name


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_every_read_shows_the_same_total(database, session, seed):
    session.execute(
        f"""CREATE TABLE branch (id int PRIMARY KEY, region int);
            CREATE TABLE account (id int PRIMARY KEY, branch int, balance int);
            INSERT INTO branch SELECT n, n % 3 FROM generate_series(0, {BRANCHES - 1}) n;
            INSERT INTO account SELECT n, n % {BRANCHES}, {OPENING_BALANCE} FROM generate_series(0, {ACCOUNTS - 1}) n"""
    )
    tables = [StreamTable(session, name, query, schedule=schedule) for name, schedule, query in TABLES]
    seeds = random.Random(seed)
    done = Event()

    def repeat(connection, dice, step, *arguments):
        with connection:
            while not done.is_set():
                step(connection, dice, *arguments)

    def scheduled_refreshes():
        return session.value("SELECT count(*) FROM trickle.refresh_history WHERE initiated_by = 'SCHEDULER'")

    with ThreadPoolExecutor(max_workers=16) as threads:

        def start(work, *arguments):
            return threads.submit(work, database.connect(), random.Random(seeds.random()), *arguments)

        try:
            steps = [(read,), (refresh,), (linger, database.connect(), False), (linger, database.connect(), True)]
            others = [start(repeat, *step) for step in steps]
            for writer in [start(write) for _ in range(WRITERS)]:
                writer.result()
            until(lambda: scheduled_refreshes() >= 5)
        finally:
            done.set()
        for other in others:
            other.result()

    for table in tables:
        assert session.value("SELECT trickle.wait_until_fresh(%s)", (table.name,))
        table.check()
    # A rebuild, or a FULL that nobody asked for, would have covered up a wrong delta.
    surprises = "error IS NOT NULL OR reason NOT IN ('first fill', 'force_full was set')"
    assert session.rows(f"SELECT * FROM trickle.refresh_history WHERE {surprises}") == []
