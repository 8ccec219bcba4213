"""`torch.compile(..., backend="neonish")` does what the module does uncompiled."""

import copy
import gc
import re
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest

from neonish import NumericalError, SlowPathWarning, ops, unchecked
from neonish.pytorch import compile_graph
from tests.conftest import start_backend

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, **options):
    options = {"backend": "cpu", "strict": True} | options
    return torch.compile(function, backend=compile_graph, options=options, dynamic=dynamic)


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def agree(module, use, **options):
    """Have `use(callable, module)` give the same, and leave the same, compiled and uncompiled."""
    twin = copy.deepcopy(module)
    outcomes = []
    for one, function in ((module, module), (twin, compiled(twin, **options))):
        torch.manual_seed(1)
        returned = use(function, one)
        outcomes.append(
            (returned, one.state_dict(), {n: p.grad for n, p in one.named_parameters()})
        )
    close(outcomes[1], outcomes[0])


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("state", torch.arange(12.0).view(3, 4))

    def forward(self, x):
        return self.function(self, x)


def one_step(function, module):
    x = torch.randn(3, 4, requires_grad=True)
    y = function(x * 1)
    (y * torch.randn(y.shape)).sum().backward()
    return y, x.grad


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)),
    )


def test_a_training_loop_with_accumulation_a_short_batch_and_evaluation(backend_name):
    def train(function, module):
        optimizer, seen = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9), []
        for step, rows in enumerate((4, 4, 4, 3, 4)):
            loss = F.cross_entropy(function(torch.randn(rows, 3, 8, 8)), torch.arange(rows) % 3)
            loss.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
                module.eval()
                with torch.no_grad():
                    seen.append(function(torch.ones(2, 3, 8, 8)))
                module.train()
            seen.append(loss)
        return seen

    agree(convnet(), train, backend=start_backend(backend_name))


def test_parameters_are_used_in_place_however_they_change():
    module, x = convnet().eval(), torch.randn(2, 3, 8, 8)
    function = compiled(module, backend=start_backend("mkl"))
    changes = (
        lambda: None,
        lambda: module[0].weight.data.mul_(2),  # which PyTorch's version counter misses
        lambda: module[1].running_var.add_(1),
        lambda: setattr(module[0].weight, "data", torch.randn(8, 3, 3, 3)),
        lambda: module.load_state_dict(convnet().state_dict()),
        lambda: module.to(memory_format=torch.channels_last),
    )
    with torch.no_grad():
        for change in changes:
            change()
            close(function(x), module(x))


def test_only_memory_that_kernels_may_overrun_is_borrowed(cpu):
    from neonish.pytorch.memory import borrowed

    block = torch.zeros(4096)
    page = block[-block.data_ptr() % 4096 // 4 :][:1024]
    assert borrowed(page[:1008], cpu).buffer.address == page.data_ptr()
    assert all(borrowed(x, cpu) is None for x in (page[:1009], page, page[1:9], page[:8:2]))


def test_modules_of_one_class_share_a_graph_but_no_weights_and_are_freed():
    x, modules = torch.randn(3, 4), [Lambda(lambda m, x: m.a(x)) for _ in range(2)]
    for module in modules * 2:
        close(compiled(module)(x), module(x))
    storage = weakref.ref(module.a.weight.untyped_storage())
    del module, modules
    gc.collect()
    assert storage() is None


def test_several_calls_before_one_backward_and_a_retained_graph():
    def use(function, module):
        losses = [function(torch.randn(4, 3, 8, 8)).square().sum() for _ in range(3)]
        losses[0].backward(retain_graph=True)
        sum(losses).backward()
        y = function(torch.randn(4, 3, 8, 8)).sum()
        y.backward()
        with pytest.raises(RuntimeError, match="retain_graph"):
            y.backward()
        return losses

    agree(convnet(), use)


def test_an_update_between_forward_and_backward_is_an_error():
    module = Lambda(lambda m, x: m.b(m.a(x)))
    y = compiled(module)(torch.randn(3, 4))
    with torch.no_grad():
        module.b.weight.add_(1)
    with pytest.raises(RuntimeError, match="between forward and backward"):
        y.sum().backward()


def test_tied_and_frozen_weights_padding_rows_and_varying_lengths():
    module = nn.Sequential(
        nn.Embedding(7, 8, padding_idx=0),
        nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True),
        nn.Linear(8, 7),
    )
    module[2].weight = module[0].weight
    module[1].linear1.requires_grad_(False)

    def use(function, module):
        for length in (3, 5, 6):
            function(torch.arange(2 * length).view(2, -1) % 7).square().mean().backward()

    agree(module, use)


def _no_grad_block(m, x):
    with torch.no_grad():
        target = m.b(x)
    return m.a(x) * target


def _writes_through_views(m, x):
    y = m.a(x)
    row, flat = y[1], y.view(-1)
    y[:, 1:3] *= 2
    y.t()[0].add_(x[:, 0])
    flat.neg_()
    return (y + row + flat[:4]).unsqueeze_(0)


def _reads_precede_writes(m, x):
    copied = torch.empty_like(m.state)
    copied[:] = m.state[:]
    m.state.add_(1)
    x.mul_(2)
    return m.a(x) * copied


def _as_strided_of_a_view(m, x):
    y = m.a(x)[1:]
    return y.as_strided((2, 2), (1, 2)) + y.as_strided((2, 2), (4, 1), 5)


def _graph_break(m, x):
    y = m.a(x).t()
    if y.sum() > -100:
        y = y.t().view(-1).view(3, 4)
    return m.b(y)


def _integers(m, x):
    n = (x * 10).long()
    return m.a(x) * (n // 3 + n % -4 + torch.div(n, 3, rounding_mode="trunc") + (n + 2**60) % 7)


@pytest.mark.parametrize(
    "function",
    [
        *(_no_grad_block, _writes_through_views, _reads_precede_writes, _as_strided_of_a_view),
        *(_graph_break, _integers),
        lambda m, x: m.a(x.detach()) + m.b(x).data,
    ],
)
def test_programs(function):
    agree(Lambda(function), lambda *args: [one_step(*args), one_step(*args)])


def test_results_alias_what_they_alias_in_pytorch():
    def views(m, x):
        y = m.a(x.clone())
        return y, y[0], x[1], m.state.t(), torch.zeros(2)

    def use(function, module):
        for _ in range(2):
            x = torch.randn(3, 4)
            results = function(x)
            for part in results[1:]:
                part.add_(1)
        results[0].square().sum().backward()
        return results, x

    agree(Lambda(views), use)


def test_what_leads_only_to_an_unused_output_gets_no_gradient():
    module = Lambda(lambda m, x: (m.a(x), m.b(x)))
    agree(module, lambda function, _: function(torch.randn(3, 4))[0].sum().backward())


def test_hooks_run_once_for_each_call():
    module, seen = Lambda(lambda m, x: m.a(x)), []
    module.a.weight.register_hook(lambda gradient: seen.append("gradient"))
    module.a.register_forward_hook(lambda _, inputs, y: seen.append(y))
    x = torch.randn(3, 4)
    compiled(module)(x).sum().backward()
    close(seen[0], F.linear(x, module.a.weight, module.a.bias))
    assert seen[1:] == ["gradient"]


def test_a_number_that_changes_is_not_baked_in():
    function, x = compiled(lambda x, scale, n: x * scale + n), torch.randn(3)
    for scale, n in ((0.5, 1), (0.25, 2), (0.125, 3), (0.25, 3)):
        close(function(x, scale, n), x * scale + n)
    with pytest.warns(SlowPathWarning, match="again and again"):
        for n in range(4, 9):
            function(x, 0.25, n)


def test_a_gradient_of_zeros_that_has_no_memory():
    def use(function, module):
        function(torch.randn(3, 4)).sgn().sum().backward()

    agree(Lambda(lambda m, x: m.a(x)), use)


def test_an_output_that_pytorch_cannot_differentiate_does_no_harm():
    module = Lambda(lambda m, x: (m.a(x), m.b(x).sigmoid().mul_(2)))
    agree(module, lambda function, _: function(torch.randn(3, 4))[0].sum().backward())


def test_pytorch_finds_the_backend_by_its_name():
    module, x = nn.Linear(4, 2), torch.randn(3, 4)
    y = torch.compile(module, backend="neonish", options={"backend": "cpu"})(x)
    close(y, module(x))
    assert y.grad_fn.name() == "NeonishCallBackward"


def test_noise_follows_manual_seed_and_backward_has_the_same_mask(backend_name):
    def noisy(x):
        heads = x.view(1, 2, 25, 8)
        attended = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
        paths = x.new_empty(400).bernoulli_(0.25)
        return F.dropout(x, 0.25), attended, paths, torch.randn_like(x), torch.rand(400)

    function = compiled(noisy, backend=start_backend(backend_name))
    x, runs = torch.ones(400, requires_grad=True), []
    for seed in (0, 0, None, 1):
        if seed is not None:
            torch.manual_seed(seed)
        runs.append(function(x))
    for first, same, later, other in zip(*runs, strict=True):
        assert first.equal(same) and not first.equal(later) and not first.equal(other)
    means = [y.mean().item() for y in runs[0]]
    assert means == pytest.approx([1, 1, 0.25, 0, 0.5], abs=0.15)
    close(torch.autograd.grad(runs[0][0].sum(), x)[0], runs[0][0])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


def _clamps_under_no_grad(m, x):
    y = m.a(x)
    with torch.no_grad():
        y.clamp_(-0.1, 0.1)
    return m.b(y)


def _under_autocast(m, x):
    with torch.autocast("cpu"):
        return m.a(x).float()


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda m, x: m.b(torch.erfc(m.a(x))).erfc(), r"aten.erfc runs in PyTorch, and takes \d+%"),
        (lambda m, x: m.b(Reversed.apply(m.a(x))), "autograd_function_apply"),
        (lambda m, x: F.embedding((x > 0).long(), m.a.weight, scale_grad_by_freq=True), "by_freq"),
        (_clamps_under_no_grad, "100% of its time.*clamp_"),
        (_under_autocast, "bfloat16"),
    ],
)
def test_what_is_lacking_runs_in_pytorch_with_one_warning(function, named):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SlowPathWarning)
        agree(Lambda(function), lambda *args: [one_step(*args), one_step(*args)], strict=False)
    (warning,) = (one for one in caught if one.category is SlowPathWarning)
    assert re.search(named, str(warning.message))
    with pytest.raises(NotImplementedError, match="strict"):
        one_step(compiled(Lambda(function)), None)


@pytest.mark.filterwarnings("ignore:.*checkpoint:neonish.SlowPathWarning")
def test_checkpointing_repeats_the_forward_mask():
    from torch.utils.checkpoint import checkpoint

    x = torch.ones(100, requires_grad=True)
    inside = compiled(lambda x: checkpoint(F.dropout, x, use_reentrant=False), strict=False)
    for y in (inside(x), checkpoint(compiled(F.dropout), x, use_reentrant=True)):
        x.grad = None
        y.sum().backward()
        assert 0 in y and x.grad.equal(y)


def test_a_checkpoint_around_a_compiled_block_frees_its_arena_and_runs_it_again():
    from torch.utils.checkpoint import checkpoint

    from neonish.imperative.two_part import PausedCall

    def use(function, module):
        y = torch.randn(6, 4, requires_grad=True)
        for _ in range(3):
            y = checkpoint(function, y, use_reentrant=False)
        gc.collect()
        waiting = [one for one in gc.get_objects() if type(one) is PausedCall]
        y.sin().sum().backward(retain_graph=True)
        y.cos().sum().backward()
        return y, len(waiting)

    agree(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), use)


def test_other_hooks_on_saved_tensors_get_what_pytorch_would_save():
    def use(function, module):
        packed = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: packed.append(x.shape) or x.detach().half(), torch.Tensor.float
        ):
            y = function(torch.randn(6, 4))
        y.sum().backward()
        return y, packed

    with pytest.warns(SlowPathWarning, match="saved tensors"):
        agree(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), use, strict=False)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_updates_its_vectors(wrap):
    def use(function, module):
        for _ in range(2):
            function(torch.randn(2, 3, 4, 4)).sin().sum().backward()

    agree(nn.Sequential(wrap(nn.Conv2d(3, 4, 3))), use)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, t: F.binary_cross_entropy(x.sigmoid(), t),
        lambda x, t: F.binary_cross_entropy_with_logits(x, t, pos_weight=t[0] + 1),
        lambda x, t: F.kl_div(x.log_softmax(1), t, reduction="batchmean"),
    ],
)
def test_losses_agree_where_they_saturate(loss):
    def gradient(function):
        x = torch.tensor([[-200.0, -30, -17, 0, 17, 200]] * 3, requires_grad=True)
        y = function(x, torch.tensor([[0.0], [0.3], [1]]).expand(3, 6))
        return y, torch.autograd.grad(y, x)

    close(gradient(compiled(loss)), gradient(loss))


def test_a_write_to_aliased_inputs_is_left_to_pytorch():
    def function(a, b):
        a.add_(1)
        return b * 2

    x, fast = torch.zeros(4), compiled(function, strict=False)
    assert fast(torch.zeros(4), torch.zeros(4)).tolist() == [0] * 4
    with pytest.warns(SlowPathWarning, match="shares memory"):
        assert fast(x, x[:]).tolist() == [2] * 4


def test_a_second_derivative_is_refused():
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(compiled(torch.tanh)(x).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("wrong", "phase"),
    [(lambda x: ops.relu(x) * 1.05, "fprop"), (lambda x: ops.detach(ops.relu(x) - x) + x, "bprop")],
)
def test_a_wrong_translation_is_caught_and_named(monkeypatch, wrong, phase):
    from neonish.pytorch.table import TABLE

    monkeypatch.setitem(TABLE, torch.ops.aten.relu.default, wrong)
    module = nn.ModuleDict({"body": convnet()})
    with pytest.raises(NumericalError, match=r"aten.relu in module 'm.body.2'") as caught:
        compiled(lambda m, x: m.body(x))(module, torch.randn(4, 3, 8, 8))
    assert (caught.value.phase, caught.value.blame) == (phase, "backend")
    assert module.body[1].num_batches_tracked == 0 and not module.body[1].running_mean.any()


def test_a_wrong_kernel_is_caught_and_named(cpu):
    cpu.override("linear", lambda x, w, b: 1.01 * x @ w.T + b)
    with pytest.raises(NumericalError, match="layer 'b', fprop, linear"):
        compiled(Lambda(lambda m, x: m.b(x)), backend=cpu)(torch.randn(3, 4))


def test_the_guard_names_the_module_of_a_nan():
    module = Lambda(lambda m, x: m.b(m.a(x)))
    function, x = compiled(module), torch.randn(3, 4)
    function(x)
    module.b.bias.data[0] = np.nan
    with pytest.raises(NumericalError, match="'b'"):
        function(x)
    with unchecked():
        assert function(x).isnan().any()


def test_a_bad_index_is_an_error():
    function = compiled(nn.Embedding(4, 2))
    function(torch.tensor([3]))
    with pytest.raises(ValueError, match="id 4"):
        function(torch.tensor([4]))


def test_inference_mode():
    module, x = convnet().eval(), torch.randn(2, 3, 8, 8)
    with torch.inference_mode():
        close(compiled(module)(x * 1), module(x))


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="not 'strcit'"):
        compiled(nn.Linear(2, 2), strcit=True)(torch.ones(2))


def test_importing_neonish_does_not_import_pytorch():
    code = "import sys, neonish.pytorch; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_gradients_at_kinks_and_ties_are_pytorchs():
    def kinks(x):

        tied = (x - x.detach() % 4).view(1, 1, 4, 4)
        return (
            *(F.relu(x), F.relu6(x), F.hardtanh(x), F.hardswish(x), F.hardsigmoid(x), x.abs()),
            *(F.leaky_relu(x), F.elu(x, 2.0), F.threshold(x, 1, 5), x.maximum(-x), x**2, x**0),
            *(x.clamp(-1, 2), x.clamp(min=0), x.clamp_max(0), x.clamp(-x.abs(), x * 0 + 1)),
            *(tied.amax(3), tied.max(3).values, tied.max(), tied.std(3), (tied * 0).norm(dim=3)),
            *(F.max_pool2d(tied, 2), F.adaptive_max_pool2d(tied, 1), tied.sort(stable=True).values),
        )

    x = torch.arange(-8.0, 8.0, requires_grad=True)
    with unchecked():
        outcomes = [
            {i: torch.autograd.grad(y.sum(), x, retain_graph=True) for i, y in enumerate(f(x))}
            for f in (compiled(kinks), kinks)
        ]
    close(*outcomes)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_returned_activation_gets_all_of_its_gradient(order):
    def use(function, module):
        seen = []
        module[2].register_forward_hook(lambda *call: seen.append(call[-1]))
        y = function(torch.randn(2, 3, 4, 4).contiguous(memory_format=order))
        (activation,) = seen
        activation.retain_grad()
        saliency = torch.autograd.grad(y[0, 0] + activation.sum(), activation, retain_graph=True)
        y.square().sum().backward()
        return saliency, activation.grad

    agree(convnet(), use)


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda part: part.register_forward_hook(lambda _, x, y: y * 3),
        lambda part: part.register_forward_pre_hook(lambda _, x: x[0] * 3),
        lambda part: part.register_full_backward_hook(lambda _, dx, dy: (dx[0] * 3,)),
    ],
)
def test_a_hook_counts_from_when_it_is_added_until_it_is_removed(add_hook):
    def use(function, module):
        before = one_step(function, module)
        with add_hook(module.a):
            during = one_step(function, module)
        return before, during, one_step(function, module)

    agree(Lambda(lambda m, x: m.b(m.a(x))), use, strict=False)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        ("forward_hook", lambda _, x, y: y * 3),
        ("forward_pre_hook", lambda _, x: x[0] * 3),
        ("full_backward_hook", lambda _, dx, dy: (dx[0] * 3,)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*global hooks", "ignore::neonish.SlowPathWarning")
def test_a_global_hook_counts_from_when_it_is_added(kind, hook, whole):
    def added(acts):
        return getattr(nn.modules.module, f"register_module_{kind}")(
            lambda m, *rest: hook(m, *rest) if acts and isinstance(m, nn.Linear) else None
        )

    def use(function, module):
        seen = [one_step(function, module)]
        for acts in (True, False):
            with added(acts):
                seen.append(one_step(function, module))
        return seen, one_step(function, module)

    agree(nn.Linear(4, 4) if whole else Lambda(lambda m, x: m.b(m.a(x))), use, strict=False)


def _a_tensor_and_its_views(m, x):
    y = m.a(x)
    left, right = y.chunk(2, 1)
    turned = left.t()
    return m.b(y).sum() + (turned @ right).square().sum() + left.sin().sum(), y, left, turned


def _two_views_alone(m, x):
    y = m.a(x).add_(1)
    return (top := y[0]).exp().sum() + (rest := y[1:]).cos().sum() + y.sum(), top, rest


def _a_view_of_an_input(m, x):
    return m.a(row := x[1]).square().sum(), row


@pytest.mark.parametrize(
    "function", [_a_tensor_and_its_views, _two_views_alone, _a_view_of_an_input]
)
def test_a_returned_view_gets_all_of_its_gradient(function):
    def use(function, module):
        loss, *parts = function(torch.randn(3, 4, requires_grad=True) * 1)
        for part in parts:
            part.retain_grad()
        (loss + sum(part.square().sum() for part in parts)).backward()
        return [part.grad for part in parts]

    agree(Lambda(function), use)


def test_a_view_of_a_changed_input_that_is_read_and_returned_is_left_to_pytorch():
    function = compiled(Lambda(lambda m, x: _a_view_of_an_input(m, x.mul_(2))))
    with pytest.raises(NotImplementedError, match="a view of an input that it changes"):
        function(torch.randn(3, 4, requires_grad=True) * 1)


def test_outputs_that_share_no_history_each_have_a_backward_pass():
    def use(function, module):
        actor, critic = function(torch.randn(3, 4))
        for y, part in ((actor, module.a), (critic, module.b)):
            y.square().sum().backward()
            torch.optim.SGD(part.parameters(), lr=0.1).step()
        with pytest.raises(RuntimeError, match="retain_graph"):
            critic.sum().backward()

    agree(Lambda(lambda m, x: (m.a(x).tanh(), m.b(x).tanh())), use)


def test_a_gradient_that_cancels_to_zero_is_no_wrong_translation():
    agree(Lambda(lambda m, x: (y := m.a(x)) - y.mean(0)), one_step)


def test_rounding_is_explained_without_a_copy_of_the_weights(monkeypatch):
    from neonish.pytorch import comparison

    copied, nudged = set(), comparison._nudged

    def noting(inputs, nudge):
        leaves = nudged(inputs, nudge)
        pairs = zip(inputs, leaves, strict=True)
        copied.update(x.shape for x, leaf in pairs if x.data_ptr() != leaf.data_ptr())
        return leaves

    monkeypatch.setattr(comparison, "_nudged", noting)
    compiled(Lambda(lambda m, x: (y := m.a(x)) - y.mean(0)))(torch.randn(99, 4))
    assert copied == {(4,), (99, 4)}


def test_a_weight_that_is_read_detached_may_not_change_before_backward():
    module = Lambda(lambda m, x: (m.a(x) @ m.b.weight.detach(), m.b(x)))
    y, _ = compiled(module)(torch.randn(3, 4))
    with torch.no_grad():
        module.b.weight.add_(1)
    with pytest.raises(RuntimeError, match="between forward and backward"):
        y.sum().backward()
