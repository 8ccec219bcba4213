"""Real models for tests."""

from functools import cache

import pytest

from neonish.models.hub.repository import Unreachable, fetch


@cache
def _weights(name):
    try:
        return fetch(name, "config.json") and fetch(name, "model.safetensors")
    except Unreachable as error:
        return str(error)


def published(name):
    """The path of a model's weights. Only an outage skips the test: a wrong name fails it."""
    if isinstance(path := _weights(name), str):
        pytest.skip(f"the hub cannot be reached: {path}")
    return path
