"""The sessions that are at work in the bank when it crashes."""

import random
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psycopg

from support.checks import set_capture
from support.kills import kill_everything
from support.waiting import until

from .bank import ACCOUNTS, BRANCHES, SOURCES


def transfer(session, dice):
    """Rows and tables are locked in order, so that writers never deadlock."""
    low, high = sorted(dice.sample(range(ACCOUNTS), 2))
    amount = dice.randint(-50, 50)
    # A crash undoes some commits that others have seen.
    session.execute(f"SET synchronous_commit = {dice.choice(['on', 'off'])}")
    session.execute(f"BEGIN; UPDATE account SET balance = balance - {amount} WHERE id = {low}")
    if dice.random() < 0.2:
        session.execute(f"SAVEPOINT a; UPDATE account SET balance = 0 WHERE id = {low}; ROLLBACK TO a")
    branch = dice.randrange(BRANCHES)
    session.execute(f"UPDATE account SET balance = balance + {amount}, branch = {branch} WHERE id = {high}")
    # The larger number is too much for both the writer's and the decoder's memory.
    entries = 1000 if dice.random() < 0.02 else 2
    session.execute(
        f"""SAVEPOINT b;
            INSERT INTO ledger SELECT {low}, {amount}, repeat('x', 300) FROM generate_series(1, {entries});
            {dice.choice(['RELEASE', 'RELEASE', 'ROLLBACK TO'])} b"""
    )
    if dice.random() < 0.2:
        session.execute(f"UPDATE branch SET region = {dice.randrange(3)} WHERE id = {branch}")

    end = "COMMIT" if dice.random() < 0.9 else "ROLLBACK"
    if dice.random() < 0.25:
        name = f"'transfer {session.info.backend_pid}'"
        session.execute(f"PREPARE TRANSACTION {name}")
        session.execute("SELECT pg_sleep(0.01)")
        end += f" PREPARED {name}"
    session.execute(end)


def refresh(session, dice):
    session.refresh(dice.choice(["by_branch", "by_branch", "by_region", "turnover"]))


def checkpoint(session, dice):
    """Moves the place where recovery starts, and lets the slot move on."""
    session.execute(f"SELECT pg_sleep({dice.random()})")
    session.execute("CHECKPOINT")


def switch(session, dice):
    session.execute(f"SELECT pg_sleep({dice.random() / 5})")
    set_capture(session, dice.choice(["TRIGGER", "WAL"]), dice.choice(SOURCES))


class Workload:
    """Runs inside a `with` block, each step over and over in a session of its own, until the server crashes."""

    def __init__(self, bank, dice, *more_steps):
        self.bank, self.dice = bank, dice
        self.steps = [transfer, transfer, refresh, checkpoint, lambda session, _: bank.audit(session), *more_steps]
        self.rounds = [0] * len(self.steps)
        self.is_doomed = Event()

    def __enter__(self):
        self.threads = ThreadPoolExecutor(len(self.steps))
        sessions = [self.bank.database.connect() for _ in self.steps]
        self.futures = [
            self.threads.submit(self._repeat, number, session, random.Random(self.dice.random()))
            for number, session in enumerate(sessions)
        ]
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            # Nothing else frees a session that waits for a prepared transaction.
            self.is_doomed.set()
            kill_everything(self.bank.cluster, None)
        self.threads.shutdown()
        self._raise_failures()

    def _repeat(self, number, session, dice):
        try:
            while True:
                self.steps[number](session, dice)
                self.rounds[number] += 1
                session.execute("SELECT pg_sleep(0.002)")
        except psycopg.OperationalError:
            if not (self.is_doomed.is_set() and session.closed):
                raise
        finally:
            session.close()

    def _raise_failures(self):
        for future in self.futures:
            if future.done():
                future.result()

    def until(self, condition):
        return until(lambda: self._raise_failures() or condition(), 30)

    def warm_up(self):
        """Until there have been transfers and refreshes."""
        self.until(lambda: min(self.rounds[:3]) >= 2)
