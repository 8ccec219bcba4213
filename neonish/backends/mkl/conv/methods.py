"""The algorithms that turn a convolution into GEMMs: direct (im2col) and Winograd."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from neonish.backends.mkl.bf16 import Bf16
from neonish.backends.mkl.conv import winograd
from neonish.backends.mkl.conv.problem import Pair, Problem
from neonish.backends.mkl.microkernel import skipping_zeros_pays, widest_sparse_panel
from neonish.core.layout import ceil_div, round_up

WORTHWHILE_RUN = 96  # vectors that the epilogue takes at a time, if it can
SPARSE_OVERHEAD, SPARSE_SLOPE = 0.17, 1.16  # of the dense time, by the share of nonzeros, on Zen 3
LARGEST_TILE = 5  # with 6, the rounding error comes too close to the checker's bound
LARGEST_SPAN = 11  # of a strided tile's window; more points no longer fit into the caches


@dataclass(frozen=True)
class Method:
    """How a convolution becomes GEMMs (see conv.h), and the cycles of the stages around them."""

    name: str
    file: str
    macros: dict[str, Any]
    arguments: dict[str, Any]
    bands: int  # in a sample
    band_sites: int
    points: int = 1
    depth_taps: int = 1
    site_results: int = 1  # vectors that a site yields for each block of filters
    spare_vectors: int = 0
    spare_vectors_per_band: int = 0  # further ones, for each band of a unit
    gather_cycles: float = 0  # for a site and a block of channels
    finish_cycles: float = 0  # for a site and a block of filters
    planar: bool = False
    tile: int = 1
    band_step: int = 0  # conv.h's, for a prologue
    band_lead: int = 0
    has_loops: bool = False  # of its own, in place of conv.c's or conv_weight_gradient.c's
    loops_file: str = ""  # in place of those two, if it has none of its own
    planner: Callable[..., Any] | None = None  # in place of `schedule`'s, if it has no GEMM
    bf16: Bf16 | None = None  # the instructions of its GEMMs, unless those are float32
    time_share: float = 1  # of its GEMMs, relative to float32
    sparse_panel: int = 0  # the vectors of a panel, if its GEMMs skip the zeros of x
    tables: dict[str, list[int]] = field(default_factory=dict)


def sizes(p: Problem, size: Pair, out_size: Pair) -> dict[str, Any]:
    return {
        "samples": p.samples,
        "channels": p.channels,
        "height": size[0],
        "width": size[1],
        "filters": p.filters,
        "out_height": out_size[0],
        "out_width": out_size[1],
        "taps": math.prod(p.taps),
        "transposed": p.transposed,
    }


class _Axis(NamedTuple):
    """Winograd's F(tile, taps) along one axis of the image."""

    tile: int
    taps: int
    stride: int
    dilation: int

    @classmethod
    def on_points(cls, points: int, taps: int, stride: int, dilation: int) -> _Axis | None:
        """The tile whose longest phase has so many points, if there is one."""
        if taps == 1 == stride:
            return cls(1, 1, 1, 1)
        tile = points - ceil_div(taps, stride) + 1
        axis = cls(tile, taps, stride, dilation)
        fits = 2 <= tile <= LARGEST_TILE and axis.span <= LARGEST_SPAN
        shortest = tile + taps // stride - 1
        has_points = taps < 2 * stride or shortest in winograd.POINTS
        return axis if fits and has_points and taps > stride and 1 in (stride, dilation) else None

    @property
    def span(self) -> int:
        return (self.tile - 1) * self.stride + self.taps

    @property
    def margin(self) -> int:
        """By how many pixels the windows of neighbouring tiles overlap."""
        return (self.taps - self.stride) * self.dilation

    def tiles(self, pixels: int) -> int:
        return round_up(ceil_div(pixels, self.tile), self.dilation)

    def macros(self, name: str) -> dict[str, Any]:
        own = self._asdict() | winograd.transforms(self.tile, self.taps, self.stride)
        return {f"{key.upper()}_{name}": value for key, value in own.items()}


def winograd_methods(p: Problem) -> Iterator[Method]:
    if p.taps == (1, 1):
        return
    for points in winograd.POINTS:
        down, across = (
            _Axis.on_points(points, *axis)
            for axis in zip(p.taps, p.stride, p.dilation, strict=True)
        )
        if down and across:
            if not p.transposed or p.stride == (1, 1):
                yield _winograd(p, down, across, overlap_add=False)
            if p.transposed:
                yield _winograd(p, down, across, overlap_add=True)


def _winograd(p: Problem, down: _Axis, across: _Axis, overlap_add: bool) -> Method:
    top, left = p.padding
    if p.transposed and not overlap_add:  # the filters are flipped
        top, left = down.margin - top, across.margin - left
    height, width = p.size if overlap_add else p.out_size
    lines, line_sites = down.tiles(height), across.tiles(width)
    if overlap_add:
        band_rows, raw_vectors = lines, math.prod(p.out_size)
    else:  # neither interleaved tiles nor a pooling window may lie across two bands
        splits_windows = down.tile * down.dilation % 2 and p.y_is_pooled and not p.is_weight_grad
        band_rows = down.dilation * (2 if splits_windows else 1)
        raw_vectors = WORTHWHILE_RUN + band_rows * down.tile * p.out_size[1]
    columns = line_sites * across.tile * across.stride + across.margin
    points = down.span * across.span
    mean_span = (down.span / down.stride + across.span / across.stride) / 2  # of a phase
    return Method(
        f"winograd:F({down.tile}x{across.tile},{down.taps}x{across.taps})" + "^T" * overlap_add,
        "conv_winograd.c",
        {"OVERLAP_ADD": overlap_add, "WORTHWHILE_RUN": WORTHWHILE_RUN}
        | down.macros("DOWN")
        | across.macros("ACROSS"),
        sizes(p, p.size, p.out_size)
        | {"top": top, "left": left, "band_rows": band_rows, "line_sites": line_sites},
        bands=ceil_div(lines, band_rows),
        band_sites=band_rows * line_sites,
        points=points,
        site_results=points,
        spare_vectors=(columns + max(p.size[1], p.out_size[1])) * down.span + raw_vectors,
        gather_cycles=(mean_span + 1) / 2 * points,
        finish_cycles=(mean_span / 2 + overlap_add) * points,
        tile=max(down.span, across.span),
        band_step=band_rows * down.tile * (1 if p.is_weight_grad else down.stride),
        band_lead=0 if p.is_weight_grad else max(down.margin - top, 0),
    )


def _reshaped_sizes(p: Problem) -> tuple[Pair, Pair]:
    """The sizes of x and y. A pointwise convolution's images may be reshaped to suit the units."""
    is_pointwise = (p.taps, p.stride, p.padding) == ((1, 1), (1, 1), (0, 0))
    if is_pointwise and not (p.x_is_pooled or p.y_is_pooled):
        pixels = math.prod(p.size)
        width = max(n for n in range(1, 65) if pixels % n == 0)
        if width > p.size[1] or p.size[1] > 4 * width > 32:
            return (pixels // width, width), (pixels // width, width)
    return p.size, p.out_size


def _phases_along(p: Problem, axis: int) -> list[list[Pair]]:
    """For each phase, its taps as (place in the filter, offset in x)."""
    taps, stride = range(p.taps[axis]), p.stride[axis]
    if not p.transposed:
        return [[(r, r * p.dilation[axis]) for r in taps]]
    shifts = [(r, p.padding[axis] - r * p.dilation[axis]) for r in taps]
    return [  # dx[stride * i + phase] takes dy[i + offset]
        [(r, (phase + shift) // stride) for r, shift in shifts if (phase + shift) % stride == 0]
        for phase in range(stride)
    ]


def direct_method(p: Problem, planar: bool, lanes: int) -> Method:
    (size, out_size), axes = _reshaped_sizes(p), [_phases_along(p, 0), _phases_along(p, 1)]
    phases = [
        [(r * p.taps[1] + s, down, across) for (r, down), (s, across) in itertools.product(*pair)]
        for pair in itertools.product(*axes)
    ]
    phases_down, phases_across = map(len, axes)
    (top, left), steps = ((0, 0), (1, 1)) if p.transposed else (p.padding, p.stride)
    reach = [(taps - 1) * dilation + 1 for taps, dilation in zip(p.taps, p.dilation, strict=True)]
    band_rows = 2 if p.y_is_pooled and not p.is_weight_grad else 1
    columns = ceil_div(out_size[1], phases_across)
    padded_row = ceil_div(max(columns * steps[1] + reach[1], left + size[1]), lanes) + 1
    band_vectors = band_rows * steps[0] * padded_row if planar else columns * len(phases)
    return Method(
        "direct:planar" if planar else "direct",
        "conv_direct.c",
        {"PLANAR": planar},
        sizes(p, size, out_size)
        | {"top": top, "left": left, "stride_down": steps[0], "stride_across": steps[1]}
        | {"reach_down": reach[0], "reach_across": reach[1], "band_rows": band_rows}
        | {"phases_down": phases_down, "phases_across": phases_across, "line_sites": columns},
        bands=ceil_div(out_size[0], phases_down * band_rows),
        band_sites=columns * band_rows,
        depth_taps=math.prod(p.taps),
        site_results=len(phases),
        spare_vectors=max(size[1], out_size[1]) + (reach[0] * padded_row + 4) * planar,
        spare_vectors_per_band=band_vectors,
        gather_cycles=math.prod(p.taps) * (3 * p.channels / lanes if planar else 4),
        finish_cycles=2 * len(phases),
        planar=planar,
        band_step=band_rows * (1 if p.is_weight_grad else steps[0]),
        band_lead=0 if p.is_weight_grad else max(reach[0] - steps[0] - top, 0),
        tables={
            "tap_table": [number for phase in phases for tap in phase for number in tap],
            "phase_starts": [0, *itertools.accumulate(map(len, phases))],
        },
    )


def zero_skipping_methods(p: Problem, direct: Method, lanes: int) -> Iterator[Method]:
    """The direct method on sparse_microkernel.c."""
    vectors, widest = ceil_div(p.filters, lanes), widest_sparse_panel(lanes)
    if p.x_zeros and vectors >= 8 and skipping_zeros_pays(lanes):
        width = vectors / ceil_div(vectors, widest)
        share = SPARSE_OVERHEAD + SPARSE_SLOPE * (1 - p.x_zeros)
        share *= max(1, 8 / width)  # fewer sums expose the FMA's latency
        name = f"{direct.name}:nonzeros"
        yield replace(direct, name=name, sparse_panel=widest, time_share=share)
