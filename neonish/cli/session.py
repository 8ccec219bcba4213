"""From the flags of `neonish train`, and the checkpoint that it goes on from, to a run."""

from __future__ import annotations

import argparse
import os
import secrets
from dataclasses import asdict, dataclass, fields
from typing import Any

from neonish.backends import Backend
from neonish.cli import data_options, model_source, options, recipes, run_files
from neonish.cli.characters import load_characters
from neonish.cli.recipes import Recipe
from neonish.core.workers import world
from neonish.data import LoadedData, as_iterator, load
from neonish.data.catalog import CATALOG
from neonish.distributed import sync_batch_norm
from neonish.formats.checkpoint import stored_graph
from neonish.layers import GeneralizedCost
from neonish.models import Model, finetune, freeze, pretrained
from neonish.models.workloads import WORKLOADS, find_workload
from neonish.optimizers import Optimizer
from neonish.outputs import is_same_file

_RECIPE_FLAGS = tuple(field.name for field in fields(Recipe))
#: What a checkpoint remembers of the command, so that a resumed run need not repeat it.
_KEPT_FLAGS = (
    *("model", "batch_size", "rng_seed", *_RECIPE_FLAGS),
    *("eval_freq", "keep_best", "patience", "pretrained", "sync_batch_norm"),
)
#: Data options that a trained model fixes.
_PREPARATION = ("image_size", "resize", "channels", "standardize", "max_length", "vocabulary_size")


@dataclass
class Session:
    """Everything that `fit` needs. `recipe` is None if the optimizer is a checkpoint's own."""

    backend: Backend
    data: LoadedData
    model: Model
    cost: GeneralizedCost
    optimizer: Optimizer
    recipe: Recipe | None
    source: str | None  # the file that the model was loaded from


def prepare(args: argparse.Namespace) -> Session:
    """Also fills in `args` with every choice that was left open."""
    source = run_files.starting_point(args)
    saved = run_files.metadata_of(source) if source else {}
    wanted = data_options.given_options(args)
    asked = {name: vars(args)[name] for name in _RECIPE_FLAGS if vars(args)[name] is not None}
    run = saved.get("run", {})
    if source and args.pretrained is not None and not run.get("pretrained"):
        raise ValueError(f"--pretrained would replace the model in {source}; give only one of them")
    has_function = _is_function(args.model)  # as named now, and not by a checkpoint
    if has_function and args.pretrained is not None:
        raise ValueError(f"--pretrained would replace the model of {args.model}; give only one")
    if run:
        wanted = _inherit(args, wanted, run, str(source))
    # Of the backend's flags only f64 is remembered, since forgetting it would round the weights.
    args.datatype = args.datatype or ("f64" if run.get("datatype") == "f64" else "f32")
    if args.rng_seed is None:
        args.rng_seed = world().broadcast(secrets.randbelow(10**6))
    if args.model and not (source or has_function or args.pretrained is not None):
        find_workload(args.model)
    backend = options.start_backend(args)

    if has_function:
        data, model = _from_function(args, wanted, source, saved)
        backend, usual = model.be, recipes.recipe_for(None, data)
    elif source:
        model = Model(source)
        if _is_function(args.model) and (stored_graph(model) or not args.data):
            raise ValueError(f"a checkpoint holds no code: name {args.model} again to go on")
        data = load_data(args, wanted, saved)
        model.initialize(data.train)
        args.batch_size = args.batch_size or model.journal.batch_size or 128
        usual = recipes.recipe_for(args.model, data)
    elif args.pretrained is not None:
        data, model, usual, wanted = _fine_tuning(args, wanted)
    else:
        data, wanted = _data_for_a_new_model(args, wanted)
        model = recipes.build_model(args.model, data)
        args.batch_size = args.batch_size or recipes.batch_size_for(
            WORKLOADS[args.model].batch_size, data
        )
        usual = recipes.recipe_for(args.model, data)
    backend.bsz = args.batch_size
    if args.rng_seed != run.get("rng_seed", args.rng_seed):
        model.journal.seed = None  # another seed has been asked for
    if args.freeze is not None:
        freeze(model, args.freeze or None)
    if args.sync_batch_norm:
        sync_batch_norm(model)

    steps = data.train.nbatches
    if "optimizer" in run:
        usual = Recipe(**{name: run[name] for name in _RECIPE_FLAGS})
    else:
        usual = usual.for_steps(steps)
    recipe: Recipe | None = None
    if model.optimizer and "optimizer" not in run and asked.keys() <= {"epochs"}:
        optimizer, args.epochs = model.optimizer, asked.get("epochs", usual.epochs)
    else:
        recipe = usual.overridden(**asked)
        optimizer = recipe.make_optimizer(steps)
        vars(args).update(asdict(recipe))
        _recount_steps(model, data)

    kept = {name: getattr(args, name) for name in _KEPT_FLAGS if recipe or name != "optimizer"}
    kept |= {
        name: _without_folders(kept[name])
        for name in ("model", "pretrained")
        if kept[name] and os.path.exists(model_source.file_of(kept[name]))
    }
    kept |= _stored_data(args) | {"data_options": wanted, "backend": backend.name}
    kept["datatype"] = args.datatype
    if data.kind != "given":
        model.metadata |= data.metadata
    model.metadata["run"] = kept
    cost = model.cost or recipes.cost_for(data)
    return Session(backend, data, model, cost, optimizer, recipe, source)


def load_data(
    args: argparse.Namespace, wanted: dict[str, Any], trained: dict[str, Any]
) -> LoadedData:
    """The data of --data, prepared as that of a model with the metadata `trained` was."""
    if _is_language_model(trained.get("run", {}).get("model") or getattr(args, "model", None)):
        return load_characters(args.data, WORKLOADS["gpt-mini"].in_shape[0], wanted, trained)
    return load(
        args.data or "digits", args.data_dir, workers=args.data_workers, like=trained, **wanted
    )


def require_known_split(model: Model, data: LoadedData, source: str) -> None:
    """A checkpoint without a record of its split can repeat it only for the very same samples."""
    before, now = model.journal.ndata, data.train.ndata
    if "split" not in model.metadata and data.validation and before not in (0, now):
        raise ValueError(
            f"{source} was trained on {before:,} samples and now there are {now:,}, and it does "
            "not record which were held out: restore the data, or give --validation 0"
        )


def _recount_steps(model: Model, data: LoadedData) -> None:
    """A recipe's schedule counts steps of this run's size, whatever the checkpoint's were."""
    journal, train = model.journal, data.train
    goes_on = (journal.ndata, journal.batch_size) == (train.ndata, train.batch_size)
    done = len(journal.unfinished.costs) if journal.unfinished and goes_on else 0
    model.step_index = model.epoch_index * train.nbatches + done


def _is_function(name: str | None) -> bool:
    return bool(name and model_source.file_of(name).endswith(".py"))


def _from_function(
    args: argparse.Namespace, wanted: dict[str, Any], source: str | None, saved: dict[str, Any]
) -> tuple[LoadedData, Model]:
    """What FILE.py:FUNCTION returns, with the state of the checkpoint `source` if there is one."""
    model, data, cost, optimizer = model_source.open_model(args.model)
    model.cost, model.optimizer = cost or model.cost, optimizer or model.optimizer
    if args.data or data is None:
        args.data = args.data or "digits"
        data = load_data(args, wanted, saved)
        args.batch_size = args.batch_size or model.be.bsz or recipes.batch_size_for(128, data)
    elif wanted:
        flag = next(iter(wanted)).replace("_", "-")
        raise ValueError(f"--{flag} is for --data, and {args.model} returns data of its own")
    else:
        data = data if isinstance(data, LoadedData) else _as_loaded(args.model, as_iterator(data))
        if args.batch_size not in (None, data.train.batch_size):
            raise ValueError(f"-z has no effect: {args.model} sets {data.train.batch_size} itself")
        args.batch_size = data.train.batch_size
    model.initialize(data.train)
    if source:
        model.load_params(source)
    return data, model


def _as_loaded(name: str, train: Any) -> LoadedData:
    """A bare iterator has nothing held out, and no record of how it was prepared."""
    count = getattr(train, "nclass", None)
    classes = [str(number) for number in range(count)] if count else None
    unknown = {"kind": "given", "vocabulary": None, "crop_to_box": False}
    return LoadedData(name, train, None, None, classes, unknown)


def _is_language_model(name: str | None) -> bool:
    return name in WORKLOADS and WORKLOADS[name].label_per_step


def _inherit(
    args: argparse.Namespace, wanted: dict[str, Any], run: dict[str, Any], source: str
) -> dict[str, Any]:
    """Take from a checkpoint the flags that are not given, and return the data options."""
    if (
        args.model
        and run["model"]
        and _without_folders(args.model) != _without_folders(run["model"])
    ):
        raise ValueError(f"{source} holds the model {run['model']}, and not {args.model}")
    for name in _PREPARATION:
        if name in wanted and str(wanted[name]) != str(run["data_options"].get(name)):
            raise ValueError(
                f"--{name.replace('_', '-')} cannot be changed: the model in {source} expects its "
                "data to be prepared as it was in training"
            )
    for name in _KEPT_FLAGS:
        if getattr(args, name) is None:
            setattr(args, name, run.get(name))
    inherit_data(args, run, source)
    return run["data_options"] | wanted


def is_trained_on(data: str, run: dict[str, Any], source: str) -> bool:
    """Is `data` the name or the path of the data of the checkpoint `source`?"""
    stored = run.get("data")
    if not stored or stored in CATALOG or data in CATALOG:
        return data == stored
    return is_same_file(data, run_files.found_path(stored, source))


def inherit_data(args: argparse.Namespace, run: dict[str, Any], source: str) -> None:
    """Take --data and -w from the checkpoint `source`, unless they are given."""
    if not args.data_dir and run.get("data_dir"):
        args.data_dir = run_files.found_path(run["data_dir"], source)
    if not args.data and (name := run.get("data")):
        args.data = name if name in CATALOG else run_files.found_path(name, source)
        if name not in CATALOG and not os.path.exists(args.data):
            raise FileNotFoundError(f"the data of {source} is no longer {args.data}: give --data")


def _data_for_a_new_model(
    args: argparse.Namespace, wanted: dict[str, Any]
) -> tuple[LoadedData, dict[str, Any]]:
    """Also chooses the model, if none is named."""
    defaults: dict[str, Any] = {}
    if args.model and len(shape := find_workload(args.model).in_shape) == 3:
        defaults["fallback_size"] = list(shape[1:])
        if not args.data and shape[1] > 8:  # the digits, enlarged to suit it
            defaults["image_size"] = min(shape[1], 64)
    data = load_data(args, defaults | wanted, {})
    args.model = args.model or recipes.choose_model(data)
    if "augment" not in wanted and (augment := recipes.augmentation_for(args.model, data)):
        defaults["augment"] = augment
        data.train.augment(augment)
    return data, defaults | wanted


def _fine_tuning(
    args: argparse.Namespace, wanted: dict[str, Any]
) -> tuple[LoadedData, Model, Recipe, dict[str, Any]]:
    name = args.pretrained = args.pretrained or args.model or "resnet18"
    size = wanted.pop("image_size", None)
    if size is not None and not str(size).isdecimal():
        raise ValueError(f"a pretrained model takes square images: --image-size N, not {size}")
    wanted = finetune.image_options(name, size and int(size)) | {"augment": "none"} | wanted
    data = load_data(args, wanted, {})
    if not data.classes:
        raise ValueError(f"--pretrained gives a classifier, and {data.name} has no classes")
    model = pretrained(name, classes=len(data.classes), input_shape=data.shape)
    args.model = args.model or name
    args.batch_size = args.batch_size or recipes.batch_size_for(32, data)
    rate = finetune.finetuning_optimizer(1, head_only=args.freeze == "").learning_rate
    return data, model, Recipe("adam", rate, "cosine", epochs=4), wanted


def _stored_data(args: argparse.Namespace) -> dict[str, str | None]:
    if not args.data and _is_function(args.model):
        return {"data": None}
    if (name := args.data or "digits") not in CATALOG:
        path = run_files.stored_path(name, args.save_path)
        return {"data": os.path.join(os.curdir, path) if path in CATALOG else path}
    folder = (
        args.data_dir and name != "digits" and run_files.stored_path(args.data_dir, args.save_path)
    )
    return {"data": name, "data_dir": folder or None}


def _without_folders(model: str) -> str:
    """A checkpoint holds the weights, so it need not say where they or the code came from."""
    return os.path.basename(os.path.normpath(model))
