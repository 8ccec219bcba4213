"""The NaN guard and the audit for all compiled functions other than the step of `fit`.

A checked trace ends with a finiteness test of its results. The host reads that one flag after each
run, and investigates only if it is false.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from neonish import ops
from neonish.checking.audit import Audit
from neonish.checking.blame import Diagnosis, agree, backend_error, with_context
from neonish.checking.inspection import Snapshot
from neonish.checking.nan_tracer import NAN
from neonish.checking.non_finite import explain, severity_of
from neonish.compiler.function import CompiledFunction, Leaves, Program
from neonish.compiler.plan import Plan
from neonish.core import replay, tree
from neonish.core.context import attributed_to, context, scoped
from neonish.core.dtypes import is_float
from neonish.core.op import communicates
from neonish.core.tensor import Tensor
from neonish.core.trace import Trace, trace
from neonish.errors import NumericalError, Phase
from neonish.ops.sequences import without_padding

if TYPE_CHECKING:
    from neonish.backends.base import Backend

UNCHANGED = "This call has changed no weight."
_COMMITTED = "The call's assignments have taken effect."
_IF_MEANT = "If a NaN is a result that you want, call this under neonish.unchecked()."

#: The audit's share of the time. With the finiteness test and the cache misses after each turn, the
#: documented limit is 3%.
_AUDIT_SHARE = 0.0075

_checking = ContextVar("checking", default=True)
is_checking = _checking.get


@contextmanager
def unchecked() -> Iterator[None]:
    """Let results have NaNs, and audit nothing but `fit`, for the length of a block.

    An update whose gradient is not finite is still refused.
    """
    token = _checking.set(False)
    try:
        yield
    finally:
        _checking.reset(token)


class Verdict(NamedTuple):
    """Two boolean scalars, which are the last results of a checked stage."""

    committed: Tensor  # the run's assignments took effect
    passed: Tensor  # `committed`, and the results are finite


def new_state(trace: Trace, phases: Collection[Phase]) -> list[Tensor]:
    """The values assigned in `phases` of the open trace that must be finite.

    A tensor that is neither a layer's nor a gradient, such as a mask or a table of the best losses,
    may hold infinities, and keep the NaNs that it has.
    """
    made_in = {value: node.origin.phase for node in trace.nodes for value in node.outputs}
    found = []
    for target, new in trace.assigned_values().items():
        if is_float(new.dtype) and (phase := made_in.get(new.value)) in phases:
            if phase == "fprop" and target.layer is None:
                old = Tensor(trace.backend, trace.captured[target])
                new = ops.where(ops.isnan(new) & ~ops.isnan(old), new, 0)
            found.append(new)
    return found


def all_finite(tensors: Sequence[Any]) -> Tensor:
    floats = [x for x in tensors if isinstance(x, Tensor) and is_float(x.dtype) and x.size]
    return ops.all_finite(*floats) if floats else ops.full((), True, bool)


def verdict_on(results: Sequence[Any]) -> Verdict:
    """Finish a function that is being traced. In training, only finite state is committed."""
    opened = context.trace
    assert opened
    with scoped(recording=False), attributed_to("guard", "update"):
        trains = context.training or replay.current().ran_backward
        if opened.commit is None and trains and (state := new_state(opened, ("fprop", "bprop"))):
            opened.commit = all_finite(state)
        finite = all_finite([without_padding(x, getattr(x, "lengths", None)) for x in results])
        if opened.commit is None:
            return Verdict(ops.full((), True, bool), finite)
        if (indices_are_valid := opened.indices_are_valid()) is not None:
            opened.commit = opened.commit & indices_are_valid
        return Verdict(opened.commit, opened.commit & finite)


class Checks:
    """Audits the runs of one function's plans, and diagnoses those that fail the guard.

    A NaN in a result is an error. An infinity, such as a masked logit, is one only if a kernel is
    to blame for it.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.audit = Audit(_AUDIT_SHARE, quick=True)
        self._makes_infinities = False

    def run(self, plan: Plan, stage: int = 0) -> None:
        """Run a stage whose inputs are in place. A wrong kernel raises and restores the state."""
        audit = self.audit
        if audit.is_due(plan, stage) and is_checking():
            before = Snapshot()
            try:
                if fault := audit.run(plan, self.name, before, stage=stage):
                    raise with_context(backend_error(fault), plan)
            except BaseException:
                before.restore()
                raise
            audit.elapse(0)
        else:
            start = perf_counter()
            plan.run(stage)
            audit.elapse(perf_counter() - start)

    def enforce(
        self, plan: Plan, stage: int, results: Sequence[Tensor], rewind: Callable[[], None]
    ) -> None:
        """Raise if a run's `results`, which end with its `Verdict`, failed the guard.

        `rewind` restores the stage's inputs.
        """
        passed = results[-1]
        if plan.backend.borrow(passed.buffer, passed.value):
            return
        committed = bool(results[-2])
        has_nan = any(severity_of(result) == NAN for result in results)
        if committed and (not is_checking() or (self._makes_infinities and not has_nan)):
            return
        is_joint = any(communicates(node) for node in plan.graph.nodes if node.op != "pause")
        if is_joint and committed:  # the other workers have moved on, so no replay is possible
            if has_nan:
                raise with_context(NumericalError(f"{self.name}: a result has a NaN."), plan)
            return
        kept = Snapshot([*plan.state, *results])
        try:
            rewind()
            error = explain(plan, stage, self.name)
        finally:
            kept.restore()
        if committed and not has_nan and not (error and error.blame == "backend"):
            self._makes_infinities = True
            return
        notes = [UNCHANGED] if not committed else [_COMMITTED] if plan.state else []
        if committed and error and error.blame == "model":
            notes.append(_IF_MEANT)
        if is_joint:  # only the worker on which it arose can locate it
            told = agree(Diagnosis(with_context(error, plan, *notes)) if error else None)
            if told:
                raise told.error
        raise with_context(error or self._unrepeatable(plan), plan, *notes)

    def _unrepeatable(self, plan: Plan) -> NumericalError:
        problem = f"{self.name}: a result is not finite, and is finite when it is computed again."
        if plan.state:
            return NumericalError(f"{problem} It may depend on state or noise.", self.name)
        return NumericalError(
            f"{problem} The {plan.backend.name} backend is to blame: suspect a race, or faulty "
            "memory.",
            self.name,
            blame="backend",
        )


class CheckedFunction(CompiledFunction):
    """A compiled function with the guard and the audit. Errors call it `name`."""

    def __init__(self, function: Callable[..., Any], backend: Backend, name: str) -> None:
        super().__init__(function, backend)
        self.checks = Checks(name)

    def run(self, *args: Any) -> Program:
        program, leaves = self.prepare(*args)
        self.launch(program, leaves)
        self.enforce(program)
        return program

    def launch(self, program: Program, leaves: Leaves) -> None:
        program.feed(leaves)
        self.checks.run(program.plan)

    def enforce(self, program: Program) -> None:
        """Wait for the latest run, and raise if it has failed. Its arguments are still in place."""
        program.raise_for_bad_indices()
        self.checks.enforce(program.plan, 0, program.results, _do_nothing)

    def enforce_later(self, program: Program, leaves: Leaves) -> Callable[[], None]:
        """Return a function that does `enforce` after further runs, so that a device stays busy."""
        passed = self.backend.read_later(program.results[-1])
        if passed.ready():
            self.enforce(program)
            return _do_nothing
        raise_for_bad_indices = program.check_indices_later()

        def enforce() -> None:
            raise_for_bad_indices()
            if not passed.get():
                with self.lock:
                    kept = Snapshot(program.plan.state)
                    try:
                        program.run(leaves)
                        self.enforce(program)
                    finally:
                        kept.restore()

        return enforce

    def _compile(self, args: tuple[Any, ...], notes: replay.Notes) -> Program:
        structure = None

        def guarded(*placeholders: Any) -> list[Any]:
            nonlocal structure
            results, structure = tree.flatten(self.function(*placeholders))
            return [*results, *verdict_on(results)]

        traced = trace(self.backend, guarded, *args)
        traced.result_structure = structure  # without the `Verdict`
        return Program(traced, notes, self._workspace)


def _do_nothing() -> None:
    pass
