"""`hybridize`: imperative code, traced into the plans that `fit` uses."""

from __future__ import annotations

import copy
import functools
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from neonish.compiler.function import Program
from neonish.core import replay, tree
from neonish.core.context import context, current_backend, scoped
from neonish.core.tensor import Tensor
from neonish.core.trace import trace
from neonish.core.workers import world
from neonish.imperative.two_part import BackwardPart, TwoPartProgram, trace_backward

if TYPE_CHECKING:
    from neonish.backends.base import Backend

KEPT_SIGNATURES = 8
KEPT_VARIANTS = 16  # of one signature, which differ in what they assume


class _Annotated(NamedTuple):
    """A tensor with the tensors that it remembers, so that those cross into a plan and out too."""

    tensor: Any
    made_by: str | None
    logits: Any
    labels: Any
    lengths: Any

    @staticmethod
    def pack(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        made_by, logits = leaf.logits or (None, None)
        if made_by is None and leaf.labels is None and leaf.lengths is None:
            return leaf
        return _Annotated(leaf, made_by, logits, leaf.labels, leaf.lengths)

    @staticmethod
    def unpack(packed: Any) -> Any:
        if not isinstance(packed, _Annotated):
            return packed
        tensor = packed.tensor
        tensor.logits = (packed.made_by, packed.logits) if packed.made_by else None
        tensor.labels, tensor.lengths = packed.labels, packed.lengths
        return tensor


def _flatten(nested: Any) -> tuple[list[Any], Hashable]:
    leaves, outer = tree.flatten(nested)
    leaves, inner = tree.flatten([_Annotated.pack(leaf) for leaf in leaves])
    return leaves, (outer, inner)


def _unflatten(structure: Any, leaves: Sequence[Any]) -> Any:
    outer, inner = structure
    return tree.unflatten(outer, map(_Annotated.unpack, tree.unflatten(inner, leaves)))


@dataclass(eq=False)
class _Variant:
    """One trace, compiled."""

    program: Program | TwoPartProgram
    notes: replay.Notes
    structure: Hashable  # of what the function returned
    overwritten: list[int]  # the arguments that it set; their new values follow its results
    serial: int | None = None  # the same on every rank, if the ranks traced it together

    def holds(self) -> bool:
        return all(condition() for condition in self.notes.assumptions)

    def run(self, backend: Backend, arguments: list[Any]) -> Any:
        if isinstance(self.program, TwoPartProgram):
            results = self.program(arguments)
        else:
            self.program.run(arguments)
            self.program.raise_for_bad_indices()
            results = [backend.duplicate(result) for result in self.program.results]
        for effect in self.notes.effects:
            effect()
        for position in reversed(self.overwritten):
            new = results.pop()
            if isinstance(arguments[position], Tensor):
                arguments[position].set(new)
        return _unflatten(self.structure, results)


class Hybridized:
    """What `hybridize` returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"hybridize takes a function or a layer, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.trace_count = 0
        self._variants: OrderedDict[Hashable, list[_Variant]] = OrderedDict()
        self._joint_traces: Counter[Hashable] = Counter()  # by mode
        self._turn = threading.RLock()  # a plan has one set of buffers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.trace:
            return self.function(*args, **kwargs)
        with self._turn:
            return self._replay(args, kwargs)

    def _replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = _flatten((args, kwargs))
        backend = self._backend_for(leaves, args[:1])
        # A parameter is not copied in: the function may want its gradient, or update it.
        live = {i: leaf for i, leaf in enumerate(leaves) if _is_parameter(leaf)}
        arguments = [leaf for i, leaf in enumerate(leaves) if i not in live]
        kinds = [(x.shape, x.dtype, getattr(x, "requires_grad", False)) for x in arguments]
        mode = context.training, context.recording, world().size
        key = backend, mode, structure, *kinds, *[(i, id(leaf)) for i, leaf in live.items()]
        try:
            variants = self._variants.setdefault(key, [])
        except TypeError as error:
            raise TypeError(
                "the arguments of a hybridized function are tensors, arrays, lists, tuples and "
                f"dicts of them, or hashable constants; here is an {error}"
            ) from None
        self._variants.move_to_end(key)
        if len(self._variants) > KEPT_SIGNATURES:
            self._variants.popitem(last=False)

        variant = self._choose(variants, mode)
        if variant is None:
            variant = self._trace(backend, structure, arguments, live)
            if variant.notes.agreements or self._joint_traces[mode]:
                self._joint_traces[mode] += 1
                variant.serial = self._joint_traces[mode]
            variants[:] = [variant, *variants][:KEPT_VARIANTS]
        return variant.run(backend, arguments)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Hybridized:
        return Hybridized(copy.deepcopy(self.function, memo))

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

    def _choose(self, variants: list[_Variant], mode: Hashable) -> _Variant | None:
        variants[:] = [variant for variant in variants if variant.program.traced.is_current()]
        usable = (variant for variant in variants if variant.holds())
        if not self._joint_traces[mode]:
            return next(usable, None)
        own = {variant.serial: variant for variant in usable if variant.serial}
        common = set.intersection(*world().all_gather(set(own), "a hybridized call"))
        return own[max(common)] if common else None

    def _trace(
        self, backend: Backend, structure: Hashable, arguments: list[Any], live: dict[int, Tensor]
    ) -> _Variant:
        recording, notes = context.recording, replay.Notes()
        returned: Hashable = None
        overwritten: list[int] = []
        backward: BackwardPart | None = None

        def traced_call(*placeholders: Tensor) -> Any:
            nonlocal returned, overwritten, backward
            assert context.trace
            for placeholder, argument in zip(placeholders, arguments, strict=True):
                if getattr(argument, "requires_grad", False):
                    placeholder.grad_mode = "write"
            leaves, before = list(placeholders), [x.value for x in placeholders]
            for position, param in live.items():
                leaves.insert(position, param)
                context.trace.watch(param)
            args, kwargs = _unflatten(structure, leaves)
            with scoped(recording=recording):
                results, returned = _flatten(self.function(*args, **kwargs))
            _refuse_hidden_history(context.trace.captured, placeholders, notes)
            overwritten = [i for i, x in enumerate(placeholders) if x.value is not before[i]]
            if not notes.ran_backward:
                backward = trace_backward(context.trace, placeholders, results)
            gradients = backward.gradients if backward else []
            return results, [placeholders[i] for i in overwritten], gradients

        with replay.taking(notes):
            traced = trace(backend, traced_call, *arguments)
        self.trace_count += 1
        if backward:
            return _Variant(TwoPartProgram(backend, traced, backward), notes, returned, overwritten)
        return _Variant(Program(backend, traced), notes, returned, overwritten)


def _is_parameter(leaf: Any) -> bool:
    """Under the caller's `record`, gradients go back over the tape, so any tensor can be data."""
    return isinstance(leaf, Tensor) and leaf.grad_mode is not None and not context.recording


def _refuse_hidden_history(
    captured: dict[Tensor, Any], placeholders: Sequence[Tensor], notes: replay.Notes
) -> None:
    records = (tensor.source[0] for tensor in captured if tensor.source)
    if any(record.saved for record in records):
        raise ValueError(
            "hybridize: the function uses a tensor that was recorded outside it; pass that as an "
            "argument, or detach it"
        )
    if notes.ran_backward and any(x._grad is not None for x in placeholders):
        raise ValueError(
            "hybridize: backward inside the function reaches an argument that was recorded "
            "outside it; call backward outside as well, or detach the argument"
        )


def hybridize(function: Callable[..., Any]) -> Hybridized:
    """Trace `function` once for each signature of its arguments, and from then on replay a plan.

    It may contain `autograd.record`, `backward` and `Trainer.step`, or be called under `record`
    and differentiated from outside. Tensors that it reaches by itself, such as parameters, stay
    live. Everything else that Python computes in it, branches included, is fixed by the trace.

    >>> @hybridize
    ... def step(x, t):
    ...     with autograd.record():
    ...         loss = cost(net(x), t)
    ...     loss.backward()
    ...     trainer.step()
    ...     return loss
    """
    return Hybridized(function)
