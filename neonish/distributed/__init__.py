"""Data-parallel training. Under `mpiexec`, `fit`, `eval` and `Trainer` use every rank."""

from neonish.distributed.batches import shard
from neonish.distributed.launch import launch
from neonish.distributed.norm import sync_batch_norm
from neonish.distributed.replicas import check_replicas
from neonish.distributed.shards import whole
from neonish.workers import WorkerError, World, alone, world

__all__ = [
    "WorkerError",
    "World",
    "alone",
    "check_replicas",
    "launch",
    "shard",
    "sync_batch_norm",
    "whole",
    "world",
]
