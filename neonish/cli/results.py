"""What `neonish train` reports of the trained model."""

from __future__ import annotations

from typing import Any

import numpy as np

from neonish.data import LoadedData
from neonish.data.matching import for_inference
from neonish.data.weights import served_weights
from neonish.models import Model
from neonish.models.recipes import cost_for
from neonish.terminal import printable
from neonish.transforms import Accuracy, MeanIoU, RSquared

TOP_K = (1, 3, 5)
MOST_LISTED = 32  # more unnamed targets than this, such as pixels, are reported together


def evaluate(model: Model, loaded: LoadedData, per_class: bool) -> dict[str, Any]:
    """Print and return the errors on the held-out part, or else on the training part."""
    data = loaded.held_out or loaded.train
    part = "training" if data is loaded.train else data.name
    results: dict[str, Any] = {"part": part, "samples": data.ndata}
    if loaded.kind == "chat":
        loss = float(model.eval(data, cost_for(loaded)))
        print(f"On the answers of the {data.ndata:,} {part} chats the loss is {loss:.4f} a token.")
        print(f"Perplexity {np.exp(loss):.5g}")
        return results | {"loss": loss, "perplexity": np.exp(loss)}
    if not loaded.classes:
        print(f"On the {data.ndata:,} {part} samples:")
        return results | _errors(model, data)
    if loaded.has_masks:
        print(f"On the {data.ndata:,} {part} images, at {data.shape[1]}x{data.shape[2]} pixels:")
        return results | _iou_and_dice(model, data, loaded.classes, per_class)
    report = model.classification_report(data)
    if per_class:
        print(f"\n{report}\n")
    print(f"On the {data.ndata:,} {part} samples the accuracy is {1 - report.error():.2%}.")
    for k in (k for k in TOP_K if k < len(report.classes)):
        print(f"Top-{k} error {report.error(k):.2%}")
    results |= {"accuracy": 1 - report.error()} | {f"top{k}_error": report.error(k) for k in TOP_K}
    if served_weights(data) is not None:
        results["weighted_accuracy"] = float(model.eval(data, Accuracy()))
        print(f"Weighted accuracy {results['weighted_accuracy']:.2%}")
    return results | {"classes": report.rows()}


def _iou_and_dice(model: Model, data: Any, classes: list[str], per_class: bool) -> dict[str, Any]:
    """Print and return the IoU and the Dice score, which follows from it class by class."""
    mean, *each = model.eval(data, MeanIoU(classes)).tolist()
    pairs = zip(classes, each, strict=True)
    rows = [{"class": name, "iou": iou, "dice": 2 * iou / (1 + iou)} for name, iou in pairs]
    for row in rows if per_class else ():
        print(f"Class {printable(row['class'])}: IoU {row['iou']:.4f}, Dice {row['dice']:.4f}")
    dice = np.nanmean([row["dice"] for row in rows])
    print(f"Mean IoU {mean:.4f}\nMean Dice {dice:.4f}")
    return {"mean_iou": mean, "mean_dice": dice, "classes": rows}


def _errors(model: Model, data: Any) -> dict[str, Any]:
    """Print and return each target's errors in its own units. A forecast's are over its horizon."""
    stored = model.metadata.get("preprocessing") or {}
    data = for_inference(model, data)
    targets = np.concatenate([t for _, t in data.batches()]).astype(np.float64)
    count = targets[0].size if targets[0].size <= MOST_LISTED else 1
    names = stored.get("labels") or [f"target {number + 1}" for number in range(count)]
    y, t = (array.reshape(-1, len(names)) for array in (model.get_outputs(data), targets))
    weights = served_weights(data)
    mse, mae = (np.average(errors, 0, weights) for errors in ((y - t) ** 2, abs(y - t)))
    r2 = [RSquared()(y[:, i], t[:, i], weights)[0] for i in range(len(names))]
    rows = [
        {"name": name, "rmse": np.sqrt(mse[i]), "mae": mae[i], "r2": r2[i]}
        for i, name in enumerate(names)
    ]
    if stored.get("series"):
        last = np.concatenate([x[:, -1:, : len(names)] for x, _ in data.batches()])
        last = last * stored["std"][: len(names)] + stored["mean"][: len(names)]
        naive = np.sqrt(np.mean((targets.reshape(len(last), -1, len(names)) - last) ** 2, (0, 1)))
        rows = [row | {"naive_rmse": error} for row, error in zip(rows, naive, strict=True)]
    for row in rows:
        of = f" of {printable(row['name'])}" * (len(rows) > 1) + ", weighted," * (
            weights is not None
        )
        print(f"Root mean squared error{of} {row['rmse']:.5g}")
        if "naive_rmse" in row:
            print(f"Repeating the last value gives {row['naive_rmse']:.5g}")
        print(f"Mean absolute error{of} {row['mae']:.5g}")
        print(f"R squared{of} {row['r2']:.4f}")
    # Errors in different units have no mean. R squared has no unit.
    overall = {key: rows[0][key] if len(rows) == 1 else None for key in ("rmse", "mae")}
    return overall | {"r2": np.mean(r2), "targets": rows}
