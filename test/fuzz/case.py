"""Tables, writes and queries that run together, and their form as a file of test/cases."""

from dataclasses import dataclass
from random import Random

from .queries import random_query
from .schema import DEFINITIONS, LARGE_ROWS, READERS, Table, random_schema
from .tree import Node
from .writes import Step, random_step

STEPS = 5


@dataclass(frozen=True)
class Case:
    tables: tuple[Table, ...]
    rows: tuple[tuple[str, str], ...]  # a table's name and one of its first rows
    steps: tuple[Step, ...]
    queries: tuple[Node, ...]
    tuning_seed: int
    has_twins: bool

    def setup(self) -> str:
        statements = [f"SET trickle.tuning_seed = {self.tuning_seed}"]
        for table in self.tables:
            statements += [table.definition(), *table.indexes]
            if rows := [row for name, row in self.rows if name == table.name]:
                statements.append(table.insert(rows))
        text = " ".join(statements + [query.text(inline=True) for query in self.queries])
        needed = [definition for name, definition in DEFINITIONS.items() if name in text]
        readers = [definition for name, definition in READERS.items() if name in text]
        return "".join(f"{statement};\n" for statement in needed + statements + readers)

    def file(self, comment: str) -> str:
        (query,) = self.queries
        head = "".join(f"-- {line.strip()}\n" for line in comment.splitlines())
        stored = "".join(f"{definition_of(node)};\n" for node in query.stored_queries())
        stored += f"{creation('twin', query)};\n" if self.has_twins else ""
        force = "SELECT trickle.refresh_stream_table('checked.actual', force_full => true);\n"
        steps = "".join(f"-- step\n{step.text()}{force if step.force_full else ''}" for step in self.steps)
        expectation = "correct" if "TRUNCATE" in steps else "incremental"
        return f"{head}-- expect: {expectation}\n-- setup\n{self.setup()}{stored}-- query\n{query.text()}\n{steps}"


def creation(name: str, query: Node) -> str:
    return f"SELECT trickle.create_stream_table('{name}', $q${query.text()}$q$, 'manual')"


def definition_of(stored: Node) -> str:
    assert stored.stored_as
    (kind, name), (query,) = stored.stored_as, stored.children()
    return f"CREATE VIEW {name} AS {query.text()}" if kind == "view" else creation(name, query)


def random_case(random: Random, features: frozenset[str], queries: int) -> Case:
    schema = random_schema(random, "large" in features and random.random() < 0.04)
    sizes = [random.randint(4, 9) if random.random() < 0.93 else 0 for _ in schema.tables]
    if schema.is_large:
        sizes[0] = LARGE_ROWS
    return Case(
        schema.tables,
        tuple((table.name, table.row(random)) for table, size in zip(schema.tables, sizes) for _ in range(size)),
        tuple(random_step(random, schema, features) for _ in range(STEPS)),
        tuple(random_query(random, schema, features, str(number)) for number in range(queries)),
        random.randint(1, 999) if "tuning" in features and random.random() < 0.7 else 0,
        "sharing" in features and random.random() < 0.4,
    )
