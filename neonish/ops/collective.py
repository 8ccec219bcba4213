"""Ops in which all workers take part. Each rank must call them in the same order.

Their attribute `via` is "mpi" or "nccl".
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from neonish.core.dispatch import apply, apply_many
from neonish.core.graph import Value
from neonish.core.layout import Shape
from neonish.core.op import define
from neonish.core.tensor import Tensor
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.backends.base import Backend


def _infer_start(*parts: Value, via: str, background: bool) -> Value:
    if any(part.dtype != parts[0].dtype for part in parts):
        raise ValueError(f"a bucket holds one type, not {', '.join(map(str, parts))}")
    return Value((sum(part.size for part in parts),), parts[0].dtype)


def _infer_finish(bucket: Value, shapes: tuple[Shape, ...], **attrs: Any) -> tuple[Value, ...]:
    return tuple(Value(shape, bucket.dtype) for shape in shapes)


# (*parts) -> a bucket that will hold their sums over the ranks, end to end. With `background`,
# other nodes run meanwhile. Nothing may read the bucket before its `all_reduce_finish`.
define("all_reduce_start", _infer_start, communicates=True, rounding="general")
# (bucket) -> the sums, of `shapes`. A single part is summed in place and not copied out: then this
# returns an empty tensor, and later nodes read the bucket itself.
define("all_reduce_finish", _infer_finish, communicates=True, rounding="general")
define(
    "all_gather",
    lambda x, size, via: Value((size, *x.shape), x.dtype),
    lambda saved, dy: [apply("reduce_scatter", dy, **saved.attrs)],
    communicates=True,
    rounding="general",
)
define(
    "reduce_scatter",
    lambda x, size, via: Value(x.shape[1:], x.dtype),
    lambda saved, dy: [apply("all_gather", dy, **saved.attrs)],
    communicates=True,
    rounding="general",
)

_chosen_route: ContextVar[str | None] = ContextVar("route", default=None)


@contextmanager
def routed(via: str | None) -> Iterator[None]:
    """Send the collectives of a block by `via`, or with None by their backend's own route."""
    token = _chosen_route.set(via)
    try:
        yield
    finally:
        _chosen_route.reset(token)


def route(backend: Backend) -> str:
    return _chosen_route.get() or backend.collective_route()


def start_all_reduce(parts: Sequence[Tensor], background: bool = True) -> Tensor:
    return apply("all_reduce_start", *parts, via=route(parts[0].backend), background=background)


def finish_all_reduce(
    bucket: Tensor, parts: Sequence[Tensor], background: bool = True
) -> list[Tensor]:
    attrs = {"via": route(bucket.backend), "background": background}
    if len(parts) == 1:
        apply("all_reduce_finish", bucket, shapes=((0,),), **attrs)
        return [bucket.reshape(parts[0].shape)]
    shapes = tuple(part.shape for part in parts)
    return list(apply_many("all_reduce_finish", bucket, shapes=shapes, **attrs))


def all_reduce(*parts: Tensor) -> list[Tensor]:
    """The sum over the ranks of each tensor, in one message. No gradient flows through it."""
    return finish_all_reduce(start_all_reduce(parts, background=False), parts, background=False)


def all_gather(x: Tensor) -> Tensor:
    """The `x` of all ranks, stacked."""
    return apply("all_gather", x, size=world().size, via=route(x.backend))


def reduce_scatter(x: Tensor) -> Tensor:
    """The sum over all ranks of their `x[r]`, where r is this rank."""
    assert len(x) == world().size
    return apply("reduce_scatter", x, size=world().size, via=route(x.backend))
