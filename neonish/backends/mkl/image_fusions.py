"""Group the work on blocked images into fused image kernels (see `image_code`).

Each node gets a *level*: that of its latest input, plus one unless the two can be in one kernel.
Any path out of a set of connected nodes on one level leads to higher levels, so fusing them makes
no cycle.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from neonish.backends.mkl.channel_norms import FUSED_CHANNEL_NORM
from neonish.backends.mkl.image_code import NORMS, REDUCTIONS, can_be_member, image_shape
from neonish.compiler.fuse_elementwise import MAX_MEMBERS, give_each_user_its_constants
from neonish.compiler.fusion import Test, fuse
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core.graph import Graph, Node, Value
from neonish.core.op import communicates

FUSED_IMAGE = "fused_image"
_MAKE_IMAGES = ("conv", "batch_norm", "max_pool", "avg_pool")  # how the ops' names begin


def makes_images(node: Node) -> bool:
    """True if the node's output images are blocked, whatever layout its inputs have."""
    is_named = any(member.op.startswith(_MAKE_IMAGES) for member in node.members)
    return is_named or node.op in (FUSED_IMAGE, FUSED_CHANNEL_NORM)


def fuse_images(graph: Graph, fusible: Test) -> Graph:
    """Even a single member becomes a fused node, so that `fuse_convolutions` finds it."""
    if not (members := _members(graph, fusible)):
        return graph
    graph = _recomputed_in_backward_pass(graph, members)
    results = {node.output for node in _members(graph, fusible)}
    graph, constants = give_each_user_its_constants(
        graph, lambda node: bool(node.outputs) and node.output in results
    )
    groups = (
        [n for member in group[i : i + MAX_MEMBERS] for n in (*constants[member], member)]
        for group in _groups(graph, set(constants))
        for i in range(0, len(group), MAX_MEMBERS)
    )
    return fuse(graph, [(FUSED_IMAGE, group) for group in groups])


def release_elementwise(graph: Graph) -> Graph:
    """Dissolve the purely elementwise groups that no convolution took, for `fuse_elementwise`."""

    def is_released(node: Node) -> bool:
        ops = {member.op for member in node.body}
        return node.op == FUSED_IMAGE and ops.isdisjoint((*NORMS, *REDUCTIONS))

    return graph.rewritten(
        n for node in graph.nodes for n in (node.body if is_released(node) else [node])
    )


def _members(graph: Graph, fusible: Test) -> set[Node]:
    """The nodes that can work on what is blocked anyway, and those that only feed such nodes."""
    images: set[Value] = set()
    members: set[Node] = set()
    for node in graph.nodes:
        makes_image = makes_images(node)
        if not (makes_image or node.op == "batch_moments" or images.intersection(node.inputs)):
            continue
        if can_be_member(node) and fusible(node):
            shape = image_shape(node)
            if node.op.startswith("batch") or any(
                x in images and x.shape == shape for x in node.inputs
            ):
                members.add(node)
        if makes_image or node.op == "concatenate" or (node in members and node.op != "sum"):
            images.update(y for y in node.outputs if y.ndim > 2)
    if members:
        consumers = graph.consumers()
        for node in reversed(graph.nodes):
            readers = consumers[node.output] if node.op == "broadcast_to" else ()
            joins = readers and all(r in members and _can_join(node, r) for r in readers)
            if joins and can_be_member(node) and fusible(node):
                members.add(node)
    return members


def _can_join(source: Node, reader: Node) -> bool:
    is_alike = source.origin.phase == reader.origin.phase
    return is_alike and source.op not in REDUCTIONS and source.output.shape == image_shape(reader)


def _levels(graph: Graph, members: set[Node]) -> dict[Node, int]:
    def joins(source: Node, reader: Node) -> bool:
        return source in members and reader in members and _can_join(source, reader)

    producers, consumers, results = graph.producers(), graph.consumers(), set(graph.results)
    levels: dict[Node, int] = {}
    floor = top = 0
    backward = next((node for node in graph.nodes if node.origin.phase == "bprop"), None)
    for node in graph.nodes:
        if node is backward or node.op == "pause" or communicates(node):  # no group spans these
            floor = top + 1
        sources = (producers[x] for x in node.inputs if x in producers)
        levels[node] = max([floor, *(levels[s] + (not joins(s, node)) for s in sources)])
        top = max(top, levels[node])
    for node in reversed(graph.nodes):  # what only members read can wait for the first of them
        if node in members and node.output not in results:
            readers = consumers[node.output]
            if readers and all(joins(node, reader) for reader in readers):
                levels[node] = min(levels[reader] for reader in readers)
    return levels


def _groups(graph: Graph, members: set[Node]) -> list[list[Node]]:
    """The members of one level and phase that share an image which that phase has made."""
    levels, producers = _levels(graph, members), graph.producers()
    ordered = [node for node in graph.nodes if node in members]
    leaders = {node: node for node in ordered}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = node = leaders[leaders[node]]
        return node

    first_users: dict[tuple[Value, int], Node] = {}
    for node in ordered:
        for x in (*node.inputs, *(() if node.op in REDUCTIONS else node.outputs)):
            is_fresh = x in producers and producers[x].origin.phase == node.origin.phase
            if is_fresh and x.shape == image_shape(node):
                other = first_users.setdefault((x, levels[node]), node)
                leaders[leader(node)] = leader(other)
    groups: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in ordered:
        groups[leader(node)].append(node)
    return list(groups.values())


def _recomputed_in_backward_pass(graph: Graph, members: set[Node]) -> Graph:
    """Compute again what a forward kernel would store for the backward pass alone.

    That is done where the backward pass keeps the images that it follows from anyway, as for the
    output of a batch norm before a SiLU, and that SiLU's sigmoid.
    """
    consumers, results = graph.consumers(), set(graph.results)

    def is_backward(node: Node) -> bool:
        return node.origin.phase == "bprop"

    if not any(map(is_backward, members)):
        return graph
    repeatable: dict[Value, Node] = {}
    for group in _groups(graph, members):
        inside = set(group)
        for node in group:
            if is_backward(node) or node.op in REDUCTIONS or node.output in results:
                continue
            readers = (reader for reader in consumers[node.output] if reader not in inside)
            images = (x for x in node.inputs if x.shape == node.output.shape)
            if all(reader in members and is_backward(reader) for reader in readers) and all(
                x in repeatable or any(map(is_backward, consumers[x])) for x in images
            ):
                repeatable[node.output] = node

    nodes: list[Node] = []
    again: dict[Value, Value] = {}

    def reading_repeats(node: Node) -> Node:
        for x in node.inputs:
            if x in repeatable and x not in again:
                source = reading_repeats(repeatable[x])
                again[x] = Value(x.shape, x.dtype)
                origin = source.origin._replace(phase="bprop")
                nodes.append(replace(source, outputs=(again[x],), origin=origin))
        return node.substitute(again)

    for node in graph.nodes:
        reader = reading_repeats(node) if is_backward(node) else node
        nodes.append(reader)
    return drop_dead_nodes(graph.rewritten(nodes))
