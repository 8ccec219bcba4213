"""neon's module paths and names: where each lives here, or what to use in its place."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: The paths that neon's scripts import from, and the module that has their names.
MODULES = {
    "neonish.backends.backend": "neonish.backends.neon_functions",
    "neonish.callbacks.callbacks": "neonish.callbacks",
    "neonish.callbacks.plotting_callbacks": "neonish.callbacks",
    "neonish.data.aeon_shim": "neonish.data",
    "neonish.data.dataiterator": "neonish.data",
    "neonish.data.dataloader_transformers": "neonish.data",
    "neonish.data.imagecaption": "neonish.data",
    "neonish.data.questionanswer": "neonish.data",
    "neonish.data.ticker": "neonish.data",
    "neonish.layers.container": "neonish.layers",
    "neonish.layers.layer": "neonish.layers",
    "neonish.optimizers.optimizer": "neonish.optimizers",
    "neonish.transforms.transform": "neonish.transforms",
}

_CUSTOM_LAYER = "a Layer with build(in_shape) and forward(x)"
_CUSTOM_COST = "a function (y, t) of ops, given to GeneralizedCost"
_OWN_DATA = "ArrayIterator, or any iterable of (x, t) batches"
_OWN_LOOP = "a loop of autograd.record(), backward() and Trainer.step()"

#: For each part of neon that is not supported: its names, and the alternative.
_UNSUPPORTED = {
    "layers": {
        "BinaryAffine BinaryLinear": f"Affine, or {_CUSTOM_LAYER}",
        "ShiftBatchNorm BatchNormAutodiff": "BatchNorm",
        "BiBNRNN": "BatchNorm followed by BiRNN",
        "ParameterLayer RoiPooling ColorNoise": _CUSTOM_LAYER,
        "LayerContainer Broadcast": "a Layer that keeps its sublayers in a list",
        "Encoder Decoder SkipThought": "Seq2Seq",
        "GenerativeAdversarial GeneralizedGANCost": f"two models, and {_OWN_LOOP}",
    },
    "transforms": {
        "Sign": "a function of ops such as x + ops.detach(ops.sign(x) - x)",
        "SmoothL1Loss SquareHingeLoss GANCost": _CUSTOM_COST,
        "BLEUScore ObjectDetection MultiMetric": "your own scoring of Model.get_outputs",
    },
    "optimizers": {"ShiftAdaMax": "Adam", "ShiftSchedule": "PowerSchedule(interval, 0.5)"},
    "models": {"GAN": f"two models, and {_OWN_LOOP}"},
    "callbacks": {
        "DeconvCallback": "Model.get_outputs(data, layer=name)",
        "MultiLabelStatsCallback": "MetricCallback",
        "WatchTickerCallback GANCostCallback GANPlotCallback": "a subclass of Callback",
    },
    "data": {
        "AeonDataLoader DataLoader ImageLoader": "neonish.data.load on a folder of images",
        "OneHot TypeCast BGRMeanSubtract ValueNormalize Retuple PixelWiseOneHot": _OWN_DATA,
        "DataLoaderTransformer BABI QA Flickr8k Flickr30k Coco ImageCaption": _OWN_DATA,
        "SICK HutterPrize TextNMT Ticker CopyTask RepeatCopyTask": _OWN_DATA,
        "PrioritySortTask DUMMY": _OWN_DATA,
    },
    "backends": {
        "Autodiff": "neonish.autograd",
        "OpTreeNode": "tensors, whose operators compute at once",
        "NervanaCPU NervanaMKL NervanaGPU": "gen_backend('cpu'), 'mkl' or 'gpu'",
    },
}


def _message(name: str, alternative: str) -> str:
    return f"neon's {name} is not supported in neonish; use {alternative} instead"


def unsupported(name: str, package: str | None = None) -> str | None:
    """If `name` is one of neon's that is not supported, a message that names the alternative."""
    for part, alternatives in _UNSUPPORTED.items():
        for names, alternative in alternatives.items():
            if package in (None, part) and name in names.split():
                return _message(name, alternative)
    return None


class UnsupportedAttribute:
    """A class attribute in place of one of neon's, which names the alternative when it is read."""

    def __init__(self, alternative: str) -> None:
        self.alternative = alternative

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = f"{owner.__name__}.{name}"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        raise AttributeError(_message(self.name, self.alternative))


def neon_names(module: str, home: str | None = None) -> Callable[[str], Any]:
    """A `__getattr__` for one of neon's module paths, whose classes lay in other files there.

    It finds the public names of `home`, by default the module's package, and explains the names
    that are not supported. That error is an ImportError, since `from ... import` would replace
    the message of an AttributeError.
    """
    package = module.split(".")[1]
    home = home or f"neonish.{package}"

    def find(name: str) -> Any:
        if home != module and not name.startswith("_"):
            source = importlib.import_module(home)
            if name in vars(source) or name in getattr(source, "__all__", ()):
                return getattr(source, name)
        if message := unsupported(name, package):
            raise ImportError(message, name=module)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _AliasImporter:
    """Imports the paths of `MODULES` for which there is no file."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = MODULES[module.__name__]
        vars(module).update(
            __doc__=f"neon's name for a part of `{home}`.",
            __all__=importlib.import_module(home).__all__,
            __getattr__=neon_names(module.__name__, home),
        )


sys.meta_path.append(_AliasImporter())
