"""Look up data in an HDF5 file, without following links to other files."""

from __future__ import annotations

from typing import Any

import h5py

_MAX_SOFT_LINKS = 16  # in one path, as in the HDF5 library


class NotInFile(ValueError):
    """The message is a predicate, such as "is missing", to follow the name that was looked up."""


def find_within(file: h5py.File, name: str) -> Any:
    """The group or dataset `name`. Soft links are resolved here: HDF5 would follow them outside."""
    item, steps, links = file, name.split("/"), 0
    while steps:
        if (step := steps.pop(0)) in ("", "."):
            continue
        link = item.get(step, getlink=True) if isinstance(item, h5py.Group) else None
        if isinstance(link, h5py.HardLink):
            item = item[step]
        elif isinstance(link, h5py.SoftLink):
            if (links := links + 1) > _MAX_SOFT_LINKS:
                raise NotInFile("is a link that leads in a circle")
            item = file if link.path.startswith("/") else item
            steps[:0] = link.path.split("/")
        else:
            raise NotInFile(
                "is a link to another file, which is not followed" if link else "is missing"
            )
    if isinstance(item, h5py.Dataset) and (item.is_virtual or item.external):
        raise NotInFile("keeps its data in other files, which are not followed")
    return item
