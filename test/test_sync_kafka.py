"""trickle_kafka, against librdkafka's mock cluster, or the brokers in TRICKLE_KAFKA_BROKERS. kcat is the reader."""

import base64
import shutil
import threading
from contextlib import contextmanager
from decimal import Decimal

import pytest

from support import kafka
from support.checks import ITEMS, raises
from support.destinations import Kafka, running
from support.replication import restored
from support.streams import create_stream, exact_json
from support.syncs import CHANGES, Sync, create_server, prepare
from support.tls import Certificates
from support.waiting import until

pytestmark = pytest.mark.only_for("kafka")


@pytest.fixture(scope="module")
def brokers():
    with running("kafka") as made:
        yield made


@pytest.fixture
def destination(brokers, session):
    return prepare(session, brokers)


@pytest.fixture
def mock(brokers):
    if not brokers.mock:
        pytest.skip("only the mock cluster injects errors")
    yield brokers.mock
    for request in (kafka.PRODUCE, kafka.INIT_PRODUCER_ID, kafka.OFFSET_COMMIT):
        brokers.mock.fail_next(request=request)
    brokers.mock.each_broker("set_rtt", 0)
    brokers.start()


def events_by_key(destination, target="item"):
    """Each as its op, or as - for a tombstone."""
    found = {}
    for message in destination.messages(target):
        found[message["key"]] = found.get(message["key"], "") + (message["value"] or {"op": "-"})["op"]
    return found


def caught_up(session, destination, table, **options):
    create_stream(session, table, name="other")
    sync = Sync(session, destination).create("other", **options)
    sync.wait_for("last_written_at IS NOT NULL AND queued_transactions = 0")
    return sync


def java_partition(key, count):
    """MurmurHash2, with the seed of Kafka's Java client."""
    factor, mask, whole = 0x5BD1E995, 0xFFFFFFFF, len(key) // 4 * 4
    state = 0x9747B28C ^ len(key)
    for at in range(0, whole, 4):
        word = int.from_bytes(key[at : at + 4], "little") * factor & mask
        state = (state * factor ^ (word ^ word >> 24) * factor) & mask
    if key[whole:]:
        state = (state ^ int.from_bytes(key[whole:], "little")) * factor & mask
    state = (state ^ state >> 13) * factor & mask
    return ((state ^ state >> 15) & 0x7FFFFFFF) % count


@pytest.mark.slow
def test_it_passes_the_kit(session, destination):
    results = session.rows("SELECT test, passed, detail FROM trickle.check_destination('far')")
    assert len(results) >= 7 and [each for each in results if not each[1]] == []


def test_changes_have_debeziums_envelope_and_tombstones(session, sync, destination):
    with session.transaction():
        session.execute("UPDATE item SET amount = 7 WHERE id = 1; DELETE FROM item WHERE id = 2")
        session.execute("UPDATE item SET id = 30 WHERE id = 3")
        xid, began = session.rows("SELECT txid_current(), floor(extract(epoch FROM now()) * 1000)")[0]
    sync.catch_up()
    changed = {'{"id":1}': "ru", '{"id":2}': "rd-", '{"id":3}': "rd-", '{"id":30}': "c"}
    assert events_by_key(destination) == {f'{{"id":{n}}}': "r" for n in range(4, 10)} | changed
    values = {(m["key"], m["value"]["op"]): m["value"] for m in destination.messages("item") if m["value"]}
    update, row = values['{"id":1}', "u"], {"id": 1, "kind": 1, "amount": 1, "note": None}
    assert set(update) == {"before", "after", "source", "op", "ts_ms", "transaction"}
    assert (update["before"], update["after"]) == (row, {**row, "amount": 7})
    place = {"name": destination.prefix, "db": session.info.dbname, "schema": "public", "table": "item"}
    assert update["source"].items() >= {**place, "connector": "postgresql", "txId": xid, "snapshot": "false"}.items()
    assert began <= update["source"]["ts_ms"] <= update["ts_ms"] < began + 60_000 and update["source"]["lsn"] > 0
    assert values['{"id":2}', "d"]["after"] is None and values['{"id":2}', "d"]["before"]["amount"] == 2
    assert sorted(v["source"]["snapshot"] for v in values.values() if v["op"] == "r") == ["last"] + ["true"] * 8


def test_keys_go_where_java_clients_put_them(session, destination):
    session.execute(
        """CREATE TABLE "a.b ""é" (x int, region text, PRIMARY KEY (region, x));
        INSERT INTO "a.b ""é" SELECT n, repeat('é", ', n % 5) FROM generate_series(1, 100) n"""
    )
    caught_up(session, destination, '"a.b ""é"')
    messages, count = destination.messages("a.b___"), destination.count_partitions("a.b___")
    assert len(messages) == 100 and r'{"region":"é\", ","x":1}' in [message["key"] for message in messages]
    assert [m["partition"] for m in messages] == [java_partition(m["key"].encode(), count) for m in messages]
    assert {message["value"]["source"]["table"] for message in messages} == {'a.b "é'}


def unscaled(number):
    size = (number if number >= 0 else ~number).bit_length() // 8 + 1
    return base64.b64encode(number.to_bytes(size, "big", signed=True)).decode()


VALUES = [
    ("numeric(10,2)", "42.5", unscaled(4250)),
    ("numeric(10,2)", "-1.28", unscaled(-128)),
    ("numeric(10,2)", "-0.01", unscaled(-1)),
    *[("numeric(20)", str(edge), unscaled(edge)) for edge in (2**63 - 1, 2**63, -(2**63), -(2**63) - 1)],
    ("numeric(5)", "128", unscaled(128)),
    ("numeric(5,-2)", "1200", unscaled(12)),
    ("numeric(5,-2)", "0", unscaled(0)),
    ("numeric", "-1" + "0" * 400 + ".50", {"scale": 2, "value": unscaled(-(10**402) - 50)}),
    ("numeric", "NaN", None),
    ("date", "2018-06-20", 17702),
    ("date", "0001-12-31 BC", -719163),
    ("date", "5874897-12-31", 2145042905),
    ("timestamp", "2018-06-20 15:13:16.945104", 1529507596945104),
    ("timestamp(3)", "1969-12-31 23:59:59.9", -100),
    ("timestamp", "infinity", 9223372036825200000),
    ("timestamptz", "2018-06-20 15:13:16.9+02", "2018-06-20T13:13:16.900000Z"),
    ("timestamptz(0)", "2018-06-20 15:13:16+02", "2018-06-20T13:13:16Z"),
    ("timestamptz(0)", "0044-03-15 10:00+00 BC", "-0043-03-15T10:00:00Z"),
    ("timestamptz(0)", "0001-03-15 10:00+00 BC", "0000-03-15T10:00:00Z"),
    ("timestamptz(1)", "12000-01-01 00:00+00", "+12000-01-01T00:00:00.0Z"),
    ("timestamptz", "-infinity", "-infinity"),
    ("time", "01:00:00.5", 3_600_500_000),
    ("time(0)", "24:00", 86_400_000),
    ("timetz", "01:00:10.5+05:30", "19:30:10.5Z"),
    ("interval", "1 year 2 mons -3 days 00:00:01.5", int((14 * 30.4375 - 3) * 86400e6) + 1_500_000),
    ("interval day to second(3)", "-00:01", -60_000_000),
    ("bytea", "\\x00ff10", "AP8Q"),
    ("jsonb", '{"a": ["}\\"", 1]}', '{"a": ["}\\"", 1]}'),
    ("jsonb[]", '{"[1]",NULL}', ["[1]", None]),
    ("date[]", "{{1970-01-02,NULL},{1970-01-03,1969-12-31}}", [[1, None], [2, -1]]),
    ("text[]", '{"a, b","]"}', ["a, b", "]"]),
    ("text", 'é😀\\"\n: ', 'é😀\\"\n: '),
    ("text", "ends in \\", "ends in \\"),
    ("bigint", "9223372036854775807", 2**63 - 1),
    ("float8", "1.5e300", Decimal("1.5e300")),
    ("boolean", "t", True),
    ("date", None, None),
]


def test_values_are_written_as_debezium_writes_them(session, destination):
    session.execute(f"CREATE TABLE typed ({', '.join(f'c{n} {each[0]}' for n, each in enumerate(VALUES))})")
    session.execute(f"INSERT INTO typed VALUES ({', '.join(['%s'] * len(VALUES))})", [each[1] for each in VALUES])
    caught_up(session, destination, "typed")
    (message,) = destination.messages("typed")
    assert [(*each[:2], message["value"]["after"][f"c{n}"]) for n, each in enumerate(VALUES)] == VALUES


def test_a_domain_and_a_column_of_any_name_are_converted(session, destination):
    session.execute(
        """CREATE DOMAIN day AS date; CREATE TABLE odd ("a\n\t\x01b" day); INSERT INTO odd VALUES ('1970-01-03')"""
    )
    caught_up(session, destination, "odd")
    assert destination.messages("odd")[0]["value"]["after"] == {"a\n\t\x01b": 2}


def test_numbers_that_are_not_finite_are_distinct_keys(session, destination):
    session.execute("CREATE TABLE bound (n numeric PRIMARY KEY); INSERT INTO bound VALUES ('NaN'), ('inf'), ('-inf')")
    caught_up(session, destination, "bound")
    names = ["NAN", "POSITIVE_INFINITY", "NEGATIVE_INFINITY"]
    assert events_by_key(destination, "bound") == {f'{{"n":"{name}"}}': "r" for name in names}


@pytest.mark.slow
def test_a_backlog_with_more_digits_than_its_column_has_now_is_rounded(session, destination):
    session.execute("CREATE TABLE price (amount numeric(10,4))")
    sync = caught_up(session, destination, "price")
    sync.pause()
    session.execute("INSERT INTO price VALUES (1.2349), (1.235), (-9.995), (-0.004)")
    session.execute("ALTER TABLE price ALTER amount TYPE numeric(10,2)")
    sync.rebuild()
    sync.alter("ACTIVE")
    until(lambda: events_by_key(destination, "price") == {None: "cccctrrrr"})
    amounts = [m["value"]["after"]["amount"] for m in destination.messages("price") if m["value"]["after"]]
    assert amounts == [unscaled(number) for number in (123, 124, -1000, 0)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("mode, written", [("string", '["1.50", "NAN"]'), ("double", '[1.50, "NaN"]')])
def test_decimals_can_be_strings_or_numbers(session, destination, mode, written):
    session.execute(f"ALTER SERVER far OPTIONS (decimal_handling '{mode}', compression 'lz4')")
    session.execute("CREATE TABLE price AS SELECT '{1.50,NaN}'::numeric[] AS amounts")
    caught_up(session, destination, "price")
    assert destination.messages("price")[0]["value"]["after"] == {"amounts": exact_json(written)}


@pytest.mark.slow
def test_a_column_that_a_migration_adds_is_converted_too(session, sync, destination):
    sync.alter(on_schema_change="evolve")
    session.execute("ALTER TABLE item ADD due date")
    session.execute("UPDATE item SET due = '1970-01-03'")
    sync.catch_up("SELECT id, kind, amount, note, 2 AS due FROM item")


def test_a_truncate_and_a_rebuild_leave_a_tombstone_for_each_key(session, sync, destination):
    session.execute("DELETE FROM item WHERE id > 2; TRUNCATE item; INSERT INTO item VALUES (1), (20)")
    sync.catch_up()
    sync.rebuild(transform="SELECT * WHERE id < 20")
    sync.catch_up("SELECT * FROM item WHERE id < 20")
    others = {f'{{"id":{n}}}': "rd-" for n in range(3, 10)}
    assert events_by_key(destination) == {None: "t", '{"id":1}': "r-c-r", '{"id":2}': "r-", '{"id":20}': "c-", **others}


@pytest.mark.slow
def test_more_keys_than_fit_in_memory_all_get_their_tombstones(session, destination):
    # Compressed, they fit in what the mock keeps.
    session.execute(
        """ALTER SERVER far OPTIONS (compression 'zstd'); CREATE TABLE wide (name text PRIMARY KEY);
        INSERT INTO wide SELECT repeat('x', 20000) || n FROM generate_series(1, 2000) n"""
    )
    sync = caught_up(session, destination, "wide")
    session.execute("TRUNCATE wide")
    sync.catch_up("TABLE wide", "wide")
    assert sorted(events_by_key(destination, "wide").values()) == ["r-"] * 2000 + ["t"]


@pytest.mark.slow
@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_truncate_can_do_without_its_event(session, mock, sync, destination, is_compacted):
    if is_compacted:
        mock.fail_next(kafka.INVALID_RECORD)
    else:
        session.execute("ALTER SERVER far OPTIONS (truncate_events 'false')")
    session.execute("TRUNCATE item")
    sync.catch_up()
    assert set(events_by_key(destination).values()) == {"r-"}


@pytest.mark.slow
def test_a_table_with_no_key_keeps_its_order_in_one_partition(session, destination):
    session.execute("CREATE TABLE note AS SELECT 1 AS n")
    sync = caught_up(session, destination, "note")
    session.execute("UPDATE note SET n = 2")
    sync.rebuild()
    until(lambda: events_by_key(destination, "note") == {None: "rdctr"})
    assert destination.messages("note")[1]["value"]["before"] == {"n": 1}


def test_a_topic_with_anothers_messages_is_refused_until_it_may_be_replaced(session, destination):
    destination.kcat("-P", "-t", destination.topic("item"), "-K", "|", input='{"id":77}|{"op":"c","after":{"id":77}}')
    sync = Sync(session, destination).create()
    sync.wait_for_refusal()
    assert events_by_key(destination) == {'{"id":77}': "c"}
    sync.alter(on_existing="replace")
    sync.catch_up()


def test_a_new_prefix_does_not_lead_into_anothers_topic(session, sync, destination):
    destination.wipe()
    destination.kcat("-P", "-t", destination.topic("item"), "-K", "|", input='{"id":1}|{"op":"c","after":{"id":1}}')
    session.execute(f"ALTER SERVER far OPTIONS (SET prefix '{destination.prefix}')")
    session.execute("DELETE FROM item WHERE id = 1")
    sync.wait_for("status = 'RETRYING' AND last_error ~ 'item has messages.*on_existing'", 10)
    assert events_by_key(destination) == {'{"id":1}': "c"}
    sync.rebuild(on_existing="replace")
    sync.catch_up()


def test_two_syncs_cannot_start_on_one_empty_topic(session, destination):
    session.execute("TRUNCATE item")
    Sync(session, destination).create()
    with raises("42710", "overlaps"):
        Sync(session, destination, "second").create()
    Sync(session, destination, "second").create(targets={"item": "item"})


def test_a_topic_that_was_empty_is_looked_at_again_before_its_first_message(session, destination):
    session.execute("TRUNCATE item")
    sync = Sync(session, destination).create()
    sync.wait_for("last_written_at IS NOT NULL")
    destination.kcat("-P", "-t", destination.topic("item"), "-K", "|", input='{"id":1}|{"op":"u"}')
    session.execute("INSERT INTO item VALUES (1)")
    sync.wait_for("last_error ~ 'on_existing'")
    assert events_by_key(destination) == {'{"id":1}': "u"}


@contextmanager
def stalled(step):
    """A cluster, and a front that holds back one of the requests by which a sync claims a topic and writes to it."""
    has_stalled, may_go_on = threading.Event(), threading.Event()
    steps = iter(range(1, step + 1))

    class Stall(kafka.Front):
        def forwarded(self, request, server):
            is_step = int.from_bytes(request[:2]) in (kafka.OFFSET_FETCH, kafka.OFFSET_COMMIT, kafka.PRODUCE)
            if is_step and next(steps, None) == step:
                has_stalled.set()
                may_go_on.wait()
            return super().forwarded(request, server)

    with kafka.MockCluster(1) as behind, Stall((destination := Kafka(behind.addresses, behind)).port) as front:
        try:
            yield destination, f"kafka://localhost:{front.port}", has_stalled, may_go_on
        finally:
            may_go_on.set()


def rival(session, destination, amount, timeout="30s", **server):
    session.execute(f"CREATE TABLE item (id int PRIMARY KEY, amount int); INSERT INTO item VALUES (1, {amount})")
    create_stream(session, "item")
    create_server(session, "kafka", {**destination.options(), **server})
    return Sync(session, destination).create(timeout=timeout)


@pytest.mark.parametrize("step", range(1, 8))
def test_only_one_of_two_syncs_that_begin_together_writes_to_a_topic(cluster, session, step):
    with stalled(step) as (destination, url, has_stalled, may_go_on), cluster.scratch_database() as elsewhere:
        slow = rival(session, destination, 1, url=url)
        until(has_stalled.is_set)
        quick = rival(elsewhere.connect(), destination, 2)
        quick.wait_for("last_written_at IS NOT NULL OR last_error IS NOT NULL")
        may_go_on.set()
        # The fifth step shuts the door.
        winner, loser = (slow, quick) if step > 5 else (quick, slow)
        loser.wait_for("failure_count > 1 AND last_error ~ 'on_existing'")
        winner.catch_up()
        assert len({tuple(message["headers"]) for message in destination.messages("item")}) == 1


@pytest.mark.slow
def test_a_sync_does_not_lose_to_a_late_request_of_its_own(session):
    """Its first try at shutting the door lands just after the second try has found that open."""
    is_late, may_land, has_landed = threading.Event(), threading.Event(), threading.Event()

    class Late(kafka.Front):
        def forwarded(self, request, server):
            kind, is_door = int.from_bytes(request[:2]), b"claim.door" in request
            if kind == kafka.OFFSET_COMMIT and is_door and not may_land.is_set():
                is_late.set()
                may_land.wait()
                answer = super().forwarded(request, server)
                has_landed.set()
                return answer
            answer = super().forwarded(request, server)
            if kind == kafka.OFFSET_FETCH and is_door and is_late.is_set():
                may_land.set()
                has_landed.wait()
            return answer

    with kafka.MockCluster(1) as behind, Late((destination := Kafka(behind.addresses, behind)).port) as front:
        try:
            sync = rival(session, destination, 1, "3s", url=f"kafka://localhost:{front.port}")
            sync.catch_up()
        finally:
            may_land.set()
        assert has_landed.is_set()


def test_a_sync_that_is_cut_off_after_its_claim_keeps_the_topic(session, mock, destination):
    session.execute("DELETE FROM item WHERE id > 1")
    mock.fail_next(*[kafka.NOT_AUTHORIZED] * 2)
    Sync(session, destination).create().catch_up()
    assert len(destination.messages("item")) == 1


def test_a_sync_that_may_not_claim_says_so_and_writes_nothing(session, mock, destination):
    mock.fail_next(*[kafka.GROUP_NOT_AUTHORIZED] * 100, request=kafka.OFFSET_COMMIT)
    sync = Sync(session, destination).create()
    sync.wait_for("last_error ~ 'consumer group trickle.claim.*authorization failed'")
    assert destination.messages("item") == []
    sync.alter(on_existing="replace")
    sync.catch_up()


def test_a_truncate_is_the_first_message_of_an_empty_topic(session, destination):
    session.execute("CREATE TABLE more (id int PRIMARY KEY)")
    caught_up(session, destination, "more")
    session.execute("TRUNCATE more")
    until(lambda: events_by_key(destination, "more") == {None: "t"})


def test_a_stray_message_does_not_cost_a_sync_its_topic(session, destination):
    session.execute("DELETE FROM item WHERE id > 1")
    sync = Sync(session, destination).create()
    sync.catch_up()
    sync.pause()
    destination.kcat("-P", "-t", destination.topic("item"), "-K", "|", "-Z", input='{"id":77}|')
    sync.alter("ACTIVE")
    session.execute("UPDATE item SET amount = 100")
    sync.catch_up()


def test_a_namesake_in_another_database_does_not_join_a_topic_but_a_copy_takes_it_over(
    cluster, database, session, destination
):
    session.execute("TRUNCATE item")
    sync = Sync(session, destination).create()
    sync.wait_for("last_written_at IS NOT NULL")
    with cluster.scratch_database() as elsewhere:
        namesake = Sync(elsewhere.connect(), destination)
        namesake.session.execute("CREATE TABLE item (id int PRIMARY KEY)")
        create_stream(namesake.session, "item")
        create_server(namesake.session, "kafka", destination.options())
        namesake.create().wait_for("last_written_at IS NOT NULL")
        session.execute("INSERT INTO item VALUES (1), (2), (3)")
        sync.catch_up()
        namesake.session.execute("INSERT INTO item VALUES (77)")
        namesake.wait_for("last_error ~ 'on_existing'")
    sync.catch_up()
    with restored(cluster, database) as target:
        copy = Sync(target.connect(), destination)
        copy.session.execute("DELETE FROM item WHERE id = 1")
        copy.alter("ACTIVE")
        copy.catch_up()


@pytest.mark.slow
def test_a_target_names_its_topic_and_two_tables_cannot_share_one(session, destination):
    session.execute("CREATE TABLE more (id int PRIMARY KEY); SELECT trickle.create_stream('both', '{item,more}')")
    named = destination.topic("my topic")
    sync = Sync(session, destination).create("both", targets={"item": named, "more": named.replace(" ", "_")})
    sync.wait_for("last_error ~ 'would share topic'")
    sync.drop("out")
    sync.create("both", targets={"item": named}).catch_up(target="my_topic")


@pytest.mark.slow
@pytest.mark.parametrize("error", [kafka.NOT_LEADER, kafka.TIMED_OUT, kafka.NOT_ENOUGH_REPLICAS, kafka.DISCONNECT])
def test_passing_errors_lose_no_change(session, mock, sync, destination, error):
    """The mock checks the sequence numbers of transactional producers only, so it may store a retry twice."""
    for amount in (100, 101):
        mock.fail_next(error, 0, error)
        session.execute(f"UPDATE item SET amount = {amount}")
        sync.catch_up()
    stored = {(m["value"]["after"]["id"], m["value"]["after"]["amount"]) for m in destination.messages("item")}
    assert stored == {(key, amount) for key in range(1, 10) for amount in (key, 100, 101)}


@pytest.mark.slow
def test_nothing_is_sent_without_the_id_of_an_idempotent_producer(session, mock, destination):
    mock.fail_next(*[kafka.CLUSTER_NOT_AUTHORIZED] * 1000, request=kafka.INIT_PRODUCER_ID)
    sync = Sync(session, destination).create(timeout="2s")
    sync.wait_for("last_error ~ 'Cluster authorization failed'")
    assert destination.messages("item") == []
    mock.fail_next(request=kafka.INIT_PRODUCER_ID)
    sync.catch_up()


@pytest.mark.slow
@pytest.mark.parametrize("error, why", [(kafka.NOT_AUTHORIZED, "authorization"), (kafka.OUT_OF_ORDER, "not stored")])
def test_after_a_failed_message_or_a_fatal_error_the_batch_comes_again(session, mock, sync, error, why):
    mock.fail_next(0, *[error] * 1000)
    session.execute("UPDATE item SET amount = 100; UPDATE item SET amount = 101")
    sync.wait_for(f"status = 'RETRYING' AND queued_transactions = 1 AND last_error ~ '{why}'")
    mock.fail_next()
    sync.catch_up()
    assert sync.reseeds() == (0, None)


def test_a_row_that_is_too_large_is_poison_but_an_old_row_is_only_left_out(session, sync, destination):
    session.execute("ALTER SERVER far OPTIONS (max_message_size '2000')")
    session.execute("UPDATE item SET note = repeat('x', 1000) WHERE id = 1; UPDATE item SET amount = 0 WHERE id = 1")
    session.execute("INSERT INTO item (id, note) VALUES (10, ''), (11, repeat('x', 2000)), (12, '')")
    sync.wait_for("status = 'PAUSED' AND last_error ~ 'larger than max_message_size'")
    sync.resolve(change := sync.shown("poison_change_id"), "QUARANTINE")
    sync.catch_up("SELECT * FROM item WHERE id <> 11")
    updates = [m["value"] for m in destination.messages("item") if m["value"]["op"] == "u"]
    assert [update["before"] is None for update in updates] == [False, True]
    session.execute("ALTER SERVER far OPTIONS (DROP max_message_size)")
    sync.resolve(change, "REPLAY")
    sync.catch_up()


@pytest.mark.slow
def test_what_a_broker_refuses_is_sent_in_smaller_pieces_until_one_record_is_poison(session, mock, sync):
    mock.fail_next(kafka.TOO_LARGE, kafka.TOO_LARGE)
    session.execute("INSERT INTO item SELECT generate_series(10, 200)")
    sync.catch_up()
    mock.fail_next(*[kafka.TOO_LARGE] * 1000)
    session.execute("INSERT INTO item VALUES (300), (301)")
    sync.wait_for("poison_change_id IS NOT NULL AND last_error ~ 'Message size too large'")
    mock.fail_next()
    sync.resolve(sync.shown("poison_change_id"), "QUARANTINE")
    sync.catch_up("SELECT * FROM item WHERE id <> 300")


@pytest.mark.slow
@pytest.mark.parametrize("error, why", [(kafka.UNKNOWN_TOPIC, "does not exist"), (kafka.NOT_AUTHORIZED, "authoriz")])
def test_it_waits_for_a_topic_that_it_cannot_use(session, mock, destination, error, why):
    mock.fail_topic(destination.topic("item"), error)
    sync = Sync(session, destination).create()
    sync.wait_for(f"status = 'RETRYING' AND last_error ~ 'item.*{why}'")
    mock.fail_topic(destination.topic("item"), 0)
    sync.catch_up()


@pytest.mark.slow
def test_it_outlasts_an_outage(session, mock, sync, destination):
    sync.alter(timeout="1s")
    destination.crash()
    session.execute(CHANGES)
    sync.wait_for("status = 'RETRYING' AND last_error ~ 'Connection refused'")
    destination.start()
    sync.catch_up()


@pytest.mark.slow
def test_waits_for_slow_brokers_can_be_cut_short(session, mock, sync):
    (worker,) = sync.workers()
    mock.each_broker("set_rtt", 60_000)
    session.execute(CHANGES)
    session.execute("SET statement_timeout = '300ms'")
    with raises("57014"):
        session.execute("SELECT trickle.check_destination('far')")
    session.execute("RESET statement_timeout")
    assert sync.shown("queued_transactions") == 1 and session.value("SELECT pg_terminate_backend(%s, 5000)", (worker,))
    mock.each_broker("set_rtt", 0)
    sync.catch_up()


@pytest.mark.slow
def test_tls_is_verified_and_sasl_logs_in(cluster, session):
    files = Certificates(cluster.folder)
    with kafka.MockCluster(1) as behind:
        destination = Kafka(behind.addresses, behind)
        with kafka.GuardedFront(destination.port, files, "me", "correct horse") as front:
            login = {"user": "me", "password": "wrong horse", "sasl_mechanism": "PLAIN"}
            login |= {"cert_file": files["client.crt"], "key_file": files["client.key"]}
            url = f"kafkas://localhost:{front.port}"
            create_server(session, "kafka", {**destination.options(), "url": url, **login})
            session.execute(ITEMS)
            create_stream(session, "item")
            sync = Sync(session, destination).create()
            sync.wait_for("last_error ~ 'certificate verify failed'")
            by_address = url.replace("localhost", "127.0.0.1")
            session.execute(f"ALTER SERVER far OPTIONS (ca_file '{files['ca.crt']}', SET url '{by_address}')")
            sync.wait_for("last_error ~ '127.0.0.1.*certificate verify failed'")
            session.execute(f"ALTER SERVER far OPTIONS (SET url '{url}')")
            sync.wait_for("last_error ~ 'wrong password' AND last_error !~ 'horse'")
            session.execute("ALTER USER MAPPING FOR PUBLIC SERVER far OPTIONS (SET password 'correct horse')")
            sync.catch_up()
            assert session.value("SELECT pg_terminate_backend(%s, 5000)", sync.workers())
            sync.pause()
    shutil.rmtree(files.folder)


def test_only_the_listed_options_are_taken(session, destination, new_user):
    for url in ("localhost:1", "kafka://localhost", "kafka://localhost:1,", "kafka://localhost:1,ssl://localhost:2"):
        with raises("HV024", "kafka://one:9092"):
            session.execute(f"ALTER SERVER far OPTIONS (SET url '{url}')")
    bad = ["sasl_mechanism 'GSSAPI'", "max_message_size '9'", "compression 'zip'", "decimal_handling ''"]
    for option in [*bad, "truncate_events 'maybe'", "SET prefix 'a b'"]:
        with raises("HV024"):
            session.execute(f"ALTER SERVER far OPTIONS ({option})")
    session.execute("GRANT USAGE ON FOREIGN SERVER far TO PUBLIC")
    user, mapping = new_user(), "CREATE USER MAPPING FOR CURRENT_USER SERVER far"
    for name in ("plugin.library.paths", "sasl.kerberos.kinit.cmd", "ssl.ca.location", "bootstrap.servers"):
        for who, statement in [(user, mapping), (session, "ALTER SERVER far")]:
            with raises("HV00D"):
                who.execute(f"{statement} OPTIONS (\"{name}\" 'x')")
    with raises("42501"):
        user.execute(f"{mapping} OPTIONS (key_file 'key')")
    session.execute("ALTER USER MAPPING FOR PUBLIC SERVER far OPTIONS (user 'me')")
    Sync(session, destination).create().wait_for("last_error ~ 'both user and password'")


@pytest.mark.parametrize(
    "old, value, change, policy",
    [
        ("timestamp(3)", "2020-01-01", "ALTER k TYPE timestamp", "pause"),
        ("numeric(10,2)", "1.5", "ALTER k TYPE numeric", "evolve"),
        ("int", "1", "RENAME k TO j", "evolve"),
    ],
)
def test_a_migration_that_changes_the_bytes_of_a_key_leaves_no_row_behind(
    session, destination, old, value, change, policy
):
    session.execute(f"CREATE TABLE w (k {old} PRIMARY KEY); INSERT INTO w VALUES ('{value}')")
    create_stream(session, "w", name="w")
    sync = Sync(session, destination).create("w", on_schema_change=policy)
    until(lambda: destination.messages("w"))
    session.execute(f"ALTER TABLE w {change}")
    session.execute("DELETE FROM w")
    sync.wait_for_status("PAUSED")
    sync.alter("ACTIVE")
    sync.catch_up("TABLE w", "w")
