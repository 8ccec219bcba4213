"""Activations, costs and metrics: functions of ops."""

from neonish.transforms.activation import Identity, Logistic, Rectlin, Softmax, Tanh, Transform
from neonish.transforms.cost import (
    Cost,
    CrossEntropyBinary,
    CrossEntropyMulti,
    MeanSquared,
    SumSquared,
)
from neonish.transforms.metric import (
    Accuracy,
    LogLoss,
    Metric,
    Misclassification,
    TopKMisclassification,
)

__all__ = [
    "Accuracy",
    "Cost",
    "CrossEntropyBinary",
    "CrossEntropyMulti",
    "Identity",
    "LogLoss",
    "Logistic",
    "MeanSquared",
    "Metric",
    "Misclassification",
    "Rectlin",
    "Softmax",
    "SumSquared",
    "Tanh",
    "TopKMisclassification",
    "Transform",
]
