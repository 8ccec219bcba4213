"""The reference: each op in NumPy. It is the `cpu` backend, and in float64 the checker's oracle.

A kernel here is a function of arrays, with the op's attributes as keywords. It computes in the
type of its inputs and leaves them unchanged.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from neonish.core.decomposition import decomposed
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.op import OPS, Op

F = TypeVar("F", bound=Callable[..., Any])


class _Kernels(dict[str, Callable[..., Any]]):
    """A composite needs no kernel here: its decomposition defines it."""

    def __missing__(self, name: str) -> Callable[..., Any]:
        if not OPS[name].composite:
            raise KeyError(name)
        return partial(_of_composite, OPS[name])


_KERNELS = _Kernels()


def reference(*ops: str) -> Callable[[F], F]:
    """Register a function as the reference for `ops`, by default for the op with its name."""

    def add(function: F) -> F:
        _KERNELS.update(dict.fromkeys(ops or [function.__name__], function))
        return function

    return add


@cache
def functions() -> Mapping[str, Callable[..., Any]]:
    package = importlib.import_module(f"{__name__}.kernels")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _KERNELS


def _of_composite(op: Op, *arrays: np.ndarray, **attrs: Any) -> Any:
    graph = decomposed(op, [Value(x.shape, x.dtype) for x in arrays], attrs)
    known = interpret(graph.nodes, dict(zip(graph.inputs, arrays, strict=True)))
    results = tuple(known[value] for value in graph.outputs)
    return results if len(results) > 1 else results[0]


def evaluate(node: Node, inputs: Sequence[np.ndarray], widen: bool = False) -> list[np.ndarray]:
    """The outputs of a node, fused or not. With `widen`, every float is a float64."""
    known = interpret(node.members, dict(zip(node.inputs, inputs, strict=True)), widen)
    return [known[value] for value in node.outputs]


def interpret(
    nodes: Iterable[Node], inputs: Mapping[Value, np.ndarray], widen: bool = False
) -> dict[Value, np.ndarray]:
    """Run `nodes`, and return every value."""

    def typed(value: Value, array: Any) -> np.ndarray:
        return np.asarray(array).astype(
            np.float64 if widen and is_float(value.dtype) else value.dtype, copy=False
        )

    with np.errstate(all="ignore"):
        known = {value: typed(value, array) for value, array in inputs.items()}
        for node in (member for outer in nodes for member in outer.members):
            returned = functions()[node.op](*(known[value] for value in node.inputs), **node.attrs)
            results = returned if isinstance(returned, tuple) else (returned,)
            for value, result in zip(node.outputs, results, strict=True):
                known[value] = typed(value, result)
                assert known[value].shape == value.shape, (node.op, known[value].shape, value)
    return known
