"""Layers: parameters, and a few ops that use them. Tensors are batch first."""

from neonish.layers.base import Layer
from neonish.layers.containers import MergeSum, Sequential, SkipNode
from neonish.layers.conv import Conv, Convolution, Convolution_bias
from neonish.layers.cost import GeneralizedCost
from neonish.layers.dense import Affine, Bias, Linear
from neonish.layers.norm import BatchNorm
from neonish.layers.pool import Pooling
from neonish.layers.simple import Activation, Dropout

__all__ = [
    "Activation",
    "Affine",
    "BatchNorm",
    "Bias",
    "Conv",
    "Convolution",
    "Convolution_bias",
    "Dropout",
    "GeneralizedCost",
    "Layer",
    "Linear",
    "MergeSum",
    "Pooling",
    "Sequential",
    "SkipNode",
]
