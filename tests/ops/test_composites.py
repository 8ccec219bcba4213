"""An op that is one definition gets everything else from it. Shape rules check every call."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from neonish import NumericalError, autograd, hybridize, ops
from neonish.backends import reference
from neonish.compiler.function import CompiledFunction
from neonish.core.decomposition import expand_composites
from neonish.core.dispatch import apply, apply_many
from neonish.core.graph import Graph, Node, Value
from neonish.core.op import OPS, define
from neonish.ops.rules import composite

X, WEIGHT = np.array([[3.0, 4], [1, -1]]), np.array([1.0, 2])
EXPECTED = X / np.sqrt([[12.5], [1]]) * WEIGHT


def normalise(x):
    return ops.rms_norm(x, 2, WEIGHT, eps=0)


def planned_ops(program):
    return {member.op for one in program.plan.launchers for member in one.node.members}


def test_a_plan_runs_the_parts(backend):
    program = CompiledFunction(normalise, backend).run(X)
    np.testing.assert_allclose(program.results[0].get(), EXPECTED, 1e-6)
    assert [node.op for node in program.traced.graph.nodes] == ["rms_norm"]
    assert "sum" in planned_ops(program) and "rms_norm" not in planned_ops(program)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_override_claims_the_whole_op_and_keeps_its_gradient(backend, compiled):
    def function(x):
        x.attach_grad()
        with autograd.record():
            y = normalise(x)
        return y, autograd.gradients(y, [x])[0]

    def kernel(x, weight, eps):
        calls.append(eps)
        return x / np.sqrt((x * x).mean(-1, keepdims=True)) * weight

    calls, run = [], CompiledFunction(function, backend) if compiled else function
    usual = [result.get() for result in run(backend.array(X))]
    backend.override("rms_norm", kernel)
    np.testing.assert_allclose([result.get() for result in run(backend.array(X))], usual, 1e-5)
    assert calls == [0]


def test_the_reference_follows_from_the_definition():
    np.testing.assert_allclose(reference.functions()["rms_norm"](X, WEIGHT, eps=0), EXPECTED, 1e-14)


@pytest.fixture
def nested():
    """A composite of a composite, which returns one value twice, and an input."""

    @composite("nested")
    def _(x, weight):
        y = apply("rms_norm", x, weight, eps=0.0) * 2
        return y, y, x

    yield
    del OPS["nested"]


def test_composites_nest_and_may_return_any_value(backend, nested):
    def function(x):
        y, again, same = apply_many("nested", x, backend.array(WEIGHT))
        return y + again, same

    for run in (function, CompiledFunction(function, backend)):
        results = [result.get() for result in run(backend.array(X))]
        np.testing.assert_allclose(results, [4 * EXPECTED, X], 1e-6)


def test_an_expansion_keeps_the_nodes_outputs_and_origin():
    x, weight, y = (Value(shape, np.dtype("float32")) for shape in ((3, 2), (2,), (3, 2)))
    node = Node("rms_norm", (x, weight), (y,), {"eps": 0.0})
    node = replace(node, origin=node.origin._replace(layers=("norm",)))
    graph = expand_composites(Graph((x, weight), (node,), (y,)))
    assert graph.nodes[-1].output is y and {n.origin.layer for n in graph.nodes} == {"norm"}


def value(*shape, dtype="float32"):
    return Value(shape, np.dtype(dtype))


IDS, IMAGE = value(2, dtype="int64"), value(1, 2, 4, 4)
WINDOW = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1)}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("reshape", [value(2, 3)], {"shape": (100,)}),
        ("reshape", [value(2, 3)], {"shape": (-2, -3)}),
        ("transpose", [value(2, 3)], {"axes": (0, 0)}),
        ("slice", [value(4)], {"start": (3,), "step": (1,), "shape": (2,)}),
        ("slice", [value(4)], {"start": (1,), "step": (-2,), "shape": (2,)}),
        ("unslice", [value(4)], {"start": (0,), "step": (2,), "shape": (6,)}),
        ("concatenate", [value(2), IDS], {"axis": 0}),
        ("concatenate", [value(2), value(2)], {"axis": 1}),
        ("add", [value(2)], {}),
        ("add", [value(2), IDS], {}),
        ("exp", [IDS], {}),
        ("where", [value(2)] * 3, {}),
        ("full", [], {"shape": (2,), "value": "text", "dtype": "float32"}),
        ("sum", [value(2)], {"axis": (1,)}),
        ("argmax", [value(2, 3)], {"axis": (0, 1)}),
        ("softmax", [value(2)], {"axis": -1}),
        ("take", [value(4), value(2)], {"axis": 0}),
        ("take_grad", [value(3), IDS], {"axis": 0, "shape": (5,), "skip": None}),
        ("put_rows", [value(4), IDS, IDS], {}),
        ("matmul", [value(2, 3, 3), value(5, 3, 3)], {"transpose_a": False, "transpose_b": False}),
        ("linear", [value(2, 2, dtype="uint8"), value(2, 2)], {}),
        ("conv2d", [IMAGE, value(3, 1, 1, 1)], {**WINDOW, "groups": 2}),
        ("conv2d", [IMAGE, value(3, 2, 1, 1)], {**WINDOW, "groups": 1, "padding": (-1, 0)}),
        ("conv3d", [IMAGE, value(3, 2, 1, 1)], {**WINDOW, "groups": 1}),
        ("max_pool2d", [IMAGE], {**WINDOW, "kernel_size": (0, 2), "ceil_mode": False}),
        ("batch_norm", [IMAGE, value(2)], {"eps": 1e-5, "training": False}),
        ("random_bits", [IDS, value(dtype="int64")], {"shape": (2,)}),
        ("rms_norm", [value(2, 3), value(4)], {"eps": 0.0}),
    ],
)
def test_a_shape_rule_refuses_what_a_kernel_could_not_take(op, inputs, attrs):
    with pytest.raises((ValueError, TypeError)):
        OPS[op].infer(*inputs, **attrs)


def test_an_op_cannot_be_defined_without_saying_how_it_rounds():
    with pytest.raises(TypeError, match="rounding"):
        define("forgetful", lambda x: x)


@pytest.mark.parametrize("error", [0, 1e-3])
def test_a_kernel_that_claims_the_op_is_held_to_its_error_bound(backend, error):
    def kernel(x, weight, eps):
        return x / np.sqrt((x * x).mean(-1, keepdims=True)) * weight * np.float32(1 + error)

    backend.override("rms_norm", kernel)
    with pytest.raises(NumericalError, match="rms_norm") if error else nullcontext():
        hybridize(normalise)(backend.array(X))
