"""The flags that several subcommands share, and what they mean."""

from __future__ import annotations

import argparse
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from neonish.backends import Backend, gen_backend
from neonish.outputs import Input, Output, claim, require_distinct

DATATYPES = {"f16": np.float16, "f32": np.float32, "f64": np.float64}


def whole_number(least: int) -> Callable[[str], int]:
    """An argument type: an integer of at least `least`."""

    def parse(text: str) -> int:
        try:
            if int(text) >= least:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"needs a whole number of at least {least}, not {text!r}")

    return parse


def non_negative(text: str) -> float:
    """An argument type: a finite number, zero or more."""
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number of at least 0, not {text!r}")


def names(text: str) -> list[str]:
    """An argument type: names with commas between them."""
    found = [name.strip() for name in text.split(",") if name.strip()]
    if not found:
        raise argparse.ArgumentTypeError(f"needs at least one name, not {text!r}")
    return found


def path(text: str) -> str:
    """An argument type: a path, with `~` expanded."""
    if not text:
        raise argparse.ArgumentTypeError("needs a path, not an empty string")
    return os.path.expanduser(text)


def add_backend_options(
    parser: argparse.ArgumentParser, several: bool = False, default: str | None = "mkl"
) -> None:
    """Add -b, -z, -r, -i, -d, --precision, --threads, --deterministic and --tune.

    With `several`, -b takes names with commas between them, and `args.backend` is a list.
    """
    add = parser.add_argument_group("backend").add_argument
    add(
        *("-b", "--backend"),
        type=names if several else str,
        default=default,
        metavar="NAME[,NAME...]" if several else "NAME",
        help=f"cpu, mkl or gpu (default: {default or 'all that start here'})",
    )
    add(
        *("-z", "--batch_size", "--batch-size"),
        type=whole_number(1),
        metavar="N",
        help="samples in a batch (default: the model's)",
    )
    add(
        *("-r", "--rng_seed", "--seed"),
        type=whole_number(0),
        metavar="SEED",
        help="for the weights, shuffling and dropout",
    )
    add("-i", "--device_id", "--device-id", type=whole_number(0), metavar="N", help="the GPU")
    add("-d", "--datatype", choices=DATATYPES, default="f32", help="f64 needs cpu, f16 needs gpu")
    add(
        "--precision",
        choices=("fp32", "tf32", "bf16", "fp16"),
        help="of GEMM operands (mkl has bf16, gpu all); weights stay float32 (default: fp32)",
    )
    add("--threads", type=whole_number(1), metavar="N", help="on mkl (default: all usable cores)")
    add("--deterministic", action="store_true", help="the same bits on every run on gpu too")
    add("--tune", action="store_true", help="choose among kernels by timing them")


def backend_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for `gen_backend` that those flags ask for, all but the name."""
    given = ("batch_size", "rng_seed", "device_id", "precision", "threads", "deterministic", "tune")
    return {name: getattr(args, name) for name in given} | {"datatype": DATATYPES[args.datatype]}


def start_backend(args: argparse.Namespace, name: str | None = None, **defaults: Any) -> Backend:
    """Start the backend of -b, or the named one. `defaults` fill in for the flags not given."""
    options = {key: value for key, value in backend_options(args).items() if value is not None}
    return gen_backend(name or args.backend, **defaults | options)


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that exist, but never an input"
    )


def claim_outputs(
    args: argparse.Namespace, written: Mapping[str, str | None], read: Sequence[Input]
) -> None:
    """Check and lock the output files until the command ends. `written` maps flags to paths."""
    outputs = [Output(role, file, args.overwrite) for role, file in written.items() if file]
    args.claims.enter_context(claim(outputs, read))
    args.claimed = outputs


def protect_data_files(args: argparse.Namespace, data: Any) -> None:
    """Refuse an output that is one of the data's files, which are known only once it is loaded."""
    read = [("a file of the data", path) for path in getattr(data, "_files", ())]
    require_distinct(getattr(args, "claimed", ()), read)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def print_json(results: Any) -> None:
    """Print strict JSON: NumPy's values become Python's, and non-finite numbers become null."""
    print(json.dumps(_json_value(results), indent=2, allow_nan=False))


def _json_value(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _json_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
