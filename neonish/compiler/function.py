"""A Python function, traced once for each signature of its arguments and then replayed."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish.compiler.plan import Plan
from neonish.core import tree
from neonish.core.context import context
from neonish.core.layout import PLAIN
from neonish.core.tensor import Tensor
from neonish.core.trace import Traced, trace

if TYPE_CHECKING:
    from neonish.backends.base import Backend


class Program:
    """One trace with its plan."""

    def __init__(self, backend: Backend, traced: Traced) -> None:
        self.backend = backend
        self.traced = traced
        bound = {value: tensor.buffer for value, tensor in traced.captured.items()}
        self.plan = Plan(backend, traced.graph, bound)
        self._arguments = [(value, self.plan.buffer(value)) for value in traced.arguments]
        outputs = [Tensor(backend, v, self.plan.buffer(v)) for v in self.plan.graph.outputs]
        #: The results, in the plan's own memory: the next run overwrites them.
        self.results = outputs[: len(traced.results)]
        self._findings = outputs[len(traced.results) :]

    def feed(self, leaves: Sequence[np.ndarray | Tensor]) -> None:
        """Copy the arguments into the plan, and do the host work that precedes a run."""
        backend = self.backend
        for (value, buffer), leaf in zip(self._arguments, leaves, strict=True):
            if type(leaf) is np.ndarray:
                backend.feed(buffer, value, leaf)
            elif isinstance(leaf, Tensor) and leaf.backend is backend and leaf.dtype == value.dtype:
                backend.copy(buffer, backend.convert(leaf, PLAIN).buffer, value.nbytes())
            else:
                backend.feed(buffer, value, np.asarray(leaf))
        for hook in self.traced.before_replay:
            hook()

    def run(self, leaves: Sequence[np.ndarray | Tensor]) -> None:
        self.feed(leaves)
        self.plan.run()

    def raise_for_bad_indices(self) -> None:
        """Raise if the last run met an index out of range. If it looked, this waits for it."""
        if self._findings:
            self.check_indices_later()()

    def check_indices_later(self) -> Callable[[], None]:
        """`raise_for_bad_indices` for the last run, as a function to call after further runs."""
        findings = [self.backend.read_later(finding) for finding in self._findings]

        def raise_for_bad_indices() -> None:
            for check, finding in zip(self.traced.index_checks, findings, strict=True):
                check.raise_if_failed(finding.get().tolist())

        return raise_for_bad_indices

    def result(self, convert: Callable[[Tensor], Any]) -> Any:
        """What the function returned, with `convert` applied to each tensor to copy it."""
        if self.traced.result_structure is None:
            return convert(self.results[0])
        return tree.unflatten(self.traced.result_structure, map(convert, self.results))


def _signature(args: tuple[Any, ...]) -> tuple[Hashable, list[Any]]:
    """What a plan depends on, and the arrays and tensors among `args`."""
    key: list[Hashable] = [context.training]
    leaves = []
    for arg in args:
        if type(arg) is np.ndarray:  # the usual case: a small model's step notices `flatten`
            key.append((None, arg.shape, arg.dtype))
            leaves.append(arg)
        elif arg is None:
            key.append(None)
        else:
            found, structure = tree.flatten(arg)
            key.append((structure, *[x for leaf in found for x in (leaf.shape, leaf.dtype)]))
            leaves += found
    return tuple(key), leaves


class CompiledFunction:
    """Calls `function` through plans, of which the `capacity` most recently used are kept.

    Arrays and tensors among the arguments are inputs of the plan. Anything else must be hashable,
    and is part of the signature, as is the training mode.
    """

    def __init__(self, function: Callable[..., Any], backend: Backend, capacity: int = 8) -> None:
        self.function = function
        self.backend = backend
        self.capacity = capacity
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._latest: tuple[Hashable, Program | None] = None, None

    def prepare(self, *args: Any) -> tuple[Program, list[Any]]:
        """The program for these arguments, and the arrays to run it on."""
        key, leaves = _signature(args)
        latest_key, program = self._latest
        if program and key == latest_key and program.traced.is_current():
            return program, leaves
        program = self._programs.get(key)
        if program is None or not program.traced.is_current():
            program = self._programs[key] = Program(
                self.backend, trace(self.backend, self.function, *args)
            )
            if len(self._programs) > self.capacity:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        self._latest = key, program
        return program, leaves

    def run(self, *args: Any) -> Program:
        """Run, and leave the results in the program."""
        program, leaves = self.prepare(*args)
        program.run(leaves)
        program.raise_for_bad_indices()
        return program

    def __call__(self, *args: Any) -> Any:
        return self.run(*args).result(self.backend.duplicate)
