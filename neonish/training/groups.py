"""A trainer's parameter groups, each with its optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from neonish.core.tensor import Tensor
from neonish.layers.base import Layer, Parameters
from neonish.optimizers import Optimizer


@dataclass(eq=False)
class Group:
    """Tensors, and layers whose parameters may not exist yet, with their optimizer."""

    optimizer: Optimizer
    sources: list[Layer | Tensor] = field(default_factory=list)

    def layers(self) -> list[Layer]:
        return [low for top in self.sources if isinstance(top, Layer) for low in top.walk()]

    def params(self) -> list[Tensor]:
        found = ([s] if isinstance(s, Tensor) else s.parameters().existing() for s in self.sources)
        return list(dict.fromkeys(param for params in found for param in params))

    def include(self, given: Any) -> None:
        if isinstance(given, Parameters):
            self.sources.append(given.root)
        elif isinstance(given, Tensor) and given.grad_mode is None:
            raise ValueError(
                f"Trainer: a tensor of {given.value} needs attach_grad() to be trained"
            )
        elif isinstance(given, (Layer, Tensor)):
            self.sources.append(given)
        elif isinstance(given, Iterable) and not isinstance(given, str) and not _is_array(given):
            for item in given.values() if isinstance(given, Mapping) else given:
                self.include(item)
        else:
            raise TypeError(f"Trainer trains tensors and layers, not a {type(given).__name__}")


def make_groups(params: Any, optimizer: Optimizer) -> list[Group]:
    """A group for each dict with the key "params", and a last one for all that is outside those."""
    rest = Group(_checked(optimizer))
    groups = []
    for item in params if isinstance(params, (list, tuple)) else [params]:
        if isinstance(item, Mapping) and "params" in item:
            settings = dict(item)
            members, own = settings.pop("params"), _checked(settings.pop("optimizer", optimizer))
            groups.append(Group(_with_settings(own, settings) if settings else own))
            groups[-1].include(members)
            if not groups[-1].sources:
                raise ValueError(f"Trainer: group {len(groups) - 1} has no parameters")
        else:
            rest.include(item)
    if not groups and not rest.sources:
        raise ValueError("Trainer: there are no parameters to train")
    return [*groups, rest] if rest.sources else groups


def _is_array(given: Any) -> bool:
    return hasattr(given, "shape")


def _checked(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Trainer: an optimizer is an object such as Adam(), not {optimizer!r}")
    return optimizer


def _with_settings(optimizer: Optimizer, settings: dict[str, Any]) -> Optimizer:
    config = optimizer.config()
    if unknown := settings.keys() - config.keys():
        raise ValueError(
            f"Trainer: {type(optimizer).__name__} has no setting {unknown.pop()!r}; "
            f"it has {', '.join(config)}"
        )
    return optimizer.variant(**settings)
