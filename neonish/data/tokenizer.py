"""A pretrained model's tokenizer, in a form that is stored in a checkpoint's preprocessing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from neonish.data.files import warn
from neonish.data.ragged import RaggedRows
from neonish.extras import require_extra

#: A sample: one text, or a pair of them such as a premise and a hypothesis.
Text = str | tuple[str, str]

_TEXTS_AT_ONCE = 2048  # an encoding takes about 100 bytes for each token
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokens(RaggedRows):
    """The token ids of samples, and what goes with each token."""

    types: RaggedRows | None = None  # of pairs: which of the two texts it is from
    answers: RaggedRows | None = None  # of chats: the next token, or -1 if that is in no answer


@dataclass(frozen=True)
class Tokenizer:
    """How texts become a pretrained model's token ids.

    Args:
        definition: the text of a `tokenizer.json`. It is data, and holds no code.
        max_length: the most tokens in a sample, the special ones included.
        token_types: the model is told which text of a pair each token is from.
        generates: it is a language model's, and so can be trained on chats.
        special_tokens: by their roles, such as `eos_token`. A chat template may use them.
        truncation_side: the end that a long text loses, or the longer text of a pair.
    """

    definition: str = field(repr=False)
    max_length: int
    token_types: bool = False
    generates: bool = False
    chat_template: str | None = None
    special_tokens: dict[str, Any] = field(default_factory=dict)
    truncation_side: str = "right"

    def to_json(self) -> dict[str, Any]:
        """Without the usual side, so that it equals what checkpoints of version 2 hold."""
        return {k: v for k, v in asdict(self).items() if (k, v) != ("truncation_side", "right")}

    def limited_to(self, max_length: int | None) -> Tokenizer:
        if max_length and max_length > self.max_length:
            raise ValueError(
                f"max_length is {max_length}, and the model takes at most {self.max_length} tokens"
            )
        return replace(self, max_length=int(max_length or self.max_length))

    @cached_property
    def _truncating(self) -> Any:
        """Set up once and then only read, so that threads can share it."""
        parsed = parse_tokenizer(self.definition)
        parsed.enable_truncation(self.max_length, direction=self.truncation_side)
        return parsed

    def encode(self, texts: Sequence[Text]) -> Tokens:
        """Token ids, with the model's special tokens added. A warning counts truncated texts."""
        is_pair = are_pairs(texts)
        special = self._truncating.num_special_tokens_to_add(is_pair)
        if self.max_length <= special + is_pair:
            raise ValueError(
                f"max_length is {self.max_length}, which leaves no room beside the tokenizer's "
                f"{special} special tokens"
            )
        for number, text in enumerate(texts):
            require_whole_characters("".join(text) if is_pair else str(text), f"sample {number}")
        ids: list[np.ndarray] = []
        types, cut = [], 0
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            for encoding in self._truncating.encode_batch(texts[first : first + _TEXTS_AT_ONCE]):
                if not len(encoding):
                    raise ValueError(f"sample {len(ids)} is empty: it has no token")
                ids.append(np.array(encoding.ids, np.int32))
                if is_pair and self.token_types:
                    types.append(np.array(encoding.type_ids, np.int32))
                cut += bool(encoding.overflowing)
        if cut:
            warn(f"{cut:,} of {len(texts):,} texts were cut to {self.max_length} tokens")
        tokens = Tokens(ids)
        tokens.types = RaggedRows(types) if types else None
        return tokens


def tokenizers_library() -> Any:
    return require_extra("tokenizers", "pretrained", "a pretrained model's tokenizer")


def parse_tokenizer(definition: str) -> Any:
    """The `tokenizers.Tokenizer` of a tokenizer.json, set to neither pad nor truncate."""
    library = tokenizers_library()
    try:
        parsed = library.Tokenizer.from_str(definition)
    except Exception as error:  # it raises nothing more specific
        raise ValueError(f"the model's tokenizer cannot be read: {error}") from None
    parsed.no_padding()
    parsed.no_truncation()
    return parsed


def require_whole_characters(text: str, who: str) -> None:
    if found := _SURROGATE.search(text):
        raise ValueError(f"{who} has {found[0]!a}, which is half of a character")


def are_pairs(texts: Sequence[Any]) -> bool:
    return bool(texts) and isinstance(texts[0], tuple)
