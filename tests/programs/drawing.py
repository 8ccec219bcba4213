"""Draw a program from a seed: a network, its batches, and what changes between its steps.

Sizes come from short lists, so that many programs share their compiled kernels.
"""

import random
from dataclasses import dataclass, field

import numpy as np

from neonish import Sequences, ops
from neonish import layers as L
from neonish import optimizers as O
from neonish import transforms as T
from neonish.models import Model

CLASSES, WORDS, STEPS = 4, 11, 3
PATHS = "fit", "fit", "hybridized step", "hybridized model"


@dataclass
class Settings:
    """Plain Python state, which the user's code below reads."""

    gain: float = 1.5
    offsets: np.ndarray = field(default_factory=lambda: np.array([0.25]))
    nested: dict = field(default_factory=lambda: {"weights": [1.25]})
    history: list = field(default_factory=list)  # grows, and is never read


class Gain(L.Layer):
    def __init__(self, settings):
        super().__init__()
        self._settings = settings

    def forward(self, x):
        return x * self._settings.gain + self._settings.offsets


class Noise(L.Layer):
    def forward(self, x):
        return x + ops.rand(x.shape)


class Stack(L.Layer):
    """Blocks that keep the shape, in a plain list."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Program:
    """All draws happen here, so a seed gives the same program on every backend."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.seed, self.settings = seed, Settings()
        self.path, self.threads = rng.choice(PATHS), rng.randint(1, 7)
        self.audited = rng.random() < 0.1
        self.kind = rng.choice(["image", "image", "image", "vector", "sequence", "ids"])
        self.width = rng.choice([1, 3, 8, 16, 20] if self.kind == "image" else [6, 16])
        self.side = rng.choice([4, 6, 7])
        self.classifies = rng.random() < 0.7
        self.batches = self._batches()

        layers = [L.LookupTable(WORDS, self.width)] if self.kind == "ids" else []
        for _ in range(rng.randint(1, 4)):
            layers += self._block() if rng.random() < 0.6 else [self._same_shape()]
        if self.kind in ("sequence", "ids"):
            layers.append(rng.choice([L.RecurrentLast, L.RecurrentMean, L.RecurrentSum])())
        elif self.kind == "image" and rng.random() < 0.3:
            layers.append(L.Pooling("all", op="avg"))
        head = [L.Linear(CLASSES), L.Bias(), *[L.Activation(T.Softmax())] * self.classifies]
        self.model = Model([*layers, *head])
        self.always_trained = head[1]
        self.cost, self.optimizer = self._cost(), self._optimizer()

    def __str__(self):
        layers = " ".join(type(layer).__name__ for layer in self.model.walk()[2:])
        shapes = [getattr(x, "values", x).shape for x, _ in self.batches]
        return f"{self.path} on {self.threads} threads, batches {shapes}, {layers}"

    # Data

    def _batches(self):
        rng, draws = self.rng, np.random.RandomState(self.seed)
        rows, steps, padded = rng.choice([3, 4, 9, 18]), rng.choice([1, 5]), rng.random() < 0.7
        image = self.width, self.side, self.side
        shape = {"image": image, "vector": (self.width,)}.get(self.kind, (steps, self.width))
        batches = []
        for n in [rows] * (STEPS - 1) + [rng.choice([rows, rows, rows, 2])]:
            x = draws.standard_normal((n, *shape)).astype(np.float32)
            x = draws.randint(WORDS, size=(n, steps)) if self.kind == "ids" else x
            if padded and self.kind in ("sequence", "ids"):
                x = Sequences(x, draws.randint(1, steps + 1, size=n))
            real = draws.standard_normal((n, CLASSES)).astype(np.float32)
            batches.append((x, draws.randint(CLASSES, size=n) if self.classifies else real))
        return batches

    # Layers

    def _activation(self):
        kinds = [T.Rectlin] * 4 + [T.Tanh, lambda: T.Rectlin(0.1)]
        return L.Activation(self.rng.choice(kinds)())

    def _norm(self):
        return L.LayerNorm() if self.kind in ("sequence", "ids") else L.BatchNorm()

    def _product(self):
        """A layer with weights, from any width to `self.width`."""
        if self.kind == "image":
            size = self.rng.choice([1, 3, 3])
            return L.Convolution((size, size, self.width), padding=size // 2)
        if self.kind == "vector":
            return L.Linear(self.width)
        cell = self.rng.choice([L.LSTM, L.GRU, None])
        return cell(self.width, reset_cells=True) if cell else L.Linear(self.width)

    def _block(self):
        """Layers that may change the shape."""
        rng = self.rng
        if self.kind == "image" and self.side >= 4 and rng.random() < 0.3:
            size, padding = rng.choice([(2, 0), (2, 0), (3, 1)])
            self.side = (self.side + 2 * padding - size) // 2 + 1
            return [
                L.Pooling(size, op=rng.choice(["max", "max", "avg"]), strides=2, padding=padding)
            ]
        self.width = rng.choice([8, 16, 20] if self.kind == "image" else [6, 16])
        if self.kind in ("image", "vector") and rng.random() < 0.15:
            merge = "depth" if self.kind == "image" else "stack"
            joined = L.MergeBroadcast([[self._product()], [self._product(), L.Bias()]], merge)
            self.width *= 2
            return [joined]
        after = [rng.choice([L.Bias, self._norm]), self._activation]
        return [self._product(), *(make() for make in after if rng.random() < 0.6)]

    def _same_shape(self, depth=0):
        rng = self.rng
        simple = [self._norm, self._norm, L.Bias, self._activation, self._product]
        simple += [lambda: L.Dropout(0.75), lambda: Gain(self.settings)]
        if depth or rng.random() < 0.55:
            return rng.choice(simple)() if rng.random() < 0.97 else Noise()
        first, second = self._same_shape(1), self._same_shape(1)
        shared = self._product()
        choices = [
            lambda: L.MergeSum([[first, second], L.SkipNode()]),
            lambda: L.MergeSum([[first], [second]]),
            lambda: L.MergeSum([[shared], [first, shared]]),
            lambda: L.Sequential([shared, first, shared]),
            lambda: Stack([first, second]),
        ]
        if self.kind in ("sequence", "ids"):
            choices.append(lambda: L.TransformerBlock(2, causal=rng.random() < 0.5))
        return rng.choice(choices)()

    def _cost(self):
        base, settings = T.CrossEntropyMulti() if self.classifies else T.SumSquared(), self.settings
        if self.rng.random() < 0.7:
            return L.GeneralizedCost(base)
        return L.GeneralizedCost(lambda y, t: settings.nested["weights"][0] * base(y, t))

    def _optimizer(self):
        """Adam's usual epsilon would turn the rounding of a zero gradient into a whole step."""
        rate = 0.05 if self.classifies else 0.002  # a squared error diverges easily
        kinds = [lambda: O.GradientDescentMomentum(rate, 0.9)] * 4 + [
            lambda: O.GradientDescentMomentum(rate, 0.9, wdecay=0.01, nesterov=True),
            lambda: O.GradientDescentMomentum(rate, 0.9, gradient_clip_norm=1.0),
            lambda: O.Adam(learning_rate=0.05, epsilon=0.1),
        ]
        return self.rng.choice(kinds)()

    # State

    def tensors(self):
        return self.model.named_tensors() | {"noise": self.model.be.random_state}

    def start(self):
        """Build the network, give it values that depend on the seed alone, and freeze parts."""
        self.model.initialize(self.batches)
        draws = np.random.RandomState(self.seed)
        for stream, tensor in enumerate(self.tensors().values()):
            if tensor.grad_mode:
                fan_in = tensor.size / len(tensor) if tensor.ndim > 1 else 4
                values = draws.standard_normal(tensor.shape) / np.sqrt(fan_in)
                tensor.set(values + (tensor.name in ("gamma", "gain")))
            elif tensor.dtype == np.int64 and tensor.shape == (3,):  # the state of a random stream
                tensor.set([self.seed, stream, 0])
        parameters = self._freezable()
        for tensor in self.rng.choice([[], [], parameters[: self.rng.randint(1, 4)]]):
            tensor.frozen = True
        for tensor in parameters:
            tensor.frozen |= self.rng.random() < 0.1

    def _freezable(self):
        return [p for p in self.model.parameters() if p is not self.always_trained.W]

    def change(self):
        """What a user's loop or callback might do between two steps."""
        rng, settings = self.rng, self.settings
        settings.history.append(len(settings.history))
        if rng.random() < 0.6:
            return
        parameter, layers = rng.choice(self._freezable()), self.model.walk()
        changes = [
            lambda: setattr(parameter, "frozen", not parameter.frozen),
            lambda: parameter.set(parameter.get() / 2),
            lambda: setattr(self.optimizer, "learning_rate", self.optimizer.learning_rate / 2),
            lambda: settings.nested["weights"].insert(0, rng.uniform(0.5, 2)),
        ]
        for layer in layers:
            if isinstance(layer, Gain):
                changes.append(lambda: setattr(settings, "gain", rng.uniform(0.5, 2)))
                changes.append(lambda: settings.offsets.fill(rng.uniform(-1, 1)))
            elif isinstance(layer, Stack):
                changes += [layer.blocks.reverse] * 2
            elif isinstance(layer, L.Dropout):
                changes.append(lambda layer=layer: setattr(layer, "keep", rng.uniform(0.5, 0.9)))
        rng.choice(changes)()
