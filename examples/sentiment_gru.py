"""Tell good film reviews from bad with a GRU. The sentences' lengths mask their padding."""

from neonish.callbacks import Callbacks
from neonish.data import load
from neonish.initializers import Constant
from neonish.layers import GRU, Affine, Dropout, GeneralizedCost, LookupTable, RecurrentMean
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import Accuracy, CrossEntropyMulti, Softmax
from neonish.util.argparser import NeonArgparser

parser = NeonArgparser(__doc__, default_overrides={"batch_size": 64, "epochs": 2})
parser.add_argument("--data", default="polarity", help="a data set's name or path")
args = parser.parse_args()
data = load(args.data, args.data_dir)
print(data)

model = Model(
    [
        LookupTable(data.vocabulary_size, 64),
        GRU(64),
        RecurrentMean(),
        Dropout(keep=0.5),
        Affine(len(data.classes), bias=Constant(0), activation=Softmax()),
    ]
)
model.fit(
    data.train,
    cost=GeneralizedCost(CrossEntropyMulti()),
    optimizer=Adam(),
    num_epochs=args.epochs,
    callbacks=Callbacks(model, eval_set=data.held_out, **args.callback_args),
)
print(f"Held-out accuracy: {model.eval(data.held_out, Accuracy()):.2%}")
