"""The details of a run that a bug report needs to reproduce it."""

from __future__ import annotations

import platform
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_info

import neonish
from neonish.backends.mkl.machine import cpu_field

if TYPE_CHECKING:
    from neonish.backends.base import Backend


@dataclass(frozen=True)
class Environment:
    """The version, backend, hardware and settings of a run. Printed, it is one line."""

    version: str
    backend: str
    precision: str
    device: str  # the CPU or the card
    instruction_set: str
    threads: int
    batch_size: int | None  # None for a run that has no batch
    seed: int

    @classmethod
    def of(cls, backend: Backend, batch_size: int | None = None) -> Environment:
        """The environment of a run on `backend`."""
        told = backend.describe()
        # A backend without kernels computes with NumPy, whose BLAS chooses these for itself.
        pools = () if backend.kernels else threadpool_info()
        blas: dict[str, Any] = next(
            (pool for pool in pools if pool["internal_api"] == "openblas"), {}
        )
        return cls(
            neonish.__version__,
            backend.name,
            "fp64" if backend.dtype == "float64" else backend.precision,
            told.get("card") or cpu_field("model name") or platform.machine(),
            told.get("instruction set") or blas.get("architecture") or platform.machine(),
            blas.get("num_threads", backend.threads),
            batch_size,
            int(backend.rng_seed),
        )

    def as_dict(self) -> dict[str, Any]:
        """The same facts as plain data."""
        return asdict(self)

    def __str__(self) -> str:
        batch = "" if self.batch_size is None else f"batch {self.batch_size}, "
        return (
            f"neonish {self.version}, backend {self.backend}, {self.precision}, {self.device}, "
            f"instruction set {self.instruction_set}, threads {self.threads}, {batch}"
            f"seed {self.seed}"
        )
