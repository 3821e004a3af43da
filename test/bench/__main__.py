"""Runs benchmarks, each in a cluster of its own, and prints their figures beside their targets.

A stream table that differs from its query is an error. A missed target is only reported: timings depend on the machine.
"""

import argparse
import os
import resource
import sys

from support import Cluster, interrupt_on_termination

from . import (
    auto,
    bulk,
    control,
    costs,
    fan_out,
    fills,
    fresh,
    holders,
    hot_keys,
    immediate,
    latency,
    live,
    machines,
    memory,
    old_transaction,
    online,
    output_deltas,
    overhead,
    pages,
    parallel,
    peers,
    pool,
    rollups,
    scaling,
    sharing,
    stages,
    steady,
    streams,
    syncs,
    tpcb,
    views,
    wal,
)

MODULES = (
    tpcb,
    wal,
    bulk,
    views,
    parallel,
    peers,
    overhead,
    auto,
    fan_out,
    fills,
    online,
    immediate,
    rollups,
    scaling,
    sharing,
    stages,
    costs,
    fresh,
    hot_keys,
    old_transaction,
    output_deltas,
    streams,
    holders,
    syncs,
    memory,
    latency,
    pool,
    live,
    pages,
    control,
    machines,
    steady,
)
BENCHMARKS = {module.__name__.split(".")[-1]: module for module in MODULES}
# A benchmark may add SETTINGS of its own.
SETTINGS = {"shared_buffers": "2GB", "max_wal_size": "8GB"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage='make bench [ARGS="[VERSION] [NAME...] [--scale X]"]', description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; by default all but steady"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes; the targets are for 1")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in BENCHMARKS:
            parser.error(f'there is no benchmark "{name}"; choose from {", ".join(BENCHMARKS)}')
    if arguments.scale < 0.01:
        parser.error("the scale must be at least 0.01")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # Some benchmarks open thousands of sockets.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    settings = ", ".join(f"{name} = {value}" for name, value in SETTINGS.items())
    print(f"{os.cpu_count()} cores, scale {arguments.scale:g}, {settings}. Times are medians.")
    verdicts = []
    for name in arguments.names or [name for name in BENCHMARKS if name != "steady"]:
        print(f"\n{name}: {BENCHMARKS[name].__doc__}".rstrip(), end="\n\n", flush=True)
        with Cluster({**SETTINGS, **getattr(BENCHMARKS[name], "SETTINGS", {})}) as cluster:
            for figure in BENCHMARKS[name].run(cluster, arguments.scale):
                print(figure, flush=True)
                verdicts.append(figure.met)
    print(f"\n{verdicts.count(True)} targets met, {verdicts.count(False)} missed")


interrupt_on_termination()
try:
    main()
except KeyboardInterrupt:
    sys.exit(130)
