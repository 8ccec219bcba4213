"""Small data sets for the tests, and ways to look at what an iterator gives."""

import io
import struct
import tarfile
import tracemalloc
from contextlib import contextmanager

import numpy as np
from PIL import Image

from neonish.core import tree

#: For `load`: all samples, with their own values.
PLAIN = {"validation": 0, "standardize": "none"}


@contextmanager
def allocating_under(most_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def pixels(seed, height=8, width=8):
    return np.random.RandomState(seed).randint(256, size=(height, width, 3)).astype(np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def photos(folder, count=6, classes=("cat", "dog")):
    """Image k, counting through the classes, is `pixels(k)`."""
    for label, name in enumerate(classes):
        for index in range(count):
            save(folder / name / f"{index:03}.png", pixels(label * count + index))
    return folder


def idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def everything(iterator, epoch=None, start=0):
    """A pass as one batch."""
    batches = [tree.flatten(tuple(batch)) for batch in iterator.batches(epoch, start)]
    columns = zip(*(arrays for arrays, _ in batches), strict=True)
    return tree.unflatten(batches[0][1], map(np.concatenate, columns))


def as_bytes(x):
    """Images that were loaded with standardize="none", as (N, H, W, C) bytes again."""
    return np.round(x * 255).astype(np.uint8).transpose(0, 2, 3, 1)


def write_signs(folder):
    """GTSRB's layout: two classes, each of 4 tracks of 3 frames, all with the box 1, 2, 7, 6."""
    header = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId\r\n"
    for label in range(2):
        home, rows = folder / f"GTSRB/Final_Training/Images/{label:05}", ""
        for track, frame in np.ndindex(4, 3):
            image = pixels(frame)
            image[2, 1] = label, track, 0
            rows += (
                f"{save(home / f'{track:05}_{frame:05}.ppm', image).name};8;8;1;2;7;6;{label}\r\n"
            )
        (home / f"GT-{label:05}.csv").write_text(header + rows)
    save(folder / "GTSRB/Final_Test/Images/00000.ppm", pixels(9))
    (folder / "GT-final_test.csv").write_text(f"{header}00000.ppm;8;8;1;2;7;6;1\r\n")
    return folder


def tar_of(files):
    """A .tar.gz of the bytes under each name. A string in their place makes a link."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()
