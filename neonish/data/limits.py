"""The sizes beyond which a file is refused before it is read. Pixels are limited in `decode`."""

from __future__ import annotations

import math
from collections.abc import Sequence

MAX_ARRAY_BYTES = 8 << 30  # of an array that is read whole
MAX_SAMPLE_BYTES = 64 << 20  # of one sample of an array
MAX_SAMPLES = 100_000_000
MAX_CLASSES = 100_000
MAX_TEXT_BYTES = 256 << 20  # of a table or text file, after decompression
MAX_IMAGE_SIDE = 4096  # of the images that a model is given
MAX_UNPACKED_BYTES = 64 << 30
MAX_ARCHIVE_MEMBERS = 5_000_000

#: Not a limit: decoded images and HDF5 arrays up to this size are kept in memory, not streamed.
CACHED_BYTES = 256 << 20


def check_declared(where: object, shape: Sequence[int], itemsize: int, whole: bool = True) -> None:
    """Refuse an array by its header. One that is streamed, not read `whole`, may be larger."""
    sample_bytes = math.prod(shape[1:]) * itemsize
    samples = shape[0] if shape else 1
    for amount, limit, what in (
        (samples, MAX_SAMPLES, "samples"),
        (sample_bytes, MAX_SAMPLE_BYTES, "bytes in a sample"),
        (samples * sample_bytes * whole, MAX_ARRAY_BYTES, "bytes"),
    ):
        if amount > limit:
            raise ValueError(
                f"{where} declares the shape {tuple(shape)}: {amount:,} {what}, and the limit is "
                f"{limit:,}"
            )
