"""Random FROM and WHERE clauses."""

from dataclasses import dataclass

from .context import Generator, Relation, Scope, Slot, Slots, Value, slots_of
from .datatypes import ARRAY, BOOL, INT, JSONB
from .expressions import column, constant, link, predicate
from .tree import Node, Part, fill, listed, optional, sql

FROM_ITEM = "FROM item"


@dataclass(frozen=True)
class Item:
    node: Node
    values: tuple[Value, ...]
    slots: Slots = ()  # none for a join, whose column names may repeat


@dataclass(frozen=True)
class Rows:
    """The clauses after a select list, and what the list can see."""

    clauses: Node
    scope: Scope


def columns_of(alias: str, slots: Slots) -> tuple[Value, ...]:
    return tuple(Value(sql(f"{alias}.{slot.name}", kind=slot.type), slot.type) for slot in slots)


def aliased(g: Generator, relation: Relation, name_columns: bool = False) -> Item:
    alias = g.name("x")
    names = f"({', '.join(slot.name for slot in relation.slots)})" if name_columns else ""
    node = sql(relation.source, f" {alias}{names}", kind=FROM_ITEM)
    return Item(node, columns_of(alias, relation.slots), relation.slots)


def function(g: Generator, arguments: tuple[Value, ...]) -> Item:
    calls = [("generate_series(1, @ % 4)", INT, INT), ("unnest(@)", ARRAY, INT)]
    if JSONB in g.schema.types:
        calls.append(("jsonb_path_query(@, '$.*')", JSONB, JSONB))
    template, argument, result = g.pick(calls)
    call = fill(template, column(g, arguments, argument))
    if result is not INT or g.chance(0.3):
        return aliased(g, Relation(sql(call, " WITH ORDINALITY"), slots_of(result, INT)), True)
    return aliased(g, Relation(call, slots_of(INT)), True)


def table(g: Generator) -> Relation:
    chosen = g.schema.tables[0] if g.schema.is_large and g.chance(0.6) else g.pick(g.schema.tables)
    return Relation(chosen.name, tuple(Slot(column.name, column.type) for column in chosen.columns))


def single(g: Generator, scope: Scope) -> Item:
    g.fuel -= 1
    if scope.ctes and g.chance(0.5):
        return aliased(g, g.pick(scope.ctes))
    weights = {"plain": 10, "values": 0.2, "function": 0.1}
    feature = g.feature(weights | {"derived": 7, "view": 0.8, "stream": 0.5} if g.may_nest(scope) else weights)
    if feature == "plain":
        return aliased(g, table(g))
    if feature == "function":
        return function(g, scope.outer)
    slots = g.slots()
    if feature == "values":
        rows = [optional("(", listed(constant(g, slot.type) for slot in slots), ")") for _ in range(3)]
        return aliased(g, Relation(fill("(VALUES @)", listed(rows)), slots), True)
    g.fuel += 1
    if feature == "derived":
        return aliased(g, Relation(fill("(@)", g.query(scope.inner(), slots)), slots))
    stored_as = (feature, g.name(f"{feature}_{g.label}_"))
    return aliased(g, Relation(Node(("(", g.query(Scope(scope.depth - 1), slots), ")"), stored_as=stored_as), slots))


def join_condition(g: Generator, scope: Scope, left: Item, right: Item, needs_equality: bool) -> Node:
    both = scope.seeing(left.values + right.values)
    if not needs_equality and g.chance(0.08):
        return predicate(g, both)
    condition = link(g, left.values, right.values, needs_equality or g.chance(0.8))
    if g.chance(0.65):
        return condition
    other = predicate(g, both, 1) if g.chance(0.6) else link(g, left.values, right.values, g.chance(0.6))
    return fill("(@ AND @)" if needs_equality or g.chance(0.75) else "(@ OR @)", condition, other, kind=BOOL)


def nearest(g: Generator, scope: Scope, left: Item) -> Item:
    """The first rows from an outer value on, or by their distance from one."""
    inner = single(g, scope.inner())
    type = g.type()
    own, outer = column(g, inner.values, type), column(g, left.values, type)
    conditions = [link(g, inner.values, left.values, g.chance(0.8)) for _ in range(g.pick((0, 0, 1)))]
    if g.chance(0.7):
        test, way = g.pick((("<", " DESC"), ("<=", " DESC"), (">", ""), (">=", ""), ("<", "")))
        conditions.append(fill(f"(@ {test} @)", own, outer, kind=BOOL))
        first = sql(own, way) if any(value.type in (type, INT) for value in inner.values) else sql("1")
    else:
        first = fill("point(@, @) <-> point(@, 1)", *(column(g, side.values, INT) for side in (inner, inner, left)))
    shown = [value.type.normalised(value.node) for value in inner.values]
    rest = ", ".join(str(number) for number, _ in enumerate(shown, start=1))
    limit = f"LIMIT {g.pick((1, 1, 2, 3))}{g.pick(('', '', ' OFFSET 1'))}"
    where = listed(map(optional, conditions), " WHERE ", " AND ")
    query = fill(f"LATERAL (SELECT @ FROM @@ ORDER BY @, {rest} {limit})", listed(shown), inner.node, where, first)
    return aliased(g, Relation(query, inner.slots), True)


def lateral_join(g: Generator, scope: Scope, left: Item, feature: str) -> Item:
    if feature == "function":
        g.fuel -= 1
        right = function(g, left.values)
    elif feature == "nearest":
        right = nearest(g, scope, left)
    else:
        slots = g.slots()
        query = g.query(scope.seeing(left.values).inner(True), slots)
        right = aliased(g, Relation(fill("LATERAL (@)", query), slots))
    keyword = "LEFT JOIN" if g.chance(0.4, "outer_join") else "JOIN"
    condition: Part = "true" if g.chance(0.75) else join_condition(g, scope, left, right, False)
    node = fill(f"(@ {keyword} @ ON @)", left.node, right.node, condition, kind=FROM_ITEM)
    return Item(node, left.values + right.values)


def join(g: Generator, scope: Scope, left: Item) -> Item:
    weights = {"join": 5, "outer_join": 5, "full_join": 2, "function": 0.7, "nearest": 1.2}
    feature = g.feature(weights | {"lateral": 2} if g.may_nest(scope) else weights)
    if feature == "plain":
        return left
    if feature in ("function", "lateral", "nearest"):
        return lateral_join(g, scope, left, feature)
    right = single(g, scope)
    if g.fuel > 0 and g.chance(0.15):
        right = join(g, scope, right)
    values = left.values + right.values
    if feature == "join" and g.chance(0.06):
        return Item(fill("(@ CROSS JOIN @)", left.node, right.node, kind=FROM_ITEM), values)
    keyword = {"join": "JOIN", "full_join": "FULL JOIN"}.get(feature) or g.pick(("LEFT", "LEFT", "RIGHT")) + " JOIN"
    common = [slot for slot in left.slots if any(slot.name == other.name for other in right.slots)]
    if common and g.chance(0.2, "using"):
        merged, alias = tuple(g.some(common, 2)), g.name("x")
        template = f"(@ {keyword} @ USING ({', '.join(slot.name for slot in merged)}) AS {alias})"
        return Item(fill(template, left.node, right.node, kind=FROM_ITEM), values + columns_of(alias, merged) * 2)
    # PostgreSQL can run a FULL join only by hashing or merging.
    condition = join_condition(g, scope, left, right, feature == "full_join")
    return Item(fill(f"(@ {keyword} @ ON @)", left.node, right.node, condition, kind=FROM_ITEM), values)


def filtered_rows(g: Generator, scope: Scope, first: Relation | None = None) -> Rows:
    item = aliased(g, first) if first else single(g, scope)
    for _ in range(g.pick((0, 0, 0, 1, 1, 2, 3))):
        if g.fuel > 0:
            item = join(g, scope, item)
    scope = scope.seeing(item.values)
    conditions = []
    if scope.outer:
        conditions += [link(g, item.values, scope.outer, g.chance(0.75)) for _ in range(g.pick((0, 1, 1, 1, 1, 2)))]
    if g.chance(0.2 if conditions else 0.4):
        conditions.append(predicate(g, scope))
    return Rows(sql(" FROM ", item.node, listed(map(optional, conditions), " WHERE ", " AND ")), scope)
