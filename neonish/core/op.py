"""The op table. An entry says what an op means; kernels belong to the backends."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Union

from neonish.core.graph import Node, Value

if TYPE_CHECKING:
    from neonish.core.tape import Part
    from neonish.core.tensor import Tensor


@dataclass(frozen=True)
class Saved:
    """The inputs, outputs and attributes of a forward call, saved for its gradient rule."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


#: The gradient of one input: None if it has none, or a function, which is called only if the
#: gradient is needed.
Gradient = Union["Tensor", "Part", Callable[[], "Tensor"], None]
Rounding = Literal["exact", "rounded", "approximate", "sum", "general"]


@dataclass(frozen=True)
class Op:
    """One entry of the table.

    `infer(*values, **attrs)` validates a call and returns its output `Value` (or a tuple).

    `gradient(saved, *output_gradients)` returns one `Gradient` per input, written with ops; an
    output that nothing depends on has the gradient None.

    `decompose(*tensors, **attrs)` computes the op from other ops. It gives the gradient where there
    is no rule, and takes the rule's place for a second derivative. An op with neither of the two
    stops gradients.

    `rounding` tells the checker what error to allow a kernel:

    - "exact": none, since it only moves or picks elements, or gives no floats;
    - "rounded": one rounding of the result, as in IEEE arithmetic;
    - "approximate": a few units in the last place, as for a library's exp;
    - "sum": proportional to the sum of the terms' magnitudes. The checker finds that by running the
      op on the absolute values of its inputs, negating those listed in `subtracts`;
    - "general": whatever the checker derives or measures for it.

    `axes(node)` tells the checker which region of the inputs a region of the output depends on, in
    the notation of `einsum`: axes with the same letter correspond, and an axis that the output
    lacks is summed over. An axis marked with a dot, or beyond the last letter, is needed in full.

    `autocast` is the op's policy in mixed precision. A "gemm" rounds its two operands to 16 bits.
    An op that "follows" gives a 16-bit result from a 16-bit input, and one that "reads" accepts
    either width. All others get float32 inputs; one that "writes" gives a 16-bit result if only
    "gemm" and "reads" ops consume it.
    """

    name: str
    infer: Callable[..., Value | tuple[Value, ...]]
    gradient: Callable[..., Sequence[Gradient]] | None = None
    decompose: Callable[..., Tensor | tuple[Tensor, ...]] | None = None
    #: Defined only by its decomposition, which runs unless the op has a kernel or an override.
    composite: bool = False
    differentiable_once: bool = False  # its gradient rule cannot be differentiated
    flops: Callable[[Node], int] | None = None  # of the direct algorithm, for compute-bound ops
    #: The inputs whose batch and time axes, if their sizes are unchanged, are those of the first
    #: output. Their `lengths` are propagated.
    keeps_steps: Callable[[Node], Iterable[int]] = lambda node: ()
    elementwise: bool = False
    communicates: bool = False  # with other processes: never dropped, merged or hoisted
    # False if only gradients or passes emit it, so no stored graph has it.
    in_inference: bool = True
    rounding: Rounding = "general"
    subtracts: tuple[int, ...] = ()
    jumps: tuple[int, ...] = ()  # the inputs in which it is not continuous
    axes: Callable[[Node], str] = lambda node: "->"
    autocast: Literal["gemm", "follows", "reads", "writes"] | None = None

    def expand(self, *inputs: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
        """The outputs, by the decomposition."""
        assert self.decompose
        made = self.decompose(*inputs, **attrs)
        return made if isinstance(made, tuple) else (made,)


OPS: dict[str, Op] = {}


def define(
    name: str,
    infer: Callable[..., Value | tuple[Value, ...]],
    gradient: Callable[..., Sequence[Gradient]] | None = None,
    *,
    rounding: Rounding,
    **traits: Any,
) -> None:
    assert name not in OPS, f"{name} is defined twice"
    OPS[name] = Op(name, infer, gradient, rounding=rounding, **traits)


def tape_only(
    name: str, gradient: Callable[..., Sequence[Any]] | None, differentiable_once: bool = True
) -> Op:
    """An op that is recorded for its gradient, but is in no graph and not in the table."""

    def infer(*values: Value) -> Value:
        raise AssertionError(f"{name} is on the tape only")

    return Op(name, infer, gradient, differentiable_once=differentiable_once)


def count_flops(node: Node) -> int:
    rules = ((OPS[member.op].flops, member) for member in node.members)
    return sum(rule(member) for rule, member in rules if rule)


def communicates(node: Node) -> bool:
    return any(OPS[member.op].communicates for member in node.members)
