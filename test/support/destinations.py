"""Each destination as its users see it, and as an accident might change it."""

import base64
import json
import os
import subprocess
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import redis  # type: ignore[import]
from psycopg.sql import SQL, Identifier
from psycopg.types.json import Jsonb

from .clients import http_json, jetstream, nats_requests, stored_messages
from .cluster import Cluster
from .database import Session
from .kafka import MockCluster
from .services import LOOPBACK, NatsServer, OpenSearchServer, RedisServer, Service, WebhookReceiver
from .streams import exact_json, frozen
from .waiting import until

# The modules that are built for the server under test.
ALL_KINDS = os.environ.get("TRICKLE_DESTINATIONS", "").split()
# Those that hold their own checkpoint. The others have tests of their own.
KINDS = [kind for kind in ALL_KINDS if kind not in ("webhook", "kafka")]
# What the servers of the tests take at most.
LARGEST_ROW = 1024 * 1024

Document = dict[str, Any]
STRANGE_ROW: Document = {"id": 77, "kind": 0, "amount": 0, "note": "not ours"}


class Destination:
    """The methods that change a row are for a target whose key is the integer `id`."""

    kind: str
    is_keyed = True

    def options(self) -> dict[str, str]:
        raise NotImplementedError

    def rows(self, target: str, sync: str) -> list[Document]:
        raise NotImplementedError

    def put(self, target: str, row: Document) -> None:
        raise NotImplementedError

    def remove(self, target: str, key: int) -> None:
        raise NotImplementedError

    def checkpoint(self, sync: str) -> str:
        raise NotImplementedError

    def set_checkpoint(self, sync: str, text: str) -> None:
        raise NotImplementedError

    def forget_checkpoints(self) -> None:
        """With all else that says whose the rows are, but for their names."""
        raise NotImplementedError

    def occupy(self) -> None:
        """Gives the target item of the sync out a row that no sync has written."""
        self.put("item", STRANGE_ROW)

    def vacate(self) -> None:
        self.remove("item", STRANGE_ROW["id"])

    def dump(self) -> object:
        """It changes with anything that a sync writes."""
        raise NotImplementedError

    def wipe(self) -> None:
        raise NotImplementedError

    def crash(self) -> None:
        raise NotImplementedError

    def start(self) -> None:
        raise NotImplementedError


class Postgres(Destination):
    kind = "postgres"

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.session: Session = cluster.database().connect()

    def options(self) -> dict[str, str]:
        return {"url": f"postgresql:///postgres?host={self.cluster.folder}", "user": "postgres"}

    def rows(self, target: str, sync: str) -> list[Document]:
        name = Identifier(target).as_string(self.session)
        if self.session.value("SELECT to_regclass(%s) IS NULL", (name,)):
            return []
        found = self.session.execute(SQL("SELECT to_jsonb(t.*)::text FROM {} t").format(Identifier(target)))
        return [exact_json(row) for (row,) in found]

    def put(self, target: str, row: Document) -> None:
        self.remove(target, row["id"])
        self.session.execute(
            f"INSERT INTO {target} SELECT * FROM jsonb_populate_record(NULL::{target}, %s)", (Jsonb(row),)
        )

    def remove(self, target: str, key: int) -> None:
        self.session.execute(f"DELETE FROM {target} WHERE id = {key}")

    def checkpoint(self, sync: str) -> str:
        return str(
            self.session.value("SELECT checkpoint FROM trickle_checkpoint WHERE sync = %s AND NOT is_staged", (sync,))
        )

    def set_checkpoint(self, sync: str, text: str) -> None:
        self.session.execute("UPDATE trickle_checkpoint SET checkpoint = %s WHERE sync = %s", (text, sync))

    def forget_checkpoints(self) -> None:
        self.session.execute("DROP TABLE trickle_checkpoint")

    def occupy(self) -> None:
        self.session.execute("CREATE TABLE item (id int PRIMARY KEY, kind int, amount int, note text)")
        super().occupy()

    def dump(self) -> object:
        tables = self.session.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return {name: self.rows(name, "") for (name,) in tables}

    def wipe(self) -> None:
        self.session.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")

    def crash(self) -> None:
        self.cluster.stop("immediate")

    def start(self) -> None:
        self.cluster.start()
        self.session = self.cluster.database().connect()


class Served(Destination):
    scheme: str

    def __init__(self, server: Service) -> None:
        self.server, self.port = server, server.port

    def options(self) -> dict[str, str]:
        return {"url": f"{self.scheme}://{LOOPBACK}:{self.port}"}

    def crash(self) -> None:
        self.server.kill()

    def start(self) -> None:
        self.server.start()


class Redis(Served):
    kind = scheme = "redis"

    @cached_property
    def client(self) -> Any:
        return redis.Redis(LOOPBACK, self.port, decode_responses=True)

    def rows(self, target: str, sync: str) -> list[Document]:
        script = "local all = {} for i, k in ipairs(redis.call('KEYS', ARGV[1])) do all[i] = redis.call('GET', k) end"
        pattern = "".join(f"\\{letter}" if letter.isascii() else letter for letter in target) + ":*"
        return [exact_json(text) for text in self.client.eval(f"{script} return all", 0, pattern)]

    def put(self, target: str, row: Document) -> None:
        self.client.set(f"{target}:{row['id']}", frozen(row))

    def remove(self, target: str, key: int) -> None:
        self.client.delete(f"{target}:{key}")

    def checkpoint(self, sync: str) -> str:
        return str(self.client.get(f"trickle:checkpoint:{sync}"))

    def set_checkpoint(self, sync: str, text: str) -> None:
        self.client.set(f"trickle:checkpoint:{sync}", text)

    def forget_checkpoints(self) -> None:
        self.client.delete(*self.client.keys("trickle:*"))

    def dump(self) -> object:
        keys = set(self.client.keys()) - {"trickle:targets"}
        return {key: self.client.get(key) for key in keys}, self.client.hgetall("trickle:targets")

    def wipe(self) -> None:
        self.client.flushall()

    def start(self) -> None:
        super().start()
        until(lambda: not self.client.info("persistence")["loading"])


def encoded(text: str, kept: str) -> str:
    return "".join(
        chr(b) if chr(b) in f"0123456789abcdefghijklmnopqrstuvwxyz{kept}" else f"%{b:02x}" for b in text.encode()
    )


def applied(changes: Iterable[dict[str, Any]]) -> list[Document]:
    """The rows that a log's changes to one target leave."""
    rows: defaultdict[str, list[Document]] = defaultdict(list)
    for change in changes:
        if change["op"] == "TRUNCATE":
            rows.clear()
        elif change["op"] == "DELETE":
            del rows[frozen(change.get("key", change.get("old")))][-1:]
        elif "key" in change:
            rows[frozen(change["key"])] = [change["new"]]
        else:
            rows[frozen(change["new"])].append(change["new"])
    return [row for equal in rows.values() for row in equal]


class Nats(Served):
    """Its rows are what a consumer would have, which fails on a message that is repeated or out of order."""

    kind = scheme = "nats"
    is_keyed = False

    @staticmethod
    def token(text: str) -> str:
        return encoded(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_-")

    def messages(self, sync: str) -> list[dict[str, Any]]:
        stream = f"trickle_{self.token(sync)}"
        state = jetstream(self.port, f"STREAM.INFO.{stream}").get("state", {"messages": 0})
        found = stored_messages(self.port, stream, range(1, state["messages"] + 1))
        return [{**message, **exact_json(message["data"])} for message in found]

    def rows(self, target: str, sync: str) -> list[Document]:
        messages = self.messages(sync)
        places = [(m["seed"], m["stream_position"], m["ordinal"], m["part"]) for m in messages if not m["is_replay"]]
        assert places == sorted(set(places))
        subject = f"trickle.{self.token(sync)}.{self.token(target)}"
        return applied(message for message in messages if message["subject"] == subject)

    def _stored(self, sync: str) -> list[str]:
        last = jetstream(self.port, "STREAM.MSG.GET.trickle-checkpoints", last_by_subj=f"trickle-checkpoints.{sync}")
        return base64.b64decode(last["message"]["data"]).decode().split(" ", 2)

    def checkpoint(self, sync: str) -> str:
        return self._stored(sync)[2]

    def set_checkpoint(self, sync: str, text: str) -> None:
        nats_requests(self.port, [(f"trickle-checkpoints.{sync}", " ".join([*self._stored(sync)[:2], text]))])

    def forget_checkpoints(self) -> None:
        jetstream(self.port, "STREAM.DELETE.trickle-checkpoints")

    def occupy(self) -> None:
        jetstream(self.port, "STREAM.CREATE.trickle_out", name="trickle_out", subjects=["trickle.out.>"])
        place = {"seed": 0, "stream_position": 0, "ordinal": 0, "part": 0, "is_replay": True}
        nats_requests(self.port, [("trickle.out.item", frozen({**place, "op": "INSERT", "new": STRANGE_ROW}))])

    def vacate(self) -> None:
        jetstream(self.port, "STREAM.DELETE.trickle_out")

    def dump(self) -> object:
        streams = jetstream(self.port, "STREAM.LIST")["streams"]
        return {stream["config"]["name"]: stream["state"]["last_seq"] for stream in streams}

    def wipe(self) -> None:
        for stream in jetstream(self.port, "STREAM.NAMES")["streams"] or []:
            jetstream(self.port, f"STREAM.DELETE.{stream}")


class OpenSearch(Served):
    kind, scheme = "opensearch", "http"

    def call(self, method: str, path: str, body: object = None) -> Any:
        return http_json(self.port, method, path, body)

    def rows(self, target: str, sync: str) -> list[Document]:
        alias = (encoded(target[0], "") + encoded(target[1:], "._-")).replace("%", "%25")
        self.call("POST", f"/{alias}/_refresh")
        found = self.call("POST", f"/{alias}/_search", {"size": 10000})
        return [hit["_source"] for hit in found.get("hits", {"hits": []})["hits"]]

    def put(self, target: str, row: Document) -> None:
        self.call("PUT", f"/{target}/_doc/{row['id']}", row)

    def remove(self, target: str, key: int) -> None:
        self.call("DELETE", f"/{target}/_doc/{key}")

    def checkpoint(self, sync: str) -> str:
        return str(self.call("GET", f"/trickle-checkpoints/_doc/live-{sync}")["_source"]["checkpoint"])

    def set_checkpoint(self, sync: str, text: str) -> None:
        self.call("POST", f"/trickle-checkpoints/_update/live-{sync}", {"doc": {"checkpoint": text}})

    def forget_checkpoints(self) -> None:
        self.call("DELETE", "/trickle-checkpoints")

    def vacate(self) -> None:
        self.call("DELETE", "/item")

    def dump(self) -> object:
        self.call("POST", "/_refresh")
        hits = self.call("POST", "/_search", {"size": 10000})["hits"]["hits"]
        return {(hit["_index"], hit["_id"]): hit["_source"] for hit in hits}, self.call("GET", "/_alias")

    def wipe(self) -> None:
        self.call("DELETE", "/*")

    def is_ready(self) -> bool:
        with suppress(OSError):
            return self.call("GET", "/_cluster/health").get("status") in ("green", "yellow")
        return False

    def start(self) -> None:
        super().start()
        until(self.is_ready, 120)


def webhook_secret(size: int) -> str:
    return f"whsec_{base64.b64encode(os.urandom(size)).decode()}"


class Webhook(Served):
    """Its rows are those of a receiver that applies whole transactions, and fails on a change that is out of order."""

    kind, scheme = "webhook", "http"
    is_keyed = False

    def __init__(self, server: Service, for_speed: bool) -> None:
        super().__init__(server)
        self.secret, self.for_speed = webhook_secret(24), for_speed
        self.wipe()

    def options(self) -> dict[str, str]:
        return {"url": f"{super().options()['url']}/hook/?from=trickle", "secret": self.secret}

    def rule(self, **rules: object) -> None:
        """A request that is not signed with `secret` gets 401, and one over `max_size` 413. One that has the text
        `when` gets `status`, with `headers` and `text`; or no answer if that is 0. For speed, none is looked at."""
        draft = self.server.folder / "draft.json"
        draft.write_text(json.dumps({"secret": None if self.for_speed else self.secret, **rules}))
        draft.chmod(0o644)
        draft.replace(self.server.folder / "rules.json")

    def requests(self) -> list[dict[str, Any]]:
        found = []
        with suppress(FileNotFoundError):
            for line in (self.server.folder / "requests").read_bytes().split(b"\n"):
                # The line of a request that has had no answer may be unfinished.
                with suppress(ValueError):
                    request = json.loads(line)
                    found.append({**request, **exact_json(request["body"])})
        return found

    def changes(self, sync: str) -> list[dict[str, Any]]:
        whole: list[dict[str, Any]] = []
        pending: dict[tuple[int, ...], dict[str, Any]] = {}
        seen: set[tuple[int, ...]] = set()
        latest: tuple[int, ...] = ()
        for data in (each["data"] for each in self.requests() if each["status"] == 204):
            for transaction in data["transactions"] if data["sync"] == sync else []:
                if data["is_replay"]:
                    whole += transaction["changes"]
                    continue
                head = data["seed"], transaction["stream_position"]
                for change in transaction["changes"]:
                    if (place := (*head, change["ordinal"], change["part"])) not in seen:
                        assert place > latest
                        seen.add(latest := place)
                        pending[place] = change
                if transaction["is_last"]:
                    whole += [pending.pop(place) for place in list(pending) if place[:2] == head]
        return whole

    def rows(self, target: str, sync: str) -> list[Document]:
        return applied(change for change in self.changes(sync) if change["target"] == target)

    def wipe(self) -> None:
        self.rule()
        (self.server.folder / "requests").unlink(missing_ok=True)


class Kafka(Destination):
    """Its rows are what compaction would leave. No topic is deleted, so each wipe takes a new prefix."""

    kind = "kafka"
    is_keyed = False

    def __init__(self, addresses: str, mock: MockCluster | None = None) -> None:
        self.addresses, self.mock = addresses, mock
        self.port = int(addresses.rpartition(":")[2])
        self.wipe()

    def options(self) -> dict[str, str]:
        return {"url": f"kafka://{self.addresses}", "prefix": self.prefix}

    def topic(self, target: str) -> str:
        return f"{self.prefix}.public.{target}"

    def kcat(self, *arguments: str, input: str = "") -> str:
        command = ["kcat", "-b", self.addresses, *arguments]
        return subprocess.run(command, input=input, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout

    def count_partitions(self, target: str) -> int:
        (topic,) = json.loads(self.kcat("-L", "-J", "-t", self.topic(target)))["topics"]
        return len(topic["partitions"])

    def messages(self, target: str) -> list[dict[str, Any]]:
        """In the order of each partition."""
        if not self.count_partitions(target):
            return []
        lines = self.kcat("-C", "-e", "-q", "-J", "-X", "fetch.wait.max.ms=5", "-t", self.topic(target))
        found = map(json.loads, filter(None, lines.split("\n")))
        return [{**message, "value": message["payload"] and exact_json(message["payload"])} for message in found]

    def rows(self, target: str, sync: str) -> list[Document]:
        last = {message["key"]: message["value"] for message in self.messages(target) if message["key"]}
        return [value["after"] or value for value in last.values() if value]

    def wipe(self) -> None:
        self.prefix = f"test-{uuid.uuid4().hex}"

    def crash(self) -> None:
        if self.mock:
            self.mock.each_broker("set_down")

    def start(self) -> None:
        if self.mock:
            self.mock.each_broker("set_up")


@contextmanager
def running(kind: str, for_speed: bool = False) -> Iterator[Destination]:
    """For tests, a server is small, quick to start, and takes no row over LARGEST_ROW if it can be told so."""
    if kind == "postgres":
        settings = (
            {"shared_buffers": "2GB", "max_wal_size": "8GB", "wal_retrieve_retry_interval": "10ms"}
            if for_speed
            else {"fsync": "off"}
        )
        with Cluster({**settings, "shared_preload_libraries": ""}) as cluster:
            yield Postgres(cluster)
    elif kind == "redis":
        with RedisServer(*([] if for_speed else ["--appendonly", "yes", "--proto-max-bulk-len", LARGEST_ROW])) as store:
            yield Redis(store)
    elif kind == "nats":
        with NatsServer() as broker:
            yield Nats(broker)
    elif kind == "webhook":
        with WebhookReceiver() as receiver:
            yield Webhook(receiver, for_speed)
    elif kind == "kafka" and (addresses := os.environ.get("TRICKLE_KAFKA_BROKERS")):
        yield Kafka(addresses)
    elif kind == "kafka":
        with MockCluster(3) as mock:
            yield Kafka(mock.addresses, mock)
    else:
        jvm = ["-Xms2g", "-Xmx2g"] if for_speed else ["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        with OpenSearchServer(
            *jvm, settings=[] if for_speed else [f"http.max_content_length: {LARGEST_ROW}b"]
        ) as engine:
            search = OpenSearch(engine)
            until(search.is_ready, 120)
            yield search
