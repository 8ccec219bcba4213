"""Locks that a forked child can take, whichever of the parent's threads held them."""

from __future__ import annotations

import os
import threading
from typing import Any
from weakref import WeakSet

_locks: WeakSet[Any] = WeakSet()


def fork_safe_lock() -> threading.RLock:
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _release_all() -> None:
    for lock in _locks:
        if not lock.acquire(blocking=False):  # its owner does not exist in this process
            lock._at_fork_reinit()
        else:
            lock.release()


os.register_at_fork(after_in_child=_release_all)
