"""A convolution's prologue and epilogue: fused image kernels that it runs in pieces."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.calls import NativeCall
from neonish.backends.mkl.conv.methods import Method
from neonish.backends.mkl.conv.problem import Problem, convolution_of, epilogue_of, prologue_of
from neonish.backends.mkl.conv.schedule import Schedule
from neonish.backends.mkl.image_code import ImageCode
from neonish.core.buffer import Buffer
from neonish.core.graph import Node, Value

_PREFETCHED = 4  # images of each stage, as in conv.h


class Stages:
    """`codes` are the generated kernels. A pooling applies a bias and a ReLU without one."""

    def __init__(self, backend: MklBackend, node: Node, problem: Problem) -> None:
        self._backend, self._problem = backend, problem
        conv, before, after = convolution_of(node), prologue_of(node), epilogue_of(node)
        self.prologue = ImageCode(backend, before, node.outputs) if before else None
        self.epilogue = None
        if after or not (problem.y_is_pooled or problem.is_weight_grad):
            bias = conv.inputs[2] if len(conv.inputs) == 3 else None
            into_raw = after[-1].output if problem.y_is_pooled else None
            self.epilogue = ImageCode(backend, after, node.outputs, conv.output, bias, into_raw)
        self.codes = [code for code in (self.prologue, self.epilogue) if code]
        self.scratch_bytes = self.epilogue.scratch_bytes if self.epilogue else 0

    def bind(
        self, method: Method, plan: Schedule, buffers: Mapping[Value, Buffer], scratch: Buffer
    ) -> tuple[list[NativeCall], dict[str, Any], object]:
        """The calls that must come first, conv.h's arguments, and what those point into."""
        first, kept = [], []
        arguments: dict[str, Any] = {}

        def link(name: str, code: ImageCode, call: NativeCall) -> None:
            images = {id(buffers[x]): buffers[x] for x in code.images}  # some share a buffer
            arguments[name] = self._backend.symbol(code.source, "the_kernel")
            arguments[f"{name}_args"] = call.arguments[0]
            arguments[f"{name}_images"] = list(images.values())[:_PREFETCHED]
            kept.append(call)

        if self.epilogue:
            pixels = math.prod(self._problem.out_size)
            link("epilogue", self.epilogue, self.epilogue.call(buffers, scratch, pixels))
        if self.prologue:
            call = self.prologue.call(buffers, scratch)
            if _runs_in_pieces(self._problem, method, plan, self._backend.lanes):
                link("prologue", self.prologue, call)
                arguments |= {"band_step": method.band_step, "band_lead": method.band_lead}
            else:
                first.append(call)
        return first, arguments, kept


def _runs_in_pieces(p: Problem, method: Method, plan: Schedule, lanes: int) -> bool:
    """True if only one thread gathers each row. If not, the whole prologue has to run first."""
    splits_samples = p.samples % plan.arguments["band_parts"]
    if p.groups > 1:
        return not splits_samples or method.bands == 1 or p.is_weight_grad
    if p.is_weight_grad:
        is_one_chunk = plan.arguments["chunk_blocks"] * lanes >= p.channels
        return is_one_chunk or bool(plan.arguments["shared_at"])
    bands_overlap = method.band_lead or p.padding[0]
    return plan.arguments["panel_parts"] == 1 and not (bands_overlap and splits_samples)
