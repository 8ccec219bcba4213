"""Assertions for your own test suite."""

from __future__ import annotations

from typing import Any

from neonish.consistency import Report, check

__all__ = ["assert_consistent"]


def assert_consistent(model: Any, dataset: Any, *args: Any, **kwargs: Any) -> Report:
    """Run `neonish.check` with these arguments, and fail with its report if it finds a fault."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    report = check(model, dataset, *args, **kwargs)
    if not report.ok:
        raise AssertionError(f"a backend disagrees with the float64 reference\n\n{report}")
    return report
