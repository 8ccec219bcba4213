"""Fuse reductions along rows with the elementwise nodes around them, so a row stays in cache.

This pass precedes `fuse_elementwise`, which takes the nodes that are left.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from neonish.compiler.fuse_elementwise import MAX_MEMBERS, give_each_user_its_constants
from neonish.compiler.fusion import Test, fuse, in_running_order
from neonish.compiler.rows import REDUCTIONS, Rows
from neonish.core.graph import Graph, Node, Value
from neonish.core.op import OPS, communicates

#: Its body is elementwise nodes, reshapes, and reductions along the same `Rows`. It may also have
#: sums over those rows, such as a weight's gradient, whose results no member reads.
FUSED_ROWS = "fused_rows"

# A thread takes whole rows, so a few long ones are left to kernels that share a row among threads.
_LONG_ROW, _FEW_ROWS = 1 << 16, 64


def fuse_rows(graph: Graph, fusible: Test) -> Graph:
    """Grow a group around each reduction, out of the nodes near it. That takes linear time."""

    def takes_part(node: Node) -> bool:
        if node.body or not (node.op in (*REDUCTIONS, "reshape") or OPS[node.op].elementwise):
            return False
        return bool(node.inputs) and fusible(node)

    def rows_of(node: Node) -> Rows | None:
        rows = Rows.of(node)
        if rows and takes_part(node) and (rows.width <= _LONG_ROW or rows.height >= _FEW_ROWS):
            return rows
        return None

    if not any(map(rows_of, graph.nodes)):
        return graph
    graph, constants = give_each_user_its_constants(
        graph, lambda node: takes_part(node) and OPS[node.op].elementwise
    )
    own_constants = {constant for of_node in constants.values() for constant in of_node}
    nodes = [node for node in graph.nodes if node not in own_constants]
    groups, tried, at = [], set(), 0
    while at < len(nodes):
        seed, at = nodes[at], at + 1
        if seed in tried or not (rows := rows_of(seed)):
            continue
        tried.add(seed)
        near = _around(nodes, at - 1)
        members = _without_views(_grown(seed, rows, nodes[near], takes_part))
        if len(members) > 1:
            groups.append([n for member in members for n in (*constants.get(member, ()), member)])
            nodes[near], at = _contracted(nodes[near], members), near.start
    return fuse(graph, [(FUSED_ROWS, group) for group in groups])


def _around(nodes: Sequence[Node], at: int) -> slice:
    """The neighbours of a position. They end at a collective, which must keep its place."""

    def reach(side: Sequence[Node]) -> int:
        return len(list(itertools.takewhile(lambda node: not communicates(node), side)))

    before, after = nodes[max(at - MAX_MEMBERS, 0) : at], nodes[at : at + 2 * MAX_MEMBERS]
    return slice(at - reach(before[::-1]), at + reach(after))


def _grown(seed: Node, rows: Rows, nodes: Sequence[Node], takes_part: Test) -> list[Node]:
    """The group of `seed` among `nodes`, in their order. Sets of nodes are bit masks here."""
    producer = {value: i for i, node in enumerate(nodes) for value in node.outputs}
    readers: defaultdict[Value, list[int]] = defaultdict(list)
    above, below = [0] * len(nodes), [0] * len(nodes)  # each node's ancestors and descendants
    edges = []
    for i, node in enumerate(nodes):
        for x in node.inputs:
            readers[x].append(i)
            if x in producer:
                edges.append((producer[x], i))
                above[i] |= above[producer[x]] | 1 << producer[x]
    for source, reader in reversed(edges):
        below[source] |= below[reader] | 1 << reader

    group = ancestors = descendants = 0
    made: set[Value] = set()  # what members compute
    foreign: set[Value] = set()  # what they read from other rows, and so must be complete
    late: set[Value] = set()  # what they complete only after the last row

    def join(i: int) -> bool:
        nonlocal group, ancestors, descendants
        node = nodes[i]
        if (ancestors | above[i]) & (descendants | below[i]) & ~(group | 1 << i):
            return False  # a path would leave the group and come back
        if node.origin.phase != seed.origin.phase or not takes_part(node):
            return False
        if (accesses := rows.accesses(node)) is None:
            return False
        pairs = zip(node.inputs, accesses, strict=True)
        shared = {x for x, access in pairs if access != rows.own_access(x)}
        is_late = rows.are_added_by(node)
        if shared & made or late.intersection(node.inputs) or node.output in foreign:
            return False
        if is_late and any(group >> reader & 1 for reader in readers[node.output]):
            return False
        group |= 1 << i
        ancestors |= above[i]
        descendants |= below[i]
        made.add(node.output)
        foreign.update(shared)
        late.update(node.outputs if is_late else ())
        return True

    waiting = {nodes.index(seed)}
    while group.bit_count() < MAX_MEMBERS:
        if (joined := next((i for i in sorted(waiting) if join(i)), None)) is None:
            break
        node = nodes[joined]
        waiting.update(readers[node.output], (producer[x] for x in node.inputs if x in producer))
        waiting.update(i for x in node.inputs if rows.is_wide(x) for i in readers[x])
        waiting = {i for i in waiting if not group >> i & 1}
    return [node for i, node in enumerate(nodes) if group >> i & 1]


def _without_views(members: list[Node]) -> list[Node]:
    """Drop the reshapes and broadcasts at a group's edges: outside they are free, inside copies."""
    while True:
        made = {node.output for node in members}
        read = {x for node in members for x in node.inputs}
        kept = [
            node
            for node in members
            if (node.output in read or node.op not in ("reshape", "broadcast_to"))
            and (node.inputs[0] in made or node.op != "reshape")
        ]
        if len(kept) == len(members):
            return kept
        members = kept


def _contracted(nodes: Sequence[Node], members: Sequence[Node]) -> list[Node]:
    """`nodes` with one node in place of `members`, so that later groups make no cycle with it."""
    made = dict.fromkeys(node.output for node in members)
    inputs = tuple(x for node in members for x in node.inputs if x not in made)
    whole = dict.fromkeys(members, Node(FUSED_ROWS, inputs, tuple(made), body=tuple(members)))
    return in_running_order(dict.fromkeys(whole.get(node, node) for node in nodes))
