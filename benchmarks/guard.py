"""What the guard and the audit cost, against the same plan replayed without them.

gate       the kernels that look for NaN and infinity, as a share of a step
first      the audit's passes over a new plan, in seconds
guard      a step through the guard, with the audit off, over a bare replay
audit      the mean step with the audit in rotation, over that with the audit off
"""

from __future__ import annotations

import argparse
import itertools
from time import perf_counter

import numpy as np

from neonish.backends import gen_backend
from neonish.cli import options
from neonish.layers import GeneralizedCost
from neonish.models.workloads import find_workload
from neonish.optimizers.schedules import Progress
from neonish.training.guard import Guard
from neonish.transforms import CrossEntropyMulti

TURNS = 4


def measure(name: str, seconds: float) -> dict[str, float]:
    workload = find_workload(name)
    batch, optimizer = workload.random_data(workload.batch_size), workload.optimizer()
    optimizer.learning_rate = 1e-5  # so that no cost jumps
    model = workload.model()
    model.initialize([batch])
    step = model.training_step(GeneralizedCost(CrossEntropyMulti()), optimizer)
    program, arrays = step.prepare(batch, Progress())
    backend, launchers, count = step.backend, program.plan.launchers, itertools.count()

    def times(take_step, seconds: float, least: int = 3) -> np.ndarray:
        marks = [perf_counter()]
        while len(marks) <= least or marks[-1] - marks[0] < seconds:
            take_step()
            marks.append(perf_counter())
        backend.synchronize()
        return np.diff(marks)

    def guarded(audit: bool):
        guard = Guard(step, audit=audit)
        return lambda: guard.submit(batch, Progress(0, next(count)))

    def bare() -> None:
        program.run(arrays)
        program.results[0].get()

    usual = np.median(times(bare, 0.2))
    node_ms = np.min([backend.time_ms([one.calls for one in launchers]) for _ in range(3)], axis=0)
    is_gate = [one.node.origin.layers == ("guard",) for one in launchers]
    first = times(guarded(True), 0, least=3).sum() - 3 * usual
    turns = [
        [times(take, seconds / TURNS / 3) for take in (bare, guarded(False), guarded(True))]
        for _ in range(TURNS)
    ]
    replayed, without, audited = (np.concatenate(runs) for runs in zip(*turns, strict=True))
    return {
        "step_ms": 1e3 * np.median(replayed),
        "gate": node_ms[is_gate].sum() / node_ms.sum(),
        "first_s": first,
        "guard": np.median(without) / np.median(replayed),
        "audit": audited.mean() / without.mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("-b", "--backend", default="mkl")
    add("--workloads", type=options.names, default="mlp,mnist-cnn,cifar-cnn,gtsrb,resnet20")
    add("--seconds", type=options.non_negative, default=9, help="for each workload")
    args = parser.parse_args()
    gen_backend(args.backend, rng_seed=0)
    print(f"{'':12}{'step ms':>9}{'gate':>8}{'first':>9}{'guard':>8}{'audit':>8}")
    for name in args.workloads:
        row = "{step_ms:9.2f}{gate:8.1%}{first_s:7.2f} s{guard:8.3f}{audit:8.3f}"
        print(f"{name:12}{row.format(**measure(name, args.seconds))}", flush=True)


if __name__ == "__main__":
    main()
