"""Bring the manifests of earlier format versions up to date."""

from __future__ import annotations

from typing import Any

import numpy as np

from neonish.formats.checksummed import VERSION
from neonish.ops.quantized import quantized


def migrate(manifest: dict[str, Any], arrays: dict[str, Any]) -> None:
    if "format_version" not in manifest:
        manifest |= _from_version_1(manifest)
    if manifest["format_version"] == 2:
        _from_version_2(manifest, arrays)
    manifest["format_version"] = VERSION


def _from_version_2(manifest: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Version 2 had int8 weights as their values in float32, which round to the same codes."""
    for item in (item for entry in manifest["tensors"] for item in entry["of"].values()):
        if item.get("dtype") == "int8":
            codes = item["array"]
            scales = item["scales"] = f"scales/{codes}"
            if scales not in arrays:  # tied weights name one array
                arrays[codes], arrays[scales] = quantized(np.asarray(arrays[codes]))


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept one nameless optimizer state for a parameter, and the model's steps.

    Its descriptions spell out every argument, so no later change of a default reaches them.
    """
    kind = (manifest["optimizer"] or {}).get("class")
    record = {
        "kind": None if kind == "MultiOptimizer" else kind,
        "steps": manifest["training"]["step_index"],
        "changed": {},
    }

    def tensor(item: dict[str, Any]) -> dict[str, Any]:
        states = [{"optimizer": 0, "arrays": item["optimizer"]}]
        return {"array": item["array"], "frozen": item["frozen"], "states": states}

    return {
        "format_version": 2,
        "optimizers": [record],
        "tensors": [
            entry | {"path": None, "of": {name: tensor(item) for name, item in entry["of"].items()}}
            for entry in manifest["tensors"]
        ],
        "training": manifest["training"] | {"shuffled": None, "requests": []},
    }
