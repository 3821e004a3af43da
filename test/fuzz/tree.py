"""SQL as a tree that knows which simplifications keep its answer deterministic."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Union

Part = Union[str, "Node"]


@dataclass(frozen=True, eq=False)
class Node:
    """A piece of SQL. One that appears in several places is simplified in all of them at once."""

    parts: tuple[Part, ...]
    kind: object = None  # a descendant of the same kind may take this node's place
    sealed: bool = False  # no descendant may be moved out of this node
    is_query: bool = False  # it may take the place of the whole tree
    tie: object = None  # the nodes that share a tie may be removed, all together
    separator: str = ""
    prefix: str = ""  # left out when there are no parts
    stored_as: tuple[str, str] | None = None  # a query that is read by name: "view" or "stream", and that name

    def text(self, inline: bool = False) -> str:
        """With `inline`, the definitions of views and stream tables replace their names."""
        if self.stored_as and not inline:
            return self.stored_as[1]
        pieces = [part if isinstance(part, str) else part.text(inline) for part in self.parts]
        return self.prefix + self.separator.join(pieces) if pieces else ""

    def children(self) -> list["Node"]:
        return [part for part in self.parts if isinstance(part, Node)]

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children():
            yield from child.walk()

    def stored_queries(self) -> list["Node"]:
        """The views and stream tables that it reads, each after those that it depends on."""
        return list(dict.fromkeys(node for node in reversed(list(self.walk())) if node.stored_as))

    def rewritten(self, change: Callable[["Node"], Union["Node", None]]) -> "Node":
        """A copy in which `change` has replaced nodes, or removed them by returning None."""
        done: dict[Node, Node | None] = {}

        def visit(node: Node) -> Node | None:
            if node not in done:
                changed = change(node)
                if changed is node:
                    visited = (part if isinstance(part, str) else visit(part) for part in node.parts)
                    parts = tuple(part for part in visited if part is not None)
                    changed = node if parts == node.parts else replace(node, parts=parts)
                done[node] = changed
            return done[node]

        return visit(self) or self


def sql(*parts: Part, kind: object = None, sealed: bool = False) -> Node:
    return Node(parts, kind, sealed)


def fill(template: str, *arguments: Part, kind: object = None, sealed: bool = False) -> Node:
    """The template with an argument in the place of each @."""
    first, *rest = template.split("@")
    pairs = zip(arguments, rest, strict=True)
    return Node((first, *(part for pair in pairs for part in pair)), kind, sealed)


def listed(items: Iterable[Part], prefix: str = "", separator: str = ", ") -> Node:
    return Node(tuple(items), prefix=prefix, separator=separator)


def optional(*parts: Part, tie: object = None) -> Node:
    return Node(parts, tie=tie or object())
