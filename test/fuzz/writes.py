"""Random transactions. None of their statements can fail."""

from dataclasses import dataclass
from random import Random

from .schema import Schema, Table


@dataclass(frozen=True)
class Write:
    table: str
    sql: str


@dataclass(frozen=True)
class Step:
    """What happens between two refreshes."""

    transactions: tuple[tuple[Write, ...], ...]
    force_full: bool = False

    def text(self) -> str:
        bodies = ["".join(f"{write.sql};\n" for write in writes) for writes in self.transactions if writes]
        if len(bodies) == 1 and "SAVEPOINT" not in bodies[0]:
            return bodies[0]
        return "".join(f"BEGIN;\n{body}COMMIT;\n" for body in bodies)


def condition(random: Random, table: Table) -> str:
    column = random.choice(table.columns)
    value = column.value(random)
    test = f"{column.name} IS NULL" if value == "NULL" else f"{column.name} {random.choice('====<>')} {value}"
    # The only way to tell duplicates apart.
    return f"ctid = (SELECT min(ctid) FROM {table.name} WHERE {test})" if random.random() < 0.3 else test


def insert(random: Random, table: Table) -> str:
    rows = [table.row(random) for _ in range(random.randint(1, 3))]
    return table.insert(rows + rows[:1] if random.random() < 0.2 else rows)


def update(random: Random, table: Table) -> str:
    columns = [column for column in table.columns if column not in table.key]
    if table.key and (not columns or random.random() < 0.25):
        old, new = table.key[0].value(random), table.key[0].value(random)
        is_free = f"NOT EXISTS (SELECT FROM {table.name} WHERE i1 = {new})"
        return f"UPDATE {table.name} SET i1 = {new} WHERE i1 = {old} AND {is_free}"
    changes = []
    for column in random.sample(columns, min(len(columns), random.choice((1, 1, 2)))):
        values = [column.value(random)] * 6 + [column.name]
        if column.name in ("i1", "i2"):
            values += [f"({column.name} + 1) % 4"] * 3
        changes.append(f"{column.name} = {random.choice(values)}")
    where = f" WHERE {condition(random, table)}" if random.random() < 0.85 else ""
    return f"UPDATE {table.name} SET {', '.join(changes)}{where}"


def statement(random: Random, table: Table, may_truncate: bool) -> str:
    roll = random.random()
    if roll < 0.42:
        return insert(random, table)
    if roll < 0.72:
        return update(random, table)
    if roll < 0.89:
        return f"DELETE FROM {table.name} WHERE {condition(random, table)}"
    if roll < 0.92:
        empty = f"TRUNCATE {table.name}" if may_truncate and roll < 0.894 else f"DELETE FROM {table.name}"
        return empty if random.random() < 0.4 else f"{empty}; {insert(random, table)}"
    ending = random.choice(("ROLLBACK TO", "RELEASE"))
    return f"SAVEPOINT p; {statement(random, table, may_truncate)}; {ending} p"


def random_step(random: Random, schema: Schema, features: frozenset[str]) -> Step:
    def transaction() -> tuple[Write, ...]:
        tables = random.choices(schema.tables, k=random.randint(1, 2 * len(schema.tables)))
        return tuple(Write(table.name, statement(random, table, "truncate" in features)) for table in tables)

    transactions = tuple(transaction() for _ in range(random.choice((1, 1, 1, 2, 3))))
    return Step(transactions, "force_full" in features and random.random() < 0.04)
