"""Update rules, and schedules for their learning rates."""

from neonish.aliases import neon_names
from neonish.optimizers.adamw import AdamW
from neonish.optimizers.base import Optimizer
from neonish.optimizers.multi import MultiOptimizer
from neonish.optimizers.rules import Adadelta, Adagrad, Adam, GradientDescentMomentum, RMSProp
from neonish.optimizers.schedules import (
    ExpSchedule,
    PolySchedule,
    PowerSchedule,
    Schedule,
    StepSchedule,
)
from neonish.optimizers.step_schedules import CosineSchedule, WarmupSchedule

__all__ = [
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineSchedule",
    "ExpSchedule",
    "GradientDescentMomentum",
    "MultiOptimizer",
    "Optimizer",
    "PolySchedule",
    "PowerSchedule",
    "RMSProp",
    "Schedule",
    "StepSchedule",
    "WarmupSchedule",
]

__getattr__ = neon_names(__name__)
