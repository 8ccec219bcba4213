"""The peak memory of one step of `fit` on one large sample, without the audit and with it."""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks import harness
from neonish import layers as L
from neonish.backends import gen_backend
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti, Rectlin, Softmax


def convnet(rank: int, filters: int) -> list[Any]:
    options: dict[str, Any] = {"padding": 1, "batch_norm": True, "activation": Rectlin()}
    first, second = (L.Conv((*[3] * rank, filters), **options) for _ in range(2))
    return [first, second, L.Pooling((2,) * rank), L.Pooling("all", op="avg")]


SAMPLES = {
    "image": ((3, 1024, 1024), lambda: convnet(2, 16)),
    "volume": ((1, 96, 96, 96), lambda: convnet(3, 8)),
    "attention": ((5000, 16), lambda: [L.TransformerBlock(2, causal=True), L.RecurrentMean()]),
    "lstm": ((20_000, 16), lambda: [L.LSTM(128), L.RecurrentMean()]),
}


def peak_mib(name: str, audit: bool) -> float:
    shape, layers = SAMPLES[name]
    gen_backend("mkl", rng_seed=0, threads=1)
    data = np.random.default_rng(0).standard_normal((1, *shape), np.float32), np.zeros(1, int)
    model = Model([*layers(), L.Affine(2, activation=Softmax())])
    model.fit(data, L.GeneralizedCost(CrossEntropyMulti()), Adam(), 1, audit=audit)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_a_new_process(name: str, audit: bool) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(peak_mib, name, audit).result()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    harness.print_row("MiB", "without", "with", "ratio")
    for name in SAMPLES:
        without, audited = (in_a_new_process(name, audit) for audit in (False, True))
        harness.print_row(name, without, audited, audited / without)


if __name__ == "__main__":
    main()
