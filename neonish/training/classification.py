"""Per-class precision, recall and confusion of a classifier."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neonish.core.dtypes import is_integer
from neonish.display import Displayed, Table


@dataclass(frozen=True, repr=False)
class ClassificationReport(Displayed):
    """Print it for a table. A ratio with nothing to count is NaN."""

    classes: list[str]
    cells: np.ndarray  # the confusion matrix in sparse form: rows of (true, predicted, count)
    ranks: np.ndarray  # how often the true class came first, second, and so on

    @classmethod
    def of(
        cls, batches: Iterable[tuple[np.ndarray, np.ndarray]], classes: Sequence[str] | None = None
    ) -> ClassificationReport:
        """From batches of outputs and targets, which are labels or one-hot rows."""
        truths, predictions, ranks = [], [], []
        for outputs, targets in batches:
            if outputs.shape[-1] == 1:  # the probability of class 1, of two
                outputs = np.concatenate([1 - outputs, outputs], axis=-1)
                targets = targets if is_integer(targets.dtype) else (targets > 0.5).astype(int)
            count = outputs.shape[-1]
            rows = outputs.reshape(-1, count)
            truth = _labels(targets, *rows.shape)
            own = rows[np.arange(len(rows)), truth][:, None]
            # As with argmax, the first of equal outputs wins. In a row with a NaN the true class
            # ranks last.
            ahead = np.where(np.arange(count) < truth[:, None], rows >= own, rows > own)
            ahead |= np.isnan(rows).any(1, keepdims=True)
            truths.append(truth)
            predictions.append(rows.argmax(1))
            ranks.append(np.minimum(ahead.sum(1), count - 1))
        names = [str(name) for name in (range(count) if classes is None else classes)]
        if len(names) != count:
            raise ValueError(
                f"there are {len(names)} class names, but the model has {count} outputs"
            )
        flat = np.concatenate(truths) * count + np.concatenate(predictions)
        places, counts = np.unique(flat, return_counts=True)
        cells = np.stack([*divmod(places, count), counts], axis=1)
        return cls(names, cells, np.bincount(np.concatenate(ranks), minlength=count))

    @property
    def confusion(self) -> np.ndarray:
        """Counts, with a row for each true class and a column for each predicted one."""
        return self.confusion_among(np.arange(len(self.classes)))

    def confusion_among(self, chosen: Sequence[int] | np.ndarray) -> np.ndarray:
        """The rows and columns of `confusion` for some classes, without making all of it."""
        place = np.full(len(self.classes), -1)
        place[np.asarray(chosen)] = np.arange(len(chosen))
        true, predicted, counts = self.cells[(place[self.cells[:, :2]] >= 0).all(1)].T
        matrix = np.zeros((len(chosen), len(chosen)), np.int64)
        matrix[place[true], place[predicted]] = counts
        return matrix

    def error(self, k: int = 1) -> float:
        """The share of samples whose class is not among the k largest outputs."""
        return float(self.ranks[k:].sum() / self.ranks.sum())

    @property
    def support(self) -> np.ndarray:
        """How many samples each class has."""
        return self._totals(self.cells[:, 0])

    @property
    def precision(self) -> np.ndarray:
        return _ratio(self._hits, self._totals(self.cells[:, 1]))

    @property
    def recall(self) -> np.ndarray:
        return _ratio(self._hits, self.support)

    @property
    def f1(self) -> np.ndarray:
        return _ratio(2 * self._hits, self._totals(self.cells[:, 1]) + self.support)

    @property
    def _hits(self) -> np.ndarray:
        return self._totals(self.cells[:, 0], self.cells[:, 0] == self.cells[:, 1])

    def _totals(self, classes: np.ndarray, counted: np.ndarray | bool = True) -> np.ndarray:
        """The cells' counts, summed by the class that each is given."""
        return np.bincount(classes, self.cells[:, 2] * counted, len(self.classes)).astype(np.int64)

    def rows(self) -> list[dict[str, Any]]:
        """The figures of each class, and the class that it is most often mistaken for."""
        wrong = self.cells[self.cells[:, 0] != self.cells[:, 1]]
        rarest_first = wrong[np.lexsort((-wrong[:, 1], wrong[:, 2]))].tolist()
        mistaken_for = {true: self.classes[predicted] for true, predicted, _ in rarest_first}
        figures = zip(self.classes, self.support, self.precision, self.recall, self.f1, strict=True)
        return [
            {
                "class": name,
                "samples": int(samples),
                "precision": float(precision),
                "recall": float(recall),
                "f1": float(f1),
                "mistaken_for": mistaken_for.get(number),
            }
            for number, (name, samples, precision, recall, f1) in enumerate(figures)
        ]

    def __str__(self) -> str:
        return str(self._table())

    def _display_parts(self) -> list[Table | str]:
        return [self._table(), f"Accuracy {1 - self.error():.2%} on {self.ranks.sum():,} samples"]

    def _table(self) -> Table:
        def cells(row: dict[str, Any]) -> list[str]:
            shares = (row[key] for key in ("precision", "recall", "f1"))
            shown = (("-" if np.isnan(share) else f"{share:.1%}").rjust(7) for share in shares)
            return [row["class"], str(row["samples"]), *shown, row["mistaken_for"] or ""]

        titles = "Class", "Samples", "Precision", "Recall", "F1", "Mistaken for"
        return Table(titles, list(map(cells, self.rows())), "<>>>><")


def _labels(targets: np.ndarray, rows: int, count: int) -> np.ndarray:
    if targets.size == rows * count:
        return targets.reshape(rows, count).argmax(1)
    labels = targets.ravel()
    if labels.size != rows or (labels % 1 != 0).any():
        raise ValueError(
            f"targets of {targets.dtype} {targets.shape} are neither labels nor one-hot rows for "
            f"{rows} outputs of {count} classes"
        )
    if wrong := labels[(labels < 0) | (labels >= count)].tolist():
        raise ValueError(f"the label {wrong[0]} is out of range for a model with {count} outputs")
    return labels.astype(np.int64)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(len(part), np.nan), where=whole > 0)
