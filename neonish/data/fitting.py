"""Fitting a `Preprocessing` to the training data: the shape of its samples, and their scale."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from neonish.data.chats import are_chats
from neonish.data.decode import peak, probe
from neonish.data.masks import Masks
from neonish.data.options import Options
from neonish.data.pictures import Pictures, with_rare_kinds
from neonish.data.preprocessing import SAMPLED_VALUES, Preprocessing, check_window, spread
from neonish.data.rows import Rows
from neonish.data.schema import fit_schema
from neonish.data.series import Series
from neonish.data.source import RawData
from neonish.data.splitting import observations
from neonish.data.tables import Table
from neonish.data.transform import IMAGENET, fit_standardization
from neonish.data.vocabulary import Vocabulary

LARGEST_KEPT_SIDE = 128  # image files of one size keep it, up to this
USUAL_SIDE = 64
LARGEST_MASKED_SIDE = 256  # images with masks keep their usual size, or shrink to this
LONGEST_USUAL_TEXT = 400  # or four times the mean; a batch with a longer one is made wider
PROBED_IMAGES = 256
MOST_TARGETS = 10_000  # more than this, such as the pixels of an image, share one scale


def fit_shape(source: RawData, rows: np.ndarray, options: Options) -> Preprocessing:
    """Fit everything but the standardisation, on the given rows of the training part."""
    prep = replace(_fit_inputs(source, rows, options), encoding=options.encoding)
    if options.max_length and not prep.is_text:
        raise ValueError("max_length is for texts, and this data has none")
    if options.tokenizer and not prep.is_text:
        advice = "; name their column with --text-column" * bool(prep.columns)
        raise ValueError(f"the model takes texts, and this data has {prep.kind} samples{advice}")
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
        return prep
    return replace(
        prep,
        names=list(heading.names),
        has_header=heading.has_header,
        labels=list(heading.labels),
        series=heading.windowing._asdict() if heading.windowing else None,
        text_column=heading.text,
        pair_column=heading.pair,
        decimal=heading.decimal,
    )


def _fit_inputs(source: RawData, rows: np.ndarray, options: Options) -> Preprocessing:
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
    # A token that is in only one text teaches nothing, and may be personal data or a secret.
    known = Vocabulary.build((texts[row] for row in rows), options.vocabulary_size, min_texts=2)
    if len(known) == len(Vocabulary.build(())):
        raise ValueError("no two training texts share a character, so nothing can be learned")
    if options.max_length:
        return Preprocessing("text", (options.max_length,), vocabulary=known.tokens, cut=True)
    lengths = [len(known._numbers(text)) for text in texts]
    usual = max(LONGEST_USUAL_TEXT, 4 * sum(lengths) // len(lengths))
    return Preprocessing("text", (min(max(lengths), usual) or 1,), vocabulary=known.tokens)


def _fit_images(source: RawData, rows: np.ndarray, options: Options) -> Preprocessing:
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
        probed = with_rare_kinds(inputs, spread(rows, PROBED_IMAGES), rows, options.frames)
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
        white = white or _white(inputs[spread(rows, PROBED_IMAGES)])
    check_window(options.resize, size)
    return Preprocessing(
        "image",
        ((options.channels or channels) * (options.frames or 1), *size),
        white=white,
        resize=options.resize,
        interpolation=options.interpolation or "bilinear",
        crop_to_box=boxed,
        crop_mode=options.crop_mode or "center",
        border=border_colour(options.standardize, white) if options.crop_mode == "border" else [],
        frames=options.frames,
        full_scale=_full_scale(peaks),
    )


def border_colour(standardize: Any, white: float | None) -> list[int]:
    """The padding colour: the mean if one is given, as in timm, and otherwise black."""
    given = IMAGENET if isinstance(standardize, str) and standardize == "imagenet" else standardize
    mean = 0 if given is None or isinstance(given, str) else given[0]
    return [round(value * (white or 1)) for value in np.ravel(mean).tolist()]


def _full_scale(peaks: list[float | None]) -> float | None:
    """The power of two that holds the brightest pixel: 1/16 for 12 bits in files of 16."""
    if all(share is None for share in peaks):
        return None
    brightest = max(1 if share is None else share for share in peaks)
    return 2.0 ** math.ceil(math.log2(brightest or 1))


def _white(images: np.ndarray) -> float | None:
    if images.dtype == np.uint8:
        return 255
    return 1 if images.min() >= 0 and images.max() <= 1 else None


def fit_scale(prep: Preprocessing, samples: Rows, rows: np.ndarray, how: Any) -> Preprocessing:
    """`prep` with its standardising, from an even sample of the given rows."""
    if prep.is_text:
        return replace(prep, shape=samples.shape[1:])
    how = "dataset" if how is None else how
    count = max(SAMPLED_VALUES // math.prod(samples.shape[1:]), 64) if how == "dataset" else 1
    fitted = fit_standardization(how, samples[spread(rows, count)], prep.white)
    if prep.columns:
        fitted |= prep.schema.scales(fitted["mean"], fitted["std"], is_fitted=how == "dataset")
    return replace(prep, **fitted)


def fit_targets(prep: Preprocessing, targets: np.ndarray) -> Preprocessing:
    """`prep` with the mean and deviation of each real-valued target."""
    width = math.prod(targets.shape[1:])
    fitted = fit_standardization(
        "dataset", targets.reshape(-1, width if width <= MOST_TARGETS else 1), None
    )
    return replace(prep, target_mean=fitted["mean"], target_std=fitted["std"])
