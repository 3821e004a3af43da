"""Output delta consumers through damage, DDL, copies and other roles."""

import subprocess
from uuid import uuid4

import pytest

from support.checks import ITEMS, TOTALS, StreamTable, inventory, raises
from support.outputs import Consumer, call, refresh_graph


def start(session):
    StreamTable(session, "totals", TOTALS, orchestration_mode="EXTERNAL")
    consumer = Consumer(session, "totals").resnapshot()
    for _ in range(2):
        session.execute("UPDATE item SET amount = amount + 1")
        refresh_graph(session, "totals")
    return consumer


@pytest.fixture
def consumer(session):
    session.execute(ITEMS)
    return start(session)


def standing(consumer):
    return consumer.status().state, consumer.status().state_reason


@pytest.mark.parametrize(
    "damage, state, reason",
    [
        ("DELETE FROM trickle_store.output_batch WHERE token = 1", "RESNAPSHOT_REQUIRED", "HISTORY_EXPIRED"),
        ("DELETE FROM trickle_store.output_batch WHERE token = 2", "INVALIDATED", "LOG_INCOMPLETE"),
        ("TRUNCATE trickle_store.output_chunk", "INVALIDATED", "LOG_INCOMPLETE"),
        ("UPDATE trickle_store.output_consumer SET acknowledged = 9", "INVALIDATED", "RECOVERY_INCOMPLETE"),
    ],
)
def test_damaged_log_fails_closed_until_a_resnapshot(session, consumer, damage, state, reason):
    session.execute(damage)
    assert standing(consumer) == (state, reason)
    for attempt in (consumer.batches, lambda: consumer.call("ack_output_delta", 2)):
        with raises("TK024" if state == "INVALIDATED" else "TK023", reason):
            attempt()
    consumer.resnapshot()
    session.execute("DELETE FROM item")
    refresh_graph(session, "totals")
    assert consumer.catch_up() == ["EXACT"]


def test_corrupt_payload_is_an_error(session, consumer):
    session.execute("UPDATE trickle_store.output_chunk SET bytes = set_bit(bytes, 400, 1 - get_bit(bytes, 400))")
    with raises("TK002"):
        session.execute(f"TABLE {consumer.relation}")


@pytest.mark.parametrize(
    "change, reason",
    [
        ("SELECT trickle.adopt_instance(current_database())", "DATABASE_INSTANCE_CHANGED"),
        ("CREATE OR REPLACE VIEW shown AS SELECT kind FROM item WHERE id > 1", "CONTRACT_CHANGED"),
    ],
)
def test_change_from_outside_needs_a_new_registration(session, change, reason):
    session.execute(f"{ITEMS}; CREATE VIEW shown AS SELECT kind FROM item")
    StreamTable(session, "kinds", "TABLE shown", orchestration_mode="EXTERNAL")
    consumer = Consumer(session, "kinds").resnapshot()
    session.execute(change)
    refresh_graph(session, "kinds")
    session.execute("CREATE OR REPLACE VIEW shown AS SELECT kind FROM item")
    assert standing(consumer) == ("INVALIDATED", reason)
    with raises("TK024", "register it again"):
        consumer.resnapshot()
    consumer.call("drop_output_delta_consumer")
    consumer.call("drop_output_delta_consumer", True)
    assert Consumer(session, "kinds").resnapshot().id != consumer.id


@pytest.mark.slow
def test_crash_keeps_a_consumer_and_a_copy_does_not(new_cluster):
    cluster = new_cluster()
    database = cluster.create_database()
    with database.connect() as session:
        session.execute(ITEMS)
        consumer = start(session)
        call(session, "set_output_delta_limits", "totals", 5000, 9000)
    cluster.kill()
    cluster.start()
    restored = cluster.create_database(extension=False)
    dump = subprocess.check_output([cluster.program("pg_dump"), database.dsn])
    subprocess.run([cluster.program("psql"), "-qv", "ON_ERROR_STOP=1", restored.dsn], input=dump, check=True)
    cluster.database().connect().execute(f"CREATE DATABASE copied TEMPLATE {database.name}")
    for copy in (restored, cluster.database("copied")):
        session = consumer.session = copy.connect()
        assert standing(consumer) == ("INVALIDATED", "DATABASE_INSTANCE_CHANGED")
        assert session.value("SELECT hard_bytes FROM trickle_store.output_log") == 9000
        consumer.call("drop_output_delta_consumer")
        refresh_graph(session, "totals")
        Consumer(session, "totals").resnapshot()
    consumer.session = database.connect()
    assert consumer.catch_up() == ["EXACT", "EXACT"]


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT trickle.alter_stream_table('totals', 'SELECT 1')",
        "SELECT trickle.alter_stream_table('totals', key => '{total}')",
        "SELECT trickle.set_orchestration_mode('totals', 'MANAGED')",
        "ALTER TABLE totals RENAME total TO worth",
        "ALTER TABLE totals OWNER TO pg_monitor",
        "ALTER TABLE item ALTER amount TYPE bigint",
        "DROP TABLE totals",
        "DROP RULE trickle_query ON totals",
        "SELECT trickle.drop_stream_table('totals')",
    ],
)
def test_what_would_strand_a_consumer_is_refused(session, consumer, statement):
    with raises("TK029"):
        session.execute(statement)
    consumer.catch_up()


def test_cascade_leaves_nothing_and_a_namesake_is_another_table(session):
    session.execute(ITEMS)
    before = inventory(session)
    consumer = start(session)
    session.execute("SELECT trickle.drop_stream_table('totals', cascade => true)")
    assert inventory(session) == before
    start(session)
    with raises("TK020"):
        consumer.batches()


def test_only_the_owner_gets_anything(database, session):
    owner, stranger, deputy = (f"{database.name}_{role}" for role in ("owner", "stranger", "deputy"))
    session.execute(
        f"""{ITEMS}; CREATE ROLE {owner}; CREATE ROLE {stranger}; CREATE ROLE {deputy} IN ROLE {owner};
            GRANT CREATE ON SCHEMA public TO {owner}; GRANT ALL ON item TO {owner};
            ALTER TABLE item ENABLE ROW LEVEL SECURITY; CREATE POLICY shown ON item USING (kind > 0);
            SET ROLE {owner}"""
    )
    consumer = start(session)
    assert session.value(f"SELECT min(kind) FROM {consumer.relation}") == 1
    for write in ("DELETE FROM {}", "UPDATE {} SET kind = 0", "INSERT INTO {} (kind) VALUES (0)"):
        with raises("55000"):
            session.execute(write.format(consumer.relation))
    session.execute(
        f"""GRANT SELECT ON totals TO {stranger}; ALTER TABLE totals ENABLE ROW LEVEL SECURITY;
            CREATE POLICY shown ON totals TO {stranger} USING (kind = 1); SET ROLE {stranger}"""
    )
    with raises("42501"):
        session.execute(f"TABLE {consumer.relation}")
    session.execute(f"RESET ROLE; GRANT pg_read_all_data TO {stranger}; SET ROLE {stranger}")
    assert call(session, "output_delta_consumer_status") == []
    for attempt in (lambda: session.execute(f"TABLE {consumer.relation}"), lambda: Consumer(session, "totals")):
        with raises("42501"):
            attempt()
    for known in (consumer.id, uuid4()):
        for function, *rest in [("output_delta_batches",), ("ack_output_delta", 1), ("drop_output_delta_consumer",)]:
            with raises("TK020"):
                call(session, function, known, *rest)

    session.execute(f"SET ROLE {deputy}")
    Consumer(session, "totals", "deputys")
    session.execute("SET row_security = off")
    assert session.value(f"SELECT min(kind) FROM {consumer.relation}") == 1
    session.execute("RESET ROLE; RESET row_security")
    with raises("2BP01"):
        session.execute(f"DROP ROLE {deputy}")
    for role in (deputy, owner):
        session.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")
    assert call(session, "output_delta_consumer_status") == []


def test_invalidated_consumer_holds_nothing_back(session, consumer):
    session.execute("SELECT trickle.adopt_instance(current_database())")
    Consumer(session, "totals", "new").resnapshot()
    assert not session.rows("TABLE trickle_store.output_batch")


def test_view_on_a_delta_relation_does_not_keep_it_and_a_grant_does_not_reach_a_dump(
    cluster, database, session, consumer
):
    session.execute(f"GRANT SELECT ON {consumer.relation} TO public")
    assert b"output_delta" not in subprocess.check_output([cluster.program("pg_dump"), database.dsn])
    session.execute(f"CREATE TEMPORARY VIEW held AS TABLE {consumer.relation}")
    consumer.call("drop_output_delta_consumer")
    assert session.value("SELECT to_regclass('held')") is None


def test_role_keeps_its_consumer_when_its_table_is_reassigned(database, session):
    role = f"{database.name}_first"
    session.execute(f"{ITEMS}; CREATE ROLE {role} SUPERUSER; SET ROLE {role}")
    consumer = start(session)
    session.execute(f"RESET ROLE; REASSIGN OWNED BY {role} TO postgres")
    assert standing(consumer) == ("INVALIDATED", "CONTRACT_CHANGED")
    with raises("2BP01"):
        session.execute(f"DROP ROLE {role}")
    session.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")
