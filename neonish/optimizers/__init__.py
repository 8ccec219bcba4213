"""Update rules, and schedules for their learning rates."""

from neonish.optimizers.base import Optimizer
from neonish.optimizers.rules import Adam, GradientDescentMomentum
from neonish.optimizers.schedules import Schedule

__all__ = ["Adam", "GradientDescentMomentum", "Optimizer", "Schedule"]
