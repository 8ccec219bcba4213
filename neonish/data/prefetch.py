"""Prefetch batches in background threads, a bounded number ahead, and yield them in order."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from neonish.workers.cpus import allowed_cpus

T = TypeVar("T")

SPARE_JOBS = 2  # queued beyond one for each thread
SPARE_BLOCKS = 8
MOST_DEFAULT_THREADS = 8


def default_pool_size() -> int:
    return min(len(allowed_cpus()), MOST_DEFAULT_THREADS)


class Recycler:
    """A buffer pool: an array's memory is reused once nothing refers to it.

    The page faults of newly allocated memory cost more than filling a batch.
    """

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycler, ()

    def empty(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        count = math.prod(shape)
        size_bytes = count * np.dtype(dtype).itemsize
        try:
            while (block := self._free.pop()).size < size_bytes:
                pass
        except IndexError:
            block = np.empty(size_bytes, np.uint8)
        # Every view of this array refers to it, not to the block, since a memoryview lies between.
        array = np.frombuffer(block.data, dtype, count)
        weakref.finalize(array, self._keep, block).atexit = False
        return array.reshape(shape)

    def _keep(self, block: np.ndarray) -> None:
        if len(self._free) < SPARE_BLOCKS:
            self._free.append(block)


def in_order(jobs: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """The jobs' results. A job's exception is raised here, when its turn comes.

    `jobs` itself is advanced only by the calling thread, which with no threads also runs them.
    """
    if not threads:
        yield from (job() for job in jobs)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="neonish-data")
    started: deque[Future[T]] = deque()
    try:
        for job in jobs:
            started.append(pool.submit(job))
            if len(started) > threads + SPARE_JOBS:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
