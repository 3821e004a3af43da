"""What is particular to PostgreSQL as a destination."""

import socket

import pytest

from guarded import GUARDED
from support.replication import standby_of
from support.services import LOOPBACK
from support.streams import create_stream
from support.syncs import CHANGES, Sync, create_server
from support.tls import Certificates
from support.waiting import until

FAMILY = """CREATE TABLE child (id int PRIMARY KEY, parent int);
    CREATE TABLE parent (id int PRIMARY KEY, email text UNIQUE);
    ALTER TABLE child ADD FOREIGN KEY (parent) REFERENCES parent"""


def test_constraints_of_the_users_own_tables_hold(session, destination):
    for side in (session, destination.session):
        side.execute(FAMILY)
    session.execute("INSERT INTO parent VALUES (1, 'a'), (2, 'b'); INSERT INTO child VALUES (1, 1)")
    create_stream(session, "parent", "child", name="family")
    sync = Sync(session, destination).create("family")
    trade = "; ".join(f"UPDATE parent SET email = '{email}' WHERE id = {key}" for email, key in ["x1", "a2", "b1"])
    for change in [
        trade,
        "DELETE FROM parent WHERE id = 2; INSERT INTO parent VALUES (3, 'a'); INSERT INTO child VALUES (2, 3)",
        "SELECT trickle.rebuild_sync('out')",
        "DELETE FROM child; TRUNCATE parent CASCADE; INSERT INTO parent VALUES (4); INSERT INTO child VALUES (4, 4)",
    ]:
        session.execute(change)
        sync.catch_up("TABLE parent", "parent")
        sync.catch_up("TABLE child", "child")


def test_deferred_constraint_names_its_record(session, destination, sync):
    destination.session.execute("ALTER TABLE item ADD UNIQUE (amount) DEFERRABLE INITIALLY DEFERRED")
    session.execute("UPDATE item SET amount = amount + 1")
    sync.catch_up()
    session.execute("INSERT INTO item VALUES (10, 0, 100), (11, 0, 5), (12, 0, 101)")
    sync.wait_for("status = 'PAUSED' AND poison_change_id LIKE '%%:2'")


def test_value_that_does_not_fit_is_poison_and_not_cut_short(session, destination):
    destination.session.execute(
        "CREATE DOMAIN short AS varchar(3); CREATE TABLE item (id bigint PRIMARY KEY, note short)"
    )
    session.execute("UPDATE item SET note = 'long' WHERE id = 2")
    Sync(session, destination).create(columns=["note"]).wait_for("status = 'PAUSED' AND last_error ~ 'too long'")


def test_values_that_json_would_blur_arrive_exactly(session, destination):
    session.execute(
        """CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN money2 AS numeric(10, 2);
        CREATE TABLE odd AS SELECT 1 AS id, 'null'::jsonb AS a, '"x"'::jsonb AS b, '{"k":  1, "k": 2}'::json AS c,
            '[2:3]={1,2}'::int[] AS d, '-0'::float8 AS e, ARRAY['[1]', NULL, 'null']::jsonb[] AS f, 'glad'::mood AS g,
            1::money2 AS h, '0044-03-15 BC'::date AS i, B'101' AS j, 1.5::money AS k;
        ALTER TABLE odd ADD PRIMARY KEY (id)"""
    )
    create_stream(session, "odd", name="odd")
    Sync(session, destination).create("odd").wait_for("NOT is_in_snapshot")
    assert destination.session.contents("TABLE odd") == session.contents("TABLE odd")


def test_rebuild_keeps_the_tables_views_grants_and_own_columns(session, destination, sync):
    far = destination.session
    far.execute(
        "CREATE VIEW ids AS SELECT id FROM item; GRANT SELECT ON item TO PUBLIC; ALTER TABLE item ADD own int DEFAULT 7"
    )
    sync.rebuild(transform="SELECT id, kind::text AS kind")
    sync.catch_up("SELECT id, kind::text, 7 AS own FROM item")
    assert far.value("SELECT count(*) FROM ids") == 9 and far.value(
        "SELECT has_table_privilege('public', 'item', 'SELECT')"
    )
    assert far.rows("SELECT FROM pg_tables WHERE tablename ~ 'staged'") == []


def test_table_that_does_not_suit_is_named_and_left_alone(session, destination):
    far = destination.session
    far.execute("CREATE TABLE item (id int); INSERT INTO item VALUES (0)")
    sync = Sync(session, destination).create(columns=["kind"], on_existing="replace")
    sync.wait_for("""last_error ~ 'has no column "kind"'""")
    far.execute("ALTER TABLE item ADD kind int")
    sync.wait_for("last_error ~ 'needs PRIMARY KEY'")
    assert far.value("SELECT count(*) FROM item") == 1
    far.execute("CREATE UNIQUE INDEX ON item (id)")
    sync.catch_up("SELECT id, kind FROM item")


def test_it_never_empties_its_own_source(cluster, database, session, destination):
    create_server(session, "postgres", {"host": cluster.folder, "dbname": database.name, "user": "postgres"}, "here")
    sync = Sync(session, destination).create(server="here")
    sync.wait_for("last_error ~ 'a table that the sync reads'")
    sync.rebuild(targets="copies.item")
    session.execute(CHANGES)
    until(lambda: session.value("SELECT to_regclass('copies.item')"))
    until(lambda: session.contents("TABLE copies.item") == session.contents("TABLE item"))
    assert session.value("SELECT count(*) FROM item") == 9


@pytest.mark.parametrize("action", ["CASCADE", "SET NULL", "RESTRICT", "NO ACTION"])
def test_rows_that_refer_to_a_target_stay_until_their_own_is_deleted(session, destination, action):
    far = destination.session
    far.execute("CREATE TABLE item (id int PRIMARY KEY, kind int); INSERT INTO item VALUES (1), (2), (99)")
    far.execute(f"CREATE TABLE own (item int REFERENCES item ON UPDATE CASCADE ON DELETE {action})")
    far.execute("INSERT INTO own VALUES (1), (2)")
    sync, query = (
        Sync(session, destination).create(columns=["kind"], on_existing="replace"),
        "SELECT id, kind FROM item",
    )
    sync.catch_up(query)
    sync.rebuild()
    session.execute("UPDATE item SET kind = 7")
    sync.catch_up(query)
    assert far.rows("TABLE own ORDER BY 1") == [(1,), (2,)]
    if action in ("CASCADE", "SET NULL"):
        session.execute(
            "UPDATE item SET id = 20 WHERE id = 2; UPDATE item SET id = 21 WHERE id = 20; DELETE FROM item WHERE id = 1"
        )
        sync.catch_up(query)
        assert far.rows("TABLE own ORDER BY 1") == [(21,)] + [(None,)] * (action == "SET NULL")


LINKED = """CREATE TABLE book (id int PRIMARY KEY, shelf int NOT NULL, sequel int REFERENCES book {0}, text text);
    CREATE TABLE shelf (id int PRIMARY KEY, first_book int REFERENCES book {0});
    ALTER TABLE book ADD FOREIGN KEY (shelf) REFERENCES shelf {0}; CREATE INDEX ON book (sequel)"""
FILL = """WITH s AS (INSERT INTO shelf SELECT n, n FROM generate_series({0}, {0} + 2) n)
    INSERT INTO book SELECT n, {0} + n % 3, nullif(n + 1, {0} + 1000), repeat('x', 9000)
    FROM generate_series({0}, {0} + 999) n"""


@pytest.mark.parametrize("action", ["", "ON DELETE CASCADE"])
def test_plain_foreign_keys_hold_through_transactions_of_many_batches(session, destination, action):
    for side in (session, destination.session):
        side.execute(LINKED.format(action))
    session.execute(FILL.format(1))
    create_stream(session, "book", "shelf", name="library")
    sync = Sync(session, destination).create("library")
    gone = "WITH s AS (DELETE FROM shelf WHERE id < 2000) DELETE FROM book WHERE id < 2000"
    for change in [
        "SELECT",
        f"{FILL.format(2001)}; {gone}",
        "SELECT trickle.rebuild_sync('out')",
        f"TRUNCATE book, shelf; {FILL.format(2500)}",
    ]:
        session.execute(change)
        sync.catch_up("TABLE shelf", "shelf")
        sync.catch_up("TABLE book", "book")


def test_identities_and_generated_columns_are_copied_and_sequences_follow(session, destination):
    far = destination.session
    for side in (session, far):
        side.execute(
            """CREATE TABLE part (code text PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, m serial, label text,
            big text GENERATED ALWAYS AS (upper(label)) STORED);
            CREATE TABLE bare (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY)"""
        )
    session.execute("INSERT INTO part (code) VALUES ('p'), ('q'); INSERT INTO bare DEFAULT VALUES")
    create_stream(session, "part", "bare", name="parts")
    sync = Sync(session, destination).create("parts")
    renew = "DELETE FROM bare; INSERT INTO bare OVERRIDING SYSTEM VALUE VALUES (1)"
    for change in ["SELECT", "UPDATE part SET label = 'new'", "UPDATE part SET n = DEFAULT WHERE code = 'p'", renew]:
        session.execute(change)
        sync.catch_up("TABLE part", "part")
    sync.catch_up("TABLE bare", "bare")
    far.execute("ALTER SEQUENCE bare_id_seq RESTART")
    sync.rebuild()
    sync.catch_up("TABLE part", "part")
    sync.drop()
    assert far.rows("INSERT INTO part (code) VALUES ('r') RETURNING n, m") == [(4, 3)]
    assert far.value("INSERT INTO bare DEFAULT VALUES RETURNING id") == 2


@pytest.mark.parametrize("is_own, policy", [(False, "pause"), (True, "evolve"), (True, "pause")])
def test_destinations_enum_gets_new_labels_where_the_sync_may_alter_it(session, destination, is_own, policy):
    far, table = destination.session, "CREATE TABLE alarm (id int PRIMARY KEY, levels level[])"
    for side in (session, far):
        side.execute("CREATE TYPE level AS ENUM ('low', 'high')")
        side.execute(table if is_own or side is session else "")
    create_stream(session, "alarm", name="alarms")
    sync = Sync(session, destination).create("alarms", on_schema_change=policy)
    session.execute("ALTER TYPE level ADD VALUE 'top'; ALTER TYPE level ADD VALUE 'it''s fair' BEFORE 'high'")
    session.execute("INSERT INTO alarm VALUES (1, '{top}')")
    if is_own and policy == "pause":
        return sync.wait_for("status = 'PAUSED' AND last_error ~ 'enum'")
    sync.catch_up("TABLE alarm", "alarm")
    assert far.value("SELECT enum_range(NULL::level)::text[]") == ["low", "it's fair", "high", "top"]


def test_sync_says_at_once_why_it_makes_no_progress(session, destination, sync):
    far = destination.session
    with far.transaction():
        far.execute("LOCK item")
        session.execute("DELETE FROM item WHERE id = 1")
        until(lambda: session.rows("SELECT FROM trickle.health() WHERE problem ~ 'waiting for its destination'"))
    far.execute("ALTER TABLE item ADD CHECK (id < 10)")
    session.execute("INSERT INTO item SELECT generate_series(10, 20000)")
    sync.wait_for("status = 'PAUSED' AND last_error ~ 'check constraint'", 10)


def test_batch_that_is_all_quarantined_leaves_no_transaction_open(session, destination, sync):
    destination.session.execute("ALTER TABLE item ADD CHECK (id < 50); DELETE FROM item WHERE id = 1")
    sync.alter(on_error="quarantine", timeout="2s")
    session.execute("INSERT INTO item VALUES (50)")
    until(sync.quarantined)
    assert sync.reconcile(repair=True) == [({"id": 1}, "MISSING"), ({"id": 50}, "MISSING")]
    assert sync.reconcile() == [({"id": 50}, "MISSING")]


@pytest.mark.slow
def test_violation_that_no_record_can_be_blamed_for_pauses_it(session, destination, sync):
    far = destination.session
    far.execute("CREATE TABLE kind (id int PRIMARY KEY); INSERT INTO kind VALUES (0), (1), (2)")
    far.execute("ALTER TABLE item ADD FOREIGN KEY (kind) REFERENCES kind DEFERRABLE")
    session.execute(
        "INSERT INTO item SELECT n, 7 * (n = 10)::int, n, repeat('x', 9000) FROM generate_series(10, 1000) n"
    )
    sync.wait_for("status = 'PAUSED' AND last_error ~ 'foreign key'")
    sync.rebuild()
    sync.wait_for("rebuild_status = 'PAUSED' AND rebuild_reason ~ 'swap'")
    far.execute("INSERT INTO kind VALUES (7)")
    sync.alter("ACTIVE")
    sync.catch_up()


def test_tables_that_inherit_from_a_target_are_left_alone(session, destination, sync):
    far = destination.session
    far.execute("CREATE TABLE archive () INHERITS (item); INSERT INTO archive SELECT id, 7, 7, 'old' FROM item")
    before = far.contents("SELECT id, kind::text, amount, note FROM archive")
    for change in [
        CHANGES,
        "TRUNCATE item; INSERT INTO item VALUES (3)",
        """SELECT trickle.rebuild_sync('out', '{"transform": "SELECT id, kind::text, amount"}')""",
    ]:
        session.execute(change)
        until(
            lambda: far.contents("SELECT id, amount FROM ONLY item") == session.contents("SELECT id, amount FROM item")
        )
        sync.wait_for("rebuild_status IS NULL")
        assert far.contents("SELECT id, kind::text, amount, note FROM archive") == before
        assert sync.reconcile() == []


def test_partitioned_target_has_the_rows_of_its_partitions(session, destination):
    far = destination.session
    far.execute("CREATE TABLE item (id int PRIMARY KEY, kind int, amount int, note text) PARTITION BY RANGE (id)")
    far.execute("CREATE TABLE part PARTITION OF item DEFAULT; INSERT INTO item VALUES (77)")
    sync = Sync(session, destination).create()
    sync.wait_for_refusal()
    sync.alter(on_existing="replace")
    for change in (CHANGES, "TRUNCATE item"):
        session.execute(change)
        sync.catch_up()
    Sync(session, destination, "other").create(targets="part").wait_for_refusal('belongs to sync "out"')


def test_table_that_is_put_in_the_place_of_a_target_is_left_alone(session, destination, sync):
    with destination.session.transaction():
        destination.session.execute("DROP TABLE item")
        destination.occupy()
    sync.alter(max_rows=2)
    sync.wait_for_refusal()
    assert destination.session.rows("SELECT id FROM item") == [(77,)]


def test_silent_host_and_standby_are_passed_over(session, destination):
    primary = destination.cluster
    with socket.create_server((LOOPBACK, 0)) as silent, standby_of(primary) as standby:
        hosts = f"host '{LOOPBACK},{standby.folder},{primary.folder}', port '{silent.getsockname()[1]},5432,5432'"
        session.execute(f"ALTER SERVER far OPTIONS ({hosts})")
        sync = Sync(session, destination).create(timeout="2s")
        sync.wait_for("last_error IS NOT NULL OR NOT is_in_snapshot")
        assert sync.shown("last_error") is None


def test_target_is_followed_through_its_failover(session, destination, sync):
    primary, name = destination.cluster, destination.session.value("SELECT current_database()")
    with standby_of(primary) as standby:
        session.execute(f"ALTER SERVER far OPTIONS (host '{standby.folder},{primary.folder}', port '5432,5432')")
        session.execute("DELETE FROM item WHERE id = 1")
        sync.catch_up()
        destination.crash()
        try:
            with standby.database(name).connect() as successor:
                assert successor.value("SELECT pg_promote()")
                session.execute("UPDATE item SET amount = -amount")
                until(lambda: successor.contents("TABLE item") == session.contents("TABLE item"))
        finally:
            destination.start()


def test_statement_timeout_of_the_destination_does_not_apply(session, destination):
    far = destination.session
    far.execute("CREATE ROLE hasty LOGIN SUPERUSER; ALTER ROLE hasty SET statement_timeout = '10s'")
    far.execute("CREATE TABLE item (id int PRIMARY KEY, seen text DEFAULT current_setting('statement_timeout'))")
    session.execute("ALTER USER MAPPING FOR PUBLIC SERVER far OPTIONS (SET user 'hasty')")
    Sync(session, destination).create(columns=["id"]).wait_for("NOT is_in_snapshot")
    assert far.rows("SELECT DISTINCT seen FROM item") == [("0",)]


@pytest.mark.parametrize("authority, is_trusted", [("ca.crt", True), ("stranger.crt", False)])
def test_tls_is_verified_by_the_systems_authorities(
    cluster, new_cluster, far_cluster, monkeypatch, authority, is_trusted
):
    files = Certificates(cluster.folder)
    with GUARDED["postgres"](files, far_cluster) as ((url, login), *_):
        monkeypatch.setenv("SSL_CERT_FILE", files[authority])
        monkeypatch.setenv("HOME", str(cluster.folder))
        session = new_cluster().create_database().connect()
        create_server(session, "postgres", {"url": url, "sslmode": "verify-full", **login})
        session.execute("CREATE TABLE secured (id int PRIMARY KEY)")
        create_stream(session, "secured")
        Sync(session, far_cluster).create().wait_for(
            "NOT is_in_snapshot" if is_trusted else "last_error ~ 'verify failed'"
        )


CASCADING = """CREATE TABLE parent (id int {} PRIMARY KEY, code text UNIQUE);
    CREATE TABLE child (id int PRIMARY KEY, code text REFERENCES parent (code) ON DELETE CASCADE ON UPDATE CASCADE)"""
HEIR = "INSERT INTO parent VALUES (3, 'a'); INSERT INTO child VALUES (3, 'a')"
NOTES = [(1, "a"), (2, "b")]


def start_family(session, destination, identity="", action=None):
    """With an action, the destination has a table of its own that refers to the parents."""
    for side in (session, destination.session):
        side.execute(CASCADING.format(identity))
    session.execute(
        "INSERT INTO parent OVERRIDING SYSTEM VALUE VALUES (1, 'a'), (2, 'b'); INSERT INTO child TABLE parent"
    )
    create_stream(session, "parent", "child", name="family")
    sync = Sync(session, destination).create("family")
    sync.catch_up("TABLE child", "child")
    if action:
        destination.session.execute(f"CREATE TABLE note (parent int REFERENCES parent {action}, text text)")
        destination.session.execute("INSERT INTO note TABLE parent")
    return sync


@pytest.mark.parametrize(
    "change",
    [
        f"DELETE FROM parent WHERE id = 1; {HEIR}",
        f"UPDATE parent SET code = 'old' WHERE id = 1; {HEIR}",
        "UPDATE parent SET id = 5 WHERE id = 1",
        "UPDATE parent SET code = code || code",
    ],
)
def test_action_spares_the_children_of_a_values_new_holder(session, destination, change):
    sync = start_family(session, destination)
    session.execute(change)
    sync.catch_up("TABLE parent", "parent")
    sync.catch_up("TABLE child", "child")


def test_large_transaction_that_would_set_off_an_action_wrongly_pauses(session, destination):
    sync = start_family(session, destination)
    session.execute("UPDATE parent SET id = -id; INSERT INTO child SELECT generate_series(10, 40000)")
    sync.wait_for("status = 'PAUSED' AND last_error ~ '^[^:]*: a value that a foreign key with an action .* row$'")
    assert destination.session.rows("TABLE child ORDER BY 1") == NOTES


@pytest.mark.parametrize("action", ["ON UPDATE CASCADE", "ON UPDATE CASCADE ON DELETE CASCADE"])
def test_rows_that_refer_to_a_key_follow_it_though_another_takes_its_place(session, destination, action):
    sync = start_family(session, destination, action=action)
    session.execute("UPDATE parent SET id = 3 WHERE id = 2; UPDATE parent SET id = 2 WHERE id = 1")
    sync.catch_up("TABLE parent", "parent")
    assert destination.session.rows("TABLE note ORDER BY 1") == [(2, "a"), (3, "b")]


def test_new_identity_is_poison_rather_than_a_cascade(session, destination):
    sync = start_family(session, destination, "GENERATED ALWAYS AS IDENTITY (START 9)", "ON DELETE CASCADE")
    session.execute("UPDATE parent SET id = DEFAULT")
    sync.wait_for("status = 'PAUSED' AND last_error ~ 'identity'")
    assert (
        destination.session.rows("TABLE note ORDER BY 1") == destination.session.rows("TABLE child ORDER BY 1") == NOTES
    )


def test_trigger_fills_a_required_column_of_a_linked_table_in_a_large_load(session, destination):
    destination.session.execute(
        """CREATE TABLE item (id int PRIMARY KEY, kind int, up int REFERENCES item, at date NOT NULL);
        CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.at = now(); RETURN new; END';
        CREATE TRIGGER stamp BEFORE INSERT ON item FOR EACH ROW EXECUTE FUNCTION stamp()"""
    )
    session.execute("INSERT INTO item SELECT generate_series(10, 40000)")
    Sync(session, destination).create(columns=["kind"]).wait_for("NOT is_in_snapshot")
    assert destination.session.value("SELECT count(at) FROM item") == session.value("SELECT count(*) FROM item")


def test_large_snapshot_passes_an_action_on_a_unique_column(session, destination):
    for side in (session, destination.session):
        side.execute(
            """CREATE TABLE parent (id int PRIMARY KEY, code int UNIQUE);
            CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES parent (code) ON DELETE CASCADE)"""
        )
    session.execute("INSERT INTO parent SELECT n, n FROM generate_series(1, 40000) n; INSERT INTO child VALUES (1, 1)")
    create_stream(session, "parent", "child", name="family")
    sync = Sync(session, destination).create("family")
    sync.catch_up("TABLE child", "child")
    sync.rebuild()
    sync.catch_up("TABLE child", "child")
    assert sync.reconcile() == []
