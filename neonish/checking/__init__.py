"""Recompute what a plan's kernels did in float64, and name the one that is wrong.

From the bottom up: `regions`, `parts` and `rounding` describe the ops, and `reference_check` uses
them to check one node. `inspection` applies that to one kernel launch, `examination` to a whole
step, and `audit` to samples of a run. `blame` explains a step that the guard stopped.
"""
