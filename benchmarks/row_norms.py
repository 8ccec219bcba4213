"""`rms_norm`, a composite, against `layer_norm`, which has kernels of its own, on `mkl`."""

import argparse
from timeit import timeit

import numpy as np

from neonish import autograd, ops
from neonish.backends import gen_backend
from neonish.compiler.function import CompiledFunction

SHAPES = (1, 768), (128, 768), (4096, 768), (2048, 4096)


def plan(be, norm, shape, backward):
    rng = np.random.default_rng(0)
    weight = be.ones(shape[1])
    weight.attach_grad()

    def function(x, dy):
        x.attach_grad()
        with autograd.record():
            y = norm(x, shape[1], weight)
        return (y, autograd.gradients(y, [x, weight], dy)) if backward else y

    return CompiledFunction(function, be).run(*rng.normal(size=(2, *shape))).plan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    be = gen_backend("mkl", threads=args.threads)
    print("the time of rms_norm over that of layer_norm: forward, and with the backward pass")
    for shape in SHAPES:
        ratios = []
        for backward in (False, True):
            plans = [plan(be, norm, shape, backward) for norm in (ops.rms_norm, ops.layer_norm)]
            runs = min(max(10**7 // np.prod(shape), 1), 1000)
            times = np.array(
                [[timeit(p.run, number=runs) for p in plans] for _ in range(args.turns)]
            )
            ratios.append(np.median(times[:, 0] / times[:, 1]))
        print(f"{shape!s:14}", *(f"{ratio:6.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
