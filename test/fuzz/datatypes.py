"""The types that queries compute with. Their domains are small, so that joins and groups collide."""

from dataclasses import dataclass

from .tree import Node, fill, sql


@dataclass(frozen=True, eq=False)
class Type:
    letter: str  # starts the name of every column of the type
    declarations: tuple[str, ...]
    literal: str  # a template for a value
    values: tuple[str, ...]  # the commonest first
    # Where equal values can look different, a template that makes them look the same.
    normal_form: str | None = None

    def constant(self, value: str) -> Node:
        return sql(self.literal.replace("@", value), kind=self)

    def normalised(self, node: Node) -> Node:
        return fill(self.normal_form or "@", node, kind=self, sealed=True)


def quoted(values: str) -> tuple[str, ...]:
    return tuple(f"'{value}'" for value in values.split("|"))


INT = Type("i", ("int", "int", "int8", "int2"), "@", ("1", "2", "0", "3", "4", "(-1)"))
NUMERIC = Type("n", ("numeric",), "@::numeric", quoted("1|1.0|2.5|1.00|2.50|0|-0.125|NaN|1e20"), "trim_scale(@)")
# Sums of these are exact, so their order does not matter.
FLOAT = Type("f", ("float8",), "@::float8", quoted("1|0.5|0|2|-1.25|-0|1024|NaN|Infinity"), "(@ + 0)")
TEXT = Type("t", ("text", 'text COLLATE "C"', "varchar(9)"), "@::text", quoted("a|b|A||ab|é"))
ICU = Type("u", ('text COLLATE "und-x-icu"',), '(@::text COLLATE "und-x-icu")', quoted("a|B|A|b|é|"))
CASELESS = Type(
    "c",
    ("text COLLATE caseless",),
    "(@::text COLLATE caseless)",
    quoted("a|A|b|B|ab|aB"),
    '(lower(@ COLLATE "C") COLLATE caseless)',
)
BOOL = Type("b", ("bool",), "@", ("true", "false"))
DATE = Type("d", ("date",), "@::date", quoted("2001-01-01|2001-01-02|2001-02-01|2000-02-29"))
TIMESTAMP = Type(
    "s", ("timestamptz",), "@::timestamptz", quoted("2001-01-01 00:00Z|2001-01-01 12:30Z|2001-01-02 00:00Z|2000-06-01")
)
INTERVAL = Type(
    "v", ("interval",), "@::interval", quoted("1 day|24 hours|1 mon|30 days|0|90 min"), "justify_interval(@)"
)
ARRAY = Type("a", ("int[]",), "@::int[]", quoted("{1}|{1,2}|{}|{2,2,3}|{NULL,1}"))
JSONB = Type("j", ("jsonb",), "@::jsonb", quoted('{"k": 1}|{"k": 2, "l": [1]}|[1, 2]|null|{}|"a"'))

OTHER_TYPES = (NUMERIC, NUMERIC, FLOAT, TEXT, TEXT, ICU, CASELESS, BOOL, DATE, TIMESTAMP, INTERVAL, ARRAY, JSONB)
