"""Run a captured graph under PyTorch's autograd.

Each stretch of translated steps is one hybridized function, and one node of PyTorch's autograd
graph. Its backward pass is ours, and lies in the same plan. The steps between run in PyTorch.
A stretch also ends where it would read a result that it returns, so that autograd sees all of that
result's gradient.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from functools import reduce
from operator import or_
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from neonish.backends.base import Backend
from neonish.core.context import scoped
from neonish.core.tape import differentiate
from neonish.core.tensor import Tensor
from neonish.imperative.hybrid import Hybridized
from neonish.pytorch.graph import Graph, Output, Ref, Step, Values, each, mapped
from neonish.pytorch.memory import Borrowed, Borrower, to_feed, to_torch, version_of


def draw_states(count: int) -> np.ndarray:
    """Random states of ours, each seeded from PyTorch's generator."""
    states = np.zeros((count, 3), np.int64)
    states[:, 0] = torch.empty(count, dtype=torch.int64, device="cpu").random_().numpy()
    return states


class Plans:
    """The plans for all the shapes of one graph, which share their arenas."""

    def __init__(self, backend: Backend, name: str) -> None:
        self.backend, self.name, self.borrower = backend, name, Borrower(backend)
        self._segments: WeakValueDictionary[int, _Segment] = WeakValueDictionary()
        self._numbers = itertools.count()
        self.function = Hybridized(self._trace, name, is_live=lambda x: isinstance(x, Borrowed))

    def add(self, segment: _Segment) -> int:
        self._segments[number := next(self._numbers)] = segment
        return number

    def _trace(self, number: int, states: Tensor | None, *inputs: Tensor) -> list[Tensor]:
        segment = self._segments[number]
        values = Values(zip(segment.inputs, inputs, strict=True))
        values.run(segment.steps, states)
        results = [values[ref] for ref in segment.outputs]
        for y in results:
            y.logits = y.labels = None
        return results


class _Segment:
    """Translated steps in a row."""

    def __init__(
        self, plans: Plans, steps: list[Step], needed: set[Ref], parameters: dict[Ref, int]
    ) -> None:
        self.plans, self.steps, self.number = plans, steps, plans.add(self)
        made = dict.fromkeys(ref for step in steps for ref in step.outputs)
        read = dict.fromkeys(ref for step in steps for ref in step.inputs)
        self.inputs = [ref for ref in read if ref not in made and ref.constant is None]
        self.outputs = [ref for ref in made if ref in needed]
        self.roles = [parameters.get(ref) for ref in self.inputs]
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

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.set_grad_enabled(self.grad_enabled):
            return NeonishCall.apply(self, *inputs)


class NeonishCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segment: _Segment, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        plans, backend = segment.plans, segment.plans.backend
        leaves: list[Tensor] = []
        ctx.borrowed = []
        with backend, scoped(recording=segment.grad_enabled, training=False):
            for x, role in zip(inputs, segment.roles, strict=True):
                leaf: Tensor | None = None if role is None else plans.borrower.borrow(x, role)
                if leaf is None:
                    leaf = to_feed(x, backend)
                    leaf.grad_mode = "write" if x.requires_grad else None
                else:
                    ctx.borrowed.append((len(leaves), leaf.buffer, x.detach()))
                leaves.append(leaf)
            states = draw_states(segment.draws) if segment.draws else None
            results = plans.function(segment.number, states, *leaves)
        ctx.segment, ctx.tape, ctx.spent = segment, (leaves, results), 0
        outputs = tuple(map(to_torch, results))
        pairs = zip(outputs, results, strict=True)
        ctx.mark_non_differentiable(*(output for output, y in pairs if not y.requires_grad))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *heads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        segment = ctx.segment
        name, backend = segment.plans.name, segment.plans.backend
        if torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} has no second derivative: for create_graph=True, call the module itself"
            )
        if ctx.tape is None:
            raise RuntimeError(
                f"backward has already been through {name} and freed what it needs; pass "
                "retain_graph=True the first time"
            )
        read = reduce(or_, itertools.compress(segment.sources, (h is not None for h in heads)), 0)
        for i, buffer, x in ctx.borrowed:
            if x.data_ptr() != buffer.address:
                raise RuntimeError(f"a parameter of {name} has moved between forward and backward")
            if read >> i & 1:  # the optimizer of another output may have changed the rest
                buffer.version = version_of(x)
        leaves, results = ctx.tape
        seeds, reached = [], 0
        with backend:
            for y, head, reach in zip(results, heads, segment.reach, strict=True):
                if head is not None and y.requires_grad:
                    seeds.append((y, to_feed(head, backend)))
                    reached |= reach
            # An output that shares no history with these may yet have a backward pass of its own.
            ctx.spent |= reached & sum(x.requires_grad << i for i, x in enumerate(leaves))
            retains = torch._C._autograd._get_current_graph_task_keep_graph() or any(
                y.requires_grad and not reach & ctx.spent
                for y, reach in zip(results, segment.reach, strict=True)
            )
            found = differentiate(seeds, retain=retains)
        if not retains:
            ctx.tape, ctx.borrowed = None, []  # which frees the arena for the next call
        # What leads only to unused outputs gets no gradient, so an optimizer leaves it alone.
        gradients = (found.get(x) if reached >> i & 1 else None for i, x in enumerate(leaves))
        return None, *(None if g is None else to_torch(g) for g in gradients)


class Executable:
    """A graph, cut into segments. `parameters` are the positions of inputs to be borrowed."""

    def __init__(self, graph: Graph, plans: Plans, parameters: Sequence[int]) -> None:
        self.graph = graph
        #: Of the last run, by the name of the op that PyTorch ran, or None for ours.
        self.seconds: dict[str | None, float] = {}
        self._has_fallbacks = any(step.lacking for step in graph.steps)
        borrowed = {graph.inputs[i]: i for i in parameters if i not in graph.writes}
        self._returned = {
            one.ref: one.strides for one in graph.bases() if one.base is None and one.ref.is_tracked
        }
        needed = set(graph.results())
        self._parts: list[tuple[_Segment | Step, list[Ref]]] = []  # with what each is last to read
        for run in reversed(_runs(graph.steps, self._returned)):
            parts: Sequence[Any] = (
                run if run[0].lacking else [_Segment(plans, run, needed, borrowed)]
            )
            for part in parts[::-1]:
                self._parts.insert(0, (part, list(set(part.inputs) - needed)))
                needed.update(part.inputs)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Any:
        graph, self.seconds = self.graph, defaultdict(float)
        values = dict(zip(graph.inputs, inputs, strict=True))
        for position in graph.writes if self._has_fallbacks else ():
            values[graph.inputs[position]] = inputs[position].clone()  # PyTorch may save or view it

        def tensor_of(ref: Ref) -> torch.Tensor:
            return values[ref] if ref.constant is None else ref.constant.clone()

        for part, spent in self._parts:
            start = perf_counter()
            if isinstance(part, Step):
                made: Sequence[torch.Tensor] = part.in_pytorch(tensor_of)
            else:
                made = part.run([values[ref] for ref in part.inputs])
            with torch.enable_grad():  # later parts read the very tensor that is returned
                for ref, y in zip(part.outputs, made, strict=True):
                    values[ref] = _with_strides(y, self._returned.get(ref, y.stride()))
            for ref in spent:
                values.pop(ref, None)
            self.seconds[part.name if isinstance(part, Step) else None] += perf_counter() - start

        for position, ref in graph.writes.items():
            new = tensor_of(ref)
            with torch.set_grad_enabled(new.requires_grad or torch.is_grad_enabled()):
                inputs[position].copy_(new)
        built: dict[Output, torch.Tensor] = {}

        def build(output: Output) -> torch.Tensor:
            if isinstance(output.base, int):
                return inputs[output.base]
            if output not in built:
                if output.base and output.view:
                    built[output] = _view(build(output.base), output.view, output.index)
                else:
                    built[output] = _with_strides(tensor_of(output.ref), output.strides)
            return built[output]

        with torch.enable_grad():
            results = mapped(Output, build, graph.outputs)
        torch.set_grad_enabled(graph.leaves_grad_enabled)
        return results


def _runs(steps: Sequence[Step], returned: Container[Ref]) -> list[list[Step]]:
    """Steps in a row that are all translated, or all PyTorch's."""
    runs: list[list[Step]] = []
    exposed: set[Ref] = set()  # what the last run makes and the graph returns
    for step in steps:
        reads_result = step.passes_gradients and not exposed.isdisjoint(step.inputs)
        if not runs or reads_result or bool(step.lacking) != bool(runs[-1][0].lacking):
            runs.append([])
            exposed.clear()
        runs[-1].append(step)
        exposed.update(ref for ref in step.outputs if ref in returned)
    return runs


def _view(base: torch.Tensor, view: Step, index: int) -> torch.Tensor:
    with torch.set_grad_enabled(view.grad_enabled):
        made = view.op(base, *view.args[1:], **view.kwargs)
        return list(each(torch.Tensor, made))[index]


def _with_strides(y: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """`y`, with its axes in memory in eager PyTorch's order, on which a later `view` relies."""
    if y.stride() == strides or 0 in strides:
        return y
    laid_out = torch.empty_like(torch.empty_strided(y.shape, strides, device="meta"))
    if laid_out.is_contiguous():
        return y.contiguous()
    if y.stride() == laid_out.stride():
        return y
    return y.new_empty_strided(y.shape, laid_out.stride()).copy_(y)
