"""Loads documents into each service with its own bulk client, from files that are ready beforehand."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path

from support.clients import http_json, jetstream, stored_messages
from support.database import Row
from support.destinations import Destination, Kafka, Nats, OpenSearch, Webhook

from .measure import timed

# Each row's key, and its JSON.
Documents = list[Row]
BULK_SIZE = 5000


def run(*command: object, source: Path | None = None) -> None:
    with open(source or "/dev/null", "rb") as file:
        subprocess.run(list(map(str, command)), stdin=file, stdout=subprocess.DEVNULL, check=True)


def redis_cli(destination: Destination, documents: Documents, folder: Path) -> float:
    commands = (
        f"*3\r\n$3\r\nSET\r\n${len(str(key)) + 5}\r\npeer:{key}\r\n${len(row)}\r\n{row}\r\n" for key, row in documents
    )
    (file := folder / "commands").write_bytes("".join(commands).encode())
    return timed(lambda: run("redis-cli", "-u", destination.options()["url"], "--pipe", source=file))


def nats_publish(destination: Destination, documents: Documents, folder: Path) -> float:
    assert isinstance(destination, Nats)
    run("cc", "-O2", "-o", folder / "publish", Path(__file__).with_name("nats_publish.c"), "-lnats")
    (file := folder / "lines").write_text("".join(f"{row}\n" for _, row in documents))
    jetstream(destination.port, "STREAM.CREATE.peer", name="peer", subjects=["peer"])
    manner = ["chained"] if "change_id" in json.loads(documents[0][1]) else []
    seconds = timed(lambda: run(folder / "publish", destination.options()["url"], "peer", *manner, source=file))
    if jetstream(destination.port, "STREAM.INFO.peer")["state"]["messages"] != len(documents):
        raise AssertionError("the bulk client has lost messages")
    return seconds


def curl_posts(url: str, documents: Documents, body_of: Callable[[Documents], str], folder: Path) -> float:
    arguments: list[str] = []
    for start in range(0, len(documents), BULK_SIZE):
        (file := folder / f"bulk{start}").write_text(body_of(documents[start : start + BULK_SIZE]))
        arguments += ["--next", "-sSf", "--noproxy", "*", "-H", "Content-Type: application/json"]
        arguments += ["--data-binary", f"@{file}", url]
    return timed(run, "curl", *arguments[1:])


def as_messages(destination: Destination, documents: Documents) -> Documents:
    """Each in the envelope of the latest change that a log has been given."""
    if isinstance(destination, Nats):
        last = jetstream(destination.port, "STREAM.INFO.trickle_out")["state"]["last_seq"]
        text, member = stored_messages(destination.port, "trickle_out", range(last, last + 1))[0]["data"], "new"
    elif isinstance(destination, Kafka):
        text, member = destination.messages("orders")[-1]["payload"], "after"
    else:
        assert isinstance(destination, Webhook)
        change = http_json(destination.port, "GET", "/latest")["data"]["transactions"][-1]["changes"][-1]
        text, member = json.dumps(change, default=str), "new"
    before, after = json.dumps({**json.loads(text), member: "ROW"}, separators=(",", ":")).split('"ROW"')
    return [(key, before + row + after) for key, row in documents]


def curl_webhook(destination: Destination, documents: Documents, folder: Path) -> float:
    def body_of(some: Documents) -> str:
        return f"[{', '.join(row for _, row in some)}]"

    return curl_posts(destination.options()["url"], documents, body_of, folder)


def curl_bulk(destination: Destination, documents: Documents, folder: Path) -> float:
    def body_of(some: Documents) -> str:
        return "".join(f"{json.dumps({'index': {'_id': str(key)}})}\n{row}\n" for key, row in some)

    assert isinstance(destination, OpenSearch)
    destination.call("PUT", "/peer")
    seconds = curl_posts(f"{destination.options()['url']}/peer/_bulk?filter_path=errors", documents, body_of, folder)
    destination.call("POST", "/_refresh")
    if destination.call("GET", "/peer/_count")["count"] != len(documents):
        raise AssertionError("the bulk client has lost documents")
    return seconds


def kcat(destination: Destination, documents: Documents, folder: Path) -> float:
    assert isinstance(destination, Kafka)
    (file := folder / "lines").write_text("".join(f'{{"id":{key}}}|{row}\n' for key, row in documents))
    settings = ["-X", "enable.idempotence=true", "-X", "partitioner=murmur2_random"]
    # It fails if a message is not stored.
    return timed(destination.kcat, "-P", "-t", destination.topic("peer"), "-K", "|", *settings, "-l", str(file))


# Each returns the seconds that it took.
CLIENTS: dict[str, Callable[[Destination, Documents, Path], float]] = {
    "redis": redis_cli,
    "nats": nats_publish,
    "opensearch": curl_bulk,
    "webhook": curl_webhook,
    "kafka": kcat,
}
