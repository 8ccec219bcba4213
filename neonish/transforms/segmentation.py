"""The softmax, cost and metrics of models that give a class for each pixel.

Costs and metrics get such outputs as (N, pixels, classes). A pixel whose label is negative is
ignored, and its row of targets is zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.ops.operands import refuse
from neonish.ops.sequences import without_padding
from neonish.transforms.activation import Transform
from neonish.transforms.cost import Cost, cross_entropy
from neonish.transforms.metric import PooledMetric
from neonish.transforms.suitability import require_distributions, require_one_class
from neonish.transforms.targets import Scored


class PixelwiseSoftmax(Transform):
    """Probabilities over the channels of (N, C, H, W) or (N, C, D, H, W), at each pixel.

    `c` is neon's: the number of classes, by which flat rows are unfolded. `epsilon` is not needed.
    """

    def __init__(
        self, c: int | None = None, name: str | None = None, epsilon: float = 2**-23
    ) -> None:
        super().__init__(name)
        self.c, self.epsilon = c, epsilon

    def __call__(self, x: Tensor) -> Tensor:
        if self.c and x.ndim == 2:
            x = x.reshape(len(x), self.c, 1, -1)
        if x.ndim < 4 or self.c not in (None, x.shape[1]):
            raise refuse("PixelwiseSoftmax", f"it needs (N, {self.c or 'C'}, H, W), not {x.shape}")
        return ops.softmax(x, axis=1)


class DiceLoss(Cost):
    """1 - 2 sum(y t) / (sum(y) + sum(t)) over an image's pixels, averaged over the classes in it.

    `cross_entropy` is the weight of each pixel's cross-entropy, which is added. An image is
    weighted by its number of pixels that are not ignored.
    """

    _by_pixel = True

    def __init__(self, cross_entropy: float = 0.0) -> None:
        if not cross_entropy >= 0:
            raise ValueError(f"DiceLoss: cross_entropy is at least 0, not {cross_entropy}")
        super().__init__()
        self.cross_entropy = cross_entropy

    def __call__(self, y: Tensor, t: Tensor) -> Tensor:
        y, t = Scored.of("DiceLoss", y, t, by_pixel=True)[:2]
        if y.ndim != 3:
            raise refuse("DiceLoss", f"it is for images (N, C, H, W) or sequences, not {y.shape}")
        require_distributions("DiceLoss", y, t)
        t = without_padding(t, y.lengths if t.lengths is None else t.lengths)
        is_real = t.sum(-1) != 0
        shared, true = (y * t).sum(1), t.sum(1)
        sizes = ops.where(is_real[..., None], y, 0).sum(1) + true
        is_present = true > 0
        losses = ops.where(is_present, 1 - 2 * shared / ops.where(is_present, sizes, 1), 0)
        each = losses.sum(-1) / ops.maximum(is_present.astype(y.dtype).sum(-1), 1)
        extra = self.cross_entropy * cross_entropy(y, t) if self.cross_entropy else 0
        return ops.where(is_real, each[:, None] + extra, 0)


class _Overlap(PooledMetric):
    _by_pixel = True
    _name = ""
    higher_is_better = True

    def __init__(self, classes: Sequence[str] = ()) -> None:
        self.classes = list(classes)
        self.metric_names = [self._name, *(f"{self._name}({name})" for name in self.classes)]

    def _counts(self, scored: Scored) -> Tensor:
        who, y, t = type(self).__name__, scored.y, scored.t
        if len(self.classes) not in (0, y.shape[-1]):
            raise refuse(who, f"it has {len(self.classes)} names for {y.shape[-1]} classes")
        require_one_class(who, t)
        return self._tally(scored, self._likeliest(y))

    def _ratios(self, counts: Any) -> list[Any]:
        hits, predicted, true = counts
        occurs = predicted + true > 0
        each = self._score(hits, predicted + true + ~occurs)
        classes = occurs.astype(counts.dtype).sum()
        where = ops.where if isinstance(counts, Tensor) else np.where
        listed = where(occurs, each, np.nan)
        return [each.sum() / (classes + (classes == 0)), *listed[: len(self.classes)]]

    def _score(self, hits: Any, both: Any) -> Any:
        raise NotImplementedError


class MeanIoU(_Overlap):
    """Intersection over union of all pixels, averaged over the classes that occur or are predicted.

    The prediction is the largest output, and a single output is the probability of class 1. With
    the names of the `classes`, the score of each follows the mean; an absent one has NaN.
    """

    _name = "MeanIoU"

    def _score(self, hits: Any, both: Any) -> Any:
        return hits / (both - hits)


class DiceScore(_Overlap):
    """Twice the intersection over the sum of both areas, which is F1. The rest is as `MeanIoU`."""

    _name = "Dice"

    def _score(self, hits: Any, both: Any) -> Any:
        return 2 * hits / both
