"""The methods for the gradients of a pooled convolution, which skip zeros, and their schedules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from neonish.backends.mkl.conv.methods import WORTHWHILE_RUN, Method, direct_method, sizes
from neonish.backends.mkl.conv.problem import Problem
from neonish.backends.mkl.conv.schedule import (
    BYTES_PER_CYCLE,
    L2_SHARE,
    STRIP_BYTES,
    Schedule,
    Target,
)
from neonish.backends.mkl.long_sums import parts_for
from neonish.core.layout import ceil_div, round_up

DENSITY = 0.6  # the share of a pooled gradient that is assumed not to be zero
LOAD_CYCLES, STORE_CYCLES = 0.6, 1.3  # for each tap: of a weight gradient, of an input gradient
PATCH_CYCLES = 7  # to transpose a vector of a first layer's patch
ENTRY_CYCLES, LIST_CYCLES = 2, 25  # to make an entry; to start and to leave a list


def sparse_methods(p: Problem, target: Target) -> Iterator[Method]:
    taps = p.taps[0]
    is_pooled = p.y_is_pooled if p.is_weight_grad else p.x_is_pooled
    if not is_pooled or p.taps != (taps, taps) or taps > 7 or not p.stride == p.dilation == (1, 1):
        return
    height, width = p.out_size if p.is_weight_grad else p.size
    rows_that_fit = STRIP_BYTES // (4 * target.lanes * (width + taps - 1)) - (taps - 1)
    strips = ceil_div(height // 2, max(rows_that_fit // 2, 1))
    passes = ceil_div(taps, (target.registers - 2) // taps)
    geometry = {
        "top": p.padding[0],
        "left": p.padding[1],
        "band_rows": ceil_div(height // 2, strips),
    }
    yield Method(
        "sparse",
        "conv_sparse.c",
        {"TAPS": taps, "PASS_ROWS": ceil_div(taps, passes), "WORTHWHILE_RUN": WORTHWHILE_RUN},
        sizes(p, p.size, p.out_size) | geometry,
        bands=1,
        band_sites=1,
        depth_taps=taps**2,
        tile=max(2, *p.taps),
        has_loops=p.is_weight_grad,
        planner=_schedule,
    )


def _schedule(p: Problem, method: Method, target: Target) -> Schedule:
    lanes, threads, taps = target.lanes, target.threads, p.taps[0]
    vector_bytes, strip_rows = 4 * lanes, method.arguments["band_rows"]
    (height, width), filters, channels = (
        (p.out_size, p.filters, p.channels) if p.is_weight_grad else (p.size, p.channels, p.filters)
    )
    blocks, strips = ceil_div(channels, lanes), ceil_div(height // 2, strip_rows)
    list_bytes, filter_vectors = 8 * (strip_rows * width // 2 + 2), filters * taps**2
    padded_pixels = (height + taps - 1) * (width + taps - 1)
    spare_vectors = (2 * strip_rows + taps) * (width + taps) + WORTHWHILE_RUN + p.out_size[1]

    # Cycles for one sample: to list a filter, to apply it to a block, and for a block itself.
    entries, per_tap = height * width / 4, LOAD_CYCLES if p.is_weight_grad else STORE_CYCLES
    listing = entries * ENTRY_CYCLES
    applying = entries * DENSITY * (taps**2 * per_tap + 1) + strips * (LIST_CYCLES + 3 * taps**2)
    per_block = padded_pixels * (4 + vector_bytes / BYTES_PER_CYCLE)

    def cycles(parts: int) -> float:
        own_filters = ceil_div(filters, parts) if p.is_weight_grad else filters
        own_blocks = blocks if p.is_weight_grad else ceil_div(blocks, parts)
        sample_parts = min(threads // parts, p.samples)
        sample = own_filters * (listing + own_blocks * applying) + own_blocks * per_block
        merging = 2 * sample_parts * blocks * filter_vectors * p.is_weight_grad
        return (
            ceil_div(p.samples, sample_parts) * sample
            + merging * vector_bytes / BYTES_PER_CYCLE / threads
        )

    parts = min(range(1, min(threads, filters if p.is_weight_grad else blocks) + 1), key=cycles)
    sample_parts = min(threads // parts, p.samples)
    if p.is_weight_grad:
        sample_parts = parts_for(p.samples * strips, sample_parts, p.samples)
    arguments = {"bands": 1, "band_sites": 1, "band_parts": sample_parts, "panel_parts": parts}
    if p.is_weight_grad:
        spare_at = ceil_div(filters * list_bytes, vector_bytes)
    else:  # a unit of several samples reads each block's filters from L2 more than once
        site_vectors = ceil_div(strips * filters * list_bytes, vector_bytes)
        room = int(L2_SHARE * target.l2_bytes) // vector_bytes
        unit = min(max(room // (site_vectors + padded_pixels), 1), p.samples)
        spare_at = unit * (site_vectors + padded_pixels)
        arguments |= {"panels": blocks, "unit_bands": unit, "site_stride": site_vectors * lanes}
        arguments |= {"results_at": unit * site_vectors}
    arguments |= {"spare_at": spare_at, "workspace_vectors": spare_at + spare_vectors}
    filter_bytes = blocks * filter_vectors * vector_bytes
    return Schedule(
        cycles(parts),
        arguments,
        threads * arguments["workspace_vectors"] * vector_bytes,
        sample_parts * filter_bytes * p.is_weight_grad,
        filter_bytes,
    )


def sparse_planar_methods(p: Problem, target: Target) -> Iterator[Method]:
    """conv_sparse_planar.c, if the sums of one filter fit into the registers."""
    vectors = ceil_div(p.channels * p.taps[0] * p.taps[1], target.lanes)
    if p.is_weight_grad and p.y_is_pooled and vectors <= target.registers - 2:
        forward = direct_method(replace(p, op="conv2d"), True, target.lanes)  # which gathers alike
        yield replace(
            forward,
            name="sparse:planar",
            file="conv_sparse_planar.c",
            macros=forward.macros | {"VECTORS": vectors},
            tile=max(2, *p.taps),
            has_loops=True,
            planner=_schedule_planar,
        )


def _schedule_planar(p: Problem, method: Method, target: Target) -> Schedule:
    lanes, vectors, vector_bytes = target.lanes, method.macros["VECTORS"], 4 * target.lanes
    most_bands = max(STRIP_BYTES // (method.band_sites * vectors * vector_bytes), 1)
    unit_bands = ceil_div(method.bands, ceil_div(method.bands, most_bands))
    sites, units = unit_bands * method.band_sites, p.samples * ceil_div(method.bands, unit_bands)
    parts = parts_for(units, min(target.threads, p.samples * method.bands), units)
    row_vectors = ceil_div(sites, lanes) + 1 | 1
    results_at = method.depth_taps * p.channels * row_vectors
    spare_at = results_at + sites * vectors
    spare_vectors = method.spare_vectors + method.spare_vectors_per_band * unit_bands + sites // 4
    task_vectors = round_up(p.filters, lanes) * vectors

    making = method.gather_cycles + vectors * PATCH_CYCLES
    applying = p.filters * (vectors * (1 + 32 / sites) + 2) * LOAD_CYCLES / 4
    return Schedule(
        ceil_div(p.samples * method.bands, target.threads)
        * method.band_sites
        * (making + applying),
        {
            "bands": method.bands,
            "band_sites": method.band_sites,
            "band_parts": parts,
            "unit_bands": unit_bands,
            "depth_stride": row_vectors * lanes,
            "results_at": results_at,
            "spare_at": spare_at,
            "task_vectors": task_vectors,
            "workspace_vectors": spare_at + spare_vectors,
        },
        target.threads * (spare_at + spare_vectors) * vector_bytes,
        parts * task_vectors * vector_bytes,
        0,
    )
