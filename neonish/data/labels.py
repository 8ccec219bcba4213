"""From labels as they are stored to class numbers, and the split for validation."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.data import limits
from neonish.data.files import some, tidy, warn, warn_of_lookalikes
from neonish.data.layout import LABEL_NAMES
from neonish.data.source import RawData, words

MANY_CLASSES = 30  # more whole numbers than this may be amounts
_WHOLE = re.compile(r"-?[0-9]{1,18}")


def encode_labels(
    name: str, source: RawData, classes: Sequence[str] | None = None, regression: bool | None = None
) -> tuple[list[str] | None, dict[str, np.ndarray]]:
    """The class names, and each part's int32 labels; or None and real-valued targets.

    Args:
        classes: the names in the order of a trained model's outputs.
        regression: whether numbers are targets. By default those with fractions are.
    """
    stored = {part: _flat(content.labels) for part, content in source.parts.items()}
    if regression or any(map(_is_real, stored.values())):
        return None, {part: _targets(name, y) for part, y in stored.items()}
    coded = {part: _distinct(name, y, source.classes) for part, y in stored.items()}
    found = {label for names, _ in coded.values() for label in names}
    if classes is None:
        if regression is None and not source.classes:
            _refuse_amounts(name, source, stored["train"], found)
        classes = source.classes or _ordered(found)
        _check_classes(name, source, classes, found, trained=coded["train"][0])
    if unknown := sorted(found - set(classes)):
        raise ValueError(f"{name} has classes that the model does not know: {some(unknown)}")
    numbers = {label: number for number, label in enumerate(classes)}
    return list(classes), {
        part: np.array([numbers[label] for label in names], np.int32)[codes]
        for part, (names, codes) in coded.items()
    }


def _flat(labels: Any) -> np.ndarray:
    """A column, or one-hot rows, as a vector."""
    y = np.array(labels, object) if isinstance(labels, list) else np.asarray(labels)
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    is_binary = y.ndim == 2 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all()
    return y.argmax(axis=1) if is_binary and (y.sum(1) == 1).all() else y


def _is_real(y: np.ndarray) -> bool:
    return y.ndim > 1 or (y.dtype.kind == "f" and not np.all(np.isfinite(y) & (y == np.floor(y))))


def _targets(name: str, y: np.ndarray) -> np.ndarray:
    if y.dtype.kind not in "biuf":
        raise ValueError(f"{name}: targets must be numbers, or one label for each sample")
    is_usable = (np.abs(y) <= np.finfo(np.float32).max).reshape(len(y), -1).all(axis=1)
    if not is_usable.all():
        raise ValueError(f"{name}: the target in row {is_usable.argmin()} is not finite in float32")
    return (y[:, None] if y.ndim == 1 else y).astype(np.float32)


def _distinct(name: str, y: np.ndarray, classes: list[str] | None) -> tuple[list[str], np.ndarray]:
    """The labels that occur, as text, and for each sample its position among them."""
    if y.dtype.kind not in "biufOSU":
        raise ValueError(f"{name}: labels must be numbers or text, not {y.dtype}")
    if y.dtype.kind == "O":  # sorting a million objects takes seconds
        positions = {value: number for number, value in enumerate(sorted(set(y)))}
        values, codes = np.array(list(positions), object), np.array([positions[v] for v in y])
    else:
        values, codes = np.unique(y, return_inverse=True)
    if len(values) > limits.MAX_CLASSES:
        raise ValueError(
            f"{name} has {len(values):,} classes; the limit is {limits.MAX_CLASSES:,}, and amounts "
            "need --regression"
        )
    if y.dtype.kind in "OSU":
        texts = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.tolist()]
        return list(map(tidy, texts)), codes
    if classes is None:
        return [str(int(value)) for value in values], codes
    if len(wrong := np.flatnonzero((y < 0) | (y >= len(classes)))):
        raise ValueError(
            f"{name}: the label {y[wrong[0]]} in row {wrong[0]} is none of its "
            f"{len(classes)} classes"
        )
    return [classes[int(value)] for value in values], codes


def _refuse_amounts(name: str, source: RawData, y: np.ndarray, found: set[str]) -> None:
    """Refuse many distinct integers unless they look like class numbers rather than amounts.

    Classes count from 0 or 1 with few gaps, or recur in a column that is named like labels.
    """
    if len(found) <= MANY_CLASSES or not all(map(_WHOLE.fullmatch, found)):
        return
    if y.dtype.kind in "OSU" and not source.heading:  # the names of folders or files
        return
    numbers = sorted(map(int, found))
    recur = len(y) >= 2 * len(found)
    is_counted = numbers[0] in (0, 1) and 10 * len(found) >= 9 * numbers[-1]
    column = source.heading.labels[0] if source.heading else None
    has_label_name = "_".join(words(column or "")) in set(LABEL_NAMES) - {"target"}
    if (is_counted and (recur or has_label_name or not column)) or (has_label_name and recur):
        return
    raise ValueError(
        f"{name}: the labels{f' in column {column!r}' if column else ''} are {len(found):,} "
        f"different numbers from {numbers[0]} to {numbers[-1]}; give --regression if they are "
        "amounts, or --no-regression if they are classes"
    )


def _ordered(found: set[str]) -> list[str]:
    """Sort integers by value, filling a few gaps so that label 3 is output 3, and names as text."""
    if not all(map(_WHOLE.fullmatch, found)):
        return sorted(found)
    ordered = sorted(found, key=lambda label: (int(label), label))
    counted = [str(number) for number in range(min(int(ordered[-1]) + 1, 2 * len(found)))]
    return counted if ordered[0] == "0" and found <= set(counted) else ordered


def _check_classes(
    name: str, source: RawData, classes: Sequence[str], found: set[str], trained: list[str]
) -> None:
    if len(classes) < 2:
        hint = f" ({source.note})" if source.note else ""
        raise ValueError(f"{name} has only the class {classes[0]!r}{hint}: nothing can be learnt")
    if len(set(classes)) < len(classes):
        raise ValueError(f"{name} has two classes of one name")
    warn_of_lookalikes(name, found, "classes")
    if unseen := sorted(found - set(trained)):
        warn(f"{name}: there are no training samples of {some(unseen)}")


def split(
    count: int,
    share: float,
    labels: np.ndarray | None = None,
    groups: Any = None,
    seed: int | np.ndarray = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Rows for training and for validation, which gets about `share` of each class.

    No group is on both sides. A group counts for the class of its first row, and the last group
    of a class stays in training.

    Args:
        seed: for the order in which groups are taken, or a key for each row that gives it.
    """
    groups = np.array(groups, object) if isinstance(groups, list) else groups
    group_of = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    group_of = group_of.reshape(count)
    _, first_rows, sizes = np.unique(group_of, return_index=True, return_counts=True)
    strata = np.zeros(len(sizes), int) if labels is None else labels[first_rows]
    # the split by position must not change: models rely on it
    by_keys = isinstance(seed, np.ndarray)
    if isinstance(seed, np.ndarray):
        order = np.argsort(seed[first_rows], kind="stable")
    else:
        order = np.random.RandomState(seed).permutation(len(sizes))
    order = order[np.argsort(strata[order], kind="stable")]
    if by_keys and labels is not None:  # a class that leads no group keeps one for training
        rows = np.flatnonzero(~np.isin(labels, strata))
        kept = group_of[rows[np.unique(labels[rows], return_index=True)[1]]]
        order = order[~np.isin(order, kept)]
    is_held = np.zeros(len(sizes), bool)
    owed = 0.0  # what rounding left over is passed on to the next class
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        taken = np.concatenate([[0], np.cumsum(sizes[members])])
        wanted = share * taken[-1] + min(max(owed, -1), share * taken[-1] + 1)
        number = np.abs(taken[:-1] - wanted).argmin() if len(members) else 0
        is_held[members[:number]] = True
        owed += share * taken[-1] - taken[number]
    if not is_held.any():  # groups too large for the share: one is better than none
        spare = order[np.bincount(strata)[strata[order]] > 1]
        is_held[spare[np.argsort(sizes[spare], kind="stable")[:1]] if by_keys else spare[:1]] = True
    return np.flatnonzero(~is_held[group_of]), np.flatnonzero(is_held[group_of])
