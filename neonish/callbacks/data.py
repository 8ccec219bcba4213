"""`callback_data`: the HDF5 file that callbacks share, in neon's layout.

neon's callbacks index it with the floats of `time_markers/minibatch`, and leave out types. h5py
once allowed both, and the subclasses here still do.
"""

from __future__ import annotations

import io
import os
from collections.abc import Collection
from typing import Any

import h5py
import numpy as np

from neonish.callbacks.base import Callback, Frequency
from neonish.files.atomic import replacing


def _whole(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_whole, key))
    if isinstance(key, slice):
        return slice(_whole(key.start), _whole(key.stop), _whole(key.step))
    return int(key) if isinstance(key, (float, np.floating)) and key % 1 == 0 else key


class _Dataset(h5py.Dataset):
    def __getitem__(self, key: Any, **options: Any) -> Any:
        return super().__getitem__(_whole(key), **options)

    def __setitem__(self, key: Any, values: Any) -> None:
        values = np.asarray(values)  # a cost is (1, 1) in neon
        super().__setitem__(_whole(key), values.reshape(()) if values.size == 1 else values)


class _Group(h5py.Group):
    def __getitem__(self, name: Any) -> Any:
        return _lenient(super().__getitem__(name))

    def create_group(self, *args: Any, **options: Any) -> Any:
        return _lenient(super().create_group(*args, **options))

    def create_dataset(
        self, name: str, shape: Any = None, dtype: Any = None, data: Any = None, **options: Any
    ) -> Any:
        dtype = "float32" if dtype is None and data is None else dtype
        return _lenient(super().create_dataset(name, _whole(shape), dtype, data, **options))


class CallbackData(h5py.File, _Group):
    """An in-memory HDF5 file, since HDF5 does not recover from a write to a full disk."""

    def __init__(self) -> None:
        self._image = io.BytesIO()
        super().__init__(self._image, "w")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replace the file in one step, so that it can be plotted while training goes on."""
        self.flush()
        with replacing(path) as temporary:
            temporary.write_bytes(self._image.getvalue())


def _lenient(item: Any) -> Any:
    if isinstance(item, h5py.Dataset):
        return _Dataset(item.id)
    return _Group(item.id) if isinstance(item, h5py.Group) else item


def create_step_series(data: h5py.File, name: str, *row_shape: int) -> h5py.Dataset:
    """A dataset with a row for each step. It can grow, since a stream has no known length."""
    shape = (data["config"].attrs["total_minibatches"], *row_shape)
    series = data.create_dataset(
        name, shape, maxshape=(None, *row_shape), chunks=(1024, *row_shape)
    )
    series.attrs["time_markers"] = "minibatch"
    return series


def write_steps(series: h5py.Dataset, first: int, rows: np.ndarray) -> None:
    if first + len(rows) > len(series):
        series.resize(first + len(rows), axis=0)
    series[first : first + len(rows)] = rows


def create_epoch_series(data: h5py.File, name: str, epochs: int, freq: Frequency) -> h5py.Dataset:
    """A dataset with a value for each epoch that `freq` picks."""
    if name in data:
        raise ValueError(f"two callbacks would write {name}; one of them needs another name")
    picked = [epoch for epoch in range(epochs) if Callback.should_fire(epoch, freq)]
    series = data.create_dataset(name, (len(picked),))
    series.attrs["time_markers"] = "epoch_freq"
    if isinstance(freq, Collection):
        series.attrs["epochs"] = np.array(picked, int)
    else:
        series.attrs["epoch_freq"] = freq or 0
    return series
