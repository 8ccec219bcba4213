"""The flags that say which data to read, and how."""

from __future__ import annotations

import argparse
from dataclasses import fields
from functools import partial
from typing import Any

from neonish.cli.options import names, path, protect_data_files, whole_number
from neonish.data import LoadedData, load
from neonish.data.catalog import CATALOG
from neonish.data.dates import ORDERS
from neonish.data.decode import CROP_MODES, INTERPOLATIONS
from neonish.data.options import Options
from neonish.data.transform import STANDARDIZATIONS
from neonish.outputs import Input


class _Once(argparse.Action):
    """Stores a value. A second, different one is an error, where argparse would drop the first."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        first = vars(namespace).setdefault("given_once", {}).setdefault(self.dest, value)
        if first != value:
            raise argparse.ArgumentError(self, f"takes one value, but has {first!r} and {value!r}")
        setattr(namespace, self.dest, value)


class _Joined(argparse.Action):
    """Joins the values of a repeated flag into one list with commas."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        setattr(
            namespace, self.dest, ",".join(filter(None, (getattr(namespace, self.dest), value)))
        )


def _once(add: Any) -> Any:
    return partial(add, action=_Once)


def add_data_options(parser: argparse.ArgumentParser, default: str | None = "digits") -> None:
    """Add --data and the flags that go with it. `load_from_args` acts on them."""
    add = _once(parser.add_argument_group("data").add_argument)
    add(
        "--data",
        type=path,
        default=default,
        metavar="NAME_OR_PATH",
        help=f"{', '.join(CATALOG)}; or a folder, table, array file, record file or archive",
    )
    add_source_options(add)
    add(
        "--validation",
        type=float,
        metavar="SHARE",
        help="to split off for validation (default: 0.1 if there is a test part, or else 0.2)",
    )
    add("--split-seed", type=whole_number(0), metavar="SEED", help="for that split (default: 0)")
    add(
        "--augment",
        nargs="?",
        const="shift",
        action=_Joined,
        metavar="LIST",
        help="any of flip, pad=4, shift=4, crop=0.8, rotate=10, jitter=0.2 (alone: shift)",
    )
    add(
        "--standardize",
        choices=STANDARDIZATIONS,
        help="by the training data's mean and deviation (default), each image's, or ImageNet's",
    )
    add("--masks", type=path, metavar="FOLDER", help="with a mask for each image of --data")
    add("--ignore-value", metavar="VALUE", help="of pixels without a class: 255, '#e0e0c0' or none")
    add(
        "--mask-threshold",
        type=whole_number(1),
        metavar="LEVEL",
        help="masks have two classes: below this grey level, and from it on",
    )
    add(
        "--mask-colors",
        action=argparse.BooleanOptionalAction,
        help="the classes are the masks' colours, or else their palettes' indices, if unclear",
    )
    add(
        "--ignore",
        type=names,
        action="extend",
        metavar="COLUMNS",
        help="columns of a table to leave out",
    )
    add("--features", type=names, action="extend", metavar="COLUMNS", help="the only ones to use")
    add(
        "--categorical",
        type=names,
        action="extend",
        metavar="COLUMNS",
        help="columns whose numbers are codes, such as postcodes",
    )
    add_weight_option(add)
    add("--time", metavar="COLUMN", help="forecast a series: its column of dates or step numbers")
    add("--window", type=whole_number(1), metavar="STEPS", help="of the past that a forecast sees")
    add("--horizon", type=whole_number(1), metavar="STEPS", help="to forecast (default: 1)")
    add(
        "--regression",
        action=argparse.BooleanOptionalAction,
        help="the labels are real values, or else classes, if unclear",
    )
    add_table_options(add)
    add("--max-length", type=whole_number(1), metavar="N", help="tokens kept of each text")
    add("--vocabulary-size", type=whole_number(3), metavar="N", help="at most (default: 30000)")


def add_table_options(add: Any) -> None:
    """The flags for parsing a table, with or without labels."""
    add = _once(add)
    add("--encoding", metavar="NAME", help="of text files, such as cp1252 (default: UTF-8)")
    add("--header", action=argparse.BooleanOptionalAction, help="the first row names the columns")
    add("--decimal", choices=(".", ","), metavar="MARK", help="of a table's numbers, if unclear")
    add("--date-order", choices=ORDERS, help="of dates such as 01/02/2024, if unclear")
    add("--text-column", metavar="COLUMN", help="of a table of texts, if unclear")
    add("--pair-column", metavar="COLUMN", help="of the second texts, for a model of pairs")


def add_source_options(add: Any) -> None:
    """The flags that `train` and `pack` share."""
    add = _once(add)
    add(
        *("-w", "--data_dir", "--data-dir"),
        type=path,
        metavar="FOLDER",
        help="where named sets are, or are downloaded to (default: $NEONISH_DATA, then a cache)",
    )
    add(
        "--label",
        action="append",
        metavar="COLUMN",
        help="a table's column of labels, by name or number from 1; repeat it for several targets",
    )
    add(
        "--group",
        metavar="COLUMN_OR_REGEX",
        help="samples that share this column, or this part of a file name, are never split up",
    )
    add("--image-size", metavar="SIDE|HxW", help="of the images that the model gets")
    add(
        "--resize",
        type=whole_number(1),
        metavar="SIDE",
        help="scale the shorter side to this and take a window, rather than stretch the image",
    )
    add(
        "--crop-mode",
        choices=CROP_MODES,
        help="with --resize: keep the middle (default), stretch the image, or pad it",
    )
    add(
        "--frames",
        type=whole_number(1),
        metavar="N",
        help="stack the first N pages or frames of each image as channels",
    )
    add("--interpolation", choices=INTERPOLATIONS, help="for resizing (default: bilinear)")
    add("--channels", type=int, choices=(1, 3), help="make the images grey, or colour")
    add_boxes_option(add)
    add(
        "--data-workers",
        type=whole_number(0),
        metavar="N",
        help="batches that are made at once in the background",
    )


def add_weight_option(add: Any) -> None:
    add("--sample-weight", metavar="COLUMN", help="a table's column of how much each row counts")


def add_boxes_option(add: Any) -> None:
    add(
        "--no-boxes",
        dest="boxes",
        action="store_false",
        default=None,
        help="do not cut images to the boxes in their list",
    )


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `load` that flags have set."""
    values = {option.name: getattr(args, option.name, None) for option in fields(Options)}
    return {name: value for name, value in values.items() if value is not None}


def inputs_of(args: argparse.Namespace) -> list[Input]:
    """What --data reads, for `claim_outputs`."""
    return [] if args.data in CATALOG else [("the data", args.data)]


def load_from_args(args: argparse.Namespace, **defaults: Any) -> LoadedData:
    """Load what the flags ask for. `defaults` are keywords of `load`, which flags override."""
    data = load(
        args.data, args.data_dir, workers=args.data_workers, **defaults | given_options(args)
    )
    protect_data_files(args, data.train)
    return data
