"""Translation validation: check that a compiled graph computes the same as the traced one.

No kernel takes part. Value numbering proves most of a compiled graph equal at little cost. What a
pass has really changed is computed both ways in float64, where rounding is too small to flip a ReLU
or change a pooling window's maximum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from neonish.backends import reference
from neonish.checking.reference_check import Mismatch, compare
from neonish.checking.rounding import adds_up
from neonish.core.dtypes import is_float
from neonish.core.graph import Graph, Node, Value
from neonish.core.op import communicates

Arrays = Mapping[Value, np.ndarray]

_NEGLIGIBLE = 1e-12  # what reordering can change of a float64 sum, relative to its largest term


def interpret(
    nodes: Sequence[Node],
    given: Arrays,
    wanted: Collection[Value],
    widen: bool = True,
    tick: Callable[[], object] = lambda: None,
) -> dict[Value, np.ndarray]:
    """Run table ops on the reference, and keep only what is `wanted` or still to be read.

    What other workers contribute cannot be recomputed here, so it must be among the `given`.
    """
    known = dict(given)
    last_read = {value: node for node in nodes for value in (*node.outputs, *node.inputs)}
    for node in nodes:
        if not communicates(node):
            results = reference.evaluate(node, [known[value] for value in node.inputs], widen)
            known.update(zip(node.outputs, results, strict=True))
        for value in (*node.inputs, *node.outputs):
            if last_read[value] is node and value not in wanted:
                known.pop(value, None)
        tick()
    return known


class WrongRewrite(NamedTuple):
    node: Node
    member: Node
    mismatch: Mismatch


class Translation:
    """Compares `compiled` with `traced`. `first_error` needs the traced values in `needed`."""

    def __init__(self, traced: Graph, compiled: Graph) -> None:
        self._numbers: dict[Hashable, Value] = {}
        #: For each value of either graph, the first value of `traced` that does or should equal it.
        self._same: dict[Value, Value] = {value: value for value in traced.inputs}
        for node in traced.nodes:
            for value, key in zip(node.outputs, self._keys(node), strict=True):
                self._same[value] = self._numbers.setdefault(key, value)
            self._pass_through(node)
        self._of_traced = dict(self._same)
        self._changed: list[tuple[Node, Node]] = []
        self._producers = {v: (n, m) for n in compiled.nodes for m in n.members for v in m.outputs}
        for node in compiled.nodes:
            for member in node.members:
                self._follow(node, member)
        ends = [*zip(compiled.outputs, traced.outputs, strict=True)]
        ends += [(compiled.updates.get(old, old), new) for old, new in traced.updates.items()]
        self._ends = [(a, b) for a, b in ends if self._same[a] is not self._of_traced[b]]
        self._fallback = compiled.nodes[-1], compiled.nodes[-1].members[-1]
        touched = [v for _, m in self._changed for v in (*m.inputs, *m.outputs)]
        touched += [value for pair in self._ends for value in pair]
        self.needed = {self._same[value] for value in touched} & self._of_traced.keys()

    def _keys(self, node: Node) -> list[Hashable]:
        attrs = repr(sorted(node.attrs.items()))
        call = node.op, attrs, tuple(self._same[value] for value in node.inputs)
        return [(call, i, value.shape) for i, value in enumerate(node.outputs)]

    def _pass_through(self, node: Node) -> bool:
        """Give the output of an op that changes nothing, in float64, the number of its input."""
        floats = all(is_float(value.dtype) for value in (*node.inputs, *node.outputs))
        if node.op in ("convert", "copy") or (node.op == "cast" and floats):
            self._same[node.output] = self._same[node.inputs[0]]
            return True
        return False

    def _follow(self, node: Node, member: Node) -> None:
        if communicates(member):
            self._same.update((v, self._of_traced.get(v, v)) for v in member.outputs)
            return
        if not self._pass_through(member):
            for value, key in zip(member.outputs, self._keys(member), strict=True):
                self._same[value] = self._numbers.get(key, value)
                if key not in self._numbers and (node, member) not in self._changed[-1:]:
                    self._changed.append((node, member))
        for value in (v for v in member.outputs if v in self._of_traced):
            if self._same[value] is not self._of_traced[value]:
                self._same[value] = self._of_traced[value]
                if (node, member) not in self._changed[-1:]:
                    self._changed.append((node, member))

    def first_error(self, exact: Arrays) -> WrongRewrite | None:
        """The first place where the graphs differ, given the `needed` values in float64."""
        known, largest = dict(exact), 1.0
        for node, member in self._changed:
            inputs = [known[self._same[value]] for value in member.inputs]
            if adds_up(member):
                largest = max(largest, math.prod(map(_largest, inputs)))
            results = reference.evaluate(member, inputs, widen=True)
            for value, result in zip(member.outputs, results, strict=True):
                if self._same[value] not in self._of_traced:
                    known[self._same[value]] = result
                elif mismatch := _difference(result, known[self._same[value]], largest):
                    return WrongRewrite(node, member, mismatch)
        for got, expected in self._ends:
            if mismatch := _difference(
                known[self._same[got]], known[self._same[expected]], largest
            ):
                return WrongRewrite(*self._producers.get(got, self._fallback), mismatch)
        return None


def _largest(x: np.ndarray) -> float:
    return float(np.abs(x).max(initial=1, where=np.isfinite(x))) if is_float(x.dtype) else 1


def _difference(got: np.ndarray, expected: np.ndarray, largest_term: float) -> Mismatch | None:
    if not got.size:
        return None
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    with np.errstate(all="ignore"):
        # A pass may move a multiplication past a selection, which changes only where a NaN goes.
        if not np.isfinite(got.sum()) and not np.isfinite(expected.sum()):
            return None
        return compare(got, expected, np.full(got.shape, _NEGLIGIBLE * largest_term), summed=True)
