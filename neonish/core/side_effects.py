"""Distinguish one-off side effects, such as memoising, from those that a replay cannot repeat.

A function that changed state which it also reads, or made an opaque call, is traced a second time.
One-off work is finished by then. Anything that still changes is randomness or a recurring side
effect, and raises an error.
"""

from __future__ import annotations

import linecache
import zlib
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.core.bytecode import Access
from neonish.core.graph import Value
from neonish.core.guards import SCALARS, Guard, fingerprint, same
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.core.trace import Trace

_REPLAYED = "but the function is traced once and then replayed, so"
_FOR_NOISE = "For noise use ops.randn, ops.rand, ops.randint or ops.bernoulli"
_FOR_VALUES = "keep the value in a tensor, and update that with tensor.set(...)"


def located(source: Access | str) -> str:
    """A piece of state, with the line that mentions it."""
    if isinstance(source, str):
        return f"`{source}`"
    text = linecache.getline(source.file, source.line).strip()
    return f"`{source}` (at {source.file}:{source.line}{f': `{text}`' if text else ''})"


def changes(trace: Trace) -> Iterator[tuple[Guard, Any]]:
    """For each value that the function both reads and changed: its old guard and its new value."""
    before, after = trace.state_before, trace.state_after
    for location, guard in after.read.items():
        old = before.read.get(location) or before.written.get(location)
        if old and not same(old.value, guard.value):
            yield old._replace(source=after.written.get(location, guard).source), guard.value


def draws(trace: Trace) -> Iterator[Guard]:
    """The random generators and iterators that the function took a value from."""
    return (guard for guard in trace.state_before.drawn.values() if not guard.holds())


def placeholders_in(value: Any) -> list[Tensor]:
    if type(value) is tuple:
        return [found for item in value for found in placeholders_in(item)]
    return [value] if isinstance(value, Tensor) and value.is_placeholder else []


def refuse_rebound_tensors(trace: Trace) -> None:
    """Raise on `self.h = f(self.h)`, since every replay would read the first `self.h`."""
    for old, new in changes(trace):
        if isinstance(old.value, Tensor) and old.value in trace.captured and placeholders_in(new):
            raise RuntimeError(
                f"{located(old.source)} is read and then bound to another tensor, {_REPLAYED} "
                f"every call would read the old one. Write {old.source}.set(...) instead."
            )


def refuse_lasting_effects(second: Trace) -> None:
    for guard in draws(second):
        raise RuntimeError(
            f"{located(guard.source)} gives a new value at every call, {_REPLAYED} it would be "
            f"drawn only once. {_FOR_NOISE}; pass other values in as arrays or tensors."
        )
    for old, new in changes(second):
        if not _equivalent(old.value, new):
            raise RuntimeError(
                f"{located(old.source)} is used and changed at every call, {_REPLAYED} it would "
                f"stay constant. Change it outside the function, or {_FOR_VALUES}."
            )


def _equivalent(old: Any, new: Any, depth: int = 4) -> bool:
    """True if `new` looks like a rebuilt `old`. Unclear cases are left to the graph comparison."""
    if old is new or not depth:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, SCALARS):
        return same(old, new)
    if isinstance(old, np.ndarray):
        return fingerprint(old) == fingerprint(new)
    if isinstance(old, (list, tuple)):
        pairs = zip(old, new, strict=False)
        return len(old) == len(new) and all(_equivalent(*pair, depth - 1) for pair in pairs)
    if isinstance(old, dict):
        return _equivalent((*old, *old.values()), (*new, *new.values()), depth)
    if isinstance(old, Tensor) or not hasattr(old, "__dict__"):
        return True
    return _equivalent(vars(old), vars(new), depth - 1)


def refuse_different_graphs(first: Trace, second: Trace) -> None:
    numbers: dict[Hashable, int] = {}
    if _value_numbers(first, second, numbers) == _value_numbers(second, first, numbers):
        _refuse_clocks(second)
        return
    if once := [old.source for old, _ in changes(first) if isinstance(old.value, SCALARS)]:
        raise RuntimeError(
            f"{located(once[0])} makes the first call compute something else than later ones, "
            f"{_REPLAYED} that would be lost. Call the layer or function once uncompiled first."
        )
    calls = dict.fromkeys(map(located, second.state_after.opaque_calls))
    raise RuntimeError(
        f"{' or '.join(calls) or 'something in the function'} gives a new value at every call, "
        f"{_REPLAYED} it would stay constant. {_FOR_NOISE}; for a clock or the like, "
        f"{_FOR_VALUES} outside the function."
    )


def _refuse_clocks(trace: Trace) -> None:
    """Raise on `if time.time() > deadline`, which two traces in a row would not reveal."""
    for clock in trace.state_after.clocks:
        raise RuntimeError(
            f"what is computed depends on the clock {located(clock)}, {_REPLAYED} the time would "
            "stay constant. Read it outside the function, and keep the outcome in an attribute or "
            "a tensor."
        )


def _value_numbers(trace: Trace, other: Trace, numbers: dict[Hashable, int]) -> Hashable:
    """The results and updates by value numbering: equal numbers are equal expressions."""

    def number(*expression: Hashable) -> int:
        return numbers.setdefault(expression, len(numbers))

    of = {value: number("argument", i) for i, value in enumerate(trace.arguments)}
    written = dict(trace.writes)
    for tensor, value in trace.captured.items():
        if tensor in other.captured:
            of[value] = number("shared", id(tensor))
        else:  # created by this call; if it is written to, it may have come from `empty`
            contents = None if tensor in written else zlib.crc32(tensor.get().tobytes())
            of[value] = number("constant", value.shape, value.dtype, contents)
    for node in trace.nodes:
        call = number(node.op, repr(sorted(node.attrs.items())), *map(of.get, node.inputs))
        of.update({value: number(call, i) for i, value in enumerate(node.outputs)})
    updates = {(id(t), of[value]) for t, value in written.items() if t in other.captured}
    return tuple(of[value] for value in trace.outputs), frozenset(updates)


def keep_memoised_tensors(first: Trace) -> bool:
    """Compute the tensors that the function memoised, if they do not depend on its arguments."""
    stored = (t for guard in first.state_after.read.values() for t in placeholders_in(guard.value))
    wanted = [tensor for tensor in stored if tensor.source is None]
    known = _evaluate(first, [tensor.value for tensor in wanted])
    for tensor in wanted:
        if tensor.value in known:
            computed = first.backend.duplicate(known[tensor.value])
            tensor._buffer, tensor.layout = computed.buffer, computed.layout
    return bool(known)


def make_one_off_writes(first: Trace, second: Trace) -> bool:
    """Perform the assignments that only the first call makes, which initialise a tensor."""
    one_off = {}
    for target in dict(first.writes).keys() & second.captured.keys():
        values = [value for tensor, value in first.writes if tensor is target]
        if (extra := len(values) - sum(tensor is target for tensor, _ in second.writes)) > 0:
            one_off[target] = values[extra - 1]
    known = _evaluate(first, list(one_off.values()))
    if not known.keys() >= set(one_off.values()):
        flags = (located(old.source) for old, _ in changes(first) if isinstance(old.value, SCALARS))
        raise RuntimeError(
            f"{next(flags, 'something')} makes the first call set a tensor from its input, "
            f"{_REPLAYED} that would be lost. Call the layer or function once uncompiled first."
        )
    copies = {target: first.backend.duplicate(known[value]) for target, value in one_off.items()}
    for target, new in copies.items():
        target.set(new)
    return bool(one_off)


def _evaluate(trace: Trace, wanted: list[Value]) -> dict[Value, Tensor]:
    """Eagerly compute those of the `wanted` values that depend on no argument."""
    constant = set(trace.captured.values())
    for node in trace.nodes:
        if constant.issuperset(node.inputs):
            constant.update(node.outputs)
    needed, nodes = constant.intersection(wanted), []
    for node in reversed(trace.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    known = {value: tensor for tensor, value in trace.captured.items()}
    for node in reversed(nodes):
        outputs = trace.backend.execute(node, [known[value] for value in node.inputs])
        known.update(zip(node.outputs, outputs, strict=True))
    return {value: known[value] for value in wanted if value in constant}
