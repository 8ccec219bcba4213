"""A repository's weights, which go from their files into a model's tensors a few rows at a time."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import PurePosixPath

import numpy as np

from neonish.files.safetensors import LazyArray, open_safetensors
from neonish.layers.initial_values import write_blocks
from neonish.models.hub.families import Family
from neonish.models.hub.naming import Entry, spellings
from neonish.models.hub.repository import MissingFile, Repository, Unreachable, read_json
from neonish.models.state import listed

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class StoredWeights:
    """The arrays of model.safetensors, or of the shards that its index lists."""

    def __init__(self, repository: Repository, family: Family) -> None:
        self.name, self.family = repository.name, family
        self.arrays: dict[str, LazyArray] = {}
        for file in _files(repository):
            found = open_safetensors(repository.file(file))
            if twice := sorted(found.keys() & self.arrays.keys()):
                raise ValueError(f"{self.name} has {twice[0]} in two of its shards")
            self.arrays |= found

    def find(self, name: str) -> str | None:
        """What the files call the array that transformers writes as `name`."""
        return next((one for one in spellings(self.family, name) if one in self.arrays), None)

    def are_equal(self, first: str, second: str) -> bool:
        a, b = self.arrays[first], self.arrays[second]
        is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
        return is_alike and all(map(np.array_equal, a.blocks(), b.blocks()))

    def fill(self, entries: list[Entry], discarded: Collection[str] = ()) -> None:
        """Write each entry's tensors. Any other array is an error, unless unused or `discarded`."""
        names = [self.find(entry.name) for entry in entries]
        pairs = [(e, self.arrays[name]) for e, name in zip(entries, names, strict=True) if name]
        spare = "|".join([self.family.unused, *(rf"{re.escape(one)}\..*" for one in discarded)])
        problems = {
            "other shapes": [
                f"{entry.name}: the config implies {entry.shape}, the file has {array.shape}"
                for entry, array in pairs
                if entry.shape != array.shape
            ],
            "not floats": [
                f"{entry.name}: {array.dtype}" for entry, array in pairs if not array.is_float
            ],
            "missing": [f"{e.name} {e.shape}" for e in entries if not self.find(e.name)],
            "unexpected": [
                f"{name} {self.arrays[name].shape}"
                for name in sorted(self.arrays.keys() - set(names))
                if not re.fullmatch(rf"({self.family.base}\.)?({spare})", name)
            ],
        }
        if any(problems.values()):
            report = "".join(listed(title, lines) for title, lines in problems.items() if lines)
            raise ValueError(f"the weights of {self.name} do not fit its config.json{report}")
        for entry, array in pairs:
            first = 0
            for tensor in entry.tensors:
                part = range(first, first := first + len(tensor))
                if entry.transposed:
                    write_blocks(tensor, (block.T for block in array.blocks(part, axis=1)))
                else:
                    write_blocks(tensor, array.blocks(part if len(entry.tensors) > 1 else None))
                tensor.buffer.version += 1


def _files(repository: Repository) -> list[str]:
    try:
        repository.file(WEIGHTS)
    except (MissingFile, Unreachable) as error:
        try:
            index = repository.file(INDEX)
        except Unreachable as unreachable:
            raise error if isinstance(error, Unreachable) else unreachable from None
        except MissingFile:
            if isinstance(error, Unreachable):
                raise error from None
            raise MissingFile(
                f"{error}, nor an index of its shards. A pytorch_model.bin is a pickle, which can "
                "hold code, so it is not read; transformers' save_pretrained converts one"
            ) from None
    else:
        return [WEIGHTS]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f"{index} has no weight_map")
    for file in shards.values():
        if not isinstance(file, str) or PurePosixPath(file).name != file:
            raise ValueError(f"{index} lists {file!r}, which is not the name of a file beside it")
    return sorted(set(shards.values()))
