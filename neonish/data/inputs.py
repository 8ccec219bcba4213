"""`read_inputs`: new samples without labels, prepared as a model's training data was."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from neonish.data import columns, records
from neonish.data.array_files import as_samples, is_array_file, read_arrays
from neonish.data.boxes import require_no_boxes, with_boxes
from neonish.data.by_length import TokenIterator
from neonish.data.decode import Picture, probe
from neonish.data.files import decode_text, files_under, some, tidy, warn
from neonish.data.folders import is_picture, is_table, is_text, read_document, read_lines
from neonish.data.frames import column_as_frame, frame_table, is_frame, row_by_name
from neonish.data.iterator import Batch, DataIterator
from neonish.data.layout import LABEL_NAMES
from neonish.data.options import Options
from neonish.data.origin import Origin
from neonish.data.pictures import PictureFiles, Pictures
from neonish.data.preprocessing import Preprocessing
from neonish.data.rows import RowIterator, Rows
from neonish.data.series import Series, latest_windows
from neonish.data.tables import Table, read_table

_Piece = tuple[Any, list[str]]  # inputs, and a name for each sample
_NO_OPTIONS = Options()
_BYTES = (bytes, bytearray, memoryview)
_UPLOAD = Path("the table")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass
class _InMemory(Pictures):
    pictures: list[Picture]

    def __len__(self) -> int:
        return len(self.pictures)

    def encoded(self, rows: np.ndarray) -> list[Picture]:
        return [self.pictures[row] for row in rows.tolist()]


class Inputs(DataIterator):
    """The samples of several files, one after the other. `names` says what each one is."""

    _origin: Origin
    _prep: Preprocessing  # what they were prepared with
    _files: Sequence[str] = ()  # the images among the samples
    _times: np.ndarray | None = None  # for time series: the times that each sample forecasts
    _given: Sequence[Any] = ()  # each piece's samples as they came

    def __init__(self, pieces: Sequence[RowIterator], names: list[str]) -> None:
        super().__init__("inputs", pieces[0].batch_size)
        self.names, self.ndata, self.shape = names, len(names), pieces[0].shape
        self.nbatches = sum(piece.nbatches for piece in pieces)
        self._pieces = pieces

    def _sizes(self) -> list[tuple[int, ...]]:
        """The original height and width of each image."""
        sizes: list[tuple[int, ...]] = []
        for given, piece in zip(self._given, self._pieces, strict=True):
            if isinstance(given, Pictures):
                sizes += [probe(one)[1:] for one in given.encoded(np.arange(len(given)))]
            else:
                shape = getattr(given, "shape", ())
                sizes += [(shape if len(shape) > 2 else self.shape)[-2:]] * piece.ndata
        return sizes

    def _sorted_by_length(self) -> tuple[Inputs, np.ndarray | slice]:
        """The samples sorted to minimise padding, and the index that restores their order."""
        pieces = [one.sorted_by_length() for one in self._pieces if isinstance(one, TokenIterator)]
        if not pieces:
            return self, slice(None)
        starts = np.cumsum([0, *(piece.ndata for piece in pieces[:-1])])
        order = np.concatenate([p._order(None) + at for p, at in zip(pieces, starts, strict=True)])
        return Inputs(pieces, [self.names[row] for row in order]), np.argsort(order)

    def _served_like(self, other: Inputs) -> Inputs:
        return self

    def batches(self, epoch: int | None = None, start: int = 0) -> Iterator[Batch]:
        for piece in self._pieces:
            yield from piece.batches(None, start)
            start = max(start - piece.nbatches, 0)


def read_inputs(
    preprocessing: dict[str, Any],
    paths: Any,
    *,
    batch_size: int | None = None,
    workers: int | None = None,
    decimal: str | None = None,
    text_column: str | None = None,
    pair_column: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    date_order: str | None = None,
    boxes: bool = True,
) -> Inputs:
    """An iterator for `get_outputs`, whose `names` name its samples.

    Args:
        preprocessing: of the data that the model was trained on.
        paths: one or more images, folders, lists of images, tables, array files, or text files
            with a text on each line. Or samples in memory, as `Model.predict` takes them.
        decimal, text_column, pair_column, encoding, header, date_order: by default as in training.
        boxes: false if the images are already cut to their subjects.
    """
    given: dict[str, Any] = {"decimal": decimal, "text_column": text_column, "header": header}
    given |= {"encoding": encoding, "date_order": date_order, "boxes": boxes}
    given["pair_column"] = pair_column
    serving: dict[str, Any] = {"workers": workers, "batch_size": batch_size}
    prep = Preprocessing.from_json(preprocessing)
    inputs = inputs_for(prep, paths, Options(**given), strings_are_paths=True, **serving)
    again = partial(_inputs_like, paths, given | serving)
    inputs._origin = Origin({"preprocessing": preprocessing}, again)
    return inputs


def inputs_for(
    prep: Preprocessing,
    raw: Any,
    options: Options = _NO_OPTIONS,
    strings_are_paths: bool = False,
    workers: int | None = None,
    batch_size: int | None = None,
) -> Inputs:
    """Whatever `raw` is, as the model's input.

    Args:
        strings_are_paths: also for a model of texts. Otherwise a user's text never opens a file.
    """
    if prep.kind == "chat":
        raise ValueError("the model was trained on chats: use `neonish generate`, or `generate`")
    if prep.encoding and not options.encoding:
        options = replace(options, encoding=prep.encoding)
    pieces = _pieces(prep, raw, options, strings_are_paths or prep.kind != "text")
    iterators = []
    for given, names in pieces:
        where = "the array" if isinstance(given, np.ndarray) and names[0] == "0" else names[0]
        where = "the input" if isinstance(given, list) and where == "0" else where
        samples, how = _prepare(prep, given, where, workers)
        iterators.append(prep.iterator(samples, **how, workers=workers, batch_size=batch_size))
    inputs = Inputs(iterators, [name for _, names in pieces for name in names])
    inputs._prep, inputs._given = prep, [given for given, _ in pieces]
    inputs._files = [path for x, _ in pieces if isinstance(x, PictureFiles) for path in x.paths]
    if times := [x.horizon_times() for x, _ in pieces if isinstance(x, Series)]:
        inputs._times = np.concatenate(times)
    return inputs


def _inputs_like(paths: Any, options: dict[str, Any], known: dict[str, Any]) -> Inputs:
    return read_inputs(known["preprocessing"], paths, **options)


def prepare_in_memory(prep: Preprocessing, raw: Any) -> tuple[Rows, dict[str, Any]]:
    """The samples of a frame or an array, and the keywords with which to serve them."""
    ((inputs, _),) = _pieces(prep, raw, _NO_OPTIONS, strings_are_paths=False)
    return _prepare(prep, inputs, "the frame" if is_frame(raw) else "the array")


def _prepare(
    prep: Preprocessing, inputs: Any, where: str, workers: int | None = None
) -> tuple[Rows, dict[str, Any]]:
    samples, lengths = prep.rows(inputs, workers, where, is_new=True)
    return samples, {"lengths": lengths, "transform": prep.transform(inputs, where=where)}


def _pieces(
    prep: Preprocessing, raw: Any, options: Options, strings_are_paths: bool
) -> list[_Piece]:
    if prep.columns:
        raw = column_as_frame(raw) if prep.series else row_by_name(raw)
    if is_frame(raw):
        return [_from_frame(raw, prep, options)]
    takes_pairs = prep.pair_column or prep.may_be_pairs
    if takes_pairs and (pairs := _as_pairs(raw, options)):
        return [(pairs, list(map(str, range(len(pairs)))))]
    is_array = hasattr(raw, "__array__") and not isinstance(raw, Image.Image)
    if (
        is_array
        and (array := np.asarray(raw)).size
        and (array.dtype.kind in "biuf" or array.ndim > 1)
    ):
        return [_from_array(array, prep, options)]
    is_one = isinstance(raw, (str, os.PathLike, *_BYTES, Image.Image)) or hasattr(raw, "read")
    if not is_one and not hasattr(raw, "__iter__"):
        raise TypeError(f"a sample is an image, a file, a text, a row or an array, not {raw!r:.60}")
    items = [item.read() if hasattr(item, "read") else item for item in ([raw] if is_one else raw)]
    if not items:
        raise ValueError("there are no files or samples to read")
    if is_frame(rows := list(map(row_by_name, items))):
        return [_from_frame(rows, prep, options)]
    paths = (os.PathLike, str) if strings_are_paths else os.PathLike
    if all(isinstance(item, paths) for item in items):
        return _read_paths(items, prep, options)
    names = list(map(str, range(len(items))))
    if prep.kind == "text":
        pairs = _as_pairs(items, options) if takes_pairs else None  # from a generator
        return [(pairs or [_text(*item, options) for item in enumerate(items)], names)]
    if prep.kind == "image" and len({isinstance(x, np.ndarray) for x in items}) > 1:
        return [(_pieces(prep, x, options, True)[0][0], [str(n)]) for n, x in enumerate(items)]
    if prep.kind == "image" and any(isinstance(x, (*_BYTES, Image.Image)) for x in items):
        require_no_boxes(prep, options, ["images in memory"])
        return [(_InMemory([_picture(*pair) for pair in enumerate(items)]), names)]
    if all(isinstance(item, _BYTES) for item in items):
        texts = (decode_text(bytes(item), _UPLOAD, options.encoding) for item in items)
        tables = (read_table(_UPLOAD, options, prep.heading, text) for text in texts)
        return [_from_table(table, prep, options) for table in tables]
    if prep.kind == "image" and len({np.shape(item) for item in items}) > 1:
        return [
            (_from_array(np.asarray(x), prep, options)[0], [str(n)]) for n, x in enumerate(items)
        ]
    return [_from_array(np.array(items, object if prep.columns else None), prep, options)]


def _as_pairs(raw: Any, options: Options) -> list[tuple[str, str]] | None:
    """From a tuple of two texts, or from a list or an array of rows with two each."""

    def is_pair(item: Any) -> bool:
        is_two = isinstance(item, (tuple, list)) and len(item) == 2 and not hasattr(item, "_fields")
        return is_two and all(isinstance(text, (str, *_BYTES)) for text in item)

    rows = raw.tolist() if isinstance(raw, np.ndarray) else raw
    rows = [rows] if isinstance(rows, tuple) and is_pair(rows) else rows
    if not isinstance(rows, (tuple, list)) or not all(map(is_pair, rows)):
        return None
    return [(_text(n, a, options), _text(n, b, options)) for n, (a, b) in enumerate(rows)]


def _text(number: int, item: Any, options: Options) -> str:
    if isinstance(item, _BYTES):
        item = decode_text(bytes(item), f"text {number}", options.encoding)
    if not isinstance(item, str):
        raise TypeError(f"the model takes texts, and sample {number} is {item!r:.60}")
    return tidy(item)


def _picture(number: int, item: Any) -> Picture:
    """An image as a file, so that it goes through the same decoding and resizing as in training."""
    if isinstance(item, (str, os.PathLike)):
        return Picture(os.path.expanduser(item))
    if isinstance(item, Image.Image):
        item = _as_file(item)
    if not isinstance(item, _BYTES):
        raise TypeError(f"the model takes images, and sample {number} is {item!r:.60}")
    return Picture(f"number {number}", bytes(item))


def _as_file(image: Any) -> bytes:
    """The image's original file if it is not decoded yet, and otherwise a lossless encoding.

    Training decodes a JPEG at a reduced size, which only the original file can reproduce.
    """
    if getattr(image, "tile", None) and image.fp and not image.tell():
        if hasattr(image.fp, "getvalue"):
            return image.fp.getvalue()
        if image.filename:
            return Path(os.fsdecode(image.filename)).read_bytes()
    file, image = io.BytesIO(), image.copy()  # `save` modifies the object
    if image.mode in _PNG_MODES:
        image.save(file, "PNG", compress_level=0, exif=image.info.get("exif"))
    else:
        image.save(file, "TIFF", compression="raw", exif=image.getexif())
    return file.getvalue()


def _from_array(x: np.ndarray, prep: Preprocessing, options: Options) -> _Piece:
    """One sample or several. For a table, rows may have its columns and not only its features."""
    if prep.columns:
        x = x[None] if x.ndim == 1 and len(x) == len(prep.columns) else x
        is_features = x.dtype.kind in "biuf" and x.shape[1:] == prep.shape and np.isfinite(x).all()
        is_one_to_one = all(column.kind == "number" for column in prep.schema.columns)
        if x.ndim == 2 and not (is_features and (is_one_to_one or len(prep.columns) != x.shape[1])):
            return _from_frame(x, prep, options)
    elif x.shape == prep.shape or (prep.kind == "image" and _is_one_image(x, prep)):
        x = x[None]
    samples = as_samples("the samples", x)
    return samples, list(map(str, range(samples.shape[0])))


def _is_one_image(x: np.ndarray, prep: Preprocessing) -> bool:
    """(H, W), (H, W, C) or (C, H, W). Two axes may also be flat rows, and three grey images."""
    if x.ndim == 2:
        return x.shape[1] != np.prod(prep.shape)
    is_grey_batch = prep.shape[0] == 1 and x.shape[1:] == prep.shape[1:]
    return x.ndim == 3 and not is_grey_batch and (x.shape[2] in (1, 3) or len(x) == prep.shape[0])


def _from_frame(frame: Any, prep: Preprocessing, options: Options) -> _Piece:
    like = prep.heading
    table = frame_table(frame, like, like.windowing and like.windowing.time)
    inputs, names = _from_table(table.read_with(options, like), prep, options)
    return inputs, [name.removeprefix(f"{table.path}:") for name in names]


def _read_paths(paths: Sequence[Any], prep: Preprocessing, options: Options) -> list[_Piece]:
    pieces: list[_Piece] = []
    loose: list[str] = []  # consecutive image files are served together

    def add(found: Sequence[_Piece]) -> None:
        if loose:
            pieces.append((with_boxes(loose.copy(), prep, options), loose.copy()))
            loose.clear()
        pieces.extend(found)

    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        if path.is_dir() and prep.kind == "text":
            files = _wanted(path, is_text, ".txt files")
            add([([read_document(Path(file), options.encoding) for file in files], files)])
        elif path.is_dir() or is_picture(path):
            loose += _wanted(path, is_picture, "images") if path.is_dir() else [str(path)]
        else:
            add(_read_file(path, prep, options))
    add([])
    return pieces


def _wanted(folder: Path, is_wanted: Any, what: str) -> list[str]:
    files = list(files_under(folder))
    wanted = [str(file) for file in files if is_wanted(file)]
    if not wanted:
        raise ValueError(f"{folder} holds no {what}")
    if strays := [file.relative_to(folder) for file in files if not is_wanted(file)]:
        warn(f"{folder}: left out {some(strays)}; only {what} are read")
    return wanted


def _read_file(path: Path, prep: Preprocessing, options: Options) -> list[_Piece]:
    if is_array_file(path):
        is_records = records.is_record_file(path)
        parts = (records.read_records(path) if is_records else read_arrays(path, False)).parts
        pieces = []
        for name, part in parts.items():
            count = len(part.labels) if is_records else part.inputs.shape[0]
            prefix = f"{path}:{name}" if len(parts) > 1 else path
            pieces.append((part.inputs, [f"{prefix}:{row}" for row in range(count)]))
        return pieces
    if prep.kind == "text" and not is_table(path):
        lines = read_lines(path, options.encoding)
        return [([line for _, line in lines], [f"{path}:{number}" for number, _ in lines])]
    if not is_table(path) and not is_text(path):
        raise ValueError(f"{path} is no image, table or array file, judging by its suffix")
    return [_from_table(read_table(path, options, prep.heading), prep, options)]


def _from_table(table: Table, prep: Preprocessing, options: Options) -> _Piece:
    names = [f"{table.path}:{line}" for line in table.lines]
    if prep.columns:
        table = _with_features(table, prep)
        if windowing := prep.heading.windowing:
            series = latest_windows(table, len(prep.labels), windowing)
            return series, series.names if windowing.group else [str(table.path)]
        return table, names
    label = table.lookup(prep.labels[0]) if prep.labels else table.named(LABEL_NAMES)
    free = [i for i in range(len(table.names)) if i != label]
    if prep.kind == "text":
        if prep.may_be_pairs:
            options = replace(options, tokenizer=prep.pretrained_tokenizer)
        text, pair = columns.named_texts(table, options, prep.heading)
        if prep.may_be_pairs and text is pair is None:
            text, pair = columns.named_pair(table) or (None, None)
        if text is None:
            text = columns.trained_text_column(table, [i for i in free if i != pair], prep.heading)
        return columns.texts_of(table, text, pair), names
    if prep.kind == "image" and (files := columns.picture_column(table)) is not None:
        pictures = columns.listed_pictures(table, files)
        listed = list(pictures.paths)
        return with_boxes(
            listed, prep, options
        ) if pictures.boxes is None or not options.boxes else pictures, listed
    return replace(table, features=free), names


def _with_features(table: Table, prep: Preprocessing) -> Table:
    """Select the model's input columns. A missing one is an error, and an unknown one a warning."""
    # Version 1 calls the columns of a table without a header by their numbers.
    find = table.find if prep.version == 1 else table.require
    like, known = prep.heading, {name.casefold() for name in prep.heading.names}
    extra = [repr(name) for name in table.names if known and name and name.casefold() not in known]
    if known and (lost := [repr(name) for name in like.inputs if table.lookup(name) is None]):
        instead = f"; it has {some(extra, 12)}, which the model does not know" if extra else ""
        raise ValueError(f"{table.path} has no column {some(lost, 12)}{instead}")
    if extra:
        warn(f"{table.path}: the model does not know the column {some(extra, 12)}, and ignores it")
    return replace(table, features=list(map(find, like.features)))
