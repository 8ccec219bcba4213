"""The model, and ready-made networks."""

from neonish.aliases import neon_names
from neonish.models.finetune import fine_tune, freeze
from neonish.models.generation.text import generate_text
from neonish.models.generation.tokens import generate
from neonish.models.hub import pretrained
from neonish.models.hub.info import tokenizer_of
from neonish.models.hub.peft import load_lora, save_lora
from neonish.models.hub.saving import save_pretrained
from neonish.models.input_options import image_options, text_options
from neonish.models.lora import add_lora, merge_lora
from neonish.models.model import Model
from neonish.models.prediction import Prediction
from neonish.models.recipes import default_model, train
from neonish.models.segmentation import Segmentation
from neonish.models.summary import Summary
from neonish.training.classification import ClassificationReport
from neonish.training.history import History
from neonish.training.inference import Scores

__all__ = [
    "ClassificationReport",
    "History",
    "Model",
    "Prediction",
    "Scores",
    "Segmentation",
    "Summary",
    "add_lora",
    "default_model",
    "fine_tune",
    "freeze",
    "generate",
    "generate_text",
    "image_options",
    "load_lora",
    "merge_lora",
    "pretrained",
    "save_lora",
    "save_pretrained",
    "text_options",
    "tokenizer_of",
    "train",
]

__getattr__ = neon_names(__name__)
