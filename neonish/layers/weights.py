"""How layers read their weight matrices, which may be bfloat16 or int8, with LoRA adapters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from neonish import ops
from neonish.core.context import context, scoped
from neonish.core.dtypes import is_bfloat16, storable
from neonish.core.tensor import Tensor
from neonish.ops.indexing import as_indices, take_rows
from neonish.ops.quantized import dequantize, dequantized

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


def leading_rows(layer: Layer, name: str, count: int) -> Tensor:
    """The first rows of that matrix. A slice is cheaper than a look-up, above all its gradient."""
    table = _stored(layer, name)
    if table.dtype == table.backend.dtype and name not in layer.lora_adapters:
        return table[:count]
    return look_up(layer, name, table.backend.array(np.arange(count, dtype=np.int32)))


def _stored_linear(layer: Layer, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
    weight = _stored(layer, name)
    if weight.scales is not None:
        weight = dequantize(weight, weight.scales)
    return ops.linear(x, weight, bias)


def _stored_rows(layer: Layer, name: str, ids: Tensor, pad_id: int | None) -> Tensor:
    table = _stored(layer, name)
    rows = ops.embedding(ids, table, pad_id)
    if table.scales is not None:
        return dequantize(rows, take_rows(table.scales, as_indices(ids)))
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
    """Give those in bfloat16 or int8 the backend's type, in place, so that they can be updated."""
    for tensor in tensors:
        if stored_type(tensor) and not tensor.is_placeholder:
            with scoped(trace=None, recording=False):
                tensor.take_storage(tensor.backend.array(values_of(tensor)))
            if tensor.grad_mode:
                tensor.attach_grad(tensor.grad_mode)


def stored_type(tensor: Tensor) -> str | None:
    """The name of its type if it holds weights in bfloat16 or int8, and else None."""
    return tensor.dtype.name if tensor.scales is not None or is_bfloat16(tensor.dtype) else None


def values_of(tensor: Tensor) -> np.ndarray:
    """A tensor's values on the host, with int8 codes dequantized. It may be a view."""
    array = tensor.backend.borrow(tensor.buffer, tensor.value, tensor.layout)
    return array if tensor.scales is None else dequantized(array, tensor.scales.get())


def set_values(tensor: Tensor, values: np.ndarray) -> None:
    """`tensor.set`. Weights in bfloat16 or int8 are widened first, unless they stay as they are."""
    if not (stored_type(tensor) and np.array_equal(storable(values_of(tensor)), storable(values))):
        widen([tensor])
        tensor.set(values)


def store_as_int8(weight: Tensor, codes: np.ndarray, scales: np.ndarray) -> None:
    """Give a matrix the values that `quantized` has made."""
    stored = weight.backend.array(codes)
    stored.scales = weight.backend.array(scales, scales.dtype)
    weight.take_storage(stored)
