"""timm's ResNets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from neonish.files.safetensors import read_safetensors
from neonish.initializers import Constant, Gaussian
from neonish.layers import Affine, Dropout
from neonish.models.hub.info import PretrainedInfo
from neonish.models.hub.repository import Repository
from neonish.models.hub.settings import ACTIVATIONS, refuse_unsupported
from neonish.models.model import Model
from neonish.models.resnet import GLOBAL_POOLS, OUTPUT_STRIDES, resnet_trunk
from neonish.models.state import load_state_dict, state_dict

_RESNET_ATTRIBUTES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "gmean",
    "running_var": "gvar",
}
#: The values that each setting may have. Of timm's `model_args`, any other key is refused too.
_RESNET_CHOICES: dict[str, Sequence[Any]] = {
    "act_layer": list(ACTIVATIONS),
    "global_pool": [*GLOBAL_POOLS, "fast", *(f"fast{kind}" for kind in GLOBAL_POOLS)],
    "output_stride": OUTPUT_STRIDES,
    "norm_layer": ["batchnorm", "batchnorm2d"],
    "channels": [[64, 128, 256, 512]],
    "stem_type": [""],
    **{key: [1] for key in ("cardinality", "block_reduce_first", "down_kernel_size")},
    **{key: [64] for key in ("base_width", "stem_width")},
    **{
        key: [None, False, {}]
        for key in ("avg_down", "replace_stem_pool", "aa_layer", "block_args")
    },
}
#: Those that may have any value. The last three concern only how timm trains.
_RESNET_FREE = (
    "num_classes",
    "in_chans",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "zero_init_last",
)


def timm_recipe(config: dict[str, Any]) -> dict[str, Any]:
    """What a timm model says about its inputs. Early versions wrote that at the top level."""
    recipe = config.get("pretrained_cfg", config)
    channels, *size = recipe["input_size"]
    channels = (config.get("model_args") or {}).get("in_chans") or channels
    return recipe | {"input_size": (channels, *size)}


def load_resnet(
    repository: Repository, classes: int | None, ending: list[Any], shape: Any
) -> Model:
    try:
        return _resnet(repository, classes, ending, shape)
    except KeyError as error:
        raise ValueError(f"the config.json of {repository.name} lacks the entry {error}") from None


def _resnet(repository: Repository, classes: int | None, ending: list[Any], shape: Any) -> Model:
    name, config = repository.name, repository.config
    given = config.get("model_args") or {}
    if not isinstance(given, dict):
        raise ValueError(f"the model_args of {name} are not a mapping, but {given!r}")
    given = {"global_pool": config.get("global_pool", "avg")} | given
    refuse_unsupported(
        name, {k: v for k, v in given.items() if k not in _RESNET_FREE}, _RESNET_CHOICES
    )
    arrays = {}
    for key, array in read_safetensors(repository.file("model.safetensors")).items():
        layer, _, attribute = key.rpartition(".")
        if key == "fc.bias":
            arrays["fc_bias.W"] = array
        elif array.ndim > 1:
            arrays[f"{layer}.W"] = array
        elif attribute != "num_batches_tracked":
            arrays[f"{layer}.{_RESNET_ATTRIBUTES.get(attribute, attribute)}"] = array

    outputs = config["num_classes"] if classes is None else classes
    head = Affine(outputs, Gaussian(0, 0.01), bias=Constant(0), name="fc")
    trunk = resnet_trunk(
        config["architecture"],
        Constant(0),
        ACTIVATIONS[given.get("act_layer", "relu")],
        given.get("output_stride", 32),
        given["global_pool"].removeprefix("fast") or "avg",
    )
    if rate := given.get("drop_rate"):
        trunk.append(Dropout(1 - rate, name="drop", compat_mode="caffe"))
    model = Model([trunk, head, ending])
    model.initialize(tuple(shape or timm_recipe(config)["input_size"]))
    if classes is not None:
        arrays.update((key, a) for key, a in state_dict(model).items() if key.startswith("fc"))
    load_state_dict(model, arrays)
    info = PretrainedInfo.read(repository)
    info.new_weights = [] if classes is None else ["fc.W", "fc_bias.W"]
    info.attach(model)
    return model
