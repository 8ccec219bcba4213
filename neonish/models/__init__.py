"""The model, and ready-made networks."""

from neonish.aliases import neon_names
from neonish.models.finetune import freeze
from neonish.models.hub import pretrained
from neonish.models.language import generate
from neonish.models.model import Model

__all__ = ["Model", "freeze", "generate", "pretrained"]

__getattr__ = neon_names(__name__)
