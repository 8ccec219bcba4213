"""Read a convolution node, with whatever was fused into it, in the terms of conv.h."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neonish.core.graph import Node, Value
from neonish.ops.conv import conv_values

GRADIENTS = ("conv_input_grad", "conv_weight_grad")
CONV_OPS = ("conv1d", "conv2d", "conv_transpose2d", *GRADIENTS)
_TRANSPOSED = ("conv_transpose2d", "conv_input_grad")
MAX_TAPS = 128  # a block of filters is transposed on the stack
WIDEST_GROUP = 32  # channels; with 64, oneDNN's GEMMs measured faster
LONGEST_ROW = 1 << 15  # a weight gradient's sum is cut into parts only between rows

Pair = tuple[int, int]


@dataclass(frozen=True)
class Problem:
    """x -> y. For an input gradient, x is dy and y is dx. For a weight gradient, y is dy.

    A transposed convolution is computed as the input gradient that it is.
    A pooled image counts only the rows and columns that its windows cover.
    """

    op: str
    samples: int
    channels: int
    filters: int
    size: Pair
    out_size: Pair
    taps: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int = 1
    x_is_pooled: bool = False
    y_is_pooled: bool = False
    is_trained: bool = False  # so that the filters change at every step
    x_zeros: float = 0  # the share of x that a ReLU is expected to have made zero

    @property
    def transposed(self) -> bool:
        return self.op in _TRANSPOSED

    @property
    def is_weight_grad(self) -> bool:
        return self.op == "conv_weight_grad"


def has_own_kernel(node: Node, lanes: int) -> bool:
    """True for a convolution, or a gradient of one, that our kernels can compute."""
    if node.op not in CONV_OPS:
        return False
    x, w, _ = conv_values(node)
    if x.ndim > 4 or x.dtype != np.float32 or not x.size * w.size:
        return False
    if node.attrs["groups"] == 1:  # a long sequence would be one band, and too large for L2
        is_long = node.op == "conv_weight_grad" and x.shape[-1] > LONGEST_ROW
        return x.ndim == 4 and not is_long and math.prod(_size(w)) <= MAX_TAPS
    group = w.shape[1]
    fits_lanes = lanes % group == 0 or (group % lanes == 0 and group <= WIDEST_GROUP)
    return x.shape[1] == w.shape[0] and fits_lanes


def convolution_of(node: Node) -> Node:
    return next(member for member in node.members if member.op in CONV_OPS)


def prologue_of(node: Node) -> tuple[Node, ...]:
    """The members that make the convolution's input."""
    before = node.members[: node.members.index(convolution_of(node))]
    return tuple(member for member in before if member.op != "max_pool_grad")


def epilogue_of(node: Node) -> tuple[Node, ...]:
    """The members after the convolution, up to a pooling, which applies a lone ReLU itself."""
    after = node.members[node.members.index(convolution_of(node)) + 1 :]
    members = tuple(itertools.takewhile(lambda member: member.op != "max_pool2d", after))
    return () if members != after and [member.op for member in members] == ["relu"] else members


def read(node: Node) -> tuple[Problem, dict[str, Value], dict[str, Any]]:
    """The problem, the value behind each of conv.h's pointers, and the pooling's flags."""
    main = convolution_of(node)
    x, w, y = conv_values(main)
    if main.op in _TRANSPOSED:
        x, y = y, x
    neutral = {"stride": 1, "padding": 0, "dilation": 1}  # a sequence is an image of one row
    given: dict[str, Any] = {key: (down, *main.attrs[key])[-2:] for key, down in neutral.items()}
    given |= {"groups": main.attrs["groups"], **(node.attrs if node.body else {})}  # and any hints
    counts = x.shape[0], x.shape[1], y.shape[1]
    problem = Problem(main.op, *counts, _size(x), _size(y), _size(w), **given)
    pointers = {"x": x, "w": w} | ({"y": y} if problem.is_weight_grad else {})
    flags: dict[str, Any] = {}
    generated = {*prologue_of(node), *epilogue_of(node)}
    for member in (member for member in node.members if member not in generated):
        if member.op == "max_pool_grad" and problem.is_weight_grad:
            pointers["y"], pointers["y_index"] = member.inputs
            problem = replace(problem, out_size=_covered(y), y_is_pooled=True)
        elif member.op == "max_pool_grad":
            pointers["x"], pointers["x_index"] = member.inputs
            problem = replace(problem, size=_covered(x), x_is_pooled=True)
        elif member.op == "max_pool2d":
            flags["pool"], pointers["y"] = True, member.output
            problem = replace(problem, out_size=_covered(y), y_is_pooled=True)
            if len(main.inputs) == 3 and not epilogue_of(node):
                pointers["bias"] = main.inputs[2]
        elif member.op == "max_pool_index":
            pointers["y_index"] = member.output
        elif member.op == "relu":
            flags["relu"], pointers["y"] = True, member.output
    return problem, pointers, flags


def _size(image: Value) -> Pair:
    return math.prod(image.shape[2:-1]), image.shape[-1]


def _covered(image: Value) -> Pair:
    return image.shape[2] // 2 * 2, image.shape[3] // 2 * 2
