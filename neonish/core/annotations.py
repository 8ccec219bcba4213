"""Annotations: metadata that is propagated with a tensor's value.

- `lengths`: for a padded batch (N, T, ...), the number of valid time steps in each row.
- `logits`: a softmax or sigmoid keeps its input, so that a cross-entropy can use the stable form.
- `labels`: a one-hot tensor keeps its class indices.

`propagate` copies them from an op's inputs to its result. `pack` and `unpack` pass them into and
out of a plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import neonish
from neonish.core.graph import Node
from neonish.core.op import OPS
from neonish.core.tensor import Tensor

PIXELWISE_SOFTMAX = "pixelwise softmax"  # in `logits`: a softmax over the channel axis


def propagate(node: Node, inputs: Sequence[Tensor], y: Tensor) -> None:
    """Annotate `y`, the first result of `node`."""
    for x in inputs:
        if x.lengths is not None:
            inherit_lengths(y, *(inputs[i] for i in OPS[node.op].keeps_steps(node)))
            break
    if node.op == "sigmoid" or (node.op == "softmax" and node.attrs["axis"] == y.ndim - 1):
        y.logits = node.op, inputs[0]
    elif node.op == "softmax" and node.attrs["axis"] == 1 and y.ndim > 3:
        y.logits = PIXELWISE_SOFTMAX, inputs[0]


def inherit_lengths(y: Tensor, *sources: Tensor) -> Tensor:
    """Give `y`, unless it has its own, the lengths of the `sources` with its batch and time axes.

    A time step is valid if it is valid in all sources. Returns `y`.
    """
    aligned = (x.lengths for x in sources if x.shape[:2] == y.shape[:2])
    found = {id(lengths): lengths for lengths in aligned if lengths is not None}
    if found and y.lengths is None:
        y.lengths = reduce(neonish.ops.minimum, found.values())
    return y


class _Packed(NamedTuple):
    tensor: Any
    logits: Any
    labels: Any
    lengths: Any


def pack(leaf: Any) -> Any:
    """An annotated tensor as a tuple, in which `tree.flatten` finds its annotations too."""
    if not isinstance(leaf, Tensor):
        return leaf
    logits, labels, lengths = leaf.logits, leaf.labels, leaf.lengths
    is_bare = logits is None and labels is None and lengths is None
    return leaf if is_bare else _Packed(leaf, logits, labels, lengths)


def unpack(packed: Any) -> Any:
    """The inverse of `pack`."""
    if not isinstance(packed, _Packed):
        return packed
    tensor = packed.tensor
    tensor.logits, tensor.labels, tensor.lengths = packed[1:]
    return tensor
