"""An outbox under load through Patroni's switchovers and failovers, with no step by anyone."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psycopg
import pytest

from support import Database, invariants
from support.checks import set_capture
from support.patroni import Etcd, Node, primary_dsn
from support.streams import Group, create_stream
from support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SETTINGS = {"shared_preload_libraries": "trickle", "wal_level": "logical", "max_worker_processes": 16, "fsync": "off"}


class Outbox:
    def __init__(self, nodes):
        self.nodes, self.database = nodes, Database("postgres", primary_dsn(nodes))
        self.is_over, self.numbers = threading.Event(), itertools.count()
        self.committed, self.handled = [], []

    def settled(self):
        """The primary and its synchronous standby."""
        for primary, standby in itertools.permutations(self.nodes):
            if (
                primary.ask("primary")
                and standby.ask("synchronous")
                and '"sync_state": "sync"' in primary.ask("patroni")
            ):
                return primary, standby

    def keep_going(self, work):
        """Only a lost connection or a lost lease is forgiven."""
        while not self.is_over.wait(0.05):
            try:
                with self.database.connect() as session:
                    work(session)
            except psycopg.Error as error:
                if (error.sqlstate or "08")[:2] not in ("08", "57") and error.sqlstate != "TK040":
                    raise

    def write(self, session):
        while not self.is_over.wait(0.005):
            number = next(self.numbers)
            session.execute("INSERT INTO outbox VALUES (%s, %s)", (number, number % 16))
            self.committed.append(number)

    def consume(self, session, holder):
        group = Group(session)
        while not self.is_over.wait(0.02):
            if rows := group.lease(holder, "30s") and group.read():
                self.handled += [row.new["id"] for row in rows]
                group.ack(rows[-1].stream_position)


@pytest.mark.parametrize("method, has_kills", [("TRIGGER", True), ("WAL", False)])
def test_no_event_is_lost_in_ten_switchovers_and_as_many_kills(results, method, has_kills):
    """Without Patroni's help a slot survives no kill, and Debian's is older than failover slots."""
    with ExitStack() as stack:
        etcd = stack.enter_context(Etcd())
        nodes = [stack.enter_context(Node(name, etcd, {**SETTINGS, **invariants.SETTINGS})) for name in "ab"]
        for node in nodes:
            stack.callback(shutil.copyfile, node.log, results / f"patroni.{method}.{node.name}.log")
        outbox = Outbox(nodes)
        until(outbox.settled, 120)
        with outbox.database.connect() as session:
            session.execute("CREATE EXTENSION trickle; CREATE TABLE outbox (id int PRIMARY KEY, order_id int)")
            create_stream(session, "outbox")
            set_capture(session, method, "outbox")
            Group.create(session, holder=None, partitions=4, partition_by={"outbox": ["order_id"]})

        pool = stack.enter_context(ThreadPoolExecutor(3))
        stack.callback(outbox.is_over.set)
        works = [outbox.write, *(lambda session, name=name: outbox.consume(session, name) for name in "xy")]
        runs = [pool.submit(outbox.keep_going, work) for work in works]

        def await_progress():
            wanted = next(outbox.numbers) + 50
            until(
                lambda: any(run.done() and run.result() for run in runs) or max(outbox.handled, default=0) > wanted, 90
            )

        for is_killed in ([False, True] if has_kills else [False]) * 10:
            primary, standby = until(outbox.settled, 120)
            await_progress()
            if is_killed:
                primary.kill()
                until(lambda: standby.ask("primary"), 60)
                primary.start()
            else:
                until(lambda: standby.ask("primary") or primary.ask("switchover", {"leader": primary.name}), 60)
            assert until(outbox.settled, 120)[0] is standby
        await_progress()
        with suppress(TimeoutError):
            committed = set(outbox.committed)
            until(lambda: committed <= set(outbox.handled))
        handled = list(outbox.handled)
        with outbox.database.connect() as session:
            stored = {id for (id,) in session.rows("SELECT id FROM outbox")}
            assert session.rows("SELECT status FROM trickle.groups") == [("ACTIVE",)]
        assert {id for id in stored if id <= max(committed)} <= set(handled) <= stored >= committed
        for order in range(16):
            first_times = [id for id in dict.fromkeys(handled) if id % 16 == order]
            assert first_times == sorted(first_times)
