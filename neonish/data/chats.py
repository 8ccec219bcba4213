"""Conversations in JSON Lines, from which a language model learns the answers alone."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from neonish.data.chat_template import ChatTemplate
from neonish.data.files import plain_name, read_text, some, warn
from neonish.data.options import Options
from neonish.data.ragged import RaggedRows
from neonish.data.source import Part, RawData
from neonish.data.tokenizer import Tokenizer, Tokens, parse_tokenizer

ROLES = ("system", "developer", "user", "assistant", "tool")
_FORMS = (
    '{"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]} or '
    '{"prompt": ..., "completion": ...}'
)
_PROMPT_AND_COMPLETION = (
    "{{ messages[0].content }}{% if messages[1:] %}{{ messages[1].content + eos_token }}{% endif %}"
)


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    place: str  # its file and line
    tools: Any = None  # for the template
    is_completion: bool = False  # it was given as a prompt and its completion

    def __str__(self) -> str:
        """The roles, contents and tools, from which the chat's checksum is computed."""
        texts = [f"{one['role']}\0{one['content']}" for one in self.messages]
        return "\0".join([*texts, *map(json.dumps, self.tool_use().values())])

    def tool_use(self) -> dict[str, Any]:
        """Its tools and its calls of them, if any, by the names that a template reads."""
        calls = [one["tool_calls"] for one in self.messages if one.get("tool_calls")]
        return {key: used for key, used in (("tools", self.tools), ("tool_calls", calls)) if used}


def is_chat_file(path: Path) -> bool:
    return plain_name(path).suffix in (".jsonl", ".ndjson")


def are_chats(samples: Any) -> bool:
    return isinstance(samples, list) and isinstance(samples[0], Chat)


def read_chats(path: Path, options: Options) -> RawData:
    if not options.takes_chats:
        raise ValueError(
            f"{path} is read as chats, which train a pretrained language model: name one with "
            "--pretrained. For a classifier, save the samples as CSV"
        )
    lines = enumerate(read_text(path, options.encoding).split("\n"), start=1)
    chats = [_chat(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not chats:
        raise ValueError(f"{path} is empty")
    return RawData({"train": Part(chats, None)})


def _chat(line: str, place: str) -> Chat:
    try:  # files that were joined each keep their byte order mark
        row = json.loads(line.lstrip("\ufeff"))
        json.dumps(row, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{place}, column {error.colno}: this is not JSON ({error.msg}); each line holds one "
            "whole chat"
        ) from None
    except (ValueError, RecursionError) as error:  # such as half of a surrogate pair
        raise ValueError(f"{place} cannot be read: {error}") from None
    if not isinstance(row, dict):
        raise ValueError(f"{place} holds a {type(row).__name__}, and a chat is {_FORMS}")
    messages, prompt, completion = map(row.get, ("messages", "prompt", "completion"))
    if is_completion := messages is None and type(prompt) is type(completion) is str:
        messages = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": completion},
        ]
    if not isinstance(messages, list):
        raise ValueError(f"{place} has {some(list(row), 6) or 'no keys'}, and a chat is {_FORMS}")
    messages = [_message(one, f"{place}, message {i}") for i, one in enumerate(messages, start=1)]
    if system := row.get("system"):
        messages.insert(0, _message({"role": "system", "content": system}, f"{place}, system"))
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError(f"{place} has no answer to learn: no assistant's message follows another")
    return Chat(messages, place, row.get("tools"), is_completion and not system)


def _message(message: Any, place: str) -> dict[str, Any]:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise ValueError(f"{place} needs a role among {', '.join(ROLES)}, and is {message!r:.80}")
    if message.get("tool_calls") and message.get("content") is None:
        message = message | {"content": ""}
    if not isinstance(content := message.get("content"), str):
        raise ValueError(f"{place} needs a text as its content, not {content!r:.60}")
    if message.get("weight") not in (None, 1):
        raise ValueError(f"{place} has a weight, and every answer counts alike: remove it")
    return message


def encode_chats(tokenizer: Tokenizer, chats: Sequence[Chat]) -> Tokens:
    """Each chat's tokens but the last, and as `answers` those that follow them."""
    parsed, longest = parse_tokenizer(tokenizer.definition), tokenizer.max_length
    source = tokenizer.chat_template or _completion_template(tokenizer, parsed, chats)
    inputs, targets, cut = [], [], 0
    with ChatTemplate(source, **tokenizer.special_tokens) as template:
        for chat in chats:
            if lost := next((key for key in chat.tool_use() if key not in source), None):
                raise ValueError(
                    f"{chat.place} has {lost}, which the model's chat template does not write"
                )
            try:
                ids, is_answer = template.encode(parsed, chat.messages, False, chat.tools)
            except ValueError as error:
                raise ValueError(f"{chat.place}: {error}") from None
            if not any(is_answer[1:longest]):
                raise ValueError(f"{chat.place} has no answer within its first {longest} tokens")
            cut += any(is_answer[longest:])
            end = np.flatnonzero(is_answer[:longest])[-1]  # nothing after the last answer is read
            inputs.append(np.array(ids[:end], np.int32))
            targets.append(np.where(is_answer, ids, -1)[1 : end + 1].astype(np.int32))
    if cut:
        warn(f"{cut:,} of {len(chats):,} chats were cut to {longest} tokens")
    tokens = Tokens(inputs)
    tokens.answers = RaggedRows(targets)
    return tokens


def _completion_template(tokenizer: Tokenizer, parsed: Any, chats: Sequence[Chat]) -> str:
    """A template for a model that has none: BOS if it uses one, the prompt, the completion, EOS."""
    if chat := next((chat for chat in chats if not chat.is_completion), None):
        raise ValueError(
            f"{chat.place} has messages, and the model has no chat template to write them with: "
            'take its instruction-tuned version, or give {"prompt": ..., "completion": ...}'
        )
    if not tokenizer.special_tokens.get("eos_token"):
        raise ValueError("the model's tokenizer names no eos_token with which to end a completion")
    has_first = parsed.encode("").tokens[:1] == [tokenizer.special_tokens.get("bos_token")]
    return "{{ bos_token }}" * has_first + _PROMPT_AND_COMPLETION
