"""The backends: `cpu` (NumPy, the reference), `mkl` (oneMKL, oneDNN, own kernels) and `gpu`."""

from __future__ import annotations

import importlib
import numbers
from typing import Any

import numpy as np

from neonish.aliases import neon_names
from neonish.backends.base import Backend
from neonish.backends.known_answers import require_known_answers
from neonish.core.context import current_backend, set_default_backend
from neonish.errors import BackendUnavailable

__all__ = ["Backend", "available_backends", "cleanup_backend", "current_backend", "gen_backend"]

#: Each is imported when it is first asked for, and only then loads its libraries.
BACKENDS = {
    "cpu": "neonish.backends.cpu:CpuBackend",
    "mkl": "neonish.backends.mkl.backend:MklBackend",
    "gpu": "neonish.backends.gpu.backend:GpuBackend",
}
_ALIASES = {"cuda": "gpu"}


def gen_backend(
    backend: str = "mkl",
    rng_seed: int | None = None,
    datatype: Any = np.float32,
    batch_size: int | None = None,
    stochastic_round: bool = False,
    device_id: int | None = None,
    max_devices: int | None = None,
    compat_mode: str | None = None,
    deterministic_update: bool | None = None,
    deterministic: bool | None = None,
    *,
    precision: str | None = None,
    threads: int | None = None,
    tune: bool = False,
) -> Backend:
    """Start a backend and make it the default. One that cannot start raises `BackendUnavailable`.

    Args:
        backend: "cpu", "mkl" or "gpu" (also "cuda").
        rng_seed: for initial weights, shuffling and dropout. By default a random one.
        datatype: float32, or on `cpu` float64. float16 stands for `precision="fp16"`.
        batch_size: for the iterators that do not have their own.
        stochastic_round: must be false; no backend rounds stochastically.
        device_id: the card, on `gpu`. By default the one of this process's rank on its host.
        max_devices: accepted for neon's scripts. A process uses one card.
        compat_mode: "caffe" rounds pooled sizes up, and scales dropout in training.
        deterministic: on `gpu`, give the same bits on every run. The host backends always do.
        deterministic_update: neon's older name for `deterministic`.
        precision: "fp32", or with float32 master weights "bf16", and on `gpu` "tf32" or "fp16".
        threads: on `mkl`. By default as many as this process may use.
        tune: choose among kernels by timing them, rather than by rule.
    """
    if stochastic_round:
        raise ValueError("stochastic_round is not supported: weights are kept in float32 instead")
    if np.dtype(datatype) == np.float16:
        if precision not in (None, "fp16"):
            raise ValueError(f"datatype float16 contradicts precision {precision!r}")
        datatype, precision = np.float32, "fp16"
    created = create_backend(
        backend,
        batch_size=batch_size or None,
        rng_seed=rng_seed,
        datatype=datatype,
        precision=precision or "fp32",
        threads=threads,
        device_id=device_id,
        compat_mode=compat_mode,
        deterministic=bool(deterministic or deterministic_update),
        tune=tune,
    )
    set_default_backend(created)
    return created


def create_backend(name: str, **options: Any) -> Backend:
    """Start a backend without making it the default. The options are those of `Backend`."""
    name = _ALIASES.get(name, name)
    if name not in BACKENDS:
        raise ValueError(f"there is no backend {name!r}; choose one of {', '.join(BACKENDS)}")
    for option, least in (("batch_size", 1), ("threads", 1), ("rng_seed", 0), ("device_id", 0)):
        given = options.get(option)
        if given is not None and not (isinstance(given, numbers.Integral) and int(given) >= least):
            raise ValueError(f"{option} must be a whole number of at least {least}, not {given!r}")
    if options.get("compat_mode") not in (None, "neon", "caffe"):
        raise ValueError(f"compat_mode is 'neon' or 'caffe', not {options['compat_mode']!r}")
    module, class_name = BACKENDS[name].split(":")
    try:
        backend_class = getattr(importlib.import_module(module), class_name)
    except ImportError as error:
        raise BackendUnavailable(f"the {name} backend cannot be loaded: {error}") from error
    return require_known_answers(backend_class(**options))


def available_backends() -> list[str]:
    """The names of the backends that start on this machine."""
    names = []
    for name in BACKENDS:
        try:
            create_backend(name)
        except BackendUnavailable:
            continue
        names.append(name)
    return names


def cleanup_backend() -> None:
    """Forget the default backend. Its memory is freed once no tensor needs it."""
    set_default_backend(None)


__getattr__ = neon_names(__name__)
