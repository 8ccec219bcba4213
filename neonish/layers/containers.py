"""Layers made of layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from neonish import autograd, ops
from neonish.core.revision import Revised
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer
from neonish.layers.members import flattened
from neonish.transforms.targets import scale_gradient


def _revising(change: Any) -> Callable[..., Any]:
    def method(self: _LayerList, *args: Any, **options: Any) -> Any:
        self.revise()
        return change(self, *args, **options)

    return method


class _LayerList(list[Any], Revised):
    """A container's layers. It reports its changes, so a trace needs no guard for it."""

    append, extend, insert = map(_revising, (list.append, list.extend, list.insert))
    pop, remove, clear, reverse = map(_revising, (list.pop, list.remove, list.clear, list.reverse))
    __setitem__, __delitem__ = map(_revising, (list.__setitem__, list.__delitem__))
    __iadd__, __imul__, sort = map(_revising, (list.__iadd__, list.__imul__, list.sort))


class Sequential(Layer):
    """Layers, one after the other. `layers` is their flat list, however they were nested."""

    def __init__(self, layers: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.layers: list[Layer] = _LayerList(flattened(layers))
        for layer in self.layers:
            if not isinstance(layer, Layer):
                raise TypeError(f"{layer!r} is not a layer; a transform goes into Activation(...)")

    def forward(self, x: Any, after: Callable[[Layer, Any], Any] | None = None) -> Any:
        """`after(layer, output)`, if given, returns what the next layer gets."""
        for layer in self.layers:
            x = after(layer, layer(x)) if after else layer(x)
        return x


def as_branch(layers: Any) -> Sequential:
    return layers if isinstance(layers, Sequential) else Sequential(layers)


class Branched(Layer):
    """A container whose `layers` are branches: each a layer, a list or a `Sequential`."""

    def __init__(
        self, layers: Sequence[Any], name: str | None, alphas: Sequence[float] | None = None
    ) -> None:
        who = type(self).__name__
        if not isinstance(layers, Sequence) or not layers:
            raise ValueError(f"{who} takes a list of branches, not {layers!r}")
        if alphas is not None and (isinstance(alphas, Mapping) or len(alphas) != len(layers)):
            raise ValueError(f"{who}: {len(layers)} branches need as many alphas, not {alphas}")
        super().__init__(name)
        self.layers: list[Sequential] = _LayerList(map(as_branch, layers))
        self.alphas = [1.0] * len(layers) if alphas is None else list(alphas)

    def mismatch(self, outputs: Sequence[Tensor], verb: str) -> ValueError:
        shapes = " and ".join(str(y.shape[1:]) for y in outputs)
        return ValueError(f"layer '{self.label}': branches of the shapes {shapes} cannot be {verb}")


class SkipNode(Layer):
    """The identity: the short branch of a residual block."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class MergeSum(Branched):
    """Gives each branch (a layer or a list of them) the same input, and adds their outputs."""

    def __init__(self, layers: Sequence[Any], name: str | None = None) -> None:
        super().__init__(layers, name)

    def forward(self, x: Tensor) -> Tensor:
        first, *others = outputs = [branch(x) for branch in self.layers]
        if any(y.shape != first.shape for y in others):
            raise self.mismatch(outputs, "added")
        return sum(others, first)


class MergeBroadcast(Branched):
    """Gives each branch the same input, and joins their outputs in order.

    `merge` is "depth" (along the channels, or a sequence's features), "stack" (flattened) or
    "recurrent" (along time). `alphas` scale the gradient that each branch hands back.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        merge: str,
        alphas: Sequence[float] | None = None,
        name: str | None = None,
    ) -> None:
        if merge not in ("depth", "stack", "recurrent"):
            raise ValueError(f"merge is 'depth', 'stack' or 'recurrent', not {merge!r}")
        super().__init__(layers, name, alphas)
        self.merge = merge

    def forward(self, x: Any) -> Tensor:
        shares = zip(self.layers, self.alphas, strict=True)
        return self.join([branch(scale_gradient(x, alpha)) for branch, alpha in shares])

    def join(self, outputs: list[Tensor]) -> Tensor:
        if self.merge == "stack":  # neon's order for a sequence is feature by feature
            parts = [y.transpose(0, 2, 1) if y.ndim == 3 else y for y in outputs]
            return ops.concatenate([ops.flatten(y) for y in parts], axis=1)
        if self.merge == "recurrent":
            parts = [y if y.ndim == 3 else y.reshape(len(y), 1, -1) for y in outputs]
            if len({y.shape[2] for y in parts}) > 1:
                raise self.mismatch(outputs, "joined in time")
            return reduce(_followed_by, parts)
        axis = 2 if outputs[0].ndim == 3 else 1
        if len({(y.shape[:axis], y.shape[axis + 1 :], y.ndim) for y in outputs}) > 1:
            raise self.mismatch(outputs, "joined in depth")
        joined = ops.concatenate(outputs, axis)
        joined.lengths = next((y.lengths for y in outputs if y.lengths is not None), None)
        return joined


def _followed_by(a: Tensor, b: Tensor) -> Tensor:
    """Each row's real steps of `a`, and then those of `b`."""
    joined = ops.concatenate([a, b], axis=1)
    rows, steps, features = joined.shape
    if a.lengths is not None:  # close the gap that its padding leaves
        t, lengths = np.arange(steps), a.lengths.reshape(-1, 1)
        source = ops.where(lengths > t, t, ops.minimum(a.shape[1] + t - lengths, steps - 1))
        joined = joined.reshape(-1, features).take(source + np.arange(rows)[:, None] * steps, 0)
    if a.lengths is not None or b.lengths is not None:
        joined.lengths = ops.add(*(x.shape[1] if x.lengths is None else x.lengths for x in (a, b)))
    return joined


class MergeMultistream(MergeBroadcast):
    """Gives branch i input i of a list, and joins their outputs as `MergeBroadcast` does."""

    def __init__(self, layers: Sequence[Any], merge: str, name: str | None = None) -> None:
        super().__init__(layers, merge, name=name)

    def forward(self, x: Any) -> Tensor:
        count = len(x) if isinstance(x, (list, tuple)) else 1
        if count != len(self.layers) or isinstance(x, Tensor):
            raise ValueError(
                f"layer '{self.label}': {len(self.layers)} branches need a list of as many inputs, "
                f"not {count}"
            )
        return self.join([branch(part) for branch, part in zip(self.layers, x, strict=True)])


class BranchNode(Layer):
    """Marks where a branch of a `Tree` leaves. Within a tree, nodes of one name are one node."""

    def forward(self, x: Any) -> Any:
        return x

    @property
    def key(self) -> Hashable:
        return self.name or self


class Tree(Branched):
    """A trunk, and branches that each begin with one of its `BranchNode`s. It outputs a list.

    `alphas[i]` scales the gradient that branch i passes into a node, but not that of its weights.
    """

    def __init__(
        self, layers: Sequence[Any], name: str | None = None, alphas: Sequence[float] | None = None
    ) -> None:
        super().__init__(layers, name, alphas)
        known: set[Hashable] = set()
        for i, branch in enumerate(self.layers):
            if not branch.layers:
                raise ValueError(f"Tree: branch {i} is empty")
            first = branch.layers[0]
            if i and not (isinstance(first, BranchNode) and first.key in known):
                raise ValueError(f"Tree: branch {i} must begin with a BranchNode of an earlier one")
            known |= {layer.key for layer in branch.layers if isinstance(layer, BranchNode)}

    def forward(self, x: Any) -> Any:
        at_node: dict[Hashable, Tensor] = {}

        def after(alpha: float, layer: Layer, y: Tensor) -> Tensor:
            if not isinstance(layer, BranchNode):
                return y
            at_node.setdefault(layer.key, y)
            return scale_gradient(y, alpha)

        outputs: list[Any] = []
        for branch, alpha in zip(self.layers, self.alphas, strict=True):
            first: Any = branch.layers[0]
            outputs.append(branch(at_node[first.key] if outputs else x, partial(after, alpha)))
        return outputs


class SingleOutputTree(Tree):
    """A `Tree` whose branches only help in training: inference gives the trunk's output alone."""

    def forward(self, x: Any) -> Any:
        outputs = super().forward(x)
        return outputs if autograd.is_training() else outputs[0]
