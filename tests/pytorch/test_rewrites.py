"""What the front end computes in another way than PyTorch does gives the same."""

import pytest

from tests.conftest import start_backend

torch = pytest.importorskip("torch")

from tests.pytorch.test_compile import Lambda, _fresh, agree, compiled  # noqa: E402, F401

nn, F = torch.nn, torch.nn.functional


@pytest.fixture
def plans(monkeypatch):
    """Each plan that is made."""
    from neonish.compiler.plan import Plan

    made, init = [], Plan.__init__
    monkeypatch.setattr(
        Plan, "__init__", lambda self, *args: made.append(self) or init(self, *args)
    )
    return made


def members(plans, op):
    return [m for plan in plans for node in plan.graph.nodes for m in node.members if m.op == op]


def step_on(*shape):
    def use(function, module):
        x = torch.randn(shape, requires_grad=True)
        y = function(x)
        (y * torch.randn(y.shape)).sum().backward()
        return y, x.grad

    return use


def _block(m, x):
    h = F.layer_norm(x.cumsum(1) + m.a(x) * m.state, (4,))
    return h + F.gelu(m.b(h)) * x.mean(1, keepdim=True)


def _with_a_constant_branch(m, x):
    with torch.no_grad():
        target = m.b(x)
    return (target * m.a(x))[:, 0]


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda m, x: _block(m, x)[:, 0], {2}),
        (lambda m, x: _block(m, x)[:, -1], {2}),
        (lambda m, x: _block(m, x)[1], {3, 6}),
        (_with_a_constant_branch, {2}),
        (lambda m, x: _block(m, x)[..., 0], {6}),
        (lambda m, x: (y := _block(m, x))[:, 0] + y[:, 1], {6}),
        (lambda m, x: F.layer_norm(m.a(x), (3, 4))[:, 0], {6}),
        (lambda m, x: m.b(y := m.a(x))[:, 0] + y.sum(1), {2, 6}),
    ],
)
def test_only_the_positions_that_are_read_are_computed(plans, function, rows):
    agree(Lambda(function), step_on(2, 3, 4))
    assert {node.output.size // 4 for node in members(plans, "linear")} <= rows


def test_one_position_of_dropout_has_its_part_of_the_whole_mask():
    outcomes, x = [], torch.randn(4, 5, 16, requires_grad=True)
    for function in (lambda x: F.dropout(x.sin())[:, 2], lambda x: F.dropout(x.sin())[:, 2:3]):
        torch.manual_seed(0)
        y = compiled(function)(x).flatten()
        outcomes.append((y, torch.autograd.grad(y.sum(), x)))
    torch.testing.assert_close(*outcomes)


def test_the_gradients_of_a_split_are_joined(plans):
    def split(m, x):
        q, k, v = m.a(x).split([1, 2, 1], -1)
        return q * k.sin() + v

    agree(Lambda(split), step_on(2, 3, 4))
    assert members(plans, "concatenate") and not members(plans, "unslice")


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(32, 4, 1)
        self.norm = nn.GroupNorm(4, 16)

    def forward(self, x):
        skip = F.silu(self.norm(self.first(x)))
        up = F.interpolate(F.max_pool2d(skip, 2), scale_factor=2, mode="bilinear")
        return self.last(torch.cat([up, skip], 1))


def test_group_norm_upsampling_and_joins_stay_blocked(plans):
    agree(Decoder(), step_on(2, 3, 6, 6), backend=start_backend("mkl"))
    converted = (node.output.shape for node in members(plans, "convert"))
    assert not [shape for shape in converted if shape[1] >= 16 and shape[2] > 1]


@pytest.mark.parametrize(
    ("settings", "height", "is_gemm"),
    [({}, 16, True), ({"bias": False}, 8, True), ({}, 17, False), ({"padding": 4}, 16, False)],
)
def test_patches_are_embedded_by_a_gemm(plans, settings, height, is_gemm):
    agree(nn.Conv2d(3, 5, (8, 10), (8, 10), **settings), step_on(2, 3, height, 30))
    assert bool(members(plans, "conv2d")) != is_gemm


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16)

    def forward(self, x):
        y = F.silu(self.norm(self.conv(x)))
        return y * y.mean((2, 3), keepdim=True).sigmoid()


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU())
        self.last = nn.Linear(32, 16)

    def forward(self, x):
        return x + self.last(self.layers(x))


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(16 * i, 16, 1) for i in range(1, 9))

    def forward(self, x):
        features = [x]
        for conv in self.convs:
            features.append(conv(torch.cat(features, 1)))
        return features[-1]


@pytest.mark.parametrize(("block", "count"), [(Gated, 6), (Mlp, 6), (Dense, 2)])
def test_activations_are_recomputed_in_less_memory(plans, monkeypatch, block, count):
    from neonish.compiler import recompute

    for least in (1 << 40, 0):
        monkeypatch.setattr(recompute, "LEAST_PAUSED_BYTES", least)
        module = nn.Sequential(*(block() for _ in range(count)), nn.AdaptiveAvgPool2d(1))
        agree(module, step_on(4, 16, 16, 16), backend=start_backend("mkl"))
    assert plans[-1].arena_bytes < 0.7 * plans[0].arena_bytes
