"""Follow a NaN or an infinity in a plan's results back to where it arose."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neonish.checking.audit import LEAST_WORK, Sampler
from neonish.checking.blame import backend_error, data_error, model_error
from neonish.checking.inspection import Inspection
from neonish.compiler.fuse_horizontally import part_making
from neonish.compiler.plan import Plan
from neonish.core.buffer import Buffer
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import PLAIN, Layout
from neonish.core.op import communicates
from neonish.core.tensor import Tensor
from neonish.errors import NumericalError, Step, describe_step

if TYPE_CHECKING:
    from neonish.backends.base import Backend

FINITE, INFINITE, NAN = range(3)


def severity(backend: Backend, buffer: Buffer, value: Value, layout: Layout = PLAIN) -> int:
    """`NAN` if a tensor has one, and else `INFINITE` or `FINITE`."""
    if not is_float(value.dtype):
        return FINITE
    array = backend.borrow(buffer, value, layout)
    return FINITE if np.isfinite(array).all() else NAN if np.isnan(array).any() else INFINITE


def severity_of(tensor: Tensor) -> int:
    return severity(tensor.backend, tensor.buffer, tensor.value, tensor.layout)


class _Source(NamedTuple):
    """The first node that made a value that is not finite, or that read one from outside."""

    node: Node
    read: Buffer | None


def explain(plan: Plan, stage: int, step: Step) -> NumericalError | None:
    """Run a stage that has been fed, node by node, and blame what fails its finiteness test.

    A node that turns finite numbers into others is checked whole, and the rest by samples. None
    means that all is finite this time.
    """
    backend, sampler = plan.backend, Sampler()
    sources: dict[int, _Source] = {}  # by the address of the value
    culprit: _Source | None = None
    errors: list[NumericalError] = []

    def severities(values: tuple[Value, ...]) -> list[int]:
        return [severity(backend, plan.buffer(v), v, plan.layouts[v]) for v in values]

    for launcher in plan.stages[stage].launchers:
        node = launcher.node
        if communicates(node) or errors:  # other workers are waiting for the rest
            backend.launch(launcher.calls)
            continue
        given, source = severities(node.inputs), _Source(node, None)
        if worst := max(given, default=FINITE):
            read = plan.buffer(node.inputs[given.index(worst)])
            source = sources.get(read.address) or _Source(node, read)
            if any(member.op == "all_finite" for member in node.members):
                culprit = culprit or source
        inspection = Inspection(backend, launcher)
        backend.launch(launcher.calls)
        made = severities(node.outputs)
        work = None if max(made, default=FINITE) > worst else LEAST_WORK
        if fault := sampler.fault(inspection, step, work, is_first=True):
            errors.append(backend_error(fault))
        for value, is_bad in zip(node.outputs, made, strict=True):
            sources.pop(plan.buffer(value).address, None)
            if is_bad:
                maker = part_making(node, value) if source.node is node else source.node
                sources[plan.buffer(value).address] = source._replace(node=maker)
    return errors[0] if errors else _blame(plan, culprit, step) if culprit else None


def _blame(plan: Plan, source: _Source, step: Step) -> NumericalError:
    address = source.read.address if source.read else None
    held = (t for t in plan.captured_by(0) if t.buffer.address == address)
    if (tensor := next(held, None)) is not None:
        return state_error(tensor, source.node, step)
    arguments = [
        ("input", x.get())
        for x in plan.stages[0].inputs
        if x.buffer.address == address or not severity_of(x)
    ]
    return data_error(arguments, source.node, step) or model_error("a result", source.node, step)


def state_error(tensor: Tensor, reader: Node, step: Step) -> NumericalError:
    """For a parameter, or another tensor that the function holds, that is not finite."""
    layer = tensor.layer or reader.origin.layer
    name = f"'{tensor.name}'" if tensor.name else f"a tensor of {tensor.value}"
    owner = f" of layer '{layer}'" if layer else ""
    return NumericalError(
        f"{describe_step(step)}: {name}{owner} holds a NaN or an infinity. The model is to blame: "
        "go back to weights that are finite.",
        step,
        layer or None,
        reader.origin.phase,
        "model",
    )
