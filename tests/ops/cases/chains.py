"""The sequences of ops that backends fuse, and those that a fusion must leave alone."""

from tests.ops.case import Case, constant, integers, uniform, weights
from tests.ops.cases.norm import normalise
from tests.ops.cases.random import OWN_MASKS


def chain(function, *inputs, **traits):
    return Case(function.__name__, function, inputs, kinks=True, **traits)


def conv_relu(F, x, w, b):
    return F.relu(F.conv2d(x, w, b, padding=1))


def conv_relu_pool(F, x, w, b):
    return F.max_pool2d(F.relu(F.conv2d(x, w, b)), 2)


def strided_conv_relu_pool(F, x, w, b):
    return F.max_pool2d(F.relu(F.conv2d(x, w, b, stride=2)), 2)


def two_convs_pool_relu_dropout(F, x, w1, b1, w2, b2):
    pooled = F.max_pool2d(F.conv2d(conv_relu(F, x, w1, b1), w2, b2, padding=1), 2)
    return F.dropout(F.relu(pooled), 0.25)


def every_stage_is_needed(F, x, w, b):
    convolved = F.conv2d(x, w, b)
    rectified = F.relu(convolved)
    return convolved, rectified, F.max_pool2d(rectified, 2)


def conv_relu_pool_mean(F, x, w, b):
    return F.avg_pool2d(conv_relu_pool(F, x, w, b), 3)


def conv_pool_flatten_linear(F, x, w, b, dense):
    return F.linear(conv_relu_pool(F, x, w, b).reshape(len(x), -1), dense)


def norm_add_relu(F, x, weight, bias, shortcut):
    return F.relu(normalise(F, x, weight, bias) + shortcut)


def stem(F, x, w, weight, bias):
    y = F.relu(normalise(F, F.conv2d(x, w, stride=2, padding=3), weight, bias))
    return F.max_pool2d(y, 3, 2, 1)


def residual_block(F, x, w1, w2, weight, bias):
    y = F.relu(normalise(F, F.conv2d(x, w1, padding=1), weight, bias))
    return norm_add_relu(F, F.conv2d(y, w2, padding=1), bias, weight, x)


def projected_block(F, x, w, projection, weight, bias):
    shortcut = normalise(F, F.conv2d(x, projection, stride=2), bias, weight)
    return norm_add_relu(F, F.conv2d(x, w, stride=2, padding=1), weight, bias, shortcut)


def depthwise_block(F, x, w, weight, bias):
    y = F.relu(normalise(F, x, weight, bias))
    return norm_add_relu(F, F.conv2d(y, w, padding=1, groups=len(w)), bias, weight, x)


def depthwise_sequence_block(F, x, w, b, weight, bias):
    def convolve(x):
        return F.conv1d(x, w, b, padding=2, groups=len(w))

    return F.relu(normalise(F, convolve(F.relu(convolve(x) + x)), weight, bias))


def upsampling_block(F, x, w, b, weight, bias):
    y = F.relu(normalise(F, F.conv_transpose2d(x, w, stride=2, padding=1), weight, bias))
    return F.max_pool2d(F.relu(F.conv_transpose2d(y, w, b, padding=2)), 2)


def grouped_conv_relu_pool(F, x, w, b):
    return F.max_pool2d(F.relu(F.conv2d(F.relu(x), w, b, groups=len(w) // w.shape[1])), 2)


def folded_block(F, x, w, b, *statistics):
    return F.relu(F.batch_norm(F.conv2d(x, w, b, padding=1), *statistics) + x)


def shared_filter(F, x, w, b):
    return conv_relu(F, conv_relu(F, x, w, b), w, b)


def classifier(F, x, w1, b1, w2, b2, labels):
    return F.cross_entropy(F.linear(F.relu(F.linear(x, w1, b1)), w2, b2), labels)


def conv(*w):
    return weights(*w), w[:1]


def for_inference(case):
    """Without gradients, other fusions apply."""
    return case.named("inference").but(inputs=[constant(x) for x in case.inputs])


_IMAGES = (2, 19, 6, 7)
_FORWARD_TOO = [
    chain(conv_relu, _IMAGES, *conv(33, 19, 3, 3)),
    chain(conv_relu_pool, (2, 1, 13, 13), *conv(20, 1, 5, 5)),
    chain(conv_relu_pool, (3, 20, 12, 12), *conv(50, 20, 5, 5)),
    chain(conv_relu_pool, (2, 35, 10, 11), *conv(37, 35, 4, 4)),
    chain(strided_conv_relu_pool, (2, 3, 17, 17), *conv(24, 3, 5, 5)),
    chain(grouped_conv_relu_pool, (2, 20, 9, 12), *conv(20, 4, 3, 3)),
    chain(
        folded_block,
        _IMAGES,
        *conv(19, 19, 3, 3),
        *map(constant, [(19,), uniform(19)]),
        (19,),
        (19,),
    ),
]

CASES = [
    *_FORWARD_TOO,
    *map(for_inference, _FORWARD_TOO),
    chain(
        two_convs_pool_relu_dropout,
        (2, 3, 8, 8),
        *conv(25, 3, 3, 3),
        *conv(25, 25, 3, 3),
        torch=OWN_MASKS,
    ),
    chain(every_stage_is_needed, _IMAGES, *conv(33, 19, 3, 3)),
    chain(conv_relu_pool_mean, (2, 19, 9, 9), *conv(33, 19, 3, 3)),
    chain(conv_pool_flatten_linear, _IMAGES, *conv(33, 19, 3, 3), weights(5, 132)),
    chain(norm_add_relu, _IMAGES, (19,), (19,), _IMAGES),
    chain(stem, (2, 3, 14, 14), weights(16, 3, 7, 7), (16,), (16,)),
    chain(residual_block, (2, 16, 8, 8), *[weights(16, 16, 3, 3)] * 2, (16,), (16,)),
    chain(projected_block, _IMAGES, weights(32, 19, 3, 3), weights(32, 19, 1, 1), (32,), (32,)),
    chain(depthwise_block, _IMAGES, weights(19, 1, 3, 3), (19,), (19,)),
    chain(depthwise_sequence_block, (2, 19, 11), *conv(19, 1, 5), (19,), (19,)),
    chain(upsampling_block, (2, 19, 4, 3), *conv(19, 19, 4, 4), (19,), (19,)),
    chain(shared_filter, _IMAGES, *conv(19, 19, 3, 3)),
    chain(classifier, (5, 33), *conv(17, 33), *conv(10, 17), integers(5, high=10)),
]
