"""Judge what a kernel computed, against a float64 recomputation from the same inputs.

Each output of a fused node is recomputed from the node's inputs and from its other outputs, so the
first that is wrong points at a few of its members. An output must have its NaNs and infinities in
the right places, and stay within two bounds: one for each element, and one for the L2 norm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neonish.backends import reference
from neonish.backends.reference.kernels.windows import Windows
from neonish.checking import rounding
from neonish.checking.regions import Region, crop, needed_for, shape_of, whole
from neonish.checking.rounding import REACH, UNIT, Application, Arithmetic, Array, Slack
from neonish.core.graph import Node, Value
from neonish.core.op import OPS, count_flops
from neonish.ops.operands import is_float

#: The relative L2 error that any sum may have. Only cancellation raises a bound above this.
RELATIVE_BOUND = 1e-5
_BLOCK_ELEMENTS = 2**15
_FLOPS_PER_ELEMENT = 100  # BLAS does about so many while NumPy handles one element

Reader = Callable[[Value, Region], Array]


@dataclass(frozen=True)
class Mismatch:
    """How a tensor differs from what it should be, and its worst element."""

    index: tuple[int, ...]
    got: float
    expected: float
    bound: float  # for the difference of those two
    wrong: int  # the number of elements that are beyond their bounds
    size: int
    error: float  # relative L2, over the finite elements
    error_bound: float


class Verdict(NamedTuple):
    mismatch: Mismatch
    members: tuple[Node, ...]  # those that lead to the wrong output, which the last one makes


class Referee:
    """Recomputes a node. `read` gives parts of its inputs, and of the outputs that it produced."""

    def __init__(self, node: Node, read: Reader, arithmetic: Arithmetic) -> None:
        self.node, self.read, self.arithmetic = node, read, arithmetic
        self._makers = {value: member for member in node.members for value in member.outputs}

    def judge(self, regions: Mapping[Value, Region] | None = None) -> Verdict | None:
        """The first wrong output, looking at all of each, or just at `regions`."""
        with np.errstate(all="ignore"):
            for member in self.node.members:
                stage = None
                for output in (v for v in member.outputs if v in self.node.outputs and v.size):
                    if not regions and self._passes_in_blocks(member, output):
                        continue
                    stage = stage or _Stage(self, member)
                    if mismatch := stage.judge(output, (regions or {}).get(output, whole(output))):
                        return Verdict(mismatch, stage.members())
        return None

    def _passes_in_blocks(self, member: Node, output: Value) -> bool:
        """Judge a large, cheap output a few rows at a time, which then stay in the cache."""
        if output.size <= 2 * _BLOCK_ELEMENTS:
            return False
        stage, (rows, *others) = _Stage(self, member), whole(output)
        count = max(_BLOCK_ELEMENTS * len(rows) // output.size, 1)
        blocks = [(rows[start : start + count], *others) for start in rows[::count]]
        work_in_blocks = len(blocks) * stage.work(output, blocks[0])
        repeats_work = work_in_blocks > 2 * stage.work(output, whole(output))
        if repeats_work or any(map(count_flops, stage.members())):
            return False
        return not any(_Stage(self, member).judge(output, block) for block in blocks)

    def sample_shape(self, output: Value, most_work: float) -> tuple[int, ...]:
        """The shape of a part of `output` that takes about `most_work` elements to recompute."""
        stage = _Stage(self, self._makers[output])
        sizes, work = list(output.shape), stage.work(output, whole(output))
        while work > most_work:
            for axis in range(min(2, len(sizes))):  # rows go first: channels differ more
                fewer = [-(-size // 2) if i == axis else size for i, size in enumerate(sizes)]
                if (less := stage.work(output, tuple(map(range, fewer)))) < 0.85 * work:
                    sizes, work = fewer, less
                    break
            else:
                break
        return tuple(sizes)


class _Computed:
    """One member's exact outputs over some regions. Their slack is worked out only on demand."""

    def __init__(self, op: Application, needs: list[Region], gives: list[Region]) -> None:
        self.op, self.needs, self.gives = op, needs, gives
        self.outputs = op.compute()
        self.slacks: list[Slack] | None = None


class _Stage:
    """The members of a node that lead to `last`, back to values that can be read."""

    def __init__(self, referee: Referee, last: Node) -> None:
        self.referee, self.last = referee, last
        shown = set(referee.node.outputs) - set(last.outputs)
        self._makers = {v: member for v, member in referee._makers.items() if v not in shown}
        self._computed: dict[tuple[Node, tuple[Region, ...]], _Computed] = {}

    def members(self) -> tuple[Node, ...]:
        needed = {self.last}
        for member in reversed(self.referee.node.members):
            if member in needed:
                needed.update(self._makers[v] for v in member.inputs if v in self._makers)
        return tuple(member for member in self.referee.node.members if member in needed)

    def work(self, output: Value, region: Region) -> float:
        """Roughly how many elements pass through NumPy for `region`."""
        total, waiting, seen = 0.0, [(output, region)], set()
        while waiting:
            value, region = part = waiting.pop()
            if part in seen:
                continue
            seen.add(part)
            total += math.prod(shape_of(region))
            if member := self._makers.get(value):
                needs, gives = needed_for(member, value, region)
                waiting += zip(member.inputs, needs, strict=True)
                made = math.prod(shape_of(gives[0]))
                flops = count_flops(member) * made / max(member.output.size, 1)
                total += made + flops / _FLOPS_PER_ELEMENT
                if member.op == "conv_weight_grad":  # the windows of x are laid out as columns
                    total += math.prod(shape_of(needs[0])) * math.prod(value.shape[2:]) / 2
        return total

    def _compute(self, value: Value, region: Region) -> tuple[_Computed, int]:
        member = self._makers[value]
        needs, gives = needed_for(member, value, region)
        if (key := (member, tuple(gives))) not in self._computed:
            attrs = dict(member.attrs)
            if "shape" in attrs and gives[0] != whole(member.output):
                attrs["shape"] = shape_of(gives[0])
            # The gate looks at all gradients at once, and would only waste memory on wider ones.
            is_gate = member.op == "all_finite" and not self.referee.node.body
            inputs = list(map(self.referee.read if is_gate else self.exact, member.inputs, needs))
            self._computed[key] = _Computed(Application(member, attrs, inputs), needs, gives)
        return self._computed[key], member.outputs.index(value)

    def exact(self, value: Value, region: Region) -> Array:
        if value not in self._makers:
            array = self.referee.read(value, region)
            return array.astype(np.float64, order="C") if is_float(value.dtype) else array
        computed, i = self._compute(value, region)
        return crop(computed.outputs[i], region, computed.gives[i])

    def slack(self, value: Value, region: Region) -> Slack:
        if value not in self._makers:
            if value not in self.referee.node.outputs:
                return None
            # The kernel may have gone on with this output as it was before it was stored.
            return rounding.storage_slack(self.exact(value, region), value.dtype)
        computed, i = self._compute(value, region)
        if computed.slacks is None:
            inherited = list(map(self.slack, computed.op.node.inputs, computed.needs))
            computed.slacks = rounding.slack_of(
                computed.op, computed.outputs, inherited, self.referee.arithmetic
            )
        slack = computed.slacks[i]
        return None if slack is None else crop(slack, region, computed.gives[i])

    def judge(self, output: Value, region: Region) -> Mismatch | None:
        got, exact = self.referee.read(output, region), self.exact(output, region)
        if not is_float(output.dtype):
            wrong = np.asarray(got != exact)
            if wrong.any() and self.referee.node.body:
                wrong = wrong & ~self._could_go_either_way(output, region, got)
            return _discrete_mismatch(got, exact, wrong) if wrong.any() else None

        summed = any(map(rounding.adds_up, self.members()))
        if _needs_no_slack(got, exact, summed):
            return None
        got = got.astype(np.float64, order="C")
        slack = self.slack(output, region)
        if not np.isfinite(got + exact).all() and region == whole(output):
            # What overflows in the reference too, at the node's own precision, is no fault.
            theirs = self._in_own_precision(output)
            alike = (got == theirs) | (np.isnan(got) & np.isnan(theirs))
            exact = np.where(alike & ~np.isfinite(got + exact), got, exact)
        return compare(got, exact, slack, summed)

    def _in_own_precision(self, output: Value) -> Array:
        members = self.members()
        read = {v for member in members for v in member.inputs if v not in self._makers}
        known = {value: self.referee.read(value, whole(value)) for value in read}
        return reference.interpret(members, known)[output].astype(np.float64)

    def _could_go_either_way(self, output: Value, region: Region, got: Array) -> Array:
        if self.last.op != "max_pool_index":
            slack = self.slack(output, region)
            return np.asarray(False if slack is None else slack != 0)
        # An index is as good as the value that it picks.
        computed, _ = self._compute(output, region)
        (x,), attrs = computed.op.inputs, computed.op.attrs
        window = attrs["kernel_size"], attrs["stride"], attrs["padding"], attrs["dilation"]
        windows = Windows(x.shape[2:], output.shape[2:], *window)
        cells = windows.gather(x, -np.inf)
        slack = self.slack(self.last.inputs[0], computed.needs[0])
        valid = (got >= 0) & (got < cells.shape[2])
        picked = np.take_along_axis(cells, np.where(valid, got, 0)[:, :, None].astype(int), 2)
        margin = 0 if slack is None else 2 * REACH * windows.gather(slack).max(2)
        best = cells.max(2)
        return valid & (
            (picked[:, :, 0] >= best - margin) | np.isnan(picked[:, :, 0]) | np.isnan(margin)
        )


def compare(got: Array, exact: Array, slack: Slack, summed: bool) -> Mismatch | None:
    """Hold float64 arrays against each other. `summed` allows for the order of a long sum."""
    difference, size = np.asarray(np.abs(got - exact)), np.abs(exact)
    misplaced = np.zeros((), bool)
    if not np.isfinite(difference.sum() + (0 if slack is None else slack.sum())):
        unknown = np.zeros((), bool) if slack is None else np.isnan(slack)
        swallowed = ~np.isfinite(exact) & (np.isfinite(got) | (got == -exact))
        misplaced = swallowed | (np.isfinite(exact) & ~np.isfinite(got) & ~unknown)
        judged = np.isfinite(difference) & ~unknown
        difference, size = np.where(judged, difference, 0), np.where(judged, size, 0)
        slack = None if slack is None else np.where(judged, slack, 0)

    norm = _norm(size)
    factor, floor, norm_bound = _least_bounds(norm, size.size, summed)
    bounds = factor * size + floor
    if slack is not None:
        bounds = bounds + REACH * slack
        # The second term is for norms that a few elements make up, where errors do not average.
        norm_bound = max(norm_bound, _norm(slack) + 4 * float(slack.max()))
    beyond = (difference > bounds) | misplaced
    error = _norm(difference)
    if error <= norm_bound and not beyond.any():
        return None
    excess = np.where(misplaced, np.inf, np.where(beyond == beyond.any(), difference, -1))
    worst = np.unravel_index(excess.argmax(), got.shape)
    return Mismatch(
        tuple(map(int, worst)),
        float(got[worst]),
        float(exact[worst]),
        float(np.asarray(bounds)[worst]),
        int(beyond.sum()),
        got.size,
        error / norm if norm else math.inf if error else 0.0,
        norm_bound / norm if norm else 0.0,
    )


def _least_bounds(norm: float, count: int, summed: bool) -> tuple[float, float, float]:
    """(a, b, c): any element may be off by a * its size + b, and the whole by c in L2."""
    relative = RELATIVE_BOUND if summed else 2 * UNIT
    return 2 * relative, summed * relative * norm / math.sqrt(count), relative * norm


def _needs_no_slack(got: Array, exact: Array, summed: bool) -> bool:
    """The usual case of `compare`, without its large temporaries."""
    got, exact = got.ravel(), exact.ravel()
    factor, floor, norm_bound = _least_bounds(_norm(exact), exact.size, summed)
    squares = 0.0
    for start in range(0, exact.size, _BLOCK_ELEMENTS):
        block = slice(start, start + _BLOCK_ELEMENTS)
        difference = np.abs(got[block].astype(np.float64) - exact[block])
        if not (difference <= factor * np.abs(exact[block]) + floor).all():
            return False
        squares += _norm(difference) ** 2
    return math.sqrt(squares) <= norm_bound < math.inf


def _norm(array: Array) -> float:
    flat = np.ravel(array, "K")
    return math.sqrt(np.einsum("i,i->", flat, flat))  # not BLAS, whose threads would wake up


def _discrete_mismatch(got: Array, exact: Array, wrong: Array) -> Mismatch:
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    index = tuple(map(int, first))
    return Mismatch(
        index, got[first].item(), exact[first].item(), 0, int(wrong.sum()), got.size, 0, 0
    )


def principal(members: tuple[Node, ...]) -> Node:
    """The member that does most of the work of a stage."""

    def weight(member: Node) -> tuple[int, bool, bool]:
        computes = member.op not in ("where", "full", "copy", "cast")
        return count_flops(member), not OPS[member.op].elementwise, computes

    return max(reversed(members), key=weight)
