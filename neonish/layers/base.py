"""What all layers share: lazy building, names, and finding their tensors and sublayers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from neonish.aliases import UnsupportedAttribute
from neonish.core import tree
from neonish.core.annotations import inherit_lengths
from neonish.core.configurable import Configurable
from neonish.core.context import Stream, attributed_to, context, holding, scoped
from neonish.core.layout import Shape
from neonish.core.locks import fork_safe_lock
from neonish.core.optimizer_state import state_of
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.imperative.hybrid import hybridize
from neonish.layers import neon_weights
from neonish.layers.initial_values import as_shape, initial_blocks, write_blocks
from neonish.layers.members import depth_first, members
from neonish.layers.random_streams import separate_streams
from neonish.layers.weights import adapted_weights, reads_adapters
from neonish.ops.operands import as_tensor, backend_of
from neonish.ops.sequences import with_lengths

_taps: ContextVar[dict[str, Any] | None] = ContextVar("taps", default=None)
_stream_turns: WeakKeyDictionary[Layer, Any] = WeakKeyDictionary()
_used: ContextVar[dict[Tensor, None] | None] = ContextVar("used_parameters", default=None)


def tapped() -> AbstractContextManager[dict[str, Any]]:
    """Collect the outputs of the layers that are called in a block, by name."""
    return holding(_taps, {})


@contextmanager
def streaming(net: Layer, stream: Stream, continues: bool, start: int = 0) -> Iterator[None]:
    """A block for one pass of `net` over some data, from batch number `start` on.

    If each batch `continues` the one before, recurrent layers carry state from one to the next.
    They hold the state of one stream, so threads that predict hold a lock for the whole pass.
    """
    is_shared = continues and stream == "inference"
    with _stream_turns.setdefault(net, fork_safe_lock()) if is_shared else nullcontext():
        for layer in net.walk() if continues and not start else ():
            layer._start_stream(stream)
        with scoped(stream=stream if continues else None):
            yield


@contextmanager
def _first_call(root: Layer, arguments: Any) -> Iterator[None]:
    """Check in a block that `root` holds every parameter that is made or used there."""
    with scoped(trace=None):
        separate_streams(root)
    used: dict[Tensor, None] = {}
    with holding(_used, used):
        yield
    lent = members(enumerate(arguments), Layer).values()  # type: ignore[arg-type]
    borrowed = {param for layer in lent for param in layer.parameters().existing()}
    refuse_unregistered(root, [param for param in used if param not in borrowed])


def refuse_unregistered(root: Layer, used: Iterable[Tensor]) -> None:
    """Raise if a trainable parameter among `used` is not one of `root.parameters()`."""
    held = set(root.parameters().existing())
    unregistered = [t for t in used if t.grad_mode and not t.frozen and t not in held]
    if unregistered:
        names = (f"layer '{t.layer}'" if t.layer else f"the shape {t.shape}" for t in unregistered)
        raise ValueError(
            f"'{root.label}' uses parameters of {', '.join(dict.fromkeys(names))} that it does "
            "not hold, so they would be neither trained nor saved. Keep each parameter and "
            "sublayer in an attribute, or in a list, tuple or dict there; or set its frozen = True"
        )


class Layer(Configurable):
    """A function with parameters. Subclasses write `build` and `forward`, and never a gradient.

    Tensors among a layer's attributes are its own: parameters if they have a gradient attached,
    and state if not. Layers among them are its sublayers. Both may be inside lists and dicts.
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
    #: The attributes that only a resumed run needs, which are not part of the weights.
    run_state: ClassVar[frozenset[str]] = frozenset({"random_state"})
    #: The LoRA layers that `add_lora` has given it, by the attribute of their matrix.
    lora_adapters: Mapping[str, Any] = MappingProxyType({})
    _frozen: bool | None = None  # applied to parameters that are made later
    _built_with: frozenset[str] = frozenset()  # the paths of the tensors that `build` left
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
        own = (v for k, v in vars(self).items() if isinstance(v, Tensor) and k[0] != "_")
        backend = backend or backend_of([*own, *inputs])
        # The first call of the outermost layer.
        is_first = self.out_shape is None and not context.origin.layers
        checks = _first_call(self, (args, kwargs)) if is_first else nullcontext()
        with checks, backend, attributed_to(self.label):
            x = _received(tree.unflatten(structure, map(as_tensor, inputs)))
            if not self.is_built:
                self.build_for(sample_shape(x))
            if (used := _used.get()) is not None:
                used.update(dict.fromkeys(self.tensors().values()))
            if self.lora_adapters and not reads_adapters(self):
                with adapted_weights(self):
                    y = self.forward(x, *args, **kwargs)
            else:
                y = self.forward(x, *args, **kwargs)
        if isinstance(x, Tensor) and isinstance(y, Tensor) and y.ndim == 3:
            inherit_lengths(y, x)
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

    @property
    def frozen(self) -> bool:
        """Whether it is left out of training. It can be set at any time, and covers sublayers."""
        params = self.parameters().existing()
        return all(param.frozen for param in params) if params else bool(self._frozen)

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        for layer in self.walk():
            layer._frozen = bool(frozen)
        for param in self.parameters().existing():
            param.frozen = bool(frozen)

    def _freeze_what_is_new(self) -> None:
        for tensor in self.tensors().values():
            tensor.frozen = bool(tensor.grad_mode)
        for layer in self.sublayers():
            if layer._frozen is None:
                layer.frozen = True

    def build_for(self, in_shape: Any) -> None:
        _refuse_neon_methods(type(self))
        with scoped(trace=None, recording=False):
            try:
                self.build(in_shape)
                self._built_with = frozenset(self._members(Tensor))
                if self._frozen:
                    self._freeze_what_is_new()
                if self._once_built:
                    self._once_built()
                    self._once_built = None
            except ValueError as error:
                if f"layer '{self.label}'" in str(error):
                    raise
                raise ValueError(f"layer '{self.label}': {error}") from error
        self.in_shape = in_shape
        self.label_tensors()

    def label_tensors(self) -> None:
        for name, tensor in self.tensors().items():
            tensor.name, tensor.layer, tensor.layer_class = name, self.label, type(self).__name__

    def initial_values(self, shape: int | Iterable[int], init: Any) -> np.ndarray:
        """What `init` gives for a shape. As in neon, it fills a vector as a column."""
        shape = as_shape(shape)
        blocks = initial_blocks(self, shape, init)
        return np.concatenate([block.astype(self.be.dtype) for block in blocks]).reshape(shape)

    def parameter(self, shape: int | Iterable[int], init: Any) -> Tensor:
        """A new parameter. `init` is an initializer, or the values themselves."""
        shape = as_shape(shape)
        return self._parameter_of(shape, initial_blocks(self, shape, init))

    def _parameter_of(
        self, shape: Shape, blocks: Iterable[np.ndarray], dtype: Any = None
    ) -> Tensor:
        tensor = self.be.empty(shape, dtype)
        write_blocks(tensor, blocks)
        tensor.attach_grad()
        tensor.layer = self.label
        if (used := _used.get()) is not None:
            used[tensor] = None
        return tensor

    def tensors(self) -> dict[str, Tensor]:
        """This layer's own parameters and state, by attribute: `W`, or within one `heads.0`.

        State under a private name or in a list or dict counts if `build` or the constructor made
        it. What `forward` puts there is treated as a cache.
        """
        return {
            path: tensor
            for path, tensor in self._members(Tensor).items()
            if not tensor.is_placeholder
            and (tensor.grad_mode or path in self._built_with or _is_public_attribute(path))
        }

    def sublayers(self) -> list[Layer]:
        return list(self._sublayers().values())

    def _sublayers(self) -> dict[str, Layer]:
        """The sublayers by path. A private attribute that leads back here refers to a parent."""
        return {
            path: layer
            for path, layer in self._members(Layer).items()
            if not path.startswith("_")
            or self not in depth_first(layer, lambda one: one._members(Layer))
        }

    def _members(self, kind: Any) -> dict[str, Any]:
        ignored = self.live_attributes | {"_arguments"}
        return members([item for item in vars(self).items() if item[0] not in ignored], kind)

    def walk(self) -> list[Layer]:
        """This layer and all the layers below it, depth first, each once."""
        return depth_first(self, Layer._sublayers)

    def parameters(self) -> Parameters:
        """The parameters of this layer and its sublayers, including those not yet built."""
        return Parameters(self)

    @property
    def has_params(self) -> bool:
        return any(tensor.grad_mode for tensor in self.tensors().values())

    def reset_state(self) -> None:
        """Forget what this layer and its sublayers carry from one batch to the next."""
        for layer in self.walk():
            for name, tensor in layer.tensors().items():
                if name in layer.per_row_state:
                    tensor.set(0)

    def _statistic_weights(self) -> dict[Tensor, Tensor | float]:
        """The weights of running statistics in the workers' mean, if not the sample counts."""
        return {}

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
            ((tensor, tensor.grad), list(state_of(tensor).values()))
            for tensor in self.tensors().values()
            if tensor.grad_mode
        ]
        return entries[0] if len(entries) == 1 else entries

    def get_params_serialize(self, keep_states: bool = True) -> dict[str, Any]:
        """This layer's entry in one of neon's files, which `load_weights` takes."""
        return neon_weights.described(self, True, keep_states)

    def neon_matrices(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Arrays shaped like this layer's tensors, arranged as neon stored them."""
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


class LayerGroup(list[Layer]):
    """A list of layers that belong together. Containers flatten it."""

    @property
    def frozen(self) -> bool:
        """See `Layer.frozen`."""
        return all(layer.frozen for layer in self if layer.has_params or not layer.is_built)

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        for layer in self:
            layer.frozen = frozen


def _is_public_attribute(path: str) -> bool:
    return not path.startswith("_") and "." not in path


def _refuse_neon_methods(kind: type) -> None:
    """Raise on an `fprop` or `bprop` beside an inherited `forward`, since nothing calls them."""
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
