"""A functional graph of ATen ops, and how to run its steps with our ops or with PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from neonish import ops
from neonish.core.context import attributed_to, current_backend
from neonish.core.tensor import Tensor
from neonish.pytorch.table import TABLE, draws, our_dtype


@dataclass(eq=False)
class Ref:
    """A value of the graph. Its strides are those that it has in eager PyTorch."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    offset: int = 0
    is_tracked: bool = False  # whether it may need a gradient
    constant: torch.Tensor | None = None  # its contents, if they depend on no input

    @classmethod
    def like(cls, tensor: torch.Tensor, is_tracked: bool = False) -> Ref:
        layout = tuple(tensor.stride()), int(tensor.storage_offset())
        return cls(tuple(tensor.shape), tensor.dtype, *layout, is_tracked)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")


def mapped(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    """`nested`, with `function` applied to each `kind` in its lists, tuples and dicts."""
    if isinstance(nested, kind):
        return function(nested)
    if isinstance(nested, dict):
        return {key: mapped(kind, function, part) for key, part in nested.items()}
    if isinstance(nested, (list, tuple)) and not isinstance(nested, torch.Size):
        parts = [mapped(kind, function, part) for part in nested]
        return parts if isinstance(nested, list) else tuple(parts)
    return nested


def each(kind: Any, nested: Any) -> Iterator[Any]:
    """Each `kind` in some lists, tuples and dicts."""
    if isinstance(nested, kind):
        yield nested
    elif isinstance(nested, (list, tuple, dict)):
        for part in nested.values() if isinstance(nested, dict) else nested:
            yield from each(kind, part)


@dataclass(eq=False)
class Step:
    """One call, which changes none of its arguments. `Ref`s stand for its tensors."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_enabled: bool
    module: str = ""
    outputs: list[Ref] = field(default_factory=list)
    lacking: str | None = None  # why it must run in PyTorch

    @property
    def inputs(self) -> list[Ref]:
        return list(each(Ref, (self.args, self.kwargs)))

    @property
    def name(self) -> str:
        name = str(self.op) if hasattr(self.op, "_schema") else self.op.__name__
        return name.removesuffix(".default")

    @property
    def draws(self) -> bool:
        return not self.lacking and draws(self.op, self._all_arguments())

    @property
    def passes_gradients(self) -> bool:
        return self.grad_enabled and self.op is not torch.ops.aten.detach.default

    def describe(self) -> str:
        return f"{self.name} in module '{self.module}'" if self.module else self.name

    def in_pytorch(self, tensor_of: Callable[[Ref], torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = mapped(Ref, tensor_of, (self.args, self.kwargs))
        with torch.set_grad_enabled(self.grad_enabled):
            return list(each(torch.Tensor, self.op(*args, **kwargs)))

    def in_neonish(self, tensor_of: Callable[[Ref], Tensor]) -> list[Tensor | None]:
        """The outputs, with None for one that the translation does not give."""

        def operand(ref: Ref) -> Tensor:
            x = tensor_of(ref)
            return ops.detach(x) if x.requires_grad and not self.grad_enabled else x

        with attributed_to(self.module):
            made = TABLE[self.op](*mapped(Ref, operand, self._all_arguments()))
            results = made if isinstance(made, (list, tuple)) else [made]
            return [
                y if y is None else y.astype(our_dtype(ref.dtype))
                for y, ref in zip(results, self.outputs, strict=True)
            ]

    def _all_arguments(self) -> list[Any]:
        """In the schema's order, with its defaults: a translation must take every one of them."""
        rest = self.op._schema.arguments[len(self.args) :] if hasattr(self.op, "_schema") else ()
        return [*self.args, *(self.kwargs.get(one.name, one.default_value) for one in rest)]


@dataclass(eq=False)
class Output:
    """A result of the graph: a value in memory of its own, or a view of an input or an output."""

    ref: Ref  # its value
    base: int | Output | None = None  # an input goes by its position
    view: Step | None = None  # which makes it from the base, as its output number `index`
    index: int = 0
    strides: tuple[int, ...] = ()

    @property
    def root(self) -> Output:
        """What it is a view of, in the end, or else itself."""
        return self.base.root if isinstance(self.base, Output) else self


@dataclass(eq=False)
class Graph:
    inputs: list[Ref]
    steps: list[Step]
    outputs: Any  # nested as the function's results were, with an `Output` for each tensor
    writes: dict[int, Ref]  # by position: what an input holds afterwards
    leaves_grad_enabled: bool

    def bases(self) -> Iterator[Output]:
        """Each output, or the one that it is a view of."""
        return (output.root for output in each(Output, self.outputs))

    def returned_views(self) -> dict[Ref, Output]:
        """The outputs that are views and may need a gradient, by their values."""
        return {y.ref: y for y in each(Output, self.outputs) if y.view and y.ref.is_tracked}

    def results(self) -> list[Ref]:
        """The values that outlive a run."""
        returned = (output.ref for output in self.bases() if output.base is None)
        return list(dict.fromkeys((*self.writes.values(), *returned)))


class Values(dict[Ref, Tensor]):
    """The tensors of a run with our ops. Constants are added as they are asked for."""

    def __missing__(self, ref: Ref) -> Tensor:
        assert ref.constant is not None
        array, dtype = ref.constant.numpy(), our_dtype(ref.dtype, is_constant=True)
        if array.size and array.tobytes() == array.flat[0].tobytes() * array.size:
            self[ref] = ops.full(ref.shape, array.flat[0], dtype)
        else:
            self[ref] = current_backend().array(array, dtype)
        return self[ref]

    def run(self, steps: Sequence[Step], seeds: Tensor | None = None) -> None:
        """`seeds` has a row for each step that draws: the random state that it starts from."""
        rows = iter(() if seeds is None else seeds)
        for step in steps:
            if step.draws and seeds is not None:
                current_backend().random_state.set(next(rows))
            made = zip(step.outputs, step.in_neonish(self.__getitem__), strict=True)
            self.update((ref, y) for ref, y in made if y is not None)


def refuse_fallbacks(graph: Graph, reason: str) -> None:
    lacking = {step.name: step for step in reversed(graph.steps) if step.lacking}
    if lacking:
        lines = (f"\n  {step.describe()}: {step.lacking}" for step in lacking.values())
        raise NotImplementedError(f"{reason}, and these would run in PyTorch:{''.join(lines)}")
