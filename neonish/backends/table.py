"""A backend's kernel factories for each op, in the order in which they are tried."""

from __future__ import annotations

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from neonish.compiler.kernel import Kernel, Unsupported
from neonish.core.graph import Node
from neonish.core.layout import Layout

#: (backend, node, the layouts that its inputs have) -> its kernel, or several, best first.
#: It raises `Unsupported` to decline.
Factory = Callable[[Any, Node, tuple[Layout, ...]], Kernel | Iterable[Kernel]]
F = TypeVar("F", bound=Factory)


class KernelTable:
    """Filled on first use by the modules of `package`, one for each family of ops."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._loaded = False
        self._factories: defaultdict[str, list[tuple[int, Factory]]] = defaultdict(list)

    def register(self, *ops: str, rank: int = 0) -> Callable[[F], F]:
        """Add a factory for `ops`. Lower ranks are tried first."""

        def add(factory: F) -> F:
            for op in ops:
                self._factories[op].append((rank, factory))
                self._factories[op].sort(key=lambda entry: entry[0])
            return factory

        return add

    def factories(self, op: str) -> list[Factory]:
        if not self._loaded:
            import_modules(self._package)
            self._loaded = True
        return [factory for _, factory in self._factories[op]]


def import_modules(package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


def require(condition: object, reason: str) -> None:
    """In a factory: decline the node unless `condition` holds."""
    if not condition:
        raise Unsupported(reason)
