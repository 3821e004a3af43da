"""Freezes each query's rows by one of its integer columns, under a clock that moves on by one value at each step."""

import time
from collections import Counter

import psycopg

from support import Session

from .runner import Failure, Subject, rows_of

# Short enough for a query that reads the time to have its frozen rows evaluated.
STEP_SECONDS = 600
FIRST_STEP = 4_000_000
INTEGERS = [psycopg.postgres.types[name].oid for name in ("int2", "int4", "int8")]


class Frozen(Subject):
    """It is refreshed only at some steps, so that rows freeze in the middle of its backlog."""

    column = ""
    history: Counter[str]

    @classmethod
    def before_step(cls, session: Session, number: int) -> None:
        offset = (FIRST_STEP + number) * STEP_SECONDS + 10 - round(time.time())
        session.execute(f"SET trickle.clock_offset = {offset}")

    def create_table(self) -> bool:
        self.history = Counter()
        described = self.session.execute(f"SELECT * FROM ({self.query.text()}) q LIMIT 0").description or []
        for self.column in [f'"{each.name}"' for each in described if each.type_code in INTEGERS]:
            frozen = f"{self.column} < floor(extract(epoch FROM now()) / {STEP_SECONDS}) - {FIRST_STEP}"
            call = "SELECT trickle.create_stream_table(%s, %s, 'manual', frozen => %s, partition_by => %s)"
            width = f"{self.column}, 3" if len(self.query.text()) % 4 == 0 else None
            try:
                self.session.execute(call, (self.name, self.query.text(), frozen, width))
                return True
            except psycopg.errors.FeatureNotSupported as error:
                if "cannot divide" not in str(error):
                    raise
        return False

    def rows_where(self, condition: str) -> Counter[str] | None:
        return self.answer(rows_of(f"SELECT * FROM ({self.query.text(inline=True)}) whole WHERE {condition}"))

    def note_next_frozen(self) -> None:
        step = self.outcome.steps
        rows = self.rows_where(f"{self.column} {'=' if step else '<='} {step}")
        self.history += rows or Counter()
        self.is_live &= rows is not None and self.outcome.skipped is None

    def create(self) -> None:
        super().create()
        if self.is_live:
            self.note_next_frozen()

    def refresh(self, force_full: bool) -> None:
        if self.answer(f"EXECUTE {self.name}") is None:
            self.is_live = False
        # A stream table between it and the sources would merge the changes of several steps.
        elif self.upstream or (self.outcome.steps + len(self.query.text())) % 3 != 1:
            super().refresh(force_full)
        if self.is_live:
            self.note_next_frozen()

    def is_twins_turn(self) -> bool:
        return False

    def compare(self, expected: Counter[str], moment: str, suffix: str = "") -> None:
        doubt = "SELECT is_in_doubt FROM trickle.rollups WHERE stream_table = %s::regclass"
        if self.session.value(doubt, (self.name,)):
            # What a function reads cannot be shown as it was.
            self.is_live = False
            if not self.outcome.cause:
                raise Failure("frozen rows are in doubt", f"frozen by {self.column}")
            return
        step = self.outcome.steps
        live = self.rows_where(f"({self.column} < {step}) IS NOT TRUE") if step else expected
        if live is not None:
            super().compare(self.history + live, f"{moment}, frozen by {self.column}")
