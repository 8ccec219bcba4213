"""The split for validation. A sample's side follows from its contents, not from its position.

Each sample, or each group of them, has a 32-bit key: a hash of its contents and the seed. Those
with the lowest keys in each class are held out. That differs from "every key below `share`" for
only about the square root of their number, so a short list of exceptions records the whole split,
and keeps every sample on its side when others are added, removed, reordered or relabelled.
"""

from __future__ import annotations

import math
import os
import zlib
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neonish.data.cells import is_missing
from neonish.data.decode import Picture
from neonish.data.files import warn
from neonish.data.labels import split
from neonish.data.options import Options
from neonish.data.pictures import Pictures
from neonish.data.series import Series
from neonish.data.source import Part, RawData
from neonish.data.tables import Table

WITNESSES = 64  # sample checksums that are stored, to recognise the data set
CHANCE_REPEATS = 10  # equal rows are not copies if each possible row is expected this often
_CHUNK_BYTES = 1 << 24


@dataclass(frozen=True)
class Split:
    """What a model remembers of the split that it was trained on."""

    share: float
    seed: int
    group: str | None
    repeats_by_chance: bool  # equal samples are separate observations
    exceptions: list[int]  # keys on the other side than `share` would put them
    witnesses: list[int]  # checksums of a few samples, by which the data is recognised
    start: float | None = None  # of a series: the first time that is held out

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Any) -> Split:
        try:
            result = cls(**stored)
            np.array([result.seed, *result.exceptions, *result.witnesses], np.uint64)
            start = None if result.start is None else float(result.start)
            return replace(result, share=float(result.share), start=start)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"the stored split is damaged: {error}") from None


class Sides(NamedTuple):
    is_held: np.ndarray  # for each row
    split: Split
    seen_before: bool  # these are the samples of the earlier split, or some of them
    is_unused: np.ndarray | bool = False  # windows whose horizon lies on both sides


def hold_out(
    name: str,
    part: Part,
    targets: np.ndarray,
    options: Options,
    usual_share: float,
    earlier: Split | None = None,
    by_position: bool = False,
) -> Sides:
    """Choose the rows for validation. Copies of a sample, and groups, stay on one side.

    Args:
        earlier: the split of a trained model. It is kept if these are its samples.
        by_position: draw the rows by their numbers, for data that does not change.
    """
    samples, labels = _checksums_of(part), targets if targets.ndim == 1 else None
    witnesses = np.unique(samples)[-WITNESSES:]
    share = usual_share if options.validation is None else float(options.validation)
    chosen = Split(share, options.split_seed or 0, options.group, False, [], witnesses.tolist())
    seen = bool(earlier and _shares_samples(earlier, samples))
    if not share:
        return Sides(np.zeros(len(samples), bool), chosen, seen)
    if earlier and seen:
        _check_same_split(name, earlier, options)
        chosen = replace(earlier, witnesses=chosen.witnesses)
    if isinstance(part.inputs, Series):
        return _in_time_order(name, part.inputs, chosen, seen)
    if not seen:
        chosen = replace(chosen, repeats_by_chance=repeat_by_chance(part.inputs, samples))
    if chosen.repeats_by_chance:
        samples = _made_distinct(samples, targets)
    groups = None if part.groups is None else group_checksums(part.groups)
    keys = _mixed((samples if groups is None else groups) ^ _mixed(np.array([chosen.seed])))
    units = samples if groups is None else _joined_by_copies(groups, samples)
    is_low = keys < chosen.share * 2**32
    if by_position:
        held = split(len(keys), chosen.share, labels, part.groups, chosen.seed)[1]
        is_held = np.isin(np.arange(len(keys)), held)
    elif seen:
        is_held = is_low ^ np.isin(keys, chosen.exceptions)
    else:
        is_held = np.isin(np.arange(len(keys)), split(len(keys), share, labels, units, keys)[1])
    is_held &= ~np.isin(units, units[~is_held])  # whatever has a copy in training goes there too
    absent = np.setdiff1d(np.array(chosen.exceptions, np.uint32), keys)
    exceptions = np.union1d(absent, keys[is_held != is_low]).tolist()
    return Sides(is_held, replace(chosen, exceptions=exceptions), seen)


def _in_time_order(name: str, series: Series, chosen: Split, seen: bool) -> Sides:
    """The latest times are held out: no training window has an input or a target among them.

    A series that has grown moves that boundary on, and nothing moves it back.
    """
    first, last = (series.times[series.ends + step] for step in (1, series.windowing.horizon))
    start = float(np.sort(first)[-max(round(chosen.share * len(first)), 1)])
    start = start if chosen.start is None else max(start, chosen.start)
    if not (last < start).any():
        raise ValueError(
            f"{name} is too short to hold out its end; give a shorter --window or --horizon, or "
            "--validation 0"
        )
    is_unused = (first < start) & (last >= start)
    return Sides(first >= start, replace(chosen, start=start), seen, is_unused)


def observations(part: Part, rows: np.ndarray) -> np.ndarray:
    """`rows` without duplicates if most are distinct. Otherwise equal rows count separately."""
    labels = (group_checksums if isinstance(part.labels, list) else checksums)(part.labels)
    different = rows[np.unique((_checksums_of(part) + labels)[rows], return_index=True)[1]]
    return different if 2 * len(different) > len(rows) else rows


def rows_without_copies(name: str, source: RawData, part: str) -> np.ndarray | None:
    """The rows of a part that are not also in train, with a warning; None if all are kept."""
    is_copy = _copies_of_training(source.parts["train"], source.parts[part])
    if not is_copy.any():
        return None
    counts = f"{is_copy.sum():,} of {len(is_copy):,}"
    warn(f"{name}: left out {counts} {part} samples, which are also in train")
    return np.flatnonzero(~is_copy)


def _copies_of_training(train: Part, other: Part) -> np.ndarray:
    """For each sample of `other`, whether it is a copy of one in `train`."""
    if isinstance(train.inputs, Series):  # whatever is not later may have been seen
        held, seen = other.inputs, train.inputs
        is_same = not set(held.names).isdisjoint(seen.names)
        return is_same & (held.times[held.ends + 1] <= seen.times.max())
    trained = _checksums_of(train)
    found = np.isin(_checksums_of(other), trained)
    collisions = len(found) * len(trained) / 2**32
    return found & (found.sum() > 10 * collisions and not repeat_by_chance(train.inputs, trained))


def _checksums_of(part: Part) -> np.ndarray:
    if part.checksums is None:
        part.checksums = checksums(part.inputs)
    return part.checksums


def _shares_samples(earlier: Split, samples: np.ndarray) -> bool:
    """Whether the data overlaps the earlier split's. In large sets one match could be chance."""
    found = np.isin(earlier.witnesses, samples).sum()
    return bool(found >= (1 if len(samples) < 10_000 else min(2, len(earlier.witnesses))))


def _check_same_split(name: str, earlier: Split, options: Options) -> None:
    share = earlier.share if options.validation is None else options.validation
    seed = earlier.seed if options.split_seed is None else options.split_seed
    if (share, seed, options.group) != (earlier.share, earlier.seed, earlier.group):
        group = f"--group {earlier.group!r}" if earlier.group else "no --group"
        raise ValueError(
            f"the model was trained on {name} with --validation {earlier.share:g}, --split-seed "
            f"{earlier.seed} and {group}; another split would validate it on its training samples"
        )


def checksums(inputs: Any) -> np.ndarray:
    """A uint32 for each sample, which its copies share."""
    if hasattr(inputs, "checksums"):  # a record file has them at hand
        found = inputs.checksums
    elif isinstance(inputs, Pictures):
        found = [_file_checksum(*inputs.encoded(row)) for row in np.arange(len(inputs))[:, None]]
    elif isinstance(inputs, Series):
        return checksums(inputs.table)[inputs.ends]
    elif isinstance(inputs, list):
        found = [_text_checksum(" ".join(_as_text(one).casefold().split())) for one in inputs]
    else:
        rows = _by_value(inputs) if isinstance(inputs, Table) else inputs
        count, step = rows.shape[0], max(_CHUNK_BYTES // 8 // math.prod(rows.shape[1:]), 1)
        found = []
        for first in range(0, count, step):
            chunk = rows[np.arange(first, min(first + step, count))]
            chunk = chunk if chunk.dtype == np.uint8 else chunk.astype("<f8") + 0.0  # -0 is 0
            found += [zlib.crc32(row.tobytes()) for row in chunk]
    return _mixed(np.array(found, np.uint32))


def group_checksums(groups: Any) -> np.ndarray:
    """A uint32 for each row's group. Whole numbers stand for themselves."""
    if isinstance(groups, np.ndarray) and groups.dtype.kind in "iu":
        return groups.reshape(-1).astype(np.uint32)
    names = groups.reshape(-1).tolist() if isinstance(groups, np.ndarray) else groups
    return np.array([_text_checksum(str(name)) for name in names], np.uint32)


def _as_text(sample: Any) -> str:
    """Of a text, a pair of texts or a chat."""
    return "\0".join(sample) if isinstance(sample, tuple) else str(sample)


def _text_checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


def _file_checksum(picture: Picture) -> int:
    if picture.content is not None or not os.path.isfile(picture.name):
        return zlib.crc32(picture.content or b"")  # the decoder reports a missing file
    checksum = 0
    with open(picture.name, "rb") as file:
        for chunk in iter(partial(file.read, 1 << 18), b""):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _by_value(table: Table) -> np.ndarray:
    """The features, so that neither the order of columns nor the format of numbers counts."""
    table = replace(table, categorical=set())  # only training is given this option, so ignore it
    columns = sorted(table.features, key=lambda column: table.names[column].casefold())
    values = np.empty((len(table), len(columns)))
    for position, column in enumerate(columns):
        kind, found = table.kind(column), None
        try:
            if kind in ("number", "boolean"):
                found = (
                    table.numbers(column, gaps=True) if kind == "number" else table.booleans(column)
                )
        except ValueError:  # they are categories, or encoding them names the cell
            pass
        if found is None:
            # Mixed, since the CRC of a CRC is linear, and similar rows would collide.
            found = _mixed(
                table.mapped(column, lambda c: 0 if is_missing(c) else _text_checksum(c))
            )
        # NaN has several bit patterns
        values[:, position] = np.where(np.isnan(found), np.inf, found)
    return values


def _mixed(values: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser, a bijection: similar checksums must not give similar keys."""
    x = values.astype(np.uint32)
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))


def repeat_by_chance(inputs: Any, samples: np.ndarray) -> bool:
    """Whether so few distinct rows are possible that new data will repeat them by chance.

    An example is a table of only sex and ticket class. Holding out all copies of such a row would
    hide a whole combination from the model.
    """
    distinct, most = len(np.unique(samples)), len(samples) / CHANCE_REPEATS
    if distinct == 1 or distinct > most:
        return distinct == 1
    if isinstance(inputs, Table):
        counts = list(map(inputs.distinct, inputs.features))
    elif isinstance(inputs, np.ndarray) and inputs.ndim == 2:
        counts = [len(np.unique(column)) for column in inputs.T]
    else:  # texts of one word are categories
        return isinstance(inputs, list) and all(
            text.isalpha() and text.isascii() for text in map(_as_text, inputs)
        )
    return sum(map(math.log, counts)) <= math.log(most) + 1e-9


def _made_distinct(samples: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A checksum of each sample, its target, and how often that pair came before."""
    pairs = _mixed(samples + checksums(targets.reshape(len(targets), -1)))
    order = np.argsort(pairs, kind="stable")
    before = np.empty(len(pairs), np.uint32)
    before[order] = np.arange(len(pairs)) - np.searchsorted(pairs[order], pairs[order])
    return _mixed(pairs + before)


def _joined_by_copies(groups: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Each row's group, where groups that share a sample are one (union-find)."""
    names, group_of = np.unique(groups, return_inverse=True)
    _, first_rows, sample_of = np.unique(samples, return_index=True, return_inverse=True)
    other = group_of[first_rows][sample_of]
    parents = list(range(len(names)))

    def root(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    for a, b in np.stack([group_of, other], 1)[group_of != other].tolist():
        parents[root(a)] = root(b)
    joined = names[list(map(root, range(len(names))))][group_of]
    # A sample that most groups have, such as a blank frame, must not merge them all.
    is_most = 2 * np.unique(joined, return_counts=True)[1].max() > len(groups)
    return groups if is_most and len(names) > 2 * len(np.unique(joined)) else joined
