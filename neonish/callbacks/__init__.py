"""Code that runs during `fit`: progress, evaluation, checkpoints, logs, and your own hooks."""

from neonish.aliases import neon_names
from neonish.callbacks.base import Callback
from neonish.callbacks.collection import Callbacks
from neonish.callbacks.evaluation import (
    BatchNormTuneCallback,
    EarlyStopCallback,
    LossCallback,
    MetricCallback,
    PatienceCallback,
)
from neonish.callbacks.logs import (
    CSVLogCallback,
    SpeedometerCallback,
    TensorBoardCallback,
    TrainLoggerCallback,
)
from neonish.callbacks.progress import ProgressBarCallback
from neonish.callbacks.recording import (
    HistCallback,
    RunTimerCallback,
    TrainCostCallback,
    TrainMulticostCallback,
)
from neonish.callbacks.saving import SaveBestStateCallback, SerializeModelCallback

__all__ = [
    "BatchNormTuneCallback",
    "CSVLogCallback",
    "Callback",
    "Callbacks",
    "EarlyStopCallback",
    "HistCallback",
    "LossCallback",
    "MetricCallback",
    "PatienceCallback",
    "ProgressBarCallback",
    "RunTimerCallback",
    "SaveBestStateCallback",
    "SerializeModelCallback",
    "SpeedometerCallback",
    "TensorBoardCallback",
    "TrainCostCallback",
    "TrainLoggerCallback",
    "TrainMulticostCallback",
]

__getattr__ = neon_names(__name__)
