"""Recompute a region of a node's output in float64, with its error bound (see `rounding`)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from neonish.backends import reference
from neonish.checking import rounding
from neonish.checking.parts import Launch, Part, Request, part_for
from neonish.checking.regions import Region, blocks_of, crop, shrink, size_of
from neonish.checking.rounding import Application, Arithmetic, Array, Error, Slack
from neonish.compiler.rows import Rows
from neonish.core.dtypes import is_float
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape
from neonish.core.op import count_flops

#: Elements that are recomputed at a time. Their slack takes several arrays of that size.
BLOCK_ELEMENTS = 2**18
_FLOPS_PER_ELEMENT = 100  # BLAS does about this many while NumPy handles one element
_DRIFT = 16 * rounding.UNIT  # the most that a running sum of 64 equal terms loses
_ONE_TERM = (range(1),) * 64


@dataclass
class Computed:
    """One member's outputs for a request. Their slack is computed on demand."""

    request: Request
    part: Part
    outputs: dict[Value, Array]
    op: Application | None = None  # None for a sum that is computed in blocks
    slacks: dict[Value, Slack] | None = None


class Stage:
    """The members of a node that lead to `last`, back to values that can be read.

    Without `widen`, they compute in their own types.
    """

    def __init__(
        self, node: Node, last: Node, launch: Launch, arithmetic: Arithmetic, widen: bool = True
    ) -> None:
        self.node, self.last, self.launch, self.arithmetic = node, last, launch, arithmetic
        self._widen = widen
        shown = set(node.outputs) - set(last.outputs)
        self._producers = {v: m for m in node.members for v in m.outputs if v not in shown}
        self._computed: dict[tuple[Node, tuple[Region, ...]], Computed] = {}

    def afresh(self, widen: bool | None = None) -> Stage:
        """The same stage, without the arrays that this one holds."""
        widen = self._widen if widen is None else widen
        return Stage(self.node, self.last, self.launch, self.arithmetic, widen)

    def members(self) -> tuple[Node, ...]:
        needed = {self.last}
        for member in reversed(self.node.members):
            if member in needed:
                needed.update(self._producers[v] for v in member.inputs if v in self._producers)
        return tuple(member for member in self.node.members if member in needed)

    # What it costs

    def work(self, value: Value, region: Region) -> float:
        """Roughly how many elements pass through NumPy for `region`."""
        return self._cost(value, region, None, is_work=True)

    def memory(self, value: Value, region: Region, terms: Region = _ONE_TERM) -> float:
        """Roughly how many elements `region` needs at once, if a sum is limited to `terms`."""
        return self._cost(value, region, terms, is_work=False)

    def _cost(self, value: Value, region: Region, terms: Region | None, is_work: bool) -> float:
        total, waiting, seen = 0.0, [(value, region)], set()
        while waiting:
            value, region = wanted = waiting.pop()
            if wanted in seen:
                continue
            seen.add(wanted)
            if value not in self._producers or not size_of(region):
                total += size_of(region)
                continue
            member = self._producers[value]
            part = part_for(Request(member, value, region, terms, self.launch))
            waiting += zip(member.inputs, part.needs, strict=False)
            total += sum(map(size_of, part.gives)) + part.temporaries
            if is_work:
                share = size_of(part.gives[0]) / max(member.output.size, 1)
                total += share * count_flops(member) / _FLOPS_PER_ELEMENT
            else:
                terms = _ONE_TERM
        return total

    # Values

    def exact(self, value: Value, region: Region) -> Array:
        if value not in self._producers:
            array = self.launch.read(value, region)
            is_widened = self._widen and is_float(value.dtype)
            return array.astype(np.float64, order="C") if is_widened else array
        computed = self.computed(value, region)
        return crop(computed.outputs[value], region, self._given(computed, value))

    def computed(self, value: Value, region: Region) -> Computed:
        request = Request(self._producers[value], value, region, None, self.launch)
        part = part_for(request)
        key = request.node, (*part.needs, *part.gives)
        if key not in self._computed or value not in self._computed[key].outputs:
            is_long = part.summed and self._terms_at_once(request, part) != part.summed
            self._computed[key] = (self._sum if is_long else self._apply)(request, part)
        return self._computed[key]

    def _given(self, computed: Computed, value: Value) -> Region:
        return computed.part.gives[computed.request.node.outputs.index(value)]

    def _apply(self, request: Request, part: Part) -> Computed:
        member = request.node
        # The finiteness test reads all gradients at once, so widening them would waste memory.
        is_finite_check = member.op == "all_finite" and not self.node.body
        inputs = list(
            map(self.launch.read if is_finite_check else self.exact, member.inputs, part.needs)
        )
        for i, derive in part.derived.items():
            inputs[i] = derive(np.float64 if self._widen else inputs[i].dtype.type)
        for i in self.arithmetic.rounded_inputs(member):
            inputs[i] = rounding.nearest_bfloat16(inputs[i])
        function = part.function or reference.functions()[member.op]
        op = Application(member, function, {**member.attrs, **part.attrs}, inputs)
        outputs = {
            value: array if self._widen else array.astype(value.dtype)
            for value, array in zip(member.outputs, op.compute(), strict=True)
        }
        return Computed(request, part, outputs, op)

    def _terms_at_once(self, request: Request, part: Part) -> Shape:
        def memory(terms: Region) -> float:
            return self.memory(request.output, request.region, terms)

        return shrink(part.summed, memory, 2 * BLOCK_ELEMENTS)

    def _partial_sums(self, request: Request, part: Part) -> Iterator[tuple[Stage, Computed]]:
        all_terms = tuple(map(range, part.summed))
        for terms in blocks_of(all_terms, self._terms_at_once(request, part)):
            stage, some = self.afresh(), request._replace(terms=terms)
            yield stage, stage._apply(some, part_for(some))

    def _sum(self, request: Request, part: Part) -> Computed:
        total = Computed(request, part, dict.fromkeys(request.node.outputs, np.zeros((), bool)))
        for _, partial in self._partial_sums(request, part):
            # An op's other outputs are sums too, unless each block of terms has its own region.
            total.outputs = {
                value: so_far + partial.outputs[value]
                for value, so_far in total.outputs.items()
                if self._given(partial, value) == self._given(total, value)
            }
        return total

    # Slack

    def slack(self, value: Value, region: Region) -> Slack:
        if value not in self._producers:
            if value in self.node.outputs:
                # The kernel may have used this output before rounding it to its storage type.
                return rounding.storage_slack(self.exact(value, region), value.dtype)
            return rounding.flushing_slack(self.exact(value, region), value.dtype)
        computed = self.computed(value, region)
        if computed.slacks is None:
            errors = self._errors(computed) if computed.op else self._errors_of_sum(computed)
            computed.slacks = {
                v: rounding.slack_of(computed.request.node, v, exact, errors[v])
                for v, exact in computed.outputs.items()
            }
        slack = computed.slacks[value]
        return None if slack is None else crop(slack, region, self._given(computed, value))

    def _errors(self, computed: Computed) -> dict[Value, Error]:
        op, part = computed.op, computed.part
        assert op
        inherited = list(map(self.slack, op.node.inputs, part.needs))
        for i, derive in part.derived.items():
            if is_float(op.node.inputs[i].dtype):
                inherited[i] = rounding.slack_from_float32(derive(np.float32), op.inputs[i])
        for i in self.arithmetic.rounded_inputs(op.node):
            operand = self.exact(op.node.inputs[i], part.needs[i])
            inherited[i] = rounding.slack_after_rounding(operand, inherited[i])
        errors = rounding.errors_of(op, [*computed.outputs.values()], inherited, self.arithmetic)
        if op.node.op == "sum" and Rows.of(op.node):
            errors = [errors[0].plus(self._error_of_row_sum(computed, *inherited))]
        return dict(zip(computed.outputs, errors, strict=True))

    def _error_of_row_sum(self, computed: Computed, inherited: Slack) -> Error:
        """The errors that do not average out along a row, and that later members may amplify.

        Equal terms all round the same way, and all terms share the error of their row's statistics.
        """
        op, (total,) = computed.op, computed.outputs.values()
        assert op
        members, shared = self.members(), None
        if inherited is not None and any(map(Rows.of, members[: members.index(op.node)])):
            (shared,) = op.compute([np.broadcast_to(inherited, op.inputs[0].shape)])
        return Error(terms=shared, bias=None if op.node is self.last else _DRIFT * total)

    def _errors_of_sum(self, total: Computed) -> dict[Value, Error]:
        errors = dict.fromkeys(total.outputs, Error())
        for stage, partial in self._partial_sums(total.request, total.part):
            more = stage._errors(partial)
            errors = {value: error.plus(more[value]) for value, error in errors.items()}
        return errors
