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
