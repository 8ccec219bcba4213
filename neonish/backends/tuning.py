"""Choose among kernels by timing them, for `tune=True`.

Each choice is recorded in the kernel cache, so that later runs on the machine repeat it, and with
it their results.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from neonish.backends.codegen.cache import cached_file
from neonish.compiler.kernel import Call, Kernel
from neonish.core.buffer import Buffer
from neonish.core.graph import Node, Value
from neonish.core.layout import Layouts

if TYPE_CHECKING:
    from neonish.backends.base import Backend

ROUNDS = 5


def fastest(backend: Backend, node: Node, offered: Layouts, kernels: Sequence[Kernel]) -> Kernel:
    """The kernel that takes least time, counting the changes of layout that its inputs need."""
    names = [kernel.name for kernel in kernels]

    def record(path: Path) -> None:
        trials = [
            _calls(backend, node, kernel) + _conversions(backend, node, offered, kernel)
            for kernel in kernels
        ]
        best_ms = np.min([backend.time_ms(trials) for _ in range(ROUNDS)], axis=0)
        path.write_text(names[best_ms.argmin()])

    identity = repr((backend.describe(), backend.precision, node.signature(), offered, names))
    recorded = cached_file(f"tuned-{node.op}.txt", identity, record).read_text()
    return kernels[names.index(recorded) if recorded in names else 0]


def _conversions(backend: Backend, node: Node, offered: Layouts, kernel: Kernel) -> list[Call]:
    calls = []
    for value, has, needs in zip(node.inputs, offered, kernel.input_layouts, strict=True):
        if has != needs:
            convert = Node(
                "convert", (value,), (Value(value.shape, value.dtype),), {"layout": needs}
            )
            calls += _calls(backend, convert, backend.kernel_for(convert, (has,)))
    return calls


def _calls(backend: Backend, node: Node, kernel: Kernel) -> list[Call]:
    """The kernel's calls, on zeros of its own."""

    def zeros(nbytes: int) -> Buffer:
        return backend.zeros(nbytes, np.uint8).buffer

    inputs = map(Value.nbytes, node.inputs, kernel.input_layouts)
    outputs = map(Value.nbytes, node.outputs, kernel.output_layouts)
    operands = kernel.operands([*map(zeros, inputs)], [*map(zeros, outputs)], zeros)
    backend.build([kernel])
    # The last call only keeps the memory alive for as long as the others.
    return [*kernel.calls(operands), lambda: operands]
