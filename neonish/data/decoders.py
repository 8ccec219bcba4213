"""A pool of image decoding processes, since threads would contend for the GIL.

They are fresh interpreters, not forks: a fork is unsafe once OpenMP, CUDA or MPI has started. Nor
do they import the user's script, as `multiprocessing` would. Each ends when its pipe closes.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.data import decode
from neonish.data.decode import Geometry, Picture

PIPE_BYTES = 1 << 20
_START = """
import signal
for name in "SIGINT", "SIGTERM", "SIGHUP":  # the parent handles these, and may save first
    if hasattr(signal, name):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
import runpy, sys
sys.path[:] = sys.argv[2:]
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def _enlarge(pipe: Any) -> None:
    """Enlarge the pipe's buffer, to save context switches. Only Linux can, within a quota."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)


class _Decoder:
    def __init__(self) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        self.process: Any = subprocess.Popen(
            [sys.executable, "-I", "-c", _START, decode.__file__, *filter(None, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
        )
        _enlarge(self.process.stdout)

    def fill(self, out: np.ndarray, pictures: Sequence[Picture], geometry: Geometry) -> None:
        with contextlib.suppress(BrokenPipeError):  # the short read below reports it
            pickle.dump((tuple(geometry), list(map(tuple, pictures))), self.process.stdin)
            self.process.stdin.flush()
        received = self.process.stdout.readinto(out.reshape(-1).view(np.uint8).data)
        if received < out.nbytes:
            raise self._failure(pictures[received // out[0].nbytes])

    def _failure(self, picture: Picture) -> Exception:
        status = self.process.wait()
        self._stderr.seek(0)
        last_line = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        if last_line.startswith('{"error": '):
            return ValueError(json.loads(last_line)["error"])
        return OSError(
            f"the process that decoded {picture.name} ended with status {status}. {last_line}"
        )

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for stream in (self.process.stdin, self.process.stdout, self._stderr):
            with contextlib.suppress(OSError):
                stream.close()


_idle: list[_Decoder] = []


def decode_in_subprocess(out: np.ndarray, pictures: Sequence[Picture], geometry: Geometry) -> None:
    """Have one process fill `out`, and wait for it. Many threads can call this at once."""
    try:
        decoder = _idle.pop()
    except IndexError:
        decoder = _Decoder()
    try:
        decoder.fill(out, pictures, geometry)
    except BaseException:
        decoder.stop()
        raise
    _idle.append(decoder)


@atexit.register
def stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
