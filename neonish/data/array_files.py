"""Arrays in IDX, NumPy and HDF5 files. What a header declares is checked before it is read."""

from __future__ import annotations

import io
import math
import re
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.lib import format as npy

from neonish.core.layout import ceil_div
from neonish.data import limits
from neonish.data.files import open_bytes, plain_name, read_up_to, reading, some
from neonish.data.rows import Rows
from neonish.data.source import PARTS, Part, RawData, only, part_named, without_part
from neonish.files.hdf5 import NotInFile, find_within

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
HDF5_DAMAGE = (KeyError, RuntimeError, TypeError, OverflowError)  # raised by h5py, like OSError
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NPY_HEADER_BYTES = 1 << 16  # more than NumPy accepts
_ROLES = {
    "inputs": ("x", "input", "inputs", "image", "images", "data", "features", "arr_0", "set_x"),
    "labels": ("y", "output", "outputs", "label", "labels", "target", "targets", "arr_1", "set_y"),
    "groups": ("group", "groups"),
    "classes": ("classes", "class_names", "target_names"),
}


def is_idx(path: Path) -> bool:
    return bool(re.search(r"idx\d[-.]u?byte$|\.idx\d?$", plain_name(path).name))


def is_array_file(path: Path) -> bool:
    return is_idx(path) or path.suffix.lower() in (".npz", ".npy", *HDF5_SUFFIXES)


def read_idx(path: Path) -> np.ndarray:
    with reading(path, struct.error), open_bytes(path) as stream:
        zeros, code, axes = struct.unpack(">HBB", stream.read(4))
        if zeros or code not in _IDX_TYPES or not 1 <= axes <= 8:
            raise ValueError(f"{path} does not begin like an IDX file")
        shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
        return _body(path, stream, shape, np.dtype(_IDX_TYPES[code])).reshape(shape)


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if npy.read_magic(stream) == (1, 0):
        return npy.read_array_header_1_0(stream)
    # Later versions can declare a header of 4 GiB, which NumPy would read before rejecting it.
    length = stream.read(4)
    text = stream.read(min(int.from_bytes(length, "little"), _NPY_HEADER_BYTES))
    return npy.read_array_header_2_0(io.BytesIO(length + text))


def _read_npy(where: str, stream: IO[bytes]) -> np.ndarray:
    with reading(where, ValueError, TypeError, SyntaxError):
        shape, fortran_order, dtype = _npy_header(stream)
    if dtype.hasobject:
        raise ValueError(
            f"{where} holds pickled objects, which are never loaded; save plain arrays"
        )
    return _body(where, stream, shape, dtype).reshape(shape, order="F" if fortran_order else "C")


def _body(where: object, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    limits.check_declared(where, shape, dtype.itemsize)
    expected = math.prod(shape) * dtype.itemsize
    if min(shape, default=1) < 1 or not expected:
        raise ValueError(f"{where} is empty: its shape is {shape}")
    content = read_up_to(stream, expected + 1)
    if len(content) != expected:
        found = "more" if len(content) > expected else f"only {len(content):,}"
        raise ValueError(f"{where} declares {shape}, or {expected:,} bytes, but has {found}")
    return np.frombuffer(content, dtype).astype(dtype.newbyteorder("="), copy=False)


def open_hdf5(path: Path) -> h5py.File:
    path.stat()
    with reading(path, *HDF5_DAMAGE):
        # Rows are read in random order, so a chunk cache would only add copies.
        return h5py.File(path, "r", rdcc_nbytes=0)


def hdf5_dataset(file: h5py.File, name: str, whole: bool = True) -> h5py.Dataset:
    """The dataset, checked to be stored in this file, within the size limits and fully written."""
    where = f"{file.filename}: {name!r}"
    with reading(where, *HDF5_DAMAGE):
        try:
            dataset = find_within(file, name)
        except NotInFile as error:
            raise ValueError(f"{where} {error}") from None
        if not isinstance(dataset, h5py.Dataset) or not dataset.shape or not dataset.size:
            raise ValueError(f"{where} is not an array of samples")
        if whole or dataset.ndim > 1:
            limits.check_declared(where, dataset.shape, dataset.dtype.itemsize, whole)
        if dataset.chunks:
            chunks = math.prod(map(ceil_div, dataset.shape, dataset.chunks))
            is_written = dataset.id.get_num_chunks() >= chunks
        else:
            is_written = dataset.id.get_storage_size() >= dataset.nbytes
    if not is_written:
        raise ValueError(f"{where} was not written to its end, and would be read as zeros")
    return dataset


class HDF5Rows:
    """Reads rows on demand, consecutive ones in a single read, and reshapes each to `row_shape`."""

    def __init__(self, dataset: h5py.Dataset, row_shape: tuple[int, ...] | None = None) -> None:
        self._dataset, self._where = dataset, f"{dataset.file.filename}: {dataset.name!r}"
        self.shape: tuple[int, ...] = (len(dataset), *(row_shape or dataset.shape[1:]))
        self.dtype = dataset.dtype.newbyteorder("=")
        if math.prod(self.shape) != dataset.size or min(self.shape) < 1:
            raise ValueError(f"{self._where}: rows of {dataset.shape[1:]} do not fill {row_shape}")

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty((0, *self.shape[1:]), self.dtype)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        with reading(self._where, *HDF5_DAMAGE):
            pieces = [self._dataset[run[0] : run[-1] + 1] for run in runs]
        return np.concatenate(pieces, dtype=self.dtype).reshape(len(rows), *self.shape[1:])


class MappedRows:
    """Rows to which a function is applied as they are read."""

    def __init__(self, rows: Rows, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self._rows, self._function = rows, function
        first = self[np.arange(1)]
        self.shape: tuple[int, ...] = (rows.shape[0], *first.shape[1:])
        self.dtype = first.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._function(self._rows[rows])


def read_arrays(path: Path, labelled: bool = True) -> RawData:
    """The parts in a file, by the names of its arrays: `x` and `y`, `x_train`, `test/labels`."""
    if is_idx(path) or path.suffix.lower() == ".npy":
        return _from_named(path, _with_siblings(path), labelled)
    if path.suffix.lower() in HDF5_SUFFIXES:
        file = open_hdf5(path)
        with reading(path, *HDF5_DAMAGE):
            names = _dataset_names(file)
        return _from_named(path, {n: partial(_from_hdf5, file, n) for n in names}, labelled)
    with reading(path, RuntimeError), zipfile.ZipFile(path) as bundle:

        def member(name: str) -> np.ndarray:
            with bundle.open(name) as stream:
                return _read_npy(f"{path}: {name.removesuffix('.npy')!r}", stream)

        readers = {name.removesuffix(".npy"): partial(member, name) for name in bundle.namelist()}
        return _from_named(path, readers, labelled)


def _single(path: Path) -> np.ndarray:
    if is_idx(path):
        return read_idx(path)
    with reading(path), open(path, "rb") as stream:
        return _read_npy(str(path), stream)


def _with_siblings(path: Path) -> dict[str, Any]:
    """A file of inputs, and the file of labels that is named after it."""
    readers = {"x": partial(_single, path)}
    name = re.sub("idx[2-9]", "idx1", path.name.replace("images", "labels"))
    name = re.sub(r"(?<![A-Za-z])[xX](?![A-Za-z])", "y", name)
    for sibling in (name, f"{name}.gz", name.removesuffix(".gz")):
        if name != path.name and path.with_name(sibling).is_file():
            return readers | {"y": partial(_single, path.with_name(sibling))}
    return readers


def _dataset_names(file: h5py.File) -> list[str]:
    """All dataset names, links included. Aliases with the same role and part count once."""

    def item(name: str) -> Any:
        try:
            return find_within(file, name)
        except NotInFile:
            return name  # an external link, which is an error only if it is used

    visited: list[Any] = [*file]
    file.visit(visited.append)  # which gives each object under one name only
    found: dict[Any, str] = {}
    for prefix in dict.fromkeys(["", *visited]):
        # h5py leaves a name that is not UTF-8 as bytes.
        if isinstance(prefix, str) and isinstance(group := item(prefix), h5py.Group):
            for name in (f"{prefix}/{key}".lstrip("/") for key in group if isinstance(key, str)):
                if not isinstance(member := item(name), h5py.Group):
                    roles = (role for role, usual in _ROLES.items() if without_part(name) in usual)
                    found.setdefault((member, next(roles, name), part_named(name)), name)
    return list(found.values())


def _from_hdf5(file: h5py.File, name: str) -> Any:
    is_inputs = without_part(name) in _ROLES["inputs"]
    dataset = hdf5_dataset(file, name, whole=not is_inputs)
    with reading(f"{file.filename}: {name!r}", *HDF5_DAMAGE):
        if not is_inputs:
            is_text = h5py.check_string_dtype(dataset.dtype)
            return np.array(dataset.asstr("utf-8")[()].tolist()) if is_text else dataset[()]
        limits.check_declared(file.filename, dataset.shape, dataset.dtype.itemsize, whole=False)
        lshape = tuple(map(int, np.ravel(dataset.attrs.get("lshape", ()))))  # as neon stores it
    rows = HDF5Rows(dataset, lshape if len(lshape) == 3 else None)
    return rows[np.arange(len(dataset))] if dataset.nbytes <= limits.CACHED_BYTES else rows


def _from_named(path: Path, readers: dict[str, Any], labelled: bool) -> RawData:
    def find(role: str, part: str) -> Any:
        names = [
            name
            for name in readers
            if without_part(name) in _ROLES[role] and (part_named(name) or "train") == part
        ]
        name = only(names, f"{path} has several arrays that could be the {role}")
        if name is None:
            return None
        array = readers[name]()
        if array.dtype.kind != "S" or role not in ("labels", "classes"):
            return array
        try:
            return np.char.decode(array, "utf-8")
        except UnicodeDecodeError:
            raise ValueError(f"{path}: {name!r} is not UTF-8; save it as str, not bytes") from None

    parts = {}
    for part in PARTS:
        if (inputs := find("inputs", part)) is None:
            continue
        labels, groups = (find(role, part) if labelled else None for role in ("labels", "groups"))
        if labelled and labels is None:
            raise ValueError(
                f"{path} has no labels for its {part} inputs: they are called y or labels, like "
                "the inputs' x or images"
            )
        for role, other in (("labels", labels), ("groups", groups)):
            if other is not None and other.shape[:1] != inputs.shape[:1]:
                raise ValueError(
                    f"{path}: {part} inputs of {inputs.shape}, {role} of {other.shape}"
                )
        parts[part] = Part(as_samples(f"{path}: the {part} inputs", inputs), labels, groups)
    if not parts:
        raise ValueError(
            f"{path} has no array called x, images or input, with or without _train; it has "
            f"{some(list(readers), 8) or 'none'}"
        )
    classes = find("classes", "train") if labelled else None
    return RawData(parts, None if classes is None else np.ravel(classes).astype(str).tolist())


def as_samples(where: str, inputs: Any) -> Rows:
    if inputs.dtype.kind not in "biuf" or not 1 <= len(inputs.shape) <= 5:
        raise ValueError(f"{where} must be rows of numbers, not {inputs.dtype} {inputs.shape}")
    if not isinstance(inputs, np.ndarray):
        return MappedRows(inputs, _channels_first)
    if inputs.dtype.kind == "f":
        is_usable = (np.abs(inputs) <= np.finfo(np.float32).max).reshape(len(inputs), -1).all(1)
        if not is_usable.all():
            raise ValueError(f"{where} have a value that is not finite in row {is_usable.argmin()}")
    return _channels_first(inputs)


def _channels_first(x: np.ndarray) -> np.ndarray:
    """Images as (N, C, H, W). Three axes are grey images if uint8, and otherwise (N, T, F)."""
    if x.ndim == 1 or (x.ndim == 3 and x.dtype == np.uint8):
        return x[:, None]
    if x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        return x.transpose(0, 3, 1, 2)
    return x
