"""The op table. An entry is a shape rule and a gradient; kernels belong to the backends."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Union

from neonish.core.graph import Node, Value

if TYPE_CHECKING:
    from neonish.core.tensor import Tensor


@dataclass(frozen=True)
class Saved:
    """What a gradient rule gets to know about the forward call."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


#: The gradient of one input: None if it has none, or a function so that it is computed only
#: when somebody needs it.
Gradient = Union["Tensor", Callable[[], "Tensor"], None]


@dataclass(frozen=True)
class Op:
    """One entry of the table.

    `infer(*values, **attrs)` validates a call and returns its output `Value` (or a tuple).
    `gradient(saved, *output_gradients)` returns one `Gradient` per input, written with ops; an
    output that nothing depends on has the gradient None. An op without a rule stops gradients.
    """

    name: str
    infer: Callable[..., Value | tuple[Value, ...]]
    gradient: Callable[..., Sequence[Gradient]] | None = None
    flops: Callable[[Node], int] | None = None  # of the direct algorithm, where it is notable
    elementwise: bool = False
    communicates: bool = False  # with other processes: never dropped, merged or hoisted


OPS: dict[str, Op] = {}


def define(
    name: str,
    infer: Callable[..., Value | tuple[Value, ...]],
    gradient: Callable[..., Sequence[Gradient]] | None = None,
    **traits: Any,
) -> None:
    assert name not in OPS, f"{name} is defined twice"
    OPS[name] = Op(name, infer, gradient, **traits)


def count_flops(node: Node) -> int:
    rules = ((OPS[member.op].flops, member) for member in node.members)
    return sum(rule(member) for rule, member in rules if rule)


def communicates(node: Node) -> bool:
    return any(OPS[member.op].communicates for member in node.members)
