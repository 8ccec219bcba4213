"""The plans of `mkl` really are fused, keep their layout, and reuse memory."""

import numpy as np
import pytest

from neonish import ops
from neonish.backends import gen_backend
from neonish.backends.host import view
from neonish.compiler import recompute
from neonish.compiler.function import CompiledFunction
from neonish.compiler.plan import optimise
from neonish.core.trace import trace
from neonish.layers import GeneralizedCost
from neonish.models.workloads import WORKLOADS
from neonish.optimizers.schedules import Progress
from neonish.transforms import CrossEntropyMulti


def chains(plan):
    return [tuple(member.op for member in one.node.members) for one in plan.launchers]


def training_plan(name):
    workload = WORKLOADS[name]
    model = workload.model()
    model.initialize(workload.in_shape)
    step = model.training_step(GeneralizedCost(CrossEntropyMulti()), workload.optimizer())
    return step.prepare(workload.random_data(2), Progress())[0].plan


def test_a_pooled_convolution_never_stores_its_large_image(mkl):
    plan = training_plan("mnist-cnn")
    found = chains(plan)
    assert found.count(("conv2d", "relu", "max_pool2d", "max_pool_index")) == 2
    assert found.count(("max_pool_grad", "conv_weight_grad")) == 2
    assert ("max_pool_grad", "conv_input_grad", "relu_grad", "sum") in found
    assert all(value.shape[2:] != (24, 24) for node in plan.graph.nodes for value in node.outputs)


def test_batch_norm_runs_inside_the_convolutions(mkl):
    found = chains(training_plan("resnet20"))
    assert found.count(("batch_norm", "relu", "conv2d", "batch_moments")) == 10
    assert found.count(("batch_norm", "add", "relu", "conv2d", "batch_moments")) == 6
    assert found.count(("batch_norm", "batch_norm", "add", "relu", "conv2d", "batch_moments")) == 2
    assert found.count(("conv2d", "batch_moments")) == 3  # the first, and two shortcuts
    alone = [c for c in found if "norm" in str(c) and not any(op.startswith("conv") for op in c)]
    assert alone == [
        ("batch_norm", "add", "relu"),
        ("broadcast_to", "relu_grad", "batch_norm_param_grads"),
    ]
    assert found.count(("convert",)) == 1  # into the classifier; its gradient is broadcast


def test_zeros_are_expected_after_a_relu_and_fewer_after_an_identity_shortcut(mkl):
    def blocks(x, w):
        first = ops.relu(ops.conv2d(x, w))
        return ops.conv2d(ops.relu(ops.conv2d(first, w) + first), w)

    graph = trace(mkl, blocks, np.ones((1, 2, 3, 3), "f4"), np.ones((2, 2, 1, 1), "f4")).graph
    hints = [node.attrs.get("x_zeros", 0) for node in optimise(graph, mkl).nodes]
    assert hints == pytest.approx([0, 0.5, 0.35], abs=0.01)


def test_an_overridden_op_is_not_fused(mkl):
    mkl.override("relu", lambda x: np.maximum(x, 0))
    found = chains(training_plan("mnist-cnn"))
    assert {chain for chain in found if "relu" in chain} == {("relu",)}


def test_a_result_overwrites_a_temporary_but_not_one_that_is_still_needed(mkl):
    def function(x):
        spent, needed = ops.transpose(x), ops.transpose(x * 3)
        return ops.transpose(ops.relu(spent)), ops.transpose(ops.relu(needed)) + needed

    x = np.array([[1, -2], [3, -4]], np.float32)
    program = CompiledFunction(function, mkl).run(x)
    relus = [one.operands for one in program.plan.launchers if one.node.op == "relu"]
    assert [o.inputs[0].address == o.outputs[0].address for o in relus] == [True, False]
    np.testing.assert_array_equal(program.results[1].get(), np.maximum(3 * x, 0) + 3 * x.T)


def test_a_large_network_recomputes_its_batch_norms_and_needs_less_memory(mkl, monkeypatch):
    def weights_and_bytes():
        workload = WORKLOADS["resnet20"]
        with gen_backend("mkl", rng_seed=0):
            model = workload.model()
            model.initialize(workload.in_shape)
            step = model.training_step(GeneralizedCost(CrossEntropyMulti()), workload.optimizer())
            program, arrays = step.prepare(batch, Progress())
            program.run(arrays)
            return [param.get() for param in model.parameters()], program.plan.arena_bytes

    batch = WORKLOADS["resnet20"].random_data(16)
    kept, kept_bytes = weights_and_bytes()
    monkeypatch.setattr(recompute, "LEAST_BYTES", 0)
    recomputed, fewer_bytes = weights_and_bytes()
    assert fewer_bytes < 0.85 * kept_bytes
    for ours, theirs in zip(recomputed, kept, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("channels", [1, 2, 17])
def test_an_elementwise_kernel_leaves_zeros_in_the_padding_of_the_channels(mkl, channels):
    y = ops.sigmoid(ops.conv2d(mkl.ones((2, 3, 4, 4)), mkl.ones((channels, 3, 1, 1))))
    assert y.layout == mkl.blocked
    assert np.count_nonzero(view(y.buffer, y.value, y.layout)) == y.size
