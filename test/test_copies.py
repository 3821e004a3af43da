"""Physical copies: a template, point-in-time recovery, a standby. And the identity that tells them apart."""

import pytest

from backups import PRIMARY, recovering, started
from conftest import logged_cluster
from support.checks import VIEWS, raises
from support.replication import base_backup
from support.shop import ROLES, Shop, instance_id
from support.waiting import until

KINDS = ["TRIGGER", "WAL", "unlogged"]


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster(PRIMARY, results / "copies.log") as cluster:
        cluster.database().connect().execute(ROLES)
        yield cluster


@pytest.fixture(scope="module")
def shops(shared_cluster):
    shops = {}
    for kind in KINDS:
        database = shared_cluster.create_database(kind.lower())
        if kind == "unlogged":
            database.connect().execute("ALTER DATABASE unlogged SET trickle.change_buffer_durability = unlogged")
        shops[kind] = Shop(database)
        if kind == "WAL":
            shops[kind].capture_from_wal()
    return shops


def write(shops):
    for shop in shops.values():
        shop.write()


def check_copy(copy, kind, is_history_kept):
    """Its manual tables have changes to read, which need no rebuild if they came along."""
    actions = copy.catch_up()
    assert actions["keyless"] == ("DIFFERENTIAL" if is_history_kept else "REINITIALIZE")
    until(lambda: copy.capture_methods() == {"WAL" if kind == "WAL" else "TRIGGER"})
    copy.check_it_follows()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_database_made_from_a_template(cluster, shops, kind):
    shop = shops[kind]
    shop.write()
    shop.database.close()
    database = cluster.database("made")
    with cluster.database().connect() as outside:
        outside.execute(f'CREATE DATABASE made TEMPLATE "{shop.database.name}"')
    shop = shops[kind] = shop.moved_to(shop.database)
    try:
        check_copy(shop.moved_to(database), kind, is_history_kept=kind != "WAL")
        assert instance_id(database) != instance_id(shop.database)
    finally:
        cluster.drop_database(database)
    shop.write()
    assert shop.catch_up()["keyless"] == "DIFFERENTIAL"


@pytest.mark.slow
def test_point_in_time_recovery(cluster, shops, results):
    backup = base_backup(cluster, "backup")
    write(shops)
    sales = {kind: shop.session.contents("TABLE sale") for kind, shop in shops.items()}
    with cluster.database().connect() as session:
        session.execute("SELECT pg_create_restore_point('wanted')")
        write(shops)
        for shop in shops.values():
            shop.catch_up()
        session.execute("SELECT pg_switch_wal()")

    settings = {
        "restore_command": f"cp '{cluster.data}/pg_wal/%f' '%p'",
        "recovery_target_name": "wanted",
        "recovery_target_action": "promote",
    }
    with started(recovering(backup, "recovery", settings), results / "copies.recovered.log") as recovered:
        session = recovered.database().connect()
        until(lambda: not session.value("SELECT pg_is_in_recovery()"))
        for kind, shop in shops.items():
            copy = shop.moved_to(recovered.database(shop.database.name))
            assert copy.session.contents("TABLE sale") == sales[kind]
            check_copy(copy, kind, is_history_kept=kind == "TRIGGER")
            assert instance_id(copy.database) == instance_id(shop.database)


@pytest.mark.slow
def test_standby_is_readable_and_follows_once_promoted(cluster, shops, results):
    settings = {"primary_conninfo": cluster.database().dsn}
    with started(
        recovering(base_backup(cluster, "standby"), "standby", settings), results / "copies.standby.log"
    ) as standby:
        primary, session = cluster.database().connect(), standby.database().connect()
        copies = {kind: shop.moved_to(standby.database(shop.database.name)) for kind, shop in shops.items()}

        def replay():
            # A record that commits, so that it is sent at once.
            primary.execute("SELECT pg_logical_emit_message(true, 'test', '')")
            end = primary.value("SELECT pg_current_wal_flush_lsn()")
            until(lambda: session.value("SELECT pg_last_wal_replay_lsn() >= %s", (end,)))

        def read_views():
            for kind, copy in copies.items():
                for view in VIEWS:
                    assert copy.session.rows(f"SELECT v::text FROM trickle.{view} v")
                assert copy.session.rows("SELECT trickle.explain_stream_table('totals')")
                assert instance_id(copy.database) == instance_id(shops[kind].database)

        read_views()
        write(shops)
        for shop in shops.values():
            shop.catch_up()
        replay()
        for copy in copies.values():
            for table in copy.tables.values():
                table.check()
            with raises("25006"):
                copy.tables["keyless"].refresh()
        write(shops)
        replay()
        read_views()

        assert session.value("SELECT pg_promote()")
        read_views()
        for kind, copy in copies.items():
            check_copy(copy, kind, is_history_kept=kind == "TRIGGER")


def test_owner_of_the_database_adopts_a_clone(database, session, totals):
    session.execute(f"ALTER DATABASE {database.name} OWNER TO keeper")
    owner, before = database.connect(user="keeper"), instance_id(database)
    adopt = "SELECT trickle.adopt_instance(%s)"
    with raises("42501", "must be owner"):
        database.connect(user="tenant").execute(adopt, (database.name,))
    for confirmation in ("postgres", None):
        with raises("22023", "confirmation"):
            owner.execute(adopt, (confirmation,))
    assert owner.rows("SELECT instance_id::text, adopted_at FROM trickle.instance") == [(before, None)]

    owner.execute(adopt, (database.name,))
    assert instance_id(database) != before
    assert owner.value("SELECT adopted_at FROM trickle.instance")
    session.execute("INSERT INTO item VALUES (10)")
    totals.follow()
