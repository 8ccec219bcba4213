"""Finding the tensors and sublayers that a layer holds, however it holds them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_CONTAINERS = (list, tuple, dict)


def members(attributes: Iterable[tuple[str, Any]], kind: type[T]) -> dict[str, T]:
    """The objects of a kind among attributes and in their lists, tuples and dicts, by path.

    A path has dots between its steps: `heads.left`, `weights.0`.
    """
    found: dict[str, T] = {}

    def search(prefix: str, items: Iterable[tuple[Any, Any]], above: tuple[int, ...]) -> None:
        for key, value in items:
            if isinstance(value, kind):
                path = f"{prefix}{key}"
                found[f"{path}#{len(found)}" if path in found else path] = value
            elif isinstance(value, _CONTAINERS) and id(value) not in above:
                inner = value.items() if isinstance(value, dict) else enumerate(value)
                search(f"{prefix}{key}.", inner, (*above, id(value)))

    search("", attributes, ())
    return found


def depth_first(root: T, children: Callable[[T], Mapping[str, T]]) -> list[T]:
    """All that can be reached from `root`, each once.

    Children under a private name come last. Such a name is often a second reference to something
    that has its place elsewhere, and checkpoints pair layers by this order.
    """
    found: dict[T, None] = {}
    roots = [root]

    def visit(node: T) -> None:
        if node not in found:
            found[node] = None
            for path, child in children(node).items():
                (roots.append if path.startswith("_") else visit)(child)

    for node in roots:
        visit(node)
    return list(found)


def flattened(items: Any) -> Iterator[Any]:
    """The contents of lists and tuples, however they are nested."""
    if isinstance(items, (list, tuple)):
        for item in items:
            yield from flattened(item)
    else:
        yield items
