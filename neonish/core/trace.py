"""Tracing: run a function once on placeholders, and keep the graph of what it did."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neonish.core import replay, side_effects, tree
from neonish.core.context import context, scoped
from neonish.core.dependencies import Dependencies
from neonish.core.graph import Graph, Node, Origin, Value
from neonish.core.introspection import is_library
from neonish.core.revision import Revised
from neonish.core.tensor import Tensor
from neonish.core.validity import Validity

if TYPE_CHECKING:
    from neonish.backends.base import Backend

_OP_PACKAGES = "neonish.core", "neonish.ops", "neonish.backends"


class IndexCheck(NamedTuple):
    """A range check that runs on the device. `finding` is (position or -1, the bad index)."""

    finding: Tensor
    explain: Callable[[int, int], str]

    def enforce(self) -> None:
        """Raise now if the check failed. Inside a trace, defer that until after each replay."""
        if context.trace:
            context.trace.index_checks.append(self)
        else:
            self.raise_if_failed(self.finding.get().tolist())

    def raise_if_failed(self, finding: Sequence[int]) -> None:
        if finding[0] >= 0:
            raise ValueError(self.explain(int(finding[0]), int(finding[1])))


class _Assignment(NamedTuple):
    value: Value
    origin: Origin
    conditional: bool


class Trace:
    """A graph under construction.

    A real tensor that the function uses is *captured*: it becomes an input of the graph, and every
    replay reads its current contents. Assigning to one only records its next value.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.arguments: list[Value] = []
        self.nodes: list[Node] = []
        self.outputs: tuple[Value, ...] = ()
        self.writes: list[tuple[Tensor, Value]] = []  # every assignment, in order
        self.captured: dict[Tensor, Value] = {}
        self.index_checks: list[IndexCheck] = []
        self.before_replay: list[Callable[[], None]] = []  # host work, such as setting a rate
        self.steps_taken: Counter[Hashable] = Counter()  # by each optimizer, so far
        self.state_before = Dependencies(backend)  # snapshots taken as each object is first reached
        #: The commit flag, a boolean scalar. If it is false at run time, the trace's conditional
        #: assignments have no effect.
        self.commit: Tensor | None = None
        self._assigned: dict[Tensor, _Assignment] = {}
        self._known: set[Value] = set()
        self._watched: dict[int, Revised] = {id(backend): backend}
        self._revision = Revised.latest
        self._entered: dict[int, Any] = {}
        self._written_by_user: set[Tensor] = set()

    def placeholder(self, value: Value) -> Tensor:
        self._known.add(value)
        return Tensor(self.backend, value)

    def watch(self, dependency: Revised) -> None:
        """Depend on the settings of an object, and on which layers and tensors it holds."""
        self._watched[id(dependency)] = dependency

    def enter(self, *called: Any) -> None:
        """Depend on everything that some callables can read. Pass their constant arguments too."""
        for one in called:
            if isinstance(one, (tuple, list, dict)):
                self.enter(*(one.values() if isinstance(one, dict) else one))
            elif not isinstance(one, (Tensor, np.ndarray)):
                self._entered[id(one)] = one
                if not self.state_before.has_reached(one):
                    with scoped(trace=None):
                        self.state_before.enter(one)

    @cached_property
    def state_after(self) -> Dependencies:
        """The Python state that the graph depends on. Valid once the function has returned."""
        found = self.state_before
        if found.has_user_code or Revised.latest != self._revision:
            found = Dependencies(self.backend)
            for one in self._entered.values():
                found.enter(one)
        for watched in self._watched.values():
            found.watch(watched)
        return found

    def value_of(self, tensor: Tensor) -> Value:
        """The graph's value for what `tensor` holds at this point of the function."""
        if tensor.is_placeholder:
            if tensor.value not in self._known:
                raise RuntimeError(
                    f"{context.origin.describe('an op')}: a tensor from an earlier trace is used "
                    "in this one. To keep a value between calls, write it into a tensor that "
                    "exists: state.set(value), not state = value"
                )
            return tensor.value
        if tensor in self._assigned:
            return self._assigned[tensor].value
        if tensor not in self.captured:
            tensor.make_contiguous()
            self.watch(tensor)
            self.captured[tensor] = self.placeholder(Value(tensor.shape, tensor.dtype)).value
        return self.captured[tensor]

    def add(self, node: Node) -> tuple[Tensor, ...]:
        self.nodes.append(node)
        return tuple(self.placeholder(value) for value in node.outputs)

    def assign(self, target: Tensor, source: Tensor, conditional: bool = True) -> None:
        """Record the next value of `target`. With `conditional=False`, ignore the commit flag."""
        if target.is_placeholder:
            target.value = self.value_of(source)
            return
        self.value_of(target)
        self._assigned[target] = _Assignment(self.value_of(source), context.origin, conditional)
        self.writes.append((target, self.value_of(source)))
        if self.state_before.has_user_code and _is_called_by_user():
            self._written_by_user.add(target)

    def reset_temporaries(self, earlier: Trace) -> None:
        """Make each replay reinitialise the tensors that the function creates and then writes to.

        They are those that an `earlier` trace of the same function did not see.
        """
        for target in [t for t in self._assigned if t in self._written_by_user]:
            if target not in earlier.captured:
                self.captured[self.backend.duplicate(target)] = self.captured[target]
                self.captured[target] = self.placeholder(Value(target.shape, target.dtype)).value

    def assigned_values(self) -> dict[Tensor, Tensor]:
        """The next value of each tensor that has been assigned to so far."""
        return {x: Tensor(self.backend, noted.value) for x, noted in self._assigned.items()}

    def indices_are_valid(self) -> Tensor | None:
        """A boolean scalar that is true if all index checks pass, or None if there are none."""
        verdict = None
        for check in self.index_checks:
            passed = check.finding[0] < 0
            verdict = passed if verdict is None else verdict & passed
        return verdict

    def close_updates(self) -> dict[Value, Value]:
        commit = self.commit
        if commit is None and self._assigned:
            commit = self.indices_are_valid()
        updates = {}
        for target, (new, origin, conditional) in self._assigned.items():
            old = self.captured[target]
            updates[old] = new
            if commit is not None and conditional:
                updates[old] = Value(old.shape, old.dtype)
                choice = (self.value_of(commit), new, old)
                self.add(Node("where", choice, (updates[old],), origin=origin))
        return updates


@dataclass(eq=False)
class Traced:
    """A finished trace.

    The graph's inputs are the arguments, then the captured tensors. Its outputs are the
    function's results, then the findings of the index checks.
    """

    graph: Graph
    captured: dict[Value, Tensor]
    result_structure: Hashable
    results: list[Tensor]  # placeholders
    index_checks: list[IndexCheck]
    before_replay: list[Callable[[], None]]
    validity: Validity

    @property
    def arguments(self) -> tuple[Value, ...]:
        return self.graph.inputs[: len(self.graph.inputs) - len(self.captured)]

    def is_current(self) -> bool:
        """True if tracing again would give the same graph. Call it once before each replay."""
        return self.validity.check()


def trace(backend: Backend, function: Callable[..., Any], *args: Any) -> Traced:
    """Record `function(*args)`. Of the arrays and tensors in `args`, only the shapes matter.

    A user's function may be called more than once, and the last call is the one that counts.
    """
    with scoped(trace=Trace(backend)):
        notes = replay.current()

    def record() -> tuple[Trace, list[Tensor], Hashable]:
        notes.assumptions.clear()
        notes.effects.clear()
        notes.agreements_made, notes.ran_backward = 0, False
        return _record(backend, function, args)

    with backend, scoped(trace=None, recording=False, origin=Origin()):
        opened, results, structure = record()
        is_reusable = True
        if opened.state_after.has_user_code:
            side_effects.refuse_rebound_tensors(opened)
            has_effects = any(side_effects.changes(opened)) or any(side_effects.draws(opened))
            if not all(condition() for condition in notes.assumptions):
                # Tracing has changed how gradients are stored, so a second trace would differ.
                side_effects.keep_memoised_tensors(opened)
                is_reusable = not has_effects
            elif has_effects or opened.state_after.opaque_calls:
                opened, results, structure = _settled(opened, record)
        with scoped(trace=opened):
            updates = opened.close_updates()
        validity = Validity(opened.state_after, is_reusable)
    inputs = (*opened.arguments, *opened.captured.values())
    return Traced(
        Graph(inputs, tuple(opened.nodes), opened.outputs, updates),
        {value: tensor for tensor, value in opened.captured.items()},
        structure,
        results,
        opened.index_checks,
        opened.before_replay,
        validity,
    )


def _record(
    backend: Backend, function: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[Trace, list[Tensor], Hashable]:
    leaves, structure = tree.flatten(args)
    opened = Trace(backend)
    opened.arguments = [Value(leaf.shape, backend.dtype_for(leaf.dtype)) for leaf in leaves]
    opened.enter(function, args)
    with scoped(trace=opened):
        returned = function(*tree.unflatten(structure, map(opened.placeholder, opened.arguments)))
        results, result_structure = tree.flatten(returned)
        results = [r if isinstance(r, Tensor) else backend.array(r) for r in results]
        findings = [check.finding for check in opened.index_checks]
        opened.outputs = tuple(opened.value_of(tensor) for tensor in (*results, *findings))
    return opened, results, result_structure


def _settled(
    first: Trace, record: Callable[[], tuple[Trace, list[Tensor], Hashable]]
) -> tuple[Trace, list[Tensor], Hashable]:
    """Trace again after the one-off work, and raise unless the result can be replayed."""
    memoised = side_effects.keep_memoised_tensors(first)
    last, results, structure = record()
    side_effects.refuse_rebound_tensors(last)
    side_effects.refuse_lasting_effects(last)
    if side_effects.make_one_off_writes(first, last) or memoised:
        first, (last, results, structure) = last, record()
    side_effects.refuse_different_graphs(first, last)
    last.reset_temporaries(first)
    return last, results, structure


def _is_called_by_user() -> bool:
    """True if the running op was called from user code, not from one of neonish's layers."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OP_PACKAGES):
        frame = frame.f_back
    return not is_library(frame.f_globals.get("__name__", ""))
