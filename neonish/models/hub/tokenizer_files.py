"""A model's tokenizer, from its tokenizer.json or BERT's vocab.txt, as transformers sets it up."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from neonish.data.tokenizer import parse_tokenizer, tokenizers_library

if TYPE_CHECKING:
    from neonish.models.hub.info import PretrainedInfo

#: The keys of tokenizer_config.json that set the attributes of BERT's normalizer.
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
#: These take the steps of tokenizer.json as they are. A family's own class sets them up anew.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def has_tokenizer(info: PretrainedInfo) -> bool:
    return "tokenizer.json" in info.files or ("vocab.txt" in info.files and _is_berts(info))


def read_tokenizer(info: PretrainedInfo) -> Any:
    """A new `tokenizers.Tokenizer`, which neither pads nor truncates."""
    library, given = tokenizers_library(), info.json("tokenizer_config.json")
    if not has_tokenizer(info):
        raise FileNotFoundError(
            f"{info.name} has no tokenizer.json; transformers' AutoTokenizer can save one"
        )
    definition = info.files.get("tokenizer.json")
    try:
        tokenizer = parse_tokenizer(_word_pieces(info) if definition is None else definition)
        _apply_config(tokenizer, given, library)
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(f"{info.name}: {error}") from None
    return tokenizer


def _apply_config(tokenizer: Any, given: dict[str, Any], library: Any) -> None:
    """Where tokenizer_config.json differs from tokenizer.json, transformers follows the config."""
    is_set_up = given.get("tokenizer_class") not in _GENERIC_CLASSES
    if is_set_up and isinstance(tokenizer.normalizer, library.normalizers.BertNormalizer):
        for key in _NORMALIZER_KEYS.keys() & given.keys():
            setattr(tokenizer.normalizer, _NORMALIZER_KEYS[key], given[key])
    is_byte_level = isinstance(tokenizer.pre_tokenizer, library.pre_tokenizers.ByteLevel)
    if is_set_up and is_byte_level and given.get("add_prefix_space") is not None:
        tokenizer.pre_tokenizer.add_prefix_space = given["add_prefix_space"]
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    added = given.get("added_tokens_decoder") or {}
    for number in sorted(added, key=int):
        if (token := added[number])["content"] not in known:
            flags = {key: token[key] for key in _TOKEN_FLAGS if key in token}
            tokenizer.add_tokens([library.AddedToken(token["content"], **flags)])


def _is_berts(info: PretrainedInfo) -> bool:
    """Whether the tokenizer is BERT's own, for which vocab.txt is enough."""
    given = info.config | info.json("tokenizer_config.json")
    kind = str(given.get("tokenizer_class") or f"{info.family.class_prefix}Tokenizer")
    is_berts = kind.removesuffix("Fast") in ("BertTokenizer", "DistilBertTokenizer")
    return is_berts and given.get("do_basic_tokenize", True)


def _word_pieces(info: PretrainedInfo) -> str:
    """The tokenizer.json that vocab.txt stands for."""
    words = info.files["vocab.txt"].removesuffix("\n").split("\n")
    roles = "unk_token", "sep_token", "cls_token", "pad_token", "mask_token"
    tokenizer = tokenizers_library().BertWordPieceTokenizer(
        {word: i for i, word in enumerate(words)},
        **{role: text for role, text in info.special_tokens.items() if role in roles},
    )
    added = info.json("added_tokens.json")
    tokenizer.add_tokens(sorted(added, key=added.__getitem__))
    return str(tokenizer.to_str())
