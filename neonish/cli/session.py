"""From the flags of `neonish train`, and the checkpoint that it goes on from, to a run."""

from __future__ import annotations

import argparse
import os
import secrets
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from neonish.backends import Backend
from neonish.cli import data_options, options, recipes
from neonish.cli.characters import load_characters
from neonish.cli.recipes import Recipe
from neonish.core.workers import world
from neonish.data import LoadedData, load
from neonish.data.catalog import CATALOG
from neonish.distributed import sync_batch_norm
from neonish.formats.checkpoint import Checkpoint
from neonish.layers import GeneralizedCost
from neonish.models import Model, finetune, freeze, pretrained
from neonish.models.files import open_saved
from neonish.models.workloads import WORKLOADS, find_workload
from neonish.optimizers import Optimizer

_RECIPE_FLAGS = tuple(field.name for field in fields(Recipe))
#: What a checkpoint remembers of the command, so that a resumed run need not repeat it.
_KEPT_FLAGS = (
    *("model", "data", "data_dir", "batch_size", "rng_seed", *_RECIPE_FLAGS),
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


def latest_path(save_path: str) -> str:
    """With --keep-best, where the latest state goes, since -s names the best."""
    return str(Path(save_path).with_stem(f"{Path(save_path).stem}.last"))


def prepare(args: argparse.Namespace) -> Session:
    """Also fills in `args` with every choice that was left open."""
    source = _starting_point(args)
    saved = _metadata(source) if source else {}
    wanted = data_options.given_options(args)
    asked = {name: vars(args)[name] for name in _RECIPE_FLAGS if vars(args)[name] is not None}
    run = saved.get("run", {})
    if source and args.pretrained is not None and not run.get("pretrained"):
        raise ValueError(f"--pretrained would replace the model in {source}; give only one of them")
    if run:
        wanted = _inherit(args, wanted, run, str(source))
    if args.rng_seed is None:
        args.rng_seed = world().broadcast(secrets.randbelow(10**6))
    if args.model and not (source or args.pretrained is not None):
        find_workload(args.model)
    backend = options.start_backend(args)

    if source:
        model = Model(source)
        if args.rng_seed != run.get("rng_seed", args.rng_seed):
            model.journal.seed = None  # another seed has been asked for
        data = load_data(args, wanted, saved)
        model.initialize(data.train)
        args.batch_size = args.batch_size or model.journal.batch_size or 128
        usual = recipes.recipe_for(args.model, data)
    elif args.pretrained is not None:
        data, model, usual, wanted = _fine_tuning(args, wanted)
    else:
        data, wanted = _data_for_a_new_model(args, wanted)
        model = recipes.build_model(args.model, data)
        args.batch_size = args.batch_size or recipes.batch_size_for(args.model, data)
        usual = recipes.recipe_for(args.model, data)
    backend.bsz = args.batch_size
    if args.freeze is not None:
        freeze(model, args.freeze or None)
    if args.sync_batch_norm:
        sync_batch_norm(model)

    steps = data.train.nbatches
    if "optimizer" in run:
        usual = Recipe(**{name: run[name] for name in _RECIPE_FLAGS})
    elif args.pretrained is None:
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
    kept |= {"data": _anchored(args.data or "digits"), "data_options": wanted}
    kept |= {"data_dir": args.data_dir and os.path.abspath(args.data_dir), "backend": backend.name}
    model.metadata |= {"classes": data.classes, "preprocessing": data.preprocessing, "run": kept}
    cost = model.cost or recipes.cost_for(data)
    return Session(backend, data, model, cost, optimizer, recipe, source)


def load_data(
    args: argparse.Namespace, wanted: dict[str, Any], trained: dict[str, Any]
) -> LoadedData:
    """The data of --data, prepared as that of a model with the metadata `trained` was."""
    if _is_language_model(trained.get("run", {}).get("model") or getattr(args, "model", None)):
        return load_characters(args.data, WORKLOADS["gpt-mini"].in_shape[0], wanted, trained)
    known = {key: trained.get(key) for key in ("preprocessing", "classes")}
    return load(args.data or "digits", args.data_dir, workers=args.data_workers, **known, **wanted)


def _recount_steps(model: Model, data: LoadedData) -> None:
    """A recipe's schedule counts steps of this run's size, whatever the checkpoint's were."""
    journal, train = model.journal, data.train
    goes_on = (journal.ndata, journal.batch_size) == (train.ndata, train.batch_size)
    done = len(journal.unfinished.costs) if journal.unfinished and goes_on else 0
    model.step_index = model.epoch_index * train.nbatches + done


def _is_language_model(name: str | None) -> bool:
    return name in WORKLOADS and WORKLOADS[name].label_per_step


def _starting_point(args: argparse.Namespace) -> str | None:
    """With --resume, the run's latest checkpoint if there is one yet. Else --model_file."""
    if not args.resume:
        return args.model_file
    if not args.save_path:
        raise ValueError("--resume goes on from the checkpoint of -s, so it needs that flag too")
    best, latest = args.save_path, latest_path(args.save_path)
    if not os.path.exists(best):
        return latest if os.path.exists(latest) else args.model_file
    if not os.path.exists(latest):
        return best
    keeps_best = _metadata(best).get("run", {}).get("keep_best")
    return latest if keeps_best or os.path.getmtime(latest) > os.path.getmtime(best) else best


def _metadata(path: str) -> dict[str, Any]:
    saved = open_saved(path)
    return saved.metadata if isinstance(saved, Checkpoint) else {}


def _inherit(
    args: argparse.Namespace, wanted: dict[str, Any], run: dict[str, Any], source: str
) -> dict[str, Any]:
    """Take from a checkpoint the flags that are not given, and return the data options."""
    if args.model and run["model"] and args.model != run["model"]:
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
    return run["data_options"] | wanted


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
    wanted = finetune.image_options(name, size and int(size)) | {"augment": "flip"} | wanted
    data = load_data(args, wanted, {})
    if not data.classes:
        raise ValueError(f"--pretrained gives a classifier, and {data.name} has no classes")
    model = pretrained(name, classes=len(data.classes), input_shape=data.shape)
    args.model, args.batch_size = args.model or name, args.batch_size or 32
    rate = finetune.finetuning_optimizer(1, head_only=args.freeze == "").learning_rate
    return data, model, Recipe("adam", rate, "cosine", epochs=4), wanted


def _anchored(name: str) -> str:
    """A path that holds from any working directory."""
    return name if name in CATALOG else os.path.abspath(name)
