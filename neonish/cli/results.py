"""What `neonish train` reports of the trained model."""

from __future__ import annotations

from typing import Any

import numpy as np

from neonish.data import LoadedData
from neonish.models import Model

TOP_K = (1, 3, 5)


def evaluate(model: Model, loaded: LoadedData, per_class: bool) -> dict[str, Any]:
    """Print and return the errors on the held-out part, or else on the training part."""
    data = loaded.held_out or loaded.train
    part = "training" if data is loaded.train else data.name
    results: dict[str, Any] = {"part": part, "samples": data.ndata}
    if not loaded.classes:
        targets = np.concatenate([t for _, t in data.batches()]).astype(np.float64)
        errors = model.get_outputs(data).ravel() - targets.ravel()
        results |= {"rmse": np.sqrt(np.mean(errors**2)), "mae": np.mean(np.abs(errors))}
        print(f"On the {data.ndata:,} {part} samples:")
        print(f"Root mean squared error {results['rmse']:.5g}")
        print(f"Mean absolute error {results['mae']:.5g}")
        return results
    report = model.classification_report(data)
    if per_class:
        print(f"\n{report}\n")
    print(f"On the {data.ndata:,} {part} samples the accuracy is {1 - report.error():.2%}.")
    for k in TOP_K:
        print(f"Top-{k} error {report.error(k):.2%}")
    results |= {"accuracy": 1 - report.error()} | {f"top{k}_error": report.error(k) for k in TOP_K}
    return results | {"classes": report.rows()}
