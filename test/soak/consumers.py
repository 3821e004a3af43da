"""Applications that follow the market. Each outlives the server's crashes, and keeps its own copy of something."""

from collections import Counter
from contextlib import suppress
from http.client import HTTPException
from typing import Any

import psycopg

from support import Session
from support.destinations import Destination
from support.live import LiveQuery
from support.outputs import Consumer, refresh_graph
from support.streams import Group, create_stream, exact_json, frozen
from support.syncs import Sync, create_server
from support.web import Web, access_token

from .market import EXTERNAL, REDEFINED, TRUTHS

COLUMNS = {
    "orders": ["id", "customer", "product", "amount", "note"],
    "customer": ["id", "region", "boss", "name"],
    "product": ["id", "category", "price"],
    "by_customer": ["id", "region", "orders", "spent"],
}

TALLY = """
    CREATE TABLE tally (product int PRIMARY KEY, amount bigint NOT NULL);
    CREATE FUNCTION keep_tally(changes jsonb) RETURNS void LANGUAGE plpgsql AS $$
    DECLARE
        change jsonb;
    BEGIN
        FOR change IN SELECT jsonb_array_elements(changes) LOOP
            DELETE FROM tally WHERE change ->> 'op' IN ('SNAPSHOT_BEGIN', 'TRUNCATE');
            INSERT INTO tally
            SELECT (r ->> 'product')::int, sum(sign * (r ->> 'amount')::int)
            FROM (VALUES (change -> 'old', -1), (change -> 'new', 1)) v (r, sign) WHERE r ? 'amount' GROUP BY 1
            ON CONFLICT (product) DO UPDATE SET amount = tally.amount + excluded.amount;
        END LOOP;
    END $$;
    SELECT trickle.create_transformation('tally', 's', 'keep_tally(jsonb)',
        '{"start": "SNAPSHOT", "tables": ["orders"]}')
"""


def selected(table: str) -> str:
    return f"SELECT {', '.join(COLUMNS[table])} FROM {table}"


def as_json(session: Session, query: str) -> Counter[str]:
    return Counter(frozen(exact_json(row)) for (row,) in session.rows(f"SELECT to_jsonb(q)::text FROM ({query}) q"))


class Follower:
    # How many changes it has applied one by one, where it could also have started afresh.
    changes = 0

    def step(self, session: Session) -> None:
        """Takes what there is, and does what an operator would if it has stopped."""

    def copy_and_truth(self, session: Session) -> tuple[Any, Any]:
        raise NotImplementedError


class StreamTables(Follower):
    """Only the scheduler brings them up to date for this."""

    def copy_and_truth(self, session: Session) -> tuple[Any, Any]:
        shown = "SELECT stream_table::text, query FROM trickle.stream_tables WHERE stream_table::text = ANY (%s)"
        queries = TRUTHS | {name: query for name, query in session.rows(shown, (REDEFINED,))}
        return (
            {name: session.contents(f"TABLE {name}") for name in queries},
            {
                name: session.contents(session.value("SELECT trickle.graph_sql(%s)", (queries[name],)))
                for name in queries
            },
        )


class Deltas(Follower):
    def __init__(self, session: Session) -> None:
        self.consumer = Consumer(session, "sold").resnapshot()
        # The batches that the copy has, if their acknowledgement has been lost.
        self.applied_through = 0

    def step(self, session: Session) -> None:
        consumer = self.consumer
        consumer.session = session
        refresh_graph(session, "sold")
        state = consumer.status().state
        if state == "INVALIDATED":
            with session.transaction():
                consumer.call("drop_output_delta_consumer")
                consumer = Consumer(session, "sold")
            self.consumer = consumer
        batches = consumer.batches() if state == "ACTIVE" else []
        if state != "ACTIVE" or any(batch.mode != "EXACT" for batch in batches):
            consumer.resnapshot()
            self.applied_through = 0
            return
        for batch in batches:
            if batch.batch_token > self.applied_through:
                consumer.apply(batch)
                self.applied_through = batch.batch_token
                self.changes += 1
            consumer.call("ack_output_delta", batch.batch_token)
        assert consumer.copy == session.contents("TABLE sold")

    def copy_and_truth(self, session: Session) -> tuple[Any, Any]:
        return self.consumer.copy, session.contents(EXTERNAL)


class Reader(Follower):
    def __init__(self, session: Session) -> None:
        self.group = Group.create(session, "SNAPSHOT", columns=COLUMNS)
        self.unacknowledged: set[str] = set()

    def step(self, session: Session) -> None:
        group = self.group
        group.session = session
        group.lease()
        try:
            rows = group.read_all()
        except psycopg.Error as error:
            if error.sqlstate not in ("TK043", "TK045"):
                raise
            group.alter("ACTIVE")
            return
        for row in rows:
            if row.change_id not in self.unacknowledged:
                group.mirror.apply(row)
                self.unacknowledged.add(row.change_id)
                self.changes += row.op in ("INSERT", "UPDATE", "DELETE")
        if rows:
            group.ack(rows[-1].stream_position)
            self.unacknowledged.clear()

    def copy_and_truth(self, session: Session) -> tuple[Any, Any]:
        return (
            {table: +self.group.mirror.tables[f"public.{table}"] for table in COLUMNS},
            {table: as_json(session, selected(table)) for table in COLUMNS},
        )


class Tally(Follower):
    def __init__(self, session: Session) -> None:
        session.execute(TALLY)

    def step(self, session: Session) -> None:
        session.execute(
            """SELECT trickle.alter_transformation(name, 'ACTIVE') FROM trickle.transformations
            WHERE status = 'PAUSED' AND poison_change_id IS NULL"""
        )

    def copy_and_truth(self, session: Session) -> tuple[Any, Any]:
        truth = "SELECT product, sum(amount) FROM orders GROUP BY 1 HAVING sum(amount) <> 0"
        return session.contents("SELECT * FROM tally WHERE amount <> 0"), session.contents(truth)


class Synced(Follower):
    def __init__(self, session: Session, destination: Destination) -> None:
        kind = destination.kind
        # A log keeps every message, and all are read back for each comparison.
        self.tables = list(COLUMNS) if destination.is_keyed else ["product"]
        create_server(session, kind, destination.options(), name=kind)
        columns = {table: COLUMNS[table] for table in self.tables}
        self.sync = Sync(session, destination, kind).create(
            server=kind, tables=self.tables, columns=columns, on_schema_change="rebuild"
        )

    def copy_and_truth(self, session: Session) -> tuple[Any, Any]:
        return (
            {table: self.sync.contents(table) for table in self.tables},
            {table: as_json(session, selected(table)) for table in self.tables},
        )


class Live(Follower):
    QUERIES = {
        "largest": "SELECT id, amount FROM orders WHERE customer = $1 ORDER BY amount DESC, id LIMIT 5",
        "leaders": "SELECT id, spent FROM by_customer WHERE region = $1 ORDER BY spent DESC, id LIMIT 5",
        "friends": "SELECT DISTINCT * FROM GRAPH_TABLE (social MATCH (a WHERE a.region = $1)-[]->(b) "
        "COLUMNS (b.id, b.region)) ORDER BY id LIMIT 9",
    }

    def __init__(self, session: Session) -> None:
        queries = [LiveQuery(session, query, name=name) for name, query in self.QUERIES.items()]
        self.subscriptions = [query.subscribe(value) for query in queries for value in (2, 3, 4)]

    def step(self, session: Session) -> None:
        for subscription in self.subscriptions:
            subscription.session = session
            self.changes += sum(kind not in ("INITIAL", "RESET") for kind in subscription.kinds())

    def copy_and_truth(self, session: Session) -> tuple[Any, Any]:
        return [each.rows for each in self.subscriptions], [each.expected() for each in self.subscriptions]


class Browser(Follower):
    """Follows a live query over HTTP, and scrapes the metrics."""

    def __init__(self, session: Session, web: Web) -> None:
        self.web, self.token = web, access_token(session, "postgres", ttl="1 day")
        self.list = LiveQuery(session, Live.QUERIES["largest"], name="shown").subscribe(5)

    def step(self, session: Session) -> None:
        # The server may be down, or the stream may have nothing more for now.
        with suppress(OSError, HTTPException, EOFError):
            assert self.web.get("/metrics", self.token).status in (200, 503)
            stream = self.web.follow("shown", self.token, [5], Last_Event_ID=self.list.token)
            try:
                stream.socket.settimeout(0.2)
                while stream.status == 200 and (event := stream.event()).event != "FAILED":
                    self.list.apply(event)
                    self.changes += event.event not in ("INITIAL", "RESET")
            finally:
                stream.close()

    def copy_and_truth(self, session: Session) -> tuple[Any, Any]:
        self.list.session = session
        return self.list.rows, self.list.expected()


class Health(Follower):
    def copy_and_truth(self, session: Session) -> tuple[Any, Any]:
        return session.rows("SELECT * FROM trickle.health() WHERE severity <> 'OK'"), []


def create(session: Session, destinations: list[Destination], web: Web) -> dict[str, Follower]:
    create_stream(session, "orders", "customer", "by_customer", publication="catalogue", resume_window="10s")
    return {
        "stream tables": StreamTables(),
        "output deltas": Deltas(session),
        "stream": Reader(session),
        "transformation": Tally(session),
        "live queries": Live(session),
        "browser": Browser(session, web),
        **{f"sync to {destination.kind}": Synced(session, destination) for destination in destinations},
        "health": Health(),
    }
