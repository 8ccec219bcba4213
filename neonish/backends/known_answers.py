"""A few sums with known answers, which a backend must get right before it is handed out.

A mismatched library or a miscompiled kernel is then refused at once, and not found by training.
The operands are small integers, so the answers are exact in every precision.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from neonish import ops
from neonish.backends.base import Backend
from neonish.core.context import scoped
from neonish.core.graph import Origin
from neonish.errors import BackendUnavailable, SlowPathWarning

_TOLERANCE = 0.25  # Winograd rounds even integers, and a wrong term is off by 1 or more
_passed: set[Hashable] = set()


def _questions() -> Iterator[tuple[Callable[..., Any], list[np.ndarray], np.ndarray]]:
    """(op, operands, answer). The answers are worked out in integers, by no code of a backend."""
    rng = np.random.RandomState(0)
    shapes = (2, 5, 19), (2, 19, 7), (2, 3, 6, 6), (5, 3, 3, 3)
    a, b, x, w = (rng.randint(-2, 3, shape) for shape in shapes)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
    yield ops.matmul, [a[0], b[0]], a[0] @ b[0]
    yield ops.matmul, [a, b], a @ b  # on `mkl`, a stack goes to another library
    yield ops.conv2d, [x, w], np.einsum("ncpqrs,kcrs->nkpq", windows, w)
    yield ops.relu, [np.array([-1, 2, np.nan])], np.array([0, 2, np.nan])


def require_known_answers(backend: Backend) -> Backend:
    """Return `backend`, or raise `BackendUnavailable`. A process tests each set-up once."""
    setup = type(backend), backend.dtype, backend.precision, backend.threads, backend.device_id
    if setup in _passed:
        return backend
    with backend, scoped(trace=None, recording=False, origin=Origin()), warnings.catch_warnings():
        warnings.simplefilter("ignore", SlowPathWarning)
        for op, operands, answer in _questions():
            got = op(*(backend.array(operand, backend.dtype) for operand in operands)).get()
            wrong = ~np.isclose(got, answer, rtol=0, atol=_TOLERANCE, equal_nan=True)
            if wrong.any():
                versions = "; ".join(f"{name} {v}" for name, v in backend.describe().items())
                raise BackendUnavailable(
                    f"the {backend.name} backend fails its known-answer test: {op.__name__} gives "
                    f"{got[wrong][0]:g} where the answer is {answer[wrong][0]:g}. The install is "
                    f"broken ({versions}); reinstall those libraries, and run `neonish doctor`"
                )
    backend._warned.clear()  # the warnings were not shown, so the user's own ops still get theirs
    _passed.add(setup)
    return backend
