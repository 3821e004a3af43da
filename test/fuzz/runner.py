"""Runs a case, and judges each of its stream tables after every step."""

import re
from collections import Counter
from dataclasses import dataclass, field

import psycopg

from support import Session

from .case import Case, creation, definition_of
from .server import Server
from .tree import Node

MOST_ROWS = 4000
# Other data may cure a cardinality violation or a data exception.
DATA_ERRORS = ("21", "22")
RECOMPUTE_NOTICE = re.compile(r"needs FULL refreshes, because of (.*)")
# Changes may pass through a state that the tables never held, and fail there. A reason carries no SQLSTATE.
DATA_EXCEPTION = re.compile(r"division by zero|more than one row returned by a subquery|out of range")


def generic(message: str) -> str:
    """The message without the names and numbers that differ from one case to the next."""
    return re.sub(r'"[^"]*"|\(.+\)|\d+', "_", message)


@dataclass
class Failure(Exception):
    message: str
    detail: str = ""

    @property
    def signature(self) -> str:
        return generic(self.message)


@dataclass
class Outcome:
    """What became of one query."""

    created: bool = False
    skipped: str | None = None  # PostgreSQL's own error, at creation or after some step
    cause: str | None = None  # of a recompute stage
    failure: Failure | None = None
    steps: int = 0  # how many had run when it was last checked
    changed: bool = False  # whether any step changed its answer
    actions: Counter[str] = field(default_factory=Counter)


def message_of(error: psycopg.Error) -> str:
    return error.diag.message_primary or "the connection was lost"


def rows_of(query: str) -> str:
    return f"SELECT ROW(q.*)::text FROM ({query}) q LIMIT {MOST_ROWS + 1}"


class Subject:
    """One query and its stream table."""

    def __init__(self, runner: "Runner", name: str, query: Node) -> None:
        self.runner, self.session, self.name, self.query = runner, runner.session, name, query
        self.outcome = Outcome()
        self.is_live = True
        self.last_answer: Counter[str] | None = None
        self.upstream = [node for node in query.stored_queries() if node.stored_as and node.stored_as[0] == "stream"]

    def answer(self, statement: str) -> Counter[str] | None:
        """PostgreSQL's own, if it has one of a modest size."""
        try:
            upstream = "".join(f"{rows_of(node.text(inline=True))}; " for node in self.upstream)
            cursor = self.session.execute(f"SET LOCAL statement_timeout = '1s'; {upstream}{statement}")
            while cursor.nextset():
                if cursor.rowcount > MOST_ROWS:
                    self.outcome.skipped, self.is_live = "too many rows", False
                    return None
            return Counter(text for (text,) in cursor.fetchall())
        except psycopg.Error as error:
            self.outcome.skipped = generic(message_of(error))
            self.is_live = (error.sqlstate or "").startswith(DATA_ERRORS)
            return None

    def fails_as_written(self) -> bool:
        """Under the LIMIT of rows_of() it can get another plan, which never meets the rows that it fails on."""
        return self.answer(f"EXPLAIN ANALYZE {self.query.text(inline=True)}") is None

    @classmethod
    def before_step(cls, session: Session, number: int) -> None:
        """Once for all the queries of a case. Their creation is step 0."""

    def create_table(self) -> bool:
        """False if the query does not suit this kind of subject."""
        self.session.execute(creation(self.name, self.query))
        return True

    def create(self) -> None:
        prepare = f"PREPARE {self.name} AS {rows_of(self.query.text(inline=True))}"
        expected = self.answer(f"{prepare}; EXECUTE {self.name}")
        if expected is None:
            self.is_live = False
            return
        for statement in map(definition_of, self.query.stored_queries()):
            self.session.execute(statement)
        if not self.create_table():
            self.is_live = False
            return
        if self.runner.has_twins:
            self.session.execute(creation(f"{self.name}_twin", self.query))
        self.session.execute(f"SELECT trickle.explain_stream_table('{self.name}{'_twin' * self.runner.has_twins}')")
        self.outcome.created = True
        self.check_notices()
        self.compare(expected, "at creation")

    def refresh(self, force_full: bool) -> None:
        expected = self.answer(f"EXECUTE {self.name}")
        if not self.is_live:
            return
        try:
            if is_twins_turn := self.is_twins_turn():
                self.session.refresh(f"{self.name}_twin")
            action, reason = self.run_refresh(force_full)
        except psycopg.Error as error:
            if expected is None and not (error.sqlstate or "XX").startswith("XX"):
                return
            raise
        self.outcome.actions[action if self.outcome.cause or not reason else f"{action}: {generic(reason)}"] += 1
        self.check_notices()
        if action == "REINITIALIZE" and reason != "a stage that it shared has failed":
            raise Failure(f"REINITIALIZE: {reason}")
        if reason and reason.startswith("following the changes failed") and not DATA_EXCEPTION.search(reason):
            raise Failure(reason)
        if expected is not None:
            self.compare(expected, f"after a {action} refresh")
        if expected is not None and is_twins_turn:
            self.compare(expected, "in a twin", "_twin")

    def is_twins_turn(self) -> bool:
        return self.runner.has_twins and (self.outcome.steps + len(self.query.text())) % 3 == 0

    def run_refresh(self, force_full: bool) -> tuple[str, str | None]:
        call = f"trickle.refresh_stream_table('{self.name}', {force_full})"
        ((action, reason),) = self.session.rows(f"SELECT action, reason FROM {call}")
        return action, reason

    def check_notices(self) -> None:
        for severity, message in self.runner.server.notices:
            if severity == "WARNING":
                raise Failure(f"WARNING: {message}")
            if match := RECOMPUTE_NOTICE.search(message):
                self.outcome.cause = match[1]
                if self.runner.require_differential:
                    raise Failure(f"needs a recompute stage, because of {match[1]}")

    def compare(self, expected: Counter[str], moment: str, suffix: str = "") -> None:
        self.outcome.changed |= self.last_answer not in (None, expected)
        self.last_answer = expected
        actual = self.session.contents(f"TABLE {self.name}{suffix}")
        if actual != expected:
            missing, extra = (" ".join(sorted(rows.elements())[:8]) for rows in (expected - actual, actual - expected))
            raise Failure(f"wrong rows {moment}", f"missing: {missing or 'none'}; extra: {extra or 'none'}")


class Runner:
    def __init__(self, server: Server, require_differential: bool, subject: type[Subject] = Subject) -> None:
        self.server, self.require_differential, self.subject = server, require_differential, subject

    def run(self, case: Case) -> list[Outcome]:
        """An outcome for each query. A crash is the failure of the query that met it, and ends the others early."""
        self.session = self.server.empty_schema(len(case.queries))
        self.session.execute(case.setup())
        self.has_twins = case.has_twins
        subjects = [self.subject(self, f"result_{number}", query) for number, query in enumerate(case.queries)]
        for number, step in enumerate((None, *case.steps)):
            live = [subject for subject in subjects if subject.is_live]
            if not live or self.session.closed:
                break
            self.subject.before_step(self.session, number)
            if step and not self.write(step.text(), live[0].outcome, number):
                break
            for subject in live:
                if not self.session.closed:
                    subject.outcome.steps = number
                    self.check(subject, step.force_full if step else None)
        return [subject.outcome for subject in subjects]

    def write(self, statements: str, blamed: Outcome, number: int) -> bool:
        try:
            self.session.execute(statements)
            return True
        except psycopg.Error as error:
            blamed.failure, blamed.steps = Failure(f"a write failed: {message_of(error)}"), number
            if not self.session.closed:
                self.session.rollback()
            return False

    def check(self, subject: Subject, force_full: bool | None) -> None:
        """Creates the stream table if `force_full` is None, and otherwise refreshes it."""
        self.server.notices.clear()
        try:
            if force_full is None:
                subject.create()
            else:
                subject.refresh(force_full)
        except Failure as failure:
            subject.outcome.failure = failure.with_traceback(None)
        except psycopg.Error as error:
            if (error.sqlstate or "").startswith(DATA_ERRORS) and subject.fails_as_written():
                subject.is_live = False
                return
            what = "creation" if force_full is None else "refresh"
            context = (error.diag.context or "").partition("\n")[0][:200]
            detail = f"SQLSTATE {error.sqlstate} {context}" if error.sqlstate else ""
            subject.outcome.failure = Failure(f"{what} failed: {message_of(error)}", detail)
        subject.is_live &= subject.outcome.failure is None
