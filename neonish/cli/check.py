"""Check a model's training step on each backend, kernel by kernel, against float64.

MODEL is a workload's name, a checkpoint, or FILE.py:FUNCTION. The function takes no arguments, and
returns a model, or (model, data), to which it may add a cost and an optimizer. MODEL may also be a
reproducer that an earlier check wrote, whose kernel is then run again on this machine.

Without --data, and unless the function returns some, the data is random. The exit status is 1 if
there is a fault.
"""

from __future__ import annotations

import argparse
import os
import re
import runpy
import sys
from typing import Any

import numpy as np

from neonish import autograd
from neonish.backends import Backend, available_backends
from neonish.cli import data_options, options, recipes
from neonish.consistency import Report, check
from neonish.consistency.reproducer import is_reproducer, replay, save_reproducer
from neonish.core.trace import trace
from neonish.data import ArrayIterator
from neonish.layers import GeneralizedCost, Layer, LookupTable
from neonish.models import Model
from neonish.models.workloads import WORKLOADS
from neonish.transforms import CrossEntropyMulti, SumSquared

REPRODUCER = "neonish-reproducer.h5"
_BATCH_SIZE = 32  # for a model that has none of its own


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    workloads = ", ".join(WORKLOADS)
    add("source", nargs="?", metavar="MODEL", help=f"{workloads}, or a file (default: digits-cnn)")
    add("--model", metavar="MODEL", help="the same")
    add("--steps", type=options.whole_number(1), default=3, metavar="N", help="(default: 3)")
    add(
        "--reproducer",
        type=options.path,
        metavar="FILE",
        help=f"where to write a wrong kernel with its inputs (default: {REPRODUCER})",
    )
    add("--no-progress", "--no_progress_bar", action="store_true", help="show no progress bar")
    data_options.add_data_options(parser, default=None)
    options.add_backend_options(parser, several=True, default=None)
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if args.source and args.model:
        raise ValueError(f"give one model, not both {args.source} and {args.model}")
    source = os.path.expanduser(args.source or args.model or "digits-cnn")
    read = [("the model", re.sub(r"(?<=\.py):\w+$", "", source)), ("--data", args.data)]
    options.refuse_overwriting({"--reproducer": args.reproducer}, read)
    if source not in WORKLOADS and is_reproducer(source):
        if args.backend and len(args.backend) > 1:
            raise ValueError("a reproducer is replayed on one backend")
        report = replay(
            source, options.start_backend(args, args.backend[0]) if args.backend else None
        )
        _show(report, args.json)
        return int(not report.ok)

    size = WORKLOADS[source].batch_size if source in WORKLOADS else _BATCH_SIZE
    names = args.backend or _suitable_backends(args)
    backends = [options.start_backend(args, name, rng_seed=0, batch_size=size) for name in names]
    model, data, cost, optimizer = _subject(source, args, backends[-1])
    if model.be not in backends:  # the user's function has made its own, maybe with overrides
        backends = [be for be in backends if be.name != model.be.name] + [model.be]
    progress = False if args.no_progress else None
    report = check(model, data, cost, optimizer, backends, args.steps, progress=progress)
    return conclude(report, args.json, args.reproducer)


def conclude(report: Report, as_json: bool = False, path: str | None = None) -> int:
    """Print a report, write the reproducer of its fault, and return the exit status."""
    first = report.first
    if not (first and first.evidence):
        _show(report, as_json)
        return int(not report.ok)
    path = path or _unused_name(REPRODUCER)
    try:
        save_reproducer(first, path)
        report.reproducer = path
    finally:  # the finding matters more than the file
        _show(report, as_json)
    return 1


def _show(report: Report, as_json: bool) -> None:
    if as_json:
        options.print_json(report.as_dict())
    else:
        print(report)


def _unused_name(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    count = 1
    while os.path.lexists(name):
        count += 1
        name = f"{stem}-{count}{suffix}"
    return name


def _suitable_backends(args: argparse.Namespace) -> list[str]:
    if args.datatype == "f64":
        return ["cpu"]
    is_for_gpu = args.datatype == "f16" or args.precision not in (None, "fp32")
    return ["gpu"] if is_for_gpu else available_backends()


def _subject(source: str, args: argparse.Namespace, backend: Backend) -> tuple[Any, ...]:
    """The model, the data, the cost and the optimizer."""
    data: Any
    cost = optimizer = data = None
    samples = args.steps * (backend.bsz or _BATCH_SIZE)
    if source in WORKLOADS:
        workload = WORKLOADS[source]
        if args.data:
            loaded = data_options.load_from_args(args)
            model, cost = recipes.build_model(source, loaded), recipes.cost_for(loaded)
            return model, loaded.train, cost, workload.optimizer()
        data = ArrayIterator(*workload.random_data(samples), workload.classes)
        return workload.model(), data, GeneralizedCost(CrossEntropyMulti()), workload.optimizer()

    file, _, function = source.rpartition(":")
    if file.endswith(".py"):
        model, data, cost, optimizer = _call(file, function)
    elif source.endswith(".py"):
        raise ValueError(f"name the function that makes the model, as in {source}:build")
    elif os.path.exists(source):
        model = Model(source)
    else:
        raise ValueError(
            f"{source!r} is neither a file nor FILE.py:FUNCTION nor one of {', '.join(WORKLOADS)}"
        )
    with model.be:
        if args.data:
            known = {key: model.metadata.get(key) for key in ("preprocessing", "classes")}
            data = data_options.load_from_args(args, **known).train
        elif data is None:
            data = _random_data(model, samples, backend.bsz)
    labelled = getattr(data, "nclass", 1) is not None
    usual_cost = GeneralizedCost(CrossEntropyMulti() if labelled else SumSquared())
    return model, data, cost or model.cost or usual_cost, optimizer


def _call(file: str, function: str) -> tuple[Any, ...]:
    folder = os.path.dirname(os.path.abspath(file))
    sys.path.insert(0, folder)  # as for a script, so that it finds its neighbours
    try:
        defined = runpy.run_path(file)
        if not callable(defined.get(function)):
            raise ValueError(f"{file} has no function {function!r}")
        returned = defined[function]()
    finally:
        sys.path.remove(folder)
    model, *rest = returned if isinstance(returned, tuple) and returned else (returned,)
    if not isinstance(model, (Layer, list)) or len(rest) > 3:
        raise TypeError(
            f"{function}() must return a model, or (model, data[, cost[, optimizer]]), not a "
            f"{type(returned).__name__}"
        )
    return model if isinstance(model, Model) else Model(model), *rest, *[None] * (3 - len(rest))


def _random_data(model: Model, samples: int, batch_size: int | None) -> ArrayIterator:
    """Inputs of the shape that the model was built for, with labels if it ends in a softmax."""
    if not isinstance(model.in_shape, tuple):
        raise ValueError("the model needs data to be checked on: give --data, or return some too")
    rng, shape = np.random.RandomState(0), (samples, *model.in_shape)
    first = next((layer for layer in model.walk() if layer.has_params), None)
    x = rng.standard_normal(shape).astype(np.float32)
    if isinstance(first, LookupTable):
        x = rng.randint(first.vocab_size, size=shape).astype(np.int32)
    with autograd.predict_mode():
        y, *others = trace(model.be, model, x).results
    if others:
        raise ValueError("a model with several outputs needs a function that returns its data too")
    if y.logits and y.logits[0] == "softmax":
        labels = rng.randint(y.shape[-1], size=y.shape[:-1])
        return ArrayIterator(x, labels, y.shape[-1], batch_size=batch_size)
    targets = rng.uniform(size=y.shape).astype(np.float32)
    return ArrayIterator(x, targets, make_onehot=False, batch_size=batch_size)
