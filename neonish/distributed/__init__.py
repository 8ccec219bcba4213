"""Data-parallel training. Under `mpiexec`, `fit`, `eval` and `Trainer` use every rank."""

from neonish.core.workers import WorkerError, World, alone, world
from neonish.distributed.launch import launch

__all__ = ["WorkerError", "World", "alone", "launch", "world"]
