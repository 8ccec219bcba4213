"""Fixtures for the `gpu` backend: on the host emulator, and on a card where there is one."""

import pytest

from tests.conftest import start_default


def _factory(name):
    def make(**options):
        made.append(start_default(name, **options))
        return made[-1]

    made = []
    yield make
    for backend in made:
        backend.synchronize()  # the emulator reports stray writes when its stream runs


@pytest.fixture(
    params=[
        pytest.param(name, marks=pytest.mark.backends(name)) for name in ("gpu-emulated", "gpu")
    ]
)
def make_gpu(request):
    """A function like `gen_backend`, without the name: for the emulator, and then for a card."""
    yield from _factory(request.param)


@pytest.fixture
def make_emulated():
    """The same for the emulator alone, whose device counts what it is asked to do."""
    yield from _factory("gpu-emulated")
