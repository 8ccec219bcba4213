"""Score a trained model on labelled data, which is prepared as its training data was.

    neonish eval run.h5 --data new/
    neonish eval run.h5 --data last_month.csv --json
    neonish eval run.h5                          on the run's own held-out data

Data with a test or validation part is scored on that. Of data that the model was trained on, only
what was held out is scored, unless --validation 0 is given.
"""

from __future__ import annotations

import argparse
import copy
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from neonish.cli import data_options, options
from neonish.cli.remembered import data_options_of, inherit_data, is_trained_on
from neonish.cli.results import evaluate
from neonish.cli.session import load_data, require_known_split
from neonish.data import LoadedData
from neonish.data.matching import for_inference
from neonish.layers import Activation
from neonish.models import Model
from neonish.models.prediction import Predictor, probabilities
from neonish.transforms import ROCAUC, AveragePrecision, DatasetMetric, Logistic, Softmax

MOST_RANKED_CLASSES = 1000  # ROC and PR curves keep every class's output for every sample
#: Options of a run that describe its own files, and not what the model takes.
_RUN_ONLY_OPTIONS = ("validation", "split_seed", "group", "sample_weight", "augment")
_TITLES = {"log_loss": "Log loss", "roc_auc": "ROC AUC", "average_precision": "Average precision"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=options.path, help="a checkpoint, or neon's .prm")
    add("--data", type=options.path, metavar="NAME_OR_PATH", help="default: the run's own")
    add("-w", "--data_dir", "--data-dir", type=options.path, metavar="FOLDER", help="of named sets")
    add("--label", action="append", metavar="COLUMN", help="if it is not named as in training")
    add("--masks", type=options.path, metavar="FOLDER", help="with a mask for each image of --data")
    add("--validation", type=int, choices=[0], help="also score samples that were trained on")
    data_options.add_weight_option(add)
    data_options.add_table_options(add)
    data_options.add_boxes_option(add)
    add("--per-class", action="store_true", help="print each class's precision and recall")
    options.add_json_option(parser)
    parser.set_defaults(data_workers=None)
    options.add_backend_options(parser)


def run(args: argparse.Namespace) -> int:
    options.start_backend(args)
    model = Model(args.checkpoint, weights_only=True)
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        data = data_to_score(args, model, args.checkpoint)
        if args.per_class and not data.classes:
            raise ValueError(f"--per-class is for classes, and {args.checkpoint} gives values")
        results = evaluate(model, data, args.per_class)
        if data.classes and not data.has_masks and len(data.classes) <= MOST_RANKED_CLASSES:
            results |= _probability_scores(model, data, results["classes"])
    if args.json:
        options.print_json({"checkpoint": args.checkpoint, "data": data.name} | results)
    return 0


def data_to_score(args: argparse.Namespace, model: Model, file: str) -> LoadedData:
    """The data of --data, or else the run's own. Its `held_out` part was not trained on."""
    run, given = model.metadata.get("run", {}), args.data
    inherit_data(args, run, file)
    if not args.data:
        raise ValueError(f"{file} does not say what data it was trained on: give --data")
    known = (
        model.metadata
        if model.metadata.get("preprocessing")
        else _implied_metadata(model, file, args.data)
    )
    asked, stored = data_options.given_options(args), data_options_of(run, file, given)
    if "validation" in asked or (given and not is_trained_on(given, run, file)):
        stored = {name: value for name, value in stored.items() if name not in _RUN_ONLY_OPTIONS}
        data = load_data(args, stored | {"validation": 0} | asked, known)
        if known is not model.metadata:
            for_inference(model, next(data.train.batches())[0])  # checks the range of the pixels
        split = known.get("split") or {}
        if data.held_out:
            return data
        if "validation" in asked or not data._seen_before or split["repeats_by_chance"]:
            everything = copy.copy(data.train)
            everything.name = "given" if "validation" in asked else "new"
            return replace(data, test=everything)
        print(f"{data.name} has samples of the training run, so it is split as that was.")
        stored |= {"validation": split["share"], "group": split["group"]}
    data = load_data(args, stored | asked, known)
    require_known_split(model, data, file)
    return data


def _implied_metadata(model: Model, file: str, data: str) -> dict[str, Any]:
    """For a published model, or one trained on bare arrays: how `predict` would read the data."""
    prep = Predictor(model, f"the model in {file}").preprocessing_for(Path(data))
    last = [layer for layer in model.walk() if not layer.sublayers()][-1]
    transform, count = last.transform if isinstance(last, Activation) else None, model.out_shape[-1]
    has_classes = isinstance(transform, Softmax if count > 1 else Logistic)
    numbers = list(map(str, range(max(count, 2)))) if has_classes else None
    return {"preprocessing": prep.to_json(), "classes": model.metadata.get("classes") or numbers}


def _probability_scores(model: Model, loaded: LoadedData, classes: list[Any]) -> dict[str, float]:
    """Print and return log loss, and ROC AUC and average precision if two classes have samples."""
    has_two = sum(row["samples"] > 0 for row in classes) > 1
    curves = [ROCAUC(), AveragePrecision()] if has_two else []
    names = list(_TITLES)[: 1 + len(curves)]

    def scores(outputs: np.ndarray, t: np.ndarray, sample_weight: Any = None) -> list[float]:
        y, labels = probabilities(model, outputs), t.reshape(-1).astype(int)
        own = np.maximum(y[np.arange(len(y)), labels], np.finfo(y.dtype).tiny)
        log_loss = np.average(-np.log(own, dtype=float), weights=sample_weight)
        return [log_loss, *(curve(y, labels, sample_weight)[0] for curve in curves)]

    values = model.eval(loaded.held_out or loaded.train, DatasetMetric(scores, names)).tolist()
    for name, value in zip(names, values, strict=True):
        print(f"{_TITLES[name]} {value:.4f}")
    return dict(zip(names, values, strict=True))
