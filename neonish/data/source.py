"""The result of every reader: a data set's stored samples, in train, validation and test parts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PARTS = ("train", "validation", "test")
_PART_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


@dataclass
class Part:
    """Samples with their labels. Those of one group stay together when the part is split."""

    #: `Rows` of numbers, `Pictures`, a `Table`, `Series`, or a list of texts, pairs or chats.
    inputs: Any
    labels: Any  # an array of numbers or a list of texts; None if there are none
    groups: Any = None
    checksums: Any = None  # of the samples, once they have been computed
    weights: Any = None


class Windowing(NamedTuple):
    """How a table is cut into the windows of a time series."""

    time: str
    window: int
    horizon: int
    group: str | None = None  # the column that tells several series apart
    unit: str | None = None  # "second", "weekday", "month" or "number"; None until it is known
    step: float = 1  # in that unit
    date_order: str | None = None


class Heading(NamedTuple):
    """How a table was read, so that held-out and new tables can be read in the same way."""

    names: Sequence[str] = ()  # of all its columns; none if they are not known
    labels: Sequence[str] = ()
    features: Sequence[str] = ()
    text: str | None = None
    has_header: bool = True
    decimal: str | None = None
    regression: bool = False
    windowing: Windowing | None = None
    pair: str | None = None  # the column of each sample's second text

    @property
    def inputs(self) -> Sequence[str]:
        if self.windowing:
            time, group = self.windowing.time, self.windowing.group
            return list(dict.fromkeys(filter(None, (time, group, *self.features))))
        if self.text is None:
            return self.features
        return [self.text] if self.pair is None else [self.text, self.pair]


class NoLabels(ValueError):
    """A folder or a table has nothing in it that gives classes."""


@dataclass
class RawData:
    """A data set as a reader found it, before it is split and preprocessed."""

    parts: dict[str, Part]
    classes: list[str] | None = None  # set if the labels are indices into this list
    white: float | None = None  # of image arrays, unless their type implies it
    cropped: bool = False  # image arrays that were cut to their boxes when they were made
    defaults: dict[str, Any] = field(default_factory=dict)  # for the options that were not given
    note: str = ""  # what the user should be told about how it was read
    heading: Heading | None = None  # if it was read from a table
    files: Sequence[str] = ()  # those that it was read from, or has still to read


def words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def part_named(name: str) -> str | None:
    """The part that a name such as `x_train` or `val.csv` stands for."""
    found = {_PART_WORDS[word] for word in words(name) if word in _PART_WORDS}
    return found.pop() if len(found) == 1 else None


def without_part(name: str) -> str:
    return "_".join(word for word in words(name) if word not in _PART_WORDS)


def only(candidates: Sequence[Any], message: str) -> Any:
    """The one candidate, or None. Several are an error, since choosing would be a guess."""
    if len(candidates) > 1:
        raise ValueError(f"{message}: {', '.join(map(str, candidates[:6]))}")
    return candidates[0] if candidates else None
