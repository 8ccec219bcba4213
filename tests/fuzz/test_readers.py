"""The first cases of each target. `python -m tests.fuzz` goes on from there."""

import pytest

from tests.fuzz.targets import TARGETS, attempt

CASES = 40


@pytest.mark.parametrize("target", TARGETS)
def test_a_damaged_file_gives_a_result_or_a_clear_error(tmp_path, target):
    refusals = sum(attempt(target, number, tmp_path / str(number)) for number in range(CASES))
    assert 0 < refusals < CASES
