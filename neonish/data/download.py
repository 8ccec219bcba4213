"""Find or download a published file. A download is renamed into place only once it is verified."""

from __future__ import annotations

import hashlib
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from neonish.backends.codegen.cache import user_cache
from neonish.files.atomic import replacing
from neonish.log import logger

TIMEOUT_S = 30
RETRY_WAITS_S = (1, 2, 4)  # after failures in a row that brought no new bytes
MAX_DOWNLOAD_BYTES = 4 << 30
_PIECE_BYTES = 1 << 16
_TRANSIENT_STATUSES = (408, 416, 429, 500, 502, 503, 504)
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256"}  # by the length of a digest


def data_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """`given`, or else `$NEONISH_DATA`, or else `data` in the user's cache."""
    return Path(given or os.environ.get("NEONISH_DATA") or user_cache() / "data").expanduser()


def verify(where: object, stream: IO[bytes], expected: str) -> None:
    """Refuse contents that do not have the published checksum."""
    algorithm = _ALGORITHMS[len(expected)]
    digest = hashlib.new(algorithm, usedforsecurity=False)
    while piece := stream.read(_PIECE_BYTES):
        digest.update(piece)
    if digest.hexdigest() != expected:
        raise ValueError(
            f"{where} is not the published file: its {algorithm} is {digest.hexdigest()}, not "
            f"{expected}. It is damaged, or belongs to another data set"
        )


@dataclass(frozen=True)
class Published:
    """A file on the web, with its MD5, SHA-1 or SHA-256, or if none is known its size."""

    url: str
    checksum: str | None = None
    size_bytes: int | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def obtain(self, *folders: Path) -> Path:
        """The verified file from the first folder that has it, or else downloaded to the first."""
        for path in (folder / self.name for folder in folders):
            if path.is_file():
                self._verify(path, path)
                return path
        return self.download(folders[0] / self.name)

    def download(self, target: Path) -> Path:
        logger.display(f"Downloading {self.url} to {target.parent}")
        # Only a checksum can show that an earlier run's bytes belong to the same file.
        kept = target.with_name(f".{target.name}.{self.checksum}.part") if self.checksum else None
        with replacing(target) as draft:
            if kept:
                with suppress(FileNotFoundError):
                    kept.replace(draft)  # so that no two processes append to it
            try:
                with open(draft, "ab") as file:
                    _Transfer(self.url, file).run()
            except BaseException as error:
                if kept and draft.stat().st_size:
                    draft.replace(kept)
                if not isinstance(error, OSError):
                    raise
                raise OSError(
                    f"{target} is missing, and {self.url} could not be downloaded ({error}); try "
                    "again, or fetch the file and put it there"
                ) from error
            self._verify(f"what came from {self.url}", draft)
        return target

    def _verify(self, where: object, path: Path) -> None:
        if self.size_bytes and (size := path.stat().st_size) != self.size_bytes:
            raise ValueError(f"{where} has {size:,} bytes, not the published {self.size_bytes:,}")
        if self.checksum:
            with open(path, "rb") as stream:
                verify(where, stream, self.checksum)


class _Transfer:
    """A resumable download that appends to a file. pooch writes to it as to a file object."""

    def __init__(self, url: str, file: IO[bytes]) -> None:
        self._url, self._file = url, file
        self._total: int | None = None
        self._etag: str | None = None
        self._retry_after_s = 0

    def run(self) -> None:
        import pooch  # here, since few runs download anything
        import requests

        failures, most = 0, self._file.tell()
        with tqdm(unit="B", unit_scale=True, leave=False, disable=None) as self._bar:
            while True:
                headers = {"Accept-Encoding": "identity"}
                if start := self._file.tell():
                    headers["Range"] = f"bytes={start}-"
                    headers |= {"If-Range": self._etag} if self._etag else {}
                settings = {"headers": headers, "hooks": {"response": self._begin}}
                get = pooch.HTTPDownloader(chunk_size=_PIECE_BYTES, timeout=TIMEOUT_S, **settings)
                try:
                    get(self._url, self, None)
                    if self._total in (None, size := self._file.tell()):
                        return
                    raise requests.ConnectionError(f"it ended at {size:,} of {self._total:,} bytes")
                except requests.RequestException as error:
                    if self._file.tell() > most:
                        failures, most = 0, self._file.tell()
                    if isinstance(error, ValueError) or failures == len(RETRY_WAITS_S):
                        raise  # a ValueError is a malformed URL
                time.sleep(max(RETRY_WAITS_S[failures], min(self._retry_after_s, TIMEOUT_S)))
                failures += 1

    def _begin(self, reply: Any, **_: Any) -> None:
        """Look at the headers of a reply, before its body is written."""
        if reply.is_redirect:
            return
        if not reply.ok and reply.status_code not in _TRANSIENT_STATUSES:
            raise OSError(f"{reply.status_code} {reply.reason}")
        self._retry_after_s = _number(reply.headers.get("Retry-After")) or 0
        if reply.status_code in (200, 416):  # the server starts again, or has less than we do
            self._file.seek(0)
            self._file.truncate()
        if not reply.ok:
            return
        self._total = _number(reply.headers.get("Content-Length"))
        if reply.status_code == 206:
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", ""))
            if not span or int(span[1]) != self._file.tell():
                raise OSError("the server sent another part than was asked for")
            self._total = int(span[2])
        self._check_size(self._total or 0)
        self._etag = reply.headers.get("ETag")
        # Some servers send a .gz file with Content-Encoding. The checksum is of the .gz itself.
        reply.raw.headers.pop("Content-Encoding", None)
        self._bar.reset(self._total)
        self._bar.update(self._file.tell())

    def write(self, piece: bytes) -> None:
        self._check_size(self._file.tell() + len(piece))
        self._bar.update(self._file.write(piece))

    def flush(self) -> None:
        self._file.flush()

    def _check_size(self, size: int) -> None:
        if size > MAX_DOWNLOAD_BYTES:
            self._file.truncate(0)
            raise OSError(f"it is larger than {MAX_DOWNLOAD_BYTES:,} bytes")


def _number(header: str | None) -> int | None:
    return int(header) if header and header.isdecimal() else None
