"""Find the kernels that workloads and op cases need, without building or running any.

python -m tests.gpu.survey bf16     prints the launches of each workload's training step
"""

import itertools
import sys
import warnings
from functools import cache, partial
from types import SimpleNamespace

import numpy as np

from neonish import autograd
from neonish.compiler.choose_kernels import choose_kernels
from neonish.compiler.plan import Plan, optimise
from neonish.compiler.plan_updates import plan_updates
from neonish.compiler.workspace import Workspace
from neonish.core.trace import trace
from neonish.layers import GeneralizedCost
from neonish.models.workloads import WORKLOADS
from neonish.training.step import TrainingStep
from neonish.transforms import CrossEntropyMulti
from tests.gpu.emulation import EmulatedBackend
from tests.gpu.emulator.device import HostDevice
from tests.ops import harness
from tests.ops.cases import CASES


class _NoDraws:
    """Stands for a `RandomState`: drawing the weights of a large model takes seconds."""

    def __getattr__(self, name):
        return lambda *arguments: np.broadcast_to(np.float32(0), arguments[-1])


class Surveyor(EmulatedBackend):
    """A `gpu` backend that makes plans, but has no memory and builds nothing."""

    def __init__(self, **options):
        super().__init__(HostDevice(), **options)
        addresses = itertools.count(0, 1 << 36)
        self.device.allocate = lambda nbytes, pooled: SimpleNamespace(address=next(addresses))
        self.device.load = self.device.launcher = self.device.fill = lambda *arguments: None
        self.rng = _NoDraws()

    def write(self, *arguments):
        pass

    def read(self, buffer, value, layout=None):
        return np.broadcast_to(value.dtype.type(0), value.shape)


def _choices(backend, graph):
    graph, choices = choose_kernels(optimise(graph, backend), backend)
    plan_updates(graph, choices)
    return choices


@cache
def plans_of_workload(name, precision):
    """That of a training step and that of inference, at the workload's own batch size."""
    workload, backend = WORKLOADS[name], Surveyor(precision=precision)
    x, labels = workload.random_data(workload.batch_size)
    with backend:
        model, cost = workload.model(), GeneralizedCost(CrossEntropyMulti())
        step = TrainingStep(model, cost, workload.optimizer(), backend)
        traces = [trace(backend, step.compute, x, labels.astype(np.int32), None, None)]
        with autograd.predict_mode():
            traces.append(trace(backend, model, x))
    return [Plan(one.graph, one.captured, Workspace(backend)) for one in traces]


def kernels_of_workload(name, precision):
    return [one.kernel for plan in plans_of_workload(name, precision) for one in plan.launchers]


def _nodes_of_case(backend, case):
    inputs = harness.draw_inputs(case, np.random.default_rng(0))
    with autograd.train_mode():
        outputs = trace(backend, partial(harness.forward, case), inputs).results
    heads = [np.zeros(output.shape) for output in outputs]
    traced = trace(backend, partial(harness.forward_and_backward, case), inputs, heads)
    choices = _choices(backend, traced.graph)
    for node in choices.kernels:
        yield node, list(backend.candidates(node, tuple(choices.layouts[v] for v in node.inputs)))


@cache
def kernels_of_cases():
    """For each op case: its nodes, each with all the kernels that could compute it."""
    backend = Surveyor()
    with backend, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case: list(_nodes_of_case(backend, case)) for case in CASES}


def covering(features_of):
    """A few keys of a dict of sets, whose sets have all the items between them."""
    missing, chosen = set().union(*features_of.values()), []
    while missing:
        chosen.append(max(features_of, key=lambda key: len(features_of[key] & missing)))
        missing -= features_of[chosen[-1]]
    return chosen


def sources_of(kernels):
    return [function.source for kernel in kernels for function in kernel.sources]


if __name__ == "__main__":
    for name in WORKLOADS:
        launchers = plans_of_workload(name, sys.argv[1])[0].launchers
        total = sum(len(one.calls) for one in launchers)
        theirs = sum(one.kernel.name.startswith(("cudnn", "cublas")) for one in launchers)
        print(f"{name}: {total}, of which {theirs} are calls of cuDNN or cuBLASLt")
