"""Classify CIFAR-10 with three stages of convolution, batch norm and pooling."""

from neonish.callbacks import Callbacks
from neonish.data import load
from neonish.initializers import Constant
from neonish.layers import Affine, Conv, Dropout, GeneralizedCost, Pooling
from neonish.models import Model
from neonish.optimizers import Adam, PolySchedule
from neonish.transforms import Accuracy, CrossEntropyMulti, Rectlin, Softmax
from neonish.util.argparser import NeonArgparser

parser = NeonArgparser(__doc__, default_overrides={"batch_size": 50, "epochs": 12})
parser.add_argument("--data", default="cifar10", help="a data set's name or path")
args = parser.parse_args()
data = load(args.data, args.data_dir, augment="pad=2,flip", validation=0)

stages = [
    [Conv((3, 3, filters), padding=1, batch_norm=True, activation=Rectlin()), Pooling(2)]
    for filters in (32, 64, 128)
]
head = Affine(len(data.classes), bias=Constant(0), activation=Softmax())
model = Model([stages, Dropout(keep=0.8), head])
model.fit(
    data.train,
    cost=GeneralizedCost(CrossEntropyMulti()),
    optimizer=Adam(learning_rate=0.002, schedule=PolySchedule(args.epochs, 1)),
    num_epochs=args.epochs,
    callbacks=Callbacks(model, eval_set=data.test, **args.callback_args),
)
print(f"Test accuracy: {model.eval(data.test, Accuracy()):.2%}")
