"""Replace groups of nodes with fused nodes. Which groups is up to the passes that call this."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence

from neonish.core.graph import Graph, Node, Origin, Value


def fuse(graph: Graph, groups: Iterable[tuple[str, Sequence[Node]]]) -> Graph:
    """Turn each (op name, members) into one node, whose body is the members.

    A fused node's outputs are its members' values that are used outside it. No path may leave a
    group and come back, and no node may be in two groups.
    """
    consumers, results = graph.consumers(), set(graph.results)
    position = {node: i for i, node in enumerate(graph.nodes)}
    replacement: dict[Node, Node] = {}
    for op, members in groups:
        body = sorted(members, key=position.__getitem__)
        made = dict.fromkeys(value for node in body for value in node.outputs)
        inputs = dict.fromkeys(v for node in body for v in node.inputs if v not in made)
        inside = set(body)
        outputs = [v for v in made if v in results or not inside.issuperset(consumers[v])]
        working = [node for node in body if node.op != "full"] or body
        layers = dict.fromkeys(layer for node in working for layer in node.origin.layers)
        origin = Origin(tuple(layers), working[0].origin.phase, working[0].origin.op)
        fused = Node(op, tuple(inputs), tuple(outputs), {}, origin, tuple(body))
        replacement.update(dict.fromkeys(body, fused))
    return graph.rewritten(
        in_running_order(dict.fromkeys(replacement.get(n, n) for n in graph.nodes))
    )


def in_running_order(nodes: Iterable[Node]) -> list[Node]:
    """The nodes as they are ordered, except that each waits for those that it reads from."""
    nodes = list(nodes)
    maker = {value: i for i, node in enumerate(nodes) for value in node.outputs}
    awaited = [{maker[value] for value in node.inputs if value in maker} for node in nodes]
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


def sole_consumer(graph_consumers: dict[Value, list[Node]], value: Value, *ops: str) -> Node | None:
    """The one node that reads `value`, if there is just one and it is one of `ops`."""
    users = graph_consumers[value]
    return users[0] if len(users) == 1 and users[0].op in ops else None
