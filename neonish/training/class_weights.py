"""`fit(class_weight=...)`: a copy of the cost that weighs each class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from neonish.data.iterator import DataIterator
from neonish.data.weights import class_totals
from neonish.layers import GeneralizedCost
from neonish.transforms import CrossEntropyBinary, CrossEntropyMulti

if TYPE_CHECKING:
    from neonish.models.model import Model


def with_class_weights(cost: Any, wanted: Any, model: Model, data: DataIterator) -> Any:
    """Put the weights into the cost, so that the validation loss and checkpoints have them too."""
    if wanted is None:
        return cost
    function = getattr(cost, "costfunc", None)
    if type(cost) is not GeneralizedCost or not isinstance(
        function, (CrossEntropyMulti, CrossEntropyBinary)
    ):
        raise ValueError(
            "fit: class_weight needs a GeneralizedCost of CrossEntropyMulti or CrossEntropyBinary, "
            f"not {cost!r}; any cost takes a sample_weight"
        )
    if isinstance(wanted, str):
        if wanted != "balanced":
            raise ValueError(f"fit: class_weight is 'balanced', a dict or a list, not {wanted!r}")
        totals = class_totals(data, model.out_shape)
        share = totals.sum() / max((totals > 0).sum(), 1)
        wanted = [share / total if total else 1.0 for total in totals.tolist()]
    elif isinstance(wanted, Mapping) and (names := model.metadata.get("classes")):
        wanted = {_number(key, list(map(str, names))): value for key, value in wanted.items()}
    weighed = type(function)(**function.config() | {"class_weights": wanted})
    return GeneralizedCost(weighed, cost.name)


def _number(key: Any, names: list[str]) -> Any:
    """As with labels, a key is the name of a class, or failing that its number."""
    if isinstance(key, str) and key not in names:
        raise ValueError(f"fit: class_weight has {key!r}, which is none of the model's classes")
    return names.index(str(key)) if str(key) in names else key
