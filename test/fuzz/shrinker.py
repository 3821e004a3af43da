"""Makes a failing case smaller for as long as it fails in the same way."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from .case import Case
from .datatypes import Type
from .tree import Node

T = TypeVar("T")

# It is legal, but would hide which rows are wrong.
EMPTY_SELECT_LIST = re.compile(r"SELECT +FROM")


def without_each(items: tuple[T, ...]) -> Iterator[tuple[T, ...]]:
    return (items[:position] + items[position + 1 :] for position in range(len(items)))


def with_item(items: tuple[T, ...], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position + 1 :])


def stand_ins(node: Node, kind: object) -> Iterator[Node]:
    """The nearest descendants of the kind. No expression is taken out of a subquery."""
    for child in [] if node.sealed else node.children():
        if child.kind == kind:
            yield child
        elif not (child.is_query and isinstance(kind, Type)):
            yield from stand_ins(child, kind)


def simpler_trees(root: Node) -> Iterator[Node]:
    nodes = list(dict.fromkeys(root.walk()))
    yield from (node for node in nodes[1:] if node.is_query)
    ties = set()
    for node in nodes:
        if node.tie and node.tie not in ties:
            ties.add(node.tie)
            yield root.rewritten(lambda other: None if other.tie is node.tie else other)
        substitutes = list(stand_ins(node, node.kind)) if node.kind else []
        if isinstance(node.kind, Type) and (simplest := node.kind.constant(node.kind.values[0])).text() != node.text():
            substitutes.insert(0, simplest)
        if node.stored_as:
            substitutes.append(replace(node, stored_as=None))
        for substitute in substitutes:
            yield root.rewritten(lambda other: substitute if other is node else other)


def simpler_queries(case: Case) -> Iterator[Case]:
    trees = simpler_trees(case.queries[0])
    return (replace(case, queries=(tree,)) for tree in trees if not EMPTY_SELECT_LIST.search(tree.text(inline=True)))


def fewer_tables(case: Case) -> Iterator[Case]:
    for position, table in enumerate(case.tables):
        if len(case.tables) > 1 and not re.search(rf"\b{table.name}\b", case.queries[0].text(inline=True)):
            steps = tuple(
                replace(
                    step, transactions=tuple(tuple(w for w in t if w.table != table.name) for t in step.transactions)
                )
                for step in case.steps
            )
            yield replace(case, tables=case.tables[:position] + case.tables[position + 1 :], steps=steps)
        if table.indexes:
            yield replace(case, tables=with_item(case.tables, position, replace(table, indexes=())))


def fewer_steps(case: Case) -> Iterator[Case]:
    yield from (replace(case, steps=steps) for steps in without_each(case.steps))
    for position, step in enumerate(case.steps):
        simpler = [replace(step, force_full=False)] if step.force_full else []
        if len(step.transactions) > 1:
            simpler.append(replace(step, transactions=(sum(step.transactions, ()),)))
        for number, writes in enumerate(step.transactions):
            simpler += [
                replace(step, transactions=with_item(step.transactions, number, rest)) for rest in without_each(writes)
            ]
        yield from (replace(case, steps=with_item(case.steps, position, other)) for other in simpler)


def fewer_rows(case: Case) -> Iterator[Case]:
    names = {table.name for table in case.tables}
    rows = tuple(row for row in case.rows if row[0] in names)
    return (replace(case, rows=rest) for rest in without_each(rows))


def shrink(case: Case, still_fails: Callable[[Case], bool], seconds: float) -> Case:
    deadline = time.monotonic() + seconds
    tried = {case.file("")}
    is_smaller = True
    while is_smaller:
        is_smaller = False
        for candidates in (fewer_tables, fewer_steps, simpler_queries, fewer_rows):
            # After a success the list is a new one, but what came before that position has probably been refused.
            position, remaining = 0, list(candidates(case))
            while position < len(remaining) and time.monotonic() < deadline:
                candidate = remaining[position]
                text = candidate.file("")
                if text not in tried and still_fails(candidate):
                    case, is_smaller = candidate, True
                    remaining = list(candidates(case))
                else:
                    position += 1
                tried.add(text)
    return case
