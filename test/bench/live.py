"""Live queries. Latency: from sending an UPDATE that concerns one subscription until its waiting call has the event,
with 10,000 subscriptions / with 10. Graph: the same for one edge of a million, followed by a full requery / by key."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import count

from support import Cluster
from support.database import Database
from support.live import LiveQuery, Subscription, live_worker
from support.processes import private_kilobytes
from support.waiting import until

from .measure import Figure, interleave, ratio

# Lets the worker and the subscriber fall asleep, so that waking them is part of what is measured.
REST_SECONDS = 0.03
NEWEST = "SELECT id, title FROM ticket WHERE state = 'open' ORDER BY id DESC LIMIT 20"
TICKETS = """
    CREATE TABLE ticket (id int PRIMARY KEY, tenant int NOT NULL, state text NOT NULL, title text);
    INSERT INTO ticket SELECT n, n % {tenants}, 'open', md5(n::text) FROM generate_series(0, 30 * {tenants} - 1) n;
    CREATE INDEX ON ticket (tenant, id);
    ALTER TABLE ticket ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON ticket USING (tenant = current_setting('app.tenant')::int);
    GRANT SELECT ON ticket TO app
"""
GRAPH = """
    CREATE TABLE account (id int PRIMARY KEY, name text);
    CREATE TABLE payment (id int PRIMARY KEY, src int NOT NULL, dst int NOT NULL, amount int NOT NULL);
    INSERT INTO account SELECT n, 'account ' || n FROM generate_series(0, {vertices} - 1) n;
    INSERT INTO payment SELECT n, abs(hashint4(n)) % {vertices}, abs(hashint4(-n)) % {vertices}, abs(hashint4(n +
    1)) % 1000000
    FROM generate_series(1, {edges}) n;
    CREATE INDEX ON payment (src);
    CREATE INDEX ON payment (dst);
    SELECT trickle.create_property_graph('CREATE PROPERTY GRAPH money VERTEX TABLES (account)
        EDGE TABLES (payment SOURCE KEY (src) REFERENCES account DESTINATION KEY (dst) REFERENCES account)')
"""
GRAPH_QUERIES = {
    "one hop": """SELECT * FROM GRAPH_TABLE (
        money MATCH (a)-[p]->(b) COLUMNS (p.id, p.amount, a.name AS payer, b.name AS payee)
    ) ORDER BY amount DESC, id LIMIT 20""",
    "two hops": """SELECT * FROM GRAPH_TABLE (
        money MATCH (a)-[p]->()-[q]->(c) COLUMNS (p.id, q.id AS onward, p.amount + q.amount AS total, c.name)
    ) ORDER BY total DESC, id, onward LIMIT 20""",
}


def time_until_event(subscription: Subscription, change: str) -> float:
    connection = subscription.session.pgconn
    connection.send_query(f"SELECT FROM trickle.live_events('{subscription.token}', '5 min')".encode())
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    subscription.query.session.execute(change)
    (result,) = iter(connection.get_result, None)
    seconds = time.perf_counter() - start
    if result.ntuples == 0 or not subscription.kinds():
        raise AssertionError("there was no event")
    return seconds


class Tenants:
    """A subscription for each tenant, which a policy keeps apart."""

    def __init__(self, database: Database, tenants: int) -> None:
        self.admin, app = database.connect(), database.connect()
        self.admin.execute(TICKETS.format(tenants=tenants))
        self.admin.execute("VACUUM ANALYZE")
        query = LiveQuery(self.admin, NEWEST, scope_settings=["app.tenant"]).grant()
        app.execute("SET ROLE app; SET synchronous_commit = off")
        for tenant in reversed(range(tenants)):
            app.execute(f"SET app.tenant = {tenant}")
            self.watched = query.subscribe(session=app)
        until(lambda: query.requeries().total() >= tenants, 600)
        self.watched.kinds()
        self.change = f"UPDATE ticket SET title = md5(title) WHERE id = {29 * tenants}"

    def kilobytes(self) -> int:
        return private_kilobytes(live_worker(self.admin))


def subscriptions(cluster: Cluster, scale: float) -> Iterator[Figure]:
    cluster.database().connect().execute("CREATE ROLE app; ALTER ROLE app SET trickle.max_live_subscriptions = 1000000")
    tenants = max(20, round(10_000 * scale))
    with cluster.scratch_database() as one, cluster.scratch_database() as another:
        many, few = Tenants(one, tenants), Tenants(another, 10)
        trials = (partial(time_until_event, each.watched, each.change) for each in (many, few))
        yield ratio("latency", *interleave(max(5, round(200 * scale)), *trials), at_most=2)
        for each in (many, few):
            each.watched.check()
        detail = f"{many.kilobytes()} kB in all, {few.kilobytes()} kB with 10"
        yield Figure("memory a subscription", many.kilobytes() / tenants, detail, at_most=20, unit=" kB")


def graph(cluster: Cluster, scale: float) -> Iterator[Figure]:
    database = cluster.create_database()
    session, edges = database.connect(), round(1_000_000 * scale)
    session.execute(GRAPH.format(edges=edges, vertices=edges // 10))
    session.execute("VACUUM ANALYZE")
    numbers = count(2_000_000)
    for name, sql in GRAPH_QUERIES.items():
        query = LiveQuery(session, sql, ["id", "onward"] if "onward" in sql else ["id"], timeout="5min")
        mine = query.subscribe(session=database.connect())
        until(query.requeries, 600)
        mine.kinds()

        def by_key() -> float:
            number = next(numbers)
            return time_until_event(mine, f"INSERT INTO payment VALUES ({number}, 1, 2, {number})")

        def in_full() -> float:
            return time_until_event(mine, f"DELETE FROM payment WHERE id = {mine.rows[0]['id']}")

        times = interleave(5, by_key, in_full)[::-1]
        mine.check()
        if (counted := query.requeries())["key"] != 6 or counted["removal"] != 6:
            raise AssertionError(f"the requeries were {counted}")
        yield ratio(f"graph, {name}", *times, at_least=10)
        session.execute("SELECT trickle.drop_live_query('q')")


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    yield from subscriptions(cluster, scale)
    yield from graph(cluster, scale)
