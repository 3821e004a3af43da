"""A run of many cases: its tallies, and its failures as small files."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from random import Random

import psycopg

from .case import Case, random_case
from .features import FEATURES
from .runner import Failure, Outcome, Runner, Subject
from .server import Server
from .shrinker import shrink

QUERIES_PER_SCHEMA = 25


@dataclass
class Campaign:
    seed: int
    queries: int
    features: frozenset[str] = frozenset(FEATURES)
    require_differential: bool = False
    subject: type[Subject] = Subject
    shrink_seconds: float = 20
    wrong_answers: int = 5  # how many to report: unlike errors, they all have the same message
    outcomes: list[Outcome] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    started: float = field(default_factory=time.monotonic)

    def run(self, dsn: str) -> Iterator[tuple[str, str]]:
        """Yields a name and a file of test/cases for each new kind of failure."""
        with Server(dsn) as server:
            runner = Runner(server, self.require_differential, self.subject)
            for first in range(0, self.queries, QUERIES_PER_SCHEMA):
                count = min(QUERIES_PER_SCHEMA, self.queries - first)
                case = random_case(Random(f"{self.seed}/{first}"), self.features, count)
                outcomes = runner.run(case)
                self.outcomes += outcomes
                for number, (query, outcome) in enumerate(zip(case.queries, outcomes), start=first):
                    if outcome.failure and self.is_news(outcome.failure):
                        alone = replace(case, queries=(query,), steps=case.steps[: outcome.steps])
                        yield f"fuzz_{self.seed}_{number}", self.shrunk(runner, alone, outcome.failure)

    def is_news(self, failure: Failure) -> bool:
        self.failures[failure.signature] += 1
        return self.failures[failure.signature] <= (self.wrong_answers if "wrong rows" in failure.message else 1)

    def shrunk(self, runner: Runner, case: Case, failure: Failure) -> str:
        def still_fails(candidate: Case) -> bool:
            nonlocal failure
            try:
                found = runner.run(candidate)[0].failure
            except psycopg.errors.UndefinedTable:
                # The candidate has lost a table that one of its functions reads.
                return False
            if found is None or found.signature != failure.signature:
                return False
            failure = found
            return True

        if not still_fails(case):
            return case.file(f"{failure.message}\n{failure.detail}\nIt failed only beside its schema's other queries.")
        case = shrink(case, still_fails, self.shrink_seconds)
        return case.file(f"{failure.message}\n{failure.detail}")

    def summary(self) -> str:
        created = [outcome for outcome in self.outcomes if outcome.created]
        actions = sum((outcome.actions for outcome in created), Counter[str]())
        tallies = {
            "refreshes": actions,
            "queries that PostgreSQL failed on": Counter(each.skipped for each in self.outcomes if each.skipped),
            "queries with a recompute stage": Counter(each.cause for each in created if each.cause),
            "failures": self.failures,
        }
        lines = [
            f"seed {self.seed}: {len(self.outcomes)} queries in {time.monotonic() - self.started:.0f} s, "
            f"{len(created)} created, {sum(outcome.changed for outcome in created)} with an answer that changed"
        ]
        for title, tally in tallies.items():
            share = "" if tally is actions else f" ({tally.total() / max(len(self.outcomes), 1):.1%})"
            lines.append(f"{title}: {tally.total()}{share}")
            lines += [f"{count:8}  {name}" for name, count in tally.most_common()]
        return "\n".join(lines)
