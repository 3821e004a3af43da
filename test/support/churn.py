"""A table with large groups, ties and nulls, and seeded changes to it."""

from collections.abc import Iterator
from random import Random

from .checks import StreamTable
from .database import Session

VALUES = {
    "part": "nullif((random() * 3)::int, 3)",
    "rank": "nullif((random() * 400)::int, 7)",
    "amount": "nullif(round((random() * 900 - 300)::numeric, 2), 0)",
    "score": "(random() * 4000)::int / 8.0",
    "at": "timestamptz '2024-01-20 00:00Z' + (random() * 1900)::int * interval '67 min'",
    "tag": "(ARRAY['a', 'b', 'c', 'dd', NULL])[1 + (random() * 4)::int]",
    "place": "point(random() * 100, random() * 100)",
}


def create(session: Session, name: str, rows: int, key: str = "PRIMARY KEY") -> None:
    session.execute(
        f"""SELECT setseed(0.{rows});
            CREATE TABLE {name} (id serial {key}, part int, rank int, amount numeric(9, 2), score float8,
                                 at timestamptz, tag text, place point)"""
    )
    session.execute(insertion(name, rows))


def insertion(name: str, rows: int) -> str:
    return (
        f"INSERT INTO {name} ({', '.join(VALUES)}) SELECT {', '.join(VALUES.values())} FROM generate_series(1, {rows})"
    )


def changes(random: Random, name: str) -> Iterator[str]:
    def some() -> str:
        column = random.choice(("id", "rank", "amount", "score", "at"))
        return random.choice(
            (
                f"id % {random.choice((7, 97, 499))} = {random.randrange(7)}",
                f"id IN (SELECT id FROM {name} ORDER BY {column} {random.choice(('', 'DESC'))} LIMIT 40)",
                f"rank BETWEEN {(low := random.randrange(400))} AND {low + random.choice((0, 3, 60))}",
            )
        )

    yield insertion(name, random.choice((1, 5, 200)))
    column = random.choice(list(VALUES))
    yield f"UPDATE {name} SET {column} = {VALUES[column]} WHERE {some()}"
    yield f"DELETE FROM {name} WHERE {some()}"


def follow(table: StreamTable, *sources: str, rounds: int = 6) -> None:
    """Checks the table after each of some rounds of changes, one of which it takes in FULL."""
    random = Random(table.query)
    table.check()
    for round in range(rounds):
        for statement in (each for source in sources for each in changes(random, source) if random.random() < 0.6):
            table.session.execute(statement)
        outcome = table.refresh(force_full=round == 2)
        assert round == 2 or outcome.action in ("DIFFERENTIAL", "NO_DATA"), outcome.reason
        table.check()


def kinds_of(table: StreamTable) -> list[str]:
    query = "SELECT kind FROM trickle.arrangements WHERE stream_table = %s::regclass ORDER BY stage"
    return [kind for (kind,) in table.session.rows(query, (table.name,))]
