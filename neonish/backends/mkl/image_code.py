"""Generate a fused image kernel from its members and `image.c`.

The members work on blocked images of one shape: elementwise ops, batch norm and its gradient, and
sums over the pixels, whose results no member reads. The kernel runs by itself, or a few pixels at a
time as a convolution's prologue or epilogue.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from neonish.backends.codegen.expressions import EXPRESSIONS, statements
from neonish.backends.mkl.calls import NativeCall
from neonish.backends.mkl.elementwise_loop import constant_fields, declare_constants
from neonish.core.buffer import Buffer
from neonish.core.dtypes import BOOL, name_of
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS, Layout, Shape, ceil_div

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend

NORMS = ("batch_norm", "batch_norm_input_grad")
REDUCTIONS = ("batch_moments", "batch_norm_param_grads", "sum")

PARALLEL_ELEMENTS = 16384  # as in vector.h
_COMPUTED_AS = {"float32": "float", "bool": "int"}
_SECTIONS = (
    *("BEFORE_RUN", "BEFORE_STRETCH", "BEFORE_PIXEL", "ELEMENT", "AFTER_PIXEL"),
    *("AFTER_STRETCH", "AFTER_CHUNK", "FINISH"),
)


def image_shape(member: Node) -> Shape:
    return (member.inputs[0] if member.op in REDUCTIONS else member.output).shape


def can_be_member(node: Node) -> bool:
    """True if this op can be part of a fused image kernel."""
    if node.op not in EXPRESSIONS and node.op not in (*NORMS, *REDUCTIONS):
        return False
    shape, values = image_shape(node), (*node.inputs, *node.outputs)
    if len(shape) < 2 or any(name_of(value.dtype) not in _COMPUTED_AS for value in values):
        return False
    if node.op == "sum":
        kept = node.output.shape
        return math.prod(shape) > 0 and kept[1] == shape[1] and math.prod(kept[2:]) == 1
    return node.op not in EXPRESSIONS or all(
        x.shape == shape or (x.dtype != BOOL and math.prod(_aligned(x, shape)[2:]) == 1)
        for x in node.inputs
    )


def sums_each_plane(member: Node) -> bool:
    """True for a sum that needs whole planes on one thread, which an epilogue does not get."""
    return member.op == "sum" and member.output.shape[0] > 1


def _aligned(x: Value, shape: Shape) -> Shape:
    return (1,) * (len(shape) - x.ndim) + x.shape


class ImageCode:
    """The kernel that computes those values of `members` that are among `outputs`.

    As an epilogue, it takes `raw` from the convolution, after adding `bias`. It writes `into_raw`
    back to the same place.
    """

    def __init__(
        self,
        backend: MklBackend,
        members: Sequence[Node],
        outputs: Collection[Value],
        raw: Value | None = None,
        bias: Value | None = None,
        into_raw: Value | None = None,
    ) -> None:
        self._backend, self._outputs = backend, outputs
        shapes = (image_shape(member) for member in members if member.output.shape)
        self.shape = raw.shape if raw else next(shapes)
        self.operands: list[Value] = []
        self._c: defaultdict[str, list[str]] = defaultdict(list)
        self._loads: dict[Value, str] = {}  # C for each input of the elementwise code
        self._steps: list[Node] = []
        self._made: set[Value] = set()
        self._summed: set[Value] = set()
        self._stores: list[tuple[Value, str]] = []  # C with a place for the value
        self._eps: list[float] = []
        self._sums = 0
        self._by_planes = any(map(sums_each_plane, members))

        if raw:
            self._c["BEFORE_STRETCH"].append("float *from_raw = RAW;")
            unbiased = self._load("from_raw[i]")
            added = [self._channels(bias)] if bias else []
            self._add(Node("add" if bias else "copy", (unbiased, *added), (raw,)))
        for member in members:
            if member.op in REDUCTIONS:
                self._reduce(member)
            elif member.op in NORMS:
                self._normalise(member)
            else:
                inputs = tuple(map(self._operand, member.inputs))
                self._add(Node(member.op, inputs, member.outputs, member.attrs))
        if into_raw:
            self._stores.append((into_raw, "from_raw[i] = {};"))

        code = statements(
            self._steps, list(self._loads), [y for y, _ in self._stores], _COMPUTED_AS
        )
        self._constants = constant_fields(code)
        self._c["BEFORE_RUN"] += declare_constants(code)
        self._c["ELEMENT"] = [
            *(
                f"const {_COMPUTED_AS[name_of(x.dtype)]} x{i} = {load};"
                for i, (x, load) in enumerate(self._loads.items())
            ),
            *code.lines,
            *(store.format(f"y{i}") for i, (_, store) in enumerate(self._stores)),
        ]
        self.source = backend.source(
            "image.c",
            OPERANDS=max(1, len(self.operands)),
            CONSTANTS=max(1, len(code.constants)),
            NORMS=max(1, len(self._eps)),
            SUMS=self._sums,
            **{section: " ".join(self._c[section]) for section in _SECTIONS},
        )

    @property
    def images(self) -> list[Value]:
        """The operands that have a float for each pixel."""
        return [x for x in self.operands if self._is_image(x) and x.dtype != BOOL]

    @property
    def layouts(self) -> dict[Value, Layout]:
        return {
            x: self._backend.blocked if self._is_image(x) else CONTIGUOUS for x in self.operands
        }

    @property
    def in_place(self) -> list[tuple[Value, Value]]:
        """Each output with each input that it may overwrite."""
        read = [x for x in self.images if x not in self._made]
        return [(y, x) for y in self.images if y in self._made for x in read]

    @property
    def scratch_bytes(self) -> int:
        """Room for the `sums` of statistics.h: each thread's, for each block of channels."""
        lanes, threads = self._backend.lanes, self._backend.threads
        return threads * ceil_div(self.shape[1], lanes) * self._sums * (16 * lanes + 64)

    def call(self, buffers: Mapping[Value, Buffer], scratch: Buffer, pixels: int = 0) -> NativeCall:
        """For all of the image at once. An epilogue before a pooling may have fewer `pixels`."""
        (samples, channels, *_), pixels = self.shape, pixels or math.prod(self.shape[2:])
        threads = self._backend.threads if samples * channels * pixels >= PARALLEL_ELEMENTS else 1
        part_pixels = pixels if self._by_planes else 1
        pixel_parts = min(threads, samples * pixels // part_pixels) or 1
        return self._backend.call(
            self.source,
            "whole_image",
            data=[buffers[x] for x in self.operands] or [scratch],
            partial=scratch,
            samples=samples,
            channels=channels,
            pixels=pixels,
            pixel_parts=pixel_parts,
            block_parts=threads // pixel_parts,
            part_pixels=part_pixels,
            eps=self._eps,
            **self._constants,
        )

    def _is_image(self, x: Value) -> bool:
        return x.shape == self.shape and x not in self._summed

    def _position(self, x: Value) -> int:
        if x not in self.operands:
            self.operands.append(x)
        return self.operands.index(x)

    def _load(self, c: str, dtype: np.dtype | None = None) -> Value:
        loaded = Value(self.shape, dtype or self._backend.dtype)
        self._loads[loaded] = c
        return loaded

    def _vector(self, c: str, section: str = "BEFORE_RUN") -> Value:
        """A value that is the same for all pixels, from C for its vector."""
        name = f"v{len(self._loads)}"
        self._c[section].append(f"const floats {name} = {{.vector = {c}}};")
        return self._load(f"{name}.lane[lane]")

    def _channels(self, x: Value) -> Value:
        return self._vector(f"CHANNELS({self._position(x)})")

    def _operand(self, x: Value) -> Value:
        """What the elementwise code reads for `x`."""
        if x in self._made or x in self._loads:
            return x
        j, (samples, channels, *_) = self._position(x), _aligned(x, self.shape)
        if x.shape != self.shape:
            if samples > 1:
                c = (
                    f"load_first(PLANE({j}), LEFT)"
                    if channels > 1
                    else f"splat(OPERAND({j})[sample])"
                )
                return self._vector(c, "BEFORE_STRETCH")
            return self._channels(x) if channels > 1 else self._vector(f"splat(*OPERAND({j}))")
        if x.dtype == BOOL:
            self._c["BEFORE_STRETCH"].append(f"const u8 *p{j} = IMAGE(u8, {j});")
            self._c["BEFORE_PIXEL"].append(
                f"const ints b{j} = {{.vector = load_bytes(p{j} + vector)}};"
            )
            self._loads[x] = f"b{j}.lane[lane]"
        else:
            self._c["BEFORE_STRETCH"].append(f"const float *p{j} = IMAGE(float, {j});")
            self._loads[x] = f"p{j}[i]"
        return x

    def _add(self, step: Node) -> Value:
        """An elementwise step, whose result is stored if it is an output."""
        y = step.output
        self._steps.append(step)
        self._made.add(y)
        if y in self._outputs:
            j, c_type = self._position(y), "u8" if y.dtype == BOOL else "float"
            self._c["BEFORE_STRETCH"].append(f"{c_type} *p{j} = IMAGE({c_type}, {j});")
            if y.dtype == BOOL:
                self._c["BEFORE_PIXEL"].append(f"ints b{j};")
                self._stores.append((y, f"b{j}.lane[lane] = {{}};"))
                self._c["AFTER_PIXEL"].append(
                    f"store_bytes(p{j} + vector, b{j}.vector & is_real.vector);"
                )
            else:
                self._stores.append((y, f"p{j}[i] = ZERO_PADDED({{}});"))
        return y

    def _apply(self, op: str, a: Value, b: Value, y: Value | None = None) -> Value:
        return self._add(Node(op, (a, b), (y or Value(self.shape, a.dtype),)))

    def _inverse_deviation(self, member: Node, var: Value) -> str:
        self._eps.append(member.attrs["eps"])
        return f"INVERSE_DEVIATION({self._position(var)}, {len(self._eps) - 1})"

    def _centred(self, x: Value, mean: Value) -> Value:
        return self._apply("subtract", self._operand(x), self._channels(mean))

    def _normalise(self, member: Node) -> None:
        """The formulae of `neonish.ops.norm`."""
        if member.op == "batch_norm":
            x, mean, var, weight, bias = member.inputs
        else:
            dy, x, mean, var, weight, dweight, bias = member.inputs
        r = self._inverse_deviation(member, var)
        scale = self._vector(f"CHANNELS({self._position(weight)}) * {r}")
        centred, offset = self._centred(x, mean), self._channels(bias)
        if member.op == "batch_norm":
            self._apply("add", self._apply("multiply", centred, scale), offset, member.output)
        else:
            slope = self._vector(f"CHANNELS({self._position(dweight)}) * {r}")
            shifted = self._apply("subtract", self._operand(dy), offset)
            projected = self._apply("subtract", shifted, self._apply("multiply", centred, slope))
            self._apply("multiply", scale, projected, member.output)

    def _begin_sum(self, terms: Value) -> int:
        """Sum `terms` over each stretch and each chunk, and return the sum's number."""
        j, self._sums = self._sums, self._sums + 1
        self._c["BEFORE_STRETCH"].append(f"floats sum{j} = {{0}};")
        self._c["BEFORE_PIXEL"].append(f"floats term{j};")
        self._stores.append((terms, f"term{j}.lane[lane] = {{}};"))
        self._c["AFTER_PIXEL"].append(f"sum{j}.vector += term{j}.vector;")
        self._c["AFTER_STRETCH"].append(f"of_chunk[{j}] += sum{j}.vector;")
        return j

    def _sum_channels(self, terms: Value, y: Value, factor: str = "1") -> None:
        j = self._begin_sum(terms)
        self._c["AFTER_CHUNK"].append(f"TOTAL({j})->first += TO_DOUBLE(of_chunk[{j}]);")
        total = f"merged_sum(TOTAL({j}), parts, stride) * {factor}"
        self._c["FINISH"].append(f"STORE({self._position(y)}, {total})")

    def _reduce(self, member: Node) -> None:
        first = self._operand(member.inputs[0])
        self._summed.update(member.outputs)
        if member.op == "batch_moments":
            j = self._begin_sum(first)
            self._c["AFTER_PIXEL"].append(f"KEEP_TERM({j})")
            self._c["AFTER_CHUNK"].append(
                f"add_moments(TOTAL({j}), terms[{j}], kept, of_chunk[{j}]);"
            )
            self._c["FINISH"].append(f"merge_parts(TOTAL({j}), parts, stride);")
            for y, which in zip(member.outputs, ("mean", "variance"), strict=True):
                if y in self._outputs:
                    self._c["FINISH"].append(f"STORE({self._position(y)}, {which}_of(TOTAL({j})))")
        elif member.op == "batch_norm_param_grads":
            (_, x, mean, var), (dweight, dbias) = member.inputs, member.outputs
            if dweight in self._outputs:
                terms = self._apply("multiply", first, self._centred(x, mean))
                self._sum_channels(terms, dweight, self._inverse_deviation(member, var))
            if dbias in self._outputs:
                self._sum_channels(first, dbias)
        elif sums_each_plane(member):
            j, output = self._begin_sum(first), self._position(member.output)
            self._c["AFTER_STRETCH"].append(f"ADD_TO_PLANE({j}, {output})")
        else:
            self._sum_channels(first, member.output)
