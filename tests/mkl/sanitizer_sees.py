"""Planted faults, which `tests.mkl.sanitize` must notice. Only that run collects this file."""

import subprocess
import sys

import pytest

from tests.conftest import ROOT

#: Runs a plan in which one operand of a kernel, which lies in the arena, is some bytes off.
PLANTED = """
import sys
import numpy as np
from neonish.backends import gen_backend
from neonish.backends.mkl.backend import MklBackend
from neonish.compiler.function import CompiledFunction
from tests.mkl import sanitize

def shifted(self, *what, data, **others):
    data[["input", "output"].index(sys.argv[1])] += int(sys.argv[2])
    return call(self, *what, data=data, **others)

backend = gen_backend("mkl")
call, MklBackend.call, MklBackend.allocate = MklBackend.call, shifted, sanitize.allocate
CompiledFunction(lambda x: -x, backend)(np.ones(100, np.float32))
print("slack written:", sanitize.overwritten_slack())
"""


@pytest.mark.parametrize(
    ("operand", "shift_bytes", "report"),
    [
        ("input", 64, "slack written: []"),  # which is allowed
        ("input", 68, "READ of size 4"),
        ("output", 4, "slack written: [400]"),
        ("output", -4, "WRITE of size 4"),
        ("input", 1, "runtime error: load of misaligned address"),
    ],
)
def test_a_planted_fault(operand, shift_bytes, report):
    command = [sys.executable, "-c", PLANTED, operand, str(shift_bytes)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert report in done.stdout + done.stderr
