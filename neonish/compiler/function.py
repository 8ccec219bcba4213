"""A Python function, traced once for each signature of its arguments and then replayed."""

from __future__ import annotations

import gc
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.compiler.plan import Plan
from neonish.compiler.workspace import Workspace
from neonish.core import replay, tree
from neonish.core.context import context
from neonish.core.locks import fork_safe_lock
from neonish.core.tensor import Tensor
from neonish.core.trace import Traced, trace
from neonish.errors import SlowPathWarning

if TYPE_CHECKING:
    from neonish.backends.base import Backend

#: What a function's plans may hold, beyond their one arena and the largest of them.
CACHE_BYTES = 256 << 20
_BYTES_PER_NODE = 3000  # of Python objects, for each node that was traced
_MOST_VARIANTS = 16  # of one signature, which differ in what they assume
_REMEMBERED_EVICTIONS = 4096

Leaves = Sequence[np.ndarray | Tensor]
_LEAF_TYPES = np.ndarray, Tensor


class Program:
    """One trace with its plan."""

    about: Any = None  # whatever else its function has to remember of the trace

    def __init__(self, traced: Traced, notes: replay.Notes, workspace: Workspace) -> None:
        self.backend, self.traced, self.notes = workspace.backend, traced, notes
        self.plan = self._make_plan(workspace)
        self.nbytes = self.plan.constant_bytes + _BYTES_PER_NODE * len(traced.graph.nodes)

    def _make_plan(self, workspace: Workspace) -> Plan:
        return Plan(self.traced.graph, self.traced.captured, workspace)

    @property
    def results(self) -> list[Tensor]:
        """The results, in the arena: the function's next call overwrites them."""
        return self.plan.stages[0].outputs[: len(self.traced.results)]

    def feed(self, leaves: Leaves) -> None:
        """Copy the arguments into the plan, and do the host work that precedes a run."""
        self.plan.feed(leaves)
        for hook in self.traced.before_replay:
            hook()

    def run(self, leaves: Leaves) -> None:
        self.feed(leaves)
        self.plan.run()

    def run_once(self, leaves: Leaves) -> Tensor:
        """`run`, which need not leave the arguments in the arena. Returns the first result."""
        for hook in self.traced.before_replay:
            hook()
        return self.plan.run_on(leaves)[0]

    def raise_for_bad_indices(self) -> None:
        """Raise if the last run met an index out of range. With any to check, this blocks."""
        if self.traced.index_checks:
            self.check_indices_later()()

    def check_indices_later(self) -> Callable[[], None]:
        """`raise_for_bad_indices` for the last run, as a function to call after further runs."""
        checks, first = self.traced.index_checks, len(self.traced.results)
        outputs = self.plan.stages[0].outputs[first : first + len(checks)]
        findings = [self.backend.read_later(finding) for finding in outputs]

        def raise_for_bad_indices() -> None:
            for check, finding in zip(checks, findings, strict=True):
                check.raise_if_failed(finding.get().tolist())

        return raise_for_bad_indices

    def result(self, convert: Callable[[Tensor], Any]) -> Any:
        """What the function returned, with `convert` applied to each tensor to copy it."""
        outputs = self.plan.stages[0].outputs
        if self.traced.result_structure is None:
            return convert(outputs[0])
        return tree.unflatten(self.traced.result_structure, map(convert, outputs))


def _signature(args: tuple[Any, ...]) -> tuple[Hashable, list[Any]]:
    """What a plan depends on, and the arrays and tensors among `args`."""
    key: list[Hashable] = [context.mode]
    leaves = []
    for arg in args:
        if arg is None:
            key.append(None)
        elif type(arg) in _LEAF_TYPES:  # the usual case: `flatten` slows a small model
            key.append((None, arg.shape, arg.dtype))
            leaves.append(arg)
        else:
            found, structure = tree.flatten(arg)
            key.append((structure, *[x for leaf in found for x in (leaf.shape, leaf.dtype)]))
            leaves += found
    return tuple(key), leaves


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Compiling makes so many lasting objects that it would trigger several full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CompiledFunction:
    """Calls `function` through plans, which share one arena and are kept while memory allows.

    Arrays and tensors among the arguments are inputs of the plan. Anything else must be hashable,
    and is part of the signature, as is the mode. A thread holds `lock` from `prepare` until it has
    copied the results.
    """

    def __init__(self, function: Callable[..., Any], backend: Backend) -> None:
        self.function, self.backend = function, backend
        self.lock = fork_safe_lock()
        self.trace_count = 0
        self._workspace = Workspace(backend)
        self._programs: OrderedDict[Hashable, list[Program]] = OrderedDict()  # the oldest first
        self._latest_key: Hashable = None
        self._latest: list[Program] = []
        self._evicted: deque[int] = deque(maxlen=_REMEMBERED_EVICTIONS)
        self._has_warned = False

    def prepare(self, *args: Any) -> tuple[Program, list[Any]]:
        """The program for these arguments, and the arrays to run it on."""
        key, leaves = _signature(args)
        if key != self._latest_key:
            try:
                self._latest = self._programs.setdefault(key, [])
            except TypeError as error:
                raise TypeError(
                    "the arguments of a compiled function are tensors, arrays, lists, tuples and "
                    f"dicts of them, or hashable constants; here is an {error}"
                ) from None
            self._programs.move_to_end(key)
            self._latest_key = key
        variants = self._latest
        program = self._choose(variants)
        if program is None:
            with replay.taking(replay.Notes()) as notes, _without_garbage_collection():
                program = self._compile(args, notes)
            self.trace_count += 1
            variants[:] = [program, *variants][:_MOST_VARIANTS]
            self._evict_for(key)
        return program, leaves

    def run(self, *args: Any) -> Program:
        """Run, and leave the results in the program."""
        program, leaves = self.prepare(*args)
        program.run(leaves)
        program.raise_for_bad_indices()
        return program

    def __call__(self, *args: Any) -> Any:
        with self.lock:
            return self.run(*args).result(self.backend.duplicate)

    def _compile(self, args: tuple[Any, ...], notes: replay.Notes) -> Program:
        return Program(trace(self.backend, self.function, *args), notes, self._workspace)

    def _choose(self, variants: list[Program]) -> Program | None:
        if len(variants) != 1 or variants[0].notes.assumptions:
            return next(self._usable(variants), None)
        if variants[0].traced.is_current():  # the usual case, without the cost of a generator
            return variants[0]
        variants.clear()
        return None

    def _usable(self, variants: list[Program]) -> Iterator[Program]:
        """Drop the variants that are stale, and give those whose assumptions hold."""
        variants[:] = [program for program in variants if program.traced.is_current()]
        return (one for one in variants if all(holds() for holds in one.notes.assumptions))

    def _evict_for(self, newest: Hashable) -> None:
        if hash(newest) in self._evicted and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"a function is compiled again and again, since {len(self._programs)} plans are "
                "all that its cache holds. Pad the inputs to fewer different shapes, and pass a "
                "number that changes as an array",
                SlowPathWarning,
                stacklevel=4,
            )
        sizes = {key: sum(one.nbytes for one in kept) for key, kept in self._programs.items()}
        excess = sum(sizes.values()) - max(sizes.values()) - CACHE_BYTES
        for key, nbytes in sizes.items():
            if excess <= 0 or key == newest:
                break
            del self._programs[key]
            self._evicted.append(hash(key))
            excess -= nbytes
