"""What changing shapes cost, against the same calls in runs of one shape.

lengths    `fit` of a GRU over batches of 200 different lengths, in random order
server     `get_outputs` of a convnet, cycling through the batch sizes from 1 to 32
planning   the first step of a recurrent layer that is unrolled 2,000 times, against 200 times

The first two are timed after a pass that meets every shape. At "fixed" shapes the same calls are
sorted, so that each shape is repeated before the next one comes.
"""

from __future__ import annotations

import argparse
import resource
import warnings
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from neonish import SlowPathWarning
from neonish.backends import gen_backend
from neonish.layers import GRU, Affine, GeneralizedCost, LookupTable, Recurrent, RecurrentLast
from neonish.models import Model
from neonish.models.workloads import find_workload
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti, Explin, Softmax

REPEATS = 8
RNG = np.random.default_rng(0)


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def timed(call: Callable[..., Any], *args: Any) -> float:
    start = perf_counter()
    call(*args)
    return perf_counter() - start


def compare(name: str, run: Callable[[list[Any]], Any], inputs: Sequence[Any], turns: int) -> None:
    """`run` takes a list of inputs. Both orders have each input `REPEATS` times."""
    mixed, fixed = [*inputs] * REPEATS, [one for one in inputs for _ in range(REPEATS)]
    first, before = timed(run, [*inputs]), peak_mb()
    times = np.array([[timed(run, order) for order in (mixed, fixed)] for _ in range(turns)])
    print(
        f"{name:10}{np.median(times[:, 0] / times[:, 1]):.2f} times the time at fixed shapes; the "
        f"warm-up took {first:.1f} s; peak memory {before:.0f} MB after it, and {peak_mb():.0f} MB "
        "at the end",
        flush=True,
    )


def head() -> list[Any]:
    return [RecurrentLast(), Affine(2, activation=Softmax())]


def lengths(turns: int) -> None:
    model = Model([LookupTable(1000, 32), GRU(64), *head()])
    cost, optimizer = GeneralizedCost(CrossEntropyMulti()), Adam(learning_rate=1e-5)
    batches = [
        (RNG.integers(1000, size=(32, steps)), RNG.integers(2, size=32))
        for steps in RNG.permutation(200) + 1
    ]
    compare(
        "lengths", lambda x: model.fit(x, cost, optimizer, model.epoch_index + 1), batches, turns
    )


def server(turns: int) -> None:
    workload = find_workload("resnet20")
    model, (x, _) = workload.model(), workload.random_data(32)
    requests = [x[:rows] for rows in range(1, 33)]
    compare("server", lambda some: [model.get_outputs(x) for x in some], requests, turns)


def planning(turns: int) -> None:
    def first_step(steps: int) -> float:
        model = Model([Recurrent(16, activation=Explin()), *head()])
        batch = RNG.random((8, steps, 8), np.float32), np.arange(8) % 2
        return timed(model.fit, [batch], GeneralizedCost(CrossEntropyMulti()), Adam(), 1)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SlowPathWarning)  # unrolling is the point
        first_step(20)  # which compiles the kernels
        short, long = np.median([first_step(200) for _ in range(turns)]), first_step(2000)
    print(f"{'planning':10}{long / short:.1f} times as long: {short:.1f} s and {long:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("-b", "--backend", default="mkl")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    gen_backend(args.backend, rng_seed=0)
    for measure in (server, lengths, planning):
        measure(args.turns)


if __name__ == "__main__":
    main()
