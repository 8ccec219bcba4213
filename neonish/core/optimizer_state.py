"""What optimizers keep for parameters, and how it gets to and from files.

A `State` belongs to one optimizer and one parameter, and the optimizer holds it. Saving a model
has to find it from the parameter, as an optimizer has to find what a file brought. So an index
here lists, for each parameter, the states that were last used and those that wait for an owner.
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

#: What each of neon's optimizers kept for a parameter, in order, by the names that it has here.
STATE_NAMES = {
    "GradientDescentMomentum": ("velocity",),
    "RMSProp": ("mean_square",),
    "Adagrad": ("sum_square",),
    "Adam": ("m", "v"),
    "Adadelta": ("mean_square", "mean_square_step"),  # its third is scratch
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

    kind: str | None = None  # its class's name. Older files do not say, and then any kind will do
    steps: int = 0
    #: The numeric settings that have been assigned since it was made: (at first, now).
    changed: dict[str, tuple[float, float]] = field(default_factory=dict)


@dataclass(eq=False)
class State:
    """The tensors that the optimizer of `record` keeps for one parameter, by name."""

    record: Record
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: Rises in the order in which optimizers first meet the parameter.
    serial: int = field(default_factory=_serial_numbers.__next__)
    #: Has another optimizer of this kind updated the parameter since this one began?
    has_rival: bool = False
    #: Has its optimizer come back in a `fit`? Then `serial` rises with each turn.
    takes_turns: bool = False
    #: Of a loaded state: the optimizers that have taken another one of the same file.
    not_for: list[Record] = field(default_factory=list)


@dataclass
class Entry:
    """A parameter's states: those that wait for an optimizer, and those that are in use."""

    loaded: list[State] = field(default_factory=list)
    used: list[State] = field(default_factory=list)

    def use(self, state: State) -> None:
        """A new optimizer replaces those of its kind. One that comes back alternates with them."""
        if state in self.used:
            return
        if not state.has_rival:
            for other in self.used:
                other.has_rival |= other.record.kind == state.record.kind
            self.used = [other for other in self.used if other.record.kind != state.record.kind]
        self.used = sorted([*self.used, state], key=lambda one: one.serial)

    def give_turn(self, state: State | None) -> None:
        """Begin a `fit`. A new optimizer, which has no state yet, replaces all the others."""
        others = [other for other in self.used if other is not state]
        self.used = [*others, state] if state else []
        if state:
            state.serial, state.takes_turns = next(_serial_numbers), True

    def take(self, kinds: Iterable[str | None], taker: Record) -> State | None:
        """Give away the first loaded state of the first of `kinds` that there is."""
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
    by_turns = any(state.takes_turns for state in entry.used)  # those that wait are next
    return entry.loaded + entry.used if by_turns else entry.used + entry.loaded


def state_of(param: Tensor) -> dict[str, Tensor]:
    """The tensors of `states_of`, by name. A name that comes again is numbered."""
    found: dict[str, Tensor] = {}
    for number, state in enumerate(states_of(param), start=1):
        for name, tensor in state.tensors.items():
            found[f"{name}#{number}" if name in found else name] = tensor
    return found


def offer(param: Tensor, *states: State) -> None:
    """Leave states from a file for the optimizers of their kinds, in the order of meeting `param`.

    If the file had none, the first optimizer starts afresh.
    """
    for state in states:
        state.has_rival = sum(other.record.kind == state.record.kind for other in states) > 1
    _index[param] = Entry(list(states or [State(Record())]))
    param.revise()  # a compiled step holds the tensors that these replace


@contextmanager
def undoing_states(params: Iterable[Tensor]) -> Iterator[None]:
    """After a trial run, the same states are saved with `params`, or wait for an optimizer."""
    before = {p: Entry(list(entry_of(p).loaded), list(entry_of(p).used)) for p in params}
    try:
        yield
    finally:
        for param, entry in before.items():
            vars(entry_of(param)).update(vars(entry))
