"""A model's chat template: the Jinja text that turns a conversation into the model's prompt.

A template comes with a downloaded model, so it runs in Jinja's sandbox. The dialect is that of
transformers: the same whitespace rules, `tojson`, `raise_exception` and `strftime_now`.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from neonish.extras import require_extra

Message = Mapping[str, Any]  # with a "role" and its "content"

_MOST_CHARACTERS = 1 << 26
_BREAK = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's internal use


def render_chat(
    template: str, messages: Sequence[Message], add_generation_prompt: bool, **variables: Any
) -> str:
    """The text of a conversation. With `add_generation_prompt`, it ends where an answer begins.

    `variables` are what else the template may name, such as `bos_token`.
    """
    _check(messages)
    given = {"tools": None, "documents": None, **variables, "messages": list(messages)}
    given["add_generation_prompt"] = add_generation_prompt
    environment, parts, length = _environment(), [], 0
    try:
        for part in _compiled(environment, template).generate(given):
            parts.append(part)
            if (length := length + len(part)) > _MOST_CHARACTERS:
                _raise_exception(f"it writes over {_MOST_CHARACTERS:,} characters")
    except Exception as error:  # a template can raise whatever Python's operators do
        raise ValueError(f"the chat template fails: {error}") from error
    return "".join(parts)


def encode_chat(
    tokenizer: Any,
    template: str,
    messages: Sequence[Message],
    add_generation_prompt: bool,
    **variables: Any,
) -> tuple[list[int], list[bool]]:
    """A conversation's token ids, and for each whether it belongs to an answer of the assistant.

    With `add_generation_prompt` it is all a prompt, and has no answers. `tokenizer` is a
    `tokenizers.Tokenizer`. Only the template writes special tokens: a message that spells one out,
    such as "<|im_end|>", is encoded as text and cannot end its turn.
    """
    _check(messages)
    escaped = [{**one, "content": _escaped(tokenizer, one["content"])} for one in messages]
    if escaped != list(messages):
        tokenizer = _without_breaks(tokenizer)
    text = render_chat(template, escaped, add_generation_prompt, **variables)
    answers = []
    for i, message in enumerate(escaped):
        if message["role"] == "assistant" and not add_generation_prompt:
            before = render_chat(template, escaped[:i], True, **variables) if i else ""
            through = render_chat(template, escaped[: i + 1], False, **variables)
            if not (through.startswith(before) and text.startswith(through)):
                raise ValueError(
                    f"the chat template rewrites earlier turns, so the answer in message {i} "
                    "cannot be told from its prompt"
                )
            answers.append(range(len(before), len(through)))
    encoded = tokenizer.encode(text, add_special_tokens=False)
    return encoded.ids, [any(end - 1 in span for span in answers) for _, end in encoded.offsets]


def _check(messages: Sequence[Message]) -> None:
    if isinstance(messages, (str, Mapping)) or not len(messages):
        raise ValueError(f"a conversation is a list of at least one message, not {messages!r:.80}")
    for i, message in enumerate(messages):
        is_mapping = isinstance(message, Mapping)
        if not is_mapping or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise ValueError(
                f'message {i} needs a "role" and a "content" that are texts: {message!r:.80}'
            )


def _escaped(tokenizer: Any, text: str) -> str:
    """`text`, with a break inside each special token, so that the tokenizer does not match it."""
    return _special_tokens(tokenizer).sub(lambda found: _BREAK.join(found[0]), text)


@lru_cache(maxsize=4)
def _special_tokens(tokenizer: Any) -> re.Pattern[str]:
    added = tokenizer.get_added_tokens_decoder().values()
    return re.compile("|".join(re.escape(token.content) for token in added if token.special))


@lru_cache(maxsize=4)
def _without_breaks(tokenizer: Any) -> Any:
    """A copy that drops the breaks as it normalises, which is after it has matched added tokens."""
    from tokenizers import normalizers

    clone = copy.deepcopy(tokenizer)
    steps = [normalizers.Replace(_BREAK, ""), *filter(None, [clone.normalizer])]
    clone.normalizer = normalizers.Sequence(steps)
    return clone


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=1)
def _environment() -> Any:
    sandbox = require_extra("jinja2.sandbox", "pretrained", "a chat template")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


@lru_cache(maxsize=16)
def _compiled(environment: Any, template: str) -> Any:
    """transformers' `generation` tag marks the answers, and writes its body as it is."""
    standard = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", template)
    return environment.from_string(standard)
