"""Starting values for parameters."""

from neonish.initializers.initializer import (
    Constant,
    Gaussian,
    GlorotUniform,
    Initializer,
    Kaiming,
    Uniform,
    Xavier,
)

__all__ = ["Constant", "Gaussian", "GlorotUniform", "Initializer", "Kaiming", "Uniform", "Xavier"]
