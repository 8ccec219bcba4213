"""How stored samples become a model's input. It is fitted on training data, and saved with it."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from neonish.data import limits
from neonish.data.array_files import MappedRows
from neonish.data.augment import Augmentation
from neonish.data.columns import encode_features, find_categories
from neonish.data.decode import Geometry, probe
from neonish.data.options import Options
from neonish.data.pictures import DecodedRows, Pictures, ResizedRows
from neonish.data.rows import Rows
from neonish.data.source import Source
from neonish.data.tables import Table
from neonish.data.transform import Transform, fit_standardization
from neonish.data.vocabulary import Vocabulary, tokenize

VERSION = 1
LARGEST_KEPT_SIDE = 128  # image files of one size keep it, up to this
USUAL_SIDE = 64
LONGEST_USUAL_TEXT = 400
PROBED_IMAGES = 256
SAMPLED_VALUES = 1 << 22  # for the mean and deviation


@dataclass(frozen=True)
class Preprocessing:
    kind: str  # "image", "vector", "sequence", "volume" or "text"
    shape: tuple[int, ...]  # of a sample, as the model gets it
    mean: list[float] = field(default_factory=lambda: [0.0])
    std: list[float] = field(default_factory=lambda: [1.0])
    per_image: bool = False
    # Images
    white: float | None = None  # in arrays like the training data's; in files it is 255
    resize: int | None = None
    interpolation: str = "bilinear"
    crop_to_box: bool = False
    # Tables and text
    columns: list[str] | None = None
    categories: list[list[str] | None] | None = None
    vocabulary: list[str] | None = None

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self), "shape": list(self.shape)}

    @classmethod
    def from_json(cls, stored: Any) -> Preprocessing:
        if not isinstance(stored, dict) or stored.get("version") != VERSION:
            raise ValueError(f"the stored preprocessing is missing, or not of version {VERSION}")
        try:
            result = cls(**{key: value for key, value in stored.items() if key != "version"})
            result = replace(result, shape=tuple(map(int, result.shape)))
            for shape in (result.shape, (result.resize or 1,) * 2):
                limits.check_declared("the stored preprocessing", (1, *shape), 1)
        except TypeError as error:
            raise ValueError(f"the stored preprocessing is damaged: {error}") from None
        return result

    @property
    def geometry(self) -> Geometry:
        channels, height, width = self.shape
        sides = (self.resize or height, self.resize or width)
        return Geometry(channels, *sides, bool(self.resize), self.interpolation)

    def rows(
        self, inputs: Any, workers: int | None = None, where: str = "the data"
    ) -> tuple[Rows, np.ndarray | None]:
        """The samples as numbers of one shape, and for texts their lengths."""
        if self.vocabulary is not None and isinstance(inputs, list):
            return Vocabulary(self.vocabulary).encode(inputs, self.shape[0])
        if self.kind == "image" and isinstance(inputs, Pictures):
            if self.white is None:
                raise ValueError(
                    f"{where}: the model was trained on arrays whose value for white is not known, "
                    "so it takes arrays like those, and no image files"
                )
            return DecodedRows(inputs, self.geometry, self.crop_to_box, workers), None
        if isinstance(inputs, Table) and self.kind != "text":
            names = self.columns or [inputs.names[column] for column in inputs.features]
            inputs = encode_features(inputs, names, self.categories or [None] * len(names))
        if self.kind == "text" or not hasattr(inputs, "shape"):
            raise ValueError(
                f"{where} is not of the kind that the model was trained on: {self.kind}"
            )
        return self._shaped(inputs, where), None

    def _shaped(self, inputs: Rows, where: str) -> Rows:
        found = tuple(inputs.shape[1:])
        if self.kind == "image" and len(found) in (2, 3):
            if len(found) == 2:
                inputs = MappedRows(inputs, lambda x: x[:, None])
            is_ready = inputs.shape[1:] == self.geometry[:3]
            return inputs if is_ready else ResizedRows(inputs, self.geometry, where)
        if found == self.shape:
            return inputs
        if found == (math.prod(self.shape),):
            return self._shaped(MappedRows(inputs, lambda x: x.reshape(len(x), *self.shape)), where)
        raise ValueError(f"{where} has samples of {found}, but the training data had {self.shape}")

    def transform(self, inputs: Any, augment: Any = None) -> Transform | None:
        if self.kind == "text":
            return None
        return Transform(
            (self.shape[1], self.shape[2]) if self.resize else None,
            Augmentation.parse(augment),
            255 if isinstance(inputs, Pictures) else self.white,
            self.mean,
            self.std,
            self.per_image,
        )


def fit_shape(source: Source, rows: np.ndarray, options: Options) -> Preprocessing:
    """All but the standardising, from the given rows of the training part."""
    inputs = source.parts["train"].inputs
    if isinstance(inputs, Pictures) or len(getattr(inputs, "shape", ())) == 4:
        return _fit_images(source, rows, options)
    for name in ("image_size", "resize", "channels", "augment"):
        if getattr(options, name) not in (None, "", "none"):
            raise ValueError(f"{name} is for images, and this data has none")
    if isinstance(inputs, list):
        texts = [inputs[row] for row in rows]
        longest = min(max(len(tokenize(text)) for text in inputs), LONGEST_USUAL_TEXT)
        tokens = Vocabulary.build(texts, options.vocabulary_size).tokens
        return Preprocessing("text", (options.max_length or longest,), vocabulary=tokens)
    if isinstance(inputs, Table):
        categories = find_categories(inputs)
        width = sum(len(kinds or "1") for kinds in categories)
        names = [inputs.names[column] for column in inputs.features]
        return Preprocessing("vector", (width,), columns=names, categories=categories)
    kind = {2: "vector", 3: "sequence"}.get(len(inputs.shape), "volume")
    return Preprocessing(kind, tuple(inputs.shape[1:]))


def _fit_images(source: Source, rows: np.ndarray, options: Options) -> Preprocessing:
    inputs = source.parts["train"].inputs
    size, white, boxed = options.image_size, source.white, source.cropped
    if options.resize and not size:
        size = (max(options.resize * 7 // 8, 1),) * 2
    if isinstance(inputs, Pictures):
        shapes = {probe(*inputs.encoded(row)) for row in _spread(rows, PROBED_IMAGES)[:, None]}
        channels, sizes = max(shapes)[0], {shape[1:] for shape in shapes}
        white, has_boxes = 255, options.boxes and inputs.boxes is not None
        if len(sizes) == 1 and max(*sizes) <= LARGEST_KEPT_SIDE and not has_boxes:
            size = size or sizes.pop()
        size, boxed = size or options.fallback_size or (USUAL_SIDE,) * 2, boxed or has_boxes
    else:
        channels, size = inputs.shape[1], size or inputs.shape[2:]
        white = white or _white(inputs[_spread(rows, PROBED_IMAGES)])
    if options.resize and options.resize < max(size):
        raise ValueError(f"resize ({options.resize}) must be at least the image size {size}")
    return Preprocessing(
        "image",
        (options.channels or channels, *size),
        white=white,
        resize=options.resize,
        interpolation=options.interpolation or "bilinear",
        crop_to_box=boxed,
    )


def _white(images: np.ndarray) -> float | None:
    if images.dtype == np.uint8:
        return 255
    return 1 if images.min() >= 0 and images.max() <= 1 else None


def fit_scale(plan: Preprocessing, samples: Rows, rows: np.ndarray, how: Any) -> Preprocessing:
    """`plan` with its standardising, from an even sample of the given rows."""
    if plan.kind == "text":
        return plan
    how = "dataset" if how is None else how
    count = max(SAMPLED_VALUES // math.prod(samples.shape[1:]), 64) if how == "dataset" else 1
    fitted = fit_standardization(how, samples[_spread(rows, count)], plan.white)
    return replace(plan, **fitted)


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    """A fixed selection. Not every n-th, which could keep step with the classes."""
    if len(rows) <= most:
        return rows
    return rows[np.unique(np.random.RandomState(0).randint(len(rows), size=most))]
