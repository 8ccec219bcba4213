"""neonish: neon's layers and models on three interchangeable, cross-checked backends."""

from neonish import autograd, ops
from neonish.core.tensor import Tensor
from neonish.errors import BackendUnavailable, NumericalError, SlowPathWarning
from neonish.log import logger

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailable",
    "NumericalError",
    "SlowPathWarning",
    "Tensor",
    "autograd",
    "logger",
    "ops",
]
