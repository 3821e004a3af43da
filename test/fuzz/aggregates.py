"""Random aggregate calls and GROUP BY clauses."""

from dataclasses import replace

from .context import Generator, Scope, Value
from .datatypes import ARRAY, BOOL, FLOAT, ICU, INT, INTERVAL, JSONB, NUMERIC, TEXT, Type
from .expressions import column, direction, expression, predicate
from .operators import OPERATORS
from .sources import Rows
from .tree import Node, Part, fill, listed, optional, sql

# For each result type: a call, its argument's type, and what goes around it. In a call, # is a random sort key.
Aggregate = tuple[str, Type | None, str]

FOLDS: dict[Type, list[Aggregate]] = {
    INT: [("count(*)", None, "@"), ("count(@)", INT, "@"), ("sum(@)", INT, "@::int8")],
    NUMERIC: [
        ("sum(@)", NUMERIC, "@"),
        ("sum(@)", NUMERIC, "@"),
        ("avg(@)", NUMERIC, "@"),
        ("avg(@)", INT, "@"),
        ("avg(@)", FLOAT, "@::numeric"),
    ],
    FLOAT: [("sum(@)", FLOAT, "@")],
    INTERVAL: [("sum(@)", INTERVAL, "@"), ("avg(@)", INTERVAL, "@")],
    BOOL: [("bool_and(@)", BOOL, "@"), ("bool_or(@)", BOOL, "@")],
    JSONB: [("count(@)", JSONB, "to_jsonb(@)")],
}
UNORDERED: dict[Type, list[Aggregate]] = {
    INT: [
        ("sum_squares(@)", INT, "@"),
        ("bit_or(@)", INT, "@"),
        ("bit_xor(@)", INT, "@"),
        ("bit_and(@)", INT, "@"),
        ("sum_combined(@)", INT, "@"),
        ("regr_count(@, 1)", FLOAT, "@"),
    ],
    NUMERIC: [
        ("var_pop(@)", NUMERIC, "@"),
        ("variance(@)", INT, "@"),
        ("stddev(@)", INT, "@"),
        ("var_pop(@)", FLOAT, "round(@::numeric, 3)"),
    ],
}
SORTED: dict[Type, list[Aggregate]] = {
    INT: [("sum(DISTINCT @)", INT, "@::int8"), ("rank(2) WITHIN GROUP (ORDER BY @)", INT, "@")],
    NUMERIC: [("sum(DISTINCT @)", NUMERIC, "trim_scale(@)"), ("avg(DISTINCT @)", INT, "@")],
    FLOAT: [("percentile_cont(0.5) WITHIN GROUP (ORDER BY @)", INT, "@")],
    TEXT: [("string_agg(@, ',' ORDER BY #, @)", TEXT, "@"), ("string_agg(DISTINCT @, ',' ORDER BY @)", TEXT, "@")],
    ICU: [("string_agg(@, ',' ORDER BY @ DESC)", ICU, "@")],
    ARRAY: [
        ("array_agg(@ ORDER BY #, @)", INT, "@::int[]"),
        ("array_agg(DISTINCT @ ORDER BY @)", INT, "@::int[]"),
        ("array_agg(@ ORDER BY #, @)", INT, "(@)[2:3]::int[]"),
        ("percentile_disc('{0.2, 1}'::float8[]) WITHIN GROUP (ORDER BY @)", INT, "@::int[]"),
    ],
    JSONB: [("jsonb_agg(@ ORDER BY #, @)", JSONB, "@")],
}


def candidates(g: Generator, type: Type, is_windowed: bool) -> list[Aggregate]:
    normal = type.normal_form or "@"
    if g.chance(0.3, "any_aggregate"):
        found = list(UNORDERED.get(type, []))
        if not is_windowed:
            found += SORTED.get(type, []) * 2
            found += [(f"{name} WITHIN GROUP (ORDER BY @)", type, normal) for name in ("mode()", "percentile_disc(.5)")]
            if type is not ARRAY:
                found += [("array_agg(@ ORDER BY #, @)", type, normal.replace("@", f"(@)[{g.pick((1, 1, 2))}]"))] * 2
            found += [("count(DISTINCT @)", g.type(), "@")] * (3 if type is INT else 0)
        if found:
            return found
    extremes: list[Aggregate] = [("min(@)", type, normal), ("max(@)", type, normal)]
    return FOLDS.get(type, []) + ([] if type in (BOOL, JSONB) else extremes)


def aggregate(g: Generator, scope: Scope, type: Type, over: Part = "") -> Node:
    template, argument_type, around = g.pick(candidates(g, type, bool(over)))
    # An aggregate of nothing but outer columns would belong to the outer query.
    local = replace(scope, outer=(), depth=scope.depth if g.chance(0.3) else 0)
    arguments: list[Part] = []
    if argument_type:
        argument = expression(g, local, argument_type, 1)
        if argument_type is INT and scope.outer and g.chance(0.1):
            argument = fill("(@ + @)", column(g, scope.values, INT), column(g, scope.outer, INT), kind=INT)
        key = sql(column(g, scope.values, g.type()), direction(g))
        arguments = [argument if mark == "@" else key for mark in template if mark in "@#"]
    only: Part = optional(" FILTER (WHERE ", predicate(g, local, 1), ")") if g.chance(0.15) else ""
    return fill(around, sql(fill(template.replace("#", "@"), *arguments), only, over), kind=type, sealed=True)


def grouping_sets(g: Generator, keys: list[Node]) -> Node:
    if g.chance(0.5):
        plain = keys[:1] if len(keys) > 1 and g.chance(0.3) else []
        return listed([*plain, fill(g.pick(("ROLLUP (@)", "CUBE (@)")), listed(map(optional, keys[len(plain) :])))])
    sets = [keys] + [g.some(keys, 2) if g.chance(0.7) else [] for _ in range(g.pick((1, 2)))]
    return fill("GROUPING SETS (@)", listed(optional("(", listed(map(optional, chosen)), ")") for chosen in sets))


def group_key(g: Generator, scope: Scope) -> Value:
    value = g.pick(scope.values)
    if value.type is INT and g.chance(0.2):
        type = g.type()
        return Value(fill(OPERATORS[type][0][0], value.node), type, False)
    return value


def grouped(g: Generator, rows: Rows, types: list[Type], key_count: int, has_sets: bool = False) -> Rows:
    """Groups the rows. Its scope has the keys and an aggregate of each of the types."""
    keys = list({key.node: key for key in (group_key(g, rows.scope) for _ in range(key_count))}.values())
    nodes = [key.node for key in keys]
    values = [replace(key, node=key.type.normalised(key.node)) for key in keys]
    values += [Value(aggregate(g, rows.scope, type), type, False) for type in types]
    if has_sets:
        values.append(Value(fill("GROUPING(@)", listed(g.some(nodes, 3)), kind=INT, sealed=True), INT, False))
    scope = rows.scope.seeing(values)
    group_by = sql(" GROUP BY ", grouping_sets(g, nodes)) if has_sets else listed(map(optional, nodes), " GROUP BY ")
    having: Part = optional(" HAVING ", predicate(g, scope, 1)) if g.chance(0.25) else ""
    return Rows(sql(rows.clauses, group_by, having), scope)
