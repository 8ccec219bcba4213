"""Tell the kinds of saved model apart by their contents."""

from __future__ import annotations

import os
from typing import Any

from neonish.formats.checkpoint import Checkpoint


def open_saved(source: Any) -> Checkpoint:
    return Checkpoint.read(os.path.expanduser(source))
