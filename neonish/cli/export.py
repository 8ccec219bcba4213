"""Write a checkpoint, or a model saved by neon, for other libraries.

    neonish export run.h5 model.onnx
    neonish export run.h5 folder/ --format transformers    a fine-tuned transformer, whole
    neonish export run.h5 folder/ --format peft            or only its LoRA adapters

An ONNX file takes any batch size. Its input is what the model's is: samples after preprocessing.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

from neonish.backends import create_backend
from neonish.cli import options
from neonish.formats.onnx import export_onnx
from neonish.models import Model, merge_lora, save_lora, save_pretrained
from neonish.models.hub import PretrainedInfo
from neonish.models.recipes import has_lora


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=options.path, help="a checkpoint, or neon's .prm")
    parser.add_argument("output", type=options.path, help="the .onnx file, or the folder, to write")
    parser.add_argument(
        "--format", choices=("onnx", "transformers", "peft"), default="onnx", help="default: onnx"
    )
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
    if args.format != "onnx":
        return _write_folder(args)
    options.claim_outputs(args, {"export": args.output}, [("the checkpoint", args.checkpoint)])
    with create_backend("cpu"):
        model, shape = Model(args.checkpoint), args.input_shape
        if shape and isinstance(model.in_shape, list) and PretrainedInfo.of(model):
            shape = [shape, shape]  # the ids of a pair of texts, and their token types
        graph = export_onnx(model, args.output, shape, args.lengths, args.state).graph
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


def _write_folder(args: argparse.Namespace) -> int:
    for flag in ("input_shape", "lengths", "state"):
        if getattr(args, flag) is not None:
            raise ValueError(f"--{flag.replace('_', '-')} is for --format onnx")
    if os.path.exists(args.output) and os.listdir(args.output) and not args.overwrite:
        raise FileExistsError(f"{args.output} is not empty: name a new folder, or give --overwrite")
    with create_backend("cpu"):
        model = Model(args.checkpoint, weights_only=True)
        if args.format == "peft":
            save_lora(model, args.output)
        else:
            save_pretrained(merge_lora(model) if has_lora(model) else model, args.output)
    files = sorted(os.listdir(args.output))
    if args.json:
        options.print_json({"path": args.output, "files": files})
    else:
        print(f"Wrote {args.output}, which holds {', '.join(files)}")
    return 0


def _shapes(declared: Any) -> dict[str, list[Any]]:
    return {
        value.name: [
            dim.dim_value or dim.dim_param or "?" for dim in value.type.tensor_type.shape.dim
        ]
        for value in declared
    }
