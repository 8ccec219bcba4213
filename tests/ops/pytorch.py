"""PyTorch under the names and arguments of `neonish.ops`, as an outside oracle."""

import numpy as np
import torch
from torch.nn import functional

from tests.ops.harness import differentiated


def _reduction(function, **fixed):
    def reduce(x, axis=None, keepdims=False):
        return function(x, dim=axis, keepdim=keepdims, **fixed)

    return staticmethod(reduce)


def _pad(x, widths, mode="constant", constant_values=None):
    flat = [
        width for pair in reversed(widths if mode == "constant" else widths[2:]) for width in pair
    ]
    return functional.pad(x, flat, mode, constant_values)


def _flat_by_default(function):
    def call(x, axis=None):
        return function(x.flatten(), 0) if axis is None else function(x, axis)

    return staticmethod(call)


class Ops:
    sum, mean = _reduction(torch.sum), _reduction(torch.mean)
    max, min = _reduction(torch.amax), _reduction(torch.amin)
    argmax, argmin = _reduction(torch.argmax), _reduction(torch.argmin)
    var, std = _reduction(torch.var, correction=0), _reduction(torch.std, correction=0)
    equal, power, rint = map(staticmethod, (torch.eq, torch.pow, torch.round))
    any, all = _reduction(torch.any), _reduction(torch.all)
    pad, copy, cumsum = (
        staticmethod(_pad),
        staticmethod(torch.clone),
        _flat_by_default(torch.cumsum),
    )
    take_along_axis = staticmethod(torch.take_along_dim)

    def logsumexp(self, x, axis=None, keepdims=False):
        return x.logsumexp(tuple(range(x.ndim)) if axis is None else axis, keepdims)

    def norm(self, x, ord=2, axis=None, keepdims=False):
        return torch.linalg.vector_norm(x, ord, axis, keepdims)

    def sort(self, x, axis=-1, descending=False):
        return x.sort(dim=axis, descending=descending, stable=True).values

    def argsort(self, x, axis=-1, descending=False):
        return x.argsort(dim=axis, descending=descending, stable=True)

    def flip(self, x, axis=None):
        return x.flip(np.atleast_1d(range(x.ndim) if axis is None else axis).tolist())

    def roll(self, x, shift, axis=()):
        return x.roll(shift, axis)

    def repeat(self, x, repeats, axis=None):
        return x.repeat_interleave(torch.tensor(repeats), axis)

    def split(self, x, cuts, axis=0):
        return x.tensor_split(cuts, axis)

    def transpose(self, x, axes=None):
        return x.permute(axes or tuple(reversed(range(x.ndim))))

    def __getattr__(self, name):
        function = getattr(functional, name, None) or getattr(torch, name)

        def call(*args, **kwargs):
            return function(*args, **{"dim" if k == "axis" else k: v for k, v in kwargs.items()})

        return call


def run_on_pytorch(case, inputs, heads):
    tensors = [torch.tensor(x.astype(np.int64) if x.dtype == np.int32 else x) for x in inputs]
    leaves = {i: tensors[i].requires_grad_() for i in differentiated(case, inputs)}
    returned = case.torch(*tensors) if callable(case.torch) else case.function(Ops(), *tensors)
    outputs = list(_tensors_in(returned))
    results = {f"output {i}": output.detach().numpy() for i, output in enumerate(outputs)}
    for output, head in zip(outputs, heads, strict=True):
        if output.requires_grad:
            output.backward(torch.tensor(np.asarray(head)), retain_graph=True)
    reached = {i: leaf for i, leaf in leaves.items() if leaf.grad is not None}
    return results | {f"gradient {i}": leaf.grad.numpy() for i, leaf in reached.items()}


def _tensors_in(returned):
    if isinstance(returned, torch.Tensor):
        yield returned
    else:
        for part in returned.values() if isinstance(returned, dict) else returned:
            yield from _tensors_in(part)
