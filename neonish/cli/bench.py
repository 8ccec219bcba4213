"""Time a model's training step on each backend, as a whole or layer by layer.

MODEL is a workload's name, a checkpoint, or FILE.py:FUNCTION, as for `neonish check`. Without
--data, and unless the function returns some, the data is random.

Loading the data is not timed. "fprop" includes the cost, and "bprop" the update. GFLOP/s counts the
direct algorithm, so that a Winograd kernel can exceed the FMA peak, which is measured on `mkl`.
"""

from __future__ import annotations

import argparse

from neonish.backends import Backend
from neonish.benchmark import Timings, format_profile, format_table, measure, summarise
from neonish.cli import data_options, model_source, options


def configure(parser: argparse.ArgumentParser) -> None:
    model_source.add_model_arguments(parser, default="mnist-cnn")
    add = parser.add_argument
    add("--layers", action="store_true", help="add a row for each kernel of each layer")
    add("--inference", action="store_true", help="time the forward pass of inference instead")
    add(
        "--iterations",
        type=options.whole_number(1),
        default=20,
        metavar="N",
        help="steps to time (default: %(default)s)",
    )
    add(
        "--skip",
        type=options.whole_number(0),
        default=2,
        metavar="N",
        help="steps to run before those (default: %(default)s)",
    )
    data_options.add_data_options(parser, default=None)
    options.add_backend_options(parser, several=True)
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    source = model_source.named_source(args)
    size = model_source.usual_batch_size(source)
    # All are started first, so that a wrong name is not found only after minutes of timing.
    backends = [
        options.start_backend(args, name, rng_seed=0, batch_size=size) for name in args.backend
    ]
    results = {}
    for backend in backends:
        timings = _measure(source, args, backend)
        size, times = timings.batch_size, summarise(timings.steps)
        rate = 1e3 * size / times["fprop" if args.inference else "iteration"]["median"]
        results[backend.name] = {
            "environment": timings.environment.as_dict(),
            "times_ms": times,
            "samples_per_second": rate,
        }
        if args.layers:
            results[backend.name] |= {"layers": timings.profile()}
        if not args.json:
            print(f"{source} on {backend.name}, batch {size}: {rate:,.0f} samples/s")
            print(timings.environment)
            print(format_table(times), flush=True)
            if args.layers:
                print(format_profile(timings), flush=True)
    if args.json:
        options.print_json({"model": source, "batch_size": size, "backends": results})
    return 0


def _measure(source: str, args: argparse.Namespace, backend: Backend) -> Timings:
    with backend:
        model, data, cost, optimizer = model_source.complete_setup(source, args, batches=2)
        if model.be.name != backend.name:  # the user's function has made a backend of its own
            model.to(backend)
        return measure(
            model, data, args.inference, cost, optimizer, args.iterations, args.skip, args.layers
        )
