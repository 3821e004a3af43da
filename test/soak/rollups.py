"""A rollup whose sources are pruned, under a calendar that the soak moves on."""

import time
from random import Random
from typing import Any

from support import Session

from .consumers import Follower

DAY = 86_400
KEPT_DAYS, HISTORY_DAYS = 4, 40
TABLES = f"""
    CREATE TABLE calendar AS SELECT 0 AS today;
    CREATE TABLE reading (day int NOT NULL, sensor int NOT NULL, value int NOT NULL) PARTITION BY RANGE (day);
    CREATE TABLE reading_0 PARTITION OF reading FOR VALUES FROM (0) TO (1);
    CREATE TABLE unpruned (LIKE reading);
    SELECT trickle.create_stream_table('readings', $${{query}}$$, 'manual', partition_by => 'day, 10',
        frozen => 'day < floor(extract(epoch FROM now()) / {DAY}) - 2')
"""
QUERY = "SELECT day, sensor, sum(value), count(DISTINCT value) FROM {} GROUP BY 1, 2"


def set_clock(session: Session, day: int) -> None:
    """To noon, for this transaction."""
    session.execute(f"SET LOCAL trickle.clock_offset = {day * DAY + DAY // 2 - round(time.time())}")


class Readings(Follower):
    def __init__(self, session: Session) -> None:
        self.dice = Random(0)
        with session.transaction():
            set_clock(session, 0)
            session.execute(TABLES.format(query=QUERY.format("reading")))

    def next_day(self, session: Session, today: int) -> None:
        session.execute(
            f"""UPDATE calendar SET today = {today};
                CREATE TABLE reading_{today} PARTITION OF reading FOR VALUES FROM ({today}) TO ({today + 1})"""
        )
        set_clock(session, today)
        if today > KEPT_DAYS:
            session.execute(f"DROP TABLE reading_{today - KEPT_DAYS - 1}")
        if today > HISTORY_DAYS and today % 10 == 0:
            first = today - HISTORY_DAYS
            session.execute(f"DELETE FROM unpruned WHERE day < {first}; DROP TABLE IF EXISTS readings_p{first - 10}")

    def step(self, session: Session) -> None:
        with session.transaction():
            today = session.value("SELECT today FROM calendar")
            set_clock(session, today)
            day, sensor = max(0, today - self.dice.randrange(3)), self.dice.randrange(5)
            row = f"VALUES ({day}, {sensor}, {self.dice.randrange(9)})"
            session.execute(f"INSERT INTO reading {row}; INSERT INTO unpruned {row}")
            # Too late to count.
            session.execute(f"DELETE FROM reading WHERE day < {today - 2} AND sensor = {sensor}")
        with session.transaction():
            set_clock(session, today)
            if (chance := self.dice.random()) < 0.3:
                self.next_day(session, today + 1)
            elif chance < 0.4:
                self.changes += session.refresh("readings") == "DIFFERENTIAL"

    def copy_and_truth(self, session: Session) -> tuple[Any, Any]:
        with session.transaction():
            set_clock(session, session.value("SELECT today FROM calendar"))
            session.refresh("readings")
            return session.contents("TABLE readings"), session.contents(QUERY.format("unpruned"))
