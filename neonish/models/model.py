"""The model: layers, and the calls that train, use and save them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from neonish.aliases import neon_names
from neonish.backends.base import Backend
from neonish.benchmark import benchmark
from neonish.callbacks import Callback, Callbacks
from neonish.core import tree
from neonish.core.context import context, current_backend
from neonish.core.dtypes import is_numeric
from neonish.core.optimizer_state import entry_of, state_of
from neonish.core.tensor import Tensor
from neonish.data import DataIterator, as_iterator
from neonish.data.iterator import DEFAULT_BATCH_SIZE, Batch
from neonish.data.matching import for_inference, for_training
from neonish.data.weights import with_weights
from neonish.display import Displayed, Table
from neonish.distributed.shards import any_sharded
from neonish.formats.checkpoint import Checkpoint
from neonish.layers import GeneralizedCost, Layer, Sequential
from neonish.layers.base import name_layers, streaming
from neonish.layers.describe import describe
from neonish.layers.initial_values import without_initial_values
from neonish.models import adapters, fitting, neon_methods, state
from neonish.models.files import open_saved, restore
from neonish.models.neon_methods import unsupported
from neonish.models.prediction import Prediction, Predictor
from neonish.models.summary import Summary, overview, summarise, trace_sample
from neonish.optimizers import Optimizer
from neonish.training.class_weights import with_class_weights
from neonish.training.classification import ClassificationReport
from neonish.training.guard import Guard
from neonish.training.history import History, Journal, MeanCost
from neonish.training.inference import Inference, Scores
from neonish.training.loop import Hooks, Loop
from neonish.training.position import start_new_run
from neonish.training.step import TrainingStep
from neonish.workers import world

Path = str | os.PathLike[str]


class Model(Displayed, Layer):
    """A network. Its parameters are made when it first sees data, on the backend current then.

    Args:
        layers: a list, however nested, or one container; or the path of a checkpoint or of one of
            neon's files; or neon's description of a model.
        dataset: an iterator or a sample's shape, to make the parameters at once.
        weights_only: of a file, leave out the optimizer's state and the random state.
        classes: the custom classes and functions that a checkpoint uses. Without them the model
            predicts and exports, but does not train.

    >>> model = Model([Affine(100, activation=Rectlin()), Affine(10, activation=Softmax())])
    >>> model.fit(train, GeneralizedCost(CrossEntropyMulti()), Adam(), num_epochs=5)
    """

    live_attributes = Layer.live_attributes.union(
        ("cost", "optimizer", "metadata", "journal"),
        ("epoch_index", "step_index", "finished", "total_cost", "nbatches", "ndata"),
    )

    def __init__(
        self,
        layers: Any,
        dataset: Any = None,
        weights_only: bool = False,
        name: str = "model",
        optimizer: Optimizer | None = None,
        *,
        classes: Iterable[Any] = (),
    ) -> None:
        super().__init__(name)
        self.cost: GeneralizedCost | None = None
        self.optimizer = optimizer
        self.epoch_index = 0  # epochs done
        self.step_index = 0  # steps done, over all epochs
        self.finished = False  # a callback sets this to end `fit` after the current epoch
        self.total_cost = MeanCost("nan")  # the mean over the last epoch
        self.nbatches = self.ndata = 0  # of the training data
        self.journal = Journal()
        #: Whatever JSON can hold, such as class names. It travels with checkpoints.
        self.metadata: dict[str, Any] = {}
        self._backend: Backend | None = None
        self._step: TrainingStep | None = None
        self._inference: Inference | None = None
        self._loop: Loop | None = None
        self._recorded: Any = None
        self._predictor: Predictor | None = None

        classes = tuple(classes)
        saved = open_saved(layers) if isinstance(layers, (str, os.PathLike, Mapping)) else None
        if saved:
            has_own_forward = type(self).forward is not Model.forward
            layers, self.cost, saved_optimizer = saved.build(classes, has_own_forward)
            self.optimizer = optimizer or saved_optimizer
        is_container = isinstance(layers, Layer) and hasattr(layers, "layers")
        self.layers = layers if is_container else Sequential(layers)
        name_layers(self)
        # Skip initialisation if the file fills every weight. Custom code may have unsaved layers.
        is_filled = saved and saved.has_weights and self.is_plain_model and not classes
        with without_initial_values(saved.matrix_type) if saved and is_filled else nullcontext():
            if dataset is not None:
                self.initialize(dataset)
            if saved:
                with adapters.adapted_to_file(self, saved):
                    saved.restore(self, not weights_only, is_new=True)

    # As a layer

    @property
    def be(self) -> Backend:
        """The backend that holds the parameters."""
        if self._backend is None:
            held = (tensor for layer in self.walk() for tensor in layer.tensors().values())
            return next((tensor.backend for tensor in held), None) or current_backend()
        return self._backend

    @property
    def is_plain_model(self) -> bool:
        """True if the model is only its `layers`, so that they describe it."""
        return type(self).forward is Model.forward

    @property
    def layers_to_optimize(self) -> list[Layer]:
        """The layers that have parameters."""
        return [layer for layer in self.walk() if layer.has_params]

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with context.trace.backend if context.trace else self.be:
            return super().__call__(x, *args, **kwargs)

    def build(self, in_shape: Any) -> None:
        self._backend = self.be

    def forward(self, x: Any) -> Any:
        def as_floats(part: Tensor) -> Tensor:
            return part.astype(self.be.dtype) if part.dtype == np.uint8 else part

        is_image = isinstance(self.in_shape, tuple) and len(self.in_shape) > 2
        if is_image and getattr(x, "shape", ())[1:] == (math.prod(self.in_shape),):
            x = x.reshape(len(x), *self.in_shape)  # flat rows, as an iterator's lshape takes them
        return self.layers(tree.map_leaves(as_floats, x))

    def initialize(self, dataset: Any, cost: GeneralizedCost | None = None) -> None:
        """Make the parameters for some data, or for one sample's shape. Later calls do nothing.

        The shape of a sequence is (T, F). For several inputs, give a list of shapes.
        For data from `load`, a new model gets a `ColumnEmbedding` and a `Rescale` if it needs them.
        """
        self.cost = cost or self.cost
        adapters.adapt_to_data(self, dataset)
        if self.is_built and self.out_shape is not None:
            return
        shape = dataset if _is_shape(dataset) else self._iterator(dataset).shape
        self.in_shape = None  # left over, if an earlier call failed
        trace_sample(self, shape, training=True)

    def named_tensors(self) -> dict[str, Tensor]:
        """All parameters and state, as `layer.attribute`."""
        found: dict[str, Tensor] = {}
        for position, layer in enumerate(self.walk()):
            for attribute, tensor in layer.tensors().items():
                key = f"{layer.label}.{attribute}"
                found[f"{layer.label}#{position}.{attribute}" if key in found else key] = tensor
        return found

    def to(self, backend: Backend) -> Model:
        """Move the parameters, with their optimizer state, to another backend."""
        if not isinstance(backend, Backend):
            raise TypeError(
                f"to: a backend is an object such as gen_backend('mkl'), not {backend!r}"
            )
        for tensor in self.named_tensors().values():
            for moved in (tensor, *state_of(tensor).values()):
                moved.move_to(backend)
        self._backend, self._step, self._inference = backend, None, None
        return self

    def __getstate__(self) -> dict[str, Any]:
        """For copies and pickles: with the optimizer state, and without the backend's plans."""
        kept = vars(self) | dict.fromkeys(
            ("_backend", "_step", "_inference", "_loop", "_recorded", "_predictor")
        )
        if type(self).__init__ is Model.__init__:
            kept["_arguments"] = (self.layers,), {}  # leave out the `dataset` argument
        return kept | {"_entries": [(p, entry_of(p)) for p in self.parameters().existing()]}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        for param, entry in kept.pop("_entries"):
            vars(entry_of(param)).update({name: held.copy() for name, held in vars(entry).items()})
        vars(self).update(kept)

    def __str__(self) -> str:
        return describe(self)

    def _display_parts(self) -> list[Table | str]:
        return overview(self)

    def summary(self) -> Summary:
        """A table, to be printed, of each layer's output shape, parameters and FLOPs."""
        return summarise(self)

    # Training

    def fit(
        self,
        dataset: Any,
        cost: GeneralizedCost | None = None,
        optimizer: Optimizer | None = None,
        num_epochs: int | None = None,
        callbacks: Callbacks | Sequence[Callback] | None = None,
        *,
        audit: bool | float = True,
        on_fault: str = "raise",
        accumulate: int = 1,
        sample_weight: Any = None,
        class_weight: Any = None,
    ) -> History:
        """Train until `num_epochs` are done in all, counting those of earlier calls.

        If that many are done, but with other data or another optimizer, the count starts again.

        Args:
            dataset: an iterator, `(X, y)`, or any iterable of batches.
            cost: by default the model's, from an earlier call or a checkpoint.
            optimizer: likewise.
            callbacks: a list is short for `Callbacks(model, progress_bar=False)` with those added.
            audit: recompute some of the kernels' results in float64 as training goes.
            on_fault: "fallback" replaces a kernel that is found to be wrong, and goes on.
            accumulate: the batches whose gradients make one update. A step, its cost and the
                minibatch hooks are then those of the group.
            sample_weight: how much each sample counts, beside the others, in the data's order.
            class_weight: "balanced", for each class to count alike, or a dict or list of weights.
        """
        if not isinstance(accumulate, (int, np.integer)) or accumulate < 1:
            raise ValueError(f"fit: accumulate is a number of batches, not {accumulate!r}")
        if not isinstance(num_epochs, (int, np.integer)) or num_epochs < 0:
            raise ValueError(f"fit: num_epochs must be a whole number, not {num_epochs!r}")
        hooks = fitting.hooks_of(self, callbacks)
        with self.be:
            given = for_training(self, dataset)
            data, journal = fitting.training_iterator(self, given, sample_weight), self.journal
            self.initialize(data)
            cost = with_class_weights(cost or self.cost, class_weight, self, data)
            step = self.training_step(cost, optimizer or self.optimizer)
            guard = Guard(step, audit, on_fault)
            self.cost, self.optimizer = step.cost, step.optimizer
            hooks.prepare(self, data)
            # a callback has loaded a checkpoint, with its preprocessing
            if self.journal is not journal:
                again = for_training(self, dataset)
                data = (
                    data
                    if again is given
                    else fitting.training_iterator(self, again, sample_weight)
                )
            if self.journal.shuffled is None and not isinstance(given, DataIterator):
                self.journal.shuffled = False  # format version 1 did not shuffle arrays
            self._loop = Loop(self, data, step, guard, hooks, int(accumulate))
            try:
                return self._loop.run(num_epochs, lambda: self._epoch_fit(data, hooks))
            finally:
                self._loop = None

    def start_new_run(self) -> None:
        """Keep the weights, and count epochs, steps and loaded schedules from 0."""
        start_new_run(self)

    def _epoch_fit(self, dataset: DataIterator, callbacks: Hooks) -> None:
        """One epoch. As in neon, a subclass can replace it, and then calls the minibatch hooks."""
        assert self._loop
        self._loop.train_epoch()

    def training_step(self, cost: Any, optimizer: Any) -> TrainingStep:
        """The compiled step that `fit` runs."""
        self._step = fitting.training_step(self, cost, optimizer, self._step)
        return self._step

    def benchmark(
        self,
        dataset: Any,
        inference: bool = False,
        cost: GeneralizedCost | None = None,
        optimizer: Optimizer | None = None,
        niterations: int = 20,
        nskip: int = 2,
        layers: bool = False,
    ) -> dict[str, dict[str, float]]:
        """Show and return neon's table of step times. `layers` adds a row for each layer."""
        dataset = self._prepared(dataset, labelled=not inference)
        return benchmark(self, dataset, inference, cost, optimizer, niterations, nskip, layers)

    # Inference

    def inference(self) -> Inference:
        """The compiled forward pass that `eval` and `get_outputs` run."""
        if self._inference is None:
            self._inference = Inference(self, self.be)
        return self._inference

    def eval(
        self, dataset: Any, metric: Callable[..., Any], *, sample_weight: Any = None
    ) -> Scores:
        """A metric over a data set, with a value for each of its names, or a cost layer's mean.

        A sample of weight 2 counts as if it were there twice.
        """
        data = with_weights(self._iterator(self._prepared(dataset, labelled=True)), sample_weight)
        with self._reading(data) as batches:
            return self.inference().scores(batches, metric)

    def get_outputs(self, dataset: Any, layer: str | None = None) -> Any:
        """The outputs for an iterator or an array, of the model or of the named layer.

        They are (samples, features), with images flattened, or (samples, T, features).
        """
        dataset = self._prepared(dataset)
        if _is_one_batch(dataset, self.be):  # making an iterator would take longer than the model
            return self.inference().outputs([dataset], layer)
        with self._reading(dataset) as batches:
            return self.inference().outputs((x for x, _ in batches), layer)

    def predict(self, raw: Any, **options: Any) -> Prediction:
        """Classes or values for raw samples, which are prepared as the training data was.

        A model with a class for each pixel gives a `Segmentation`. Any number of threads may call
        it at once.

        Args:
            raw: one or a list of PIL images, bytes, paths, texts, dicts or arrays; or a DataFrame.
                For a model of texts a `str` is a text, and only a `Path` is a file.
            options: `encoding`, `decimal`, `date_order`, `header`, `text_column`, `pair_column`
                and `boxes`.
        """
        predictor = self._predictor
        if predictor is None or not predictor.suits(self):
            predictor = self._predictor = Predictor(self)
        return predictor.predict(self, raw, options)

    def classification_report(
        self, dataset: Any, classes: Sequence[str] | None = None
    ) -> ClassificationReport:
        """The confusion matrix, top-k errors, and each class's precision and recall.

        The classes' names are by default `metadata["classes"]`, or else their numbers.
        """
        names = self.metadata.get("classes") if classes is None else classes
        with self._reading(self._prepared(dataset, labelled=True)) as batches:
            return ClassificationReport.of(self.inference().scored_rows(batches), names)

    def _prepared(self, dataset: Any, labelled: bool = False) -> Any:
        """`dataset`, read and scaled as the training data was."""
        if not self.metadata:
            return dataset
        with self.be:
            return for_inference(self, dataset, labelled)

    @contextmanager
    def _reading(self, dataset: Any) -> Iterator[Iterable[Batch]]:
        """A context that gives the batches of one inference pass."""
        data = self._iterator(dataset)
        with streaming(self, "inference", data.continues):
            yield self._loop.interruptible(data.batches()) if self._loop else data.batches()

    # Files

    def save_params(self, param_path: Path, keep_states: bool = True) -> None:
        """Write a checkpoint, in HDF5 whatever the suffix. An old file is replaced atomically.

        The states are what only further training needs: the optimizer's and the random ones.
        Of several workers only rank 0 writes, but all must call this if anything is sharded.
        """
        if world().rank == 0:
            Checkpoint.of(self, keep_states).write(param_path)
        elif any_sharded(self.named_tensors().values()):
            Checkpoint.of(self, keep_states)  # which sends this rank's shards

    def load_params(self, param_path: Path, load_states: bool = True) -> None:
        """Load a checkpoint or one of neon's files, matching layers by name, or else by place.

        The count of epochs comes along. If the file does not fit, no weight is changed.
        """
        restore(self, open_saved(param_path), load_states)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the parameters and running statistics, by `layer.attribute`."""
        return state.state_dict(self)

    def load_state_dict(
        self, arrays: Mapping[str, Any] | Path, strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Take the weights from a dict or a safetensors file. Returns (missing, unexpected)."""
        return state.load_state_dict(self, arrays, strict)

    def save_safetensors(self, path: Path) -> None:
        """Write the `state_dict` to a safetensors file."""
        state.save_safetensors(self, path)

    def export_onnx(
        self,
        path: Path,
        input_shape: Any = None,
        lengths: bool | None = None,
        state: bool | None = None,
    ) -> Any:
        """Write the inference graph as ONNX, for any batch size. Returns ONNX's model."""
        from neonish.formats.onnx import export_onnx

        return export_onnx(self, path, input_shape, lengths, state)

    # What only scripts for neon call

    fprop, bprop = neon_methods.fprop, neon_methods.bprop
    get_description = neon_methods.get_description
    serialize, deserialize = neon_methods.serialize, neon_methods.deserialize
    get_outputs_beam = unsupported("get_outputs_beam", "use get_outputs, which decodes greedily")
    load_weights = unsupported("load_weights", "use load_params")
    set_batch_size = unsupported("set_batch_size", "a model takes batches of any size")
    set_seq_len = unsupported("set_seq_len", "a model takes sequences of any length")

    def _iterator(self, dataset: Any) -> DataIterator:
        with self.be:
            return as_iterator(dataset)


def _is_one_batch(data: Any, backend: Backend) -> bool:
    is_rows = type(data) is np.ndarray and data.ndim > 1 and is_numeric(data.dtype)
    return is_rows and 0 < len(data) <= (backend.bsz or DEFAULT_BATCH_SIZE)


def _is_shape(item: Any) -> bool:
    if isinstance(item, (tuple, list)):
        return all(map(_is_shape, item))
    return isinstance(item, (int, np.integer))


__getattr__ = neon_names(__name__)
