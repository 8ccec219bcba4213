"""Pretrained models, from the Hugging Face hub or from a folder laid out like one of its own.

Only JSON, text and safetensors files are read, and none of them holds code that is run.
"""

from __future__ import annotations

import numbers
import warnings

from neonish.core.context import current_backend
from neonish.core.layout import Shape
from neonish.layers import Activation
from neonish.layers.transformer_stacks import quantize
from neonish.models.hub.building import load_transformer
from neonish.models.hub.families import FAMILIES
from neonish.models.hub.info import PretrainedInfo  # noqa: F401
from neonish.models.hub.repository import ADAPTER_CONFIG, SHORT_NAMES, Location, Repository, fetch  # noqa: F401
from neonish.models.hub.resnet import load_resnet
from neonish.models.model import Model
from neonish.models.resnet import RESNETS
from neonish.transforms import Softmax


def pretrained(
    name: Location | Repository,
    classes: int | None = None,
    softmax: bool | None = None,
    input_shape: Shape | list[Shape] | None = None,
    *,
    revision: str | None = None,
    weights: str | None = None,
) -> Model:
    """A published model with its weights, on the current backend.

    It is a BERT, DistilBERT, RoBERTa, XLM-R, ViT, GPT-2, Llama or Qwen2, or one of timm's ResNets.
    It returns logits, or the last hidden states (N, T, F) if it has no head of classes or tokens.

    Args:
        name: a repository on the hub, such as "timm/resnet18.a1_in1k", or a local folder.
        classes: give it a new, untrained head with so many outputs.
        softmax: end in the `Softmax` that `CrossEntropyMulti` expects; by default with two or
            more `classes`.
        input_shape: the sample shape that checkpoints and exports are made for.
        revision: a branch, a tag or a commit of the repository.
        weights: "float32" widens matrices that are published in bfloat16. By default they stay
            so until they are trained. The arithmetic is the same. "int8" rounds a transformer's
            matrices to 8 bits, which makes generation faster.

    >>> pretrained("timm/resnet18.a1_in1k").get_outputs(images)
    """
    if classes is not None and (not isinstance(classes, numbers.Integral) or classes < 1):
        raise ValueError(f"pretrained: classes is a positive whole number, not {classes!r}")
    if weights not in (None, "float32", "int8"):
        raise ValueError(f"pretrained: weights is 'float32', 'int8' or None, not {weights!r}")
    if softmax and classes == 1:
        raise ValueError("pretrained: the softmax of one output is always 1; give classes=2")
    current_backend()  # without one, fail before the download
    repository = Repository.of(name, revision)
    name, config = repository.name, repository.config
    if repository.folder and repository.optional(ADAPTER_CONFIG):  # transformers would add them
        warnings.warn(
            f"{name} also holds adapters, which are left out: see load_lora", stacklevel=2
        )
    if softmax is None:
        softmax = classes is not None and classes > 1
    ending = [Activation(Softmax(), name="softmax")] if softmax else []
    if str(config.get("architecture")) in RESNETS:
        if weights == "int8":
            raise ValueError(f"{name} is a ResNet, and weights='int8' is for transformers")
        return load_resnet(repository, classes, ending, input_shape)
    if str(config.get("model_type")) in FAMILIES:
        model = load_transformer(repository, classes, ending, input_shape, weights != "float32")
        if weights == "int8":
            quantize(model)
        return model
    kind = config.get("architecture") or config.get("model_type")
    raise ValueError(
        f"{name} is of the architecture {kind!r}; pretrained() knows {', '.join(FAMILIES)}, and "
        f"timm's {', '.join(RESNETS)}"
    )
