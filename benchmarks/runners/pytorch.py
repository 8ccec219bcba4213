"""PyTorch at its best: fused optimizers, ReLU in place, no denormals, and batches made ready."""

import itertools
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.lazy import LazyModuleMixin

from benchmarks import networks


class Residual(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = sequential(body), sequential(shortcut)

    def forward(self, x):
        return self.body(x).add_(self.shortcut(x))


class Excite(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate = sequential(gate)

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdim=True))


class ChannelNorm(LazyModuleMixin, nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.UninitializedParameter(), nn.UninitializedParameter()

    def initialize_parameters(self, x):
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            parameter.materialize(x.shape[1:2])
            nn.init.constant_(parameter, value)

    def forward(self, x):
        y = functional.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], self.weight, self.bias)
        return y.permute(0, 3, 1, 2)


class LayerScale(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma = nn.Parameter(torch.full((channels, 1, 1), 1e-6))

    def forward(self, x):
        return x * self.gamma


class LastOfGru(nn.GRU):
    def forward(self, x):
        return super().forward(x)[1][0]


class Block(nn.Module):
    def __init__(self, width, heads, causal=True):
        super().__init__()
        self.heads, self.causal, self.out = heads, causal, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, vocabulary, length, width, heads, blocks):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(blocks)))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids):
        x = functional.embedding(ids, self.tokens) + self.positions
        return functional.linear(self.norm(self.blocks(x)), self.tokens)


class Vit(nn.Module):
    def __init__(self, patches, width, heads, blocks):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(patches + 1, width))
        self.blocks = nn.Sequential(*(Block(width, heads, causal=False) for _ in range(blocks)))
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), x.flatten(2).transpose(1, 2)], 1)
        return self.norm(self.blocks(x + self.positions))[:, 0]


def sequential(layers):
    """Sizes are left to PyTorch's lazy modules, so the result must see a batch before it trains."""
    modules = []
    for previous, (kind, *arguments) in zip([None, *layers], layers, strict=False):
        if kind == "conv":
            size, filters, stride, padding, groups, bias = arguments
            modules += [nn.LazyConv2d(filters, size, stride, padding, groups=groups, bias=bias)]
        elif kind == "dense":
            modules += [nn.Flatten(), nn.LazyLinear(*arguments)]
        elif kind == "gru":
            modules += [LastOfGru(previous[-1], *arguments, batch_first=True)]
        else:
            modules += [_SIMPLE[kind](*arguments)]
    return nn.Sequential(*modules)


_SIMPLE = {
    "relu": lambda: nn.ReLU(inplace=True),
    "silu": lambda: nn.SiLU(inplace=True),
    "hardswish": lambda: nn.Hardswish(inplace=True),
    "hardsigmoid": nn.Hardsigmoid,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "channel_norm": ChannelNorm,
    "layer_scale": LayerScale,
    "excite": Excite,
    "vit": Vit,
    "batch_norm": nn.LazyBatchNorm2d,
    "mean": lambda: nn.AdaptiveAvgPool2d(1),
    "max_pool": nn.MaxPool2d,
    "dropout": nn.Dropout,
    "embedding": nn.Embedding,
    "residual": Residual,
    "gpt": Gpt,
}


def build(network, sample):
    model = sequential(network.layers)
    with torch.no_grad():
        model.eval()(sample)
    in_blocks = {part for m in model.modules() if isinstance(m, Block) for part in m.modules()}
    for module in model.modules():
        is_kaiming = module not in in_blocks and not network.vocabulary
        if isinstance(module, (nn.Conv2d, nn.Linear)) and is_kaiming:
            nn.init.kaiming_normal_(module.weight)  # as neonish does by default
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return model.train()


def set_up(threads, seed=0):
    torch.set_flush_denormal(True)  # before the threads start, which inherit it
    torch.set_num_threads(threads)
    torch.manual_seed(seed)


def stepper(model, network, compiled=False, precision="fp32"):
    if network.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)
    else:
        rule = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[network.optimizer]
        optimizer = rule(model.parameters(), 0.001, fused=True)

    def cost(x, labels):
        return functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())

    cost = torch.compile(cost) if compiled else cost
    autocast = (
        partial(torch.autocast, "cpu", torch.bfloat16) if precision == "bf16" else nullcontext
    )

    def step(x, labels):
        optimizer.zero_grad()
        with autocast():
            loss = cost(x, labels)
        loss.backward()
        optimizer.step()

    return step


def train(turns, threads, name, channels_last=False, compiled=False, precision="fp32", **resized):
    set_up(threads)
    network = networks.find(name, **resized)
    inputs, labels = (list(torch.from_numpy(array)) for array in network.random_batches())
    model = build(network, inputs[0][:1])
    if channels_last and network.takes_images:
        model = model.to(memory_format=torch.channels_last)
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    step = stepper(model, network, compiled, precision)
    batches = itertools.cycle(zip(inputs, labels, strict=True))
    for steps in turns:
        for batch in itertools.islice(batches, steps):
            step(*batch)


def multiply(turns, threads, size):
    set_up(threads)
    a, b, product = torch.ones(3, size, size)
    for steps in turns:
        for _ in range(steps):
            torch.mm(a, b, out=product)


def train_epochs(turns, threads, path, seed):
    """Each turn is an epoch of `cifar-cnn`, or with 0 steps a test."""
    set_up(threads, seed)
    arrays = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    train_x, test_x = (
        arrays[name].contiguous(memory_format=torch.channels_last) for name in ("train_x", "test_x")
    )
    network = networks.find("cifar-cnn")
    model = build(network, train_x[:1]).to(memory_format=torch.channels_last)
    step = stepper(model, network)
    for epochs in turns:
        model.train(epochs > 0)
        for _ in range(epochs):
            for rows in torch.randperm(len(train_x)).split(network.batch_size):
                step(train_x[rows], arrays["train_y"][rows])
        if not epochs:
            with torch.inference_mode():
                guesses = torch.cat([model(x).argmax(1) for x in test_x.split(network.batch_size)])
            turns.notes["accuracy"] = (guesses == arrays["test_y"]).double().mean().item()
