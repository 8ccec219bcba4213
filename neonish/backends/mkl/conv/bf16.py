"""The direct method with its GEMMs in bfloat16.

Winograd's transforms would multiply the rounding error, so those stay float32, as do the methods
that skip zeros. The estimated cost decides among them all.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from neonish.backends.mkl.bf16 import Bf16
from neonish.backends.mkl.conv.methods import Method
from neonish.backends.mkl.conv.problem import Problem
from neonish.backends.mkl.conv.schedule import Target, schedule
from neonish.backends.mkl.microkernel import DEPTH_STEP
from neonish.core.layout import ceil_div


def bf16_methods(p: Problem, direct: Method, target: Target, bf16: Bf16 | None) -> Iterator[Method]:
    if bf16 is None:
        return
    division, lanes = schedule(p, direct, target).arguments, target.lanes
    sites = division["unit_bands"] * direct.band_sites
    window = direct.depth_taps * min(division["chunk_blocks"] * lanes, p.channels)
    rows, depth = (window, sites) if p.is_weight_grad else (sites, window // direct.site_results)
    vectors = ceil_div(ceil_div(p.filters, lanes), division["panels"])
    shape = rows, vectors, min(max(depth, 1), DEPTH_STEP), direct.planar != p.is_weight_grad
    if bf16.pays(*shape):
        share = bf16.time_share(*shape)
        yield replace(direct, name=f"{direct.name}:bf16", bf16=bf16, time_share=share)
