"""Look into one of neon's saved models without building it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from neonish.formats import neon_pickle

__all__ = ["ModelDescription"]


class ModelDescription(dict[str, Any]):
    """A model's description, from a dict or from the path of a file."""

    def __init__(self, pdict: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        super().__init__(pdict if isinstance(pdict, Mapping) else neon_pickle.read(pdict))

    @property
    def version(self) -> str:
        return self["neon_version"]

    def layers(self, field: str = "name") -> list[Any]:
        """The name of each layer, or another entry of its config, or its "type"."""
        entries = _leaves(self["model"])
        return [e["type"] if field == "type" else e["config"].get(field) for e in entries]

    def getlayer(self, layer_name: str) -> dict[str, Any] | None:
        """The entry of the named layer, which a layer's `load_weights` takes, or None."""
        named = (e for e in _leaves(self["model"]) if e["config"].get("name") == layer_name)
        return next(named, None)


def _leaves(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "layers" not in entry["config"]:
        yield entry
    for sub in entry["config"].get("layers", ()):
        yield from _leaves(sub)
