"""MNIST and CIFAR-10 with neon's arguments. They read neon's pickles or the official files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from neonish.aliases import neon_names
from neonish.data import catalog
from neonish.data.archives import unpacked
from neonish.data.arrays import ArrayIterator
from neonish.data.datasets import Dataset
from neonish.data.files import reading
from neonish.data.iterator import DataIterator, check_whole
from neonish.data.options import Options
from neonish.data.source import RawData
from neonish.files import pickles

__all__ = ["CIFAR10", "MNIST"]

Pair = tuple[np.ndarray, np.ndarray]
CONTRAST_NORM = 55
WHITENING_BIAS = 0.1


class _Images(Dataset):
    lshape: tuple[int, int, int]

    def gen_iterators(self) -> dict[str, DataIterator]:
        *pairs, nclass = self.load_data()
        return {
            name: ArrayIterator(X, y, nclass, self.lshape, name=name)
            for name, (X, y) in zip(("train", "valid"), pairs, strict=True)
        }


class MNIST(_Images):
    """The handwritten digits. "valid" is the test set.

    Args:
        normalize: give flat rows from 0 to 1, or with `sym_range` from -1 to 1. Otherwise the
            images stay (n, size, size) bytes.
        size: other than 28 cuts or pads the images at the bottom and the right.
        shuffle: put the training samples in a fixed random order.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = ".",
        subset_pct: float = 100,
        normalize: bool = True,
        sym_range: bool = False,
        size: int = 28,
        shuffle: bool = False,
    ) -> None:
        check_whole("size", size, 1)
        super().__init__("mnist.pkl.gz", catalog.MNIST.url, size, path, subset_pct)
        self.normalize, self.sym_range, self.shuffle = normalize, sym_range, shuffle
        self.lshape = (1, size, size)

    def load_data(self) -> tuple[Pair, Pair, int]:
        """(X, y) for training, the same for testing, and the number of classes."""
        if (path := Path(self.path, self.filename)).is_file():
            stored = pickles.load(path)
            with reading(path, ValueError, TypeError):
                train, test = [(np.reshape(X, (-1, 28, 28)), np.asarray(y)) for X, y in stored]
        else:
            train, test = _pairs(catalog.MNIST(Path(self.path), Options()))
        rows = np.arange(len(train[1]))
        rows = self._subset(np.random.RandomState(0).permutation(rows) if self.shuffle else rows)
        train = self._prepared(train[0][rows]), train[1][rows]
        return train, (self._prepared(test[0]), test[1]), 10

    def _prepared(self, images: np.ndarray) -> np.ndarray:
        side = self.lshape[1]
        border = (0, max(side - 28, 0))
        images = np.pad(images.reshape(-1, 28, 28)[:, :side, :side], ((0, 0), border, border))
        if not self.normalize:
            return images
        rows = np.divide(images.reshape(len(images), -1), 255, dtype=np.float32)
        return 2 * rows - 1 if self.sym_range else rows


class CIFAR10(_Images):
    """The small photos, as rows of 3072 values. "valid" is the test set.

    The steps come in this order.

    Args:
        contrast_normalize: subtract each image's mean, and scale it to a norm of 55.
        normalize: divide by 255.
        whiten: subtract the training mean, and multiply by (covariance + 0.1 I) ** -1/2.
        pad_classes: count 16 classes.
    """

    lshape = (3, 32, 32)

    def __init__(
        self,
        path: str | os.PathLike[str] = ".",
        subset_pct: float = 100,
        normalize: bool = True,
        contrast_normalize: bool = False,
        whiten: bool = False,
        pad_classes: bool = False,
    ) -> None:
        super().__init__(
            "cifar-10-python.tar.gz", catalog.CIFAR10_ARCHIVE.url, None, path, subset_pct
        )
        self.normalize, self.contrast_normalize = normalize, contrast_normalize
        self.whiten, self.pad_classes = whiten, pad_classes

    def load_data(self) -> tuple[Pair, Pair, int]:
        """(X, y) for training, the same for testing, and the number of classes. y is (n, 1)."""
        (train, train_labels), (test, test_labels) = self._stored()
        train, test = self._prepared(self._subset(train)), self._prepared(test)
        if self.whiten:
            train, test = zca_whiten(train, test)
        return (
            (train, self._subset(train_labels).reshape(-1, 1)),
            (test, test_labels.reshape(-1, 1)),
            16 if self.pad_classes else 10,
        )

    def _stored(self) -> list[Pair]:
        root = Path(self.path)
        if not (root / "cifar-10-batches-py").is_dir():
            if not (root / self.filename).is_file():
                return _pairs(catalog.cifar10(root, Options()))
            root = unpacked(root / self.filename)
        names = ([f"data_batch_{number}" for number in range(1, 6)], ["test_batch"])
        return [_pickled([root / "cifar-10-batches-py" / n for n in part]) for part in names]

    def _prepared(self, images: np.ndarray) -> np.ndarray:
        rows = images.reshape(len(images), -1).astype(np.float32)
        if self.contrast_normalize:
            rows -= rows.mean(axis=1, keepdims=True)
            norms = np.linalg.norm(rows, axis=1, keepdims=True)
            rows *= CONTRAST_NORM / np.where(norms > 1e-6, norms, CONTRAST_NORM)
        if self.normalize:
            rows /= 255
        return rows


def zca_whiten(train: np.ndarray, test: np.ndarray) -> Pair:
    """Both, whitened with the mean and covariance of `train`."""
    mean = train.mean(axis=0, dtype=np.float64).astype(np.float32)
    centred = train - mean
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64) / (len(train) - 1))
    matrix = ((axes / np.sqrt(variances + WHITENING_BIAS)) @ axes.T).astype(np.float32)
    return centred @ matrix, (test - mean) @ matrix


def _pairs(source: RawData) -> list[Pair]:
    return [(part.inputs, part.labels) for part in source.parts.values()]


def _pickled(paths: list[Path]) -> Pair:
    images, labels = [], []
    for path in paths:
        stored: Any = pickles.load(path)
        with reading(path, ValueError, TypeError, KeyError, AttributeError):
            batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in stored.items()}
            labels.append(np.asarray(batch["labels"], int))
            images.append(np.reshape(batch["data"], (len(labels[-1]), 3072)))
    return np.concatenate(images), np.concatenate(labels)


__getattr__ = neon_names(__name__)
