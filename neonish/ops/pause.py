"""The op at which a plan pauses after its forward pass, until `backward` is called."""

from __future__ import annotations

from neonish.core.graph import Value
from neonish.core.op import define

# (*results of the forward pass) -> their gradients, which the host writes. Like a collective it has
# an outside effect, so no pass may drop it or move it.
define(
    "pause",
    lambda *results, heads: tuple(Value(shape, dtype) for shape, dtype in heads),
    communicates=True,
    rounding="general",
)
