"""The method for depthwise convolutions and other small groups, and its schedule."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from neonish.backends.mkl.conv.methods import Method, direct_method
from neonish.backends.mkl.conv.problem import Problem
from neonish.backends.mkl.conv.schedule import FMA_CYCLES, STRIP_BYTES, Schedule, Target
from neonish.backends.mkl.long_sums import LONGEST_CHAIN, parts_for
from neonish.core.layout import ceil_div, round_up

#: Lines and sites. Each has enough sums to hide an FMA's latency, and registers to spare.
TILES = (1, 8), (2, 5), (1, 7), (2, 4)
LONGEST_SEGMENT = 7
_FMAS_PER_PREFETCH = 8


def _segment_taps(columns: list[int]) -> int:
    """The longest segment of adjacent taps into which these columns divide evenly."""
    if not columns or columns[-1] - columns[0] >= len(columns):
        return 1
    return max(n for n in range(1, LONGEST_SEGMENT + 1) if len(columns) % n == 0)


def grouped_method(p: Problem, target: Target) -> Method:
    """The direct method's geometry, with windows that begin at the corner of a strip."""
    direct, group = direct_method(p, False, target.lanes), p.channels // p.groups
    shifts, blocks = min(group, target.lanes), ceil_div(group, target.lanes)
    given, table = direct.arguments, direct.tables["tap_table"]
    rows, columns = table[1::3], table[2::3]  # of the taps, which in an input gradient may be < 0
    up, back = min(rows), min(columns)
    reach_down, reach_across = max(rows) - up + 1, max(columns) - back + 1
    taps = list(zip(rows, columns, table[::3], strict=True))
    phases = [sorted(taps[a:b]) for a, b in itertools.pairwise(direct.tables["phase_starts"])]
    segments = [_segment_taps(sorted({column for _, column, _ in phase})) for phase in phases]
    used = [length for length, phase in zip(segments, phases, strict=True) if phase]

    step_down, step = given["stride_down"], given["stride_across"]
    lines, line_sites = ceil_div(given["out_height"], given["phases_down"]), given["line_sites"]
    tile_lines, tile_sites = min(  # a tile that is one line has less to load
        TILES, key=lambda t: round_up(lines, t[0]) * round_up(line_sites, t[1]) * (1 + 0.5 / t[1])
    )
    strip_width = (round_up(line_sites, tile_sites) - 1) * step + reach_across
    line_vectors = blocks * step_down * strip_width + given["phases_down"] * given["out_width"]
    most_lines = max(STRIP_BYTES // (4 * target.lanes * line_vectors), reach_down)
    band_rows = ceil_div(lines, ceil_div(lines, most_lines))
    band_rows = round_up(band_rows, max(given["band_rows"], tile_lines))
    plane_vectors = ((band_rows - 1) * step_down + reach_down) * strip_width

    rotation = (lane - lane % shifts + (lane - 1) % shifts for lane in range(target.lanes))
    return replace(
        direct,
        name="depthwise" if group == 1 else "grouped",
        file="conv_grouped_tiles.c",
        loops_file="conv_grouped.c",
        macros={
            "SHIFTS": shifts,
            "GROUP_BLOCKS": blocks,
            "ROTATION": ", ".join(map(str, rotation)),
            "STEP": step,
            "PHASES_ACROSS": given["phases_across"],
            "LONG_SEGMENT": max(used),
            "SHORT_SEGMENT": min(used),
            "TILE_LINES": 1 if p.is_weight_grad else tile_lines,
            "TILE_SITES": tile_sites,
            "IS_WEIGHT_GRADIENT": p.is_weight_grad,
        },
        arguments=given
        | {"top": given["top"] - up, "left": given["left"] - back, "band_rows": band_rows}
        | {"group": group, "strip_width": strip_width, "strip_vectors": blocks * plane_vectors},
        bands=ceil_div(lines, band_rows),
        band_sites=band_rows * line_sites,
        depth_taps=blocks * len(taps),
        band_step=band_rows * (1 if p.is_weight_grad else step_down),
        band_lead=0 if p.is_weight_grad else max(reach_down - step_down - given["top"] + up, 0),
        planner=_schedule,
        tables={
            "tap_table": [
                number
                for phase, block in itertools.product(phases, range(blocks))
                for row, column, place in phase
                for number in (place, block, (row - up) * strip_width + column - back)
            ],
            "phase_starts": [blocks * start for start in direct.tables["phase_starts"]],
            "segment_taps": segments,
        },
    )


def _schedule(p: Problem, method: Method, target: Target) -> Schedule:
    given, threads, vector_bytes = method.arguments, target.threads, 4 * target.lanes
    block_vectors = method.macros["SHIFTS"] * method.depth_taps
    filter_vectors = ceil_div(p.channels, target.lanes) * block_vectors
    band_pixels = given["band_rows"] * given["phases_down"] * given["out_width"]
    bands = p.samples * method.bands

    # Whole samples suit a prologue, and keep a sample on the same thread as in the other kernels.
    parts = math.gcd(threads, p.samples)
    tasks = parts * ceil_div(p.channels, max(given["group"], target.lanes))
    if tasks % threads and tasks < 6 * threads:
        parts = min(threads, bands)
    fitting = STRIP_BYTES // (vector_bytes * (given["strip_vectors"] + band_pixels))
    unit_bands = min(fitting, 2 * LONGEST_CHAIN // band_pixels) if method.bands == 1 else 1
    unit_bands = max(min(unit_bands, ceil_div(bands, parts)), 1)
    if p.is_weight_grad:
        parts = parts_for(ceil_div(bands, unit_bands), parts, bands)

    results_at = unit_bands * given["strip_vectors"]
    spare_at = results_at + unit_bands * band_pixels
    workspace_vectors = spare_at + max(given["width"], 3 * method.depth_taps)
    if p.is_weight_grad:  # which prefetches at each row of each segment
        fmas = given["out_width"] * method.macros["LONG_SEGMENT"]
    else:  # at each tile
        tile = method.macros["TILE_LINES"] * method.macros["TILE_SITES"]
        fmas = tile * block_vectors // (given["phases_down"] * given["phases_across"])
    return Schedule(
        bands * method.band_sites * filter_vectors * FMA_CYCLES / threads,
        {
            "bands": method.bands,
            "band_sites": method.band_sites,
            "band_parts": parts,
            "unit_bands": unit_bands,
            "prefetch": ceil_div(fmas, _FMAS_PER_PREFETCH),
            "results_at": results_at,
            "spare_at": spare_at,
        },
        workspace_vectors * vector_bytes,
        parts * filter_vectors * vector_bytes * p.is_weight_grad,
        filter_vectors * vector_bytes,
    )
