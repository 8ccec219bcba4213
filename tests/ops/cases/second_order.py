"""A gradient as an output, so that the gradients of these cases are second derivatives."""

import numpy as np

from neonish import autograd
from tests.ops.case import Case, booleans, constant, integers, normal, uniform, weights

IMAGES = (2, 4, 6, 5)


def twice(name, function, *inputs, floats=None, **traits):
    """The gradient of sum(sin(function)) for the first `floats` inputs, by default all."""

    def ours(F, *x):
        for leaf in x[:floats]:
            if not leaf.requires_grad:
                leaf.attach_grad()
        with autograd.record():
            total = F.sin(function(F, *x)).sum()
        return autograd.gradients(total, x[:floats], create_graph=True)

    def in_torch(*x):
        import torch

        from tests.ops.pytorch import Ops

        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            total = function(Ops(), *x).sin().sum()
        return torch.autograd.grad(total, x[:floats], create_graph=True)

    return Case(f"twice-{name}", ours, inputs, **{"torch": in_torch, **traits})


def calling(name, *inputs, floats=None, **options):
    return twice(name, lambda F, *x: getattr(F, name)(*x, **options), *inputs, floats=floats)


def activations(F, x):
    names = "relu", "leaky_relu", "elu", "sigmoid", "tanh", "softplus", "gelu", "silu", "mish"
    return sum(getattr(F, name)(x) for name in names) / 9 + F.gelu(x, approximate="tanh") / 3


def batch_norm(F, x, weight, bias, *running):
    return F.batch_norm(x, *(running or (None, None)), weight, bias, training=not running)


def attention(F, q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


CASES = [
    calling("conv2d", IMAGES, weights(3, 4, 3, 3), (3,), padding=1),
    calling("conv2d", IMAGES, weights(6, 2, 3, 2), stride=2, groups=2).named("strided"),
    calling("conv1d", (2, 3, 9), weights(4, 3, 3), dilation=2),
    calling("conv3d", (1, 2, 4, 3, 4), weights(3, 2, 2, 2, 2)),
    calling("conv_transpose2d", IMAGES, weights(4, 3, 3, 3), stride=2, output_padding=1),
    calling("linear", (2, 3, 7), weights(5, 7), (5,)),
    calling("matmul", (2, 3, 4), weights(2, 4, 5)),
    calling("max_pool2d", IMAGES, kernel_size=3, stride=2, padding=1),
    calling("max_pool3d", (1, 2, 4, 5, 4), kernel_size=2, stride=1, dilation=(1, 2, 2)),
    calling("avg_pool2d", IMAGES, kernel_size=3, stride=2, padding=1, count_include_pad=False),
    calling("softmax", (3, 7), axis=-1),
    calling("log_softmax", (3, 7), axis=0),
    calling("cross_entropy", (4, 7), np.array([0, -100, 6, 2]), floats=1),
    calling("sort", (3, 7)),
    calling("cumsum", (3, 7), axis=1),
    calling("norm", (3, 7), axis=1),
    twice("activations", activations, (3, 37)),
    twice(
        "arithmetic", lambda F, a, b: F.log(a) * b / a + a**b + F.sqrt(a), uniform(7), uniform(7)
    ),
    twice(
        "embedding", lambda F, w, ids: F.embedding(ids, w), (5, 3), integers(2, 4, high=5), floats=1
    ),
    twice("slices", lambda F, x: F.concatenate([x[:, i] * x[:, i + 1] for i in range(5)]), (2, 6)),
    twice("layer_norm", lambda F, x, *v: F.layer_norm(x, (7,), *v), (3, 7), (7,), (7,)),
    twice("rms_norm", lambda F, x, w: F.rms_norm(x, (7,), w, 1e-5), (3, 7), (7,)),
    twice("group_norm", lambda F, x, *v: F.group_norm(x, 2, *v), IMAGES, (4,), (4,)),
    twice("batch_norm", batch_norm, IMAGES, (4,), (4,)),
    twice(
        "batch_norm-inference",
        batch_norm,
        *(IMAGES, (4,), (4,), constant(normal(4)), constant(uniform(4))),
        floats=3,
    ),
    twice("attention", attention, *[(2, 2, 5, 4)] * 3, booleans(5, 5), floats=3),
    twice(
        "attention-dropout",
        lambda F, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True),
        (2, 2, 5, 4),
        torch="its masks are other ones",
    ),
]
