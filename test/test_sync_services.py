"""What is particular to Redis and NATS. Those of OpenSearch are in test_sync_conformance.py, to share its server."""

import json
import re

import pytest

from support.checks import raises
from support.clients import jetstream, nats_requests
from support.destinations import Redis
from support.services import LOOPBACK, Proxy, RedisServer, free_port
from support.streams import Group
from support.syncs import CHANGES, Sync, prepare
from support.waiting import WaitPoint, until


@pytest.fixture
def redis(session):
    with RedisServer() as server:
        yield prepare(session, Redis(server))


@pytest.mark.only_for("redis")
def test_redis_keys_are_as_documented_and_others_are_left_alone(session, redis):
    redis.client.mset({"items:1": "own", "shop:item": "own", "shop:item:stale": "old"})
    session.execute(
        "CREATE TABLE pair (a text, b int, PRIMARY KEY (a, b)); INSERT INTO pair VALUES ('x:%', 1), ('', 2)"
    )
    session.execute("DELETE FROM item WHERE id > 1; SELECT trickle.alter_stream('s', '{item, pair}')")
    sync = Sync(session, redis).create(targets={"item": "shop:item"}, on_existing="replace")
    sync.catch_up(target="shop:item")
    assert set(redis.client.keys()) == {
        "items:1",
        "shop:item",
        "shop:item:1",
        "pair:x%3A%25:1",
        "pair:%:2",
        "trickle:checkpoint:out",
        "trickle:targets",
    }
    assert redis.client.get("shop:item:1") == '{"id": 1, "kind": 1, "amount": 1, "note": null}'
    redis.client.rename("pair:x%3A%25:1", "pair:nonsense")
    assert sync.reconcile() == [({"_id": "nonsense"}, "EXTRA"), ({"a": "x:%", "b": 1}, "MISSING")]


@pytest.mark.only_for("redis")
def test_redis_rows_as_hashes(session, redis):
    sync = Sync(session, redis).create(format="columns")
    session.execute("UPDATE item SET note = 'hey' WHERE id <= 2")
    until(lambda: redis.client.hgetall("item:2") == {"id": "2", "kind": "2", "amount": "2", "note": "hey"})
    session.execute("UPDATE item SET note = NULL WHERE id = 1")
    until(lambda: redis.client.hgetall("item:1") == {"id": "1", "kind": "1", "amount": "1"})
    redis.client.hset("item:3", "more", 1)
    redis.client.set("item:4", "a string")
    assert sync.reconcile(repair=True) == [({"id": 3}, "DIFFERENT"), ({"id": 4}, "DIFFERENT")]
    assert sync.reconcile() == []


@pytest.mark.slow
@pytest.mark.only_for("redis")
def test_redis_that_restarts_from_an_older_dump_is_replayed_to(session, redis):
    sync = Sync(session, redis).create()
    sync.catch_up()
    redis.client.save()
    session.execute(CHANGES)
    sync.catch_up()
    redis.crash()
    redis.start()
    sync.catch_up()
    assert sync.reseeds() == (0, None)


@pytest.mark.only_for("redis")
@pytest.mark.parametrize("form", ["json", "columns"])
def test_redis_that_is_full_is_waited_for(session, redis, form):
    sync = Sync(session, redis).create(on_error="quarantine", format=form)
    sync.wait_for("NOT is_in_snapshot")
    redis.client.config_set("maxmemory", 1)
    before = redis.checkpoint("out"), set(redis.client.keys())
    session.execute(CHANGES)
    sync.wait_for("last_error ~ 'OOM' OR acknowledged_position = 2")
    assert (redis.checkpoint("out"), set(redis.client.keys())) == before
    redis.client.config_set("maxmemory", 0)
    sync.wait_for("acknowledged_position = 2")
    assert sync.reconcile() == [] and sync.quarantined() == []


@pytest.mark.only_for("redis")
def test_redis_that_evicts_is_refused_and_what_it_has_evicted_comes_back(session, redis):
    redis.client.execute_command("CONFIG SET", "maxmemory-policy", "allkeys-lru", "maxmemory", "1gb")
    sync = Sync(session, redis).create()
    sync.wait_for("last_error ~ 'noeviction' OR NOT is_in_snapshot")
    assert redis.client.keys() == []
    redis.client.config_set("maxmemory-policy", "noeviction")
    sync.catch_up()

    sync.pause()
    # A key with a time to live is the only one that this policy evicts.
    redis.client.expire("item:1", 1000)
    redis.client.execute_command("CONFIG SET", "maxmemory-policy", "volatile-lru", "maxmemory", "1")
    until(lambda: not redis.client.exists("item:1"))
    redis.client.execute_command("CONFIG SET", "maxmemory-policy", "allkeys-lru", "maxmemory", "1gb")
    sync.alter("ACTIVE")
    sync.wait_for("last_error ~ 'noeviction'")
    redis.client.config_set("maxmemory-policy", "noeviction")
    sync.catch_up()


@pytest.mark.only_for("redis")
def test_server_that_is_pointed_at_another_store_leaves_its_keys_alone(session, redis):
    sync = Sync(session, redis).create()
    sync.catch_up()
    with RedisServer() as server:
        sync.destination = elsewhere = Redis(server)
        elsewhere.occupy()
        before = elsewhere.dump()
        session.execute(f"ALTER SERVER far OPTIONS (SET url '{elsewhere.options()['url']}'); {CHANGES}")
        sync.wait_for_refusal()
        assert elsewhere.dump() == before
        elsewhere.vacate()
        sync.catch_up()


@pytest.mark.only_for("redis")
def test_redis_cluster_is_refused(session, redis):
    with RedisServer("--cluster-enabled", "yes", "--cluster-port", free_port()) as clustered:
        session.execute(f"ALTER SERVER far OPTIONS (SET url '{Redis(clustered).options()['url']}')")
        Sync(session, redis).create().wait_for("last_error ~ 'Cluster is not supported'")


@pytest.mark.only_for("redis")
@pytest.mark.parametrize("password", ["hunter22", "zq", "zq" * 100], ids=len)
def test_redis_password_that_is_echoed_is_hidden(session, redis, password):
    with RedisServer("--rename-command", "AUTH", "LOGIN") as echoing:
        session.execute(f"ALTER SERVER far OPTIONS (SET url '{Redis(echoing).options()['url']}')")
        session.execute(f"ALTER USER MAPPING FOR PUBLIC SERVER far OPTIONS (password '{password}')")
        sync = Sync(session, redis).create()
        error = until(lambda: sync.shown("last_error"))
        assert "**" in error and password[:4] not in error


@pytest.mark.only_for("nats")
def test_nats_messages_have_the_streams_change_ids(session, nats):
    session.execute("CREATE TABLE loose (line text); SELECT trickle.alter_stream('s', '{item, loose}'); TRUNCATE item")
    sync, group = Sync(session, nats).create(), Group.create(session)
    session.execute("INSERT INTO item VALUES (1); UPDATE item SET kind = 1; UPDATE item SET id = 2")
    session.execute("INSERT INTO loose VALUES ('a'); UPDATE loose SET line = 'b'")
    sync.catch_up("TABLE loose", "loose")
    messages = [message for message in nats.messages("out") if not message["is_snapshot"]]
    assert [
        message["op"] + "." * message["is_last"] for message in messages
    ] == "INSERT UPDATE DELETE INSERT. INSERT DELETE INSERT.".split()
    assert list(dict.fromkeys(message["change_id"] for message in messages)) == [
        change.change_id for change in group.read()
    ]
    ids = [re.search(r"Nats-Msg-Id: (\S+)", message["hdrs"])[1] for message in messages]
    assert len(set(ids)) == len(ids) and all(each.endswith(m["change_id"]) for each, m in zip(ids, messages))
    assert messages[-2]["old"] == {"line": "a"}


@pytest.mark.only_for("nats")
def test_nats_order_holds_when_a_full_stream_refuses_part_of_a_burst(session, nats):
    limits = {"name": "trickle_out", "subjects": ["trickle.out.>"], "discard": "new", "duplicate_window": 100_000_000}
    jetstream(nats.port, "STREAM.CREATE.trickle_out", **limits, max_bytes=20_000)
    sync = Sync(session, nats).create(on_error="quarantine")
    sync.catch_up()
    # The small ones after the large one would fit.
    session.execute(
        "INSERT INTO item SELECT n, 0, 0, repeat('x', 20000 * (n = 13)::int) FROM generate_series(10, 16) n"
    )
    sync.wait_for("last_error ~ 'maximum bytes' AND failure_count > 1")
    assert [message["key"]["id"] for message in nats.messages("out")[-3:]] == [10, 11, 12]
    jetstream(nats.port, "STREAM.UPDATE.trickle_out", **limits, max_bytes=-1)
    sync.catch_up()
    assert len(nats.messages("out")) == 1 + 9 + 7 and sync.quarantined() == []


@pytest.mark.only_for("nats")
def test_nats_drops_what_comes_twice_if_its_last_message_is_gone(database, session, nats):
    sync = Sync(session, nats).create()
    sync.catch_up()
    before = nats.checkpoint("out")
    with WaitPoint(database, "sync_written") as stop:
        session.execute("UPDATE item SET amount = 0")
        until(stop.stopped)
        nats.set_checkpoint("out", before)
        jetstream(nats.port, "STREAM.PURGE.trickle_out")
        session.execute("SELECT pg_terminate_backend(%s, 10000)", stop.stopped())
    session.execute("DELETE FROM item WHERE id = 1")
    sync.wait_for("acknowledged_position = 3")
    assert jetstream(nats.port, "STREAM.INFO.trickle_out")["state"]["messages"] == 1


@pytest.mark.only_for("nats")
def test_nats_stream_that_acknowledges_nothing_is_refused(session, nats):
    jetstream(nats.port, "STREAM.CREATE.trickle_out", name="trickle_out", subjects=["trickle.out.>"], no_ack=True)
    Sync(session, nats).create().wait_for("last_error ~ 'no_ack'")


@pytest.mark.only_for("nats")
def test_nats_never_hears_of_a_row_that_the_transform_leaves_out(session, nats):
    query = "SELECT id, amount FROM item WHERE amount > 100"
    sync = Sync(session, nats).create(transform=query)
    for change in ["SET amount = amount + 1", "SET amount = 101 WHERE id = 1", "SET amount = 0, id = -id"]:
        session.execute(f"UPDATE item {change}")
    session.execute("DELETE FROM item")
    sync.wait_for("acknowledged_position = 5")
    assert [(m["op"], m["key"]) for m in nats.messages("out")[1:]] == [("INSERT", {"id": 1}), ("DELETE", {"id": 1})]


class Meddler(Proxy):
    """Before the message with the key 11, it calls `meddle`. What that returns is the answer, in the server's place."""

    def __init__(self, session, nats, meddle):
        super().__init__(nats.port)
        self.meddle = meddle
        session.execute(f"ALTER SERVER far OPTIONS (SET url 'nats://{LOOPBACK}:{self.port}')")

    def pass_requests(self, client, server):
        subscriptions = {}
        with client.makefile("rb") as requests:
            while line := requests.readline():
                verb, *words = line.decode().split()
                body = requests.read(int(words[-1]) + 2) if verb.endswith("PUB") else b""
                if verb == "SUB":
                    subscriptions[words[0].rstrip("*")] = words[-1]
                if not (answer := b'"key": {"id": 11}' in body and self.meddle()):
                    server.sendall(line + body)
                elif len(words) == 4:
                    number = subscriptions[words[1].rstrip("0123456789")]
                    client.sendall(f"MSG {words[1]} {number} {len(answer)}\r\n{answer}\r\n".encode())


def last_sequence(nats):
    return jetstream(nats.port, "STREAM.INFO.trickle_out")["state"]["last_seq"]


@pytest.mark.only_for("nats")
def test_nats_duplicate_with_no_sequence_is_not_taken_as_stored(session, nats):
    answer = json.dumps({"stream": "trickle_out", "seq": 0, "duplicate": True})
    with Meddler(session, nats, lambda: answer):
        sync = Sync(session, nats).create()
        sync.catch_up()
        session.execute("INSERT INTO item VALUES (10), (11)")
        sync.wait_for("status = 'RETRYING' OR acknowledged_position = 2")
        assert sync.shown("acknowledged_position") == 1
        answer = None
        sync.catch_up()
    assert sync.reseeds() == (0, None)


@pytest.mark.only_for("nats")
def test_nats_messages_are_chained_by_sequence_and_a_gap_is_mended(session, nats):
    def take_its_place():
        if not sync.reseeds()[0]:
            until(lambda: last_sequence(nats) == 11)
            nats.occupy()

    sync = Sync(session, nats)
    with Meddler(session, nats, take_its_place):
        sync.create().catch_up()
        for sequence, message in enumerate(nats.messages("out")):
            assert "Last-Msg-Id" not in message["hdrs"] and f"Last-Sequence: {sequence}\r" in message["hdrs"]
        session.execute("INSERT INTO item VALUES (10), (11), (12)")
        sync.catch_up()
    assert sync.reseeds()[0] == 1


@pytest.mark.only_for("nats")
def test_nats_stream_is_known_by_its_messages_and_not_by_its_time_of_creation(session, nats):
    sync = Sync(session, nats).create()
    sync.catch_up()
    sync.pause()
    nats_requests(nats.port, [("trickle-checkpoints.out", f"1 {last_sequence(nats)} {nats.checkpoint('out')}")])
    session.execute(CHANGES)
    sync.alter("ACTIVE")
    sync.catch_up()
    assert sync.reseeds() == (0, None)

    sync.pause()
    count = last_sequence(nats)
    nats.vacate()
    for _ in range(count):
        nats.occupy()
    session.execute(CHANGES)
    sync.alter("ACTIVE")
    sync.wait_for_refusal()


@pytest.mark.only_for("nats")
@pytest.mark.parametrize("backlog", ["UPDATE item SET amount = 0", "UPDATE item SET note = repeat('x', 300)"])
def test_dropping_what_a_log_has_yet_to_get_needs_a_confirmation(session, nats, backlog):
    sync = Sync(session, nats).create(on_error="quarantine", max_document_size=200)
    sync.catch_up()
    if "note" in backlog:
        session.execute(backlog)
        sync.wait_for("acknowledged_position = 2")
    else:
        sync.pause()
        session.execute(backlog)
    with raises("22023", "confirm"):
        session.execute("SELECT trickle.drop_sync('out')")
    with raises("22023", "confirm"):
        sync.drop(confirm="other")
    sync.drop(confirm="out")
    assert session.rows("TABLE trickle.syncs") == []


@pytest.mark.only_for("redis")
def test_redis_shows_a_transaction_of_many_batches_at_once(database, session, redis):
    session.execute("INSERT INTO item SELECT generate_series(10, 60000)")
    sync = Sync(session, redis).create()
    sync.wait_for("NOT is_in_snapshot")

    def notes():
        return {json.loads(row)["note"] for row in redis.client.mget("item:1", "item:60000")}

    with WaitPoint(database, "sync_written_in_part") as stop:
        session.execute("UPDATE item SET note = 'new'")
        until(stop.stopped)
        stop.let_one_pass()
        assert notes() == {None}
    until(lambda: "new" in notes())
    assert notes() == {"new"} and redis.client.keys("trickle:step:*") == []


@pytest.mark.slow
@pytest.mark.only_for("redis")
def test_health_says_when_a_transaction_was_too_large_for_redis_to_show_at_once(session, redis):
    sync = Sync(session, redis).create(columns=["kind"])
    sync.wait_for("NOT is_in_snapshot")
    session.execute("INSERT INTO item SELECT generate_series(10, 600000)")
    until(lambda: session.rows("SELECT FROM trickle.health() WHERE problem ~ 'in parts'"), 120)
    assert redis.client.dbsize() == 600_000 + 2


@pytest.mark.only_for("redis")
@pytest.mark.parametrize("format", ["json", "columns"])
def test_redis_keys_can_have_a_time_to_live(session, redis, format):
    with raises("HV024"):
        session.execute("ALTER SERVER far OPTIONS (ttl '0')")
    session.execute("ALTER SERVER far OPTIONS (ttl '3600')")
    sync = Sync(session, redis).create(format=format)
    sync.rebuild()
    sync.wait_for("rebuild_status IS NULL AND NOT is_in_snapshot")
    assert 3000 < redis.client.ttl("item:1") <= 3600 and redis.client.ttl("trickle:checkpoint:out") == -1


@pytest.mark.only_for("nats")
def test_nats_subjects_can_end_in_the_key(session, nats):
    session.execute("ALTER SERVER far OPTIONS (subjects 'key'); DELETE FROM item WHERE id > 1")
    sync = Sync(session, nats).create()
    session.execute("UPDATE item SET id = -2")
    until(lambda: len(nats.messages(sync.name)) == 4)
    assert [message["subject"].removeprefix("trickle.out.item") for message in nats.messages(sync.name)] == [
        "",
        ".1",
        ".1",
        ".-2",
    ]


@pytest.mark.only_for("redis")
def test_redis_checkpoint_does_not_pass_a_write_that_fails_within_exec(database, session, redis):
    session.execute("INSERT INTO item SELECT generate_series(10, 60000)")
    sync = Sync(session, redis).create()
    sync.wait_for("NOT is_in_snapshot")
    with WaitPoint(database, "sync_written_in_part") as stop:
        session.execute("UPDATE item SET note = 'new' WHERE id < 1000; DELETE FROM item WHERE id >= 1000")
        until(stop.stopped)
        # Redis checks a queued command again when it runs it.
        redis.client.execute_command("ACL SETUSER default -mset")
    sync.wait_for("last_error ~ 'NOPERM'")
    redis.client.execute_command("ACL SETUSER default +mset")
    sync.catch_up()
