"""Time a model's training step on each backend, as a whole or layer by layer.

The data is random, and its loading is not timed. "fprop" includes the cost, and "bprop" the update.
GFLOP/s counts the direct algorithm, so that a Winograd kernel can exceed the machine's peak.
"""

from __future__ import annotations

import argparse

from neonish.benchmark import format_profile, format_table, measure, summarise
from neonish.cli import options
from neonish.data import ArrayIterator
from neonish.layers import GeneralizedCost
from neonish.models.workloads import WORKLOADS, find_workload
from neonish.transforms import CrossEntropyMulti


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="mnist-cnn", help=f"{', '.join(WORKLOADS)} (default: %(default)s)")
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
    options.add_backend_options(parser, several=True)
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    workload = find_workload(args.model)
    size = args.batch_size or workload.batch_size
    # All are started first, so that a wrong name is not found only after minutes of timing.
    backends = [options.start_backend(args, name, rng_seed=0) for name in args.backend]
    inputs, labels = workload.random_data(2 * size)
    results = {}
    for backend in backends:
        with backend:
            timings = measure(
                workload.model(),
                ArrayIterator(inputs, labels, nclass=workload.classes, batch_size=size),
                args.inference,
                GeneralizedCost(CrossEntropyMulti()),
                workload.optimizer(),
                args.iterations,
                args.skip,
                args.layers,
            )
        times = summarise(timings.steps)
        rate = 1e3 * size / times["fprop" if args.inference else "iteration"]["median"]
        results[backend.name] = {"times_ms": times, "samples_per_second": rate}
        if args.layers:
            results[backend.name] |= {"layers": timings.profile()}
        if not args.json:
            print(f"{args.model} on {backend.name}, batch {size}: {rate:,.0f} samples/s")
            print(format_table(times), flush=True)
            if args.layers:
                print(format_profile(timings), flush=True)
    if args.json:
        options.print_json({"model": args.model, "batch_size": size, "backends": results})
    return 0
