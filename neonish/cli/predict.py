"""Apply a trained model to new files, and write a label and its probability for each sample.

    neonish predict run.h5 photo.jpg more_photos/
    neonish predict run.h5 new_rows.csv --top 3 -o predictions.csv
    neonish predict unet.h5 photos/ -o masks/     a model that segments writes a mask for each

The files are of the kind that the model was trained on, and are prepared in the same way.
"""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from neonish.cli import data_options, options
from neonish.files.atomic import replacing
from neonish.files.spreadsheet import csv_line
from neonish.models import Model, Prediction
from neonish.models.prediction import Predictor
from neonish.models.segmentation import mask_outputs


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=options.path, help="a checkpoint, or neon's .prm")
    add("files", nargs="+", type=options.path, help="images, folders, tables, texts or arrays")
    add(
        "-o",
        "--output",
        type=options.path,
        metavar="FILE",
        help="write here; .json gives JSON; for masks, a folder",
    )
    add("--top", type=options.whole_number(1), default=1, metavar="K", help="the K likeliest")
    add("--all", action="store_true", help="add the probability of every class")
    data_options.add_table_options(add)
    data_options.add_boxes_option(add)
    options.add_overwrite_option(parser)
    options.add_json_option(parser)
    options.add_backend_options(parser)


def run(args: argparse.Namespace) -> int:
    read = [("the checkpoint", args.checkpoint), *(("an input", file) for file in args.files)]
    options.start_backend(args)
    model = Model(args.checkpoint, weights_only=True)
    predictor = Predictor(model, f"the model in {args.checkpoint}")
    if predictor.legend:
        return _write_masks(args, model, predictor)
    options.claim_outputs(args, {"-o": args.output}, read)
    inputs = predictor.inputs(model, list(map(Path, args.files)), data_options.given_options(args))
    options.protect_data_files(args, inputs)
    found = predictor.prediction(model, inputs)
    if found.classes is None and (args.top > 1 or args.all):
        raise ValueError(f"--top and --all are for classes, and {args.checkpoint} gives values")
    records = list(_class_records(found, args.top, args.all) if found.classes else _records(found))

    with redirect_stdout(io.StringIO()) as text:
        if as_json := args.json or (args.output or "").lower().endswith(".json"):
            options.print_json(records)
        else:
            _print_csv(records)
    if args.output:  # the byte order mark tells a spreadsheet that it is UTF-8
        encoding = "utf-8" if as_json or text.getvalue().isascii() else "utf-8-sig"
        with replacing(args.output) as temporary:
            temporary.write_bytes(text.getvalue().encode(encoding, "backslashreplace"))
        print(f"Wrote {len(records):,} predictions to {args.output}", file=sys.stderr)
    else:
        sys.stdout.write(text.getvalue())
    return 0


def _write_masks(args: argparse.Namespace, model: Model, predictor: Predictor) -> int:
    if args.top > 1 or args.all:
        raise ValueError(f"--top and --all are for classes, and {args.checkpoint} gives masks")
    if not args.output or re.search(r"(?i)\.(png|jpe?g|tiff?|csv|json)$", args.output):
        raise ValueError(f"{args.checkpoint} gives a mask for each image: give -o FOLDER for them")
    inputs = predictor.inputs(model, list(map(Path, args.files)), data_options.given_options(args))
    files = [*filter(os.path.isfile, args.files), *inputs._files]
    read = [("the checkpoint", args.checkpoint), *(("an input", file) for file in files)]
    outputs, done = mask_outputs(args.output, inputs.names, read, args.overwrite), 0
    for found in predictor.segmentations(model, inputs):
        found._write(outputs[done : (done := done + len(found))])
    if args.json:
        pairs = zip(inputs.names, outputs, strict=True)
        options.print_json([{"file": name, "mask": str(output.path)} for name, output in pairs])
    print(f"Wrote {done:,} masks to {args.output}", file=sys.stderr)
    return 0


def _records(found: Prediction) -> Iterator[dict[str, Any]]:
    """One output record for each sample, or for each step of a forecast."""
    rows = found.values.reshape(len(found) if found.times is None else found.times.size, -1)
    keys = [f"output{_nth(i)}" for i in range(rows.shape[1])]
    if found.targets and len(keys) > 1 and {"file", "time"}.isdisjoint(found.targets):
        keys = found.targets
    for number, row in enumerate(rows):
        record: dict[str, Any] = {"file": found.names[number * len(found) // len(rows)]}
        if found.times is not None:
            time = found.times.flat[number]
            record["time"] = str(time) if isinstance(time, np.datetime64) else float(time)
        yield record | dict(zip(keys, map(_short, row), strict=True))


def _class_records(found: Prediction, top: int, everything: bool) -> Iterator[dict[str, Any]]:
    classes = found.classes or []
    for name, row in zip(found.names, found.probabilities, strict=True):
        record: dict[str, Any] = {"file": name}
        for rank, best in enumerate(np.argsort(-row, kind="stable")[:top]):
            record[f"label{_nth(rank)}"] = classes[best]
            record[f"probability{_nth(rank)}"] = _short(row[best])
        if everything:
            record["probabilities"] = dict(zip(classes, map(_short, row), strict=True))
        yield record


def _nth(index: int) -> str:
    return f"_{index + 1}" if index else ""


def _short(value: np.floating) -> float:
    """The value with only the digits that its dtype holds, so that 0.1 prints as 0.1."""
    return float(str(value))


def _print_csv(records: list[dict[str, Any]]) -> None:
    for number, record in enumerate(records):
        probabilities = record.pop("probabilities", {})
        if number == 0:
            print(csv_line([*record, *(f"p({name})" for name in probabilities)]))
        print(csv_line([*record.values(), *probabilities.values()]))
