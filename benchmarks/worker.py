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


class AwakeClock:
    """`time.perf_counter`, but standing still between turns.

    The audit takes a share of the time that has passed, and must not count the other contenders'.
    """

    def __init__(self) -> None:
        self._now, self._asleep = time.perf_counter, 0.0

    def __call__(self) -> float:
        return self._now() - self._asleep

    def read_line(self) -> str:
        start = self._now()
        line = sys.stdin.readline()
        self._asleep += self._now() - start
        return line


class Turns:
    """Yields each turn's number of steps, and reports how long the caller took to come back."""

    def __init__(self, clock: AwakeClock) -> None:
        self.notes: dict[str, object] = {"imported_mb": memory_mb()["resident_mb"]}
        self._reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever a library prints must not pass for a report
        self._clock, self._started = clock, clock()

    def __iter__(self) -> Iterator[int]:
        while True:
            report = {"seconds": self._clock() - self._started, **memory_mb(), **self.notes}
            print(json.dumps(report), file=self._reports, flush=True)
            if not (line := self._clock.read_line()):
                sys.exit()
            self._started = self._clock()
            yield int(line)


if __name__ == "__main__":
    time.perf_counter = clock = AwakeClock()
    module, function = sys.argv[1].split(":")
    task = getattr(importlib.import_module(module), function)
    task(Turns(clock), **json.loads(sys.argv[2]))
