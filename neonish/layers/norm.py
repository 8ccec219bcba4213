"""Batch normalisation, and local response normalisation."""

from __future__ import annotations

import math

from neonish import autograd, ops
from neonish.core.context import context, scoped
from neonish.core.dispatch import apply, apply_many
from neonish.core.layout import Shape
from neonish.core.tensor import Tensor
from neonish.distributed import norm as across_ranks
from neonish.distributed.batches import counted, is_idle
from neonish.layers.base import Layer
from neonish.ops.operands import floats
from neonish.ops.sequences import without_padding
from neonish.workers import world


def channel_count(in_shape: Shape) -> int:
    """The channels of an image (C, H, W), or the features of a vector or a sequence (T, F)."""
    if not in_shape:
        raise ValueError("its input has no features: the first axis counts the samples")
    return in_shape[0 if len(in_shape) > 2 else -1]


class BatchNorm(Layer):
    """gamma * (x - mean) / sqrt(var + eps) + beta, for each channel or feature.

    Training takes the batch's mean and biased variance, and keeps running averages of them for
    inference: gmean = rho * gmean + (1 - rho) * mean, and gvar likewise. A batch of another size
    counts in proportion to its rows. While gamma is frozen, training uses the running averages
    too. The padding of sequences is not counted.
    Each of several workers takes the statistics of its own samples, unless `sync` is set.
    """

    run_state = frozenset({"mean_rows"})

    def __init__(
        self,
        rho: float = 0.9,
        eps: float = 1e-3,
        name: str | None = None,
        binary: bool = False,
        *,
        sync: bool = False,
    ) -> None:
        if binary:
            raise ValueError("BatchNorm: binary=True is not supported")
        if not 0 <= rho <= 1:
            raise ValueError(f"BatchNorm: rho lies in [0, 1], not at {rho}")
        if not eps >= 0:
            raise ValueError(f"BatchNorm: eps cannot be negative, and is {eps}")
        super().__init__(name)
        self.rho, self.eps, self.sync = rho, eps, sync

    def build(self, in_shape: Shape) -> None:
        channels = channel_count(in_shape)
        self.beta = self.parameter(channels, 0)
        self.gamma = self.parameter(channels, 1)
        self.gmean = self.be.zeros(channels)
        self.gvar = self.be.ones(channels)
        # The running average of the batch size, initially 0. It has an entry for each channel so
        # that its update fuses with that of the statistics.
        self.mean_rows = self.be.zeros(channels)

    def forward(self, x: Tensor) -> Tensor:
        training = autograd.is_training() and not self.gamma.frozen
        if training and x.ndim == 3 and x.lengths is not None:
            return self._over_real_steps(x, x.lengths)
        (rows,) = floats(x.reshape(-1, x.shape[-1]) if x.ndim == 3 else x)
        if not training:
            y = ops.batch_norm(rows, self.gmean, self.gvar, self.gamma, self.beta, eps=self.eps)
        elif self.sync and world().size > 1:
            y, mean, var, values = across_ranks.normalise(rows, self.gamma, self.beta, self.eps)
            self._track(mean, var, values / math.prod(rows.shape[2:]))
        else:
            mean, var = apply_many("batch_moments", rows)
            inputs = rows, mean, var, self.gamma, self.beta
            y = apply("batch_norm", *inputs, eps=float(self.eps), training=True)
            if len(rows):
                self._track_share(mean, var, len(rows))
        return y.reshape(x.shape)

    def _over_real_steps(self, x: Tensor, lengths: Tensor) -> Tensor:
        total = across_ranks.total if self.sync else lambda own: own
        steps = total(lengths.sum().astype(self.gamma.dtype))
        count = ops.maximum(steps, 1)
        mean = total(without_padding(x, lengths).sum((0, 1))) / count
        centred = without_padding(x - mean, lengths)
        var = total((centred**2).sum((0, 1))) / count
        (self._track if self.sync else self._track_share)(mean, var, steps)
        return centred * (self.gamma / ops.sqrt(var + self.eps)) + self.beta

    def _track_share(self, mean: Tensor, var: Tensor, rows: Tensor | int) -> None:
        """`_track`, with the rows scaled so that the workers' mean is the global batch size."""
        workers = 0 if is_idle() else world().size
        self._track(counted(mean), counted(var), rows if workers == 1 else rows * workers)

    def _statistic_weights(self) -> dict[Tensor, Tensor | float]:
        """Weigh the averages by `mean_rows`, which makes their mean over the workers exact."""
        rows = self.mean_rows if self.is_built else None
        return {} if rows is None else {self.gmean: rows, self.gvar: rows, rows: 1}

    def _track(self, mean: Tensor, var: Tensor, rows: Tensor | int) -> None:
        """Update the running averages, in which a row weighs rho^age whatever its batch size."""
        with scoped(recording=False):
            usual = ops.where(self.mean_rows == 0, rows, self.mean_rows)
            usual = usual + (rows - usual) * (1 - self.rho)
            share = rows / ops.where(usual == 0, 1, usual) * (1 - self.rho)
            updates = {
                self.gmean: self.gmean * (1 - share) + mean * share,
                self.gvar: self.gvar * (1 - share) + var * share,
                self.mean_rows: usual,
            }
            if context.trace is None:  # a compiled step discards a batch with a NaN by itself
                sound = ops.all_finite(mean, var)
                updates = {old: ops.where(sound, new, old) for old, new in updates.items()}
            for running, new in updates.items():
                running.set(new)


class LRN(Layer):
    """x * (1 + ascale / depth * S)^-bpower, with S the sum of x^2 over `depth` nearby channels.

    `alpha` and `beta` are not the constants of the usual formula. neon ignored them, and training
    refuses any but their defaults.
    """

    def __init__(
        self,
        depth: int,
        alpha: float = 1.0,
        beta: float = 0.0,
        ascale: float = 1.0,
        bpower: float = 1.0,
        name: str | None = None,
    ) -> None:
        if depth < 1 or depth % 2 == 0:
            raise ValueError(f"LRN: the window is centred, so depth is odd and not {depth}")
        super().__init__(name)
        self.depth, self.ascale, self.bpower = depth, ascale, bpower
        self.alpha, self.beta = alpha, beta

    def build(self, in_shape: Shape) -> None:
        if len(in_shape) < 3:
            raise ValueError(f"LRN needs samples of (C, H, W) or (C, D, H, W), not {in_shape}")

    def forward(self, x: Tensor) -> Tensor:
        if autograd.is_recording() and (self.alpha, self.beta) != (1, 0):
            raise ValueError(
                f"layer '{self.label}': alpha and beta would do nothing, so leave them at 1 and 0; "
                "the constants of the formula are ascale and bpower"
            )
        channels, reach = x.shape[1], self.depth // 2
        squares = ops.pad(x * x, [(0, 0), (reach, reach), *[(0, 0)] * (x.ndim - 2)])
        first, *others = (squares[:, i : i + channels] for i in range(self.depth))
        return x * (1 + self.ascale / self.depth * sum(others, first)) ** -self.bpower
