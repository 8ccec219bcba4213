"""An ONNX graph under construction, and the table of the forms that ops take in it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import helper, numpy_helper

from neonish.formats.graph import PerBatch

#: (builder, *inputs, **attrs) -> the name of the output, or a tuple of names
Form = Callable[..., Any]
F = TypeVar("F", bound=Form)
FORMS: dict[str, Form] = {}


def form(*ops: str) -> Callable[[F], F]:
    """Register a function as the ONNX form of `ops`, by default of the op with its name."""

    def add(function: F) -> F:
        FORMS.update(dict.fromkeys(ops or [function.__name__], function))
        return function

    return add


class NoForm(Exception):
    """ONNX cannot express this use of an op. The message says which use."""


class Wire(NamedTuple):
    """A value of the ONNX graph. Its sizes are integers or `PerBatch`."""

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype


class Builder:
    """Calling it adds a node with one output, and returns that output's name.

    An input is a wire, a name, an array, or None for an optional one that is left out.
    """

    def __init__(self, inputs: Sequence[Wire], reserved: Sequence[str]) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.scope = ""  # the layer that new nodes are named after
        # The inputs of each `linear`, by its output.
        self.projections: dict[str, tuple[Wire, ...]] = {}
        self._checks: list[str] = []  # zeros whose computation fails on a bad input
        self._first_input = inputs[0]
        self._taken = Counter([*(wire.name for wire in inputs), *reserved])
        self._batch: str | None = None

    def __call__(self, op: str, *inputs: Any, **attrs: Any) -> str:
        return self.many(op, 1, *inputs, **attrs)[0]

    def many(self, op: str, count: int, *inputs: Any, **attrs: Any) -> list[str]:
        names = [self._name_of(item) for item in inputs]
        outputs = [self._fresh(f"{self.scope}/{op}") for _ in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, outputs[0], **attrs))
        return outputs

    def constant(self, array: Any, name: str | None = None) -> str:
        name = self._fresh(name or f"{self.scope}/constant")
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def cast(self, x: Any, dtype: Any) -> Any:
        if isinstance(x, Wire) and x.dtype == dtype:
            return x
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def numbers(self, items: Any, dtype: Any = np.int64) -> str:
        """A vector from a sequence, or a scalar. What follows the batch size is computed."""
        given = np.array(items, object)
        lines = [x if isinstance(x, PerBatch) else PerBatch(0, x) for x in given.flat]
        plus = np.array([line.plus for line in lines], dtype).reshape(given.shape)
        times = np.array([line.times for line in lines], dtype).reshape(given.shape)
        if not times.any():
            return self.constant(plus)
        if self._batch is None:
            self._batch = self("Gather", self("Shape", self._first_input), np.int64(0))
        batch = self._batch if times.dtype == np.int64 else self.cast(self._batch, dtype)
        return self("Add", self("Mul", batch, times), plus)

    def reshape(self, x: Any, shape: Sequence[Any]) -> str:
        free = [size for size in shape if isinstance(size, PerBatch)]
        if len(free) == 1 and 0 not in shape:  # a constant shape suits more runtimes
            shape = [-1 if size in free else size for size in shape]
        return self("Reshape", x, self.numbers(shape), **({"allowzero": 1} if 0 in shape else {}))

    def fail_if(self, condition: Any, name: str) -> None:
        """Emulate an assertion with a Gather, whose index a runtime checks, naming the node."""
        count = self("ReduceSum", self.cast(condition, np.int64), keepdims=0)
        self._checks.append(self("Gather", np.zeros(1, np.int64), count))
        self.nodes[-1].name = self._fresh(f"{self.scope}/{name}")

    def after_checks(self, y: Wire) -> str:
        """`y`, made to depend on each `fail_if`, so that no runtime leaves those out."""
        if not self._checks:
            return y.name
        zero = reduce(partial(self, "Add"), self._checks)
        return self("Reshape", y, self("Add", self("Shape", y), zero), allowzero=1)

    def _name_of(self, item: Any) -> str:
        if item is None or isinstance(item, str):
            return item or ""
        return item.name if isinstance(item, Wire) else self.constant(item)

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{self._taken[stem]}"
            self._taken[stem] += 1
        self._taken[name] = 1
        return name


def affine(size: Any, times: int = 1, plus: Any = 0) -> Any:
    """size * times + plus, where `size` and `plus` may follow the batch size."""
    a, b = (x if isinstance(x, PerBatch) else PerBatch(0, x) for x in (size, plus))
    line = PerBatch(a.times * times + b.times, a.plus * times + b.plus)
    return line if line.times else line.plus


def fixed(what: str, sizes: Sequence[Any]) -> int:
    """The product of sizes that an ONNX attribute or constant is made from."""
    if any(isinstance(size, PerBatch) for size in sizes):
        raise NoForm(f"when {what} follows the batch size")
    return math.prod(sizes)
