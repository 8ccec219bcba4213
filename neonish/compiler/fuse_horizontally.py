"""Horizontal fusion: independent small nodes become one, so that a device makes one launch for all.

For the updates of many parameters this is known as multi-tensor apply. The nodes that are fused
stay recognisable as the *parts* of the new one, each with its own layer.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

from neonish.compiler.carry_copies import COPYING_OPS, FUSED_UPDATE
from neonish.compiler.fusion import Test, fused_node
from neonish.core.graph import Graph, Node, Value

FUSED_HORIZONTALLY = "fused_horizontally"
_NEGLIGIBLE_BYTES = 1 << 16  # that a node may keep in use while it waits

_parts: WeakKeyDictionary[Node, dict[Value, Node]] = WeakKeyDictionary()


def fuse_horizontally(graph: Graph, fusible: Test) -> Graph:
    """Delay each fusible node until its result is needed, and then run all that are like it.

    Nodes are alike if they have the same ops and phase. Those that read nothing but the graph's
    inputs, such as the casts of weights, can also be brought forward.
    """
    inputs = set(graph.inputs)
    # A value that depends on neither updated state nor a scalar is left to constant folding.
    changing = {value for value in inputs if value in graph.updates or not value.shape}
    movable = set()
    for node in graph.nodes:
        if not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
            read = sum(value.nbytes() for value in set(node.inputs) - inputs)
            frees_memory = read > sum(value.nbytes() for value in node.outputs) + _NEGLIGIBLE_BYTES
            if fusible(node) and not frees_memory:
                movable.add(node)

    schedule = _Schedule()
    for _, stretch in itertools.groupby(graph.nodes, lambda node: node.op == "pause"):
        nodes = list(stretch)
        early = dict.fromkeys(n for n in nodes if n in movable and inputs.issuperset(n.inputs))
        for node in early:
            schedule.delay(node)
        for node in (node for node in nodes if node not in early):
            (schedule.delay if node in movable else schedule.run)(node)
        schedule.run_delayed()
    return graph.rewritten(schedule.nodes)


class _Schedule:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._delayed: defaultdict[Hashable, list[Node]] = defaultdict(list)
        self._pending: dict[Value, Node] = {}  # the results of delayed nodes

    def delay(self, node: Node) -> None:
        self._delayed[_kind(node)].append(node)
        self._pending.update(dict.fromkeys(node.outputs, node))

    def run(self, node: Node) -> None:
        self._provide(node.inputs)
        self.nodes.append(node)

    def run_delayed(self) -> None:
        self._provide(list(self._pending))

    def _provide(self, values: Sequence[Value]) -> None:
        wanted = list(reversed(values))
        while wanted:
            producer = self._pending.get(wanted[-1])
            if producer is None:
                wanted.pop()
            elif missing := [value for value in producer.inputs if value in self._pending]:
                wanted += reversed(missing)
            else:
                self._run_all_that_are_ready(self._delayed[_kind(producer)])

    def _run_all_that_are_ready(self, alike: list[Node]) -> None:
        ready = dict.fromkeys(
            node for node in alike if self._pending.keys().isdisjoint(node.inputs)
        )
        alike[:] = [node for node in alike if node not in ready]
        for value in (value for node in ready for value in node.outputs):
            del self._pending[value]
        self.nodes.append(_joined(list(ready)))


def _kind(node: Node) -> Hashable:
    ignored = COPYING_OPS if node.op == FUSED_UPDATE else ()  # the kernel has them as an option
    return node.origin.phase, *(member.op for member in node.members if member.op not in ignored)


def _joined(parts: Sequence[Node]) -> Node:
    if len(parts) == 1:
        return parts[0]
    body = [member for part in parts for member in part.members]
    outputs = {value for part in parts for value in part.outputs}
    attrs = {"parts": tuple((part.op, len(part.body)) for part in parts)}
    return fused_node(FUSED_HORIZONTALLY, body, outputs.__contains__, attrs)


def parts_of(node: Node) -> list[Node]:
    """The independent nodes that `node` consists of. Unless it was fused here, that is itself."""
    return (
        list(dict.fromkeys(_producers(node).values())) if node.op == FUSED_HORIZONTALLY else [node]
    )


def part_making(node: Node, value: Value) -> Node:
    """The one of `parts_of(node)` in which `value` is computed."""
    return _producers(node)[value] if node.op == FUSED_HORIZONTALLY else node


def layer_label(node: Node) -> str:
    """For a table: the node's layers, or if it was fused here the first and a count."""
    layers = node.origin.layers
    is_list = node.op == FUSED_HORIZONTALLY and len(layers) > 1
    return f"{layers[0]} and {len(layers) - 1} more" if is_list else node.origin.layer


def _producers(node: Node) -> dict[Value, Node]:
    if node not in _parts:
        producers: dict[Value, Node] = {}
        members, is_output = iter(node.body), set(node.outputs).__contains__
        for op, count in node.attrs["parts"]:
            body = list(itertools.islice(members, count))
            part = fused_node(op, body, is_output) if body else next(members)
            producers.update((value, part) for member in part.members for value in member.outputs)
        _parts[node] = producers
    return _parts[node]
