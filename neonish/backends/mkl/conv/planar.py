"""The method for the forward pass of a first layer (see c/conv_planar.c), and its schedule."""

from __future__ import annotations

from collections.abc import Iterator

from neonish.backends.mkl.conv.methods import Method, sizes
from neonish.backends.mkl.conv.problem import Problem
from neonish.backends.mkl.conv.schedule import FMA_CYCLES, STRIP_BYTES, Schedule, Target
from neonish.backends.mkl.long_sums import LONGEST_CHAIN
from neonish.core.layout import ceil_div, round_up

PANEL_VECTORS = 3


def planar_methods(p: Problem) -> Iterator[Method]:
    (rows, columns), stride = p.taps, p.stride[0]
    is_short = p.channels * rows * columns <= LONGEST_CHAIN  # so that one running sum will do
    if p.op != "conv2d" or p.taps == (1, 1) or p.dilation != (1, 1) or not is_short:
        return
    triples: list[int] = []
    singles: list[int] = []
    for phase in (range(first, rows, stride) for first in range(stride)):
        grouped = len(phase) // 3 * 3
        triples += phase[:grouped:3]
        singles += phase[grouped:]
    yield Method(
        "planar:F(2,3)" if triples else "planar",
        "conv_planar.c",
        {"TRIPLES": len(triples), "SINGLES": len(singles), "COLUMNS": columns}
        | {"STRIDE_DOWN": stride, "STRIDE_ACROSS": p.stride[1]}
        | {"FIRST_ROWS": ", ".join(map(str, triples + singles))},
        sizes(p, p.size, p.out_size) | {"top": p.padding[0], "left": p.padding[1]},
        bands=ceil_div(p.out_size[0], 2),
        band_sites=2 * p.out_size[1],
        depth_taps=2 * (2 * len(triples) + len(singles)) * columns,
        planar=True,
        tile=4 if triples else 1,
        planner=_schedule,
    )


def _schedule(p: Problem, method: Method, target: Target) -> Schedule:
    lanes, vector_bytes, tile_sites = target.lanes, 4 * target.lanes, target.registers // 8
    blocks, bands = ceil_div(p.filters, lanes), p.samples * method.bands
    panels, sites = ceil_div(blocks, PANEL_VECTORS), round_up(p.out_size[1], tile_sites)
    band_parts = min(target.threads, bands)
    panel_parts = min(target.threads // band_parts, panels)
    row_vectors = ceil_div((sites - 1) * p.stride[1] + p.taps[1] + p.padding[1], lanes) + 1
    band_vectors = method.depth_taps // p.taps[1] * p.channels * row_vectors
    result_vectors = ceil_div(blocks, panels) * method.band_sites
    unit = max(STRIP_BYTES // (vector_bytes * result_vectors), 1)

    spare_at = unit * (band_vectors + result_vectors) + PANEL_VECTORS
    workspace_vectors = spare_at + ceil_div(p.size[1], lanes) + 1
    filter_vectors = method.depth_taps * p.channels * blocks
    sums = 2 * tile_sites * blocks / panels  # fewer than 8 wait for their last FMA
    multiplying = sites * filter_vectors * FMA_CYCLES * max(8 / sums, 1) / panel_parts
    return Schedule(
        ceil_div(bands, band_parts) * (4 * band_vectors + multiplying + 6 * sites * blocks),
        {
            "bands": method.bands,
            "band_sites": method.band_sites,
            "band_parts": band_parts,
            "panel_parts": panel_parts,
            "panels": panels,
            "unit_bands": unit,
            "strip_width": row_vectors * lanes,
            "prefetch": ceil_div(2 * tile_sites * PANEL_VECTORS * vector_bytes, 64),
            "results_at": unit * band_vectors,
            "spare_at": spare_at,
        },
        workspace_vectors * vector_bytes,
        0,
        filter_vectors * vector_bytes,
    )
