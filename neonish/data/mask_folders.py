"""Find a folder of images with its folder of masks, and pair their files by name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from neonish.data.columns import file_groups
from neonish.data.decode import Picture, is_image, probe
from neonish.data.files import files_under, note_read, some, tidy, warn
from neonish.data.masks import MaskFiles
from neonish.data.pictures import PictureFiles
from neonish.data.source import Part, RawData, only, part_named, without_part

_IMAGES = ("images", "image", "imgs", "img", "jpegimages")
_MASKS = (
    *("masks", "mask", "labels", "label", "annotations", "gt", "ground_truth", "groundtruth"),
    *("segmentation", "segmentations", "segmentationclass", "seg", "trimaps"),
)

FolderPairs = dict[str | None, tuple[Path, Path]]  # (images, masks), by the part in their names


def paired_folders(folders: Sequence[Path]) -> FolderPairs:
    """Pair folders named like `images` and `masks`, or `val_images` and `val_masks`, by part."""
    pairs: FolderPairs = {}
    for part in dict.fromkeys(part_named(folder.name) for folder in folders):
        own = [folder for folder in folders if part_named(folder.name) == part]
        images = [f for f in own if without_part(f.name) in (*_IMAGES, "" if part else None)]
        masks = [f for f in own if without_part(f.name) in _MASKS] if images else []
        if masks := [f for f in masks if any(is_image(str(file)) for file in files_under(f))]:
            advice = "name the images with --data and the masks with --masks"
            pairs[part] = tuple(
                only(found, f"there are several such folders; {advice}")
                for found in (images, masks)
            )
    return pairs


def read_masked(pairs: FolderPairs, group: str | None) -> RawData:
    """Folders called `train`, `val` and `test` among the images are parts too."""
    by_part = defaultdict(list)
    for part, (images, masks) in pairs.items():
        files = _paired_files(images, masks)
        within = {image: _part_within(images, image) for image in files}
        has_parts = part is None and None not in within.values()
        for image, mask in files.items():
            by_part[within[image] if has_parts else part or "train"].append((str(image), str(mask)))
    parts = {}
    for part, both in by_part.items():
        image_paths, mask_paths = map(list, zip(*both, strict=True))
        note_read(*mask_paths)
        sizes = [probe(Picture(path))[1:] for path in image_paths]
        groups = file_groups(image_paths, None, group) if group else None
        labels = MaskFiles(mask_paths, image_paths, sizes)
        parts[str(part)] = Part(PictureFiles(image_paths), labels, groups)
    return RawData(parts)


def _part_within(folder: Path, file: Path) -> str | None:
    first, *rest = file.relative_to(folder).parts
    return part_named(first) if rest and not without_part(first) else None


def _paired_files(images: Path, masks: Path) -> dict[Path, Path]:
    """The mask of each image. Their names are the same, or the same but for a word like `mask`."""
    image_files, mask_files = _pictures_in(images, masks), _pictures_in(masks, images)

    def exact(folder: Path, file: Path) -> str:
        return tidy(str(file.relative_to(folder).with_suffix("")))

    def loose(folder: Path, file: Path) -> str:
        pieces = re.findall(r"[^\W\d_]+|\d+", exact(folder, file).casefold())
        return " ".join(piece for piece in pieces if piece not in (*_IMAGES, *_MASKS))

    def matches(key: Callable[[Path, Path], str]) -> dict[Path, list[Path]]:
        by_key = defaultdict(list)
        for mask in mask_files:
            by_key[key(masks, mask)].append(mask)
        return {image: by_key[k] for image in image_files if (k := key(images, image)) in by_key}

    found = max(matches(exact), matches(loose), key=len)
    if missing := [file.relative_to(images) for file in image_files if file not in found]:
        raise ValueError(f"{masks} has no mask for {some(missing)} of {images}")
    owners = defaultdict(list)
    for image, candidates in found.items():
        owners[only(candidates, f"{image} has several masks")].append(image)
    if spare := [file.relative_to(masks) for file in mask_files if file not in owners]:
        warn(f"{masks}: left out {some(spare)}, for which {images} has no image")
    return {only(own, f"{mask} has several images"): mask for mask, own in owners.items()}


def _pictures_in(folder: Path, other: Path) -> list[Path]:
    """The images under `folder`, except those in `other`, which may lie inside it."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    inner, outer = other.resolve(), folder.resolve()
    if inner == outer:
        raise ValueError(f"the images and the masks need a folder each, and both are in {folder}")
    skipped = folder / inner.relative_to(outer) if inner.is_relative_to(outer) else None
    files = [file for file in files_under(folder) if skipped not in file.parents]
    if not (pictures := [file for file in files if is_image(str(file))]):
        raise ValueError(f"{folder} holds no images")
    if strays := sorted(file.relative_to(folder) for file in set(files) - set(pictures)):
        warn(f"{folder}: left out {some(strays)}; only images are read")
    return pictures
