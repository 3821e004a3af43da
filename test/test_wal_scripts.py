"""Random transactions that mix writes with changes to the capture and its readers, as migration scripts do.
TRICKLE_SCRIPT_SEED and TRICKLE_SCRIPT_ROUNDS vary and lengthen them."""

import os
import random

import psycopg
import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import ITEMS, TOTALS, StreamTable, set_capture
from support.streams import Group

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("TRICKLE_SCRIPT_SEED", "1"))
ROUNDS = int(os.environ.get("TRICKLE_SCRIPT_ROUNDS", "150"))

WRITES = [
    "INSERT INTO item VALUES ({number}, {number} % 3, {number})",
    "UPDATE item SET amount = amount + 1 WHERE id % 2 = {number} % 2",
    "DELETE FROM item WHERE id = (SELECT min(id) FROM item)",
]
CREATE = f"SELECT trickle.create_stream_table('totals', '{TOTALS}', 'manual', 'DIFFERENTIAL')"
STREAM = "SELECT trickle.create_stream('s', '{{item}}'); SELECT trickle.create_group('s', 'g{number}', 'SNAPSHOT')"
STEPS = [
    *WRITES * 2,
    "TRUNCATE item",
    "CLUSTER item USING item_pkey",
    "SELECT trickle.set_capture('item', 'WAL')",
    "SELECT trickle.set_capture('item', 'TRIGGER')",
    CREATE,
    "DROP TABLE totals",
    f"DROP TABLE totals; {CREATE}",
    f"SELECT trickle.alter_stream_table('totals', 'SELECT 1 AS one'), trickle.alter_stream_table('totals', '{TOTALS}')",
    "SELECT trickle.refresh_stream_table('totals')",
    "SELECT trickle.repair_stream_table('totals')",
    STREAM,
    "SELECT trickle.drop_stream('s', confirm => 's')",
    f"SELECT trickle.drop_stream('s', confirm => 's'); {STREAM}",
]
# Not after a write of one's own; there is one already; there is none.
REFUSALS = {"55006", "42P07", "42710", "42P01", "42704"}


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster(LOGICAL, results / "wal_scripts.log") as cluster:
        yield cluster


def run_script(session, dice, numbers):
    session.execute("BEGIN")
    for step in dice.choices(STEPS, k=dice.randint(2, 6)):
        step = step.format(number=next(numbers))
        try:
            with session.transaction(force_rollback=dice.random() < 0.1) as savepoint:
                session.execute(step)
                print(step, "(undone)" * savepoint.force_rollback)
        except psycopg.Error as error:
            assert error.sqlstate in REFUSALS, step
    end = dice.choice([*["COMMIT"] * 4, "ROLLBACK"])
    print(end)
    session.execute(end)


def test_each_write_counts_once(session):
    dice, numbers, groups = random.Random(SEED), iter(range(10, 10**6)), {}
    session.execute(f"{ITEMS}; {CREATE}; CREATE TABLE bystander (n int)")
    # It keeps the slot, and its refresh returns once the decoder has stored all that came before.
    watcher = StreamTable(session, "watcher", "TABLE bystander")
    set_capture(session, "WAL", "bystander")
    for _ in range(ROUNDS):
        if dice.random() < 0.6:
            set_capture(session, "WAL")
        run_script(session, dice, numbers)
        # A change that comes twice shows after that, and one that comes too late before.
        if dice.random() < 0.5:
            watcher.refresh()
        if session.value("SELECT to_regclass('totals')"):
            session.refresh("totals")
            assert session.contents("TABLE totals") == session.contents(TOTALS)
        for (name,) in session.rows("SELECT group_name FROM trickle.groups"):
            group = groups.setdefault(name, Group(session, name))
            group.lease()
            group.follow("item")
    assert groups
