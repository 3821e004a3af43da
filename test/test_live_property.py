"""Random writes, disconnects and crashes against many subscribers. TRICKLE_LIVE_SEED and TRICKLE_LIVE_ROUNDS vary
it."""

import os
import random
import threading
from collections import Counter

import psycopg
import pytest

from support.live import LiveQuery, live_worker

pytestmark = pytest.mark.slow

SEEDS = [int(os.environ["TRICKLE_LIVE_SEED"])] if "TRICKLE_LIVE_SEED" in os.environ else [1, 2]
ROUNDS = int(os.environ.get("TRICKLE_LIVE_ROUNDS", 14))
EVENTS = {"INITIAL", "ADD", "UPDATE", "REMOVE", "REORDER", "RESET"}
ROLES = ["ann", "bo"]
SCHEMA = """
    CREATE ROLE ann; CREATE ROLE bo;
    CREATE TABLE member (who name, project int, PRIMARY KEY (who, project));
    CREATE TABLE task (id int PRIMARY KEY, tenant int, project int, rank int, title text);
    CREATE TABLE link (id int PRIMARY KEY, src int, dst int);
    INSERT INTO member SELECT who, n FROM unnest('{ann,bo}'::name[]) who, generate_series(0, 2) n;
    INSERT INTO task SELECT n, n % 2, n % 3, n % 7, 't' FROM generate_series(1, 30) n;
    INSERT INTO link SELECT n, n, (n + 2) % 30 FROM generate_series(1, 30) n;
    ALTER TABLE task ENABLE ROW LEVEL SECURITY;
    CREATE POLICY tenant ON task AS RESTRICTIVE USING (tenant = current_setting('app.tenant')::int);
    CREATE POLICY own ON task USING (project IN (SELECT project FROM member WHERE who = current_user));
    SELECT trickle.create_property_graph('CREATE PROPERTY GRAPH work VERTEX TABLES (task)
        EDGE TABLES (link SOURCE KEY (src) REFERENCES task DESTINATION KEY (dst) REFERENCES task)');
    GRANT SELECT ON member, task, link, work TO PUBLIC
"""
QUERIES = {
    "top": "SELECT id, tenant, rank, title FROM task WHERE project = $1 ORDER BY rank DESC, id LIMIT 4",
    "totals": "SELECT project AS id, tenant, sum(rank) FROM task WHERE rank > $1 GROUP BY 1, 2 ORDER BY 3, 1 LIMIT 2",
    "joined": """SELECT t.id, t.tenant, count(l.id) FROM task t LEFT JOIN link l ON l.src = t.id
        WHERE t.project = $1 GROUP BY t.id ORDER BY 3 DESC, 1 LIMIT 5""",
    "reach": """SELECT DISTINCT * FROM GRAPH_TABLE (
            work MATCH (a WHERE a.project = $1)->{1,2}(b) COLUMNS (b.id, b.tenant, b.rank, b.title)
        ) ORDER BY rank, id LIMIT 4""",
}


def random_write(dice):
    row, other, number, who = dice.randint(1, 40), dice.randint(1, 40), dice.randint(0, 9), dice.choice(ROLES)
    return dice.choice(
        [
            f"INSERT INTO task VALUES ({row}, {other % 2}, {other % 3}, {number}, 'new') ON CONFLICT DO NOTHING",
            f"DELETE FROM task WHERE id = {row}",
            f"UPDATE task SET rank = {number} WHERE id IN ({row}, {other})",
            f"UPDATE task SET title = 't{other}' WHERE rank = {number}",
            f"UPDATE task SET tenant = {other % 2}, project = {number % 3} WHERE id = {row}",
            f"INSERT INTO link VALUES ({row}, {other}, {number * 3}) ON CONFLICT (id) DO UPDATE SET dst = {number}",
            f"DELETE FROM link WHERE id = {row}",
            f"INSERT INTO member VALUES ('{who}', {number % 3}) ON CONFLICT DO NOTHING",
            f"DELETE FROM member WHERE who = '{who}' AND project = {row % 9}",
        ]
    )


def write(session, dice):
    for _ in range(15):
        ending = dice.choice(["COMMIT"] * 6 + ["ROLLBACK", "PREPARE TRANSACTION 'p'"])
        session.execute("; ".join(["BEGIN", *(random_write(dice) for _ in range(dice.randint(1, 3))), ending]))
        if ending.startswith("PREPARE"):
            session.execute("COMMIT PREPARED 'p'")


class World:
    def __init__(self, cluster, dice):
        self.cluster, self.dice, self.database = cluster, dice, cluster.create_database()
        self.admin = self.database.connect()
        self.admin.execute(SCHEMA)
        options = {"scope_settings": ["app.tenant"], "replay_events": 12}
        self.queries = [LiveQuery(self.admin, sql, name=name, **options).grant() for name, sql in QUERIES.items()]
        self.sessions = {(role, tenant): None for role in ROLES for tenant in (0, 1)}
        self.subscribers = []
        self.seen = Counter()
        for scope in self.sessions:
            self.reconnect(scope)
        for _ in range(32):
            self.subscribe()

    def reconnect(self, scope):
        if self.sessions[scope]:
            self.sessions[scope].close()
        session = self.sessions[scope] = self.database.connect()
        session.execute(f"SET ROLE {scope[0]}; SET app.tenant = {scope[1]}")
        for own_scope, each in self.subscribers:
            each.session = session if own_scope == scope else each.session

    def subscribe(self):
        scope = self.dice.choice(list(self.sessions))
        query = self.dice.choice(self.queries)
        self.subscribers.append((scope, query.subscribe(self.dice.randrange(3), session=self.sessions[scope])))

    def read_some(self):
        """The connection may break in the middle of a diff."""
        (_, tenant), each = self.dice.choice(self.subscribers)
        events = each.peek()
        for event in events[: self.dice.choice([len(events), self.dice.randint(0, len(events))])]:
            each.apply(event)
            self.seen[event.event] += 1
            assert {row["tenant"] for row in each.rows} <= {tenant}

    def crash(self):
        self.cluster.kill()
        self.cluster.start()
        self.admin = self.database.connect()
        for scope in self.sessions:
            self.reconnect(scope)

    def play(self, mishap):
        failures = []

        def keep_writing(dice):
            try:
                with self.database.connect() as session:
                    write(session, dice)
            except psycopg.Error as error:
                failures.append(error)

        writer = threading.Thread(target=keep_writing, args=[random.Random(self.dice.random())])
        writer.start()
        self.subscribe()
        for step in range(12):
            self.read_some()
            if step == 2 and mishap == "worker":
                self.admin.execute("SELECT pg_terminate_backend(%s)", (live_worker(self.admin),))
        writer.join()
        assert not failures
        if mishap == "server":
            self.crash()
        self.reconnect(self.dice.choice(list(self.sessions)))
        for _, each in self.dice.sample(self.subscribers, 8):
            each.catch_up()


@pytest.mark.parametrize("seed", SEEDS)
def test_each_rebuilt_result_is_the_subscribers_own_query(new_cluster, seed):
    world = World(new_cluster(), random.Random(seed))
    # The seed does not decide which writes share a diff, so a rare kind of event can take more rounds to come.
    for number in range(6 * ROUNDS):
        if number >= ROUNDS and set(world.seen) == EVENTS:
            break
        world.play({3: "worker", 6: "server"}.get(number % 7))
    for _, each in world.subscribers:
        each.catch_up()
    assert set(world.seen) == EVENTS
