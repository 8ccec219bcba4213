"""Squeeze MNIST's 784 pixels into 72 numbers with convolutions, and draw them again from those."""

import os

import numpy as np
from PIL import Image

from neonish.callbacks import Callbacks
from neonish.data import MNIST, ArrayIterator
from neonish.initializers import Constant, GlorotUniform
from neonish.layers import Conv, Deconv, GeneralizedCost
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyBinary, Logistic, Rectlin
from neonish.util.argparser import NeonArgparser

parser = NeonArgparser(__doc__, default_overrides={"batch_size": 32, "epochs": 1})
parser.add_argument("--subset_pct", type=float, default=25, help="of the training images to use")
parser.add_argument("--picture", help="a PNG to write, of ten digits above their copies")
args = parser.parse_args()
if args.picture and os.path.exists(args.picture) and not args.overwrite:
    parser.error(f"{args.picture} exists: choose another name, or give --overwrite")
(train, _), (test, _), _ = MNIST(args.data_dir, args.subset_pct).load_data()
train, test = (images.reshape(-1, 1, 28, 28) for images in (train, test))

common = {"init": GlorotUniform(), "strides": 2, "bias": Constant(0)}
encoder = [
    Conv((4, 4, 16), padding=1, activation=Rectlin(), **common),
    Conv((4, 4, 16), padding=1, activation=Rectlin(), **common),
    Conv((3, 3, 8), name="code", **common),
]
decoder = [
    Deconv((3, 3, 16), activation=Rectlin(), **common),
    Deconv((4, 4, 16), padding=1, activation=Rectlin(), **common),
    Deconv((4, 4, 1), padding=1, activation=Logistic(), **common),
]
model = Model([encoder, decoder])
model.fit(
    ArrayIterator(train, shuffle=True),  # without labels, the target is the input
    cost=GeneralizedCost(CrossEntropyBinary()),
    optimizer=Adam(learning_rate=0.003),
    num_epochs=args.epochs,
    callbacks=Callbacks(model, eval_set=ArrayIterator(test), **args.callback_args),
)

copies = model.get_outputs(test).reshape(test.shape)
print(f"A code has {model.get_outputs(test[:1], layer='code').size} numbers")
print(f"Squared error of the mean image: {np.mean((test - train.mean(0)) ** 2):.4f} a pixel")
print(f"Squared error of the copies: {np.mean((test - copies) ** 2):.4f} a pixel")
if args.picture:
    sheet = np.vstack([np.hstack(images[:10, 0]) for images in (test, copies)])
    Image.fromarray((255 * sheet).astype(np.uint8)).save(args.picture)
