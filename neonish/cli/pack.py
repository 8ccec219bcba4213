"""Write a set of images into one indexed record file, for `neonish train --data`.

For example: neonish pack photos/ photos.h5 --image-size 64
"""

from __future__ import annotations

import argparse
import os

from neonish.cli.data_options import add_source_options, given_options, inputs_of
from neonish.cli.options import (
    add_json_option,
    add_overwrite_option,
    claim_outputs,
    path,
    print_json,
)
from neonish.data.packing import ENCODINGS, pack


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=path, help="a folder, list or archive of images, or a set's name"
    )
    parser.add_argument("output", type=path, help="the record file to write")
    parser.add_argument(
        "--encoding",
        choices=ENCODINGS,
        help="default: the files as they are, or raw pixels if they are resized",
    )
    parser.add_argument(
        "--text-encoding", metavar="NAME", help="of a list of images (default: UTF-8)"
    )
    add_source_options(parser.add_argument)
    add_overwrite_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    claim_outputs(args, {"pack": args.output}, inputs_of(args))
    counts = pack(
        args.data,
        args.output,
        data_dir=args.data_dir,
        text_encoding=args.text_encoding,
        workers=args.data_workers,
        **given_options(args),
    )
    size_bytes = os.path.getsize(args.output)
    if args.json:
        print_json({"path": args.output, "bytes": size_bytes, "images": counts})
    else:
        parts = ", ".join(f"{count:,} {part}" for part, count in counts.items())
        print(f"Wrote {args.output}: {parts} images, {size_bytes / 1e6:,.1f} MB")
    return 0
