"""From a text or a conversation to the text that follows it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

from neonish.data.chat_template import ChatTemplate, Message
from neonish.data.tokenizer import require_whole_characters
from neonish.models.generation.tokens import decoder_of, end_tokens, generate
from neonish.models.hub import PretrainedInfo
from neonish.models.model import Model

_INCOMPLETE = "\ufffd"  # what a tokenizer makes of a part of a character's bytes


def generate_text(
    model: Model, prompt: str | Sequence[Message], count: int, **options: Any
) -> Iterator[str]:
    """Yield the text of up to `count` tokens that follow `prompt`, in pieces of whole characters.

    A string is continued as it is. A list of messages, each with a "role" and its "content", goes
    through the model's chat template, and is answered. The model comes from `pretrained`, or has
    characters as its classes. `options` are those of `generate`.
    """
    ends = options["stop"] = end_tokens(decoder_of(model), options.get("stop"))
    info = PretrainedInfo.of(model)
    if not isinstance(prompt, str) and not (info and info.chat_template):
        raise ValueError("generate: the model has no chat template, so its prompt is a string")
    ids, decode = _with_tokenizer(info, prompt) if info else _with_characters(model, str(prompt))
    if not ids:
        raise ValueError("generate: the prompt is empty")
    tokens = takewhile(lambda token: token not in ends, generate(model, ids, count, **options))
    return whole_characters(decode, ids if isinstance(prompt, str) else [], tokens)


def whole_characters(
    decode: Callable[[list[int]], str], context: list[int], tokens: Iterable[int]
) -> Iterator[str]:
    """The text of `tokens`, as soon as each character is complete.

    A token is decoded after those of the piece before it, on which its leading space may depend.
    """
    known, pending = len(decode(context)), []
    for token in tokens:
        pending.append(token)
        text = decode(context + pending)
        if len(text) > known and not text.endswith(_INCOMPLETE):
            yield text[known:]
            context, pending = pending, []
            known = len(decode(context))
    if rest := decode(context + pending)[known:]:
        yield rest


def _with_tokenizer(
    info: PretrainedInfo, prompt: str | Sequence[Message]
) -> tuple[list[int], Callable[[list[int]], str]]:
    tokenizer = _tokenizer(info.name, info.config["model_type"], tuple(info.files.items()))
    if isinstance(prompt, str):
        require_whole_characters(prompt, "generate: the prompt")
        return tokenizer.encode(prompt).ids, tokenizer.decode
    with ChatTemplate(info.chat_template or "", **info.special_tokens) as template:
        ids, _ = template.encode(tokenizer, prompt, add_generation_prompt=True)
    return ids, tokenizer.decode


@lru_cache(maxsize=2)
def _tokenizer(name: str, model_type: str, files: tuple[tuple[str, str], ...]) -> Any:
    """Parsing one takes as long as twenty tokens."""
    return PretrainedInfo(name, None, {"model_type": model_type}, dict(files)).tokenizer()


def _with_characters(model: Model, prompt: str) -> tuple[list[int], Callable[[list[int]], str]]:
    if (model.metadata.get("preprocessing") or {}).get("kind") != "character":
        raise ValueError("generate: the model has no tokenizer; generate() takes its token ids")
    characters = model.metadata["classes"]
    if unknown := sorted(set(prompt) - set(characters)):
        raise ValueError(f"generate: the model does not know the character {unknown[0]!r}")
    return list(map(characters.index, prompt)), lambda ids: "".join(characters[i] for i in ids)
