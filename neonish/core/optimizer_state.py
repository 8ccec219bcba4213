"""Optimizer state for each parameter, and its way into and out of checkpoints.

A `State` belongs to one optimizer and one parameter, and the optimizer owns it. Saving a model must
find it from the parameter, and an optimizer must find the state that a file supplied. So an index
lists, for each parameter, the states in use and the loaded states that no optimizer has taken yet.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from neonish.core.tensor import Tensor

T = TypeVar("T")

#: The state tensors of each of neon's optimizers, in neon's order, under our names.
STATE_NAMES = {
    "GradientDescentMomentum": ("velocity",),
    "RMSProp": ("mean_square",),
    "Adagrad": ("sum_square",),
    "Adam": ("m", "v"),
    "Adadelta": ("mean_square", "mean_square_step"),  # neon's third is scratch
}
_serial_numbers = itertools.count()


class ByTensor(Generic[T]):
    """A weak-keyed dict. `WeakKeyDictionary` would compare its keys with `==`, which is an op."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def get(self, key: Tensor) -> T | None:
        return self._entries[id(key)][1] if id(key) in self._entries else None

    def __setitem__(self, key: Tensor, value: T) -> None:
        def forget(_: Any, owner: Any = weakref.ref(self), number: int = id(key)) -> None:  # noqa: B008
            if table := owner():
                table._entries.pop(number, None)

        self._entries[id(key)] = weakref.ref(key, forget), value

    def __reduce__(self) -> tuple[Any, ...]:
        items = [(key(), value) for key, value in list(self._entries.values())]
        return ByTensor, (), None, None, iter(items)


@dataclass(eq=False)
class Record:
    """What a checkpoint keeps of an optimizer besides its tensors."""

    kind: str | None = None  # the class name; None, as in older files, matches any optimizer
    steps: int = 0
    #: The numeric settings that were assigned after construction: (initial, current).
    changed: dict[str, tuple[float, float]] = field(default_factory=dict)


@dataclass(eq=False)
class State:
    """The tensors that the optimizer of `record` keeps for one parameter, by name."""

    record: Record
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: Increases in the order in which optimizers first update the parameter.
    serial: int = field(default_factory=_serial_numbers.__next__)
    #: Whether another optimizer of this kind has updated the parameter since this one began.
    is_contested: bool = False
    #: Whether its optimizer was used again in a later `fit`. Then `serial` increases with each one.
    takes_turns: bool = False
    #: For a loaded state: the optimizers that already took another state from the same file.
    not_for: list[Record] = field(default_factory=list)


@dataclass
class Entry:
    """A parameter's states: those loaded but not yet taken by an optimizer, and those in use."""

    loaded: list[State] = field(default_factory=list)
    used: list[State] = field(default_factory=list)

    def use(self, state: State) -> None:
        """Mark `state` as in use.

        A new optimizer replaces those of its kind, and one that is used again alternates with them.
        """
        if state in self.used:
            return
        if not state.is_contested:
            for other in self.used:
                other.is_contested |= other.record.kind == state.record.kind
            self.used = [other for other in self.used if other.record.kind != state.record.kind]
        self.used = sorted([*self.used, state], key=lambda one: one.serial)

    def give_turn(self, state: State | None) -> None:
        """Begin a `fit`. A new optimizer, which has no state yet, replaces all the others."""
        others = [other for other in self.used if other is not state]
        self.used = [*others, state] if state else []
        if state:
            state.serial, state.takes_turns = next(_serial_numbers), True

    def take(self, kinds: Iterable[str | None], taker: Record) -> State | None:
        """Remove and return the first loaded state of the first of `kinds` that has one."""
        for kind in kinds:
            if found := [
                s for s in self.loaded if s.record.kind == kind and taker not in s.not_for
            ]:
                self.loaded.remove(found[0])
                for other in found[1:]:
                    other.not_for.append(taker)
                return found[0]
        return None


_index: ByTensor[Entry] = ByTensor()


def entry_of(param: Tensor) -> Entry:
    if (entry := _index.get(param)) is None:
        entry = _index[param] = Entry()
    return entry


def states_of(param: Tensor) -> list[State]:
    """What a checkpoint keeps for `param`."""
    entry = _index.get(param) or Entry()
    by_turns = any(state.takes_turns for state in entry.used)  # then the loaded ones are next
    return entry.loaded + entry.used if by_turns else entry.used + entry.loaded


def state_of(param: Tensor) -> dict[str, Tensor]:
    """The tensors of `states_of`, by name. A repeated name gets a number."""
    found: dict[str, Tensor] = {}
    for number, state in enumerate(states_of(param), start=1):
        for name, tensor in state.tensors.items():
            found[f"{name}#{number}" if name in found else name] = tensor
    return found


def offer(param: Tensor, *states: State) -> None:
    """Register loaded states, which optimizers of their kinds take in the order of first use.

    If the file had none, the first optimizer starts afresh.
    """
    for state in states:
        state.is_contested = sum(other.record.kind == state.record.kind for other in states) > 1
    _index[param] = Entry(list(states or [State(Record())]))
    param.revise()  # a compiled step holds the tensors that these replace


@contextmanager
def undoing_states(params: Iterable[Tensor]) -> Iterator[None]:
    """Restore the index entries of `params` after a trial run."""
    before = {p: Entry(list(entry_of(p).loaded), list(entry_of(p).used)) for p in params}
    try:
        yield
    finally:
        for param, entry in before.items():
            vars(entry_of(param)).update(vars(entry))
