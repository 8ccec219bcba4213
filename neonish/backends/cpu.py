"""The `cpu` backend: every op on the NumPy reference, with no fusion and no layouts."""

from __future__ import annotations

from neonish.backends.host import HostBackend


class CpuBackend(HostBackend):
    name = "cpu"
    float_types = ("float32", "float64")
