"""Fuse connected elementwise nodes, so that their values stay in registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from neonish.compiler.fusion import fuse
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core.graph import Graph, Node, Value
from neonish.core.op import OPS

FUSED_ELEMENTWISE = "fused_elementwise"
MAX_MEMBERS = 64  # bounds a kernel's arguments and its time to compile


@dataclass(eq=False)
class _Group:
    members: list[Node]
    is_open: bool = True  # until a node outside it reads one of its values


def fuse_elementwise(
    graph: Graph, fusible: Callable[[Node], bool], siblings: bool = False
) -> Graph:
    """Group the nodes of one shape and phase that feed each other.

    A node joins only groups that nobody else has read from yet. Such a group could just as well
    run at the place of its newest member, so no cycle can arise.

    With `siblings`, a node also joins the one just before it, if both read the same tensor.
    """

    def takes_part(node: Node) -> bool:
        return not node.body and OPS[node.op].elementwise and fusible(node)

    graph, constants = give_each_user_its_constants(graph, takes_part)
    own_constants = {constant for of_node in constants.values() for constant in of_node}
    group_of: dict[Value, _Group] = {}
    nodes = [node for node in graph.nodes if node not in own_constants]
    for before, node in zip([None, *nodes], nodes, strict=False):
        joined = _Group([*constants.get(node, ()), node]) if takes_part(node) else None
        related = list(node.inputs)
        if siblings and before and joined and _are_siblings(before, node):
            related += before.outputs
        for group in dict.fromkeys(group_of[v] for v in related if v in group_of):
            last = group.members[-1]
            if (
                joined
                and group.is_open
                and (last.output.shape, last.origin.phase) == (node.output.shape, node.origin.phase)
                and len(group.members) + len(joined.members) <= MAX_MEMBERS
            ):
                joined.members[:0] = group.members
            else:
                group.is_open = False
        if joined:
            group_of.update((member.output, joined) for member in joined.members)
    groups = dict.fromkeys(group_of.values())
    return fuse(graph, ((FUSED_ELEMENTWISE, g.members) for g in groups if len(g.members) > 1))


def _are_siblings(before: Node, node: Node) -> bool:
    """True if both read the same full-size tensor. Updates stay apart, so that each is in place."""
    shared = (x for x in node.inputs if x in before.inputs and x.shape == node.output.shape)
    return node.origin.phase != "update" and node.output.size > 1 and any(shared)


def give_each_user_its_constants(
    graph: Graph, takes_part: Callable[[Node], bool]
) -> tuple[Graph, dict[Node, list[Node]]]:
    """Copy scalar constants, so that each can be fused into the node that uses it."""
    scalars = {n.output: n for n in graph.nodes if n.op == "full" and not n.output.shape}
    nodes: list[Node] = []
    constants: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if takes_part(node):
            copies = {v: Value((), v.dtype) for v in node.inputs if v in scalars}
            node = node.substitute(copies)
            constants[node] = [replace(scalars[v], outputs=(new,)) for v, new in copies.items()]
            nodes += constants[node]
        nodes.append(node)
    return drop_dead_nodes(graph.rewritten(nodes)), constants
