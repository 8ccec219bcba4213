"""The method for depthwise convolutions and other small groups, and its schedule."""

from __future__ import annotations

import math
from dataclasses import replace

from neonish.backends.mkl.conv.methods import Method, direct_method
from neonish.backends.mkl.conv.problem import Problem
from neonish.backends.mkl.conv.schedule import FMA_CYCLES, STRIP_BYTES, Schedule, Target
from neonish.backends.mkl.long_sums import parts_for
from neonish.core.layout import ceil_div, round_up

TILE_SITES = 8  # conv_grouped.c's


def grouped_method(p: Problem, target: Target) -> Method:
    """The direct method's geometry, with windows that begin at the corner of a strip."""
    direct, group = direct_method(p, False, target.lanes), p.channels // p.groups
    given, table = direct.arguments, direct.tables["tap_table"]
    rows, columns = table[1::3], table[2::3]  # of the taps, which in an input gradient may be < 0
    up, back = min(rows), min(columns)
    reach_down, reach_across = max(rows) - up + 1, max(columns) - back + 1

    lines, line_sites = ceil_div(given["out_height"], given["phases_down"]), given["line_sites"]
    strip_width = (round_up(line_sites, TILE_SITES) - 1) * given["stride_across"] + reach_across
    line_vectors = given["stride_down"] * strip_width + given["phases_down"] * given["out_width"]
    most_lines = max(STRIP_BYTES // (4 * target.lanes * line_vectors), reach_down)
    band_rows = round_up(ceil_div(lines, ceil_div(lines, most_lines)), given["band_rows"])

    offsets = [(r - up) * strip_width + c - back for r, c in zip(rows, columns, strict=True)]
    rotation = (lane - lane % group + (lane - 1) % group for lane in range(target.lanes))
    return replace(
        direct,
        name="depthwise" if group == 1 else "grouped",
        file="conv_grouped.c",
        macros={
            "GROUP": group,
            "ROTATION": ", ".join(map(str, rotation)),
            "STEP": given["stride_across"],
        },
        arguments=given
        | {"top": given["top"] - up, "left": given["left"] - back, "reach_down": reach_down}
        | {"band_rows": band_rows, "strip_width": strip_width, "lines": lines},
        bands=ceil_div(lines, band_rows),
        band_sites=band_rows * line_sites,
        has_loops=True,
        planner=_schedule,
        tables=direct.tables | {"tap_offsets": offsets},
    )


def _schedule(p: Problem, method: Method, target: Target) -> Schedule:
    given, threads, vector_bytes = method.arguments, target.threads, 4 * target.lanes
    blocks = ceil_div(p.channels, target.lanes)
    filter_vectors = blocks * method.macros["GROUP"] * given["taps"]
    # Each part of a weight gradient has its own sums, so there the threads share the blocks first.
    wanted = threads // math.gcd(threads, blocks) if p.is_weight_grad else threads
    bands = p.samples * method.bands
    parts = min(wanted, bands)
    if p.is_weight_grad and (least := parts_for(bands, parts, bands)) > parts:
        whole_samples = (n for n in range(least, p.samples + 1, parts) if p.samples % n == 0)
        parts = next(whole_samples, least)  # which a prologue needs

    strip_rows = (given["band_rows"] - 1) * given["stride_down"] + given["reach_down"]
    products_at = strip_rows * given["strip_width"]
    rows = given["band_rows"] * given["phases_down"]
    spare_at = products_at + rows * given["out_width"] + (TILE_SITES + 1) * given["phases_across"]
    workspace_vectors = spare_at + given["width"]
    return Schedule(
        p.samples * method.bands * method.band_sites * filter_vectors * FMA_CYCLES / threads,
        {
            "bands": method.bands,
            "band_sites": method.band_sites,
            "band_parts": parts,
            "products_at": products_at,
            "spare_at": spare_at,
            "workspace_vectors": workspace_vectors,
        },
        threads * workspace_vectors * vector_bytes,
        parts * filter_vectors * vector_bytes * p.is_weight_grad,
        filter_vectors * vector_bytes,
    )
