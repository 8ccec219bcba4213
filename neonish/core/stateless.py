"""See `neonish.core.context`."""

from neonish.core.context import stateless

__all__ = ["stateless"]
