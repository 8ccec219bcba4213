"""A few of PyTorch's samples for some ops. `python -m tests.pytorch.opinfo` runs them all."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest", reason="PyTorch's OpInfo imports it")

from tests.pytorch import opinfo  # noqa: E402

aten, F = torch.ops.aten, torch.nn.functional

NAMES = (
    "add div.floor_rounding remainder pow clamp masked_fill where max.reduction_with_dim var "
    "cumsum cat split unfold constant_pad_nd gather index_put index_select scatter_add "
    "matmul baddbmm nn.functional.conv2d nn.functional.conv_transpose1d nn.functional.batch_norm "
    "nn.functional.instance_norm nn.functional.group_norm nn.functional.max_pool2d "
    "nn.functional.avg_pool2d nn.functional.interpolate.bilinear nn.functional.embedding "
    "nn.functional.cross_entropy nn.functional.scaled_dot_product_attention nn.functional.dropout "
    "nn.functional.binary_cross_entropy nn.functional.binary_cross_entropy_with_logits "
    "nn.functional.logsigmoid nn.functional.kl_div xlogy vdot"
)


@pytest.mark.parametrize("name", NAMES.split())
def test_samples(name, cpu):
    (info,) = (one for one in opinfo.invocations.op_db if one.full_name == name)
    counts, failures = opinfo.run(info, cpu, 4, set())
    assert not failures and counts["passed"]


#: The overloads that PyTorch's samples do not reach
OTHERS = {
    "bitwise_and.Scalar": lambda x: (x * 9).long() & 5,
    "bitwise_or.Scalar": lambda x: (x * 9).long() | 5,
    "bitwise_xor.Scalar": lambda x: (x * 9).long() ^ 5,
    "alias.default": aten.alias,
    "clamp.default": lambda x: x.clamp(-0.5, 1) + x.clamp(1, 0),
    "clamp_max.default": lambda x: x.clamp_max(0.5),
    "div.Scalar_mode": lambda x: aten.div.Scalar_mode(x, -0.3, rounding_mode="floor"),
    "fill.Tensor": lambda x: x.clone().fill_(x.sum()),
    "fmod.Scalar": lambda x: x.fmod(0.3),
    "pow.Scalar": lambda x: 3**x,
    "rsub.Scalar": lambda x: torch.rsub(x, 2, alpha=3),
    "adaptive_max_pool2d.default": lambda x: F.adaptive_max_pool2d(x, (2, 3)),
    "normal_functional.default": lambda x: x.clone().normal_(2, 3),
    "uniform.default": lambda x: x.clone().uniform_(2, 5),
    "rand.default": lambda x: x * torch.rand(6),
    "rand_like.default": lambda x: x * torch.rand_like(x),
    "_assert_async.msg": lambda x: torch._assert_async(x.max() > 0, "none is positive") or x * 2,
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_overloads(name, cpu):
    x, met = torch.arange(48.0).sin().view(2, 4, 6).requires_grad_(), set()
    info, sample = SimpleNamespace(op=OTHERS[name], name=name), opinfo.invocations.SampleInput(x)
    assert opinfo.check(info, sample, cpu, met)
    assert f"aten.{name}" in map(str, met)
