"""Recurrent layers: one persistent kernel if the weights fit in registers, else several a step."""

from __future__ import annotations

from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neonish.backends.gpu.calls import Function
from neonish.backends.gpu.cublaslt import Gemm
from neonish.backends.gpu.gemm import GemmKernel, choose_gemm
from neonish.backends.gpu.source import MAX_ELEMENTS
from neonish.backends.gpu.table import kernels
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.buffer import Buffer
from neonish.core.graph import Node
from neonish.core.layout import Layouts, round_up
from neonish.ops.recurrent import CELLS, Sizes, named_operands

if TYPE_CHECKING:
    from neonish.backends.gpu.backend import GpuBackend

REGISTERS_PER_BLOCK, REGISTERS_PER_THREAD = 65536, 255
WORKING_REGISTERS = 48  # what a thread of the persistent kernel needs besides its weights

#: The fields of `Tensors` in recurrent.cu.
_FIELDS = "weight state lengths y tape a bias final dy dfinal da dstate previous reset"
_H_SLOT, _RESET_SLOT, _GATE_SLOT = range(3)


class _Stage(IntEnum):
    LOAD_STATE, GRU_GATES, OUTPUT, STORE_FINAL = range(4)
    LOAD_DFINAL, GATE_GRADS, RESET_GRAD, STORE_DSTATE = range(4, 8)


class _Multiply(NamedTuple):
    """A GEMM of the slots from `source` on with the weights of the gates from `gate` on."""

    gemm: GemmKernel
    source: int
    gate: int
    target: int


def _function(backend: GpuBackend, node: Node, name: str, pitch: int) -> Function:
    require(node.output.dtype == np.float32, "it is not float32")
    names = {k.upper(): node.attrs[k].upper() for k in ("cell", "activation", "gate_activation")}
    shape = {"H": Sizes.of(node).H, "PITCH": pitch, "REVERSE": node.attrs["reverse"]}
    return backend.function("recurrent.cu", name, **names, **shape)


def _tensors(node: Node, operands: Operands) -> np.ndarray:
    buffers = named_operands(node, operands.inputs, operands.outputs)
    return np.array([buffers[f].address if f in buffers else 0 for f in _FIELDS.split()], np.uint64)


@kernels.register("recurrent", "recurrent_grad")
def resident(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    N, T, H = Sizes.of(node)
    threads, registers = CELLS[node.attrs["cell"]].gates * H, round_up(H + WORKING_REGISTERS, 8)
    fits = registers <= min(REGISTERS_PER_BLOCK // round_up(threads, 128), REGISTERS_PER_THREAD)
    require(fits, "its weights do not fit into one block's registers")
    name = "resident_forward" if node.op == "recurrent" else "resident_backward"
    function = _function(backend, node, name, pitch=round_up(H, 4))
    return Kernel(
        "cuda:resident",
        lambda operands: [function.launch(N, threads, _tensors(node, operands), T)],
        sources=[function],
    )


def _step(backend: GpuBackend, node: Node, row_floats: int) -> list[_Stage | _Multiply]:
    """What is launched for each step."""
    (N, _, H), cell = Sizes.of(node), node.attrs["cell"]
    early = CELLS[cell].gates - (cell == "gru")  # the gates whose GEMM reads the previous h
    gemm = partial(Gemm, pitches=(row_floats, H, row_floats), alignment_bytes=4 if H % 4 else 16)

    def forward(source: int, gate: int, count: int) -> _Multiply:
        shape = gemm(N, count * H, H, transpose_b=True)
        return _Multiply(choose_gemm(backend, shape), source, gate, _GATE_SLOT + gate)

    def backward(gate: int, count: int, target: int) -> _Multiply:
        shape = gemm(N, H, count * H, accumulate=target == _H_SLOT)
        return _Multiply(choose_gemm(backend, shape), _GATE_SLOT + gate, gate, target)

    late: list[_Stage | _Multiply]
    if node.op == "recurrent":
        late = [_Stage.GRU_GATES, forward(_RESET_SLOT, 2, 1)] if cell == "gru" else []
        return [forward(_H_SLOT, 0, early), *late, _Stage.OUTPUT]
    late = [backward(2, 1, _RESET_SLOT), _Stage.RESET_GRAD] if cell == "gru" else []
    return [_Stage.GATE_GRADS, *late, backward(0, early, _H_SLOT)]


@kernels.register("recurrent", "recurrent_grad", rank=1)
def stepwise(backend: GpuBackend, node: Node, offered: Layouts) -> Kernel:
    (N, T, H), is_forward = Sizes.of(node), node.op == "recurrent"
    function = _function(backend, node, "step_stage", pitch=H)
    row_floats = (2 + CELLS[node.attrs["cell"]].gates) * H
    require(N * row_floats <= MAX_ELEMENTS, "the gates of one step have 2^31 elements or more")
    step = _step(backend, node, row_floats)
    gemms = [part.gemm for part in step if isinstance(part, _Multiply)]
    work_bytes = round_up(max(one.scratch_bytes for one in gemms), 256)
    first, last = (
        (_Stage.LOAD_STATE, _Stage.STORE_FINAL)
        if is_forward
        else (_Stage.LOAD_DFINAL, _Stage.STORE_DSTATE)
    )
    times = range(T)[:: 1 if is_forward != node.attrs["reverse"] else -1]

    def bind(operands: Operands) -> list[Call]:
        tensors = _tensors(node, operands)
        weight = named_operands(node, operands.inputs, operands.outputs)["weight"]
        work = _after(operands.scratch, -operands.scratch.address % 256)
        slots = _after(work, work_bytes)

        def launch(part: _Stage | _Multiply, t: int = 0) -> Call:
            if isinstance(part, _Stage):
                return function.over(N * H, tensors, slots, N, T, int(part), t)
            source, target = (_after(slots, 4 * slot * H) for slot in (part.source, part.target))
            return part.gemm.bind(source, _after(weight, 4 * part.gate * H * H), target, work)

        return [launch(first), *(launch(part, t) for t in times for part in step), launch(last)]

    return Kernel(
        "cuda:stepwise",
        bind,
        scratch_bytes=256 + work_bytes + 4 * N * row_floats,
        sources=[function, *(source for one in gemms for source in one.sources)],
        slow_because=next((one.slow_because for one in gemms if one.slow_because), None),
    )


def _after(buffer: Buffer, offset_bytes: int) -> Buffer:
    return buffer.part(offset_bytes, buffer.nbytes - offset_bytes)
