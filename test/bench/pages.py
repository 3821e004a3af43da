"""A ticket application: 200 users, four to a tenant, each with ten live queries on one WebSocket, under a membership
policy. A writer changes a ticket 100 times a second. The time is from sending a write until a client has a message that
shows it. The settings of trickle are the defaults, and the writer and the clients share the machine with the server."""

import random
import selectors
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from support import Cluster, Session
from support.database import Database
from support.live import LiveQuery
from support.services import free_port
from support.sockets import Socket
from support.web import Web, access_token

from .measure import Figure

PORT = free_port()
SETTINGS = {"trickle.http_port": PORT}
USERS, USERS_OF_TENANT, TICKETS_OF_TENANT, WRITES_A_SECOND, SECONDS = 200, 4, 200, 100, 20
QUIET_SECONDS = 5
SCHEMA = """
    CREATE TABLE member (login int, tenant int, PRIMARY KEY (login, tenant));
    CREATE TABLE ticket (id int PRIMARY KEY, tenant int, assignee int, state text, priority int, title text, stamp int);
    CREATE TABLE comment (id int PRIMARY KEY, tenant int, ticket int, body text);
    INSERT INTO member SELECT n, n % {tenants} FROM generate_series(0, {users} - 1) n;
    INSERT INTO ticket SELECT n, n % {tenants}, n % {users}, (ARRAY['open', 'open', 'done'])[1 + n / {users} % 3],
        n % 7, md5(n::text), 0 FROM generate_series(0, {tickets} - 1) n;
    INSERT INTO comment SELECT id, tenant, id, title FROM ticket;
    CREATE INDEX ON ticket (tenant, stamp); CREATE INDEX ON ticket (assignee); CREATE INDEX ON comment (ticket);
    CREATE INDEX ON comment (tenant, id);
    ALTER TABLE ticket ENABLE ROW LEVEL SECURITY; ALTER TABLE comment ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON ticket USING (tenant IN (SELECT tenant FROM member WHERE login = {me}));
    CREATE POLICY own ON comment USING (tenant IN (SELECT tenant FROM member WHERE login = {me}));
    GRANT SELECT ON member, ticket, comment TO visitor
"""
ME = "current_setting('app.login')::int"
# Each write changes the first of them for every user of its tenant. $1 is the user's number.
QUERIES = [
    "SELECT id, title, stamp FROM ticket ORDER BY stamp DESC, id LIMIT 20",
    "SELECT id, title, stamp FROM ticket WHERE assignee = $1 AND state = 'open' ORDER BY stamp DESC, id LIMIT 20",
    "SELECT id, title FROM ticket WHERE state = 'open' ORDER BY id DESC LIMIT 20",
    "SELECT id, title FROM ticket WHERE state = 'open' AND priority = 0 ORDER BY id LIMIT 20",
    "SELECT count(*) FROM ticket WHERE state = 'open'",
    "SELECT count(*) FROM ticket WHERE assignee = $1 AND state = 'open'",
    "SELECT title, state, stamp FROM ticket WHERE id = $1",
    "SELECT id, body FROM comment WHERE ticket = $1 ORDER BY id LIMIT 50",
    "SELECT id, body FROM comment ORDER BY id DESC LIMIT 10",
    f"SELECT tenant AS id FROM member WHERE login = {ME} ORDER BY tenant LIMIT 10",
]
WRITE = (
    "UPDATE ticket SET stamp = %s, title = md5(title), state = CASE WHEN %s THEN 'done' ELSE 'open' END WHERE id = %s"
)


def write(session: Session, tickets: int, sent_at: dict[int, float]) -> None:
    chance, start = random.Random(1), time.perf_counter()
    for stamp in range(1, WRITES_A_SECOND * SECONDS + 1):
        time.sleep(max(start + stamp / WRITES_A_SECOND - time.perf_counter(), 0))
        sent_at[stamp] = time.perf_counter()
        session.execute(WRITE, (stamp, chance.random() < 1 / 3, chance.randrange(tickets)))


def connect(database: Database, users: int) -> list[Socket]:
    web, sockets = Web(PORT).wait_until_listening(), []
    with database.connect() as session:
        for login in range(users):
            token = access_token(session, "visitor", settings={"app.login": login})
            sockets.append(socket := Socket(web))
            for number, query in enumerate(QUERIES):
                socket.subscribe(number, token, {"name": f"q{number}", "parameters": [login] * ("$1" in query)})
            while len({number for number, (query,) in socket.queries.items() if "resume_token" in query}) < len(
                QUERIES
            ):
                if error := socket.message().get("error"):
                    raise AssertionError(error)
            # The others' pings are answered as their messages are read.
            if login % 20 == 0:
                for other in sockets:
                    other.socket.pong()
    return sockets


def selector_of(sockets: list[Socket]) -> selectors.BaseSelector:
    selector = selectors.DefaultSelector()
    for socket in sockets:
        selector.register(socket.socket.sock, selectors.EVENT_READ, socket)
    return selector


def skip_keep_alives(sockets: list[Socket]) -> None:
    """A page reads them as they come. Here they have piled up while the others connected."""
    with selector_of(sockets) as selector:
        while waiting := selector.select(0):
            for ready, _ in waiting:
                ready.data.next_frame()


def listen(sockets: list[Socket], writer: Future[None], sent_at: dict[int, float]) -> list[float]:
    """Returns the time of each write to each user of its tenant. It ends once writes and results have both stopped."""
    times, quiet_at = [], 0.0
    with selector_of(sockets) as selector:
        while not writer.done() or time.perf_counter() < quiet_at:
            quiet_at = quiet_at if writer.done() else time.perf_counter() + QUIET_SECONDS
            for ready, _ in selector.select(0.1):
                message = ready.data.next_frame()
                if error := message.get("error"):
                    raise AssertionError(error)
                if "results" in message:
                    quiet_at = time.perf_counter() + QUIET_SECONDS
                for event in message["results"][0]["events"] if message.get("id") == 0 else []:
                    if event["event"] in ("ADD", "UPDATE") and event["data"]["stamp"] > 0:
                        times.append(time.perf_counter() - sent_at[event["data"]["stamp"]])
    return times


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    users = max(int(USERS * scale), USERS_OF_TENANT)
    tenants = users // USERS_OF_TENANT
    tickets = tenants * TICKETS_OF_TENANT
    # This limit and the role's quota keep their defaults unless the scale needs more.
    cluster.restart({"trickle.http_max_connections": max(2 * users, 2000)})
    with cluster.scratch_database() as database:
        session = database.connect()
        session.execute("CREATE ROLE visitor")
        session.execute(f"ALTER ROLE visitor SET trickle.max_live_subscriptions = {max(20 * users, 10_000)}")
        session.execute(SCHEMA.format(users=users, tenants=tenants, tickets=tickets, me=ME))
        session.execute("VACUUM ANALYZE")
        for number, query in enumerate(QUERIES):
            LiveQuery(
                session, query, ["id"] if "LIMIT" in query else [], f"q{number}", scope_settings=["app.login"]
            ).grant()
        start = time.perf_counter()
        sockets = connect(database, users)
        yield Figure(
            "connecting", time.perf_counter() - start, f"for {users * len(QUERIES):,} subscriptions", unit=" s"
        )

        counted = "SELECT sum(full_requeries) FROM trickle.live_queries"
        before, sent_at = session.value(counted), dict[int, float]()
        skip_keep_alives(sockets)
        # The writer takes this session: psycopg could not wait on one that was opened after a thousand sockets.
        with ThreadPoolExecutor(1) as thread:
            writer = thread.submit(write, session, tickets, sent_at)
            times = listen(sockets, writer, sent_at)
            writer.result()
        yield Figure("requeries", float(session.value(counted) - before) / len(sent_at), "for each write", unit="")
        session.execute("SET ROLE visitor")
        for login, socket in enumerate(sockets):
            session.execute(f"SET app.login = {login}")
            for number, query in enumerate(QUERIES):
                own = session.rows(f"SELECT to_jsonb(q) FROM ({query.replace('$1', str(login))}) q")
                if socket.rows[number] != [[row for (row,) in own]]:
                    raise AssertionError(f"a client's rows differ from those of: {query}")
            socket.socket.shutdown()
        cuts = statistics.quantiles(times, n=100)
        detail = f"at p99; {cuts[49] * 1000:.1f} ms at p50, of {len(times):,} deliveries"
        yield Figure("write to client", cuts[98] * 1000, detail, at_most=100, unit=" ms")
