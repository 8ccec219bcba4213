"""Layers, costs and optimizers as plain data: each is a class name and constructor arguments.

A layer's `parts` are the sublayers that it holds besides its arguments. They may have been replaced
or changed since its constructor made them, so they are described too.

A name is looked up among the library's own classes, or those that the caller hands in. Nothing is
ever imported because a file names it.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

import numpy as np

from neonish import initializers, layers, ops, optimizers, transforms
from neonish.core.configurable import Configurable
from neonish.core.dtypes import is_numeric
from neonish.core.tensor import Tensor
from neonish.initializers import Constant, Initializer
from neonish.layers import Layer, Sequential

#: Layer attributes that may refer to layers or functions, but are not part of its structure.
_BOOKKEEPING = ("_arguments", "_once_built", "_hybridized", "_frozen")


class NeedsCode(ValueError):
    """A description names a class or a function that the caller did not supply."""


def stock() -> dict[str, Any]:
    """What a description can always name: the library's own classes, and the ops."""
    packages = tuple(f"{p.__name__}." for p in (layers, transforms, initializers, optimizers))
    kinds: list[type] = [Configurable]
    for kind in kinds:
        kinds += kind.__subclasses__()
    classes = {kind.__name__: kind for kind in kinds if kind.__module__.startswith(packages)}
    return classes | {f"ops.{name}": getattr(ops, name) for name in ops.__all__}


def _holders(layer: Layer) -> set[str]:
    """The attributes in which `layer` has sublayers."""
    return {path.partition(".")[0] for path in layer._sublayers()}


class Encoder:
    """Describes objects. Arrays among their arguments are set aside in `arrays`."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray | Tensor] = {}
        #: The names of the encoded objects that cannot be rebuilt without the user's code.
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
        if isinstance(item, (np.ndarray, Tensor)) and is_numeric(item.dtype):
            name = f"arguments/{len(self.arrays)}"
            self.arrays[name] = item
            return {"array": name}
        if isinstance(item, Configurable):
            return self._encode_object(item)
        name = _name_of(item)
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
        arguments = item.config()
        config = {key: self.encode(value) for key, value in arguments.items()}
        entry = {"class": name, "id": number, "config": config}
        if isinstance(item, Layer):
            entry |= self._encode_parts(item, {} if is_custom else arguments)
        return entry | ({"custom": True} if is_custom else {})

    def _encode_parts(self, layer: Layer, described: Mapping[str, Any]) -> dict[str, Any]:
        """Encode the sublayers, and the `vacancies`: attributes that may have lost a layer."""
        parts, vacancies, holders = {}, {}, _holders(layer)
        for name, value in vars(layer).items():
            if name in described or name in layer.live_attributes or name in _BOOKKEEPING:
                continue
            if name in holders:
                parts[name] = self.encode(value)
            elif _is_empty(value) or (callable(value) and not isinstance(value, Layer)):
                vacancies[name] = self.encode(value)
        found = {"parts": parts, "vacancies": vacancies, "is_built": parts and layer.is_built}
        return {key: value for key, value in found.items() if value}


class Decoder:
    """Rebuilds what an `Encoder` described. `classes` are the user's classes and functions."""

    def __init__(self, arrays: Mapping[str, Any], classes: Iterable[Any] = ()) -> None:
        self._arrays = arrays
        # The name of a lambda does not say which one is meant.
        self._given = {n: item for item in classes if "<lambda>" not in (n := _name_of(item))}
        self._stock = stock()
        self._made: dict[int, Any] = {}
        self._postponed: dict[int, Any] = {}  # entries by id, which a later `same_as` may refer to
        self._kept: set[Layer] = set()  # made by a constructor, and matched with an entry

    def decode(self, item: Any, usual: Any = None) -> Any:
        """Decode `item`. `usual` is what a constructor put in its place, kept if it matches."""
        match item:
            case list(parts) | {"tuple": list(parts)}:
                is_like = isinstance(usual, (list, tuple, range)) and len(usual) == len(parts)
                known = usual if isinstance(usual, (list, tuple, range)) else ()
                found = list(map(self.decode, parts, chain(known, repeat(None))))
                if is_like and all(map(_is_same, found, usual)):
                    return usual
                return found if isinstance(item, list) else tuple(found)
            case {"dict": list(pairs)}:
                own = usual if isinstance(usual, Mapping) else {}
                keyed = ((self.decode(key), value) for key, value in pairs)
                values = {key: self.decode(value, own.get(key)) for key, value in keyed}
                is_like = own is usual and list(own) == list(values)
                return (
                    own if is_like and all(map(_is_same, values.values(), own.values())) else values
                )
            case {"float": str(text)}:
                return float(text)
            case {"array": str(name)}:
                array = np.asarray(self._arrays[name])
                is_like = isinstance(usual, (np.ndarray, Tensor)) and np.array_equal(usual, array)
                return usual if is_like else array
            case {"same_as": int(number)} | {"id": int(number)} if number in self._made:
                return self._made[number]
            case {"same_as": int(number)}:
                if number not in self._postponed:
                    raise NeedsCode("an object that could not be rebuilt")
                return self.decode(self._postponed.pop(number), usual)
            case {"function": str(name)} | {"object": str(name)}:
                is_like = usual is not None and name.removeprefix("ops.") == _name_of(usual)
                return usual if is_like else self._find(name, item)
            case {"class": str(name), "id": int(number), "config": dict(config)}:
                made = self._made[number] = self._object(name, config, item, usual)
                if isinstance(made, Layer):
                    self._fit_parts(made, item)
                return made
            case dict():
                raise ValueError(f"an entry has the unknown form {sorted(item)}")
        return item

    def _object(self, name: str, config: dict[str, Any], entry: dict[str, Any], usual: Any) -> Any:
        if isinstance(usual, Initializer):  # the weights replace what it draws
            return usual
        is_like = isinstance(usual, Configurable) and type(usual).__name__ == name
        kind, own = (type(usual), usual.config()) if is_like else (self._find(name, entry), {})
        if not isinstance(kind, type):
            raise TypeError(f"{name} is not a class")
        arguments = {key: self.decode(value, own.get(key)) for key, value in config.items()}
        if not isinstance(arguments.get("name"), (str, type(None))):
            raise TypeError(f"the name of a {name} is not text")
        settings = {key: value for key, value in arguments.items() if key != "name"}
        is_like &= all(_is_same(value, own.get(key)) for key, value in settings.items())
        if not is_like or (isinstance(usual, Layer) and usual in self._kept):
            return _construct(kind, arguments)
        if isinstance(usual, Layer):
            self._kept.add(usual)
        if "name" in arguments:
            usual.name = arguments["name"]
        return usual

    def _fit_parts(self, layer: Layer, entry: dict[str, Any]) -> None:
        """Restore the sublayers. Those that a custom layer's `build` may make are deferred."""

        def fit(parts: Mapping[str, Any]) -> None:
            for name, part in parts.items():
                if name.startswith("__") or name in _BOOKKEEPING:
                    raise ValueError(f"{name} is no place for a sublayer")
                setattr(layer, name, self.decode(part, vars(layer).get(name)))

        taken = _holders(layer)
        builds = (
            entry.get("custom") and entry.get("is_built") and type(layer).build is not Layer.build
        )
        parts, vacancies = entry.get("parts", {}), entry.get("vacancies", {})
        later = {name: part for name, part in parts.items() if builds and name not in taken}
        self._postponed |= dict(_entries([later, vacancies]))
        if later:
            layer._once_built = lambda: fit(later)
        fit({name: part for name, part in parts.items() if name not in later})
        fit({name: part for name, part in vacancies.items() if name in taken})

    def _find(self, name: str, entry: dict[str, Any]) -> Any:
        known = self._given if entry.get("custom") else self._stock
        if name not in known and entry.get("custom"):
            raise NeedsCode(name)
        if name not in known:
            raise ValueError(f"this version of neonish has no {name!r}")
        return known[name]


def _entries(item: Any) -> Iterator[tuple[int, Any]]:
    """The objects that are described anywhere within `item`, by id."""
    if isinstance(item, dict) and "class" in item and "id" in item:
        yield item["id"], item
    if isinstance(item, (list, dict)):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _entries(part)


def _name_of(item: Any) -> str:
    """The name of a class or function. A lambda gets its qualified name."""
    name = getattr(item, "__name__", type(item).__name__)
    return item.__qualname__ if name == "<lambda>" else name


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, (list, tuple, dict)) and not value)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (np.isscalar(a) and np.isscalar(b) and bool(a == b))


def _construct(kind: Any, arguments: dict[str, Any]) -> Any:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    for count, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL and parameter.name in arguments:
            leading = [arguments.pop(before.name) for before in parameters[:count]]
            return kind(*leading, *arguments.pop(parameter.name), **arguments)
    return kind(**arguments)
