"""Random typed expressions, subqueries among them."""

from collections.abc import Sequence
from dataclasses import replace

from .context import Generator, Scope, Value, slots_of
from .datatypes import ARRAY, BOOL, INT, Type
from .operators import CLOCK_TESTS, OPERATORS, Signature
from .tree import Node, fill

COMPARISONS = ("=", "=", "<>", "<", "<=", ">", ">=")
# Most filters must pass many rows, or nested queries would come out empty.
LENIENT_COMPARISONS = ("<>", "<=", ">=", "IS DISTINCT FROM")


def constant(g: Generator, type: Type) -> Node:
    return type.constant(g.pick(type.values))


def column(g: Generator, values: Sequence[Value], type: Type) -> Node:
    """One of the values, or failing that something of the type."""
    if matching := [value.node for value in values if value.type is type]:
        return g.pick(matching)
    if integers := [value.node for value in values if value.type is INT]:
        return fill(OPERATORS[type][0][0], g.pick(integers), kind=type)
    return constant(g, type)


def leaf(g: Generator, scope: Scope, type: Type) -> Node:
    if g.chance(0.08):
        return constant(g, type)
    return column(g, scope.outer if scope.outer and g.chance(0.12) else scope.values, type)


def call(g: Generator, scope: Scope, signature: Signature, type: Type, size: int) -> Node:
    template, arguments = signature
    return fill(template, *(expression(g, scope, argument, size - 1) for argument in arguments), kind=type)


def operator(g: Generator, scope: Scope, type: Type, size: int) -> Node:
    present = {INT, *g.schema.types}
    return call(g, scope, g.pick([entry for entry in OPERATORS[type] if present.issuperset(entry[1])]), type, size)


def expression(g: Generator, scope: Scope, type: Type, size: int = 2) -> Node:
    if size > 0 and type is BOOL and g.chance(0.6):
        return predicate(g, scope, size - 1)
    if size > 0 and g.may_nest(scope) and g.chance(0.07, "scalar"):
        return scalar_subquery(g, scope, type)
    if size <= 0 or g.chance(0.7):
        return leaf(g, scope, type)
    if type is INT and g.chance(0.02, "errors"):
        return call(g, scope, ("(@ / (@ - 4))", (INT, INT)), INT, size)
    if type is INT and g.chance(0.08, "sql_function"):
        return call(g, scope, (g.pick(("doubled(@)", "count_of(@)", "next_after(@)")), (INT,)), INT, size)
    if g.chance(0.55):
        return operator(g, scope, type, size)
    first, second = expression(g, scope, type, size - 1), expression(g, scope, type, size - 1)
    if g.chance(0.4):
        return fill("CASE WHEN @ THEN @ ELSE @ END", predicate(g, scope, size - 1), first, second, kind=type)
    return fill(g.pick(("coalesce", "coalesce", "nullif", "greatest")) + "(@, @)", first, second, kind=type)


def subquery_scope(g: Generator, scope: Scope) -> Scope:
    return scope.inner(True) if g.chance(0.75, "correlated") else replace(scope.inner(), outer=())


def scalar_subquery(g: Generator, scope: Scope, type: Type) -> Node:
    inner = subquery_scope(g, scope)
    if type is ARRAY and g.chance(0.5):
        return fill("ARRAY(SELECT i1::int FROM (@) e ORDER BY 1)", g.query(inner, slots_of(INT)), kind=type)
    form = "plain" if g.chance(0.04, "errors") else "one_row"
    return fill("(@)", g.query(inner, slots_of(type), form), kind=type)


def subquery_test(g: Generator, scope: Scope, feature: str) -> Node:
    inner = subquery_scope(g, scope)
    if feature == "exists":
        return fill(g.pick(("EXISTS (@)", "(NOT EXISTS (@))")), g.query(inner, slots_of(INT)), kind=BOOL)
    types = [g.type() for _ in range(g.pick((1, 1, 1, 2)))]
    tests = ["IN", "NOT IN"] * 2 + [f"{g.pick(COMPARISONS)} {quantifier}" for quantifier in ("ANY", "ALL")]
    left = "@" if len(types) == 1 else "(@, @)"
    operands = [expression(g, scope, type, 1) for type in types]
    return fill(f"({left} {g.pick(tests)} (@))", *operands, g.query(inner, slots_of(*types)), kind=BOOL)


def link(g: Generator, left: Sequence[Value], right: Sequence[Value], equality: bool) -> Node:
    """A comparison between two sets of values."""
    type = g.type() if g.chance(0.7) else INT
    if not all(any(value.type is type for value in side) for side in (left, right)):
        type = INT
    operands = [column(g, side, type) for side in (left, right)]
    if type is INT and g.chance(0.12):
        operands[0] = fill(g.pick(("(@ + 1)", "(@ % 2)", "coalesce(@, 0)")), operands[0], kind=INT)
    test = "=" if equality else g.pick(("<", "<=", ">", "<>", "IS NOT DISTINCT FROM"))
    return fill(f"(@ {test} @)", *operands, kind=BOOL)


def predicate(g: Generator, scope: Scope, size: int = 2) -> Node:
    if size > 0 and g.chance(0.3):
        if g.chance(0.25):
            template = g.pick(("(NOT @)", "(NOT @)", "(@ IS NOT TRUE)", "(@ IS NOT FALSE)", "(@ IS NULL)"))
            return fill(template, predicate(g, scope, size - 1), kind=BOOL)
        operands = predicate(g, scope, size - 1), predicate(g, scope, size - 1)
        return fill(g.pick(("(@ AND @)", "(@ OR @)", "(@ OR @)")), *operands, kind=BOOL)
    feature = g.feature({"plain": 6, "exists": 2, "in": 2, "scalar": 1}) if g.may_nest(scope) else "plain"
    if feature in ("exists", "in"):
        return subquery_test(g, scope, feature)
    if g.chance(0.03, "now"):
        return call(g, scope, g.pick(CLOCK_TESTS), BOOL, 0)
    if feature == "plain" and g.chance(0.15):
        return operator(g, scope, BOOL, size)
    type = g.type()
    left = expression(g, scope, type, min(size, 1))
    if feature == "scalar":
        right = scalar_subquery(g, scope, type)
    elif g.chance(0.2):
        return fill(g.pick(("(@ IS NULL)", "(@ IS NOT NULL)", "(@ IS NOT NULL)")), left, kind=BOOL)
    else:
        right = expression(g, scope, type, min(size, 1))
        if right is left or g.chance(0.5):
            right = constant(g, type)
    return fill(f"(@ {g.pick(COMPARISONS + LENIENT_COMPARISONS * 2)} @)", left, right, kind=BOOL)


def direction(g: Generator) -> str:
    return g.pick(("", "", "", " DESC", " DESC", " NULLS FIRST", " DESC NULLS LAST"))
