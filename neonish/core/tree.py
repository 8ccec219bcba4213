"""Tuples, lists and dicts of arrays: what batches, arguments and results are made of."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from neonish.core.tensor import Tensor

_LEAF_TYPES = (np.ndarray, Tensor)


def flatten(tree: Any) -> tuple[list[Any], Hashable]:
    """The arrays and tensors in `tree`, and a hashable description of all the rest."""
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves)


def _describe(item: Any, leaves: list[Any]) -> Any:
    if isinstance(item, _LEAF_TYPES):
        leaves.append(item)
        return None
    if isinstance(item, (tuple, list)):
        return "sequence", type(item), tuple([_describe(child, leaves) for child in item])
    if isinstance(item, dict):
        return "dict", tuple(item), tuple([_describe(child, leaves) for child in item.values()])
    return "constant", type(item), item


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return _rebuild(structure, iter(leaves))


def _rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, label, content = structure
    if kind == "constant":
        return content
    children = [_rebuild(child, leaves) for child in content]
    if kind == "dict":
        return dict(zip(label, children, strict=True))
    return label(*children) if hasattr(label, "_fields") else label(children)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, [function(leaf) for leaf in leaves])
