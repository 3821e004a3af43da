"""Servers that start from a base backup of another."""

import shutil
from contextlib import contextmanager

from conftest import CRASH, LOGICAL, SETTINGS
from support.replication import Recovering

# Recovery reads the primary's own WAL folder as its archive.
PRIMARY = {**LOGICAL, "wal_keep_size": "1GB"}


def recovering(backup, signal, settings):
    return Recovering(backup, signal, {**SETTINGS, **PRIMARY, **settings})


@contextmanager
def started(copy, log):
    with copy:
        try:
            yield copy
        finally:
            shutil.copyfile(copy.log, log)
    assert not CRASH.search(log.read_bytes())
