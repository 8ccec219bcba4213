"""Check, before a command or callback starts, that it may write its output files."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from neonish.data.files import files_under
from neonish.workers import world

PathLike = str | os.PathLike[str]
#: What messages call a file or folder that is read, and its path if there is one.
Input = tuple[str, PathLike | None]


class Output(NamedTuple):
    """A file that is going to be written."""

    role: str  # what messages call it
    path: PathLike
    may_replace: bool = False
    #: Whether the existing file is known to be an earlier output, and so not data, even in a data
    #: folder.
    is_known: bool = False
    remedy: str = "choose another name"


def require_distinct(outputs: Sequence[Output], inputs: Iterable[Input]) -> None:
    """Refuse to write over an input, or to write two outputs into one file."""
    inputs = [(role, path) for role, path in inputs if path]
    named: dict[Path, Output] = {}
    existing: dict[tuple[int, int], tuple[Output, str]] = {}
    for output in outputs:
        refusal, target = (
            f"{output.role} would overwrite {output.path}, which is",
            real(output.path),
        )
        if (first := named.setdefault(target, output)) is not output:
            raise ValueError(f"{refusal} also {first.role}")
        if written := _status(target):
            existing[written.st_dev, written.st_ino] = output, refusal
    for role, path in inputs if existing else ():  # perhaps a million, so one system call for each
        if (read := _status(path)) is None:
            continue
        if same := existing.get((read.st_dev, read.st_ino)):
            raise ValueError(f"{same[1]} also {role}")
        for output, refusal in existing.values() if stat.S_ISDIR(read.st_mode) else ():
            if not output.is_known and _holds(real(path), real(output.path)):
                raise ValueError(f"{refusal} in the folder of {role}")


def claim(outputs: Sequence[Output], inputs: Iterable[Input] = ()) -> ExitStack:
    """`require_distinct`, and refuse what cannot be written or may not be replaced.

    Until the result is closed, other processes cannot claim these files.
    """
    require_distinct(outputs, inputs)
    named = {real(output.path): output for output in outputs}
    for target in named:
        target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as locks:
        for target, output in named.items():
            if target.exists() and not target.is_file():
                raise IsADirectoryError(
                    f"cannot write {output.path}: it is a folder or a device, not a file"
                )
            locks.enter_context(_locked(target, output.path))
            if target.exists() and target.stat().st_size and not output.may_replace:
                raise FileExistsError(
                    f"{output.role} would overwrite {output.path}, which this run did not write: "
                    f"{output.remedy}, or give --overwrite (in Python, overwrite=True)"
                )
        return locks.pop_all()


def claim_together(claim_files: Callable[[], ExitStack]) -> ExitStack:
    """Call on all workers. Rank 0 makes the claim, and its error is raised on every rank."""
    locks, refusal = ExitStack(), None
    try:
        locks = locks if world().rank else claim_files()
    except (OSError, ValueError) as error:
        refusal = error
    if refusal := world().broadcast(refusal, purpose="claiming the output files"):
        raise refusal
    return locks


def real(path: PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def is_same_file(one: PathLike, other: PathLike) -> bool:
    """True if both exist and are the same file, under any names and links."""
    try:
        return real(one).samefile(real(other))
    except OSError:
        return False


def _status(path: Any) -> os.stat_result | None:
    try:
        return os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return None


def _holds(folder: Path, file: Path) -> bool:
    """True if `file` is in `folder`, also through a link."""
    return file.is_file() and any(e.exists() and e.samefile(file) for e in files_under(folder))


@contextmanager
def _locked(target: Path, name: PathLike) -> Iterator[None]:
    """Hold an advisory lock on a file beside the target. It ends with the process at the latest."""
    lock = target.with_name(f".{target.name[-60:]}.lock")
    try:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(name)) from None
    try:
        try:
            if sys.platform != "win32":
                os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError as error:  # other errors mean that the file system has no locks
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise FileExistsError(f"another process is writing {name}") from None
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
    finally:
        os.close(descriptor)
