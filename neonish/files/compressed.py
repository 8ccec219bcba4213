"""Files that may be compressed."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

#: For each suffix, how such a file begins and what opens it.
COMPRESSIONS: dict[str, tuple[bytes, Any]] = {
    ".gz": (rb"\x1f\x8b", gzip.open),
    ".xz": (rb"\xfd7zXZ\x00", lzma.open),
    ".bz2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
}


@contextmanager
def open_bytes(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Decompressed if its first bytes say so: a browser may unpack a file and keep its name."""
    with open(os.path.expanduser(path), "rb") as file:
        openers = (
            opener for start, opener in COMPRESSIONS.values() if re.match(start, file.peek())
        )
        with next(openers, nullcontext)(file) as stream:
            yield stream
