"""What `Model.predict` gives for a model with a class for each pixel."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from neonish.core.layout import Shape
from neonish.data.mask_values import Legend
from neonish.files.atomic import replacing
from neonish.layers import Layer
from neonish.outputs import Input, Output, PathLike, claim, require_distinct
from neonish.transforms import PixelwiseSoftmax

_CLAIMED_AT_ONCE = 64  # each claim holds a file open


class Segmentation:
    """A mask for each image, at the image's own size and with the training masks' values.

    Attributes:
        names: of the images: files, or positions.
        classes: their names, in the order of `probabilities`.
        probabilities: (N, classes, H, W), at the model's size.
    """

    def __init__(
        self,
        probabilities: np.ndarray,
        names: list[str],
        classes: list[str],
        sizes: Sequence[tuple[int, ...]],
        legend: Legend,
    ) -> None:
        self.probabilities, self.names, self.classes = probabilities, names, classes
        self._sizes, self._legend = sizes, legend
        self._files: Sequence[str] = ()  # the images that were read

    @classmethod
    def _joined(cls, parts: Sequence[Segmentation], files: Sequence[str]) -> Segmentation:
        whole = cls(
            np.concatenate([part.probabilities for part in parts]),
            [name for part in parts for name in part.names],
            parts[0].classes,
            [size for part in parts for size in part._sizes],
            parts[0]._legend,
        )
        whole._files = files
        return whole

    @cached_property
    def labels(self) -> list[np.ndarray]:
        """(H, W) for each image: each pixel's position in `classes`."""
        return list(map(_likeliest, self.probabilities, self._sizes))

    @cached_property
    def masks(self) -> list[np.ndarray]:
        """(H, W) grey levels or palette indices for each image, or (H, W, 3) colours."""
        return list(map(self._legend.pixels, self.labels))

    def images(self) -> list[Image.Image]:
        """The masks as PIL images, with the training masks' palette."""
        return list(map(self._legend.image, self.masks))

    def save(self, folder: PathLike, overwrite: bool = False) -> list[Path]:
        """Write a PNG file for each image, under its name, and return the paths."""
        read = [("an image", file) for file in self._files]
        outputs = mask_outputs(folder, self.names, read, overwrite)
        self._write(outputs)
        return [Path(output.path) for output in outputs]

    def _write(self, outputs: Sequence[Output]) -> None:
        for image, output in zip(self.images(), outputs, strict=True):
            with claim([output]), replacing(output.path) as temporary:
                image.save(temporary, "PNG")

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Segmentation({len(self)} masks, classes={self.classes})"


def legend_of_model(model: Layer) -> Legend | None:
    """For a model that was trained on arrays of labels: a mask's values are the class numbers."""
    last = model.walk()[-1]
    if not isinstance(getattr(last, "transform", None), PixelwiseSoftmax):
        return None
    shapes = model.in_shape, model.out_shape
    is_dense = all(isinstance(shape, tuple) and len(shape) == 3 for shape in shapes)
    if not is_dense or model.in_shape[1:] != model.out_shape[1:]:
        return None
    return Legend("grey", list(range(model.out_shape[0])))


def pixel_probabilities(who: str, outputs: np.ndarray, classes: int, size: Shape) -> np.ndarray:
    """(N, classes, H, W) from flat rows. They may be logits, or of the second of two classes."""
    if outputs.shape[1] / math.prod(size) not in (classes, classes == 2):
        raise ValueError(f"{who} does not give {classes} classes for each of {size} pixels")
    y = outputs.reshape(len(outputs), -1, *size)
    are_probabilities = 0 <= y.min() <= y.max() <= 1
    if y.shape[1] == 1:
        y = np.concatenate([1 - y if are_probabilities else np.zeros_like(y), y], axis=1)
    if are_probabilities and np.allclose(y.sum(1), 1, atol=0.02):  # allow for 16-bit rounding
        return y
    weights = np.exp(y - y.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def _likeliest(probabilities: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """The probabilities are resized and not the labels, so that edges come out smooth."""
    best = np.full(size, -np.inf, np.float32)
    labels = np.zeros(size, np.min_scalar_type(len(probabilities) - 1))
    for label, plane in enumerate(probabilities.astype(np.float32, copy=False)):
        resized = np.asarray(
            Image.fromarray(plane).resize(list(size[::-1]), Image.Resampling.BILINEAR)
        )
        labels[resized > best] = label
        np.maximum(best, resized, out=best)
    return labels


def mask_outputs(
    folder: PathLike, names: Sequence[str], read: Sequence[Input], overwrite: bool
) -> list[Output]:
    """The file of each image's mask, all known to be writable before the first is written.

    The folders in which the images differ are kept, and so are suffixes that tell two apart.
    """
    paths = [Path(os.path.abspath(name)) for name in names]
    common = os.path.commonpath([path.parent for path in paths])
    paths = [path.relative_to(common) for path in paths]
    stems = [re.sub(r"\.\w+$", "", str(path)) for path in paths]
    taken = Counter(stem.casefold() for stem in stems)
    outputs = []
    for name, path, stem in zip(names, paths, stems, strict=True):
        file = f"{stem if taken[stem.casefold()] == 1 else path}.png".replace(":", "_")
        target = Path(folder).expanduser() / file
        outputs.append(
            Output(f"the mask of {name}", target, overwrite, remedy="choose another folder")
        )
    require_distinct(outputs, read)
    for first in range(0, len(outputs), _CLAIMED_AT_ONCE):
        claim(outputs[first : first + _CLAIMED_AT_ONCE]).close()
    return outputs
