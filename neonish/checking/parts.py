"""Which parts of its inputs a region of an op's output needs, and how to compute it from them.

This is what makes the checker's work and memory small. A patch of a convolution's output needs
only a patch of its input, and a few filters' gradients only those channels. A long sum, such as
that gradient over all pixels, can also be taken over a region of its *terms* at a time.

Windowed ops, attention and recurrences have rules here. Other ops declare it in `Op.axes`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from neonish.backends import reference
from neonish.checking.regions import Reader, Region, flat_index, shape_of, shifted, size_of, whole
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape, ceil_div
from neonish.core.op import OPS
from neonish.ops.attention import ATTENTION, ATTENTION_GRAD, operand_names, sizes_of
from neonish.ops.axes import broadcasting
from neonish.ops.conv import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, conv_values, convolved_sizes
from neonish.ops.pool import AVG_POOLS, MAX_POOLS, pooled_sizes
from neonish.ops.recurrent import Sizes, named_operands

_STEPS_AT_ONCE = 256  # of a recurrence


class Launch(NamedTuple):
    """The kernel launch that is being checked."""

    read: Reader  # its inputs, and the outputs that it gave
    tile: int
    memo: dict[Hashable, np.ndarray]


class Request(NamedTuple):
    node: Node  # a table op
    output: Value
    region: Region
    terms: Region | None  # of the axes that the output sums over; None for all
    launch: Launch

    def terms_within(self, sizes: Shape) -> Region:
        spans = self.terms or tuple(map(range, sizes))
        return tuple(range(size)[t.start : t.stop] for size, t in zip(sizes, spans, strict=False))


class Part(NamedTuple):
    """A smaller op that maps the regions `needs` to `gives`. The requested region is exact."""

    needs: tuple[Region, ...]
    gives: tuple[Region, ...]
    attrs: Mapping[str, Any] = {}  # that differ from the node's
    summed: Shape = ()  # the sizes of the axes that `Request.terms` can restrict
    temporaries: float = 0  # elements, such as im2col's columns
    #: Inputs that are computed rather than read, by position. Each function takes a float type.
    derived: Mapping[int, Callable[[type], np.ndarray]] = {}
    function: Callable[..., Any] | None = None  # in place of the reference's


def part_for(request: Request) -> Part:
    node = request.node
    is_empty = any(0 in value.shape for value in (*node.inputs, request.output))
    if is_empty and not node.op.startswith("recurrent"):  # a recurrence's tape may be empty
        return Part(tuple(map(whole, node.inputs)), tuple(map(whole, node.outputs)))
    if OPS[node.op].axes is broadcasting:  # fast path for the usual case
        return _elementwise(node, request.region)
    return _RULES.get(node.op, _by_letters)(request)


# Ops that treat each position of some axes alone


def _elementwise(node: Node, region: Region) -> Part:
    needs = []
    for x in node.inputs:
        spans = zip(x.shape, region[len(region) - len(x.shape) :], strict=True)
        needs.append(tuple([span if size > 1 else range(1) for size, span in spans]))
    attrs = {"shape": shape_of(region)} if "shape" in node.attrs else {}
    return Part(tuple(needs), (region,), attrs)


@lru_cache(maxsize=128)  # sizing a sample queries the same few nodes repeatedly
def _letters(node: Node) -> list[list[str]]:
    """The letters that name the axes of each input, and of each output."""
    sides = zip(OPS[node.op].axes(node).split("->"), (node.inputs, node.outputs), strict=True)
    return [(side.split(",") + [""] * len(values))[: len(values)] for side, values in sides]


def _by_letters(request: Request) -> Part:
    node, output, region = request[:3]
    inputs, outputs = _letters(node)
    spans = dict(zip(outputs[node.outputs.index(output)], region, strict=False))
    summed = {
        letter: size
        for letters, value in zip(inputs, node.inputs, strict=True)
        for letter, size in zip(letters, value.shape, strict=False)
        if letter not in spans and letter != "."
    }
    terms = request.terms_within(tuple(summed.values()))
    spans.update(zip(summed, terms, strict=True))
    spans.pop(".", None)

    def part(letters: str, value: Value) -> Region:
        return tuple(spans.get(letters[i : i + 1], range(n)) for i, n in enumerate(value.shape))

    needs, gives = tuple(map(part, inputs, node.inputs)), tuple(map(part, outputs, node.outputs))
    if node.op == "linear" and terms[0].start:  # the bias is added once
        needs = needs[:2]
    is_reshaped = "shape" in node.attrs and gives[0] != whole(node.output)
    attrs = {"shape": shape_of(gives[0])} if is_reshaped else {}
    return Part(needs, gives, attrs, tuple(summed.values()))


# Slices


def _slice(request: Request) -> Part:
    attrs, region = request.node.attrs, request.region
    if not all(region):  # a concatenation needs nothing of this part
        shape, zeros, ones = shape_of(region), (0,) * len(region), (1,) * len(region)
        copying = {"start": zeros, "step": ones, "shape": shape}
        return Part((tuple(map(range, shape)),), (region,), copying)
    ends = [
        (start + span[0] * step, start + span[-1] * step)
        for span, start, step in zip(region, attrs["start"], attrs["step"], strict=True)
    ]
    needed = tuple(range(min(pair), max(pair) + 1) for pair in ends)
    start = tuple(pair[0] - min(pair) for pair in ends)
    return Part((needed,), (region,), {"start": start, "shape": shape_of(region)})


def _unslice(request: Request) -> Part:
    node, region = request.node, request.region
    needed, starts = [], []
    axes = zip(region, node.inputs[0].shape, node.attrs["start"], node.attrs["step"], strict=True)
    for span, size, start, step in axes:
        near, far = (span[0], span[-1]) if step > 0 else (span[-1], span[0])
        first = max(ceil_div(near - start, step), 0)
        needed.append(range(size)[first : max((far - start) // step + 1, 0)])
        starts.append(start + first * step - span.start if needed[-1] else 0)
    return Part((tuple(needed),), (region,), {"start": tuple(starts), "shape": shape_of(region)})


def _concatenate(request: Request) -> Part:
    node, region = request.node, request.region
    axis, offset, needs = node.attrs["axis"], 0, []
    for value in node.inputs:
        span = shifted(region[axis], -offset)
        own = range(value.shape[axis])[max(span.start, 0) : max(span.stop, 0)]
        needs.append((*region[:axis], own, *region[axis + 1 :]))
        offset += value.shape[axis]
    return Part(tuple(needs), (region,))


# Sliding windows


class _Axis(NamedTuple):
    """A spatial axis of a convolution's or a pooling's input."""

    size: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def under(self, windows: range) -> range:
        """The pixels that some windows cover, padding included."""
        start = windows.start * self.stride - self.padding
        return range(start, start + (len(windows) - 1) * self.stride + self.extent)

    def patch(self, pixels: range, tile: int) -> range:
        """An unpadded range around `pixels` whose windows line up with those of the full op."""
        # Winograd mixes a tile's errors and NaNs, so the pixels around count too.
        halo = (tile + 1) * self.dilation if tile > 1 else 0
        start = max(min(pixels.start - halo, self.size - self.extent), 0)
        start -= start % self.stride
        return range(start, min(max(pixels.stop + halo, start + self.extent), self.size))


def _axes_of(node: Node, x: Value, taps: Shape) -> list[_Axis]:
    attrs = node.attrs
    dilation = attrs.get("dilation", (1,) * len(taps))
    return list(map(_Axis, x.shape[2:], taps, attrs["stride"], attrs["padding"], dilation))


def _patch_and_windows(
    request: Request, axes: Sequence[_Axis], is_transposed: bool, count: Callable[[Shape], Shape]
) -> tuple[Region, Region]:
    """The spatial regions of x and y for a smaller op that is exact in the requested region."""
    patch = []
    for axis, span in zip(axes, request.region[2:], strict=True):
        reach = axis.extent - 1  # all windows that meet a pixel lie within this distance of it
        pixels = range(span.start - reach, span.stop + reach) if is_transposed else axis.under(span)
        patch.append(axis.patch(pixels, request.launch.tile))
    counts = zip(axes, patch, count(shape_of(tuple(patch))), strict=True)
    windows = tuple(shifted(range(n), pixels.start // axis.stride) for axis, pixels, n in counts)
    return tuple(patch), windows


def _pooling(request: Request) -> Part:
    node, (rows, channels) = request.node, request.region[:2]
    is_gradient = node.op.endswith("_grad")
    attrs = {name: item for name, item in node.attrs.items() if name != "shape"}
    axes = _axes_of(node, node.output if is_gradient else node.inputs[0], attrs["kernel_size"])
    spatial = _patch_and_windows(request, axes, is_gradient, partial(pooled_sizes, **attrs))
    x, y = ((rows, channels, *spans) for spans in spatial)
    cells = size_of(y) * math.prod(attrs["kernel_size"])
    if is_gradient:
        return Part((y,) * len(node.inputs), (x,), {"shape": shape_of(x)}, temporaries=cells)
    return Part((x,), (y,), temporaries=cells)


def _groups(channels: range, width: int, other_width: int) -> tuple[range, range, int]:
    """Return `channels`, the channels that they connect to, and the number of groups.

    Channels that span several groups are widened to whole groups.
    """
    groups = range(channels.start // width, ceil_div(channels.stop, width))
    if len(groups) > 1:
        channels = range(groups.start * width, groups.stop * width)
    return channels, range(groups.start * other_width, groups.stop * other_width), len(groups)


def _convolution(request: Request) -> Part:
    node, (rows, channels) = request.node, request.region[:2]
    is_transposed = node.op not in CONVOLUTIONS
    x_value, w_value, _ = conv_values(node)
    (filters, depth), taps = w_value.shape[:2], w_value.shape[2:]
    window = {name: node.attrs[name] for name in ("stride", "padding", "dilation")}
    axes = _axes_of(node, x_value, taps)
    count = partial(convolved_sizes, taps=taps, **window)
    patch, windows = _patch_and_windows(request, axes, is_transposed, count)
    per_group = filters // node.attrs["groups"]
    if is_transposed:
        cs, ks, groups = _groups(channels, depth, per_group)
    else:
        ks, cs, groups = _groups(channels, per_group, depth)
    x, y = (rows, cs, *patch), (rows, ks, *windows)
    w = (ks, shifted(range(len(cs) // groups), cs.start % depth), *map(range, taps))
    attrs: dict[str, Any] = {"groups": groups}
    if node.op == "conv_input_grad":
        attrs["shape"] = shape_of(x)
    elif is_transposed:
        spare = zip(axes, patch, strict=True)
        attrs["output_padding"] = tuple(
            (len(pixels) + 2 * axis.padding - axis.extent) % axis.stride for axis, pixels in spare
        )
    source, target = (y, x) if is_transposed else (x, y)
    columns = len(rows) * len(cs) * math.prod(taps) * size_of(windows)
    needs = (source, w, (target[1],))[: len(node.inputs)]
    return Part(needs, (target,), attrs, temporaries=columns)


def _filter_gradient(request: Request) -> Part:
    node, (x, w, y) = request.node, conv_values(request.node)
    (filters, depth), taps = w.shape[:2], w.shape[2:]
    summed = (y.shape[0], *y.shape[2:])
    rows, *windows = request.terms_within(summed)
    ks, cs, groups = _groups(request.region[0], filters // node.attrs["groups"], depth)
    within_group = request.region[1] if groups == 1 else range(depth)
    cs = shifted(within_group, cs.start) if groups == 1 else cs
    # The reference takes its windows from dy, and reads `padding` as that before the first.
    covered = list(map(_Axis.under, _axes_of(node, x, taps), windows))
    patch = [
        range(size)[max(pixels.start, 0) : max(pixels.stop, 0)]
        for pixels, size in zip(covered, x.shape[2:], strict=True)
    ]
    given = (ks, within_group, *map(range, taps))
    padding = tuple(max(-pixels.start, 0) for pixels in covered)
    attrs = {"groups": groups, "shape": shape_of(given), "padding": padding}
    columns = size_of((rows, cs, *windows)) * math.prod(taps)
    return Part(((rows, cs, *patch), (rows, ks, *windows)), (given,), attrs, summed, columns)


# Random numbers and attention


def _drawn(
    op: str, full: Shape, region: Region, state: np.ndarray, first_row: np.ndarray, **attrs: Any
) -> np.ndarray:
    """A region of a random tensor of the shape `full`, drawn in runs that are contiguous in it."""
    draw = reference.functions()[op]
    cut = max((axis for axis, span in enumerate(region) if len(span) < full[axis]), default=0)
    attrs["shape"] = shape_of(region[cut:])
    runs = []
    for index in itertools.product(*region[:cut], region[cut][:1]):
        first = flat_index((index[0] + int(first_row), *index[1:]), full[: cut + 1])
        runs.append(draw(state, first, **attrs))
    return np.reshape(runs, shape_of(region))


def _random(request: Request) -> Part:
    node, output, region = request[:3]
    function = partial(_drawn, node.op, output.shape, region) if region else None
    return Part(tuple(map(whole, node.inputs)), (region,), function=function)


def _attention(request: Request) -> Part:
    """A query needs all keys. The gradients of the keys and values are sums over the queries."""
    node, output, region = request[:3]
    sizes, names = sizes_of(node), operand_names(node)
    order = (0, 1, 2) if node.attrs["heads_first"] else (0, 2, 1)
    rows, heads, queries = (region[axis] for axis in order)
    summed = () if output is node.output else (sizes.queries,)
    if summed:
        (queries,) = request.terms_within(summed)
    scores = rows, heads, queries, range(sizes.keys)

    def part(name: str, value: Value) -> Region:
        if name == "mask":
            return tuple(s if n > 1 else range(1) for s, n in zip(scores, value.shape, strict=True))
        if name in ("state", "first_row"):
            return whole(value)
        leading = rows, heads, scores[3 if name[-1] in "kv" else 2]
        return (*(leading[axis] for axis in order), range(value.shape[3]))

    def draw(state: np.ndarray, first_row: np.ndarray, _: Shape, threshold: int) -> np.ndarray:
        return _drawn("random_mask", sizes[:4], scores, state, first_row, threshold=threshold)

    parts, count = tuple(map(part, names, (*node.inputs, *node.outputs))), len(node.inputs)
    attrs = {"first_query": queries.start, "draw": draw}
    return Part(parts[:count], parts[count:], attrs, summed, temporaries=3 * size_of(scores))


# Recurrences


def _recurrence(request: Request) -> Part:
    """Recompute some time steps of some rows.

    They start from the state that the kernel itself wrote for the previous step. The kernel does
    not store the state's gradient at each step, so that is backpropagated to them in float64 and
    cached.
    """
    node, output, region, _, launch = request
    total, is_gradient = Sizes.of(node).T, node.op == "recurrent_grad"
    descends = node.attrs["reverse"] != is_gradient
    rows, steps = region[:2]
    if output.ndim == 2:  # the final state, or its gradient
        steps = range(total)[:_STEPS_AT_ONCE] if descends else range(total)[-_STEPS_AT_ONCE:]
    values = named_operands(node, node.inputs, node.outputs)
    names = list(values)

    def part(name: str) -> Region:
        first = () if name in ("weight", "bias") else (rows, steps)[: 1 + (values[name].ndim > 2)]
        return (*first, *whole(values[name])[len(first) :])

    def lengths(_: type) -> np.ndarray:
        return np.clip(launch.read(values["lengths"], (rows,)) - steps.start, 0, len(steps))

    derived: dict[int, Callable[[type], np.ndarray]] = {}
    if len(steps) < total:
        derived[names.index("lengths")] = lengths
        derived[names.index("state")] = partial(_state_before, node, rows, steps, launch.read)
        if is_gradient:
            boundary = steps.stop if descends else steps.start
            derived[names.index("dfinal")] = partial(_gradient_at, node, rows, boundary, launch)
    parts, count = tuple(map(part, names)), len(node.inputs)
    return Part(parts[:count], parts[count:], derived=derived)


def _state_before(node: Node, rows: range, steps: range, read: Reader, dtype: type) -> np.ndarray:
    values, units = named_operands(node, node.inputs, node.outputs), Sizes.of(node).H
    state: np.ndarray = read(values["state"], (rows, range(values["state"].shape[1]))).astype(dtype)
    lengths = np.minimum(read(values["lengths"], (rows,)), Sizes.of(node).T).tolist()
    for i, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        step = steps.stop if node.attrs["reverse"] else min(steps.start, length) - 1
        if 0 <= step < length:
            at = range(row, row + 1), range(step, step + 1)
            state[i, :units] = read(values["y"], (*at, range(units)))
            if node.attrs["cell"] == "lstm":
                state[i, units:] = read(values["tape"], (*at, range(4 * units, 5 * units)))
    return state


def _gradient_at(node: Node, rows: range, boundary: int, launch: Launch, dtype: type) -> np.ndarray:
    """The state's gradient once the backward pass has come as far as `boundary`."""
    total, dfinal = Sizes.of(node).T, node.inputs[1]
    if node.attrs["reverse"]:
        stops = [*range(0, boundary, _STEPS_AT_ONCE), boundary]
    else:
        stops = [*range(total, boundary, -_STEPS_AT_ONCE), boundary]
    carried: np.ndarray = launch.read(dfinal, (rows, range(dfinal.shape[1]))).astype(dtype)
    for ends in itertools.pairwise(stops):
        if (key := (rows, ends[1], dtype)) not in launch.memo:
            region = rows, range(*sorted(ends))
            part = _recurrence(Request(node, node.output, region, None, launch))
            inputs = [
                array.astype(dtype) if is_float(array.dtype) else array
                for array in map(launch.read, node.inputs, part.needs)
            ]
            for i, derive in part.derived.items():
                inputs[i] = carried if i == 1 else derive(dtype)
            launch.memo[key] = reference.functions()[node.op](*inputs, **node.attrs)[1]
        carried = launch.memo[key]
    return carried


_RULES: dict[str, Callable[[Request], Part]] = {
    **dict.fromkeys((*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, "conv_input_grad"), _convolution),
    **dict.fromkeys((*MAX_POOLS, *AVG_POOLS, "max_pool_index"), _pooling),
    **dict.fromkeys(("max_pool_grad", "avg_pool_grad"), _pooling),
    **dict.fromkeys((ATTENTION, ATTENTION_GRAD), _attention),
    **dict.fromkeys(("recurrent", "recurrent_grad"), _recurrence),
    **dict.fromkeys(("random_mask", "random_bits"), _random),
    "conv_weight_grad": _filter_gradient,
    "slice": _slice,
    "unslice": _unslice,
    "concatenate": _concatenate,
}
