"""Every check and timing of the `gpu` backend that needs a card, with one table at the end.

The parts, most important first:
main       `train.py -b gpu`, in fp32 and bf16
tests      the backend's own tests, the op suite, and the exchange between workers
check      `neonish check` of each workload, in each precision
sanitizer  compute-sanitizer's memcheck and racecheck on the op suite and a training step
accuracy   mnist-cnn reaches 98.5% on MNIST in fp32, bf16 and fp16
trust      deterministic runs repeat bit for bit, and a planted wrong kernel is named
peers      a step beside PyTorch's ordinary loop and its best mode
feeding    samples a second pinned and not, and with and without a read after each batch
layers     `neonish bench --layers`

With --minutes each part gets a share of the time for its first items, and what time is left then
goes to the rest, in order. The status is 1 if a check failed or could not be made, and 2 if there
was only no time for some. Logs go to the folder --logs.
"""

import argparse
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness, networks
from benchmarks.harness import OURS, ROOT, Contender
from neonish import BackendUnavailable
from neonish.backends import create_backend
from neonish.cli import options as flags

LEAST_ACCURACY = 0.985
NEONISH = sys.executable, "-m", "neonish"
PYTEST = sys.executable, "-m", "pytest", "-q", "--backends", "gpu"
#: Where input matters: (workload, precision, batch size)
FED = ("resnet50", "bf16", 256), ("cifar-cnn", "fp32", 64)


class Outcome(NamedTuple):
    verdict: str  # "ok", "FAILED", "NOT RUN", "no time", or for a timing "timed"
    result: str = ""
    speedup: float | None = None  # over PyTorch's best mode


NO_TIME = Outcome("no time")
Task = Callable[[], Outcome]
Tasks = Iterator[tuple[str, Task]]  # by name, most important first


def run(log: Path, *command: object) -> Outcome:
    """Run a command that must succeed. Its output goes to `log`, and its errors beside that."""
    errors = log.with_suffix(".err")
    with log.open("w") as out, errors.open("w") as err:
        child = subprocess.Popen(
            [*map(str, command)], cwd=ROOT, stdout=out, stderr=err, start_new_session=True
        )
    try:
        status = child.wait()
    except BaseException:  # its own children would keep the card busy
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        raise
    lines = (log.read_text() + errors.read_text() * bool(status)).strip().splitlines() or [""]
    return Outcome("FAILED" if status else "ok", lines[-1][:100])


def _log(args: argparse.Namespace, name: str) -> Path:
    return args.logs / f"{name.replace(' ', '-')}.log"


def command(args: argparse.Namespace, name: str, *words: object) -> tuple[str, Task]:
    return name, partial(run, _log(args, name), *words)


def main_job(args: argparse.Namespace) -> Tasks:
    for precision in ("fp32", "bf16"):
        options = "-b", "gpu", "--precision", precision
        yield command(args, f"train {precision}", sys.executable, "train.py", *options)


def tests(args: argparse.Namespace) -> Tasks:
    side_by_side = "-n", "logical", "--maxprocesses", 8  # most of their time is NVRTC's
    yield command(args, "tests gpu", *PYTEST, *side_by_side, "tests/gpu", "-k", "not nvrtc")
    yield command(args, "tests ops", *PYTEST, *side_by_side, "tests/ops")
    yield command(args, "tests distributed", *PYTEST, "tests/distributed")


def check(args: argparse.Namespace) -> Tasks:
    for precisions in (("bf16", "fp32"), ("fp16", "tf32")):
        for name in args.workloads:
            for precision in precisions:
                options = "-b", "gpu", "--precision", precision, "-z", 8
                yield command(args, f"check {name} {precision}", *NEONISH, "check", name, *options)


def sanitizer(args: argparse.Namespace) -> Tasks:
    steps = "tests/gpu", "-k", "not emulated and (follows_cpu or spans or one_launch)"
    suite = "tests/ops/test_backends.py", "-k", "test_plan"
    absent = partial(Outcome, "NOT RUN", "compute-sanitizer, of the CUDA toolkit, is not on PATH")
    for what, chosen in (("steps", steps), ("ops", suite)):
        for tool in ("memcheck", "racecheck"):
            options = "--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"
            words = "compute-sanitizer", *options, *PYTEST, *chosen
            name, task = command(args, f"{tool} {what}", *words)
            yield name, task if shutil.which(words[0]) else absent


def accuracy(args: argparse.Namespace) -> Tasks:
    folder = ("-w", args.data_dir.resolve()) if args.data_dir else ()
    train = *NEONISH, "train", "--model", "mnist-cnn", "--data", "mnist", *folder, "--json"

    def reach(log: Path, precision: str) -> Outcome:
        outcome = run(log, *train, "-b", "gpu", "--precision", precision, "-e", 4, "-r", 0)
        if outcome.verdict != "ok":
            return outcome
        reached = json.loads(log.read_text())["results"]["accuracy"]
        return Outcome("ok" if reached >= LEAST_ACCURACY else "FAILED", f"{reached:.2%}")

    for precision in ("bf16", "fp32", "fp16"):
        name = f"mnist-cnn {precision}"
        yield name, partial(reach, _log(args, name), precision)


def trust(args: argparse.Namespace) -> Tasks:
    for name, chosen in (("deterministic", "the_same_bits"), ("planted fault", "names_its_layer")):
        yield command(args, name, *PYTEST, "tests/gpu", "-k", chosen)


def race(contenders: dict[str, Contender], args: argparse.Namespace) -> dict[str, float]:
    """Each contender's milliseconds a step. Nothing, if one of them fails."""
    try:
        return {name: result["ms"] for name, result in harness.race(contenders, args).items()}
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return {}


def _pytorch_modes(name: str, compiled: bool) -> dict[str, dict[str, bool]]:
    modes = {"eager": {}, "graph": {"graph": True}}
    if networks.find(name).takes_images:
        modes["graph NHWC"] = {"graph": True, "channels_last": True}
    if compiled:
        modes["compiled"] = {**list(modes.values())[-1], "compiled": True}
    return modes


def peers(args: argparse.Namespace) -> Tasks:
    def compare(name: str, precision: str) -> Outcome:
        given = {"name": name, "precision": precision}
        contenders = {
            mode: Contender("pytorch_cuda:train", given | options)
            for mode, options in _pytorch_modes(name, args.compiled).items()
        }
        timed = race({OURS: Contender("cuda:train_resident", given), **contenders}, args)
        if not timed:
            return Outcome("FAILED", "see above")
        ms = timed.pop(OURS)
        best = min(timed, key=timed.__getitem__)
        speedup = timed[best] / ms
        ratios = f"{speedup:.2f}x PyTorch's best ({best}), {timed['eager'] / ms:.1f}x eager"
        return Outcome("timed", f"{ms:.3g} ms: {ratios}", speedup)

    for precision in ("bf16", "fp32"):
        for name in args.workloads:
            yield f"step {name} {precision}", partial(compare, name, precision)


def feeding(args: argparse.Namespace) -> Tasks:
    def compare(name: str, precision: str, batch_size: int) -> Outcome:
        given = {"name": name, "precision": precision, "batch_size": batch_size}
        contenders = {"resident": Contender("cuda:train_resident", given)}
        for pinned in (True, False):
            for reading in (False, True):
                label = ("pinned" if pinned else "unpinned") + " with reads" * reading
                options = {"pinned": pinned, "reading": reading}
                contenders[label] = Contender("cuda:train_fed", given | options)
        if not (timed := race(contenders, args)):
            return Outcome("FAILED", "see above")
        rates = ", ".join(f"{key} {1e3 * batch_size / ms:,.0f}" for key, ms in timed.items())
        return Outcome("timed", f"{rates}; pinned has {timed['resident'] / timed['pinned']:.0%}")

    for entry in (entry for entry in FED if entry[0] in args.workloads):
        yield "samples/s {} {} batch {}".format(*entry), partial(compare, *entry)


def layers(args: argparse.Namespace) -> Tasks:
    options = "-b", "gpu", "--model", args.workloads[0], "--layers"
    yield command(args, "bench layers", *NEONISH, "bench", *options)


#: Each with its weight in a budget
PARTS = {
    "main": (main_job, 2),
    "tests": (tests, 5),
    "check": (check, 3),
    "sanitizer": (sanitizer, 2),
    "accuracy": (accuracy, 1),
    "trust": (trust, 1),
    "peers": (peers, 4),
    "feeding": (feeding, 2),
    "layers": (layers, 0.5),
}


def attempt(task: Task, seconds: float) -> Outcome:
    """A task's outcome, unless it takes longer than `seconds`."""

    class Expired(BaseException):
        pass

    def expire(*_: object) -> None:
        raise Expired

    signal.signal(signal.SIGALRM, expire)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds if seconds < math.inf else 0)
        return task()
    except Expired:
        return NO_TIME
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def within_budget(
    parts: Sequence[tuple[dict[str, Task], float]], seconds: float
) -> Iterator[tuple[str, Outcome]]:
    """Run weighted parts. An item that starts in its part's share may take as long again."""
    deadline, waiting = time.monotonic() + seconds, {}
    for i, (tasks, weight) in enumerate(parts):
        start, weights = time.monotonic(), sum(later for _, later in parts[i:])
        share = (deadline - start) * weight / weights
        for name, task in tasks.items():
            now, end = time.monotonic(), min(start + 2 * share, deadline)
            outcome = attempt(task, end - now) if now < start + share else NO_TIME
            if outcome is NO_TIME:
                waiting[name] = task
            else:
                yield name, outcome
    for name, task in waiting.items():
        if (left := deadline - time.monotonic()) > 0:
            yield name, attempt(task, left)


def summary(outcomes: dict[str, Outcome]) -> Iterator[tuple[str, Outcome]]:
    for precision in ("bf16", "fp32"):
        found = [o.speedup for name, o in outcomes.items() if o.speedup and precision in name]
        if found:
            mean = statistics.geometric_mean(found)
            result = f"geometric mean of {len(found)}: {mean:.2f}x, least {min(found):.2f}x"
            yield f"steps {precision}", Outcome("timed", result)


def main() -> int:
    parser = harness.make_parser(__doc__, seconds=1.0)
    harness.add_choices(parser, "--parts", list(PARTS))
    harness.add_choices(parser, "--workloads", list(networks.WORKLOADS))
    add = parser.add_argument
    add("--minutes", type=flags.non_negative, default=math.inf, help="stop after so long")
    add("--compiled", action="store_true", help="also try torch.compile, which takes minutes")
    add("-w", "--data-dir", type=Path, metavar="FOLDER", help="where MNIST is, or is put")
    add("--logs", type=Path, default=Path("build/gpu-logs"), metavar="FOLDER")
    args = parser.parse_args()
    try:  # or else every test would be skipped, and so pass
        card = create_backend("gpu").describe()
    except BackendUnavailable as error:
        raise SystemExit(error) from None
    args.logs.mkdir(parents=True, exist_ok=True)

    parts = [(dict(part(args)), weight) for part, weight in map(PARTS.__getitem__, args.parts)]
    outcomes = {name: NO_TIME for tasks, _ in parts for name in tasks}
    for name, outcome in within_budget(parts, 60 * args.minutes):
        print(name, *outcome[:2], sep=": ", file=sys.stderr, flush=True)
        outcomes[name] = outcome
        harness.save(
            args, card=card, rows=[{"what": k, **o._asdict()} for k, o in outcomes.items()]
        )
    print("; ".join(f"{key} {value}" for key, value in card.items()), end="\n\n")
    width = max(map(len, outcomes), default=0)
    for name, outcome in (*outcomes.items(), *summary(outcomes)):
        print(f"{name:{width}}  {outcome.verdict:7}  {outcome.result}")
    verdicts = {outcome.verdict for outcome in outcomes.values()}
    return 1 if verdicts & {"FAILED", "NOT RUN"} else 2 if NO_TIME.verdict in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
