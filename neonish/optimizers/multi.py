"""Different optimizers for different layers."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from neonish.core.configurable import Configurable
from neonish.core.tensor import Tensor
from neonish.optimizers.base import Optimizer
from neonish.optimizers.schedules import Progress


class MultiOptimizer(Optimizer):
    """Gives each layer the optimizer under its name, or else its class's name, or else "default".

    The name of an `Affine` is that of its `Linear` alone. A `Conv` with a bias is of the class
    `Convolution_bias`. Each optimizer clips by the norm of its own gradients.
    """

    def __init__(self, optimizer_mapping: Mapping[str, Optimizer], name: str | None = None) -> None:
        if "default" not in optimizer_mapping:
            raise ValueError("MultiOptimizer: the mapping needs an optimizer under 'default'")
        for key, optimizer in optimizer_mapping.items():
            if not isinstance(key, str) or not isinstance(optimizer, Optimizer):
                raise TypeError(
                    f"MultiOptimizer maps names to optimizers, not {key!r} to {optimizer!r}"
                )
        super().__init__(name=name)
        self.optimizer_mapping = dict(optimizer_mapping)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("learning_rate", "schedule") and "optimizer_mapping" in vars(self):
            raise AttributeError(f"set the {name} of an optimizer in optimizer_mapping instead")
        super().__setattr__(name, value)

    def optimizer_for(self, param: Tensor) -> Optimizer:
        keys = param.layer, param.layer_class, "default"
        return next(self.optimizer_mapping[k] for k in keys if k and k in self.optimizer_mapping)

    _optimizer_for = optimizer_for

    def warn_of_unused_keys(self, params: Iterable[Tensor]) -> None:
        """Warn of a layer class that the model lacks, as neon's scripts often do.

        Other keys raise.
        """
        known = {"default", *(key for param in params for key in (param.layer, param.layer_class))}
        unused = [key for key in self.optimizer_mapping if key not in known]
        classes = {kind.__name__ for kind in _subclasses(Configurable)} if unused else set()
        if unknown := [repr(key) for key in unused if key not in classes]:
            raise ValueError(
                f"MultiOptimizer: no layer with parameters is called {' or '.join(unknown)}, nor "
                "is any class; correct or remove that entry. The keys can be "
                f"{', '.join(sorted(filter(None, known)))}"
            )
        if unused:
            warnings.warn(
                f"MultiOptimizer: the model has no {' or '.join(unused)} with parameters, so that "
                "entry changes nothing",
                stacklevel=2,
            )

    @property
    def current_rate(self) -> float:
        return self.optimizer_mapping["default"].current_rate

    @property
    def steps(self) -> int:
        return max(optimizer.steps for optimizer in self.optimizer_mapping.values())

    @steps.setter
    def steps(self, count: int) -> None:
        for optimizer, behind in self._lags():
            optimizer.steps = max(count - behind, 0)

    def _lags(self) -> list[tuple[Optimizer, int]]:
        """Each optimizer, and how many steps it lags behind the one that has taken most."""
        steps = self.steps
        return [(one, steps - one.steps) for one in self.optimizer_mapping.values()]

    def adopt(self, params: Iterable[Tensor]) -> None:
        for param in params:
            self.optimizer_for(param).adopt([param])

    def has_run_out(self, progress: Progress) -> bool:
        epoch, step, _ = progress
        return all(one.has_run_out(Progress(epoch, step - behind)) for one, behind in self._lags())

    def advance_to(self, progress: Progress) -> None:
        super().advance_to(progress)
        for optimizer, behind in self._lags():
            optimizer.advance_to(progress._replace(origin=progress.origin + behind))

    def update(self, params: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        self.watch()
        shares: defaultdict[Optimizer, dict[Tensor, Tensor]] = defaultdict(dict)
        for param, gradient in zip(params, gradients, strict=True):
            shares[self.optimizer_for(param)][param] = gradient
        for optimizer, share in shares.items():
            optimizer.refuse_own_optimize("MultiOptimizer")
            optimizer.update(list(share), list(share.values()))


def _subclasses(kind: type) -> list[type]:
    direct: list[type] = kind.__subclasses__()
    return [found for sub in direct for found in (sub, *_subclasses(sub))]
