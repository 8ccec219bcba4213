"""The process of one contender: `python -m benchmarks.worker MODULE:FUNCTION JSON-ARGUMENTS`.

The function sets itself up, and then loops: `for steps in turns: take that many steps`. Between
turns the process sleeps on its standard input, and leaves the cores to the others.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path


def memory_mb() -> dict[str, float]:
    """What is resident now, and the most that ever was."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    keys = {"resident_mb": "VmRSS", "peak_mb": "VmHWM"}
    return {name: int(fields[key].split()[0]) * 1024 / 1e6 for name, key in keys.items()}


class Turns:
    """Yields each turn's number of steps, and reports how long the caller took to come back."""

    def __init__(self) -> None:
        self.notes: dict[str, object] = {"imported_mb": memory_mb()["resident_mb"]}
        self._reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever a library prints must not pass for a report
        self._started = time.perf_counter()

    def __iter__(self) -> Iterator[int]:
        while True:
            report = {"seconds": time.perf_counter() - self._started, **memory_mb(), **self.notes}
            print(json.dumps(report), file=self._reports, flush=True)
            if not (line := sys.stdin.readline()):
                sys.exit()
            self._started = time.perf_counter()
            yield int(line)


if __name__ == "__main__":
    module, function = sys.argv[1].split(":")
    task = getattr(importlib.import_module(module), function)
    task(Turns(), **json.loads(sys.argv[2]))
