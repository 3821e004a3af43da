"""Servers that start from a base backup of another."""

import shutil
from contextlib import contextmanager

from conftest import LOGICAL, SETTINGS
from support import invariants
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
    invariants.check_log(log.read_bytes())
