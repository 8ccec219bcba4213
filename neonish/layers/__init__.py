"""Layers: parameters, and a few ops that use them. Tensors are batch first."""

from neonish.aliases import neon_names
from neonish.layers.base import Layer
from neonish.layers.containers import (
    BranchNode,
    MergeBroadcast,
    MergeMultistream,
    MergeSum,
    Sequential,
    SingleOutputTree,
    SkipNode,
    Tree,
)
from neonish.layers.conv import Conv, Convolution, Convolution_bias, Deconv, Deconvolution
from neonish.layers.cost import GeneralizedCost, GeneralizedCostMask, Multicost
from neonish.layers.dense import Affine, Bias, Linear
from neonish.layers.embedding import LookupTable
from neonish.layers.norm import LRN, BatchNorm
from neonish.layers.over_time import BiSum, RecurrentLast, RecurrentMean, RecurrentSum
from neonish.layers.pool import Pooling
from neonish.layers.recurrent import GRU, LSTM, BiLSTM, BiRNN, DeepBiLSTM, DeepBiRNN, Recurrent
from neonish.layers.sample_norm import GroupNorm, InstanceNorm, RMSNorm
from neonish.layers.seq2seq import Seq2Seq
from neonish.layers.simple import Activation, DataTransform, Dropout, Reshape
from neonish.layers.tabular import ColumnEmbedding, Forecast, Rescale
from neonish.layers.transformer import (
    LayerNorm,
    MultiHeadAttention,
    PositionEmbedding,
    TransformerBlock,
)
from neonish.layers.transformer_stacks import (
    GPT,
    PatchEmbedding,
    TextEmbedding,
    TransformerDecoder,
    TransformerEncoder,
)
from neonish.layers.unet import UNet

__all__ = [
    "GPT",
    "GRU",
    "LRN",
    "LSTM",
    "Activation",
    "Affine",
    "BatchNorm",
    "BiLSTM",
    "BiRNN",
    "BiSum",
    "Bias",
    "BranchNode",
    "ColumnEmbedding",
    "Conv",
    "Convolution",
    "Convolution_bias",
    "DataTransform",
    "Deconv",
    "Deconvolution",
    "DeepBiLSTM",
    "DeepBiRNN",
    "Dropout",
    "Forecast",
    "GeneralizedCost",
    "GeneralizedCostMask",
    "GroupNorm",
    "InstanceNorm",
    "Layer",
    "LayerNorm",
    "Linear",
    "LookupTable",
    "MergeBroadcast",
    "MergeMultistream",
    "MergeSum",
    "MultiHeadAttention",
    "Multicost",
    "PatchEmbedding",
    "Pooling",
    "PositionEmbedding",
    "RMSNorm",
    "Recurrent",
    "RecurrentLast",
    "RecurrentMean",
    "RecurrentSum",
    "Rescale",
    "Reshape",
    "Seq2Seq",
    "Sequential",
    "SingleOutputTree",
    "SkipNode",
    "TextEmbedding",
    "TransformerBlock",
    "TransformerDecoder",
    "TransformerEncoder",
    "Tree",
    "UNet",
]

__getattr__ = neon_names(__name__)
