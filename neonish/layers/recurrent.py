"""Recurrent layers. They take (N, T, F) and emit every step: (N, T, H), for H = `output_size`."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import numpy as np

from neonish import ops
from neonish.aliases import neon_names
from neonish.core.context import Stream, context, holding, scoped
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.initializers import GlorotUniform
from neonish.layers.base import Layer, LayerGroup
from neonish.layers.cells import Function, Recurrence
from neonish.layers.initial_values import initial_blocks
from neonish.layers.neon_weights import PackedWeights
from neonish.layers.over_time import BiSum
from neonish.ops.recurrent import CELLS

States = dict["Recurrent", Tensor]
_states: ContextVar[States | None] = ContextVar("recurrent_states", default=None)


def recurrent_states(states: States) -> AbstractContextManager[States]:
    """In a block, layers start from their entry in `states`, and store their final state there.

    Unlike the state that a layer carries between batches, these pass gradients.
    """
    return holding(_states, states)


class Recurrent(Layer):
    """h = activation(W_input x + W_recur h' + b), where h' is the output of the step before.

    `init` fills W_input (G * H, F), and `init_inner` (by default `init`) fills W_recur (G * H, H),
    one gate's block at a time; the default is Glorot's uniform. b starts at 0. The default
    activation is tanh. An image (C, H, W) is read as C * H features over W steps.

    Every row starts from zeros, unless the data's batches continue each other, as those of `Text`
    do. Then, within one pass, a row starts where that row of the batch before ended, with no
    gradient flowing back. `reset_cells=True` never carries state. `reset_cells=False` always does,
    from call to call, until `reset_state()`. Training and inference each carry their own.
    Padding leaves the state alone, and outputs zeros.
    """

    per_row_state = frozenset({"training_state", "inference_state"})
    cell = "rnn"
    directions: tuple[str, ...] = ("",)  # the suffix of each direction's parameter names
    gate_activation: Function | None = None
    split_inputs = False
    _carries_by_default = False

    def __init__(
        self,
        output_size: int,
        init: Any = None,
        init_inner: Any = None,
        activation: Function | None = None,
        reset_cells: bool | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(output_size, numbers.Integral) or output_size < 1:
            raise ValueError(
                f"{type(self).__name__}: output_size must be a positive whole number, not "
                f"{output_size!r}"
            )
        super().__init__(name)
        self.output_size: int = int(output_size)
        self.init: Any = init
        self.init_inner: Any = init_inner
        self.activation: Function | None = _checked(activation)
        self.reset_cells: bool | None = reset_cells

    def build(self, in_shape: Shape) -> None:
        features = math.prod(in_shape[:-1]) if len(in_shape) > 2 else math.prod(in_shape[-1:])
        if self.split_inputs and features % 2:
            raise ValueError(f"split_inputs needs an even number of features, not {features}")
        init = GlorotUniform() if self.init is None else self.init
        inner = init if self.init_inner is None else self.init_inner
        for end in self.directions:
            W_input = self._gate_blocks(features // 2 if self.split_inputs else features, init)
            setattr(self, f"W_input{end}", W_input)
            setattr(self, f"W_recur{end}", self._gate_blocks(self.output_size, inner))
            setattr(self, f"b{end}", self.parameter(len(W_input), 0))

    def _gate_blocks(self, columns: int, init: Any) -> Tensor:
        gates = CELLS[self.cell].gates
        each = [initial_blocks(self, (self.output_size, columns), init) for _ in range(gates)]
        return self._parameter_of((gates * self.output_size, columns), itertools.chain(*each))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            return self.forward(x.reshape(len(x), 1, -1))[:, 0]
        if x.ndim > 3:
            x = x.reshape(len(x), -1, x.shape[-1]).transpose(0, 2, 1)
        given = _states.get()
        start = given.get(self) if given else None
        carried = None if start is not None else self._carried_state(len(x))
        if start is None:
            start = self.state_from(len(x)) if carried is None else ops.detach(carried[: len(x)])

        outputs, finals = [], []
        for i, end in enumerate(self.directions):
            part = _share(x, i, 2) if self.split_inputs else x
            a = ops.linear(part, getattr(self, f"W_input{end}"), getattr(self, f"b{end}"))
            y, final = self._recurrence(end)(a, _share(start, i, len(self.directions)), x.lengths)
            outputs.append(y)
            finals.append(final)

        final = _joined(finals)
        if given is not None:
            given[self] = final
        if carried is not None:
            with scoped(recording=False):
                idle = [carried[len(x) :]] if len(carried) > len(x) else []
                carried.set(_joined([final, *idle], axis=0))
        return _joined(outputs)

    def _recurrence(self, end: str) -> Recurrence:
        weight, bias = getattr(self, f"W_recur{end}"), getattr(self, "b_recur", None)
        functions = self.activation or ops.tanh, self.gate_activation or ops.sigmoid
        return Recurrence(self.cell, weight, bias, *functions, reverse=end == "_b")

    # A state is (N, width): each direction's h, followed in an LSTM by its c.

    def state_from(self, rows: int, h: Tensor | None = None) -> Tensor:
        """A state with the outputs `h`, and zeros for all else."""
        blocks = CELLS[self.cell].state
        if h is None:
            return ops.full((rows, len(self.directions) * blocks * self.output_size), 0)
        apart = h.reshape(rows, len(self.directions), 1, self.output_size)
        return ops.flatten(ops.pad(apart, [(0, 0), (0, 0), (0, blocks - 1), (0, 0)]))

    def outputs_in(self, state: Tensor) -> Tensor:
        """The h of a state."""
        apart = state.reshape(len(state), len(self.directions), -1, self.output_size)
        return ops.flatten(apart[:, :, 0])

    @property
    def _always_carries(self) -> bool:
        return self.reset_cells is not None and not self.reset_cells

    @property
    def _follows_streams(self) -> bool:
        """Whether it carries state through a stream.

        A backward direction's state cannot continue.
        """
        return self.reset_cells is None and len(self.directions) == 1

    def _start_stream(self, stream: Stream) -> None:
        if self._follows_streams and (carried := self.tensors().get(f"{stream}_state")) is not None:
            carried.set(0)

    def _carried_state(self, rows: int) -> Tensor | None:
        """The tensor that carries this mode's state, with at least `rows` rows, if there is one."""
        mode = "training" if context.training else "inference"
        follows_stream = self._follows_streams and context.stream == mode
        if context.stateless or not (follows_stream or self._always_carries):
            return None
        name = f"{mode}_state"
        carried = self.tensors().get(name)
        if carried is None or len(carried) < rows:
            with scoped(trace=None, recording=False):
                grown = self.state_from(rows).get()
                if carried is not None:
                    grown[: len(carried)] = carried.get()
            setattr(self, name, self.be.array(grown))
            self.label_tensors()
        return getattr(self, name)

    @property
    def W(self) -> Tensor:
        """All parameters in the one matrix that neon had. Setting it sets them."""
        return PackedWeights(self, self._packed(lambda param: param))

    @property
    def dW(self) -> Tensor:
        return self._packed(lambda param: param.grad)

    def _packed(self, pick: Callable[[Tensor], Tensor]) -> Tensor:
        params = {name: tensor for name, tensor in self.tensors().items() if tensor.grad_mode}
        if not params or "b_recur" in params:
            raise AttributeError(f"layer '{self.label}' has no W; see W_input, W_recur and b")
        matrices = self.neon_matrices({name: pick(param).get() for name, param in params.items()})
        return next(iter(params.values())).backend.array(matrices["W"])

    def neon_matrices(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        parts = [
            arrays[f"{n}{end}"] for n in ("W_input", "W_recur", "b") for end in self.directions
        ]
        beyond_neon = {name: arrays[name][:, None] for name in arrays.keys() & {"b_recur"}}
        return {"W": np.concatenate(parts, axis=None).reshape(-1, len(parts[0])), **beyond_neon}


def note_carrying_by_default(root: Layer) -> None:
    """Mark layers from a file in which `reset_cells=False` may be only a default."""
    for layer in root.walk():
        if isinstance(layer, Recurrent):
            layer._carries_by_default = True


def asked_to_carry(root: Layer) -> list[Recurrent]:
    """The layers that were given `reset_cells=False`."""
    layers = dict.fromkeys(layer for layer in root.walk() if isinstance(layer, Recurrent))
    return [layer for layer in layers if layer._always_carries and not layer._carries_by_default]


def _checked(activation: Function | None) -> Function | None:
    if activation is not None and (isinstance(activation, type) or not callable(activation)):
        raise TypeError(f"an activation is an object such as Tanh(), not {activation!r}")
    return activation


def _share(x: Tensor, i: int, count: int) -> Tensor:
    """The i-th of `count` equal parts of the last axis."""
    width = x.shape[-1] // count
    return x[..., i * width : (i + 1) * width]


def _joined(parts: list[Tensor], axis: int = -1) -> Tensor:
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis)


class LSTM(Recurrent):
    """c = f * c' + i * g;  h = o * activation(c). The gate blocks are i, f, o and the candidate g.

    The gates use `gate_activation`, by default the logistic function. See `Recurrent`.
    """

    cell = "lstm"

    def __init__(
        self,
        output_size: int,
        init: Any = None,
        init_inner: Any = None,
        activation: Function | None = None,
        gate_activation: Function | None = None,
        reset_cells: bool | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(output_size, init, init_inner, activation, reset_cells, name)
        self.gate_activation = _checked(gate_activation)


class GRU(Recurrent):
    """h = (1 - z) * h' + z * g, where g uses W_recur (r * h'). The gate blocks are r, z and g.

    `reset_after=True` gives the form of cuDNN and PyTorch: g uses r * (W_recur h' + b_recur), and h
    = z * h' + (1 - z) * g. See `Recurrent`.
    """

    def __init__(
        self,
        output_size: int,
        init: Any = None,
        init_inner: Any = None,
        activation: Function | None = None,
        gate_activation: Function | None = None,
        reset_cells: bool | None = None,
        name: str | None = None,
        reset_after: bool = False,
    ) -> None:
        super().__init__(output_size, init, init_inner, activation, reset_cells, name)
        self.gate_activation, self.reset_after = _checked(gate_activation), reset_after
        self.cell = "gru_reset_after" if reset_after else "gru"

    def build(self, in_shape: Shape) -> None:
        super().build(in_shape)
        if self.reset_after:
            self.b_recur = self.parameter(self.output_size, 0)


class BiRNN(Recurrent):
    """A `Recurrent` in each direction: (N, T, 2 * H), the forward features first.

    With `split_inputs`, each direction reads only its own half of the features. The names of the
    parameters end in `_f` and `_b`.
    """

    directions = "_f", "_b"

    def __init__(
        self,
        output_size: int,
        init: Any = None,
        init_inner: Any = None,
        activation: Function | None = None,
        reset_cells: bool | None = None,
        split_inputs: bool = False,
        name: str | None = None,
        parallelism: str = "Data",
    ) -> None:
        super().__init__(output_size, init, init_inner, activation, reset_cells, name)
        self.split_inputs = split_inputs


class BiLSTM(LSTM):
    """An `LSTM` in each direction. See `BiRNN`."""

    directions = "_f", "_b"

    def __init__(
        self,
        output_size: int,
        init: Any = None,
        init_inner: Any = None,
        activation: Function | None = None,
        gate_activation: Function | None = None,
        reset_cells: bool | None = None,
        split_inputs: bool = False,
        name: str | None = None,
    ) -> None:
        activations = activation, gate_activation
        super().__init__(output_size, init, init_inner, *activations, reset_cells, name)
        self.split_inputs = split_inputs


class DeepBiRNN(LayerGroup):
    """`depth` layers of `BiRNN`. Those after the first split their inputs.

    With `bi_sum`, each layer's two directions are added instead.
    """

    def __init__(
        self,
        nout: int,
        init: Any = None,
        init_inner: Any = None,
        activation: Function | None = None,
        reset_cells: bool | None = None,
        depth: int = 1,
        batch_norm: bool = False,
        bi_sum: bool = False,
    ) -> None:
        if batch_norm:
            raise ValueError(
                "DeepBiRNN: batch_norm=True is not supported; put a BatchNorm before each BiRNN"
            )
        for level in _levels(depth):
            split = level > 0 and not bi_sum
            self.append(BiRNN(nout, init, init_inner, activation, reset_cells, split))
            if bi_sum:
                self.append(BiSum())


class DeepBiLSTM(LayerGroup):
    """`depth` layers of `BiLSTM`. Those after the first split their inputs."""

    def __init__(
        self,
        nout: int,
        init: Any = None,
        init_inner: Any = None,
        activation: Function | None = None,
        gate_activation: Function | None = None,
        reset_cells: bool | None = None,
        depth: int = 1,
    ) -> None:
        common = nout, init, init_inner, activation, gate_activation, reset_cells
        super().__init__(BiLSTM(*common, split_inputs=level > 0) for level in _levels(depth))


def _levels(depth: int) -> range:
    if depth < 1:
        raise ValueError(f"depth is at least 1, not {depth}")
    return range(depth)


__getattr__ = neon_names(__name__)
