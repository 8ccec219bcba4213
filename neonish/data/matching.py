"""Read, prepare and split new data in the same way as a model's training data.

`model.metadata` records how, in `preprocessing`, `classes` and `split`. Arrays and frames that did
not go through `load` were prepared by the user. For those, only a `pixel_range` and the column
names, `frame_columns`, are recorded.
"""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from neonish.core.weighted import Weighted, unweighted
from neonish.data.arrays import ArrayIterator, checked_labels
from neonish.data.by_length import TokenIterator
from neonish.data.files import some
from neonish.data.frames import frame_table, is_frame
from neonish.data.inputs import Inputs, prepare_in_memory
from neonish.data.loading import load
from neonish.data.preprocessing import Preprocessing
from neonish.data.ranges import pixel_range
from neonish.data.token_ids import check_token_ids

#: Paths of the machine that trained the model, and checksums of its samples.
_PRIVATE = ("run", "split")


class Trained(Protocol):
    metadata: dict[str, Any]
    in_shape: Any
    out_shape: Any

    def initialize(self, dataset: Any) -> None: ...


def exportable(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata without its private entries, for files that are shared with others."""
    return {key: value for key, value in metadata.items() if key not in _PRIVATE}


def for_training(model: Trained, data: Any) -> Any:
    """Prepare `data` for training `model`, and record its preprocessing in the model's metadata."""
    check_token_ids(model.metadata, data, has_targets=True)
    known = record_of(model)
    if (origin := getattr(data, "_origin", None)) is None:
        if known:
            return _from_memory(known, data, training=True, labelled=True)
        model.metadata.pop("pixel_range", None)
        if isinstance(x := _samples(data), np.ndarray) and (white := pixel_range(x)):
            model.metadata["pixel_range"] = white
        data = _by_column_name(model, data, training=True)
        if columns := {role: names for role, names in _column_names(data).items() if names}:
            model.metadata["frame_columns"] = model.metadata.get("frame_columns", {}) | columns
        return data
    if not known:
        data = _as_published(model, data)
    if known and not origin.is_renamed(known) and _has_new_classes(model, origin.record):
        known = {key: value for key, value in known.items() if key != "classes"}
    data = origin.like(data, known) if known else data
    if not known or not data._origin.is_renamed(known):
        model.metadata.pop("pixel_range", None)
        model.metadata.pop("frame_columns", None)
        split = data._origin.record.get("split") or model.metadata.get("split")
        model.metadata.update(copy.deepcopy({**data._origin.record, "split": split}))
    return data


def _has_new_classes(model: Trained, record: dict[str, Any]) -> bool:
    """Whether the model is to learn the data's classes in place of its own, as in fine-tuning."""
    old, new = model.metadata.get("classes") or [], record.get("classes") or []
    if not new or set(new) == set(old):
        return False
    if model.in_shape is not None:
        model.out_shape = None  # its last layer may have been replaced
        model.initialize(model.in_shape)
    shape = model.out_shape
    return isinstance(shape, tuple) and max(math.prod(shape), 2) == len(new)


def for_inference(model: Trained, data: Any, labelled: bool = False) -> Any:
    """Prepare `data` as the training data of `model` was. Data that clearly differs is an error.

    Args:
        labelled: it is to be scored. So a frame by itself must have the columns of the targets,
            and the samples may come in any order.
    """
    check_token_ids(model.metadata, data, has_targets=labelled)
    data = _as_in_training(model, data, labelled)
    return data.sorted_by_length() if labelled and isinstance(data, TokenIterator) else data


def _as_in_training(model: Trained, data: Any, labelled: bool) -> Any:
    if not (known := record_of(model)):
        data = _as_published(model, data)
        if trained := model.metadata.get("pixel_range"):
            _check_pixels(trained, data)
        return _by_column_name(model, data, training=False)
    if (origin := getattr(data, "_origin", None)) is not None:
        return origin.like(data, known)
    return _from_memory(known, data, training=False, labelled=labelled)


def _as_published(model: Trained, data: Any) -> Any:
    """For a model fresh from `pretrained`: `data` with the classes numbered as in its own head."""
    if not (origin := getattr(data, "_origin", None)) or "pretrained" not in model.metadata:
        return data
    # these ids would mean other words to the model
    if origin.record["preprocessing"]["vocabulary"]:
        raise ValueError(
            "a pretrained model needs the ids of its own tokenizer: read the texts with "
            "load(data, **neonish.models.text_options(name))"
        )
    found, own = origin.record.get("classes"), model.metadata.get("classes")
    if not (found and own and set(found) <= set(own)):
        return data
    return origin.like(data, origin.record | {"classes": own})


def _column_names(data: Any) -> dict[str, list[str]]:
    """Of a frame, or of each side of (inputs, targets). Numbered columns have no names."""

    def names(frame: Any) -> list[str]:
        found = list(frame.columns) if hasattr(type(frame), "columns") else []
        are_names = all(isinstance(name, str) for name in found) and len(set(found)) == len(found)
        return found if are_names else []

    x, y = data if type(data) is tuple and len(data) == 2 else (data, None)
    return {"inputs": names(x), "targets": names(unweighted(y)[0])}


def _by_column_name(model: Trained, data: Any, training: bool) -> Any:
    """`data`, with the columns of its frames selected and ordered by name as in training."""
    if not (trained := model.metadata.get("frame_columns")):
        return data
    given = _column_names(data)

    def selected(frame: Any, role: str) -> Any:
        wanted, names = trained.get(role), given[role]
        may_be_new = training or role == "targets"
        if not (wanted and names) or (may_be_new and set(wanted).isdisjoint(names)):
            return frame
        if lost := [repr(name) for name in wanted if name not in names]:
            raise ValueError(
                f"the frame has no column {some(lost, 12)}, which the model was trained on; to "
                "match columns by position, pass an array"
            )
        return frame[wanted]

    if not (type(data) is tuple and len(data) == 2):
        return selected(data, "inputs")
    y, weights = unweighted(data[1])
    y = selected(y, "targets")
    return selected(data[0], "inputs"), y if weights is None else Weighted(y, weights)


def _check_pixels(trained: int, data: Any) -> None:
    x = next(data.batches())[0] if isinstance(data, Inputs) else _samples(data)
    # A look at the first rows keeps the usual call quick.
    if not isinstance(x, np.ndarray) or (x[:4].max() <= 1) == (trained == 1):
        return
    if (found := pixel_range(x[:64].astype(np.float32))) not in (None, trained):
        raise ValueError(
            f"the model was trained on values from 0 to {trained}, and these go from 0 to {found}; "
            f"{'divide' if trained == 1 else 'multiply'} them by 255"
        )


def _samples(data: Any) -> Any:
    """The one frame or array of samples that `data` consists of, or else None."""
    x = data[0] if isinstance(data, tuple) and len(data) == 2 else data
    if isinstance(x, ArrayIterator) and len(x.Xdev) == 1:
        x = x.Xdev[0]
    is_nested = isinstance(x, list) and x and isinstance(x[0], list) and x[0]
    if is_nested and isinstance(x[0][0], numbers.Real):
        x = np.asarray(x)
    if isinstance(x, np.ndarray):
        return x if x.dtype.kind in "biuf" and x.ndim > 1 and x.size else None
    return x if is_frame(x) else None


def record_of(model: Trained) -> dict[str, Any] | None:
    """The metadata, if `load` wrote its `preprocessing`. Others' entries there have no version."""
    stored = model.metadata.get("preprocessing")
    return model.metadata if isinstance(stored, dict) and "version" in stored else None


def _from_memory(known: dict[str, Any], data: Any, training: bool, labelled: bool) -> Any:
    """Preprocess frames and integer arrays. Floats count as prepared, and must not look raw."""
    if (x := _samples(data)) is None:
        return data
    is_array = isinstance(x, np.ndarray)
    prep = Preprocessing.from_json(known["preprocessing"])
    if labelled and is_frame(data) and prep.labels:
        return load(data, like=known, validation=0).train
    y, weights = unweighted(data[1] if isinstance(data, tuple) else None)
    if is_frame(y) and len(prep.labels) > 1:
        y = _in_order(y, prep.labels)
        data = x, y if weights is None else Weighted(y, weights)
    if is_array and prep.is_text:
        return data
    if is_array and (x.dtype.kind == "f" or isinstance(data, ArrayIterator)):
        if prep.looks_raw(x):
            raise ValueError(
                "the model was trained on standardised samples, and these look like raw ones; "
                'pass neonish.data.read_inputs(model.metadata["preprocessing"], x), or, if they '
                "are prepared, a list of batches [(x, t)]"
            )
        return data
    if prep.series and y is not None:
        raise ValueError("a series holds its own targets: pass load(frame, like=model.metadata)")
    samples, options = prepare_in_memory(prep, x)
    classes = known.get("classes")
    targets = None if y is None else _targets(np.asarray(y), classes, samples.shape[0])
    nclass = len(classes) if classes and targets is not None and targets.ndim == 1 else None
    options |= {"sample_weight": weights, "shuffle": training}
    return prep.iterator(samples, targets, nclass, **options)


def _in_order(frame: Any, labels: list[str]) -> np.ndarray:
    """Targets that have names are matched by them, as the inputs are."""
    table = frame_table(frame)
    is_named = any(name in table.names for name in labels) and table.has_header
    columns = map(table.require, labels) if is_named else range(len(table.names))
    return np.stack([table.numbers(column) for column in columns], axis=1)


def _targets(y: np.ndarray, classes: list[str] | None, count: int) -> np.ndarray:
    """Targets for raw samples. Labels are read as class names, or failing that as class numbers."""
    if y.shape[:1] != (count,):
        raise ValueError(f"there are {count} samples, but targets of {y.shape}")
    if not classes or math.prod(y.shape) != count:
        return y.reshape(count, -1).astype(np.float32)
    positions = {str(name): number for number, name in enumerate(classes)}
    names = [str(v).removesuffix(".0" * isinstance(v, float)) for v in y.reshape(-1).tolist()]
    if not (unknown := sorted(set(names) - positions.keys())):
        return np.array([positions[name] for name in names], np.int32)
    if y.dtype.kind not in "biuf":
        raise ValueError(f"the model does not know the classes {some(unknown)}")
    return checked_labels("the labels", y, len(classes))
