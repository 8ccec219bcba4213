"""The methods of `Model` that only neon's scripts call: passes by hand, and descriptions."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from neonish import autograd
from neonish.core import tree
from neonish.formats.neon_pickle import description_of
from neonish.models.files import open_saved, restore

if TYPE_CHECKING:
    from neonish.models.model import Model


def fprop(self: Model, x: Any, inference: bool = False) -> Any:
    """One batch, batch first and op by op. In training mode it is recorded for `bprop`."""
    with autograd.predict_mode() if inference else autograd.record():
        y = self(x)
    self._recorded = None if inference else y
    return y


def bprop(self: Model, delta: Any) -> None:
    """Leave in each parameter's `grad` the gradient for `delta`, that of the last `fprop`."""
    outputs, self._recorded = self._recorded, None
    if outputs is None:
        raise RuntimeError("bprop must follow an fprop that is not for inference")
    with self.be, autograd.record():
        pairs = zip(tree.flatten(outputs)[0], tree.flatten(delta)[0], strict=True)
        first, *others = ((y * head.reshape(y.shape)).sum() for y, head in pairs)
        total = sum(others, first)
    total.backward()


def get_description(self: Model, get_weights: bool = False, keep_states: bool = False) -> Any:
    """The model as neon's dict, which `Model(...)` and `deserialize` take."""
    return description_of(self, get_weights, keep_states)


def serialize(
    self: Model, fn: str | os.PathLike[str] | None = None, keep_states: bool = True
) -> Any:
    """With a path, `save_params`. Without one, return the description with its weights."""
    if fn is None:
        return self.get_description(True, keep_states)
    return self.save_params(fn, keep_states)


def deserialize(
    self: Model, model_dict: Mapping[str, Any], data: Any = None, load_states: bool = True
) -> None:
    """Load the weights of a description. `data` initializes the model first."""
    if data is not None:
        self.initialize(data)
    restore(self, open_saved(model_dict), load_states)


def unsupported(name: str, alternative: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"neon's Model.{name} is not supported in neonish; {alternative}")

    return refuse
