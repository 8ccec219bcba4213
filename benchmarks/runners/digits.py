"""The steps of a plain `python train.py -b mkl`."""

from benchmarks.runners.ours import InTurns
from neonish.backends import gen_backend
from neonish.data import load
from neonish.layers import GeneralizedCost
from neonish.models.workloads import WORKLOADS
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti


def train(turns, threads):
    workload = WORKLOADS["digits-cnn"]
    gen_backend("mkl", rng_seed=0, batch_size=workload.batch_size, threads=threads)
    data, cost = InTurns(load("digits").train, turns), GeneralizedCost(CrossEntropyMulti())
    workload.model().fit(data, cost, Adam(learning_rate=0.003), num_epochs=1)
