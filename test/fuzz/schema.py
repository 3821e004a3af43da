"""Random tables and their rows."""

from dataclasses import dataclass, replace
from random import Random

from .datatypes import INT, OTHER_TYPES, Type

# What a query may refer to, by name.
DEFINITIONS = {
    "caseless": "CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)",
    "sum_squares": "CREATE FUNCTION add_square(int8, int8) RETURNS int8 IMMUTABLE STRICT RETURN $1 + $2 * $2;\n"
    "CREATE AGGREGATE sum_squares(int8) (sfunc = add_square, stype = int8, initcond = 0)",
    "sum_combined": "CREATE AGGREGATE sum_combined(int8) (sfunc = int8pl, stype = int8, combinefunc = int8pl)",
    "doubled": "CREATE FUNCTION doubled(x int8) RETURNS int8 LANGUAGE sql AS 'SELECT x + x'",
}
# The same, but they read the tables.
READERS = {
    "count_of": "CREATE FUNCTION count_of(x int8) RETURNS int8 STRICT RETURN (SELECT count(*) FROM r2 WHERE i2 = x)",
    "next_after": "CREATE FUNCTION next_after(x int8) RETURNS int8 STABLE LANGUAGE sql "
    "AS 'SELECT i1 FROM r2 WHERE i2 > x ORDER BY i2, i1'",
}
# Enough for a group to fill several pages of a tree, and to have its min and max read from an index.
LARGE_ROWS = 2500


@dataclass(frozen=True)
class Column:
    name: str
    type: Type
    declaration: str
    values: tuple[str, ...]
    null_share: float = 0
    skew: float = 1

    def value(self, random: Random) -> str:
        if random.random() < self.null_share:
            return "NULL"
        return self.values[int(random.random() ** self.skew * len(self.values))]


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[Column, ...]
    key: tuple[Column, ...]
    indexes: tuple[str, ...]

    def definition(self) -> str:
        items = [f"{column.name} {column.declaration}" for column in self.columns]
        if self.key:
            items.append(f"PRIMARY KEY ({', '.join(column.name for column in self.key)})")
        return f"CREATE TABLE {self.name} ({', '.join(items)})"

    def row(self, random: Random) -> str:
        return f"({', '.join(column.value(random) for column in self.columns)})"

    def insert(self, rows: list[str] | tuple[str, ...]) -> str:
        return f"INSERT INTO {self.name} VALUES {', '.join(rows)}" + (" ON CONFLICT DO NOTHING" if self.key else "")


@dataclass(frozen=True)
class Schema:
    tables: tuple[Table, ...]
    types: tuple[Type, ...]  # those of its columns, besides INT
    is_large: bool  # its first table is


def random_column(random: Random, position: int, type: Type) -> Column:
    null_share = random.choice((0, 0.1, 0.15, 0.3))
    declaration = random.choice(type.declarations) + ("" if null_share else " NOT NULL")
    values = type.values[: random.choice((3, 4, 9, 9))]
    return Column(f"{type.letter}{position}", type, declaration, values, null_share, random.choice((1, 1, 1.5, 3)))


def random_table(random: Random, name: str, types: tuple[Type, ...]) -> Table:
    numbered = enumerate((INT, INT, *types), start=1)
    columns = [random_column(random, n, type) for n, type in numbered if type is INT or random.random() < 0.85]
    key: tuple[Column, ...] = ()
    if random.random() < 0.5:
        composite = random.random() < 0.3
        columns[0] = Column("i1", INT, random.choice(INT.declarations), tuple(map(str, range(4 if composite else 7))))
        key = (columns[0],)
        if composite:
            other = random.choice(columns[1:])
            key += (Column(other.name, other.type, other.declaration, other.values),)
            columns[columns.index(other)] = key[1]
    indexed = [random.sample(columns, random.choice((1, 1, 2))) for _ in range(random.choice((0, 0, 1, 2)))]
    indexes = tuple(f"CREATE INDEX ON {name} ({', '.join(column.name for column in index)})" for index in indexed)
    return Table(name, tuple(columns), key, indexes)


def widened(table: Table) -> Table:
    """Its first column has as many values as a large table has rows, and the others stay few."""
    first = replace(table.columns[0], values=tuple(map(str, range(2 * LARGE_ROWS))), skew=1)
    return replace(table, columns=(first, *table.columns[1:]), key=(first, *table.key[1:]) if table.key else ())


def random_schema(random: Random, is_large: bool) -> Schema:
    types = tuple(random.sample(OTHER_TYPES, random.randint(1, 3)))
    first, *others = (random_table(random, f"r{n}", types) for n in range(1, random.randint(2, 4) + 1))
    return Schema((widened(first), others[0]) if is_large else (first, *others), types, is_large)
