"""The known-answer test, which a backend must pass before it is returned to the user.

A mismatched library or a miscompiled kernel is then refused at once, and not found by training.
The operands are small integers, so the answers are exact in every precision.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from neonish import ops
from neonish.backends.base import Backend
from neonish.core.context import scoped
from neonish.core.graph import Origin
from neonish.errors import BackendUnavailable, SlowPathWarning

_TOLERANCE = 0.25  # Winograd rounds even integers, and a wrong term is off by 1 or more
_passed: set[Hashable] = set()

#: (op, operands, answer). The answers are worked out in integers, by no code of a backend.
Question = tuple[Callable[..., Any], list[np.ndarray], np.ndarray]


class WrongAnswer(BackendUnavailable):
    """A backend has started, but fails its known-answer test."""


def _small_integers(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.RandomState(0)
    return [rng.randint(-2, 3, shape) for shape in shapes]


def _convolved(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    y = np.zeros((len(x), *np.subtract(x.shape[2:], w.shape[2:]) + 1, len(w)), int)
    for tap in np.ndindex(w.shape[2:]):
        window: Any = (..., *map(slice, tap, np.add(tap, y.shape[1:-1])))
        y += np.moveaxis(x[window], 1, -1) @ w[(..., *tap)].T
    return np.moveaxis(y, -1, 1)


def _quick_questions() -> Iterator[Question]:
    a, b, x, w = _small_integers((2, 5, 19), (2, 19, 7), (2, 3, 6, 6), (5, 3, 3, 3))
    yield ops.matmul, [a[0], b[0]], a[0] @ b[0]
    yield ops.matmul, [a, b], a @ b  # on `mkl`, a batched GEMM uses another library
    yield ops.conv2d, [x, w], _convolved(x, w)
    yield ops.relu, [np.array([-1, 2, np.nan])], np.array([0, 2, np.nan])


def _bf16_questions() -> Iterator[Question]:
    """Each way to pack an operand, with whole and partial tiles, and the rounding of both."""
    a, b, x, w = _small_integers((53, 75), (71, 75), (2, 3, 9, 9), (37, 3, 3, 3))
    given_a, given_b = a.astype(float), b.astype(float)
    given_a[0, :3], a[0, :3] = (257, 259, -515), (256, 260, -516)  # two ties, which go to even
    given_b[0, -3:], b[0, -3:] = (257, 259, -515), (256, 260, -516)
    answer = (a @ b.T).astype(float)
    given_a[1, 1] = answer[1] = np.nan
    yield ops.matmul, [given_a, given_b.T], answer
    yield ops.linear, [given_a, given_b, b[:, 0]], answer + b[:, 0]
    yield ops.conv2d, [257 * x, w], _convolved(256 * x, w)


def threaded_questions() -> Iterator[Question]:
    """For `doctor`: large enough that our kernels and each library share them among threads."""
    a, b = _small_integers((512, 256), (384, 256))
    answer = a @ b.T
    yield ops.linear, [a, b], answer
    yield ops.linear, [a, b, b[:, 0]], answer + b[:, 0]
    yield ops.matmul, [np.stack([a, -a]), np.stack([b.T, b.T])], np.stack([answer, -answer])
    x, w = _small_integers((8, 16, 6, 10, 10), (16, 16, 3, 3, 3))
    yield ops.conv3d, [x, w], _convolved(x, w)
    yield ops.conv2d, [x[:, :, 0], w[:, :, 0]], _convolved(x[:, :, 0], w[:, :, 0])


def first_wrong_answer(backend: Backend, questions: Iterable[Question]) -> str | None:
    """A description of the first wrong answer of `backend`, or None."""
    with backend, scoped(trace=None, recording=False, origin=Origin()), warnings.catch_warnings():
        warnings.simplefilter("ignore", SlowPathWarning)
        for op, operands, answer in questions:
            got = op(*(backend.array(operand, backend.dtype) for operand in operands)).get()
            wrong = ~np.isclose(got, answer, rtol=0, atol=_TOLERANCE, equal_nan=True)
            if wrong.any():
                first, right = got[wrong][0], answer[wrong][0]
                return f"{op.__name__} gives {first:g} where the answer is {right:g}"
    backend._warned.clear()  # the warnings were not shown, so the user's own ops still get theirs
    return None


def _first_wrong_at_start(backend: Backend) -> str | None:
    wrong = first_wrong_answer(backend, _quick_questions())
    if not wrong and backend.precision == "bf16" and not backend.lowers_every_gemm:
        with backend.lowering_all():
            wrong = first_wrong_answer(backend, _bf16_questions())
    return wrong


def require_known_answers(backend: Backend) -> Backend:
    """Return `backend`, or raise `WrongAnswer`. A process tests each set-up once."""
    setup = type(backend), backend.dtype, backend.precision, backend.threads, backend.device_id
    if setup not in _passed and (wrong := _first_wrong_at_start(backend)):
        versions = "; ".join(f"{name} {v}" for name, v in backend.describe().items())
        raise WrongAnswer(
            f"the {backend.name} backend fails its known-answer test: {wrong}. The install is "
            f"broken ({versions}); reinstall those libraries, and run `neonish doctor`"
        )
    _passed.add(setup)
    return backend
