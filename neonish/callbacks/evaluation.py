"""Callbacks that run the model on other data between epochs, and those that stop it early."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from neonish import autograd
from neonish.callbacks.base import Callback, Frequency, slot_of
from neonish.callbacks.data import create_epoch_series
from neonish.compiler.function import CompiledFunction
from neonish.data import as_iterator
from neonish.data.frames import is_frame
from neonish.data.matching import for_inference
from neonish.layers import BatchNorm
from neonish.log import logger
from neonish.training.history import Epoch

if TYPE_CHECKING:
    from neonish.models.model import Model


class _Evaluation(Callback):
    """Keeps scores both in the model's journal, for checkpoints, and in `callback_data`."""

    def __init__(self, eval_set: Any, epoch_freq: Frequency = 1) -> None:
        super().__init__(epoch_freq)
        samples = eval_set[0] if isinstance(eval_set, tuple) and eval_set else eval_set
        # A data frame is left as it is, since only the model knows how to preprocess it.
        self.eval_set = eval_set if is_frame(samples) else as_iterator(eval_set)
        self._series: dict[str, h5py.Dataset] = {}  # by path, which h5py is slow to look up

    def _create(self, data: h5py.File, model: Model, epochs: int, path: str, score: str) -> None:
        series = self._series[path] = create_epoch_series(data, path, epochs, self.epoch_freq)
        for earlier in model.journal.epochs:
            slot = slot_of(earlier.index, self.epoch_freq)
            if slot is not None and slot < len(series):
                series[slot] = earlier.scores.get(score, math.nan)

    def _store(self, model: Model, path: str, score: str, value: float) -> None:
        model.journal.current.scores[score] = value
        self._series[path][slot_of(model.journal.current.index, self.epoch_freq)] = value


class LossCallback(_Evaluation):
    """Writes `cost/loss`, the mean cost on `eval_set` in inference mode, and `time/loss`."""

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        self._create(callback_data, model, epochs, "cost/loss", "loss")
        self._times = callback_data.create_dataset("time/loss", callback_data["cost/loss"].shape)

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        assert model.cost
        started = time.perf_counter()
        loss = float(model.eval(self.eval_set, model.cost)[0])
        self._store(model, "cost/loss", "loss", loss)
        self._times[slot_of(epoch, self.epoch_freq)] = time.perf_counter() - started


class MetricCallback(_Evaluation):
    """Writes `metrics/<name>` for each of the metric's names, and logs them at the level INFO.

    In the history and the logs, a name that is taken, such as "loss", becomes "metrics/loss".
    """

    def __init__(self, eval_set: Any, metric: Any, epoch_freq: Frequency = 1) -> None:
        super().__init__(eval_set, epoch_freq)
        self.metric = metric
        own_name = getattr(metric, "__name__", type(metric).__name__)
        self.metric_names = list(getattr(metric, "metric_names", ()) or [own_name])

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        for name in dict.fromkeys(self.metric_names):
            self._create(callback_data, model, epochs, f"metrics/{name}", _score_name(name))

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        values = model.eval(self.eval_set, self.metric).tolist()
        if len(values) != len(self.metric_names):
            raise ValueError(
                f"the metric gives {len(values)} values, but its metric_names are "
                f"{self.metric_names}"
            )
        for name, value in zip(self.metric_names, values, strict=True):
            self._store(model, f"metrics/{name}", _score_name(name), value)
            logger.info("%s: %s", name, value)


def _score_name(metric_name: str) -> str:
    is_taken = metric_name == "loss" or metric_name in Epoch(0).figures()
    return f"metrics/{metric_name}" if is_taken else metric_name


class LossWatcher(Callback):
    """Acts on each new validation loss, or on a metric that it is to `monitor` instead.

    A metric's values are negated if higher is better, so the lowest is always the best.
    """

    monitor: Any = None

    def __init__(self, *args: Any, monitor: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.monitor = monitor
        if monitor is not None and (
            len(getattr(monitor, "metric_names", ())) != 1
            or getattr(monitor, "higher_is_better", None) is None
        ):
            raise ValueError(
                "monitor is a metric with one value that says whether higher_is_better, such as "
                f"ROCAUC(), not {monitor!r}"
            )

    @property
    def _score(self) -> str:
        return "loss" if self.monitor is None else _score_name(self.monitor.metric_names[0])

    def _as_loss(self, score: float) -> float:
        return -score if self.monitor is not None and self.monitor.higher_is_better else score

    def observe(self, model: Model, loss: float) -> None:
        raise NotImplementedError

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        scores = model.journal.current.scores
        if "loss" not in scores and (
            found := self._get_cached_epoch_loss(callback_data, model, epoch)
        ):
            scores = {"loss": found["cost"]} | scores  # a callback of the user's has written it
        if "loss" in scores:
            self.observe(model, self._as_loss(scores[self._score]))


class EarlyStopCallback(LossWatcher):
    """Calls `state, stop = stop_func(state, validation_loss)`, at first with the state None.

    A resumed run first calls it with the earlier losses, to rebuild the state.
    """

    def __init__(
        self, stop_func: Callable[[Any, float], tuple[Any, bool]], *, monitor: Any = None
    ) -> None:
        super().__init__(monitor=monitor)
        self.stop_func = stop_func
        self.stop_state: Any = None

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        self.stop_state, stop = None, False
        for loss in map(self._as_loss, model.journal.earlier_scores(self._score)):
            self.stop_state, stop = self.stop_func(self.stop_state, loss)
        model.finished |= bool(stop)

    def observe(self, model: Model, loss: float) -> None:
        self.stop_state, stop = self.stop_func(self.stop_state, loss)
        if stop:
            model.finished = True
            logger.info(
                "Stopping early, at a validation %s of %g", self._score, self._as_loss(loss)
            )


class PatienceCallback(EarlyStopCallback):
    """Stops once `patience` evaluations in a row have brought no new lowest validation loss.

    With a metric to `monitor`, such as `ROCAUC()`, it uses that instead.
    """

    def __init__(self, patience: int, *, monitor: Any = None) -> None:
        if patience < 1:
            raise ValueError(f"patience is a number of evaluations, at least 1, not {patience}")
        super().__init__(self._count, monitor=monitor)
        self.patience = patience

    def _count(self, state: tuple[float, int] | None, loss: float) -> tuple[Any, bool]:
        lowest, waited = state or (math.inf, 0)
        lowest, waited = (loss, 0) if loss < lowest else (lowest, waited + 1)
        return (lowest, waited), waited >= self.patience


class BatchNormTuneCallback(Callback):
    """Replaces the batch norms' running statistics by exact means over the samples of `tune_set`.

    With B batches, the variance is then multiplied by B / (B - 1). Frozen layers are left alone.
    """

    def __init__(self, tune_set: Any, epoch_freq: Frequency = 1) -> None:
        super().__init__(epoch_freq)
        self.tune_set = as_iterator(tune_set)

    def on_train_begin(self, callback_data: h5py.File, model: Model, epochs: int) -> None:
        self._forward = CompiledFunction(model, model.be)

    def on_epoch_end(self, callback_data: h5py.File, model: Model, epoch: int) -> None:
        norms = [layer for layer in model.walk() if isinstance(layer, BatchNorm)]
        norms = [norm for norm in norms if not norm.gamma.frozen and norm.rho < 1]
        usual_rows = [norm.mean_rows.get() for norm in norms]
        sums = [np.zeros((3, *norm.gmean.shape)) for norm in norms]  # rows, means, variances
        count = 0
        for x, _ in for_inference(model, self.tune_set).batches() if norms else ():
            for norm in norms:  # from zero, one step leaves (1 - rho) times the batch's statistics
                for statistic in (norm.gmean, norm.gvar, norm.mean_rows):
                    statistic.set(0)
            with autograd.train_mode():
                self._forward.run(x)
            for norm, total in zip(norms, sums, strict=True):
                rows, found = norm.mean_rows.get(), np.stack([norm.gmean.get(), norm.gvar.get()])
                total += [rows, *(rows * found / (1 - norm.rho))]
            count += 1
        for norm, usual, (rows, means, variances) in zip(norms, usual_rows, sums, strict=True):
            norm.mean_rows.set(usual)
            norm.gmean.set(means / np.maximum(rows, 1))
            norm.gvar.set(variances / np.maximum(rows, 1) * count / max(count - 1, 1))
