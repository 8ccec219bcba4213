"""`precision="bf16"`: the instructions that multiply in bfloat16, and where they pay.

Tensors stay float32. A GEMM rounds its operands as it packs them (see c/bf16.h), so a kernel in
bfloat16 has the layouts and the epilogues of its float32 counterpart, and each node takes the
faster one.
"""

from __future__ import annotations

import ctypes
import os
from typing import NamedTuple

from neonish.backends.mkl import machine
from neonish.backends.mkl.machine import Isa
from neonish.core.layout import round_up
from neonish.errors import BackendUnavailable

LANES = 16
#: c/bf16_block.h relies on this minimum. It also keeps outer products, such as RoPE's, exact.
LEAST_DEPTH = 16
#: Use bf16 only below this share of float32's time. The estimate comes from peak rates, so a small
#: gain is not worth the risk of a loss.
WORTHWHILE = 0.8
#: The cost of rounding one vector, in FMAs (two a cycle): a load from L2, and half a conversion and
#: a store. A transposition adds two shuffles.
_ROUNDING, _TRANSPOSING = 4, 4
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18  # of Linux on x86-64


class Bf16(NamedTuple):
    """A set of instructions that multiply in bfloat16."""

    name: str
    needs: frozenset[str]  # CPU flags
    has_tiles: bool
    speed: float  # as a multiple of float32 FMAs. AMX has 16 at its peak, and half that from L2
    is_emulated: bool = False
    is_forced: bool = False  # for tests: it counts as taking no time

    def __str__(self) -> str:
        return f"{self.name}, emulated" if self.is_emulated else self.name

    @property
    def macros(self) -> dict[str, int]:
        return {"BF16": 1 + self.has_tiles, "BF16_IS_EMULATED": self.is_emulated}

    def time_share(self, rows: int, vectors: int, depth: int, adjacent: bool) -> float:
        """Estimate a GEMM's time, packing included, as a share of its time in float32.

        B has `vectors` of columns. With `adjacent`, A's row stride is 1.
        """
        terms = rows * depth
        padded = round_up(rows, LANES) * round_up(depth, 2 * LANES)
        multiplying = (padded if self.has_tiles else terms) * vectors / self.speed
        packing_a = padded / LANES * (_ROUNDING + _TRANSPOSING * adjacent)
        packing_b = round_up(depth, 2 * LANES) * vectors * _ROUNDING
        storing_tiles = self.has_tiles * rows * vectors * _ROUNDING
        total = multiplying + packing_a + packing_b + storing_tiles
        return 0 if self.is_forced else total / (terms * vectors)

    def pays(self, rows: int, vectors: int, depth: int, adjacent: bool) -> bool:
        return depth >= LEAST_DEPTH and self.time_share(rows, vectors, depth, adjacent) < WORTHWHILE


_SETS = (
    Bf16("amx", frozenset({"avx512_bf16", "amx_tile", "amx_bf16"}), has_tiles=True, speed=8),
    Bf16("avx512", frozenset({"avx512_bf16"}), has_tiles=False, speed=2),
)
BY_NAME = {one.name: one for one in _SETS} | {
    f"emulated-{one.name}": one._replace(needs=frozenset(), is_emulated=True) for one in _SETS
}


def choose_bf16(isa: Isa) -> Bf16:
    """The fastest instructions of this CPU, or those that `NEONISH_BF16` names."""
    asked = os.environ.get("NEONISH_BF16", "").lower()
    if asked and asked not in BY_NAME:
        raise ValueError(f"NEONISH_BF16 is {asked!r}, and not one of {', '.join(BY_NAME)}")
    flags = set(machine.cpu_field("flags").split())
    for one in [BY_NAME[asked]] if asked else _SETS:
        if one.is_emulated:
            return one
        if not one.needs <= flags:
            cpu = machine.cpu_field("model name") or "this CPU"
            reason = f"{cpu} lacks {', '.join(sorted(one.needs - flags))}"
        elif isa.name != "avx512":
            reason = f"the instruction set is held to {isa.name}"
        elif one.has_tiles and not _may_use_tiles():
            reason = f"Linux does not let this process use AMX ({os.strerror(ctypes.get_errno())})"
            break  # where there is AMX, the dot products are no faster than float32
        else:
            return one
    raise BackendUnavailable(
        f"bf16 on mkl needs AVX-512 BF16 or AMX, and {reason}. Use the precision fp32. To see what "
        "bf16 does to the results, set NEONISH_BF16=emulated-avx512, which is slower than fp32"
    )


def _may_use_tiles() -> bool:
    """Ask Linux for room for the AMX tiles in the threads' saved state. True if it is granted."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return ctypes.CDLL(None, use_errno=True).syscall(*request) == 0
