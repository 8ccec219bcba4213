"""Run a case, forward and backward, and judge the results against `cpu` in float64."""

import zlib
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from neonish import autograd, ops
from neonish.backends import create_backend
from neonish.compiler.function import CompiledFunction
from neonish.core import tree
from neonish.core.graph import Value
from tests.ops.case import as_random

#: Of float32 against float64, as a share of the tensor's largest element, and of its norm. Plain
#: float32 stays under a tenth of these, Winograd needs most of the rest, and TF32 is far outside.
MAX_ERROR, NORM_ERROR = 3e-5, 1e-5
ELEMENTWISE_ERROR = 4e-6  # as a share of each element
GUARD_BYTES = 256


class Sample(NamedTuple):
    """A case with its numbers, which are all exact in float32, and its results in float64."""

    inputs: list
    heads: list  # the gradient of each output
    expected: dict


def float64_reference():
    return create_backend("cpu", datatype=np.float64, rng_seed=0)


def is_float(array):
    return array.dtype.kind == "f"


def differentiated(case, inputs):
    """The positions of the inputs that get a gradient."""
    kinds = map(as_random, case.inputs)
    return [i for i, kind in enumerate(kinds) if is_float(inputs[i]) and not kind.is_constant]


def forward(case, tensors):
    return tree.flatten(case.function(ops, *tensors))[0]


def forward_and_backward(case, tensors, heads):
    """The outputs and the gradients, by name."""
    positions = differentiated(case, tensors)
    leaves = [tensors[i] for i in positions]
    for leaf in leaves:
        leaf.attach_grad()
    with autograd.record():
        outputs = forward(case, tensors)
    results = {f"output {i}": output for i, output in enumerate(outputs)}
    for output, head in zip(outputs, heads, strict=True):
        if output.requires_grad:
            gradients = autograd.gradients(output, leaves, head, retain_graph=True)
            for i, gradient in zip(positions, gradients, strict=True):
                if gradient is not None:
                    name = f"gradient {i}"
                    results[name] = results[name] + gradient if name in results else gradient
    return results


def run_eagerly(backend, case, inputs, heads, layout=None):
    """With a `layout`, the first input is stored in it, as are those like it and the heads."""

    def upload(array, is_activation):
        tensor = backend.array(array)
        fits = layout and is_activation and is_float(array) and array.ndim == 4
        return backend.convert(tensor, layout) if fits else tensor

    with backend:
        tensors = [upload(x, x.shape == inputs[0].shape) for x in inputs]
        results = forward_and_backward(case, tensors, [upload(head, True) for head in heads])
        for tensor, given in zip(tensors, inputs, strict=True):
            np.testing.assert_array_equal(
                tensor.get(), given.astype(tensor.dtype), "an input was changed"
            )
        return {name: tensor.get() for name, tensor in results.items()}


def run_as_plan(backend, case, inputs, heads):
    """The results of a plan's second run, which must show nothing of its first."""
    compiled = CompiledFunction(lambda x, dy: forward_and_backward(case, x, dy), backend)
    with backend:
        state = backend.random_state.get()
        compiled(*tree.map_leaves(_altered, (inputs, heads)))
        backend.random_state.set(state)
        return {name: tensor.get() for name, tensor in compiled(inputs, heads).items()}


def _altered(array):
    return np.asarray(array * 0.5 + 1) if is_float(array) else array


def draw_inputs(case, rng):
    drawn = (np.array(kind.draw(rng, kind.shape)) for kind in map(as_random, case.inputs))
    return [_exact_in_float32(x) if is_float(x) else x for x in drawn]


def _exact_in_float32(array):
    return np.asarray(array, np.float32).astype(np.float64)


@lru_cache(maxsize=1024)
def sample(case):
    """Drawn once for all the tests of a case, and so read-only."""
    rng = np.random.default_rng(zlib.crc32(repr(case).encode()))
    for _ in range(50):
        inputs = draw_inputs(case, rng)
        with float64_reference() as backend, autograd.train_mode():
            outputs = forward(case, [backend.array(x) for x in inputs])
        heads = [_exact_in_float32(rng.normal(size=output.shape)) for output in outputs]
        drawn = Sample(inputs, heads, run_eagerly(float64_reference(), case, inputs, heads))
        if not (case.kinks and _is_near_a_kink(case, drawn, rng)):
            for array in tree.flatten(drawn)[0]:
                array.flags.writeable = False
            return drawn
    raise AssertionError(f"{case} has too many near-ties; make it smaller")


def _is_near_a_kink(case, drawn, rng):
    """Does a nudge of some hundred roundings, either way, make a result jump?"""
    nudges = [rng.normal(0, 2e-5, x.shape) * x if is_float(x) else None for x in drawn.inputs]

    def nudged(sign):
        pairs = zip(drawn.inputs, nudges, strict=True)
        inputs = [x if nudge is None else np.asarray(x + sign * nudge) for x, nudge in pairs]
        return run_eagerly(float64_reference(), case, inputs, drawn.heads)

    up, down = nudged(1), nudged(-1)
    return not all(
        np.allclose((up[name] + down[name]) / 2, middle, 1e-6, 1e-6)
        for name, middle in drawn.expected.items()
    )


def assert_agree(case, results, expected, strictness=1):
    assert results.keys() == expected.keys()
    for name, wanted in expected.items():
        _assert_close(f"{case}: {name}", results[name], wanted, case, 1 / strictness)


def _assert_close(what, got, wanted, case, factor):
    assert (got.shape, got.dtype.kind) == (wanted.shape, wanted.dtype.kind), what
    finite = np.isfinite(wanted) if is_float(wanted) else np.zeros(wanted.shape, bool)
    np.testing.assert_array_equal(got[~finite], wanted[~finite], what)
    got, wanted = got[finite].astype(np.float64), wanted[finite]
    if not wanted.size:
        return
    if case.elementwise:
        tiny = 1e-37  # denormals may be flushed
        np.testing.assert_allclose(got, wanted, ELEMENTWISE_ERROR * factor, tiny, err_msg=what)
        return
    # Inputs are of size 1, so that a result far below 1 is what cancellation has left.
    largest, typical = max(np.abs(wanted).max(), 1), max(np.sqrt(np.mean(wanted**2)), 1)
    np.testing.assert_allclose(got, wanted, 0, MAX_ERROR * factor * largest, err_msg=what)
    error = np.sqrt(np.mean((got - wanted) ** 2)) / typical
    assert error <= NORM_ERROR * factor, f"{what} is off by {error:.2g} of its norm"


@contextmanager
def guarded_memory(backend):
    """Fill new memory with NaN, so that unwritten elements show, and watch the bytes around it."""
    allocate, guards = backend.allocate, []

    def as_bytes(buffer):
        return Value((buffer.nbytes,), np.dtype(np.uint8))

    def allocate_guarded(nbytes, pooled=True):
        whole = allocate(nbytes + 2 * GUARD_BYTES, pooled)
        backend.write(whole, as_bytes(whole), np.full(whole.nbytes, 0xFF, np.uint8))
        guards.extend(whole.part(start, GUARD_BYTES) for start in (0, GUARD_BYTES + nbytes))
        return whole.part(GUARD_BYTES, nbytes)

    backend.allocate = allocate_guarded
    try:
        yield
    finally:
        del backend.allocate
    for guard in guards:
        assert (backend.read(guard, as_bytes(guard)) == 0xFF).all(), "a write missed its buffer"


def check(backend, case, run=run_eagerly, **options):
    inputs, heads, expected = sample(case)
    with guarded_memory(backend):
        results = run(backend, case, inputs, heads, **options)
    assert_agree(case, results, expected)
