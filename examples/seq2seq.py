"""Sort eight random digits: one GRU reads them, and another writes them in order."""

import numpy as np

from neonish.callbacks import Callbacks
from neonish.data import ArrayIterator
from neonish.initializers import Constant, Gaussian
from neonish.layers import GRU, Affine, GeneralizedCost, LookupTable, Seq2Seq
from neonish.models import Model
from neonish.optimizers import Adam, PolySchedule
from neonish.transforms import CrossEntropyMulti, Softmax
from neonish.util.argparser import NeonArgparser

parser = NeonArgparser(__doc__, default_overrides={"batch_size": 64, "epochs": 6})
parser.add_argument("--samples", type=int, default=10_000, help="to train on")
args = parser.parse_args()

# The digits are 1 to 9, since the decoder's first input is 0.
rng = np.random.default_rng(args.rng_seed)
x, unseen = rng.integers(1, 10, (args.samples, 8)), rng.integers(1, 10, (1000, 8))
target = np.sort(x)
delayed = np.pad(target, [(0, 0), (1, 0)])[:, :-1]


def reader():
    return [LookupTable(10, 16, Gaussian()), GRU(64)]


model = Model(Seq2Seq([reader(), [reader(), Affine(10, bias=Constant(0), activation=Softmax())]]))
model.fit(
    ArrayIterator([x, delayed], target, nclass=10, shuffle=True),
    cost=GeneralizedCost(CrossEntropyMulti()),
    optimizer=Adam(learning_rate=0.01, schedule=PolySchedule(args.epochs, 1)),
    num_epochs=args.epochs,
    callbacks=Callbacks(model, **args.callback_args),
)

written = model.get_outputs(unseen).argmax(-1)  # the decoder now reads its own output
print(unseen[0], "->", written[0])
print(f"Sorted without a mistake: {(written == np.sort(unseen)).all(1).mean():.2%}")
