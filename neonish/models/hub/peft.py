"""LoRA adapters in PEFT's format: adapter_config.json and adapter_model.safetensors.

A module's adapter is lora_A (rank, inputs) and lora_B (outputs, rank). That of an embedding is
transposed: lora_embedding_A is (rank, rows) and lora_embedding_B (columns, rank).
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from neonish.core.dtypes import is_float
from neonish.files.safetensors import read_safetensors, write_safetensors
from neonish.layers.lora import LoRA
from neonish.layers.weights import set_values
from neonish.models.hub.families import GPT2
from neonish.models.hub.info import PretrainedInfo
from neonish.models.hub.naming import Entry, entries, head_of, spellings
from neonish.models.hub.repository import (
    ADAPTER_CONFIG,
    Location,
    Repository,
    read_json,
    write_json,
)
from neonish.models.hub.saving import published_arrays, transformer_info
from neonish.models.hub.settings import Settings, refuse_unsupported
from neonish.models.lora import Matrix, attach, matrices_of
from neonish.models.model import Model
from neonish.models.state import listed

_WEIGHTS = "adapter_model.safetensors"
_CLASSES = "id2label.json"  # PEFT itself keeps no names of classes
_PREFIX = "base_model.model."
_FACTORS = {
    False: ("lora_A.weight", "lora_B.weight"),
    True: ("lora_embedding_A", "lora_embedding_B"),
}
_TASKS = {
    "Model": "FEATURE_EXTRACTION",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
}
#: The keys that are applied, that the arrays imply, or that have no effect once those are trained.
_ACCEPTED = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "fan_in_fan_out", "task_type", "inference_mode", "auto_mapping"),
    *("base_model_name_or_path", "revision", "peft_version", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size"),
}
#: Any other key must be unset. Other ways to initialise, such as PiSSA, change the base weights.
_CHOICES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def save_lora(model: Model, folder: Location) -> None:
    """Write a pretrained transformer's adapters, and its head, as PEFT reads them.

    The names of the classes go into id2label.json.
    """
    info, matrices = transformer_info(model, "save_lora"), matrices_of(model)
    adapters = [matrix.adapter for matrix in matrices.values() if matrix.adapter]
    if not adapters:
        raise ValueError("save_lora: the model has no adapters")
    folder = Path(folder).expanduser()
    if (folder / "config.json").exists():
        raise FileExistsError(
            f"save_lora: {folder} holds a model, to which transformers would add these adapters "
            "whenever it is loaded; name another folder"
        )
    first = adapters[0]
    if len({adapter.dropout for adapter in adapters if not adapter.is_table}) > 1:
        raise ValueError("save_lora: the adapters differ in their dropout, and PEFT has one rate")

    listing = entries(model, info, with_tied_head=True)
    whole = _saved_whole(info, listing)
    arrays: dict[str, Any] = {}
    ranks, alphas, targets, has_biases = {}, {}, [], False
    for entry, values in published_arrays(model, listing, "save_lora").items():
        module, trains = _module(info, entry), any(t.requires_grad for t in entry.tensors)
        parts = [matrices[key] for key in entry.keys if key in matrices]
        is_whole = module in whole or module.partition(".")[0] in whole
        if any(part.adapter for part in parts):
            if is_whole or entry.attribute is None:
                why = "is saved whole, as a head or since it trains" if is_whole else "is no module"
                raise ValueError(f"save_lora: PEFT has no adapter for {module}, which {why}")
            a, b, scale = _joined(parts)
            targets.append(module)
            if len(a) != first.rank or scale != first.scale:
                ranks[module] = len(a)
                alphas[module] = scale * (math.sqrt(len(a)) if first.rslora else len(a))
            is_table = parts[0].is_table
            factors = (b.T, a.T) if is_table else (a, b)
            shapes = _factor_shapes(entry, len(a), is_table)
            for name, factor, shape in zip(_FACTORS[is_table], factors, shapes, strict=True):
                arrays[f"{module}.{name}"] = factor.reshape(shape)
        elif is_whole:
            arrays[f"{module}.{entry.attribute}"] = values
        elif trains:  # a bias, without its weight
            arrays[module + ".base_layer" * (module in targets) + ".bias"] = values
            has_biases = True

    config = {
        "peft_type": "LORA",
        "task_type": _TASKS.get(head_of(info)),
        "base_model_name_or_path": info.name,
        "revision": info.revision,
        "r": first.rank,
        "lora_alpha": float(first.alpha),
        "lora_dropout": max(adapter.dropout for adapter in adapters),
        "use_rslora": bool(first.rslora),
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "target_modules": targets,
        "modules_to_save": sorted(whole) or None,
        "fan_in_fan_out": info.family is GPT2,
        "bias": "all" if has_biases else "none",
        "inference_mode": True,
    }
    arrays = {_PREFIX + name: array for name, array in arrays.items()}
    write_safetensors(folder / _WEIGHTS, arrays, {"format": "pt"})
    write_json(folder / ADAPTER_CONFIG, config)
    if names := model.metadata.get("classes"):
        write_json(folder / _CLASSES, {str(i): str(name) for i, name in enumerate(names)})
    else:
        (folder / _CLASSES).unlink(missing_ok=True)


def _module(info: PretrainedInfo, entry: Entry) -> str:
    return spellings(info.family, entry.module)[0]


def _saved_whole(info: PretrainedInfo, listing: list[Entry]) -> set[str]:
    """The modules of the classifier, and any others whose weight is new or trains."""
    found = set()
    for entry in listing:
        if entry.module.startswith("classifier") or entry.keys[0].startswith("classifier"):
            found.add(entry.module.partition(".")[0])
        elif entry.attribute != "bias" and (
            entry.keys[0] in info.new_weights or any(t.requires_grad for t in entry.tensors)
        ):
            if entry.attribute is None:
                raise ValueError(f"save_lora: {entry.keys[0]} trains, which PEFT cannot hold")
            found.add(_module(info, entry))
    return found


def _joined(parts: list[Matrix]) -> tuple[np.ndarray, np.ndarray, float]:
    """A, B and the scale of one adapter for matrices that lie one below the other.

    That is how GPT-2 has its queries, keys and values. Unless they share their A, the ranks add up.
    """
    adapters = [part.adapter for part in parts if part.adapter]
    shared = list(dict.fromkeys(adapter.A for adapter in adapters))
    starts = dict(zip(shared, np.cumsum([0, *map(len, shared)]), strict=False))
    a, scale = np.concatenate([factor.get() for factor in shared]), adapters[0].scale or 1.0
    blocks = [np.zeros((len(part.weight), len(a)), a.dtype) for part in parts]
    for block, adapter in zip(blocks, (part.adapter for part in parts), strict=True):
        if adapter:
            start = starts[adapter.A]
            block[:, start : start + adapter.rank] = adapter.B.get() * (adapter.scale / scale)
    return a, np.concatenate(blocks), scale


def _factor_shapes(entry: Entry, rank: int, is_table: bool) -> list[tuple[int, ...]]:
    outputs, *inputs = entry.shape[::-1] if entry.transposed or is_table else entry.shape
    return [(rank, *inputs), (outputs, rank, *[1] * (len(inputs) - 1))]


def load_lora(model: Model, name: Location, revision: str | None = None) -> Model:
    """Give a pretrained transformer the adapters in a folder or a repository that PEFT wrote.

    What was saved with them, such as a head, replaces the model's own. The rest is frozen.
    If they do not fit, nothing is changed. Returns `model`.
    """
    info, repository = transformer_info(model, "load_lora"), Repository(name, revision)
    settings = _read_settings(repository)
    stored = {
        key.removeprefix(_PREFIX).replace(".base_layer.", "."): array
        for key, array in read_safetensors(repository.file(_WEIGHTS)).items()
    }
    matrices, problems = matrices_of(model), []

    def find(name: str) -> str:
        return next((one for one in spellings(info.family, name) if one in stored), "")

    def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
        array = stored.pop(name, None)
        if array is None or array.shape != shape or not is_float(array.dtype):
            found = "none" if array is None else f"{array.dtype} {array.shape}"
            problems.append(f"{name}: the model needs {shape}, the file has {found}")
            return np.broadcast_to(0.0, shape)
        return array

    adapters: dict[Matrix, LoRA] = {}
    factors: list[tuple[list[Matrix], np.ndarray, np.ndarray]] = []
    whole: dict[Entry, np.ndarray] = {}
    for entry in entries(model, info, with_tied_head=True):
        if key := find(entry.name):
            whole[entry] = take(key, entry.shape)
        parts = [matrices[key] for key in entry.keys if key in matrices]
        suffixes = _FACTORS[bool(parts) and parts[0].is_table]
        if parts and (key := find(f"{entry.module}.{suffixes[0]}")):
            module = key.removesuffix(f".{suffixes[0]}")
            rank, alpha, dropout, rslora = _settings_of(settings, module)
            shapes = _factor_shapes(entry, rank, parts[0].is_table)
            a, b = (take(f"{module}.{x}", shape) for x, shape in zip(suffixes, shapes, strict=True))
            factors.append((parts, *((b.T, a.T) if parts[0].is_table else (a, b))))
            adapters |= {part: part.new_adapter(rank, alpha, dropout, rslora) for part in parts}
    problems += [
        f"{key} {array.shape}: the model has no such weight" for key, array in stored.items()
    ]
    if problems or not adapters:
        title = f"the adapters of {repository.name} do not fit the model, which is unchanged"
        hint = "\nFor a head, load the model with classes=." if _has_head(problems) else ""
        raise ValueError(listed(title, problems or ["there are none"]).lstrip() + hint)

    classes = _read_classes(repository, whole)
    trainable = [key for entry in whole for key in entry.keys if matrices.get(key) not in adapters]
    for key in matrices.keys() & trainable:
        matrices[key].untie()
    attach(model, adapters, trainable)
    for parts, a, b in factors:
        _set_factors([adapters[part] for part in parts], a, b)
    tensors = model.named_tensors()
    for entry, array in whole.items():
        for key, rows in zip(entry.keys, entry.split(array), strict=True):
            set_values(tensors[key], rows)
    if classes:
        model.metadata["classes"] = classes
    return model


def _read_classes(repository: Repository, whole: Iterable[Entry]) -> list[str] | None:
    """The names that `save_lora` wrote for the classifier, if that is among the weights."""
    count = next((entry.shape[0] for entry in whole if entry.keys == ["classifier.W"]), 0)
    if count < 2 or not (path := repository.optional(_CLASSES)):
        return None
    names, numbers = read_json(path), list(map(str, range(count)))
    if names.keys() != set(numbers):
        raise ValueError(f"{path} does not name the classes 0 to {count - 1}")
    return [str(names[number]) for number in numbers]


def _has_head(problems: list[str]) -> bool:
    return any(line.startswith(("classifier", "score")) for line in problems)


def _set_factors(adapters: list[LoRA], a: np.ndarray, b: np.ndarray) -> None:
    shared = adapters[0].A
    shared.set(a.reshape(shared.shape))
    for adapter, rows in zip(adapters, np.split(b, len(adapters)), strict=True):
        adapter.A = shared
        adapter.B.set(rows.reshape(adapter.B.shape))


def _read_settings(repository: Repository) -> Settings:
    config = read_json(repository.file(ADAPTER_CONFIG))
    given = {key: value for key, value in config.items() if value and key not in _ACCEPTED}
    refuse_unsupported(repository.name, given, _CHOICES, "load_lora")
    defaults = {"r": 8, "lora_alpha": 8, "use_rslora": False}
    return Settings(repository.name, defaults | config)


def _settings_of(settings: Settings, module: str) -> tuple[int, float, float, bool]:
    """A module's rank, alpha, dropout and rslora. The first pattern that ends its name counts."""
    values = dict(settings.values)
    for key, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        if settings[patterns]:
            own = settings.checked(patterns, _holds_patterns, "a mapping of regular expressions")
            matches = (own[text] for text in own if re.match(rf"(.*\.)?({text})$", module))
            values[key] = next(matches, values[key])
    own = Settings(settings.name, values)
    return (
        own.size("r"),
        own.positive("lora_alpha"),
        own.rate("lora_dropout"),
        own.flag("use_rslora"),
    )


def _holds_patterns(value: Any) -> bool:
    try:
        return isinstance(value, dict) and all(re.compile(f"({text})") for text in value)
    except re.error:
        return False
