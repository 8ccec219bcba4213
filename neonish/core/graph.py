"""The graph that tracing records and passes rewrite.

A graph is a pure function. It changes nothing: `Graph.updates` only says which inputs are to
be replaced by which results, and a plan carries that out. Values and nodes are immutable, so a
rewritten graph shares with the original every value that survived.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from neonish.core.dtypes import name_of
from neonish.core.layout import CONTIGUOUS, Layout, Shape
from neonish.errors import Phase


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor's shape and type, without its data. Two values are equal only if identical."""

    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def nbytes(self, layout: Layout = CONTIGUOUS) -> int:
        return math.prod(layout.stored_shape(self.shape)) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{name_of(self.dtype)}{list(self.shape)}"


class Origin(NamedTuple):
    """Where a node comes from, in the user's terms."""

    layers: tuple[str, ...] = ()
    phase: Phase = "fprop"
    op: str | None = None  # in bprop: the forward op that is being differentiated

    @property
    def layer(self) -> str:
        return "+".join(self.layers)

    def describe(self, op: str) -> str:
        return f"{op} in layer '{self.layer}'" if self.layers else op


@dataclass(frozen=True, eq=False)
class Node:
    """One call of an op. A fused node has a `body`: the unfused nodes that define it."""

    op: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    body: tuple[Node, ...] = ()

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def members(self) -> tuple[Node, ...]:
        """The table ops that this node computes: its body, or the node itself."""
        return self.body or (self,)

    def substitute(self, renamed: Mapping[Value, Value]) -> Node:
        """This node, reading `renamed[v]` wherever it read `v`."""
        if renamed.keys().isdisjoint(self.inputs):
            return self
        inputs = tuple([renamed.get(value, value) for value in self.inputs])
        body = tuple([member.substitute(renamed) for member in self.body])
        return Node(self.op, inputs, self.outputs, self.attrs, self.origin, body)

    def signature(self) -> Hashable:
        """Equal for two nodes exactly when they compute the same function of their inputs."""
        numbers: dict[Value, int] = {}
        parts: list[Hashable] = []
        for node in (self, *self.body):
            attrs = repr(sorted(node.attrs.items())) if node.attrs else ""
            parts += node.op, attrs, len(node.inputs)
            for value in (*node.inputs, *node.outputs):
                parts += numbers.setdefault(value, len(numbers)), value.shape, value.dtype
        return tuple(parts)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in topological order."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    updates: Mapping[Value, Value] = field(default_factory=dict)  # input -> its next value
    #: Loop-carried values. Each key is a function of one updated input, and maps to the same
    #: function of that input's next value. A plan may keep the latter for its next run and skip the
    #: former.
    carried: Mapping[Value, Value] = field(default_factory=dict)

    @property
    def results(self) -> tuple[Value, ...]:
        """Every value that outlives a run."""
        return (*self.outputs, *self.updates.values())

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def consumers(self) -> defaultdict[Value, list[Node]]:
        users: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                users[value].append(node)
        return users

    def rewritten(
        self, nodes: Iterable[Node], renamed: Mapping[Value, Value] | None = None
    ) -> Graph:
        """A graph with other nodes, in which every use of `v` has become `renamed[v]`."""
        renamed = renamed or {}
        return Graph(
            self.inputs,
            tuple((node.substitute(renamed) for node in nodes) if renamed else nodes),
            tuple(renamed.get(value, value) for value in self.outputs),
            {old: renamed.get(new, new) for old, new in self.updates.items()},
            self.carried,
        )

    def __str__(self) -> str:
        numbers: dict[Value, int] = {}

        def names(values: Iterable[Value], typed: bool = False) -> str:
            return ", ".join(
                f"%{numbers.setdefault(v, len(numbers))}" + (f": {v}" if typed else "")
                for v in values
            )

        lines = [f"graph({names(self.inputs, typed=True)})"]
        for node in self.nodes:
            op = "+".join(member.op for member in node.members)
            attrs = "".join(f" {key}={value}" for key, value in node.attrs.items())
            call = f"{names(node.outputs, typed=True)} = {op}({names(node.inputs)}){attrs}"
            lines.append(f"  {call}  # {node.origin.phase} {node.origin.layer}".rstrip())
        lines += [f"  {names([old])} <- {names([new])}" for old, new in self.updates.items()]
        return "\n".join([*lines, f"  return {names(self.outputs)}"])
