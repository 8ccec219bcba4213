"""Start real ranks under `mpiexec`."""

import subprocess

import pytest

from neonish.distributed.launch import launch_command
from tests.conftest import ROOT


def run_ranks(ranks, *arguments):
    """A job that hangs is ended by `timeout`, which unlike Python lets mpiexec end its ranks."""
    try:
        command = launch_command(ranks, list(map(str, arguments)))
    except OSError as error:
        pytest.skip(str(error))
    return subprocess.run(
        ["timeout", "300", *command], cwd=ROOT, capture_output=True, text=True, check=False
    )
