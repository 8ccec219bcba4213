"""PyTorch under the names and arguments of `neonish.ops`, as an outside referee."""

import numpy as np
import torch
from torch.nn import functional

from tests.ops.harness import differentiated


def _reduction(function, **fixed):
    def reduce(x, axis=None, keepdims=False):
        return function(x, dim=axis, keepdim=keepdims, **fixed)

    return staticmethod(reduce)


def _pad(x, widths):
    return functional.pad(x, [width for pair in reversed(widths) for width in pair])


class Ops:
    sum, mean = _reduction(torch.sum), _reduction(torch.mean)
    max, min = _reduction(torch.amax), _reduction(torch.amin)
    argmax, argmin = _reduction(torch.argmax), _reduction(torch.argmin)
    var, std = _reduction(torch.var, correction=0), _reduction(torch.std, correction=0)
    equal, power, rint = map(staticmethod, (torch.eq, torch.pow, torch.round))
    pad = staticmethod(_pad)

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
