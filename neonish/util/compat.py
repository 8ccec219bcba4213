"""The names with which neon's scripts bridged Python 2 and 3."""

from __future__ import annotations

import builtins
import pickle
import queue
from io import StringIO

from neonish.files.pickles import load as pickle_load

__all__ = ["PY3", "StringIO", "pickle", "pickle_load", "queue", "range", "xrange"]

PY3 = True
range = xrange = builtins.range
