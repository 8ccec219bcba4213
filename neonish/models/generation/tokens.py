"""From token ids to the ids that follow them."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from neonish.checking.environment import Environment
from neonish.core.dtypes import is_integer
from neonish.core.tensor import Tensor
from neonish.errors import NumericalError, SlowPathWarning
from neonish.layers.transformer_stacks import TransformerDecoder
from neonish.models.generation.sampling import Sampling
from neonish.models.model import Model

_SLOW_WINDOW = 512  # from here on, a user notices that a window is computed anew for each token


def generate(
    model: Model,
    prompt: Sequence[int] | Sequence[Sequence[int]],
    count: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int | None = None,
    *,
    top_p: float | None = None,
    repetition_penalty: float = 1.0,
    stop: int | Iterable[int] | None = None,
) -> Iterator[Any]:
    """Draw up to `count` tokens to follow the ids in `prompt`, and yield each as it is made.

    The model holds a `GPT` or a `TransformerDecoder`, and its outputs are logits or their softmax.
    It sees as many of the latest tokens as it has positions for.

    Args:
        prompt: one row of ids, or several of any lengths. For several, each step yields a list with
            a token for each row, or None for a row that has stopped.
        temperature: divides the logits. 0 always takes the likeliest token.
        top_k: only so many of the likeliest tokens can be drawn.
        top_p: only the fewest of the likeliest whose probabilities add up to this.
        repetition_penalty: for tokens that the text has already, it divides a positive logit and
            multiplies a negative one.
        stop: the ids that end a text, and are its last token. By default they are the model's
            `end_tokens`; () never stops early.
    """
    decoder = decoder_of(model)
    texts, is_batch = _rows_of(prompt, decoder.vocab_size)
    sampling = Sampling(repetition_penalty, temperature, top_k, top_p)
    if not isinstance(count, numbers.Integral) or count < 0:
        raise ValueError(f"generate: count is a whole number of tokens, not {count!r}")
    try:
        rng = np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ValueError(f"generate: seed must be a whole number from 0, not {seed!r}") from None
    steps = _steps(model, decoder, texts, int(count), sampling, end_tokens(decoder, stop), rng)
    return steps if is_batch else (token for (token,) in steps)


def decoder_of(model: Model) -> TransformerDecoder:
    decoder = next((layer for layer in model.walk() if isinstance(layer, TransformerDecoder)), None)
    if decoder is None or not decoder.is_built:
        raise ValueError("generate: the model has no GPT or TransformerDecoder layer with weights")
    is_headless = decoder.output == "hidden" and model.walk()[-1] in decoder.walk()
    if is_headless or decoder.output == "last":
        raise ValueError(f"generate: layer '{decoder.label}' has no head that predicts tokens")
    return decoder


def end_tokens(decoder: TransformerDecoder, stop: int | Iterable[int] | None) -> frozenset[int]:
    given = decoder.end_tokens if stop is None else stop
    ids = list(given) if isinstance(given, Iterable) else [given]
    if isinstance(given, (str, bytes)) or not all(isinstance(one, numbers.Integral) for one in ids):
        raise ValueError(f"generate: stop takes token ids, not {stop!r}")
    return frozenset(map(int, ids))


def _rows_of(prompt: Any, vocab_size: int) -> tuple[list[list[int]], bool]:
    """The prompts as new lists, and whether several rows were given."""
    items = prompt.tolist() if isinstance(prompt, (Tensor, np.ndarray)) else prompt
    items = list(items) if isinstance(items, Iterable) else []
    is_batch = bool(items) and np.ndim(items[0]) > 0
    rows = []
    for i, row in enumerate(items if is_batch else [items]):
        who, ids = f"row {i} of the prompt" if is_batch else "the prompt", np.asarray(row)
        if ids.ndim != 1 or not ids.size or not is_integer(ids.dtype):
            raise ValueError(
                f"generate: {who} is a row of at least one token id, not {ids.dtype} of the shape "
                f"{ids.shape}"
            )
        if (unknown := ids[(ids < 0) | (ids >= vocab_size)]).size:
            raise ValueError(
                f"generate: {who} has the id {unknown[0]}; the model's are 0 to {vocab_size - 1}"
            )
        rows.append(ids.tolist())
    return rows, is_batch


def _steps(
    model: Model,
    decoder: TransformerDecoder,
    prompts: list[list[int]],
    count: int,
    sampling: Sampling,
    stop: frozenset[int],
    rng: np.random.Generator,
) -> Iterator[list[int | None]]:
    texts: list[list[int] | None] = list(prompts)
    length = max(map(len, prompts)) + count - 1
    with model.inference().decoding.steps(decoder, len(texts), length) as next_logits:
        for step in range(count):
            _warn_if_window_moves(decoder.max_length, texts, step)
            tokens: list[int | None] = [None] * len(texts)
            for row, (text, logits) in enumerate(zip(texts, next_logits(texts), strict=True)):
                if text is not None:
                    _require_a_choice(model, logits)
                    tokens[row] = token = sampling.draw(logits, text, rng)
                    text.append(token)
                    texts[row] = None if token in stop else text
            yield tokens
            if not any(texts):
                break


def _warn_if_window_moves(positions: int, texts: list[list[int] | None], step: int) -> None:
    longest = max(len(text or ()) for text in texts)
    if _SLOW_WINDOW <= positions < longest and (not step or longest == positions + 1):
        warnings.warn(
            f"generate: the text has outgrown the model's {positions} positions. The model sees "
            "only its end, and each further token costs as much as a prompt of that length",
            SlowPathWarning,
            stacklevel=3,
        )


def _require_a_choice(model: Model, logits: np.ndarray) -> None:
    if not math.isfinite(largest := logits.max()):
        raise NumericalError(
            f"generate: the largest logit is {largest}, so no token can be drawn",
            "generate",
            blame="model",
            environment=Environment.of(model.be, 1),
        )
