"""Check that a model's outputs and the targets suit a cost or a metric.

A mismatch that shows in the last activation raises while tracing. Anything else is checked on the
device, like an index: the step is cancelled, and the error names the row. A NaN passes, since the
guard reports its cause.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.ops.indexing import require_all
from neonish.ops.operands import refuse

_ONE = 1.01  # 1, plus the rounding error of a 16-bit GEMM


def require_probabilities(who: str, y: Tensor, activation: str) -> None:
    """Require each output to be a probability."""
    if not y.logits:
        problem = f"end the model with {activation}, since it takes probabilities and not logits"
        require_all(who, ~((y < 0) | (y > _ONE)), f"{problem}: an output is outside [0, 1]")


def require_distributions(who: str, y: Tensor, t: Tensor) -> None:
    """Require normalised rows, so that raising all outputs cannot lower a cross-entropy."""
    made_by, logits = y.logits or (None, y)
    if y.shape[-1] == 1:
        raise refuse(who, "it needs an output for each class; one takes CrossEntropyBinary()")
    if made_by == "sigmoid":
        raise refuse(
            who,
            "after Logistic() it is lowest when every output is 1; end the model with Softmax(), "
            "or use CrossEntropyBinary()",
        )
    if made_by and logits.logits:
        raise refuse(who, f"the model ends in a softmax of a {logits.logits[0]}; remove the first")
    if t.labels is None:
        require_all(who, ~(t < 0), "a target is negative")
    require_probabilities(who, y, "Softmax()")
    if not made_by:  # a row may hold several distributions
        too_much = y.sum(-1) > ops.maximum(t.sum(-1), 1) * _ONE
        require_all(who, ~too_much, "end the model with Softmax(): outputs add up to more than 1")


def require_binary_targets(who: str, t: Tensor) -> None:
    if t.labels is None:
        problem = "binary labels are 0 and 1, and a target is outside that range"
        require_all(who, ~((t < 0) | (t > 1)), problem)


def require_one_class(who: str, t: Tensor) -> None:
    """Require the targets to name one true class for each row."""
    if t.labels is None:
        problem = "it needs labels or one-hot rows as targets, and there is no one true class"
        require_all(who, ~((t.min(-1) < 0) | (t.sum(-1) > _ONE)), problem)


def for_rows(costfunc: Callable[..., Any], y: Tensor) -> Callable[..., Any]:
    """`costfunc` for aligned rows. `ops.cross_entropy` takes logits, with classes along axis 1."""
    if getattr(costfunc, "func", costfunc) is not ops.cross_entropy:
        return costfunc
    if y.logits:
        problem = f"takes logits, but the model ends in a {y.logits[0]}; use CrossEntropyMulti()"
        raise refuse("the cost", f"ops.cross_entropy {problem}")
    if y.ndim == 3 or (y.ndim > 3 and y.shape[1] == 1):
        raise refuse(
            "the cost",
            f"ops.cross_entropy would not find the classes of outputs {y.shape}; end the model "
            "with a softmax over them, and use CrossEntropyMulti()",
        )
    if math.prod(y.shape[2:]) == 1:
        return costfunc

    def of_pixels(y: Tensor, t: Tensor) -> Tensor:
        return costfunc(y.transpose(0, 2, 1), t.transpose(0, 2, 1), reduction="none")

    of_pixels._by_pixel = True  # type: ignore[attr-defined]
    return of_pixels
