"""The flags of `neonish train` that a checkpoint stores, so that resuming need not repeat them."""

from __future__ import annotations

import argparse
import os
from dataclasses import fields
from typing import Any

from neonish.cli import model_source
from neonish.data.catalog import CATALOG
from neonish.models.hub import SHORT_NAMES
from neonish.models.recipes import Recipe
from neonish.outputs import is_same_file, real

RECIPE_FLAGS = tuple(field.name for field in fields(Recipe))
_KEPT_FLAGS = (
    *("model", "batch_size", "accumulate", "rng_seed", *RECIPE_FLAGS),
    *("eval_freq", "keep_best", "patience", "pretrained", "sync_batch_norm", "class_weight"),
    *("lora", "revision"),
)
#: Data options that a trained model fixes.
_PREPARATION = ("image_size", "resize", "channels", "standardize", "max_length", "vocabulary_size")


def record(args: argparse.Namespace, data_options: dict[str, Any]) -> dict[str, Any]:
    """`metadata["run"]`. Its only paths are the data's, relative to the checkpoint's folder."""
    run = {name: getattr(args, name) for name in (*_KEPT_FLAGS, "datatype", "data")}
    for name in ("model", "pretrained"):
        if run[name] and os.path.exists(model_source.file_of(run[name])):
            run[name] = _without_folders(run[name])
    if args.data in CATALOG and args.data_dir:
        run["data_dir"] = _stored_path(args.data_dir, args.save_path)
    elif args.data and args.data not in CATALOG:
        path = _stored_path(args.data, args.save_path)
        run["data"] = os.path.join(os.curdir, path) if path in CATALOG else path
    if masks := data_options.get("masks"):
        data_options = data_options | {"masks": _stored_path(masks, args.save_path)}
    return run | {"data_options": data_options}


def inherit(
    args: argparse.Namespace, wanted: dict[str, Any], run: dict[str, Any], source: str
) -> dict[str, Any]:
    """Take from the checkpoint `source` the flags that are not given. Returns the data options."""
    for named, held in ((args.model, run["model"]), (args.pretrained, run.get("pretrained"))):
        if named and held and _model_name(named) != _model_name(held):
            raise ValueError(f"{source} holds the model {held}, and not {named}")
    for name in _PREPARATION:
        if name in wanted and str(wanted[name]) != str(run["data_options"].get(name)):
            raise ValueError(
                f"--{name.replace('_', '-')} cannot be changed: the model in {source} expects its "
                "data to be prepared as it was in training"
            )
    for name in _KEPT_FLAGS:
        if getattr(args, name) is None:
            setattr(args, name, run.get(name))
    if args.datatype is None:  # of the backend's flags, only those that change the arithmetic stay
        args.datatype = "f64" if run.get("datatype") == "f64" else None
        args.precision = args.precision or run.get("precision")
    kept = data_options_of(run, source, args.data)
    inherit_data(args, run, source)
    return kept | wanted


def data_options_of(run: dict[str, Any], source: str, data: str | None = None) -> dict[str, Any]:
    """The data options of the checkpoint `source`. Its mask folder applies only to its own data."""
    options = dict(run.get("data_options", {}))
    if (masks := options.pop("masks", None)) and (not data or is_trained_on(data, run, source)):
        options["masks"] = _found_path(masks, source)
    return options


def inherit_data(args: argparse.Namespace, run: dict[str, Any], source: str) -> None:
    """Take --data and -w from the checkpoint `source`, unless they are given."""
    if not args.data_dir and run.get("data_dir"):
        args.data_dir = _found_path(run["data_dir"], source)
    if not args.data and (name := run.get("data")):
        args.data = name if name in CATALOG else _found_path(name, source)
        if name not in CATALOG and not os.path.exists(args.data):
            raise FileNotFoundError(f"the data of {source} is no longer {args.data}: give --data")


def is_trained_on(data: str, run: dict[str, Any], source: str) -> bool:
    """True if `data` names the data that the checkpoint `source` was trained on."""
    stored = run.get("data")
    if not stored or stored in CATALOG or data in CATALOG:
        return data == stored
    return is_same_file(data, _found_path(stored, source))


def _stored_path(path: str, checkpoint: str | None) -> str:
    # keep a symlink's name: it can identify the format
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.relpath(real(folder) / name, real(checkpoint).parent if checkpoint else None)


def _found_path(stored: str, checkpoint: str) -> str:
    return os.path.normpath(real(checkpoint).parent / stored)


def _model_name(model: str) -> str:
    return _without_folders(SHORT_NAMES.get(model, model))


def _without_folders(model: str) -> str:
    return os.path.basename(os.path.normpath(model))
