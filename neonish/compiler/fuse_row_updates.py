"""Fuse a row-sparse update: read some rows of tables, compute on them, and write them back.

Rows lie far apart in memory, so reaching them costs more than the arithmetic. Fused, each row is
reached once. This pass follows `fuse_elementwise`.
"""

from __future__ import annotations

from collections.abc import Callable

from neonish.compiler.fusion import fuse
from neonish.core.graph import Graph, Node, Value
from neonish.core.op import OPS

#: Its body is `take`s, elementwise nodes and `put_rows`, on tables of one shape. All `put_rows`
#: have the same ids, each of which is -1 or the id that the `take`s have in that slot.
FUSED_ROW_UPDATE = "fused_row_update"


def fuse_row_updates(graph: Graph, fusible: Callable[[Node], bool]) -> Graph:
    producers, users, results = graph.producers(), graph.consumers(), set(graph.results)

    def only_user(value: Value) -> Node | None:
        return users[value][0] if len(users[value]) == 1 and value not in results else None

    def group_around(rule: Node) -> list[Node]:
        puts = [put for y in rule.outputs if (put := only_user(y)) and put.op == "put_rows"]
        read = [producers[x] for x in rule.inputs if x in producers and only_user(x)]
        takes = [node for node in read if node.op == "take" and node.attrs["axis"] == 0]
        tables = [take.inputs[0] for take in takes]
        fits = (
            takes
            and len({put.inputs[0] for put in puts}) == len(rule.outputs)
            and len({(table.shape, table.dtype) for table in tables}) == 1
            and all(put.inputs[0] in tables for put in puts)
            and all(not x.shape or x.shape == rule.output.shape for x in rule.inputs)
            and len({put.inputs[1] for put in puts}) == len({t.inputs[1] for t in takes}) == 1
            and takes[0].inputs[1] in (puts[0].inputs[1], _unmasked(producers, puts[0].inputs[1]))
        )
        return [*takes, rule, *puts] if fits else []

    rules = (node for node in graph.nodes if all(OPS[m.op].elementwise for m in node.members))
    groups = [group for rule in rules if (group := group_around(rule)) and all(map(fusible, group))]
    if not groups:
        return graph
    # A body is flat, so each rule is taken apart before it is fused again.
    apart = {node for group in groups for node in group}
    nodes = [m for node in graph.nodes for m in (node.members if node in apart else [node])]
    bodies = [[member for node in group for member in node.members] for group in groups]
    return fuse(graph.rewritten(nodes), [(FUSED_ROW_UPDATE, body) for body in bodies])


def _unmasked(producers: dict[Value, Node], ids: Value) -> Value | None:
    """If `ids` is `where(commit, others, -1)`: those others."""
    members = producers[ids].members if ids in producers else ()
    choice = next((m for m in members if m.op == "where" and m.output is ids), None)
    if choice is None:
        return None
    withheld = (m for m in members if m.op == "full" and m.attrs["value"] == -1)
    return choice.inputs[1] if any(m.output is choice.inputs[2] for m in withheld) else None
