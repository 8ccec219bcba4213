"""Draw the curves of one or more runs, a confusion matrix, or the time that each layer takes.

neonish plot run.h5                         costs and metrics; also from -o's file or --csv's
neonish plot cpu.h5 mkl.h5 -o both.svg      several runs on one chart
neonish plot run.h5 --confusion             on the run's held-out data, or that of --data
neonish plot run.h5 --timing -b cpu,mkl     measured now; or give `bench --layers --json`'s file
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from neonish.benchmark import measure
from neonish.cli import data_options, options
from neonish.cli.session import load_data
from neonish.data import ArrayIterator
from neonish.models import Model
from neonish.visualizations import figures
from neonish.visualizations.data import read_curves


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=options.path, metavar="FILE")
    add(
        *("-o", "--output"),
        type=options.path,
        metavar="FILE",
        help=".png, .svg or .pdf (default: curves.png, confusion.png or timing.png)",
    )
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--confusion", action="store_true", help="draw a checkpoint's confusion matrix")
    kind("--timing", action="store_true", help="draw each layer's share of a training step")
    add("--axis", choices=("epoch", "minibatch"), default="epoch", help="for the curves")
    add("--log", action="store_true", help="a logarithmic scale, even for a narrow range")
    add("--labels", type=options.names, metavar="NAME[,NAME...]", help="for the runs")
    data_options.add_data_options(parser, default=None)
    options.add_backend_options(parser, several=True)


def run(args: argparse.Namespace) -> int:
    is_timing = args.timing or all(map(_is_json, args.files))
    kind = "confusion" if args.confusion else "timing" if is_timing else "curves"
    output = args.output or f"{kind}.png"
    figures.file_format(output)
    options.refuse_overwriting({"-o": output}, [("an input", file) for file in args.files])
    labels = args.labels or _labels(args.files)
    if len(set(labels)) != len(args.files):
        raise ValueError(f"{len(args.files)} files need as many different labels, not {labels}")
    draw = {"curves": _curves, "confusion": _confusion, "timing": _timing}[kind]
    figures.save_figure(draw(args, dict(zip(labels, args.files, strict=True))), output)
    print(f"Wrote {output}")
    return 0


def _labels(files: list[str]) -> list[str]:
    """As short as tells the files apart."""
    stems = [Path(file).stem for file in files]
    return stems if len(set(stems)) == len(files) else files


def _is_json(file: str) -> bool:
    with open(file, "rb") as content:
        return content.read(64).lstrip().startswith(b"{")


def _curves(args: argparse.Namespace, files: dict[str, str]) -> Any:
    in_epochs = args.axis == "epoch"
    runs = {label: read_curves(file, in_epochs) for label, file in files.items()}
    return figures.curves_figure(runs, "Epochs" if in_epochs else "Steps", args.log)


def _confusion(args: argparse.Namespace, files: dict[str, str]) -> Any:
    if len(files) > 1 or len(args.backend) > 1:
        raise ValueError("--confusion takes one checkpoint and one backend")
    ((label, file),) = files.items()
    options.start_backend(args, args.backend[0])
    model = Model(file, weights_only=True)
    trained = model.metadata.get("run", {})
    args.data = args.data or trained.get("data")
    args.data_dir = args.data_dir or trained.get("data_dir")
    if not args.data:
        raise ValueError(f"{file} does not say what data it was trained on: give --data")
    wanted = trained.get("data_options", {}) | data_options.given_options(args)
    data = load_data(args, wanted, model.metadata)
    if not data.classes:
        raise ValueError(f"a confusion matrix needs classes, and {data.name} has none")
    part = data.held_out or data.train
    report = model.classification_report(part, data.classes)
    return figures.confusion_figure(report.confusion, report.classes, f"{label}, {part.name} data")


def _timing(args: argparse.Namespace, files: dict[str, str]) -> Any:
    profiles: dict[str, list[dict[str, Any]]] = {}
    for label, file in files.items():
        found = _read_profiles(file) if _is_json(file) else _measure_profiles(args, file)
        profiles |= {f"{label} on {backend}": rows for backend, rows in found.items()}
    return figures.timing_figure(profiles)


def _read_profiles(file: str) -> dict[str, list[dict[str, Any]]]:
    try:
        results = json.loads(Path(file).read_bytes())["backends"]
        return {
            backend: [
                {"layer": str(row["layer"]), "phase": str(row["phase"]), "ms": float(row["ms"])}
                for row in result["layers"]
            ]
            for backend, result in results.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(f"{file} is not the output of `neonish bench --layers --json`") from None


def _measure_profiles(args: argparse.Namespace, file: str) -> dict[str, list[dict[str, Any]]]:
    """Of a training step on made-up data, or of inference if the checkpoint cannot train."""
    profiles = {}
    for name in args.backend:
        options.start_backend(args, name)
        model = Model(file)
        if not isinstance(model.in_shape, tuple):
            raise ValueError(f"the model in {file} is untrained, or has several inputs")
        size = args.batch_size or model.journal.batch_size or 32
        inputs = np.random.RandomState(0).rand(size, *model.in_shape).astype(np.float32)
        if model.metadata.get("preprocessing", {}).get("kind") in ("text", "character"):
            inputs = np.ones(inputs.shape, np.int32)
        targets = model.get_outputs(inputs)
        labels = targets.argmax(-1) if model.metadata.get("classes") else None
        if labels is None:
            data = ArrayIterator(inputs, targets, make_onehot=False, batch_size=size)
        else:
            data = ArrayIterator(inputs, labels, targets.shape[-1], batch_size=size)
        can_train = model.cost and model.optimizer
        profiles[name] = measure(model, data, not can_train, niterations=10, layers=True).profile()
    return profiles
