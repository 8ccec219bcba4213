"""The methods for the gradients of a pooled convolution, which skip zeros, and their schedules."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from neonish.backends.mkl.conv.methods import WORTHWHILE_RUN, Method, sizes
from neonish.backends.mkl.conv.problem import Problem
from neonish.backends.mkl.conv.schedule import (
    BYTES_PER_CYCLE,
    L2_SHARE,
    PACKING_CYCLES,
    STRIP_BYTES,
    Schedule,
    Target,
)
from neonish.backends.mkl.long_sums import LONGEST_CHAIN, parts_for
from neonish.core.layout import ceil_div, round_up

DENSITY = 0.65  # the share of a pooled gradient that is assumed not to be zero
LOAD_CYCLES = 0.6  # for an FMA that loads its own vector
COPY_CYCLES = 2  # for a row of a first layer's patch
ENTRY_CYCLES, LIST_CYCLES = 1.5, 12  # to make an entry; to start and to leave a list
MASK_BITS = 64
#: For each mask of 8 bits, the positions of those that are set, a byte each.
_LANE_ORDERS = [
    int.from_bytes(bytes(i for i in range(8) if mask >> i & 1), "little") for mask in range(256)
]


def sparse_methods(p: Problem, target: Target) -> Iterator[Method]:
    taps, vector_bytes = p.taps[0], 4 * target.lanes
    if p.taps != (taps, taps) or not p.stride == p.dilation == (1, 1):
        return
    common: dict[str, Any] = {
        "arguments": sizes(p, p.size, p.out_size) | {"top": p.padding[0], "left": p.padding[1]},
        "bands": 1,
        "band_sites": 1,
        "depth_taps": taps**2,
        "tile": max(2, taps),
    }
    if p.x_is_pooled and taps <= 3:  # with more, Winograd's tiles save more
        filters = STRIP_BYTES // (vector_bytes * taps**2) // target.lanes * target.lanes
        macros = {"MOST_FILTERS": min(filters, MASK_BITS), "WORTHWHILE_RUN": WORTHWHILE_RUN}
        macros |= {"TAPS": taps}
        yield Method("sparse", "conv_sparse.c", macros, planner=_schedule_input_gradient, **common)
    has_16_bit_places = 2 * (p.out_size[1] + taps) * vector_bytes <= 1 << 16
    if p.is_weight_grad and p.y_is_pooled and taps <= 7 and has_16_bit_places:
        passes = ceil_div(taps**2, target.registers - 4)
        yield Method(
            "sparse",
            "conv_sparse_weight_gradient.c",
            {"TAPS": taps, "PASS_TAPS": ceil_div(taps**2, passes)},
            has_loops=True,
            planner=_schedule_weight_gradient,
            tables={"lane_orders": _LANE_ORDERS},
            **common,
        )


def _list_cycles(candidates: float, taps: int, passes: int = 1) -> float:
    """To apply the values that are not zero, of so many, to one block of channels."""
    value = max(taps * LOAD_CYCLES, 4 * passes)  # each sum waits for its last FMA
    return candidates * DENSITY * value + passes * LIST_CYCLES


def _schedule_input_gradient(p: Problem, method: Method, target: Target) -> Schedule:
    lanes, threads, vector_bytes = target.lanes, target.threads, 4 * target.lanes
    (height, width), filters, margin = p.size, p.channels, p.taps[0] - 1
    blocks, chunks = ceil_div(p.filters, lanes), ceil_div(filters, method.macros["MOST_FILTERS"])
    window_bytes, windows = 32 + 4 * method.macros["MOST_FILTERS"], height * width // 4
    site_vectors = ceil_div(chunks * windows * window_bytes, vector_bytes)
    padded_pixels, panel_vectors = (height + margin) * (width + margin), filters * method.depth_taps

    gathering = windows * ceil_div(filters, lanes) * (6 + vector_bytes / BYTES_PER_CYCLE)
    for_pixel = chunks * _list_cycles(filters / chunks / 4, method.depth_taps)
    applying = height * width * for_pixel + 4 * padded_pixels

    def cycles(panel_parts: int) -> float:
        samples = ceil_div(p.samples, threads // panel_parts)
        return samples * (gathering + ceil_div(blocks, panel_parts) * applying)

    panel_parts = min(range(1, min(threads, blocks) + 1), key=cycles)
    band_parts = min(threads // panel_parts, p.samples)
    room = int(L2_SHARE * target.l2_bytes) // vector_bytes
    unit = min(max(room // (site_vectors + padded_pixels), 1), ceil_div(p.samples, band_parts))
    spare_at = unit * (site_vectors + padded_pixels)
    workspace_vectors = spare_at + WORTHWHILE_RUN + p.out_size[1]
    packing = blocks * panel_vectors * (PACKING_CYCLES + vector_bytes / BYTES_PER_CYCLE) / threads
    return Schedule(
        cycles(panel_parts) + packing,
        {
            "bands": 1,
            "band_sites": 1,
            "band_parts": band_parts,
            "panel_parts": panel_parts,
            "panels": blocks,
            "unit_bands": unit,
            "chunk_blocks": ceil_div(filters, chunks * lanes),
            "prefetch": ceil_div(panel_vectors * vector_bytes, 64 * chunks * unit * height),
            "site_stride": site_vectors * lanes,
            "results_at": unit * site_vectors,
            "spare_at": spare_at,
        },
        workspace_vectors * vector_bytes,
        0,
        blocks * panel_vectors * vector_bytes,
    )


def _schedule_weight_gradient(p: Problem, method: Method, target: Target) -> Schedule:
    lanes, threads, vector_bytes = target.lanes, target.threads, 4 * target.lanes
    (height, width), margin, room = p.out_size, p.taps[0] - 1, STRIP_BYTES // vector_bytes
    sample_bands = ceil_div(height // 2, max((room // (width + margin) - margin) // 2, 1))
    band_rows, bands = ceil_div(height // 2, sample_bands), p.samples * sample_bands
    strip_vectors = (2 * band_rows + margin) * (width + margin)
    unit = min(max(room // strip_vectors, 1), bands)
    windows, units = unit * band_rows * width // 2, ceil_div(bands, unit)
    blocks = ceil_div(p.channels, lanes)
    sums = blocks * p.filters * method.depth_taps

    passes = ceil_div(method.depth_taps, method.macros["PASS_TAPS"])
    for_block = _list_cycles(windows, method.depth_taps, passes) + method.depth_taps
    for_filter = windows * ENTRY_CYCLES + blocks * for_block

    def cycles(panel_parts: int) -> float:
        band_parts = min(threads // panel_parts, bands)
        for_unit = ceil_div(p.filters, panel_parts) * for_filter + 4 * blocks * unit * strip_vectors
        merging = (2 * band_parts * vector_bytes / BYTES_PER_CYCLE + lanes) * sums / threads
        return ceil_div(bands, band_parts) / unit * for_unit + merging

    panel_parts = min(range(1, min(threads, p.filters) + 1), key=cycles)
    band_parts = parts_for(units, min(threads // panel_parts, bands), bands)
    lists_at = max(unit * strip_vectors, 2 * round_up(windows, lanes))
    entries = round_up(windows, 4) * ceil_div(p.filters, panel_parts) + lanes
    workspace_vectors = lists_at + ceil_div(6 * entries + 4 * p.filters, vector_bytes)
    return Schedule(
        cycles(panel_parts),
        {
            "bands": sample_bands,
            "band_rows": band_rows,
            "band_sites": 1,
            "band_parts": band_parts,
            "panel_parts": panel_parts,
            "unit_bands": unit,
            "prefetch": ceil_div(STRIP_BYTES * panel_parts, 32 * p.filters),
            "site_stride": entries,
            "results_at": lists_at,
        },
        workspace_vectors * vector_bytes,
        band_parts * sums * vector_bytes,
        0,
    )


def sparse_planar_methods(p: Problem, target: Target) -> Iterator[Method]:
    """conv_sparse_planar.c, if the sums of one filter fit into the registers."""
    vectors = ceil_div(p.channels * p.taps[0] * p.taps[1], target.lanes)
    fits = vectors <= target.registers - 2 and p.dilation == (1, 1)
    if p.is_weight_grad and p.y_is_pooled and fits:
        yield Method(
            "sparse:planar",
            "conv_sparse_planar.c",
            {"ROWS": p.taps[0], "COLUMNS": p.taps[1], "VECTORS": vectors},
            sizes(p, p.size, p.out_size)
            | {"top": p.padding[0], "left": p.padding[1]}
            | {"stride_down": p.stride[0], "stride_across": p.stride[1]},
            bands=p.out_size[0] // 2,
            band_sites=p.out_size[1] // 2,
            planar=True,
            tile=max(2, *p.taps),
            has_loops=True,
            planner=_schedule_planar,
        )


def _schedule_planar(p: Problem, method: Method, target: Target) -> Schedule:
    lanes, vectors, vector_bytes = target.lanes, method.macros["VECTORS"], 4 * target.lanes
    bands, row_vectors = p.samples * method.bands, ceil_div(p.size[1] + 2 * p.padding[1], lanes) + 1
    band_bytes = 2 * p.stride[0] * p.channels * row_vectors * vector_bytes
    unit_bands = min(max(int(L2_SHARE / 2 * target.l2_bytes) // band_bytes, 1), method.bands)
    windows = min(STRIP_BYTES // (4 * vectors * vector_bytes), LONGEST_CHAIN)
    pieces = ceil_div(bands, unit_bands) * ceil_div(unit_bands * method.band_sites, windows)
    parts = parts_for(pieces, min(target.threads, bands), bands)
    spare_at, task_vectors = 4 * windows * vectors + 1, round_up(p.filters, lanes) * vectors
    rows = (2 * unit_bands - 1) * p.stride[0] + p.taps[0]
    workspace_vectors = spare_at + p.channels * rows * row_vectors

    making = 4 * (p.channels * p.taps[0] * COPY_CYCLES + vectors)
    applying = p.filters * (vectors * (1 + 2 / windows) + 2) * LOAD_CYCLES
    return Schedule(
        ceil_div(bands, target.threads) * method.band_sites * (making + applying),
        {
            "bands": method.bands,
            "band_sites": windows,
            "band_parts": parts,
            "unit_bands": unit_bands,
            "strip_width": row_vectors * lanes,
            "prefetch": ceil_div(windows, 4),
            "spare_at": spare_at,
            "task_vectors": task_vectors,
        },
        workspace_vectors * vector_bytes,
        parts * task_vectors * vector_bytes,
        0,
    )
