"""A few of PyTorch's samples for some ops. `python -m tests.pytorch.opinfo` runs them all."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest", reason="PyTorch's OpInfo imports it")

from tests.pytorch import opinfo

NAMES = (
    "add div.floor_rounding remainder pow clamp masked_fill where max.reduction_with_dim var sort "
    "cat split unfold as_strided constant_pad_nd gather index_put index_select scatter_add matmul "
    "baddbmm nn.functional.conv2d nn.functional.conv_transpose1d nn.functional.batch_norm "
    "nn.functional.instance_norm nn.functional.group_norm nn.functional.max_pool2d "
    "nn.functional.avg_pool2d nn.functional.interpolate.bilinear nn.functional.embedding "
    "nn.functional.cross_entropy nn.functional.scaled_dot_product_attention nn.functional.dropout"
)


@pytest.mark.parametrize("name", NAMES.split())
def test_samples(name, cpu):
    (info,) = (one for one in opinfo.invocations.op_db if one.full_name == name)
    counts, failures = opinfo.run(info, cpu, 4, set())
    assert not failures and counts["passed"]
