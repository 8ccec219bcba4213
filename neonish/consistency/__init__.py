"""Catch a wrong kernel, and name it.

From the bottom up: `regions` and `rounding` know the ops, and the `referee` judges one node with
them. An `inspection` applies that to a launch, an `examination` to a whole step, and the `audit` to
samples of a run. `blame` explains a step that the guard stopped, and `lockstep` is `check`.
"""

from neonish.consistency.environment import Environment
from neonish.consistency.fault import Fault
from neonish.consistency.lockstep import check
from neonish.consistency.report import Report

__all__ = ["Environment", "Fault", "Report", "check"]
