"""Move a slice ahead of the ops that feed it, to compute only the positions that are used.

A classifier reads one token of a transformer's last layer. Everything after that layer's attention
treats each token by itself, so it need not be computed for the others, in either pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from neonish.pytorch.graph import Ref, Step, mapped
from neonish.pytorch.table import overloads

aten = torch.ops.aten

_UNCHANGED = overloads("alias detach clone _to_copy")


class _Window(NamedTuple):
    """One position along an axis, which counts from the end as in broadcasting."""

    axis: int
    position: int

    def cuts(self, ref: Ref) -> bool:
        return len(ref.shape) >= -self.axis and ref.shape[self.axis] > 1

    def of(self, ref: Ref) -> Ref:
        shape = list(ref.shape)
        shape[self.axis] = 1
        return Ref(tuple(shape), ref.dtype, (), is_tracked=ref.is_tracked)


def hoist_slices(steps: Sequence[Step], needed: Iterable[Ref]) -> list[Step]:
    """Steps that give the same `needed` values, and draw the same random numbers."""
    windows = _windows(steps, needed)
    parts: dict[tuple[Ref, _Window], Ref] = {}
    result: list[Step] = []

    def add(like: Step, op: object, args: tuple[object, ...], output: Ref) -> Ref:
        result.append(Step(op, args, {}, like.grad_enabled, like.module, [output]))
        return output

    def part(ref: Ref, window: _Window, reader: Step) -> Ref:
        if window.cuts(ref) and (ref, window) not in parts:
            args = ref, window.axis, window.position, window.position + 1, 1
            slicer = replace(reader, grad_enabled=True)  # since other readers share the part
            parts[ref, window] = add(slicer, aten.slice.Tensor, args, window.of(ref))
        return parts.get((ref, window), ref)

    for step in steps:
        if window := windows.get(step):
            x, (y,) = step.args[0], step.outputs
            small = parts[y, window] = window.of(y)
            if step.draws:  # dropout, whose mask is a part of the whole one
                ones = Ref(y.shape, y.dtype, (), constant=_ones(y))
                mask = add(step, step.op, (ones, *step.args[1:]), Ref(y.shape, y.dtype, ()))
                factors = part(x, window, step), part(mask, window, step)
                add(step, aten.mul.Tensor, factors, small)
                continue
            operands = {ref: ref for ref in step.inputs}
            operands |= {ref: part(ref, window, step) for ref in _by_position(step)}
            args, kwargs = mapped(Ref, operands.__getitem__, (step.args, step.kwargs))
            result.append(replace(step, args=args, kwargs=kwargs, outputs=[small]))
        elif (window := _selected(step)) and (step.args[0], window) in parts:
            result.append(replace(step, args=(parts[step.args[0], window], window.axis, 0)))
        else:
            result.append(step)
    return result


def _windows(steps: Sequence[Step], needed: Iterable[Ref]) -> dict[Step, _Window]:
    """The steps of whose result only one window is read."""
    read: dict[Ref, _Window | None] = dict.fromkeys(needed)  # None: all of it
    windows = {}
    for step in reversed(steps):
        window, cut = _selected(step), step.inputs
        if not window and len(step.outputs) == 1 and (window := read.get(step.outputs[0])):
            cut = _by_position(step) if _keeps_apart(step, window) else []
            if cut:
                windows[step] = window
        for ref in step.inputs:
            own = window if window and ref in cut and window.cuts(ref) else None
            read[ref] = own if read.get(ref, own) == own else None
    return windows


def _selected(step: Step) -> _Window | None:
    if step.op is not aten.select.int or step.kwargs:
        return None
    x, axis, position = step.args
    window = _Window(axis % len(x.shape) - len(x.shape), position % x.shape[axis])
    return window if window.cuts(x) else None


def _keeps_apart(step: Step, window: _Window) -> bool:
    """True if each position along the window's axis depends only on that position of the inputs."""
    if step.op in (aten.linear.default, aten.layer_norm.default, aten.rms_norm.default):
        mixed = 1 if step.op is aten.linear.default else len(step.args[1])
        return window.axis < -mixed and step.inputs.count(step.args[0]) == 1
    if step.op is aten.dropout.default:
        return not step.kwargs
    is_pointwise = torch.Tag.pointwise in getattr(step.op, "tags", ())
    return (is_pointwise or step.op in _UNCHANGED) and not step.draws


def _by_position(step: Step) -> list[Ref]:
    """The inputs that line up with the output."""
    return step.inputs if torch.Tag.pointwise in step.op.tags else step.inputs[:1]


def _ones(like: Ref) -> torch.Tensor:
    return torch.ones((), dtype=like.dtype, device="cpu").expand(like.shape)
