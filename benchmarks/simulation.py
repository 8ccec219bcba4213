"""A training step on more threads than this machine has, for `scaling --simulate`.

`fit` plans for that many threads, and runs on `serial_openmp.c`, which times each thread's share of
each parallel region by itself. Between two barriers, the longest share counts. Python is serial.
"""

import ctypes
import heapq
import json
import math
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import harness, networks
from neonish.backends.codegen.cache import cached_file

SERIAL, FORK, CHUNK = -1, -2, -3  # of serial_openmp.c
#: Assumed, for each level of a tree barrier: a cache line's trip to another core and back.
BARRIER_US_PER_LEVEL = 0.5
WARM_UP_STEPS = 5  # `fit` times the layout conversions of the first few


class Cost(NamedTuple):
    """In milliseconds. All but `work` are parts of the simulated time."""

    work: float = 0  # of all threads together
    longest_shares: float = 0
    serial: float = 0
    barriers: float = 0

    @property
    def time(self) -> float:
        return self.longest_shares + self.serial + self.barriers


def total(costs) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def costs_by_node(stretches: np.ndarray, threads: int) -> dict[int, Cost]:
    """From rows of (node, phase, thread, nanoseconds). Starting a team costs one more barrier."""
    barrier = BARRIER_US_PER_LEVEL * math.log2(threads) / 1e3
    parts, shares, chunks = defaultdict(list), defaultdict(dict), defaultdict(list)
    for node, phase, thread, nanoseconds in stretches.tolist():
        ms = nanoseconds / 1e6
        if thread in (SERIAL, FORK):
            parts[node].append(Cost(work=ms, serial=ms, barriers=barrier * (thread == FORK)))
        elif thread <= CHUNK:
            chunks[node, phase].append((CHUNK - thread, ms))
        else:
            shares[node, phase][thread] = shares[node, phase].get(thread, 0) + ms
    for (node, phase), of_threads in shares.items():
        busy_until = sorted(of_threads.values())
        for _, ms in sorted(chunks[node, phase]):  # each goes to the first thread that is free
            heapq.heapreplace(busy_until, busy_until[0] + ms)
        waiting = barrier * (len(busy_until) > 1)
        parts[node].append(Cost(sum(busy_until), max(busy_until), barriers=waiting))
    return {node: total(costs) for node, costs in parts.items()}


def record(name: str, threads: int, steps: int) -> dict[str, Cost]:
    """In a process that runs on `serial_openmp.c`: the cost of each node of a step."""
    from benchmarks.runners.ours import build
    from neonish.backends import gen_backend
    from neonish.backends.mkl.calls import NativeCall, address_of
    from neonish.data import ArrayIterator
    from neonish.layers import GeneralizedCost
    from neonish.transforms import CrossEntropyMulti

    runtime, backend = ctypes.CDLL(None), gen_backend("mkl", rng_seed=0, threads=threads)
    backend._mkl = backend._dnnl = None  # their threads spin-wait, which deadlocks here
    names, choose = ["Python, and the start and end of the replay"], backend.kernel_for

    def marked(bind, number):
        begin, end = (NativeCall(address_of(runtime.begin_node), [n]) for n in (number, 0))
        return lambda operands: [begin, *bind(operands), end]

    def marked_kernel(node, offered):
        kernel, number = choose(node, offered), len(names)
        names.append(_describe(node, kernel))
        if packing := kernel.packing:
            packing = replace(packing, bind=marked(packing.bind, number))
        return replace(kernel, bind=marked(kernel.bind, number), packing=packing)

    network, timed = networks.find(name), []
    x, labels = (batches[0] for batches in network.random_batches())

    class Timed(ArrayIterator):
        def batches(self, epoch=None, start=0):
            (batch,) = super().batches()
            yield from [batch] * WARM_UP_STEPS
            for _ in range(steps):
                runtime.begin_step()
                yield batch
                runtime.begin_node(0)
                count = ctypes.c_long.in_dll(runtime, "stretch_count").value
                first = ctypes.POINTER(ctypes.c_long).in_dll(runtime, "stretches")
                timed.append(np.ctypeslib.as_array(first, (count, 4)).copy())

    data = Timed(x, labels, nclass=network.classes, batch_size=len(x))
    model, optimizer = build(name)
    model.initialize(data)
    backend.kernel_for = marked_kernel
    model.fit(data, GeneralizedCost(CrossEntropyMulti()), optimizer, 1, audit=False)
    # Noise would always lengthen the longest share, so each counts with its best time.
    best = np.min(timed, axis=0)
    return {f"{i} {names[i]}": cost for i, cost in sorted(costs_by_node(best, threads).items())}


def _describe(node, kernel) -> str:
    ops = "+".join(dict.fromkeys(m.op for m in node.members if m.op != "full"))
    ops = "update" if node.origin.phase == "update" and node.body else ops
    shapes = (" ".join(str(list(v.shape)) for v in side) for side in _largest(node))
    return f"{ops} [{kernel.name}] {' -> '.join(shapes)}"


def _largest(node):
    """Two inputs and an output, by which to recognise a node."""
    inputs, outputs = (sorted(side, key=lambda v: -v.size) for side in (node.inputs, node.outputs))
    return inputs[:2], outputs[:1]


def simulate(name: str, threads: int, steps: int, avx2: bool = False) -> dict[str, Cost]:
    source = Path(__file__).with_name("serial_openmp.c")

    def build(path: Path) -> None:
        command = ["gcc", "-O2", "-shared", "-fPIC", "-fopenmp", source, "-o", path]
        subprocess.run(command, check=True)

    runtime = cached_file("serial_openmp.so", source.read_text(), build)
    environment = os.environ | {"LD_PRELOAD": str(runtime)} | (harness.AVX2 if avx2 else {})
    command = [sys.executable, "-m", "benchmarks.simulation", name, str(threads), str(steps)]
    output = subprocess.check_output(command, cwd=harness.ROOT, env=environment, text=True)
    return {node: Cost(*cost) for node, cost in json.loads(output.splitlines()[-1]).items()}


if __name__ == "__main__":
    print(json.dumps(record(sys.argv[1], *map(int, sys.argv[2:]))))
