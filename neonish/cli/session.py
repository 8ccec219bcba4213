"""Set up a training run from the flags of `neonish train` and any checkpoint that it resumes."""

from __future__ import annotations

import argparse
import math
import secrets
from dataclasses import asdict, dataclass
from typing import Any

from neonish.backends import Backend
from neonish.cli import data_options, model_source, options, remembered, run_files
from neonish.cli.characters import load_characters
from neonish.cli.remembered import RECIPE_FLAGS
from neonish.data import LoadedData, as_iterator, load
from neonish.distributed import sync_batch_norm
from neonish.formats.checkpoint import stored_graph
from neonish.layers import GeneralizedCost
from neonish.models import Model, finetune, freeze, recipes
from neonish.models.hub import PretrainedInfo, Repository
from neonish.models.recipes import Recipe
from neonish.models.workloads import WORKLOADS, find_workload
from neonish.optimizers import Optimizer
from neonish.training.position import identify, is_other_data
from neonish.workers import world


@dataclass
class Session:
    """Everything that `fit` needs. `recipe` is None if the optimizer is a checkpoint's own."""

    backend: Backend
    data: LoadedData
    model: Model
    cost: GeneralizedCost
    optimizer: Optimizer
    recipe: Recipe | None
    steps: int  # in an epoch
    source: str | None  # the file that the model was loaded from


def prepare(args: argparse.Namespace) -> Session:
    """Build the session, and fill in `args` with every choice that was left open."""
    source = run_files.starting_point(args)
    saved = run_files.metadata_of(source) if source else {}
    wanted = data_options.given_options(args)
    asked = {name: vars(args)[name] for name in RECIPE_FLAGS if vars(args)[name] is not None}
    run = saved.get("run", {})
    if source and args.pretrained is not None and not run.get("pretrained"):
        raise ValueError(f"--pretrained would replace the model in {source}; give only one of them")
    for flag in ("lora", "revision"):
        is_misplaced = source or args.pretrained is None
        if is_misplaced and (value := vars(args)[flag]) and value != run.get(flag):
            raise ValueError(f"--{flag} {value} is for the start of a run with --pretrained")
    has_function = _is_function(args.model)  # as named now, and not by a checkpoint
    if has_function and args.pretrained is not None:
        raise ValueError(f"--pretrained would replace the model of {args.model}; give only one")
    watches_loss = args.keep_best or args.patience  # as asked now, and not by a checkpoint
    if run:
        wanted = remembered.inherit(args, wanted, run, str(source))
    args.datatype = args.datatype or "f32"
    args.accumulate = args.accumulate or 1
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
        args.batch_size = args.batch_size or model.journal.batch_size // args.accumulate or 128
        usual = recipes.recipe_for(args.model, data)
        usual = recipes.fine_tuning_recipe(model) if PretrainedInfo.of(model) else usual
    elif args.pretrained is not None:
        data, model, wanted = _fine_tuning(args, wanted)
        usual = recipes.fine_tuning_recipe(model)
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

    is_other = bool(source) and is_other_data(model.journal, identify(data.train))
    if source and _starts_anew(args, data, is_other, saved, source):
        model.start_new_run()
    elif source:
        require_known_split(model, data, source)

    steps = math.ceil(data.train.nbatches / args.accumulate)
    if "optimizer" in run:
        usual = Recipe(**{name: run[name] for name in RECIPE_FLAGS})
    if "optimizer" not in run or not model.journal.ndata:
        usual = usual.for_steps(steps, data)
    recipe: Recipe | None = None
    if model.optimizer and "optimizer" not in run and asked.keys() <= {"epochs"}:
        optimizer, args.epochs = model.optimizer, asked.get("epochs", usual.epochs)
    else:
        recipe = usual.overridden(**asked)
        optimizer = recipe.make_optimizer(steps)
        vars(args).update(asdict(recipe))
        _recount_steps(model, optimizer, data, args.accumulate)
    if not watches_loss and (args.eval_freq == 0 or not data.validation):
        args.keep_best = args.patience = None
    elif recipes.is_tabular(data) and not (source or "epochs" in asked or args.history > 1):
        args.keep_best, args.patience = True, args.patience or recipes.PATIENCE
    if source and 0 < args.epochs <= model.epoch_index:
        _require_nothing_asked(args, model, is_other, bool(asked), source)

    if not has_function:
        args.data = args.data or "digits"
    kept = remembered.record(args, wanted) | {
        "backend": backend.name,
        "precision": backend.precision,
    }
    if not recipe:
        del kept["optimizer"]
    if data.kind != "given":
        model.metadata |= data.metadata
    model.metadata["run"] = kept
    cost = model.cost or recipes.cost_for(data)
    return Session(backend, data, model, cost, optimizer, recipe, steps, source)


def load_data(
    args: argparse.Namespace, wanted: dict[str, Any], trained: dict[str, Any]
) -> LoadedData:
    """The data of --data, prepared as that of a model with the metadata `trained` was."""
    if _is_language_model(trained.get("run", {}).get("model") or getattr(args, "model", None)):
        return load_characters(args.data, WORKLOADS["gpt-mini"].in_shape[0], wanted, trained)
    data = load(
        args.data or "digits", args.data_dir, workers=args.data_workers, like=trained, **wanted
    )
    options.protect_data_files(args, data.train)
    return data


def _starts_anew(
    args: argparse.Namespace, data: LoadedData, is_other: bool, saved: dict[str, Any], source: str
) -> bool:
    """True if another run's model is to train on different data, not its own moved or grown."""
    if run_files.is_in_place(args, source):
        return False
    if data._seen_before:  # such as a part of its samples, under another path
        run = saved.get("run")
        return bool(is_other and run and not remembered.is_trained_on(args.data, run, source))
    if "run" in saved and "split" not in saved:  # the path is all that is known of its samples
        return not remembered.is_trained_on(args.data, saved["run"], source)
    return is_other


def _require_nothing_asked(
    args: argparse.Namespace, model: Model, is_other: bool, has_recipe: bool, source: str
) -> None:
    """A finished run may be rerun or evaluated, but a request to train it further is an error."""
    is_rerun = run_files.is_in_place(args, source) and (args.resume or not has_recipe)
    if is_other or (not is_rerun and (has_recipe or args.save_path)):
        raise ValueError(
            f"nothing would be trained{' on the changed data' * is_other}: -e {args.epochs} is a "
            f"total, and {source} has {model.epoch_index} epochs. Give a larger -e, or -e 0 to "
            "evaluate it"
        )


def require_known_split(model: Model, data: LoadedData, source: str) -> None:
    """A checkpoint without a record of its split can repeat it only for the very same samples."""
    before, now = model.journal.ndata, data.train.ndata
    if "split" not in model.metadata and data.validation and before not in (0, now):
        raise ValueError(
            f"{source} was trained on {before:,} samples and now there are {now:,}, and it does "
            "not record which were held out: restore the data, or give --validation 0"
        )


def _recount_steps(model: Model, optimizer: Optimizer, data: LoadedData, accumulate: int) -> None:
    """Recount the steps done at this run's batch size, which the schedule assumes."""
    journal, train = model.journal, data.train
    is_same_size = (journal.ndata, journal.batch_size) == (
        train.ndata,
        train.batch_size * accumulate,
    )
    done = len(journal.unfinished.costs) if journal.unfinished and is_same_size else 0
    model.step_index = model.epoch_index * math.ceil(train.nbatches / accumulate) + done
    optimizer.adopt(model.parameters().existing())
    optimizer.steps = model.step_index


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


def _data_for_a_new_model(
    args: argparse.Namespace, wanted: dict[str, Any]
) -> tuple[LoadedData, dict[str, Any]]:
    """Load the data for a new model, and choose the model if none is named."""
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
) -> tuple[LoadedData, Model, dict[str, Any]]:
    name = args.pretrained = args.pretrained or args.model or "resnet18"
    repository = Repository(name, args.revision)
    wanted = finetune.data_options(PretrainedInfo.read(repository), wanted)
    if "tokenizer" in wanted and not args.data:
        raise ValueError(f"{name} takes texts: give a file of them as --data")
    data = load_data(args, wanted, {})
    model = finetune.model_for(repository, data, args.lora, args.freeze)
    args.model = args.model or name
    args.batch_size = args.batch_size or recipes.fine_tuning_batch_size(data)
    wanted.pop("tokenizer", None)  # the preprocessing has it
    return data, model, wanted
