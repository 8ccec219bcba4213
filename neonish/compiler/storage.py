"""Which values share their memory: views, and results that overwrite an input."""

from __future__ import annotations

from collections.abc import Mapping, Set

from neonish.compiler.choose_kernels import Choices
from neonish.compiler.kernel import Kernel
from neonish.core.graph import Graph, Node, Value

Roots = dict[Value, Value]  # for each value, the one whose memory it uses


def storage_roots(graph: Graph, choices: Choices) -> Roots:
    """Each value has memory of its own, unless it is a view."""
    roots = {value: value for value in graph.inputs}
    for node in graph.nodes:
        for value in node.outputs:
            roots[value] = value if node in choices.kernels else roots[node.inputs[0]]
    return roots


def last_reads(graph: Graph, roots: Mapping[Value, Value]) -> dict[Value, int]:
    """For each root, the position of the last node that reads its memory."""
    return {roots[value]: i for i, node in enumerate(graph.nodes) for value in node.inputs}


def may_overwrite(node: Node, kernel: Kernel, output: Value, root: Value, roots: Roots) -> bool:
    """True if the kernel may write `output` over `root`, for every input that is a view of it."""
    reads = (i for i, value in enumerate(node.inputs) if roots[value] is root)
    return all((node.outputs.index(output), i) in kernel.in_place for i in reads)


def carried_values(graph: Graph, choices: Choices, roots: Roots) -> dict[Value, Value]:
    """The pairs of `graph.carried` that can share their memory: the old value is read first."""
    if not graph.carried:
        return {}
    last_read = last_reads(graph, roots)
    made_at = {value: i for i, node in enumerate(graph.nodes) for value in node.outputs}

    def fits(old: Value) -> bool:
        new = graph.carried.get(old)
        is_in_time = new is not None and last_read.get(old, made_at[new]) < made_at[new]
        return is_in_time and choices.layouts[old] == choices.layouts[graph.carried[old]]

    copying = (node for node in choices.kernels if graph.updates.keys() >= set(node.inputs))
    return {v: graph.carried[v] for n in copying if all(map(fits, n.outputs)) for v in n.outputs}


def overwrite_spent_inputs(
    graph: Graph, choices: Choices, roots: Roots, reserved: Set[Value]
) -> Roots:
    """Let results take the place of temporaries that nobody reads afterwards.

    That memory has just been read, so writing it costs no further trip to the cache. The roots in
    `reserved` are never overwritten, and overwrite nothing.
    """
    last_read = last_reads(graph, roots)
    reuses: Roots = {}
    for i, node in enumerate(graph.nodes):
        kernel = choices.kernels.get(node)
        taken = set()
        for out, read in sorted(kernel.in_place) if kernel else ():
            output, root = node.outputs[out], roots[node.inputs[read]]
            is_free = last_read[root] == i and all(
                v not in reserved and v not in taken for v in (output, root)
            )
            if kernel and is_free and may_overwrite(node, kernel, output, root, roots):
                reuses[output] = reuses.get(root, root)
                taken |= {output, root}
    return {value: reuses.get(root, root) for value, root in roots.items()}
