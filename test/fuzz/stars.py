"""Joins by keys with filters on each table, under aggregates that read several of them: what tuning rewrites most."""

from .context import Generator, Scope, Value
from .datatypes import BOOL, INT, NUMERIC
from .expressions import column, predicate
from .sources import Item, Rows, aliased, table
from .tree import Node, fill, listed, optional, sql


def equality(g: Generator, referring: Item, referred: Item) -> Node:
    """A table's first column is mostly its key."""
    key = column(g, referred.values[:1] if g.chance(0.8) else referred.values, INT)
    return fill("(@ = @)", column(g, referring.values, INT), key, kind=BOOL)


def own_filter(g: Generator, item: Item) -> Node:
    return predicate(g, Scope(0, item.values), 1)


def total_by(g: Generator, item: Item) -> Value:
    """A subquery that is tied to the item's key."""
    inner = aliased(g, table(g))
    call = fill(g.pick(("sum(@)::int8", "count(@)", "max(@)")), column(g, inner.values, INT))
    return Value(fill("(SELECT @ FROM @ WHERE @)", call, inner.node, equality(g, inner, item), kind=INT), INT, False)


def mixed(g: Generator, one: Item, other: Item) -> Value:
    type = g.pick((INT, NUMERIC))
    operands = [column(g, item.values, type) for item in (one, other)]
    if g.chance(0.3):
        template = g.pick(("CASE WHEN @ THEN @ END", "CASE WHEN @ THEN @ ELSE 1 END"))
        return Value(fill(template, own_filter(g, one), operands[1], kind=type), type, False)
    if type is NUMERIC and g.chance(0.2):
        operands[0] = fill("CASE WHEN @ THEN 'Infinity' ELSE @ END", own_filter(g, one), operands[0], kind=type)
    return Value(fill(g.pick(("(@ * @)", "(@ * @)", "(@ * 2 * @)", "(@ + @)")), *operands, kind=type), type, False)


def star(g: Generator, scope: Scope) -> Rows:
    items = [aliased(g, table(g))]
    joins = items[0].node
    for _ in range(g.pick((1, 1, 2, 2, 3))):
        pair = [g.pick(items), aliased(g, table(g))]
        items.append(pair[1])
        condition = equality(g, *(pair if g.chance(0.75) else pair[::-1]))
        joins = sql(joins, g.pick((" JOIN ", " JOIN ", " LEFT JOIN ")), items[-1].node, " ON ", condition)
    values = [value for item in items for value in item.values]
    values += [mixed(g, *g.random.sample(items, 2)) for _ in range(g.pick((0, 3, 10)))]
    conditions = [own_filter(g, item) for item in items if g.chance(0.35)]
    if g.chance(0.3):
        total = total_by(g, g.pick(items))
        values.append(total)
        conditions += [fill("(@ > 0)", total.node, kind=BOOL)] if g.chance(0.5) else []
    clauses = sql(" FROM ", joins, listed(map(optional, conditions), " WHERE ", " AND "))
    return Rows(clauses, scope.seeing(values))
