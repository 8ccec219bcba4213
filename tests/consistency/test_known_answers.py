"""The test that a backend must pass before it starts."""

import numpy as np
import pytest

import neonish
from neonish.backends.cpu import CpuBackend
from neonish.backends.known_answers import require_known_answers
from neonish.backends.mkl import machine


def test_a_broken_install_is_refused():
    class Broken(CpuBackend):
        def describe(self):
            return {"libfoo": "0.9"}

    backend = Broken()
    backend.override("relu", np.nan_to_num)
    with pytest.raises(neonish.BackendUnavailable, match=r"known-answer test: relu.*libfoo 0\.9"):
        require_known_answers(backend)
    backend.override("relu", None)
    assert require_known_answers(backend) is backend


@pytest.mark.parametrize(("library", "kernel"), [("oneMKL", "mkl:"), ("oneDNN", "onednn:")])
def test_the_known_answers_ask_each_of_mkls_libraries(mkl, library, kernel, monkeypatch):
    if library in mkl.missing:
        pytest.skip(f"mkl runs without {library}")
    monkeypatch.setattr("neonish.backends.known_answers._passed", set())
    monkeypatch.setattr(machine, "cpu_field", lambda name: "Intel")  # on others, oneDNN does all
    chosen, choose = [], mkl.kernel_for
    mkl.kernel_for = lambda *given: chosen.append(choose(*given)) or chosen[-1]
    mkl._chosen.clear()
    require_known_answers(mkl)
    assert any(one.name.startswith(kernel) for one in chosen)
