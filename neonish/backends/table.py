"""A backend's kernels: for each op, the candidates in the order in which they are asked."""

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
Maker = Callable[[Any, Node, tuple[Layout, ...]], Kernel | Iterable[Kernel]]
M = TypeVar("M", bound=Maker)


class KernelTable:
    """Filled by the modules of `package`, one for each family of ops, when it is first asked."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._loaded = False
        self._makers: defaultdict[str, list[tuple[int, Maker]]] = defaultdict(list)

    def register(self, *ops: str, rank: int = 0) -> Callable[[M], M]:
        """Add a maker for `ops`. Lower ranks are asked first."""

        def add(maker: M) -> M:
            for op in ops:
                self._makers[op].append((rank, maker))
                self._makers[op].sort(key=lambda entry: entry[0])
            return maker

        return add

    def makers(self, op: str) -> list[Maker]:
        if not self._loaded:
            import_modules(self._package)
            self._loaded = True
        return [maker for _, maker in self._makers[op]]


def import_modules(package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


def require(condition: object, reason: str) -> None:
    """In a maker: decline the node unless `condition` holds."""
    if not condition:
        raise Unsupported(reason)
