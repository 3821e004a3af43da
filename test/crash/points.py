"""The extension's wait points, and how to get a process to each."""

import re
from dataclasses import dataclass

from support import files

from .bank import SHIFT

METHODS = ["TRIGGER", "WAL"]
REFRESH = "SELECT trickle.refresh_stream_table('located')"


@dataclass
class Point:
    name: str
    # Takes a session there; {other} is the method that is not in use. None if only background processes get there.
    statement: str | None = None
    # Whether the workload gets there by itself.
    is_routine: bool = True
    methods: tuple[str, ...] = tuple(METHODS)

    def statement_under(self, method):
        return self.statement.format(other="WAL" if method == "TRIGGER" else "TRIGGER")


POINTS = [
    # Under WAL capture, only the stream table's own feed is flushed.
    Point("capture_flushed", f"DO $$BEGIN {REFRESH.replace('SELECT', 'PERFORM')}; {SHIFT}; END$$"),
    Point("refresh_locked", REFRESH),
    Point("refresh_snapshot", REFRESH),
    Point("refresh_applied", REFRESH),
    Point("sequence_read", REFRESH),
    Point("refresh_finalized", REFRESH),
    Point("subscribed", "SELECT trickle.create_stream_table('notes', 'SELECT id, note FROM account')", False),
    Point("capture_switched", "SELECT trickle.set_capture('account', '{other}')", False),
    Point("cleanup"),
    Point("segment_spent"),
    Point("slot_created", is_routine=False, methods=()),
    Point("decoder_stored", methods=("WAL",)),
    Point("decoder_confirming", methods=("WAL",)),
]

# test_stream_recovery.py crashes at these.
STREAM_POINTS = ["snapshot_taken", "stream_ordered", "stream_acknowledged", "transformation_applied"]
# test_stream_partitions.py and test_stream_outbox.py stop at these.
OUTBOX_POINTS = ["share_acquired", "backfill_copied"]
# test_wal.py stops at this.
WAL_POINTS = ["capture_draining"]
# test_sync_drift.py stops at this.
DRIFT_POINTS = ["sync_scanned"]
# test_sync_conformance.py stops the worker at these.
SYNC_POINTS = [
    "sync_claiming",
    "sync_claimed",
    "sync_written",
    "sync_written_in_part",
    "sync_verifying",
    "sync_swapped",
]
# test_sync_rebuilds.py stops the worker at these.
REBUILD_POINTS = ["sync_collecting", "sync_level"]
# test_live_recovery.py crashes at these.
LIVE_POINTS = ["live_subscribed", "live_snapshot", "live_requeried"]
# test_live_graphs.py stops the worker at this.
GRAPH_POINTS = ["live_put_back"]
# test_online.py crashes at this.
ONLINE_POINTS = ["replacement_built"]


def names_in_the_source():
    return {
        name for file in files("src/*/**/*.[ch]pp") for name in re.findall(r'wait_point\("(\w+)"', file.read_text())
    }
