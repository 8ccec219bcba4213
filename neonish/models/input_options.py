"""The keywords with which `load` prepares texts and images as a pretrained model expects them."""

from __future__ import annotations

from typing import Any

import numpy as np

from neonish.data.fitting import border_colour
from neonish.data.options import parse_size
from neonish.data.preprocessing import VERSION, Preprocessing, PublishedTexts
from neonish.data.tokenizer import Tokenizer
from neonish.models.hub import Location, PretrainedInfo
from neonish.models.hub.resnet import timm_recipe
from neonish.models.hub.settings import refuse_unsupported

_RESAMPLING = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
#: What transformers' ViTImageProcessor does where its file is silent. These are not ImageNet's.
_VIT_DEFAULTS = {
    **dict.fromkeys(("do_rescale", "do_normalize"), True),
    **dict.fromkeys(("image_mean", "image_std"), 0.5),
    "rescale_factor": 1 / 255,
    "resample": 2,
}


def text_options(name: Location, *, revision: str | None = None) -> dict[str, Any]:
    """The keywords with which `neonish.data.load` reads texts through a model's own tokenizer.

    Batches are then grouped by length, and a language model's data may be chats in JSON Lines.
    """
    info = PretrainedInfo.read(name, revision)
    if info.kind not in ("encoder", "decoder"):
        raise ValueError(f"{name} takes images, and has no tokenizer")
    return options_for(info)


def image_options(
    name: Location, image_size: int | None = None, *, revision: str | None = None
) -> dict[str, Any]:
    """The keywords with which `neonish.data.load` prepares images as a pretrained model expects."""
    info = PretrainedInfo.read(name, revision)
    if info.kind in ("encoder", "decoder"):
        raise ValueError(f"{name} is not an image classifier: for texts, see text_options")
    return options_for(info, image_size)


def options_for(info: PretrainedInfo, image_size: Any = None) -> dict[str, Any]:
    size = parse_size(image_size)
    if info.kind in ("encoder", "decoder"):
        if size:
            raise ValueError(f"image_size is for images, and {info.name} takes texts")
        return {"tokenizer": _tokenizer(info)}
    file = "config.json" if info.kind == "resnet" else "preprocessor_config.json"
    try:
        return (_for_resnet if info.kind == "resnet" else _for_vit)(info, size)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the {file} of {info.name} has a malformed entry: {error}") from None
    except KeyError as error:
        raise ValueError(f"the {file} of {info.name} lacks the entry {error}") from None


def published_texts(info: PretrainedInfo) -> PublishedTexts:
    """How transformers prepares the model's texts, with `truncation=True`."""
    tokenizer, limit = _tokenizer(info), info.json("tokenizer_config.json").get("model_max_length")
    if isinstance(limit, int) and 0 < limit < tokenizer.max_length:
        tokenizer = tokenizer.limited_to(limit)
    shape = (tokenizer.max_length,)
    return PublishedTexts("text", shape, tokenizer=tokenizer.to_json(), version=VERSION)


def published_images(info: PretrainedInfo) -> Preprocessing:
    """How timm, or transformers' image processor, prepares the model's images."""
    options = options_for(info)
    channels, standardize = options["channels"], options["standardize"]
    mean, std = (np.broadcast_to(x, channels).tolist() for x in standardize)
    crop_mode = options.get("crop_mode", "center")
    return Preprocessing(
        "image",
        (channels, *np.broadcast_to(options["image_size"], 2).tolist()),
        mean,
        std,
        white=255,
        resize=options.get("resize"),
        interpolation=options["interpolation"],
        crop_mode=crop_mode,
        border=border_colour(standardize, 255) if crop_mode == "border" else [],
    )


def _tokenizer(info: PretrainedInfo) -> Tokenizer:
    generates = info.kind == "decoder"
    side = info.json("tokenizer_config.json").get("truncation_side") or "right"
    refuse_unsupported(info.name, {"truncation_side": side}, {"truncation_side": ["left", "right"]})
    template = info.chat_template if generates else None
    parsed, limit, types = info.tokenizer(), info.max_length, info.takes_token_types
    special = info.special_tokens
    if generates and not template:  # to end completions with. GPT-2 has only their ids
        for role in ("bos_token", "eos_token"):
            if (number := info.settings[f"{role}_id"]) in range(parsed.get_vocab_size()):
                special.setdefault(role, parsed.id_to_token(number))
    return Tokenizer(parsed.to_str(), limit, types, generates, template, special, side)


def _for_resnet(info: PretrainedInfo, size: tuple[int, int] | None) -> dict[str, Any]:
    if size and size[0] != size[1]:
        raise ValueError(
            f"a pretrained model takes square images: --image-size N, not {size[0]}x{size[1]}"
        )
    recipe = timm_recipe(info.config)
    channels, height, width = recipe["input_size"]
    if height != width and not size:
        raise ValueError(
            f"{info.name} has an input_size of {height}x{width}, but a pretrained model is given "
            "square images; choose their side with image_size"
        )
    side = size[0] if size else height
    return {  # with timm's defaults
        "image_size": side,
        "resize": int(side / (recipe.get("crop_pct") or 0.875)),
        "crop_mode": recipe.get("crop_mode") or "center",
        "interpolation": recipe.get("interpolation") or "bicubic",
        "channels": channels,
        "standardize": (recipe["mean"], recipe["std"]),
    }


def _for_vit(info: PretrainedInfo, size: tuple[int, int] | None) -> dict[str, Any]:
    sides, channels = info.settings.sides("image_size"), info.settings.size("num_channels")
    if size not in (None, sides):
        raise ValueError(
            f"{info.name} has learned positions for images of {sides[0]}x{sides[1]}, so their "
            "size cannot be changed"
        )
    stored = info.json("preprocessor_config.json")
    given: dict[str, Any] = _VIT_DEFAULTS | {k: v for k, v in stored.items() if v is not None}
    if given["resample"] not in _RESAMPLING:
        raise ValueError(f"{info.name} has resample={given['resample']!r}, which is not supported")
    mean, std = (given["image_mean"], given["image_std"]) if given["do_normalize"] else (0, 1)
    white = 255 * (given["rescale_factor"] if given["do_rescale"] else 1)  # to `load` it is 1
    options = {
        "image_size": list(sides),
        "interpolation": _RESAMPLING[given["resample"]],
        "channels": channels,
        "standardize": [(np.broadcast_to(x, channels) / white).tolist() for x in (mean, std)],
    }
    return options | _window(info.name, given, sides)


def _window(name: str, given: dict[str, Any], sides: tuple[int, int]) -> dict[str, Any]:
    """ViT's own processor stretches the whole image. Others take the middle of a larger one."""

    def height_and_width(size: Any) -> tuple[int, int]:
        if isinstance(size, dict):
            size = size.get("shortest_edge") or [size["height"], size["width"]]
        return tuple(np.broadcast_to(size, 2).tolist())

    size = given.get("size", sides)
    resized = height_and_width(size)
    keeps_aspect = isinstance(size, dict) and "shortest_edge" in size
    window = height_and_width(given["crop_size"]) if given.get("do_center_crop") else resized
    is_stretched = resized == sides and not keeps_aspect
    if window != sides or not (is_stretched or resized[0] == resized[1] >= max(sides)):
        raise ValueError(
            f"{name} has size={size!r} in its preprocessor_config.json, from which the model's "
            f"{sides[0]}x{sides[1]} images cannot be made"
        )
    mode = "center" if keeps_aspect else "squash"
    return {} if is_stretched else {"resize": resized[0], "crop_mode": mode}
