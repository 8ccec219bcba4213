"""For all tests: the backends, and the settings of the property-based ones."""

import logging
import os
from functools import cache, partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from neonish import BackendUnavailable, logger
from neonish.backends import cleanup_backend, create_backend
from neonish.backends.mkl.libraries import HAVE_WHEELS
from neonish.core.context import set_default_backend
from tests.mkl.portability import build_new_files_for_other_machines

pytest_plugins = ["tests.skips"]

ROOT = Path(__file__).parent.parent
os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its estimator checks

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=300)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def _emulated_gpu(**options):
    from tests.gpu.emulation import emulated_backend

    return emulated_backend(**options)


#: Each takes the options of `gen_backend`, and returns a backend or raises `BackendUnavailable`.
FACTORIES = {
    "cpu": partial(create_backend, "cpu"),
    "mkl": partial(create_backend, "mkl"),
    "gpu": partial(create_backend, "gpu"),
}
#: Backends that take so long to compile that only the tests marked `emulated` run on them.
EMULATED = {"gpu-emulated": _emulated_gpu}


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help="run the tests that take `backend` on these alone: " + ",".join(FACTORIES | EMULATED),
    )


def pytest_configure(config):
    if not HAVE_WHEELS:  # so what only oneDNN has a kernel for is expected to run on NumPy
        expected = "ignore:.*oneDNN is missing:neonish.SlowPathWarning"
        config.addinivalue_line("filterwarnings", expected)


def _chosen(config):
    """The backends that `--backends` names, if it is given."""
    names = list(filter(None, (config.getoption("backends") or "").split(",")))
    if unknown := set(names) - set(FACTORIES | EMULATED):
        raise pytest.UsageError(f"--backends: there is no backend {unknown.pop()!r}")
    return names


def pytest_generate_tests(metafunc):
    if "backend_name" in metafunc.fixturenames:
        emulated = EMULATED if metafunc.definition.get_closest_marker("emulated") else {}
        metafunc.parametrize("backend_name", _chosen(metafunc.config) or [*FACTORIES, *emulated])


@cache
def _card_is_present():
    try:
        FACTORIES["gpu"]()
    except BackendUnavailable:
        return False
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leave out what is not meant to run here, so that a skip always means a gap in the tests.

    That is a case on a backend that its `backends` mark or `--backends` does not name, and without
    a card one on `gpu`. The other backends should start on any Linux, so their absence is a skip.
    """
    chosen = _chosen(config)

    def is_wanted(item):
        name = item.callspec.params.get("backend_name") if hasattr(item, "callspec") else None
        names = {name} if name else set(FACTORIES | EMULATED)
        for mark in item.iter_markers("backends"):
            names &= set(mark.args)
        if chosen:
            return names & set(chosen)
        return _card_is_present() if names == {"gpu"} else names

    items[:] = filter(is_wanted, items)


_unavailable = {}


def start_backend(name, **options):
    """A new backend, which is not made the default. Skips the test if it cannot start."""
    key = name, options.get("precision")  # a machine may lack only the instructions for that
    if key not in _unavailable:
        try:
            return (FACTORIES | EMULATED)[name](**{"rng_seed": 0, **options})
        except BackendUnavailable as error:
            _unavailable[key] = f"{name} is unavailable: {error}"
    pytest.skip(_unavailable[key])


def start_default(name, **options):
    """Like `gen_backend`, but seeded with 0, and skipping the test as `start_backend` does."""
    created = start_backend(name, **options)
    set_default_backend(created)
    return created


@pytest.fixture(autouse=True)
def _nothing_outlasts_a_test():
    """Commands and scripts choose a default backend and set up logging, both for good."""
    yield
    cleanup_backend()
    while logger.handlers:
        logger.handlers.pop().close()
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


@pytest.fixture(autouse=True)
def _kernels_compile_for_other_machines():
    yield
    build_new_files_for_other_machines()


@pytest.fixture
def make_backend(backend_name):
    """For each backend in turn: a function like `gen_backend`, without the name."""
    return partial(start_default, backend_name)


@pytest.fixture
def backend(make_backend):
    """Each backend in turn: new, seeded with 0, and the default."""
    return make_backend()


@pytest.fixture
def cpu():
    """The `cpu` backend: new, seeded with 0, and the default."""
    return start_default("cpu")


@pytest.fixture
def mkl():
    """The `mkl` backend: new, seeded with 0, and the default."""
    return start_default("mkl")
