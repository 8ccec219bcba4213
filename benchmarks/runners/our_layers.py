"""The layers of `benchmarks.networks`, as a user would write them with neonish."""

from neonish import ops
from neonish.initializers import Constant
from neonish.layers import (
    Activation,
    Affine,
    BatchNorm,
    Conv,
    Layer,
    LayerNorm,
    MergeSum,
    Pooling,
    PositionEmbedding,
    Sequential,
    SkipNode,
    TransformerBlock,
)
from neonish.transforms import Rectlin


class Excite(Layer):
    """Squeeze and excite: scales each channel by a gate that sees the means of all."""

    def __init__(self, gate):
        super().__init__()
        self.gate = sequential(gate)

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdims=True))


class ChannelNorm(Layer):
    """A layer norm over the channels of each pixel."""

    def __init__(self):
        super().__init__()
        self.norm = LayerNorm()

    def forward(self, x):
        return self.norm(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


class LayerScale(Layer):
    def __init__(self, channels):
        super().__init__()
        self.channels = channels

    def build(self, in_shape):
        self.gamma = self.parameter((self.channels, 1, 1), 1e-6)

    def forward(self, x):
        return x * self.gamma


class Vit(Layer):
    """From embedded patches (N, width, H, W) to the features of the class token."""

    def __init__(self, patches, width, heads, blocks):
        super().__init__()
        self.width, self.positions, self.norm = width, PositionEmbedding(patches + 1), LayerNorm()
        self.blocks = Sequential([TransformerBlock(heads) for _ in range(blocks)])

    def build(self, in_shape):
        self.token = self.parameter((1, 1, self.width), 0)

    def forward(self, x):
        token = ops.broadcast_to(self.token, (len(x), 1, self.width))
        x = ops.concatenate([token, x.reshape(len(x), self.width, -1).transpose(0, 2, 1)], 1)
        return self.norm(self.blocks(self.positions(x)))[:, 0]


def _conv(size, filters, stride, padding, groups, bias):
    geometry = {"strides": stride, "padding": padding, "groups": groups}
    return Conv((size, size, filters), bias=Constant(0) if bias else None, **geometry)


def _residual(body, shortcut):
    return MergeSum([sequential(body), sequential(shortcut) if shortcut else SkipNode()])


_KINDS = {
    "conv": _conv,
    "dense": lambda units: Affine(units, bias=Constant(0)),
    "relu": lambda: Activation(Rectlin()),
    "silu": lambda: Activation(ops.silu),
    "hardswish": lambda: Activation(ops.hardswish),
    "hardsigmoid": lambda: Activation(ops.hardsigmoid),
    "sigmoid": lambda: Activation(ops.sigmoid),
    "gelu": lambda: Activation(ops.gelu),
    "batch_norm": BatchNorm,
    "channel_norm": ChannelNorm,
    "layer_scale": LayerScale,
    "mean": lambda: Pooling("all", op="avg"),
    "residual": _residual,
    "excite": Excite,
    "vit": Vit,
}


def sequential(layers):
    return Sequential([_KINDS[kind](*arguments) for kind, *arguments in layers])
