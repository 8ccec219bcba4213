"""The data pipeline, on images that are made up here.

training  `cifar-cnn` fed from a record file with augmentation, beside arrays in memory
loader    ImageRecordIter alone, beside PyTorch's DataLoader on the same JPEGs
memory    the peak of a pass over a record file, and over one ten times as large
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import harness
from benchmarks.harness import MALLOC, OURS, Contender, Process
from neonish.data import pack

CLASSES = 10
#: The number of JPEGs, their (width, height), and the sizes that they are brought to.
PHOTO_SETS = {
    "photos": (320, (500, 375), {"resize": 256, "image_size": 224}),
    "thumbnails": (1920, (80, 60), {"resize": 56, "image_size": 48}),
}


def write_jpegs(folder: Path, count: int, size: tuple[int, int]) -> Path:
    """Smooth noise, which compresses about as photographs do."""
    rng = np.random.RandomState(0)
    for number in range(count):
        coarse = rng.randint(256, size=(size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
        path = folder / str(number % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR).save(path, quality=85)
    return folder


def write_records(path: Path, count: int, side: int) -> str:
    x = np.random.RandomState(0).randint(256, size=(count, 3, side, side), dtype=np.uint8)
    np.savez(path.with_suffix(".npz"), x=x, y=np.arange(count) % CLASSES)
    pack(path.with_suffix(".npz"), path)
    return str(path)


def training(scratch: Path, args: argparse.Namespace) -> dict:
    path = write_records(scratch / "cifar.h5", 6400, 32)
    contenders = {
        OURS: Contender("loaders:train", {"path": path, "augment": "pad=4,flip"}),
        f"{OURS} in memory": Contender("loaders:train", {"path": path}),
    }
    timed = harness.race(contenders, args)
    share = harness.versus(timed)[1]
    harness.print_header(args, "cifar-cnn", "records ms", "in memory ms", "share of speed")
    harness.print_row("a step", *(one["ms"] for one in timed.values()), share)
    return {"share": share, "contenders": timed}


def loader(scratch: Path, args: argparse.Namespace) -> dict:
    harness.print_header(args, "images/s", "neonish", "DataLoader", "its workers", "speed-up")
    results = {}
    for name, (count, size, sizes) in PHOTO_SETS.items():
        folder, path = write_jpegs(scratch / name, count, size), scratch / f"{name}.h5"
        pack(folder, path)
        ours = {"path": str(path), "augment": "flip", **sizes}
        contenders = {OURS: Contender("loaders:read", ours)}
        for workers in (0, args.threads):
            given = {"folder": str(folder), "workers": workers, **sizes}
            contenders[str(workers)] = Contender("loaders:data_loader", given, MALLOC)
        timed = harness.race(contenders, args)
        best, speedup = harness.versus(timed)
        harness.print_row(
            name, *(1e3 * count / timed[n]["ms"] for n in (OURS, best)), best, speedup
        )
        results[name] = {"speedup": speedup, "contenders": timed}
    return results


def memory(scratch: Path, args: argparse.Namespace) -> dict:
    harness.print_header(args, "images", "file MB", "peak MB")
    peaks = {}
    for count in (4_000, 40_000):
        path = write_records(scratch / f"{count}.h5", count, 64)
        contender = Contender("loaders:read", {"path": path, "augment": "pad=4,flip"})
        with Process(contender, args) as process:
            process.wait()
            process.turn(1)
        peaks[count] = process.report["peak_mb"]
        harness.print_row(count, Path(path).stat().st_size / 1e6, peaks[count])
    return peaks


def main() -> None:
    parts = {part.__name__: part for part in (training, loader, memory)}
    parser = harness.make_parser(__doc__, seconds=4)
    harness.add_choices(parser, "--parts", list(parts))
    args, results = parser.parse_args(), {}
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = parts[name](Path(scratch), args)
        print()
    harness.save(args, **results)


if __name__ == "__main__":
    main()
