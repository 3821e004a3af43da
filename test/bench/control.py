"""The control plane. Clients: 1,000 event streams follow 10 results while a writer changes those for ten seconds;
each must get every event, in order. Memory is the private memory of the HTTP server's processes and the live worker.
Backlog: health() and /metrics with 200,000 transactions waiting / with ten."""

import json
import selectors
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

from support import Cluster
from support.checks import StreamTable
from support.database import Database
from support.live import LiveQuery, Subscription
from support.processes import private_kilobytes
from support.services import free_port
from support.streams import Group, create_stream
from support.web import Web, access_token

from .measure import ABOUT_THE_SAME, Figure, interleave, ratio, timed

SETTINGS = {"trickle.http_port": free_port()}
SCORES = """
    CREATE TABLE score (id int PRIMARY KEY, league int, points int, written_at float8);
    INSERT INTO score SELECT n, n % 10, n, 0 FROM generate_series(0, 999) n;
    CREATE INDEX ON score (league, points)
"""
LEADERS = "SELECT id, points, written_at FROM score WHERE league = $1 ORDER BY points DESC, id LIMIT 10"
WRITE = "UPDATE score SET points = 1000 + %s, written_at = extract(EPOCH FROM clock_timestamp()) WHERE id = %s"


class Client(Subscription):
    """Over HTTP/1.0, whose body comes in no chunks."""

    def __init__(self, query: LiveQuery, web: Web, token: str, league: int) -> None:
        self.query, self.session, self.parameters = query, query.session, [league]
        self.sequence, self.rows, self.unread = 0, [], b""
        self.delays: list[float] = []
        self.socket = web.socket()
        self.socket.sendall(f"GET /live/q?parameters=[{league}]&access_token={token} HTTP/1.0\r\n\r\n".encode())

    def receive(self) -> None:
        data = self.socket.recv(1 << 20)
        *lines, self.unread = (self.unread + data).split(b"\n")
        if not data:
            raise AssertionError("a stream has ended")
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: ")):
            if event["event"] == "RESET":
                raise AssertionError("a client has lost events")
            self.apply(SimpleNamespace(resume_token=None, **event))
            if event["event"] == "ADD":
                self.delays.append(time.time() - event["data"]["written_at"])


def clients(database: Database, web: Web, count: int) -> Iterator[Figure]:
    # Both before the sockets, as psycopg cannot wait on a descriptor above 1023.
    session, writer = database.connect(), database.connect()
    session.execute(SCORES)
    query, selector = LiveQuery(session, LEADERS), selectors.DefaultSelector()
    tokens = [access_token(session, "postgres", live_query="q") for _ in range(count)]
    everyone = [Client(query, web, token, number % 10) for number, token in enumerate(tokens)]
    for client in everyone:
        selector.register(client.socket, selectors.EVENT_READ, client)

    def receive_until(expected: list[list[object]]) -> None:
        while any(client.rows != expected[client.parameters[0]] for client in everyone):
            if not (ready := selector.select(30)):
                raise AssertionError("the clients have not got the results")
            for key, _ in ready:
                key.data.receive()

    def write() -> None:
        for number in range(200):
            writer.execute(WRITE, (number, number * 7 % 1000))
            time.sleep(0.05)

    receive_until([client.expected() for client in everyone[:10]])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            for key, _ in selector.select(0.1):
                key.data.receive()
        writing.result()
    receive_until([client.expected() for client in everyone[:10]])

    processes = session.rows("SELECT pid FROM pg_stat_activity WHERE backend_type ~ '^trickle (http|worker)'")
    megabytes = sum(private_kilobytes(pid) for (pid,) in processes) / 1024
    events = sum(client.sequence for client in everyone)
    yield Figure(
        f"{count} clients",
        megabytes,
        f"{len(processes)} processes, {events} events, none lost",
        at_most=100,
        unit=" MB",
    )
    delays = sorted(delay for client in everyone for delay in client.delays)
    yield Figure(
        "write to client, p50",
        delays[len(delays) // 2] * 1000,
        f"p99 {delays[len(delays) * 99 // 100] * 1000:.0f} ms",
        unit=" ms",
    )
    for client in everyone:
        client.socket.close()


def with_backlog(database: Database, transactions: int) -> Database:
    session = database.connect()
    StreamTable.totals(session, schedule="1h")
    create_stream(session, "item")
    Group.create(session)
    session.execute("SET synchronous_commit = off")
    session.execute(
        f"DO $$ BEGIN FOR n IN 10..{9 + transactions} LOOP INSERT INTO item VALUES (n); COMMIT; END LOOP; END $$"
    )
    return database


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    web = Web(SETTINGS["trickle.http_port"]).wait_until_listening()
    with cluster.scratch_database() as database:
        yield from clients(database, web, max(10, round(1000 * scale)))
    sessions = [with_backlog(cluster.create_database(), size).connect() for size in (round(200_000 * scale), 10)]
    healths = (partial(timed, session.execute, "SELECT * FROM trickle.health()") for session in sessions)
    yield ratio("health()", *interleave(50, *healths), at_most=ABOUT_THE_SAME)
    scrapes = (partial(timed, web.get, "/metrics", access_token(session)) for session in sessions)
    yield ratio("/metrics", *interleave(50, *scrapes), at_most=ABOUT_THE_SAME)
