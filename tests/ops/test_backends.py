"""Every case on every backend, against `cpu` in float64."""

import numpy as np
import pytest
from hypothesis import given, settings

from neonish import ops
from neonish.compiler.function import CompiledFunction
from neonish.core.layout import CONTIGUOUS, Layout
from tests.ops.case import as_random
from tests.ops.cases import CASES, DRAWN, REFUSALS
from tests.ops.harness import check, draw_inputs, forward, run_as_plan

ON_IMAGES = [case for case in CASES if case.inputs and len(as_random(case.inputs[0]).shape) == 4]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_eager(backend, case):
    check(backend, case)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_plan(backend, case):
    check(backend, case, run_as_plan)


def own_layouts(backend):
    """The layouts in which the backend's convolutions leave their results."""
    if backend.kernels is None:
        return [Layout("blocked", 8)]  # it has none of its own, but must read any
    shapes = [((2, 19, 8, 8), (19, 19, 3, 3)), ((2, 19, 8, 8), (19, 19, 1, 1))]
    found = {ops.conv2d(backend.zeros(x), backend.zeros(w)).layout for x, w in shapes}
    return sorted(found - {CONTIGUOUS})


@pytest.mark.parametrize("case", ON_IMAGES, ids=repr)
def test_inputs_in_the_backends_own_layouts(make_backend, case):
    layouts = own_layouts(make_backend())
    if not layouts:
        pytest.skip("this backend keeps its tensors contiguous")
    for layout in layouts:
        check(make_backend(), case, layout=layout)


@pytest.mark.parametrize("family", DRAWN)
def test_drawn_shapes(make_backend, family):
    is_compiled = make_backend().kernels is not None  # then each shape costs a run of a compiler

    @settings(max_examples=settings().max_examples // (4 if is_compiled else 1))
    @given(DRAWN[family])
    def agree(case):
        check(make_backend(), case, run_as_plan)

    agree()


@pytest.mark.parametrize("mode", ["eager", "plan"])
@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda refusal: repr(refusal.case))
def test_bad_input_is_refused_with_its_cause(backend, refusal, mode):
    def call(*tensors):
        return forward(refusal.case, tensors)

    inputs = [backend.array(x) for x in draw_inputs(refusal.case, np.random.default_rng(0))]
    with pytest.raises(refusal.error, match=refusal.message):
        (call if mode == "eager" else CompiledFunction(call, backend))(*inputs)
