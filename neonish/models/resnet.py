"""The ImageNet ResNets (v1.5), with the layer names that timm and torchvision use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from neonish.layers import (
    Activation,
    BatchNorm,
    Convolution,
    Layer,
    MergeBroadcast,
    MergeSum,
    Pooling,
    Sequential,
    SkipNode,
)
from neonish.transforms import Normalizer, Rectlin

#: Whether the blocks are bottlenecks, and the number of blocks in each stage.
RESNETS = {
    "resnet18": (False, (2, 2, 2, 2)),
    "resnet34": (False, (3, 4, 6, 3)),
    "resnet50": (True, (3, 4, 6, 3)),
    "resnet101": (True, (3, 4, 23, 3)),
    "resnet152": (True, (3, 8, 36, 3)),
}
GLOBAL_POOLS = ("avg", "max", "avgmax", "catavgmax")
OUTPUT_STRIDES = (8, 16, 32)


def resnet_trunk(
    architecture: str,
    init: Any = None,
    activation: Callable[[], Any] = Rectlin,
    output_stride: int = 32,
    global_pool: str = "avg",
) -> list[Layer]:
    """Everything before the classifier: from images to features that are pooled over the map.

    Once the map is `output_stride` times smaller than the image, stages dilate instead of striding.
    """

    def normed(
        conv: str, norm: str, size: int, filters: int, stride: int = 1, dilation: int = 1
    ) -> list[Layer]:
        spacing = stride, size // 2 * dilation, dilation if dilation > 1 else None
        return [
            Convolution((size, size, filters), *spacing, init=init, name=conv),
            BatchNorm(eps=1e-5, name=norm),
        ]

    def act(name: str) -> Layer:
        return Activation(activation(), name=name)

    def block(name: str, convolutions: list[tuple[int, ...]], short: Any) -> list[Layer]:
        body: list[Layer] = []
        for i, geometry in enumerate(convolutions, start=1):
            body += normed(f"{name}.conv{i}", f"{name}.bn{i}", *geometry)
            body.append(act(f"{name}.act{i}"))
        last = body.pop()
        return [MergeSum([body, short], name=name), last]

    bottlenecks, counts = RESNETS[architecture]
    layers = [*normed("conv1", "bn1", 7, 64, 2), act("act1")]
    layers.append(Pooling(3, strides=2, padding=1, name="maxpool"))
    channels, dilation = 64, 1
    for stage, count in enumerate(counts):
        width, blocks = 64 << stage, []
        for i in range(count):
            name, stride = f"layer{stage + 1}.{i}", 2 if stage and not i else 1
            incoming = dilation
            if 4 << stage > output_stride:
                stride, dilation = 1, dilation * stride
            convolutions: list[tuple[int, ...]]
            if bottlenecks:
                convolutions = [(1, width), (3, width, stride, incoming), (1, 4 * width)]
            else:
                convolutions = [(3, width, stride, incoming), (3, width, 1, dilation)]
            filters = convolutions[-1][1]
            short: Any = SkipNode()
            if filters != channels:
                short = normed(f"{name}.downsample.0", f"{name}.downsample.1", 1, filters, stride)
            blocks += block(name, convolutions, short)
            channels = filters
        layers.append(Sequential(blocks, name=f"layer{stage + 1}"))
    return [*layers, _global_pool(global_pool)]


def _global_pool(kind: str, name: str = "global_pool") -> Layer:
    if kind in ("avg", "max"):
        return Pooling("all", op=kind, name=name)
    both = [_global_pool(op, f"{name}.{op}") for op in ("avg", "max")]
    if kind == "catavgmax":
        return MergeBroadcast(both, "depth", name=name)
    return Sequential([MergeSum(both), Activation(Normalizer(divisor=2))], name=name)
