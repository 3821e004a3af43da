"""Rounds of concurrent work. In each something goes wrong, and after each every copy must come to match."""

import re
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import psycopg

from support import Cluster, Session, invariants
from support.destinations import ALL_KINDS, running
from support.examples import build_aes
from support.kills import KILLS, postmaster_of
from support.processes import children_of, private_kilobytes
from support.services import free_port
from support.waiting import until
from support.web import Web

from . import consumers, market
from .rollups import Readings

SETTINGS = {
    "fsync": "off",
    "wal_level": "logical",
    "max_prepared_transactions": 10,
    "max_wal_size": "128MB",
    "autovacuum_naptime": "5s",
    "deadlock_timeout": "100ms",
    "log_checkpoints": "off",
    "log_line_prefix": "%m [%p] %e ",
    "trickle.max_retention": "64MB",
}
ROUND_SECONDS = 3
# A restart would hide a leak, so the last part of a run has none.
STORMY_PART = 0.6
# What a busy application has to expect: conflicts, shutdowns, and an order whose partition is away.
PASSING = re.compile(r"40001|40P01|55P03|57P0.|23514")
# A crash that was not ours, a bug, and a refresh that had to rebuild its table.
ALARMING = re.compile(rb".*(terminated by signal (?!9)|trickle invariant broken|\] (XX...|TK00[23]) ).*")

Step = Callable[[Session, Random], None]


@dataclass
class Sample:
    """`progress` goes from 0 to 1. The sizes are in kB: those of the disk, the WAL, and each kind of process."""

    progress: float
    sizes: dict[str, int]


def is_passing(error: psycopg.Error) -> bool:
    return isinstance(error, psycopg.OperationalError) if not error.sqlstate else bool(PASSING.match(error.sqlstate))


class Soak:
    def __init__(self, cluster: Cluster, servers: ExitStack, seed: int) -> None:
        self.cluster, self.dice = cluster, Random(seed)
        self.destinations = [servers.enter_context(running(kind)) for kind in ALL_KINDS]
        folder = Path(servers.enter_context(TemporaryDirectory()))
        cluster.restart(build_aes(cluster, folder, "soaked_codec"))
        self.database = cluster.create_database()
        with self.database.connect() as session:
            market.create(session)
            web = Web(cluster.settings["trickle.http_port"])
            self.followers = consumers.create(session, self.destinations, web)
            self.followers = {"rollup": Readings(session), **self.followers}
        self.done: Counter[str] = Counter()
        self.conflicts: Counter[str] = Counter()
        self.samples: list[Sample] = []

    def own_dice(self) -> Random:
        """For work whose number of throws depends on timing, so that later rounds do not."""
        return Random(self.dice.random())

    def connect(self) -> Session:
        return self.database.connect(options="-c lock_timeout=2s")

    def repeat(self, name: str, step: Step, pause: float, dice: Random, is_over: threading.Event) -> None:
        while not is_over.wait(dice.random() * pause):
            try:
                with self.connect() as session:
                    while not is_over.is_set():
                        step(session, dice)
                        self.done[name] += 1
                        is_over.wait(pause)
            except psycopg.Error as error:
                if not is_passing(error):
                    raise
                self.conflicts[name] += error.sqlstate in ("40001", "40P01", "55P03")
                is_over.wait(0.02)

    def restart(self) -> None:
        self.cluster.restart()

    def kill(self) -> None:
        kill, dice = self.dice.choice(KILLS), self.own_dice()
        kill(self.cluster, dice.choice(children_of(postmaster_of(self.cluster))))

    def terminate_workers(self) -> None:
        dice = self.own_dice()
        with self.connect() as session:
            for (pid,) in session.rows("SELECT pid FROM pg_stat_activity WHERE backend_type LIKE 'trickle%'"):
                if dice.random() < 0.5:
                    session.execute("SELECT pg_terminate_backend(%s)", (pid,))

    def crash_destination(self) -> None:
        # OpenSearch takes many rounds' time to start.
        destination = self.dice.choice([each for each in self.destinations if each.kind != "opensearch"])
        destination.crash()
        destination.start()

    def settle_prepared(self) -> None:
        dice = self.own_dice()
        with self.connect() as session:
            for (name,) in session.rows("SELECT gid FROM pg_prepared_xacts"):
                session.execute(f"{dice.choice(['COMMIT', 'ROLLBACK'])} PREPARED '{name}'")

    def work(self, mishap: Callable[[], None] | None) -> None:
        actors: list[tuple[str, Step, float]] = [
            *[("transactions", market.write, 0.005)] * 3,
            ("DDL commands", market.alter, 0.5),
            ("verifications", market.verify, 0.2),
            ("fresh reads", market.read_fresh, 0.05),
            *(("reads", lambda session, _, it=each: it.step(session), 0.2) for each in self.followers.values()),
        ]
        is_over = threading.Event()
        with ThreadPoolExecutor(len(actors)) as threads:
            futures = [threads.submit(self.repeat, *actor, self.own_dice(), is_over) for actor in actors]
            try:
                time.sleep(before := self.dice.random() * ROUND_SECONDS)
                if mishap:
                    mishap()
                    self.done[mishap.__name__] += 1
                time.sleep(ROUND_SECONDS - before)
            finally:
                is_over.set()
        for future in futures:
            future.result()
        self.settle_prepared()
        self.database.close()

    def audit(self, name: str, session: Session) -> None:
        follower = self.followers[name]

        def matches() -> bool:
            time.sleep(0.02)
            follower.step(session)
            copy, truth = follower.copy_and_truth(session)
            return bool(copy == truth)

        with suppress(TimeoutError):
            until(matches, 60)
            return
        problems = session.rows("SELECT * FROM trickle.health('0') WHERE severity <> 'OK'")
        raise AssertionError(f"{name}: {difference(*follower.copy_and_truth(session))}\nhealth: {problems}")

    def measure(self, session: Session, progress: float) -> None:
        # Pool workers and HTTP handlers come and go, so each kind of process counts with its largest.
        largest: Counter[str] = Counter()
        for kind, pid in session.rows("SELECT backend_type, pid FROM pg_stat_activity WHERE backend_type ~ '^trickle'"):
            with suppress(OSError, ValueError):
                largest[kind] = max(largest[kind], private_kilobytes(pid))
        disk = session.value("SELECT pg_database_size(current_database()) / 1024")
        wal = session.value("SELECT sum(size)::bigint / 1024 FROM pg_ls_waldir()")
        self.samples.append(Sample(progress, {"disk": disk, "WAL": wal, **largest}))

    def run(self, seconds: float, report: Callable[[str], None]) -> None:
        start = time.monotonic()
        mishaps: list[Callable[[], None]] = []
        while (progress := (time.monotonic() - start) / seconds) < 1 or self.done["rounds"] < 5:
            mishaps = mishaps or self.dice.sample(
                [self.restart, self.kill, self.terminate_workers, self.crash_destination], 4
            )
            self.work(mishaps.pop() if progress < STORMY_PART or self.done["rounds"] < 4 else None)
            with self.connect() as session:
                session.execute("SET lock_timeout = 0")
                for name in self.followers:
                    self.audit(name, session)
                invariants.check_stored_state(session)
                self.measure(session, progress)
            alarm = ALARMING.search(self.cluster.log.read_bytes())
            assert not alarm, alarm[0]
            self.done["rounds"] += 1
            if self.done["rounds"] % 10 == 0:
                report(f"{self.samples[-1]} {dict(self.done)}")
        self.check_that_work_was_done()

    def median(self, measure: str, start: float, end: float) -> float:
        sizes = [each.sizes.get(measure) for each in self.samples if start <= each.progress < end]
        return float(statistics.median([size for size in sizes if size] or [0]))

    def check_that_work_was_done(self) -> None:
        """Copies would also match if every command failed, or if each were always taken afresh."""
        for name in ("transactions", "DDL commands", "verifications", "fresh reads", "reads"):
            assert self.done[name] > self.conflicts[name], f"{name}: {self.done[name]} done, {self.conflicts}"
        for name in ("output deltas", "stream", "live queries", "browser"):
            assert self.followers[name].changes > 0, f"{name} took no single change"


def difference(copy: object, truth: object) -> str:
    if isinstance(copy, Counter) and isinstance(truth, Counter):
        return f"lacks {list(truth - copy)[:3]}, and has {list(copy - truth)[:3]}"[:1000]
    if isinstance(copy, dict) and isinstance(truth, dict):
        return "; ".join(f"{key} {difference(copy[key], truth[key])}" for key in copy if copy[key] != truth[key])
    return f"{copy} is not {truth}"


def settings() -> dict[str, object]:
    return {**SETTINGS, **invariants.SETTINGS, "trickle.http_port": free_port()}
