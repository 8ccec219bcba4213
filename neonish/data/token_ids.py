"""Checks of the token ids that a user has prepared for a pretrained transformer.

Each of these mistakes would otherwise give outputs that look plausible, or an obscure error.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from neonish.core.sequences import Sequences
from neonish.data.files import warn


def check_token_ids(metadata: Mapping[str, Any], data: Any, has_targets: bool) -> None:
    """`data` is what a model with this metadata was given. Other models are not checked."""
    match metadata.get("pretrained"):
        case {"config": {"model_type": str(family), "vocab_size": _} as config}:
            is_encoder = "bert" in family
        case _:
            return
    x, second = data if type(data) is tuple and len(data) == 2 else (data, None)
    if isinstance(x, Mapping) and "input_ids" in x:
        raise TypeError(
            "in place of a tokenizer's dict, the model takes Sequences(input_ids, "
            "attention_mask.sum(1)), or for pairs the list [Sequences(...), token_type_ids]"
        )
    if isinstance(x, list) and x and isinstance(x[0], str):
        raise TypeError("here the model takes token ids: see tokenizer_of, or give predict texts")
    if isinstance(x, list) and len(x) == 2 and isinstance(x[0], (Sequences, np.ndarray)):
        x = x[0]  # the ids of pairs
    ids = x.values if isinstance(x, Sequences) else x
    if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu" or not ids.size:
        return
    if ids.ndim == 1:
        raise ValueError(f"token ids are (N, T), not {ids.shape}; for one text, give ids[None]")
    are_types = getattr(second, "shape", ()) == ids.shape and config.get("type_vocab_size", 1) > 1
    if are_types and not has_targets:
        raise TypeError(
            "a tuple is (inputs, targets), so its token types would be ignored: give the list "
            "[ids, token_types], or leave out the targets"
        )
    if is_encoder and x is ids and (ids[:, -1] == (pad := config.get("pad_token_id"))).any():
        warn(
            f"some rows end in the pad id {pad}, and the model attends to it as to any token; "
            "give Sequences(ids, lengths)"
        )
