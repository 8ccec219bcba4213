"""Few launches: what shares one, that it computes the same, and that a fault keeps its layer."""

import numpy as np
import pytest

from neonish import NumericalError, ops
from neonish.compiler.function import CompiledFunction
from neonish.compiler.fuse_horizontally import FUSED_HORIZONTALLY, fuse_horizontally, parts_of
from neonish.consistency.reproducer import replay, save_reproducer
from neonish.core.op import OPS
from neonish.core.trace import trace
from tests.consistency import planting
from tests.gpu import models, survey


@pytest.mark.parametrize(
    ("name", "most"), [("resnet20", 194), ("resnet50", 452), ("gpt-mini", 220)]
)
def test_the_launches_of_a_bf16_step(name, most):
    plan = survey.plans_of_workload(name, "bf16")[0]
    assert sum(len(one.calls) for one in plan.launchers) <= most
    weights = {tensor.buffer.address for tensor in plan.state if tensor.ndim > 1}
    updates = [o for o in plan.launchers if weights & {b.address for b in o.operands.outputs}]
    assert [len(one.calls) for one in updates] == [1]
    casts = [one for one in plan.launchers if one.node.origin.phase == "fprop" and one.calls]
    casts = [one for one in casts if all(m.op in ("cast", "convert") for m in one.node.members)]
    assert not any(weights & {b.address for b in one.operands.inputs} for one in casts)


def test_inference_packs_and_casts_its_weights_once():
    plan = survey.plans_of_workload("resnet20", "bf16")[1]
    assert not any("filter" in one.kernel.name for one in plan.launchers if one.calls)


def test_tensors_of_any_size_are_updated_in_one_launch(make_gpu):
    backend, rng = make_gpu(), np.random.default_rng(0)
    arrays = [rng.normal(size=size).astype(np.float32) for size in (3, 1024, 1025, (7, 301), 2)]
    tensors = [backend.array(array) for array in arrays]

    def update(rate):
        for i, tensor in enumerate(tensors):
            tensor.set(tensor * rate + i)

    program = CompiledFunction(update, backend).run(np.array(3, np.float32))
    assert [len(one.calls) for one in program.plan.launchers] == [1]
    for i, (tensor, array) in enumerate(zip(tensors, arrays, strict=True)):
        np.testing.assert_array_equal(tensor.get(), array * np.float32(3) + np.float32(i))


def test_no_part_overwrites_what_another_reads(make_gpu):
    backend, ramp = make_gpu(), np.arange(3000, dtype=np.float32)
    a, b = backend.array(ramp), backend.array(-2 * ramp)

    def step():
        new = a + b, b + a
        a.set(new[0] * 2), b.set(new[1] * 3)

    function = CompiledFunction(step, backend)
    assert any(one.node.op == FUSED_HORIZONTALLY for one in function.run().plan.launchers)
    function.run()
    assert (a.get() == -10 * ramp).all() and (b.get() == -15 * ramp).all()


def test_a_node_that_frees_memory_does_not_wait(cpu):
    state = cpu.zeros((300, 300))

    def step():
        sums = [ops.cumsum(state, 0) + ops.cumsum(state, 1) for _ in range(3)]
        state.set(ops.concatenate([ops.tanh(ops.cumsum(total, 0))[:100] for total in sums]))

    graph = fuse_horizontally(trace(cpu, step).graph, lambda node: OPS[node.op].elementwise)
    assert [len(parts_of(node)) for node in graph.nodes if node.members[0].op == "add"] == [1] * 3


@pytest.mark.parametrize(
    ("op", "phase", "kernel"),
    [
        ("subtract", "update", "elementwise"),
        ("cast", "fprop", "pack_filter"),
        ("cast", "update", "elementwise"),
        ("cast", "bprop", "unpack_filter"),
    ],
)
def test_a_fault_in_a_shared_launch_names_its_layer(make_gpu, tmp_path, op, phase, kernel):
    backend = make_gpu(precision="bf16")
    hit = planting.plant(backend, op, "c2", phase, planting.scaled(1.1))
    with pytest.raises(NumericalError) as raised:
        models.convnet().fit(models.images(samples=8), num_epochs=1, **models.training())
    fault = raised.value.fault
    assert any(len(parts_of(node)) > 1 for node in hit)
    assert (fault.layer, fault.phase, raised.value.blame) == ("c2", phase, "backend")
    assert fault.kernel.startswith(f"cuda:{kernel}") and fault.computes.count(op) == 1
    save_reproducer(fault, tmp_path / "fault.h5")
    assert replay(tmp_path / "fault.h5", backend=backend).first.layer == "c2"


def test_training_goes_on_without_a_wrong_shared_launch(make_gpu):
    make_gpu()
    expected = models.fit(models.convnet(), models.images(samples=16))
    backend = make_gpu()
    honest = backend.candidates
    planting.plant(backend, "subtract", "c2", "update", planting.scaled(1.1))
    planted = backend.candidates
    backend.candidates = lambda node, offered: (
        planted if node.op == FUSED_HORIZONTALLY else honest
    )(node, offered)
    options = {"num_epochs": 1, "on_fault": "fallback", **models.training()}
    with pytest.warns(Warning, match="layer 'c2'"):
        costs = models.convnet().fit(models.images(samples=16), **options).costs
    np.testing.assert_allclose(costs, expected, rtol=2e-5)
