"""Mixed precision (autocast), as a pass: which values of a float32 graph are stored in 16 bits.

GEMMs and convolutions round their operands, and their results stay in 16 bits through the ops that
lose no further accuracy by that. The inputs of all else are upcast to float32: costs, statistics,
sums of gradients, the update, and any op without an `Op.autocast`. So weights and results are
float32 in every mode.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from neonish.compiler.fusion import Test
from neonish.core.graph import Graph, Node, Origin, Value
from neonish.core.op import OPS


def lower_precision(graph: Graph, dtype: np.dtype, rewritable: Test) -> Graph:
    """Store activations and their gradients as `dtype`, around the `rewritable` nodes."""
    consumers, results = graph.consumers(), set(graph.results)
    built = _Builder()
    lowered: dict[Value, Value] = {}  # what is now computed in place of a float32 value

    def role(node: Node) -> str | None:
        found = None if node.body or not rewritable(node) else OPS[node.op].autocast
        if found in (None, "reads"):
            return found
        return found if node.origin.phase != "update" and node.output.dtype == np.float32 else None

    def roles_of_users(value: Value) -> Iterator[str | None]:
        if value in results:
            yield None
        for user in consumers[value]:
            if user.op in ("reshape", "transpose") and role(user):
                yield from roles_of_users(user.output)
            else:
                yield role(user)

    def widened(value: Value, user: Node) -> Value:
        if value not in lowered:
            return value
        if _is_elementwise(user):  # its own cast is fused into it, and never stored
            return built.add(_cast(lowered[value], value.dtype, user.origin)).output
        return built.shared_cast(lowered[value], value.dtype, user.origin)

    for node in graph.nodes:
        inputs = [lowered.get(value, value) for value in node.inputs]
        to_lower: list[Value] = []
        if role(node) == "gemm":
            for i, operand in enumerate(node.inputs[:2]):
                inputs[i] = lowered.get(operand) or built.shared_cast(operand, dtype, node.origin)
            # A GEMM can give float32, as a weight's gradient should be. A convolution cannot.
            is_gemm = node.op in ("matmul", "linear")
            if not is_gemm or {"gemm", "follows"} & set(roles_of_users(node.output)):
                to_lower = [node.output]
        elif role(node) == "follows":
            # A running sum that is float32, such as a residual, stays so.
            terms = [v for v in node.inputs if node.op == "add" and v.shape == node.output.shape]
            if any(v in lowered for v in node.inputs) and all(v in lowered for v in terms):
                to_lower = [node.output]
        elif role(node) != "reads":
            node = node.substitute({v: widened(v, node) for v in dict.fromkeys(node.inputs)})
            inputs = list(node.inputs)
            if role(node) == "writes":
                users = {value: set(roles_of_users(value)) for value in node.outputs}
                to_lower = [v for v in node.outputs if users[v] - {"reads"} == {"gemm"}]
        lowered.update((value, Value(value.shape, dtype)) for value in to_lower)
        outputs = tuple(lowered.get(value, value) for value in node.outputs)
        built.add(replace(node, inputs=tuple(inputs), outputs=outputs))
        if to_lower and node.op == "conv_weight_grad":  # before it is added to another
            widening = _cast(lowered.pop(node.output), node.output.dtype, node.origin)
            built.add(replace(widening, outputs=node.outputs))

    producers = graph.producers()
    ends = (value for value in graph.results if value in lowered)
    renamed = {v: built.shared_cast(lowered[v], v.dtype, producers[v].origin) for v in ends}
    return graph.rewritten(built.nodes(), renamed)


def _is_elementwise(node: Node) -> bool:
    return not node.body and OPS[node.op].elementwise


def _cast(value: Value, dtype: np.dtype, origin: Origin) -> Node:
    return Node("cast", (value,), (Value(value.shape, dtype),), {"dtype": dtype.name}, origin)


class _Builder:
    """The new graph's nodes, with each shared cast where it costs least."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._producers: dict[Value, Node] = {}
        self._casts: dict[tuple[Value, np.dtype], Value] = {}
        self._casts_after: defaultdict[Node, list[Node]] = defaultdict(list)

    def add(self, node: Node) -> Node:
        self._nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))
        return node

    def shared_cast(self, value: Value, dtype: np.dtype, origin: Origin) -> Value:
        """All views of a value share its cast, which follows an elementwise producer, to fuse."""
        if (value, dtype) not in self._casts:
            producer, cast = self._producers.get(value), _cast(value, dtype, origin)
            if producer and producer.op == "reshape":
                source = self.shared_cast(producer.inputs[0], dtype, origin)
                self.add(replace(producer, inputs=(source,), outputs=cast.outputs, origin=origin))
            elif producer and _is_elementwise(producer) and producer.origin.phase == origin.phase:
                self._casts_after[producer].append(cast)
            else:
                self.add(cast)
            self._casts[value, dtype] = cast.output
        return self._casts[value, dtype]

    def nodes(self) -> Iterator[Node]:
        for node in self._nodes:
            yield from (node, *self._casts_after[node])
