"""The base of neon's data sets."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from neonish.aliases import neon_names
from neonish.backends.base import Backend
from neonish.core.context import current_backend
from neonish.data.archives import unpacked
from neonish.data.download import Published
from neonish.data.iterator import DataIterator

__all__ = ["Dataset"]


class Dataset:
    """A file `filename` of `size` bytes, which is fetched from `url` into `path` if it is absent.

    Subclasses write `load_data`, and `gen_iterators` with the keys "train", "valid" or "test".

    Args:
        subset_pct: the share of the training data to use, in percent.
    """

    def __init__(
        self,
        filename: str,
        url: str,
        size: int | None,
        path: str | os.PathLike[str] = ".",
        subset_pct: float = 100,
    ) -> None:
        if not 0 < subset_pct <= 100:
            raise ValueError(f"subset_pct must be above 0 and at most 100, not {subset_pct}")
        self.filename, self.url, self.size = filename, url, size
        self.path, self.subset_pct = os.path.expanduser(path), subset_pct

    @property
    def be(self) -> Backend:
        return current_backend()

    def load_data(self) -> Any:
        """Fetch and read the data, in whatever form `gen_iterators` needs."""
        raise NotImplementedError(f"{type(self).__name__} must define load_data()")

    def gen_iterators(self) -> dict[str, DataIterator]:
        """A new iterator for each part, by name."""
        raise NotImplementedError(f"{type(self).__name__} must define gen_iterators()")

    @cached_property
    def data_dict(self) -> dict[str, DataIterator]:
        return self.gen_iterators()

    def get_iterator(self, setname: str) -> DataIterator:
        """The iterator of a part. All are made at the first call, and kept."""
        if setname not in self.data_dict:
            parts = ", ".join(self.data_dict)
            raise ValueError(f"{type(self).__name__} has no part {setname!r}, only {parts}")
        return self.data_dict[setname]

    @property
    def train_iter(self) -> DataIterator:
        """The iterator of the part "train"."""
        return self.get_iterator("train")

    @property
    def valid_iter(self) -> DataIterator:
        """The iterator of the part "valid"."""
        return self.get_iterator("valid")

    @property
    def test_iter(self) -> DataIterator:
        """The iterator of the part "test"."""
        return self.get_iterator("test")

    def load_zip(self, filename: str, size: int | None) -> str:
        """The path of a file, fetched if need be; for a .zip, of the folder with its contents."""
        path = Path(self.path, filename)
        if not path.exists():
            self.fetch_dataset(self.url, filename, path, size)
        return str(unpacked(path) if path.suffix == ".zip" else path)

    @staticmethod
    def fetch_dataset(
        url: str, sourcefile: str, destfile: str | os.PathLike[str], totalsz: int | None
    ) -> None:
        """Download `sourcefile` from under `url`. It must have `totalsz` bytes."""
        Published(f"{url.rstrip('/')}/{sourcefile}", size_bytes=totalsz).download(Path(destfile))

    def _subset(self, samples: Any) -> Any:
        return samples[: max(round(len(samples) * self.subset_pct / 100), 1)]


__getattr__ = neon_names(__name__)
