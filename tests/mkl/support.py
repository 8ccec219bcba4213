"""Start `mkl` on a chosen instruction set, and run one of its kernels between fences."""

import numpy as np
import pytest

from neonish.backends.mkl import machine
from tests.conftest import start_backend

FENCE_BYTES, FENCE = 4096, 0xFF  # as floats these are NaN, so reading them shows as well


def start(isa=None, monkeypatch=None, **options):
    if isa:
        if isa not in machine.usable_isas():
            pytest.skip(f"this CPU lacks {isa}")
        start_backend("mkl")  # oneMKL and oneDNN would keep the first limit that they are given
        monkeypatch.setenv("NEONISH_ISA", isa)
    return start_backend("mkl", **options)


def run_kernel(backend, node, kernel, arrays):
    """Run one kernel with fences around all of its memory, and return its outputs."""
    blocks = []

    def fenced(nbytes):
        block = backend.array(np.full(nbytes + 2 * FENCE_BYTES, FENCE, np.uint8))
        blocks.append(block)
        return block.buffer.part(FENCE_BYTES, nbytes)

    inputs = list(zip(node.inputs, kernel.input_layouts, strict=True))
    outputs = list(zip(node.outputs, kernel.output_layouts, strict=True))
    operands = kernel.operands(
        [fenced(value.nbytes(layout)) for value, layout in inputs],
        [fenced(value.nbytes(layout)) for value, layout in outputs],
        fenced,
    )
    for buffer, (value, layout), array in zip(operands.inputs, inputs, arrays, strict=True):
        backend.write(buffer, value, array, layout)
    backend.build([kernel])
    backend.launch(kernel.calls(operands))
    for data in (block.get() for block in blocks):
        fences = np.concatenate([data[:FENCE_BYTES], data[len(data) - FENCE_BYTES :]])
        assert (fences == FENCE).all(), f"{kernel.name} wrote outside its memory"
    return [backend.read(b, *output) for b, output in zip(operands.outputs, outputs, strict=True)]


def assert_close(got, expected, what, bound=8e-6):
    error = np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1)
    assert error <= bound, f"{what}: relative L2 error {error:.2g}"
