"""What ops that reduce along rows cost on `mkl`, as multiples of `layer_norm` on the same input.

Each is timed as a plan, forward and then forward and backward, with the fusion of rows and without
it. A figure is the least over turns in which all take part. To compare two versions of neonish, run
this file with each of them, and compare the microseconds.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from neonish import autograd, ops
from neonish.backends import create_backend
from neonish.compiler.function import CompiledFunction

SHAPES = "4096x256,2048x768,512x4096"
CALLS = 5  # in one turn
#: Each takes x, a weight and a bias.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "layer_norm": lambda x, w, b: ops.layer_norm(x, len(w), w, b),
    "rms_norm": lambda x, w, b: ops.rms_norm(x, len(w), w),
    "softmax": lambda x, w, b: ops.softmax(x, -1),
    "log_softmax": lambda x, w, b: ops.log_softmax(x, -1),
    "logsumexp": lambda x, w, b: ops.logsumexp(x, -1),
    "norm": lambda x, w, b: ops.norm(x, axis=-1),
    "instance_norm": lambda x, w, b: ops.instance_norm(x.reshape(-1, 8, len(w)), weight=w[:8]),
    "group_norm": lambda x, w, b: ops.group_norm(x.reshape(-1, 8, len(w)), 2, w[:8], b[:8]),
}


def replay_of(
    function: Callable[..., Any], shape: tuple[int, ...], backward: bool, backend: Any
) -> Callable[[], None]:
    def compute(head: Any, *inputs: Any) -> Any:
        if not backward:
            return function(*inputs)
        for x in inputs:
            x.attach_grad()
        with autograd.record():
            y = function(*inputs)
        return y, [g for g in autograd.gradients(y, list(inputs), head) if g is not None]

    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(size, np.float32) for size in (shape, shape[-1], shape[-1])]
    with backend:
        head = rng.standard_normal(function(*map(backend.array, inputs)).shape, np.float32)
        program, leaves = CompiledFunction(compute, backend).prepare(head, *inputs)
    program.run(leaves)
    return program.plan.run


def least_times(calls: dict[Any, Callable[[], None]], turns: int, clock: Any) -> dict[Any, float]:
    least = dict.fromkeys(calls, float("inf"))
    for _ in range(turns):
        for key, call in calls.items():
            call()
            start = clock()
            for _ in range(CALLS):
                call()
            least[key] = min(least[key], (clock() - start) / CALLS)
    return least


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--shapes", default=SHAPES, help="the rows are a multiple of 8")
    parser.add_argument("--ops", default=",".join(FUNCTIONS))
    parser.add_argument("--threads", type=int, help="with 1, the clock is the thread's CPU time")
    parser.add_argument("--turns", type=int, default=20)
    args = parser.parse_args()
    clock = time.thread_time if args.threads == 1 else time.perf_counter
    fused, apart = (create_backend("mkl", threads=args.threads) for _ in range(2))
    apart.disabled_passes = {"fuse_rows"}
    names = dict.fromkeys(["layer_norm", *args.ops.split(",")])
    print(f"{'':26}{'forward':>27}{'forward and backward':>27}")
    print(f"{'':26}" + f"{'us':>10}{'ratio':>8}{'unfused':>9}" * 2)
    for text in args.shapes.split(","):
        shape = tuple(map(int, text.split("x")))
        calls = {
            (name, backward, backend): replay_of(FUNCTIONS[name], shape, backward, backend)
            for name in names
            for backward in (False, True)
            for backend in (fused, apart)
        }
        times = least_times(calls, args.turns, clock)
        for name in names:
            line = f"{text:12}{name:14}"
            for backward in (False, True):
                own, unit = times[name, backward, fused], times["layer_norm", backward, fused]
                unfused = times[name, backward, apart]
                line += f"{own * 1e6:10.1f}{own / unit:8.2f}{unfused / unit:9.2f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
