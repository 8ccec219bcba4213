"""The data sets that are known by name: where they are published, and how they are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from neonish.data import cifar, folders
from neonish.data.archives import unpacked
from neonish.data.array_files import read_idx
from neonish.data.download import Published, verify
from neonish.data.files import WrongEncoding, open_bytes, reading
from neonish.data.options import Options
from neonish.data.source import Part, RawData

DIGIT_NAMES = tuple("0123456789")
_IDX_NAMES = [
    f"{part}-{content}-ubyte"
    for part in ("train", "t10k")
    for content in ("images-idx3", "labels-idx1")
]


@dataclass(frozen=True)
class IdxSet:
    """MNIST, or a set in its format. Its files may be uncompressed, or recompressed."""

    folders: tuple[str, ...]  # ours, then those of other libraries
    url: str
    checksums: tuple[tuple[str, str], ...]  # of each of `_IDX_NAMES`: as published, and unpacked
    classes: tuple[str, ...] = DIGIT_NAMES

    def __call__(self, root: Path, options: Options) -> RawData:
        arrays = [read_idx(self._obtain(root, index)) for index in range(len(_IDX_NAMES))]
        train, test = Part(arrays[0][:, None], arrays[1]), Part(arrays[2][:, None], arrays[3])
        return RawData({"train": train, "test": test}, list(self.classes))

    def _obtain(self, root: Path, index: int) -> Path:
        name, (compressed, uncompressed) = _IDX_NAMES[index], self.checksums[index]
        for folder in (*self.folders, "."):
            for spelling in (f"{name}.gz", name, name.replace("-idx", ".idx")):
                if (path := root / folder / spelling).is_file():
                    with reading(path), open_bytes(path) as stream:
                        verify(path, stream, uncompressed)
                    return path
        return Published(f"{self.url}{name}.gz", compressed).obtain(root / self.folders[0])


MNIST = IdxSet(
    ("mnist", "MNIST/raw"),
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    (
        ("f68b3c2dcbeaaa9fbdd348bbdeb94873", "6bbc9ace898e44ae57da46a324031adb"),
        ("d53e105ee54ea40749a09fcbcd1e9432", "a25bea736e30d166cdddb491f175f624"),
        ("9fb629c4189551a2d022fa330f9573f3", "2646ac647ad5339dbf082846283269ea"),
        ("ec29112dd5afa0611ce80d1b7f02629c", "27ae3e4e09519cfbb04c329615203637"),
    ),
)
FASHION_MNIST = IdxSet(
    ("fashion-mnist", "FashionMNIST/raw"),
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    (
        ("8d4fb7e6c68d591d4c3dfef9ec88bf0d", "f4a8712d7a061bf5bd6d2ca38dc4d50a"),
        ("25c81989df183df01b3e8a0aad5dffbe", "9018921c3c673c538a1fc5bad174d6f9"),
        ("bef4ecab320f06d8554ea6380940ec79", "8181f5470baa50b63fa0f6fddb340f0a"),
        ("bb300cfdad3c16e7a12a480ee83cd310", "15d484375f8d13e6eb1aabb0c3f46965"),
    ),
    (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
)
CIFAR10_ARCHIVE = Published(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
)
CIFAR10_BATCHES = {
    "data_batch_1.bin": "aadd24acce27caa71bf4b10992e9e7b2d74c2540",
    "data_batch_2.bin": "c0ba65cce70568cd57b4e03e9ac8d2a5367c1795",
    "data_batch_3.bin": "1dd00a74ab1d17a6e7d73e185b69dbf31242f295",
    "data_batch_4.bin": "aab85764eb3584312d3c7f65fd2fd016e36a258e",
    "data_batch_5.bin": "26e2849e66a845b7f1e4614ae70f4889ae604628",
    "test_batch.bin": "67eb016db431130d61cd03c7ad570b013799c88c",
}
_GTSRB_URL = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/"
GTSRB_ARCHIVES = (
    Published(f"{_GTSRB_URL}GTSRB_Final_Training_Images.zip", "f33fd80ac59bff73c82d25ab499e03a3"),
    Published(f"{_GTSRB_URL}GTSRB_Final_Test_Images.zip", "c7e4e6327067d32654124b0fe9e82185"),
    Published(f"{_GTSRB_URL}GTSRB_Final_Test_GT.zip", "fe31e9c9270bbcd7b84b7f21a9d9d9e5"),
)
POLARITY_ARCHIVE = Published(
    "https://www.cs.cornell.edu/people/pabo/movie-review-data/rt-polaritydata.tar.gz",
    "a05befe52aafda71d458d188a1c54506a998b1308613ba76bbda2e5029409ce9",
)


def digits(root: Path, options: Options) -> RawData:
    table = np.loadtxt(Path(__file__).parent / "digits" / "digits.csv.gz", np.uint8, delimiter=",")
    part = Part(table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1])
    return RawData({"train": part}, list(DIGIT_NAMES), white=16)


def cifar10(root: Path, options: Options) -> RawData:
    homes = (root / "cifar10", root)
    places = [place for home in homes for place in (home / "cifar-10-batches-bin", home)]
    folder = next((p for p in places if all((p / n).is_file() for n in CIFAR10_BATCHES)), None)
    if folder is None:
        if not any((home / CIFAR10_ARCHIVE.name).is_file() for home in homes):
            for place in filter(cifar.record_files, places):
                raise ValueError(
                    f"{place} holds only a subset of CIFAR-10. Ask for cifar10-subset to use it; "
                    f"for the whole set put {CIFAR10_ARCHIVE.name} there, or name another folder"
                )
        folder = unpacked(CIFAR10_ARCHIVE.obtain(*homes)) / "cifar-10-batches-bin"
    for name, checksum in CIFAR10_BATCHES.items():
        with open(folder / name, "rb") as stream:
            verify(folder / name, stream, checksum)
    *train, test = (folder / name for name in CIFAR10_BATCHES)
    return cifar.read_files({"train": train, "test": [test]})


def cifar10_subset(root: Path, options: Options) -> RawData:
    source = cifar.read_folder(root / "cifar10") or cifar.read_folder(root)
    if source is None:
        raise FileNotFoundError(f"there are no CIFAR-10 records, such as train-2500.bin, in {root}")
    return source


def gtsrb(root: Path, options: Options) -> RawData:
    homes = (root / "gtsrb", root)
    for home in homes:
        if (home / "GTSRB" / "Final_Training").is_dir():
            return folders.read_gtsrb([home], options)
        if not (home / GTSRB_ARCHIVES[0].name).is_file():
            for subset in sorted(home.glob("gtsrb-subset*")):
                raise ValueError(
                    f"{home} holds only a subset of GTSRB. Give its path, {subset}, to use it; for "
                    "the whole set put the official archives there, or name another folder"
                )
    return folders.read_gtsrb([unpacked(each.obtain(*homes)) for each in GTSRB_ARCHIVES], options)


def polarity(root: Path, options: Options) -> RawData:
    def files(folder: Path) -> list[Path]:
        return [f for c in ("neg", "pos") for f in sorted(folder.glob(f"rt-polarity.{c}*"))[:1]]

    homes = (root / "polarity", root, root / "rt-polaritydata", root / "text")
    pair = next((found for found in map(files, homes) if len(found) == 2), None)
    pair = pair or files(unpacked(POLARITY_ARCHIVE.obtain(*homes)) / "rt-polaritydata")
    try:
        return folders.read_class_files(pair, options.encoding)
    except WrongEncoding:  # the original files, not a copy converted to UTF-8
        return folders.read_class_files(pair, "windows-1252")


CATALOG: dict[str, Callable[[Path, Options], RawData]] = {
    "digits": digits,
    "mnist": MNIST,
    "fashion-mnist": FASHION_MNIST,
    "cifar10": cifar10,
    "cifar10-subset": cifar10_subset,
    "gtsrb": gtsrb,
    "polarity": polarity,
}
