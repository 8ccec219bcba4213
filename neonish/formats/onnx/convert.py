"""From a portable graph to an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

import neonish
from neonish.core.graph import Origin
from neonish.formats.graph import PerBatch, PortableGraph, Step
from neonish.formats.graph_capture import BatchDependence, fit_line
from neonish.formats.onnx import forms, network_forms, recurrent_form  # noqa: F401
from neonish.formats.onnx.builder import FORMS, Builder, NoForm, Wire

OPSET, IR_VERSION = 18, 8
MOST_BYTES = 2**31 - 2**24  # protobuf's limit on a message, less room for the nodes
_BATCH_SIZES = 64, 65, 97


def to_onnx(graph: PortableGraph, name: str, states: int = 0) -> Any:
    """The last `states` of the graph's samples and of its outputs are recurrent state."""
    nbytes = sum(array.size * array.dtype.itemsize for array in graph.arrays.values())
    if nbytes > MOST_BYTES:
        raise ValueError(f"the weights take {nbytes / 2**30:.1f} GiB, and an ONNX file holds 2 GiB")
    kinds = [
        (_free_shape([value.shape for value in column]), column[0].dtype)
        for column in zip(*map(graph.values, _BATCH_SIZES), strict=True)
    ]
    wires: list[Wire] = []

    def define(*names: str) -> None:
        wires.extend(Wire(name, *kinds[len(wires)]) for name in names)

    results = graph.output_numbers()
    output_names = _numbered("output", len(results) - states) + _numbered("next_state", states)
    define(*_numbered("input", len(graph.samples) - states), *_numbered("state", states))
    define(*_numbered("lengths", len(graph.padded)))
    inputs = list(wires)
    builder = Builder(inputs, output_names)
    define(*(builder.constant(array, key) for key, array in graph.arrays.items()))
    numbers = []
    for step in graph.steps:
        numbers.append(len(wires))
        builder.scope = step.layer or name
        made = _convert(builder, step, [wires[number] for number in step.inputs])
        define(*(made if isinstance(made, tuple) else [made]))
    builder.scope = name
    if (least := _least_batch(graph, numbers)) > 1:
        too_few = builder("Less", builder.numbers(PerBatch(1)), np.int64(least))
        builder.fail_if(too_few, f"needs_a_batch_of_at_least_{least}")

    outputs = [wires[i]._replace(name=new) for i, new in zip(results, output_names, strict=True)]
    for number, output in zip(results, outputs, strict=True):
        checked = builder.after_checks(wires[number])
        builder.nodes.append(helper.make_node("Identity", [checked], [output.name]))
    nodes, needed = [], set(output_names)
    for node in reversed(builder.nodes):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(filter(None, node.input))
    body = helper.make_graph(
        nodes[::-1],
        name,
        [_declared(wire) for wire in inputs],
        [_declared(wire) for wire in outputs],
        [array for array in builder.initializers if array.name in needed],
    )
    return helper.make_model(
        body,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="neonish",
        producer_version=neonish.__version__,
    )


def _least_batch(graph: PortableGraph, numbers: Sequence[int]) -> int:
    """The smallest batch size for which the graph is valid. `numbers` are the steps' first outputs.

    A slice such as `x[-5:]` gives fewer rows of a small batch. So does ONNX's, but the steps that
    read it were traced for five.
    """
    read = {number for step in graph.steps for number in step.inputs}
    steps = [
        Step("copy", step.inputs, {}) if step.op == "slice" and number not in read else step
        for step, number in zip(graph.steps, numbers, strict=True)
    ]
    for batch in range(1, _BATCH_SIZES[0]):
        with suppress(ValueError):
            replace(graph, steps=tuple(steps)).values(batch)
            return batch
    return _BATCH_SIZES[0]


def _convert(builder: Builder, step: Step, inputs: Sequence[Wire]) -> Any:
    where = Origin((step.layer,) if step.layer else ()).describe(step.op)
    if step.op not in FORMS:
        raise ValueError(f"{where} has no ONNX form")
    try:
        return FORMS[step.op](builder, *inputs, **step.attrs)
    except NoForm as error:
        raise ValueError(f"{where} has no ONNX form {error}") from None


def _free_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[Any, ...]:
    try:
        return fit_line(shapes, _BATCH_SIZES)
    except BatchDependence as error:
        raise BatchDependence(f"the model cannot be given a free batch size: {error}") from None


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{i}" for i in range(count)]


def _declared(wire: Wire) -> Any:
    def size(item: Any) -> Any:
        return "batch" if item == PerBatch(1) else None if isinstance(item, PerBatch) else item

    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(wire.dtype))
    return helper.make_tensor_value_info(wire.name, dtype, [size(item) for item in wire.shape])
