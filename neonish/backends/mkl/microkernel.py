"""The constants and the source of the GEMM microkernel; see c/microkernel.h."""

from __future__ import annotations

from typing import TYPE_CHECKING

from neonish.backends.mkl import machine
from neonish.backends.mkl.toolchain import Source

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend

DEPTH_STEP = 128
SPARSE_K_BLOCK = 64  # of c/sparse_microkernel.c


def panel_vectors(backend: MklBackend) -> int:
    """PANEL_VECTORS of c/microkernel.h."""
    return 4 if backend.isa.registers >= 32 else 3


def widest_sparse_panel(lanes: int) -> int:
    """WIDEST_SPARSE_PANEL of c/microkernel.h."""
    return 8 if lanes == 16 else 12


def skipping_zeros_pays(lanes: int) -> bool:
    """Each FMA then loads a vector of its own, so a K block of a panel must stay in L1."""
    block_bytes = SPARSE_K_BLOCK * widest_sparse_panel(lanes) * 4 * lanes
    return lanes >= 8 and block_bytes <= machine.l1_bytes() * 3 // 4


def microkernel_source(backend: MklBackend, rows_are_adjacent: bool) -> Source:
    """The kernels for an A whose row stride is 1, or else for one whose depth stride is."""
    return backend.source("microkernel.c", ADJACENT=rows_are_adjacent)
