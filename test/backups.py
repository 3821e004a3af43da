"""Servers that start from a base backup of another."""

import shutil
from contextlib import contextmanager

from conftest import CRASH, LOGICAL, SETTINGS
from support import Cluster

# Recovery reads the primary's own WAL folder as its archive.
PRIMARY = {**LOGICAL, "max_worker_processes": 32, "wal_keep_size": "1GB"}


class Backup(Cluster):
    """Starts from a base backup, in the kind of recovery that `signal` names."""

    def __init__(self, backup, signal, settings):
        super().__init__({**SETTINGS, **PRIMARY, **settings})
        self.backup, self.signal = backup, signal

    def make_data(self):
        shutil.move(self.backup, self.data)
        (self.data / f"{self.signal}.signal").touch()


def base_backup(primary, name):
    path = primary.folder / name
    dsn = primary.database().dsn
    primary.run("pg_basebackup", f"--dbname={dsn}", f"--pgdata={path}", "--checkpoint=fast", "--no-sync")
    return path


@contextmanager
def started(copy, log):
    with copy:
        try:
            yield copy
        finally:
            shutil.copyfile(copy.log, log)
    assert not CRASH.search(log.read_bytes())
