"""Check seeded random models, and count the alarms. On a sound backend there must be none.

NEONISH_ISA=avx2 python -m tests.consistency.random_models -b mkl --count 500
python -m tests.consistency.random_models -b mkl --count 300 --awkward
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


def noise(rng, *shape):
    return np.random.RandomState(rng.randrange(2**32)).standard_normal(shape)


def inputs(rng, shape):
    """Besides plain noise, what makes for ties, cancellation, dead units and saturation."""
    x = noise(rng, *shape)
    kinds = [x, x, x * 1e-3, x * 30, x + 20, np.round(x), x * (x > 1.5), np.clip(x * 200, 0, 255)]
    return rng.choice(kinds).astype(np.float32)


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


# Healthy but awkward runs. Each family gives its layers and its inputs.


def small_net(rng):
    """Any kind of layer, in a few sizes, so that runs share their compiled kernels."""
    width, options = rng.choice([8, 20]), {"activation": activation(rng), **bias_or_norm(rng)}
    conv = L.Conv((3, 3, width), padding=1, **options)
    cell = rng.choice([L.LSTM, L.GRU, L.Recurrent])
    block = L.TransformerBlock(2, causal=rng.random() < 0.5, norm_first=rng.random() < 0.5)
    return rng.choice(
        [
            ([L.Affine(width, **options)], (rng.choice([30, 1050]),)),
            ([conv, L.Pooling(2), L.Conv((3, 3, 16), **options)], (rng.choice([3, 16]), 12, 12)),
            ([cell(width, activation=T.Tanh()), L.RecurrentLast()], (rng.choice([6, 120]), 8)),
            ([block, L.RecurrentMean()], (10, 8)),
        ]
    )


def saturated(rng):
    """Unscaled inputs, with which a softmax gives one key or class all of the weight."""
    dropout, steps = rng.choice([0, 0, 0.1]), rng.choice([20, 45])
    block = L.TransformerBlock(2, causal=rng.random() < 0.5, norm_first=False, dropout=dropout)
    layers = rng.choice([[block, L.RecurrentMean()]] * 3 + [[L.RecurrentMean()]])
    x = noise(rng, 24, steps, 8)
    x = rng.choice([np.exp(5 * x), np.exp(2 * x), 30 * x, 1e3 * x, 100 + x, 1e4 + 100 * x])
    return [L.Affine(16, bias=True), *layers], x


def tiny(rng):
    layers, shape = small_net(rng)
    scale = rng.choice([1e-12, 1e-20, 1e-30, 1e-35, 1e-37, 1e-37, 1e-39, 1e-43])
    x = noise(rng, 24, *shape)
    return layers, scale * rng.choice([x, np.abs(x)])


def huge(rng):
    layers, shape = small_net(rng)
    x = noise(rng, 24, *shape)
    return layers, rng.choice([1e3 * x, 1e6 * x, 1e8 * x, 1e5 + x, np.exp(4 * x)])


def picture(rng, *shape):
    """Images or volumes whose pixels are much alike, so that roundings pile up in their sums."""
    distances = (np.indices(shape[2:]).T / shape[2:] - 0.5).T
    ball, x = (distances**2).sum(0) < 0.1, np.abs(noise(rng, *shape))
    flat = np.broadcast_to(np.abs(noise(rng, *shape[:2], *[1] * ball.ndim)), shape)
    return rng.choice([ball * x, ball * x, flat, 255 * (x > 2), 0.7 + x / 100])


def long_sums(rng):
    options = {"activation": activation(rng), **bias_or_norm(rng)}
    kind = rng.choice(["image", "image", "row", "tokens"])
    if kind == "image":
        size, channels = rng.choice([1, 3, 5]), rng.choice([1, 3, 16])
        conv = L.Conv((size, size, 16), padding=size // 2, **options)
        pooling = [L.Pooling(2)] * (rng.random() < 0.5)
        return [conv, *pooling, L.Pooling("all", op="avg")], picture(rng, 6, channels, 320, 320)
    if kind == "row":
        return [L.Affine(4, **options)], picture(rng, 6, 1, 250_000)[:, 0]
    ids = np.where(noise(rng, 12, 1, 4000) > 2, 1, 2)  # nearly all padding
    if rng.random() < 0.5:
        return [L.LookupTable(4, 8), L.RecurrentMean()], ids[:, 0]
    core = rng.choice([lambda: L.TransformerBlock(2), lambda: L.GRU(8), lambda: L.LSTM(8)])
    return [L.LookupTable(4, 8), core(), L.RecurrentMean()], ids[:6, 0, :600]


def grouped(rng):
    width = rng.choice([16, 32])
    layers = [
        L.Conv((3, 3, width), padding=1, groups=groups, activation=T.Rectlin(), **bias_or_norm(rng))
        for groups in (1, rng.choice([2, 4, width]))
    ]
    return [*layers, L.Pooling("all", op="avg")], picture(rng, 96, 1, 28, 28)


def volumes(rng):
    layers = [
        L.Conv((3, 3, 3, 8), padding=1, groups=groups, activation=T.Rectlin(), **bias_or_norm(rng))
        for groups in (1, rng.choice([1, 1, 2]))
    ]
    side = rng.choice([16, 24])
    return [*layers, L.Pooling("all", op="avg")], picture(rng, 12, 1, side, side, side)


AWKWARD = saturated, tiny, huge, long_sums, grouped, volumes


def awkward_alarm(backend, seed):
    """What stops three steps of `fit`, or `get_outputs` or `eval` after them, or None."""
    rng = random.Random(seed)
    with backend, warnings.catch_warnings():
        warnings.simplefilter("ignore", neonish.SlowPathWarning)
        layers, x = AWKWARD[seed % len(AWKWARD)](rng)
        x = x.astype(np.float32) if x.dtype.kind == "f" else x
        data = ArrayIterator(x, np.arange(len(x)) % CLASSES, CLASSES, batch_size=len(x) // 3)
        model = Model([layers, L.Affine(CLASSES, bias=Constant(0), activation=T.Softmax())])
        optimizer = rng.choice([O.Adam, O.Adam, O.RMSProp])()
        try:
            model.fit(data, L.GeneralizedCost(T.CrossEntropyMulti()), optimizer, 1)
            model.get_outputs(data)
            model.eval(data, T.Misclassification())
        except neonish.NumericalError as error:
            return error
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backend", default="mkl")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--awkward", action="store_true", help="healthy runs with extreme numbers")
    args = parser.parse_args()
    alarms, run = 0, awkward_alarm if args.awkward else alarm
    for seed in range(args.first, args.first + args.count):
        options = {"rng_seed": seed, "precision": args.precision}
        options["threads"] = 1 + (seed // len(AWKWARD) if args.awkward else seed) % 3
        if found := run(create_backend(args.backend, **options), seed):
            alarms += 1
            print(f"seed {seed}: {found}", flush=True)
        if (done := seed + 1 - args.first) % 20 == 0 or done == args.count:
            print(f"{alarms} alarms on {done} models on {args.backend}", flush=True)
    return alarms > 0


if __name__ == "__main__":
    sys.exit(main())
