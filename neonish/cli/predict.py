"""Apply a trained model to new files, and write a label and its probability for each sample.

    neonish predict run.h5 photo.jpg more_photos/
    neonish predict run.h5 new_rows.csv --top 3 -o predictions.csv

The files are of the kind that the model was trained on, and are prepared in the same way.
"""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from neonish.cli import data_options, options
from neonish.data import read_inputs
from neonish.data.preprocessing import Preprocessing
from neonish.formats.atomic import replacing
from neonish.formats.spreadsheet import csv_line
from neonish.models import Model


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=options.path, help="a checkpoint, or neon's .prm")
    add("files", nargs="+", type=options.path, help="images, folders, tables, texts or arrays")
    add("-o", "--output", type=options.path, metavar="FILE", help="write here; .json gives JSON")
    add("--top", type=options.whole_number(1), default=1, metavar="K", help="the K likeliest")
    add("--all", action="store_true", help="add the probability of every class")
    data_options.add_table_options(add)
    options.add_overwrite_option(parser)
    options.add_json_option(parser)
    options.add_backend_options(parser)


def run(args: argparse.Namespace) -> int:
    read = [("the checkpoint", args.checkpoint), *(("an input", file) for file in args.files)]
    options.claim_outputs(args, {"-o": args.output}, read)
    options.start_backend(args)
    model = Model(args.checkpoint, weights_only=True)
    if model.metadata.get("preprocessing", {}).get("kind") == "character":
        raise ValueError(f"{args.checkpoint} is a language model: see neonish.models.generate")
    inputs = read_inputs(
        model.metadata.get("preprocessing") or _no_preprocessing(model, args.checkpoint),
        args.files,
        decimal=args.decimal,
        text_column=args.text_column,
        encoding=args.encoding,
        header=args.header,
    )
    options.spare_data(args, inputs)
    outputs = model.get_outputs(inputs)
    if not isinstance(outputs, np.ndarray):
        raise ValueError(f"the model in {args.checkpoint} has several outputs; use it from Python")
    outputs = outputs.reshape(len(outputs), -1)
    if len(broken := np.flatnonzero(~np.isfinite(outputs).all(1))):
        raise ValueError(f"the model's output for {inputs.names[broken[0]]} is not finite")
    classes = _classes(model, outputs)
    if classes is None and (args.top > 1 or args.all):
        raise ValueError(f"--top and --all are for classes, and {args.checkpoint} gives values")
    records = list(_records(inputs.names, outputs, classes, args.top, args.all))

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


def _no_preprocessing(model: Model, path: str) -> dict[str, Any]:
    """A model that was trained on plain arrays has none, and takes its inputs as they are."""
    if not isinstance(shape := model.in_shape, tuple):
        raise ValueError(f"the model in {path} is untrained, or has several inputs")
    return Preprocessing({1: "vector", 2: "sequence"}.get(len(shape), "volume"), shape).to_json()


def _classes(model: Model, outputs: np.ndarray) -> list[str] | None:
    """Their names, their numbers if the outputs are evidently probabilities, or else None."""
    count = outputs.shape[1]
    if "classes" not in model.metadata:
        is_distribution = count > 1 and outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, 1e-3)
        return [str(number) for number in range(count)] if is_distribution else None
    names = model.metadata["classes"]
    if names and len(names) != count:
        raise ValueError(f"the checkpoint names {len(names)} classes for its {count} outputs")
    return [str(name) for name in names] if names else None


def _records(
    names: list[str], outputs: np.ndarray, classes: list[str] | None, top: int, everything: bool
) -> Iterator[dict[str, Any]]:
    for name, row in zip(names, outputs, strict=True):
        record: dict[str, Any] = {"file": name}
        if classes is None:
            yield record | {f"output{_nth(i)}": _short(value) for i, value in enumerate(row)}
            continue
        for rank, best in enumerate(np.argsort(-row, kind="stable")[:top]):
            record[f"label{_nth(rank)}"] = classes[best]
            record[f"probability{_nth(rank)}"] = _short(row[best])
        if everything:
            record["probabilities"] = dict(zip(classes, map(_short, row), strict=True))
        yield record


def _nth(index: int) -> str:
    return f"_{index + 1}" if index else ""


def _short(value: np.floating) -> float:
    """With no more digits than its type has."""
    return float(str(value))


def _print_csv(records: list[dict[str, Any]]) -> None:
    for number, record in enumerate(records):
        shares = record.pop("probabilities", {})
        if number == 0:
            print(csv_line([*record, *(f"p({name})" for name in shares)]))
        print(csv_line([*record.values(), *shares.values()]))
