"""Warn of a plan that spends much of its time converting between layouts."""

from __future__ import annotations

import itertools
import warnings
from weakref import WeakKeyDictionary

import numpy as np

from neonish.compiler.function import Program
from neonish.compiler.plan import Plan
from neonish.errors import SlowPathWarning

MOST_SHARE = 0.2
_LEAST_MS = 1.0  # below this, a timer sees little but its own overhead
_TIMED_STEPS = range(2, 5)  # counting unaudited steps; the first one pays for page faults


class _Stopwatch:
    """Times a few real steps, each conversion by itself, and keeps each group's best time."""

    def __init__(self, plan: Plan) -> None:
        self.steps = 0 if any(one.node.op == "convert" for one in plan.launchers) else None
        self.best_ms: np.ndarray | float = np.inf


_stopwatches: WeakKeyDictionary[Plan, _Stopwatch] = WeakKeyDictionary()


def is_timing_conversions(plan: Plan) -> bool:
    """False once `run_and_time_conversions` has become the same as `plan.run`."""
    return plan not in _stopwatches or _stopwatches[plan].steps is not None


def run_and_time_conversions(program: Program) -> None:
    """Run a step whose inputs are in place. On a few early steps, time its conversions."""
    plan = program.plan
    watch = _stopwatches.get(plan) or _stopwatches.setdefault(plan, _Stopwatch(plan))
    if watch.steps is None:
        return plan.run()
    watch.steps += 1
    if watch.steps not in _TIMED_STEPS:
        return plan.run()

    by_conversion = itertools.groupby(plan.launchers, lambda one: one.node.op == "convert" and one)
    groups = [(conversion, list(launchers)) for conversion, launchers in by_conversion]
    program.backend.launch([call for one in plan.launchers for call in one.preparation])
    calls = [[call for one in launchers for call in one.calls] for _, launchers in groups]
    watch.best_ms = best_ms = np.minimum(watch.best_ms, program.backend.time_ms(calls))
    plan.mark_state_written()
    if watch.steps != _TIMED_STEPS[-1]:
        return None
    watch.steps = None
    conversions = {one: ms for (one, _), ms in zip(groups, best_ms.tolist(), strict=True) if one}
    total_ms = sum(conversions.values())
    if total_ms > max(MOST_SHARE * best_ms.sum(), _LEAST_MS):
        node = max(conversions, key=conversions.__getitem__).node
        layouts = f"{plan.layouts[node.inputs[0]]} to {plan.layouts[node.output]}"
        warnings.warn(
            f"layout conversions take {total_ms / best_ms.sum():.0%} of a step on "
            f"{program.backend.name}; the slowest is {node.origin.describe(node.op)} "
            f"({node.origin.phase}), of {node.output} from {layouts}",
            SlowPathWarning,
            stacklevel=2,
        )
    return None
