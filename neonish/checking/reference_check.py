"""The reference check: compare a kernel's outputs with a float64 recomputation from its inputs.

Each output of a fused node is recomputed from the node's inputs and from its other outputs, so the
first that is wrong points at a few of its members. An output must have its NaNs and infinities in
the right places, and stay within two bounds: one for each element, and one for the L2 norm.

All of that is done a block at a time, so that a large tensor needs no large float64 copies.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from neonish.backends.reference.kernels.windows import Windows
from neonish.checking import recomputation, rounding
from neonish.checking.parts import Launch
from neonish.checking.recomputation import Stage
from neonish.checking.regions import Reader, Region, blocks_of, crop, shape_of, shrink, whole
from neonish.checking.rounding import REACH, UNIT, Arithmetic, Array, Slack
from neonish.compiler.fuse_horizontally import part_making
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape
from neonish.core.op import OPS, count_flops

#: The relative L2 error that any sum may have. Only cancellation raises a bound above this.
RELATIVE_BOUND = 1e-5
_CACHED_ELEMENTS = 2**15

#: For an output's position and the shape of a region of it: how much is recomputed at a time.
BlockShapes = dict[tuple[int, Shape], Shape]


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


class _Tally(NamedTuple):
    """The comparison of one block. `error`, `exact` and `bound` are L2 norms."""

    size: int
    error: float = 0
    exact: float = 0
    bound: float = 0
    worst: Mismatch | None = None  # of this block; None if it passes with no slack at all
    excess: float = 0  # how far off that element is


class ReferenceCheck:
    """Recomputes a node. `read` gives parts of its inputs, and of the outputs that it produced."""

    def __init__(self, node: Node, read: Reader, arithmetic: Arithmetic) -> None:
        self.node, self.read, self.arithmetic = node, read, arithmetic
        self._launch = Launch(read, arithmetic.tile, {})

    def _stage(self, last: Node) -> Stage:
        return Stage(part_making(self.node, last.output), last, self._launch, self.arithmetic)

    def sample_shape(self, output: Value, most_work: float) -> Shape:
        """The shape of a region of `output` that takes about `most_work` elements to recompute."""
        stage = self._stage(next(m for m in self.node.members if output in m.outputs))
        return shrink(output.shape, partial(stage.work, output), most_work)

    def judge(
        self, regions: Mapping[Value, Region] | None = None, blocks: BlockShapes | None = None
    ) -> Verdict | None:
        """The first wrong output, looking at all of each, or just at `regions`.

        `blocks` is filled in, and saves that work for further nodes of the same signature.
        """
        blocks = {} if blocks is None else blocks
        with np.errstate(all="ignore"):
            for member in self.node.members:
                if outputs := [v for v in member.outputs if v in self.node.outputs and v.size]:
                    stage = self._stage(member)
                for output in outputs:
                    region = (regions or {}).get(output, whole(output))
                    if (key := (self.node.outputs.index(output), shape_of(region))) not in blocks:
                        memory = partial(stage.memory, output)
                        blocks[key] = shrink(key[1], memory, recomputation.BLOCK_ELEMENTS)
                    if mismatch := self._mismatch(stage, output, region, blocks[key]):
                        return Verdict(mismatch, stage.members())
        return None

    def _mismatch(
        self, stage: Stage, output: Value, region: Region, block_shape: Shape
    ) -> Mismatch | None:
        summed = any(map(rounding.adds_up, stage.members()))
        if block_shape == shape_of(region):
            tally = self._tally(stage, output, region, summed, None)
            return _combined([tally]) if tally.worst else None
        blocks = list(blocks_of(region, block_shape))
        # The typical size of the exact values is not known yet, so use the kernel's. If the two
        # differ, the L2 bound catches that.
        typical = _typical_size(self.read(output, block) for block in blocks) if summed else 0
        return _combined(
            self._tally(stage.afresh(), output, block, summed, typical) for block in blocks
        )

    def _tally(
        self, stage: Stage, output: Value, block: Region, summed: bool, typical: float | None
    ) -> _Tally:
        got, exact = self.read(output, block), stage.exact(output, block)
        if is_float(output.dtype):
            if tally := _without_slack(got, exact, summed, typical):
                return tally
            got, slack = got.astype(np.float64, order="C"), stage.slack(output, block)
            if not np.isfinite(got + exact).all():
                # An overflow is no fault if the reference overflows too at the node's own
                # precision.
                theirs = stage.afresh(widen=False).exact(output, block).astype(np.float64)
                alike = (got == theirs) | (np.isnan(got) & np.isnan(theirs))
                exact = np.where(alike & ~np.isfinite(got + exact), got, exact)
            tally = _with_slack(got, exact, slack, summed, typical)
        else:
            wrong = np.asarray(got != exact)
            if wrong.any():
                wrong = wrong & ~_is_within_rounding(stage, output, block, got)
            tally = _discrete(got, exact, wrong)
        if tally.worst is None:
            return tally
        index = tuple(span[i] for span, i in zip(block, tally.worst.index, strict=True))
        return tally._replace(worst=replace(tally.worst, index=index))


def _is_within_rounding(stage: Stage, output: Value, region: Region, got: Array) -> Array:
    if stage.last.op != "max_pool_index":
        slack = stage.slack(output, region)
        return np.asarray(False if slack is None else slack != 0)
    # Accept an index if the value that it picks is within rounding of the maximum.
    computed, attrs = stage.computed(output, region), stage.last.attrs
    (source,), (patch,), (given,) = stage.last.inputs, computed.part.needs, computed.part.gives
    x, slack = stage.exact(source, patch), stage.slack(source, patch)
    if slack is None:
        return np.asarray(False)
    window = attrs["kernel_size"], attrs["stride"], attrs["padding"], attrs["dilation"]
    windows = Windows(x.shape[2:], shape_of(given[2:]), *window)
    cells = crop(np.moveaxis(windows.gather(x, -np.inf), 2, -1), region, given)
    valid = (got >= 0) & (got < cells.shape[-1])
    picked = np.take_along_axis(cells, np.where(valid, got, 0)[..., None].astype(int), -1)[..., 0]
    margin = 2 * REACH * crop(windows.gather(slack).max(2), region, given)
    return valid & ((picked >= cells.max(-1) - margin) | np.isnan(picked) | np.isnan(margin))


def compare(got: Array, exact: Array, slack: Slack, summed: bool) -> Mismatch | None:
    """Compare float64 arrays. `summed` allows for the order in which a long sum is added."""
    return _combined([_with_slack(got, exact, slack, summed, None)])


def _combined(blocks: Iterable[_Tally]) -> Mismatch | None:
    tallies = list(blocks)
    sizes, *norms, _, _ = zip(*tallies, strict=True)
    error, norm, bound = (math.hypot(*column) for column in norms)
    suspects = [(bool(t.worst.wrong), t.excess, t.worst) for t in tallies if t.worst]
    wrong = sum(worst.wrong for _, _, worst in suspects)
    if not suspects or (error <= bound and not wrong):
        return None
    return replace(
        max(suspects, key=lambda suspect: suspect[:2])[2],
        wrong=wrong,
        size=sum(sizes),
        error=error / norm if norm else math.inf if error else 0.0,
        error_bound=bound / norm if norm else 0.0,
    )


def _with_slack(
    got: Array, exact: Array, slack: Slack, summed: bool, typical: float | None
) -> _Tally:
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
    factor, floor, norm_bound = _least_bounds(norm, size.size, summed, typical)
    bounds = factor * size + floor
    if slack is not None:
        bounds = bounds + REACH * slack
        # The second term is for norms that a few elements make up, where errors do not average.
        norm_bound = max(norm_bound, _norm(slack) + 4 * float(slack.max()))
    beyond = (difference > bounds) | misplaced
    excess = np.where(misplaced, np.inf, np.where(beyond == beyond.any(), difference, -1))
    at = tuple(map(int, np.unravel_index(excess.argmax(), got.shape)))
    numbers = float(got[at]), float(exact[at]), float(np.asarray(bounds)[at])
    worst = Mismatch(at, *numbers, int(beyond.sum()), got.size, 0, 0)
    return _Tally(got.size, _norm(difference), norm, norm_bound, worst, float(excess[at]))


def _least_bounds(
    norm: float, count: int, summed: bool, typical: float | None
) -> tuple[float, float, float]:
    """(a, b, c): any element may be off by a * its size + b, and all of them by c in L2."""
    relative = RELATIVE_BOUND if summed else 2 * UNIT
    typical = norm / math.sqrt(count) if typical is None else typical
    return 2 * relative, summed * relative * typical, relative * norm


def _without_slack(got: Array, exact: Array, summed: bool, typical: float | None) -> _Tally | None:
    """Fast path: check against the least bounds, with small temporaries. None if that fails."""
    got, exact = got.ravel(), exact.ravel()
    norm, squares = _norm(exact), 0.0
    factor, floor, norm_bound = _least_bounds(norm, exact.size, summed, typical)
    for start in range(0, exact.size, _CACHED_ELEMENTS):
        run = slice(start, start + _CACHED_ELEMENTS)
        difference = np.abs(got[run].astype(np.float64) - exact[run])
        if not (difference <= factor * np.abs(exact[run]) + floor).all():
            return None
        squares += _norm(difference) ** 2
    error = math.sqrt(squares)
    return _Tally(exact.size, error, norm, norm_bound) if error <= norm_bound < math.inf else None


def _discrete(got: Array, exact: Array, wrong: Array) -> _Tally:
    if not wrong.any():
        return _Tally(got.size)
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    first = Mismatch(at, got[at].item(), exact[at].item(), 0, int(wrong.sum()), got.size, 0, 0)
    return _Tally(got.size, worst=first)


def _typical_size(blocks: Iterable[Array]) -> float:
    """The root mean square, counting non-finite values as zero."""
    norms, count = [], 0
    for block in blocks:
        norms.append(_norm(np.nan_to_num(block.astype(np.float64), False, 0, 0, 0)))
        count += block.size
    return math.hypot(*norms) / math.sqrt(count)


def _norm(array: Array) -> float:
    flat = np.ravel(array, "K")
    return math.sqrt(np.einsum("i,i->", flat, flat))  # not BLAS, whose threads would wake up


def principal(members: tuple[Node, ...]) -> Node:
    """The member that does most of the work of a stage."""

    def weight(member: Node) -> tuple[int, bool, bool]:
        computes = member.op not in ("where", "full", "copy", "cast", "reshape")
        return count_flops(member), computes and not OPS[member.op].elementwise, computes

    return max(reversed(members), key=weight)
