"""One script for any number of workers: a text classifier whose table is spread over them.

    python examples/data_parallel.py
    mpiexec -n 4 python examples/data_parallel.py

Both print the same costs. The texts are random ids, labelled by whether most of those are even.
"""

import argparse

import numpy as np

from neonish import distributed
from neonish.backends import gen_backend
from neonish.data import ArrayIterator
from neonish.layers import Affine, GeneralizedCost, LookupTable, RecurrentSum
from neonish.models import Model
from neonish.optimizers import Adagrad
from neonish.transforms import Accuracy, CrossEntropyMulti, Softmax

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("-b", "--backend", default="mkl")
parser.add_argument("--rows", type=int, default=1000, help="of the table")
args = parser.parse_args()

gen_backend(args.backend, rng_seed=0, batch_size=100)  # the batch of all workers together
ids = np.random.RandomState(0).randint(args.rows, size=(11_000, 5))
labels = (ids % 2 == 0).sum(axis=1) > 2
train = ArrayIterator(ids[1000:], labels[1000:], nclass=2, shuffle=True)
test = ArrayIterator(ids[:1000], labels[:1000], nclass=2)

table = LookupTable(args.rows, 16, sparse_weight=True)
model = Model([table, RecurrentSum(), Affine(2, activation=Softmax())])
cost, optimizer = GeneralizedCost(CrossEntropyMulti()), Adagrad(learning_rate=0.1)
history = model.fit(train, cost=cost, optimizer=optimizer, num_epochs=3)
accuracy = model.eval(test, Accuracy())  # every rank takes part, and gets the result

world = distributed.world()
if world.rank == 0:
    print(f"{world.size} x {len(table.W)} rows; epoch costs", np.round(history.epoch_costs, 5))
    print(f"test accuracy {accuracy:.1%}")
