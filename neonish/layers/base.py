"""What all layers share: lazy building, names, and finding their tensors and sublayers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from neonish.aliases import UnsupportedAttribute
from neonish.core import tree
from neonish.core.configurable import Configurable
from neonish.core.context import Stream, attributed_to, context, scoped
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.imperative.hybrid import hybridize
from neonish.initializers import Constant, Initializer
from neonish.layers import neon_weights
from neonish.ops.operands import as_tensor, backend_of
from neonish.ops.sequences import with_lengths

_taps: ContextVar[dict[str, Any] | None] = ContextVar("taps", default=None)
_made: ContextVar[dict[Tensor, Layer] | None] = ContextVar("made", default=None)
_most_values: ContextVar[float] = ContextVar("most_values", default=math.inf)


@contextmanager
def tapped() -> Iterator[dict[str, Any]]:
    """Collect the outputs of the layers that are called in a block, by name."""
    outputs: dict[str, Any] = {}
    token = _taps.set(outputs)
    try:
        yield outputs
    finally:
        _taps.reset(token)


@contextmanager
def streaming(net: Layer, stream: Stream, continues: bool, start: int = 0) -> Iterator[None]:
    """A block for one pass of `net` over some data, from batch number `start` on.

    If each batch `continues` the one before, recurrent layers carry state from one to the next.
    """
    if continues and not start:
        for layer in net.walk():
            layer._start_stream(stream)
    with scoped(stream=stream if continues else None):
        yield


@contextmanager
def parameters_within(values: int) -> Iterator[None]:
    """Refuse to make a larger parameter in a block, whose sizes come from a file."""
    token = _most_values.set(values)
    try:
        yield
    finally:
        _most_values.reset(token)


@contextmanager
def _warning_of_strays(root: Layer) -> Iterator[None]:
    """After a block, warn of the parameters that `root.parameters()` would not find."""
    made: dict[Tensor, Layer] = {}
    token = _made.set(made)
    try:
        yield
    finally:
        _made.reset(token)
    for layer in root.walk():  # a constructor may have made some too
        kept, _ = tree.flatten(vars(layer))
        made = {item: layer for item in kept if isinstance(item, Tensor) and item.grad_mode} | made
    held = set(root.parameters().existing())
    strays = [f"'{by.label}'" for t, by in made.items() if t.requires_grad and t not in held]
    if strays:
        warnings.warn(
            f"parameters of layer {', '.join(dict.fromkeys(strays))} are neither trained nor saved "
            f"with '{root.label}': keep each parameter in an attribute of its own, and each "
            "sublayer in an attribute or a list, under a name without a leading underscore",
            stacklevel=4,
        )


class Layer(Configurable):
    """A function with parameters. Subclasses write `build` and `forward`, and never a gradient.

    Tensors among a layer's attributes are its own: parameters if they have a gradient attached,
    and state if not. Layers among its attributes, also inside lists, are its sublayers.
    A padded input has `lengths`, which an output (N, T, F) with as many steps inherits.

    >>> class Scale(Layer):
    ...     def build(self, in_shape):
    ...         self.gain = self.parameter(in_shape, Constant(1))
    ...
    ...     def forward(self, x):
    ...         return x * self.gain
    """

    live_attributes = frozenset({"name", "position", "in_shape", "out_shape"})
    name: str | None = None
    position = 0  # in its model, counting all layers depth first
    in_shape: Any = None  # of one sample, once the layer is built
    out_shape: Any = None
    #: The attributes that hold a row of state for each row of the batch, once it has been seen.
    per_row_state: ClassVar[frozenset[str]] = frozenset()
    _once_built: Callable[[], None] | None = None
    _hybridized: Callable[..., Any] | None = None

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def build(self, in_shape: Any) -> None:
        """Make the parameters. Called once, with the shape of one sample of the first input."""

    def forward(self, x: Any) -> Any:
        """Compute a batch with ops. `autograd.is_training()` tells the mode."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(x)")

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if self._hybridized and context.trace is None:
            return self._hybridized(self, x, *args, **kwargs)
        self.watch()
        inputs, structure = tree.flatten(x)
        backend = context.trace.backend if context.trace else None
        backend = backend or backend_of([*self.tensors().values(), *inputs])
        is_first = self.out_shape is None and not context.origin.layers  # and the outermost call
        strays = _warning_of_strays(self) if is_first else nullcontext()
        with strays, backend, attributed_to(self.label):
            x = _received(tree.unflatten(structure, map(as_tensor, inputs)))
            if not self.is_built:
                self.build_for(sample_shape(x))
            y = self.forward(x, *args, **kwargs)
        _hand_on_lengths(x, y)
        if self.out_shape is None:
            self.out_shape = sample_shape(y)
        if (taps := _taps.get()) is not None:
            taps[self.label] = y
        return y

    def hybridize(self, active: bool = True) -> Layer:
        """From now on run as a compiled plan, in the backward pass too. See `neonish.hybridize`."""
        self._hybridized = hybridize(Layer.__call__) if active else None
        return self

    @property
    def label(self) -> str:
        """What messages call this layer."""
        return self.name or type(self).__name__

    @property
    def is_built(self) -> bool:
        return self.in_shape is not None

    def build_for(self, in_shape: Any) -> None:
        _refuse_neon_methods(type(self))
        with scoped(trace=None, recording=False):
            try:
                self.build(in_shape)
                if self._once_built:
                    self._once_built()
                    self._once_built = None
            except ValueError as error:
                if f"layer '{self.label}'" in str(error):
                    raise
                raise ValueError(f"layer '{self.label}': {error}") from error
        if getattr(vars(self).get("init"), "freezes_layer", False):
            for tensor in self.tensors().values():
                tensor.frozen = True
        self.in_shape = in_shape
        self.label_tensors()

    def label_tensors(self) -> None:
        for name, tensor in self.tensors().items():
            tensor.name, tensor.layer, tensor.layer_class = name, self.label, type(self).__name__

    def initial_values(self, shape: int | Iterable[int], init: Any) -> np.ndarray:
        """What `init` gives for a shape. As in neon, it fills a vector as a column."""
        shape = tuple(np.atleast_1d(shape).astype(int).tolist())  # type: ignore[arg-type]
        if isinstance(init, type):
            raise TypeError(f"an initializer is an object: write {init.__name__}(...)")
        if math.prod(shape) > _most_values.get():
            raise ValueError(f"weights of the shape {shape} are more than the file holds")
        tensor = self.be.zeros((*shape, 1, 1)[: max(len(shape), 2)])
        (init if isinstance(init, Initializer) else Constant(init)).fill(tensor)
        return tensor.get().reshape(shape)

    def parameter(self, shape: int | Iterable[int], init: Any) -> Tensor:
        """A new parameter. `init` is an initializer, or the values themselves."""
        tensor = self.be.array(self.initial_values(shape, init))
        tensor.attach_grad()
        if (made := _made.get()) is not None:
            made[tensor] = self
        return tensor

    def tensors(self) -> dict[str, Tensor]:
        """This layer's own parameters and state, by attribute."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, Tensor) and not value.is_placeholder and not name.startswith("_")
        }

    def sublayers(self) -> list[Layer]:
        public = [value for name, value in vars(self).items() if not name.startswith("_")]
        return [item for item in flattened(public) if isinstance(item, Layer)]

    def walk(self) -> list[Layer]:
        """This layer and all the layers below it, depth first, each once."""
        return list(dict.fromkeys([self, *(low for sub in self.sublayers() for low in sub.walk())]))

    def parameters(self) -> Parameters:
        """The parameters of this layer and its sublayers, including those not yet built."""
        return Parameters(self)

    @property
    def has_params(self) -> bool:
        return any(tensor.grad_mode for tensor in self.tensors().values())

    def reset_state(self) -> None:
        """Forget what this layer and its sublayers carry from one batch to the next."""
        for layer in self.walk():
            for name in layer.per_row_state & layer.tensors().keys():
                getattr(layer, name).set(0)

    def _start_stream(self, stream: Stream) -> None:
        """Forget what was carried through an earlier pass over a continuing stream."""

    # neon's view of a layer

    outputs: Any = UnsupportedAttribute("model.get_outputs(data, layer=name)")
    deltas: Any = UnsupportedAttribute("attach_grad() on an input, and backward()")

    @property
    def dW(self) -> Tensor:
        """The gradient that `backward` left for W."""
        return self.W.grad  # type: ignore[attr-defined]

    def get_params(self) -> Any:
        """((parameter, gradient), optimizer states); a list of those if there are several."""
        entries = [
            ((tensor, tensor.grad), list(tensor.optimizer_state.values()))
            for tensor in self.tensors().values()
            if tensor.grad_mode
        ]
        return entries[0] if len(entries) == 1 else entries

    def neon_matrices(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Arrays shaped like this layer's tensors, arranged as neon stored them. Provisional."""
        return {name: array.reshape(len(array), -1) for name, array in arrays.items()}

    def load_weights(self, layer_dict: Mapping[str, Any], load_states: bool = True) -> None:
        """Take the `params` and `states` of a layer in one of neon's files, now or once built."""

        def load() -> None:
            neon_weights.prepare(self, layer_dict, load_states)()

        if self.is_built:
            load()
        else:
            self._once_built = load


class Parameters:
    """A live view of a layer's parameters: it can be handed to a trainer before they exist."""

    def __init__(self, root: Layer) -> None:
        self.root = root

    def existing(self) -> list[Tensor]:
        found = (t for layer in self.root.walk() for t in layer.tensors().values() if t.grad_mode)
        return list(dict.fromkeys(found))

    def __iter__(self) -> Iterator[Tensor]:
        if not any(layer.is_built for layer in self.root.walk()):
            raise RuntimeError(
                f"'{self.root.label}' has no parameters yet, since their shapes follow from the "
                "input: call it on a batch, or initialize the model, first"
            )
        return iter(self.existing())

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, index: Any) -> Any:
        return list(iter(self))[index]


def _refuse_neon_methods(kind: type) -> None:
    """Nothing would call an `fprop` or a `bprop` that was added to an inherited `forward`."""
    has_forward = next(base for base in kind.__mro__ if "forward" in vars(base))
    if any(hasattr(kind, name) and not hasattr(has_forward, name) for name in ("fprop", "bprop")):
        raise NotImplementedError(
            f"{kind.__name__}: neon's configure, fprop and bprop are not supported, and become "
            "build(in_shape) and forward(x); see docs/from-neon.md"
        )


def _received(x: Any) -> Any:
    """An input as `forward` sees it: each `Sequences` has become one tensor with `lengths`."""
    if isinstance(x, Sequences):
        return with_lengths(x)
    if type(x) in (list, tuple):
        return type(x)(map(_received, x))
    return {key: _received(part) for key, part in x.items()} if type(x) is dict else x


def _hand_on_lengths(x: Any, y: Any) -> None:
    is_padded = isinstance(x, Tensor) and x.lengths is not None
    if is_padded and isinstance(y, Tensor) and y.lengths is None and y.shape[:-1] == x.shape[:2]:
        y.lengths = x.lengths


def flattened(items: Any) -> Iterator[Any]:
    """The contents of lists and tuples, however they are nested."""
    if isinstance(items, (list, tuple)):
        for item in items:
            yield from flattened(item)
    else:
        yield items


def sample_shape(batch: Any) -> Any:
    """The shape of one sample of a tensor, or a list of those for several tensors."""
    if isinstance(batch, Sequences):
        return sample_shape(batch.values)
    if isinstance(batch, (list, tuple)):
        return [sample_shape(part) for part in batch]
    return tuple(getattr(batch, "shape", ())[1:])


def name_layers(root: Layer) -> None:
    """Number the layers, and call each unnamed one `<Class>_<count of that class so far>`."""
    layers = root.walk()
    taken = {layer.name for layer in layers}
    counts: dict[str, int] = {}
    for position, layer in enumerate(layers):
        layer.position = position
        kind = type(layer).__name__
        while layer.name is None:
            counts[kind] = counts.get(kind, -1) + 1
            if (candidate := f"{kind}_{counts[kind]}") not in taken:
                layer.name = candidate
        layer.label_tensors()
