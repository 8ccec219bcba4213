"""The default recipe on real tables beside scikit-learn, and on a series beside its last value.

    python -m benchmarks.tables [--seeds 5] [--backend mkl]

Each seed holds out a quarter of the rows. Every method gets the rest, of which neonish keeps a
fifth for early stopping. Times are of preparing, fitting and predicting, after one untimed run.
The data comes with scikit-learn and statsmodels.
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import datasets, ensemble, neural_network
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels import datasets as statsmodels

from neonish.backends import gen_backend
from neonish.data import load
from neonish.models import train

WINDOW, HORIZON = 52, 4


def tables() -> dict[str, tuple[Any, str, bool]]:
    """For each name the frame, its label, and whether that is a real value."""
    fair = statsmodels.fair.load_pandas().data
    return {
        "breast cancer": (datasets.load_breast_cancer(as_frame=True).frame, "target", False),
        "digits": (datasets.load_digits(as_frame=True).frame, "target", False),
        "fair": (fair.assign(affairs=(fair.affairs > 0).astype(int)), "affairs", False),
        "diabetes": (datasets.load_diabetes(as_frame=True, scaled=False).frame, "target", True),
        "randhie": (statsmodels.randhie.load_pandas().data, "mdvis", True),
    }


def ours(backend: str, known: Any, new: Any, label: str, is_real: bool, seed: int) -> Any:
    with gen_backend(backend, rng_seed=seed):
        found = train(load(known, label=label, regression=is_real)).predict(new)
    return found.values[:, 0] if is_real else found.labels.astype(int)


def boosting(known: Any, new: Any, label: str, is_real: bool, seed: int) -> Any:
    kind = ensemble.HistGradientBoostingRegressor
    model = (kind if is_real else ensemble.HistGradientBoostingClassifier)(random_state=seed)
    return model.fit(known.drop(columns=label), known[label]).predict(new)


def mlp(known: Any, new: Any, label: str, is_real: bool, seed: int) -> Any:
    """With its defaults, and with standardised features and targets."""
    model = neural_network.MLPClassifier(random_state=seed)
    if is_real:
        regressor = neural_network.MLPRegressor(random_state=seed)
        model = TransformedTargetRegressor(regressor, transformer=StandardScaler())
    pipeline = make_pipeline(StandardScaler(), model)
    return pipeline.fit(known.drop(columns=label), known[label]).predict(new)


def measure(method: Callable[..., Any], frame: Any, label: str, is_real: bool, seeds: int) -> str:
    scores, seconds = [], []
    for seed in (0, *range(seeds)):
        known, new = train_test_split(frame, test_size=0.25, random_state=seed)
        started = time.perf_counter()
        found = method(known, new.drop(columns=label), label, is_real, seed)
        seconds.append(time.perf_counter() - started)
        scores.append((r2_score if is_real else accuracy_score)(new[label], found))
    return f"{np.mean(scores[1:]):.3f} ± {np.std(scores[1:]):.3f}, {np.median(seconds[1:]):.2f} s"


def forecast_errors(backend: str, seed: int) -> tuple[float, float]:
    """Root mean squared errors of the last step, in the last fifth, which training never sees."""
    frame = statsmodels.co2.load_pandas().data
    cut = len(frame) * 4 // 5
    with gen_backend(backend, rng_seed=seed):
        model = train(load(frame[:cut], time="week", label="co2", window=WINDOW, horizon=HORIZON))
    ends = np.arange(cut, len(frame) - HORIZON + 1)
    found = [model.predict(frame[end - WINDOW : end]).values[0, -1] for end in ends]
    values = frame.co2.to_numpy()
    errors = np.array([found, values[ends - 1]]) - values[ends + HORIZON - 1]
    return tuple(np.sqrt(np.mean(errors**2, axis=1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--backend", default="mkl")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| table | rows | score | neonish | HistGradientBoosting | MLP |\n" + "|---" * 6 + "|")
    for name, (frame, label, is_real) in tables().items():
        methods = partial(ours, args.backend), boosting, mlp
        cells = [measure(method, frame, label, is_real, args.seeds) for method in methods]
        score = "R²" if is_real else "accuracy"
        print(f"| {name} | {len(frame):,} | {score} | {' | '.join(cells)} |", flush=True)
    errors, naive = np.array([forecast_errors(args.backend, s) for s in range(args.seeds)]).T
    print(
        f"\nWeekly CO2, {HORIZON} weeks ahead: a root mean squared error of {errors.mean():.3f} "
        f"ppm (at worst {errors.max():.3f}); repeating the last value gives {naive[0]:.3f}"
    )


if __name__ == "__main__":
    main()
