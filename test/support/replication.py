"""Servers that copy another, by PostgreSQL's own physical and logical replication."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from psycopg.sql import SQL, Literal

from .cluster import Cluster, Settings
from .database import Database, Session
from .waiting import until

# A primary that knows nothing of trickle, as a managed one would not.
PUBLISHER = {"shared_preload_libraries": "", "wal_level": "logical"}
# By default a subscription's workers start five seconds apart.
SUBSCRIBER = {"wal_retrieve_retry_interval": "20ms", "max_worker_processes": 24, "max_logical_replication_workers": 8}


def base_backup(primary: Cluster, name: str) -> Path:
    path = primary.folder / name
    dsn = primary.database().dsn
    primary.run("pg_basebackup", f"--dbname={dsn}", f"--pgdata={path}", "--checkpoint=fast", "--no-sync")
    return path


class Recovering(Cluster):
    """Starts from a base backup, in the kind of recovery that `signal` names."""

    def __init__(self, backup: Path, signal: str, settings: Settings) -> None:
        super().__init__(settings)
        self.backup, self.signal = backup, signal

    def make_data(self, *_: str) -> None:
        shutil.move(self.backup, self.data)
        (self.data / f"{self.signal}.signal").touch()


def standby_of(primary: Cluster, name: str = "standby") -> Cluster:
    settings = {name: value for name, value in primary.settings.items() if name != "unix_socket_directories"}
    return Recovering(base_backup(primary, name), "standby", {**settings, "primary_conninfo": primary.database().dsn})


def subscribe(session: Session, publisher: Database, name: str = "upstream", options: str = "copy_data") -> None:
    """To the publication `everything`. Returns once the rows that it had are copied."""
    command = f"CREATE SUBSCRIPTION {name} CONNECTION {{}} PUBLICATION everything WITH ({options})"
    session.execute(SQL(command).format(Literal(publisher.dsn)))
    until(lambda: not session.rows("SELECT FROM pg_subscription_rel WHERE srsubstate <> 'r'"))


@contextmanager
def restored(cluster: Cluster, database: Database) -> Iterator[Database]:
    """A copy in the same cluster, by way of a dump."""
    path = cluster.folder / f"{database.name}.dump"
    cluster.run("pg_dump", f"--dbname={database.dsn}", "--format=custom", f"--file={path}")
    with cluster.scratch_database(extension=False) as target:
        assert cluster.run("pg_restore", f"--dbname={target.dsn}", path).stderr == ""
        yield target
