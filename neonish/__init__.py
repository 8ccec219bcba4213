"""neonish: neon's layers and models on three interchangeable, cross-checked backends."""

__version__ = "0.1.0"

from neonish import autograd, distributed, ops
from neonish.consistency import check
from neonish.core.configurable import Configurable as NervanaObject
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.errors import BackendUnavailable, NumericalError, SlowPathWarning
from neonish.log import logger

__all__ = [
    "BackendUnavailable",
    "NervanaObject",
    "NumericalError",
    "Sequences",
    "SlowPathWarning",
    "Tensor",
    "autograd",
    "check",
    "distributed",
    "logger",
    "ops",
]
