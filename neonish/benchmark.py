"""Time a model's steps, as a whole and layer by layer, and leave the model as it was."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from neonish import autograd
from neonish.checking.audit import run_audited
from neonish.checking.environment import Environment
from neonish.compiler.function import CompiledFunction, Program
from neonish.compiler.profile import Cost, Part, time_parts, time_phases
from neonish.core.context import Stream
from neonish.core.optimizer_state import undoing_states
from neonish.core.tensor import Tensor
from neonish.data import as_iterator
from neonish.data.iterator import Batch, DataIterator, check_whole
from neonish.display import Displayed, Table
from neonish.layers.base import streaming
from neonish.log import logger
from neonish.optimizers.schedules import Progress
from neonish.training.step import TrainingStep, sample_count

if TYPE_CHECKING:
    from neonish.backends import Backend
    from neonish.layers import GeneralizedCost
    from neonish.models import Model
    from neonish.optimizers import Optimizer

__all__ = ["Benchmark"]

Series = Mapping[str, Sequence[float]]  # for each row of a table, its milliseconds in each step
STATISTICS: tuple[Callable[..., Any], ...] = (np.mean, np.median, np.min, np.max)
_PHASES = ("fprop", "bprop", "update")
_WIDEST_OPS = 44


@dataclass
class Timings:
    """What `measure` found. As in neon, "fprop" includes the cost and "bprop" the update."""

    backend: Backend
    batch_size: int = 0
    steps: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    loading: list[float] = field(default_factory=list)
    parts: dict[Part, list[Cost]] = field(default_factory=lambda: defaultdict(list))
    peak_gflops: float | None = None

    @property
    def environment(self) -> Environment:
        return Environment.of(self.backend, self.batch_size)

    def by_layer(self) -> dict[str, list[float]]:
        """The rows "fprop <layer>" and "bprop <layer>"."""
        rows: dict[str, np.ndarray] = {}
        for part, costs in self.parts.items():
            row = f"{_neon_phase(part.phase)} {part.layer or '(shared)'}"
            rows[row] = rows.get(row, 0) + np.array([cost.ms for cost in costs])
        return {row: ms.tolist() for row, ms in rows.items()}

    def profile(self) -> list[dict[str, Any]]:
        """The median time and rate of each layer's kernels, with the layers in their order."""
        layers = list(dict.fromkeys(part.layer.split("+")[0] for part in self.parts))

        def position(part: Part) -> tuple[int, int]:
            return layers.index(part.layer.split("+")[0]), _PHASES.index(part.phase)

        rows = []
        for part in sorted(self.parts, key=position):
            ms, flops = np.median(self.parts[part], axis=0).tolist()
            rate = flops / ms / 1e6 if flops and ms else None
            share = rate / self.peak_gflops if rate and self.peak_gflops else None
            rows.append(part._asdict() | {"ms": ms, "gflops": rate, "share_of_peak": share})
        return rows


class StepTimes(Displayed, dict[str, dict[str, float]]):
    """For each row of a benchmark, the statistics of its milliseconds."""

    def _display_parts(self) -> list[Table | str]:
        titles = ["Func", *(f"{name.title()} ms" for name in next(iter(self.values()), ()))]
        rows = [[row, *(f"{ms:.5g}" for ms in of.values())] for row, of in self.items()]
        return [Table(titles, rows, "<".ljust(len(titles), ">"))]


def measure(
    model: Model,
    dataset: Any,
    inference: bool = False,
    cost: GeneralizedCost | None = None,
    optimizer: Optimizer | None = None,
    niterations: int = 20,
    nskip: int = 2,
    layers: bool = False,
) -> Timings:
    """Run `nskip` steps and time `niterations` more, all on batches as large as the first."""
    check_whole("niterations", niterations, 1)
    check_whole("nskip", nskip, 0)
    with model.be:
        data = as_iterator(dataset)
    prepare = _forward_pass(model) if inference else _training_step(model, cost, optimizer)
    model.initialize(data)
    batches, timings = _full_batches(data), Timings(model.be)
    stream: Stream = "inference" if inference else "training"
    with _undoing(model) as remember, streaming(model, stream, data.continues, start=1):
        for iteration in range(-nskip, niterations):
            start = time.perf_counter()
            batch = next(batches)
            loading_ms = (time.perf_counter() - start) * 1e3
            program, arrays = prepare(batch)
            is_new = remember(program)
            if is_new:  # never time a wrong kernel
                run_audited(program, arrays, model.step_index)
            if is_new or iteration < 0:
                program.run(arrays)  # this also packs the constant weights
                program.raise_for_bad_indices()
            if iteration >= 0:
                program.feed(arrays)
                timings.batch_size = sample_count(batch[0])
                timings.loading.append(loading_ms)
                _time_step(program, timings, inference, layers)
    if layers:
        timings.peak_gflops = model.be.peak_gflops()
    return timings


def _time_step(program: Program, timings: Timings, inference: bool, layers: bool) -> None:
    phases = time_phases(program.plan)
    total = sum(phases.values())
    if inference:
        timings.steps["fprop"].append(total)
    else:
        fprop = phases.get("fprop", 0)
        for row, ms in (("fprop", fprop), ("bprop", total - fprop), ("iteration", total)):
            timings.steps[row].append(ms)
    if layers:  # a separate run, since reading the clock so often takes time
        for part, cost in time_parts(program.plan).items():
            timings.parts[part].append(cost)


def _neon_phase(phase: str) -> str:
    return "fprop" if phase == "fprop" else "bprop"


Prepare = Callable[[Batch], tuple[Program, list[Any]]]


def _training_step(
    model: Model, cost: GeneralizedCost | None, optimizer: Optimizer | None
) -> Prepare:
    cost, optimizer = cost or model.cost, optimizer or model.optimizer
    if cost is None or optimizer is None:
        raise ValueError("benchmark: give a cost and an optimizer, or inference=True")
    step = TrainingStep(model, cost, optimizer, model.be)
    return lambda batch: step.prepare(batch, Progress(model.epoch_index, model.step_index))


def _forward_pass(model: Model) -> Prepare:
    compiled = CompiledFunction(model, model.be)

    def prepare(batch: Batch) -> tuple[Program, list[Any]]:
        with autograd.predict_mode():
            return compiled.prepare(batch[0])

    return prepare


def _full_batches(data: DataIterator) -> Iterator[Batch]:
    """Cycle through the data, without the short last batch, which would skew the timings."""
    size = 0
    while True:
        served = False
        for batch in data.batches():
            size = size or sample_count(batch[0])
            if sample_count(batch[0]) == size:
                served = True
                yield batch
        if not served:
            raise ValueError("benchmark: the data has no batch left; it must be able to start over")


@contextmanager
def _undoing(model: Model) -> Iterator[Callable[[Program], bool]]:
    """Restore the state that the remembered programs change, even after an error.

    This yields a function that remembers a program, and returns whether it is a new one.
    """
    backend = model.be
    saved: dict[Tensor, Tensor] = {}
    known: set[Program] = set()

    def remember(program: Program) -> bool:
        if program in known:
            return False
        known.add(program)
        for value in program.traced.graph.updates:
            if (tensor := program.traced.captured[value]) not in saved:
                saved[tensor] = backend.duplicate(tensor)
        return True

    try:
        with undoing_states(model.parameters().existing()):
            yield remember
    finally:
        for tensor, before in saved.items():
            backend.copy(tensor.buffer, before.buffer, tensor.value.nbytes())
            tensor.buffer.version += 1


def summarise(
    series: Series, functions: Sequence[Callable[..., Any]] = STATISTICS
) -> dict[str, dict[str, float]]:
    def name(function: Callable[..., Any]) -> str:
        return {"amin": "min", "amax": "max"}.get(function.__name__, function.__name__)

    return {row: {name(f): float(f(ms)) for f in functions} for row, ms in series.items()}


def format_table(summary: Mapping[str, Mapping[str, float]]) -> str:
    """neon's table, widened for long names."""
    width = max(11, *map(len, summary))
    titles = [name.title() for name in next(iter(summary.values()))]
    header = " | ".join([f"| {'Func':^{width}}", *(f"{t:^11}" for t in (*titles, "Units"))]) + " |"
    rows = [
        " | ".join([f"| {row:{width}}", *(f" {ms:<10.5g}" for ms in of.values()), "   msec     |"])
        for row, of in summary.items()
    ]
    rule = "-" * len(header)
    return "\n".join([rule, header, rule, *rows, rule])


def format_profile(timings: Timings) -> str:
    """A line for each kernel of each layer, and how their sum compares with a whole step."""
    profile = timings.profile()
    total = sum(row["ms"] for row in profile)
    titles, lines = ("Layer", "Phase", "Ops", "Kernel", "ms", "Share", "GFLOP/s", "Of peak"), []
    for row in profile:
        ops = (
            row["ops"] if len(row["ops"]) <= _WIDEST_OPS else f"{row['ops'][: _WIDEST_OPS - 3]}..."
        )
        rate = "" if row["gflops"] is None else f"{row['gflops']:.1f}"
        of_peak = "" if row["share_of_peak"] is None else f"{row['share_of_peak']:.0%}"
        figures = f"{row['ms']:.3f}", f"{row['ms'] / (total or 1):.1%}", rate, of_peak
        lines.append((_shorten(row["layer"]), row["phase"], ops, row["kernel"], *figures))
    table = Table(titles, lines, "<<<<>>>>")
    step = np.median(timings.steps.get("iteration") or timings.steps["fprop"])
    peak = f" The FMA peak is {timings.peak_gflops:.0f} GFLOP/s." if timings.peak_gflops else ""
    return f"{table}\nThe rows add up to {total:.3f} ms; a step takes {step:.3f} ms.{peak}"


def _shorten(layer: str) -> str:
    first, *others = layer.split("+")
    return f"{first}+{len(others)} more" if len(others) > 2 else layer or "(shared)"


def benchmark(
    model: Model,
    dataset: Any,
    inference: bool = False,
    cost: GeneralizedCost | None = None,
    optimizer: Optimizer | None = None,
    niterations: int = 20,
    nskip: int = 2,
    layers: bool = False,
) -> dict[str, dict[str, float]]:
    """Show neon's table of step times, and return it: `{row: {"mean", "median", "min", "max"}}`.

    The rows are "fprop", "bprop" and "iteration", or with `inference` "fprop" alone, all in
    milliseconds and without the loading of data. `layers` adds "fprop <layer>" and
    "bprop <layer>", where a fused kernel names all of its layers, and shows each kernel's rate.
    """
    timings = measure(model, dataset, inference, cost, optimizer, niterations, nskip, layers)
    summary = summarise(timings.steps)
    shown = [format_table(summary), *([format_profile(timings)] if layers else [])]
    for line in "\n".join([*shown, str(timings.environment)]).splitlines():
        logger.display(line)
    return StepTimes(summary | summarise(timings.by_layer()))


class Benchmark:
    """Times each of a model's steps, with the cost and the optimizer that the model holds.

    >>> stats = Benchmark(model).time(data, niterations=10)
    >>> Benchmark.print_stats(stats, nskip=2)
    """

    def __init__(self, model: Model, time_layers: bool = True) -> None:
        self.model, self.time_layers = model, time_layers

    def time(
        self, dataset: Any, inference: bool = False, niterations: int = 20
    ) -> dict[str, list[float]]:
        """Each step's milliseconds for "data_loading", and for the rows of `Model.benchmark`."""
        timings = measure(
            self.model,
            dataset,
            inference,
            niterations=niterations,
            nskip=0,
            layers=self.time_layers,
        )
        return {"data_loading": timings.loading, **timings.steps, **timings.by_layer()}

    @staticmethod
    def print_stats(
        stats: Series,
        functions: Sequence[Callable[..., Any]] | None = None,
        output: Any = None,
        nskip: int = 0,
    ) -> dict[str, dict[str, float]]:
        """Show a table with a column for each function, by default through the logger.

        `output` is an object with a method `display`, as in neon, or a function, for each line.
        """
        kept = {row: times[nskip:] for row, times in stats.items()}
        if not kept or not all(map(len, kept.values())):
            raise ValueError(f"print_stats: nskip={nskip} leaves no step to describe")
        summary = summarise(kept, functions or STATISTICS)
        show = logger.display if output is None else getattr(output, "display", output)
        for line in format_table(summary).splitlines():
            show(line)
        return StepTimes(summary)
