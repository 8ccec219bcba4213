"""Find the bounding boxes of new images, for a model that was trained on cropped images."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from neonish.data import columns
from neonish.data.files import entries, some
from neonish.data.folders import is_table
from neonish.data.options import Options
from neonish.data.pictures import PictureFiles
from neonish.data.preprocessing import Preprocessing
from neonish.data.tables import read_table

LIST_LEVELS = 3  # how many folders above an image a list with its box is looked for


def require_no_boxes(prep: Preprocessing, options: Options, images: Sequence[str]) -> None:
    if images and prep.crop_to_box and options.boxes:
        raise ValueError(
            f"the model was trained on images cut to a box, and no list nearby has one for "
            f"{some(images)}; if they are already cut to their subject, give --no-boxes "
            "(boxes=False)"
        )


def with_boxes(paths: list[str], prep: Preprocessing, options: Options) -> PictureFiles:
    """The images, with boxes from the nearby lists if the model was trained on cropped images."""
    if not (prep.crop_to_box and options.boxes):
        return PictureFiles(paths)
    listed = cache(partial(_boxes_listed_in, options))
    boxes = np.full((len(paths), 4), np.nan)
    for row, path in enumerate(map(os.path.abspath, paths)):
        for folder in list(Path(path).parents)[:LIST_LEVELS]:
            if path in listed(folder):
                boxes[row] = listed(folder)[path]
                break
    require_no_boxes(prep, options, [paths[row] for row in np.flatnonzero(np.isnan(boxes[:, 0]))])
    return PictureFiles(paths, boxes)


def _boxes_listed_in(options: Options, folder: Path) -> dict[str, np.ndarray]:
    boxes: dict[str, np.ndarray] = {}
    for path in filter(is_table, entries(folder) if os.access(folder, os.R_OK) else ()):
        try:
            table = read_table(path, options)
            if columns.box_columns(table) and (files := columns.picture_column(table)) is not None:
                pictures = columns.listed_pictures(table, files)
                assert pictures.boxes is not None
                boxes.update(zip(map(os.path.abspath, pictures.paths), pictures.boxes, strict=True))
        except (ValueError, OSError):
            continue  # some other table; the caller warns of images that are left without a box
    return boxes
