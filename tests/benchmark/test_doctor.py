import json

import numpy as np
import pytest

from neonish import BackendUnavailable
from neonish.backends import create_backend
from neonish.cli import doctor, main


def test_each_backend_gives_the_known_answer(backend):
    np.testing.assert_allclose(doctor.known_answer(backend), doctor.KNOWN_ANSWER, rtol=1e-5)


def test_a_missing_backend_is_a_failure_only_if_it_was_asked_for(monkeypatch, capsys):
    def only_cpu(name):
        if name != "cpu":
            raise BackendUnavailable("no driver; install one")
        return create_backend(name)

    monkeypatch.setattr(doctor, "create_backend", only_cpu)
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "cpu: ok" in text and "gpu: unavailable\n  why  no driver; install one" in text
    assert main(["doctor", "-b", "cpu,gpu", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["backends"]
    assert found["cpu"]["details"]["numpy"] == np.__version__
    assert [entry["status"] for entry in found.values()] == ["ok", "unavailable"]


@pytest.mark.parametrize("kernel", [np.abs, lambda x: x * np.nan])
def test_a_backend_that_computes_wrongly_is_broken(cpu, monkeypatch, capsys, kernel):
    cpu.override("relu", kernel)
    monkeypatch.setattr(doctor, "create_backend", lambda name: cpu)
    assert main(["doctor"]) == 1
    assert "cpu: broken" in capsys.readouterr().out
