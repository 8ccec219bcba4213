"""Measure the float32 arithmetic that the threads can do at best."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend

STEPS = 1 << 20  # about 2 ms
TRIALS = 20


def peak_gflops(backend: MklBackend) -> float:
    results = np.empty(backend.threads, np.float32)
    arguments = {"threads": backend.threads, "steps": STEPS, "factor": 0.25}
    call = backend.call(backend.source("peak.c"), "peak", results=results.ctypes.data, **arguments)
    flops = 2 * backend.threads * STEPS * (backend.isa.registers * 3 // 4) * backend.lanes
    return flops / min(backend.time_ms([[call]] * TRIALS)) / 1e6
