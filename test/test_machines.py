"""The four ways to spread over several servers, each with real clusters."""

import random

import pytest

from backups import PRIMARY, started
from conftest import LOGICAL
from support.checks import StreamTable, raises, set_capture
from support.destinations import Postgres
from support.live import LiveQuery
from support.replication import PUBLISHER, SUBSCRIBER, standby_of, subscribe
from support.streams import Group, create_stream
from support.syncs import Sync, create_server
from support.waiting import until

pytestmark = pytest.mark.slow

ACCOUNT = "CREATE TABLE account (shard int, id int, kind int, balance int, note text, PRIMARY KEY (shard, id))"
# The note is stored out of line, so that an update leaves it out of the WAL.
OPEN_ACCOUNTS = """
    INSERT INTO account SELECT {shard}, n, n % 4, 100, CASE WHEN n = 1 THEN
        (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 300) i) END
    FROM generate_series(1, 20) n"""
BY_KIND = (
    "SELECT kind, count(*) AS accounts, sum(balance) AS balance, sum(length(note)) AS notes FROM account GROUP BY 1"
)
FIRST = "SELECT shard, id, balance FROM account WHERE kind = $1 ORDER BY id, shard LIMIT 9"
PUBLISH = "CREATE PUBLICATION everything FOR TABLE account"


def transfer(session, dice):
    """No money is made or lost, so a reader who sees half of one can tell."""
    first, second = dice.sample(range(1, 21), 2)
    session.execute(
        f"""BEGIN; UPDATE account SET balance = balance - 7, kind = {dice.randrange(4)} WHERE id = {first};
        UPDATE account SET balance = balance + 7 WHERE id = {second}; COMMIT"""
    )


def transfer_and_watch(writers, reader, table, total):
    dice = random.Random(1)
    for _ in range(60):
        transfer(dice.choice(writers), dice)
        assert reader.value(f"SELECT sum(balance) FROM {table}") == total


def arrives(reader, table, writer, query):
    until(lambda: reader.contents(f"TABLE {table}") == writer.contents(query))


def test_subscriber_of_a_primary_without_trickle(new_cluster, far_cluster, method):
    source = new_cluster({**PUBLISHER, "logical_decoding_work_mem": "64kB"}).database()
    primary, server = source.connect(), new_cluster({**LOGICAL, **SUBSCRIBER})
    primary.execute(f"{ACCOUNT}; {OPEN_ACCOUNTS.format(shard=0)}; {PUBLISH}")
    database = server.create_database()
    session = database.connect()
    session.execute(ACCOUNT)
    set_capture(session, method, "account")
    tables = [StreamTable(session, "by_kind", BY_KIND, schedule="0s")]
    if method == "TRIGGER":
        tables.append(StreamTable(session, "at_once", BY_KIND, refresh_mode="IMMEDIATE"))
    create_stream(session, "account")
    group = Group.create(session)
    far_cluster.wipe()
    create_server(session, "postgres", far_cluster.options())
    sync = Sync(session, far_cluster).create()
    live = LiveQuery(session, FIRST, key=["shard", "id"]).follow(1)

    def check():
        arrives(session, "account", primary, "TABLE account")
        for table in tables:
            arrives(session, table.name, primary, BY_KIND)
        group.follow("account")
        sync.catch_up("TABLE account", "account")
        live.catch_up()

    subscribe(session, source, options=f"two_phase, streaming = {'parallel' if server.version >= 16 else 'on'}")
    check()
    for table in tables:
        transfer_and_watch([primary], session, table.name, 2000)
    large = "INSERT INTO account SELECT {}, n, n % 4, 1, repeat('x', 200) FROM generate_series(1, 1500) n"
    for statement in (
        f"BEGIN; {large.format(1)}; SAVEPOINT a; {large.format(2)}; ROLLBACK TO a; UPDATE account SET kind = 1; COMMIT",
        "BEGIN; DELETE FROM account WHERE shard = 1; PREPARE TRANSACTION 'moved'",
        "COMMIT PREPARED 'moved'",
        f"TRUNCATE account; {OPEN_ACCOUNTS.format(shard=0)}",
    ):
        primary.execute(statement)
        check()

    transfer(primary, random.Random(2))
    server.kill()
    transfer(primary, random.Random(3))
    server.start()
    session = database.connect()
    for user in (*tables, group, sync, live, live.query):
        user.session = session
    check()
    assert session.value("SELECT sum(reseed_count) FROM trickle.subscriptions") == 0
    assert primary.rows("SELECT FROM pg_extension WHERE extname = 'trickle'") == []


def test_shards_feed_one_rollup(new_cluster):
    session = new_cluster(SUBSCRIBER).create_database().connect()
    session.execute(f"{ACCOUNT} PARTITION BY LIST (shard)")
    rollup = StreamTable(session, "by_kind", BY_KIND, schedule="0s")
    clusters, shards = [new_cluster(PUBLISHER) for _ in range(3)], []
    for number, cluster in enumerate(clusters):
        shards.append(cluster.database().connect())
        shards[-1].execute(f"{ACCOUNT}; {OPEN_ACCOUNTS.format(shard=number)}")
        shards[-1].execute(f"{PUBLISH} WITH (publish = 'insert, update, delete')")
        session.execute(f"CREATE TABLE account_{number} PARTITION OF account FOR VALUES IN ({number})")
        subscribe(session, cluster.database(), f"shard_{number}")

    def check(numbers):
        for number in numbers:
            arrives(session, f"account_{number}", shards[number], "TABLE account")
        rollup.catch_up()

    check([0, 1, 2])
    transfer_and_watch(shards, session, "by_kind", 6000)
    check([0, 1, 2])

    clusters[2].stop()
    transfer_and_watch(shards[:2], session, "by_kind", 6000)
    check([0, 1])
    clusters[2].start()
    shards[2] = clusters[2].database().connect()
    shards[2].execute("DELETE FROM account WHERE id > 10")
    shards[1].execute("TRUNCATE account")
    check([0, 2])
    assert session.value("SELECT sum(accounts) FROM by_kind") == 50
    assert rollup.shown("last_action") == "DIFFERENTIAL"


def test_standbys_are_read_through_a_failover(new_cluster, results, method):
    primary = new_cluster({**PRIMARY, "wal_retrieve_retry_interval": "20ms", "wal_writer_delay": "5ms"})
    database = primary.create_database()
    session = database.connect()
    session.execute(f"{ACCOUNT}; {OPEN_ACCOUNTS.format(shard=0)}")
    set_capture(session, method, "account")
    StreamTable(session, "by_kind", BY_KIND, schedule="0s")
    overall = StreamTable(session, "overall", "SELECT sum(balance) AS balance FROM by_kind", schedule="0s")

    with (
        started(standby_of(primary, "heir"), results / f"machines.heir.{method}.log") as heir,
        started(standby_of(primary, "spare"), results / f"machines.spare.{method}.log") as spare,
    ):
        successor, reader = (each.database(database.name).connect() for each in (heir, spare))
        transfer_and_watch([session], reader, "by_kind", 2000)
        arrives(reader, "by_kind", session, BY_KIND)
        with raises("25006"):
            reader.execute(overall.refresh_statement)

        # The primary dies with a change that no refresh has followed.
        overall.alter(status="SUSPENDED")
        session.execute("SELECT trickle.alter_stream_table('by_kind', status => 'SUSPENDED')")
        session.execute("INSERT INTO account VALUES (0, 21, 0, 500)")
        for standby in (successor, reader):
            arrives(standby, "account", session, "TABLE account")
        assert reader.value("SELECT sum(balance) FROM by_kind") == 2000
        primary.kill()
        # The one that has the most WAL takes over.
        received = "SELECT pg_last_wal_receive_lsn() - '0/0'"
        if reader.value(received) > successor.value(received):
            heir, spare, successor, reader = spare, heir, reader, successor
        assert successor.value("SELECT pg_promote()")
        spare.configure({"primary_conninfo": heir.database().dsn})
        reader.execute("SELECT pg_reload_conf()")

        successor.execute(
            "SELECT trickle.alter_stream_table(stream_table, status => 'ACTIVE') FROM trickle.stream_tables"
        )
        until(lambda: reader.value("TABLE overall") == 2500)
        transfer_and_watch([successor], reader, "by_kind", 2500)
        arrives(reader, "by_kind", successor, BY_KIND)
        rebuilds = "SELECT reseed_count FROM trickle.subscriptions WHERE source = 'account'::regclass"
        assert reader.value(rebuilds) == (method == "WAL")


def test_a_synced_table_is_built_on_by_another_server(new_cluster):
    near, far = new_cluster(), Postgres(new_cluster())
    session = near.create_database().connect()
    session.execute(f"{ACCOUNT}; {OPEN_ACCOUNTS.format(shard=0)}")
    by_kind = StreamTable(session, "by_kind", BY_KIND, schedule="0s")
    create_stream(session, "by_kind")
    create_server(session, "postgres", far.options())
    sync = Sync(session, far).create()
    sync.catch_up("TABLE by_kind", "by_kind")

    far.session.execute("CREATE EXTENSION trickle")
    query = "SELECT kind, balance, rank() OVER (ORDER BY balance DESC) FROM by_kind"
    ranked = StreamTable(far.session, "ranked", query, schedule="0s")

    def check():
        by_kind.catch_up()
        sync.catch_up("TABLE by_kind", "by_kind")
        arrives(far.session, "ranked", session, query)

    for disturb in (lambda: None, sync.rebuild, by_kind.repair):
        disturb()
        transfer_and_watch([session], far.session, "ranked", 2000)
        check()

    far.crash()
    transfer(session, random.Random(2))
    far.start()
    ranked.session = far.session
    check()
    assert ranked.history("action").count(("REINITIALIZE",)) <= 1
