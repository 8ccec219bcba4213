"""Dynamic loss scaling, which keeps gradients within the range of fp16."""

from __future__ import annotations

from neonish import ops
from neonish.backends.base import Backend
from neonish.core.tensor import Tensor
from neonish.core.trace import Trace

INITIAL_SCALE = 2.0**15
LARGEST_SCALE = 2.0**40  # with zero gradients it would otherwise grow to infinity and stay there
STEPS_BEFORE_GROWING = 2000


class LossScale:
    """A factor for the cost. It halves on overflow, and doubles after many steps without one."""

    def __init__(self, backend: Backend) -> None:
        self.scale = backend.array(INITIAL_SCALE)
        self.calm_steps = backend.array(0, "int32")

    def adapt(self, trace: Trace, overflowed: Tensor, active: Tensor) -> Tensor:
        """Adapt the scale, if `active`. Return whether to skip the step for an overflow."""
        skipped = overflowed & (self.scale > 1)
        grow = self.calm_steps + 1 >= STEPS_BEFORE_GROWING
        factor = ops.where(skipped, 0.5, ops.where(grow, 2.0, 1.0))
        scale = ops.minimum(self.scale * factor, LARGEST_SCALE)
        calm_steps = ops.where(skipped | grow, 0, self.calm_steps + 1)
        for state, new in ((self.scale, scale), (self.calm_steps, calm_steps)):
            trace.assign(state, ops.where(active, new, state), conditional=False)
        return skipped
