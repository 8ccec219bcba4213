"""A training step of one of PyTorch's models: eager, under Inductor, or under neonish."""

import time

import torch

from benchmarks import torch_models


def train(turns, name, threads, compiler=None, channels_last=False):
    torch.set_num_threads(threads)
    problem = torch_models.build(name, small=False)
    module = problem.module
    if channels_last:
        module.to(memory_format=torch.channels_last)
        problem.inputs["x"] = problem.inputs["x"].contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(module.parameters(), 0.001, momentum=0.9, fused=True)
    if compiler == "neonish":
        from neonish.pytorch import compile_graph

        module = torch.compile(module, backend=compile_graph, options={"strict": True})
    else:
        torch.set_flush_denormal(True)
        module = torch.compile(module) if compiler else module
    for steps in turns:
        for _ in range(steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            problem.forward(module)[0].backward()
            optimizer.step()
            turns.notes.setdefault("first_step_s", time.perf_counter() - start)
