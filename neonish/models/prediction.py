"""`Model.predict`: from raw samples to the names of classes, or to values in their own units."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.data.array_files import is_array_file
from neonish.data.frames import is_frame
from neonish.data.inputs import Inputs, inputs_for
from neonish.data.mask_values import Legend
from neonish.data.masks import BATCH_SIZE
from neonish.data.matching import for_inference, record_of
from neonish.data.options import Options
from neonish.data.preprocessing import Preprocessing
from neonish.models.adapters import ends_linearly
from neonish.models.segmentation import Segmentation, legend_of_model, pixel_probabilities

if TYPE_CHECKING:
    from neonish.models.model import Model

_OPTIONS = ("encoding", "decimal", "date_order", "header", "text_column", "pair_column", "boxes")


class Prediction:
    """A model's predictions, with one row for each sample.

    Attributes:
        names: of the samples: files, `file:line`, series, or positions.
        classes: their names in the order of `probabilities`, or None for real values.
        targets: the names of the columns that `values` are for, if a table was trained on.
        times: of a forecast, (series, horizon).
    """

    def __init__(
        self,
        outputs: np.ndarray,
        names: list[str],
        classes: list[str] | None = None,
        targets: list[str] | None = None,
        times: np.ndarray | None = None,
    ) -> None:
        self._outputs = outputs
        self.names, self.classes, self.targets, self.times = names, classes, targets, times

    @property
    def probabilities(self) -> np.ndarray:
        """(N, classes)."""
        if self.classes is None:
            raise AttributeError("the model gives real values and no classes: use .values")
        return self._outputs

    @property
    def labels(self) -> np.ndarray:
        """(N,): the name of the likeliest class."""
        best = self.probabilities.argmax(axis=-1)
        return np.array(self.classes, object)[best]

    @property
    def values(self) -> np.ndarray:
        """(N, targets), in their units. A forecast is (series, horizon), by labels if several."""
        if self.classes is not None:
            raise AttributeError("the model gives classes: use .labels or .probabilities")
        return self._outputs

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        name, shown = ("labels", self.labels) if self.classes else ("values", self.values)
        return f"Prediction({name}={np.array2string(shown, separator=', ', threshold=20)})"


class Predictor:
    """A model's stored preprocessing, parsed once. It is read-only, so threads can share it."""

    def __init__(self, model: Model, who: str = "the model") -> None:
        self._who, self._made_from = who, copy.deepcopy(_input_records(model))
        _, stored, frame_columns, _ = self._made_from
        if isinstance(stored, dict) and stored.get("kind") in ("character", "chat"):
            raise ValueError(
                f"{who} is a language model: see `neonish generate` and neonish.models.generate"
            )
        self._published = None if record_of(model) else _published(model)
        if record_of(model):
            self._prep = Preprocessing.from_json(stored)
        elif self._published and isinstance(model.in_shape, list):
            self._prep = self._published
        elif isinstance(shape := model.in_shape, tuple):  # it takes its inputs as they are
            kind = {1: "vector", 2: "sequence"}.get(len(shape), "volume")
            columns = (frame_columns or {}).get("inputs") or []
            self._prep = Preprocessing(
                kind, shape, columns=columns if (len(columns),) == shape else None
            )
        else:
            raise ValueError(f"{who} is untrained, or has several inputs")
        self.legend: Legend | None = self._prep.legend or legend_of_model(model)

    def suits(self, model: Model) -> bool:
        return _input_records(model) == self._made_from

    def predict(self, model: Model, raw: Any, options: Mapping[str, Any]) -> Any:
        inputs = self.inputs(model, raw, options)
        if self.legend:
            return Segmentation._joined(list(self.segmentations(model, inputs)), inputs._files)
        return self.prediction(model, inputs)

    def preprocessing_for(self, raw: Any) -> Preprocessing:
        """The model's own, or its publisher's unless `raw` holds token ids or float pixels."""
        published = self._published
        return published if published and not _is_prepared(raw, published) else self._prep

    def inputs(self, model: Model, raw: Any, options: Mapping[str, Any]) -> Inputs:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise TypeError(f"predict has no option {unknown[0]!r}, only {', '.join(_OPTIONS)}")
        prep = self.preprocessing_for(raw)
        if prep is self._published and len(model.out_shape) != 1:
            raise ValueError(
                f"{self._who} has an output for each token, and predict needs a head for whole "
                f"{prep.kind}s: see get_outputs, generate_text or fine_tune"
            )
        with model.be:
            batch_size = BATCH_SIZE if self.legend else None
            if not options:
                return inputs_for(prep, raw, batch_size=batch_size)
            return inputs_for(prep, raw, Options(**options), batch_size=batch_size)

    def segmentations(self, model: Model, inputs: Inputs) -> Iterator[Segmentation]:
        """One for each batch, so that any number of images can be written."""
        assert self.legend
        classes = list(map(str, model.metadata.get("classes") or self.legend.classes))
        if not record_of(model):
            for_inference(model, inputs)
        sizes, done = inputs._sizes(), 0
        for x, _ in inputs.batches():
            own = slice(done, done := done + len(x))
            outputs = self._outputs(model, [x], inputs.names[own])
            found = pixel_probabilities(self._who, outputs, len(classes), inputs._prep.shape[1:])
            yield Segmentation(found, inputs.names[own], classes, sizes[own], self.legend)

    def _outputs(self, model: Model, batches: Iterable[Any], names: list[str]) -> np.ndarray:
        with model.be:
            outputs = model.inference().outputs(batches)
        if not isinstance(outputs, np.ndarray):
            raise ValueError(f"{self._who} has several outputs; use get_outputs")
        outputs = outputs.reshape(len(outputs), -1)
        if not np.isfinite(outputs).all():
            broken = names[np.isfinite(outputs).all(1).argmin()]
            raise ValueError(f"the output of {self._who} for sample {broken} is not finite")
        return outputs

    def prediction(self, model: Model, inputs: Inputs) -> Prediction:
        prep = inputs._prep
        if not record_of(model):
            for_inference(model, inputs)  # checks the range of the pixels
        served, restored = inputs._sorted_by_length()
        outputs = self._outputs(model, (x for x, _ in served.batches()), served.names)[restored]
        if classes := self._classes(model, outputs):
            return Prediction(probabilities(model, outputs), inputs.names, classes)
        if inputs._times is not None and len(prep.labels) > 1:
            outputs = outputs.reshape(len(outputs), -1, len(prep.labels))
        return Prediction(outputs, inputs.names, None, list(prep.labels) or None, inputs._times)

    def _classes(self, model: Model, outputs: np.ndarray) -> list[str] | None:
        """The class names; numbers if the outputs are clearly probabilities; or else None."""
        count = outputs.shape[1]
        match model.metadata.get("pretrained") if self._published else None:
            case {"config": {"problem_type": "regression" | "multi_label_classification"}}:
                return None  # its outputs do not compete, as in a softmax
        if "classes" not in model.metadata:
            is_distribution = outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, 1e-3)
            return list(map(str, range(count))) if count > 1 and is_distribution else None
        names = model.metadata["classes"]
        if names and len(names) != max(count, 2):
            raise ValueError(f"{self._who} names {len(names)} classes for its {count} outputs")
        return list(map(str, names)) if names else None


def _input_records(model: Model) -> tuple[Any, ...]:
    """All that training or loading may change about how the model's inputs are prepared."""
    keys = "preprocessing", "frame_columns", "pixel_range"
    return (model.in_shape, *map(model.metadata.get, keys))


def _published(model: Model) -> Preprocessing | None:
    """For a model from `pretrained`: how its publisher prepares texts or images."""
    # These import `Model`.
    from neonish.models.hub import PretrainedInfo
    from neonish.models.hub.tokenizer_files import has_tokenizer
    from neonish.models.input_options import published_images, published_texts

    info = PretrainedInfo.of(model)
    if info and info.kind in ("vision", "resnet") and "pixel_range" not in model.metadata:
        return published_images(info)
    return published_texts(info) if info and has_tokenizer(info) else None


def _is_prepared(raw: Any, published: Preprocessing) -> bool:
    """Whether it holds token ids or float pixels, which a published model takes as they are."""
    while isinstance(raw, (list, tuple)) and raw:
        raw = raw[0]
    if isinstance(raw, Path):
        return is_array_file(raw)
    kinds = "biuf" if published.is_text else "f"
    return not is_frame(raw) and np.asarray(raw).dtype.kind in kinds


def probabilities(model: Model, outputs: np.ndarray) -> np.ndarray:
    """Class probabilities. Linear outputs are logits, and a single output is the second class's."""
    is_lone = outputs.shape[1] == 1
    if not ends_linearly(model):
        return np.hstack([1 - outputs, outputs]) if is_lone else outputs
    logits = np.hstack([np.zeros_like(outputs), outputs]) if is_lone else outputs
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)
