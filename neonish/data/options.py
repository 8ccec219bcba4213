"""How a data set is to be read, split and prepared."""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from neonish.data import limits
from neonish.data.augment import Augmentation
from neonish.data.dates import ORDERS
from neonish.data.decode import CROP_MODES, INTERPOLATIONS
from neonish.data.iterator import check_whole
from neonish.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Options:
    """The keywords of `load`. None leaves the choice to the data; docs/data.md has the rules."""

    validation: float | None = None
    split_seed: int | None = None
    group: str | None = None
    encoding: str | None = None
    # Tables
    header: bool | None = None
    label: str | Sequence[str] | None = None
    features: Sequence[str] = ()
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    sample_weight: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    regression: bool | None = None
    # Series
    time: str | None = None
    window: int | None = None
    horizon: int | None = None
    # Images
    image_size: Any = None
    fallback_size: Any = None
    resize: int | None = None
    crop_mode: str | None = None
    interpolation: str | None = None
    channels: int | None = None
    frames: int | None = None
    boxes: bool = True
    augment: Augmentation | str | None = None
    standardize: Any = None
    # Masks
    masks: Any = None
    ignore_value: int | str | None = None
    mask_threshold: int | None = None
    mask_colors: bool | None = None
    # Text
    text_column: str | None = None
    pair_column: str | None = None
    tokenizer: Tokenizer | None = None
    max_length: int | None = None
    vocabulary_size: int = 30_000

    def __post_init__(self) -> None:
        share: Any = self.validation
        if share is not None and not (isinstance(share, numbers.Real) and 0 <= float(share) < 1):
            raise ValueError(f"validation is a share from 0 to below 1, not {share!r}")
        for name, least in (("split_seed", 0), ("max_length", 1), ("vocabulary_size", 3)):
            check_whole(name, getattr(self, name), least)
        choices = {"decimal": (".", ","), "channels": (1, 3), "interpolation": INTERPOLATIONS}
        for name, allowed in (choices | {"crop_mode": CROP_MODES, "date_order": ORDERS}).items():
            if getattr(self, name) not in (None, *allowed):
                listed = " or ".join(map(repr, allowed))
                raise ValueError(f"{name} is {listed}, not {getattr(self, name)!r}")
        for name in ("image_size", "fallback_size"):
            object.__setattr__(self, name, parse_size(getattr(self, name), name))
        for name in ("frames", "resize", "window", "horizon", "mask_threshold"):
            check_whole(name, getattr(self, name), 1)
        parse_size(self.resize, "resize")
        for name in ("features", "ignore", "categorical"):
            if isinstance(columns := getattr(self, name), str):
                object.__setattr__(self, name, tuple(columns.split(",")))
        if not isinstance(self.sample_weight, (str, int, type(None))):
            raise TypeError("sample_weight is the name of a column; give an array to fit instead")
        if not isinstance(self.tokenizer, (Tokenizer, type(None))):
            raise TypeError(
                "tokenizer is the one in neonish.models.text_options(name), not a "
                + type(self.tokenizer).__name__
            )
        Augmentation.parse(self.augment)
        parse_mask_value(self.ignore_value)

    @property
    def labels(self) -> list[str]:
        given = self.label if isinstance(self.label, (list, tuple)) else [self.label]
        return [str(name) for name in given if name is not None]

    @property
    def takes_chats(self) -> bool:
        return bool(self.tokenizer and self.tokenizer.generates)

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Options:
        known = [option.name for option in fields(cls)]
        if unknown := [name for name in keywords if name not in known]:
            raise TypeError(f"there is no option {unknown[0]!r}; they are {', '.join(known)}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def or_else(self, defaults: dict[str, Any]) -> Options:
        """A copy in which the options that were not given take the data set's own `defaults`."""
        chosen = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        if chosen.get("resize") and (window := parse_size(defaults.get("fallback_size"))):
            # The data set was packed for cropping, so keep the ratio of `resize` to the crop.
            size = chosen["image_size"] = self.image_size or window
            chosen["resize"] = round(chosen["resize"] * max(size) / max(window))
        return replace(self, **chosen)


def parse_mask_value(value: Any) -> int | None:
    """From `255`, `"#e0e0c0"` or `"none"`."""
    if re.fullmatch("#[0-9a-f]{6}", text := str(value).lower()):
        return int(text[1:], 16)
    if not re.fullmatch("none|-?[0-9]{1,10}", text):
        raise ValueError(f"ignore_value is a whole number, '#rrggbb' or 'none', not {value!r}")
    return None if text == "none" else int(text)


def parse_size(size: Any, name: str = "image_size") -> tuple[int, int] | None:
    """(height, width) from `48`, `(48, 64)` or `"48x64"`."""
    if size is None:
        return None
    sides = list(size) if isinstance(size, (tuple, list)) else re.split("[xX,]", str(size))
    if len(sides) > 2 or not all(
        str(side).strip().isdecimal() and 1 <= int(side) <= limits.MAX_IMAGE_SIDE
        for side in sides or [""]
    ):
        raise ValueError(
            f"{name} is a side, or height x width, from 1 to {limits.MAX_IMAGE_SIDE}, not {size!r}"
        )
    return int(sides[0]), int(sides[-1])
