"""How layers read their weight matrices, which may be stored in bfloat16 and have LoRA adapters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from neonish import ops
from neonish.core.context import context, scoped
from neonish.core.dtypes import is_bfloat16
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.layers.base import Layer

Forward = TypeVar("Forward", bound=Callable[..., Any])


def applies_adapters(forward: Forward) -> Forward:
    """Marks a `forward` that applies its layer's adapters itself, as `project` does."""
    forward.applies_adapters = True  # type: ignore[attr-defined]
    return forward


def reads_adapters(layer: Layer) -> bool:
    return getattr(type(layer).forward, "applies_adapters", False)


@contextmanager
def adapted_weights(layer: Layer) -> Iterator[None]:
    """For any other `forward`: in a block, the layer's matrices have their adapters added."""
    adapters, own = layer.lora_adapters, vars(layer)
    before = {name: own[name] for name in (*adapters, "lora_adapters")}
    adapted = {name: adapter.added_to(_stored(layer, name)) for name, adapter in adapters.items()}
    own.update(adapted, lora_adapters={})
    try:
        yield
    finally:
        own.update(before)


def project(layer: Layer, name: str, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ W.T + bias, where W is the matrix that `layer` holds under `name`."""
    y = _stored_linear(layer, name, x, bias)
    adapter = layer.lora_adapters.get(name)
    return y if adapter is None else y + adapter(x)


def look_up(layer: Layer, name: str, ids: Tensor, pad_id: int | None = None) -> Tensor:
    """The rows of that matrix. Row `pad_id` gets no gradient."""
    rows = _stored_rows(layer, name, ids, pad_id)
    adapter = layer.lora_adapters.get(name)
    return rows if adapter is None else rows + adapter(ids, pad_id)


def _stored_linear(layer: Layer, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
    return ops.linear(x, _stored(layer, name), bias)


def _stored_rows(layer: Layer, name: str, ids: Tensor, pad_id: int | None) -> Tensor:
    table = _stored(layer, name)
    rows = ops.embedding(ids, table, pad_id)
    return rows.astype(table.backend.dtype) if is_bfloat16(rows.dtype) else rows


def _stored(layer: Layer, name: str) -> Tensor:
    weight = getattr(layer, name)
    if context.recording and weight.requires_grad:
        widen([weight])
    return weight


def matrices(root: Layer) -> Iterator[tuple[Layer, str]]:
    """The layers below `root` that hold a parameter with two axes, each with its attribute."""
    for layer in root.walk():
        for name, tensor in layer.tensors().items():
            if tensor.grad_mode and tensor.ndim == 2 and name in vars(layer):
                yield layer, name


def widen(tensors: Iterable[Tensor]) -> None:
    """Give those in bfloat16 the backend's type, in place: small updates would round away."""
    for tensor in tensors:
        if is_bfloat16(tensor.dtype) and not tensor.is_placeholder:
            with scoped(trace=None, recording=False):
                backend = tensor.backend
                tensor.take_storage(backend.array(backend.borrow(tensor.buffer, tensor.value)))
            if tensor.grad_mode:
                tensor.attach_grad(tensor.grad_mode)
