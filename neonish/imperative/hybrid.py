"""`hybridize`: imperative code, traced into the plans that `fit` uses."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from types import MethodType
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from neonish.checking.checked import CheckedFunction, verdict_on
from neonish.compiler.function import Program
from neonish.core import replay, tree
from neonish.core.annotations import pack, unpack
from neonish.core.context import context, current_backend, scoped
from neonish.core.tensor import Tensor
from neonish.core.trace import trace
from neonish.errors import NumericalError
from neonish.imperative.arenas import Arenas
from neonish.imperative.two_part import BackwardPart, TapedCall, TwoPartProgram, trace_backward
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.backends.base import Backend


def _flatten(nested: Any) -> tuple[list[Any], Hashable]:
    leaves, outer = tree.flatten(nested)
    leaves, inner = tree.flatten([pack(leaf) for leaf in leaves])
    return leaves, (outer, inner)


def _unflatten(structure: Any, leaves: Sequence[Any]) -> Any:
    outer, inner = structure
    return tree.unflatten(outer, map(unpack, tree.unflatten(inner, leaves)))


class _Live:
    """An argument that the plan reads and writes where it is, and not through a copy."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Live) and other.tensor is self.tensor

    def __hash__(self) -> int:
        return id(self.tensor)


@dataclass(frozen=True)
class _Call:
    """All that a trace depends on, apart from the mode and the shapes of the plan's arguments."""

    structure: Hashable  # of (args, kwargs)
    leaves: tuple[int | _Live, ...]  # where each comes from; a number is one of the arguments
    tracked: tuple[bool, ...]  # for each argument, whether it needs a gradient
    recording: bool
    workers: int

    @classmethod
    def of(
        cls, structure: Hashable, leaves: Sequence[Any], is_live: Callable[[Tensor], bool]
    ) -> tuple[_Call, list[Any]]:
        """The call, and the plan's arguments. A tensor that is passed twice is one argument."""
        arguments: list[Any] = []
        sources: dict[Tensor, int | _Live] = {}

        def source_of(leaf: Any) -> int | _Live:
            if isinstance(leaf, Tensor):
                if leaf in sources:
                    return sources[leaf]
                if is_live(leaf):
                    return _Live(leaf)
                sources[leaf] = len(arguments)
            arguments.append(leaf)
            return len(arguments) - 1

        found = tuple([source_of(leaf) for leaf in leaves])
        tracked = tuple([getattr(x, "requires_grad", False) for x in arguments])
        return cls(structure, found, tracked, context.recording, world().size), arguments


@dataclass(eq=False)
class _Returned:
    """What a trace did with its results and arguments."""

    structure: Hashable  # of what the function returned
    overwritten: list[int]  # the arguments that it set; their new values follow its results
    shared: set[Tensor]  # captured tensors that must be passed in place, as a copy would go stale


class _HybridFunction(CheckedFunction):
    """A hybridized function on one backend."""

    def __init__(self, function: Callable[..., Any], backend: Backend, name: str) -> None:
        super().__init__(function, backend, name)
        self._arenas = Arenas(backend)
        self._joint_traces: Counter[Hashable] = Counter()  # by mode
        self._counted: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def call(self, structure: Hashable, leaves: Sequence[Any]) -> Any:
        call, arguments = _Call.of(structure, leaves, _is_parameter)
        program, _ = self.prepare(call, *arguments)
        shared = program.about.shared
        if shared and any(type(x) is Tensor and x in shared for x in arguments):
            call, arguments = _Call.of(structure, leaves, lambda x: x in shared or _is_parameter(x))
            program, _ = self.prepare(call, *arguments)

        if isinstance(program, TwoPartProgram):
            results = TapedCall(self, program, self._arenas).forward(arguments)
            return self._finish(program, arguments, results)
        self.launch(program, arguments)
        try:
            self.enforce(program)
        except NumericalError:
            if program.results[-2]:  # only a result is bad: the step was taken, and must count
                self._finish(program, arguments)
            raise
        return self._finish(program, arguments)

    def _finish(
        self, program: Program, arguments: Sequence[Any], results: list[Tensor] | None = None
    ) -> Any:
        """Do the host's part of a run that has committed, and give what the function returns."""
        if results is None:
            results = [self.backend.duplicate(result) for result in program.results[:-2]]
        for effect in program.notes.effects:
            effect()
        for position in reversed(program.about.overwritten):
            new = results.pop()
            if isinstance(arguments[position], Tensor):
                arguments[position].set(new)
        return _unflatten(program.about.structure, results)

    def _choose(self, variants: list[Program]) -> Program | None:
        """After a joint trace, all ranks replay the same one, or else all trace again."""
        if not self._joint_traces or not self._joint_traces[_mode()]:
            return super()._choose(variants)
        own = {one.notes.serial: one for one in self._usable(variants) if one.notes.serial}
        common = set.intersection(*world().all_gather(set(own), "a hybridized call"))
        return own[max(common)] if common else None

    def _compile(self, args: tuple[Any, ...], notes: replay.Notes) -> Program:
        returned: Hashable = None
        overwritten: list[int] = []
        backward: BackwardPart | None = None

        def traced_call(call: _Call, *placeholders: Tensor) -> Any:
            nonlocal returned, overwritten, backward
            opened = context.trace
            assert opened
            for placeholder, is_tracked in zip(placeholders, call.tracked, strict=True):
                if is_tracked:
                    placeholder.grad_mode = "write"
            leaves = [placeholders[x] if isinstance(x, int) else x.tensor for x in call.leaves]
            for leaf in leaves:
                if not leaf.is_placeholder:
                    opened.watch(leaf)
            before = [x.value for x in placeholders]
            args, kwargs = _unflatten(call.structure, leaves)
            opened.enter(args, kwargs)
            with scoped(recording=call.recording):
                results, returned = _flatten(self.function(*args, **kwargs))
            _refuse_hidden_history(opened.captured, compress(placeholders, call.tracked), notes)
            overwritten = [i for i, x in enumerate(placeholders) if x.value is not before[i]]
            outputs = [*results, *(placeholders[i] for i in overwritten)]
            outputs += verdict_on(outputs)
            backward = None if notes.ran_backward else trace_backward(opened, placeholders, results)
            return [*outputs, *(backward.results if backward else ())]

        traced = trace(self.backend, traced_call, *args)
        if notes.agreements or self._joint_traces[_mode()]:
            self._joint_traces[_mode()] += 1
            notes.serial = self._joint_traces[_mode()]
        written = traced.captured if overwritten else traced.graph.updates
        shared = {traced.captured[value] for value in written}
        program = (
            TwoPartProgram(traced, notes, self._workspace, backward)
            if backward
            else Program(traced, notes, self._workspace)
        )
        program.about = _Returned(returned, overwritten, shared)
        program.nbytes += self._bytes_kept_alive(args[0])
        return program

    def _bytes_kept_alive(self, call: _Call) -> int:
        """The bytes of live arguments and their gradients that no layer or earlier plan holds."""
        live = (x.tensor for x in call.leaves if isinstance(x, _Live) and x.tensor.layer is None)
        new = {id(tensor): tensor for tensor in live if id(tensor) not in self._counted}
        self._counted.update(new)
        return 2 * sum(tensor.buffer.nbytes for tensor in new.values())


def _mode() -> Hashable:
    return context.mode, context.recording, world().size


class Hybridized:
    """What `hybridize` returns. Errors call it `name`.

    Parameters among the arguments are used in place, since the function may want their gradients,
    or update them.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        if not callable(function):
            raise TypeError(f"hybridize takes a function or a layer, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._name = name or f"hybridized {getattr(function, '__name__', type(function).__name__)}"
        self._by_backend: dict[Backend, _HybridFunction] = {}

    @property
    def trace_count(self) -> int:
        return sum(compiled.trace_count for compiled in self._by_backend.values())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.trace:
            return self.function(*args, **kwargs)
        leaves, structure = _flatten((args, kwargs))
        backend = self._backend_for(leaves, args[:1])
        compiled = self._by_backend.get(backend) or self._by_backend.setdefault(
            backend, _HybridFunction(self.function, backend, self._name)
        )
        with compiled.lock:
            return compiled.call(structure, leaves)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getstate__(self) -> dict[str, Any]:
        """For copies: without the plans, which are bound to the original's memory."""
        return vars(self) | {"_by_backend": {}}

    def _backend_for(self, leaves: Sequence[Any], first: Sequence[Any]) -> Backend:
        backends = {leaf.backend: None for leaf in leaves if isinstance(leaf, Tensor)}
        if len(backends) > 1:
            raise ValueError(
                f"hybridize: the arguments are on several backends, {list(backends)}; "
                "use backend.array(tensor)"
            )
        if backends:
            return next(iter(backends))
        owners = getattr(self.function, "__self__", self.function), *first
        layers = (layer for owner in owners if hasattr(owner, "walk") for layer in owner.walk())
        held = (tensor for one in layers for tensor in one.tensors().values())
        return next((tensor.backend for tensor in held), None) or current_backend()


def _is_parameter(leaf: Tensor) -> bool:
    """Under the caller's `record`, gradients go back over the tape, so any tensor can be data."""
    return leaf.grad_mode is not None and not context.recording


def _refuse_hidden_history(
    captured: dict[Tensor, Any], tracked: Iterable[Tensor], notes: replay.Notes
) -> None:
    records = (tensor.source[0] for tensor in captured if tensor.source)
    if any(record.saved and not record.is_traced for record in records):
        raise ValueError(
            "hybridize: the function uses a tensor that was recorded outside it; pass that as an "
            "argument, or detach it"
        )
    if notes.ran_backward and any(x._grad is not None for x in tracked):
        raise ValueError(
            "hybridize: backward inside the function reaches an argument that was recorded "
            "outside it; call backward outside as well, or detach the argument"
        )


def hybridize(function: Callable[..., Any]) -> Hybridized:
    """Trace `function` once for each signature of its arguments, and from then on replay a plan.

    It may contain `autograd.record`, `backward` and `Trainer.step`, or be called under `record`
    and differentiated from outside. Tensors that it reaches by itself, such as parameters, stay
    live, and a change of the Python values that it reads makes a new trace. Its kernels are
    audited, and a NaN in its results is a `NumericalError`.

    >>> @hybridize
    ... def step(x, t):
    ...     with autograd.record():
    ...         loss = cost(net(x), t)
    ...     loss.backward()
    ...     trainer.step()
    ...     return loss
    """
    return Hybridized(function)
