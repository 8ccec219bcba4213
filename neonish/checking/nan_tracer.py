"""Keep track of where each NaN or infinity comes from, while a plan runs node by node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neonish.compiler.fuse_horizontally import part_making
from neonish.compiler.plan import Plan
from neonish.core.buffer import Buffer
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layout

if TYPE_CHECKING:
    from neonish.backends.base import Backend

FINITE, INFINITE, NAN = range(3)


def severity(backend: Backend, buffer: Buffer, value: Value, layout: Layout = CONTIGUOUS) -> int:
    """`NAN` if a tensor has one, and else `INFINITE` or `FINITE`."""
    if not is_float(value.dtype):
        return FINITE
    array = backend.borrow(buffer, value, layout)
    return FINITE if np.isfinite(array).all() else NAN if np.isnan(array).any() else INFINITE


class NanSource(NamedTuple):
    """The first node that produced a non-finite value, or that `read` one from outside."""

    node: Node
    read: Buffer | None


class NanTracer:
    """Called before and after each launch. It ignores NaNs that reach no finiteness test."""

    def __init__(self, plan: Plan) -> None:
        #: The source of the value that failed the first finiteness test.
        self.culprit: NanSource | None = None
        self._plan = plan
        self._sources: dict[int, NanSource] = {}  # by the address of the value, which views share
        self._inherited: NanSource | None = None
        self._worst_input = FINITE

    def before(self, node: Node) -> None:
        given = self._severities(node.inputs)
        self._worst_input, self._inherited = max(given, default=FINITE), None
        if self._worst_input:
            read = self._plan.buffer(node.inputs[given.index(self._worst_input)])
            self._inherited = self._sources.get(read.address) or NanSource(node, read)
            if any(member.op == "all_finite" for member in node.members):
                self.culprit = self.culprit or self._inherited

    def after(self, node: Node) -> bool:
        """True if an output has a higher severity than every input."""
        made, source = self._severities(node.outputs), self._inherited or NanSource(node, None)
        for value, is_bad in zip(node.outputs, made, strict=True):
            address = self._plan.buffer(value).address
            self._sources.pop(address, None)
            if is_bad:
                producer = part_making(node, value) if source.node is node else source.node
                self._sources[address] = source._replace(node=producer)
        return max(made, default=FINITE) > self._worst_input

    def _severities(self, values: Sequence[Value]) -> list[int]:
        plan = self._plan
        return [severity(plan.backend, plan.buffer(v), v, plan.layouts[v]) for v in values]
