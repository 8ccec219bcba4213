"""The record of differentiable calls, and the walk back along it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from neonish.core.context import context, scoped
from neonish.core.graph import Origin
from neonish.core.op import Op, Saved
from neonish.core.tensor import Tensor

_clock = itertools.count()


class Record:
    """One call made under `autograd.record`. Its outputs point to it, and it to its inputs."""

    def __init__(
        self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], attrs: Mapping[str, Any]
    ) -> None:
        self.op = op
        self.time = next(_clock)
        self.origin = Origin(context.origin.layers, "bprop", op.name)
        self.inputs = tuple(tensor if tensor.requires_grad else None for tensor in inputs)
        self.output_count = len(outputs)
        # Aliases have no history, so no reference cycle keeps the activations alive.
        self.saved: Saved | None = Saved(
            tuple(x.alias() for x in inputs), tuple(y.alias() for y in outputs), attrs
        )
        self._versions = self._current_versions()
        for position, output in enumerate(outputs):
            if output.dtype.kind not in "biu":
                output.source = self, position

    def _current_versions(self) -> list[int]:
        assert self.saved
        kept = (*self.saved.inputs, *self.saved.outputs)
        return [tensor.buffer.version for tensor in kept if not tensor.is_placeholder]

    def input_gradients(self, output_gradients: Sequence[Any]) -> list[tuple[Tensor, Any]]:
        where = self.origin.describe(self.op.name)
        if self.saved is None:
            raise RuntimeError(
                f"backward has already been through {where} and freed what it needs; "
                "pass retain_graph=True the first time"
            )
        if self._versions != self._current_versions():
            raise RuntimeError(f"a tensor of {where} was overwritten between forward and backward")
        assert self.op.gradient
        gradients = self.op.gradient(self.saved, *output_gradients)
        return [
            (tensor, gradient() if callable(gradient) else gradient)
            for tensor, gradient in zip(self.inputs, gradients, strict=False)
            if tensor is not None and gradient is not None
        ]


def _sum(a: Any, b: Any) -> Any:
    """A leaf's gradient may be row-sparse, which can add a tensor but cannot be added to one."""
    return a + b if isinstance(b, Tensor) else b + a


def backpropagate(head: Tensor, head_gradient: Tensor, retain: bool = False) -> dict[Tensor, Any]:
    """The gradient of every leaf that `head` depends on, in the order in which they are reached."""
    leaves: dict[Tensor, Any] = {}
    flowing: dict[Record, list[Any]] = {}

    def deliver(tensor: Tensor, gradient: Any) -> None:
        if tensor.source is None:
            leaves[tensor] = _sum(leaves[tensor], gradient) if tensor in leaves else gradient
        else:
            record, position = tensor.source
            slots = flowing.setdefault(record, [None] * record.output_count)
            slots[position] = gradient if slots[position] is None else slots[position] + gradient

    deliver(head, head_gradient)
    while flowing:
        record = max(flowing, key=lambda waiting: waiting.time)  # all its users came later
        with scoped(recording=False, origin=record.origin):
            for tensor, gradient in record.input_gradients(flowing.pop(record)):
                assert gradient.shape == tensor.shape, (record.op.name, gradient.shape)
                deliver(tensor, gradient)
        if not retain:
            record.saved, record.inputs = None, ()
    return leaves
