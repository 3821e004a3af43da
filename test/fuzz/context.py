"""What the parts of the query generator share."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import TypeVar

from .datatypes import INT, Type
from .schema import Schema
from .tree import Node, Part

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Slot:
    """An output column. It ties together the nodes that go when the column does."""

    name: str
    type: Type


Slots = tuple[Slot, ...]


@dataclass(frozen=True)
class Value:
    node: Node
    type: Type
    is_column: bool = True  # so it means the same inside a subquery


@dataclass(frozen=True)
class Relation:
    source: Part
    slots: Slots


@dataclass(frozen=True)
class Scope:
    depth: int  # how many more levels of subqueries there may be
    values: tuple[Value, ...] = ()
    outer: tuple[Value, ...] = ()
    ctes: tuple[Relation, ...] = ()

    def seeing(self, values: Sequence[Value]) -> "Scope":
        return replace(self, values=tuple(values))

    def inner(self, correlated: bool = False) -> "Scope":
        """The scope of a subquery. One that is not `correlated` still sees what this query's outer ones offer."""
        columns = tuple(value for value in self.values if value.is_column and correlated)
        return Scope(self.depth - 1, (), columns + self.outer, self.ctes)


@dataclass
class Generator:
    random: Random
    schema: Schema
    features: frozenset[str]
    # Queries, FROM items and expressions contain each other; this is the way back up to queries.
    make_query: Callable[["Generator", Scope, Slots, str | None], Node]
    label: str  # makes the names of its views and stream tables unique
    fuel: int  # how many more relations the query may read, which bounds its cost
    used: set[str] = field(default_factory=set)
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def query(self, scope: Scope, slots: Slots, form: str | None = None) -> Node:
        return self.make_query(self, scope, slots, form)

    def chance(self, probability: float, feature: str | None = None) -> bool:
        happens = (feature is None or feature in self.features) and self.random.random() < probability
        if happens and feature:
            self.used.add(feature)
        return happens

    def pick(self, choices: Sequence[T]) -> T:
        return self.random.choice(choices)

    def some(self, choices: Sequence[T], most: int) -> list[T]:
        return self.random.sample(choices, self.random.randint(1, min(most, len(choices))))

    def feature(self, weights: dict[str, float]) -> str:
        """One of the keys that are allowed; "plain" always is, and is the answer when none is."""
        allowed = {name: weight for name, weight in weights.items() if name in self.features or name == "plain"}
        if not allowed:
            return "plain"
        (name,) = self.random.choices(list(allowed), list(allowed.values()))
        self.used.add(name)
        return name

    def may_nest(self, scope: Scope) -> bool:
        return scope.depth > 0 and self.fuel > 0

    def name(self, stem: str) -> str:
        return f"{stem}{next(self.numbers)}"

    def type(self) -> Type:
        return INT if self.chance(0.5) else self.pick(self.schema.types)

    def slots(self) -> Slots:
        return slots_of(INT, *(self.type() for _ in range(self.pick((0, 1, 1, 2, 2, 3)))))


def slots_of(*types: Type) -> Slots:
    return tuple(Slot(f"{type.letter}{position}", type) for position, type in enumerate(types, start=1))
