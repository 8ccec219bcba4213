"""The model: layers, and the calls that train and use them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from neonish import autograd
from neonish.backends.base import Backend
from neonish.core import tree
from neonish.core.context import context, current_backend
from neonish.core.tensor import Tensor
from neonish.core.trace import trace
from neonish.data import ArrayIterator, DataIterator
from neonish.layers import GeneralizedCost, Layer, Sequential
from neonish.layers.base import name_layers
from neonish.optimizers import Optimizer
from neonish.training import loop
from neonish.training.guard import Guard
from neonish.training.inference import Inference, Scores
from neonish.training.step import TrainingStep


class Model(Layer):
    """A network of `layers`: a list, however nested, or one container.

    Its parameters are made when it first sees data, on the backend that is current then.
    """

    live_attributes = Layer.live_attributes | {
        *("cost", "optimizer", "epoch_index", "step_index", "finished", "total_cost")
    }

    def __init__(
        self,
        layers: Any,
        dataset: Any = None,
        weights_only: bool = False,
        name: str = "model",
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(name)
        is_container = isinstance(layers, Layer) and hasattr(layers, "layers")
        self.layers = layers if is_container else Sequential(layers)
        self.optimizer = optimizer
        self.cost: GeneralizedCost | None = None
        self.epoch_index = 0  # epochs done
        self.step_index = 0  # steps done, over all epochs
        self.finished = False  # a callback sets this to end `fit`
        self.total_cost = float("nan")  # the mean over the last epoch
        self._backend: Backend | None = None
        self._step: TrainingStep | None = None
        self._inference: Inference | None = None
        name_layers(self)
        if dataset is not None:
            self.initialize(dataset)

    @property
    def be(self) -> Backend:
        """The backend that holds the parameters."""
        if self._backend is None:
            held = (tensor for layer in self.walk() for tensor in layer.tensors().values())
            return next((tensor.backend for tensor in held), None) or current_backend()
        return self._backend

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with context.trace.backend if context.trace else self.be:
            return super().__call__(x, *args, **kwargs)

    def build(self, in_shape: Any) -> None:
        self._backend = self.be

    def forward(self, x: Any) -> Any:
        def as_floats(part: Tensor) -> Tensor:
            return part.astype(self.be.dtype) if part.dtype == np.uint8 else part

        return self.layers(tree.map_leaves(as_floats, x))

    def initialize(self, dataset: Any, cost: GeneralizedCost | None = None) -> None:
        """Make the parameters for an iterator's samples, or for a shape. Later calls do nothing."""
        self.cost = cost or self.cost
        if self.is_built and self.out_shape is not None:
            return

        def sample(shape: Any) -> Any:
            if isinstance(shape, list):
                return [sample(part) for part in shape]
            return np.empty((1, *np.atleast_1d(shape)), np.float32)

        with autograd.train_mode():
            trace(self.be, self, sample(getattr(dataset, "shape", dataset)))

    def named_tensors(self) -> dict[str, Tensor]:
        """All parameters and state, as `layer.attribute`."""
        found: dict[str, Tensor] = {}
        for layer in self.walk():
            for attribute, tensor in layer.tensors().items():
                key = f"{layer.label}.{attribute}"
                found[f"{layer.label}#{layer.position}.{attribute}" if key in found else key] = (
                    tensor
                )
        return found

    def to(self, backend: Backend) -> Model:
        """Move the parameters, with their optimizer state, to another backend."""
        for tensor in self.named_tensors().values():
            tensor.move_to(backend)
        self._backend, self._step, self._inference = backend, None, None
        return self

    def training_step(self, cost: GeneralizedCost, optimizer: Optimizer) -> TrainingStep:
        """The compiled step that `fit` runs. Provisional."""
        step = self._step
        if step is None or step.cost is not cost or step.optimizer is not optimizer:
            step = self._step = TrainingStep(self, cost, optimizer, self.be)
        return step

    def inference(self) -> Inference:
        """The compiled forward pass that `eval` and `get_outputs` run. Provisional."""
        self._inference = self._inference or Inference(self, self.be)
        return self._inference

    def fit(
        self, dataset: DataIterator, cost: GeneralizedCost, optimizer: Optimizer, num_epochs: int
    ) -> loop.History:
        """Train until `num_epochs` are done in all, counting those of earlier calls."""
        self.cost, self.optimizer = cost, optimizer
        self.initialize(dataset)
        return loop.fit(self, dataset, Guard(self.training_step(cost, optimizer)), num_epochs)

    def eval(self, dataset: DataIterator, metric: Callable[..., Any]) -> Scores:
        """The metric's values over a data set, one for each of its names."""
        return self.inference().scores(dataset.batches(), metric)

    def get_outputs(self, dataset: Any, layer: str | None = None) -> Any:
        """The outputs for an iterator or an array, of the model or of the named layer.

        They are (samples, features), with images flattened, or (samples, T, features).
        """
        if not isinstance(dataset, DataIterator):
            with self.be:
                dataset = ArrayIterator(dataset)
        return self.inference().outputs((x for x, _ in dataset.batches()), layer)
