"""neon's HDF5 iterators, which stream a file's rows."""

from __future__ import annotations

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from neonish.aliases import neon_names
from neonish.data.array_files import HDF5_DAMAGE, HDF5Rows, MappedRows, hdf5_dataset, open_hdf5
from neonish.data.arrays import checked_labels
from neonish.data.files import reading
from neonish.data.rows import RowIterator, Rows

__all__ = ["HDF5Iterator", "HDF5IteratorAutoencoder", "HDF5IteratorOneHot"]


class HDF5Iterator(RowIterator):
    """Serves the file's `input`, (n, features), with the targets in `output`, (n, k), if any.

    The attribute `lshape` of `input` gives the shape of a row. A dataset `mean`, with a value for
    each channel or each feature, is subtracted.

    Args:
        options: `shuffle`, `batch_size`, `workers`, `seed` and `device_id`.
    """

    def __init__(
        self, hdf_filename: str | os.PathLike[str], name: str | None = None, **options: Any
    ) -> None:
        self.hdf_file = open_hdf5(Path(hdf_filename).expanduser())
        self.inp = hdf5_dataset(self.hdf_file, "input", whole=False)
        with reading(hdf_filename, *HDF5_DAMAGE):
            stored = np.ravel(self.inp.attrs.get("lshape", self.inp.shape[1:] or 1))
            self.lshape = tuple(map(int, stored))
            is_neons = "lshape" in self.inp.attrs
        convert = partial(_converted, self._mean(), is_neons and len(self.lshape) == 2)
        inputs = MappedRows(HDF5Rows(self.inp, self.lshape), convert)
        targets, nclass = self._outputs()
        if targets is not None and targets.shape[0] != len(self.inp):
            raise ValueError(
                f"{hdf_filename} has {len(self.inp)} rows of input but {targets.shape[0]} of output"
            )
        super().__init__(inputs, targets, nclass, name=name, **options)
        self._sources = [os.path.abspath(self.hdf_file.filename)]

    def allocate(self) -> None:
        """neon's call before the first batch. Each batch gets its memory as it is read."""

    def cleanup(self) -> None:
        """Close the file."""
        self.hdf_file.close()

    def _outputs(self) -> tuple[Rows | None, int | None]:
        if "output" not in self.hdf_file:
            return None, None
        self.out = hdf5_dataset(self.hdf_file, "output", whole=False)
        return MappedRows(HDF5Rows(self.out), partial(_converted, None, False)), None

    def _mean(self) -> np.ndarray | None:
        if "mean" not in self.hdf_file:
            return None
        mean = np.ravel(hdf5_dataset(self.hdf_file, "mean")).astype(np.float32)
        if mean.size == math.prod(self.lshape):
            return mean.reshape(self.lshape)
        if mean.size != self.lshape[0]:
            raise ValueError(
                f"{self.hdf_file.filename}: a mean of {mean.size} values suits neither the "
                f"channels nor the features of rows of {self.lshape}"
            )
        return mean.reshape(-1, *[1] * (len(self.lshape) - 1))


class HDF5IteratorOneHot(HDF5Iterator):
    """`output` holds labels, and has the attribute `nclass`."""

    def _outputs(self) -> tuple[Rows | None, int | None]:
        self.out = hdf5_dataset(self.hdf_file, "output")
        where = f"{self.hdf_file.filename}: 'output'"
        if "nclass" not in self.out.attrs:
            raise ValueError(f"{where} needs the attribute nclass")
        with reading(where, *HDF5_DAMAGE):
            nclass = int(np.ravel(self.out.attrs["nclass"])[0])
            return checked_labels(where, self.out[()], nclass), nclass


class HDF5IteratorAutoencoder(HDF5Iterator):
    """The target is the input."""

    def _outputs(self) -> tuple[Rows | None, int | None]:
        return None, None


def _converted(mean: np.ndarray | None, steps_last: bool, rows: np.ndarray) -> np.ndarray:
    rows = rows if rows.dtype == np.float64 else rows.astype(np.float32)
    rows = rows if mean is None else rows - mean
    return rows.swapaxes(1, 2) if steps_last else rows


__getattr__ = neon_names(__name__)
