"""Follow a NaN or an infinity in a plan's results back to where it arose."""

from __future__ import annotations

from neonish.checking.audit import LEAST_WORK, Sampler
from neonish.checking.blame import backend_error, data_error, model_error
from neonish.checking.inspection import Inspection
from neonish.checking.nan_tracer import NanSource, NanTracer, severity
from neonish.compiler.plan import Plan
from neonish.core.graph import Node
from neonish.core.op import communicates
from neonish.core.tensor import Tensor
from neonish.errors import NumericalError, Step, describe_step


def severity_of(tensor: Tensor) -> int:
    return severity(tensor.backend, tensor.buffer, tensor.value, tensor.layout)


def explain(plan: Plan, stage: int, step: Step) -> NumericalError | None:
    """Rerun a stage node by node, and return an error that blames its non-finite result.

    A node that turns finite inputs into non-finite outputs is checked in full, and the others by
    samples. None means that everything is finite this time.
    """
    backend, sampler, tracer = plan.backend, Sampler(), NanTracer(plan)
    fault = None
    for launcher in plan.stages[stage].launchers:
        if communicates(launcher.node) or fault:  # other workers are waiting for the rest
            backend.launch(launcher.calls)
            continue
        tracer.before(launcher.node)
        inspection = Inspection(backend, launcher)
        backend.launch(launcher.calls)
        work = None if tracer.after(launcher.node) else LEAST_WORK
        fault = sampler.fault(inspection, step, work, is_first=True)
    if fault:
        return backend_error(fault)
    return _blame(plan, tracer.culprit, step) if tracer.culprit else None


def _blame(plan: Plan, source: NanSource, step: Step) -> NumericalError:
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
