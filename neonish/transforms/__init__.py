"""Activations, costs and metrics: functions of ops."""

from neonish.aliases import neon_names
from neonish.transforms.activation import (
    Explin,
    Identity,
    Logistic,
    Normalizer,
    Rectlin,
    Rectlinclip,
    SiLU,
    Softmax,
    Tanh,
    Transform,
)
from neonish.transforms.cost import (
    Cost,
    CrossEntropyBinary,
    CrossEntropyMulti,
    MeanSquared,
    SumSquared,
)
from neonish.transforms.dataset_metrics import ROCAUC, AveragePrecision, DatasetMetric, RSquared
from neonish.transforms.gelu import GELU
from neonish.transforms.metric import (
    Accuracy,
    LogLoss,
    Metric,
    Misclassification,
    PrecisionRecall,
    TopKMisclassification,
)
from neonish.transforms.segmentation import DiceLoss, DiceScore, MeanIoU, PixelwiseSoftmax

__all__ = [
    "GELU",
    "ROCAUC",
    "Accuracy",
    "AveragePrecision",
    "Cost",
    "CrossEntropyBinary",
    "CrossEntropyMulti",
    "DatasetMetric",
    "DiceLoss",
    "DiceScore",
    "Explin",
    "Identity",
    "LogLoss",
    "Logistic",
    "MeanIoU",
    "MeanSquared",
    "Metric",
    "Misclassification",
    "Normalizer",
    "PixelwiseSoftmax",
    "PrecisionRecall",
    "RSquared",
    "Rectlin",
    "Rectlinclip",
    "SiLU",
    "Softmax",
    "SumSquared",
    "Tanh",
    "TopKMisclassification",
    "Transform",
]

__getattr__ = neon_names(__name__)
