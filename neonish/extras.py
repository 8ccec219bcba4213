"""Libraries that only some features need."""

from __future__ import annotations

import importlib
from types import ModuleType


def require_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"{purpose} needs {package}, which cannot be imported ({error}). In the project's "
            f'folder, run: pip install ".[{extra}]"',
            name=package,
        ) from error
