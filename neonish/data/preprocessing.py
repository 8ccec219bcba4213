"""How stored samples become a model's input. It is fitted on training data, and saved with it."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from neonish.data import limits, ranges
from neonish.data.array_files import MappedRows
from neonish.data.augment import Augmentation
from neonish.data.by_length import TokenIterator
from neonish.data.chats import are_chats, encode_chats
from neonish.data.decode import Geometry
from neonish.data.mask_values import Legend
from neonish.data.options import Options
from neonish.data.pictures import DecodedRows, Pictures, ResizedRows
from neonish.data.rows import RowIterator, Rows
from neonish.data.schema import UNKNOWN, Column, Schema
from neonish.data.series import Series
from neonish.data.source import Heading, Windowing
from neonish.data.tables import Table
from neonish.data.tokenizer import Tokenizer, Tokens, are_pairs
from neonish.data.transform import Transform
from neonish.data.vocabulary import TokenRows, Vocabulary

#: A record has the lowest version that can hold it, so that more releases can read it.
VERSION = 3
_FIRST_FIELD_AFTER = {1: "holds", 2: "tokenizer"}
SAMPLED_VALUES = 1 << 22  # for the mean and deviation


@dataclass(frozen=True)
class Preprocessing:
    kind: str  # "image", "vector", "sequence", "volume", "text" or "chat"
    shape: tuple[int, ...]  # of a sample, as the model gets it
    mean: list[float] = field(default_factory=lambda: [0.0])
    std: list[float] = field(default_factory=lambda: [1.0])
    per_image: bool = False
    # Images
    white: float | None = None  # the value of white in the training arrays; 255 for files
    resize: int | None = None
    interpolation: str = "bilinear"
    crop_to_box: bool = False
    # Tables and text
    columns: list[str] | None = None
    categories: list[list[str] | None] | None = None  # in version 1, in place of `holds`
    vocabulary: list[str] | None = None
    # Since version 2. Version 1 also tokenises in its own way, and always cuts texts.
    holds: list[dict[str, Any]] | None = None  # for each of `columns`, the fields of its `Column`
    cut: bool = False  # truncate texts that are longer than `shape`
    names: list[str] | None = None  # of all columns of the training table
    has_header: bool = True
    labels: list[str] = field(default_factory=list)
    target_mean: list[float] | None = None  # of real-valued targets
    target_std: list[float] | None = None
    series: dict[str, Any] | None = None  # the fields of its `Windowing`
    text_column: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    crop_mode: str = "center"  # with `resize`
    border: list[int] = field(default_factory=list)  # this and the next two: see `Geometry`
    frames: int | None = None
    full_scale: float | None = None
    masks: dict[str, Any] | None = None  # the fields of their `Legend`
    # Since version 3
    tokenizer: dict[str, Any] | None = None  # the fields of a pretrained model's `Tokenizer`
    pair_column: str | None = None
    version: int = 2
    #: No training data has settled whether a sample is one text or two.
    may_be_pairs: ClassVar[bool] = False

    def to_json(self) -> dict[str, Any]:
        stored = {f.name: getattr(self, f.name) for f in fields(self)} | {"shape": list(self.shape)}
        end = _FIRST_FIELD_AFTER.get(self.version)
        stored = dict(itertools.takewhile(lambda item: item[0] != end, stored.items()))
        return copy.deepcopy({"version": self.version, **stored})

    @classmethod
    def from_json(cls, stored: Any) -> Preprocessing:
        if not isinstance(stored, dict) or stored.get("version") not in range(1, VERSION + 1):
            raise ValueError(
                f"the stored preprocessing is missing, or newer than version {VERSION}"
            )
        try:
            result = cls(**stored | {"shape": tuple(map(int, stored.get("shape")))})  # type: ignore[arg-type]
            for shape in (result.shape, (result.resize or 1,) * 2):
                limits.check_declared("the stored preprocessing", (1, *shape), 1)
            if min(result.shape, default=0) < 1:
                raise TypeError(f"its shape is {result.shape}")
            if result.legend and (result.kind != "image" or len(result.legend.classes) < 2):
                raise TypeError("its masks need images, and two classes")
            if result.pretrained_tokenizer and result.pretrained_tokenizer.max_length < 1:
                raise TypeError("its texts have no tokens")
            if result.heading.features and result.schema.width != result.shape[-1]:
                raise TypeError(f"its columns do not give {result.shape[-1]} features")
        except (TypeError, KeyError) as error:
            raise ValueError(f"the stored preprocessing is damaged: {error}") from None
        return result

    @property
    def is_text(self) -> bool:
        return self.kind in ("text", "chat")

    @cached_property
    def schema(self) -> Schema:
        names = self.columns or []
        if (holds := self.holds) is None:
            kinds = self.categories or [None] * len(names)
            category = {"kind": "category", "fill": UNKNOWN}
            holds = [category | {"categories": words} if words else {} for words in kinds]
        return Schema([Column(n, **h) for n, h in zip(names, holds, strict=True)])

    @cached_property
    def legend(self) -> Legend | None:
        return Legend(**self.masks) if self.masks else None

    @cached_property
    def known_tokens(self) -> Vocabulary:
        return Vocabulary(self.vocabulary or ())

    @cached_property
    def pretrained_tokenizer(self) -> Tokenizer | None:
        return Tokenizer(**self.tokenizer) if self.tokenizer else None

    @cached_property
    def heading(self) -> Heading:
        """How to read a table for this model."""
        names, features = self.names or (), self.columns or ()
        has_header = self.has_header
        if self.version == 1 and features:  # it calls the columns "1", "2", ... if there was none
            has_header = "0" in features or not all(map(str.isdecimal, features))
        roles = names, self.labels, features, self.text_column
        windowing = Windowing(**self.series) if self.series else None
        regression = bool(self.target_mean)
        return Heading(*roles, has_header, self.decimal, regression, windowing, self.pair_column)

    def resized(self, options: Options) -> Preprocessing:
        """With the size of images or texts that the user now asks for, if any."""
        if self.kind == "image" and options.image_size not in (None, self.shape[1:]):
            check_window(options.resize, options.image_size)
            return replace(self, shape=(self.shape[0], *options.image_size), resize=options.resize)
        if self.pretrained_tokenizer:
            limited = self.pretrained_tokenizer.limited_to(options.max_length)
            return replace(self, tokenizer=limited.to_json())
        if self.kind == "text" and options.max_length:
            return replace(self, shape=(options.max_length,), cut=self.version > 1)
        return self

    @property
    def geometry(self) -> Geometry:
        channels, height, width = self.shape
        height, width = self.resize or height, self.resize or width
        keep_aspect = bool(self.resize) and self.crop_mode != "squash"
        decoding = tuple(self.border), self.frames, self.full_scale, self.version
        return Geometry(channels, height, width, keep_aspect, self.interpolation, *decoding)

    def rows(
        self, inputs: Any, workers: int | None = None, where: str = "the data", is_new: bool = False
    ) -> tuple[Rows, np.ndarray | None]:
        """The samples as numbers of one shape, and for texts their lengths.

        Args:
            is_new: warn of missing values and categories that the training data lacked.
        """
        if (tokenizer := self.pretrained_tokenizer) and isinstance(inputs, list):
            return self._tokens(tokenizer, inputs, where), None
        if self.vocabulary is not None and isinstance(inputs, list):
            known, is_old = self.known_tokens, self.version == 1
            numbers = known._numbers_v1 if is_old else known._numbers
            tokens = TokenRows(inputs, numbers, self.shape[0], self.cut or is_old)
            return tokens.cached(), tokens.lengths
        if self.kind == "image" and isinstance(inputs, Pictures):
            if self.white is None:
                raise ValueError(
                    f"{where}: the model was trained on arrays whose value for white is not known, "
                    "so it takes arrays like those, and no image files"
                )
            return DecodedRows(inputs, self.geometry, self.crop_to_box, workers), None
        if isinstance(inputs, Series):
            return inputs.rows(self.schema, is_new), None
        if isinstance(inputs, Table) and not self.is_text:
            names = (inputs.names[column] for column in inputs.features)
            schema = self.schema if self.columns else Schema(list(map(Column, names)))
            inputs = schema.rows(inputs, is_new)
        if self.is_text or not hasattr(inputs, "shape"):
            raise ValueError(
                f"{where} is not of the kind that the model was trained on: {self.kind}"
            )
        return self._shaped(inputs, where), None

    def _tokens(self, tokenizer: Tokenizer, texts: list[Any], where: str) -> Tokens:
        found = "chats" if are_chats(texts) else "pairs of texts" if are_pairs(texts) else "texts"
        wanted = "pairs of texts" if self.pair_column else f"{self.kind}s"
        if found != wanted and not self.may_be_pairs:
            raise ValueError(f"the model was trained on {wanted}, and {where} has {found}")
        return encode_chats(tokenizer, texts) if are_chats(texts) else tokenizer.encode(texts)

    def iterator(self, samples: Rows, *targets: Any, **options: Any) -> RowIterator:
        """An iterator over the result of `rows`. The arguments are those of `RowIterator`."""
        if isinstance(samples, Tokens) and (tokenizer := self.pretrained_tokenizer):
            return TokenIterator(samples, *targets, max_length=tokenizer.max_length, **options)
        return RowIterator(samples, *targets, **options)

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

    def transform(
        self, inputs: Any, augment: Any = None, random_crop: bool = False, where: str | None = None
    ) -> Transform | None:
        """The batch transform. Give `where` for new inputs, whose scale is then checked."""
        if self.is_text:
            return None
        white = 255 if isinstance(inputs, Pictures) else self.white
        if where and hasattr(inputs, "shape") and not (white == 255 and inputs.dtype == np.uint8):
            count = max(SAMPLED_VALUES // math.prod(inputs.shape[1:]), 16)
            sample = inputs[spread(np.arange(inputs.shape[0]), count)]
            if white:
                white = ranges.white_of(sample, white, where)
            elif (self.mean, self.std) != ([0], [1]) and (x := self._like_samples(sample)).size:
                ranges.check_range(x, self.mean, self.std, where)
        return Transform(
            (self.shape[1], self.shape[2]) if self.resize else None,
            Augmentation.parse(augment),
            white,
            self.mean,
            self.std,
            self.per_image,
            random_crop and augment != "none",
        )

    def looks_raw(self, x: np.ndarray) -> bool:
        """Whether an array that is given as the model's input has evidently not been prepared."""
        if not (x := self._like_samples(x)).size:
            return False
        if self.per_image:
            return bool(0 <= x[0].min() < x[0].max())
        return ranges.looks_raw(x, self.mean, self.std, [1, *filter(None, [self.white])])

    def _like_samples(self, x: np.ndarray) -> np.ndarray:
        """`x` with the axes of a batch, or nothing if it has other channels or features."""
        if math.prod(x.shape[1:]) == math.prod(self.shape) and x.ndim <= len(self.shape):
            return x.reshape(len(x), *self.shape)
        axis = 1 if self.kind == "image" else len(self.shape)
        fits = x.ndim == len(self.shape) + 1 and x.shape[axis] == self.shape[axis - 1]
        return x if fits else x[:0]


class PublishedTexts(Preprocessing):
    """For a model as it was published, which takes texts or pairs. It is never stored."""

    may_be_pairs = True


def id_counts(stored: Mapping[str, Any]) -> list[int]:
    """For each embedded column of a stored preprocessing, how many ids it has."""
    return Preprocessing.from_json(stored).schema.id_counts if stored.get("holds") else []


def check_window(resize: int | None, size: tuple[int, ...]) -> None:
    if resize and resize < max(size):
        raise ValueError(f"resize ({resize}) must be at least the image size {size}")


def spread(rows: np.ndarray, most: int) -> np.ndarray:
    """A fixed random sample of at most `most` rows. A stride could alias with the classes."""
    if len(rows) <= most:
        return rows
    return rows[np.unique(np.random.RandomState(0).randint(len(rows), size=most))]
