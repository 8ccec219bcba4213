"""Which network suits some data, and how each one is trained by default."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neonish import ops
from neonish.callbacks import Callback, Callbacks
from neonish.callbacks.evaluation import PatienceCallback
from neonish.callbacks.progress import LiveLineCallback
from neonish.data import LoadedData
from neonish.data.catalog import CATALOG
from neonish.initializers import Constant, Gaussian
from neonish.layers import (
    Activation,
    Forecast,
    GeneralizedCost,
    Layer,
    Linear,
    LookupTable,
    MergeSum,
    Rescale,
)
from neonish.layers.cost import WeightedMeanCost
from neonish.layers.members import flattened
from neonish.models.hub import PretrainedInfo
from neonish.models.model import Model
from neonish.models.workloads import find_workload
from neonish.optimizers import (
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    CosineSchedule,
    GradientDescentMomentum,
    Optimizer,
    RMSProp,
    Schedule,
    WarmupSchedule,
)
from neonish.terminal import in_notebook
from neonish.transforms import CrossEntropyMulti, DiceLoss, MeanSquared

MOMENTUM = 0.9
#: A small data set gets more epochs than its recipe says, until it has had so many steps.
LEAST_STEPS, MOST_EPOCHS = 300, 100
MOST_CHAT_EPOCHS = 10  # a language model soon memorises its answers
#: The most tokens in a default batch. Each takes about 1 MB of a small model's activations.
MOST_TOKENS = {"text": 8192, "chat": 2048}

#: Each optimizer's usual rate, and how to make it from a rate and a weight decay.
OPTIMIZERS: dict[str, tuple[float, Callable[[float, float], Optimizer]]] = {
    "sgd": (0.01, lambda rate, decay: GradientDescentMomentum(rate, MOMENTUM, wdecay=decay)),
    "adam": (0.001, lambda rate, _: Adam(learning_rate=rate)),
    "adamw": (0.001, lambda rate, decay: AdamW(rate, weight_decay=decay, decay_vectors=False)),
    "rmsprop": (0.001, lambda rate, _: RMSProp(learning_rate=rate)),
    "adagrad": (0.01, lambda rate, _: Adagrad(learning_rate=rate)),
    "adadelta": (1.0, lambda rate, _: Adadelta()),
}
#: Each makes a schedule from the number of epochs and of steps in one.
SCHEDULES: dict[str, Callable[[int, int], Schedule | None]] = {
    "constant": lambda epochs, steps: None,
    "decay": lambda epochs, steps: Schedule(1, 0.85),
    "step": lambda epochs, steps: Schedule([math.ceil(epochs * s) for s in (0.5, 0.75)], 0.1),
    "cosine": lambda epochs, steps: CosineSchedule(max(epochs * steps, 1)),
}


@dataclass(frozen=True)
class Recipe:
    """The fields have the names of their flags."""

    optimizer: str = "adam"
    lr: float = 0.001
    schedule: str = "cosine"
    weight_decay: float = 0.0
    warmup: int | None = None  # steps; by default a tenth of them under a cosine, or else none
    epochs: int = 10

    def overridden(self, **given: Any) -> Recipe:
        """With the fields that are not None. Another optimizer brings its own usual rate."""
        given = {name: value for name, value in given.items() if value is not None}
        if (name := given.get("optimizer", self.optimizer)) != self.optimizer:
            given = {"lr": OPTIMIZERS[name][0], "weight_decay": 0.0} | given
        recipe = replace(self, **given)
        if recipe.weight_decay and name not in ("sgd", "adamw"):
            raise ValueError(f"{name} has no weight decay; add --optimizer adamw or sgd")
        return recipe

    def for_steps(self, steps: int, data: LoadedData) -> Recipe:
        """With enough epochs for data that has so many steps in one."""
        most = MOST_CHAT_EPOCHS if data.kind == "chat" else MOST_EPOCHS
        return replace(self, epochs=max(self.epochs, min(-(-LEAST_STEPS // steps), most)))

    def warmup_steps(self, steps: int) -> int:
        usual = self.epochs * steps // 10 if self.schedule == "cosine" else 0
        return usual if self.warmup is None else self.warmup

    def make_optimizer(self, steps: int) -> Optimizer:
        optimizer = OPTIMIZERS[self.optimizer][1](self.lr, self.weight_decay)
        schedule = SCHEDULES[self.schedule](self.epochs, steps)
        if warmup := self.warmup_steps(steps):
            schedule = WarmupSchedule(warmup, schedule)
        optimizer.learning_rate, optimizer.schedule = self.lr, schedule
        return optimizer

    def flags(self, steps: int) -> str:
        """The recipe as command-line flags."""
        warmup = f" --warmup {count}" if (count := self.warmup_steps(steps)) else ""
        return (
            f"--optimizer {self.optimizer} --lr {self.lr:g} --schedule {self.schedule}{warmup} "
            f"--weight-decay {self.weight_decay:g} -e {self.epochs}"
        )


# The quick models use schedules that do not depend on -e, so that epochs can be added later.
RECIPES = {
    "digits-cnn": Recipe("adam", 0.003, "decay", epochs=12),
    "mlp": Recipe("adam", 0.003, "decay"),
    "mnist-cnn": Recipe("sgd", 0.02, "decay", warmup=50, epochs=5),
    "cifar-cnn": Recipe("adam", 0.001, epochs=20),
    "gtsrb": Recipe("adam", 0.003, epochs=30),
    "idsia": Recipe("adam", 0.001, epochs=24),
    "resnet20": Recipe("sgd", 0.1, weight_decay=5e-4, epochs=30),
    "resnet50": Recipe("sgd", 0.01, weight_decay=1e-4, epochs=30),
    "unet": Recipe("adamw", 0.003, weight_decay=0.01, epochs=30),
    "gpt-mini": Recipe("adamw", 0.001, weight_decay=0.1, epochs=3),
    "gru": Recipe("adam", 0.001, "constant", epochs=2),
}
#: Tables are usually small, so a decay per epoch would lower the rate after too few steps.
TABLE_RECIPE = Recipe("adamw", 0.003, weight_decay=0.1, epochs=60)
#: Tables and series overfit at any time, so they stop after so many epochs without a new best.
PATIENCE = 10
_EVALUATED_ROWS = 1024


def is_tabular(data: LoadedData) -> bool:
    return data.kind == "vector" or bool(data.preprocessing.get("series"))


def choose_model(data: LoadedData) -> str:
    """A network that suits the kind and size of the samples."""
    if data.has_masks:
        return "unet"
    if data.kind != "image":
        return "mlp" if is_tabular(data) or data.kind == "volume" else "gru"
    channels, shortest, longest = data.shape[0], min(data.shape[1:]), max(data.shape[1:])
    if shortest < 4:
        return "mlp"
    if longest > 64:
        return "resnet18"
    if shortest < 16:
        return "digits-cnn"
    if data.preprocessing["crop_to_box"] and shortest >= 32:
        return "idsia"
    return "mnist-cnn" if channels == 1 and longest <= 32 else "cifar-cnn"


def recipe_for(name: str | None, data: LoadedData) -> Recipe:
    return TABLE_RECIPE if is_tabular(data) else RECIPES.get(name or "", Recipe())


def has_lora(model: Model) -> bool:
    return any(layer.lora_adapters for layer in model.walk())


def new_layers(model: Model) -> set[str]:
    """The labels of the layers that `pretrained` has made anew for a head."""
    info = PretrainedInfo.of(model)
    return {key.rpartition(".")[0] for key in info.new_weights} if info else set()


def fine_tuning_recipe(model: Model) -> Recipe:
    """For a model from `pretrained`, by what trains in it.

    A transformer of BERT's width, 768, takes BERT's rate of 5e-5, and Adam's best rate falls in
    proportion to the width. Adapters start at zero, and take ten times the rate.
    """
    info, trained = PretrainedInfo.of(model), [p for p in model.parameters() if not p.frozen]
    layers = {str(param.layer).removesuffix("_bias") for param in trained}
    is_head_only = len(layers) == 1 or layers <= new_layers(model)
    if not info or info.kind == "resnet":
        return Recipe("adam", 0.005 if is_head_only else 0.001, epochs=4)
    rate = 5e-5 * min(768 / info.settings.size("hidden_size"), 4)
    rate *= 10 if has_lora(model) else 1
    rate = 0.005 if is_head_only else float(f"{rate:.1g}")
    return Recipe("adamw", rate, weight_decay=0.01, epochs=3)


def fine_tuning_batch_size(data: LoadedData) -> int:
    """32, or 8 chats; fewer if the data is small, or if its longest text needs much memory."""
    size = batch_size_for(8 if data.kind == "chat" else 32, data)
    longest = data.preprocessing["shape"][0]
    while size > 1 and size * longest > MOST_TOKENS.get(data.kind, math.inf):
        size //= 2
    return size


def augmentation_for(name: str, data: LoadedData) -> str | None:
    """The default augmentation. There is one only where it is known to preserve the label.

    In other images, position or orientation may decide the class. An image that is cropped to a box
    has its object in the centre, whatever the class.
    """
    if data.kind != "image" or not data.classes or name in ("mlp", "digits-cnn", "mnist-cnn"):
        return None
    if data.name in ("cifar10", "cifar10-subset"):
        return "pad=4,flip"
    is_centred = data.name in CATALOG or data.preprocessing["crop_to_box"]
    return f"shift={max(min(data.shape[1:]) // 12, 1)}" if is_centred else None


def batch_size_for(size: int, data: LoadedData) -> int:
    """The usual `size`, or less where that would leave an epoch with hardly any steps."""
    while size > 16 and data.train.ndata < 10 * size:
        size //= 2
    return size


def cost_for(data: LoadedData) -> GeneralizedCost:
    if data.has_masks:  # cross-entropy alone would neglect a class with few pixels
        return GeneralizedCost(DiceLoss(cross_entropy=1))
    if data.kind == "chat":
        return WeightedMeanCost(CrossEntropyMulti())
    return GeneralizedCost(CrossEntropyMulti() if data.classes else MeanSquared())


def build_model(name: str, data: LoadedData) -> Model:
    """The named network, with its input and its outputs fitted to the data."""
    workload = find_workload(name)
    kinds: tuple[str, ...] = ("text", "sequence") if workload.vocabulary else ("image",)
    kinds = ("character",) if workload.label_per_step else kinds
    if data.preprocessing.get("tokenizer"):
        raise ValueError(f"{data.name} was read for a pretrained model, so it needs that model")
    if data.kind not in kinds and (name != "mlp" or data.kind == "text"):
        raise ValueError(
            f"{name} is not for {data.kind} samples, which {data.name} has; "
            f"try --model {choose_model(data)}"
        )
    if workload.label_per_pixel != data.has_masks:
        raise ValueError(
            f"{name} gives a label for {'each pixel' if workload.label_per_pixel else 'an image'}, "
            f"which {data.name} does not have; try --model {choose_model(data)}"
        )
    outputs = len(data.classes or ()) or next(data.train.batches())[1][0].size
    layers = list(flattened(workload.layers(outputs)))
    if isinstance(table := layers[0], LookupTable):
        table.vocab_size = data.vocabulary_size or 0
        layers = layers if data.kind == "text" else layers[1:]
    if data.kind == "sequence" and name == "mlp":
        layers.insert(0, Activation(ops.flatten, name="flatten"))
    if is_tabular(data):  # start near zero: small data cannot undo a random output layer
        next(layer for layer in layers[::-1] if isinstance(layer, Linear)).init = Gaussian(0, 0.01)
    if not data.classes:
        del layers[-1]  # the softmax; the model adds a `Rescale`
    if data.preprocessing.get("series"):
        layers = _forecaster(layers, data)
    try:
        return Model(layers, data.train)
    except ValueError as error:
        if data.kind != "image":
            raise
        side = workload.in_shape[-1]
        raise ValueError(f"{error}; {name} is made for --image-size {side}") from error


def _forecaster(layers: list[Layer], data: LoadedData) -> list[Layer]:
    """`layers`, beside a linear autoregression. Untrained, it predicts about the last value."""
    stored, count = data.preprocessing, len(data.preprocessing["labels"])
    mean, std = (np.array(stored[key][:count]) for key in ("mean", "std"))
    squares = sum(
        np.square((t.reshape(len(t), -1, count) - mean) / std - x[:, -1:, :count]).sum((0, 1))
        for x, t in data.train.batches()
    )
    horizon = stored["series"]["horizon"]
    spread = np.sqrt(squares / (data.train.ndata * horizon))
    linear = [Activation(ops.flatten, name="flat"), Linear(horizon * count, Constant(0), name="ar")]
    body = MergeSum([layers, linear], name="sum")
    return [
        Forecast(body, np.where(spread > 0, spread, 1).tolist(), name="forecast"),
        Rescale(np.tile(mean, horizon).tolist(), np.tile(std, horizon).tolist(), name="rescale"),
    ]


def default_model(data: LoadedData) -> Model:
    """The untrained network that `neonish train` picks for this data."""
    return build_model(choose_model(data), data)


def train(
    data: LoadedData,
    model: Model | None = None,
    *,
    cost: GeneralizedCost | None = None,
    batch_size: int | None = None,
    patience: int | None = None,
    class_weight: Any = None,
    audit: bool | float = True,
    callbacks: Sequence[Callback] = (),
    **recipe: Any,
) -> Model:
    """Train with the default recipe, and return the model of the lowest validation loss.

        >>> from neonish.models import train
        >>> model = train(load("customers.csv", label="churned"))

    Args:
        model: by default `default_model(data)`. One from `pretrained` gets a gentler recipe.
        cost: by default cross-entropy, or for real targets the mean squared standardised error.
        batch_size: by default that of `load` or the backend, or else one that suits the data.
        patience: stop after so many epochs without a new low. By default 10 for tables and series.
        class_weight, audit: as for `fit`.
        recipe: `optimizer`, `lr`, `schedule`, `weight_decay`, `warmup` and `epochs`, as the flags.
    """
    name = choose_model(data)
    model, batches = model or build_model(name, data), copy.copy(data.train)
    if PretrainedInfo.of(model):
        usual, usual_size = fine_tuning_recipe(model), fine_tuning_batch_size(data)
    else:
        usual = recipe_for(name, data)
        usual_size = batch_size_for(find_workload(name).batch_size, data)
    batches.batch_size = batch_size or batches._batch_size or model.be.bsz or usual_size
    chosen = usual.for_steps(batches.nbatches, data).overridden(**recipe)
    if held_out := copy.copy(data.validation):
        held_out.batch_size = _EVALUATED_ROWS if is_tabular(data) else batches.batch_size
    hooks = Callbacks(model, progress_bar=False, eval_set=held_out)
    if held_out:
        hooks.add_callback(_KeepBest(patience or (PATIENCE if is_tabular(data) else sys.maxsize)))
    if in_notebook() and not any(isinstance(given, LiveLineCallback) for given in callbacks):
        hooks.add_callback(LiveLineCallback())
    for callback in callbacks:
        hooks.add_callback(callback)
    optimizer = chosen.make_optimizer(batches.nbatches)
    cost = cost or model.cost or cost_for(data)
    model.fit(
        batches, cost, optimizer, chosen.epochs, hooks, audit=audit, class_weight=class_weight
    )
    return model


class _KeepBest(PatienceCallback):
    """Ends training with the weights of the lowest validation loss, which it keeps in memory."""

    def __init__(self, patience: int) -> None:
        super().__init__(patience)
        self.lowest, self.weights = math.inf, dict[str, np.ndarray]()

    def observe(self, model: Model, loss: float) -> None:
        super().observe(model, loss)
        if loss < self.lowest:
            self.lowest, self.weights = loss, model.state_dict()

    def on_train_end(self, callback_data: Any, model: Model) -> None:
        if self.weights:
            model.load_state_dict(self.weights)
