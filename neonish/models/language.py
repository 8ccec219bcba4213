"""Generating text with a `GPT`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from neonish.checking.environment import Environment
from neonish.core.dtypes import is_integer
from neonish.errors import NumericalError
from neonish.layers.transformer_stacks import GPT
from neonish.models.model import Model

_SHORTEST_WINDOW = 16


def generate(
    model: Model,
    prompt: Sequence[int],
    count: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int | None = None,
) -> Iterator[int]:
    """Draw `count` tokens to follow the ids in `prompt`, from a model that holds a `GPT`.

    The whole model's outputs are the logits, or their softmax. They are divided by `temperature`,
    and 0 always takes the likeliest token. With `top_k`, only so many of the likeliest can be
    drawn. The model sees as much as it has positions for.
    """
    gpt = next((layer for layer in model.walk() if isinstance(layer, GPT)), None)
    if gpt is None or not gpt.is_built:
        raise ValueError("generate: the model has no GPT layer with weights")
    given = np.asarray(list(prompt))
    if given.ndim != 1 or not is_integer(given.dtype):
        raise ValueError(
            "generate: the prompt is a row of at least one token id, not "
            f"{given.dtype} of the shape {given.shape}"
        )
    if not temperature >= 0 or (top_k is not None and top_k < 1):
        raise ValueError(
            f"generate: temperature ({temperature}) must be at least 0, top_k ({top_k}) at least 1"
        )

    def tokens() -> Iterator[int]:
        inference, rng = model.inference(), np.random.default_rng(seed)
        ids, longest = given.tolist(), gpt.positions.max_length
        for _ in range(count):
            ids = ids[-longest:]
            # No step sees a later one, so padding is harmless, and a few plans serve all lengths.
            window = min(max(1 << (len(ids) - 1).bit_length(), _SHORTEST_WINDOW), longest)
            padded = np.pad(ids, (0, window - len(ids)))[None]
            logits = inference.logits_at(padded, len(ids) - 1)
            if not np.isfinite(logits.max()):
                raise NumericalError(
                    f"generate: the largest logit is {logits.max()}, so no token can be drawn",
                    "generate",
                    blame="model",
                    environment=Environment.of(model.be, 1),
                )
            ids.append(_draw(logits.astype(np.float64), temperature, top_k, rng))
            yield ids[-1]

    return tokens()


def _draw(
    logits: np.ndarray, temperature: float, top_k: int | None, rng: np.random.Generator
) -> int:
    if not temperature:
        return int(logits.argmax())
    candidates = np.argsort(-logits)[:top_k]
    weights = np.exp((logits[candidates] - logits.max()) / temperature)
    return int(rng.choice(candidates, p=weights / weights.sum()))
