"""Classify CIFAR-10 with a residual network (He et al., 2016) of 6 * blocks + 2 layers."""

from neonish.callbacks import Callbacks
from neonish.data import load
from neonish.initializers import Constant
from neonish.layers import Activation, Affine, Conv, GeneralizedCost, MergeSum, Pooling, SkipNode
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum, PolySchedule
from neonish.transforms import Accuracy, CrossEntropyMulti, Rectlin, Softmax
from neonish.util.argparser import NeonArgparser

parser = NeonArgparser(__doc__, default_overrides={"batch_size": 50, "epochs": 12})
parser.add_argument("--data", default="cifar10", help="a data set's name or path")
parser.add_argument("--blocks", type=int, default=3, help="in each of the three stages")
args = parser.parse_args()
data = load(args.data, args.data_dir, augment="pad=4,flip", validation=0)


def conv(size, filters, stride=1, activation=None):
    geometry = {"strides": stride, "padding": size // 2}
    return Conv((size, size, filters), batch_norm=True, activation=activation, **geometry)


def block(filters, stride):
    body = [conv(3, filters, stride, Rectlin()), conv(3, filters)]
    shortcut = SkipNode() if stride == 1 else conv(1, filters, stride)
    return [MergeSum([body, shortcut]), Activation(Rectlin())]


blocks = [
    block(filters, stride if i == 0 else 1)
    for filters, stride in ((16, 1), (32, 2), (64, 2))
    for i in range(args.blocks)
]
head = Affine(len(data.classes), bias=Constant(0), activation=Softmax())
model = Model([conv(3, 16, activation=Rectlin()), blocks, Pooling("all", op="avg"), head])
schedule = PolySchedule(args.epochs, 1)
model.fit(
    data.train,
    cost=GeneralizedCost(CrossEntropyMulti()),
    optimizer=GradientDescentMomentum(0.05, 0.9, wdecay=5e-4, schedule=schedule),
    num_epochs=args.epochs,
    callbacks=Callbacks(model, eval_set=data.test, **args.callback_args),
)
print(f"Test accuracy: {model.eval(data.test, Accuracy()):.2%}")
