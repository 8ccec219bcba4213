"""A plan: a graph with its kernels chosen and its memory fixed, ready to be replayed."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neonish.compiler.choose_kernels import choose_kernels
from neonish.compiler.fuse_horizontally import layer_label, parts_of
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.compiler.plan_arena import Lifetime, gaps_from, plan_arena
from neonish.compiler.plan_updates import plan_updates
from neonish.compiler.simplify import drop_dead_nodes, merge_repeats
from neonish.compiler.storage import (
    carried_values,
    last_reads,
    overwrite_spent_inputs,
    storage_roots,
)
from neonish.compiler.workspace import Workspace
from neonish.core.buffer import Buffer
from neonish.core.decomposition import expand_composites, runs_whole
from neonish.core.graph import Graph, Node, Value
from neonish.core.layout import CONTIGUOUS
from neonish.core.op import communicates
from neonish.core.tensor import Tensor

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
    graph = expand_composites(graph, partial(runs_whole, backend))
    for rewrite in (drop_dead_nodes, merge_repeats, *backend.passes()):
        if getattr(rewrite, "__name__", None) not in backend.disabled_passes:
            graph = rewrite(graph)
    return graph


class Stage(NamedTuple):
    """What a plan runs in one go: all of it, or the part before or after a `pause` node."""

    launchers: list[Launcher]
    inputs: list[Tensor]  # to be fed before it runs
    outputs: list[Tensor]  # in the arena, until a plan of the same workspace is fed or run
    replay: Call


class InPlaceInput(NamedTuple):
    """A replay that reads a plan's first argument from the caller's array, not from the arena."""

    #: Points at the first argument and copies the others. False if all must be copied after all.
    feed: Callable[[Sequence[np.ndarray | Tensor]], bool]
    replay: Call


@dataclass
class _Binding:
    """A plan's addresses in one arena, and the calls that have them baked in."""

    arena: Buffer
    memory: dict[Hashable, Buffer]
    stages: list[Stage]
    prepare: Call

    @cached_property
    def in_place(self) -> InPlaceInput | None:
        (launchers, inputs, outputs, _), *later_stages = self.stages
        if later_stages or any(output.buffer is inputs[0].buffer for output in outputs):
            return None
        return inputs[0].backend.read_in_place(launchers, inputs)


class Plan:
    """`graph`, compiled for `backend`.

    `captured` gives the inputs that live outside the plan: parameters and state. The other inputs
    are the arguments, to be fed before each run. Arguments, temporaries and results lie in the
    arena of `workspace`.

    What depends on unchanged captured inputs alone (packed weights, folded statistics) is
    constant-folded: computed once, and again only after one of those has been written. So is what
    the graph carries from run to run (16-bit weights), unless the writer was this plan.
    """

    def __init__(
        self, graph: Graph, captured: Mapping[Value, Tensor], workspace: Workspace
    ) -> None:
        self.backend, self.workspace = workspace.backend, workspace
        graph, choices = choose_kernels(optimise(graph, self.backend), self.backend)
        self.graph, overwrites = plan_updates(graph, choices)
        self.layouts = choices.layouts
        #: The parameters and other state that a run replaces.
        self.state = [captured[old] for old in self.graph.updates]
        self._captured, self._kernels = captured, choices.kernels
        self._folded = self._find_folded_values(overwrites)
        roots = storage_roots(self.graph, choices)
        self._carried = carried_values(self.graph, choices, roots)
        self._prepared = self._folded | self._carried.keys()
        self._kept = {roots[v] for v in (*self.graph.inputs, *self.graph.results)}
        self._kept |= {*self._prepared, *self._carried.values()}
        self._roots = overwrite_spent_inputs(self.graph, choices, roots, self._kept)

        self._outside: dict[Hashable, Buffer] = {v: tensor.buffer for v, tensor in captured.items()}
        self._outside.update((new, self._outside[old]) for new, old in overwrites.items())
        self._written = [tensor.buffer for tensor in self.state]
        bytes_before, placed_before = workspace.constant_bytes, len(self._outside)
        self._place_constants()
        prepares = len(self._outside) > placed_before
        #: The bytes of the constants that no earlier plan in its workspace needed.
        self.constant_bytes = workspace.constant_bytes - bytes_before
        self._blocks = self._lifetimes(self._outside)
        self._offsets, self.arena_bytes = plan_arena(self._blocks)

        self.backend.build(list(self._kernels.values()))
        self._binding: _Binding | None = None
        sources = self._folded & captured.keys() if prepares else ()
        copied = {
            v for n in self._kernels if n.outputs and n.output in self._carried for v in n.inputs
        }
        self._prepared_from = [captured[value].buffer for value in (*sources, *copied)]
        self._own_writes = len(copied)  # what a run adds to the sum of their versions
        self._prepared_at = -1 if prepares else 0

    def twin(self, workspace: Workspace) -> Plan:
        """The same plan in another arena. The two share their constants."""
        twin = copy.copy(self)
        twin.workspace, twin._binding = workspace, None
        return twin

    # Running

    @property
    def stages(self) -> list[Stage]:
        return (self._binding or self._bind()).stages

    @property
    def launchers(self) -> list[Launcher]:
        return [launcher for stage in self.stages for launcher in stage.launchers]

    def feed(self, arrays: Sequence[np.ndarray | Tensor], stage: int = 0) -> None:
        """Copy a stage's inputs into the arena."""
        backend, targets = self.backend, (self._binding or self._bind()).stages[stage].inputs
        assert len(targets) == len(arrays)
        for i in range(len(targets)):  # in a fraction of the time of a strict `zip`
            buffer, value, source = targets[i].buffer, targets[i].value, arrays[i]
            if type(source) is np.ndarray:
                backend.feed(buffer, value, source)
            elif getattr(source, "backend", None) is backend and source.dtype == value.dtype:
                assert isinstance(source, Tensor)
                backend.copy(buffer, backend.convert(source, CONTIGUOUS).buffer, value.nbytes())
            else:
                backend.feed(buffer, value, np.asarray(source))

    def prepare(self) -> None:
        """Bring the constants up to date."""
        version, is_shared = 0, False
        for buffer in self._prepared_from:
            version += buffer.version
            is_shared |= buffer.is_shared
        if version != self._prepared_at or is_shared:
            (self._binding or self._bind()).prepare()
            self._prepared_at = version

    def run(self, stage: int = 0) -> None:
        if not stage:
            self.prepare()
        (self._binding or self._bind()).stages[stage].replay()
        self.mark_state_written()

    def run_on(self, arrays: Sequence[np.ndarray | Tensor]) -> list[Tensor]:
        """`feed` and `run`, which may leave an argument out of the arena. Returns the outputs."""
        binding = self._binding or self._bind()
        if (in_place := binding.in_place) and in_place.feed(arrays):
            self.prepare()
            in_place.replay()
            self.mark_state_written()
        else:
            self.feed(arrays)
            self.run()
        return binding.stages[0].outputs

    def mark_state_written(self) -> None:
        """Invalidate what other plans have derived from the state."""
        for buffer in self._written:
            buffer.version += 1
        self._prepared_at += self._own_writes

    # Looking inside

    def buffer(self, value: Value) -> Buffer:
        """Where `value` is. Unless it is an input or a result, later nodes reuse that memory."""
        return (self._binding or self._bind()).memory[self._roots[value]]

    def read(self, value: Value) -> np.ndarray:
        return self.backend.read(self.buffer(value), value, self.layouts[value])

    def captured_by(self, stage: int) -> list[Tensor]:
        """The captured tensors that a stage reads, directly or through a constant."""
        needed = {v for one in self.stages[stage].launchers for v in one.node.inputs}
        for node in reversed(self.graph.nodes):
            is_derived = node not in self._kernels or self._folded.issuperset(node.outputs)
            if is_derived and not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
        return [tensor for value, tensor in self._captured.items() if value in needed]

    def idle_from(self, launcher: Launcher) -> Iterator[Buffer]:
        """The parts of the arena that a run does not use once it has come to `launcher`."""
        arena = (self._binding or self._bind()).arena
        blocks = ((self._offsets[key], lifetime) for key, lifetime in self._blocks.items())
        gaps = gaps_from(self.graph.nodes.index(launcher.node), blocks, self.arena_bytes)
        return (arena.part(offset, nbytes) for offset, nbytes in gaps)

    def __str__(self) -> str:
        lines = [f"plan for {self.backend.name}, with an arena of {self.arena_bytes:,} bytes"]
        for one in self.launchers:
            node, *others = parts_of(one.node)
            ops = "+".join(member.op for member in node.members if member.op != "full") or "full"
            made = ", ".join(f"{value} {self.layouts[value]}" for value in node.outputs)
            made += f", and {len(others)} more like it" if others else ""
            place = f"{node.origin.phase:6} {layer_label(one.node)}"
            lines.append(f"  {place}: {ops} [{one.kernel.name}] {made}")
        return "\n".join(lines)

    # Memory

    def _find_folded_values(self, overwrites: Mapping[Value, Value]) -> set[Value]:
        """The values that stay the same until somebody else writes a captured tensor."""
        # Scalars are left out: a learning rate may be set before every run. So is memory that
        # another library can write without notice.
        watched = (v for v, tensor in self._captured.items() if not tensor.buffer.is_shared)
        folded = {v for v in watched if v.shape and v not in self.graph.updates}
        for node in self.graph.nodes:
            written_outside = any(value in overwrites for value in node.outputs)
            if node in self._kernels and not self._kernels[node].foldable:
                continue
            if folded.issuperset(node.inputs) and not written_outside and not communicates(node):
                folded.update(node.outputs)
        return folded

    def _place_constants(self) -> None:
        """Give folded values and packed weights memory outside the arena, keyed by their recipe."""

        def sources(values: Sequence[Value]) -> Hashable:
            return tuple(self._outside[self._roots[value]] for value in values)

        for node, kernel in self._kernels.items():
            if node.outputs and self._prepared.issuperset(node.outputs):
                recipe = node.signature(), kernel.name, sources(node.inputs)
                for i, value in enumerate(node.outputs):
                    layout = self.layouts[value]
                    constant = self.workspace.constant((recipe, i, layout), value.nbytes(layout))
                    self._outside[value] = constant
            packing = kernel.packing
            weights = [node.inputs[i] for i in packing.inputs] if packing else []
            if packing and self._folded.issuperset(weights):
                key = packing.format or node, kernel.name, sources(weights)
                self._outside["packed", node] = self.workspace.constant(key, packing.nbytes)
        self._outside.update((new, self._outside[old]) for old, new in self._carried.items())

    def _lifetimes(self, outside: Mapping[Hashable, Buffer]) -> dict[Hashable, Lifetime]:
        end = len(self.graph.nodes)
        last_read = last_reads(self.graph, self._roots)
        made_at = dict.fromkeys(self.graph.inputs, 0)
        thread_bytes = max((one.thread_scratch_bytes for one in self._kernels.values()), default=0)
        lifetimes: dict[Hashable, Lifetime] = {"thread scratch": Lifetime(0, end, thread_bytes)}
        for i, node in enumerate(self.graph.nodes):
            if kernel := self._kernels.get(node):
                made_at.update(dict.fromkeys(node.outputs, i))
                lifetimes["scratch", node] = Lifetime(i, i, kernel.scratch_bytes)
                packed_bytes = kernel.packing.nbytes if kernel.packing else 0
                lifetimes["packed", node] = Lifetime(i, i, packed_bytes)
        for value, first in made_at.items():
            if self._roots[value] is value:
                last = end if value in self._kept else last_read.get(value, first)
                lifetimes[value] = Lifetime(first, last, value.nbytes(self.layouts[value]))
        return {key: lifetime for key, lifetime in lifetimes.items() if key not in outside}

    def unbind(self) -> None:
        """Let go of the arena. The next use binds the plan to the one that its workspace has."""
        self._binding = None

    def _bind(self) -> _Binding:
        backend, arena = self.backend, self.workspace.arena_for(self)
        memory = {
            key: arena.part(self._offsets[key], lifetime.nbytes)
            for key, lifetime in self._blocks.items()
        } | self._outside
        launchers = [self._launcher(n, memory) for n in self.graph.nodes if n in self._kernels]

        def tensors(values: Sequence[Value]) -> list[Tensor]:
            return [Tensor(backend, value, memory[self._roots[value]]) for value in values]

        cuts = [i for i, one in enumerate(launchers) if one.node.op == "pause"]
        pauses = [launchers[i].node for i in cuts]
        arguments = [value for value in self.graph.inputs if value not in self._captured]
        stages = []
        for (start, stop), inputs, outputs in zip(
            itertools.pairwise([0, *cuts, len(launchers)]),
            [arguments, *(pause.outputs for pause in pauses)],
            [*(pause.inputs for pause in pauses), self.graph.outputs],
            strict=True,
        ):
            own = launchers[start:stop]
            replay = backend.sequence([call for one in own for call in one.calls])
            stages.append(Stage(own, tensors(inputs), tensors(outputs), replay))
        prepare = backend.sequence([call for one in launchers for call in one.preparation])
        self._binding = _Binding(arena, memory, stages, prepare)
        return self._binding

    def _launcher(self, node: Node, memory: Mapping[Hashable, Buffer]) -> Launcher:
        kernel = self._kernels[node]
        operands = Operands(
            [memory[self._roots[value]] for value in node.inputs],
            [memory[self._roots[value]] for value in node.outputs],
            memory["scratch", node],
            memory["thread scratch"],
            memory["packed", node],
        )
        packing = list(kernel.packing.bind(operands)) if kernel.packing else []
        calls = list(kernel.bind(operands))
        if self._prepared.issuperset(node.outputs) and node.outputs:
            return Launcher(node, kernel, operands, packing + calls, [])
        if ("packed", node) in self._outside:
            return Launcher(node, kernel, operands, packing, calls)
        return Launcher(node, kernel, operands, [], packing + calls)
