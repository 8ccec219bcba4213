"""How stored samples become a model's input. It is fitted on training data, and saved with it."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from neonish.data import limits, ranges
from neonish.data.array_files import MappedRows
from neonish.data.augment import Augmentation
from neonish.data.by_length import TokenIterator
from neonish.data.chats import are_chats, encode_chats
from neonish.data.decode import Geometry, peak, probe
from neonish.data.mask_values import Legend
from neonish.data.masks import Masks
from neonish.data.options import Options
from neonish.data.pictures import DecodedRows, Pictures, ResizedRows, with_rare_kinds
from neonish.data.rows import RowIterator, Rows
from neonish.data.schema import UNKNOWN, Column, Schema, fit_schema
from neonish.data.series import Series
from neonish.data.source import Heading, Source, Windowing
from neonish.data.splitting import observations
from neonish.data.tables import Table
from neonish.data.tokenizer import Tokenizer, Tokens, are_pairs
from neonish.data.transform import IMAGENET, Transform, fit_standardization
from neonish.data.vocabulary import TokenRows, Vocabulary

#: A record has the lowest version that can hold it, so that more releases can read it.
VERSION = 3
_FIRST_FIELD_AFTER = {1: "holds", 2: "tokenizer"}
LARGEST_KEPT_SIDE = 128  # image files of one size keep it, up to this
USUAL_SIDE = 64
LARGEST_MASKED_SIDE = 256  # images with masks keep their usual size, or shrink to this
LONGEST_USUAL_TEXT = 400  # or four times the mean; a batch with a longer one is made wider
PROBED_IMAGES = 256
SAMPLED_VALUES = 1 << 22  # for the mean and deviation
MOST_TARGETS = 10_000  # more than this, such as the pixels of an image, share one scale


@dataclass(frozen=True)
class Preprocessing:
    kind: str  # "image", "vector", "sequence", "volume", "text" or "chat"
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
    categories: list[list[str] | None] | None = None  # in version 1, in place of `holds`
    vocabulary: list[str] | None = None
    # Since version 2. Version 1 also tokenises in its own way, and always cuts texts.
    holds: list[dict[str, Any]] | None = None  # for each of `columns`, the fields of its `Column`
    cut: bool = False  # texts longer than `shape`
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
            _check_window(options.resize, options.image_size)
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
            is_new: warn of values that the training data did not prepare the model for.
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
        if found != wanted:
            raise ValueError(f"the model was trained on {wanted}, and {where} has {found}")
        return encode_chats(tokenizer, texts) if are_chats(texts) else tokenizer.encode(texts)

    def iterator(self, samples: Rows, *targets: Any, **options: Any) -> RowIterator:
        """What serves the result of `rows`. The arguments are those of `RowIterator`."""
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
        self, inputs: Any, augment: Any = None, roams: bool = False, where: str | None = None
    ) -> Transform | None:
        """Give `where` for inputs that this was not fitted on: arrays may be on another scale."""
        if self.is_text:
            return None
        white = 255 if isinstance(inputs, Pictures) else self.white
        if where and hasattr(inputs, "shape") and not (white == 255 and inputs.dtype == np.uint8):
            count = max(SAMPLED_VALUES // math.prod(inputs.shape[1:]), 16)
            sample = inputs[_spread(np.arange(inputs.shape[0]), count)]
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
            roams and augment != "none",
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


def id_counts(stored: Mapping[str, Any]) -> list[int]:
    """For each embedded column of a stored preprocessing, how many ids it has."""
    return Preprocessing.from_json(stored).schema.id_counts if stored.get("holds") else []


def fit_shape(source: Source, rows: np.ndarray, options: Options) -> Preprocessing:
    """All but the standardising, from the given rows of the training part."""
    plan = replace(_fit_inputs(source, rows, options), encoding=options.encoding)
    if options.max_length and not plan.is_text:
        raise ValueError("max_length is for texts, and this data has none")
    if options.tokenizer and not plan.is_text:
        advice = "; name their column with --text-column" * bool(plan.columns)
        raise ValueError(f"the model takes texts, and this data has {plan.kind} samples{advice}")
    if (heading := source.heading) is None:
        for name in (
            "label",
            "features",
            "ignore",
            "text_column",
            "pair_column",
            "categorical",
            "time",
            "window",
            "horizon",
        ):
            if getattr(options, name):
                raise ValueError(f"{name} names a column, and this data is not read from a table")
        return plan
    return replace(
        plan,
        names=list(heading.names),
        has_header=heading.has_header,
        labels=list(heading.labels),
        series=heading.windowing._asdict() if heading.windowing else None,
        text_column=heading.text,
        pair_column=heading.pair,
        decimal=heading.decimal,
    )


def _fit_inputs(source: Source, rows: np.ndarray, options: Options) -> Preprocessing:
    inputs = source.parts["train"].inputs
    if isinstance(inputs, Pictures) or len(getattr(inputs, "shape", ())) == 4:
        return _fit_images(source, rows, options)
    for name in ("image_size", "resize", "crop_mode", "channels", "frames", "augment"):
        if getattr(options, name) not in (None, "", "none"):
            raise ValueError(f"{name} is for images, and this data has none")
    if isinstance(inputs, list):
        return _fit_texts(inputs, rows, options)
    if isinstance(inputs, (Table, Series)):
        if isinstance(inputs, Table):
            distinct = cache(partial(observations, source.parts["train"], rows))
            kind, steps, schema = "vector", [], fit_schema(inputs, rows, distinct)
        else:
            kind, steps, schema = "sequence", [inputs.windowing.window], inputs.fit_schema(rows)
        names = [column.name for column in schema.columns]
        return Preprocessing(kind, (*steps, schema.width), columns=names, holds=schema.to_json())
    kind = {2: "vector", 3: "sequence"}.get(len(inputs.shape), "volume")
    return Preprocessing(kind, tuple(inputs.shape[1:]))


def _fit_texts(texts: list[str], rows: np.ndarray, options: Options) -> Preprocessing:
    if options.tokenizer:  # `fit_scale` finds the shape, once the texts are tokens
        if options.vocabulary_size != Options.vocabulary_size:
            raise ValueError("vocabulary_size does not apply: the model has its own tokenizer")
        stored = options.tokenizer.limited_to(options.max_length).to_json()
        kind = "chat" if are_chats(texts) else "text"
        return Preprocessing(kind, (1,), tokenizer=stored, version=3)
    # A token of one text teaches nothing, and may be a name, a key or a card number.
    known = Vocabulary.build((texts[row] for row in rows), options.vocabulary_size, min_texts=2)
    if len(known) == len(Vocabulary.build(())):
        raise ValueError("no two training texts share a character, so nothing can be learned")
    if options.max_length:
        return Preprocessing("text", (options.max_length,), vocabulary=known.tokens, cut=True)
    lengths = [len(known._numbers(text)) for text in texts]
    usual = max(LONGEST_USUAL_TEXT, 4 * sum(lengths) // len(lengths))
    return Preprocessing("text", (min(max(lengths), usual) or 1,), vocabulary=known.tokens)


def _fit_images(source: Source, rows: np.ndarray, options: Options) -> Preprocessing:
    inputs = source.parts["train"].inputs
    size, white, boxed = options.image_size, source.white, source.cropped
    if isinstance(masks := source.parts["train"].labels, Masks) and isinstance(inputs, Pictures):
        usual = np.median(masks.sizes, axis=0)
        usual = np.ceil(usual * min(LARGEST_MASKED_SIDE / usual.max(), 1) - 1e-6)
        size = size or (int(usual[0]), int(usual[1]))
    if options.resize and not size:
        size = (max(options.resize * 7 // 8, 1),) * 2
    if options.crop_mode and not options.resize:
        raise ValueError("crop_mode says how resize treats other aspect ratios; give resize too")
    peaks: list[float | None] = []
    if isinstance(inputs, Pictures):
        shapes = set()
        probed = with_rare_kinds(inputs, _spread(rows, PROBED_IMAGES), rows, options.frames)
        for row in probed[:, None]:
            (picture,) = inputs.encoded(row)
            shapes.add(probe(picture))
            peaks.append(peak(picture, options.frames))
        channels, sizes = max(shapes)[0], {shape[1:] for shape in shapes}
        white, has_boxes = 255, options.boxes and inputs.boxes is not None
        if len(sizes) == 1 and max(*sizes) <= LARGEST_KEPT_SIDE and not has_boxes:
            size = size or sizes.pop()
        size, boxed = size or options.fallback_size or (USUAL_SIDE,) * 2, boxed or has_boxes
    elif options.frames:
        raise ValueError("frames is for image files, and this data has arrays")
    else:
        channels, size = inputs.shape[1], size or inputs.shape[2:]
        white = white or _white(inputs[_spread(rows, PROBED_IMAGES)])
    _check_window(options.resize, size)
    return Preprocessing(
        "image",
        ((options.channels or channels) * (options.frames or 1), *size),
        white=white,
        resize=options.resize,
        interpolation=options.interpolation or "bilinear",
        crop_to_box=boxed,
        crop_mode=options.crop_mode or "center",
        border=_border(options.standardize, white) if options.crop_mode == "border" else [],
        frames=options.frames,
        full_scale=_full_scale(peaks),
    )


def _border(standardize: Any, white: float | None) -> list[int]:
    """As in timm it is the mean colour, if that is given. Otherwise it is black."""
    given = IMAGENET if isinstance(standardize, str) and standardize == "imagenet" else standardize
    mean = 0 if given is None or isinstance(given, str) else given[0]
    return [round(value * (white or 1)) for value in np.ravel(mean).tolist()]


def _full_scale(peaks: list[float | None]) -> float | None:
    """The power of two that holds the brightest pixel: 1/16 for 12 bits in files of 16."""
    if all(share is None for share in peaks):
        return None
    brightest = max(1 if share is None else share for share in peaks)
    return 2.0 ** math.ceil(math.log2(brightest or 1))


def _check_window(resize: int | None, size: tuple[int, ...]) -> None:
    if resize and resize < max(size):
        raise ValueError(f"resize ({resize}) must be at least the image size {size}")


def _white(images: np.ndarray) -> float | None:
    if images.dtype == np.uint8:
        return 255
    return 1 if images.min() >= 0 and images.max() <= 1 else None


def fit_scale(plan: Preprocessing, samples: Rows, rows: np.ndarray, how: Any) -> Preprocessing:
    """`plan` with its standardising, from an even sample of the given rows."""
    if plan.is_text:
        return replace(plan, shape=samples.shape[1:])
    how = "dataset" if how is None else how
    count = max(SAMPLED_VALUES // math.prod(samples.shape[1:]), 64) if how == "dataset" else 1
    fitted = fit_standardization(how, samples[_spread(rows, count)], plan.white)
    if plan.columns:
        fitted |= plan.schema.scales(fitted["mean"], fitted["std"], is_fitted=how == "dataset")
    return replace(plan, **fitted)


def fit_targets(plan: Preprocessing, targets: np.ndarray) -> Preprocessing:
    """`plan` with the mean and deviation of each real-valued target."""
    width = math.prod(targets.shape[1:])
    fitted = fit_standardization(
        "dataset", targets.reshape(-1, width if width <= MOST_TARGETS else 1), None
    )
    return replace(plan, target_mean=fitted["mean"], target_std=fitted["std"])


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    """A fixed selection. Not every n-th, which could keep step with the classes."""
    if len(rows) <= most:
        return rows
    return rows[np.unique(np.random.RandomState(0).randint(len(rows), size=most))]
