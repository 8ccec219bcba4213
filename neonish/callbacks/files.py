"""Which files belong to a run, so that it may replace them.

A checkpoint or a log records the costs of training, and those identify the run that wrote it.
"""

from __future__ import annotations

import csv
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import h5py
import numpy as np

from neonish.callbacks.recording import COST_WINDOW
from neonish.formats.checkpoint import Checkpoint
from neonish.outputs import Input, Output, PathLike, claim, is_same_file, real
from neonish.training.history import Epoch, all_costs, running_mean

if TYPE_CHECKING:
    from neonish.models.model import Model


class Kind(NamedTuple):
    """How to read the costs from a kind of file, and which costs to expect after some epochs."""

    read: Callable[[Path], Any]
    expected: Callable[[Sequence[Epoch]], Any]


def _callback_file_costs(path: Path) -> Any:
    with h5py.File(path, "r", locking=False) as file:
        return file["cost/train"][: int(file["time_markers"].attrs["minibatches_complete"])]


def _csv_costs(path: Path) -> Any:
    with open(path, encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file)
        if list(rows.fieldnames or ())[:4] != list(Epoch(0).figures())[:4]:
            raise ValueError(f"{path} is not a log")
        return [float(row["cost"]) for row in rows]


CHECKPOINT = Kind(lambda path: all_costs(Checkpoint.read(path).journal().epochs), all_costs)
CALLBACK_FILE = Kind(_callback_file_costs, lambda done: running_mean(all_costs(done), COST_WINDOW))
CSV_LOG = Kind(_csv_costs, lambda done: [epoch.cost for epoch in done if epoch.is_complete])
#: TensorBoard's files are only appended to, so any run that has begun may continue in their folder.
EVENTS = Kind(lambda path: [0], lambda done: [0] * any(epoch.costs for epoch in done))

#: The model that has last claimed each file in this process, or has been loaded from it.
_owners: WeakValueDictionary[tuple[Path, Kind], Model] = WeakValueDictionary()
#: The files that a notebook or a prompt has made. A cell that is run again may replace them.
_made_interactively: set[tuple[Path, Kind]] = set()


class RunFile(NamedTuple):
    """A file that a callback is going to write."""

    role: str
    path: Path
    kind: Kind
    overwrite: bool = False


def recorded_costs(file: RunFile) -> np.ndarray | None:
    """The costs in a file, or None if it is missing or of another kind."""
    try:
        return np.array(file.kind.read(file.path), float) if file.path.is_file() else None
    except (OSError, ValueError, TypeError, LookupError, csv.Error):
        return None


def is_earlier_state(costs: np.ndarray | None, kind: Kind, epochs: Sequence[Epoch]) -> bool:
    """True if `costs` are those of the run of `epochs`, up to now or to an earlier step."""
    own = kind.expected(epochs)
    return costs is not None and 0 < len(costs) <= len(own) and _begin_alike(costs, own)


def adopt(path: PathLike, model: Model) -> None:
    """Let `model` overwrite a checkpoint that it has written or resumed from."""
    _owners[real(path), CHECKPOINT] = model


def claim_run_files(
    files: Sequence[RunFile], model: Model, epochs: Sequence[Epoch], inputs: Iterable[Input]
) -> tuple[ExitStack, set[Path]]:
    """`claim` the files, allowing this run's own to be replaced. Return the locks and those.

    A run's own files hold an earlier state of its `epochs`. If it resumes from one of these
    checkpoints, every file that began as it did is its own, since a kill can leave a log ahead of
    the checkpoint.
    """
    found = {file: costs for file in files if (costs := recorded_costs(file)) is not None}
    own = {file for file, costs in found.items() if is_earlier_state(costs, file.kind, epochs)}
    if any(file.kind is CHECKPOINT and len(found[file]) == len(all_costs(epochs)) for file in own):
        own = {
            file
            for file, costs in found.items()
            if len(costs) and _begin_alike(costs, file.kind.expected(epochs[:1]))
        }
    keys = {file: (real(file.path), file.kind) for file in files}
    free = {f for f in files if f.overwrite or f in own or _owners.get(keys[f]) is model}
    free |= {file for file in found if keys[file] in _made_interactively}
    locks = claim([Output(f.role, f.path, f in free, f in found) for f in files], inputs)
    _owners.update(dict.fromkeys(keys.values(), model))
    if hasattr(sys, "ps1"):  # which IPython sets too
        _made_interactively.update(keys[file] for file in files if not file.path.exists())
    return locks, {file.path for file in own}


def unless_saved_over(source: PathLike | None, files: Iterable[RunFile]) -> PathLike | None:
    """`source`, to be protected as an input, or None if it is one of the run's checkpoints."""
    checkpoints = (file.path for file in files if file.kind is CHECKPOINT)
    return None if source and any(is_same_file(source, path) for path in checkpoints) else source


def _begin_alike(one: Any, other: Any) -> bool:
    shared = min(len(one), len(other))  # the tolerance is for a callback file's float32
    return np.allclose(one[:shared], other[:shared], rtol=1e-6, atol=1e-12, equal_nan=True)
