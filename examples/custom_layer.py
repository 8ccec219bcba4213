"""Write a layer of your own: maxout (Goodfellow et al., 2013). It needs no backward pass."""

import math

from neonish import ops
from neonish.callbacks import Callbacks
from neonish.data import load
from neonish.initializers import Constant, GlorotUniform
from neonish.layers import Affine, Dropout, GeneralizedCost, Layer
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import Accuracy, CrossEntropyMulti, Softmax
from neonish.util.argparser import NeonArgparser


class Maxout(Layer):
    """Each of `units` outputs is the largest of `pieces` affine functions of the input."""

    def __init__(self, units, pieces, name=None):
        super().__init__(name)
        self.units, self.pieces = units, pieces

    def build(self, in_shape):
        inputs = math.prod(in_shape)
        self.W = self.parameter((self.units * self.pieces, inputs), GlorotUniform())
        self.b = self.parameter(self.units * self.pieces, Constant(0))

    def forward(self, x):
        pieces = ops.linear(ops.flatten(x), self.W, self.b)
        return pieces.reshape(-1, self.units, self.pieces).max(axis=2)


args = NeonArgparser(__doc__, default_overrides={"batch_size": 32, "epochs": 20}).parse_args()
digits = load("digits", validation=0.25)

model = Model(
    [Maxout(64, 4), Dropout(keep=0.8), Affine(10, bias=Constant(0), activation=Softmax())]
)
model.fit(
    digits.train,
    cost=GeneralizedCost(CrossEntropyMulti()),
    optimizer=Adam(learning_rate=0.003),
    num_epochs=args.epochs,
    callbacks=Callbacks(model, eval_set=digits.validation, **args.callback_args),
)
print(f"Held-out accuracy: {model.eval(digits.validation, Accuracy()):.2%}")
