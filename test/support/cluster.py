"""A throwaway cluster: a private folder, a Unix socket in it, and no TCP."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo

from .database import Database
from .processes import kill_with_children

Settings = Mapping[str, object]

PATIENCE_SECONDS = 120
STOP_SIGNALS = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}


def interrupt_on_termination() -> None:
    """Makes SIGTERM and SIGHUP unwind the program as Ctrl-C does, so that its clusters are removed."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


@dataclass(frozen=True)
class Installation:
    """A version of the server with the extension built for it, as scripts/lib/server.sh exports it."""

    bindir: Path
    pkglibdir: Path
    sharedir: Path

    @classmethod
    def exported(cls, prefix: str = "TRICKLE") -> "Installation":
        if f"{prefix}_BINDIR" not in os.environ:
            raise RuntimeError("there is no server to run; start this with make check, make bench or make demo")
        return cls(*(Path(os.environ[f"{prefix}_{folder}"]) for folder in ("BINDIR", "PKGLIBDIR", "SHAREDIR")))


class Cluster:
    """Runs inside a `with` block. The extension is preloaded unless the settings say otherwise."""

    def __init__(self, settings: Settings | None = None, installation: Installation | None = None) -> None:
        self.installation = installation or Installation.exported()
        self.folder = Path(tempfile.mkdtemp(prefix="cluster."))
        self.data = self.folder / "data"
        self.log = self.folder / "server.log"
        self.settings: dict[str, object] = {
            "listen_addresses": "",
            "unix_socket_directories": self.folder,
            "shared_preload_libraries": "trickle",
            "timezone": "UTC",
            **(settings or {}),
        }
        self._server: subprocess.Popen[bytes] | None = None
        self._numbers = itertools.count(1)
        self._as_owner: dict[str, Any] = {"cwd": self.folder}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._as_owner.update(user=nobody.pw_uid, group=nobody.pw_gid, extra_groups=[])

    def __enter__(self) -> "Cluster":
        try:
            self.make_data()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop("immediate")
        finally:
            shutil.rmtree(self.folder)

    def make_data(self, *initdb_options: str) -> None:
        """Fills the data folder. A subclass may get it from another cluster."""
        options = "--username=postgres --auth=trust --encoding=UTF8 --locale=C.UTF-8 --no-sync".split()
        self.run("initdb", *options, *initdb_options, self.data)
        with open(self.data / "postgresql.conf", "a") as configuration:
            # Older servers run from a private copy that holds the extension; see scripts/lib/server.sh.
            if self.version >= 18:
                configuration.write(f"dynamic_library_path = '{self.pkglibdir}:$libdir'\n")
                configuration.write(f"extension_control_path = '{self.installation.sharedir}:$system'\n")
            configuration.write("include 'overrides.conf'\n")

    @property
    def bindir(self) -> Path:
        return self.installation.bindir

    @property
    def pkglibdir(self) -> Path:
        return self.installation.pkglibdir

    @property
    def version(self) -> int:
        return int((self.data / "PG_VERSION").read_text())

    def program(self, name: str) -> str:
        """The path of psql, pgbench or another program of this version."""
        return str(self.bindir / name)

    def build_environment(self) -> dict[str, str]:
        """For building a module: the compiler that built the server may be installed beside it."""
        return {**os.environ, "PATH": os.pathsep.join([str(self.bindir), os.environ["PATH"]])}

    def run(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        """Runs a program of this version in the cluster's folder, as the server's user. Raises if it fails."""
        command = [self.program(program), *map(str, arguments)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **self._as_owner)
        if done.returncode != 0:
            raise RuntimeError(f"{program} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
        return done

    def configure(self, settings: Settings | None = None) -> None:
        """Writes the settings for the next start."""
        self.settings.update(settings or {})
        quoted = {name: str(value).replace("'", "''") for name, value in self.settings.items()}
        (self.data / "overrides.conf").write_text("".join(f"{name} = '{value}'\n" for name, value in quoted.items()))

    def start(self, settings: Settings | None = None) -> None:
        """Returns once the server accepts connections. New settings stay in force for later starts."""
        assert self._server is None, "the server is already running"
        self.configure(settings)

        # The server shuts down when the thread that started it ends, even by SIGKILL. A session of its own keeps a
        # Ctrl-C that was meant for psql away from it.
        command = ["setpriv", "--pdeathsig", "QUIT", self.program("postgres"), "-D", str(self.data)]
        with open(self.log, "ab") as log:
            self._server = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **self._as_owner
            )
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while psycopg.pq.PGconn.ping(self.database().dsn.encode()) != psycopg.pq.Ping.OK:
            if self._server is None or self._server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{self.log.read_text(errors='replace')[-4000:]}")
            time.sleep(0.02)

    def stop(self, mode: str = "fast") -> None:
        if self._server is None:
            return
        self._server.send_signal(STOP_SIGNALS[mode])
        try:
            self._server.wait(PATIENCE_SECONDS)
        finally:
            self.kill()

    def restart(self, settings: Settings | None = None) -> None:
        self.stop()
        self.start(settings)

    def kill(self) -> None:
        """Ends every process of the server with SIGKILL; the next start() runs crash recovery."""
        if self._server is not None and self._server.poll() is None:
            kill_with_children(self._server.pid)
            self._server.wait()
        self._server = None

    def database(self, name: str = "postgres") -> Database:
        return Database(
            name,
            make_conninfo(
                host=str(self.folder), port=str(self.settings.get("port", 5432)), user="postgres", dbname=name
            ),
        )

    def create_database(self, name: str | None = None, extension: bool = True) -> Database:
        database = self.database(name or f"scratch_{next(self._numbers)}")
        with self.database().connect() as session:
            session.execute(f'CREATE DATABASE "{database.name}" TEMPLATE template0')
        if extension:
            with database.connect() as session:
                session.execute("CREATE EXTENSION trickle")
        return database

    def copy_database(self, original: Database, name: str | None = None, strategy: str = "WAL_LOG") -> Database:
        database = self.database(name or f"scratch_{next(self._numbers)}")
        with self.database().connect() as session:
            session.execute(f'CREATE DATABASE "{database.name}" TEMPLATE "{original.name}" STRATEGY {strategy}')
        return database

    @cached_property
    def template(self) -> Database:
        """An empty database with the extension. Copying it takes half as long as installing that."""
        database = self.create_database("with_trickle")
        database.close()
        with self.database().connect() as session:
            session.execute(f"ALTER DATABASE {database.name} IS_TEMPLATE true ALLOW_CONNECTIONS false")
        return database

    def drop_database(self, database: Database) -> None:
        database.close()
        # After a backend's crash the server is still recovering.
        self.wait_until_ready()
        with self.database().connect() as session:
            prepared = session.rows("SELECT gid FROM pg_prepared_xacts WHERE database = %s", (database.name,))
            for (gid,) in prepared:
                with database.connect() as inside:
                    inside.tpc_rollback(gid)
            session.execute(f'DROP DATABASE IF EXISTS "{database.name}" WITH (FORCE)')

    @contextmanager
    def scratch_database(self, name: str | None = None, extension: bool = True) -> Iterator[Database]:
        database = self.create_database(name, extension)
        try:
            yield database
        finally:
            self.drop_database(database)
