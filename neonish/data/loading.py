"""`load`: from a name, a path or a DataFrame to iterators that are ready for `fit`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from neonish.data.catalog import CATALOG
from neonish.data.chats import are_chats
from neonish.data.columns import read_columns
from neonish.data.download import data_folder
from neonish.data.files import files_read, note_read, some, warn
from neonish.data.fitting import fit_scale, fit_shape, fit_targets
from neonish.data.folders import read_class_files, read_path
from neonish.data.frames import column_as_frame, frame_table, is_frame
from neonish.data.labels import encode_labels
from neonish.data.mask_folders import read_masked
from neonish.data.mask_values import Legend, legend_of, with_masks
from neonish.data.masks import BATCH_SIZE, MaskRows
from neonish.data.options import Options
from neonish.data.origin import Origin
from neonish.data.pictures import DecodedRows, PictureFiles
from neonish.data.preprocessing import Preprocessing, id_counts
from neonish.data.rows import RowIterator
from neonish.data.series import Series
from neonish.data.source import PARTS, Heading, RawData
from neonish.data.splitting import Sides, Split, hold_out, rows_without_copies
from neonish.data.tables import Table

PathLike = str | os.PathLike[str]
#: Sets whose rows never change. They are split by position, as in the published results.
_FIXED_SETS = CATALOG.keys() - {"cifar10-subset"}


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
    _split: dict[str, Any] | None = field(default=None, repr=False)
    _seen_before: bool | None = None  # with `like`: whether the model's split had these samples

    @property
    def metadata(self) -> dict[str, Any]:
        """What `fit` records in a model: `preprocessing`, `classes` and `split`."""
        return {"preprocessing": self.preprocessing, "classes": self.classes, "split": self._split}

    @property
    def kind(self) -> str:
        """What a sample is: "image", "vector", "sequence", "volume", "text" or "chat"."""
        return self.preprocessing["kind"]

    @property
    def shape(self) -> Any:
        """Of one sample, as the model gets it. Pairs with token types have a list of two."""
        return self.train.shape

    @property
    def vocabulary_size(self) -> int | None:
        """The number of token ids, if the samples are texts with a vocabulary of their own."""
        return len(self.preprocessing["vocabulary"] or ()) or None

    @property
    def id_counts(self) -> list[int]:
        """For each embedded column, how many ids it has. They are a row's last features."""
        return id_counts(self.preprocessing)

    @property
    def has_masks(self) -> bool:
        """Whether the targets are a class for each pixel."""
        return bool(self.preprocessing.get("masks"))

    @property
    def held_out(self) -> RowIterator | None:
        """The part to report results on."""
        return self.test or self.validation

    def __str__(self) -> str:
        counts = [f"{part.ndata:,} {name}" for name in PARTS if (part := getattr(self, name))]
        size = "x".join(map(str, self.preprocessing.get("shape") or self.shape))
        size = f"up to {size} tokens" if self.preprocessing.get("tokenizer") else size
        targets = "answers as targets" if self.kind == "chat" else "real-valued targets"
        facts = [
            f"{self.kind} samples of {size}",
            *(["cut to their boxes"] if self.preprocessing["crop_to_box"] else []),
            *([f"{self.vocabulary_size:,} tokens"] if self.vocabulary_size else []),
            f"{len(self.classes)} classes" if self.classes else targets,
        ]
        return "; ".join(
            filter(None, (f"{self.name}: {', '.join(counts)}", ", ".join(facts), self.note))
        )


def load(
    data: Any = "digits",
    data_dir: PathLike | None = None,
    *,
    batch_size: int | None = None,
    device_id: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    like: Mapping[str, Any] | None = None,
    preprocessing: dict[str, Any] | None = None,
    classes: Sequence[str] | None = None,
    **options: Any,
) -> LoadedData:
    """Read a data set, split off validation data if it has none, and prepare it for a model.

        >>> data = load("digits", augment="shift=1", validation=0.25)
        >>> data.train.ndata, data.validation.ndata, data.shape
        (1348, 449, (1, 8, 8))

    Args:
        data: the name of a known set, a path, a list of text files with one for each class, a
            DataFrame of pandas or polars, a dict of columns, or a list of rows as dicts.
        data_dir: where known sets are looked for, and downloaded to. By default `$NEONISH_DATA`,
            and then the user's cache.
        workers: how many batches are made at once in the background. It never changes them.
        seed: for shuffling and augmentation; by default the backend's. The split has its own.
        like: a trained model's `metadata`. The data is read, prepared and split as its own was.
        preprocessing, classes: those entries of it by themselves.
        options: `validation`, `group`, `image_size`, `augment` and the others in docs/data.md.
    """
    given = {"preprocessing": preprocessing, "classes": classes}
    known = {**(like or {}), **{key: value for key, value in given.items() if value is not None}}
    stored = known.get("preprocessing")
    trained = None if stored is None else Preprocessing.from_json(stored)
    chosen = Options.of(options)
    heading = None
    if trained:
        heading = (
            trained.heading._replace(labels=())
            if chosen.labels and not trained.series
            else trained.heading
        )
        trained, chosen = trained.resized(chosen), _with_trained(chosen, trained, known)
    data = column_as_frame(data)
    if is_frame(data):  # a copy, which the user's later changes leave alone
        time = heading.windowing.time if heading and heading.windowing else chosen.time
        data = frame_table(data, heading, time)
    name, source = read_source(data, data_dir, chosen, heading)
    if chosen.sample_weight and source.parts["train"].weights is None:
        raise ValueError(f"{name} has no column {chosen.sample_weight!r} that weighs each sample")
    chosen = chosen.or_else(source.defaults)
    regression = bool(source.heading and source.heading.regression) or chosen.regression
    names: list[str] | None
    if legend := _legend(name, source, chosen, trained, workers):
        # Placeholders until the image size is known. Masks give no class to stratify the split by.
        targets = {part: np.zeros(len(each.labels), int) for part, each in source.parts.items()}
        names = list(known.get("classes") or legend.classes) if trained else legend.classes
    elif are_chats(source.parts["train"].inputs):  # chats hold their own targets
        names = None
        targets = {part: np.zeros(len(each.inputs), int) for part, each in source.parts.items()}
    else:
        names, targets = encode_labels(name, source, known.get("classes"), regression)
    selection = {part: (part, np.arange(len(y))) for part, y in targets.items()}
    if name not in CATALOG:
        _leave_out_copies(name, source, selection)
    sides = _hold_out(name, source, targets["train"], chosen, known)
    if sides and sides.is_held.any():
        selection["train"] = "train", np.flatnonzero(~(sides.is_held | sides.is_unused))
        selection["validation"] = "train", np.flatnonzero(sides.is_held)
    prep = trained or fit_shape(source, selection["train"][1], chosen)
    prepared = {}
    for part, content in source.parts.items():
        samples, lengths = prep.rows(content.inputs, workers, f"the {part} part of {name}")
        prepared[part] = samples.cached() if isinstance(samples, DecodedRows) else samples, lengths
        if legend:
            maps: Any = MaskRows(content.labels, legend.labels, prep.shape[1:]).cached()
            targets[part] = maps
    if not trained:
        prep = replace(prep, masks=legend.to_json() if legend else None)
        prep = fit_scale(prep, prepared["train"][0], selection["train"][1], chosen.standardize)
        if names is None and prep.kind != "chat":
            prep = fit_targets(prep, targets["train"][selection["train"][1]])

    def iterator(role: str) -> Any:
        if role not in selection:
            return None
        part, rows = selection[role]
        is_training = role == "train"
        return prep.iterator(
            prepared[part][0],
            targets[part],
            len(names) if names else None,
            lengths=prepared[part][1],
            sample_weight=source.parts[part].weights,
            rows=rows,
            transform=prep.transform(
                source.parts[part].inputs,
                chosen.augment if is_training else None,
                random_crop=is_training,
                where=f"the {part} part of {name}" if trained or part != "train" else None,
            ),
            shuffle=is_training,
            workers=workers,
            seed=seed,
            name=role,
            batch_size=batch_size,
            device_id=device_id,
        )

    train, validation, test = map(iterator, PARTS)
    loaded = LoadedData(name, train, validation, test, names, prep.to_json(), source.note)
    if sides:
        loaded._split, loaded._seen_before = sides.split.to_json(), sides.seen_before
    absolute, folder = _absolute(data), data_dir and _absolute(Path(data_dir))
    masks = chosen.masks and _absolute(Path(chosen.masks))
    again = partial(_part_like, absolute, folder, options | {"workers": workers, "masks": masks})
    for role, (part, _) in selection.items():
        served = getattr(loaded, role)
        record = loaded.metadata if part == "train" else loaded.metadata | {"split": None}
        served._origin = Origin(record, partial(again, role, part), known.get("split"))
        is_path = name not in CATALOG and not isinstance(data, Table)
        served._sources = np.ravel(absolute).tolist() if is_path else []
        served._files = source.files
        if legend:
            served._usual_batch_size = BATCH_SIZE
    return loaded


def _legend(
    name: str, source: RawData, options: Options, trained: Preprocessing | None, workers: int | None
) -> Legend | None:
    """What the values in the masks mean, if the data has masks. Its `note` then says so."""
    is_masked = with_masks(source, options.regression)
    if trained and is_masked != bool(trained.masks):
        wanted = "each pixel" if trained.masks else "a whole sample"
        raise ValueError(f"the model was trained on a label for {wanted}, which {name} lacks")
    if not is_masked:
        for option in ("ignore_value", "mask_threshold", "mask_colors"):
            if getattr(options, option) is not None:
                raise ValueError(f"{option} is for masks, and {name} has none")
        return None
    if options.regression:
        raise ValueError(f"the masks of {name} hold classes, so regression does not suit them")
    if options.resize:
        raise ValueError(
            "the window of resize would leave a part of each image without a predicted mask; give "
            "--image-size, and for random windows --augment crop"
        )
    legend = legend_of(name, source, options, trained.legend if trained else None, workers)
    source.note = f"masks with the values {some(legend.classes, 12)}"
    if legend.ignored is not None:
        source.note += f", where {legend.name(legend.ignored)} is ignored"
    return legend


def _with_trained(options: Options, prep: Preprocessing, known: Mapping[str, Any]) -> Options:
    """`options`, with those that were not given taken from a trained model's metadata."""
    if lost := {str(name).casefold() for name in options.ignore}.intersection(
        map(str.casefold, prep.heading.inputs)
    ):
        raise ValueError(
            f"the column {lost.pop()!r} cannot be ignored: the model takes it as input"
        )
    has_real_targets = known.get("classes", ()) is None
    regression = options.regression if options.regression is not None else has_real_targets or None
    group = options.group or (prep.series or {}).get("group")
    encoding = options.encoding or prep.encoding
    options = replace(options, tokenizer=prep.pretrained_tokenizer)
    return replace(options, encoding=encoding, regression=regression, group=group)


def _absolute(data: Any) -> Any:
    """`data` with its paths made absolute. A data set's name or a table is returned as it is."""
    if isinstance(data, Table) or (isinstance(data, str) and data in CATALOG):
        return data
    if isinstance(data, (str, os.PathLike)):
        return os.path.abspath(Path(data).expanduser())
    return [_absolute(Path(path)) for path in data]


def _part_like(
    data: Any, folder: Any, options: dict[str, Any], role: str, part: str, known: dict[str, Any]
) -> RowIterator:
    """Repeat a `load` for a model with the metadata `known`, and return the part `role`."""
    known = known if part == "train" else known | {"split": None}
    loaded = load(data, folder, like=known, **options)
    if (served := getattr(loaded, role)) is None:
        raise ValueError(
            f"the model was trained on all of {loaded.name}, so none of it is {role} data"
        )
    return served


def read_source(
    data: PathLike | Sequence[PathLike] | Table,
    data_dir: PathLike | None,
    options: Options,
    like: Heading | None = None,
) -> tuple[str, RawData]:
    """A known name wins over a path that is spelled the same: write `./mnist` for that."""
    with files_read() as files:
        name, source = _read_named(data, data_dir, options, like)
        for part in source.parts.values():
            note_read(*part.inputs.paths if isinstance(part.inputs, PictureFiles) else ())
    return name, replace(source, files=files)


def _read_named(
    data: Any, data_dir: PathLike | None, options: Options, like: Heading | None
) -> tuple[str, RawData]:
    if options.masks and not (isinstance(data, (str, os.PathLike)) and data not in CATALOG):
        raise ValueError("masks goes with a folder of images")
    if isinstance(data, str) and data in CATALOG:
        return data, CATALOG[data](data_folder(data_dir), options)
    if isinstance(data, Table):
        return str(data.path), read_columns(data, options, like=like)
    if not isinstance(data, (str, os.PathLike)):
        paths = [Path(path).expanduser() for path in data]
        if len(paths) < 2:
            raise ValueError("a list of files needs one for each of two or more classes")
        return ", ".join(map(str, paths)), read_class_files(paths, options.encoding)
    if not data or not (path := Path(data).expanduser()).exists():
        raise FileNotFoundError(
            f"there is no file or folder {os.fspath(data)!r}, and the data sets that have names "
            f"are {', '.join(CATALOG)}"
        )
    if options.masks:
        source = read_masked({None: (path, Path(options.masks).expanduser())}, options.group)
    else:
        source = read_path(path, options, like)
    if "train" not in source.parts:
        raise ValueError(f"{path} has no training part, only {' and '.join(source.parts)}")
    return str(path) if str(path) not in CATALOG else f"./{path}", source


def _hold_out(
    name: str, source: RawData, targets: np.ndarray, options: Options, known: Mapping[str, Any]
) -> Sides | None:
    """The split of the training part, unless the data has its own validation part."""
    part = source.parts["train"]
    if "validation" in source.parts:
        if share := options.validation:
            warn(f"{name} has its own validation data, so validation={share} is not used")
        return None
    if options.group and part.groups is None and not isinstance(part.inputs, Series):
        raise ValueError(f"{name} has no column or file names to take the group from")
    earlier = Split.from_json(known["split"]) if known.get("split") else None
    # A model with version 1 of the preprocessing was split by position, and has no record of it.
    is_old = not earlier and (known.get("preprocessing") or {}).get("version") == 1
    usual = 0.1 if "test" in source.parts else 0.2
    sides = hold_out(name, part, targets, options, usual, earlier, is_old or name in _FIXED_SETS)
    if sides.is_held.all():
        raise ValueError(f"{name} has only the model's validation samples; give --validation 0")
    if sides.split.share and not sides.is_held.any():
        warn(f"{name} has too few different samples or groups to spare any for validation")
    if name in _FIXED_SETS:  # the split can be drawn again
        return sides._replace(split=replace(sides.split, exceptions=[]))
    return sides


def _leave_out_copies(name: str, source: RawData, selection: dict[str, Any]) -> None:
    """Drop the validation and test samples that are also in the training part."""
    for part in [part for part in source.parts if part != "train"]:
        if (rows := rows_without_copies(name, source, part)) is not None:
            selection[part] = part, rows
            if not len(rows):
                del source.parts[part], selection[part]
