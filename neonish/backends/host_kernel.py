"""Kernels that are NumPy functions: the reference's, and those that users supply."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.backends import reference
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import CONTIGUOUS, Layout

if TYPE_CHECKING:
    from neonish.backends.base import Backend


def numpy_kernel(
    name: str,
    backend: Backend,
    node: Node,
    offered: tuple[Layout, ...],
    function: Callable[..., Any],
) -> Kernel:
    """A kernel that reads its inputs as they are, calls `function` and writes the results."""
    layout = node.attrs["layout"] if node.op == "convert" else CONTIGUOUS

    def bind(operands: Operands) -> list[Call]:
        def call() -> None:
            results = function(*map(backend.borrow, operands.inputs, node.inputs, offered))
            for buffer, value, result in zip(operands.outputs, node.outputs, results, strict=True):
                backend.write(buffer, value, result, layout)

        return [call]

    return Kernel(name, bind, offered, [layout])


def host_kernel(backend: Backend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    return numpy_kernel("reference", backend, node, offered, lambda *x: reference.evaluate(node, x))


def override_kernel(
    backend: Backend, node: Node, offered: tuple[Layout, ...], function: Callable[..., Any]
) -> Kernel:
    def guarded(*arrays: np.ndarray) -> list[np.ndarray]:
        returned = function(*(array.copy() for array in arrays), **node.attrs)
        results = [np.asarray(r) for r in (returned if len(node.outputs) > 1 else [returned])]
        got, wanted = [r.shape for r in results], [value.shape for value in node.outputs]
        if got != wanted:
            raise ValueError(f"the override of {node.op} returned the shapes {got}, not {wanted}")
        return results

    name = f"override:{getattr(function, '__name__', type(function).__name__)}"
    return numpy_kernel(name, backend, node, offered, guarded)
