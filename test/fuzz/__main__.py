"""Checks stream tables of random queries against PostgreSQL's own answers, after random writes.

Each new kind of failure is shrunk, and printed as a file of test/cases. The same options repeat the same run.
"""

import argparse
import secrets
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from support import Cluster, interrupt_on_termination, invariants

from .campaign import Campaign
from .features import FEATURES
from .fresh import Fresh
from .rollups import Frozen
from .runner import Subject
from .server import CLUSTER_SETTINGS


def feature_list(text: str) -> frozenset[str]:
    names = frozenset(text.split(","))
    if unknown := names - set(FEATURES):
        raise argparse.ArgumentTypeError(f'there is no feature "{min(unknown)}"; choose from {", ".join(FEATURES)}')
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        usage='make fuzz [ARGS="[15|18] [OPTION...]"]',
        description=__doc__,
        epilog="features:\n" + "\n".join(f"  {name:15}{meaning}" for name, meaning in FEATURES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--seed", type=int, default=secrets.randbelow(10**6), help="random by default")
    add("--queries", type=int, default=1000, help="how many; 1000 by default")
    add("--only", type=feature_list, default=frozenset(FEATURES), metavar="A,B", help="use only these features")
    add("--without", type=feature_list, default=frozenset(), metavar="A,B", help="leave out these features")
    add("--require-differential", action="store_true", help="count a recompute stage as a failure")
    add("--rollups", dest="subject", action="store_const", const=Frozen, help="freeze rows, under a clock that moves")
    add("--fresh", dest="subject", action="store_const", const=Fresh, help="read the tables fresh between refreshes")
    add("--shrink-seconds", type=float, default=Campaign.shrink_seconds, metavar="S", help="the limit for one failure")
    add("--wrong-answers", type=int, default=Campaign.wrong_answers, metavar="N", help="how many of them to shrink")
    add("--out", type=Path, metavar="DIR", help="also save the failures here")
    add("--dsn", help="a superuser's connection to a server with the extension, instead of a throwaway cluster")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    campaign = Campaign(
        options.seed,
        options.queries,
        options.only - options.without,
        require_differential=options.require_differential,
        subject=options.subject or Subject,
        shrink_seconds=options.shrink_seconds,
        wrong_answers=options.wrong_answers,
    )
    print(f"seed {options.seed}", flush=True)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        dsn = options.dsn
        if not dsn:
            cluster = stack.enter_context(Cluster(CLUSTER_SETTINGS))
            stack.callback(lambda: invariants.check_log(cluster.log.read_bytes()))
            dsn = cluster.database().dsn
        for name, text in campaign.run(dsn):
            print(f"\n==> {name}.sql\n{text}", flush=True)
            if options.out:
                options.out.mkdir(parents=True, exist_ok=True)
                (options.out / f"{name}.sql").write_text(text, "utf-8")
    print(campaign.summary())
    return 1 if campaign.failures or len(campaign.outcomes) < options.queries else 0


interrupt_on_termination()
sys.exit(main())
