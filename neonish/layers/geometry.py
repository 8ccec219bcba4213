"""Read neon's ways of giving strides, padding and dilation."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence

from neonish.core.layout import Shape

Spacing = int | Sequence[int] | Mapping[str, int] | None


def spacing(given: Spacing, prefix: str, defaults: Shape) -> Shape:
    """One number for each of (depth,) height and width.

    `given` is an int for height and width, a dict with keys such as `str_h`, or a tuple.
    """
    keys = [f"{prefix}_{axis}" for axis in "dhw"]
    if isinstance(given, numbers.Integral):
        given = dict.fromkeys(keys[1:], int(given))
    if given is None or isinstance(given, Mapping):
        given = given or {}
        if unknown := set(given) - {*keys, f"{prefix}_c"}:
            raise ValueError(f"{', '.join(sorted(unknown))} is not one of {', '.join(keys)}")
        return tuple(map(given.get, keys[-len(defaults) :], defaults))
    if not isinstance(given, Sequence) or len(given) != len(defaults):
        raise ValueError(f"{given!r} is neither an int, a dict, nor {len(defaults)} numbers")
    return tuple(given)


def margins(given: Spacing | str, ndim: int) -> Shape | str:
    """Padding as one number for each axis, or "same" or "causal", which depend on the sizes."""
    if not isinstance(given, str) or given == "valid":
        return spacing(None if given == "valid" else given, "pad", (0,) * ndim)  # type: ignore[arg-type]
    if given != "same" and (given, ndim) != ("causal", 1):
        raise ValueError(
            f"padding is numbers, 'valid', 'same', or for sequences 'causal', not {given!r}"
        )
    return given


def span_of(taps: int, dilation: int) -> int:
    """The extent of a dilated window."""
    return dilation * (taps - 1) + 1


def same_padding(size: int, span: int, stride: int) -> tuple[int, int]:
    """The least padding before and after that gives ceil(size / stride) windows.

    An odd one goes after, as in TensorFlow, ONNX's SAME_UPPER and, for stride 1, PyTorch.
    """
    total = max(span - 1 - (size - 1) % stride, 0)
    return total // 2, total - total // 2
