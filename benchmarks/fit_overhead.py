"""What `fit` adds to a step: its loop and usual callbacks, beside bare steps in the same run."""

import argparse
import io
import statistics
import time
from contextlib import redirect_stdout

from neonish.callbacks import Callbacks
from neonish.cli import options
from neonish.data import ArrayIterator
from neonish.layers import GeneralizedCost
from neonish.models.workloads import WORKLOADS
from neonish.optimizers.schedules import Progress
from neonish.training.guard import Guard
from neonish.transforms import CrossEntropyMulti


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=options.whole_number(1), default=469, help="in an epoch")
    parser.add_argument("--rounds", type=options.whole_number(1), default=15)
    options.add_backend_options(parser)
    args = parser.parse_args()
    workload = WORKLOADS["mlp"]
    backend = options.start_backend(args, rng_seed=0, batch_size=workload.batch_size)
    data = ArrayIterator(*workload.random_data(args.steps * backend.bsz), nclass=workload.classes)
    model, cost, optimizer = (
        workload.model(),
        GeneralizedCost(CrossEntropyMulti()),
        workload.optimizer(),
    )
    epochs = 3

    def bare() -> None:
        guard = Guard(model.training_step(cost, optimizer), audit=False)
        for epoch in range(epochs):
            for batch in data.batches(epoch):
                guard.submit(batch, Progress())
        guard.drain()

    def fit() -> None:
        model.epoch_index = 0
        with redirect_stdout(io.StringIO()):
            model.fit(data, cost, optimizer, epochs, Callbacks(model), audit=False)

    times: dict[str, list[float]] = {"bare": [], "fit": []}
    for _ in range(args.rounds + 1):
        for run in (fit, bare):
            start = time.perf_counter()
            run()
            times[run.__name__].append((time.perf_counter() - start) * 1e6 / epochs / args.steps)
    bare_us, fit_us = (statistics.median(series[1:]) for series in times.values())
    print(f"A step of mlp on {backend.name}: {bare_us:.1f} us bare, {fit_us:.1f} us in fit")
    print(f"fit adds {fit_us - bare_us:.1f} us: {fit_us / bare_us:.3f} times the bare step")


if __name__ == "__main__":
    main()
