"""Write an image set into a record file, and stream it from there."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from neonish.data import records
from neonish.data.decode import Geometry
from neonish.data.files import WrongEncoding
from neonish.data.fitting import fit_scale, fit_shape
from neonish.data.labels import encode_labels
from neonish.data.loading import PathLike, load, read_source
from neonish.data.mask_values import with_masks
from neonish.data.options import Options
from neonish.data.origin import Origin
from neonish.data.pictures import CHUNK_IMAGES, DecodedRows, Pictures
from neonish.data.prefetch import default_pool_size, in_order
from neonish.data.preprocessing import Preprocessing
from neonish.data.rows import RowIterator, Rows
from neonish.data.splitting import group_checksums, rows_without_copies
from neonish.files.atomic import replacing

ENCODINGS = ("original", "raw", "png", "jpeg")
JPEG_QUALITY = 95
_TRIAL = Geometry(1, 1, 1, frames=1, full_scale=1)


def pack(
    data: PathLike,
    path: PathLike,
    *,
    data_dir: PathLike | None = None,
    encoding: str | None = None,
    text_encoding: str | None = None,
    workers: int | None = None,
    **options: Any,
) -> dict[str, int]:
    """Write all parts of an image set into one record file, and return their sizes.

    Every image is decoded on the way, so a damaged one is found now and not during training.

    Args:
        data: what `load` takes.
        encoding: "original" keeps the files' own bytes, and is the default unless `image_size`,
            `resize` or `channels` is given. Otherwise it is "raw" pixels, which are the fastest
            to read; "png" and "jpeg" are smaller.
        text_encoding: that of a list of images; `load` calls it `encoding`.
    """
    chosen = Options.of(options | {"encoding": text_encoding})
    reshapes = bool(chosen.image_size or chosen.resize or chosen.channels or chosen.frames)
    try:
        name, source = read_source(data, data_dir, chosen)
    except WrongEncoding as error:
        raise WrongEncoding(str(error).replace("with --encoding", "with --text-encoding")) from None
    read = filter(os.path.exists, [data, *source.files]) if os.path.exists(path) else ()
    if any(os.path.samefile(file, path) for file in read):
        raise ValueError(f"pack would overwrite its own input, {path}")
    chosen = chosen.or_else(source.defaults)
    if with_masks(source, regression=None):
        raise ValueError(f"pack is for images with one class each, and {name} has masks")
    classes, labels = encode_labels(name, source, regression=False)
    prep = fit_shape(source, np.arange(len(labels["train"])), chosen)
    if prep.kind != "image" or classes is None:
        raise ValueError(f"pack is for images with classes, which {name} does not hold")
    are_files = all(isinstance(part.inputs, Pictures) for part in source.parts.values())
    encoding = encoding or ("original" if are_files and not reshapes else "raw")
    if encoding not in ENCODINGS:
        raise ValueError(f"encoding is one of {', '.join(ENCODINGS)}, not {encoding!r}")
    is_original = encoding == "original"
    if is_original and (reshapes or not are_files):
        raise ValueError("the encoding 'original' is for image files that keep size and channels")
    if encoding in ("png", "jpeg") and (prep.white != 255 or prep.shape[0] not in (1, 3)):
        raise ValueError(f"{encoding} is for grey or colour pixels from 0 to 255; use raw")
    header = {
        "classes": classes,
        "shape": prep.geometry[:3] if encoding == "raw" else None,
        "white": prep.white,
        "cropped": source.cropped if is_original else prep.crop_to_box,
        "resize": prep.resize,
        "standardize": source.defaults.get("standardize"),
        "fallback_size": source.defaults.get("fallback_size") if is_original else prep.shape[1:],
    }
    with replacing(path) as draft, records.create(Path(draft), header) as file:
        for part, content in source.parts.items():
            inputs, count, group = content.inputs, len(labels[part]), file.create_group(part)
            if is_original:  # decode only to detect damage, and so at the smallest size
                tried = DecodedRows(inputs, _TRIAL, chosen.boxes, workers)
                encode = partial(_originals, inputs, tried)
            else:
                encode = partial(_encoded, prep.rows(inputs, workers)[0], encoding)
            records.write_blobs(group.create_group("images"), _all(part, encode, count, workers))
            records.write_blobs(group.create_group("names"), _names(inputs, count))
            records.write_column(group, "labels", labels[part])
            if is_original and chosen.boxes and inputs.boxes is not None:
                records.write_column(group, "boxes", inputs.boxes)
            if content.groups is not None:
                numbers = group_checksums(content.groups)
                records.write_column(group, "groups", numbers.astype(np.int32))
    return {part: len(labels[part]) for part in source.parts}


def _all(
    part: str, encode: Callable[[np.ndarray], list[bytes]], count: int, workers: int | None
) -> Iterator[bytes]:
    chunks = (np.arange(i, min(i + CHUNK_IMAGES, count)) for i in range(0, count, CHUNK_IMAGES))
    jobs = (partial(encode, rows) for rows in chunks)
    with tqdm(total=count, desc=part, unit=" images", leave=False, disable=None) as bar:
        for blobs in in_order(jobs, default_pool_size() if workers is None else workers):
            yield from blobs
            bar.update(len(blobs))


def _originals(pictures: Pictures, tried: Rows, rows: np.ndarray) -> list[bytes]:
    tried[rows]
    found = pictures.encoded(rows)
    return [picture.content or Path(picture.name).read_bytes() for picture in found]


def _encoded(images: Rows, encoding: str, rows: np.ndarray) -> list[bytes]:
    if images.dtype != np.uint8:
        raise ValueError(
            f"pack stores 8-bit pixels, and these images are {images.dtype}; image files keep "
            "more bits if they are packed as they are, without a size or an encoding"
        )
    if encoding == "raw":
        return [image.tobytes() for image in images[rows]]
    blobs = []
    for image in images[rows]:
        pixels, stream = image[0] if len(image) == 1 else image.transpose(1, 2, 0), io.BytesIO()
        Image.fromarray(pixels).save(stream, encoding, quality=JPEG_QUALITY)
        blobs.append(stream.getvalue())
    return blobs


def _names(inputs: Any, count: int) -> Iterator[bytes]:
    """File names, without the folders that they all share."""
    paths = [os.path.abspath(path) for path in getattr(inputs, "paths", ())]
    if not paths:
        return (b"number %d" % row for row in range(count))
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return (os.fsencode(os.path.relpath(path, shared)) for path in paths)


class ImageRecordIter(RowIterator):
    """Streams one part of a record file. It holds the index and a few batches, never the images.

    `shard(rank, size)` gives an iterator that reads and decodes only one rank's rows.

    Args:
        part: "train", "validation" or "test".
        preprocessing: that of a trained model. By default it is fitted on the training part, and
            so is the same for every part.
        workers: how many batches are read, decoded and augmented at once. It never changes them.
        device_id: the card that pins the batches' memory on `gpu`, or -1 for none.
        options: `image_size`, `resize`, `interpolation`, `channels`, `boxes`, `augment` and
            `standardize`, as for `load`.
    """

    def __init__(
        self,
        path: PathLike,
        part: str = "train",
        *,
        shuffle: bool = False,
        batch_size: int | None = None,
        workers: int | None = None,
        seed: int | None = None,
        device_id: int | None = None,
        preprocessing: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if splitting := {"validation", "group", "split_seed"} & set(options):
            raise TypeError(
                f"ImageRecordIter has no {splitting.pop()}; `load` splits a record file"
            )
        source = records.read_records(Path(path).expanduser())
        if not {part, "train"} <= set(source.parts):
            raise ValueError(f"{path} has no part {part!r}, only {', '.join(source.parts)}")
        chosen = Options.of(options).or_else(source.defaults)
        classes, labels = encode_labels(str(path), source)
        if preprocessing is None:
            rows = np.arange(len(labels["train"]))
            prep = fit_shape(source, rows, chosen)
            samples, _ = prep.rows(source.parts["train"].inputs, workers)
            prep = fit_scale(prep, samples, rows, chosen.standardize)
        else:
            prep = Preprocessing.from_json(preprocessing)
        inputs = source.parts[part].inputs
        kept = None if part == "train" else rows_without_copies(str(path), source, part)
        if kept is not None and not len(kept):
            raise ValueError(f"all {part} samples of {path} are also in train")
        self.classes, self.preprocessing = classes, prep.to_json()
        super().__init__(
            prep.rows(inputs, workers)[0],
            labels[part],
            len(classes or ()),
            rows=kept,
            transform=prep.transform(inputs, chosen.augment, random_crop=part == "train"),
            shuffle=shuffle,
            workers=workers,
            seed=seed,
            name=part,
            batch_size=batch_size,
            device_id=device_id,
        )
        self._sources = [os.path.abspath(Path(path).expanduser())]
        record = {"preprocessing": self.preprocessing, "classes": classes, "split": None}
        self._origin = Origin(record, partial(_records_like, self._sources[0], part, options))


def _records_like(path: str, part: str, options: dict[str, Any], known: dict[str, Any]) -> Any:
    """A record file's part, whole, with a trained model's preprocessing and classes."""
    data = load(path, like=known, validation=0, **options)
    return getattr(data, part)
