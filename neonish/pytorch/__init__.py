"""The PyTorch front end: a backend for `torch.compile`, and `from_torch`.

This is the only package that imports PyTorch, and it does so when one of the two is first used.

- `capture` runs PyTorch code on fake tensors, and records a functional graph of ATen ops;
- `table` translates each of those into our ops, and `graph` runs them, here or in PyTorch;
- `execution` cuts a graph into `segment`s: plans under PyTorch's autograd, on shared `memory`,
  which `checkpointing` frees for `torch.utils.checkpoint`;
- `compiled` does so for `torch.compile`, and `comparison` checks its first call against PyTorch;
- `model` makes a `Model` of a module.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from neonish.extras import require_extra

if TYPE_CHECKING:
    from neonish.models import Model


def compile_graph(
    graph_module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(module, backend="neonish", options=...)` calls for each graph.

    Options:
        backend: "mkl" (the default), "cpu", "gpu", or a backend from `gen_backend`.
        precision: as in `gen_backend`.
        strict: make it an error if any part of a graph has to run in PyTorch.
    """
    from neonish.pytorch.compiled import CompiledGraph, Options

    return CompiledGraph(graph_module, Options.of(options or {}))


def from_torch(module: Any, example_inputs: Any) -> Model:
    """A `Model` that computes what a `torch.nn.Module` does, with a copy of its weights.

    `example_inputs` is a batch: a tensor or an array, a list of them, or a dict of keyword
    arguments. For several, the model takes a list in that order. It is made on the current
    backend, and compared with the module on that batch. Its `state_dict` has the module's keys.
    """
    require_extra("torch", "torch", "from_torch")
    from neonish.pytorch.model import TorchModel

    return TorchModel(module, example_inputs)
