"""Make batches in background threads, a bounded number ahead, and hand them over in order."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

SPARE_JOBS = 2  # queued beyond one for each worker
MOST_DEFAULT_WORKERS = 8


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_DEFAULT_WORKERS)


def in_order(jobs: Iterable[Callable[[], T]], workers: int) -> Iterator[T]:
    """The jobs' results. A job's exception is raised here, when its turn comes.

    `jobs` itself is advanced only by the calling thread, which with no workers also runs them.
    """
    if not workers:
        yield from (job() for job in jobs)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="neonish-data")
    started: deque[Future[T]] = deque()
    try:
        for job in jobs:
            started.append(pool.submit(job))
            if len(started) > workers + SPARE_JOBS:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
