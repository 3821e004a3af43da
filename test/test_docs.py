"""The manual is true: its examples run, and it names every function, view and setting as they are."""

import re
import subprocess
from contextlib import ExitStack

import pytest

from conftest import LOGICAL, logged_cluster
from support import ROOT, files
from support.destinations import KINDS, running
from support.examples import build, write_key
from support.replication import PUBLISHER, SUBSCRIBER
from support.services import RedisServer, free_port
from support.waiting import until

PAGES = {file: file.read_text("utf-8") for file in files("README.md") + files("CHANGELOG.md") + files("docs/*.md")}
MANUAL = "\n".join(PAGES.values())

SHOP = """CREATE TABLE orders (id int PRIMARY KEY, customer text, amount numeric);
    CREATE TABLE customers (name text PRIMARY KEY);"""
# What a page takes for granted.
GIVEN = {
    "capture": SHOP,
    "http": """CREATE TABLE ticket (id int PRIMARY KEY, assignee int);
        SELECT trickle.create_live_query('my_tickets', 'SELECT id FROM ticket WHERE assignee = $1 ORDER BY id LIMIT 9',
            '{id}', '{"scope_settings": ["app.tenant"]}');""",
    "stream-reference": f"{SHOP} SELECT trickle.create_stream('shop', '{{orders}}');",
    "sync": f"{SHOP} SELECT trickle.create_stream_table('totals', 'SELECT customer FROM orders GROUP BY 1');",
    "transformations": f"{SHOP} SELECT trickle.create_stream('shop', '{{orders}}');",
}
NEEDS = {"destinations": "opensearch", "sync": "redis"}
USUAL_PORTS = {"nats": 4222, "webhook": 8080, "kafka": 9092}
# These have tests of their own below.
APART = {"extending", "machines"}


def blocks(text, language="sql"):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def run(cluster, database, script, replacements=None):
    """A comment straight after a statement gives a row of its result."""
    for old, new in (replacements or {}).items():
        script = script.replace(old, str(new))
    marked = re.sub(r"^(.*;)  -- (\S+(?: \| \S+)*)$", r"\\echo expected \2\n\1", script, flags=re.M)
    command = [cluster.program("psql"), "-XAtq", "-F", " | ", "-v", "ON_ERROR_STOP=1", database.dsn]
    done = subprocess.run(command, input=marked, text=True, capture_output=True)
    assert done.returncode == 0 and "WARNING" not in done.stderr, done.stderr
    for expected, actual in re.findall(r"^expected (.*)\n(.*)", done.stdout, re.M):
        assert actual == expected


@pytest.fixture(scope="module")
def shared_cluster(results):
    with logged_cluster({**LOGICAL, **SUBSCRIBER}, results / "docs.log") as cluster:
        cluster.database().connect().execute(
            "".join(f"CREATE ROLE {r};" for r in "app app_user indexer reporting".split())
        )
        yield cluster


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.mark.parametrize(
    "page",
    [
        page
        for page, text in PAGES.items()
        if blocks(text) and page.stem not in APART and NEEDS.get(page.stem, "postgres") in KINDS
    ],
    ids=lambda page: page.stem,
)
def test_examples_run(cluster, redis, page):
    script = GIVEN.get(page.stem, "") + "\n" + "".join(blocks(PAGES[page]))
    with ExitStack() as stack:
        ports = {":6379": f":{redis.port}", "= 9188": f"= {free_port()}"}
        # Their syncs are only created.
        ports |= {f"127.0.0.1:{port}": f"127.0.0.1:{free_port()}" for port in (5433, 9200)}
        for kind, port in USUAL_PORTS.items():
            if f"CREATE EXTENSION trickle_{kind}" in script:
                ports[f":{port}"] = f":{stack.enter_context(running(kind)).port}"
        database = stack.enter_context(cluster.scratch_database(extension="CREATE EXTENSION trickle;" not in script))
        run(cluster, database, script, ports)


@pytest.mark.slow
def test_examples_of_several_servers_run(new_cluster):
    servers = {"primary": new_cluster(PUBLISHER), "shard": new_cluster(PUBLISHER)}
    servers |= {"subscriber": new_cluster(SUBSCRIBER), "synced server": new_cluster()}
    sessions = {name: server.database().connect() for name, server in servers.items()}
    addresses = {
        "host=primary.example dbname=shop": servers["primary"].database().dsn,
        "host=shard1.example dbname=shop": servers["shard"].database().dsn,
        "reports.example/shop": f"/postgres?host={servers['synced server'].folder}",
    }
    for block in blocks(PAGES[ROOT / "docs/machines.md"]):
        name = re.match(r"-- On the ([a-z ]+)", block)[1]
        until(lambda: name != "synced server" or sessions[name].value("SELECT to_regclass('totals')"))
        run(servers[name], servers[name].database(), block, addresses)
    sessions["primary"].execute("INSERT INTO orders VALUES (1, 'ada', 30)")
    sessions["shard"].execute("INSERT INTO visits (id, page) VALUES (1, '/')")
    until(lambda: sessions["synced server"].rows("TABLE top_ten") == [("ada", 30)])
    until(lambda: sessions["subscriber"].rows("TABLE popular") == [("/", 1)])


@pytest.mark.slow
def test_examples_of_extending_run(new_cluster, tmp_path):
    cluster = new_cluster()
    build(cluster, tmp_path / "codec", "codec", "documented_codec")
    build(cluster, tmp_path / "destination", "destination", "documented_destination")
    names = {
        "'trickle_aes'": "'documented_codec'",
        "MODULE_PATHNAME": "documented_destination",
        "/etc/trickle.key": write_key(cluster, "key"),
    }
    database = cluster.create_database()
    run(cluster, database, "".join(blocks(PAGES[ROOT / "docs/extending.md"])), names)
    until(lambda: database.connect().value("SHOW trickle.batch_codecs") == "documented_codec")
    assert database.connect().value("SELECT bool_and(passed) FROM trickle.check_codec('documented_codec')")


def test_signatures_have_the_arguments_of_their_functions(session):
    signatures = re.findall(r"^(\w+)\((.*?)\)", "".join(blocks(MANUAL, "text")), re.S | re.M)
    assert len(signatures) > 30
    for name, arguments in signatures:
        declared = """SELECT array_agg(name ORDER BY n)
            FROM pg_proc, unnest(proargnames, proargmodes) WITH ORDINALITY AS a (name, mode, n)
            WHERE oid = %s::regproc AND coalesce(mode, 'i') IN ('i', 'v')"""
        assert [argument.split()[0] for argument in arguments.split(",")] == session.value(
            declared, (f"trickle.{name}",)
        )


def test_every_function_view_and_setting_is_documented_and_described(session):
    objects = session.rows(
        """SELECT proname, obj_description(oid, 'pg_proc') FROM pg_proc WHERE pronamespace = 'trickle'::regnamespace
        UNION ALL
        SELECT relname, obj_description(oid, 'pg_class') FROM pg_class
        WHERE relnamespace = 'trickle'::regnamespace AND relkind = 'v'"""
    )
    settings = session.rows("SELECT name, short_desc FROM pg_settings WHERE name LIKE 'trickle.%'")
    assert [name for name, description in objects + settings if not description] == []
    reference = PAGES[ROOT / "docs/reference.md"]
    assert [name for name, _ in objects if not re.search(rf"(`|^){name}[`(]", reference, re.M)] == []
    for page, names in re.findall(r"^\| \[.*\]\((.*\.md)\) \|(.*)", reference, re.M):
        assert [name for name in re.findall(r"\w+", names) if name not in PAGES[ROOT / "docs" / page]] == []
    assert {name for name, _ in settings} == set(re.findall(r"`(trickle\.\w+)`", PAGES[ROOT / "docs/settings.md"]))

    columns = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'trickle'"
    assert [column for column in session.rows(columns) if f"`{column[1]}`" not in MANUAL] == []


def test_every_sqlstate_is_documented():
    raised = re.findall(r'"(TK\d+)"', (ROOT / "src/pg/fence.hpp").read_text())
    assert raised == re.findall(r"^\| `(TK\d+)`", PAGES[ROOT / "docs/errors.md"], re.M)


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings)], (
                page,
                anchor,
            )
    assert [page.name for page in files("docs/*.md") if f"(docs/{page.name}) |" not in PAGES[ROOT / "README.md"]] == []


def test_every_test_that_the_manual_names_exists():
    named = set(re.findall(r"`(test_\w+)`", PAGES[ROOT / "docs/guarantees.md"]))
    defined = {name for file in files("test/test_*.py") for name in re.findall(r"def (\w+)", file.read_text())}
    assert named and named - defined == set()
