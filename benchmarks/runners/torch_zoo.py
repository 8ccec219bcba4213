"""Training steps of PyTorch's models: eager, under Inductor, or under neonish.

All have the same imports, so those count towards nobody's first step and everybody's memory.
"""

import importlib
import os
import sys

import torch
import torch._dynamo.repro.after_dynamo  # which `torch.compile` imports when it is first called
import torch._inductor.compile_fx

import neonish.backends.mkl.backend
import neonish.pytorch.compiled
from benchmarks import torch_models


def train_each(turns, names, caches, **settings):
    """Each model in a forked process, until a turn of no steps."""
    for name in names:
        if name in torch_models.LANGUAGE:
            family = torch_models.LANGUAGE[name][0]
            importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        elif name in torch_models.VISION:
            importlib.import_module("timm")
        if not os.fork():
            for variable in ("TORCHINDUCTOR_CACHE_DIR", "NEONISH_CACHE") if caches else ():
                os.environ[variable] = os.path.join(caches, name, variable)
            train(turns, name, **settings)
            sys.exit()
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            sys.exit(status)
    for _ in turns:
        pass


def train(turns, name, threads, compiler=None, channels_last=False):
    torch.set_num_threads(threads)
    problem = torch_models.build(name, small=False)
    module = problem.module
    if channels_last:
        module.to(memory_format=torch.channels_last)
        problem.inputs["x"] = problem.inputs["x"].contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(module.parameters(), 0.001, momentum=0.9, fused=True)
    if compiler == "neonish":
        backend = neonish.pytorch.compile_graph
        module = torch.compile(module, backend=backend, options={"strict": True})
    else:
        torch.set_flush_denormal(True)
        module = torch.compile(module) if compiler else module
    for steps in turns:
        if not steps:
            return
        for _ in range(steps):
            optimizer.zero_grad()
            problem.forward(module)[0].backward()
            optimizer.step()
