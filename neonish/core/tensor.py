"""The tensor: data on a backend, or a placeholder for it while a function is being traced."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import neonish  # operators are ops, and ops are built on tensors: they are looked up when called
from neonish.core import dlpack
from neonish.core.context import context, current_backend
from neonish.core.dtypes import is_float
from neonish.core.layout import CONTIGUOUS, Layout, Shape
from neonish.core.remembered import Remembered
from neonish.core.revision import Revised

if TYPE_CHECKING:
    from neonish.backends.base import Backend
    from neonish.core.buffer import Buffer
    from neonish.core.graph import Value
    from neonish.core.tape import Record


def _operator(op: str, reflected: bool = False) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        operands = (*args, self) if reflected else (self, *args)
        return getattr(neonish.ops, op)(*operands, **kwargs)

    method.__doc__ = f"See `neonish.ops.{op}`."
    return method


def _augmented(op: str, sign: str) -> Callable[..., Tensor]:
    """`x -= y`: in place, as in NumPy, but `x = x - y` where a gradient may need the old `x`."""

    def method(self: Tensor, other: Any) -> Tensor:
        result = getattr(neonish.ops, op)(self, other)
        if context.origin.layers or self.source:
            return result
        is_state = self.grad_mode or self.layer or self._is_gradient
        if not context.recording:
            fits = (result.shape, result.dtype) == (self.shape, self.dtype)
            return self.set(result) if fits or is_state else result
        if is_state and not self.is_placeholder:
            raise RuntimeError(
                f"`{sign}=` on a parameter or a gradient inside autograd.record(): move an update "
                f"out of the block, or for a new tensor write y = x {sign} ..."
            )
        return result

    return method


def _unpickled(array: np.ndarray, fields: dict[str, Any]) -> Tensor:
    tensor = current_backend().array(array, array.dtype)
    vars(tensor).update(fields)
    return tensor


class Tensor(Revised):
    """An array on a backend, with NumPy's operators. Make one with `backend.array`.

    Ops never return views: the result is a new tensor, or where there is nothing to do (a reshape
    to the same shape, say) the input itself. `set` and item assignment change one in place. So
    does `x += y`, except inside a layer or `autograd.record`, where it makes a new tensor, as it
    does for a result of another shape or type. A tensor is pickled without its history, and
    unpickled onto the current backend.
    """

    __array_ufunc__ = None  # so that `array * tensor` calls `__rmul__`

    name: str | None = None  # for a layer's tensor: the attribute that holds it
    layer: str | None = None  # that layer's name
    layer_class: str | None = None  # that layer's class name
    lengths: Tensor | None = None  # for padded sequences: the valid time steps of each row
    whole_shape: Shape | None = None  # for one worker's shard: the shape of the full tensor
    scales: Tensor | None = None  # of a matrix whose int8 values are codes: see `ops.quantized`
    grad_mode: Literal["write", "add"] | None = None
    _source: tuple[Record, int] | None = None
    _expiry: Callable[[], bool] | None = None  # for a history acquired by assignment
    _is_gradient = False  # a gradient without history: `backward` raises if it reaches one
    _logits: tuple[str, Remembered] | None = None
    _labels: Remembered | None = None
    _grad: Any = None
    _frozen = False

    def __init__(
        self,
        backend: Backend,
        value: Value,
        buffer: Buffer | None = None,
        layout: Layout = CONTIGUOUS,
    ) -> None:
        self.backend = backend
        self.value = value
        self.layout = layout
        self._buffer = buffer

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def size(self) -> int:
        return self.value.size

    # Data

    @property
    def is_placeholder(self) -> bool:
        return self._buffer is None

    @property
    def buffer(self) -> Buffer:
        if self._buffer is None:
            raise _read_in_trace_error()
        return self._buffer

    def get(self) -> np.ndarray:
        """A NumPy copy."""
        if context.trace:
            raise _read_in_trace_error()
        return self.backend.read(self.buffer, self.value, self.layout)

    asnumpyarray = get

    def set(self, values: Any) -> Tensor:
        """Overwrite the contents with a tensor, an array or a number, which is broadcast.

        This stores the values alone, as for state or an update. `x[...] = y` carries gradients.
        """
        neonish.ops.mutation.store(self, values)
        return self

    fill = copy_from = set  # neon's names

    def copy(self, values: Any = None) -> Tensor:
        """A new tensor with the same values. With `values` it is `set`, as in neon."""
        return neonish.ops.copy(self) if values is None else self.set(values)

    def tolist(self) -> Any:
        """The elements, as nested Python lists."""
        return self.get().tolist()

    def item(self) -> Any:
        """The one element, as a Python number."""
        return self.get().item()

    def alias(self) -> Tensor:
        """A new tensor object for the same data, without autograd history."""
        if context.trace:
            return Tensor(self.backend, context.trace.value_of(self))
        return Tensor(self.backend, self.value, self.buffer, self.layout)

    def make_contiguous(self) -> None:
        """Convert the data to the contiguous layout, which plans need at their boundary."""
        if self.layout != CONTIGUOUS:
            self._buffer, self.layout = self.backend.convert(self, CONTIGUOUS).buffer, CONTIGUOUS

    def move_to(self, backend: Backend) -> None:
        """Move this tensor and its gradient to another backend, in place."""
        if backend is not self.backend:
            moved = backend.array(self.get())
            if self.scales is not None:
                moved.scales = backend.array(self.scales.get(), self.scales.dtype)
            self.take_storage(moved)
        if self._grad is not None:
            self._grad.move_to(backend)

    def take_storage(self, other: Tensor) -> None:
        """Take over another tensor's backend, type and memory."""
        self.backend, self.value, self.scales = other.backend, other.value, other.scales
        self._buffer, self.layout = other.buffer, other.layout
        self.revise()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor cannot become a NumPy array without a copy")
        if context.recording and self.requires_grad:
            raise RuntimeError(
                "a NumPy array made from this tensor would drop its gradient. Compute with "
                "neonish.ops, or for the values alone use x.get()"
            )
        return np.asarray(self.get(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return neonish.ops.numpy_functions.call(function, args, kwargs)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        """Share the memory with another library, as in `torch.from_dlpack(tensor)`."""
        return dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.backend.dlpack_device()

    __cuda_array_interface__ = property(dlpack.cuda_array_interface)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.get())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        if self.is_placeholder or context.trace:
            return f"Tensor({self.value}, traced)"
        data = np.array2string(self.get(), separator=", ", prefix="Tensor(")
        return f"Tensor({data}, {self.value}, {self.backend.name})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def _own_fields(self) -> dict[str, Any]:
        """The attributes that a copy or a pickle keeps."""
        names = "name", "layer", "layer_class", "lengths", "whole_shape", "grad_mode", "_frozen"
        return {name: getattr(self, name) for name in (*names, "scales")}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.get(), self._own_fields())

    def __copy__(self) -> Tensor:
        return self.__deepcopy__({})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.backend.array(self.get(), self.dtype)
        vars(twin).update(self._own_fields())
        return twin

    # Annotations, beside `lengths`: see `neonish.core.annotations`

    @property
    def logits(self) -> tuple[str, Tensor] | None:
        """The op that produced it, "softmax" or "sigmoid", and that op's input."""
        if self._logits is None:
            return None
        made_by, remembered = self._logits
        source = self._recall(remembered)
        return None if source is None else (made_by, source)

    @logits.setter
    def logits(self, logits: tuple[str, Tensor] | None) -> None:
        self._logits = None if logits is None else (logits[0], Remembered(logits[1]))

    @property
    def labels(self) -> Tensor | None:
        """The class indices, if this is a one-hot tensor."""
        return None if self._labels is None else self._recall(self._labels)

    @labels.setter
    def labels(self, labels: Tensor | None) -> None:
        self._labels = None if labels is None else Remembered(labels)

    def _recall(self, remembered: Remembered) -> Tensor | None:
        is_captured = context.trace and not self.is_placeholder  # it may differ at each replay
        return None if is_captured else remembered.recall()

    # Gradients

    @property
    def source(self) -> tuple[Record, int] | None:
        """The recorded call that produced it, and which of that call's outputs it is."""
        if self._expiry and self._expiry():
            self._source = self._expiry = None
        return self._source

    @source.setter
    def source(self, source: tuple[Record, int] | None) -> None:
        self._source, self._expiry = source, None

    def attach_grad(self, mode: Literal["write", "add"] = "write") -> None:
        """Have `backward` overwrite `grad`, or with "add" add to it."""
        if mode not in ("write", "add"):
            raise ValueError(f"attach_grad: the mode is 'write' or 'add', not {mode!r}")
        if not is_float(self.dtype):
            raise TypeError(f"attach_grad: a tensor of {self.dtype} has no gradient")
        self.grad_mode, self.source, self._grad = mode, None, None
        self.revise()

    @property
    def grad(self) -> Any:
        """The gradient that `backward` left (at first zeros), or None without `attach_grad`."""
        if self._grad is None and self.grad_mode:
            self._grad = self.backend.zeros(self.shape, self.dtype)
            self._grad._is_gradient = True
        return self._grad

    @grad.setter
    def grad(self, values: Any) -> None:
        if not self.grad_mode:
            raise AttributeError("this tensor has no gradient: call attach_grad() first")
        if values is not self.grad:  # `w.grad *= 0.5` assigns the same tensor back
            self.grad.set(0 if values is None else values)

    @property
    def frozen(self) -> bool:
        """A frozen parameter gets neither a gradient nor an update."""
        return self._frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        if frozen != self._frozen:
            self._frozen = frozen
            self.revise()

    @property
    def requires_grad(self) -> bool:
        """True if `backward` passes a gradient to it or through it."""
        return self.source is not None or (self.grad_mode is not None and not self._frozen)

    def backward(self, head_gradient: Any = None, retain_graph: bool = False) -> None:
        """See `neonish.autograd.backward`."""
        neonish.autograd.backward(self, head_gradient, retain_graph)

    # Operators

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", reflected=True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", reflected=True)
    __iadd__, __isub__ = _augmented("add", "+"), _augmented("subtract", "-")
    __imul__, __itruediv__ = _augmented("multiply", "*"), _augmented("divide", "/")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("bitwise_not")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __getitem__ = _operator("index")

    sum, mean, var = _operator("sum"), _operator("mean"), _operator("var")
    max, min = _operator("max"), _operator("min")
    argmax, argmin = _operator("argmax"), _operator("argmin")
    astype, take, detach = _operator("cast"), _operator("take"), _operator("detach")
    std, any, all, cumsum = (
        _operator("std"),
        _operator("any"),
        _operator("all"),
        _operator("cumsum"),
    )
    argsort, topk, norm = _operator("argsort"), _operator("topk"), _operator("norm")
    squeeze, swapaxes, repeat = _operator("squeeze"), _operator("swapaxes"), _operator("repeat")
    abs, sqrt, square = _operator("abs"), _operator("sqrt"), _operator("square")
    exp, log, sin, cos = _operator("exp"), _operator("log"), _operator("sin"), _operator("cos")
    floor, round, clip = _operator("floor"), _operator("round"), _operator("clip")
    tanh, sigmoid, relu = _operator("tanh"), _operator("sigmoid"), _operator("relu")
    softmax, log_softmax = _operator("softmax"), _operator("log_softmax")

    def ravel(self) -> Tensor:
        """All elements along one axis. `neonish.ops.flatten` keeps the axis of the samples."""
        return self.reshape(-1)

    def __setitem__(self, key: Any, values: Any) -> None:
        neonish.ops.assign(self, values, key)

    def reshape(self, *shape: Any) -> Tensor:
        """See `neonish.ops.reshape`."""
        return neonish.ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        """See `neonish.ops.transpose`."""
        is_sequence = len(axes) == 1 and not isinstance(axes[0], (int, np.integer))
        return neonish.ops.transpose(self, axes[0] if is_sequence else axes or None)

    @property
    def T(self) -> Tensor:
        return self.transpose()


def _read_in_trace_error() -> RuntimeError:
    package = str(Path(neonish.__file__).parent)
    frames = [
        frame for frame in traceback.extract_stack() if not frame.filename.startswith(package)
    ]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}: `{frames[-1].line}`" if frames else ""
    if context.trace is None:
        return RuntimeError(
            f"a tensor from inside a traced function is used after the trace{where}. "
            "It never had data; return it from the function instead."
        )
    return RuntimeError(
        f"a tensor's value is read inside a traced function{where}. The function runs once, on "
        "placeholders, and is then replayed. Use ops.where for a choice, or return the tensor."
    )
