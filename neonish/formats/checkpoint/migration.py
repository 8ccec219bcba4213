"""Bring the manifests of earlier format versions up to date."""

from __future__ import annotations

from typing import Any

from neonish.formats.checksummed import VERSION


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    return manifest if "format_version" in manifest else _from_version_1(manifest)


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

    return manifest | {
        "format_version": VERSION,
        "optimizers": [record],
        "tensors": [
            entry | {"path": None, "of": {name: tensor(item) for name, item in entry["of"].items()}}
            for entry in manifest["tensors"]
        ],
        "training": manifest["training"] | {"shuffled": None, "requests": []},
    }
