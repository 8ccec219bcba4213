"""Reading data files: compression, text encodings, and the hidden files that systems add."""

from __future__ import annotations

import io
import lzma
import os
import re
import tarfile
import tokenize
import unicodedata
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO

import webencodings

from neonish.core.context import holding
from neonish.data import limits
from neonish.files import compressed
from neonish.files.compressed import COMPRESSIONS
from neonish.terminal import printable

_CLUTTER = re.compile(
    r"(\.|~\$).*|__macosx|__pycache__|thumbs\.db|desktop\.ini|\$recycle\.bin|@eadir|icon\r",
    re.IGNORECASE | re.DOTALL,
)
_ENCODING_HINT = (
    "name the file's encoding with --encoding, such as windows-1252, windows-1251, shift_jis, gbk "
    "or utf-16"
)
_DAMAGE = (
    *(EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError),
    *(UnicodeError, NotImplementedError, tokenize.TokenError),
)


class DataWarning(UserWarning):
    """Something in the data was left out or read in a way that its owner should know about."""


class WrongEncoding(ValueError):
    """A file is not text in the encoding that it was read with."""


def warn(message: str) -> None:
    warnings.warn(printable(message), DataWarning, stacklevel=2)


def some(items: Sequence[object], most: int = 3) -> str:
    """The first few items, for a message."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


_noted: ContextVar[list[str] | None] = ContextVar("files_read", default=None)


def files_read() -> AbstractContextManager[list[str]]:
    """Collect the absolute paths of the data files that are read in a block."""
    return holding(_noted, [])


def note_read(*paths: str | os.PathLike[str]) -> None:
    """Tell `files_read` of files that are not opened by `open_bytes`, or only later."""
    if (noted := _noted.get()) is not None:
        noted += map(os.path.abspath, paths)


@contextmanager
def reading(path: object, *others: type[Exception]) -> Iterator[None]:
    """Turn what the libraries raise for a damaged file into an error that names it."""
    damage: tuple[type[Exception], ...] = (OSError, *_DAMAGE, *others)
    try:
        yield
    except damage as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise ValueError(f"{path} is damaged, or not what its name says: {error}") from error


def plain_name(path: Path) -> Path:
    """The file's name in lower case, without a suffix of compression."""
    name = Path(path.name.lower())
    return Path(name.stem) if name.suffix in COMPRESSIONS else name


def without_packed_twins(files: Sequence[Path]) -> list[Path]:
    """Leave out `a.gz` beside `a`, as `gunzip -k` and torchvision leave them."""
    present = set(files)
    twins = [f for f in files if f.suffix.lower() in COMPRESSIONS and f.with_suffix("") in present]
    if twins:
        names = some([twin.name for twin in twins])
        warn(f"{twins[0].parent}: left out {names}, since the unpacked form is there too")
    return [file for file in files if file not in twins]


def open_bytes(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Open a file, decompressing it if need be, and record its path for `files_read`."""
    note_read(path)
    return compressed.open_bytes(path)


def read_up_to(stream: IO[bytes], count: int) -> bytearray:
    """Read up to `count` bytes in pieces, so that a false `count` allocates no memory."""
    content = bytearray()
    while piece := stream.read(min(count - len(content), 1 << 24)):
        content += piece
    return content


def read_bytes(path: Path, limit: int) -> bytearray:
    """The contents, decompressed."""
    if path.stat().st_size <= limit:
        with reading(path), open_bytes(path) as stream:
            content = read_up_to(stream, limit + 1)
        if len(content) <= limit:
            return content
    raise ValueError(f"{path} is larger than the limit of {limit:,} bytes for such a file")


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode_text(bytes(read_bytes(path, limits.MAX_TEXT_BYTES)), path, encoding)


def decode_text(content: bytes, path: object, encoding: str | None = None) -> str:
    """Decoded as its byte order mark says, or else `encoding` or UTF-8. Lines end in `\\n`."""
    try:
        text, _ = webencodings.decode(content, encoding or "utf-8", errors="strict")
    except LookupError:
        raise WrongEncoding(f"there is no encoding {encoding!r}; {_ENCODING_HINT}") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        problem = f"{path}, line {line}: this is not {encoding or 'UTF-8'} text"
        raise WrongEncoding(f"{problem}; {_ENCODING_HINT}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise WrongEncoding(f"{path}, line {line}: a NUL character is not text; {_ENCODING_HINT}")
    return io.StringIO(text.removesuffix("\x1a"), newline=None).read()  # DOS's end of file


def tidy(text: str) -> str:
    """Normalise to NFC, since macOS decomposes accents, and drop invisible and outer spaces."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "")
        text = text.replace("\xa0", " ").replace("\u202f", " ")
    return text.strip()


def warn_of_lookalikes(where: object, names: Iterable[str], what: str) -> None:
    """Warn of names such as `Red`, `red` and `red.`, which may be typos for each other."""
    by_spelling = defaultdict(list)
    for name in sorted(names):
        if len(name) > 1:  # `a` and `A` are two letters
            by_spelling[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    if alike := [repr(name) for same in by_spelling.values() if same[1:] for name in same]:
        warn(f"{where}: {some(alike, 4)} look alike, but are separate {what}")


def entries(folder: Path) -> list[Path]:
    """A folder's entries without hidden and system files, in a platform-independent order."""
    names = [n for n in os.listdir(folder) if not _CLUTTER.fullmatch(n)]
    return [folder / name for name in sorted(names, key=tidy)]


def files_under(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """All files at any depth. Symbolic links are followed, except those that form a cycle."""
    if (real := folder.resolve()) not in _above:
        for entry in entries(folder):
            if entry.is_dir():
                yield from files_under(entry, _above | {real})
            else:
                yield entry
