"""The weights that format version 1 left out: those held in dicts and under private names.

Its stored graph has them as nameless constants, in the order of their first use.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from neonish.core.tensor import Tensor
from neonish.data.files import some
from neonish.formats.checkpoint.pairing import Pairs
from neonish.formats.graph_capture import capture

if TYPE_CHECKING:
    from neonish.models.model import Model


def unlisted_weights(
    model: Model, pairs: Pairs, graph_arrays: Mapping[str, Any], source: str
) -> dict[Tensor, Any]:
    """The values for the tensors of `model` that no entry of `pairs` fills."""
    filled = {tensor for layer, entry in pairs for tensor in entry.weights_of(layer).values()}
    lacking = [param for param in model.parameters().existing() if param not in filled]
    found: dict[Tensor, Any] = {}
    if lacking and graph_arrays:
        held = set(model.named_tensors().values())
        stored, wanted = defaultdict(list), defaultdict(list)
        for name, array in graph_arrays.items():
            if name.startswith("constant_"):
                stored[array.shape, array.dtype.kind].append(array)
        for array in capture(model).arrays.values():
            if not (isinstance(array, Tensor) and array in filled):
                wanted[array.shape, array.dtype.kind].append(array)
        for form, arrays in wanted.items():
            own = {
                i: one for i, one in enumerate(arrays) if isinstance(one, Tensor) and one in held
            }
            if own and len(arrays) != len(stored[form]):
                raise ValueError(
                    f"{source} has no weights that can be told to be {_names(own.values())}; "
                    "Model(path) without classes predicts with its stored graph"
                )
            found |= {tensor: stored[form][i] for i, tensor in own.items()}
    if lacking := [param for param in lacking if param not in found]:
        warnings.warn(
            f"{source} has no weights for {_names(lacking)}, which stay as they are: format "
            "version 1 neither trained nor saved what was held in dicts and under private names",
            stacklevel=4,
        )
    return found


def _names(tensors: Any) -> str:
    return some([f"{tensor.layer}.{tensor.name}" for tensor in tensors], 8)
