"""Compare a graph's first call with PyTorch's own: outputs, changed inputs and gradients.

Two float32 programs can be right and yet far apart, since a deep network amplifies rounding and a
ReLU's gradient jumps. So a difference beyond the tolerance is compared with how far PyTorch's own
results move when the inputs are perturbed slightly, or *nudged*. If that does not explain it, each
step is translated alone, in float64, to name the one that is wrong.

All this must fit in the memory that training takes anyway. So PyTorch's runs keep only a part of
their activations, and of a large result only a *sketch*, a random projection, is kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from neonish.backends import Backend, create_backend
from neonish.checking.checked import unchecked
from neonish.checking.environment import Environment
from neonish.core.context import scoped
from neonish.core.tape import differentiate
from neonish.errors import NumericalError, Phase
from neonish.pytorch.capture import expand, functional_variant, is_composite, with_defaults
from neonish.pytorch.execution import Executable
from neonish.pytorch.graph import Graph, Ref, Step, Values, each, mapped
from neonish.pytorch.memory import trim_heap
from neonish.pytorch.rematerialization import rematerialized
from neonish.pytorch.segment import draw_states
from neonish.pytorch.table import RANDOM

Function = Callable[[Sequence[torch.Tensor]], Any]
Results = dict[str, torch.Tensor | None]

#: Relative to a tensor's norm: the difference that needs no explanation, and the size of a nudge.
_FULL_PRECISION, _LOW_PRECISION = (1e-3, 1e-5), (3e-2, 4e-3)
_MARGIN = 10  # times the change that a nudge causes
_STEP_TOLERANCE = 1e-4
_SKETCH = 4, 4099  # its shape. A prime width lines up with no axis of a tensor


class _Nudge(NamedTuple):
    size: float  # relative to each element. Its sign is that of the noise
    spares_weights: bool = False  # that is, the parameters that have several axes


_NO_NUDGE = _Nudge(0)


class OurNoise(TorchDispatchMode):
    """Has PyTorch's random ops draw what their translations would."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        variant = functional_variant(op) if op._schema.is_mutable else op
        if torch.Tag.nondeterministic_seeded in op.tags and is_composite(op):
            return expand(self, op, args, kwargs)  # under inference_mode, dropout arrives whole
        if variant not in RANDOM or kwargs.get("generator") is not None:
            return op(*args, **kwargs)
        if (out := kwargs.pop("out", None)) is not None:
            return out.copy_(self.__torch_dispatch__(variant, types, args, kwargs))
        if op._schema.is_mutable:  # of its target, only the shape is read
            y = args[0]
            args = (
                Ref(tuple(y.shape), torch.float32, (), constant=torch.zeros((), device="cpu")),
                *args[1:],
            )
        else:
            with torch.random.fork_rng(devices=[]):
                y = op(*args, **kwargs)
        args, kwargs = mapped(torch.Tensor, _as_constant, (with_defaults(op, args), kwargs))
        step = Step(variant, args, kwargs, grad_enabled=False)
        step.outputs = [Ref(tuple(y.shape), torch.float32, ())]
        with self._backend, scoped(recording=False):
            (values := Values()).run([step], self._backend.array(draw_states(1)))
        return y.copy_(torch.from_numpy(values[step.outputs[0]].get()))


def _as_constant(x: torch.Tensor) -> Ref:
    return Ref(tuple(x.shape), torch.float32, (), constant=x.detach().float())


def compare(
    ours: Executable,
    theirs: Function,
    inputs: Sequence[torch.Tensor],
    names: Sequence[str],
    backend: Backend,
    who: str,
) -> None:
    """Raise a `NumericalError` if the two differ. No input changes, nor does the generator."""
    graph = ours.graph
    tolerance, size = _FULL_PRECISION if backend.precision == "fp32" else _LOW_PRECISION

    def run(function: Function, nudge: _Nudge = _NO_NUDGE, skipped: Container[str] = ()) -> Results:
        noise = OurNoise(backend) if any(step.draws for step in graph.steps) else nullcontext()
        ours.plans.arenas.trim()
        try:
            with torch.random.fork_rng(devices=[]), noise, _outside_checkpoints():
                return _results(function, graph, inputs, nudge, names, has_backward, skipped)
        finally:
            trim_heap()

    has_backward = True
    try:
        expected = run(theirs)
    except RuntimeError:  # PyTorch cannot differentiate some output, which the user may never ask
        has_backward = False
        expected = run(theirs)
    is_finite = not any(y.isnan().any() for y in expected.values() if y is not None)
    with nullcontext() if is_finite else unchecked():  # the guard checks the real call
        found = run(ours)
    errors = {name: _distance(found.get(name), y) for name, y in expected.items()}
    del found
    passed = {name for name, y in expected.items() if errors[name] <= tolerance * _size(y)}
    # The first attempt saves copying the weights. Of the second's two signs, one crosses any kink
    # that rounding can cross.
    for nudges in ([_Nudge(size, spares_weights=True)], [_Nudge(size), _Nudge(-size)]):
        allowed = {name: tolerance * _size(y) for name, y in expected.items()}
        for nudge in nudges:
            if len(passed) == len(expected):
                return
            moved = run(theirs, nudge, passed)
            for name in expected.keys() - passed:
                change = _distance(moved.get(name), expected[name])
                if change < math.inf or not nudge.spares_weights:
                    allowed[name] += _MARGIN * min(change, _size(expected[name]) or math.inf)
                if errors[name] <= allowed[name]:
                    passed.add(name)
    for name, error in errors.items():
        if name not in passed:
            share = error / (_size(expected[name]) or 1)
            problem = f"{who}: {name} differs from PyTorch's, by {share:.2g} of its norm."
            raise _blamed(problem, graph, inputs, backend)


def _outside_checkpoints() -> saved_tensors_hooks:
    """Keep what is saved from the hooks of the caller, which may count it."""
    return saved_tensors_hooks(torch.Tensor.detach, lambda x: x)


def _nudged(inputs: Sequence[torch.Tensor], nudge: _Nudge) -> list[torch.Tensor]:
    """New leaves, so that no hook runs. Whole numbers may be masks, and are not moved."""
    leaves = []
    for i, x in enumerate(inputs):
        leaf, axes = x.detach(), x.ndim if isinstance(x, torch.nn.Parameter) else 0
        if nudge.size and x.is_floating_point() and not (nudge.spares_weights and axes > 1):
            moved = torch.empty_like(leaf)
            is_whole = torch.round(leaf, out=moved) == leaf
            if nudge.spares_weights and axes and x.requires_grad:  # a new norm's weight is all ones
                is_whole.zero_()
            moved.normal_(1, abs(nudge.size), generator=torch.Generator().manual_seed(i))
            moved = moved if nudge.size > 0 else moved.neg_().add_(2)
            leaf = moved.masked_fill_(is_whole, 1).mul_(leaf)
        leaves.append(leaf.requires_grad_() if x.requires_grad else leaf)
    return leaves


def _noise(like: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator, device="cpu").to(like.dtype)


def _results(
    function: Function,
    graph: Graph,
    given: Sequence[torch.Tensor],
    nudge: _Nudge,
    names: Sequence[str],
    has_backward: bool,
    skipped: Container[str],
) -> Results:
    """By name. The gradients that are `skipped` are not computed."""
    leaves, is_grad_enabled = _nudged(given, nudge), torch.is_grad_enabled()

    def forward() -> dict[str, torch.Tensor]:
        with torch.set_grad_enabled(is_grad_enabled):  # which restores it
            inputs = [x.clone() if i in graph.writes else x for i, x in enumerate(leaves)]
            outputs = each(torch.Tensor, function(inputs))
        found = {f"output {i}": y for i, y in enumerate(outputs)}
        return found | {f"the new value of {names[i]}": inputs[i] for i in graph.writes}

    def keep_gradient(name: str, x: torch.Tensor) -> None:
        assert x.grad is not None
        results[name], x.grad = _sketch(x.grad.to_dense()), None

    found = forward() if isinstance(function, Executable) else rematerialized(forward, leaves)
    results: Results = {name: _sketch(y.detach()) for name, y in found.items()}
    named = zip((f"the gradient of {name}" for name in names), leaves, strict=True)
    wanted = {name: x for name, x in named if x.requires_grad and name not in skipped}
    live = {i: y for i, y in enumerate(found.values()) if y.requires_grad}
    if live and wanted and has_backward:
        results |= dict.fromkeys(wanted)
        # Nudged too: a gradient that cancels to zero may depend on nothing else.
        heads = _nudged([_noise(y, i) for i, y in live.items()], nudge)
        with ExitStack() as hooks:
            for name, x in wanted.items():
                hook = partial(keep_gradient, name)
                hooks.enter_context(x.register_post_accumulate_grad_hook(hook))
            torch.autograd.backward([*live.values()], heads, inputs=[*wanted.values()])
    return results


def _sketch(y: torch.Tensor) -> torch.Tensor:
    """A copy of `y`, or if it is large and finite, a few random combinations of its pieces.

    Those are linear, and keep the square of a norm on average. So they keep distances too.
    """
    count, width = _SKETCH
    rows = y.numel() // width
    if rows <= count or not y.is_floating_point():
        return y.clone()
    flat, generator = y.flatten(), torch.Generator().manual_seed(0)
    weights = torch.randn(count, rows, generator=generator, dtype=y.dtype, device="cpu")
    mixed = weights / math.sqrt(count) @ flat[: rows * width].view(rows, width)
    sketch = torch.cat([mixed.flatten(), flat[rows * width :]])
    return sketch if sketch.isfinite().all() else y.clone()


def _size(y: torch.Tensor | None) -> float:
    return 0.0 if y is None else _distance(None, y.nan_to_num(0, 0, 0))


def _distance(a: torch.Tensor | None, b: torch.Tensor | None) -> float:
    """The norm of the difference, in which None is zero, and a NaN equals a NaN."""
    if a is None or b is None:
        other = b if a is None else a
        return 0.0 if other is None else _distance(torch.zeros_like(other), other)
    if a.shape != b.shape or a.dtype != b.dtype:
        return math.inf
    if not (a.is_floating_point() or a.is_complex()):
        a, b = a.double(), b.double()
    norm = torch.linalg.vector_norm(a - b).item()
    if not math.isfinite(norm):
        alike = (a == b) | (a.isnan() & b.isnan())
        norm = torch.linalg.vector_norm((a - b).where(~alike, 0).abs().double()).item()
    return math.inf if math.isnan(norm) else norm


def _blamed(
    problem: str, graph: Graph, inputs: Sequence[torch.Tensor], backend: Backend
) -> NumericalError:
    values = {ref: x.detach() for ref, x in zip(graph.inputs, inputs, strict=True)}
    exact = create_backend("cpu", datatype="float64")
    layer = phase = None
    cause = "Each op alone is translated correctly, so the fault is in how they were put together."
    if backend.precision != "fp32":
        cause = (
            "Each op alone is translated correctly, so the likely cause is rounding to "
            f"{backend.precision}. Standardise the inputs, or use the precision fp32."
        )

    def tensor_of(ref: Ref) -> torch.Tensor:
        return values[ref] if ref.constant is None else ref.constant

    with torch.random.fork_rng(devices=[]), unchecked(), _outside_checkpoints():
        for step in graph.steps:
            if not step.lacking and (phase := _wrong_phase(step, tensor_of, exact)):
                what = "result" if phase == "fprop" else "gradient"
                cause = f"The translation of {step.describe()} gives a wrong {what}."
                layer = step.module or None
                break
            values.update(zip(step.outputs, step.in_pytorch(tensor_of), strict=True))
    message = f"{problem} {cause} This call has changed nothing."
    return NumericalError(message, None, layer, phase, "backend", Environment.of(backend))


def _wrong_phase(step: Step, tensor_of: Callable[[Ref], Any], exact: Backend) -> Phase | None:
    theirs, ours = {}, Values()
    for ref in step.inputs:
        x = tensor_of(ref).detach()
        theirs[ref] = x.double().requires_grad_(ref.is_tracked) if x.is_floating_point() else x
        ours[ref] = exact.array(x.numpy())
        ours[ref].grad_mode = "write" if ref.is_tracked else None
    state = torch.get_rng_state()
    with OurNoise(exact) if step.draws else nullcontext():
        expected = step.in_pytorch(theirs.__getitem__)
    torch.set_rng_state(state)
    with exact, scoped(recording=True):
        ours.run([step], exact.array(draw_states(1)))

    def differs(found: Any, y: torch.Tensor | None) -> bool:
        found = found if found is None else torch.from_numpy(found.get()).double()
        y = y if y is None else y.detach().double()
        return not _distance(found, y) <= _STEP_TOLERANCE * _size(y) + 1e-9

    pairs = [(ours[ref], y) for ref, y in zip(step.outputs, expected, strict=True) if ref in ours]
    if any(differs(*pair) for pair in pairs):
        return "fprop"
    live = [(found, y, _noise(y, 0)) for found, y in pairs if y.requires_grad]
    if not live:
        return None
    torch.autograd.backward([y for _, y, _ in live], [head for *_, head in live])
    with exact:
        gradients = differentiate([(y, exact.array(head.numpy())) for y, _, head in live])
    is_wrong = any(differs(gradients.get(ours[ref]), x.grad) for ref, x in theirs.items())
    return "bprop" if is_wrong else None
