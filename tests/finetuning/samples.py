"""Tiny tokenizers that the tokenizers library builds, and texts whose words they know."""

import json

import numpy as np
import pytest

from neonish.data.tokenizer import Tokenizer

tokenizers = pytest.importorskip("tokenizers")

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "<end>"]
FILLERS = ["a", "the", "film", "plot", "was", "is", "very", "quite", "and", "so"]
WORDS = [*SPECIAL, "good", "bad", "system", "user", "assistant", ":", *FILLERS]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} : {{ m.content }} {{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant : {% endif %}"
)


def library_tokenizer(bert=True):
    """Like MiniLM's file, it asks for a padding and a truncation that nobody wants."""
    numbers = {word: number for number, word in enumerate(WORDS)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.add_special_tokens(SPECIAL)
    if bert:
        made.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    made.enable_truncation(6)
    made.enable_padding(length=6)
    return made


def for_encoder(max_length=64, token_types=True):
    return Tokenizer(library_tokenizer().to_str(), max_length, token_types)


def for_decoder(max_length=64, template=TEMPLATE):
    definition = library_tokenizer(bert=False).to_str()
    return Tokenizer(definition, max_length, False, True, template, {"eos_token": "<end>"})


def words_of(ids):
    return " ".join(WORDS[number] for number in ids)


def reviews(count, longest=12, seed=0):
    """Columns of different texts, each with one word that is its label."""
    rng, found = np.random.RandomState(seed), {}
    while len(found) < count:
        words = list(rng.choice(FILLERS, rng.randint(3, longest)))
        words.insert(rng.randint(len(words)), label := rng.choice(["good", "bad"]))
        found[" ".join(words)] = str(label)
    return {"text": list(found), "label": list(found.values())}


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
