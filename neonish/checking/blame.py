"""Why was a step refused: is it the backend, the model or the data?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neonish.checking.examination import Findings, examine
from neonish.checking.fault import Fault
from neonish.checking.inspection import Snapshot, written_by
from neonish.compiler.function import Program
from neonish.core.workers import world
from neonish.distributed.batches import first_row
from neonish.errors import NumericalError

_OUTLIER = 1e6  # times the largest magnitude in a typical row
_SAME_COST = 1e-3


@dataclass(frozen=True)
class Diagnosis:
    """An error, of this worker or of another, and the faults that this worker has found."""

    error: NumericalError
    faults: Sequence[Fault] = ()
    is_curable: bool = False  # by other kernels, or by just taking the step again


def diagnose(program: Program, arrays: Sequence[Any], step: int, cost: float) -> Diagnosis | None:
    """Replay a refused step, whose gate must be open again, under the checker. It changes nothing.

    None means that the step is sound, and its `cost` just high. All workers call this together.
    """
    findings = examine(program, arrays, step)
    _raise_for_bad_indices(program)
    blows_up = findings.exact_halted or (findings.halted and not findings.faults)
    data = _blame_data(program, findings, step) if blows_up else None
    found = agree(Diagnosis(data) if data else None) or blame_backend(findings.faults)
    if found:
        return found
    if findings.halted:
        # With NaN all over, any gradient passes, and a closed gate hides the update. A fault in
        # either may be what blew the weights up, so both get a trial with sane weights.
        faults = _examine_tamed(program, arrays, step).faults
        return blame_backend(faults) or agree(Diagnosis(_blame_model(findings, step)))
    if math.isclose(cost, findings.cost, rel_tol=_SAME_COST):
        return None
    return Diagnosis(blame_chance(program, step, cost, findings.cost), is_curable=True)


def agree(own: Diagnosis | None) -> Diagnosis | None:
    """The diagnosis of the first worker that has one, with this worker's own faults."""
    workers = world()
    if workers.size == 1:
        return own
    fault = own.faults[0] if own and own.faults else None
    if own and fault:
        own.error.fault = replace(fault, evidence=None)  # which holds a backend
    told = workers.all_gather(own and replace(own, faults=()), "a diagnosis")
    if own and fault:
        own.error.fault = fault
    for rank, theirs in enumerate(told):
        if theirs:
            error = own.error if own and rank == workers.rank else theirs.error
            error.args = (f"rank {rank}: {error}",)
            is_curable = all(one.is_curable for one in told if one)
            return Diagnosis(error, own.faults if own else (), is_curable)
    return None


def blame_backend(faults: Sequence[Fault]) -> Diagnosis | None:
    """The diagnosis, if this worker or any other has found a fault."""
    if not faults:
        return agree(None)
    first = faults[0]
    is_curable = (first.kind == "kernel" and first.kernel != "reference") or (
        first.kind == "rewrite" and first.kernel != "choose_kernels"
    )
    remedy = (
        'on_fault="fallback" trains on without it'
        if is_curable
        else "train on another backend, and please report this"
    )
    message = (
        f"{first}\nThe {first.backend} backend is to blame, and this step has not changed the "
        f"model; {remedy}."
    )
    error = NumericalError(message, first.step, first.layer, first.phase, "backend")
    error.fault = first
    return agree(Diagnosis(error, faults, is_curable))


def blame_chance(program: Program, step: int, cost: float, replayed: float) -> NumericalError:
    """For a step that went wrong once, and was sound when it was taken again."""
    is_cost = not math.isclose(cost, replayed, rel_tol=_SAME_COST)
    what = f"a cost of {cost:.6g}" if is_cost else "a gradient or statistic that is not finite"
    return NumericalError(
        f"step {step} gave {what}, but replayed under the checker it is sound, with a cost of "
        f"{replayed:.6g}. The {program.backend.name} backend is to blame, since it does not repeat "
        "its own results: suspect a race, or faulty memory. This step has not changed the model.",
        step,
        phase="fprop" if is_cost else "bprop",
        blame="backend",
    )


def _raise_for_bad_indices(program: Program) -> None:
    message = None
    try:
        program.raise_for_bad_indices()
    except ValueError as error:
        message = str(error)
    for theirs in world().all_gather(message, "a check of indices"):
        if theirs:
            raise ValueError(theirs)


def _blame_data(program: Program, findings: Findings, step: int) -> NumericalError | None:
    arguments = program.traced.arguments
    for position, value in enumerate(arguments):
        if value.dtype.kind != "f" or not value.ndim or not value.size:
            continue
        array = program.plan.read(value)
        sizes = np.abs(array).reshape(len(array), -1).max(1).astype(np.float64)
        finite = np.isfinite(sizes)
        typical = max(np.sort(sizes[finite])[(finite.sum() - 1) // 2], 1) if finite.any() else 1
        (rows,) = np.nonzero(~finite if not finite.all() else sizes > _OUTLIER * typical)
        if not rows.size:
            continue
        sample = array[rows[0]]
        index = np.unravel_index(np.abs(sample).argmax(), sample.shape)  # a NaN counts as largest
        which = "target" if position == len(arguments) - 1 and position else "input"
        row = int(rows[0]) + first_row(program)
        where = f" at {list(map(int, index))}" if index else ""
        others = f", and {len(rows) - 1} more rows are like it" if len(rows) > 1 else ""
        node = findings.first_non_finite
        error = NumericalError(
            f"step {step}: the {which} in row {row} of the batch has the value "
            f"{sample[index]:.6g}{where}{others}. The data is to blame: mend or drop that sample. "
            "This step has not changed the model.",
            step,
            node.origin.layer if node else None,
            node.origin.phase if node else "fprop",
            "data",
        )
        error.row = row
        return error
    return None


def _blame_model(findings: Findings, step: int) -> NumericalError:
    node = findings.first_non_finite
    what = (
        "a gradient or statistic" if math.isfinite(findings.cost) else f"the cost ({findings.cost})"
    )
    where = f", from layer '{node.origin.layer}' ({node.origin.phase}) on" if node else ""
    advice = "Lower the learning rate, clip the gradients, or scale the inputs."
    if node and any(member.op == "log" for member in node.members):
        advice = (
            "That takes a logarithm, perhaps of a number that is not positive: for a "
            "cross-entropy, end the model with Softmax() or Logistic()."
        )
    return NumericalError(
        f"step {step}: {what} is not finite{where}. The model is to blame: the reference blows up "
        f"too, and the backward and update kernels pass. {advice} This step has not changed the "
        "model.",
        step,
        node.origin.layer if node else None,
        node.origin.phase if node else "fprop",
        "model",
    )


def _examine_tamed(program: Program, arrays: Sequence[Any], step: int) -> Findings:
    """Examine the step with its state brought down to the size that new weights have."""
    state = [tensor for tensor in written_by(program) if tensor.dtype.kind == "f" and tensor.size]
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
