"""Bring outputs and targets into the one form that costs and metrics see."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from neonish import ops
from neonish.core import tree
from neonish.core.context import scoped
from neonish.core.dtypes import INT32, is_float
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.core.weighted import unweighted
from neonish.ops.indexing import require_all
from neonish.ops.operands import Operand, as_tensor, refuse
from neonish.ops.sequences import real_steps, with_lengths, without_padding
from neonish.transforms.pixels import channels_last, has_pixel_classes, pixel_rows

_LOGIT_OF_ZERO = -1e4
_ADDITIVE_WITHIN = 1e-3  # far above float32's rounding in a sum
_SMALL = 1e-3  # a floor for a row's magnitude, for totals that cancel to 0
_NOT_ADDITIVE = (
    "its result is not a mean over the rows, so padded or masked rows cannot be taken out of it; "
    "return a value for each row, which in a sequence is each step"
)


def aligned(who: str, y: Operand, t: Operand) -> tuple[Tensor, Tensor]:
    """Outputs and targets of one shape: (N, features), or (N, T, features) for sequences.

    Images are flattened, but with a class for each pixel they are (N, pixels, classes). Integer
    targets with one entry for each row are labels, and become one-hot rows that keep them as
    `labels`. So do whole numbers stored as floats, if the outputs are those of a softmax.
    """
    y = as_tensor(y)
    t = as_tensor(t, y.backend)
    if has_pixel_classes(y, t):
        y, t, real = pixel_rows(who, y, t)
        require_all(who, real, "only GeneralizedCost and Model.eval can leave out an ignored pixel")
        return y, t
    _refuse_other_axes(who, y, t)
    if y.ndim > 3 or y.ndim == 1:
        y = _flattened(y)
    rows = y.shape[:-1]
    one_per_row = t.shape[:1] == rows[:1] and t.size == math.prod(rows)
    if _are_float_labels(y, t):
        labels = t.astype(INT32)
        require_all(who, labels == t, "a class label is not a whole number")
        t = labels
    if not is_float(t.dtype) and y.shape[-1] > 1 and one_per_row:
        return y, ops.one_hot(t.reshape(rows), y.shape[-1])
    if (
        t.shape[:1] != y.shape[:1]
        or t.size != y.size
        or (t.ndim == y.ndim == 3 and t.shape != y.shape)
    ):
        hint = "; class labels must be integers" if t.size == math.prod(rows) else ""
        raise refuse(who, f"the outputs are {y.shape}, but the targets are {t.shape}{hint}")
    return y, t.reshape(y.shape).astype(y.dtype)


def _are_float_labels(y: Tensor, t: Tensor) -> bool:
    """True for one float per row of softmax outputs, which can only be a class label."""
    is_softmax = y.ndim in (2, 3) and y.shape[-1] > 1 and y.logits and y.logits[0] == "softmax"
    rows = y.shape[:-1]
    return bool(is_softmax) and is_float(t.dtype) and t.shape in (rows, (*rows, 1))


def _refuse_other_axes(who: str, y: Tensor, t: Tensor) -> None:
    """Raise if reshaping would pair an output with the target of another position."""
    y_axes, t_axes = ([size for size in x.shape[1:] if size != 1] for x in (y, t))
    if min(len(y_axes), len(t_axes)) > 1 and y.size == t.size and y_axes != t_axes:
        raise refuse(who, f"the outputs are {y.shape}, but the targets are {t.shape}")
    has_channels = t.ndim > 3 and t.shape[1] > 1
    has_pixels = len(t_axes) > 1 and (has_channels or not (is_float(t.dtype) or t.size == y.size))
    if has_pixels and y.ndim == 2 and y.logits and y.logits[0] == "softmax":
        raise refuse(
            who,
            f"the targets {t.shape} have classes for each pixel, but Softmax() spans the whole "
            "image; for one at each pixel, end the model with PixelwiseSoftmax()",
        )


class Scored(NamedTuple):
    """Aligned outputs and targets, and which of their rows count."""

    y: Tensor
    t: Tensor
    real: Tensor | None  # (N,) or (N, T): false for padding, and where a mask or weight is 0
    unpadded: Tensor | int  # the number of rows that are not padding
    mask: Tensor | None  # with an entry for each row or for each output
    has_labels: bool  # the targets were given as class indices
    weights: Tensor | None  # of each row, if the targets were `Weighted`; 0 for padding
    pixels: int  # pixels per image if the rows are pixels, and otherwise 1

    @classmethod
    def of(
        cls, who: str, y: Operand, t: Any, mask: Operand | None = None, by_pixel: bool = False
    ) -> Scored:
        """The lengths of sequences are those of the targets, or else those of the outputs.

        With `by_pixel`, images have a class for each pixel whatever the targets look like.
        """
        y, (t, weights), (mask, _) = as_tensor(y), unweighted(t), unweighted(mask)
        if y.shape[-1:] == (1,) and y.logits and y.logits[0] == "softmax":
            raise refuse(who, "the softmax of a single output is always 1; use Logistic()")
        with y.backend:
            t = with_lengths(t) if isinstance(t, Sequences) else as_tensor(t)
            mask = None if mask is None else as_tensor(mask)
        lengths, real = y.lengths if t.lengths is None else t.lengths, None
        may_be_labels = not is_float(t.dtype) or _are_float_labels(y, t)
        if mask is not None and may_be_labels and t.size == mask.size:
            t = ops.where(mask.reshape(t.shape) == 0, 0, t)  # a masked label may be anything
        if lengths is not None and y.ndim == 3 and t.shape[:2] == y.shape[:2]:
            t = without_padding(t if t.labels is None else t.labels, lengths)
            real = real_steps(lengths, y.shape[1])
        pixels = 1
        if has_pixel_classes(y, t) or (by_pixel and y.ndim > 3):
            mask = channels_last(mask) if mask is not None and mask.shape == y.shape else mask
            y, t, real = pixel_rows(who, y, t)
            pixels = y.shape[1]
        y, t = aligned(who, y, t)
        rows, has_labels = y.shape[:-1], t.labels is not None
        unpadded = math.prod(rows) if real is None else real.astype(y.dtype).sum()
        if real is not None and not y.logits:  # make the padding valid probabilities
            y = ops.where(real[..., None], y, _neutral_output(y))
        if weights is not None:
            weights = _row_weights(who, as_tensor(weights, y.backend).astype(y.dtype), rows, real)
            real = weights != 0
        if mask is not None:
            if mask.shape[:1] != rows[:1] or mask.size not in (y.size, math.prod(rows)):
                raise refuse(who, f"a mask of {mask.shape} does not fit outputs {y.shape}")
            mask = mask.reshape(*rows, -1).astype(y.dtype)
            y, t = _masked(y, mask), ops.where(mask == 0, 0, t)
            unmasked = abs(mask).max(-1) != 0
            real = unmasked if real is None else real & unmasked
        return cls(y, t, real, unpadded, mask, has_labels, weights, pixels)

    def counted(self) -> Tensor | int:
        """The number of rows that count, or their weight."""
        if self.real is None:
            return self.unpadded
        return self.weighted(self.real.astype(self.y.dtype)).sum()

    def weighted(self, values: Tensor) -> Tensor:
        """`values`, whose first axes are the rows: times the weights, and 0 where none count."""
        if self.real is None:
            return values
        shape = self.real.shape + (1,) * (values.ndim - self.real.ndim)
        values = ops.where(self.real.reshape(shape), values, 0)
        return values if self.weights is None else values * self.weights.reshape(shape)

    def totals(self, who: str, function: Callable[[Tensor, Tensor], Any]) -> list[Tensor]:
        """For each tensor that `function(y, t)` returns, its sum over the rows that count.

        A scalar result is a mean over the rows, from which single rows cannot be removed. So the
        rows that do not count are set to one constant value, and their contribution is subtracted.
        That is valid only if the function is additive over sets of rows, which is checked.
        """
        y, real, rows = self.y, self.real, math.prod(self.y.shape[:-1])

        def results(y: Tensor, t: Tensor) -> list[Tensor]:
            found, _ = tree.flatten(function(y, t))
            if not found:
                raise TypeError(f"{who} must return a tensor, computed with ops")
            for value in found:
                if value.size > y.size:
                    raise refuse(
                        who,
                        f"it made {value.shape} of outputs and targets of {y.shape}, so two "
                        "operands were broadcast against each other; return a value for each row",
                    )
            return found

        def total(value: Tensor, rows: int = rows) -> Tensor:
            return value.sum() if value.ndim else value * rows

        values = results(y, self.t)
        if real is None:
            return list(map(total, values))
        if all(value.shape[: real.ndim] == real.shape for value in values):
            return [self.weighted(value).sum() for value in values]
        if self.weights is not None:
            raise refuse(who, "for sample weights it must return each row's value, not a mean")
        mixed, blank = (results(*self._blanked(keep)) for keep in (real, real & False))
        share = 1 - self.counted() / rows
        with scoped(recording=False):
            try:
                joined = results(*self._blanked(real, real & False))
            except ValueError as error:
                raise refuse(who, f"{_NOT_ADDITIVE} ({error})") from error
            for both, one, other in zip(joined, mixed, blank, strict=True):
                gap = total(both, 2 * rows) - total(one) - total(other)
                bound = _ADDITIVE_WITHIN * (total(abs(one)) + total(abs(other)) + rows * _SMALL)
                require_all(who, ~((abs(gap) > bound) & (share > 0)), _NOT_ADDITIVE)
        surplus = (ops.detach(total(value)) * share for value in blank)
        return [
            total(value) - ops.where(ops.all_finite(extra), extra, 0)
            for value, extra in zip(mixed, surplus, strict=True)
        ]

    def _blanked(self, *keeps: Tensor) -> tuple[Tensor, Tensor]:
        """For each mask, outputs and targets with the other rows made constant, concatenated."""

        def blanked(x: Tensor, value: float) -> Tensor:
            each = [ops.where(keep[..., None], x, value) for keep in keeps]
            return ops.concatenate(each, x.ndim - 2) if each[1:] else each[0]

        y = blanked(self.y, _neutral_output(self.y) if self.mask is None else 0)
        if self.y.logits:
            y.logits = self.y.logits[0], blanked(self.y.logits[1], 0)
        return y, blanked(self.t, 0)


def _row_weights(who: str, weights: Tensor, rows: tuple[int, ...], real: Tensor | None) -> Tensor:
    if weights.shape[:1] != rows[:1] or weights.size not in (rows[0], math.prod(rows)):
        raise refuse(who, f"weights of {weights.shape} do not fit rows of {rows}")
    weights = ops.broadcast_to(weights.reshape(rows[0], *[-1] * (len(rows) - 1)), rows)
    weights = weights if real is None else ops.where(real, weights, 0)
    require_all(who, weights >= 0, "a sample's weight is negative or NaN")
    return weights


def _neutral_output(y: Tensor) -> float:
    """An output that has a finite cost under any of the usual formulae."""
    return 1 / max(y.shape[-1], 2)


def _masked(y: Tensor, mask: Tensor) -> Tensor:
    """`y` and its logits, with zeros where the mask has them, and the gradient times the mask."""
    made_by, source = y.logits or (None, y)
    source = scale_gradient(source, mask)
    if made_by == "sigmoid":
        return ops.sigmoid(ops.where(mask == 0, _LOGIT_OF_ZERO, source))
    masked = ops.where(mask == 0, 0, ops.softmax(source) if made_by else source)
    masked.logits = (made_by, source) if made_by else None
    return masked


def scale_gradient(x: Tensor, factor: Tensor | float) -> Tensor:
    """The values of `x`, whose gradient is multiplied by `factor` on its way back."""
    if not x.requires_grad or (not isinstance(factor, Tensor) and factor == 1):
        return x
    fixed = ops.detach(x)
    return fixed + (x - fixed) * factor


def labels_of(t: Tensor) -> Tensor:
    """The true class of each row."""
    return t.argmax(-1) if t.labels is None else t.labels


def _flattened(y: Tensor) -> Tensor:
    flat = ops.flatten(y)
    if y.logits and y.logits[0] == "sigmoid":
        flat.logits = "sigmoid", ops.flatten(y.logits[1])
    return flat
