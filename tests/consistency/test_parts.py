"""A region of an output, recomputed from parts of the inputs, is that region of the whole."""

import tracemalloc

import numpy as np
import pytest

from neonish import ops
from neonish.backends import reference
from neonish.checking import parts, recomputation
from neonish.checking.parts import Launch
from neonish.checking.recomputation import Stage
from neonish.checking.reference_check import ReferenceCheck
from neonish.checking.regions import crop, size_of
from neonish.checking.rounding import Arithmetic
from neonish.consistency import check
from neonish.core.dispatch import apply, apply_many
from neonish.core.trace import trace
from neonish.ops.recurrent import recurrent
from tests.consistency.random_models import random_problem
from tests.ops import harness
from tests.ops.case import as_random
from tests.ops.cases import CASES


def random_region(rng, value):
    ends = (np.sort(rng.choice(size + 1, 2, replace=False)).tolist() for size in value.shape)
    return tuple(range(*pair) for pair in ends)


def test_every_case_of_every_op(cpu, monkeypatch):
    monkeypatch.setattr(parts, "_STEPS_AT_ONCE", 2)
    rng, seen = np.random.default_rng(0), set()
    for case in CASES:
        inputs = [np.asarray(x.draw(rng, x.shape)) for x in map(as_random, case.inputs)]
        if any(x.size > 20_000 for x in inputs):
            continue

        def step(*tensors, case=case):
            heads = [y * y if y.dtype.kind == "f" else y for y in harness.forward(case, tensors)]
            return harness.forward_and_backward(case, tensors, heads)

        traced = trace(cpu, step, *inputs)
        given = {value: tensor.get() for value, tensor in traced.captured.items()}
        given.update(zip(traced.arguments, inputs, strict=True))
        known = reference.interpret(traced.graph.nodes, given, widen=True)
        launch = Launch(lambda v, region, known=known: crop(known[v], region), 1, {})
        for node in traced.graph.nodes:
            if (signature := node.signature()) in seen:
                continue
            seen.add(signature)
            for output in (value for value in node.outputs if value.size):
                # Small enough for a sum to be taken in about four blocks.
                room = sum(value.size for value in node.inputs) // 8
                monkeypatch.setattr(recomputation, "BLOCK_ELEMENTS", room)
                for region in (random_region(rng, output) for _ in range(2)):
                    launch.memo.clear()
                    with np.errstate(all="ignore"):
                        found = Stage(node, node, launch, Arithmetic()).exact(output, region)
                    expected = crop(known[output], region)
                    assert found.shape == expected.shape, (case, node.op, region)
                    assert np.allclose(found, expected, 1e-9, 1e-9, True), (case, node.op, region)


@pytest.mark.parametrize("seed", [4, 7])
def test_fused_kernels_pass_in_small_blocks(mkl, seed, monkeypatch):
    monkeypatch.setattr(recomputation, "BLOCK_ELEMENTS", 20_000)
    assert check(*random_problem(seed), backends=[mkl], steps=1).first is None


WINDOW = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
IMAGE, VOLUME, TOKENS = (1, 4, 512, 512), (1, 2, 64, 64, 64), (1, 1, 1500, 8)


def attention(name):
    settings = {"scale": 0.3, "is_causal": True, "keep": 1.0, "heads_first": True}
    return lambda *x: apply_many(f"scaled_dot_product_{name}", *x, **settings)


#: One large sample each. Recomputed whole, the smallest of them takes over 40 MB.
LARGE = {
    "image": (lambda x, w: ops.conv2d(x, w, padding=1), IMAGE, (4, 4, 3, 3)),
    "volume": (lambda x, w: ops.conv3d(x, w, groups=2), VOLUME, (2, 1, 3, 3, 3)),
    "filters": (
        lambda x, dy: apply("conv_weight_grad", x, dy, shape=(4, 4, 3, 3), **WINDOW),
        *(IMAGE, IMAGE),
    ),
    "pooling": (lambda x: ops.avg_pool2d(x, 3, 1), IMAGE),
    "flat": (ops.linear, (1, 2_000_000), (1, 2_000_000)),
    "attention": (attention("attention"), *[TOKENS] * 3),
    "attention's gradient": (attention("attention_grad"), *[TOKENS] * 4),
    "recurrence": (
        lambda a, w, state: recurrent(a, w / 16, state, cell="lstm"),
        *((1, 3000, 512), (512, 128), (1, 256)),
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_sample_is_judged_in_little_memory(cpu, name):
    function, *shapes = LARGE[name]
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    graph = trace(cpu, function, *inputs).graph
    known = reference.interpret(graph.nodes, dict(zip(graph.inputs, inputs, strict=True)))
    node, read = graph.nodes[-1], []

    def reader(value, region):
        read.append(size_of(region))
        return crop(known[value], region)

    reference_check, output = ReferenceCheck(node, reader, Arithmetic()), node.output
    sample = tuple(map(range, reference_check.sample_shape(output, 1e5)))
    assert reference_check.judge({output: sample}) is None
    if output.size > 1000 and len(node.outputs) == 1:
        assert sum(read) < 1e5

    index = tuple(size * 2 // 3 for size in output.shape)
    known[output] = known[output].copy()
    known[output][index] += np.abs(known[output]).max() / 100
    tracemalloc.start()
    try:
        mismatch = reference_check.judge().mismatch
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (mismatch.index, mismatch.size) == (index, output.size) and mismatch.wrong <= 1
    assert peak < 20e6
