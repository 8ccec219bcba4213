"""Gradients stay where the plan made them, unless that would cost memory or a wrong value."""

import numpy as np
import pytest

from tests.conftest import start_backend

torch = pytest.importorskip("torch")

from tests.pytorch.test_compile import Lambda, _fresh, agree, close, compiled  # noqa: E402, F401

nn, F = torch.nn, torch.nn.functional


def wide():
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Dropout(0.25), nn.Linear(256, 8))


@pytest.fixture
def arenas(monkeypatch):
    """The address of each arena that is allocated."""
    from neonish.compiler.workspace import Workspace

    seen, arena_for = {}, Workspace.arena_for

    def noting(workspace, plan):
        arena = arena_for(workspace, plan)
        seen[arena.address] = arena
        return arena

    monkeypatch.setattr(Workspace, "arena_for", noting)
    return seen


def lies_in(arenas, x):
    return any(0 <= x.data_ptr() - address < one.nbytes for address, one in arenas.items())


def test_gradients_are_not_copied_and_the_arena_is_used_again(arenas):
    module = wide()
    function = compiled(module, backend=start_backend("mkl"))
    for _ in range(3):
        module.zero_grad()
        function(torch.randn(5, 64)).sum().backward()
        assert all(lies_in(arenas, p.grad) for p in module.parameters())
    assert len(arenas) == 1


@pytest.mark.parametrize("habit", ["late zero_grad", "accumulation", "zeros", "kept", "grad"])
def test_gradients_that_outlive_their_step_keep_their_values(arenas, habit):
    def use(function, module):
        kept = []
        for step in range(8):
            if habit in ("kept", "zeros") or (habit == "accumulation" and step % 2 == 0):
                module.zero_grad(set_to_none=habit != "zeros")
            loss = function(torch.randn(5, 64)).square().sum()
            if habit == "late zero_grad":
                module.zero_grad()
            if habit == "grad" and step:
                kept += torch.autograd.grad(loss, list(module.parameters()))
            else:
                loss.backward()
            kept += [module[0].weight.grad.numpy()] * (habit == "kept")
        return kept

    agree(wide().eval(), use, backend=start_backend("mkl"))
    assert len(arenas) <= 2 + (habit == "grad")


@pytest.mark.backends("gpu-emulated")
def test_a_backend_with_memory_of_its_own_copies_all():
    def use(function, module):
        for _ in range(2):
            function(torch.randn(3, 4)).square().sum().backward()

    module = Lambda(lambda m, x: m.a(x) * m.state.add_(1).clone())
    agree(module, use, backend=start_backend("gpu-emulated"))


def test_two_parameters_with_one_gradient_get_a_copy_each():
    def use(function, module):
        function(torch.randn(3, 4)).square().sum().backward()
        module.a.bias.grad.zero_()

    agree(Lambda(lambda m, x: x * (m.a.bias + m.b.bias)), use)


def test_graphs_that_dynamo_has_replaced_hold_no_arena(arenas):
    module = Lambda(lambda m, x: m.a(x) * m.factor)
    function = compiled(module, dynamic=False, backend=start_backend("mkl"))
    for module.factor in (1, 2, 3):
        module.zero_grad()
        function(torch.randn(3, 4)).sum().backward()
    assert len(arenas) == 1


def test_discarding_spares_what_is_kept(cpu):
    from types import SimpleNamespace

    from neonish.compiler.workspace import Workspace
    from neonish.core.graph import Value

    class Plan(SimpleNamespace):
        __hash__ = object.__hash__

    workspace = Workspace(cpu)
    arena = workspace.arena_for(Plan(arena_bytes=1 << 20))
    contents = cpu.borrow(arena, Value((1 << 20,), np.dtype(np.uint8)))
    contents[...] = 1
    workspace.discard(but=[arena.part(500_000, 70_000), arena.part(100, 10)])
    assert contents[100:110].all() and contents[500_000:570_000].all()
    assert not contents[80_000:420_000].any() and not contents[650_000:950_000].any()


def test_rematerialized_gradients_are_the_same_with_few_runs(monkeypatch):
    from neonish.pytorch import rematerialization

    monkeypatch.setattr(rematerialization, "LEAST_BYTES", 0)
    x, runs = torch.randn(50, requires_grad=True), []

    def chain():
        runs.append(y := x)
        for _ in range(60):
            y = F.dropout(y, 0.01).sin() + x
        return y.sum()

    torch.manual_seed(1)
    expected = torch.autograd.grad(chain(), x)
    torch.manual_seed(1)
    close(torch.autograd.grad(rematerialization.rematerialized(chain, [x]), x), expected)
    assert 6 <= len(runs) <= 9


def test_a_sketch_shows_one_wrong_element_of_a_large_gradient(monkeypatch):
    from neonish import NumericalError, ops
    from neonish.pytorch.table import TABLE

    def wrong(x):
        off = ops.where(x.backend.array(np.arange(x.size)) == 12_345, 10.0, 0.0)
        return ops.relu(x) + (x - ops.detach(x)) * off

    monkeypatch.setitem(TABLE, torch.ops.aten.relu.default, wrong)
    with pytest.raises(NumericalError, match="wrong gradient"):
        compiled(F.relu)(torch.randn(50_000, requires_grad=True))
