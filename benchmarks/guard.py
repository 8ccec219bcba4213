"""What the guard and the audit cost, against the same plan replayed without them.

finite     what the kernels that only look for NaN and infinity add to a replay without them
first      the audit's passes over a new plan, in seconds
guard      what the guard's Python adds to finding the plan, running it and reading its cost
audit      of one unbroken run, what audited steps and the ones after them take beyond a usual step

For `finite` and `guard`, the two things that are compared alternate step by step.
"""

from __future__ import annotations

import argparse
import itertools
from time import perf_counter
from unittest import mock

import numpy as np

from neonish.backends import gen_backend
from neonish.cli import options
from neonish.layers import GeneralizedCost
from neonish.models.workloads import find_workload
from neonish.optimizers.schedules import Progress
from neonish.training.guard import Guard
from neonish.transforms import CrossEntropyMulti


def excess_share(times: np.ndarray, is_audited: np.ndarray) -> float:
    """The step after an audited one counts too, since it finds the caches cold."""
    affected = is_audited | np.append(False, is_audited[:-1])
    if affected.all():
        return np.nan
    return (times[affected] - times[~affected].mean()).sum() / times.sum()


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
        found, arrays = step.prepare(batch, Progress(0, next(count)))
        report = found.run_once(arrays)
        backend.borrow(report.buffer, report.value).tolist()

    def replay(some):
        run = backend.sequence([call for launcher in some for call in launcher.calls])
        return lambda: (run(), backend.synchronize())

    def medians(*two):
        either = itertools.cycle(two)
        alternating = times(lambda: next(either)(), seconds / 4)
        return np.median(alternating[::2]), np.median(alternating[1::2])

    usual = np.median(times(bare, 0.2))
    first = times(guarded(True), 0, least=3).sum() - 3 * usual

    # The audit paces itself by the clock, so nothing else may run between its steps.
    audited_step, is_audited, audit = guarded(True), [], step.audit
    with mock.patch.object(audit, "run", wraps=audit.run) as turn:

        def noted() -> None:
            audited_step()
            is_audited.append(turn.called)
            turn.reset_mock()  # which would otherwise keep each turn's snapshot alive

        audited = times(noted, seconds / 2)

    replayed, with_guard = medians(bare, guarded(False))
    program.feed(arrays)
    others = [one for one in launchers if one.node.origin.layers != ("guard",)]
    without_check, with_check = medians(replay(others), replay(launchers))
    return {
        "step_ms": 1e3 * replayed,
        "finite": (with_check - without_check) / replayed,
        "first_s": first,
        "guard": with_guard / replayed - 1,
        "audit": excess_share(audited, np.array(is_audited)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("-b", "--backend", default="mkl")
    add("--workloads", type=options.names, default="mlp,mnist-cnn,cifar-cnn,gtsrb,resnet20")
    add("--seconds", type=options.non_negative, default=40, help="for each workload")
    args = parser.parse_args()
    gen_backend(args.backend, rng_seed=0)
    print(f"{'':12}{'step ms':>9}{'finite':>8}{'first':>9}{'guard':>8}{'audit':>8}")
    for name in args.workloads:
        row = "{step_ms:9.2f}{finite:8.1%}{first_s:7.2f} s{guard:8.1%}{audit:8.1%}"
        print(f"{name:12}{row.format(**measure(name, args.seconds))}", flush=True)


if __name__ == "__main__":
    main()
