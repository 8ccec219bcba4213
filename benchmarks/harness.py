"""Race contenders: each in its own process, taking turns, so that all see the same conditions."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from neonish.backends.mkl.machine import default_threads
from neonish.cli import options
from neonish.cli.doctor import describe_system

ROOT = Path(__file__).parent.parent
OURS = "neonish"
#: Without these, page faults can slow a peer severalfold. neonish runs as it is installed.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
AVX2 = {
    "NEONISH_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
#: Left out of every contender's environment, so that each library waits in its own best way.
_CLEARED = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_SETTLE_SECONDS = 0.1  # until the last contender's threads have stopped spinning
_MOST_STOLEN = 0.03  # CPU steal time: threads that wait for each other lose many times that share
_HOPELESS = 2  # a peer that takes so many times as long as the best peer gets no further turns


@dataclass(frozen=True)
class Contender:
    task: str  # MODULE:FUNCTION, in benchmarks.runners
    arguments: Mapping[str, Any]
    environment: Mapping[str, str] = field(default_factory=dict)


class Process:
    def __init__(self, contender: Contender, args: argparse.Namespace) -> None:
        self._task = contender.task
        inherited = {name: value for name, value in os.environ.items() if name not in _CLEARED}
        arguments = json.dumps({"threads": args.threads, **contender.arguments})
        self._child = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "benchmarks.worker",
                f"benchmarks.runners.{self._task}",
                arguments,
            ],
            cwd=ROOT,
            env={**inherited, **contender.environment, **(AVX2 if args.avx2 else {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.report: dict[str, Any] = {}  # the latest

    def start(self, steps: int) -> None:
        print(steps, file=self._child.stdin, flush=True)

    def wait(self) -> float:
        """The seconds that the turn took, or the first time those of the set-up."""
        if not (line := self._child.stdout.readline()):
            raise SystemExit(f"{self._task} ended with status {self._child.wait()}; see above")
        self.report = json.loads(line)
        return self.report["seconds"]

    def turn(self, steps: int) -> float:
        time.sleep(_SETTLE_SECONDS)
        self.start(steps)
        return self.wait()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *exception: object) -> None:
        self._child.kill()
        self._child.communicate()


@contextmanager
def started(
    contenders: Mapping[str, Contender], args: argparse.Namespace
) -> Iterator[dict[str, Process]]:
    """The contenders' processes, all set up."""
    with ExitStack() as stack:
        processes = {name: stack.enter_context(Process(c, args)) for name, c in contenders.items()}
        for process in processes.values():
            process.wait()
        yield processes


def race(contenders: Mapping[str, Contender], args: argparse.Namespace) -> dict[str, dict]:
    """For each contender, its milliseconds a step: the median turn's, the mean, and each turn's.

    The median is robust to a noisy machine. The mean includes what happens seldom, such as an
    audit.
    """
    with started(contenders, args) as processes:
        for name, process in processes.items():  # first steps compile, and ours are audited whole
            process.start(3 if name.startswith(OURS) else 1)
        for process in processes.values():
            process.wait()
        return take_turns(processes, args)


def take_turns(processes: Mapping[str, Process], args: argparse.Namespace) -> dict[str, dict]:
    """`race`, for processes that have taken their first steps."""
    turn_seconds = args.seconds / args.turns
    steps = {name: _calibrate(process, turn_seconds) for name, process in processes.items()}
    turns: dict[str, list[float]] = {name: [] for name in processes}
    racing = list(processes)
    for number in range(args.turns):
        for name in racing:
            turns[name].append(1e3 * processes[name].turn(steps[name]) / steps[name])
        peers = {name: min(turns[name]) for name in racing if not name.startswith(OURS)}
        limit = _HOPELESS * min(peers.values(), default=0)
        racing = [name for name in racing if not number or peers.get(name, 0) <= limit]
        racing.append(racing.pop(0))
    return {
        name: {"ms": statistics.median(ms), "mean_ms": statistics.fmean(ms), "turns_ms": ms}
        | {key: value for key, value in processes[name].report.items() if key != "seconds"}
        for name, ms in turns.items()
    }


def _calibrate(process: Process, turn_seconds: float) -> int:
    """Warm a contender up, and return how many steps fill a turn."""
    steps = 1
    while (seconds := process.turn(steps)) < turn_seconds / 5:
        steps = max(2 * steps, round(steps * turn_seconds / 3 / seconds))
    return max(1, round(steps * turn_seconds / seconds))


def versus(results: Mapping[str, Mapping], key: str = "ms") -> tuple[str, float]:
    """The best peer, and how many times as long as neonish it takes."""
    best = min((name for name in results if name != OURS), key=lambda name: results[name][key])
    return best, results[best][key] / results[OURS][key]


def make_parser(doc: str, seconds: float | None = None) -> argparse.ArgumentParser:
    """The flags of every script. Those that race also give their default for --seconds."""
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--threads", type=options.whole_number(1), default=default_threads(), help="for each")
    add("--avx2", action="store_true", help="hold every library to AVX2")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    if seconds:
        add(
            "--seconds",
            type=options.non_negative,
            default=seconds,
            help="to time each contender on each workload (default: %(default)s)",
        )
        add("--turns", type=options.whole_number(1), default=7, help="into which those are split")
    return parser


def add_choices(
    parser: argparse.ArgumentParser, flag: str, known: Sequence[str], default: Sequence[str] = ()
) -> None:
    """A flag that takes some of `known`, with commas between them."""

    def parse(text: str) -> list[str]:
        chosen = options.names(text)
        if unknown := [name for name in chosen if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(known)}")
        return chosen

    chosen = list(default or known)
    described = f"of {', '.join(known)}" + (f" (default: {','.join(default)})" if default else "")
    parser.add_argument(flag, type=parse, default=chosen, metavar="NAME,...", help=described)


def machine(args: argparse.Namespace) -> dict[str, Any]:
    installed = {package.name: package.version for package in metadata.distributions()}
    libraries = "torch", "jax", "onnxruntime", "mkl", "onednn-cpu-gomp"
    return {
        "processor": describe_system()["processor"],
        "threads": args.threads,
        "held_to_avx2": args.avx2,
        "versions": {name: installed[name] for name in libraries if name in installed},
    }


def print_header(args: argparse.Namespace, *titles: str) -> None:
    """The machine, and the head of a Markdown table."""
    found = machine(args)
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    print(f"{found['processor']}, {args.threads} threads{', AVX2' * args.avx2}; {versions}\n")
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    texts = (_figure(cell) if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(f"{text:>10}" for text in texts) + " |", flush=True)


def _figure(number: float) -> str:
    return f"{number:.0f}" if abs(number) >= 100 else f"{number:#.3g}"


def _cpu_ticks() -> tuple[int, int]:
    """Since boot: how long a hypervisor kept the CPUs from running, and how long they ran."""
    user, nice, system, *_, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return stolen, user + nice + system


_TICKS_AT_START = _cpu_ticks()


def save(args: argparse.Namespace, **results: Any) -> dict[str, Any]:
    stolen, ran = (now - then for now, then in zip(_cpu_ticks(), _TICKS_AT_START, strict=True))
    share = stolen / max(stolen + ran, 1)
    if share > _MOST_STOLEN:
        print(f"\nThe host took {share:.0%} of the CPUs' time away: do not trust these times.")
    results = {"machine": machine(args), "stolen_share": share, **results}
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(results, indent=2) + "\n")
    return results
