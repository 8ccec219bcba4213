"""Guards, as in TorchDynamo: snapshots of Python state, compared before a trace is replayed."""

from __future__ import annotations

import array
import gc
import itertools
import operator
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = object()  # what a guard reads where there is no such attribute, item or variable
SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, range)
COLLECTIONS = (list, tuple, set, frozenset, deque, Mapping)
BUFFERS = (np.ndarray, bytearray, array.array)
GENERATORS = (np.random.RandomState, np.random.Generator, np.random.BitGenerator, random.Random)

COPIED_BYTES = 1 << 20  # a larger array is guarded by its checksum, which needs no second copy
_CHUNK_ELEMENTS = 1 << 16


class Guard(NamedTuple):
    """`value` is what `read()` gave when the guard was made."""

    read: Callable[[], Any]
    value: Any
    source: Any  # the `Access` that led here, or a name

    def holds(self) -> bool:
        return first_failing([self]) is None


def first_failing(guards: list[Guard]) -> Guard | None:
    """The first guard whose value has changed, or None. This runs before every replay."""
    for guard in guards:
        try:
            now = guard[0]()
        except Exception:  # reading may run user code, such as `__getattr__`
            return guard
        if now is not guard[1] and not same(now, guard[1]):
            return guard
    return None


def same(a: Any, b: Any) -> bool:
    """True if `a` and `b` give the same trace. 1, 1.0 and True differ, and NaN equals itself."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, (float, complex, np.inexact)):
        return repr(a) == repr(b)
    return isinstance(a, (MethodType, BuiltinMethodType, *SCALARS)) and bool(a == b)


def item_of(container: Any, key: Any) -> Any:
    if isinstance(container, Mapping):  # `[]` would add the key to a defaultdict
        return container.get(key, MISSING)
    return container[key] if -len(container) <= key < len(container) else MISSING


def cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def contents_reader(collection: Any) -> Callable[[], tuple[Any, ...]]:
    """A function that gives the elements, or the keys and then the values, as a tuple."""
    if isinstance(collection, Mapping):
        return lambda: (*collection, *collection.values())
    return partial(tuple, collection)


def is_read_only(values: Any) -> bool:
    """True for a read-only array whose bases are all read-only too."""
    while isinstance(values, np.ndarray) and not values.flags.writeable:
        values = values.base
        if not isinstance(values, BUFFERS):
            return True
    return False


def fingerprint(buffer: Any) -> tuple[Any, ...]:
    """A comparable summary of an array: its shape, its type, and its bytes or their CRC-32."""
    values = np.asarray(buffer)
    if is_read_only(values):
        return values.shape, values.dtype
    if values.nbytes <= COPIED_BYTES or values.dtype.hasobject:
        return values.shape, values.dtype, values.tobytes()
    checksum = 0
    for chunk in np.nditer(values, ["external_loop", "buffered"], buffersize=_CHUNK_ELEMENTS):
        checksum = zlib.crc32(np.ascontiguousarray(chunk).view(np.uint8).data, checksum)
    return values.shape, values.dtype, checksum


def position(source: Any) -> Any:
    """A snapshot that changes when a value is drawn from a random generator or an iterator."""
    if isinstance(source, (random.SystemRandom, itertools.cycle)):
        return object()  # these expose no state, so any mention counts as a draw
    if isinstance(source, random.Random):
        return hash(source.getstate())
    if isinstance(source, np.random.RandomState):
        return _frozen(source.get_state(legacy=False))
    if isinstance(source, np.random.Generator):
        return position(source.bit_generator)
    if isinstance(source, np.random.BitGenerator):
        return _frozen(source.state)
    assert isinstance(source, Iterator)
    frame = getattr(source, "gi_frame", None)
    held = (frame.f_lasti, *frame.f_locals.values()) if frame else gc.get_referents(source)
    parts = (position(part) if isinstance(part, GENERATORS) else part for part in held)
    return repr(source), operator.length_hint(source), *parts


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return tuple(map(_frozen, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state
