"""Draw the curves of one or more runs, a confusion matrix, or the time that each layer takes.

neonish plot run.h5                         costs and metrics; also from -o's file or --csv's
neonish plot cpu.h5 mkl.h5 -o both.svg      several runs on one chart
neonish plot run.h5 --confusion             on the run's held-out data, or that of --data
neonish plot run.h5 --timing -b cpu,mkl     measured now; or give `bench --layers --json`'s file
"""

from __future__ import annotations

import argparse
import copy
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from neonish.benchmark import measure
from neonish.cli import data_options, model_source, options
from neonish.cli.eval import data_to_score
from neonish.formats import checksummed
from neonish.formats.checkpoint import Checkpoint, stored_graph
from neonish.models import Model
from neonish.outputs import Output, require_distinct
from neonish.visualizations import figures
from neonish.visualizations.data import read_curves

_MOST_CLASSES = 1000  # beyond that, the cells of a whole matrix are smaller than a pixel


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
    add("--inference", action="store_true", help="with --timing, time the forward pass alone")
    add("--axis", choices=("epoch", "minibatch"), default="epoch", help="for the curves")
    add("--log", action="store_true", help="a logarithmic scale, even for a narrow range")
    add("--labels", type=options.names, metavar="NAME[,NAME...]", help="for the runs")
    options.add_overwrite_option(parser)
    data_options.add_data_options(parser, default=None)
    options.add_backend_options(parser, several=True)


def run(args: argparse.Namespace) -> int:
    is_timing = args.timing or all(map(_is_json, args.files))
    kind = "confusion" if args.confusion else "timing" if is_timing else "curves"
    if kind == "curves" and (args.data or args.inference or data_options.given_options(args)):
        raise ValueError("the curves are the recorded ones: add --confusion or --timing")
    output = args.output = args.output or f"{kind}.png"
    figures.file_format(output)
    read = [
        *(("an input", model_source.file_of(file)) for file in args.files),
        *data_options.inputs_of(args),
    ]
    options.claim_outputs(args, {"-o": output}, read)
    labels = args.labels or _labels(args.files)
    if len(set(labels)) != len(args.files):
        raise ValueError(f"{len(args.files)} files need as many different labels, not {labels}")
    draw = {"curves": _curves, "confusion": _confusion, "timing": _timing}[kind]
    figures.save_figure(draw(args, dict(zip(labels, args.files, strict=True))), output)
    print(f"Wrote {output}")
    return 0


def _labels(files: list[str]) -> list[str]:
    """The files' stems if those are distinct, and otherwise their paths."""
    stems = [Path(file).stem for file in files]
    return stems if len(set(stems)) == len(files) else files


def _is_json(file: str) -> bool:
    with open(model_source.file_of(file), "rb") as content:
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
    data = data_to_score(args, model, file)
    require_distinct([Output("-o", args.output)], data_options.inputs_of(args))
    if not data.classes:
        raise ValueError(f"a confusion matrix needs classes, and {data.name} has none")
    part = data.held_out or data.train
    report = model.classification_report(part, data.classes)
    title = f"{label}, {'all' if part is data.train else part.name} data"
    shown = np.arange(len(report.classes))
    if len(shown) > _MOST_CLASSES:
        errors = np.nan_to_num(report.support * (1 - report.recall))
        shown = np.sort(np.argsort(-errors, kind="stable")[: figures.MOST_LABELLED_CLASSES])
        title = f"{label}, worst {len(shown)} classes"
    names = [report.classes[number] for number in shown]
    return figures.confusion_figure(
        report.confusion_among(shown), names, title, report.support[shown]
    )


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


def _measure_profiles(args: argparse.Namespace, source: str) -> dict[str, list[dict[str, Any]]]:
    """Each backend's profile of a training step, or with --inference of the forward pass."""
    profiles = {}
    if not args.batch_size and os.path.isfile(source) and checksummed.has_header(source):
        args = copy.copy(args)
        saved = Checkpoint.read(source)
        run = saved.metadata.get("run", {})
        args.batch_size = run.get("batch_size") or saved.journal().batch_size or None
    for name in args.backend:
        options.start_backend(args, name, batch_size=model_source.usual_batch_size(source))
        model, data, cost, optimizer = model_source.complete_setup(source, args, batches=2)
        if stored_graph(model) and not args.inference:
            raise ValueError(
                f"{source} has custom layers, whose bprop cannot be timed without their code: give "
                "FILE.py:FUNCTION instead, or --inference"
            )
        timings = measure(model, data, args.inference, cost, optimizer, niterations=10, layers=True)
        profiles[name] = timings.profile()
    return profiles
