"""Run a captured graph under PyTorch's autograd.

Each stretch of translated steps is a `Segment`, and the steps between run in PyTorch. A stretch
also ends where it would read a result that the graph returns, or a returned view. Later steps then
read the very tensor that the caller gets, so that autograd sees all of its gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch

from neonish.pytorch.graph import Graph, Output, Ref, Step, each, mapped
from neonish.pytorch.segment import Plans, Segment


class _Alias(NamedTuple):
    """Makes a view that the graph returns, in PyTorch, for later steps to read."""

    output: Output
    inputs: list[Ref]
    outputs: list[Ref]


class Executable:
    """A graph, cut into segments. `parameters` are the positions of inputs to be borrowed."""

    def __init__(self, graph: Graph, plans: Plans, parameters: Sequence[int]) -> None:
        self.graph, self.plans = graph, plans
        #: Of the last run, by the name of the op that PyTorch ran, or None for ours.
        self.seconds: dict[str | None, float] = {}
        self._has_fallbacks = any(step.lacking for step in graph.steps)
        borrowed = {graph.inputs[i] for i in parameters if i not in graph.writes}
        self._returned = {
            one.ref: one.strides for one in graph.bases() if one.base is None and one.ref.is_tracked
        }
        runs = _runs(graph.steps, self._returned, graph.returned_views())
        stores = _stores(graph, runs[-1]) if runs else {}
        self._writes = {i: ref for i, ref in graph.writes.items() if i not in stores}
        needed = {*self._writes.values(), *(one.ref for one in graph.bases() if one.base is None)}
        #: With each, what it is the last to read.
        self._parts: list[tuple[Segment | Step | _Alias, list[Ref]]] = []
        given = set(graph.inputs)
        for run in reversed(runs):
            part = Segment(plans, run, needed, borrowed, stores) if isinstance(run, list) else run
            self._parts.insert(0, (part, list(set(part.inputs) - needed - given)))
            needed.difference_update(part.outputs)
            needed.update(part.inputs)
            stores = {}

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Any:
        graph, self.seconds = self.graph, defaultdict(float)
        values = dict(zip(graph.inputs, inputs, strict=True))
        for position in graph.writes if self._has_fallbacks else ():
            values[graph.inputs[position]] = inputs[position].clone()  # PyTorch may save or view it

        def tensor_of(ref: Ref) -> torch.Tensor:
            return values[ref] if ref.constant is None else ref.constant.clone()

        results = _Results(inputs, tensor_of)
        for part, spent in self._parts:
            start = perf_counter()
            if isinstance(part, Step):
                made: Sequence[torch.Tensor] = part.in_pytorch(tensor_of)
            elif isinstance(part, _Alias):
                made = [results.build(part.output)]
            else:
                made = part.run([values[ref] for ref in part.inputs], inputs)
            with torch.enable_grad():
                for ref, y in zip(part.outputs, made, strict=True):
                    values[ref] = _with_strides(y, self._returned.get(ref, y.stride()))
            for ref in spent:
                values.pop(ref, None)
            self.seconds[part.name if isinstance(part, Step) else None] += perf_counter() - start

        for position, ref in self._writes.items():
            new = tensor_of(ref)
            with torch.set_grad_enabled(new.requires_grad or torch.is_grad_enabled()):
                inputs[position].copy_(new)
        returned = mapped(Output, results.build, graph.outputs)
        torch.set_grad_enabled(graph.leaves_grad_enabled)
        return returned


class _Results:
    """Builds each result of one run once."""

    def __init__(self, inputs: Sequence[torch.Tensor], tensor_of: Any) -> None:
        self._inputs, self._tensor_of = inputs, tensor_of
        self._built: dict[Output, torch.Tensor] = {}

    def build(self, output: Output) -> torch.Tensor:
        if isinstance(output.base, int):
            return self._inputs[output.base]
        if output not in self._built:
            with torch.enable_grad():
                self._built[output] = (
                    _view(self.build(output.base), output.view, output.index)
                    if output.base and output.view
                    else _with_strides(self._tensor_of(output.ref), output.strides)
                )
        return self._built[output]


def _runs(
    steps: Sequence[Step], returned: Container[Ref], views: Mapping[Ref, Output]
) -> list[list[Step] | Step | _Alias]:
    """Translated steps in a row, and what PyTorch does between them."""
    runs: list[list[Step] | Step | _Alias] = []
    exposed: set[Ref] = set()  # what the last run makes and the graph returns
    unmade = dict(views)
    for step in steps:
        read = step.inputs if step.passes_gradients else []
        for ref in read:
            if view := unmade.pop(ref, None):
                runs.append(_Alias(view, [view.root.ref] * (view.root.base is None), [ref]))
        if step.lacking:
            runs.append(step)
        elif runs and isinstance(runs[-1], list) and exposed.isdisjoint(read):
            runs[-1].append(step)
        else:
            runs.append([step])
            exposed.clear()
        exposed.update(ref for ref in step.outputs if ref in returned)
    return runs


def _stores(graph: Graph, last: list[Step] | Step | _Alias) -> dict[int, Ref]:
    """The writes that the last segment can make itself, since autograd need not know of them."""
    made = {ref for step in last for ref in step.outputs} if isinstance(last, list) else set()
    return {
        i: ref
        for i, ref in graph.writes.items()
        if ref in made and not ref.is_tracked and not graph.inputs[i].is_tracked
    }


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
