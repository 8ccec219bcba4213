"""Write a checkpoint, or a model saved by neon, as an ONNX file.

    neonish export run.h5 model.onnx

The file takes any batch size. Its input is what the model's is: samples after preprocessing.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

from neonish.backends import create_backend
from neonish.cli import options
from neonish.formats.onnx import export_onnx
from neonish.models import Model


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=options.path, help="a checkpoint, or neon's .prm")
    parser.add_argument("output", type=options.path, help="the .onnx file to write")
    parser.add_argument(
        *("--input_shape", "--input-shape"),
        type=lambda text: tuple(map(options.whole_number(1), options.names(text))),
        metavar="N[,N...]",
        help="of one sample, such as 3,224,224 (default: the one that the model was built for)",
    )
    parser.add_argument(
        "--lengths",
        action=argparse.BooleanOptionalAction,
        help="take the lengths of padded sequences as well (default: if it was trained on texts)",
    )
    parser.add_argument(
        "--state",
        action=argparse.BooleanOptionalAction,
        help="take and return the state of recurrent layers (default: if reset_cells=False)",
    )
    options.add_overwrite_option(parser)
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    options.claim_outputs(args, {"export": args.output}, [("the checkpoint", args.checkpoint)])
    with create_backend("cpu"):
        graph = export_onnx(
            Model(args.checkpoint), args.output, args.input_shape, args.lengths, args.state
        ).graph
    inputs, outputs = _shapes(graph.input), _shapes(graph.output)
    nbytes = os.path.getsize(args.output)
    if args.json:
        options.print_json(
            {"path": args.output, "bytes": nbytes, "inputs": inputs, "outputs": outputs}
        )
    else:
        print(f"Wrote {args.output} ({nbytes / 1e6:.2f} MB)")
        for name, shape in (inputs | outputs).items():
            print(f"  {name}: ({', '.join(map(str, shape))})")
    return 0


def _shapes(declared: Any) -> dict[str, list[Any]]:
    return {
        value.name: [
            dim.dim_value or dim.dim_param or "?" for dim in value.type.tensor_type.shape.dim
        ]
        for value in declared
    }
