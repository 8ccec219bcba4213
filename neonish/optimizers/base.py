"""What all optimizers share: the learning rate, clipping, and the state of each parameter."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any
from weakref import WeakSet

from neonish import ops
from neonish.core.configurable import Configurable
from neonish.core.context import attributed_to, context, scoped
from neonish.core.dtypes import is_float
from neonish.core.optimizer_state import STATE_NAMES, ByTensor, Record, State, entry_of
from neonish.core.tensor import Tensor
from neonish.distributed.shards import arranged_like, squared_norm
from neonish.ops.sparse import ParameterPart, Rows, touched
from neonish.optimizers.schedules import Progress, Schedule


class Optimizer(Configurable):
    """Subclasses write `rule` with ops. It compiles to one fused elementwise kernel per parameter.

    `gradient_clip_value` clamps each element of a gradient, and `param_clip_value` each new
    weight. `gradient_clip_norm` shrinks the step when the joint L2 norm of all the gradients,
    taken before clamping, exceeds it.

    Each optimizer has its own state for each parameter, and counts its own steps. State loaded from
    a file goes to the first optimizer of the same class that updates the parameter. If two such
    optimizers alternated, the second state goes to the next one.
    """

    live_attributes = frozenset({"learning_rate", "schedule", "name", "steps"})
    _record: Record
    _states: ByTensor[State]
    _variants: WeakSet[Optimizer]
    _original: Optimizer | None = None  # for a variant: the optimizer that it was made from
    _overridden: frozenset[str] = frozenset()  # the settings in which a variant differs

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls, *args, **kwargs)
        vars(self).update(_record=Record(cls.__name__), _states=ByTensor(), _variants=WeakSet())
        return self

    def __init__(
        self,
        learning_rate: float = 1.0,
        schedule: Schedule | None = None,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
        param_clip_value: float | None = None,
        stochastic_round: bool = False,
        name: str | None = None,
    ) -> None:
        if stochastic_round:
            raise ValueError(
                "stochastic_round is not supported: weights are kept in float32 instead "
                "(in most optimizers it is the first argument; the rate is learning_rate=...)"
            )
        if not learning_rate >= 0:
            raise ValueError(f"the learning rate cannot be {learning_rate}")
        if gradient_clip_norm is not None and not gradient_clip_norm >= 0:
            raise ValueError(f"gradient_clip_norm cannot be {gradient_clip_norm}")
        self.learning_rate, self.schedule, self.name = learning_rate, schedule, name
        self.gradient_clip_norm = gradient_clip_norm
        self.gradient_clip_value = gradient_clip_value
        self.param_clip_value = param_clip_value
        self._progress = Progress()
        self._rates: dict[Any, tuple[float, Tensor]] = {}  # by backend, and step of a trace

    def rule(self, param: Tensor, gradient: Tensor, rate: Tensor, shrink: Tensor | None) -> Tensor:
        """The new weights. `shrink` is the factor that clipping by norm asks for, if it is on."""
        raise NotImplementedError(f"{type(self).__name__} must define rule()")

    def state(self, param: Tensor, name: str, scalar: bool = False) -> Tensor:
        """A state tensor for `param`, initially zero: of its shape, or a `scalar` int64 counter."""
        if isinstance(param, Rows) and not scalar:
            return param.of(self.state(param.table, name))
        kept = self._state_for(param).tensors
        if name not in kept:
            shape, dtype = ((), "int64") if scalar else (param.shape, param.dtype)
            kept[name] = param.backend.zeros(shape, dtype)
            kept[name].whole_shape = None if scalar else param.whole_shape
        kept[name] = arranged_like(param, kept[name])
        return kept[name]

    @property
    def steps(self) -> int:
        """The steps that it has taken, which a schedule by step counts. It can be set."""
        return self._record.steps

    @steps.setter
    def steps(self, count: int) -> None:
        self._record.steps = count

    def count_step(self) -> None:
        """`steps += 1`, bypassing the change detection of `__setattr__`."""
        object.__setattr__(self, "steps", self.steps + 1)

    def advance_to(self, progress: Progress) -> None:
        """Set the position of the next update in the schedule. A step may be repeated."""
        if progress.origin:
            progress = Progress(progress.epoch, progress.step - progress.origin)
        self.__dict__["_progress"] = progress  # runs every step, so bypass `__setattr__`

    def adopt(self, params: Iterable[Tensor]) -> None:
        """Take over the loaded state of `params`, if it belongs to this class of optimizer."""
        kinds = [*(kind.__name__ for kind in type(self).__mro__), None]
        for param in params:
            entry = entry_of(param)
            if saved := entry.take(kinds, self._record):
                # A parameter that joins later may bring the state of an earlier optimizer.
                if not self.steps or self._states.get(param):
                    (self._original or self)._resume(saved.record)
                own = State(self._record, saved.tensors, is_contested=saved.is_contested)
                self._states[param] = own
                entry.use(own)

    def _resume(self, saved: Record) -> None:
        """Continue from the step count of `saved`, with the settings that its run had changed.

        A setting keeps its value if that is neither the initial nor the final one of the saved run.
        """
        self.steps = saved.steps
        self.advance_to(Progress(self._progress.epoch, saved.steps))
        for name, (first, last) in saved.changed.items():
            is_setting = name == "learning_rate" or name in self.config()
            is_untouched = is_setting and name not in self._record.changed
            if is_untouched and vars(self).get(name) in (first, last):
                setattr(self, name, last)
                self._record.changed[name] = first, last

    def _state_for(self, param: Tensor) -> State:
        param = _whole(param)
        self.adopt([param])
        state = self._states[param] = self._states.get(param) or State(self._record)
        entry_of(param).use(state)
        return state

    def _take_charge(self, params: Sequence[Tensor]) -> None:
        """Make this optimizer's states for `params` those that a checkpoint keeps."""
        states = [(entry_of(_whole(param)), self._state_for(param)) for param in params]

        def again() -> None:  # another optimizer may have taken steps since the last replay
            for entry, state in states:
                if state not in entry.used:
                    entry.use(state)

        if context.trace:
            context.trace.before_replay.append(again)

    def variant(self, **settings: Any) -> Optimizer:
        """This optimizer, with other values of some settings, for a group.

        It shares the state and the count of steps, and follows every other setting.
        """
        variant = type(self)(**self.config() | settings)
        if "learning_rate" not in settings and variant.learning_rate != self.learning_rate:
            variant.learning_rate = self.learning_rate  # some constructors do not take it
        vars(variant).update(_record=self._record, _states=self._states)
        vars(variant).update(_original=self._original or self, _overridden=frozenset(settings))
        self._variants.add(variant)
        return variant

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name not in vars(self):
            super().__setattr__(name, value)
            return
        old, changed = vars(self)[name], self._record.changed
        if self._original:
            self._overridden |= {name}
        elif isinstance(old, Real) and isinstance(value, Real) and value != old:
            changed[name] = changed.get(name, (float(old),))[0], float(value)
        self._follow(name, value)

    def _follow(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for variant in self._variants:
            if name not in variant._overridden:
                variant._follow(name, value)

    @property
    def current_rate(self) -> float:
        """The rate of the next step, as the schedule makes it."""
        if self.schedule is None:
            return self.learning_rate
        return self.schedule.rate_at(self.learning_rate, self._progress)

    def update(self, params: Sequence[Tensor], gradients: Sequence[Any]) -> None:
        """Take one step. The gradients are already averaged over the batch.

        With a `RowSparse` gradient, `rule` gets just those rows of the weights and of their state.
        """
        self.watch()
        if not params:
            return
        self._take_charge(params)
        with scoped(recording=False):
            with attributed_to(None, "update"):
                rate = self._rate_tensor(params[0].backend)
                shrink = self._shrink_factor(params, gradients)
            for param, gradient in zip(params, gradients, strict=True):
                with attributed_to(param.layer, "update"), touched(param, gradient) as (w, g):
                    clamped = _clamp(g, self.gradient_clip_value)
                    w.set(_clamp(self.rule(w, clamped, rate, shrink), self.param_clip_value))

    def optimize(self, layer_list: Iterable[Any], epoch: int) -> None:
        """neon's way to take a step: from the layers' gradients, summed over a full batch.

        Any object will do whose `get_params()` gives `((param, gradient), states)`, or a list of
        those. As in neon, the optimizer then keeps its state in the list `states`.
        """
        gradients: dict[Tensor, Any] = {}
        lists: dict[Tensor, list[Tensor]] = {}
        for layer in layer_list:
            if hasattr(layer, "parameters"):
                gradients |= {p: p.grad for p in layer.parameters() if not p.frozen}
                continue
            given = layer.get_params()
            for (param, gradient), states in given if isinstance(given, list) else [given]:
                gradients[param], lists[param] = gradient, states
                if not param.layer_class:  # a MultiOptimizer chooses by these
                    param.layer, param.layer_class = (
                        getattr(layer, "name", None),
                        type(layer).__name__,
                    )
        params = list(gradients)
        if params and not params[0].backend.bsz:
            raise ValueError("optimize divides by the backend's batch_size, which is not set")
        self.adopt(params)
        for param, states in lists.items():
            self._optimizer_for(param)._share_states(param, states)
        self.advance_to(Progress(epoch, self.steps))
        self.update(params, [gradients[param] / param.backend.bsz for param in params])
        for param, states in lists.items():
            self._optimizer_for(param)._share_states(param, states)
        self.steps += 1
        self.advance_to(Progress(epoch, self.steps))

    def _optimizer_for(self, param: Tensor) -> Optimizer:
        return self

    def _share_states(self, param: Tensor, states: list[Tensor]) -> None:
        """Take the tensors of one of neon's lists as the state for `param`, or else fill it."""
        kept, kinds = self._state_for(param).tensors, (kind.__name__ for kind in type(self).__mro__)
        usual = [name for name, tensor in kept.items() if is_float(tensor.dtype)]
        names = next((STATE_NAMES[kind] for kind in kinds if kind in STATE_NAMES), usual)
        if not states:
            states.extend(kept[name] for name in names if name in kept)
        elif not names:
            raise ValueError(f"optimize: {type(self).__name__} cannot use the states of get_params")
        kept.update(zip(names, states, strict=False))

    def refuse_own_optimize(self, caller: str) -> None:
        """Raise if a subclass overrides `optimize`, which `caller` would never call."""
        if getattr(self.optimize, "__func__", None) is not Optimizer.optimize:
            raise NotImplementedError(
                f"{caller} never calls {type(self).__name__}.optimize: write it with ops, as "
                "rule(param, gradient, rate, shrink) or as update(params, gradients)"
            )

    def __getstate__(self) -> dict[str, Any]:
        """For copies and pickles: without the rates' tensors, which belong to plans."""
        return vars(self) | {"_rates": {}, "_variants": list(self._variants)}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        vars(self).update(kept, _variants=WeakSet(kept["_variants"]))

    def has_run_out(self, progress: Progress) -> bool:
        """True if the schedule holds the rate at 0 from `progress` on."""
        return self.schedule is not None and self.schedule.has_run_out(progress)

    def _rate_tensor(self, backend: Any) -> Tensor:
        """The rate as a tensor, so that a plan need not be traced again when it changes."""
        key = backend, 0
        while (
            context.trace and key in self._rates and self._rates[key][1] in context.trace.captured
        ):
            key = backend, key[1] + 1  # each of several steps in one plan has its own

        def refresh() -> None:
            rate, (stored, tensor) = self.current_rate, self._rates[key]
            if rate != stored:
                self._rates[key] = rate, tensor.set(rate)

        if key not in self._rates:
            self._rates[key] = self.current_rate, backend.array(float(self.current_rate))
        if context.trace:
            context.trace.before_replay.append(refresh)
        else:
            refresh()
        return self._rates[key][1]

    def _shrink_factor(self, params: Sequence[Tensor], gradients: Sequence[Any]) -> Tensor | None:
        if not self.gradient_clip_norm:
            return None
        norm = ops.sqrt(squared_norm(params, gradients))
        return self.gradient_clip_norm / ops.maximum(norm, self.gradient_clip_norm)


def _whole(param: Tensor) -> Tensor:
    return param.param if isinstance(param, ParameterPart) else param


def _clamp(x: Tensor, bound: float | None) -> Tensor:
    return ops.clip(x, -abs(bound), abs(bound)) if bound else x
