"""How an iterator's samples were prepared, and how to prepare them again for another model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_KEYS = ("preprocessing", "classes", "split")


@dataclass
class Origin:
    """An iterator's `_origin`.

    Args:
        record: those entries of a model's metadata that say how the samples were made.
        read_like: gives the same samples for a model with another record.
        follows: the earlier split that `record["split"]` extends.
    """

    record: dict[str, Any]
    read_like: Callable[[dict[str, Any]], Any]
    follows: Any = None
    _last: tuple[dict[str, Any], Any] | None = None  # a cache, since validation asks every epoch

    def like(self, iterator: Any, metadata: Mapping[str, Any]) -> Any:
        """`iterator`, or if it does not suit a model with this metadata, one that does."""
        known = {key: metadata[key] for key in _KEYS if key in metadata}
        if self._suits(known):
            return iterator
        if self._last is None or self._last[0] != known:
            self._last = copy.deepcopy(known), self.read_like(known)
        return self._last[1]._served_like(iterator)

    def is_renamed(self, known: Mapping[str, Any]) -> bool:
        """Whether these are the model's own samples, and the user has renamed its classes."""
        own, named = self.record.get("classes") or (), known.get("classes") or ()
        is_same_data = self.record.get("split") and self.record["split"] == known.get("split")
        return bool(is_same_data) and len(own) == len(named) and set(own) != set(named)

    def _suits(self, known: dict[str, Any]) -> bool:
        own = self.record
        if own["preprocessing"] != known["preprocessing"]:
            return False
        if own.get("split") and known.get("split") not in (None, own["split"], self.follows):
            return False
        if own.get("classes") and known.get("classes"):
            return own["classes"] == list(known["classes"]) or self.is_renamed(known)
        return True
