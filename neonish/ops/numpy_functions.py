"""What NumPy's functions do with a tensor, by the `__array_function__` protocol."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import neonish
from neonish.core import tree
from neonish.core.context import context
from neonish.core.tensor import Tensor

#: The functions that `neonish.ops` has under the same name, with the same leading arguments
_AS_OPS = {
    getattr(np, name): name
    for name in """
        sum mean var std max min argmax argmin any all cumsum sort argsort einsum where clip round
        reshape transpose swapaxes squeeze expand_dims broadcast_to concatenate stack split flip
        roll repeat tile tril triu take take_along_axis
    """.split()  # noqa: SIM905
}


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call the neonish op if a gradient or a trace needs it, and otherwise NumPy's function.

    Other functions convert their tensors with `__array__`, which refuses to drop a gradient.
    """
    if function in _AS_OPS:
        tensors = [x for x in tree.flatten((args, kwargs))[0] if isinstance(x, Tensor)]
        if context.trace or (context.recording and any(x.requires_grad for x in tensors)):
            with tensors[0].backend:
                return getattr(neonish.ops, _AS_OPS[function])(*args, **kwargs)
        if not isinstance(kwargs.get("out"), Tensor):
            args, kwargs = tree.map_leaves(np.asanyarray, (args, kwargs))
    return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)
