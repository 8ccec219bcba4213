"""Training a pretrained model further."""

from __future__ import annotations

from typing import Any

from neonish.layers import BatchNorm, Bias, Layer
from neonish.models.hub import Source, read_config, timm_recipe
from neonish.models.model import Model
from neonish.models.resnet import RESNETS
from neonish.optimizers import Adam, Optimizer
from neonish.optimizers.step_schedules import CosineSchedule


def freeze(model: Model, layer: str | None = None) -> list[Layer]:
    """Train only what follows the named layer, or by default only the head. Returns those layers.

    A layer's sublayers, and its bias or batch norm, are frozen with it. A frozen batch norm keeps
    to its running statistics, and the backward pass stops at the first layer that trains.
    """
    if not model.is_built:
        raise ValueError("freeze: the model has no weights yet; call model.initialize(shape) first")
    layers = model.walk()
    if layer is None:
        mains = (i for i, one in enumerate(layers) if one.has_params and not _is_ending(one))
        boundary = max(mains, default=0)
    else:
        own = [one for one in layers if one.name in (layer, f"{layer}_bias", f"{layer}_bnorm")]
        if not own:
            names = ", ".join(one.label for one in getattr(model.layers, "layers", ()))
            raise ValueError(f"freeze: there is no layer {layer!r}; the outermost are {names}")
        boundary = 1 + max(layers.index(low) for one in own for low in one.walk())
    training = [one for one in layers[boundary:] if one.has_params]
    if not training:
        raise ValueError(f"freeze: no layer with parameters follows {layer!r}")
    for position, one in enumerate(layers):
        for tensor in one.tensors().values():
            tensor.frozen = bool(tensor.grad_mode) and position < boundary
    return training


def _is_ending(layer: Layer) -> bool:
    return isinstance(layer, (Bias, BatchNorm))


def image_options(name: Source, image_size: int | None = None) -> dict[str, Any]:
    """The keywords with which `neonish.data.load` prepares images as a pretrained model expects."""
    config = read_config(name)
    if config.get("architecture") not in RESNETS:
        raise ValueError(f"{name} is not an image classifier that pretrained() knows")
    try:
        recipe = timm_recipe(config)
        channels, size, width = recipe["input_size"]
        if size != width and not image_size:
            raise ValueError(
                f"{name} has an input_size of {size}x{width}, but a pretrained model is given "
                "square images; choose their side with image_size"
            )
        return {  # with timm's defaults
            "image_size": image_size or size,
            "resize": int((image_size or size) / (recipe.get("crop_pct") or 0.875)),
            "crop_mode": recipe.get("crop_mode") or "center",
            "interpolation": recipe.get("interpolation") or "bicubic",
            "channels": channels,
            "standardize": (recipe["mean"], recipe["std"]),
        }
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the config.json of {name} has a malformed entry: {error}") from None
    except KeyError as error:
        raise ValueError(f"the config.json of {name} lacks the entry {error}") from None


def finetuning_optimizer(steps: int, head_only: bool = False) -> Optimizer:
    """Adam with a warm-up over a tenth of the steps, and then a cosine. A lone head goes faster."""
    schedule = CosineSchedule(max(steps, 1), warmup_steps=steps // 10)
    return Adam(learning_rate=0.005 if head_only else 0.001, schedule=schedule)
