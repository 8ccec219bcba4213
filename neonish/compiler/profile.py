"""Where a plan's time goes. These run its own calls, in order, on the data that it was last fed."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import NamedTuple

from neonish.compiler.fuse_horizontally import layer_label
from neonish.compiler.plan import Launcher, Plan
from neonish.core.op import OPS, count_flops
from neonish.errors import Phase


class Part(NamedTuple):
    """The launches that one layer makes of one kernel, for the same ops in the same phase."""

    layer: str
    phase: Phase
    ops: str
    kernel: str


class Cost(NamedTuple):
    ms: float
    flops: int  # of the direct algorithm, whichever one the kernel uses


def time_phases(plan: Plan) -> dict[Phase, float]:
    """Run once, and return each phase's milliseconds. The clock is read only between phases."""
    stretches = itertools.groupby(_running(plan), lambda one: one.node.origin.phase)
    calls = [(phase, [c for one in same for c in one.calls]) for phase, same in stretches]
    times: defaultdict[Phase, float] = defaultdict(float)
    for (phase, _), ms in zip(calls, plan.backend.time_ms([c for _, c in calls]), strict=True):
        times[phase] += ms
    return dict(times)


def time_parts(plan: Plan) -> dict[Part, Cost]:
    """Run once, with the clock read after every node."""
    launchers = _running(plan)
    costs: dict[Part, Cost] = {}
    for one, ms in zip(launchers, plan.backend.time_ms([x.calls for x in launchers]), strict=True):
        layer = layer_label(one.node)
        part = Part(layer, one.node.origin.phase, _ops(plan, one), one.kernel.name)
        so_far = costs.get(part, Cost(0, 0))
        costs[part] = Cost(so_far.ms + ms, so_far.flops + count_flops(one.node))
    return costs


def _running(plan: Plan) -> list[Launcher]:
    return [one for one in plan.launchers if one.calls]


def _ops(plan: Plan, launcher: Launcher) -> str:
    node = launcher.node
    if node.op == "convert":
        return f"convert {plan.layouts[node.inputs[0]]} to {plan.layouts[node.output]}"
    if node.origin.phase == "update" and all(OPS[m.op].elementwise for m in node.members):
        return "elementwise"  # a rule's many small ops would crowd out what matters
    return "+".join(dict.fromkeys(m.op for m in node.members if m.op != "full")) or "full"
