"""Layers, costs and optimizers as plain data: each is a class name and constructor arguments.

A name is looked up among the library's own classes, or those that the caller hands in. Nothing is
ever imported because a file names it.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from neonish import initializers, layers, ops, optimizers, transforms
from neonish.core.configurable import Configurable
from neonish.core.tensor import Tensor
from neonish.initializers import Constant, Initializer
from neonish.layers import Layer, Sequential


class NeedsCode(ValueError):
    """A description names a class or a function that was not handed in."""


def stock() -> dict[str, Any]:
    """What a description can name without help: the library's building blocks, and the ops."""
    packages = tuple(f"{p.__name__}." for p in (layers, transforms, initializers, optimizers))
    kinds: list[type] = [Configurable]
    for kind in kinds:
        kinds += kind.__subclasses__()
    classes = {kind.__name__: kind for kind in kinds if kind.__module__.startswith(packages)}
    return classes | {f"ops.{name}": getattr(ops, name) for name in ops.__all__}


class Encoder:
    """Describes objects. Arrays among their arguments are set aside in `arrays`."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        #: Whatever has been met that cannot be rebuilt without its code.
        self.custom: list[str] = []
        self._stock = stock()
        self._seen: dict[int, tuple[int, Configurable]] = {}

    def encode(self, item: Any) -> Any:
        if isinstance(item, np.generic):
            item = item.item()
        if isinstance(item, float) and not math.isfinite(item):
            return {"float": str(item)}
        if item is None or isinstance(item, (bool, int, float, str)):
            return item
        if isinstance(item, (list, range)):
            return [self.encode(part) for part in item]
        if isinstance(item, tuple):
            return {"tuple": self.encode(list(item))}
        if isinstance(item, Mapping):
            return {"dict": [self.encode(list(pair)) for pair in item.items()]}
        if isinstance(item, (np.ndarray, Tensor)) and item.dtype.kind in "biuf":
            name = f"arguments/{len(self.arrays)}"
            self.arrays[name] = np.asarray(item)
            return {"array": name}
        if isinstance(item, Configurable):
            return self._encode_object(item)
        name = getattr(item, "__name__", type(item).__name__)
        if self._stock.get(f"ops.{name}") is item:
            return {"function": f"ops.{name}"}
        self.custom.append(name)
        is_named = inspect.isroutine(item) or inspect.isclass(item)
        return {"function" if is_named else "object": name, "custom": True}

    def _encode_object(self, item: Configurable) -> Any:
        if id(item) in self._seen:
            return {"same_as": self._seen[id(item)][0]}
        name = type(item).__name__
        is_custom = self._stock.get(name) is not type(item)
        if is_custom and isinstance(item, Initializer):  # the weights replace what it would draw
            return self.encode(Constant(0))
        if isinstance(item, Layer) and getattr(item, "is_plain_model", False):
            return self.encode(Sequential(item.sublayers(), item.name))
        number = len(self._seen)
        self._seen[id(item)] = number, item
        self.custom += [name] * is_custom
        config = {key: self.encode(value) for key, value in item.config().items()}
        return {"class": name, "id": number, "config": config} | (
            {"custom": True} if is_custom else {}
        )


class Decoder:
    """Rebuilds what an `Encoder` described. `classes` are the user's classes and functions."""

    def __init__(self, arrays: Mapping[str, np.ndarray], classes: Iterable[Any] = ()) -> None:
        self._arrays = arrays
        self._given = {getattr(item, "__name__", type(item).__name__): item for item in classes}
        self._given.pop("<lambda>", None)  # that name does not say which one is meant
        self._stock = stock()
        self._made: dict[int, Any] = {}

    def decode(self, item: Any) -> Any:
        if isinstance(item, list):
            return [self.decode(part) for part in item]
        match item:
            case {"float": str(text)}:
                return float(text)
            case {"tuple": list(parts)}:
                return tuple(self.decode(parts))
            case {"dict": list(pairs)}:
                return dict(self.decode(pairs))
            case {"array": str(name)}:
                return self._arrays[name]
            case {"same_as": int(number)}:
                if number not in self._made:
                    raise NeedsCode("an object that could not be rebuilt")
                return self._made[number]
            case {"function": str(name)} | {"object": str(name)}:
                return self._find(name, item)
            case {"class": str(name), "id": int(number), "config": dict(config)}:
                if not isinstance(kind := self._find(name, item), type):
                    raise TypeError(f"{name} is not a class")
                arguments = {key: self.decode(value) for key, value in config.items()}
                if not isinstance(arguments.get("name"), (str, type(None))):
                    raise TypeError(f"the name of a {name} is not text")
                self._made[number] = _construct(kind, arguments)
                return self._made[number]
            case dict():
                raise ValueError(f"an entry has the unknown form {sorted(item)}")
        return item

    def _find(self, name: str, entry: dict[str, Any]) -> Any:
        known = self._given if entry.get("custom") else self._stock
        if name not in known and entry.get("custom"):
            raise NeedsCode(name)
        if name not in known:
            raise ValueError(f"this version of neonish has no {name!r}")
        return known[name]


def _construct(kind: Any, arguments: dict[str, Any]) -> Any:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    for count, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL and parameter.name in arguments:
            leading = [arguments.pop(before.name) for before in parameters[:count]]
            return kind(*leading, *arguments.pop(parameter.name), **arguments)
    return kind(**arguments)
