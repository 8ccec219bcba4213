"""A fault, in the user's terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from neonish import ops
from neonish.checking.reference_check import Mismatch, principal
from neonish.compiler.fuse_horizontally import part_making
from neonish.compiler.kernel import Kernel
from neonish.core.graph import Node
from neonish.errors import Phase, Step, describe_step

if TYPE_CHECKING:
    from neonish.backends.base import Backend

#: What is wrong: a kernel, a compiler pass, a tensor in memory, or the step when run as a whole.
Kind = Literal["kernel", "rewrite", "memory", "replay"]

_PART_OF = {"batch_moments": "batch_norm"}


class Evidence(NamedTuple):
    """Everything needed to run a wrong kernel again."""

    backend: Backend
    node: Node
    kernel: Kernel
    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]


@dataclass(frozen=True)
class Fault:
    """Where a backend went wrong, and how.

    `layer` joins the layers of a fused node with "+". `op` is the name in `neonish.ops`, for a
    gradient that of the op which it differentiates; `computes` lists what the kernel really does.
    """

    backend: str
    step: Step
    layer: str
    phase: Phase
    op: str
    kernel: str
    computes: str
    kind: Kind
    problem: str
    mismatch: Mismatch | None = None
    evidence: Evidence | None = field(default=None, repr=False, compare=False)

    @classmethod
    def at(
        cls,
        backend: str,
        step: Step,
        node: Node,
        members: Sequence[Node] = (),
        **details: Any,
    ) -> Fault:
        """A fault in `node`, or more exactly among some of its `members`."""
        node = part_making(node, members[-1].output) if members else node
        members = tuple(members or node.members)
        chief = principal(members)
        op = chief.op if chief.op in ops.__all__ else chief.origin.op or chief.op
        op = "convert" if chief.op == "convert" else _PART_OF.get(op, op)
        computes = "+".join(member.op for member in node.members if member.op != "full") or "full"
        phase = members[-1].origin.phase
        return cls(backend, step, node.origin.layer, phase, op, computes=computes, **details)

    def as_dict(self) -> dict[str, Any]:
        """The facts, as plain data."""
        facts = {name: value for name, value in vars(self).items() if name != "evidence"}
        if self.mismatch:
            facts["mismatch"] = asdict(self.mismatch)
        return facts

    @property
    def place(self) -> str:
        layer = f"layer '{self.layer}'" if self.layer else ""
        parts = describe_step(self.step), layer, self.phase, f"{self.op} on {self.backend}"
        return ", ".join(filter(None, parts))

    def __str__(self) -> str:
        rows = {"kernel": self.kernel, "computes": self.computes}
        if found := self.mismatch:
            rows["worst element"] = (
                f"{list(found.index)} is {found.got:.9g}, and should be {found.expected:.9g}"
                + (f" within {found.bound:.2g}" if found.bound else "")
            )
            rows["wrong elements"] = f"{found.wrong:,} of {found.size:,}"
            if found.error:
                rows["relative L2"] = f"{found.error:.2g}, and the bound is {found.error_bound:.2g}"
        lines = [f"  {name:15}{text}" for name, text in rows.items()]
        return "\n".join([f"{self.place}: {self.problem}", *lines])
