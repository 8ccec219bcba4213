"""The reference's results and gradients, against PyTorch's in float64."""

import pytest
from hypothesis import given

from tests.ops.cases import CASES, DRAWN
from tests.ops.harness import assert_agree, sample

pytest.importorskip("torch", reason='PyTorch is not installed: pip install ".[peers]"')
from tests.ops.pytorch import run_on_pytorch


def assert_pytorch_agrees(case):
    inputs, heads, expected = sample(case)
    assert_agree(case, expected, run_on_pytorch(case, inputs, heads), strictness=1e4)


@pytest.mark.parametrize("case", [c for c in CASES if not isinstance(c.torch, str)], ids=repr)
def test_pytorch_agrees(case):
    assert_pytorch_agrees(case)


@pytest.mark.parametrize("family", DRAWN)
def test_pytorch_agrees_on_drawn_shapes(family):
    @given(DRAWN[family])
    def agree(case):
        if not isinstance(case.torch, str):
            assert_pytorch_agrees(case)

    agree()
