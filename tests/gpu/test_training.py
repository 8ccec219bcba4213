"""Whole steps: against `cpu`, as graphs, and in every precision."""

import numpy as np
import pytest

import neonish
from neonish import SlowPathWarning, ops
from neonish.backends.gpu.native import LibraryError
from neonish.compiler.function import CompiledFunction
from neonish.core.context import context
from neonish.data import ArrayIterator
from neonish.optimizers.schedules import Progress
from neonish.training.loss_scale import (
    INITIAL_SCALE,
    LARGEST_SCALE,
    STEPS_BEFORE_GROWING,
    LossScale,
)
from neonish.training.step import TrainingStep
from neonish.transforms import Misclassification
from tests.conftest import start_backend
from tests.gpu import models
from tests.gpu.emulator.device import HostDevice

#: A cost is within a few roundings of the float32 one: (at least, at most), as a share of it.
COST_ERRORS = {"fp32": (0, 2e-5), "tf32": (2e-6, 5e-3), "fp16": (2e-6, 5e-3), "bf16": (2e-5, 3e-2)}


def prepared_step(backend, model):
    data = models.images()
    model.initialize(data)
    step = TrainingStep(model, backend=backend, **models.training())
    return step, *step.prepare(next(data.batches()), Progress(0, 0))


@pytest.mark.parametrize("precision", COST_ERRORS)
def test_training_follows_cpu_as_closely_as_the_precision_allows(make_gpu, precision):
    def run(backend):
        with backend:
            model, data = models.convnet(), models.images()
            costs = models.fit(model, data, epochs=2)
            return model, np.array(costs), model.get_outputs(data)

    _, expected, expected_outputs = run(start_backend("cpu"))
    backend = make_gpu(precision=precision)
    model, costs, outputs = run(backend)
    least, most = COST_ERRORS[precision]
    error = np.abs(costs / expected - 1).max()
    assert error <= most
    # A card is free to keep float32 for TF32, as it does for small problems.
    assert error >= least or (precision == "tf32" and not isinstance(backend.device, HostDevice))
    np.testing.assert_allclose(outputs, expected_outputs, atol=2 * most)
    assert {str(tensor.dtype) for tensor in (*model.parameters(), outputs)} == {"float32"}


@pytest.mark.parametrize("precision", COST_ERRORS)
def test_the_checker_passes_every_node(make_gpu, precision):
    backend = make_gpu(precision=precision)
    model, data = models.convnet(), models.images()
    report = neonish.check(model, data, backends=[backend], steps=2, **models.training())
    assert report.ok, str(report)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_images_and_their_gradients_are_stored_in_16_bits(make_gpu, precision):
    _, program, _ = prepared_step(make_gpu(precision=precision), models.convnet())
    made = [value for one in program.plan.launchers for value in one.node.outputs]
    images = [
        v for v in made if v.shape[:2] == (8, 10) and v.ndim == 4 and v.dtype.kind not in "bu"
    ]
    assert len(images) > 10 and {value.dtype.itemsize for value in images} == {2}


def test_an_overflow_in_fp16_halves_the_scale_and_skips_the_step(make_gpu):
    model = models.convnet()
    step, program, arrays = prepared_step(make_gpu(precision="fp16"), model)
    weights = model.parameters()[0]
    before = weights.get()
    step.loss_scale.scale.set(2.0**30)
    program.run(arrays)
    assert step.loss_scale.scale.item() == 2.0**29 and not step.halted.item()
    np.testing.assert_array_equal(weights.get(), before)
    step.loss_scale.scale.set(INITIAL_SCALE)
    program.run(arrays)
    assert step.loss_scale.scale.item() == INITIAL_SCALE and (weights.get() != before).any()


@pytest.mark.parametrize(("scale", "then"), [(8.0, 16.0), (LARGEST_SCALE, LARGEST_SCALE)])
def test_the_loss_scale_grows_after_a_calm_run_up_to_a_limit(cpu, scale, then):
    state = LossScale(cpu)
    state.scale.set(scale)
    state.calm_steps.set(STEPS_BEFORE_GROWING - 2)
    step = CompiledFunction(lambda no: state.adapt(context.trace, no, active=~no), cpu)
    for expected in (scale, then, then):
        step(np.array(False))
        assert state.scale.item() == expected


def test_the_passes_fuse(make_gpu):
    _, program, _ = prepared_step(make_gpu(), models.convnet())
    plan = str(program.plan)
    for fused in ("batch_norm+add+relu", "max_pool2d+max_pool_index", "c1_Rectlin: add+relu"):
        assert fused in plan
    assert "[reference]" not in plan


def test_a_step_is_one_graph_and_waits_for_nothing(make_emulated):
    backend = make_emulated(device=HostDevice())
    _, program, arrays = prepared_step(backend, models.convnet())
    for _ in range(5):  # a direct run, the capture, and until the batches' slots are all there
        program.run(arrays)
    counts = backend.device.counts
    counts.clear()
    program.run(arrays)
    report = backend.read_later(program.results[0])
    assert counts["graph launches"] == 1
    assert counts["direct launches"] == len(arrays)  # each array's copy out of its slot
    assert counts["bytes down"] == program.results[0].value.nbytes()
    assert counts["host waits"] == counts["allocations"] == counts["captures"] == 0
    assert not report.ready() and report.get()[0] > 0 and report.ready()


@pytest.mark.parametrize("evaluating", [False, True], ids=["fit", "eval"])
def test_the_host_runs_ahead_of_the_card(make_emulated, evaluating):
    counts, waits = make_emulated(device=HostDevice()).device.counts, []
    model, data = models.mlp(), models.images(samples=12, batch_size=2)
    serve = data.batches

    def batches(*args, **kwargs):
        for batch in serve(*args, **kwargs):
            waits.append(counts["host waits"])
            yield batch

    data.batches = batches
    model.eval(data, Misclassification()) if evaluating else models.fit(model, data)
    assert len(waits) >= 6 and len(set(waits[-4:])) == 1


def test_a_bad_label_is_named(make_gpu):
    make_gpu()
    X, labels = np.ones((8, 3, 8, 8), np.float32), np.array([0, 1, 2, 0, 1, 7, 0, 0], np.int32)
    with pytest.raises(ValueError, match="label 7 in row 5"):
        models.fit(models.mlp(), [(X, labels)])


def test_uint8_goes_to_the_card_as_it_is(make_emulated):
    backend = make_emulated(device=HostDevice())
    X = np.random.default_rng(0).integers(2, size=(16, 3, 8, 8), dtype=np.uint8)
    labels = np.zeros(16, np.int32)
    models.fit(models.mlp(), ArrayIterator(X, labels, nclass=models.CLASSES, batch_size=8))
    assert backend.device.counts["copy stream bytes"] == X.nbytes + labels.nbytes


def test_an_override_runs_between_two_graphs(make_gpu):
    backend = make_gpu()
    backend.override("relu", lambda x: np.maximum(x, 1))
    function = CompiledFunction(lambda x: ops.relu(x + x) + x, backend)
    for first in (-2, 0, 5):
        x = np.arange(first, first + 3, dtype=np.float32)
        np.testing.assert_array_equal(function(x).get(), np.maximum(2 * x, 1) + x)


def test_time_ms_runs_each_group_once(make_gpu):
    backend = make_gpu()
    total = backend.zeros(3)
    program = CompiledFunction(lambda x: total.set(total + x), backend).run(np.ones(3, np.float32))
    calls = [call for one in program.plan.launchers for call in one.calls]
    times = backend.time_ms([calls, [], calls])
    assert len(times) == 3 and times[0] > 0 and total.get().tolist() == [3, 3, 3]


def test_deterministic_runs_give_the_same_bits(make_gpu):
    def run():
        backend = make_gpu(deterministic=True)
        rng = np.random.default_rng(0)
        table = backend.array(rng.normal(size=(5, 3)))
        table.attach_grad()
        with neonish.autograd.record():
            rows = ops.embedding(backend.array(rng.integers(5, size=500)), table)
        rows.backward(backend.array(rng.normal(size=rows.shape)))
        return table.grad.get().tobytes(), models.fit(models.convnet(), models.images(samples=16))

    first = run()
    ops.relu(ops.full(1, 0.0))  # the emulator reverses the order of threads with each launch
    assert run() == run() == first


@pytest.mark.parametrize(
    ("options", "chosen"),
    [({}, [1, 0, 0]), ({"deterministic": True}, [1, 1, 1]), ({"precision": "bf16"}, [1, 1, 1])],
)
def test_cudnn_is_held_to_plain_float32_sums_of_products(make_emulated, options, chosen):
    backend = make_emulated(device=HostDevice(), **options)
    models.fit(models.convnet(), models.images(samples=8))
    used = {(call.direction, call.algorithm) for call in backend.device.libraries["cudnn"].calls}
    assert used == set(zip(["Forward", "BackwardData", "BackwardFilter"], chosen, strict=True))


def test_an_algorithm_that_cudnn_refuses_at_launch_gives_way_to_the_next(make_emulated):
    with start_backend("cpu"):
        expected = models.fit(models.convnet(), models.images(samples=24))
    cudnn = make_emulated(device=HostDevice()).device.libraries["cudnn"]
    cudnn.refused_at_launch = {("Forward", 1), ("BackwardFilter", 0)}  # the first needs less room
    np.testing.assert_allclose(models.fit(models.convnet(), models.images(24)), expected, 2e-5)
    cudnn.refused_at_launch.add(("Forward", 0))
    with pytest.raises(LibraryError, match="cudnnConvolutionForward failed for Problem"):
        models.fit(models.convnet(), models.images(samples=4, batch_size=4))


def test_what_the_libraries_refuse_runs_on_our_kernels_with_a_warning(make_emulated):
    with start_backend("cpu"):
        expected = models.fit(models.convnet(), models.images(samples=16))
    device = HostDevice()
    for library in device.libraries.values():
        library.refuses = True
    make_emulated(device=device)
    with pytest.warns(SlowPathWarning, match="(cuDNN|cuBLASLt) has no usable algorithm") as warned:
        costs = models.fit(models.convnet(), models.images(samples=16))
    assert any("conv2d in layer 'c1'" in str(warning.message) for warning in warned)
    np.testing.assert_allclose(costs, expected, rtol=2e-5)
