"""Which nodes can run a row at a time, and how each then reads its operands.

Tensors are dense, so a row is a run of `width` neighbours in memory, whatever the axes are. A
reshape changes nothing.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from neonish.core.graph import Node, Value
from neonish.core.layout import Shape
from neonish.core.op import OPS

REDUCTIONS = ("sum", "max")


class Access(NamedTuple):
    """How an operand is read while the rows go by."""

    loops: tuple[tuple[int, int], ...]  # (length, stride) over the rows, outermost first
    step: int  # along a row: 1, or 0 for one number that serves the whole row


class Rows(NamedTuple):
    """`height` rows of `width` elements. A value has a number for each element, or for each row."""

    height: int
    width: int

    @classmethod
    def of(cls, node: Node) -> Rows | None:
        """The rows that `node` turns into one number each, if it reduces trailing axes."""
        if node.op not in REDUCTIONS or not node.inputs[0].size:
            return None
        runs = _runs(node.output.shape, node.inputs[0].shape)
        is_trailing = 0 < len(runs) <= 2 and runs[-1][1] == 0
        return cls(node.output.size, runs[-1][0]) if is_trailing else None

    def is_wide(self, value: Value) -> bool:
        """True if `value` has a number for each element, rather than for each row."""
        return value.size == self.height * self.width != self.height

    def are_reduced_by(self, node: Node) -> bool:
        return node.op in REDUCTIONS and self._are_turned_into((self.height, 1), node)

    def are_added_by(self, node: Node) -> bool:
        """True if `node` sums each column. Its result is complete only after the last row."""
        is_sum = node.op == "sum" and not self.are_reduced_by(node)
        return is_sum and self._are_turned_into((1, self.width), node)

    def _are_turned_into(self, shape: Shape, node: Node) -> bool:
        return _runs(node.output.shape, node.inputs[0].shape) == _runs(shape, self)

    def own_access(self, value: Value) -> Access:
        """The access in which each row reads just its own part of `value`."""
        step = int(self.is_wide(value))
        return Access(((self.height, self.width**step),) if self.height > 1 else (), step)

    def accesses(self, node: Node) -> list[Access] | None:
        """How `node` reads each of its inputs, or None if it cannot run on these rows."""
        if node.op in REDUCTIONS:
            fits = self.are_reduced_by(node) or self.are_added_by(node)
            return [self.own_access(node.inputs[0])] if fits else None
        y = node.output
        if not self.is_wide(y) and y.size != self.height:
            return None
        if node.op == "reshape":
            return [self.own_access(y)]
        found = [access for x in node.inputs if (access := self._broadcast(x, y))]
        return found if OPS[node.op].elementwise and len(found) == len(node.inputs) else None

    def _broadcast(self, x: Value, y: Value) -> Access | None:
        *outer, (length, step) = _runs(x.shape, y.shape) or [(1, 0)]
        width = y.size // self.height
        if length % width:  # it is repeated along only a part of a row
            return None
        if length > width:
            outer.append((length // width, step * width))
        return Access(tuple(outer), step if width > 1 else 0)


def _runs(part: Shape, whole: Shape) -> list[tuple[int, int]]:
    """Loops (length, stride) over `whole` that walk `part`, which broadcasts to it.

    Neighbouring axes are merged, so loops that advance alternate with loops of stride 0.
    """
    padded = (1,) * (len(whole) - len(part)) + part
    axes = [(size == own, size) for size, own in zip(whole, padded, strict=True) if size != 1]
    runs, stride = [], 1
    for advances, run in itertools.groupby(reversed(axes), lambda axis: axis[0]):
        length = math.prod(size for _, size in run)
        runs.append((length, stride * advances))
        stride *= length if advances else 1
    return runs[::-1]
