"""The only way to change a tensor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from neonish.core.context import context, scoped
from neonish.core.dispatch import apply
from neonish.core.dtypes import BOOL, INT64, is_float
from neonish.core.tape import Expiry
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import broadcast_to, broadcasts, full, where
from neonish.ops.indexing import index, one_entry_per_axis, take_rows
from neonish.ops.movement import concatenate
from neonish.ops.operands import Operand, as_tensor, refuse
from neonish.ops.sparse import committed_ids


def assign(target: Tensor, values: Operand, key: Any = Ellipsis) -> None:
    """`target[key] = values`, by NumPy's rules. Of repeated positions, the last one counts.

    Under `autograd.record`, gradients flow to `values` and to the rest of `target`. The key may
    hold tensors, as in `cache[:, :, position] = k`; in inference a plan writes just that part.
    """
    carries = context.recording and isinstance(values, Tensor) and values.requires_grad
    if target.grad_mode and not target.is_placeholder:
        if carries:
            raise RuntimeError(
                "assign: a parameter cannot take on a history. To update it, use set(), or assign "
                "outside autograd.record(); to compute with it, assign to its copy()"
            )
    elif context.recording and is_float(target.dtype) and (carries or target.requires_grad):
        return _assign_recorded(target, values, key)
    store(target, values, key)


def store(target: Tensor, values: Operand, key: Any = Ellipsis) -> None:
    """`assign` without gradients: `target` has no history afterwards."""
    if target.source is not None and target._expiry is None:
        raise RuntimeError(
            "assign: autograd has recorded this tensor. For the gradient to follow, write "
            "x[...] = values inside autograd.record(); otherwise assign to x.detach()"
        )
    backend, whole = target.backend, _is_whole(key)
    target.source = None
    _forget_annotations(target, key)
    if whole and context.trace is None and not isinstance(values, Tensor):
        try:
            array = np.broadcast_to(np.asarray(values), target.shape)
        except ValueError:
            raise ValueError(f"assign: {np.shape(values)} does not fit {target.shape}") from None
        backend.write(target.buffer, target.value, array, target.layout)
        target.buffer.version += 1
        return

    # A `where` on the commit flag would copy the whole tensor, so mask the row ids instead. That is
    # not possible in training, where the flag is not known until the end of the step.
    in_place = not (whole or context.training or target.is_placeholder or _is_mask(key))
    with scoped(recording=False):
        source = _updated(target, values, key, masks_ids=in_place)
    if context.trace:
        context.trace.assign(target, source, conditional=not in_place)
    elif source is not target:
        _overwrite(target, source)


def _assign_recorded(target: Tensor, values: Operand, key: Any) -> None:
    result = _updated(target, values, key)
    if result is target:
        return
    if result is values:
        result = apply("copy", result)
    _forget_annotations(target, key)
    if context.trace:
        context.trace.assign(target, result)
    elif target.buffer.is_shared:
        _overwrite(target, result)
    else:  # earlier records may need the old contents, so they keep that memory
        target._buffer, target.layout = result.buffer, result.layout
        target.revise()
    target.source = result.source
    if result.source:
        target._expiry = Expiry(result.source[0])


def _overwrite(target: Tensor, source: Tensor) -> None:
    source = target.backend.convert(source, target.layout)
    target.backend.copy(target.buffer, source.buffer, target.value.nbytes(target.layout))
    target.buffer.version += 1


def _forget_annotations(target: Tensor, key: Any) -> None:
    target.logits = target.labels = None
    if _is_whole(key):
        target.lengths = None


def _is_whole(key: Any) -> bool:
    return key is Ellipsis or (isinstance(key, slice) and key == slice(None))


def _is_mask(key: Any) -> bool:
    return isinstance(key, Tensor) and key.dtype == BOOL


def _updated(target: Tensor, values: Operand, key: Any, masks_ids: bool = False) -> Tensor:
    """A copy of `target` with `values` at `key`.

    The trailing axes that the key leaves whole form a row. Indexing an array of row numbers with
    the key gives the rows to replace.
    """
    backend = target.backend
    if isinstance(values, Tensor) and values.backend is not backend:
        values = np.asarray(values)  # this raises if it would drop a gradient
    source = as_tensor(values, backend, target.dtype)
    if _is_whole(key):
        return broadcast_to(source, target.shape)
    if _is_mask(key) and source.size == 1 and key.ndim and key.shape == target.shape[: key.ndim]:
        mask = key.reshape(key.shape + (1,) * (target.ndim - key.ndim))  # works for a traced mask
        return where(mask, source.reshape(()), target)

    entries, leading = one_entry_per_axis(target, key), target.ndim
    while entries and _is_whole(entries[-1]):
        leading -= entries.pop() is not Ellipsis
    count, row = math.prod(target.shape[:leading]), target.shape[leading:]
    numbers = backend.array(np.arange(count).reshape(target.shape[:leading]), INT64)
    ids = index(numbers, tuple(entries))
    region = ids.shape + row
    while source.ndim > len(region) and len(source) == 1:
        source = source.reshape(source.shape[1:])
    if not broadcasts(source.shape, region):
        raise refuse("assign", f"{source.shape} does not fit {region}")
    rows, ids = broadcast_to(source, region).reshape(ids.size, *row), ids.reshape(ids.size)
    if not rows.size:
        return target
    if any(isinstance(entry, Tensor) and entry.size > 1 for entry in entries):
        ids = _without_repeats(ids)
    ids = committed_ids(ids) if masks_ids else ids
    return apply("put_rows", target.reshape(count, *row), ids, rows).reshape(target.shape)


def _without_repeats(ids: Tensor) -> Tensor:
    """`ids`, with -1 in place of all but the last occurrence of each."""
    order = apply("argsort", ids)
    ascending = take_rows(ids, order)
    with ids.backend:
        following = concatenate([ascending[1:], full(1, -1, INT64)])
    return apply("put_rows", ids, order, where(ascending == following, -1, ascending))
