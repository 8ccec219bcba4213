"""A plan: a graph with its kernels chosen and its memory fixed, ready to be replayed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from neonish.compiler.choose_kernels import choose_kernels
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.compiler.plan_arena import Lifetime, gaps_from, plan_arena
from neonish.compiler.plan_updates import plan_updates
from neonish.compiler.simplify import drop_dead_nodes, merge_repeats
from neonish.compiler.storage import last_reads, overwrite_spent_inputs, storage_roots
from neonish.core.buffer import Buffer
from neonish.core.graph import Graph, Node, Value
from neonish.core.op import communicates

if TYPE_CHECKING:
    from neonish.backends.base import Backend


@dataclass(frozen=True, eq=False)
class Launcher:
    """One node of a plan, and the calls that compute it."""

    node: Node
    kernel: Kernel
    operands: Operands
    preparation: Sequence[Call]  # needed only after a weight was changed from outside the plan
    calls: Sequence[Call]  # needed on every run

    def __call__(self) -> None:
        for call in (*self.preparation, *self.calls):
            call()


def optimise(graph: Graph, backend: Backend) -> Graph:
    """The passes, in order. Each takes a graph and returns one that computes the same."""
    for rewrite in (drop_dead_nodes, merge_repeats, *backend.passes()):
        if getattr(rewrite, "__name__", None) not in backend.disabled_passes:
            graph = rewrite(graph)
    return graph


class Plan:
    """`graph`, compiled for `backend`.

    `bound` gives the memory of the inputs that live outside the plan: parameters and state. The
    other inputs are the arguments, to be written before each run.

    In a plan that changes few of its bound inputs, as in inference, what follows from the
    unchanged ones alone (packed weights, folded statistics) is kept from run to run.
    """

    def __init__(self, backend: Backend, graph: Graph, bound: Mapping[Value, Buffer]) -> None:
        self.backend = backend
        graph, choices = choose_kernels(optimise(graph, backend), backend)
        self.graph, overwrites = plan_updates(graph, choices)
        self.layouts = choices.layouts
        self._kernels = choices.kernels
        self._steady = self._find_steady_values(bound, overwrites)
        roots = storage_roots(self.graph, choices)
        self._kept = {roots[v] for v in (*self.graph.inputs, *self.graph.results)} | self._steady
        self._roots = overwrite_spent_inputs(self.graph, choices, roots, self._kept)

        outside = {**bound, **{new: bound[old] for new, old in overwrites.items()}}
        lifetimes = self._lifetimes(outside)
        offsets, self.arena_bytes = plan_arena(lifetimes)
        arena = backend.allocate(self.arena_bytes, pooled=False)
        self._memory: dict[Hashable, Buffer] = {
            key: arena.part(offsets[key], lifetime.nbytes) for key, lifetime in lifetimes.items()
        }
        self._memory.update(outside.items())
        self._arena = arena
        self._blocks = [(offsets[key], lifetime) for key, lifetime in lifetimes.items()]

        backend.build(list(self._kernels.values()))
        self.launchers = [self._bind(node) for node in self.graph.nodes if node in self._kernels]
        self._prepare = backend.sequence([c for one in self.launchers for c in one.preparation])
        self._replay = backend.sequence([c for one in self.launchers for c in one.calls])
        self._written = [bound[old] for old in self.graph.updates]
        prepared = [one.node for one in self.launchers if one.preparation]
        self._prepared_from = [bound[v] for v in self._steady if v in bound] if prepared else []
        self._prepared_at = -1 if prepared else 0

    def run(self) -> None:
        version, is_shared = 0, False
        for buffer in self._prepared_from:
            version += buffer.version
            is_shared |= buffer.is_shared
        if version != self._prepared_at or is_shared:
            self._prepare()
            self._prepared_at = version
        self._replay()
        for buffer in self._written:
            buffer.version += 1

    def buffer(self, value: Value) -> Buffer:
        """Where `value` is. Unless it is an input or a result, later nodes reuse that memory."""
        return self._memory[self._roots[value]]

    def idle_from(self, launcher: Launcher) -> Iterator[Buffer]:
        """The parts of the arena that a run does not use once it has come to `launcher`."""
        gaps = gaps_from(self.graph.nodes.index(launcher.node), self._blocks, self.arena_bytes)
        return (self._arena.part(offset, nbytes) for offset, nbytes in gaps)

    def read(self, value: Value) -> np.ndarray:
        return self.backend.read(self.buffer(value), value, self.layouts[value])

    def __str__(self) -> str:
        lines = [f"plan for {self.backend.name}, with an arena of {self.arena_bytes:,} bytes"]
        for one in self.launchers:
            node = one.node
            ops = "+".join(member.op for member in node.members if member.op != "full") or "full"
            made = ", ".join(f"{value} {self.layouts[value]}" for value in node.outputs)
            lines.append(
                f"  {node.origin.phase:6} {node.origin.layer}: {ops} [{one.kernel.name}] {made}"
            )
        return "\n".join(lines)

    def _find_steady_values(
        self, bound: Mapping[Value, Buffer], overwrites: Mapping[Value, Value]
    ) -> set[Value]:
        """The values that stay the same until somebody else changes a bound input."""
        # Scalars are left out: a learning rate may be set before every run.
        steady = {value for value in bound if value.shape and value not in self.graph.updates}
        for node in self.graph.nodes:
            written_outside = any(value in overwrites for value in node.outputs)
            if steady.issuperset(node.inputs) and not written_outside and not communicates(node):
                steady.update(node.outputs)
        return steady

    def _packs_once(self, node: Node) -> bool:
        packing = self._kernels[node].packing
        return packing is not None and all(node.inputs[i] in self._steady for i in packing.inputs)

    def _lifetimes(self, outside: Mapping[Value, Buffer]) -> dict[Hashable, Lifetime]:
        end = len(self.graph.nodes)
        last_read = last_reads(self.graph, self._roots)
        made_at = dict.fromkeys(self.graph.inputs, 0)
        lifetimes: dict[Hashable, Lifetime] = {}
        for i, node in enumerate(self.graph.nodes):
            if kernel := self._kernels.get(node):
                made_at.update(dict.fromkeys(node.outputs, i))
                lifetimes["scratch", node] = Lifetime(i, i, kernel.scratch_bytes)
                first, last = (0, end) if self._packs_once(node) else (i, i)
                packed_bytes = kernel.packing.nbytes if kernel.packing else 0
                lifetimes["packed", node] = Lifetime(first, last, packed_bytes)
        arguments = set(self.graph.inputs)
        for value, i in made_at.items():
            if value not in outside and self._roots[value] is value:
                first = 0 if value in self._steady or value in arguments else i
                last = end if value in self._kept else last_read.get(value, i)
                lifetimes[value] = Lifetime(first, last, value.nbytes(self.layouts[value]))
        return lifetimes

    def _bind(self, node: Node) -> Launcher:
        kernel = self._kernels[node]
        operands = Operands(
            [self.buffer(value) for value in node.inputs],
            [self.buffer(value) for value in node.outputs],
            self._memory["scratch", node],
            self._memory["packed", node],
        )
        packing = list(kernel.packing.bind(operands)) if kernel.packing else []
        calls = list(kernel.bind(operands))
        if self._steady.issuperset(node.outputs) and node.outputs:
            return Launcher(node, kernel, operands, packing + calls, [])
        if self._packs_once(node):
            return Launcher(node, kernel, operands, packing, calls)
        return Launcher(node, kernel, operands, [], packing + calls)
