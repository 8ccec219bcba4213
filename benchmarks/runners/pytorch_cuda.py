"""PyTorch on a card: its ordinary loop, and its best mode with the whole step in a CUDA graph."""

import torch
from torch.nn import functional

from benchmarks import networks
from benchmarks.runners.pytorch import build

WARM_UP_STEPS = 3  # before a capture: cuDNN's search, compiling, and the optimizer's state


def _optimizer(network, parameters, fused):
    if network.optimizer == "sgd":
        return torch.optim.SGD(parameters, 0.01, 0.9, fused=fused or None)
    rule = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[network.optimizer]
    return rule(parameters, 0.001, fused=fused or None, capturable=fused)


def _captured(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def train(turns, threads, name, precision, graph=False, channels_last=False, compiled=False):
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = graph
    network = networks.find(name)
    x, labels = (torch.from_numpy(array[0]) for array in network.random_batches())
    model, x, labels = build(network, x[:1]).cuda(), x.cuda(), labels.cuda()
    if channels_last:
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    optimizer = _optimizer(network, model.parameters(), fused=graph)

    def cost():
        with torch.autocast("cuda", torch.bfloat16, precision == "bf16", cache_enabled=not graph):
            return functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())

    cost = torch.compile(cost) if compiled else cost

    def step():
        optimizer.zero_grad()
        cost().backward()
        optimizer.step()

    step = _captured(step) if graph else step
    for steps in turns:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
