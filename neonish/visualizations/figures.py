"""The charts of `neonish plot`. Each function returns a matplotlib figure, and needs no display."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neonish.extras import require_extra
from neonish.files.atomic import replacing
from neonish.training.history import running_mean
from neonish.visualizations.data import Curve

__all__ = ["confusion_figure", "curves_figure", "save_figure", "timing_figure"]

FORMATS = ("png", "svg", "pdf")
_MOST_POINTS = 2000
_WIDEST_LINEAR_RANGE = 100  # beyond this ratio, most of a curve would lie flat on the axis
MOST_LABELLED_CLASSES = 60
_MOST_TIMED_ROWS = 40
_DASHES = ("-", "--", "-.", ":")  # so that runs which coincide, as backends should, all show
_PHASE_COLOURS = {"fprop": "C0", "bprop": "C1", "update": "C2"}
_TITLES = {"train": "Training cost", "loss": "Validation loss", "Top1Misclass": "Validation error"}


def _figure(width: float, height: float) -> Any:
    module = require_extra("matplotlib.figure", "plot", "plotting")
    return module.Figure((width, height), dpi=120, layout="constrained")


def _literal(text: str) -> str:
    """Shorten and escape a label, since matplotlib reads text between dollar signs as math."""
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return (text if len(text) <= 48 else f"{text[:22]}...{text[-23:]}").replace("$", r"\$")


def curves_figure(
    runs: Mapping[str, Sequence[Curve]], x_label: str = "Epochs", log: bool = False
) -> Any:
    """A panel for each cost and metric, with a line for each run. `log` forces that scale."""
    found = dict.fromkeys(curve.name for run in runs.values() for curve in run if len(curve.y))
    if not found:
        raise ValueError(f"there is nothing to draw: {', '.join(runs)} recorded no training")
    names = sorted(found, key=lambda name: (name != "train", name != "loss"))
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure = _figure(max(4.4 * columns, 6.4), 3.6 * rows + 0.4)
    lines, first = {}, None
    for place, name in enumerate(names, start=1):
        panel = figure.add_subplot(rows, columns, place, sharex=first)
        first = first or panel
        for number, (label, run) in enumerate(runs.items()):
            for _, x, y in (curve for curve in run if curve.name == name and len(curve.y)):
                stride = -(-len(y) // _MOST_POINTS)
                (lines[label],) = panel.plot(
                    x[::stride],
                    running_mean(y, stride)[::stride] if stride > 1 else y,
                    color=f"C{number}",
                    linestyle=_DASHES[number % len(_DASHES)],
                    linewidth=1.4,
                    marker="o" if len(y) <= 40 else "",
                    markersize=3,
                )
        panel.set(title=_literal(_TITLES.get(name, name)), xlabel=x_label)
        if name.endswith(("Misclass", "Accuracy")):
            panel.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        elif log or 0 < _WIDEST_LINEAR_RANGE * panel.dataLim.y0 < panel.dataLim.y1:
            panel.set_yscale("log")
        if panel.get_yscale() == "linear" and panel.dataLim.y0 >= 0:
            panel.set_ylim(bottom=0)
        panel.locator_params(axis="x", integer=True, steps=[1, 2, 5, 10])
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    labels = [_literal(label) for label in lines]
    figure.legend(lines.values(), labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def confusion_figure(
    confusion: np.ndarray, classes: Sequence[str], title: str = "", support: Any = None
) -> Any:
    """Counts for each true and predicted class, shaded by their share of the true class.

    If these are only some of the classes, `support` says how many samples each has in all.
    """
    support = confusion.sum(1) if support is None else np.asarray(support)
    count = len(classes)
    side = float(np.clip(2.5 + 0.3 * count, 4.5, 12))
    figure = _figure(side + 1, side)
    panel = figure.add_subplot()
    shares = confusion / np.maximum(support[:, None], 1)
    image = panel.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    bar = figure.colorbar(image, shrink=0.7, label="Share of the true class")
    bar.ax.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    if count <= MOST_LABELLED_CLASSES:
        names, size = [_literal(name) for name in classes], 9 if count <= 20 else 7
        turned = {"rotation": 90} if max(map(len, names)) > 2 else {}
        panel.set_xticks(range(count), names, fontsize=size, **turned)
        panel.set_yticks(range(count), names, fontsize=size)
        for true, predicted in np.argwhere(confusion):
            ink = "black" if true == predicted else "darkred"
            panel.text(
                *(predicted, true, confusion[true, predicted]),
                color="white" if shares[true, predicted] > 0.55 else ink,
                fontsize=size - 1,
                ha="center",
                va="center",
            )
    score = f"{confusion.trace() / max(support.sum(), 1):.2%} of {support.sum():,} right"
    heading = f"{_literal(title)}: {score}" if title else score
    panel.set(title=heading, xlabel="Predicted class", ylabel="True class")
    return figure


def timing_figure(profiles: Mapping[str, Sequence[Mapping[str, Any]]]) -> Any:
    """A panel for each profile, whose rows have a "layer", a "phase" and "ms"."""
    times = [_by_layer(profile) for profile in profiles.values()]
    layers = list(dict.fromkeys(layer for by_layer in times for layer in by_layer))
    if len(layers) > _MOST_TIMED_ROWS:
        slowest = sorted(layers, key=lambda name: -sum(sum(t[name].values()) for t in times))
        others = slowest[_MOST_TIMED_ROWS - 1 :]
        layers = [name for name in layers if name not in others] + [f"({len(others)} others)"]
        for by_layer in times:
            for phase in _PHASE_COLOURS:
                by_layer[layers[-1]][phase] = sum(by_layer[name][phase] for name in others)
    figure = _figure(2.4 + 4.2 * len(profiles), 1.7 + 0.27 * len(layers))
    panels = figure.subplots(1, len(profiles), sharey=True, squeeze=False)[0]
    for panel, title, by_layer in zip(panels, profiles, times, strict=True):
        ends = np.zeros(len(layers))
        for phase, colour in _PHASE_COLOURS.items():
            widths = np.array([by_layer[layer][phase] for layer in layers])
            bars = panel.barh(range(len(layers)), widths, left=ends, color=colour, label=phase)
            ends = ends + widths
        panel.bar_label(bars, [f"{ms:.3g}" if ms else "" for ms in ends], padding=3, fontsize=8)
        panel.set(title=f"{_literal(title)}: {ends.sum():.4g} ms", xlabel="ms in a step")
        panel.set_xlim(0, 1.15 * ends.max() or 1)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(layers)), [_literal(layer) for layer in layers])
    panels[0].set_ylim(len(layers) - 0.4, -0.6)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _by_layer(profile: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, float]]:
    """Sum by layer. A fused kernel counts for its first layer, so backends can be compared."""
    times: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    forward_first = sorted(profile, key=lambda row: row["phase"] != "fprop")
    order = [name for row in forward_first for name in row["layer"].split("+")]
    for row in profile:
        layer = min(row["layer"].split("+"), key=order.index)
        times[layer or "(shared)"][row["phase"]] += float(row["ms"])
    return times


def file_format(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower().lstrip(".")
    if suffix not in FORMATS:
        raise ValueError(f"a chart's name ends in .png, .svg or .pdf, and {path} does not")
    return suffix


def save_figure(figure: Any, path: str | os.PathLike[str]) -> None:
    """Write PNG, SVG or PDF, by the path's suffix."""
    kind = file_format(path)
    with replacing(path) as temporary:
        figure.savefig(temporary, format=kind)
