"""Let `torch.utils.checkpoint` free the arena of a compiled call, and bring it back.

A checkpoint drops the tensors that are saved for the backward pass, and saves them again when it
repeats the forward pass. Our activations are no tensors of PyTorch's, so a call saves a *token* in
their place: a tensor whose memory keeps the call alive.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.utils.checkpoint


class _Memory(np.ndarray):
    call: Any


_by_address: WeakValueDictionary[int, _Memory] = WeakValueDictionary()


def token_for(call: Any) -> torch.Tensor:
    memory = _Memory(1, np.uint8)
    memory.call, token = call, torch.from_numpy(memory)
    _by_address[token.data_ptr()] = memory
    return token


def call_of(token: torch.Tensor) -> Any:
    """Autograd gives back another tensor on the same memory."""
    return _by_address[token.data_ptr()].call


def _hooks() -> tuple[Any, Any] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_checkpointed() -> bool:
    hooks = _hooks()
    return bool(hooks and getattr(hooks[0], "__module__", "") == torch.utils.checkpoint.__name__)


def has_other_hooks() -> bool:
    """True under hooks that want the saved tensors themselves, to compress or to move them."""
    return bool(_hooks()) and torch.is_grad_enabled() and not is_checkpointed()
