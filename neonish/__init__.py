"""neonish: neon's layers and models on three interchangeable, cross-checked backends."""

__version__ = "0.1.0"

from neonish import autograd, distributed, kvstore, ops
from neonish.checking.checked import unchecked
from neonish.consistency import check
from neonish.core.configurable import Configurable as NervanaObject
from neonish.core.sequences import Sequences
from neonish.core.tensor import Tensor
from neonish.errors import BackendUnavailable, NumericalError, SlowPathWarning
from neonish.imperative.hybrid import hybridize
from neonish.log import logger
from neonish.ops.sparse import RowSparse
from neonish.pytorch import from_torch
from neonish.training.trainer import Trainer

__all__ = [
    "BackendUnavailable",
    "NervanaObject",
    "NumericalError",
    "RowSparse",
    "Sequences",
    "SlowPathWarning",
    "Tensor",
    "Trainer",
    "autograd",
    "check",
    "distributed",
    "from_torch",
    "hybridize",
    "kvstore",
    "logger",
    "ops",
    "unchecked",
]
