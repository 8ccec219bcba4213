"""Estimators for scikit-learn: the default network and recipe for tables, behind its interface."""

from __future__ import annotations

import copy
import math
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from neonish.backends import Backend, create_backend
from neonish.data import LoadedData, load
from neonish.data.cells import Numbers
from neonish.data.frames import frame_table
from neonish.data.iterator import check_whole
from neonish.data.limits import MAX_ARRAY_BYTES
from neonish.data.rows import checked_weights
from neonish.errors import BackendUnavailable
from neonish.extras import require_extra
from neonish.initializers import Constant
from neonish.layers import Affine
from neonish.models import Model, recipes
from neonish.training.history import History, all_costs
from neonish.transforms import Rectlin, Softmax

require_extra("sklearn", "sklearn", "neonish.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state, multiclass, validation  # noqa: E402

__all__ = ["Classifier", "Regressor"]

_ADVICE = re.compile(r"[;:] [a-z ,]+ --[a-z][^;]*$")


class _Network(BaseEstimator):
    """What the two estimators share. Each has backends of its own, and sets no default."""

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] | None = None,
        *,
        epochs: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        batch_size: int | None = None,
        validation_fraction: float = 0.2,
        patience: int | None = None,
        categorical: Sequence[str | int] | None = None,
        backend: str | None = None,
        audit: bool = True,
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes, self.epochs = hidden_layer_sizes, epochs
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.batch_size, self.validation_fraction = batch_size, validation_fraction
        self.patience, self.categorical = patience, categorical
        self.backend, self.audit, self.random_state = backend, audit, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __getstate__(self) -> dict[str, Any]:
        """The model is pickled apart, since its tensors need a backend to be restored on."""
        state = dict(super().__getstate__())
        return state | {"model_": pickle.dumps(self.model_)} if "model_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model_" in state:
            with _float64_backend():
                state = state | {"model_": pickle.loads(state["model_"])}
        super().__setstate__(state)

    def _checked(self, X: Any, y: Any = "no_validation", *, reset: bool) -> Any:
        """Validate `X`. A frame with column names stays a frame, and anything else is an array."""
        is_frame = hasattr(type(X), "columns")
        if not is_frame:
            X = _dense(X) if hasattr(X, "toarray") else X
            X = validation.check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
        validation.validate_data(self, X, y, reset=reset, skip_check_array=True)
        if is_frame and (reset or (hasattr(self, "feature_names_in_") and _has_names(X))):
            return X
        X = np.asarray(X)
        if X.dtype == object and any(isinstance(cell, (Mapping, list)) for cell in X.flat):
            raise TypeError("each cell of the argument must be a string, a date or a number")
        return X

    def _fit(
        self, X: Any, targets: np.ndarray, sample_weight: Any, classes: list[str] | None, **how: Any
    ) -> None:
        """`targets` has a column for each target, or one column of indices into `classes`."""
        for name in ("epochs", "batch_size", "patience"):
            check_whole(name, getattr(self, name), 1)
        seed = int(check_random_state(self.random_state).randint(2**31))
        with self._training_backend(seed) as backend:
            with _without_flags():
                data = self._load(X, targets, sample_weight, classes, seed)
            trained = recipes.train(
                data,
                self._network(data),
                batch_size=self.batch_size,
                patience=self.patience,
                audit=self.audit,
                epochs=self.epochs,
                lr=self.learning_rate,
                weight_decay=self.weight_decay,
                **how,
            )
        # scikit-learn expects float64 predictions that do not depend on the other rows of a batch.
        with _float64_backend():
            model = self._network(data)
        model.load_state_dict(trained.state_dict())
        model.metadata, model.epoch_index = copy.deepcopy(trained.metadata), trained.epoch_index
        epochs = trained.journal.epochs
        self.history_, self.n_iter_ = History(all_costs(epochs).tolist(), epochs), len(epochs)
        self.model_, self.backend_ = model, backend.name

    def _training_backend(self, seed: int) -> Backend:
        try:
            return create_backend(self.backend or "mkl", rng_seed=seed)
        except BackendUnavailable:
            if self.backend:
                raise
            return create_backend("cpu", rng_seed=seed)

    def _load(
        self, X: Any, targets: np.ndarray, sample_weight: Any, classes: list[str] | None, seed: int
    ) -> LoadedData:
        """All columns of `X` are features: choosing among them is for a pipeline to do."""
        table = frame_table(X)
        validation.check_consistent_length(table.lines, targets)
        features = table.names if _has_names(X) else [f"x{n}" for n in range(len(table.names))]
        prefix = "_" * max(len(name) - len(name.lstrip("_")) + 1 for name in features)  # unique
        labels = [f"{prefix}y{number}" for number in range(targets.shape[1])]
        added = dict(zip(labels, targets.T, strict=True))
        if sample_weight is not None:
            added[f"{prefix}weight"] = weights = _weights(sample_weight, len(table))
        table = replace(
            table,
            names=[*features, *added],
            columns=[*table.columns, *map(Numbers, added.values())],
            has_header=True,
        )
        if sample_weight is not None and not weights.all():  # drop them before preprocessing
            table = table.with_rows(np.flatnonzero(weights))
        return load(
            table,
            label=labels,
            features=features,
            classes=classes,
            regression=classes is None,
            categorical=_chosen(self.categorical, features),
            sample_weight=None if sample_weight is None else f"{prefix}weight",
            validation=self.validation_fraction,
            split_seed=seed,
        )

    def _network(self, data: LoadedData) -> Model:
        if self.hidden_layer_sizes is None:
            return recipes.default_model(data)
        if data.kind != "vector":
            raise ValueError(f"hidden_layer_sizes is for features, and X is a {data.kind}")
        sizes = np.atleast_1d(self.hidden_layer_sizes).tolist()
        hidden = [Affine(size, bias=Constant(0), activation=Rectlin()) for size in sizes]
        outputs = len(data.classes or data.preprocessing["labels"])
        last = Affine(outputs, bias=Constant(0), activation=Softmax() if data.classes else None)
        return Model([*hidden, last], data.train)

    def _predict(self, X: Any) -> Any:
        validation.check_is_fitted(self)
        if isinstance(X := self._checked(X, reset=False), np.ndarray):
            X = dict(zip(self.model_.metadata["preprocessing"]["names"], X.T, strict=False))
        with _without_flags():
            return self.model_.predict(X)


class Classifier(ClassifierMixin, _Network):
    """A network that classifies the rows of an array or a DataFrame, which need no preparation.

    It stops early, and keeps the best epoch. Arguments of None leave the choice to the recipe.

    Args:
        hidden_layer_sizes: the units of each hidden layer.
        epochs: at most.
        validation_fraction: held out for early stopping. With 0, all epochs run on all rows.
        patience: stop after this many epochs without a new lowest validation loss.
        categorical: the names or positions of columns whose numbers are codes.
        class_weight: "balanced", or a dict from labels to weights.
        backend: to train on. By default `mkl`, or `cpu` where that cannot start.
        audit: as for `Model.fit`.

    Attributes:
        model_: the trained `Model`. It predicts on `cpu`, in float64.
        history_: each epoch's cost and validation loss.
        backend_: the name of the backend that it was trained on.
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] | None = None,
        *,
        epochs: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        batch_size: int | None = None,
        validation_fraction: float = 0.2,
        patience: int | None = None,
        categorical: Sequence[str | int] | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        backend: str | None = None,
        audit: bool = True,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            hidden_layer_sizes,
            epochs=epochs,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            batch_size=batch_size,
            validation_fraction=validation_fraction,
            patience=patience,
            categorical=categorical,
            backend=backend,
            audit=audit,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Classifier:
        """Train a new network. `y` has a label of any type for each row."""
        X = self._checked(X, y, reset=True)
        y = validation.column_or_1d(y, warn=True)
        validation.assert_all_finite(y, input_name="y")
        multiclass.check_classification_targets(y)
        classes, positions = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]}: nothing can be learnt")
        weights: Any = self.class_weight
        if isinstance(weights, Mapping):
            if unknown := [label for label in weights if label not in classes.tolist()]:
                raise ValueError(f"class_weight has {unknown[0]!r}, which is not a label in y")
            weights = [weights.get(label, 1) for label in classes.tolist()]
        numbers = list(map(str, range(len(classes))))
        self._fit(X, positions[:, None], sample_weight, numbers, class_weight=weights)
        self.classes_, self.model_.metadata["classes"] = classes, list(map(str, classes))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, classes), in the order of `classes_`."""
        return self._predict(X).probabilities

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]


class Regressor(RegressorMixin, _Network):
    """A network that predicts one or several real targets, in their own units.

    Its arguments and attributes are those of `Classifier`, but for `class_weight`.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Regressor:
        """Train a new network. `y` is (rows,) or (rows, targets)."""
        X = self._checked(X, y, reset=True)
        y = validation.check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        self._fit(X, y.reshape(len(y), -1), sample_weight, None)
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A row like those of `y` for each of `X`."""
        return self._predict(X).values.reshape(-1, *self._target_shape)


def _float64_backend() -> Backend:
    return create_backend("cpu", datatype=np.float64, rng_seed=0)


@contextmanager
def _without_flags() -> Iterator[None]:
    """Remove command-line advice from the errors of `load`, since an estimator has no flags."""
    try:
        yield
    except ValueError as error:
        if advice := _ADVICE.search(message := str(error)):
            instead = ", or list it in `categorical`" if "--categorical" in advice[0] else ""
            error.args = (f"{message[: advice.start()]}; convert or drop the column{instead}",)
        raise


def _dense(X: Any) -> np.ndarray:
    if math.prod(X.shape) * 8 > MAX_ARRAY_BYTES:
        raise ValueError(
            f"X is sparse, and as a dense array of {X.shape} would take over "
            f"{MAX_ARRAY_BYTES >> 30} GiB; reduce its columns, as with TruncatedSVD"
        )
    return X.toarray()


def _has_names(X: Any) -> bool:
    return hasattr(type(X), "columns") and all(isinstance(name, str) for name in X.columns)


def _weights(given: Any, count: int) -> np.ndarray:
    weights = checked_weights(np.asarray(given), count)
    if weights.ndim > 1 or not weights.any():
        raise ValueError("sample_weight is one number for each row, and they are not all zero")
    return weights


def _chosen(columns: Any, names: list[str]) -> list[str]:
    """Columns by name, or as in scikit-learn by their position from 0 or by a mask."""
    if np.asarray(columns).dtype == bool:
        columns = np.flatnonzero(columns)
    listed: Any = [] if columns is None else [columns] if np.isscalar(columns) else columns
    return [column if isinstance(column, str) else names[column] for column in listed]
