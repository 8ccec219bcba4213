"""A PyTorch module as a `Model`.

The module's code is captured anew for each shape and mode, and its steps become part of whatever
is being traced. So `fit` compiles one plan, and a checkpoint or an export holds only our ops.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from neonish import autograd, ops
from neonish.backends import create_backend
from neonish.compiler.kernel import Unsupported
from neonish.core import tree
from neonish.core.context import scoped
from neonish.core.dtypes import is_float
from neonish.core.tensor import Tensor
from neonish.core.trace import trace
from neonish.layers import Layer
from neonish.layers.embedding import whole_ids
from neonish.models import Model
from neonish.pytorch.capture import Recorder
from neonish.pytorch.comparison import compare
from neonish.pytorch.execution import Executable
from neonish.pytorch.graph import Graph, Output, Ref, Values, each, mapped, refuse_fallbacks
from neonish.pytorch.segment import Plans
from neonish.pytorch.table import our_dtype

_MOST_GRAPHS = 16


class _Source:
    """The module's code and settings as they were given. Copies of the model share it."""

    def __init__(self, module: torch.nn.Module, example_inputs: Any) -> None:
        is_mapping = isinstance(example_inputs, Mapping)
        self.keywords = list(example_inputs) if is_mapping else None
        given = list(example_inputs.values()) if is_mapping else example_inputs
        self.examples = list(map(_batch, given if isinstance(given, (list, tuple)) else [given]))
        self.name = type(module).__name__
        self.module = _sharing_tensors(module)
        held = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
        state = module.state_dict(keep_vars=True)
        if unregistered := [key for key, x in state.items() if id(x) not in held]:
            raise ValueError(f"from_torch: {unregistered[0]} is neither a parameter nor a buffer")
        #: For each key of the `state_dict`, the name of its tensor. Tied weights have one name.
        self.names = {key: held[id(x)] for key, x in state.items()}
        self.weights = {self.names[key]: x for key, x in state.items()}
        for name, x in self.weights.items():
            if x.is_floating_point() and x.dtype != torch.float32:
                raise ValueError(f"from_torch: {name} is of {x.dtype}; call module.float() first")
        self._graphs: dict[Hashable, Graph] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> _Source:
        return self

    def run(
        self, tensors: Sequence[torch.Tensor], training: bool, recorder: Recorder | None = None
    ) -> Any:
        """The module's results, for its weights and then its inputs."""
        module = self._copy(training)
        if recorder:
            _announce_modules(module, recorder)
        return self._call(module, tensors)

    def _copy(self, training: bool) -> torch.nn.Module:
        module = _sharing_tensors(self.module)
        if not (training and module.training):  # in which some parts may be meant to stay in eval
            module.train(training)
        return module

    def _call(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        weights = dict(zip(self.weights, tensors, strict=False))
        inputs = tuple(tensors[len(weights) :])
        keywords = dict(zip(self.keywords or (), inputs, strict=False))
        before = _python_state(module, weights)
        returned = torch.func.functional_call(module, weights, () if keywords else inputs, keywords)
        for name, value in _python_state(module, weights).items():
            if before.get(name, value) != value:
                raise Unsupported(f"a call changes {name}, which a plan would not repeat")
        return _results(returned)

    def graph(self, shapes: Sequence[tuple[int, ...]], training: bool) -> Graph:
        if (key := (tuple(shapes), training)) not in self._graphs:
            refs = [
                _dense(x, x.shape, isinstance(x, torch.nn.Parameter)) for x in self.weights.values()
            ]
            refs += map(_dense, self.examples, shapes)
            recorder = Recorder(create_backend("cpu"))
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    graph = recorder.capture(lambda *x: self.run(x, training, recorder), refs)
            except (Unsupported, RuntimeError) as error:
                raise ValueError(
                    f"from_torch: {self.name} cannot be captured for inputs of {list(shapes)}: "
                    f"{error}. torch.compile(module, backend='neonish') takes any module"
                ) from error
            refuse_fallbacks(graph, "from_torch: a Model runs without PyTorch")
            self._graphs = dict([*self._graphs.items(), (key, graph)][-_MOST_GRAPHS:])
        return self._graphs[key]

    def compare(self, training: bool) -> None:
        """On the reference backend: this is about the translation, and `fit` audits kernels."""
        inputs = self._trial_inputs()
        graph, backend = self.graph([x.shape for x in inputs], training), create_backend("cpu")
        with torch.inference_mode(False), torch.enable_grad():
            compare(
                Executable(graph, Plans(backend, self.name), ()),
                partial(self.run, training=training),
                [*self.weights.values(), *inputs],
                [*self.weights, *(f"input {i}" for i in range(len(inputs)))],
                backend,
                self.name,
            )

    def refuse_hidden_state(self) -> None:
        """A module that has been called must give what a new one does.

        Only training may change state, and only the weights: a stored graph updates nothing.
        """

        def weights() -> list[torch.Tensor]:
            return [x.detach().clone() for x in self.weights.values()]

        def results(module: torch.nn.Module, held: list[torch.Tensor]) -> list[torch.Tensor]:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                inputs = [x.clone() for x in self._trial_inputs()]
                return list(each(torch.Tensor, self._call(module, held + inputs)))

        used = self._copy(training=True)
        for training in (True, False):
            results(used if training else used.eval(), held := weights())
            again = results(used, weights() if training else held)
            expected = results(self._copy(training), weights())
            try:
                torch.testing.assert_close(again, expected, equal_nan=True)
            except AssertionError:
                raise ValueError(
                    f"from_torch: {self.name} keeps state between calls, which a Model does only "
                    "in training, in a persistent buffer that is changed in place. "
                    "torch.compile(module, backend='neonish') takes any module"
                ) from None

    def _trial_inputs(self) -> list[torch.Tensor]:
        """Batch norm takes no single sample."""
        return [torch.cat([x, x]) if len(x) == 1 else x for x in self.examples]


def _batch(example: Any) -> torch.Tensor:
    if not isinstance(example, (torch.Tensor, np.ndarray)) or not example.ndim:
        raise TypeError(f"from_torch: an example input is a batch, not {example!r}")
    x = torch.as_tensor(example).detach()
    return (x.float() if x.is_floating_point() else x).contiguous()


def _dense(like: torch.Tensor, shape: Sequence[int], is_parameter: bool = False) -> Ref:
    empty = torch.empty(shape, dtype=like.dtype, device="meta")
    return Ref.like(empty, is_parameter and like.is_floating_point())


def _sharing_tensors(module: torch.nn.Module) -> torch.nn.Module:
    attributes = (vars(part) for part in module.modules())
    return copy.deepcopy(module, {id(x): x for one in attributes for x in each(torch.Tensor, one)})


def _announce_modules(root: torch.nn.Module, recorder: Recorder) -> None:
    callers: list[str] = []

    def enter(name: str, *_: Any) -> None:
        callers.append(recorder.module)
        recorder.module = name

    def leave(*_: Any) -> None:
        recorder.module = callers.pop()

    for name, module in root.named_modules():
        module.register_forward_pre_hook(partial(enter, name), prepend=True)
        module.register_forward_hook(leave)


def _python_state(root: torch.nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, module in root.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, (int, float))
    }
    numpy_state: Any = np.random.get_state()
    generators = {
        "Python's random state": random.getstate(),
        "NumPy's random state": (numpy_state[1].tobytes(), numpy_state[2:]),
    }
    return numbers | generators | {f"which tensor {name} is": id(x) for name, x in weights.items()}


def _results(returned: Any) -> Any:
    """Copies, since our tensors have no views. A dict with one entry stands for that entry."""
    if isinstance(returned, torch.Tensor):
        return returned.clone()
    if isinstance(returned, Mapping):
        parts = {key: _results(part) for key, part in returned.items() if part is not None}
        return next(iter(parts.values())) if len(parts) == 1 else parts
    if isinstance(returned, (list, tuple)):
        return [_results(part) for part in returned if part is not None]
    raise TypeError(
        f"from_torch: the module returns a {type(returned).__name__}; wrap it in one that returns "
        "only tensors"
    )


class TorchLayer(Layer):
    def __init__(self, source: _Source) -> None:
        super().__init__("module")
        self._source = source

    def build(self, in_shape: Any) -> None:
        self.weights: dict[str, Tensor] = {}
        for name, x in self._source.weights.items():
            tensor = self.weights[name] = self.be.array(x.numpy(force=True))
            if isinstance(x, torch.nn.Parameter) and x.is_floating_point():
                tensor.attach_grad()
                tensor.frozen = not x.requires_grad

    def forward(self, x: Any) -> Any:
        source, (given, _) = self._source, tree.flatten(x)
        if len(given) != len(source.examples):
            raise ValueError(f"{source.name} takes {len(source.examples)} inputs, not {len(given)}")
        if any(part.lengths is not None for part in given):
            raise TypeError(f"{source.name} knows no lengths; give it a mask, as in PyTorch")
        with scoped(trace=None):
            graph = source.graph([part.shape for part in given], autograd.is_training())
        inputs = [*self.weights.values(), *map(_like, given, source.examples)]
        read = (ops.copy(x) if i in graph.writes else x for i, x in enumerate(inputs))
        values = Values(zip(graph.inputs, read, strict=True))
        values.run(graph.steps)
        for position, ref in graph.writes.items():
            if position < len(self.weights):  # the caller's batch stays as it is
                inputs[position].set(values[ref])
        return mapped(Output, lambda output: values[output.ref], graph.outputs)


def _like(x: Tensor, example: torch.Tensor) -> Tensor:
    dtype = our_dtype(example.dtype)
    return (whole_ids(x) if is_float(x.dtype) and not is_float(dtype) else x).astype(dtype)


class TorchModel(Model):
    """What `from_torch` returns."""

    def __init__(self, module: torch.nn.Module, example_inputs: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
        source = _Source(module, example_inputs)
        self._arguments = (), {}
        super().__init__([TorchLayer(source)])
        arrays = [x.numpy() for x in source.examples]
        with autograd.predict_mode():
            trace(self.be, self, arrays if len(arrays) > 1 else arrays[0])
        for training in (False, True):
            source.compare(training)
        source.refuse_hidden_state()

    def forward(self, x: Any) -> Any:
        return self.layers(x)

    def named_tensors(self) -> dict[str, Tensor]:
        """All parameters and buffers, by the keys of the module's `state_dict`."""
        (layer,) = self.layers.sublayers()
        assert isinstance(layer, TorchLayer)
        return {key: layer.weights[name] for key, name in layer._source.names.items()}
