"""Run PyTorch code on fake tensors, and record what it computes as a functional graph.

The recorder sits below autograd, where ops such as `linear` and attention arrive whole, and where
the grad mode of each call can still be read. An op that is not in the table is expanded if it can
be, and otherwise marked to run in PyTorch.

An op that is in-place or has `out=` becomes its functional variant. Writing to a view gives its
base a new value, and the other views of that base are taken again when they are next read.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode_temporarily,
)

from neonish.backends.base import Backend
from neonish.compiler.kernel import Unsupported
from neonish.core.context import scoped
from neonish.core.graph import Value
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.core.trace import Trace
from neonish.pytorch.graph import Graph, Output, Ref, Step, each, mapped
from neonish.pytorch.table import DECOMPOSED, TABLE, batch_norm_with_update, our_dtype, overloads

aten = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNINITIALISED = overloads("empty.memory_format empty_strided empty_like new_empty")
#: Ops that read no more of a tensor than its shape and type.
_LIKE = overloads("empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full")
_RESHAPES = overloads("view _reshape_alias")
_IRREGULAR_VARIANTS = dict(
    zip(
        overloads("bernoulli_.float normal_"),
        overloads("bernoulli.p normal_functional"),
        strict=True,
    )
)


def is_composite(op: Any) -> bool:
    """True if eager PyTorch defines it by other ops. Decompositions for compilers do not count."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


def expand(mode: TorchDispatchMode, op: Any, args: Any, kwargs: Any) -> Any:
    """Call a composite op so that `mode` sees its parts."""
    with mode:
        return op._op_dk(_COMPOSITE, *args, **kwargs)


@cache
def functional_variant(op: Any) -> Any:
    """The op that returns what `op` leaves in its first argument or in `out`, if there is one."""

    def signature(one: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in one._schema.arguments if x.name != "out"]

    name, has_out = op.overloadpacket.__name__, op._schema.arguments[-1].name == "out"
    if op in _IRREGULAR_VARIANTS or op.namespace != "aten" or not (has_out or name.endswith("_")):
        return _IRREGULAR_VARIANTS.get(op)
    packet = getattr(aten, name if has_out else name[:-1], None)
    variants = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    fitting = (one for one in variants if signature(one) == signature(op))
    return next((one for one in fitting if not one._schema.is_mutable), None)


def with_defaults(op: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    """All of its positional arguments, since its out-of-place variant may have other defaults."""
    rest = op._schema.arguments[len(args) :]
    return (*args, *(one.default_value for one in rest if not one.kwarg_only))


@dataclass(eq=False)
class _Variable:
    """A tensor of the program, whose value changes when it or an alias is written."""

    ref: Ref
    first: Ref  # its first value, which has its strides
    parent: _Variable | None = None
    view: Step | None = None  # which made it from the parent, as its output number `index`
    index: int = 0
    writes: int = 0  # of a base: how many it has had. Of a view: how many of those `ref` reflects

    @property
    def base(self) -> _Variable:
        return self.parent.base if self.parent else self


class Recorder(TorchDispatchMode):
    """Raises `Unsupported` for a program that no functional graph expresses."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.module = ""  # the name of the one that is running
        self._backend = backend
        self._steps: list[Step] = []
        self._inputs: list[_Variable] = []
        self._variables: dict[int, tuple[torch.Tensor, _Variable]] = {}  # by id
        self._foreign: set[_Variable] = set()  # real tensors, which are taken for constants
        self._untranslated: dict[Ref, Step] = {}  # outputs that a translation does not give

    def capture(self, function: Callable[..., Any], inputs: Sequence[Ref]) -> Graph:
        """The graph of `function`, which takes a tensor for each of `inputs`."""
        with (
            torch.set_grad_enabled(torch.is_grad_enabled()),  # which restores it
            FakeTensorMode(allow_non_fake_inputs=True),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            fakes = [ref.empty() for ref in inputs]
            self._inputs = list(map(self._bind, fakes, map(_Variable, inputs, inputs)))
            with self:
                returned = function(*fakes)
            outputs = self._outputs(returned)
            writes = {i: one.ref for i, one in enumerate(self._inputs) if one.writes}
            graph = Graph(list(inputs), self._steps, outputs, writes, torch.is_grad_enabled())
        for ref in (*graph.results(), *(ref for step in graph.steps for ref in step.inputs)):
            if step := self._untranslated.get(ref):
                step.lacking = "there is no translation for one of its results"
        return graph

    def opaque(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record a call that PyTorch is to make as it is, for the sake of its own backward pass."""
        step = self._step(function, args, kwargs)
        step.lacking = "it has code of its own"
        with _pop_mode_temporarily():
            with _NoWrites(args):
                made = function(*args, **kwargs)
            return self._finish(step, mapped(torch.Tensor, torch.empty_like, made))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise Unsupported(f"{op} draws from a generator of its own")
        if op._schema.is_mutable:
            return self._mutate(op, args, kwargs)
        if op is aten.batch_norm.default and args[5] and all(x is not None for x in args[3:5]):
            return self._batch_norm(*args)
        if op is aten.native_batch_norm.default and args[5] and args[3] is not None:
            raise Unsupported(f"{op} changes its arguments")
        if op is aten.lift_fresh.default:  # of what `torch.tensor` has made
            op = aten.lift_fresh_copy.default

        step = self._step(op, args, kwargs)
        if is_composite(op) and (op not in TABLE or op.is_view):
            return expand(self, op, args, kwargs)
        if _is_constant(step) and not any("Tensor" in str(r.type) for r in op._schema.returns):
            return _evaluate(step)
        if op is aten._local_scalar_dense.default:
            raise Unsupported(f"Python reads the value of a tensor, by {step.describe()}")
        made = op(*args, **kwargs)
        if op._schema.returns and not any(True for _ in each(torch.Tensor, made)):
            return made  # a size, say
        if op.is_view:
            return self._take_view(step, self._variable(args[0]), made)
        self._translate(step, made)
        if step.lacking and op in DECOMPOSED and self._decompose(op, args, kwargs, made):
            return made
        if step.lacking and is_composite(op):
            return expand(self, op, args, kwargs)
        return self._finish(step, made)

    def _decompose(self, op: Any, args: Any, kwargs: Any, made: Any) -> bool:
        """Record the parts of `op` as the source of `made`, if all of them can be translated."""
        start = len(self._steps)
        with self:
            parts = DECOMPOSED[op](*args, **kwargs)
        if parts is NotImplemented or any(one.lacking for one in self._steps[start:]):
            del self._steps[start:]
            return False
        refs = map(self._read, map(self._variable, each(torch.Tensor, parts)))
        for tensor, ref in zip(each(torch.Tensor, made), refs, strict=True):
            self._bind(tensor, _Variable(ref, Ref.like(tensor)))
        return True

    # Steps

    def _step(self, op: Any, args: Any, kwargs: Any) -> Step:
        args, kwargs = mapped(torch.Tensor, lambda x: self._read(self._variable(x)), (args, kwargs))
        return Step(op, args, kwargs, torch.is_grad_enabled(), self.module)

    def _translate(self, step: Step, made: Any) -> None:
        """Give `step` outputs like `made`, and find out how they are to be computed."""
        tensors = list(each(torch.Tensor, made))
        for tensor in tensors:
            refuse_exotic(tensor)
        tracks = step.passes_gradients and any(ref.is_tracked for ref in step.inputs)
        step.outputs = [
            Ref.like(y, tracks and (y.is_floating_point() or y.is_complex())) for y in tensors
        ]
        if _is_constant(step):
            for ref, y in zip(step.outputs, each(torch.Tensor, _evaluate(step)), strict=True):
                ref.constant, ref.is_tracked = y, False
        elif not step.lacking:
            step.lacking = self._try(step)

    def _try(self, step: Step) -> str | None:
        """Translate `step` on placeholders. Returns what is wrong, if anything is."""
        if step.op not in TABLE:
            return "there is no translation for it"
        opened = Trace(self._backend)

        def placeholder(ref: Ref) -> Tensor:
            is_number = ref.constant is not None and not ref.shape
            x = opened.placeholder(Value(ref.shape, our_dtype(ref.dtype, is_number)))
            x.grad_mode = "write" if ref.is_tracked else None
            return x

        try:
            with self._backend, scoped(trace=opened, recording=True):
                results = step.in_neonish(placeholder)
        except (Unsupported, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            return str(error)
        for ref, y in zip(step.outputs, results, strict=True):
            if y is None:
                self._untranslated[ref] = step
            elif y.shape != ref.shape:
                return f"its translation gives the shape {y.shape}, not {ref.shape}"
        return None

    def _finish(self, step: Step, made: Any) -> Any:
        if not step.outputs:
            self._translate(step, made)
        self._append(step)
        for tensor, ref in zip(each(torch.Tensor, made), step.outputs, strict=True):
            self._bind(tensor, _Variable(ref, ref))
        return made

    def _append(self, step: Step) -> None:
        if not _is_constant(step):
            self._steps.append(step)

    def _emit(self, op: Any, *args: Any, like: Step | None = None) -> list[Ref]:
        """Add a step on values, and not on the program's tensors."""
        grad_enabled = like.grad_enabled if like else True
        step = Step(op, args, like.kwargs if like else {}, grad_enabled, self.module)
        fakes = mapped(Ref, lambda ref: torch.empty(ref.shape, dtype=ref.dtype), args)
        self._translate(step, op(*fakes, **step.kwargs))
        self._append(step)
        return step.outputs

    # Views and writes

    def _bind(self, tensor: torch.Tensor, variable: _Variable) -> _Variable:
        self._variables[id(tensor)] = tensor, variable
        return variable

    def _variable(self, tensor: torch.Tensor) -> _Variable:
        if id(tensor) in self._variables:
            return self._variables[id(tensor)][1]
        if isinstance(tensor, FakeTensor) or tensor.requires_grad:
            raise Unsupported("it uses a tensor that is neither an input nor made by an op")
        with _disable_current_modes():
            refuse_exotic(tensor)
            ref = _constant(tensor.clone())
        self._foreign.add(variable := self._bind(tensor, _Variable(ref, ref)))
        return variable

    def _take_view(self, step: Step, parent: _Variable, made: Any) -> Any:
        has_offset = step.op is aten.as_strided.default and step.args[3:] not in ((), (None,))
        if has_offset and parent.base in self._inputs:
            raise Unsupported("as_strided has an offset into the memory of an input")
        tensors = list(each(torch.Tensor, made))
        step.outputs = [Ref.like(tensor) for tensor in tensors]
        refs = self._viewed(step, parent)
        for i, (tensor, first, ref) in enumerate(zip(tensors, step.outputs, refs, strict=True)):
            self._bind(tensor, _Variable(ref, first, parent, step, i, parent.base.writes))
        return made

    def _viewed(self, view: Step, parent: _Variable) -> list[Ref]:
        """The outputs of `view` for the present value of `parent`."""
        source, bare = self._read(parent), replace(view, kwargs={})
        if view.op in _RESHAPES:  # the value need not have the strides that allowed a view
            return self._emit(aten.reshape.default, source, view.outputs[0].shape, like=bare)
        if view.op is aten.as_strided.default:
            positions = _constant(_positions(view, 0, parent.first))
            return self._emit(aten.take.default, source, positions, like=bare)
        return self._emit(view.op, source, *view.args[1:], like=view)

    def _read(self, one: _Variable) -> Ref:
        if one.parent and one.view and one.writes != one.base.writes:
            one.ref, one.writes = self._viewed(one.view, one.parent)[one.index], one.base.writes
        return one.ref

    def _write(self, target: _Variable, new: Ref) -> None:
        if not target.parent or not target.view:
            target.ref, target.writes = new, target.writes + 1
            return
        old, view = self._read(target.parent), target.view
        if not view.passes_gradients and (old.is_tracked or new.is_tracked):
            raise Unsupported("it changes a tensor that needs a gradient through a detached alias")
        if new.dtype != old.dtype:
            raise Unsupported("it changes a tensor through a view of another type")
        if view.op in (aten.slice.Tensor, aten.select.int):  # which concern one axis
            axis = (view.args[1] if len(view.args) > 1 else 0) % len(old.shape)
            with _disable_current_modes():
                positions = view.op(torch.arange(old.shape[axis]), 0, *view.args[2:]).flatten()
            shape = old.shape
        else:
            axis, shape = 0, (math.prod(old.shape),)
            positions = _positions(view, target.index, target.parent.first)
        self._write(target.parent, self._put(old, shape, axis, positions, new))

    def _put(self, old: Ref, shape: Shape, axis: int, positions: torch.Tensor, new: Ref) -> Ref:
        """`old`, with `new` at some positions along an axis of its reshape to `shape`."""

        def reshaped(ref: Ref, sizes: Shape) -> Ref:
            return ref if ref.shape == sizes else self._emit(aten.reshape.default, ref, sizes)[0]

        with _disable_current_modes():
            positions, numbers = positions.flatten(), torch.arange(positions.numel())
            is_whole = len(numbers) == shape[axis] and torch.equal(positions, numbers)
            sources = torch.full((shape[axis],), -1).index_put((positions,), numbers)
            written = _constant((sources >= 0).view(-1, *[1] * len(shape[axis + 1 :])))
            taken, count = _constant(sources.clamp(min=0)), len(numbers)
        if is_whole or not count:
            return reshaped(new, old.shape) if count else old
        part = reshaped(new, (*shape[:axis], count, *shape[axis + 1 :]))
        (spread,) = self._emit(aten.index_select.default, part, axis, taken)
        (merged,) = self._emit(aten.where.self, written, spread, reshaped(old, shape))
        return reshaped(merged, old.shape)

    def _mutate(self, op: Any, args: Any, kwargs: Any) -> Any:
        variant = functional_variant(op)
        if variant is None and is_composite(op):
            return expand(self, op, args, kwargs)
        others = {name: value for name, value in kwargs.items() if name != "out"}
        tensor = kwargs["out"] if "out" in kwargs else args[0]
        if variant is None or not isinstance(tensor, torch.Tensor):
            raise Unsupported(f"{op} changes its arguments")
        target = self._variable(tensor)
        if target.base in self._foreign:
            raise Unsupported(f"{op} changes a tensor that is not among the inputs")
        with self:
            result = variant(*with_defaults(op, args), **others)
            if "out" in kwargs and result.dtype != tensor.dtype:  # which it may then compute in
                raise Unsupported(f"{op} has an `out` of another type")
            result = result.to(tensor.dtype)
        if torch.Tag.inplace_view in op.tags:
            if target in self._inputs or not variant.is_view:
                raise Unsupported(f"{op} changes the shape or the memory of a tensor")
            self._bind(tensor, self._variable(result))
            return op(*args, **kwargs)
        if result is not tensor:
            if target.base.ref.is_tracked and not torch.is_grad_enabled():
                raise Unsupported(f"{op} changes a tensor that needs a gradient, under no_grad")
            if result.shape != tensor.shape:
                raise Unsupported(f"the result of {op} does not fit its target")
            self._write(target, self._read(self._variable(result)))
        return tensor

    def _batch_norm(self, *args: Any) -> torch.Tensor:
        """Its schema does not say that it changes the running statistics."""
        x, weight, bias, mean, var, _, momentum, eps, _ = args
        args = x, weight, bias, mean, var, momentum, eps
        step = self._step(batch_norm_with_update, args, {})
        # On fake tensors the op itself would be decomposed, in most of the time of a capture.
        y, *_ = self._finish(step, [torch.empty_like(like) for like in (x, mean, var)])
        for running, new in zip((mean, var), step.outputs[1:], strict=True):
            new.is_tracked = False
            self._write(self._variable(running), new)
        return y

    def _outputs(self, returned: Any) -> Any:
        """A result that shares memory with an input or with another result must go on doing so."""
        variables = dict.fromkeys(map(self._variable, each(torch.Tensor, returned)))
        sharers = Counter(one.base for one in (*variables, *self._inputs))

        @cache
        def output(one: _Variable) -> Output:
            if one in self._inputs:
                return Output(one.ref, self._inputs.index(one))
            if not one.parent or sharers[one.base] < 2:
                return Output(self._read(one), strides=one.first.strides)
            is_current = one.writes == one.base.writes  # or no step has read its last value
            ref = one.ref if is_current else replace(one.first, is_tracked=False)
            is_of_changed_input = ref.is_tracked and one.base in self._inputs and one.base.writes
            readers = (step for step in self._steps if step.passes_gradients and ref in step.inputs)
            if is_of_changed_input and any(readers):
                raise Unsupported("it returns, and reads, a view of an input that it changes")
            return Output(ref, output(one.parent), one.view, one.index)

        return mapped(torch.Tensor, lambda x: output(self._variable(x)), returned)


class _NoWrites(TorchDispatchMode):
    """Refuses changes to the memory of some tensors."""

    def __init__(self, guarded: Any) -> None:
        super().__init__()
        self._storages = [x.untyped_storage() for x in each(torch.Tensor, guarded)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in each(torch.Tensor, (args[:1], kwargs)) if op._schema.is_mutable else ():
            if any(x.untyped_storage() is storage for storage in self._storages):
                raise Unsupported(f"{op} changes an argument of a function with its own backward")
        return op(*args, **(kwargs or {}))


def refuse_exotic(tensor: torch.Tensor) -> None:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_nested:
        raise Unsupported(f"it has a {tensor.layout} tensor on {tensor.device}")
    if tensor.dtype in (torch.float16, torch.bfloat16):
        raise Unsupported(f"it has tensors of {tensor.dtype}; see the option 'precision'")
    if tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        raise Unsupported("it has a conjugated or quantised tensor")


def _constant(tensor: torch.Tensor) -> Ref:
    return replace(Ref.like(tensor), constant=tensor)


def _is_constant(step: Step) -> bool:
    if getattr(step.op, "namespace", None) != "aten" or step.op is aten._print.default:
        return False
    is_noise = torch.Tag.nondeterministic_seeded in step.op.tags
    return step.op in _LIKE or not (is_noise or any(ref.constant is None for ref in step.inputs))


def _evaluate(step: Step) -> Any:
    with _disable_current_modes():
        args, kwargs = mapped(
            Ref,
            lambda ref: ref.empty() if ref.constant is None else ref.constant,
            (step.args, step.kwargs),
        )
        made = step.op(*args, **kwargs)
        return made.zero_() if step.op in _UNINITIALISED else made


def _positions(view: Step, index: int, parent: Ref) -> torch.Tensor:
    """For each element of a view, the number of the parent's element that it is, in row order."""
    made = view.outputs[index]
    with _disable_current_modes():
        numbers = torch.arange(math.prod(parent.shape)).view(parent.shape)
        if view.op in _RESHAPES:
            return numbers.view(made.shape)
        if view.op is not aten.as_strided.default:
            return list(each(torch.Tensor, view.op(numbers, *view.args[1:], **view.kwargs)))[index]
        memory = torch.full((max(map(_extent, (parent, made))),), -1)
        memory.as_strided(parent.shape, parent.strides, parent.offset).copy_(numbers)
        positions = memory.as_strided(made.shape, made.strides, made.offset)
        if (positions < 0).any():
            raise Unsupported("as_strided reaches memory outside its tensor")
        return positions


def _extent(ref: Ref) -> int:
    spans = (max(size - 1, 0) * stride for size, stride in zip(ref.shape, ref.strides, strict=True))
    return ref.offset + sum(spans) + 1
