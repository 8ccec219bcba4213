"""Replace groups of nodes with fused nodes. Which groups is up to the passes that call this."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from neonish.core.graph import Graph, Node, Origin, Value

Test = Callable[[Node], bool]


def _always(node: Node) -> bool:
    return True


def fuse(graph: Graph, groups: Iterable[tuple[str, Sequence[Node]]]) -> Graph:
    """Turn each (op name, members) into one node, whose body is the members.

    A fused node's outputs are its members' values that are used outside it. No path may leave a
    group and come back, and no node may be in two groups.
    """
    if not (groups := list(groups)):
        return graph
    consumers, results = graph.consumers(), set(graph.results)
    position = {node: i for i, node in enumerate(graph.nodes)}
    replacement: dict[Node, Node] = {}
    for op, members in groups:
        inside = set(members)
        made = (value for node in members for value in node.outputs)
        needed = {v for v in made if v in results or not inside.issuperset(consumers[v])}
        body = sorted(members, key=position.__getitem__)
        replacement.update(dict.fromkeys(body, fused_node(op, body, needed.__contains__)))
    return graph.rewritten(
        in_running_order(dict.fromkeys(replacement.get(n, n) for n in graph.nodes))
    )


def fused_node(
    op: str,
    body: Sequence[Node],
    is_output: Callable[[Value], bool],
    attrs: Mapping[str, Any] | None = None,
) -> Node:
    """One node that computes `body`, which is in running order."""
    made = dict.fromkeys(value for node in body for value in node.outputs)
    inputs = dict.fromkeys(v for node in body for v in node.inputs if v not in made)
    working = [node for node in body if node.op != "full"] or body
    layers = dict.fromkeys(layer for node in working for layer in node.origin.layers)
    origin = Origin(tuple(layers), working[0].origin.phase, working[0].origin.op)
    return Node(op, tuple(inputs), tuple(filter(is_output, made)), attrs or {}, origin, tuple(body))


def in_running_order(nodes: Iterable[Node]) -> list[Node]:
    """A topological sort that keeps the given order where it can."""
    nodes = list(nodes)
    producer = {value: i for i, node in enumerate(nodes) for value in node.outputs}
    awaited = [{producer[value] for value in node.inputs if value in producer} for node in nodes]
    waiting_for: list[list[int]] = [[] for _ in nodes]
    for i, sources in enumerate(awaited):
        for source in sources:
            waiting_for[source].append(i)
    ready = [i for i, sources in enumerate(awaited) if not sources]
    ordered = []
    while ready:
        done = heapq.heappop(ready)
        ordered.append(nodes[done])
        for i in waiting_for[done]:
            awaited[i].remove(done)
            if not awaited[i]:
                heapq.heappush(ready, i)
    assert len(ordered) == len(nodes), "a fusion made a cycle"
    return ordered


class Matcher:
    """Finds the members of chains to fuse. It gives each node once, in a list of one or none."""

    def __init__(self, graph: Graph, fusible: Test) -> None:
        self._producers, self._consumers = graph.producers(), graph.consumers()
        self._nodes, self._results = graph.nodes, set(graph.results)
        self._fusible = fusible
        self._taken: set[Node] = set()

    def all(self, op: str, fits: Test = _always) -> list[Node]:
        """Every node of an op that has not been given yet."""
        return [taken for node in self._nodes for taken in self._take([node], op, fits)]

    def reader(self, value: Value, op: str, fits: Test = _always) -> list[Node]:
        """A node that reads `value`, perhaps among others."""
        return self._take(self._consumers[value], op, fits)

    def follower(self, node: Node, op: str, fits: Test = _always) -> list[Node]:
        """The node that alone needs `node`'s output."""
        return self.reader(node.output, op, fits) if self.is_read_only_by(node.output, op) else []

    def private_source(self, value: Value, op: str, fits: Test = _always) -> list[Node]:
        """The node that makes `value`, if only one node needs that."""
        private = len(self._consumers[value]) == 1 and value not in self._results
        return self._take(
            [self._producers[value]] if private and value in self._producers else [], op, fits
        )

    def is_read_only_by(self, value: Value, *ops: str) -> bool:
        """True if `value` is read only by nodes of `ops`, and by at most one of each."""
        users = self._consumers[value]
        found = {user.op for user in users if self._fusible(user)}
        return value not in self._results and len(found) == len(users) and found <= set(ops)

    def _take(self, nodes: Iterable[Node], op: str, fits: Test) -> list[Node]:
        for node in nodes:
            if node.op == op and node not in self._taken and self._fusible(node) and fits(node):
                self._taken.add(node)
                return [node]
        return []
