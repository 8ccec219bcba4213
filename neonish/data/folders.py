"""Tell what kind of data set a path holds, and read it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from neonish.data import cifar, records, tables
from neonish.data.archives import is_archive, unpacked
from neonish.data.array_files import is_array_file, read_arrays
from neonish.data.chats import is_chat_file, read_chats
from neonish.data.columns import SIGN_DEFAULTS, file_groups, read_columns
from neonish.data.decode import UNREAD_SUFFIXES, check_suffix, is_image
from neonish.data.files import (
    entries,
    files_under,
    plain_name,
    read_text,
    some,
    tidy,
    warn,
    without_packed_twins,
)
from neonish.data.mask_folders import paired_folders, read_masked
from neonish.data.options import Options
from neonish.data.pictures import PictureFiles
from neonish.data.source import (
    Heading,
    NoLabels,
    Part,
    RawData,
    only,
    part_named,
    without_part,
    words,
)

_KINDS = (
    "a folder for each class, folders of images and masks, a text file for each class, a CSV or "
    "TSV table, chats in .jsonl, .npz, HDF5, IDX, or an archive of one of these"
)
_LEGAL_NOTES = ("LICENSE", "LICENCE", "NOTICE", "COPYING")
#: Beside `train`, names such as `test1` and `seg_pred` are neither classes nor parts.
_LIKE_A_PART = re.compile(
    r"(train(ing)?|test(ing)?|e?val(id|idation|uation)?|dev|pred(ict|iction)?s?|holdout|"
    r"unlabell?ed|classes|labels|vocab(ulary)?)\d*"
)


def is_picture(path: Path) -> bool:
    return not (is_table(path) or plain_name(path).suffix == ".txt") and is_image(str(path))


def is_table(path: Path) -> bool:
    return plain_name(path).suffix in tables.SUFFIXES


def is_text(path: Path) -> bool:
    return plain_name(path).suffix == ".txt" and not _is_readme_or_licence(path)


def _is_readme_or_licence(path: Path) -> bool:
    """A readme in any spelling, or a legal note in capitals. `notice.txt` may well be data."""
    return "readme" in words(path.name) or re.split("[.-]", path.name)[0] in _LEGAL_NOTES


def read_path(
    path: Path, options: Options, like: Heading | None = None, is_part: bool = False
) -> RawData:
    """`like` is the heading of the training table, for a held-out part or a trained model.

    With `is_part`, `path` is already one part, so names such as `train` in it are classes.
    """
    if path.is_dir():
        return _read_folder(path, options, like, is_part)
    if not path.is_file():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if is_archive(path):
        return _read_folder(unpacked(path), options, like, is_part)
    if records.is_record_file(path):
        return records.read_records(path)
    if is_array_file(path):
        return read_arrays(path)
    if is_chat_file(path):
        return read_chats(path, options)
    if is_table(path) or is_text(path):
        return read_columns(path, options, like=like)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError(f"{path} is a workbook, which is not read: save its sheet as CSV")
    raise ValueError(f"{path} is not a data set: that is {_KINDS}")


def _read_folder(
    folder: Path, options: Options, like: Heading | None = None, is_part: bool = False
) -> RawData:
    if source := cifar.read_folder(folder):
        return source
    if (folder / "Final_Training" / "Images").is_dir():
        return read_gtsrb([folder], options)
    found = entries(folder)
    folders = [entry for entry in found if entry.is_dir()]
    files = [entry for entry in found if not entry.is_dir() and not _is_readme_or_licence(entry)]
    if pairs := paired_folders(folders):
        _warn_of_ignored(folder, [e for e in folders + files if e not in sum(pairs.values(), ())])
        return read_masked(pairs, options.group)
    data_files = [f for f in files if is_table(f) or is_array_file(f) or is_archive(f)]
    data_files = [f for f in data_files if is_table(f) or not _holds_labels(f)]
    if options.takes_chats:
        data_files = list(filter(is_chat_file, files)) or data_files
    data_files = without_packed_twins(data_files)
    candidates = data_files
    if len([each for each in folders if not part_named(each.name)]) > 1:
        # Beside class folders, `train.csv` lists their files, but `train_log.csv` is not data.
        candidates = [file for file in data_files if not without_part(plain_name(file).stem)]
    if parts := _named_parts(folder, candidates) or (not is_part and _parts_among(folder, folders)):
        return _joined(parts, options, like)
    if len(folders) > 1:
        return _read_classes(folder, folders, files, options)
    if data_file := only(data_files, f"{folder} holds several data sets; name one"):
        return read_path(data_file, options, like)
    if len(class_files := _class_files(files)) > 1:
        if parts := not is_part and _parts_among(folder, class_files):
            return _joined(parts, options, like)
        _check_class_files(folder, class_files, is_part)
        _warn_of_ignored(folder, [file for file in files if file not in class_files])
        return read_class_files(class_files, options.encoding)
    if folders and not any(map(is_picture, files)):
        return _read_folder(folders[0], options, like, is_part or folders[0].name == "train")
    raise NoLabels(f"{folder} holds no labelled data: that is {_KINDS}")


def _holds_labels(path: Path) -> bool:
    return bool({"labels", "y"} & set(words(path.name))) and path.suffix.lower() != ".npz"


def _named_parts(folder: Path, paths: Sequence[Path]) -> dict[str, Path]:
    """The paths with `train`, `val` and so on in their names, by part."""
    by_part = defaultdict(list)
    for path in paths:
        by_part[part_named(path.name)].append(path)
    others = by_part.pop(None, [])
    if "train" not in by_part:
        return {}
    _warn_of_ignored(folder, others)
    return {
        str(part): only(found, f"{folder} has several {part} parts")
        for part, found in by_part.items()
    }


def _parts_among(folder: Path, paths: Sequence[Path]) -> dict[str, Path]:
    """The parts among these folders or text files. Empty if they are classes instead."""
    named, others = list[Path](), list[Path]()
    for path in paths:
        name = path.name if path.is_dir() else plain_name(path).stem
        is_bare = without_part(name) in ("", "set", "data", "images", "seg")
        (named if part_named(name) and is_bare else others).append(path)
    parts = {part_named(path.name) for path in named}
    train = next((path for path in named if part_named(path.name) == "train"), None)
    if train is None:
        if len(parts) > 1 and not others:
            raise ValueError(f"{folder} has no training part, only {some(named)}")
        return {}
    has_folders = train.is_dir() and any(map(Path.is_dir, entries(train)))
    if len(parts) == 1 and not has_folders:
        return {}
    classes = [path.name for path in others if _could_be_a_class(path)]
    if classes and (len(parts) == 1 or train.is_file()):
        raise ValueError(
            f"{train} could be the training part, or a class like {some(classes)}. For the first, "
            f"give its own path; for the second, move all classes into a new folder called train"
        )
    _warn_of_ignored(folder, others)
    return _named_parts(folder, named)


def _could_be_a_class(path: Path) -> bool:
    if any(map(_LIKE_A_PART.fullmatch, words(path.name))):
        return False
    return path.is_file() or any(is_picture(file) or is_text(file) for file in files_under(path))


def _check_class_files(folder: Path, files: Sequence[Path], is_part: bool) -> None:
    """Refuse names that would drop a class, or invent one."""
    parts = {part_named(file.name) for file in files}
    if None not in parts and len(parts) > 1 and not is_part:
        raise ValueError(
            f"{folder} has files named for parts, such as {files[0].name}; put each part's files "
            "into a folder called train, val or test"
        )
    doubtful = [file for file in files if plain_name(file).stem in ("license", "licence")]
    if all(file.name.partition(".")[0].isupper() for file in files):
        doubtful = [f for f in entries(folder) if f.stem in _LEGAL_NOTES and f.suffix]
    for file in doubtful:
        raise ValueError(
            f"{file} could be a class or a legal note. Move it away if it is a note, or else give "
            f"it a longer name, such as {file.stem}s{file.suffix}"
        )


def _joined(paths: dict[str, Path], options: Options, like: Heading | None) -> RawData:
    whole = read_path(paths["train"], options, like, is_part=True)
    for part, path in paths.items():
        if part != "train":
            try:
                source = read_path(path, options, whole.heading, is_part=True)
            except NoLabels:
                warn(f"{path} has no labels, so it was left out")
                continue
            if source.classes != whole.classes or len(source.parts) > 1:
                raise ValueError(f"{path} has other classes or parts than {paths['train']}")
            (whole.parts[part],) = source.parts.values()
    return whole


def _read_classes(
    folder: Path, classes: Sequence[Path], ignored: Sequence[Path], options: Options
) -> RawData:
    """A folder for each class, with images or else with a text in each file."""
    lists = [each / f"GT-{each.name}.csv" for each in classes]
    if all(path.is_file() for path in lists):
        return _joined_lists([read_columns(path, options) for path in lists])
    contents = {each: list(files_under(each)) for each in classes}
    everything = [file for files in contents.values() for file in files]
    pictures, texts = _samples_among(everything)
    wanted = pictures or texts
    samples = [(f, each) for each, files in contents.items() for f in files if f in wanted]
    if not samples:
        raise NoLabels(f"the folders in {folder} hold no images and no .txt files")
    _warn_of_ignored(folder, [*ignored, *(file for file in everything if file not in wanted)])
    if empty := sorted(set(classes) - {each for _, each in samples}):
        warn(f"{folder}: no samples in {some([each.name for each in empty])}, so it is no class")
    paths, labels = [str(file) for file, _ in samples], [tidy(each.name) for _, each in samples]
    groups = file_groups(paths, labels, options.group)
    if pictures:
        return RawData({"train": Part(PictureFiles(paths), labels, groups)})
    documents = [read_document(file, options.encoding) for file, _ in samples]
    return RawData({"train": Part(documents, labels, groups)})


def _samples_among(files: Sequence[Path]) -> tuple[set[Path], set[Path]]:
    """(images, texts) among the files. Only the more numerous kind is kept, and the other is empty.

    A caption or a raw photo beside an image of the same name is no sample of its own.
    """
    pictures = {f for f in files if f.suffix.lower() not in UNREAD_SUFFIXES and is_picture(f)}
    stems = {picture.with_suffix("") for picture in pictures}
    rest = [file for file in files if file.with_suffix("") not in stems]
    unread = [file for file in rest if file.suffix.lower() in UNREAD_SUFFIXES]
    if sum(map(is_text, rest)) > len(pictures) + len(unread):
        return set(), set(filter(is_text, files))
    for file in unread:
        check_suffix(str(file))
    return pictures, set()


def _joined_lists(sources: Sequence[RawData]) -> RawData:
    parts = [source.parts["train"] for source in sources]
    labels = [label for part in parts for label in part.labels]
    groups = [group for part in parts for group in part.groups or ()]
    pictures = PictureFiles.joined([part.inputs for part in parts])
    part = Part(pictures, labels, groups if len(groups) == len(labels) else None)
    return replace(sources[0], parts={"train": part}, heading=None)


def read_gtsrb(folders: Sequence[Path], options: Options) -> RawData:
    """The official archives, unpacked into one folder or several."""

    def find(name: str) -> Path | None:
        places = (base / name for f in folders for base in (f, f / "GTSRB", f.parent))
        return next((place for place in places if place.exists()), None)

    training, testing = find("Final_Training/Images"), find("Final_Test/Images")
    if training is None:
        raise FileNotFoundError(f"there is no GTSRB/Final_Training/Images in {folders[0]}")
    source = replace(_read_folder(training, options), defaults=SIGN_DEFAULTS)
    answers = find("GT-final_test.csv") or find("Final_Test/Images/GT-final_test.csv")
    if testing and answers:
        source.parts["test"] = read_columns(answers, options, testing).parts["train"]
    elif testing:
        warn(f"{testing} was left out: its labels, GT-final_test.csv, are missing")
    return source


def _class_files(files: Sequence[Path]) -> list[Path]:
    """Those named like `reviews.pos` and `reviews.neg`, or else the .txt files."""
    by_stem = defaultdict(list)
    for file in files:
        if plain_name(file).suffix and not is_picture(file):
            by_stem[plain_name(file).stem].append(file)
    families = [family for family in by_stem.values() if len(family) > 1]
    if len(families) == 1 and not any(map(is_text, families[0])):
        return families[0]
    return list(filter(is_text, files))


def read_class_files(files: Sequence[Path], encoding: str | None = None) -> RawData:
    """One file per class and one text per line. A class is the unique part of its file's name."""
    pieces = [re.sub(r"(?i)(\.txt)?(\.gz|\.xz|\.bz2)?$", "", f.name).split(".") for f in files]
    shared = set.intersection(*map(set, pieces))
    names = [tidy(".".join(word for word in name if word not in shared)) for name in pieces]
    if len(set(filter(None, names))) < max(len(files), 2):
        raise ValueError(f"a file for each class needs two or more names, not {some(files)}")
    texts, labels = [], []
    for file, name in zip(files, names, strict=True):
        lines = [line for _, line in read_lines(file, encoding)]
        texts += lines
        labels += [name] * len(lines)
    return RawData({"train": Part(texts, labels)})


def read_lines(path: Path, encoding: str | None = None) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    numbered = enumerate(map(tidy, read_text(path, encoding).split("\n")), start=1)
    if not (lines := [(number, line) for number, line in numbered if line]):
        raise ValueError(f"{path} is empty")
    return lines


def read_document(path: Path, encoding: str | None = None) -> str:
    return "\n".join(line for _, line in read_lines(path, encoding))


def _warn_of_ignored(folder: Path, ignored: Sequence[Path]) -> None:
    if ignored:
        names = [path.relative_to(folder) for path in ignored]
        warn(f"{folder}: left out {some(names)}, which is not part of the data")
