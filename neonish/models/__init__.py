"""The model, and ready-made networks."""

from neonish.models.model import Model

__all__ = ["Model"]
