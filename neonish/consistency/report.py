"""What `neonish.check` found."""

from __future__ import annotations

import shlex
from dataclasses import asdict, dataclass, field
from typing import Any

from neonish.checking.environment import Environment
from neonish.checking.fault import Fault
from neonish.display import Displayed, Table, as_text

_MOST_LISTED = 5


@dataclass
class StepCosts:
    """One step, which every backend took from the same weights.

    `drift` is how far each backend's change of the weights and other state is from that of the
    traced graph in float64, in relative L2. Rounding alone makes that large in a deep network.
    """

    step: int
    float64: float
    costs: dict[str, float]
    drift: dict[str, float]


@dataclass(repr=False)
class Report(Displayed):
    """The costs of each step, and the faults. Print it for a readable summary."""

    nodes: dict[str, int] = field(default_factory=dict)  # checked in a step, on each backend
    steps: list[StepCosts] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reproducer: str | None = None  # the file that `neonish check` wrote for the first fault
    environments: dict[str, Environment] = field(default_factory=dict)  # of each backend

    @property
    def ok(self) -> bool:
        """True if there was no fault."""
        return not self.faults

    @property
    def first(self) -> Fault | None:
        """The earliest fault, or None if all is well."""
        return self.faults[0] if self.faults else None

    def __bool__(self) -> bool:
        return self.ok

    def as_dict(self) -> dict[str, Any]:
        """The same facts as plain data."""
        return {
            "ok": self.ok,
            "first": self.first.as_dict() if self.first else None,
            "environments": {name: one.as_dict() for name, one in self.environments.items()},
            "nodes": self.nodes,
            "steps": [asdict(step) for step in self.steps],
            "faults": [fault.as_dict() for fault in self.faults],
            "notes": self.notes,
            "reproducer": self.reproducer,
        }

    def __str__(self) -> str:
        return as_text(self._display_parts())

    def _display_parts(self) -> list[Table | str]:
        paragraphs: list[Table | str] = []
        paragraphs += ["\n".join(map(str, self.environments.values()))] if self.environments else []
        paragraphs += [self._table()] if self.steps else []
        paragraphs += self.notes
        if self.first:
            paragraphs.append(f"FAULT at {self.first}")
            if others := self.faults[1:]:
                listed = [f"  {fault.place} [{fault.kernel}]" for fault in others[:_MOST_LISTED]]
                paragraphs.append("\n".join([f"and {len(others)} more, starting with", *listed]))
            if self.reproducer:
                command = f"neonish check {shlex.quote(self.reproducer)}"
                paragraphs.append(f"To run this kernel again, on any machine: {command}")
        else:
            checked = ", ".join(f"{count} on {name}" for name, count in self.nodes.items())
            paragraphs.append(f"OK: every kernel agrees with float64 (nodes checked: {checked})")
        return paragraphs

    def _table(self) -> Table:
        names = list(self.nodes)
        titles, rows = ["step", "float64", *names, *(f"drift {name}" for name in names)], []
        for step in self.steps:
            costs = [f"{cost:.7g}" for cost in (step.float64, *map(step.costs.__getitem__, names))]
            rows.append([str(step.step), *costs, *(f"{step.drift[name]:.1e}" for name in names)])
        return Table(titles, rows, ">" * len(titles))
