"""`Trainer`, which turns the gradients from `backward` into an update."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from neonish import kvstore as stores
from neonish import ops
from neonish.checking.checked import UNCHANGED
from neonish.checking.non_finite import severity_of
from neonish.core import replay
from neonish.core.context import attributed_to, context, scoped
from neonish.core.dtypes import is_float
from neonish.core.graph import Value
from neonish.core.tensor import Tensor
from neonish.core.trace import IndexCheck
from neonish.distributed.exchange import Gradient
from neonish.distributed.replicas import (
    Replicas,
    gather_carried_state,
    shared_tensors,
    statistic_weights,
)
from neonish.distributed.tables import is_sharded_table
from neonish.errors import NumericalError
from neonish.imperative.hybrid import Hybridized
from neonish.layers.base import Layer
from neonish.ops.collective import routed
from neonish.ops.gradient_store import held_gradient
from neonish.ops.sparse import ParameterPart, RowSparse, no_rows, stored_values
from neonish.optimizers import Optimizer
from neonish.optimizers.guarded_update import Exchange, Gradients, Update
from neonish.optimizers.schedules import Progress
from neonish.training.groups import Group, make_groups
from neonish.workers import world

_BAD_DIVISOR = "step divides the gradients by n, which cannot be"


class Trainer:
    """Updates parameters from their gradients, in a loop that you write.

    >>> trainer = Trainer(model.parameters(), GradientDescentMomentum(0.01, 0.9))
    >>> for x, t in train:
    ...     with autograd.record():
    ...         loss = cost(model(x), t)
    ...     loss.backward()
    ...     trainer.step()

    Args:
        params: a layer, its `parameters()`, a tensor, or a list of those. A dict in the list is a
            group with an optimizer or settings of its own: `{"params": head, "wdecay": 0}`. A
            parameter that is named twice belongs to the first group that has it.
        kvstore: how the workers' gradients are summed: "dist_sync" (MPI), "nccl", "local" or None
            (not at all), or a store. By default NCCL on `gpu`, and otherwise MPI.
        update_on_kvstore: with True each rank updates a shard of every parameter, and the others
            pull it; with False each updates all. None means True only if a table is sharded.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Optimizer,
        kvstore: str | stores.KVStore | None = "auto",
        update_on_kvstore: bool | None = None,
    ) -> None:
        if update_on_kvstore not in (None, True, False):
            raise ValueError(f"update_on_kvstore is True, False or None, not {update_on_kvstore!r}")
        self.groups = make_groups(params, optimizer)
        self.optimizer = optimizer
        self.kvstore = kvstore if isinstance(kvstore, stores.KVStore) else stores.create(kvstore)
        self.epoch = 0  # for the optimizers' schedules; the user advances it
        self._update_on_kvstore = update_on_kvstore
        self._seen: dict[Tensor, tuple[Tensor, int]] = {}  # buffer versions at the last step
        self._seen_in_trace: dict[Tensor, Value] = {}
        self._replicas = Replicas()
        self._carrying: list[Layer] = []  # the layers that keep state from batch to batch
        self._compiled_step = Hybridized(self._step, "Trainer.step")
        self._first_param: Tensor | None = None  # it determines the backend
        self._check_tables()
        self._resume_noise()

    @property
    def update_on_kvstore(self) -> bool:
        """Whether the update is sharded: what was asked for, or else what was chosen."""
        chosen = self._update_on_kvstore
        return bool(self._sharded_tables()) if chosen is None else chosen

    @property
    def learning_rate(self) -> float:
        """The rate of `optimizer` at the next step."""
        self._adopt()
        self._advance({self.optimizer: 0})
        return self.optimizer.current_rate

    @property
    def step_count(self) -> int:
        """The steps that `optimizer` has taken, which a schedule by step counts. It can be set."""
        self._adopt()
        return self.optimizer.steps

    @step_count.setter
    def step_count(self, count: int) -> None:
        self._adopt()
        for optimizer in self._optimizers():
            optimizer.steps = count

    def set_learning_rate(self, rate: float) -> None:
        """Set the rate of `optimizer`. A group with its own rate or optimizer keeps that."""
        if not rate >= 0:
            raise ValueError(f"the learning rate cannot be {rate}")
        self.optimizer.learning_rate = rate

    def parameters(self) -> list[Tensor]:
        """The parameters that exist so far, frozen or not."""
        return list(self._owners())

    def zero_grad(self) -> None:
        """Discard the gradients that have been computed since the last step."""
        for param in self.parameters():
            param.backend.eager_audit.finding = None
            if (gradient := held_gradient(param)) is not None:
                gradient.set(0)
                self._mark_seen(param, stored_values(gradient))

    def step(self, n: float | Tensor = 1) -> None:
        """Divide the gradients by `n`, and update each parameter that has a new one.

        A mean loss goes with `step()` and a summed one with `step(batch_size)`. Gradients that
        are being accumulated start again from zero. Several workers add up their gradients, and
        their `n` as well. A gradient that is not finite raises `NumericalError`, and changes no
        weight.
        """
        may_be_zero = self.kvstore.num_workers > 1
        if not isinstance(n, Tensor) and not (0 < n < math.inf or (n == 0 and may_be_zero)):
            raise ValueError(f"{_BAD_DIVISOR} {n}")
        if context.trace:
            self._step(n, isinstance(n, Tensor))
            return
        if self._first_param is None:
            self._first_param = self._existing()[0]
        backend = self._first_param.backend
        try:
            with backend, scoped(recording=False, training=False):
                if isinstance(n, Tensor):
                    self._compiled_step(n, True)
                else:
                    self._compiled_step(np.array(n, np.float64))
        except NumericalError as error:
            if error.blame != "backend":
                error = backend.eager_audit.finding or self._explain(error)
            self.zero_grad()
            outcome = "This step has changed no weight, and has discarded its gradients."
            error.args = (f"{error.args[0].removesuffix(UNCHANGED).rstrip()} {outcome}",)
            raise error from None
        backend.eager_audit.finding = None

    def _explain(self, refusal: NumericalError) -> NumericalError:
        """Name the last layer whose gradient is not finite: the backward pass began there."""
        for param in reversed(self.parameters()):
            gradient = held_gradient(param)
            if gradient is not None and severity_of(stored_values(gradient)):
                owner = f"layer '{param.layer}'" if param.layer else f"a tensor of {param.value}"
                return NumericalError(
                    f"Trainer.step: the gradient of {owner} is not finite. Hybridize the whole "
                    "step to have the op named; if the model is to blame, lower the learning "
                    "rate or scale the inputs.",
                    "Trainer.step",
                    param.layer,
                    "bprop",
                    environment=refusal.environment,
                )
        return refusal

    def _step(self, n: float | Tensor, checks_n: bool = False) -> None:
        """A step is always traced, so that the whole update is one plan."""
        trace = context.trace
        assert trace
        self._check_tables()
        for watched in (*self._layers(), *self._existing()):
            trace.watch(watched)
        ahead = {optimizer: trace.steps_taken[optimizer] for optimizer in self._optimizers()}
        trace.steps_taken.update(ahead.keys())
        trace.before_replay.append(partial(self._advance, ahead))
        replay.after_replay(self._count_step)
        owners = {param: group for param, group in self._owners().items() if not param.frozen}
        gradients = {
            param: gradient
            for param in owners
            if (gradient := held_gradient(param)) is not None
            and self._is_new(param, stored_values(gradient))
        }
        with scoped(recording=False), attributed_to(None, "update"):
            if self.kvstore.num_workers > 1:
                with routed(self.kvstore.route):
                    self._update_together(gradients, owners, ops.cast(n, trace.backend.dtype))
            else:
                if checks_n:
                    _require_positive(ops.cast(n, trace.backend.dtype))
                Update(_required(gradients, owners)).commit(partial(_apply, owners), n)
            for param, gradient in gradients.items():
                if param.grad_mode == "add":
                    param.grad.set(0)
                self._mark_seen(param, stored_values(gradient))

    def _update_together(
        self, own: Mapping[Tensor, Gradient], owners: Mapping[Tensor, Group], n: Tensor
    ) -> None:
        tops = (s for group in self.groups for s in group.sources if isinstance(s, Layer))
        tensors = dict.fromkeys([*self.parameters(), *(t for s in tops for t in shared_tensors(s))])
        self._replicas.adopt(tensors)
        self._carrying = [one for one in self._layers() if getattr(one, "reset_cells", 1) is False]
        state = [t for t in tensors if t.grad_mode is None and is_float(t.dtype)]
        changed = _anywhere("which statistics are new", state, lambda t: self._is_new(t, t))
        sparse = _anywhere("which gradients are sparse", owners, lambda p: _is_sparse(own.get(p)))
        dense = _anywhere("which are dense", owners, lambda p: isinstance(own.get(p), Tensor))
        gradients = {
            param: _as_kind(param, own.get(param), dense=param in dense)
            for param in owners
            if param in dense or param in sparse
        }
        _required(gradients, owners)

        exchange: Exchange = "sharded" if self.update_on_kvstore else "replicated"
        update = Update(
            gradients,
            exchange,
            n,
            statistics=list(changed),
            weights=statistic_weights(self._layers()),
        )
        _require_positive(ops.cast(update.samples, n.dtype))
        update.commit(partial(_apply, owners), update.samples)
        for statistic in changed:
            self._mark_seen(statistic, statistic)

    def _is_new(self, key: Tensor, values: Tensor) -> bool:
        """True if `values` has been written to since the last step."""
        trace = context.trace
        assert trace
        now = trace.value_of(values)
        if now is not trace.captured[values]:
            return self._seen_in_trace.get(key) is not now

        def is_new() -> bool:
            tensor, version = self._seen.get(key, (None, 0))
            return values.buffer.version != (version if tensor is values else 0)

        new = is_new()
        replay.assume(lambda: is_new() == new)
        return new and self._seen_in_trace.get(key) is not now

    def _mark_seen(self, key: Tensor, values: Tensor) -> None:
        def mark() -> None:
            self._seen[key] = values, values.buffer.version

        trace = context.trace
        if trace is None:
            mark()
            return
        seen = self._seen_in_trace[key] = trace.value_of(values)
        replay.after_replay(lambda: mark() if trace.value_of(values) is seen else None)

    def _optimizers(self) -> list[Optimizer]:
        return [self.optimizer, *(group.optimizer for group in self.groups)]

    def _adopt(self) -> None:
        """Take over the rates and step counts of a loaded checkpoint."""
        for param, group in self._owners().items():
            group.optimizer.adopt([param])

    def _resume_noise(self) -> None:
        """Restore the random state of `ops.randn` and the like from a loaded model."""
        for model in reversed(self._layers()):  # reversed, so that the first model wins
            if (journal := getattr(model, "journal", None)) and journal.random:
                model.be.random_state.set(journal.random.dropout)
                journal.random = None

    def _advance(self, ahead: Mapping[Optimizer, int]) -> None:
        """Advance each schedule, counting its optimizer's earlier steps in this plan."""
        for optimizer, steps in ahead.items():
            optimizer.advance_to(Progress(self.epoch, optimizer.steps + steps))

    def _count_step(self) -> None:
        # Groups that differ only in their settings share one count.
        for optimizer, steps in [(one, one.steps) for one in self._optimizers()]:
            if optimizer.steps == steps:
                optimizer.count_step()
        if self.kvstore.num_workers > 1:
            self._replicas.check_if_due(self.optimizer.steps)
            if self._carrying:  # gather now, since rank 0 may save without the others
                gather_carried_state(self._carrying)

    def _owners(self) -> dict[Tensor, Group]:
        owners: dict[Tensor, Group] = {}
        for group in self.groups:
            for param in group.params():
                owners.setdefault(param, group)
        return owners

    def _existing(self) -> list[Tensor]:
        if params := self.parameters():
            return params
        raise RuntimeError(
            "Trainer.step: there are no parameters. Layers make theirs when they first see data, "
            "so call the model on a batch, and then backward, before the first step"
        )

    def _layers(self) -> list[Layer]:
        return [layer for group in self.groups for layer in group.layers()]

    def _sharded_tables(self) -> list[str]:
        layers = [layer.label for layer in self._layers() if getattr(layer, "sparse_weight", False)]
        return layers or [
            str(param.layer) for param in self.parameters() if is_sharded_table(param)
        ]

    def _check_tables(self) -> None:
        if not (tables := self._sharded_tables()):
            return
        problem = f"Trainer: '{tables[0]}' has sparse_weight=True, so each rank holds a part of it"
        if self._update_on_kvstore is False:
            raise ValueError(f"{problem}; that needs update_on_kvstore=True (or None), not False")
        if self.kvstore.num_workers != world().size:
            raise ValueError(f"{problem}; that needs a kvstore of all workers, not a local one")


def _apply(owners: Mapping[Tensor, Group], gradients: Gradients) -> None:
    shares: dict[Optimizer, dict[Tensor, Gradient]] = {}
    for param, gradient in gradients.items():
        whole = param.param if isinstance(param, ParameterPart) else param
        shares.setdefault(owners[whole].optimizer, {})[param] = gradient
    for optimizer, share in shares.items():
        optimizer.refuse_own_optimize("Trainer")
        optimizer.update(list(share), list(share.values()))


def _require_positive(n: Tensor) -> None:
    """Cancel the step, and raise after it, unless the divisor is a positive number."""
    position = ops.where(ops.all((n > 0) & ops.isfinite(n)), -1, 0)
    problem = f"{_BAD_DIVISOR} 0, negative or not finite. {UNCHANGED}"
    IndexCheck(ops.stack([position, position]), lambda *_: problem).enforce()


def _required(
    gradients: dict[Tensor, Any], trainable: Mapping[Tensor, Group]
) -> dict[Tensor, Gradient]:
    if not trainable:
        raise RuntimeError("Trainer.step: all the parameters are frozen")
    if not gradients:
        raise RuntimeError(
            "Trainer.step: no parameter has a new gradient. Call backward first, on a loss that "
            "was computed from them inside autograd.record()"
        )
    return gradients


def _anywhere(purpose: str, tensors: Any, test: Callable[[Tensor], bool]) -> dict[Tensor, None]:
    """The tensors that pass `test` on at least one rank."""
    verdicts = replay.agree(f"Trainer.step: {purpose} of {len(tensors)}", list(map(test, tensors)))
    return {tensor: None for i, tensor in enumerate(tensors) if any(v[i] for v in verdicts)}


def _is_sparse(gradient: Gradient | None) -> bool:
    return isinstance(gradient, RowSparse)


def _as_kind(param: Tensor, gradient: Gradient | None, dense: bool) -> Gradient:
    """This rank's gradient, in the form that all ranks send. It may have none."""
    if gradient is None:
        return ops.full(param.shape, 0) if dense else no_rows(param.shape, param.backend)
    return gradient.to_dense() if dense and isinstance(gradient, RowSparse) else gradient
