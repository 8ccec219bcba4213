"""The dispatcher: every op is validated here, then run or traced, and recorded for autograd."""

from __future__ import annotations

from functools import partial
from typing import Any

from neonish.core.annotations import propagate
from neonish.core.context import context, current_backend
from neonish.core.decomposition import run_fused, runs_whole
from neonish.core.graph import Node
from neonish.core.op import OPS
from neonish.core.tape import Record, is_recorded
from neonish.core.tensor import Tensor


def apply(name: str, *inputs: Tensor, **attrs: Any) -> Tensor:
    """Call the op `name`. Attributes are numbers, strings, None, or tuples of those."""
    return apply_many(name, *inputs, **attrs)[0]


def apply_many(name: str, *inputs: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
    """`apply`, for an op with several outputs."""
    op, trace, origin = OPS[name], context.trace, context.origin
    backend = trace.backend if trace else inputs[0].backend if inputs else current_backend()
    for tensor in inputs:
        if tensor.backend is not backend:
            raise ValueError(
                f"{origin.describe(name)}: its tensors are on two backends, {backend} and "
                f"{tensor.backend}; use model.to(backend) or backend.array(tensor)"
            )
    values = tuple([trace.value_of(x) if trace else x.value for x in inputs])
    try:
        inferred = op.infer(*values, **attrs)
    except (ValueError, TypeError) as error:
        raise type(error)(f"{origin.describe(name)}: {error}") from None
    results = inferred if isinstance(inferred, tuple) else (inferred,)
    node = Node(name, values, results, attrs, origin)

    # In a recorded backward pass, an op without a gradient rule is recorded too, so that
    # differentiating it raises an error and does not silently give zero.
    needs_record = op.gradient or op.decompose or origin.phase == "bprop"
    if trace:
        outputs = trace.add(node)
    elif not op.composite or runs_whole(backend, node):
        outputs = backend.execute(node, inputs)
    elif fused := run_fused((op, repr(attrs)), partial(op.expand, **attrs), inputs):
        outputs = tuple(fused)
    else:
        with backend:
            outputs, needs_record = op.expand(*inputs, **attrs), False  # its parts are recorded
    if needs_record and is_recorded(inputs):
        Record(op, inputs, outputs, attrs)
    if outputs:
        propagate(node, inputs, outputs[0])
    return outputs
