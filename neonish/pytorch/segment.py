"""Run translated steps as one plan, which is one node of PyTorch's autograd graph.

Its backward pass is ours, and lies in the same plan. A model may have a thousand parameters and
buffers, so a call handles them by the list: parameters are read where they lie, the rest is copied
by one call, and gradients are handed over where they lie in the arena.
"""

from __future__ import annotations

import enum
import itertools
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import attrgetter, or_
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from neonish.backends.base import Backend
from neonish.checking.checked import CheckedFunction, verdict_on
from neonish.compiler.function import Program
from neonish.core import replay
from neonish.core.context import context, scoped
from neonish.core.graph import Value
from neonish.core.tensor import Tensor
from neonish.core.trace import trace
from neonish.imperative.arenas import Arenas
from neonish.imperative.two_part import (
    BACKWARD,
    FORWARD,
    BackwardPart,
    PausedCall,
    TwoPartProgram,
    trace_backward,
)
from neonish.pytorch.checkpointing import call_of, is_checkpointed, token_for
from neonish.pytorch.graph import Ref, Step, Values
from neonish.pytorch.memory import borrowed, copy_all, ports_of, to_torch
from neonish.pytorch.slice_hoisting import hoist_slices
from neonish.pytorch.table import our_dtype

_requires_grad = attrgetter("requires_grad")
#: All graphs on a backend share them, so that one which Dynamo has replaced holds no memory.
_arenas: WeakValueDictionary[Backend, Arenas] = WeakValueDictionary()


def draw_states(count: int) -> np.ndarray:
    """Random states of ours, each seeded from PyTorch's generator."""
    states = np.zeros((count, 3), np.int64)
    states[:, 0] = torch.empty(count, dtype=torch.int64, device="cpu").random_().numpy()
    return states


class Copying(enum.IntEnum):
    """Which gradients are copied out of the arena. A function moves on to the next of these when
    a gradient that was left there is still in use at the next forward pass."""

    NONE = 0
    FIRST = 1  # those that will become a `.grad`, and not be added to one
    ALL = 2


@dataclass(frozen=True)
class _Call:
    """All that a plan depends on."""

    segment: int
    addresses: tuple[int, ...]  # of the parameters
    tracked: tuple[bool, ...]  # for each input, whether it needs a gradient


class _Roles(NamedTuple):
    """What a program does with its segment's inputs, which go by their positions."""

    fed: list[int]
    borrowed: dict[int, Tensor]
    differentiated: list[int]


class Plans(CheckedFunction):
    """The plans for all the segments and shapes of one graph."""

    def __init__(self, backend: Backend, name: str) -> None:
        super().__init__(Segment.compute, backend, name)
        self.arenas = _arenas.setdefault(backend, Arenas(backend))
        self.copying = Copying.NONE
        self._numbers = itertools.count()
        self._compiling: Any = None

    def new_number(self) -> int:
        return next(self._numbers)

    def program_for(self, segment: Segment, inputs: Sequence[torch.Tensor]) -> Program:
        """The caller holds the lock."""
        addresses = tuple([inputs[i].data_ptr() for i in segment.parameters])
        self._compiling = segment, inputs  # which the cache must not keep alive
        try:
            call = _Call(segment.number, addresses, tuple(map(_requires_grad, inputs)))
            return self.prepare(call)[0]
        finally:
            self._compiling = None

    def copy_more_than(self, tried: Copying) -> None:
        self.copying = max(self.copying, Copying(tried + 1))

    def _compile(self, args: tuple[Any, ...], notes: replay.Notes) -> Program:
        (call,), (segment, inputs), backend = args, self._compiling, self.backend
        with backend:
            found = {i: borrowed(inputs[i], backend) for i in segment.parameters}
            in_place = {i: x for i, x in found.items() if x is not None}
            fed = [i for i in range(len(inputs)) if i not in in_place]
            values = [Value(tuple(inputs[i].shape), our_dtype(inputs[i].dtype)) for i in fed]
        values += [Value((segment.draws, 3), np.dtype(np.int64))] * bool(segment.draws)
        backward: BackwardPart | None = None

        def compute(*arguments: Tensor) -> list[Tensor]:
            nonlocal backward
            assert context.trace
            leaves = in_place | dict(zip(fed, arguments, strict=False))
            for i, x in leaves.items():
                x.grad_mode = "write" if call.tracked[i] else None
            states = arguments[-1] if segment.draws else None
            with scoped(recording=segment.grad_enabled, training=False):
                results = segment.compute([leaves[i] for i in range(len(leaves))], states)
                verdict = verdict_on(results)
            backward = trace_backward(context.trace, arguments, results)
            return [*results, *verdict, *(backward.results if backward else ())]

        traced = trace(backend, compute, *(Tensor(backend, value) for value in values))
        program = (
            TwoPartProgram(traced, notes, self._workspace, backward)
            if backward
            else Program(traced, notes, self._workspace)
        )
        positions: dict[Any, int] = {x: i for i, x in in_place.items()}
        leaves = backward.leaves if backward else ()
        differentiated = [fed[x] if isinstance(x, int) else positions[x] for x in leaves]
        program.about = _Roles(fed, in_place, differentiated)
        return program


class Segment:
    """Translated steps in a row.

    Its `outputs` are the values that it makes of those `needed`. It also writes each value of
    `stores` into the graph's input of that position.
    """

    def __init__(
        self,
        plans: Plans,
        steps: list[Step],
        needed: Container[Ref],
        parameters: Container[Ref],
        stores: Mapping[int, Ref],
    ) -> None:
        self.plans, self.number = plans, plans.new_number()
        made = dict.fromkeys(ref for step in steps for ref in step.outputs)
        read = dict.fromkeys(ref for step in steps for ref in step.inputs)
        self.inputs = [ref for ref in read if ref not in made and ref.constant is None]
        self.outputs = [ref for ref in made if ref in needed]
        self.stores = stores
        self.steps = hoist_slices(steps, (*self.outputs, *stores.values()))
        self.parameters = [i for i, ref in enumerate(self.inputs) if ref in parameters]
        self.draws = sum(step.draws for step in steps)
        self.grad_enabled = any(step.grad_enabled for step in steps)
        # For each value, a bit for each input that it depends on, and that its gradient can reach.
        sources = Counter({ref: 1 << i for i, ref in enumerate(self.inputs)})
        reach = sources.copy()
        for step in steps:
            for ref, output in itertools.product(step.inputs, step.outputs):
                sources[output] |= sources[ref]
                reach[output] |= reach[ref] if step.passes_gradients and output.is_tracked else 0
        self.sources = [sources[ref] for ref in self.outputs]
        self.reach = [reach[ref] for ref in self.outputs]

    def compute(self, inputs: Sequence[Tensor], states: Tensor | None) -> list[Tensor]:
        """With our ops: the outputs, and then the values to be stored."""
        values = Values(zip(self.inputs, inputs, strict=True))
        values.run(self.steps, states)
        results = [values[ref] for ref in self.outputs]
        for y in results:
            y.logits = y.labels = None
        return results + [values[ref].alias() for ref in self.stores.values()]

    def run(
        self, inputs: Sequence[torch.Tensor], graph_inputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        targets = [graph_inputs[position] for position in self.stores]
        with self.plans.lock, torch.set_grad_enabled(self.grad_enabled):
            run = _Run(self, self.plans.program_for(self, inputs))
            differentiated = [inputs[i] for i in run.roles.differentiated]
            return NeonishCall.apply(run, inputs, targets, *differentiated)


class _Run:
    """One call of a segment, and what its backward pass needs."""

    def __init__(self, segment: Segment, program: Program) -> None:
        self.segment, self.program = segment, program
        self.roles: _Roles = program.about
        self.paused: PausedCall | None = None
        self.spent = 0  # a bit for each input that a backward pass has reached
        self.parameters: dict[int, torch.Tensor] = {}
        self.storages: list[torch.UntypedStorage] = []  # of those that are borrowed
        self.stamps: list[list[int]] = []  # their addresses and versions at the forward pass

    def forward(
        self, inputs: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
    ) -> tuple[list[torch.Tensor], Container[int]]:
        """The outputs, and which of them have a gradient. `targets` get the segment's stores."""
        segment, plans, program = self.segment, self.segment.plans, self.program
        sources = [inputs[i] for i in self.roles.fed]
        if segment.draws:
            sources.append(torch.from_numpy(draw_states(segment.draws)))
        if isinstance(program, TwoPartProgram):
            self.paused = PausedCall(plans, program, plans.arenas)
            program = self.paused.program
            sources += map(to_torch, program.state.values())
        into, out_of = ports_of(program.plan.stages[FORWARD], plans.backend)
        into.write(sources)
        if self.paused:
            self.paused.run_forward()
        else:
            plans.checks.run(program.plan)
            plans.enforce(program)
        results, count = out_of.read(), len(segment.outputs)
        outputs = list(map(out_of.own_copy, results[:count]))
        copy_all(targets, results[count : count + len(targets)])
        if not self.paused:
            return outputs, ()
        self.parameters = {i: inputs[i] for i in segment.parameters}
        self.storages = [inputs[i].untyped_storage() for i in self.roles.borrowed]
        self.stamps = self._stamps()
        return outputs, self.paused.program.part.heads

    def _stamps(self) -> list[list[int]]:
        addresses = list(map(torch.UntypedStorage.data_ptr, self.storages))
        return [addresses, [self.parameters[i]._version for i in self.roles.borrowed]]

    def backward(self, heads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        segment, plans, paused = self.segment, self.segment.plans, self.paused
        if paused is None:
            raise RuntimeError(
                f"backward has already been through {plans.checks.name} and freed what it needs; "
                "pass retain_graph=True the first time"
            )
        live, differentiated = paused.program.part.heads, self.roles.differentiated
        given = [_dense(heads[i], segment.outputs[i]) for i in live]
        reached = reduce(or_, (segment.reach[i] for i in live if heads[i] is not None), 0)
        # An output that shares no history with these may yet have a backward pass of its own.
        self.spent |= reached & sum(1 << i for i in differentiated)
        retains = torch._C._autograd._get_current_graph_task_keep_graph() or any(
            not segment.reach[i] & self.spent for i in live
        )
        with plans.lock:
            plan = paused.program.plan
            into, out_of = ports_of(plan.stages[BACKWARD], plans.backend)
            paused.run_backward(
                partial(into.write, given),
                lambda: all(head.isfinite().all() for head in given),
                self._changed(heads),
            )
            # What leads only to unused outputs gets no gradient, so an optimizer leaves it alone.
            wanted = [bool(reached >> i & 1) for i in differentiated]
            copying = Copying.ALL if retains else plans.copying
            in_place = self._in_place(wanted, copying)
            gradients, token, parts = out_of.lend(plan.workspace.arena_for(plan), in_place)
            if parts:
                paused.slot.lease(token, parts, partial(plans.copy_more_than, copying))
            if len(parts) < sum(wanted):
                for i, gradient in enumerate(out_of.read()[: len(wanted)]):
                    if wanted[i] and gradients[i] is None:
                        gradients[i] = out_of.own_copy(gradient)
        if not retains:
            self.paused, self.parameters, self.storages = None, {}, []  # which frees the arena
        return gradients

    def _changed(self, heads: Sequence[torch.Tensor | None]) -> set[Tensor]:
        """The parameters that these outputs depend on, and that have been overwritten since."""
        if (stamps := self._stamps()) == self.stamps:
            return set()
        if stamps[0] != self.stamps[0]:
            name = self.segment.plans.checks.name
            raise RuntimeError(f"a parameter of {name} has moved between forward and backward")
        # The optimizer of another output may have changed the rest.
        used = itertools.compress(self.segment.sources, (head is not None for head in heads))
        read = reduce(or_, used, 0)
        versions = zip(self.roles.borrowed.items(), stamps[1], self.stamps[1], strict=True)
        return {x for (i, x), now, then in versions if now != then and read >> i & 1}

    def _in_place(self, wanted: list[bool], copying: Copying) -> list[bool]:
        if copying != Copying.FIRST:
            return wanted if copying == Copying.NONE else [False] * len(wanted)
        firsts = {i for i, x in self.parameters.items() if x.grad is None}
        pairs = zip(wanted, self.roles.differentiated, strict=True)
        return [is_wanted and i not in firsts for is_wanted, i in pairs]


def _dense(head: torch.Tensor | None, output: Ref) -> torch.Tensor:
    """Autograd may give no gradient, a sparse one, or zeros that have no memory."""
    if head is None or head._is_zerotensor():
        return torch.zeros((), dtype=output.dtype, device="cpu").expand(output.shape)
    return head.to_dense()


class NeonishCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, inputs: Any, targets: Any, *differentiated: Any) -> Any:
        outputs, live = run.forward(inputs, targets)
        ctx.run = None if is_checkpointed() else run
        if not ctx.run:
            ctx.save_for_backward(token_for(run))
        ctx.mark_non_differentiable(*(y for i, y in enumerate(outputs) if i not in live))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *heads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        run = ctx.run or call_of(*ctx.saved_tensors)
        if torch.is_grad_enabled():
            raise NotImplementedError(
                f"{run.segment.plans.checks.name} has no second derivative: for "
                "create_graph=True, call the module itself"
            )
        return None, None, None, *run.backward(heads)
