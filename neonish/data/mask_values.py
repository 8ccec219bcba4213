"""The mapping from mask values to classes. It is found from all masks, and saved with the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from neonish.data.files import some, warn
from neonish.data.labels import MANY_CLASSES
from neonish.data.masks import GREY, Mask, MaskArrays, Masks
from neonish.data.options import Options, parse_mask_value
from neonish.data.prefetch import default_pool_size, in_order
from neonish.data.source import RawData

MOST_VALUES = 4096
_USUALLY_IGNORED = (255, 65535, -1, -100)
_MOST_THIN_CLASSES = 8
_IF_SMOOTHED = "for two classes give --mask-threshold 128, or else save exact masks as PNG"


@dataclass(frozen=True)
class Legend:
    """How masks are read, and written again.

    Args:
        reading: what a pixel's value is. "grey": its level. "colour": the number 0xRRGGBB.
            "palette": its position in a palette that all masks share. "index": in any palette.
        values: of each class.
        threshold: grey levels from here on are 255, and the others 0.
    """

    reading: str
    values: list[int]
    ignored: int | None = None
    palette: list[int] | None = None
    threshold: int | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def classes(self) -> list[str]:
        return list(map(self.name, self.values))

    def name(self, value: int) -> str:
        return f"#{value:06x}" if self.reading == "colour" else str(value)

    def labels(self, mask: Mask) -> np.ndarray:
        """The class of each pixel, or -1 where it is ignored."""
        stored, places = np.unique(mask.pixels, return_inverse=True)
        numbers = {self.ignored: -1} | {value: i for i, value in enumerate(self.values)}
        values = self.values_of(mask._replace(pixels=stored))
        if unknown := [self.name(value) for value in values if value not in numbers]:
            raise ValueError(
                f"the mask {mask.name} has {some(unknown)}, and the model knows only the values "
                f"{some(self.classes, 12)}"
            )
        return np.array([numbers[value] for value in values])[places].reshape(mask.pixels.shape)

    def values_of(self, mask: Mask) -> list[int]:
        """The value of each pixel under this reading. `mask.pixels` must be a vector."""
        stored, colours = mask.pixels, mask.colours()
        if self.threshold is not None:
            levels = stored if mask.kind == "grey" else _channels(colours).max(-1)
            return np.where(levels >= self.threshold, 255, 0).tolist()
        if self.reading == "colour":
            return colours.tolist()
        if self.reading == "grey" and not (colours % GREY).any():
            return (colours // GREY).tolist()
        if self.reading == "palette" and mask.kind != "grey":
            usual = mask._replace(kind="palette", palette=self.palette or ())
            if mask.kind == "palette" and (colours == usual.colours()).all():
                return stored.tolist()
        elif self.reading != "grey" and mask.kind != "colour":
            return stored.tolist()
        wanted = {"grey": "grey levels", "palette": "one palette", "index": "palettes"}
        raise ValueError(
            f"the mask {mask.name} has colours of its own, but the masks are read by "
            f"{wanted[self.reading]}"
        )

    def pixels(self, labels: np.ndarray) -> np.ndarray:
        """Class numbers as the masks had them: (H, W) values, or (H, W, 3) colours."""
        if self.reading == "colour":
            return _channels(self.values)[labels]
        return np.array(self.values, np.min_scalar_type(max(self.values)))[labels]

    def image(self, pixels: np.ndarray) -> Image.Image:
        image = Image.fromarray(pixels)
        if self.palette:
            image.putpalette(_channels(self.palette).tobytes())
        return image


def _channels(colours: Any) -> np.ndarray:
    return (np.asarray(colours)[:, None] >> [16, 8, 0] & 255).astype(np.uint8)


def with_masks(source: RawData, regression: bool | None) -> bool:
    """Whether the labels are masks. Image-shaped arrays of a few integers become masks."""
    train = source.parts["train"]
    x, y = getattr(train.inputs, "shape", ()), train.labels
    is_map = len(x) == 4 and getattr(y, "shape", ())[1:] in (x[2:], (1, *x[2:]))
    may_be_masks = is_map and not regression and y.dtype.kind in "biu"
    if may_be_masks and (regression is False or len(np.unique(y)) <= MANY_CLASSES):
        for part in source.parts.values():
            part.labels = MaskArrays(np.asarray(part.labels))
    return isinstance(train.labels, Masks)


class _Contents(NamedTuple):
    mask: Mask  # its `pixels` are the distinct values
    counts: np.ndarray
    is_solid: np.ndarray  # for each value, whether it fills a 2 x 2 square somewhere


def _contents(masks: Masks, row: int) -> _Contents:
    x = (mask := masks.read(row)).pixels
    stored, counts = np.unique(x, return_counts=True)
    if len(stored) > MOST_VALUES:  # so that memory stays small
        raise ValueError(f"the mask {mask.name} has {len(stored):,} values, like a photograph")
    corner = x[1:, 1:]
    solid = corner[(corner == x[:-1, 1:]) & (corner == x[1:, :-1]) & (corner == x[:-1, :-1])]
    return _Contents(mask._replace(pixels=stored), counts, np.isin(stored, solid))


def legend_of(
    name: str, source: RawData, options: Options, trained: Legend | None, workers: int | None
) -> Legend:
    """Reads every mask, so that a wrong one is named before training starts."""
    threads, found = default_pool_size() if workers is None else workers, {}
    for part, content in source.parts.items():
        jobs = (partial(_contents, content.labels, row) for row in range(len(content.labels)))
        found[part] = list(in_order(jobs, threads))
    everything = [contents for part in found.values() for contents in part]
    if trained:
        _require_same_options(trained, options)
        for contents in everything:
            trained.labels(contents.mask)
        return trained
    legend = _reading(name, [contents.mask for contents in everything], options)
    counts, solid, mixed = Counter[int](), set[int](), set[int]()
    for mask, amounts, is_solid in everything:
        values = legend.values_of(mask)
        mixed.update(values if len(set(values) - {0}) > 1 else ())
        solid.update(np.compress(is_solid, values).tolist())
        for value, amount in zip(values, amounts.tolist(), strict=True):
            counts[value] += amount
    thin = [amount for value, amount in counts.items() if value not in solid]
    is_fringe = len(thin) > max(len(solid), _MOST_THIN_CLASSES) and 2 * sum(thin) < counts.total()
    if is_fringe or len(counts) > MOST_VALUES:
        raise ValueError(
            f"{name}: the masks have {len(counts):,} values, of which {len(thin):,} fill no area, "
            f"as if edges were smoothed; {_IF_SMOOTHED}"
        )
    legend = _with_classes(name, legend, sorted(counts), mixed, options.ignore_value)
    trained_on = {value for mask, _, _ in found["train"] for value in legend.values_of(mask)}
    if unseen := [legend.name(value) for value in legend.values if value not in trained_on]:
        warn(f"{name}: no training mask has the value {some(unseen)}")
    return legend


def _require_same_options(trained: Legend, options: Options) -> None:
    for flag, given, used in (
        ("ignore-value", options.ignore_value, trained.ignored),
        ("mask-threshold", options.mask_threshold, trained.threshold),
    ):
        if given is not None and parse_mask_value(given) != used:
            raise ValueError(f"--{flag} cannot be changed: the model was trained with {used}")


def _reading(name: str, masks: Sequence[Mask], options: Options) -> Legend:
    """Choose how to read the masks. PNG optimisers renumber palettes, and then colours are used."""
    if options.mask_threshold is not None:
        if parse_mask_value(options.ignore_value) is not None:
            raise ValueError("--mask-threshold gives every pixel a class, so none can be ignored")
        return Legend("grey", [], threshold=options.mask_threshold)
    if lossy := [mask.name for mask in masks if mask.is_lossy]:
        raise ValueError(f"JPEG has blurred the values of the mask {some(lossy)}; {_IF_SMOOTHED}")
    looks = {
        pair: mask.name
        for mask in masks
        if mask.kind != "colour"
        for pair in zip(mask.pixels.tolist(), mask.colours().tolist(), strict=True)
    }
    colour_of = dict(looks.keys())
    palette = [0] * 256
    fullest = max(masks, key=lambda mask: len(mask.palette))
    for position, colour in enumerate(fullest.palette):
        palette[position] = colour_of.get(position, colour)
    has_palette = any(mask.kind == "palette" for mask in masks)
    if options.mask_colors is False:
        return Legend("index", [], palette=palette if has_palette else None)
    if any(mask.kind == "colour" for mask in masks):
        return Legend("colour", [])
    if all(colour == value * GREY for value, colour in looks):
        return Legend("grey", [])
    if not options.mask_colors:
        clashes = [(value, colour) for value, colour in looks if colour != colour_of[value]]
        if not clashes and max(colour_of) < 256:
            return Legend("palette", [], palette=[colour_of.get(*e) for e in enumerate(palette)])
        if clashes and len({colour for _, colour in looks}) == len(looks):
            value = clashes[0][0]
            raise ValueError(
                f"{name}: the value {value} has one colour in {looks[clashes[0]]} and another in "
                f"{looks[value, colour_of[value]]}; give --mask-colors if the colours are the "
                "classes, or --no-mask-colors if the values are"
            )
    return Legend("colour" if any(colour % GREY for _, colour in looks) else "grey", [])


def _with_classes(
    name: str, legend: Legend, found: list[int], mixed: set[int], given: Any
) -> Legend:
    """255 is ignored beside classes that are numbered, and is a class beside 0 alone.

    Args:
        mixed: the values that share a mask with another besides 0. If 255 does not, it may be
            what other masks call 1.
    """
    ignored = parse_mask_value(given)
    if ignored is not None and str(given).startswith("#") != (legend.reading == "colour"):
        shown = some(list(map(legend.name, found)), 12)
        raise ValueError(f"{name}: --ignore-value {given} is not like the masks' values, {shown}")
    marks = [value for value in found if value in _USUALLY_IGNORED and legend.reading != "colour"]
    if given is None and marks and not (len(found) == 2 and found[0] == 0):
        others = [value for value in found if value != marks[0]] or [0]
        is_usual = legend.palette or 1 < len(others) >= others[-1] / 2
        if marks[0] > 0 and not (is_usual and (marks[0] in mixed or len(others) > 2)):
            raise ValueError(
                f"{name}: the masks have the values {some(found, 12)}. Give --ignore-value "
                f"{marks[0]} if that marks pixels without a class, --ignore-value none if all "
                "are classes, or --mask-threshold 1 if all but 0 are one class"
            )
        ignored = marks[0]
    legend = replace(legend, values=[v for v in found if v != ignored], ignored=ignored)
    if len(legend.values) < 2:
        raise ValueError(
            f"{name}: the masks have only the values {some(list(map(legend.name, found)))}, which "
            "are not two classes: nothing can be learnt"
        )
    if legend.reading != "colour" and not 0 <= legend.values[0] <= legend.values[-1] < 1 << 16:
        raise ValueError(
            f"{name}: classes have values from 0 to 65535, and the masks have from {found[0]} to "
            f"{found[-1]}; --ignore-value names one that is no class"
        )
    return legend
