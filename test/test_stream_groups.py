"""Groups: leases, checkpoints, what they select, and what is kept for them."""

import pytest

from conftest import logged_cluster
from support.checks import ITEMS, TOTALS, StreamTable, buffer_of, inventory, raises, retained, triggers_off
from support.streams import Group, brief, create_stream, shown_of_stream
from support.waiting import Pending, WaitPoint, has_task, impatient, stopped_at, until


@pytest.fixture(scope="module")
def shared_cluster(results):
    # An automatic ANALYZE takes a transaction id, which would pass for a write of the relay's.
    with logged_cluster({"autovacuum": "off"}, results / "stream_groups.log") as cluster:
        yield cluster


@pytest.fixture
def group(session):
    session.execute(ITEMS)
    create_stream(session, "item")
    return Group.create(session)


def insert(session, *ids):
    for id in ids:
        session.execute("INSERT INTO item VALUES (%s)", (id,))


def set_window(session, window):
    session.execute(
        "SELECT trickle.alter_stream('s', options => jsonb_build_object('resume_window', %s::text))", (window,)
    )


def test_lease_is_exclusive_and_renewable(other, group):
    rival, token = Group(other), group.token
    assert rival.lease("rival") is None
    assert group.lease() == token and group.shown("lease_holder") == "me"
    group.call("release_lease", token - 1)
    assert rival.lease("rival") is None
    group.call("release_lease", token)
    assert group.shown("lease_holder") is None
    assert rival.lease("rival") > token


def test_holder_of_an_expired_lease_is_fenced_off(session, other, group):
    insert(session, 10)
    (row,) = group.read()
    group.lease(ttl="50ms")
    rival = Group(other)
    until(lambda: rival.lease("rival"))
    assert rival.token > group.token
    for late in (group.read, lambda: group.ack(row.stream_position)):
        with raises("TK040"):
            late()
    assert rival.take() == [row]


def test_expired_lease_is_not_revived_with_its_token(group):
    token = group.lease(ttl="0")
    with raises("TK040", "has ended"):
        group.read()
    assert group.lease() > token


def test_takeover_waits_for_an_acknowledgement_that_is_under_way(database, session, other, group):
    insert(session, 10)
    (row,) = group.read()
    group.lease(ttl="1s")
    with stopped_at(
        database, "stream_acknowledged", f"SELECT trickle.ack_stream('s', 'g', {group.token}, {row.stream_position})"
    ):
        until(lambda: group.shown("lease_holder") is None)
        takeover = Pending(other, "SELECT trickle.acquire_lease('s', 'g', 'rival')").wait_until_blocked(session)
    group.token = int(takeover.finish())
    assert group.read() == []


def test_of_two_acknowledgements_at_once_the_lower_does_not_win(session, other, group):
    insert(session, 10, 11)
    first, second = group.read()
    with session.transaction():
        group.ack(second.stream_position)
        late = Pending(other, f"SELECT trickle.ack_stream('s', 'g', {group.token}, {first.stream_position})")
        late.wait_until_blocked(session)
    with raises("TK046"):
        late.finish()
    assert group.shown("acknowledged_position") == second.stream_position


def test_checkpoint_moves_only_forward(session, group):
    insert(session, 10, 11)
    first, second = group.read()
    generation = group.shown("generation")
    group.ack(second.stream_position)
    group.ack(second.stream_position)
    assert (group.shown("acknowledged_position"), group.shown("generation")) == (second.stream_position, generation + 1)
    for position in (first.stream_position, second.stream_position + 1, -1):
        with raises("TK046"):
            group.ack(position)
    with raises("TK046"):
        group.read(after=second._replace(stream_position=second.stream_position + 1))


def test_checkpoint_records_where_it_belongs(session, group):
    assert group.shown(
        """format_version = 1 AND system_identifier = (pg_control_system()).system_identifier AND timeline = 1
        AND database_oid = (SELECT oid FROM pg_database WHERE datname = current_database()) AND slot IS NULL"""
    )
    fingerprints = "ARRAY[tables_fingerprint, mapping_fingerprint]"
    tables, mapping = group.shown(fingerprints)
    narrow = Group.create(session, name="narrow", columns={"item": ["kind"]}).shown(fingerprints)
    assert narrow[0] == tables and narrow[1] != mapping


@pytest.mark.parametrize(
    "field",
    ["format_version", "system_identifier", "timeline", "tables_fingerprint", "mapping_fingerprint", "stream_position"],
)
def test_checkpoint_that_does_not_match_is_an_error(session, group, field):
    session.execute(f"UPDATE trickle_relay.checkpoint SET {field} = {field} # 64")
    for call in (group.read, lambda: group.ack(1), lambda: group.call("wait_for_stream")):
        with raises("TK042"):
            call()
    assert group.shown("status") == "RESEED_REQUIRED"
    group.reset("SNAPSHOT")
    group.follow("item")


def test_groups_are_independent_and_start_where_they_ask(session, group):
    insert(session, 10)
    assert brief(group.take()) == ["INSERT 10."]
    insert(session, 11)
    earliest, latest = Group.create(session, "earliest", "e"), Group.create(session, "LATEST", "l")
    insert(session, 12)
    assert brief(earliest.take()) == ["INSERT 10.", "INSERT 11.", "INSERT 12."]
    assert brief(latest.take()) == ["INSERT 12."]
    assert brief(group.take()) == ["INSERT 11.", "INSERT 12."]


def test_reset_replays_and_needs_its_confirmation(session, group):
    insert(session, 10)
    rows, token = group.take(), group.token
    with raises("22023", "confirm"):
        group.call("reset_group", "EARLIEST", "yes")
    group.call("reset_group", "EARLIEST", "g")
    with raises("TK040"):
        group.read()
    assert group.lease() > token and group.take() == rows


def test_stream_and_group_made_in_the_transaction_that_writes(session):
    with session.transaction():
        session.execute(ITEMS)
        create_stream(session, "item")
        insert(session, 10)
        group = Group.create(session, "SNAPSHOT")
        insert(session, 11)
    assert brief(group.follow("item"))[-3:] == ["SNAPSHOT 10", "SNAPSHOT_END.", "INSERT 11."]


def test_paused_group_keeps_its_place(session, group):
    group.alter("paused")
    insert(session, 10)
    with raises("TK043"):
        group.read()
    assert group.shown("status") == "PAUSED"
    group.alter("ACTIVE")
    assert brief(group.take()) == ["INSERT 10."]


def test_group_gets_only_the_tables_columns_and_keys_that_it_selects(session):
    session.execute(f"{ITEMS}; CREATE TABLE line (id int PRIMARY KEY)")
    create_stream(session, "item", "line")
    options = {"tables": ["item"], "columns": {"item": ["amount"]}, "keys": {"item": [{"id": 1}, {"id": "20"}]}}
    group = Group.create(session, "SNAPSHOT", **options)
    assert [row.new for row in group.take()] == [None, {"id": 1, "amount": 1}, None]
    session.execute("UPDATE item SET note = 'unseen'")
    session.execute("UPDATE item SET amount = 0, kind = 9; INSERT INTO line VALUES (1)")
    session.execute("UPDATE item SET id = 20 WHERE id = 2")
    session.execute("UPDATE item SET id = 21 WHERE id = 1")
    rows = group.take()
    assert brief(rows) == ["UPDATE 1.", "INSERT 20.", "DELETE 1."]
    assert (rows[0].new, rows[0].changed_columns) == ({"id": 1, "amount": 0}, ["amount"])
    assert rows[0].column_states == {"kind": "NOT_PUBLISHED", "note": "NOT_PUBLISHED"}

    group.alter(tables=["line"], columns=None, keys=None)
    session.execute("DELETE FROM item; DELETE FROM line")
    assert [(row.relation, row.op) for row in group.take()] == [("public.line", "DELETE")]


@pytest.mark.slow
def test_retention_waits_for_every_group_and_for_the_window(session, group):
    slow = Group.create(session, name="slow")
    insert(session, 10)
    group.take()
    insert(session, 11)
    group.take()
    set_window(session, "0")
    until(lambda: session.value("SELECT window_after = head FROM trickle_relay.progress"))
    assert retained(session) == 2
    slow.ack(slow.read()[0].stream_position)
    until(lambda: retained(session) == 1)

    set_window(session, "1h")
    insert(session, 12)
    group.take(), slow.take()
    until(lambda: retained(session) == 1)
    assert brief(Group.create(session, "EARLIEST", "late").take()) == ["INSERT 12."]
    set_window(session, "10ms")
    until(lambda: retained(session) == 0 and session.value("SELECT count(*) FROM trickle_relay.envelope") == 0)
    assert shown_of_stream(session, "retained_after_position = head_position")


@pytest.mark.slow
def test_group_whose_tables_are_quiet_holds_nothing_back(session):
    session.execute(f"{ITEMS}; CREATE TABLE line (id int PRIMARY KEY)")
    create_stream(session, "item", "line", resume_window="0")
    quiet, keyed = Group.create(session, tables=["line"]), Group.create(session, name="k", keys={"item": [{"id": 11}]})
    insert(session, 10, 11, 12)
    until(
        lambda: quiet.shown("queued_transactions") == 0
        and retained(session) <= 3
        and keyed.shown("queued_transactions") == 2
    )
    assert brief(keyed.take()) == ["INSERT 11."]
    until(lambda: retained(session) == 0)


def test_stream_and_stream_table_share_one_feed(session, group):
    totals = StreamTable(session, "totals", TOTALS)
    session.execute("UPDATE item SET amount = amount WHERE id = 1; INSERT INTO item VALUES (10)")
    totals.follow()
    assert retained(session) == 2
    assert brief(group.take()) == ["UPDATE 1", "INSERT 10."]
    session.execute("SELECT trickle.drop_stream('s'); DELETE FROM item WHERE id = 1")
    totals.follow()
    assert retained(session) == 0


@pytest.mark.slow
def test_group_past_its_owners_cap_has_to_be_reseeded(session, group, new_user):
    user = new_user()
    role = user.value("SELECT current_user")
    session.execute(
        f"GRANT SELECT ON trickle_streams.s TO {role}; ALTER ROLE {role} SET trickle.max_retention = '256kB'"
    )
    capped = Group.create(user, name="capped")
    first = 10
    while capped.shown("status") == "ACTIVE":
        assert first < 3_000_000
        session.execute(
            f"INSERT INTO item SELECT n, 0, 0, repeat('x', 1000) FROM generate_series({first}, {first + 999}) n"
        )
        first += 1000
        assert len(group.take()) == 1000
        set_window(session, "0")
    with raises("TK041", "max_retention"):
        capped.read()
    with raises("TK041"):
        capped.alter("ACTIVE")
    capped.reset("SNAPSHOT")
    for row in capped.take():
        capped.mirror.apply(row)
    capped.mirror.check(session, "item")
    ((count, reason),) = session.rows(
        "SELECT reseed_count, reseed_reason FROM trickle.subscriptions WHERE consumer = 'capped'"
    )
    assert count == 1 and "max_retention" in reason


@pytest.mark.parametrize("damage", [triggers_off("item"), "TRUNCATE {buffer}"])
def test_broken_capture_is_never_a_silent_gap(session, group, damage):
    insert(session, 10)
    group.take()
    session.execute(damage.format(buffer=buffer_of(session)) + "; INSERT INTO item VALUES (11)")
    with raises("TK041"):
        group.read()
    group.reset("SNAPSHOT")
    insert(session, 12)
    group.follow("item")


def test_loss_is_told_at_once_while_a_writer_keeps_it_from_being_mended(database, session, other, group):
    with WaitPoint(database, "stream_ordered") as stop:
        insert(session, 10)
        until(stop.stopped)
        session.execute(triggers_off("item"))
        other.execute("BEGIN; INSERT INTO item VALUES (11)")
    until(lambda: group.shown("status") == "RESEED_REQUIRED")
    with raises("55000", "mended"):
        group.reset("SNAPSHOT")
    other.execute("COMMIT")
    until(lambda: shown_of_stream(session, "head_position") == 3)
    group.reset("SNAPSHOT")
    group.follow("item")


def test_group_that_is_being_created_does_not_keep_the_others_behind(session, other, group):
    cursor = "SELECT frontier FROM trickle_store.consumer_cursor JOIN trickle_relay.consumer_group ON consumer = id"
    before = session.value(cursor)
    other.execute("BEGIN; SELECT trickle.create_group('s', 'slow')")
    insert(session, 10)
    group.take()
    until(lambda: session.value(cursor) != before)


def test_reader_of_the_streams_view_holds_up_nothing(database, session, other, group):
    other.execute("BEGIN; TABLE trickle_streams.s")
    Group.create(impatient(database), name="second")
    dropping = Pending(database.connect(), "SELECT trickle.drop_stream('s')").wait_until_blocked(session)
    insert(impatient(database), 10)
    other.execute("COMMIT")
    dropping.finish()


def test_groups_that_start_together_share_a_snapshot(session, group):
    groups = [Group.create(session, "SNAPSHOT", f"g{n}") for n in range(3)]
    assert session.value("SELECT count(*) FROM trickle_relay.snapshot") == 1
    for each in groups:
        each.follow("item")
    until(lambda: session.value("SELECT count(*) FROM trickle_relay.snapshot_batch") == 0)


def test_open_reader_holds_up_no_writer_and_no_other_group(database, session, other, group):
    insert(session, 10)
    with session.transaction():
        group.take()
        insert(impatient(database), 11)
        assert brief(Group.create(impatient(database), "EARLIEST", "second").take()) == ["INSERT 10.", "INSERT 11."]


def test_subscriptions_shows_every_cursor(session, group):
    totals = StreamTable(session, "totals", TOTALS)
    session.execute("CREATE FUNCTION ignore(jsonb) RETURNS void LANGUAGE sql AS ''")
    session.execute(
        "SELECT trickle.create_transformation('t', 's', 'ignore(jsonb)'), trickle.alter_transformation('t', 'PAUSED')"
    )
    totals.repair()
    session.execute("INSERT INTO item VALUES (10), (11)")
    insert(session, 12)
    start, rows = group.shown("acknowledged_position"), group.read()
    group.ack(rows[1].stream_position)
    shown = """SELECT kind, consumer, state, queued_transactions, queued_changes, queued_bytes > 0, lag > '0',
        reseed_count, reseed_reason IS NULL FROM trickle.subscriptions ORDER BY kind"""
    assert session.rows(shown) == [
        ("GROUP", "g", "ACTIVE", 1, 1, True, True, 0, True),
        ("STREAM_TABLE", "totals", "ACTIVE", 2, 3, True, True, 1, False),
        ("TRANSFORMATION", "t", "PAUSED", 2, 3, True, True, 0, True),
    ]
    positions = "SELECT delivered_position, acknowledged_position FROM trickle.subscriptions WHERE consumer = 'g'"
    assert session.rows(positions) == [(start + 2, start + 1)]


@pytest.mark.parametrize(
    "drop", ["SELECT trickle.drop_stream('s', confirm => 's')", "DROP VIEW trickle_streams.s CASCADE"]
)
def test_dropped_stream_leaves_nothing_behind(session, drop):
    session.execute(ITEMS)
    before = inventory(session)
    create_stream(session, "item")
    Group.create(session, "SNAPSHOT", columns={"item": ["kind"]}).read()
    insert(session, 10)
    until(lambda: shown_of_stream(session, "head_position") == 2)
    session.execute(drop)
    assert inventory(session) == before
    until(lambda: not has_task(session, "relay"))


@pytest.mark.slow
def test_idle_stream_writes_nothing(session, group):
    insert(session, 10)
    group.take()
    until(lambda: session.value("SELECT count(DISTINCT frontier) = 2 FROM trickle_store.consumer_cursor"))

    def is_quiet_for_two_rounds():
        before = session.value("SELECT pg_snapshot_xmax(pg_current_snapshot())")
        assert group.call("wait_for_stream", "2100ms") is False
        return session.value("SELECT pg_snapshot_xmax(pg_current_snapshot())") == before

    until(is_quiet_for_two_rounds)


def test_extension_can_be_dropped_under_a_running_stream(session, group):
    insert(session, 10)
    session.execute("DROP EXTENSION trickle CASCADE")
    insert(session, 11)
    assert session.rows("SELECT nspname FROM pg_namespace WHERE nspname LIKE 'trickle%%'") in ([], [("trickle",)])


def test_control_schema_follows_the_setting(cluster):
    with cluster.scratch_database(extension=False) as database:
        session = database.connect()
        session.execute(f"SET trickle.relay_schema = 'My \"relay\"'; CREATE EXTENSION trickle; {ITEMS}")
        create_stream(session, "item")
        Group.create(database.connect(), "SNAPSHOT").follow("item")
        assert session.value('SELECT count(*) FROM "My ""relay""".checkpoint') == 1
        assert session.value("SELECT to_regnamespace('trickle_relay')") is None


def test_names_stay_text(session):
    name = "a'\"; --\\ é"
    session.execute('CREATE TABLE "it\'s ""odd""" ("a b" int PRIMARY KEY)')
    create_stream(session, '"it\'s ""odd"""', name=name)
    group = Group.create(session, name=name, stream=name)
    session.execute('INSERT INTO "it\'s ""odd""" VALUES (1)')
    assert [(row.relation, row.key) for row in group.take()] == [('public."it\'s ""odd"""', {"a b": 1})]


def test_stream_needs_the_library_preloaded(new_cluster):
    session = new_cluster({"shared_preload_libraries": ""}).create_database().connect()
    session.execute(ITEMS)
    with raises("55000", "shared_preload_libraries"):
        create_stream(session, "item")


@pytest.mark.parametrize(
    "call, sqlstate",
    [
        ("create_stream('s', '{item}')", "42710"),
        ("create_stream('', '{item}')", "22023"),
        ("create_stream(repeat('x', 64), '{item}')", "22023"),
        ("create_stream(NULL, '{item}')", "22004"),
        ("create_stream('n', '{}')", "22023"),
        ("create_stream('n', '{item,NULL}')", "22023"),
        ("create_stream('n', ARRAY[1::regclass])", "22023"),
        ("create_stream('n', '{pg_class}')", "42809"),
        ("create_stream('n', '{pg_tables}')", "42809"),
        ("create_stream('n', '{item_pkey}')", "42809"),
        ("create_stream('n', '{trickle_relay.lease}')", "42809"),
        ("create_stream('n', '{trickle_store.source}')", "42809"),
        ("create_stream('n', '{item}', '[]')", "22023"),
        ("create_stream('n', '{item}', '{\"window\": 1}')", "22023"),
        ("create_stream('n', '{item}', '{\"resume_window\": \"-1s\"}')", "22023"),
        ("create_stream('n', '{item}', '{\"resume_window\": \"soon\"}')", "22023"),
        ("alter_stream('s', '{}')", "22023"),
        ("alter_stream('n')", "42704"),
        ("drop_stream('n')", "42704"),
        ("create_group('s', 'g')", "42710"),
        ("create_group('n', 'g')", "42704"),
        ("create_group('s', 'n', 'CHECKPOINT')", "22023"),
        ("create_group('s', 'n', options => '{\"tables\": [\"pg_class\"]}')", "42P01"),
        ("create_group('s', 'n', options => '{\"columns\": {\"item\": [\"nope\"]}}')", "42703"),
        ("create_group('s', 'n', options => '{\"keys\": {\"item\": [{\"kind\": 1}]}}')", "22023"),
        ("create_group('s', 'n', options => '{\"on_schema_change\": \"callback\"}')", "22023"),
        ("create_group('s', 'n', options => '{\"on_decode_failure\": \"skip\"}')", "22023"),
        ("alter_group('s', 'g', 'ASLEEP')", "22023"),
        ("drop_group('s', 'n')", "42704"),
        ("acquire_lease('s', 'g', '')", "22023"),
        ("acquire_lease('s', 'g', 'me', '-1s')", "22023"),
        ("read_stream('s', 'g', 1)", "TK040"),
        ("read_stream('s', 'g', 1, 0)", "22023"),
        ("read_stream('s', 'g', 1, after_ordinal => 1)", "22023"),
        ("wait_for_stream('s', 'g', '2 years')", "22023"),
    ],
)
def test_bad_call_is_refused_with_a_hint(session, group, call, sqlstate):
    with raises(sqlstate, "HINT"):
        session.execute(f"SELECT trickle.{call}")


def test_if_not_exists_and_if_exists(session, group):
    session.execute(
        """SELECT trickle.create_stream('s', '{item}', if_not_exists => true),
            trickle.create_group('s', 'g', if_not_exists => true), trickle.drop_group('s', 'n', if_exists => true),
            trickle.drop_group('n', 'n', true), trickle.drop_stream('n', true),
            trickle.drop_transformation('n', true)"""
    )
    assert group.read() == []
    group.call("drop_group")
    assert session.rows("TABLE trickle.groups") == []
