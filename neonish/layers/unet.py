"""The U-Net of Ronneberger, Fischer and Brox (2015), with padding and batch norm."""

from __future__ import annotations

from neonish import ops
from neonish.core.tensor import Tensor
from neonish.layers.base import Layer
from neonish.layers.containers import Sequential
from neonish.layers.conv import Conv, Convolution_bias, Deconvolution
from neonish.layers.pool import Pooling
from neonish.transforms.activation import Rectlin


class UNet(Layer):
    """Logits (N, classes, H, W) for images (N, C, H, W) of any size.

    It halves the image `depth` times, doubling `width` channels each time, and then enlarges it
    again, joining in the features that each level had on the way down.

    >>> model = Model([UNet(3), Activation(PixelwiseSoftmax())])
    """

    def __init__(
        self, classes: int, width: int = 16, depth: int = 4, name: str | None = None
    ) -> None:
        if min(classes, width, depth) < 1:
            raise ValueError(f"UNet: {classes=}, {width=} and {depth=} must all be positive")
        super().__init__(name)
        self.classes, self.width, self.depth = classes, width, depth
        widths = [width << level for level in range(depth + 1)]
        self.down = [_block(channels) for channels in widths]
        self.pools = [Pooling(2, padding="same") for _ in range(depth)]
        self.enlarge = [Deconvolution((2, 2, channels), strides=2) for channels in widths[-2::-1]]
        self.up = [_block(channels) for channels in widths[-2::-1]]
        self.head = Convolution_bias((1, 1, classes))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block, pool in zip(self.down, self.pools, strict=False):
            skips.append(block(x))
            x = pool(skips[-1])
        x = self.down[-1](x)
        for enlarge, block, skip in zip(self.enlarge, self.up, reversed(skips), strict=True):
            x = enlarge(x)[:, :, : skip.shape[2], : skip.shape[3]]  # an odd side was rounded up
            x = block(ops.concatenate([skip, x], axis=1))
        return self.head(x)


def _block(channels: int) -> Sequential:
    return Sequential(
        [Conv((3, 3, channels), padding=1, batch_norm=True, activation=Rectlin()) for _ in range(2)]
    )
