"""Decide how each updated input gets its next value: written in place, or copied at the end."""

from __future__ import annotations

from dataclasses import replace

from neonish.compiler.choose_kernels import Choices
from neonish.compiler.storage import last_reads, may_overwrite, storage_roots
from neonish.core.graph import Graph, Node, Origin, Value


def plan_updates(graph: Graph, choices: Choices) -> tuple[Graph, dict[Value, Value]]:
    """Return a graph whose updates need no further step, and {new value: input it overwrites}.

    A node writes straight into the input if nobody reads the old value afterwards.
    """
    producers = graph.producers()
    roots = storage_roots(graph, choices)

    def copy_of(value: Value) -> Value:
        copy = Value(value.shape, value.dtype)
        origin = producers[value].origin if value in producers else Origin(phase="update")
        choices.add(Node("copy", (value,), (copy,), origin=origin))
        roots[copy] = copy
        return copy

    # A result that is itself an updated input must be saved before that is overwritten.
    saved = {v: copy_of(v) for v in dict.fromkeys(graph.results) if roots[v] in graph.updates}
    graph = graph.rewritten((), saved).rewritten(choices.nodes)
    made_at = {value: i for i, node in enumerate(graph.nodes) for value in node.outputs}
    last_read = last_reads(graph, roots)

    def can_overwrite(old: Value, new: Value) -> bool:
        if new not in made_at or last_read.get(old, -1) > made_at[new]:
            return False
        node = graph.nodes[made_at[new]]
        return may_overwrite(node, choices.kernels[node], new, old, roots)

    overwrites: dict[Value, Value] = {}
    updates = {}
    for old, new in graph.updates.items():
        if roots[new] in overwrites or not can_overwrite(old, roots[new]):
            new = copy_of(new)
        overwrites[roots[new]], updates[old] = old, new
    return replace(graph, nodes=tuple(choices.nodes), updates=updates), overwrites
