"""Check seeded random models, and count the alarms. On a sound backend there must be none.

NEONISH_ISA=avx2 python -m tests.consistency.random_models -b mkl --count 500
"""

import argparse
import random
import sys
import warnings

import numpy as np

import neonish
from neonish import layers as L
from neonish import optimizers as O
from neonish import transforms as T
from neonish.backends import create_backend
from neonish.consistency import check
from neonish.data import ArrayIterator
from neonish.initializers import Constant, Gaussian
from neonish.models import Model

CLASSES = 5


def activation(rng):
    kinds = [T.Rectlin] * 5 + [T.Tanh, T.Logistic, T.GELU, T.Explin, lambda: T.Rectlin(0.1)]
    return rng.choice([*kinds, lambda: None])()


def bias_or_norm(rng):
    return rng.choice([{}, {"bias": Constant(0)}, {"bias": Gaussian(0, 1)}, {"batch_norm": True}])


def convnet(rng):
    shape = rng.choice([1, 3, rng.randint(1, 33)]), rng.randint(5, 19), rng.randint(5, 19)
    channels, side, layers = shape[0], min(shape[1:]), []
    for _ in range(rng.randint(1, 3)):
        size = rng.choice([s for s in (1, 2, 3, 3, 3, 3, 4, 5) if s <= side])
        stride, padding = rng.choice([1, 1, 1, 2]), rng.choice([0, size // 2])
        channels = rng.choice([rng.randint(1, 33), rng.randint(1, 33), 16, 32, 64])
        options = {"activation": activation(rng), **bias_or_norm(rng)}
        layers.append(L.Conv((size, size, channels), strides=stride, padding=padding, **options))
        side = (side + 2 * padding - size) // stride + 1
        extra = rng.choice(["max", "max", "avg", "residual", "dropout", None])
        if extra in ("max", "avg") and side >= 3:
            size, padding = rng.choice([(2, 0), (2, 0), (3, 0), (3, 1)])
            layers.append(L.Pooling(size, op=extra, strides=2, padding=padding))
            side = (side + 2 * padding - size) // 2 + 1
        elif extra == "residual":
            body = L.Conv((3, 3, channels), padding=1, **bias_or_norm(rng))
            layers += [L.MergeSum([body, L.SkipNode()]), L.Activation(T.Rectlin())]
        elif extra == "dropout":
            layers.append(L.Dropout(0.7))
    return [*layers, *[L.Pooling("all", op="avg")] * (rng.random() < 0.3)], shape


def fused_convnet(rng):
    """The usual blocks, whose norms, sums and poolings run inside their convolutions."""
    shape = rng.choice([1, 3, rng.randint(8, 33)]), rng.randint(12, 21), rng.randint(12, 21)
    channels, layers = rng.choice([16, 32, rng.randint(9, 50)]), []

    def conv(**options):
        size = rng.choice([1, 3, 3, 3, 5])
        return L.Conv((size, size, channels), padding=size // 2, **options)

    for _ in range(2):
        if rng.random() < 0.3:
            layers += [conv(bias=Gaussian(0, 1), activation=T.Rectlin()), L.Pooling(2)]
            continue
        body = [conv(batch_norm=True, activation=T.Rectlin()), conv(batch_norm=True)]
        layers += [conv(batch_norm=True, activation=T.Rectlin(), strides=rng.choice([1, 1, 2]))]
        layers += [L.MergeSum([body, L.SkipNode()]), L.Activation(T.Rectlin())]
    return layers, shape


def separable_net(rng):
    """Depthwise convolutions and other small groups, between pointwise ones."""
    shape, layers = (3, rng.randint(9, 30), rng.randint(9, 30)), []
    for _ in range(2):
        width, groups = rng.choice([1, 1, 2, 4, 8]), rng.randint(2, 12)
        size, stride = rng.choice([3, 3, 5, 7]), rng.choice([1, 1, 2])
        spatial = {"groups": groups, "strides": stride, "padding": size // 2}
        for taps, geometry in ((1, {}), (size, spatial)):
            options = {"activation": activation(rng), **bias_or_norm(rng), **geometry}
            layers.append(L.Conv((taps, taps, width * groups), **options))
    return [*layers, *[L.Pooling(2)] * (rng.random() < 0.5)], shape


def segmenter(rng):
    """Dilated, oblong and transposed convolutions."""
    shape, layers = (rng.randint(3, 40), rng.randint(9, 25), rng.randint(9, 25)), []
    for _ in range(2):
        height, width = rng.choice([(3, 3), (3, 3), (1, 7), (5, 1), (3, 5)])
        dilation = rng.choice([1, 2, 3, 6])
        padding = {"pad_h": height // 2 * dilation, "pad_w": width // 2 * dilation}
        options = {"activation": activation(rng), **bias_or_norm(rng)}
        fshape = height, width, rng.randint(20, 70)
        layers.append(L.Conv(fshape, padding=padding, dilation=dilation, **options))
    size, stride = rng.choice([(2, 2), (4, 2), (3, 1)])
    options = {"activation": activation(rng), **bias_or_norm(rng)}
    layers.append(L.Deconv((size, size, rng.randint(1, 20)), strides=stride, **options))
    return [*layers, *[L.Pooling(2)] * (rng.random() < 0.5)], shape


def perceptron(rng):
    layers = [
        L.Affine(rng.randint(1, 70), activation=activation(rng), **bias_or_norm(rng))
        for _ in range(rng.randint(1, 3))
    ]
    return layers, (rng.choice([rng.randint(1, 40), rng.randint(1000, 1100)]),)


def sequence_model(rng):
    units = rng.randint(1, 20)
    core = rng.choice(
        [
            lambda: L.LSTM(units, reset_cells=True),
            lambda: L.GRU(units, reset_cells=rng.random() < 0.5, reset_after=rng.random() < 0.5),
            lambda: L.Recurrent(units, activation=rng.choice([T.Tanh, T.Rectlin])()),
            lambda: L.TransformerBlock(2, causal=rng.random() < 0.5, dropout=rng.choice([0, 0.1])),
        ]
    )
    embedding = L.LookupTable(40, 2 * rng.randint(1, 9))
    return [embedding, core(), rng.choice([L.RecurrentLast, L.RecurrentMean])()], (
        rng.randint(1, 12),
    )


def inputs(rng, shape):
    """Besides plain noise, what makes for ties, cancellation, dead units and saturation."""
    noise = np.random.RandomState(rng.randrange(2**32)).standard_normal(shape)
    kinds = [
        noise,
        noise,
        noise * 1e-3,
        noise * 30,
        noise + 20,
        np.round(noise),
        noise * (noise > 1.5),
    ]
    return rng.choice([*kinds, np.clip(noise * 200, 0, 255)]).astype(np.float32)


def random_problem(seed):
    """The first four arguments of `check`, on the current backend."""
    rng = random.Random(seed)
    family = rng.choice([convnet] * 7 + [perceptron, perceptron, sequence_model])
    by_seed = {4: fused_convnet, 9: fused_convnet, 7: separable_net, 8: segmenter}
    family = by_seed.get(seed % 10, family)
    (layers, shape), size = family(rng), rng.choice([1, 2, 3, 5, 8, 13])
    if family is perceptron and seed % 2:
        size += 16  # dense layers take other kernels for a few rows
    draws = np.random.RandomState(seed)
    x = inputs(rng, (2 * size, *shape))
    x = draws.randint(40, size=x.shape) if family is sequence_model else x
    last, cost = rng.choice(
        [(T.Softmax, T.CrossEntropyMulti)] * 4
        + [(T.Logistic, T.CrossEntropyBinary), (T.Identity, T.MeanSquared)]
    )
    optimizer = rng.choice(
        [
            lambda: O.GradientDescentMomentum(0.01, 0.9),
            lambda: O.GradientDescentMomentum(0.1, 0.9, wdecay=1e-3, nesterov=True),
            lambda: O.GradientDescentMomentum(
                0.01, 0, gradient_clip_norm=1, gradient_clip_value=0.1
            ),
            *(O.Adam, O.AdamW, O.RMSProp, O.Adagrad, O.Adadelta),
        ]
    )
    return (
        Model([layers, L.Affine(CLASSES, bias=Constant(0), activation=last())]),
        ArrayIterator(x, draws.randint(CLASSES, size=len(x)), CLASSES, batch_size=size),
        L.GeneralizedCost(cost()),
        optimizer(),
    )


def alarm(backend, seed):
    """What `check` or an audited `fit` holds against the backend, or None."""
    with backend, warnings.catch_warnings():
        warnings.simplefilter("ignore", neonish.SlowPathWarning)
        model, data, cost, optimizer = random_problem(seed)
        report = check(model, data, cost, optimizer, [backend], steps=2, progress=False)
        try:
            model.fit(data, cost=cost, optimizer=optimizer, num_epochs=1)
        except neonish.NumericalError as error:
            return report.first or (error if error.blame == "backend" else None)
        return report.first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backend", default="mkl")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    alarms = 0
    for seed in range(args.first, args.first + args.count):
        options = {"rng_seed": seed, "threads": 1 + seed % 3, "precision": args.precision}
        if found := alarm(create_backend(args.backend, **options), seed):
            alarms += 1
            print(f"seed {seed}: {found}", flush=True)
        if (done := seed + 1 - args.first) % 20 == 0 or done == args.count:
            print(f"{alarms} alarms on {done} models on {args.backend}", flush=True)
    return alarms > 0


if __name__ == "__main__":
    sys.exit(main())
