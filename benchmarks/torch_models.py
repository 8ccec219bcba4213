"""PyTorch's models, with random weights: the zoo, and the families to draw others from.

They need timm, torchvision and transformers. Nothing is downloaded.
"""

import contextlib
import itertools
import random
from typing import Any, NamedTuple

#: timm's name: the batch and the pixels that are timed, and the fewest pixels worth checking
VISION = {
    "resnet18": (16, 128, 64),
    "mobilenetv3_small_100": (16, 160, 64),
    "efficientnet_b0": (8, 128, 64),
    "convnext_atto": (16, 128, 64),
    "densenet121": (8, 96, 64),
    "regnety_004": (16, 128, 64),
    "vit_tiny_patch16_224": (4, 224, 64),
    "swin_tiny_patch4_window7_224": (2, 224, 64),
}
#: The published sizes, where they are not the defaults of transformers' configuration
LANGUAGE: dict[str, tuple[str, dict[str, Any]]] = {
    "minilm": (
        "bert",
        {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    ),
    "distilgpt2": ("gpt2", {"n_layer": 6}),
    "smollm2": (
        "llama",
        {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        | {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
        | {"tie_word_embeddings": True},
    ),
    "t5-small": ("t5", {"decoder_start_token_id": 0}),
    "whisper-tiny": ("whisper", {}),
}
ZOO = [*VISION, "unet", *LANGUAGE]
#: transformers' text models that build from a configuration with the usual names for its sizes
_TEXT_FAMILIES = (
    "albert bart bloom codegen convbert deberta-v2 distilbert electra falcon gemma gemma2 gpt_neox "
    "gptj granite marian mistral mobilebert modernbert mpnet mt5 olmo opt pegasus phi phi3 qwen2 "
    "qwen3 roberta roformer squeezebert stablelm starcoder2 xglm xlm-roberta"
)
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16}
_TINY |= {"num_key_value_heads": 2, "embedding_size": 64, "rotary_dim": 8}
_TINY |= {"decoder_attention_heads": 4, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
#: What marks the small member of a family in timm, the surest first
_SMALL = "atto femto pico nano xxs _xs tiny _ti _t_ b0 _s0 _s1 small 18 26"
MOST_PARAMETERS = 30_000_000  # of a model that is drawn
_DEPTHS = "num_hidden_layers", "num_decoder_layers", "decoder_layers"


class Problem(NamedTuple):
    module: Any
    inputs: dict[str, Any]
    labels: Any  # None for a module that takes them among its inputs, and gives the loss

    def forward(self, function: Any) -> tuple[Any, Any]:
        """The loss and the logits, by `function`, which is the module or its compiled form."""
        import torch

        if self.labels is None:
            returned = function(**self.inputs)
            return returned.loss, returned.logits
        logits = function(*self.inputs.values())
        logits = logits[0] if isinstance(logits, tuple) else logits
        return torch.nn.functional.cross_entropy(logits, self.labels), logits


def build(name: str, small: bool) -> Problem:
    """One of the zoo, or LIBRARY/NAME. A `small` transformer has two layers and 1,000 tokens."""
    import torch

    torch.manual_seed(0)
    library, _, own = name.rpartition("/")
    if library == "transformers" or name in LANGUAGE:
        return _text(*LANGUAGE.get(name, (own, None)), small)
    batch, pixels, fewest = VISION.get(name, (8, 64, 32 if name == "unet" else 64))
    batch, pixels = (2, fewest) if small else (batch, pixels)
    labels = torch.arange(batch) % 10
    if name == "unet":
        module, labels = _unet(), torch.randint(10, (batch, pixels, pixels))
    elif library == "torchvision":
        import torchvision

        module = torchvision.models.get_model(own, num_classes=10)
        pixels = {"vit": 224, "maxvit": 224, "inception": 299}.get(own.split("_")[0], pixels)
    else:
        import timm

        settings = timm.get_pretrained_cfg(own, allow_unregistered=True)
        pixels = max(pixels, settings.min_input_size[-1]) if settings.min_input_size else pixels
        is_fixed = library and settings.fixed_input_size
        pixels = settings.input_size[-1] if is_fixed else pixels
        sized = {"img_size": pixels} if not library and settings.fixed_input_size else {}
        module = timm.create_model(own, num_classes=10, **sized)
    return Problem(module.train(), {"x": torch.randn(batch, 3, pixels, pixels)}, labels)


def _text(family: str, sizes: dict[str, Any] | None, small: bool) -> Problem:
    import torch
    import transformers

    usual = transformers.AutoConfig.for_model(family)
    if sizes is None:
        sizes = {key: size for key, size in _TINY.items() if _is_setting(usual, key)}
    if small:
        sizes = {key: size for key, size in sizes.items() if key != "n_layer"}
        sizes |= {key: 2 for key in _DEPTHS if _is_setting(usual, key)} | {"vocab_size": 1000}
        tokens = ("pad", "bos", "eos", "decoder_start", "cls", "sep")
        sizes |= {f"{key}_token_id": 1 for key in tokens if hasattr(usual, f"{key}_token_id")}
        sizes |= {"max_source_positions": 50} if family == "whisper" else {}
    config = transformers.AutoConfig.for_model(family, **sizes, use_cache=False)
    batch, length = (2, 16) if small else (4, 128)
    ids = torch.randint(2, config.vocab_size, (batch, length))
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
    if family == "whisper":
        kind = transformers.AutoModelForSpeechSeq2Seq
        sounds = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = {"input_features": sounds, "labels": ids[:2, :32]}
    elif config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        kind = transformers.AutoModelForSequenceClassification
        inputs["labels"] = torch.arange(batch) % 2
    else:
        kind = transformers.AutoModelForCausalLM
    return Problem(kind.from_config(config).train(), inputs, None)


def _is_setting(config: Any, key: str) -> bool:
    return hasattr(config, key) and not isinstance(getattr(type(config), key, None), property)


def _unet(widths: tuple[int, ...] = (32, 64, 128)) -> Any:
    import torch
    from torch import nn

    def block(inputs: int, width: int) -> nn.Module:
        convs = (nn.Conv2d(count, width, 3, padding=1) for count in (inputs, width))
        return nn.Sequential(*(m for c in convs for m in (c, nn.GroupNorm(8, width), nn.SiLU())))

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            pairs = list(zip((3, *widths), widths, strict=False))
            self.down = nn.ModuleList(block(a, b) for a, b in pairs)
            self.up = nn.ModuleList(block(a + b, a) for a, b in reversed(pairs[1:]))
            self.head = nn.Conv2d(widths[0], 10, 1)

        def forward(self, x: Any) -> Any:
            skips = []
            for stage in self.down:
                skips.append(x := stage(nn.functional.max_pool2d(x, 2) if skips else x))
            for stage, skip in zip(self.up, skips[-2::-1], strict=True):
                x = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
                x = stage(torch.cat([x, skip], 1))
            return self.head(x)

    return UNet()


def drawn(count: int, seed: int) -> list[str]:
    """Families outside the zoo, from the three libraries in turn, each in a small size."""
    import timm
    import torchvision

    generator = random.Random(seed)
    vision = {}
    for name in torchvision.models.list_models(torchvision.models):
        size = min(w.meta["num_params"] for w in torchvision.models.get_model_weights(name))
        family = torchvision.models.get_model_builder(name).__module__
        vision[family] = min(vision.get(family, (size, name)), (size, name))

    def rank(name: str) -> tuple[int, int]:
        hints = _SMALL.split()
        return next((i for i, hint in enumerate(hints) if hint in name), len(hints)), len(name)

    families = (
        [name for name in timm.list_models(module=module) if name not in ZOO]
        for module in timm.list_modules()
    )
    pools = [
        [f"timm/{min(names, key=rank)}" for names in families if names],
        [f"transformers/{family}" for family in _TEXT_FAMILIES.split()],
        [f"torchvision/{name}" for _, name in vision.values() if name not in ZOO],
    ]
    for pool in pools:
        generator.shuffle(pool)
    turns = (pool[i] for i in range(max(map(len, pools))) for pool in pools if i < len(pool))
    return list(itertools.islice(filter(_is_small, turns), count))


def _is_small(name: str) -> bool:
    import timm
    import torch
    import torchvision

    library, _, own = name.partition("/")
    if library == "transformers":
        return True
    create = timm.create_model if library == "timm" else torchvision.models.get_model
    with torch.device("meta"), contextlib.suppress(NotImplementedError, RuntimeError):
        return sum(p.numel() for p in create(own).parameters()) <= MOST_PARAMETERS
    return False  # its constructor needs data
