"""Train a network on a data set, and report its errors on held-out data.

    neonish train                                a small convnet, on the digits that come with it
    neonish train --model mnist-cnn --data mnist -e 3
    neonish train --data my_photos/ -s run.h5    with a model that suits the data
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
from typing import Any

import numpy as np

from neonish import callbacks as stock
from neonish.cli import data_options, options
from neonish.cli.recipes import OPTIMIZERS, SCHEDULES
from neonish.cli.session import Session, latest_path, prepare
from neonish.core.workers import world
from neonish.distributed import launch
from neonish.models import Model
from neonish.models.workloads import WORKLOADS
from neonish.transforms import Misclassification

TOP_K = (1, 3, 5)


def configure(parser: argparse.ArgumentParser) -> None:
    count, positive, path = options.whole_number(0), options.whole_number(1), options.path
    switch: dict[str, Any] = {"action": "store_true", "default": None}  # None: as in the checkpoint

    add = parser.add_argument_group("model").add_argument
    add("--model", help=f"{', '.join(WORKLOADS)} (default: one that suits the data)")
    add(
        "--pretrained",
        nargs="?",
        const="",
        metavar="NAME",
        help="fine-tune --model's weights, or a ResNet on the Hugging Face hub or in a folder",
    )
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
    if args.workers and args.workers != world().size:
        if world().size > 1:
            raise ValueError(f"--workers is {args.workers}, but this job has {world().size} ranks")
        return launch(args.workers, ["-m", "neonish", *args.argv])
    _check_outputs(args)
    with ExitStack() as stack:
        if world().rank:
            stack.enter_context(redirect_stdout(io.StringIO()))
            warnings.simplefilter("ignore", UserWarning)  # the first rank has the same ones
        elif args.json:
            stack.enter_context(redirect_stdout(sys.stderr))
        session = prepare(args)
        best_path = args.save_path
        if args.keep_best and not best_path:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="neonish-"))
            best_path = os.path.join(world().broadcast(folder), "best.h5")
        best = stock.SaveBestStateCallback(best_path) if args.keep_best else None
        callbacks = _callbacks(args, session, best)
        _announce(args, session)
        if args.check and (status := _check(session)):
            return status
        latest = _latest(args)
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
        results |= _evaluate(args, session)
    if args.json and world().rank == 0:
        options.print_json(results)
    return 0


def _latest(args: argparse.Namespace) -> str | None:
    """Where the latest state is saved."""
    return args.save_path and (latest_path(args.save_path) if args.keep_best else args.save_path)


def _check_outputs(args: argparse.Namespace) -> None:
    if not args.save_path and (args.serialize or args.save_every or args.history > 1):
        raise ValueError("--serialize, --save-every and --history need a file to save to: -s")
    written = {"-s": args.save_path, "-o": args.output_file, "--csv": args.csv}
    read = [("--data", args.data), ("--model_file", args.model_file)]
    options.refuse_overwriting(written, read, allowed=("-s", "--model_file"))


def _announce(args: argparse.Namespace, session: Session) -> None:
    backend, data, model = session.backend, session.data, session.model
    summary = model.summary()
    size = f"{summary.parameters:,} parameters"
    if summary.trainable < summary.parameters:
        size += f", of which {summary.trainable:,} train"
    recipe = session.recipe.flags(data.train.nbatches) if session.recipe else session.optimizer
    extras = f" -z {args.batch_size} -r {args.rng_seed}"
    if augment := model.metadata["run"]["data_options"].get("augment"):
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


class _Farewell(stock.Callback):
    """Says how to go on: with the same flags, since a checkpoint leaves out the backend's."""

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
        metric=Misclassification() if data.classes else None,
    )
    add = callbacks.add_callback
    if latest := _latest(args):
        add(
            stock.SerializeModelCallback(latest, args.serialize or 1, args.history, args.save_every)
        )
        add(_Farewell(args.argv))
    if best:
        add(best)
    extras: tuple[tuple[Any, Any], ...] = (
        (args.patience, stock.PatienceCallback),
        (args.csv, stock.CSVLogCallback),
        (args.tensorboard, stock.TensorBoardCallback),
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
    history = model.fit(
        session.data.train,
        session.cost,
        session.optimizer,
        args.epochs,
        callbacks,
        audit=not args.no_audit,
        on_fault=args.on_fault,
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
        "rng_seed": args.rng_seed,
        "recipe": session.recipe and asdict(session.recipe),
        "seconds": seconds,
        "epochs": [epoch.figures() for epoch in model.journal.epochs],
        "costs": history.costs,
    }


def _take_best(model: Model, saver: stock.SaveBestStateCallback) -> dict[str, Any]:
    world().barrier()  # the first rank has written it
    if math.isfinite(saver.best_cost):  # or else a file there is another run's
        model.load_params(saver.best_path, load_states=False)
        best = model.journal.current
        print(f"Epoch {best.index} had the lowest validation loss, and its weights are kept.")
        world().barrier()
        return {"best_epoch": best.index}
    warnings.warn("--keep-best has kept nothing: no epoch has been validated", stacklevel=1)
    return {}


def _evaluate(args: argparse.Namespace, session: Session) -> dict[str, Any]:
    model, data = session.model, session.data.held_out or session.data.train
    part = "training" if data is session.data.train else data.name
    results: dict[str, Any] = {"part": part, "samples": data.ndata}
    if not session.data.classes:
        targets = np.concatenate([t for _, t in data.batches()]).astype(np.float64)
        errors = model.get_outputs(data).ravel() - targets.ravel()
        results |= {"rmse": np.sqrt(np.mean(errors**2)), "mae": np.mean(np.abs(errors))}
        print(f"On the {data.ndata:,} {part} samples:")
        print(f"Root mean squared error {results['rmse']:.5g}")
        print(f"Mean absolute error {results['mae']:.5g}")
        return {"results": results}
    report = model.classification_report(data)
    if args.per_class:
        print(f"\n{report}\n")
    print(f"On the {data.ndata:,} {part} samples the accuracy is {1 - report.error():.2%}.")
    for k in TOP_K:
        print(f"Top-{k} error {report.error(k):.2%}")
    results |= {"accuracy": 1 - report.error()} | {f"top{k}_error": report.error(k) for k in TOP_K}
    return {"results": results | {"classes": report.rows()}}
