"""A cell that trains a new model into a file can be run again."""

import sys

import pytest

from neonish.callbacks import Callbacks
from neonish.models import Model
from tests.runs import small

pytestmark = pytest.mark.usefixtures("cpu")


def cell(path, epochs):
    model = small.linear()
    callbacks = Callbacks(model, save_path=path, progress_bar=False)
    model.fit(small.arrays(0), *small.recipe(), epochs, callbacks)


def test_it_replaces_the_file_that_it_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    cell(tmp_path / "run.h5", 2)
    cell(tmp_path / "run.h5", 1)
    assert Model(tmp_path / "run.h5").epoch_index == 1


def test_it_spares_the_file_of_a_script(tmp_path, monkeypatch):
    cell(tmp_path / "run.h5", 2)
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    with pytest.raises(FileExistsError):
        cell(tmp_path / "run.h5", 1)
