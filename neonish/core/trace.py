"""Tracing: run a function once on placeholders, and keep the graph of what it did."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from neonish.core import tree
from neonish.core.context import context, scoped
from neonish.core.graph import Graph, Node, Origin, Value
from neonish.core.revision import Revised
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.backends.base import Backend


class IndexCheck(NamedTuple):
    """A test of indices that runs on the device. `finding` is (position or -1, index)."""

    finding: Tensor
    explain: Callable[[int, int], str]

    def enforce(self) -> None:
        """Raise now if it has failed, or inside a trace leave that to whoever replays it."""
        if context.trace:
            context.trace.index_checks.append(self)
        else:
            self.raise_if_failed(self.finding.get().tolist())

    def raise_if_failed(self, finding: Sequence[int]) -> None:
        if finding[0] >= 0:
            raise ValueError(self.explain(int(finding[0]), int(finding[1])))


class _Assignment(NamedTuple):
    value: Value
    origin: Origin
    gated: bool


class Trace:
    """A graph under construction.

    A real tensor that the function uses is *captured*: it becomes an input of the graph, and
    every replay reads what it holds at that time. Assigning to one only notes its next value.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.nodes: list[Node] = []
        self.captured: dict[Tensor, Value] = {}
        self.index_checks: list[IndexCheck] = []
        self.before_replay: list[Callable[[], None]] = []  # host work, such as setting a rate
        self.watched: dict[int, Revised] = {id(backend): backend}
        #: A boolean scalar. Where it turns out false, no assignment of the trace takes effect.
        self.gate: Tensor | None = None
        self._assigned: dict[Tensor, _Assignment] = {}
        self._known: set[Value] = set()

    def placeholder(self, value: Value) -> Tensor:
        self._known.add(value)
        return Tensor(self.backend, value)

    def watch(self, dependency: Revised) -> None:
        self.watched[id(dependency)] = dependency

    def value_of(self, tensor: Tensor) -> Value:
        """The graph's value for what `tensor` holds at this point of the function."""
        if tensor.is_placeholder:
            if tensor.value not in self._known:
                raise RuntimeError(
                    f"{context.origin.describe('an op')}: a tensor from an earlier trace is used "
                    "in this one. To keep a value between calls, write it into a tensor that "
                    "exists: state.set(value), not state = value"
                )
            return tensor.value
        if tensor in self._assigned:
            return self._assigned[tensor].value
        if tensor not in self.captured:
            tensor.make_plain()
            self.watch(tensor)
            self.captured[tensor] = self.placeholder(Value(tensor.shape, tensor.dtype)).value
        return self.captured[tensor]

    def add(self, node: Node) -> tuple[Tensor, ...]:
        self.nodes.append(node)
        return tuple(self.placeholder(value) for value in node.outputs)

    def assign(self, target: Tensor, source: Tensor, gated: bool = True) -> None:
        """Note the next value of `target`. With `gated=False` it is stored whatever the gate."""
        if target.is_placeholder:
            target.value = self.value_of(source)
            return
        self.value_of(target)
        self._assigned[target] = _Assignment(self.value_of(source), context.origin, gated)

    def assigned_values(self) -> list[Tensor]:
        """The next values noted so far."""
        return [Tensor(self.backend, noted.value) for noted in self._assigned.values()]

    def indices_are_valid(self) -> Tensor | None:
        """A boolean scalar that sums up the index checks, if there are any."""
        verdict = None
        for check in self.index_checks:
            passed = check.finding[0] < 0
            verdict = passed if verdict is None else verdict & passed
        return verdict

    def close_updates(self) -> dict[Value, Value]:
        gate = self.gate
        if gate is None and self._assigned:
            gate = self.indices_are_valid()
        updates = {}
        for target, (new, origin, gated) in self._assigned.items():
            old = self.captured[target]
            updates[old] = new
            if gate is not None and gated:
                updates[old] = Value(old.shape, old.dtype)
                choice = (self.value_of(gate), new, old)
                self.add(Node("where", choice, (updates[old],), origin=origin))
        return updates


@dataclass(eq=False)
class Traced:
    """A finished trace.

    The graph's inputs are the arguments, then the captured tensors. Its outputs are the
    function's results, then the findings of the index checks.
    """

    graph: Graph
    captured: dict[Value, Tensor]
    result_structure: Hashable
    results: list[Tensor]  # placeholders
    index_checks: list[IndexCheck]
    before_replay: list[Callable[[], None]]
    watched: list[Revised]
    revision: int

    @property
    def arguments(self) -> tuple[Value, ...]:
        return self.graph.inputs[: len(self.graph.inputs) - len(self.captured)]

    def is_current(self) -> bool:
        """Would tracing again give the same graph?"""
        if self.revision != Revised.latest:
            if any(watched.revised_since(self.revision) for watched in self.watched):
                return False
            self.revision = Revised.latest
        return True


def trace(backend: Backend, function: Callable[..., Any], *args: Any) -> Traced:
    """Record `function(*args)`. Of the arrays and tensors in `args`, only the shapes matter."""
    leaves, structure = tree.flatten(args)
    opened = Trace(backend)
    placeholders = [
        opened.placeholder(Value(leaf.shape, backend.dtype_for(leaf.dtype))) for leaf in leaves
    ]
    arguments = [placeholder.value for placeholder in placeholders]
    with backend, scoped(trace=opened, recording=False, origin=Origin()):
        results, result_structure = tree.flatten(function(*tree.unflatten(structure, placeholders)))
        results = [r if isinstance(r, Tensor) else backend.array(r) for r in results]
        findings = [check.finding for check in opened.index_checks]
        outputs = tuple(opened.value_of(tensor) for tensor in (*results, *findings))
        updates = opened.close_updates()
    graph = Graph((*arguments, *opened.captured.values()), tuple(opened.nodes), outputs, updates)
    return Traced(
        graph,
        {value: tensor for tensor, value in opened.captured.items()},
        result_structure,
        results,
        opened.index_checks,
        opened.before_replay,
        list(opened.watched.values()),
        Revised.latest,
    )
