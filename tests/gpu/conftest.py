"""Fixtures for the `gpu` backend: on the host stand-in, and on a card where there is one."""

import pytest

from neonish.backends import cleanup_backend
from neonish.core.context import set_default_backend
from tests.conftest import start_backend


def _factory(name):
    def make(**options):
        if options.get("precision") == "bf16":
            pytest.importorskip("ml_dtypes")
        backend = start_backend(name, **options)
        set_default_backend(backend)
        made.append(backend)
        return backend

    made = []
    yield make
    cleanup_backend()
    for backend in made:
        backend.synchronize()  # the stand-in reports stray writes when its stream runs


@pytest.fixture(params=["gpu-emulated", "gpu"])
def make_gpu(request):
    """A function like `gen_backend`, without the name: for the stand-in, and then for a card."""
    chosen = request.config.getoption("backends")
    if chosen and request.param not in chosen.split(","):
        pytest.skip("left out by --backends")
    yield from _factory(request.param)


@pytest.fixture
def make_emulated():
    """The same for the stand-in alone, whose device counts what it is asked to do."""
    yield from _factory("gpu-emulated")
