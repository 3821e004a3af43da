"""pg_dump's output restores to working stream tables, with no step of ours."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from conftest import logged_cluster
from support.checks import StreamTable, inventory, raises
from support.shop import ROLES, Shop, instance_id
from support.waiting import until
from test_cases import CASES, Case

PSQL = ["psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1"]


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster({}, results / "dumps.log") as cluster:
        cluster.database().connect().execute(ROLES)
        yield cluster


@pytest.fixture(scope="module")
def shop(shared_cluster):
    """With changes that its manual tables have yet to read."""
    with shared_cluster.scratch_database() as database:
        shop = Shop(database)
        shop.write()
        yield shop


@pytest.fixture
def target(cluster):
    with cluster.scratch_database(extension=False) as database:
        database.connect().execute(f"ALTER DATABASE {database.name} OWNER TO keeper")
        yield database


def quietly(cluster, database, program, *arguments, user="postgres"):
    done = cluster.run(program, f"--dbname={database.dsn} user={user}", *arguments)
    assert done.stderr == ""
    return done.stdout


def dump(cluster, database, target, *options, user="postgres"):
    path = cluster.folder / f"{target.name}.dump"
    quietly(cluster, database, "pg_dump", "--no-sync", f"--file={path}", *options, user=user)
    return path


def schema_of(cluster, database):
    # Each dump has a random key for psql.
    return re.sub(r"(?m)^\\(un)?restrict .*", "", quietly(cluster, database, "pg_dump", "--schema-only"))


def check_restored(restored):
    restored.check_writes_are_refused()
    restored.check_it_follows()
    errors = "SELECT stream_table::text, error FROM trickle.refresh_history WHERE error IS NOT NULL"
    assert restored.session.rows(errors) == []


@pytest.mark.parametrize(
    "dump_options, restore",
    [
        pytest.param([], [*PSQL, "--file"], id="plain"),
        pytest.param(["--format=custom"], ["pg_restore"], id="custom"),
        pytest.param(["--format=custom"], ["pg_restore", "--single-transaction"], id="single_transaction"),
        pytest.param(["--format=directory", "--jobs=3"], ["pg_restore", "--jobs=4"], id="parallel"),
    ],
)
def test_restored_tables_work(cluster, shop, target, dump_options, restore):
    quietly(cluster, target, *restore, dump(cluster, shop.database, target, *dump_options))
    check_restored(shop.moved_to(target))
    assert instance_id(target) != instance_id(shop.database)
    assert schema_of(cluster, target) == schema_of(cluster, shop.database)


def test_schema_only(cluster, shop, target):
    quietly(cluster, target, *PSQL, "--file", dump(cluster, shop.database, target, "--schema-only"))
    restored = shop.moved_to(target)
    restored.session.execute("INSERT INTO customer VALUES (0, 'first', NULL, 'high')")
    check_restored(restored)


@pytest.mark.slow
def test_clean_restore_over_a_live_database(cluster, shop, target):
    path = dump(cluster, shop.database, target, "--format=custom")
    quietly(cluster, target, "pg_restore", path)
    live = shop.moved_to(target)
    live.write()
    live.catch_up()
    live.write()
    quietly(cluster, target, "pg_restore", "--clean", "--if-exists", path)
    assert live.session.contents("TABLE sale") == shop.session.contents("TABLE sale")
    check_restored(live)


@pytest.mark.parametrize("options, tenant", [([], "tenant"), (["--no-owner"], "keeper")], ids=["owners", "no_owner"])
def test_no_superuser_is_needed_but_for_the_extension(cluster, shop, target, options, tenant):
    target.connect().execute("CREATE EXTENSION trickle")
    # Only its owner may comment on an extension.
    path = dump(cluster, shop.database, target, "--format=custom", "--no-comments", user="keeper")
    quietly(cluster, target, "pg_restore", *options, path, user="keeper")
    check_restored(shop.moved_to(target, tenant))


def test_one_schema(cluster, shop, target):
    target.connect().execute("CREATE EXTENSION trickle")
    quietly(cluster, target, *PSQL, "--file", dump(cluster, shop.database, target, "--schema=shop"))
    check_restored(shop.moved_to(target, tenant=None))


def test_dump_has_nothing_of_the_private_state(cluster, shop):
    with shop.database.connect() as session:
        assert session.value("SELECT count(*) FROM trickle.arrangements WHERE relation <> stream_table") > 0
        seed = session.value("SELECT seed::text FROM trickle_store.instance")
    text = quietly(cluster, shop.database, "pg_dump")
    assert "trickle_store" not in text and seed not in text


def test_scheduler_waits_for_the_restore_to_end(cluster, shop, target):
    path = dump(cluster, shop.database, target)
    session = target.connect()
    session.execute("SELECT pg_advisory_lock(1)")
    with ThreadPoolExecutor() as pool, session:
        restore = pool.submit(quietly, cluster, target, *PSQL, "--file", path, "--command=SELECT pg_advisory_lock(1)")
        waits = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'psql' AND wait_event = 'advisory'"
        until(lambda: restore.done() or session.value(waits))
        # The restored tables have been due for longer than this one, and so have had their turn.
        witness = StreamTable.totals(session, schedule="0s")
        for number in range(10, 13):
            session.execute(f"INSERT INTO item VALUES ({number})")
            witness.catch_up()
        assert session.rows("SELECT DISTINCT stream_table::text FROM trickle.refresh_history") == [("totals",)]
    restore.result()
    totals = shop.moved_to(target).tables["totals"]
    until(lambda: totals.shown("status") == "ACTIVE")
    assert totals.history("action, reason") == [("REINITIALIZE", "it was restored from a dump")]


def test_restored_tables_are_whole_before_their_first_refresh(cluster, shop, target):
    quietly(cluster, target, *PSQL, "--file", dump(cluster, shop.database, target))
    restored = shop.moved_to(target)
    session = restored.session
    assert session.contents("TABLE keyless") == shop.session.contents("TABLE keyless")
    with raises("2BP01"):
        session.execute("DROP TABLE visit")
    session.execute("DROP TABLE visit CASCADE")
    assert session.value("SELECT to_regclass('keyless')") is None

    session.execute("LISTEN \"Customers, =changed\"; INSERT INTO customer VALUES (100, 'late', NULL, 'low')")
    heard = []
    session.add_notify_handler(heard.append)
    restored.tables["by_hand"].refresh()
    until(lambda: session.execute("SELECT") and heard)
    with raises("23503"):
        session.execute("INSERT INTO remark VALUES (-1)")
    assert restored.tables["rented.mine"].session.rows("SELECT customer FROM totals") == [(1,)]

    session.execute("SELECT trickle.alter_stream_table('paused', status => 'ACTIVE', schedule => '0s')")
    until(
        lambda: session.value("SELECT status FROM trickle.stream_tables WHERE stream_table = 'paused'::regclass")
        == "ACTIVE"
    )
    assert session.value("TABLE paused") == session.value("SELECT count(*) FROM sale")

    session.execute("DROP SCHEMA shop, rented CASCADE")
    left = {name for name, rows in inventory(target.connect()).items() if rows and name.startswith("trickle_store")}
    assert left == {f"trickle_store.{name}" for name in ["instance", "control_table", "live_key"]}


@pytest.mark.slow
def test_every_kind_of_query_comes_back_from_its_rule(cluster, database, session, target):
    cases = {f"{file.parent.name}/{file.stem}": Case.read(file) for file in CASES}
    for name, case in cases.items():
        session.execute(f'RESET ALL; CREATE SCHEMA "{name}"; SET search_path = "{name}"')
        session.execute(case.setup)
        session.execute(
            "SELECT trickle.create_stream_table('actual', %s, 'manual', initialize => false)", (case.query,)
        )
        session.execute(f"CREATE VIEW expected AS {case.query}")
    quietly(cluster, target, *PSQL, "--single-transaction", "--file", dump(cluster, database, target))

    restored, wrong = target.connect(), []
    for name in cases:
        restored.execute(f'SET search_path = "{name}"')
        assert restored.refresh("actual") == "REINITIALIZE"
        if restored.contents("TABLE actual") != restored.contents("TABLE expected"):
            wrong.append(name)
    assert wrong == []
