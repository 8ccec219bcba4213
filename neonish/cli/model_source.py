"""The models that a command can be given: a workload's name, a checkpoint, or FILE.py:FUNCTION."""

from __future__ import annotations

import argparse
import os
import re
import runpy
import sys
from typing import Any, NamedTuple

import numpy as np

from neonish import autograd
from neonish.cli import data_options
from neonish.core.trace import trace
from neonish.data import ArrayIterator
from neonish.layers import GeneralizedCost, Layer
from neonish.models import Model, recipes
from neonish.models.workloads import WORKLOADS
from neonish.optimizers import GradientDescentMomentum, Optimizer
from neonish.transforms import CrossEntropyMulti, SumSquared

_BATCH_SIZE = 32  # for a model without a default of its own


class Setup(NamedTuple):
    """A model, and as much as is known of what it trains with."""

    model: Model
    data: Any = None
    cost: GeneralizedCost | None = None
    optimizer: Optimizer | None = None


def add_model_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    """Add MODEL and --model, of which `named_source` returns the one that was given."""
    choices = f"{', '.join(WORKLOADS)}, a checkpoint or FILE.py:FUNCTION"
    parser.add_argument(
        "source", nargs="?", metavar="MODEL", help=f"{choices} (default: {default})"
    )
    parser.add_argument("--model", metavar="MODEL", help="the same")
    parser.set_defaults(default_source=default)


def named_source(args: argparse.Namespace) -> str:
    if args.source and args.model:
        raise ValueError(f"give one model, not both {args.source} and {args.model}")
    return os.path.expanduser(args.source or args.model or args.default_source)


def file_of(source: str) -> str:
    """The file that `open_model` reads."""
    return re.sub(r"(?<=\.py):\w+$", "", source)


def usual_batch_size(source: str) -> int:
    return WORKLOADS[source].batch_size if source in WORKLOADS else _BATCH_SIZE


def open_model(source: str) -> Setup:
    """A checkpoint's model, or what FILE.py:FUNCTION returns, made on the current backend."""
    file, _, function = source.rpartition(":")
    if file.endswith(".py"):
        return _call(file, function)
    if source.endswith(".py"):
        raise ValueError(f"name the function that makes the model, as in {source}:build")
    if not os.path.exists(source):
        raise ValueError(
            f"{source!r} is neither a file nor FILE.py:FUNCTION nor one of {', '.join(WORKLOADS)}"
        )
    return Setup(Model(source))


def complete_setup(source: str, args: argparse.Namespace, batches: int) -> Setup:
    """Everything for a trial step. Unless --data or the function gives data, the data is random."""
    samples = batches * (args.batch_size or usual_batch_size(source))
    if source in WORKLOADS:
        workload = WORKLOADS[source]
        if args.data:
            loaded = data_options.load_from_args(args)
            model, cost = recipes.build_model(source, loaded), recipes.cost_for(loaded)
            return Setup(model, loaded.train, cost, workload.optimizer())
        random = ArrayIterator(*workload.random_data(samples), workload.classes)
        cost = GeneralizedCost(CrossEntropyMulti())
        return Setup(workload.model(), random, cost, workload.optimizer())

    model, data, own_cost, optimizer = open_model(source)
    with model.be:
        if args.data:
            data = data_options.load_from_args(args, like=model.metadata).train
        elif data is None:
            data = _random_data(model, samples, samples // batches)
    labelled = getattr(data, "nclass", 1) is not None
    usual_cost = GeneralizedCost(CrossEntropyMulti() if labelled else SumSquared())
    optimizer = optimizer or model.optimizer or GradientDescentMomentum(0.01, 0.9)
    return Setup(model, data, own_cost or model.cost or usual_cost, optimizer)


def _call(file: str, function: str) -> Setup:
    folder = os.path.dirname(os.path.abspath(file))
    sys.path.insert(0, folder)  # as for a script, so that it can import the files beside it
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
    return Setup(model if isinstance(model, Model) else Model(model), *rest)


def _random_data(model: Model, samples: int, batch_size: int) -> ArrayIterator:
    """Inputs of the shape that the model was built for, with labels if it ends in a softmax."""
    if not isinstance(model.in_shape, tuple):
        raise ValueError("the model needs data to run on: give --data, or return some too")
    rng, shape = np.random.RandomState(0), (samples, *model.in_shape)
    first = next((layer for layer in model.walk() if layer.has_params), None)
    x = rng.standard_normal(shape).astype(np.float32)
    if tokens := getattr(first, "vocab_size", None):
        x = rng.randint(tokens, size=shape).astype(np.int32)
    with autograd.predict_mode():
        y, *others = trace(model.be, model, x).results
    if others:
        raise ValueError("a model with several outputs needs a function that returns its data too")
    if y.logits and y.logits[0] == "softmax":
        labels = rng.randint(y.shape[-1], size=y.shape[:-1])
        return ArrayIterator(x, labels, y.shape[-1], batch_size=batch_size)
    targets = rng.uniform(size=y.shape).astype(np.float32)
    return ArrayIterator(x, targets, make_onehot=False, batch_size=batch_size)
