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
    """What a gradient rule gets to know about the forward call."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


#: The gradient of one input: None if it has none, or a function so that it is computed only
#: when somebody needs it.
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
    - "rounded": that of the result, as in IEEE arithmetic;
    - "approximate": a few units in the last place, as for a library's exp;
    - "sum": in proportion to its terms. On the magnitudes of its inputs, with those that it
      `subtracts` made negative, the op itself gives their size;
    - "general": whatever the checker derives or measures for it.

    `axes(node)` tells it which part of the inputs a part of the output needs, in the notation of
    `einsum`: axes with one letter go together, and one that an output lacks is summed. An axis with
    a dot, or beyond the last letter, is needed whole.

    `autocast` is its part in mixed precision. A "product" rounds its two factors to 16 bits. An op
    that "follows" gives a 16-bit result from a 16-bit input, and one that "reads" takes either
    width. Any other gets float32; if it "writes", its result has 16 bits where only products and
    readers use it.
    """

    name: str
    infer: Callable[..., Value | tuple[Value, ...]]
    gradient: Callable[..., Sequence[Gradient]] | None = None
    decompose: Callable[..., Tensor | tuple[Tensor, ...]] | None = None
    #: The decomposition is all there is: it runs, unless a kernel or an override claims the op.
    composite: bool = False
    differentiable_once: bool = False  # the tape cannot follow its gradient rule
    flops: Callable[[Node], int] | None = None  # of the direct algorithm, where it is notable
    #: The inputs whose first two axes, if they keep their sizes, are those of the first output.
    keeps_steps: Callable[[Node], Iterable[int]] = lambda node: ()
    elementwise: bool = False
    communicates: bool = False  # with other processes: never dropped, merged or hoisted
    in_inference: bool = True  # and so in stored graphs; not if only gradients or passes make it
    rounding: Rounding = "general"
    subtracts: tuple[int, ...] = ()
    jumps: tuple[int, ...] = ()  # the inputs in which it is not continuous
    axes: Callable[[Node], str] = lambda node: "->"
    autocast: Literal["product", "follows", "reads", "writes"] | None = None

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
