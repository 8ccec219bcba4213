"""Classify MNIST with one hidden layer. But for its imports, this would run on neon too."""

from neonish.callbacks.callbacks import Callbacks

from neonish import logger
from neonish.data import MNIST
from neonish.initializers import Constant, GlorotUniform
from neonish.layers import Affine, GeneralizedCost
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum, Schedule
from neonish.transforms import Accuracy, CrossEntropyMulti, Rectlin, Softmax
from neonish.util.argparser import NeonArgparser

args = NeonArgparser(__doc__).parse_args()
mnist = MNIST(path=args.data_dir)

start = {"init": GlorotUniform(), "bias": Constant(0)}
model = Model(
    [Affine(100, activation=Rectlin(), **start), Affine(10, activation=Softmax(), **start)]
)
model.fit(
    mnist.train_iter,
    cost=GeneralizedCost(CrossEntropyMulti()),
    optimizer=GradientDescentMomentum(0.1, 0.9, schedule=Schedule([6], 0.1)),
    num_epochs=args.epochs,
    callbacks=Callbacks(model, eval_set=mnist.valid_iter, **args.callback_args),
)
logger.display(model)
print(f"Test accuracy: {model.eval(mnist.valid_iter, Accuracy())[0]:.2%}")
