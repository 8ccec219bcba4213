"""An inference graph for any batch size, as plain data that can be stored and replayed.

Values are numbered: first the inputs and their lengths, then the arrays, then each step's outputs.
A stored graph names ops and holds no code. `neonish.formats.graph_capture` makes one from a model.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from neonish.core import tree
from neonish.core.context import context, scoped
from neonish.core.dispatch import apply_many
from neonish.core.dtypes import INT32, INT64, is_bfloat16, is_float
from neonish.core.graph import Origin, Value
from neonish.core.layout import Shape
from neonish.core.op import OPS
from neonish.core.tensor import Tensor
from neonish.files.damage import reported_as
from neonish.layers.base import Layer
from neonish.layers.embedding import whole_ids
from neonish.ops.elementwise import full
from neonish.ops.indexing import require_in_range
from neonish.ops.random import draw

VERSION = 1
#: 0, 1, ..., count - 1. Not in the op table: elsewhere such a tensor is simply data.
ARANGE = "arange"
_WORD = re.compile(r"\w{1,32}", re.ASCII)


@dataclass(frozen=True)
class PerBatch:
    """The number `times` * batch size + `plus`."""

    times: float
    plus: float = 0


def at_batch(item: Any, batch: int) -> Any:
    """An attribute or a shape, as it is for one batch size."""
    if isinstance(item, tuple):
        return tuple(at_batch(part, batch) for part in item)
    return item.times * batch + item.plus if isinstance(item, PerBatch) else item


class Step(NamedTuple):
    """One op. Numbers among its attributes may be `PerBatch`."""

    op: str
    inputs: tuple[int, ...]
    attrs: Mapping[str, Any]
    layer: str = ""

    def attrs_at(self, batch: int) -> dict[str, Any]:
        return {name: at_batch(item, batch) for name, item in self.attrs.items()}


@dataclass(frozen=True)
class PortableGraph:
    """What a model computes in inference mode."""

    samples: tuple[Value, ...]  # of each input, without the batch axis
    arrays: Mapping[str, Any]  # tensors or arrays; a model's own by their `named_tensors` key
    steps: tuple[Step, ...]
    outputs: Any  # the number of a value, or a list or dict of such
    padded: tuple[int, ...] = ()  # the inputs that come with a length for each row

    def values(self, batch: int) -> list[Value]:
        """The shape and type of every value. A step that does not fit its inputs is refused."""
        known = [Value((batch, *sample.shape), sample.dtype) for sample in self.samples]
        known += [Value((batch,), INT32) for _ in self.padded]
        known += [Value(array.shape, array.dtype) for array in self.arrays.values()]
        for step in self.steps:
            try:
                known += _infer(step, known, batch)
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                where = Origin((step.layer,) if step.layer else ()).describe(step.op)
                raise ValueError(f"{where}, for a batch of {batch}: {error}") from None
        return known

    def output_numbers(self) -> list[int]:
        found: list[int] = []
        _map_outputs(found.append, self.outputs)
        return found

    def to_data(self) -> dict[str, Any]:
        """Everything but the contents of `arrays`, as strict JSON can hold it."""
        return {
            "version": VERSION,
            "inputs": [{"shape": list(v.shape), "dtype": v.dtype.name} for v in self.samples],
            "arrays": list(self.arrays),
            "steps": [
                {
                    "op": step.op,
                    "inputs": list(step.inputs),
                    "attrs": {name: encode_attribute(item) for name, item in step.attrs.items()},
                    "layer": step.layer,
                }
                for step in self.steps
            ],
            "outputs": self.outputs,
            "padded": list(self.padded),
        }

    @classmethod
    def from_data(cls, data: Any, arrays: Mapping[str, Any]) -> PortableGraph:
        """The inverse of `to_data`. Of `arrays`, it takes those that the graph names."""
        with reported_as("the stored graph cannot be used"):
            if data["version"] != VERSION:
                raise ValueError(
                    f"its version is {data['version']!r}, and this one reads {VERSION}"
                )
            if missing := [name for name in data["arrays"] if name not in arrays]:
                raise ValueError(f"it lacks the arrays {', '.join(map(str, missing))}")
            graph = cls(
                tuple(Value(_sizes(v["shape"]), _dtype(v["dtype"])) for v in data["inputs"]),
                {name: arrays[name] for name in data["arrays"]},
                tuple(map(_decode_step, data["steps"])),
                data["outputs"],
                _sizes(data["padded"]),
            )
            count = len(graph.values(batch=64))
            if not graph.samples or max(_sizes(graph.output_numbers())) >= count:
                raise ValueError("its inputs or outputs are missing")
            if not all(i < len(graph.samples) and graph.samples[i].ndim for i in graph.padded):
                raise ValueError("it has lengths for an input that is no sequence")
        return graph


class GraphLayer(Layer):
    """Runs a `PortableGraph` as ops. It predicts and exports, but has nothing to train."""

    def __init__(self, graph: PortableGraph, name: str | None = None) -> None:
        super().__init__(name)
        self._graph = graph
        self._tensors: dict[str, Tensor] = {}

    def build(self, in_shape: Any) -> None:
        self._tensors = {
            name: self.be.array(array, array.dtype if is_bfloat16(array.dtype) else None)
            for name, array in self._graph.arrays.items()
        }

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors

    def forward(self, x: Any) -> Any:
        graph, (known, _) = self._graph, tree.flatten(x)
        given, wanted = [part.shape[1:] for part in known], [v.shape for v in graph.samples]
        if given != wanted:
            raise ValueError(
                f"the stored graph takes samples of {', '.join(map(str, wanted))}, not "
                f"{', '.join(map(str, given))}; other shapes need the classes of its layers"
            )
        batch = len(known[0])
        graph.values(batch)
        if any(x.lengths is not None and i not in graph.padded for i, x in enumerate(known)):
            raise ValueError("the stored graph takes no lengths; those need its layers' classes")
        lengths = [_lengths_of(known[i]) for i in graph.padded]
        known = list(map(_as_type, known, (sample.dtype for sample in graph.samples)))
        known += [*lengths, *self._tensors.values()]
        for step in graph.steps:
            with scoped(origin=Origin((step.layer,)) if step.layer else context.origin):
                known += self._apply(step.op, [known[i] for i in step.inputs], step.attrs_at(batch))
        return _map_outputs(known.__getitem__, graph.outputs)

    def _apply(self, op: str, inputs: list[Tensor], attrs: dict[str, Any]) -> Sequence[Any]:
        if op == ARANGE:
            return [self.be.array(np.arange(attrs["count"], dtype=INT64))]
        if op == "find_invalid":
            require_in_range(
                "lookup", "id", inputs[0], attrs["high"], attrs["low"], attrs["ignore"]
            )
            return [None]
        if op in ("random_bits", "random_mask"):  # the stored state would repeat one draw forever
            return [draw(op, self.be.random_state, **attrs)]
        if "dtype" in attrs and is_float(np.dtype(attrs["dtype"])):
            attrs["dtype"] = self.be.dtype.name
        return apply_many(op, *inputs, **attrs)


def _as_type(x: Tensor, dtype: np.dtype) -> Tensor:
    is_ids_as_floats = is_float(x.dtype) and not is_float(dtype)
    return (whole_ids(x) if is_ids_as_floats else x).astype(x.backend.dtype_for(dtype))


def _lengths_of(x: Tensor) -> Tensor:
    return full(len(x), x.shape[1], INT32) if x.lengths is None else x.lengths


def _map_outputs(function: Any, outputs: Any) -> Any:
    if isinstance(outputs, dict):
        return {name: _map_outputs(function, part) for name, part in outputs.items()}
    if isinstance(outputs, list):
        return [_map_outputs(function, part) for part in outputs]
    return function(outputs)


def _infer(step: Step, known: list[Value], batch: int) -> Sequence[Value]:
    inputs, attrs = [known[number] for number in step.inputs], step.attrs_at(batch)
    if step.op == ARANGE:
        return [Value(_sizes([attrs["count"]]), INT64)]
    if "dtype" in attrs:
        _dtype(attrs["dtype"])
    inferred = OPS[step.op].infer(*inputs, **attrs)
    outputs = inferred if isinstance(inferred, tuple) else (inferred,)
    for value in outputs:
        _sizes(value.shape)
    return outputs


def _sizes(items: Any) -> Shape:
    if not all(type(item) is int and item >= 0 for item in items):
        raise ValueError(f"{items!r} are not whole numbers of at least 0")
    return tuple(items)


def _dtype(name: Any) -> np.dtype:
    if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", name):
        raise ValueError(f"{name!r} is not a tensor's type")
    return np.dtype(name)


def encode_attribute(item: Any) -> Any:
    if isinstance(item, tuple):
        return [encode_attribute(part) for part in item]
    if isinstance(item, PerBatch):
        return {"times_batch": item.times, "plus": item.plus}
    if isinstance(item, np.generic):
        item = item.item()
    return {"float": str(item)} if isinstance(item, float) and not math.isfinite(item) else item


def decode_attribute(item: Any) -> Any:
    if isinstance(item, list):
        return tuple(map(decode_attribute, item))
    if isinstance(item, dict) and "float" in item:
        return float(item["float"])
    if isinstance(item, dict):
        if not {type(item["times_batch"]), type(item["plus"])} <= {int, float}:
            raise ValueError(f"{item!r} is not a multiple of the batch size")
        return PerBatch(item["times_batch"], item["plus"])
    if isinstance(item, str) and not _WORD.fullmatch(item):  # attributes reach generated C
        raise ValueError(f"the attribute {item!r} is not a plain word")
    return item


def _decode_step(entry: Any) -> Step:
    op = entry["op"]
    if op != ARANGE and (op not in OPS or OPS[op].communicates or not OPS[op].in_inference):
        raise ValueError(f"{op!r} is not an op of inference in this version")
    attrs = {
        decode_attribute(name): decode_attribute(item) for name, item in entry["attrs"].items()
    }
    return Step(op, _sizes(entry["inputs"]), attrs, str(entry["layer"]))
