"""Diagnose a cancelled step: blame the backend, the model or the data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neonish.checking.environment import Environment
from neonish.checking.examination import Findings, examine
from neonish.checking.fault import Fault
from neonish.checking.inspection import Snapshot
from neonish.checking.reference_check import principal
from neonish.compiler.function import Program
from neonish.compiler.plan import Plan
from neonish.core.dtypes import is_float
from neonish.core.graph import Node
from neonish.errors import NumericalError, Step, describe_step
from neonish.workers import world

_OUTLIER = 1e6  # times the largest magnitude in a typical row
_SAME_COST = 1e-3
_UNCHANGED = "This step has not changed the model."


@dataclass(frozen=True)
class Diagnosis:
    """An error, of this worker or of another, and the faults that this worker has found."""

    error: NumericalError
    faults: Sequence[Fault] = ()
    is_recoverable: bool = False  # by replacing kernels, or by repeating the step


def diagnose(
    program: Program, arrays: Sequence[Any], step: int, cost: float, first_row: int = 0
) -> Diagnosis | None:
    """Replay a cancelled step under the checker, changing nothing. Clear `halted` first.

    None means that the step is correct, and its `cost` is just high. All workers call this
    together, each with the offset of its rows in the global batch.
    """
    plan, findings = program.plan, examine(program, arrays, step)
    _raise_for_bad_indices(program)
    data = None
    if findings.exact_halted or (findings.halted and not findings.faults):
        *inputs, last = (plan.read(value) for value in program.traced.arguments)
        roles = [*(("input", x) for x in inputs), ("target" if inputs else "input", last)]
        data = data_error(roles, findings.first_non_finite, step, first_row)
    found = agree(_diagnosis(data, plan)) or blame_backend(findings.faults, plan)
    if found:
        return found
    if findings.halted:
        # Once NaN has spread, every gradient kernel passes its check, and the commit flag hides the
        # update. A fault in either may have blown up the weights, so check both again with weights
        # of normal size.
        faults = _examine_rescaled(program, arrays, step).faults
        cost = findings.cost
        what = "a gradient or statistic" if math.isfinite(cost) else f"the cost ({cost})"
        error = model_error(what, findings.first_non_finite, step)
        return blame_backend(faults, plan) or agree(_diagnosis(error, plan))
    if math.isclose(cost, findings.cost, rel_tol=_SAME_COST):
        return None
    return Diagnosis(blame_nondeterminism(program, step, cost, findings.cost), is_recoverable=True)


def _diagnosis(error: NumericalError | None, plan: Plan) -> Diagnosis | None:
    return Diagnosis(with_context(error, plan, _UNCHANGED)) if error else None


def with_context(error: NumericalError, plan: Plan, *notes: str) -> NumericalError:
    """Add `notes` to the message of `error`, and the environment in which `plan` runs."""
    batches = (len(x) for x in plan.stages[0].inputs if x.ndim)
    error.environment = Environment.of(plan.backend, next(batches, None))
    error.args = (" ".join([error.args[0], *notes]),)
    return error


def agree(own: Diagnosis | None) -> Diagnosis | None:
    """The diagnosis of the first worker that has one, with this worker's own faults."""
    workers = world()
    if workers.size == 1:
        return own
    fault = own.faults[0] if own and own.faults else None
    if own and fault:
        own.error.fault = replace(fault, evidence=None)  # a backend cannot be sent
    told = workers.all_gather(own and replace(own, faults=()), "a diagnosis")
    if own and fault:
        own.error.fault = fault
    for rank, theirs in enumerate(told):
        if theirs:
            error = own.error if own and rank == workers.rank else theirs.error
            error.args = (f"rank {rank}: {error.args[0]}",)
            is_recoverable = all(one.is_recoverable for one in told if one)
            return Diagnosis(error, own.faults if own else (), is_recoverable)
    return None


def blame_backend(faults: Sequence[Fault], plan: Plan) -> Diagnosis | None:
    """The diagnosis of a training step, if this worker or any other has found a fault."""
    if not faults:
        return agree(None)
    first = faults[0]
    is_recoverable = (first.kind == "kernel" and first.kernel != "reference") or (
        first.kind == "rewrite" and first.kernel != "choose_kernels"
    )
    remedy = (
        'on_fault="fallback" trains on without it'
        if is_recoverable
        else "train on another backend, and please report this"
    )
    error = backend_error(first, f", and this step has not changed the model; {remedy}")
    return agree(Diagnosis(with_context(error, plan), faults, is_recoverable))


def backend_error(
    fault: Fault, remedy: str = ": use another, and please report this"
) -> NumericalError:
    message = f"{fault}\nThe {fault.backend} backend is to blame{remedy}."
    error = NumericalError(message, fault.step, fault.layer, fault.phase, "backend")
    error.fault = fault
    return error


def blame_nondeterminism(
    program: Program, step: int, cost: float, replayed: float
) -> NumericalError:
    """The error for a step that failed once and then passed when it was replayed."""
    is_cost = not math.isclose(cost, replayed, rel_tol=_SAME_COST)
    what = f"a cost of {cost:.6g}" if is_cost else "a gradient or statistic that is not finite"
    error = NumericalError(
        f"step {step} gave {what}, but replayed under the checker it is sound, with a cost of "
        f"{replayed:.6g}. The {program.backend.name} backend is to blame, since it does not repeat "
        "its own results: suspect a race, or faulty memory.",
        step,
        phase="fprop" if is_cost else "bprop",
        blame="backend",
    )
    return with_context(error, program.plan, _UNCHANGED)


def _raise_for_bad_indices(program: Program) -> None:
    message = None
    try:
        program.raise_for_bad_indices()
    except ValueError as error:
        message = str(error)
    for theirs in world().all_gather(message, "a check of indices"):
        if theirs:
            raise ValueError(theirs)


def data_error(
    batch: Iterable[tuple[str, np.ndarray]], reader: Node | None, step: Step, first_row: int = 0
) -> NumericalError | None:
    """An error for the first row with a NaN, an infinity or an outlier, in (role, array) pairs."""
    for role, array in batch:
        if not is_float(array.dtype) or not array.ndim or not array.size:
            continue
        sizes = np.abs(array).reshape(len(array), -1).max(1).astype(np.float64)
        finite = np.isfinite(sizes)
        typical = max(np.sort(sizes[finite])[(finite.sum() - 1) // 2], 1) if finite.any() else 1
        (rows,) = np.nonzero(~finite if not finite.all() else sizes > _OUTLIER * typical)
        if not rows.size:
            continue
        sample = array[rows[0]]
        index = np.unravel_index(np.abs(sample).argmax(), sample.shape)  # a NaN counts as largest
        row = int(rows[0]) + first_row
        where = f" at {list(map(int, index))}" if index else ""
        others = f", and {len(rows) - 1} more rows are like it" if len(rows) > 1 else ""
        error = NumericalError(
            f"{describe_step(step)}: the {role} in row {row} of the batch has the value "
            f"{sample[index]:.6g}{where}{others}. The data is to blame: mend or drop that sample.",
            step,
            reader.origin.layer if reader else None,
            reader.origin.phase if reader else "fprop",
            "data",
        )
        error.row = row
        return error
    return None


def model_error(what: str, node: Node | None, step: Step) -> NumericalError:
    """The error for a NaN or an infinity that correct kernels produced, first in `node`."""
    where = ""
    if node:
        place = f"layer '{node.origin.layer}'" if node.origin.layers else principal(node.members).op
        where = f", from {place} ({node.origin.phase}) on"
    advice = "Lower the learning rate, clip the gradients, or scale the inputs."
    if node and any(member.op == "log" for member in node.members):
        advice = (
            "That takes a logarithm, perhaps of a number that is not positive: for a "
            "cross-entropy, end the model with Softmax() or Logistic()."
        )
    return NumericalError(
        f"{describe_step(step)}: {what} is not finite{where}. The model is to blame: the reference "
        f"blows up too, and the kernels pass. {advice}",
        step,
        node.origin.layer if node else None,
        node.origin.phase if node else "fprop",
        "model",
    )


def _examine_rescaled(program: Program, arrays: Sequence[Any], step: int) -> Findings:
    """Examine the step with its state rescaled to the magnitude of newly initialised weights."""
    state = [tensor for tensor in program.plan.state if is_float(tensor.dtype) and tensor.size]
    before, rng = Snapshot(state), np.random.default_rng(0)
    try:
        for tensor in (tensor for tensor in state if tensor.ndim):
            usual = math.sqrt(len(tensor) / tensor.size)
            values = tensor.get()
            values = np.where(np.isfinite(values), values, rng.uniform(0, usual, tensor.shape))
            tensor.set(values / max(1, math.sqrt(np.mean(values**2)) / usual))
        return examine(program, arrays, step)
    finally:
        before.restore()
