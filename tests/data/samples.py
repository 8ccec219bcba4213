"""Small data sets for the tests, and ways to look at what an iterator gives."""

import struct

import numpy as np
from PIL import Image

from neonish.core import tree


def pixels(seed, height=8, width=8):
    return np.random.RandomState(seed).randint(256, size=(height, width, 3)).astype(np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def photos(folder, count=6, classes=("cat", "dog")):
    """Image k, counting through the classes, is `pixels(k)`."""
    for label, name in enumerate(classes):
        for index in range(count):
            save(folder / name / f"{index:03}.png", pixels(label * count + index))
    return folder


def idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def everything(iterator, epoch=None, start=0):
    """A pass as one batch."""
    batches = [tree.flatten(tuple(batch)) for batch in iterator.batches(epoch, start)]
    columns = zip(*(arrays for arrays, _ in batches), strict=True)
    return tree.unflatten(batches[0][1], map(np.concatenate, columns))


def as_bytes(x):
    """Images that were loaded with standardize="none", as (N, H, W, C) bytes again."""
    return np.round(x * 255).astype(np.uint8).transpose(0, 2, 3, 1)


#: For `load`: all samples, with their own values.
PLAIN = {"validation": 0, "standardize": "none"}
