"""Fixtures for all tests: the backends, and the optional real data."""

import os
import platform
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from neonish import BackendUnavailable
from neonish.backends import cleanup_backend, create_backend
from neonish.core.context import set_default_backend

ROOT = Path(__file__).parent.parent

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


def pytest_generate_tests(metafunc):
    if "backend_name" not in metafunc.fixturenames:
        return
    names = list(FACTORIES)
    if metafunc.definition.get_closest_marker("emulated"):
        names += EMULATED
    if chosen := metafunc.config.getoption("backends"):
        names = chosen.split(",")
        if unknown := set(names) - set(FACTORIES | EMULATED):
            raise pytest.UsageError(f"--backends: there is no backend {unknown.pop()!r}")
    metafunc.parametrize("backend_name", names)


_unavailable = {}


def start_backend(name, **options):
    """A new backend, which is not made the default. Skips the test if it cannot start."""
    if name not in _unavailable:
        try:
            return (FACTORIES | EMULATED)[name](**{"rng_seed": 0, **options})
        except BackendUnavailable as error:
            _unavailable[name] = f"{name} is unavailable: {error}"
    if name == "mkl" and os.environ.get("CI") and platform.machine() in ("x86_64", "AMD64"):
        pytest.fail(f"mkl must start in CI on x86-64. {_unavailable[name]}", pytrace=False)
    pytest.skip(_unavailable[name])


@contextmanager
def _as_default(backend):
    set_default_backend(backend)
    yield backend
    cleanup_backend()


@pytest.fixture
def make_backend(backend_name):
    """For each backend in turn: a function like `gen_backend`, without the name."""

    def make(**options):
        created = start_backend(backend_name, **options)
        set_default_backend(created)
        return created

    yield make
    cleanup_backend()


@pytest.fixture
def backend(make_backend):
    """Each backend in turn: new, seeded with 0, and the default."""
    return make_backend()


@pytest.fixture
def cpu():
    """The `cpu` backend: new, seeded with 0, and the default."""
    with _as_default(start_backend("cpu")) as created:
        yield created


@pytest.fixture
def mkl():
    """The `mkl` backend: new, seeded with 0, and the default."""
    with _as_default(start_backend("mkl")) as created:
        yield created


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets, which are too large for the repository."""
    folder = Path(os.environ.get("NEONISH_SHARED_DATA") or ROOT.parent / "shared" / "data")
    if not folder.is_dir():
        pytest.skip(f"there is no real data in {folder}; NEONISH_SHARED_DATA names its folder")
    return folder
