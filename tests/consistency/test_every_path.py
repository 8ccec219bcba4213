"""The guard and the audit outside `fit`: inference, generation, and loops written by hand."""

import numpy as np
import pytest

from neonish import (
    NumericalError,
    SlowPathWarning,
    Trainer,
    autograd,
    hybridize,
    kvstore,
    ops,
    unchecked,
)
from neonish.layers import GPT, Activation, Layer, Linear
from neonish.models import Model, generate
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import Accuracy, Softmax
from tests.consistency import planting
from tests.consistency.problems import small_problem


def loop(model, cost, optimizer, wrap=lambda step: step):
    trainer = Trainer(model, optimizer)

    def step(x, t):
        with autograd.record():
            loss = cost(model(x), t)
        loss.backward()
        trainer.step()
        return loss

    return wrap(step)


#: Each takes a model, a cost and an optimizer, and gives a function of one batch.
PATHS = {
    "eval": lambda model, *_: lambda x, t: model.eval((x, t), Accuracy()),
    "get_outputs": lambda model, *_: lambda x, t: model.get_outputs(x),
    "Trainer": loop,
    "hybridized step": lambda *problem: loop(*problem, hybridize),
    "hybridized model": lambda model, *rest: loop(model.hybridize(), *rest),
}
TRAINING = list(PATHS)[2:]


def start(path):
    """A model, the path's function, and a batch."""
    model, data, cost, optimizer = small_problem()
    model.initialize(data)
    x, t = next(data.batches())
    return model, PATHS[path](model, cost, optimizer), (np.array(x), np.array(t))


def failure(model, call, *batch):
    """The error that a call raises, without changing a weight."""
    before = [param.get() for param in model.parameters()]
    with pytest.raises(NumericalError) as caught:
        call(*batch)
    assert all(map(np.array_equal, before, (param.get() for param in model.parameters())))
    assert f"backend {model.be.name}" in str(caught.value)
    return caught.value


@pytest.mark.parametrize("path", PATHS)
def test_a_wrong_kernel_is_named_at_the_first_call(backend, path):
    model, call, batch = start(path)
    planting.plant(backend, "conv2d", "c1", "fprop", planting.scaled(1.001))
    error = failure(model, call, *batch)
    assert (error.blame, error.phase, error.fault.op) == ("backend", "fprop", "conv2d")
    assert "c1" in error.layer.split("+") and "(planted)" in error.fault.kernel


@pytest.mark.parametrize("path", TRAINING)
@pytest.mark.parametrize(("op", "phase"), [("matmul", "bprop"), ("multiply", "update")])
def test_a_wrong_gradient_or_update_is_named(backend, path, op, phase):
    model, call, batch = start(path)
    planting.plant(backend, op, "out", phase, planting.scaled(1.5))
    error = failure(model, call, *batch)
    assert (error.blame, error.phase) == ("backend", phase) and "out" in error.layer


@pytest.mark.parametrize("path", PATHS)
def test_a_nan_that_a_kernel_makes_later_is_traced_to_it(backend, path):
    model, call, batch = start(path)
    broken = []
    planting.plant(backend, "linear", "out", "fprop", lambda y: y * np.nan if broken else y)
    for _ in range(4):
        call(*batch)
    broken.append(True)
    error = failure(model, call, *batch)
    assert (error.blame, error.fault.op) == ("backend", "linear") and "out" in error.layer


@pytest.mark.parametrize("path", PATHS)
def test_a_nan_in_the_input_is_blamed_by_row_and_the_next_batch_is_fine(backend, path):
    model, call, (x, t) = start(path)
    call(x, t)
    before, bad = model.state_dict(), x.copy()
    bad[3, 1, 2, 4] = np.nan
    error = failure(model, call, bad, t)
    assert (error.blame, error.row) == ("data", 3) and "[1, 2, 4]" in str(error)
    np.testing.assert_equal(model.state_dict(), before)
    call(x, t)


@pytest.mark.parametrize("path", PATHS)
def test_a_weight_that_is_not_finite_is_named(cpu, path):
    model, call, batch = start(path)
    model.named_tensors()["out.W"].set(np.nan)
    with pytest.raises(NumericalError, match="'W' of layer 'out'") as caught:
        call(*batch)
    assert caught.value.blame == "model"


def test_a_bad_row_is_counted_from_the_start_of_the_data(make_backend):
    make_backend(batch_size=4)
    model, x = Model([Linear(2), Activation(Softmax())]), np.ones((12, 3), np.float32)
    x[9, 1] = np.nan
    for call in (lambda: model.get_outputs(x), lambda: model.eval((x, [0] * 12), Accuracy())):
        with pytest.raises(NumericalError, match="row 9 of the data"):
            call()


def test_the_rotation_finds_a_fault_that_begins_later(cpu):
    model, call, batch = start("get_outputs")
    broken = []
    planting.plant(cpu, "linear", "out", "fprop", lambda y: y * 1.001 if broken else y)
    call(*batch)
    broken.append(True)
    with pytest.raises(NumericalError, match="layer 'out'"):
        for _ in range(30):
            model.inference()._outputs.checks.audit.elapse(60)
            call(*batch)


def test_a_plan_for_a_new_shape_is_audited_too(cpu):
    model, call, (x, t) = start("get_outputs")
    cpu.override("relu", lambda x: np.maximum(x, 0) * (1.001 if len(x) == 3 else 1))
    call(x, t)
    assert failure(model, call, x[:3], t).layer == "c1_Rectlin"


def test_an_infinity_is_a_result_unless_a_kernel_is_wrong(backend):
    assert hybridize(ops.log)(backend.zeros(2)).get().tolist() == [-np.inf] * 2
    broken, negated = [], hybridize(ops.negative)
    backend.override("negative", lambda x: -x * (np.inf if broken else 1))
    negated(np.ones(2))
    broken.append(True)
    with pytest.raises(NumericalError, match="the kernel's result is wrong"):
        negated(np.ones(2))


def test_a_nan_is_a_result_where_that_is_asked_for(cpu):
    root = hybridize(ops.sqrt)
    with pytest.raises(NumericalError, match=r"hybridized sqrt: .* from sqrt .* model is to blame"):
        root(np.array([-1.0]))
    with unchecked():
        assert np.isnan(float(root(np.array([-1.0]))))


def test_a_gradient_that_is_not_finite_changes_nothing_and_is_discarded(cpu):
    w = cpu.array([0.0, 4.0])
    w.attach_grad("add")
    trainer = Trainer(w, GradientDescentMomentum(1, 0))

    def step(function):
        with autograd.record():
            loss = function(w).sum()
        loss.backward()
        trainer.step()

    with pytest.raises(NumericalError, match="gradient of a tensor"):
        step(ops.sqrt)
    step(lambda w: 2 * w)
    assert (w.get().tolist(), trainer.step_count) == ([-2, 2], 1)


def test_a_kvstore_refuses_a_gradient_that_is_not_finite(cpu):
    store, out = kvstore.create(), [cpu.zeros(1), cpu.zeros(1)]
    store.init(["a", "b"], out)
    store.set_optimizer(GradientDescentMomentum(1, 0))
    store.push(["a", "b"], [cpu.array([np.nan]), cpu.array([1.0])])
    with pytest.raises(NumericalError, match=r"kvstore.push\('a'\)"):
        store.barrier()
    store.pull(["a", "b"], out)
    assert [float(x) for x in out] == [0, -1]


def language_model(*more):
    return Model([GPT(11, 8, 2, 1, 16, name="gpt"), *more], (16,))


def test_generate_names_a_wrong_kernel(backend):
    model = language_model()
    planting.plant(backend, "layer_norm", "gpt_norm", "fprop", planting.scaled(1.01))
    error = failure(model, lambda: list(generate(model, [1, 2], 3)))
    assert (error.step, error.layer, error.blame) == ("generate", "gpt_norm", "backend")


def test_greedy_generation_does_not_hide_a_nan(cpu):
    model = language_model()
    model.named_tensors()["gpt_block0.b_down"].set(np.nan)
    with pytest.raises(NumericalError, match="'b_down' of layer 'gpt_block0'"):
        list(generate(model, [1, 2], 3, temperature=0))


def test_generate_follows_the_whole_model(cpu):
    class Only(Layer):
        def forward(self, x):
            return ops.where(np.arange(11) == 7, x, -np.inf)

    for head in ([Only()], [Only(), Activation(Softmax())]):
        with pytest.warns(SlowPathWarning, match="no KV cache, since layer 'Only_0'"):
            assert list(generate(language_model(*head), [1, 2], 3, temperature=5)) == [7] * 3
