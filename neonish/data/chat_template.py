"""A model's chat template: the Jinja text that turns a conversation into the model's prompt.

A template comes with a downloaded model, so it runs in a sandbox: see `template_process`.
"""

from __future__ import annotations

import copy
import json
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from neonish.data import template_process
from neonish.data.tokenizer import require_whole_characters, tokenizers_library
from neonish.extras import require_extra

Message = Mapping[str, Any]  # with a "role" and its "content"

#: What a template may use to write one conversation. Published ones take milliseconds.
MOST_CPU_SECONDS, MOST_MEMORY_BYTES = 10.0, 1 << 30
_BREAK = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's internal use


class ChatTemplate:
    """A template that writes conversations within a `with` block.

    `variables` are what else it may name, such as `bos_token`.
    """

    def __init__(self, source: str, **variables: Any) -> None:
        require_extra("jinja2", "pretrained", "a chat template")
        self._source, self._variables = source, {"documents": None, **variables}

    def __enter__(self) -> ChatTemplate:
        setup = template_process.Setup(
            path=list(map(str, sys.path)),
            template=self._source,
            seconds=MOST_CPU_SECONDS,
            memory_bytes=MOST_MEMORY_BYTES,
        )
        self._process: Any = subprocess.Popen(
            [sys.executable, "-I", "-S", template_process.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="ascii",
        )
        self._send(setup)
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):  # of a request that it never read
            self._process.__exit__(None, None, None)

    def render(
        self, messages: Sequence[Message], add_generation_prompt: bool, tools: Any = None
    ) -> str:
        """The text of a conversation. `add_generation_prompt` adds the start of an answer."""
        _check(messages)
        given = {"messages": list(map(dict, messages)), "tools": tools}
        self._send(self._variables | given | {"add_generation_prompt": add_generation_prompt})
        line = self._process.stdout.readline()
        reply = json.loads(line) if line.endswith("\n") else {"error": self._cause_of_exit()}
        if "error" in reply:
            raise ValueError(f"the chat template fails: {reply['error']}")
        return str(reply["text"])

    def encode(
        self,
        tokenizer: Any,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        tools: Any = None,
    ) -> tuple[list[int], list[bool]]:
        """A conversation's token ids, and for each whether it is in an answer of the assistant.

        With `add_generation_prompt` it is all a prompt, and has no answers. Nor is the first
        message one. `tokenizer` is a `tokenizers.Tokenizer`. Only the template writes special
        tokens: a message that spells one out, such as "<|im_end|>", is encoded as text and cannot
        end its turn.
        """
        _check(messages)
        escaped = [{**one, "content": _escaped(tokenizer, one["content"])} for one in messages]
        if escaped != list(messages):
            tokenizer = _without_breaks(tokenizer)
        text, answers = self.render(escaped, add_generation_prompt, tools), []
        require_whole_characters(text, "the conversation")
        for i, message in enumerate(escaped):
            if i and message["role"] == "assistant" and not add_generation_prompt:
                before = self.render(escaped[:i], True, tools)
                through = self.render(escaped[: i + 1], False, tools)
                if not (through.startswith(before) and text.startswith(through)):
                    raise ValueError(
                        f"the chat template rewrites earlier turns, so the answer in message "
                        f"{i + 1} cannot be told from its prompt"
                    )
                answers.append(range(len(before), len(through)))
        encoded = tokenizer.encode(text, add_special_tokens=False)
        return encoded.ids, [any(end - 1 in span for span in answers) for _, end in encoded.offsets]

    def _send(self, request: Mapping[str, Any]) -> None:
        with suppress(BrokenPipeError):  # the missing reply is reported
            print(json.dumps(request), file=self._process.stdin, flush=True)

    def _cause_of_exit(self) -> str:
        if (status := self._process.wait()) == -signal.SIGPROF:
            return f"it runs for over {MOST_CPU_SECONDS:g} seconds"
        return f"its process has ended with the status {status}"


def _check(messages: Sequence[Message]) -> None:
    if isinstance(messages, (str, Mapping)) or not len(messages):
        raise ValueError(f"a conversation is a list of at least one message, not {messages!r:.80}")
    for i, message in enumerate(messages, start=1):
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
    """A copy that matches the special tokens first, and then drops the breaks as it normalises."""
    clone, library = copy.deepcopy(tokenizer), tokenizers_library()
    special = [token for token in clone.get_added_tokens_decoder().values() if token.special]
    states = (token.__getstate__() | {"normalized": False} for token in special)
    clone.add_special_tokens([library.AddedToken(**state) for state in states])
    steps = [library.normalizers.Replace(_BREAK, ""), *filter(None, [clone.normalizer])]
    clone.normalizer = library.normalizers.Sequence(steps)
    return clone
