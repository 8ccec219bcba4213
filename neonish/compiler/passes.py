"""What a backend's list of graph passes is made of."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

from neonish.core.graph import Graph

Pass = Callable[[Graph], Graph]
Options = ParamSpec("Options")


def configured(
    rewrite: Callable[Concatenate[Graph, Options], Graph],
    *args: Options.args,
    **kwargs: Options.kwargs,
) -> Pass:
    """`rewrite` with its arguments after the graph bound. It keeps its name, by which it can be
    disabled, and by which the checker blames it.
    """
    return wraps(rewrite)(lambda graph: rewrite(graph, *args, **kwargs))
