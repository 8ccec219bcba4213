"""Give a model its data as its training data was read, prepared and split.

The record of that is in `model.metadata`: `preprocessing`, `classes` and `split`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from neonish.data.arrays import ArrayIterator, checked_labels
from neonish.data.files import some
from neonish.data.inputs import prepare_in_memory
from neonish.data.labels import UnknownClasses
from neonish.data.preprocessing import Preprocessing
from neonish.data.rows import RowIterator
from neonish.data.tables import is_frame

#: Paths of the machine that trained the model, and checksums of its samples.
_PRIVATE = ("run", "split")


class Trained(Protocol):
    metadata: dict[str, Any]
    out_shape: Any


def exportable(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What may go into a file that is made to be handed on."""
    return {key: value for key, value in metadata.items() if key not in _PRIVATE}


def for_training(model: Trained, data: Any) -> Any:
    """`data` as `model` must get it. The model takes the record of data that `load` has read."""
    known = _record(model)
    if (origin := getattr(data, "_origin", None)) is None:
        return _from_memory(known, data, training=True) if known else data
    if known:
        classes, shape = known.get("classes"), model.out_shape
        has_new_head = isinstance(shape, tuple) and shape[-1:] != (len(classes or ()),)
        relabelled = {key: value for key, value in known.items() if key != "classes"}
        try:
            data = origin.like(data, relabelled if has_new_head and data.nclass else known)
        except UnknownClasses:  # they are learnt now, in place of the old ones
            data = origin.like(data, relabelled)
    record = data._origin.record
    if not known or not data._origin.is_renamed(known):
        model.metadata.update(record)
    return data


def for_inference(model: Trained, data: Any) -> Any:
    """`data` as `model` must get it, or an error if it evidently is not and cannot be made so."""
    if not (known := _record(model)):
        return data
    if (origin := getattr(data, "_origin", None)) is not None:
        return origin.like(data, known)
    return _from_memory(known, data, training=False)


def _record(model: Trained) -> dict[str, Any] | None:
    """A language model's, or a user's own notes under that key, have no version."""
    stored = model.metadata.get("preprocessing")
    return model.metadata if isinstance(stored, dict) and "version" in stored else None


def _from_memory(known: dict[str, Any], data: Any, training: bool) -> Any:
    """Frames and arrays of integers are raw. Floats are the model's input, unless they look raw."""
    x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    if isinstance(data, ArrayIterator):
        x = data.Xdev[0] if len(data.Xdev) == 1 else None
    is_array = isinstance(x, np.ndarray) and x.dtype.kind in "biuf" and x.ndim > 1 and x.size > 0
    if not (is_array or is_frame(x)):
        return data
    plan = Preprocessing.from_json(known["preprocessing"])
    if is_array and plan.kind == "text":
        return data
    if is_array and (x.dtype.kind == "f" or isinstance(data, ArrayIterator)):
        if plan.looks_raw(x):
            raise ValueError(
                "the model was trained on standardised samples, and these look like raw ones; "
                'pass neonish.data.read_inputs(model.metadata["preprocessing"], x), or, if they '
                "are prepared, a list of batches [(x, t)]"
            )
        return data
    samples, options = prepare_in_memory(plan, x)
    classes = known.get("classes")
    targets = None if y is None else _targets(np.asarray(y), classes, samples.shape[0])
    nclass = len(classes) if classes and targets is not None and targets.ndim == 1 else None
    return RowIterator(samples, targets, nclass, shuffle=training, **options)


def _targets(y: np.ndarray, classes: list[str] | None, count: int) -> np.ndarray:
    """Beside raw samples, labels are the names of classes, or failing that their numbers."""
    if y.shape[:1] != (count,):
        raise ValueError(f"there are {count} samples, but targets of {y.shape}")
    if not classes or math.prod(y.shape) != count:
        return y.reshape(count, -1).astype(np.float32)
    numbers = {str(name): number for number, name in enumerate(classes)}
    names = [str(v).removesuffix(".0" * isinstance(v, float)) for v in y.reshape(-1).tolist()]
    if not (strangers := sorted(set(names) - numbers.keys())):
        return np.array([numbers[name] for name in names], np.int32)
    if y.dtype.kind not in "biuf":
        raise UnknownClasses(f"the model does not know the classes {some(strangers)}")
    return checked_labels("the labels", y, len(classes))
