"""How layers read their weight matrices, which may be stored in bfloat16 and have LoRA adapters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from neonish import ops
from neonish.core.context import context, scoped
from neonish.core.dtypes import is_bfloat16
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.layers.base import Layer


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
    return ops.embedding(ids, table, pad_id).astype(table.backend.dtype)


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
