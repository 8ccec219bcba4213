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

from neonish.backends import available_backends
from neonish.cli import data_options, model_source, options
from neonish.consistency import Report, check
from neonish.consistency.reproducer import is_reproducer, replay, save_reproducer
from neonish.models.workloads import WORKLOADS

REPRODUCER = "neonish-reproducer.h5"


def configure(parser: argparse.ArgumentParser) -> None:
    model_source.add_model_arguments(parser, default="digits-cnn")
    add = parser.add_argument
    add("--steps", type=options.whole_number(1), default=3, metavar="N", help="(default: 3)")
    add(
        "--reproducer",
        type=options.path,
        metavar="FILE",
        help=f"where to write a wrong kernel with its inputs (default: {REPRODUCER})",
    )
    options.add_overwrite_option(parser)
    add("--no-progress", "--no_progress_bar", action="store_true", help="show no progress bar")
    data_options.add_data_options(parser, default=None)
    options.add_backend_options(parser, several=True, default=None)
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    source = model_source.named_source(args)
    read = [("the model", model_source.file_of(source)), *data_options.inputs_of(args)]
    options.claim_outputs(args, {"--reproducer": args.reproducer}, read)
    if source not in WORKLOADS and is_reproducer(source):
        if args.backend and len(args.backend) > 1:
            raise ValueError("a reproducer is replayed on one backend")
        report = replay(
            source, options.start_backend(args, args.backend[0]) if args.backend else None
        )
        _show(report, args.json)
        return int(not report.ok)

    size = model_source.usual_batch_size(source)
    names = args.backend or _suitable_backends(args)
    backends = [options.start_backend(args, name, rng_seed=0, batch_size=size) for name in names]
    model, data, cost, optimizer = model_source.complete_setup(source, args, args.steps)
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
    finally:  # show the report even if the file cannot be written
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
    if args.precision == "bf16" and "gpu" not in available_backends():
        return ["mkl"]
    is_for_gpu = args.datatype == "f16" or args.precision not in (None, "fp32")
    return ["gpu"] if is_for_gpu else available_backends()
