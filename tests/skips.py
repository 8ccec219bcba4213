"""A pytest plugin: under `--strict-skips`, as in CI, a skip fails unless it is listed here."""

import re
import sys

import pytest

#: A pattern for the skip's message, and why CI cannot run those tests.
ALLOWED = {
    "this CPU lacks avx": "CI runs on whichever x86-64 machine is free.",
    "this needs PyCUDA": "PyCUDA has no wheels, and `make pycuda` takes minutes to build it.",
    "NEONISH_SHARED_DATA names their folder": "The real data sets are not in the repository.",
    "the hub cannot be reached": "An outage of the hub is no fault of the commit under test.",
}


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips", action="store_true", help="fail on any skip that tests/skips.py lacks"
    )


def _judged(report, config):
    if config.getoption("strict_skips") and report.skipped and not hasattr(report, "wasxfail"):
        path, line, message = report.longrepr
        if not any(re.search(pattern, message) for pattern in ALLOWED):
            report.outcome = "failed"
            report.longrepr = f"{path}:{line}: {message}\ntests/skips.py does not allow this skip."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    known = set(sys.modules)
    report = yield
    if report.skipped:  # pytest leaves the module half run, and another that imports it would fail
        for name in set(sys.modules) - known:
            if getattr(sys.modules[name], "__file__", None) == str(collector.path):
                del sys.modules[name]
    return _judged(report, collector.config)
