"""`neonish.check`: train copies of a model on several backends in lock step, under the checker."""

from __future__ import annotations

import copy
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from neonish.backends import Backend, available_backends, create_backend
from neonish.checking.environment import Environment
from neonish.checking.examination import Findings, examine
from neonish.checking.inspection import Snapshot
from neonish.consistency.report import Report, StepCosts
from neonish.core import tree
from neonish.core.optimizer_state import state_of
from neonish.core.tensor import Tensor
from neonish.data import DataIterator, as_iterator
from neonish.data.iterator import Batch
from neonish.layers import GeneralizedCost, Layer
from neonish.layers.base import streaming
from neonish.layers.random_streams import restoring_streams
from neonish.optimizers import GradientDescentMomentum, Optimizer
from neonish.optimizers.schedules import Progress
from neonish.workers import alone

_HOLDERS_OF_PLANS = ("neonish.compiler.", "neonish.imperative.", "neonish.training.")
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


class _Bar(tqdm):
    monitor_interval = 0  # otherwise tqdm starts a thread that outlives the check


def check(
    model: Any,
    dataset: Any,
    cost: GeneralizedCost | None = None,
    optimizer: Optimizer | None = None,
    backends: Sequence[str | Backend] | str | Backend | None = None,
    steps: int = 3,
    *,
    progress: bool | None = None,
) -> Report:
    """Check every kernel of `steps` training steps against float64. The model is left unchanged.

    All backends start each step from the same weights. The check ends with the first step that has
    a fault.

    Args:
        dataset: anything that `fit` takes.
        cost: by default the one that the model was last trained with.
        optimizer: likewise, or else gradient descent with momentum.
        backends: names or backend objects, by default all that start here. The name of the model's
            own backend stands for that very object, with its settings and overrides.
        progress: show a progress bar. By default one appears on a terminal, after two seconds.
    """
    if not hasattr(model, "training_step"):
        raise TypeError(f"check: needs a Model, not {type(model).__name__}")
    if not (isinstance(steps, numbers.Integral) and steps >= 1):
        raise ValueError(f"check: steps must be a whole number of at least 1, not {steps!r}")
    cost = cost or model.cost
    if cost is None:
        raise ValueError("check: the model has no cost yet; pass cost=GeneralizedCost(...)")
    optimizer = optimizer or model.optimizer or GradientDescentMomentum(0.01, 0.9)
    chosen = _backends(model.be, backends)
    hidden = None if progress is None else not progress
    with (
        alone(),
        _with_the_same_random_state(model.be, list(chosen.values())),
        _Bar(
            total=steps * len(chosen) + 1e-6,  # the shares that are added up have rounding errors
            disable=hidden,
            delay=0 if progress else 2,
            bar_format=_BAR,
            leave=False,
        ) as bar,
    ):
        with model.be:
            data = as_iterator(dataset)
            master = _copy(model, cost, optimizer)
            master[0].initialize(data, master[1])
        replicas = {name: _Replica(*_copy(*master), be) for name, be in chosen.items()}
        del master
        report = Report()
        for batch, where in itertools.islice(_batches(data, model), steps):
            found, size = {}, len(tree.flatten(batch[0])[0][0])
            for name, replica in replicas.items():
                if name not in report.environments:
                    report.environments[name] = Environment.of(chosen[name], size)
                bar.set_description_str(f"checking step {where.step} on {name}", refresh=False)
                with streaming(replica.model, "training", data.continues, len(report.steps)):
                    found[name] = replica.examine(batch, where, bar.update)
            if not _record(report, where.step, found):
                break
            leader, *followers = replicas.values()
            for follower in followers:
                follower.follow(leader)
    return report


class _Replica:
    """A copy of the model, on one backend."""

    def __init__(self, model: Any, cost: Any, optimizer: Optimizer, backend: Backend) -> None:
        self.model = model.to(backend)
        self.step = model.training_step(cost, optimizer)

    def examine(self, batch: Batch, where: Progress, advance: Callable[[float], Any]) -> Findings:
        program, arrays = self.step.prepare(batch, where)
        findings = examine(program, arrays, where.step, keep=True, progress=advance)
        if not findings.faults:
            program.raise_for_bad_indices()
        return findings

    def state(self) -> dict[Any, Tensor]:
        tensors: dict[Any, Tensor] = self.model.named_tensors()
        kept = {(n, key): s for n, t in tensors.items() for key, s in state_of(t).items()}
        return tensors | kept

    def follow(self, leader: _Replica) -> None:
        theirs = leader.state()
        for key, tensor in self.state().items():
            tensor.set(theirs[key].get())


def _record(report: Report, step: int, found: dict[str, Findings]) -> bool:
    """Add a step to the report, and return whether the check can continue."""
    first = next(iter(found.values()))
    costs = {name: findings.cost for name, findings in found.items()}
    drift = {name: findings.drift for name, findings in found.items()}
    report.steps.append(StepCosts(step, first.exact_cost, costs, drift))
    for name, findings in found.items():
        report.nodes[name] = findings.nodes
        report.faults += findings.faults
    halted = [findings.first_non_finite for findings in found.values() if findings.halted]
    if halted and report.ok:
        where = f" from layer '{halted[0].origin.layer}' on" if halted[0] else ""
        report.notes.append(
            f"Step {step} is not finite{where}, with every kernel right, so the check ends there. "
            "Look at the data and the learning rate."
        )
    return report.ok and not halted


def _backends(own: Backend, wanted: Any) -> dict[str, Backend]:
    """The backends, each under a name of its own."""
    if wanted is None:
        wanted = available_backends()
    chosen: dict[str, Backend] = {}
    for entry in dict.fromkeys([wanted] if isinstance(wanted, (str, Backend)) else wanted):
        if isinstance(entry, str) and entry != own.name:
            entry = create_backend(entry, rng_seed=own.rng_seed, compat_mode=own.compat_mode)
        backend = own if isinstance(entry, str) else entry
        if not isinstance(backend, Backend):
            raise TypeError(f"check: a backend is a name or a backend object, not {entry!r}")
        namesakes = sum(other.name == backend.name for other in chosen.values())
        chosen[f"{backend.name}#{namesakes + 1}" if namesakes else backend.name] = backend
    if not chosen:
        raise ValueError("check: the list of backends is empty")
    return chosen


@contextmanager
def _with_the_same_random_state(own: Backend, backends: Sequence[Backend]) -> Iterator[None]:
    """Give all backends the same random state, and restore the user's afterwards."""
    generator = own.rng.get_state()
    counters = Snapshot(backend.random_state for backend in (own, *backends))
    try:
        for backend in backends:
            backend.random_state.set(own.random_state.get())
        with restoring_streams(own):
            yield
    finally:
        own.rng.set_state(generator)
        counters.restore()


def _copy(model: Layer, cost: Any, optimizer: Any) -> tuple[Any, Any, Any]:
    """A deep copy, without the plans that are bound to the original's memory."""
    left_out: dict[int, Any] = {
        id(item): None
        for layer in model.walk()
        for name, item in vars(layer).items()
        if name.startswith("_") and type(item).__module__.startswith(_HOLDERS_OF_PLANS)
    }
    return copy.deepcopy((model, cost, optimizer), left_out)


def _batches(data: DataIterator, model: Any) -> Iterator[tuple[Batch, Progress]]:
    """The batches that training would see next. Steps count from the model's own."""
    step = itertools.count(model.step_index)
    for epoch in itertools.count(model.epoch_index):
        for batch in data.batches(epoch):
            yield batch, Progress(epoch, next(step))
