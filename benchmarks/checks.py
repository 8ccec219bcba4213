"""What the guard and the audit add to each path other than `fit`, in the steady state.

Each path runs on two equal models in alternating turns: with its checks, and with the finiteness
tests compiled out and the audit off. The figure is the ratio of their total times, less one.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from time import perf_counter
from unittest import mock

import numpy as np

import neonish
from neonish import autograd, ops
from neonish.backends import gen_backend
from neonish.cli import options
from neonish.layers import GeneralizedCost
from neonish.models import Model, generate
from neonish.models.workloads import Workload, find_workload
from neonish.transforms import Accuracy, CrossEntropyMulti

WARM_UP_CALLS, TURN_SECONDS = 4, 0.02
ACCURACY = Accuracy()


def by_hand(model: Model, workload: Workload, x: np.ndarray, t: np.ndarray) -> Callable[[], None]:
    cost, optimizer = GeneralizedCost(CrossEntropyMulti()), workload.optimizer()
    optimizer.learning_rate = 1e-5
    trainer, x, t = neonish.Trainer(model, optimizer), model.be.array(x), model.be.array(t)

    def step() -> None:
        with autograd.record():
            loss = cost(model(x), t)
        loss.backward()
        trainer.step()

    return step


PATHS = {
    "get_outputs": lambda model, _, x, t: lambda: model.get_outputs(x),
    "eval": lambda model, _, x, t: lambda: model.eval([(x, t)], ACCURACY),
    "Trainer": by_hand,
    "hybridized": lambda *problem: neonish.hybridize(by_hand(*problem)),
    "generate": lambda model, _, x, t: lambda: list(generate(model, x[0, :32], 8, seed=0)),
}


def overhead(workload: Workload, path: str, seconds: float) -> float:
    def started() -> Callable[[], None]:
        model, batch = workload.model(), workload.random_data(workload.batch_size)
        model.initialize([batch])
        call = PATHS[path](model, workload, *batch)
        for _ in range(WARM_UP_CALLS):
            call()
        return call

    def timed(call: Callable[[], None], count: int) -> float:
        start = perf_counter()
        for _ in range(count):
            call()
        return perf_counter() - start

    checked = started()
    with mock.patch.object(ops, "all_finite", lambda *x: ops.full((), True, bool)):
        bare = started()
    count = max(round(TURN_SECONDS / timed(checked, 1)), 1)
    with_checks = without = 0.0
    while with_checks + without < seconds:
        with_checks += timed(checked, count)
        with neonish.unchecked():
            without += timed(bare, count)
    return with_checks / without - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-b", "--backend", default="mkl")
    add("--workloads", type=options.names, default="mlp,cifar-cnn,resnet20,gru,gpt-mini")
    add("--seconds", type=options.non_negative, default=10, help="for each figure")
    args = parser.parse_args()
    print(f"{'':12}" + "".join(f"{path:>13}" for path in PATHS))
    for name in args.workloads:
        workload = find_workload(name)
        gen_backend(args.backend, rng_seed=0, batch_size=workload.batch_size)
        paths = [path for path in PATHS if path != "generate" or name.startswith("gpt")]
        shares = (overhead(workload, path, args.seconds) for path in paths)
        print(f"{name:12}" + "".join(f"{share:13.1%}" for share in shares), flush=True)


if __name__ == "__main__":
    main()
