"""Train a network on a data set, and report its errors on held-out data.

    neonish train                                a small convnet, on the digits that come with it
    neonish train --model mnist-cnn --data mnist -e 3
    neonish train --data my_photos/ -s run.h5    with a model that suits the data
    neonish train my_net.py:build --data t.csv   with the model that a function of yours returns
    neonish train --pretrained distilbert/distilbert-base-uncased --data reviews.csv -s run.h5
    neonish train -s run.h5 --resume             go on with that run, after any interruption

Each model has a recipe of its own, which is printed. Flags override its parts.
"""

from __future__ import annotations

import argparse
import io
import math
import os
import shlex
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import Any

from neonish import callbacks as stock
from neonish.callbacks import files
from neonish.cli import data_options, model_source, options, run_files
from neonish.cli.results import evaluate
from neonish.cli.session import Session, prepare
from neonish.distributed import launch
from neonish.models import Model
from neonish.models.recipes import OPTIMIZERS, SCHEDULES
from neonish.models.workloads import WORKLOADS
from neonish.outputs import claim_together
from neonish.training.position import identify
from neonish.transforms import MeanIoU, Misclassification
from neonish.workers import world


def configure(parser: argparse.ArgumentParser) -> None:
    count, positive, path = options.whole_number(0), options.whole_number(1), options.path
    switch: dict[str, Any] = {"action": "store_true", "default": None}  # None: as in the checkpoint

    model_source.add_model_arguments(parser, default="one that suits the data")
    add = parser.add_argument_group("fine-tuning").add_argument
    add(
        "--pretrained",
        nargs="?",
        const="",
        metavar="NAME",
        help="fine-tune --model's weights, or a model on the Hugging Face hub or in a folder",
    )
    add("--revision", metavar="NAME", help="a branch, tag or commit of that model's repository")
    add("--lora", type=positive, metavar="RANK", help="train only low-rank adapters, and the head")
    add("--freeze", nargs="?", const="", metavar="LAYER", help="train only the head, or past LAYER")

    data_options.add_data_options(parser, default=None)

    add = parser.add_argument_group("recipe (default: the model's)").add_argument
    add("-e", "--epochs", type=count, metavar="N", help="in all, counting a checkpoint's")
    add("--optimizer", choices=OPTIMIZERS, help="sgd has a momentum of 0.9")
    add("--lr", type=options.non_negative, metavar="RATE", help="the learning rate")
    add(
        "--schedule",
        choices=SCHEDULES,
        help="decay: times 0.85 after each epoch; step: times 0.1 at 1/2 and at 3/4 of the "
        "epochs; cosine: down to 0 at the end",
    )
    add("--warmup", type=count, metavar="STEPS", help="raise the rate from 0 over so many steps")
    add("--accumulate", type=positive, metavar="N", help="batches whose gradients make one step")
    add("--class-weight", choices=["balanced"], help="let each class count alike, however rare")
    add("--weight-decay", "--weight_decay", type=options.non_negative, metavar="RATE")

    add = parser.add_argument_group("checkpoints").add_argument
    add("-s", "--save_path", "--save-path", type=path, metavar="FILE", help="save here each epoch")
    add("--resume", action="store_true", help="go on from the checkpoint of -s, if there is one")
    add("--model_file", "--model-file", type=path, metavar="FILE", help="go on from this file")
    add("--serialize", type=positive, nargs="?", const=1, metavar="N", help="save every N epochs")
    add("--save-every", type=positive, metavar="STEPS", help="also save within an epoch")
    add("-H", "--history", type=positive, default=1, metavar="N", help="checkpoints to keep")
    add("--keep-best", **switch, help="end with the weights of the lowest validation loss")
    add("--patience", type=positive, metavar="N", help="stop after N evaluations without a new low")
    options.add_overwrite_option(parser)

    add = parser.add_argument_group("reports").add_argument
    add(
        "-eval",
        "--eval_freq",
        "--eval-freq",
        type=count,
        metavar="N",
        help="validate every N epochs (default: 1)",
    )
    add("-o", "--output_file", "--output-file", type=path, metavar="FILE", help="curves, as HDF5")
    add("--csv", type=path, metavar="FILE", help="a row for each epoch")
    add("--tensorboard", type=path, metavar="FOLDER", help="event files")
    add("--log-every", type=positive, metavar="STEPS", help="print a samples/sec line so often")
    add(
        "--no_progress_bar", "--no-progress-bar", action="store_true", help="no line for each epoch"
    )
    add("--summary", action="store_true", help="print the layers' shapes, parameters and FLOPs")
    add("--per-class", action="store_true", help="print each class's precision and recall")
    options.add_json_option(parser)

    options.add_backend_options(parser)
    parser.set_defaults(datatype=None)
    add = parser.add_argument_group("checking and workers").add_argument
    add("--check", action="store_true", help="first check every kernel on this model and data")
    add(
        "--on-fault",
        choices=("raise", "fallback"),
        default="raise",
        help="when a kernel proves wrong: stop (the default), or replace it and go on",
    )
    add("--no-audit", action="store_true", help="do not spot-check the kernels while training")
    add("--workers", type=positive, metavar="N", help="train data parallel in N processes")
    add("--sync-batch-norm", **switch, help="take batch statistics over all workers")


def run(args: argparse.Namespace) -> int:
    _name_the_model(args)
    if args.workers and args.workers != world().size:
        if world().size > 1:
            raise ValueError(f"--workers is {args.workers}, but this job has {world().size} ranks")
        run_files.claim_early(args).close()
        return launch(args.workers, ["-m", "neonish", *args.argv])
    args.claims.enter_context(claim_together(lambda: run_files.claim_early(args)))
    with ExitStack() as stack:
        if world().rank:
            stack.enter_context(redirect_stdout(io.StringIO()))
            warnings.simplefilter("ignore", UserWarning)  # rank 0 shows the same warnings
        elif args.json:
            stack.enter_context(redirect_stdout(sys.stderr))
        session = prepare(args)
        if args.class_weight and not session.data.classes:
            raise ValueError(f"--class-weight is for classes, and {session.data.name} has none")
        best_path = args.save_path
        if args.keep_best and not best_path:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="neonish-"))
            best_path = os.path.join(world().broadcast(folder), "best.h5")
        best = stock.SaveBestStateCallback(best_path) if args.keep_best else None
        callbacks = _callbacks(args, session, best)
        _announce(args, session)
        if args.check and (status := _check(session)):
            return status
        latest = run_files.latest(args)
        holds_another = latest and latest != session.source and os.path.exists(latest)
        results = _train(args, session, callbacks)
        if best:
            results |= _take_best(session.model, best)
        if latest and "best_epoch" in results:
            print(f"The model is in {args.save_path}.")
        elif holds_another and not results["costs"]:
            print(f"Nothing was trained, so {latest} is left as it was.")
        elif latest:
            print(f"The model is in {latest}.")
        results["results"] = evaluate(session.model, session.data, args.per_class)
    if args.json and world().rank == 0:
        options.print_json(results)
    return 0


def _name_the_model(args: argparse.Namespace) -> None:
    """Put MODEL into `args.model`, or if it is a checkpoint into `args.model_file`."""
    args.model = model_source.named_source(args) if args.source or args.model else None
    name = args.model or ""
    if name not in WORKLOADS and not name.endswith(".py") and os.path.isfile(name):
        if args.model_file:
            raise ValueError(f"give one checkpoint, not both {name} and {args.model_file}")
        args.model, args.model_file = None, name


def _announce(args: argparse.Namespace, session: Session) -> None:
    backend, data, model = session.backend, session.data, session.model
    summary = model.summary()
    size = f"{summary.parameters:,} parameters"
    if summary.trainable < summary.parameters:
        size += f", of which {summary.trainable:,} train"
    recipe = session.recipe.flags(session.steps) if session.recipe else session.optimizer
    extras = f" -z {args.batch_size} -r {args.rng_seed}"
    if args.patience:
        extras += f" --patience {args.patience}"
    if args.keep_best:
        extras += " --keep-best"
    if args.class_weight:
        extras += f" --class-weight {args.class_weight}"
    if args.lora:
        extras += f" --lora {args.lora}"
    if args.accumulate > 1:
        extras += f" --accumulate {args.accumulate}"
    if data.kind == "image" and (augment := model.metadata["run"]["data_options"].get("augment")):
        extras += f" --augment {augment}"
    where = [backend.name]
    if world().size > 1:
        where.append(f"{world().size} workers")
    if backend.name == "mkl":
        where.append(_counted(backend.threads, "thread"))
    where.append(backend.dtype.name if backend.precision == "fp32" else backend.precision)
    print(f"Data     {data}")
    print(f"Model    {args.model or session.source}: {size}")
    print(f"Recipe   {recipe}{extras}")
    print(f"Backend  {', '.join(where)}")
    if session.source:
        print(f"Resuming {session.source}, {_position(model)}")
    elif args.resume:
        print(f"Starting from the beginning, since there is no {args.save_path} yet")
    if args.summary:
        print(f"\n{summary}")
    print(flush=True)


def _position(model: Model) -> str:
    part = model.journal.unfinished
    steps = f" and {_counted(len(part.costs), 'step')}" if part and part.costs else ""
    return f"after {_counted(model.epoch_index, 'epoch')}{steps}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


class _ResumeHint(stock.Callback):
    """Prints the command that resumes. It repeats all flags: a checkpoint omits the backend's."""

    first_rank_only = True

    def __init__(self, argv: list[str]) -> None:
        super().__init__()
        self.argv = argv if "--resume" in argv else [*argv, "--resume"]

    def on_interrupt(self, callback_data: Any, model: Model) -> None:
        command = shlex.join(["neonish", *self.argv])
        print(f"Saved {_position(model)}. To go on: {command}", flush=True)


def _callbacks(
    args: argparse.Namespace, session: Session, best: stock.Callback | None
) -> stock.Callbacks:
    data = session.data
    eval_set = data.validation or data.test
    eval_freq = (1 if args.eval_freq is None else args.eval_freq) if eval_set else 0
    if (args.keep_best or args.patience) and not (data.validation and eval_freq):
        raise ValueError(
            "--keep-best and --patience go by the validation loss, so neither --validation nor "
            "-eval can be 0"
        )
    callbacks = stock.Callbacks(
        session.model,
        output_file=args.output_file,
        eval_freq=eval_freq,
        progress_bar=not args.no_progress_bar,
        eval_set=eval_set,
        metric=MeanIoU() if data.has_masks else Misclassification() if data.classes else None,
        overwrite=args.overwrite,
    )
    callbacks._inputs += run_files.inputs(args)
    if session.source and run_files.is_in_place(args, session.source):
        files.adopt(session.source, session.model)
    add = callbacks.add_callback
    if latest := run_files.latest(args):
        every: Any = args.serialize or 1
        # also save epoch 0, by which a restarted job recognises its logs
        if args.resume and every > 1:
            every = {0, *range(every - 1, args.epochs, every)}
        add(stock.SerializeModelCallback(latest, every, args.history, args.save_every))
        add(_ResumeHint(args.argv))
    if best:
        add(best)
    extras: tuple[tuple[Any, Any], ...] = (
        (args.patience, stock.PatienceCallback),
        (args.csv, stock.CSVLogCallback),
        # A job may restart before its first checkpoint. That is safe: event files are only added.
        (args.tensorboard, partial(stock.TensorBoardCallback, overwrite=args.resume)),
        (args.log_every, stock.SpeedometerCallback),
    )
    for wanted, kind in extras:
        if wanted:
            add(kind(wanted))
    return callbacks


def _check(session: Session) -> int:
    from neonish.cli.check import conclude
    from neonish.consistency import check

    report = check(
        session.model,
        session.data.train,
        cost=session.cost,
        optimizer=session.optimizer,
        backends=[session.backend],
        progress=sys.stderr.isatty(),
    )
    return conclude(report)


def _train(
    args: argparse.Namespace, session: Session, callbacks: stock.Callbacks
) -> dict[str, Any]:
    model, started = session.model, time.perf_counter()
    # `prepare` has checked that a finished run has nothing to train, which `fit` cannot tell.
    is_done = args.epochs <= model.epoch_index
    is_done = is_done and identify(session.data.train) not in model.journal.requests
    history = model.fit(
        session.data.train,
        session.cost,
        session.optimizer,
        0 if is_done else args.epochs,
        callbacks,
        audit=not args.no_audit,
        on_fault=args.on_fault,
        accumulate=args.accumulate,
        class_weight=args.class_weight,
    )
    seconds = time.perf_counter() - started
    if history.epochs:
        print(
            f"\nTrained for {seconds:.1f}s, of which {history.data_seconds:.1f}s waiting for data."
        )
    if model.finished:
        print(f"Stopped {_position(model)}: --patience {args.patience} has run out.")
    return {
        "model": args.model,
        "data": session.data.name,
        "backend": session.backend.name,
        "batch_size": args.batch_size,
        "accumulate": args.accumulate,
        "rng_seed": args.rng_seed,
        "recipe": session.recipe and asdict(session.recipe),
        "seconds": seconds,
        "epochs": [epoch.figures() for epoch in model.journal.epochs],
        "costs": history.costs,
    }


def _take_best(model: Model, saver: stock.SaveBestStateCallback) -> dict[str, Any]:
    world().barrier()  # the first rank has written it
    if not math.isfinite(saver.best_cost):  # a file at that path would be from another run
        warnings.warn("--keep-best has kept nothing: no epoch has a finite loss", stacklevel=1)
        return {}
    model.load_params(saver.best_path, load_states=False)
    best = model.journal.current
    print(f"Epoch {best.index} had the lowest validation loss, and its weights are kept.")
    world().barrier()
    return {"best_epoch": best.index}
