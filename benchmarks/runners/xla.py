"""JAX at its best: channels last, and the whole step in one jit that reuses its buffers.

It keeps no running statistics, and takes all the cores whatever `threads` says. Both favour it.
"""

import itertools
import math
from functools import partial

import jax
import numpy as np
from jax import lax, nn
from jax import numpy as jnp

from benchmarks import networks


class Forward:
    """One method for each kind of layer. Parameters are handed out in the order of their use."""

    def __init__(self, take, key):
        self.take, self.key = take, key  # take(shape, spread, mean) -> the next parameter

    def __call__(self, x, layers):
        for kind, *arguments in layers:
            x = getattr(self, kind)(x, *arguments)
        return x

    def weights(self, *shape):
        return self.take(shape, math.sqrt(2 / math.prod(shape[:-1])), 0)

    def filled(self, size, value=0):
        return self.take((size,), 0, value)

    def conv(self, x, size, filters, stride, padding, groups, bias):
        y = lax.conv_general_dilated(
            x,
            self.weights(size, size, x.shape[-1] // groups, filters),
            (stride, stride),
            [(padding, padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )
        return y + self.filled(filters) if bias else y

    def linear(self, x, units):
        return x @ self.weights(x.shape[-1], units) + self.filled(units)

    def dense(self, x, units):
        return self.linear(x.reshape(len(x), -1), units)

    def relu(self, x):
        return nn.relu(x)

    def normalise(self, x, axis):
        channels = x.shape[-1]
        return nn.standardize(x, axis) * self.filled(channels, 1) + self.filled(channels)

    def batch_norm(self, x):
        return self.normalise(x, (0, 1, 2))

    def mean(self, x):
        return x.mean((1, 2))

    def max_pool(self, x, size, stride, padding):
        margins = (0, 0), (padding, padding), (padding, padding), (0, 0)
        window, steps = (1, size, size, 1), (1, stride, stride, 1)
        return lax.reduce_window(x, -jnp.inf, lax.max, window, steps, margins)

    def dropout(self, x, p):
        self.key, key = jax.random.split(self.key)
        return jnp.where(jax.random.bernoulli(key, 1 - p, x.shape), x / (1 - p), 0)

    def residual(self, x, body, shortcut):
        return self(x, body) + self(x, shortcut)

    def embedding(self, ids, rows, width):
        return self.take((rows, width), 0.05, 0)[ids]

    def gru(self, x, units):
        projected = self.linear(x.swapaxes(0, 1), 3 * units)
        recurrent, bias = self.weights(units, 3 * units), self.filled(3 * units)

        def advance(h, inputs):
            (xr, xz, xn), (hr, hz, hn) = (
                jnp.split(v, 3, 1) for v in (inputs, h @ recurrent + bias)
            )
            z = nn.sigmoid(xz + hz)
            return z * h + (1 - z) * jnp.tanh(xn + nn.sigmoid(xr + hr) * hn), None

        return lax.scan(advance, jnp.zeros((len(x), units)), projected)[0]

    def gpt(self, ids, vocabulary, length, width, heads, blocks):
        tokens = self.take((vocabulary, width), 0.02, 0)
        x = tokens[ids] + self.take((length, width), 0.02, 0)
        for _ in range(blocks):
            qkv = self.linear(self.normalise(x, -1), 3 * width).reshape(
                len(x), length, 3 * heads, -1
            )
            attended = nn.dot_product_attention(*jnp.split(qkv, 3, 2), is_causal=True)
            x += self.linear(attended.reshape(x.shape), width)
            widened = self.linear(self.normalise(x, -1), 4 * width)
            x += self.linear(nn.gelu(widened, approximate=False), width)
        return self.normalise(x, -1) @ tokens.T


def initial_parameters(network, x):
    rng, drawn = np.random.default_rng(0), []

    def draw(shape, spread, mean):
        drawn.append(mean + spread * rng.standard_normal(shape, np.float32))
        return jnp.asarray(drawn[-1])

    jax.eval_shape(lambda x: Forward(draw, jax.random.key(0))(x, network.layers), x)
    return drawn


def channels_last(network, x):
    return np.moveaxis(x, 1, -1) if network.takes_images else x


def _sgd(count, param, gradient, velocity):
    velocity = 0.9 * velocity + gradient
    return param - 0.01 * velocity, velocity


def _adam(count, param, gradient, m, v, decay=0):
    m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
    direction = m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
    return param - 0.001 * (direction + decay * param if decay else direction), m, v


def train(turns, threads, name, **resized):
    network = networks.find(name, **resized)
    batches = [
        (jnp.asarray(channels_last(network, x)), jnp.asarray(labels))
        for x, labels in zip(*network.random_batches(), strict=True)
    ]
    rule, slots = {"sgd": (_sgd, 1), "adam": (_adam, 2), "adamw": (partial(_adam, decay=0.01), 2)}[
        network.optimizer
    ]

    def cost(params, count, x, labels):
        remaining, key = iter(params), jax.random.fold_in(jax.random.key(0, impl="rbg"), count)
        logits = Forward(lambda *_: next(remaining), key)(x, network.layers)
        return -jnp.take_along_axis(nn.log_softmax(logits), labels[..., None], -1).mean()

    @partial(jax.jit, donate_argnums=0)
    def step(state, x, labels):
        count, held = state
        gradients = jax.grad(cost)([param for param, *_ in held], count, x, labels)
        pairs = zip(held, gradients, strict=True)
        return count + 1, [
            rule(count, param, gradient, *rest) for (param, *rest), gradient in pairs
        ]

    params = initial_parameters(network, batches[0][0])
    state = jax.device_put(
        (np.int32(1), [(p, *np.zeros((slots, *p.shape), p.dtype)) for p in params])
    )
    endless = itertools.cycle(batches)
    for steps in turns:
        for batch in itertools.islice(endless, steps):
            state = step(state, *batch)
        jax.block_until_ready(state)


def multiply(turns, threads, size):
    a, product = jnp.ones((size, size)), jax.jit(jnp.matmul)
    for steps in turns:
        for _ in range(steps):
            product(a, a).block_until_ready()
