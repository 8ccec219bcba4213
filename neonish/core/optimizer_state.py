"""What optimizers keep for parameters, and how it gets to and from files.

A `State` belongs to one optimizer and one parameter, and the optimizer holds it. Saving a model
has to find it from the parameter, as an optimizer has to find what a file brought. So an index
here lists, for each parameter, the states that were last used and those that wait for an owner.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from neonish.core.tensor import Tensor

T = TypeVar("T")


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


@dataclass
class Entry:
    """A parameter's states, each by the kind of its optimizer."""

    loaded: dict[str | None, State] = field(default_factory=dict)
    used: dict[str | None, State] = field(default_factory=dict)


_index: ByTensor[Entry] = ByTensor()


def entry_of(param: Tensor) -> Entry:
    if (entry := _index.get(param)) is None:
        entry = _index[param] = Entry()
    return entry


def states_of(param: Tensor) -> list[State]:
    """What a checkpoint keeps for `param`: the latest state of each kind of optimizer."""
    entry = _index.get(param)
    return list((entry.loaded | entry.used).values()) if entry else []


def state_of(param: Tensor) -> dict[str, Tensor]:
    """The tensors of `states_of`, by name."""
    return {name: tensor for state in states_of(param) for name, tensor in state.tensors.items()}


def offer(param: Tensor, *states: State) -> None:
    """Leave states from a file for the first optimizer of each one's kind that meets `param`.

    If the file had none, that optimizer starts afresh.
    """
    _index[param] = Entry({state.record.kind: state for state in states or [State(Record())]})
    param.revise()  # a compiled step holds the tensors that these replace


@contextmanager
def undoing_states(params: Iterable[Tensor]) -> Iterator[None]:
    """After a trial run, the same states are saved with `params`, or wait for an optimizer."""
    before = {p: Entry(dict(entry_of(p).loaded), dict(entry_of(p).used)) for p in params}
    try:
        yield
    finally:
        for param, entry in before.items():
            vars(entry_of(param)).update(vars(entry))
