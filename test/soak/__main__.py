"""Runs every feature at once under DDL, restarts and kills, and checks each copy of the data after every few seconds.

The seed fixes what each session does, but not how they interleave. A run of ten minutes or more also fails unless
memory and disk are flat.
"""

import argparse
import os
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from support import Cluster, interrupt_on_termination

from .run import Soak, settings

# The parts of the run that are compared. A restart frees memory, and its checkpoint frees WAL, so those two find their
# level only when the restarts are over.
EARLY, CALM = (0.3, 0.4), (0.7, 0.8)
LAST = (0.9, 1.1)
FLAT = 1.25


def main() -> bool:
    parser = argparse.ArgumentParser(usage='make soak [ARGS="[VERSION] [OPTION...]"]', description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    # By default glibc keeps large blocks that were freed, so a worker's size jumps by 30 MB, up and down, with no leak.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 * 1024)
    with Cluster(settings()) as cluster, ExitStack() as servers:
        servers.callback(lambda: shutil.copyfile(cluster.log, Path(os.environ["BUILD"]) / "soak.log"))
        soak = Soak(cluster, servers, arguments.seed)
        soak.run(arguments.minutes * 60, partial(print, flush=True))
    print(f"Everything matched after each round: {dict(soak.done)}")
    print(f"Tried again after a conflict: {dict(soak.conflicts)}")
    print("Changes applied:", {name: each.changes for name, each in soak.followers.items() if each.changes})
    is_flat = True
    for measure in soak.samples[-1].sizes if arguments.minutes >= 10 else ():
        before = soak.median(measure, *(EARLY if measure == "disk" else CALM))
        after = soak.median(measure, *LAST)
        print(f"{measure}: {before:.0f} kB, and at the end {after:.0f} kB")
        is_flat &= after <= FLAT * before
    return is_flat


interrupt_on_termination()
try:
    sys.exit(0 if main() else "That is not flat.")
except KeyboardInterrupt:
    sys.exit(130)
