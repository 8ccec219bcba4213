"""The files that a run of `neonish train` resumes from, and those that it writes."""

from __future__ import annotations

import argparse
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from neonish.callbacks import files
from neonish.cli import data_options, model_source
from neonish.formats.checkpoint import Checkpoint
from neonish.models.files import open_saved
from neonish.models.workloads import WORKLOADS
from neonish.outputs import Input, Output, claim, is_same_file


def latest_path(save_path: str) -> str:
    """With --keep-best, where the latest state goes, since -s names the best."""
    return str(Path(save_path).with_stem(f"{Path(save_path).stem}.last"))


def latest(args: argparse.Namespace) -> str | None:
    """Where the latest state is saved."""
    return args.save_path and (latest_path(args.save_path) if args.keep_best else args.save_path)


def starting_point(args: argparse.Namespace) -> str | None:
    """With --resume, the run's latest checkpoint if there is one yet. Else --model_file."""
    if not args.resume:
        return args.model_file
    if not args.save_path:
        raise ValueError("--resume goes on from the checkpoint of -s, so it needs that flag too")
    best, last = args.save_path, latest_path(args.save_path)
    if not os.path.exists(best):
        return last if os.path.exists(last) else args.model_file
    if not os.path.exists(last):
        return best
    keeps_best = metadata_of(best).get("run", {}).get("keep_best")
    return last if keeps_best or os.path.getmtime(last) > os.path.getmtime(best) else best


def is_in_place(args: argparse.Namespace, source: str | None) -> bool:
    """True if the run resumes from its own checkpoint."""
    own = [args.save_path, latest_path(args.save_path)] if args.save_path else []
    return any(source and is_same_file(source, path) for path in own)


def metadata_of(path: str) -> dict[str, Any]:
    saved = open_saved(path)
    return saved.metadata if isinstance(saved, Checkpoint) else {}


def inputs(args: argparse.Namespace) -> list[Input]:
    """The files that the run reads and must not overwrite."""
    code = None if args.model in (None, *WORKLOADS) else model_source.file_of(args.model)
    return [
        *data_options.inputs_of(args),
        ("--model", code),
        ("--pretrained", args.pretrained),
        ("--model_file", None if is_in_place(args, args.model_file) else args.model_file),
    ]


def claim_early(args: argparse.Namespace) -> ExitStack:
    """Check and lock the output files before the data is read. The callbacks lock the others."""
    if not args.save_path and (args.serialize or args.save_every or args.history > 1):
        raise ValueError("--serialize, --save-every and --history need a file to save to: -s")
    named = [
        ("-s", args.save_path, files.CHECKPOINT),
        ("--keep-best", args.keep_best and latest(args), files.CHECKPOINT),
        ("-o", args.output_file, files.CALLBACK_FILE),
        ("--csv", args.csv, files.CSV_LOG),
    ]
    resumes = bool(starting_point(args))
    outputs = []
    for flag, path, kind in named:
        if path:
            is_known = files.recorded_costs(files.RunFile(flag, Path(path), kind)) is not None
            output = Output(flag, path, args.overwrite or resumes, is_known)
            if is_known and kind is files.CHECKPOINT:
                output = output._replace(remedy=f"go on from it with --resume, {output.remedy}")
            outputs.append(output)
    return claim(outputs, inputs(args))
