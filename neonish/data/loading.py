"""`load`: from a name or a path to iterators that are ready for `fit`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from neonish.data.catalog import CATALOG
from neonish.data.download import data_folder
from neonish.data.files import warn
from neonish.data.folders import read_class_files, read_path
from neonish.data.labels import encode_labels, split
from neonish.data.options import Options
from neonish.data.pictures import DecodedRows
from neonish.data.preprocessing import Preprocessing, fit_scale, fit_shape
from neonish.data.rows import RowIterator
from neonish.data.source import PARTS, Source

PathLike = str | os.PathLike[str]


@dataclass
class LoadedData:
    """A data set. `train` is shuffled and augmented; the other parts are served as they are."""

    name: str
    train: RowIterator
    validation: RowIterator | None
    test: RowIterator | None
    classes: list[str] | None  # None if the targets are real values
    preprocessing: dict[str, Any]  # fit for JSON; `read_inputs` applies it to new files
    note: str = ""

    @property
    def kind(self) -> str:
        """What a sample is: "image", "vector", "sequence", "volume" or "text"."""
        return self.preprocessing["kind"]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample, as the model gets it."""
        return self.train.shape

    @property
    def vocabulary_size(self) -> int | None:
        """The number of token ids, or None if the samples are not texts."""
        return len(self.preprocessing["vocabulary"] or ()) or None

    @property
    def held_out(self) -> RowIterator | None:
        """The part to report results on."""
        return self.test or self.validation

    def __str__(self) -> str:
        counts = [f"{part.ndata:,} {name}" for name in PARTS if (part := getattr(self, name))]
        facts = [
            f"{self.kind} samples of {'x'.join(map(str, self.shape))}",
            *(["cut to their boxes"] if self.preprocessing["crop_to_box"] else []),
            *([f"{self.vocabulary_size:,} tokens"] if self.vocabulary_size else []),
            f"{len(self.classes)} classes" if self.classes else "real-valued targets",
        ]
        return "; ".join(
            filter(None, (f"{self.name}: {', '.join(counts)}", ", ".join(facts), self.note))
        )


def load(
    data: PathLike | Sequence[PathLike] = "digits",
    data_dir: PathLike | None = None,
    *,
    batch_size: int | None = None,
    device_id: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    preprocessing: dict[str, Any] | None = None,
    classes: Sequence[str] | None = None,
    **options: Any,
) -> LoadedData:
    """Read a data set, split off validation data if it has none, and prepare it for a model.

        >>> data = load("digits", augment="shift=1", validation=0.25)
        >>> data.train.ndata, data.validation.ndata, data.shape
        (1348, 449, (1, 8, 8))

    Args:
        data: the name of a known set, a path, or a list of text files with one for each class.
        data_dir: where known sets are looked for, and downloaded to. By default `$NEONISH_DATA`,
            and then the user's cache.
        workers: how many batches are made at once in the background. It never changes them.
        seed: for shuffling and augmentation; by default the backend's. The split has its own.
        preprocessing, classes: those of a trained model, to be used rather than fitted.
        options: `validation`, `group`, `image_size`, `augment` and the others in docs/data.md.
    """
    chosen = Options.of(options)
    name, source = read_source(data, data_dir, chosen)
    chosen = chosen.or_else(source.defaults)
    names, targets = encode_labels(name, source, classes, chosen.regression)
    selection = _select(name, source, targets["train"], names is not None, chosen)
    training_rows = selection["train"][1]
    if preprocessing is None:
        plan = fit_shape(source, training_rows, chosen)
    else:
        plan = Preprocessing.from_json(preprocessing)
    prepared = {}
    for part, content in source.parts.items():
        samples, lengths = plan.rows(content.inputs, workers, f"the {part} part of {name}")
        prepared[part] = samples.cached() if isinstance(samples, DecodedRows) else samples, lengths
    if preprocessing is None:
        plan = fit_scale(plan, prepared["train"][0], training_rows, chosen.standardize)

    def iterator(role: str) -> Any:
        if role not in selection:
            return None
        part, rows = selection[role]
        is_training = role == "train"
        return RowIterator(
            prepared[part][0],
            targets[part],
            len(names) if names else None,
            lengths=prepared[part][1],
            rows=rows,
            transform=plan.transform(
                source.parts[part].inputs, chosen.augment if is_training else None
            ),
            shuffle=is_training,
            workers=workers,
            seed=seed,
            name=role,
            batch_size=batch_size,
            device_id=device_id,
        )

    train, validation, test = map(iterator, PARTS)
    return LoadedData(name, train, validation, test, names, plan.to_json(), source.note)


def read_source(
    data: PathLike | Sequence[PathLike], data_dir: PathLike | None, options: Options
) -> tuple[str, Source]:
    """A known name wins over a path that is spelled the same: write `./mnist` for that."""
    if isinstance(data, str) and data in CATALOG:
        return data, CATALOG[data](data_folder(data_dir), options)
    if not isinstance(data, (str, os.PathLike)):
        paths = [Path(path).expanduser() for path in data]
        if len(paths) < 2:
            raise ValueError("a list of files needs one for each of two or more classes")
        return ", ".join(map(str, paths)), read_class_files(paths)
    if not data or not (path := Path(data).expanduser()).exists():
        raise FileNotFoundError(
            f"there is no file or folder {os.fspath(data)!r}, and the data sets that have names "
            f"are {', '.join(CATALOG)}"
        )
    source = read_path(path, options)
    if "train" not in source.parts:
        raise ValueError(f"{path} has no training part, only {' and '.join(source.parts)}")
    return str(path), source


def _select(
    name: str, source: Source, targets: np.ndarray, labelled: bool, options: Options
) -> dict[str, tuple[str, np.ndarray]]:
    """For each role, the stored part that serves it and the rows of that."""
    selection = {part: (part, np.arange(len(p.labels))) for part, p in source.parts.items()}
    share, groups = options.validation, source.parts["train"].groups
    if "validation" in selection:
        if share is not None:
            warn(f"{name} has its own validation data, so validation={share} is not used")
        return selection
    if options.group and groups is None:
        raise ValueError(f"{name} has no columns or file names to take the group from")
    share = (0.1 if "test" in selection else 0.2) if share is None else share
    if share:
        labels = targets if labelled else None
        training, held = split(len(targets), share, labels, groups, options.split_seed)
        if len(held):
            selection |= {"train": ("train", training), "validation": ("train", held)}
        else:
            warn(f"{name} has too few samples or groups to spare any for validation")
    return selection
