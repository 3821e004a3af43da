"""A clock that a test moves, and what a rollup must hold by that clock."""

from collections import Counter
from datetime import datetime, timedelta, timezone
from typing import Any

from .checks import StreamTable
from .database import Session

EVENTS = """
    CREATE TABLE shop (id int PRIMARY KEY, region text NOT NULL);
    INSERT INTO shop SELECT n, 'r' || n % 2 FROM generate_series(0, 3) n;
    CREATE TABLE event (id serial, at timestamptz NOT NULL, shop int NOT NULL, amount int NOT NULL)
        PARTITION BY RANGE (at);
    DO $$ BEGIN FOR day IN 1..28 LOOP
        EXECUTE format('CREATE TABLE event_%s PARTITION OF event FOR VALUES FROM (%L) TO (%L)', day,
                       make_date(2030, 1, day), make_date(2030, 1, day + 1));
    END LOOP; END $$;
    INSERT INTO event (at, shop, amount)
    SELECT timestamptz '2030-01-01' + n * interval '2 hours', n % 4, n % 7 FROM generate_series(0, 119) n
"""
DAILY = "SELECT at::date AS day, count(*) AS events, sum(amount) AS total FROM event GROUP BY 1"


def add_event(session: Session, day: int, amount: int = 100, shop: int = 1) -> None:
    session.execute(f"INSERT INTO event (at, shop, amount) VALUES ('2030-01-{day} 09:00', {shop}, {amount})")


class Clock:
    """It dates the session's commits, and freezes rows. It starts far from the turn of an hour."""

    def __init__(self, session: Session, start: datetime = datetime(2030, 1, 10, 12, 20, tzinfo=timezone.utc)) -> None:
        self.session, self.now = session, start
        self.rollups: list[Rollup] = []
        self.set(session)

    @property
    def offset(self) -> int:
        return round((self.now - datetime.now(timezone.utc)).total_seconds())

    def set(self, session: Session) -> None:
        session.execute(f"SET trickle.clock_offset = {self.offset}; SET TimeZone = 'UTC'")

    def advance(self, **span: float) -> None:
        self.now += timedelta(**span)
        for rollup in self.rollups:
            rollup.note_frozen()
        self.set(self.session)

    def stopped(self, text: str) -> str:
        """The text with this time in the place of the server's."""
        return text.replace("now()", f"timestamptz '{self.now}'").replace("current_date", f"date '{self.now.date()}'")


class Rollup(StreamTable):
    """Its oracle is the query's answer: for a frozen row, the one from when the clock passed it."""

    def __init__(
        self,
        clock: Clock,
        name: str = "daily",
        query: str = DAILY,
        frozen: str = "day < current_date - 2",
        **options: Any,
    ) -> None:
        super().__init__(clock.session, name, query, frozen=frozen, **options)
        self.clock, self.frozen, self.history_rows, self.passed = clock, frozen, Counter[str](), "false"
        clock.rollups.append(self)
        self.note_frozen()

    def answer(self, condition: str) -> Counter[str]:
        return self.session.contents(f"SELECT * FROM ({self.query}) AS answer WHERE {condition}")

    def note_frozen(self) -> None:
        condition = self.clock.stopped(self.frozen)
        self.history_rows += self.answer(f"({condition}) AND ({self.passed}) IS NOT TRUE")
        self.passed = condition

    def accept(self) -> None:
        """Takes the table's frozen rows for right from now on."""
        self.passed = self.clock.stopped(self.frozen)
        self.history_rows = self.session.contents(f"SELECT * FROM {self.name} WHERE {self.passed}")

    def expected(self) -> Counter[str]:
        return self.history_rows + self.answer(f"({self.passed}) IS NOT TRUE")

    def is_current(self) -> bool:
        return self.contents() == self.expected()

    def check(self) -> None:
        assert self.contents() == self.expected()
        assert not self.status("is_in_doubt"), self.status("doubtful_range")

    def status(self, column: str) -> Any:
        return self.session.value(
            f"SELECT {column} FROM trickle.rollups WHERE stream_table = %s::regclass", (self.name,)
        )

    def rewrite(self, condition: str, **options: Any) -> tuple[int, int]:
        inserted, deleted = self.session.rows(*self._call("rewrite_history", {"condition": condition, **options}))[0]
        return inserted, deleted
