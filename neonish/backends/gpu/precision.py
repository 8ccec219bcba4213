"""Mixed precision, as a pass: which values of a float32 graph are stored in 16 bits.

Products round their operands, and their results stay narrow through the ops that lose nothing
more by it. Everything else is widened first: costs, statistics, sums of gradients, the update,
and any op that is not listed here. So weights and results are float32 in every mode.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from neonish.core.graph import Graph, Node, Origin, Value
from neonish.core.op import OPS
from neonish.ops.conv import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from neonish.ops.pool import AVG_POOLS, MAX_POOLS

#: The inputs that each product takes narrow. A convolution rounds its filter as it packs it.
PRODUCTS = {
    **dict.fromkeys((*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, "conv_input_grad"), (0,)),
    **dict.fromkeys(("conv_weight_grad", "matmul", "linear"), (0, 1)),
}
#: Ops that take inputs of either width, and give a narrow result from a narrow one.
FOLLOWERS = (
    {"add", "relu", "relu_grad", "gelu", "gelu_grad", "dropout"}
    | {"batch_norm", "batch_norm_input_grad", "reshape", "transpose", "slice", "unslice"}
    | {*MAX_POOLS, *AVG_POOLS, "max_pool_grad", "avg_pool_grad"}
)
#: Ops that take inputs of either width, and keep the type of their results.
READERS = {"sum", "all_finite", "batch_moments", "batch_norm_param_grads", "max_pool_index"}


def narrow_type(precision: str) -> np.dtype | None:
    if precision == "bf16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(np.float16) if precision == "fp16" else None


def lower_precision(graph: Graph, dtype: np.dtype, is_ours: Callable[[Node], bool]) -> Graph:
    """Store activations and their gradients as `dtype`, around the nodes that are ours."""
    consumers = graph.consumers()
    nodes: list[Node] = []
    narrow: dict[Value, Value] = {}  # what is now computed in place of a float32 value
    casts: dict[tuple[Value, np.dtype], Value] = {}

    def cast(value: Value, to: np.dtype, origin: Origin, shared: bool = True) -> Value:
        if not shared or (value, to) not in casts:
            result = Value(value.shape, to)
            nodes.append(Node("cast", (value,), (result,), {"dtype": to.name}, origin))
            if not shared:
                return result
            casts[value, to] = result
        return casts[value, to]

    def widened(value: Value, user: Node) -> Value:
        # An elementwise user gets a cast of its own, which is fused into it and never stored.
        shared = bool(user.body) or not OPS[user.op].elementwise
        return cast(narrow[value], value.dtype, user.origin, shared) if value in narrow else value

    def takes_narrow(node: Node) -> bool:
        return is_ours(node) and node.origin.phase != "update"

    def feeds_narrow(value: Value) -> bool:
        """Would anybody store less if `value` were narrow? Not so for a weight's gradient."""
        return any(
            feeds_narrow(user.output)
            if user.op in ("reshape", "transpose")
            else takes_narrow(user) and (user.op in PRODUCTS or user.op in FOLLOWERS)
            for user in consumers[value]
        )

    for node in graph.nodes:
        inputs = [narrow.get(value, value) for value in node.inputs]
        is_float32 = bool(node.outputs) and node.output.dtype == np.float32
        if node.op in PRODUCTS and takes_narrow(node) and is_float32:
            for i in PRODUCTS[node.op]:
                inputs[i] = narrow.get(node.inputs[i]) or cast(inputs[i], dtype, node.origin)
            if node.op in ("matmul", "linear"):
                is_narrow = feeds_narrow(node.output)
            else:
                is_narrow = node.op != "conv_weight_grad"
        elif node.op in FOLLOWERS and takes_narrow(node) and is_float32:
            is_narrow = any(value in narrow for value in node.inputs)
            if node.op == "add":  # a running sum that is float32, such as a residual, stays so
                terms = [value for value in node.inputs if value.shape == node.output.shape]
                is_narrow = is_narrow and all(value in narrow for value in terms)
        else:
            is_narrow = False
            if not (node.op in READERS and is_ours(node)):
                wide = {value: widened(value, node) for value in dict.fromkeys(node.inputs)}
                nodes.append(node.substitute(wide))
                continue
        if is_narrow:
            narrow[node.output] = Value(node.output.shape, dtype)
        outputs = tuple(narrow.get(value, value) for value in node.outputs)
        nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs))

    makers = graph.producers()
    results = {v: cast(narrow[v], v.dtype, makers[v].origin) for v in graph.results if v in narrow}
    return graph.rewritten(nodes, results)
