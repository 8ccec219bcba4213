"""Let a convolution make its input, by a sweep of norm.c, a few rows before it gathers them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.calls import NativeCall
from neonish.backends.mkl.conv.methods import Method
from neonish.backends.mkl.conv.problem import Problem
from neonish.backends.mkl.conv.schedule import Schedule
from neonish.backends.mkl.kernels.norm import read_norm
from neonish.core.buffer import Buffer
from neonish.core.graph import Node, Value


class Prologue:
    def __init__(self, backend: MklBackend, members: Sequence[Node]) -> None:
        self._backend, self._entry = backend, members[0].op
        self._pointers, self._constants = read_norm(backend, members)
        self.source, self.image = backend.source("norm.c"), members[-1].output
        images = (value for value in self._pointers.values() if value.ndim > 1)
        self.ingredients = [value for value in images if value is not self.image]

    def call(self, buffers: Mapping[Value, Buffer]) -> NativeCall:
        """For all of the image at once."""
        pointers = {name: buffers[value] for name, value in self._pointers.items()}
        return self._backend.call(self.source, self._entry, **pointers, **self._constants)

    def arguments(
        self, call: NativeCall, method: Method, buffers: Mapping[Value, Buffer]
    ) -> dict[str, Any]:
        """Those of conv.h with which it makes that call in pieces."""
        names = "ingredient", "other_ingredient"
        return {
            "prologue": self._backend.symbol(self.source, f"{self._entry}_run"),
            "prologue_args": call.arguments[0],
            "band_step": method.band_step,
            "band_lead": method.band_lead,
            **{name: buffers[value] for name, value in zip(names, self.ingredients, strict=False)},
        }


def runs_in_pieces(p: Problem, method: Method, plan: Schedule, lanes: int) -> bool:
    """Is each row gathered by one thread only? Otherwise the whole image is made beforehand."""
    splits_samples = p.samples % plan.arguments["band_parts"]
    if p.groups > 1:
        return not splits_samples
    if p.is_weight_grad:
        return plan.arguments["chunk_blocks"] * lanes >= p.channels
    bands_overlap = method.band_lead or p.padding[0]
    return plan.arguments["panel_parts"] == 1 and not (bands_overlap and splits_samples)
