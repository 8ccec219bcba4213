"""Automatic differentiation of imperative code.

>>> w.attach_grad()
>>> with autograd.record():
...     loss = ops.sum((x @ w) ** 2)
>>> loss.backward()
>>> w.grad.get()
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from neonish import ops
from neonish.core import replay
from neonish.core.context import attributed_to, context, scoped
from neonish.core.tape import differentiate
from neonish.core.tensor import Tensor
from neonish.ops.gradient_store import store_gradient

__all__ = [
    "backward",
    "gradients",
    "is_recording",
    "is_training",
    "pause",
    "predict_mode",
    "record",
    "train_mode",
]


def record(train_mode: bool = True) -> AbstractContextManager[None]:
    """Record the ops of a block for `backward`. Layers are in training mode by default."""
    return scoped(recording=True, training=train_mode)


def pause(train_mode: bool = False) -> AbstractContextManager[None]:
    """Stop recording for the length of a block."""
    return scoped(recording=False, training=train_mode)


def train_mode() -> AbstractContextManager[None]:
    """Put layers in training mode, whether or not ops are recorded."""
    return scoped(training=True)


def predict_mode() -> AbstractContextManager[None]:
    """Put layers in inference mode, whether or not ops are recorded."""
    return scoped(training=False)


def is_recording() -> bool:
    """True if ops are being recorded for `backward`."""
    return context.recording


def is_training() -> bool:
    """True if dropout and batch norm act as in training."""
    return context.training


def backward(head: Tensor, head_gradient: Any = None, retain_graph: bool = False) -> None:
    """Store the gradient of `head` in the `grad` of each attached tensor that it depends on.

    The head gradient is ones unless one is given. Saved activations are freed on the way, unless
    `retain_graph` asks to keep them for another call.
    """
    if not context.trace:
        head.backend.eager_audit.look_at_loss(head)
    for leaf, gradient in _differentiate(head, head_gradient, None, retain_graph).items():
        with scoped(recording=False), attributed_to(leaf.layer, "bprop"):
            store_gradient(leaf, gradient)


def gradients(
    head: Tensor,
    leaves: Iterable[Tensor],
    head_gradient: Any = None,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> list[Any]:
    """Return the gradient of `head` for each of `leaves`, or None where it has no influence.

    Those may be any tensors that `head` was computed from. With `create_graph` the gradients are
    recorded in turn, and the graph is retained: a gradient penalty needs that. Without it, a
    `backward` that comes to one of them is an error, unless it was detached.
    """
    wanted = list(leaves)
    retain = retain_graph or create_graph
    found = _differentiate(head, head_gradient, wanted, retain, create_graph)
    results = [found.get(leaf) for leaf in wanted]
    return results if create_graph else _without_history(results, head_gradient)


def _without_history(results: list[Any], head_gradient: Any) -> list[Any]:
    """Mark tensors as gradients. Each gets its own memory, since `g *= 0.5` changes it in place."""
    taken = {id(head_gradient)}
    for i, gradient in enumerate(results):
        if isinstance(gradient, Tensor):
            results[i] = ops.detach(gradient) if id(gradient) in taken else gradient.alias()
            results[i]._is_gradient = True
            taken.add(id(gradient))
    return results


def _differentiate(
    head: Tensor,
    head_gradient: Any,
    wanted: list[Tensor] | None,
    retain: bool,
    create_graph: bool = False,
) -> dict[Tensor, Any]:
    if not head.requires_grad:
        raise RuntimeError(
            "backward: this tensor was not computed inside autograd.record() from a parameter, "
            "or from any tensor on which attach_grad() was called"
        )
    with head.backend, scoped(recording=create_graph), attributed_to(None, "bprop"):
        if head_gradient is None:
            seed = ops.full(head.shape, 1, head.dtype)
        else:
            seed = ops.cast(head_gradient, head.dtype)
        if seed.shape != head.shape:
            raise ValueError(
                f"backward: the head gradient has shape {seed.shape}, the tensor {head.shape}"
            )
    replay.current().ran_backward |= not create_graph  # with `create_graph`, another follows
    return differentiate([(head, seed)], wanted, retain, create_graph)
