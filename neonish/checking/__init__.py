"""Recompute what a plan's kernels did in float64, and name the one that is wrong.

Bottom up: `regions` and `rounding` know the ops, and `reference_check` judges one node with
them. An `inspection` applies that to a launch, an `examination` to a whole step, and the `audit` to
samples of a run. `blame` explains a step that the guard stopped.
"""
