"""Random queries with one right answer.

Wherever order decides, it is total. Wherever PostgreSQL may keep any one of several equal values, such as 1.0 and 1.00,
the one kept is normalised before anything else sees it.
"""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from .aggregates import aggregate, grouped
from .context import Generator, Relation, Scope, Slot, Slots, slots_of
from .datatypes import ARRAY, INT
from .expressions import column, direction, expression, link, predicate
from .schema import Schema
from .sources import Rows, aliased, filtered_rows, single
from .stars import star
from .tree import Node, Part, fill, listed, optional, sql
from .windows import partition, total_window, window_values

# The forms that are one SELECT with room for DISTINCT, ORDER BY and WITH.
SIMPLE_FORMS: dict[str, float] = {"plain": 8, "aggregate": 5, "grouping_sets": 1, "window": 2}
SET_FORMS = {"union": 1.6, "intersect": 0.8, "except": 1.0}
OTHER_FORMS = {"distinct": 1.2, "distinct_on": 0.8, "limit": 1.8, "top_n": 0.6}
NESTING_FORMS = {"cte": 1.2, "recursive": 0.8}


def select(slots: Slots, outputs: Sequence[Part], clauses: Part, modifier: Part = "") -> Node:
    items = (optional(output, f" AS {slot.name}", tie=slot) for slot, output in zip(slots, outputs, strict=True))
    return sql("SELECT ", modifier, listed(items), clauses)


def normalised(g: Generator, query: Node, slots: Slots) -> Node:
    if not any(slot.type.normal_form for slot in slots):
        return query
    item = aliased(g, Relation(fill("(@)", query), slots))
    return select(slots, [value.type.normalised(value.node) for value in item.values], sql(" FROM ", item.node))


def order_by(g: Generator, slots: Sequence[Slot]) -> Node:
    return listed((optional(slot.name, direction(g), tie=slot) for slot in slots), " ORDER BY ")


def shuffled(g: Generator, slots: Slots) -> list[Slot]:
    return g.random.sample(slots, len(slots))


def plain_outputs(g: Generator, rows: Rows, slots: Slots) -> list[Node]:
    outputs = [expression(g, rows.scope, slot.type) for slot in slots]
    for position, slot in enumerate(slots):
        if slot.type is INT and g.chance(0.025, "project_set"):
            template, type = g.pick((("generate_series(1, @ % 3)", INT), ("unnest(@)", ARRAY)))
            outputs[position] = fill(template, column(g, rows.scope.values, type), kind=INT)
    return outputs


def simple(
    g: Generator, scope: Scope, slots: Slots, form: str = "", modifier: Part = "", first: Relation | None = None
) -> Node:
    form = form or g.feature(SIMPLE_FORMS)
    is_star = not first and not g.schema.is_large and g.chance(0.25 if form == "aggregate" else 0.05, "star")
    rows = star(g, scope) if is_star else filtered_rows(g, scope, first)
    if form == "plain":
        return select(slots, plain_outputs(g, rows, slots), rows.clauses, modifier)
    # At least one column is an aggregate or a window function; the others are keys, or made from whatever there is.
    computed = g.some(slots, len(slots))
    types = [slot.type for slot in computed]
    if form == "window":
        if g.chance(0.15, "aggregate"):
            rows = grouped(g, rows, [INT], 2)
        visible, calls = window_values(g, rows.scope, types)
    else:
        has_sets = form == "grouping_sets"
        rows = grouped(g, rows, types, g.pick((1, 2, 2, 3) if has_sets else (0, 1, 1, 1, 2)), has_sets)
        visible = rows.scope
        calls = list(visible.values[len(visible.values) - len(types) - has_sets :])
    results = {slot: call.node for slot, call in zip(computed, calls) if g.chance(0.85)}
    if form != "window" and not results:
        results[computed[0]] = calls[0].node
    outputs = [results.get(slot) or expression(g, visible, slot.type) for slot in slots]
    return select(slots, outputs, rows.clauses, modifier)


def set_operation(g: Generator, scope: Scope, slots: Slots, form: str) -> Node:
    keyword = form.upper() + g.pick(("", " ALL"))
    return fill(f"(@) {keyword} (@)", g.query(scope.inner(), slots), g.query(scope.inner(), slots))


def limited(g: Generator, scope: Scope, slots: Slots, count: int | None = None) -> Node:
    form = g.feature(SIMPLE_FORMS | SET_FORMS if g.may_nest(scope) else SIMPLE_FORMS)
    body = set_operation(g, scope, slots, form) if form in SET_FORMS else simple(g, scope, slots, form)
    if count is None and g.chance(0.25):
        ties = f" FETCH FIRST {g.pick((1, 2, 3))} ROWS WITH TIES"
        return normalised(g, sql(body, optional(order_by(g, g.some(slots, 2)), ties)), slots)
    limit = f" LIMIT {count or g.pick((1, 1, 2, 2, 3, 3, 5, 5, 0, 'ALL'))}"
    offset: Part = optional(f" OFFSET {g.pick((1, 1, 2))}") if g.chance(0.25) else ""
    return normalised(g, sql(body, optional(order_by(g, shuffled(g, slots)), limit, offset)), slots)


def distinct_on(g: Generator, scope: Scope, slots: Slots) -> Node:
    order = shuffled(g, slots)
    keys = ", ".join(slot.name for slot in order[: g.pick((1, 1, 2))])
    return normalised(g, sql(simple(g, scope, slots, modifier=f"DISTINCT ON ({keys}) "), order_by(g, order)), slots)


def top_n(g: Generator, scope: Scope, slots: Slots) -> Node:
    item = aliased(g, Relation(fill("(@)", g.query(scope.inner(), slots)), slots))
    visible = Scope(0, item.values)
    if g.chance(0.6):
        rank = sql("row_number()", total_window(g, visible))
    else:
        template = g.pick(("rank", "dense_rank")) + f"() OVER (@ ORDER BY @{direction(g)})"
        rank = fill(template, partition(g, visible), g.pick(item.values).node)
    outputs = [value.node for value in item.values]
    ranked = select((*slots, Slot("place", INT)), [*outputs, rank], sql(" FROM ", item.node))
    clauses = fill(f" FROM (@) ranked WHERE place {g.pick(('= 1', '<= 1', '<= 2', '< 4', '= 2'))}", ranked)
    return select(slots, [slot.name for slot in slots], clauses)


def one_row(g: Generator, scope: Scope, slots: Slots) -> Node:
    if g.chance(0.35, "limit"):
        return limited(g, scope, slots, 1)
    rows = filtered_rows(g, scope)
    return select(slots, [aggregate(g, rows.scope, slot.type) for slot in slots], rows.clauses)


def recursion(g: Generator, scope: Scope, name: str) -> tuple[Node, Slots]:
    """Ends because its values are few, or else because its third column counts the rounds."""
    is_bounded = g.chance(0.45)
    slots = slots_of(INT, INT, INT) if is_bounded else slots_of(INT, INT)
    start = filtered_rows(g, replace(scope.inner(), depth=min(scope.depth - 1, 1)))
    seeds: list[Part] = [fill("(@)::int8", expression(g, start.scope, INT, 1)) for _ in range(2)]
    previous, edge = aliased(g, Relation(name, slots)), single(g, scope.inner())
    known = previous.values[:2]
    both = Scope(0, known + edge.values, scope.outer)
    following = column(g, edge.values, INT) if g.chance(0.7) else fill("(@) % 5", expression(g, both, INT))
    outputs: list[Part] = [fill("(@)::int8", node) for node in (g.pick(known).node, following)]
    conditions = [optional(predicate(g, both, 1))] if g.chance(0.3) else []
    if is_bounded:
        rounds = previous.values[2].node.text()
        seeds.append("0")
        outputs.append(f"{rounds} + 1")
        conditions.append(sql(f"{rounds} < {g.pick((1, 2, 2, 3))}"))
    on = link(g, known, edge.values, g.chance(0.9))
    keyword = "LEFT JOIN" if g.chance(0.1, "outer_join") else "JOIN"
    clauses = fill(f" FROM @ {keyword} @ ON @@", previous.node, edge.node, on, listed(conditions, " WHERE ", " AND "))
    union = " UNION ALL " if is_bounded and g.chance(0.8) else " UNION "
    return sql(select(slots, seeds, start.clauses), union, select(slots, outputs, clauses)), slots


def with_query(g: Generator, scope: Scope, slots: Slots, form: str) -> Node:
    name, tail = g.name("w"), ""
    if form == "recursive":
        definition, columns = recursion(g, scope, name)
        head = f"WITH RECURSIVE {name} AS ("
        if len(columns) == 3 and g.chance(0.4):
            searches = [f"SEARCH {way} FIRST BY i2, i1 SET place" for way in ("DEPTH", "BREADTH")]
            tail = g.pick(["CYCLE i2 SET i4 TO 1 DEFAULT 0 USING path"] * 2 + searches)
            columns += (Slot("i4", INT),) if "i4" in tail else ()
    else:
        columns = g.slots()
        definition = g.query(scope.inner(), columns)
        head = f"WITH {name} AS {g.pick(('', '', 'MATERIALIZED ', 'NOT MATERIALIZED '))}("
    cte = Relation(name, columns)
    # Enough to read it again.
    g.fuel = max(g.fuel, 1)
    body = simple(g, replace(scope, ctes=(*scope.ctes, cte)), slots, first=cte)
    return sql(optional(head, definition, f") {tail} "), body)


def query_of_form(g: Generator, scope: Scope, slots: Slots, form: str) -> Node:
    if form in SIMPLE_FORMS:
        return simple(g, scope, slots, form)
    if form in SET_FORMS:
        node = set_operation(g, scope, slots, form)
        return node if ") UNION ALL (" in node.parts and g.chance(0.9) else normalised(g, node, slots)
    if form in NESTING_FORMS:
        return with_query(g, scope, slots, form)
    if form == "distinct":
        return normalised(g, simple(g, scope, slots, modifier=optional("DISTINCT ")), slots)
    if form == "limit":
        return limited(g, scope, slots)
    return {"distinct_on": distinct_on, "top_n": top_n, "one_row": one_row}[form](g, scope, slots)


def query(g: Generator, scope: Scope, slots: Slots, form: str | None) -> Node:
    forms = SIMPLE_FORMS | OTHER_FORMS
    form = form or g.feature(forms | SET_FORMS | NESTING_FORMS if g.may_nest(scope) else forms)
    return Node((query_of_form(g, scope, slots, form),), kind=slots, is_query=True)


def random_query(random: Random, schema: Schema, features: frozenset[str], label: str) -> Node:
    """Tries for a query that uses at least one of the features."""
    fuels = (1, 1, 2) if schema.is_large else (2, 3, 3, 4, 4, 5, 6)
    for _ in range(20):
        g = Generator(random, schema, features, query, label, fuel=random.choice(fuels))
        node = g.query(Scope(depth=random.choice((1, 2, 3, 3, 4))), g.slots())
        if g.used & features:
            break
    return node
