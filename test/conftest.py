"""Fixtures for every test that needs a server, and the choice of tests by path."""

import re
import shutil
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

pytest.register_assert_rewrite(
    "support.checks", "support.streams", "support.syncs", "support.destinations", "support.live"
)

from support import interrupt_on_termination, invariants  # noqa: E402
from support.checks import StreamTable  # noqa: E402
from support.cluster import Installation  # noqa: E402
from support.destinations import ALL_KINDS, running  # noqa: E402
from support.pristine import CopiedCluster  # noqa: E402
from support.services import free_port  # noqa: E402
from support.syncs import Sync, prepare  # noqa: E402
from support.web import Web  # noqa: E402

pytest_plugins = ["browsing"]

SETTINGS = {
    "fsync": "off",
    "max_prepared_transactions": 10,
    "log_checkpoints": "off",
    "trickle.wait_points": "on",
    **invariants.SETTINGS,
}
LOGICAL = {"wal_level": "logical"}


def pytest_addoption(parser):
    parser.addoption("--only", action="append", default=[], type=Path, help="run only the tests under this path")
    parser.addoption("--share", metavar="TURN/N", help="run one in N tests; N turns in a row run them all")
    parser.addoption("--results", type=Path, default="results", help="where to leave logs and actual output")


def pytest_configure():
    interrupt_on_termination()


def pytest_make_parametrize_id(val):
    return f"{val.parent.name}/{val.stem}" if isinstance(val, Path) else None


def share(items, turn, count):
    """Those that are marked every_turn are always in it."""
    kept = set(sorted(items, key=lambda item: item.nodeid)[turn % count :: count])
    return [item for item in items if item in kept or item.get_closest_marker("every_turn")]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A test is under a path if its module is, or the file that it is given as the parameter `file`."""
    wanted = [path.resolve() for path in config.getoption("only")]

    def is_wanted(item):
        file = item.callspec.params.get("file") if hasattr(item, "callspec") else None
        sources = [item.path, file] if isinstance(file, Path) else [item.path]
        return any(source.is_relative_to(path) for source in sources for path in wanted)

    def has_its_destination(item):
        """scripts/check says so if one was not built that should have been."""
        server = item.callspec.params.get("server") if hasattr(item, "callspec") else None
        kinds = [mark.args[0] for mark in item.iter_markers("only_for")]
        return all(kind in ALL_KINDS and server in (None, kind) for kind in kinds)

    def has_its_extension(item):
        folder = Installation.exported().sharedir / "extension"
        return all((folder / f"{mark.args[0]}.control").exists() for mark in item.iter_markers("needs_extension"))

    items[:] = filter(has_its_extension, filter(has_its_destination, items))
    if wanted:
        items[:] = filter(is_wanted, items)
    if config.getoption("share"):
        items[:] = share(items, *map(int, config.getoption("share").split("/")))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    """conda-forge builds 16 without ICU."""
    report = (yield).get_result()
    if call.excinfo and "ICU is not supported in this build" in str(call.excinfo.value):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "this server has no ICU")


@pytest.fixture(scope="session")
def results(pytestconfig):
    """A folder that outlives the run."""
    folder = pytestconfig.getoption("results")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def logged_cluster(settings, log, installation=None):
    with CopiedCluster({**SETTINGS, **settings}, installation) as cluster:
        try:
            yield cluster
        finally:
            shutil.copyfile(cluster.log, log)


@pytest.fixture(scope="session")
def shared_cluster(results, worker_id):
    with logged_cluster({}, results / f"server.{worker_id}.log") as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The cluster that tests share; one that restarts it or changes its settings takes new_cluster instead."""
    with open(shared_cluster.log, "rb") as log:
        log.seek(0, 2)
        yield shared_cluster
        written = log.read()
    print(written.decode(errors="replace")[-4000:])
    invariants.check_log(written)


@pytest.fixture
def new_cluster(request, results):
    """Starts clusters for this test alone: new_cluster({"trickle.max_workers": 1})."""
    logs = []
    with ExitStack() as stack:

        def start(settings=None):
            name = re.sub(r"\W", "_", request.node.name)
            logs.append(results / f"{name}.{len(logs)}.log")
            return stack.enter_context(logged_cluster(settings or {}, logs[-1]))

        yield start
    for log in logs:
        invariants.check_log(log.read_bytes() if log.exists() else b"")


@pytest.fixture
def database(cluster):
    """An empty database with the extension."""
    scratch = cluster.copy_database(cluster.template, strategy="FILE_COPY")
    yield scratch
    try:
        scratch.close()
        # The test may have dropped or renamed it.
        with suppress(psycopg.OperationalError), scratch.connect() as last:
            invariants.check_stored_state(last)
    finally:
        cluster.drop_database(scratch)


@pytest.fixture
def session(database):
    return database.connect()


@pytest.fixture
def other(database):
    """A second session."""
    return database.connect()


@pytest.fixture
def new_user(database, session):
    """Connects as a new role that may create objects in the schema public."""
    users = []

    def connect():
        name = f"user_{uuid.uuid4().hex}"
        session.execute(f"CREATE ROLE {name}; GRANT CREATE ON SCHEMA public TO {name}")
        user = database.connect()
        user.execute(f"SET SESSION AUTHORIZATION {name}")
        users.append((name, user))
        return user

    yield connect
    for name, user in users:
        user.close()
        session.execute(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


@pytest.fixture(params=["TRIGGER", "WAL"])
def method(request):
    """Each method of capture in turn."""
    return request.param


@pytest.fixture
def totals(session):
    """Sums over a small table, item. Unlike a keyed copy, they go wrong if a change is applied twice."""
    return StreamTable.totals(session)


@pytest.fixture(scope="session")
def http_cluster(results, worker_id):
    """For the modules that take it as their `shared_cluster`."""
    settings = {
        **LOGICAL,
        "trickle.http_port": free_port(),
        "trickle.http_cors_origins": "*",
    }
    with logged_cluster(settings, results / f"http.{worker_id}.log") as cluster:
        yield cluster


@pytest.fixture
def web(cluster):
    return Web(cluster.settings["trickle.http_port"]).wait_until_listening()


@pytest.fixture(scope="session")
def far_cluster():
    with running("postgres") as destination:
        yield destination


@pytest.fixture
def destination(far_cluster, session):
    """An empty PostgreSQL as the server far, and the stream s of the table item."""
    return prepare(session, far_cluster)


@pytest.fixture
def nats(session):
    with running("nats") as destination:
        yield prepare(session, destination)


@pytest.fixture
def sync(session, destination):
    """The sync out, with no options, once it has caught up."""
    made = Sync(session, destination).create()
    made.catch_up()
    return made
