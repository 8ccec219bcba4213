"""The constants and the source of the GEMM microkernel; see c/microkernel.h."""

from __future__ import annotations

from typing import TYPE_CHECKING

from neonish.backends.mkl.toolchain import Source

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend

DEPTH_STEP = 128


def panel_vectors(backend: MklBackend) -> int:
    """PANEL_VECTORS of c/microkernel.h."""
    return 4 if backend.isa.registers >= 32 else 3


def microkernel_source(backend: MklBackend, rows_are_adjacent: bool) -> Source:
    """The kernels for an A whose row stride is 1, or else for one whose depth stride is."""
    return backend.source("microkernel.c", ADJACENT=rows_are_adjacent)
