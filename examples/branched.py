"""Read a digit, and on a side branch say whether it is odd: one trunk, two outputs, two costs."""

import numpy as np

from neonish.callbacks import Callbacks
from neonish.data import load
from neonish.initializers import Constant
from neonish.layers import Affine, BranchNode, GeneralizedCost, Multicost, Tree
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyBinary, CrossEntropyMulti, Logistic, Rectlin, Softmax
from neonish.util.argparser import NeonArgparser

args = NeonArgparser(__doc__, default_overrides={"batch_size": 32, "epochs": 20}).parse_args()
digits = load("digits", validation=0.25)
train = [(x, [digit, digit % 2]) for x, digit in digits.train.batches()]


def dense(units, activation):
    return Affine(units, bias=Constant(0), activation=activation)


fork = BranchNode("fork")
trunk = [dense(128, Rectlin()), fork, dense(64, Rectlin()), dense(10, Softmax())]
model = Model(Tree([trunk, [fork, dense(16, Rectlin()), dense(1, Logistic())]]))
costs = [GeneralizedCost(CrossEntropyMulti()), GeneralizedCost(CrossEntropyBinary())]
model.fit(
    train,
    cost=Multicost(costs, weights=[1, 0.5]),
    optimizer=Adam(),
    num_epochs=args.epochs,
    callbacks=Callbacks(model, multicost=True, **args.callback_args),
)

truth = np.concatenate([digit for _, digit in digits.validation.batches()])
which, odd = model.get_outputs(digits.validation)
print(f"Held-out accuracy, digit: {np.mean(which.argmax(1) == truth):.2%}")
print(f"Held-out accuracy, odd or even: {np.mean((odd[:, 0] > 0.5) == truth % 2):.2%}")
