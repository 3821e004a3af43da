"""Random window function calls."""

from .aggregates import aggregate
from .context import Generator, Scope, Value
from .datatypes import INT, NUMERIC, Type
from .expressions import column, direction
from .tree import Node, Part, fill, listed, optional, sql


def partition(g: Generator, scope: Scope) -> Node:
    keys = g.some(scope.values, 2) if g.chance(0.75) else []
    return listed((optional(key.node) for key in keys), "PARTITION BY ")


def frame(g: Generator, unit: str) -> Node:
    start = g.pick(("UNBOUNDED PRECEDING", "2 PRECEDING", "1 PRECEDING", "CURRENT ROW"))
    end = g.pick(("CURRENT ROW", "1 FOLLOWING", "UNBOUNDED FOLLOWING"))
    if g.chance(0.15):
        start, end = g.pick((("2 PRECEDING", "1 PRECEDING"), ("1 FOLLOWING", "3 FOLLOWING")))
    exclusion = " EXCLUDE " + g.pick(("CURRENT ROW", "GROUP", "TIES")) if g.chance(0.2) else ""
    return optional(f" {unit} BETWEEN {start} AND {end}{exclusion}")


def total_window(g: Generator, scope: Scope) -> Node:
    """A window in which only rows that look the same in all of the scope's values are peers."""
    keys = []
    for value in g.random.sample(scope.values, len(scope.values)):
        keys.append(sql(value.node, direction(g)))
        if value.type.normal_form:
            keys.append(fill('(@)::text COLLATE "C"', value.node))
    rows: Part = frame(g, "ROWS") if g.chance(0.6) else ""
    return sql(" OVER (", partition(g, scope), listed(keys, " ORDER BY "), rows, ")")


def positional_call(g: Generator, scope: Scope, type: Type, over: Node) -> Node:
    """A call whose result depends on the order of peers, for a total_window."""
    if type is INT and g.chance(0.4):
        return sql(g.pick(("row_number()", "row_number()", "ntile(3)")), over, kind=type, sealed=True)
    if g.chance(0.35):
        return aggregate(g, scope, type, over)
    template = g.pick(
        ("lag(@)", "lead(@)", "lag(@, 2)", "lead(@, -3)", "first_value(@)", "last_value(@)", "nth_value(@, 2)")
    )
    return sql(fill(template, column(g, scope.values, type)), over, kind=type, sealed=True)


def peer_call(g: Generator, scope: Scope, type: Type) -> Node:
    """A call, with a window of its own, that treats all peers alike."""
    order: list[Part] = []
    if g.chance(0.25) and (integers := [value for value in scope.values if value.type is INT]):
        order = [" ORDER BY ", g.pick(integers).node, direction(g), frame(g, "RANGE")]
    elif g.chance(0.7):
        keys = listed((optional(key.node, direction(g)) for key in g.some(scope.values, 2)), " ORDER BY ")
        order = [keys, frame(g, "GROUPS") if g.chance(0.4) else ""]
    over = sql(" OVER (", partition(g, scope), *order, ")")
    if type is INT and g.chance(0.4):
        return sql(g.pick(("rank()", "dense_rank()")), over, kind=type, sealed=True)
    if type is NUMERIC and g.chance(0.2):
        return sql(g.pick(("percent_rank()", "cume_dist()")), over, "::numeric", kind=type, sealed=True)
    return aggregate(g, scope, type, over)


def window_values(g: Generator, scope: Scope, types: list[Type]) -> tuple[Scope, list[Value]]:
    """A call for each type, and the scope that may be shown beside them."""
    scope = Scope(0, tuple(g.some(scope.values, 3)))
    # Two total windows could each number identical rows in an order of their own, so there is only one.
    over = total_window(g, scope)
    calls = [positional_call(g, scope, type, over) if g.chance(0.5) else peer_call(g, scope, type) for type in types]
    return scope, [Value(call, type, False) for call, type in zip(calls, types)]
