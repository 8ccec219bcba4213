"""Every check and timing of the `gpu` backend that needs a card, with one table at the end.

tests      the op suite, and the backend's own tests
check      `neonish check` of each workload, in each precision
accuracy   mnist-cnn reaches 98.5% on MNIST in fp32, bf16 and fp16
layers     `neonish bench --layers`
sanitizer  compute-sanitizer's memcheck and racecheck on the op suite and a training step
feeding    samples a second pinned and not, and with and without a read after each batch
peers      a step beside PyTorch's ordinary loop and its best mode

The status is 1 if a check failed or could not be made. Logs go to the folder --logs.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness, networks
from benchmarks.harness import OURS, ROOT, Contender
from neonish import BackendUnavailable
from neonish.backends import create_backend

LEAST_ACCURACY = 0.985
NEONISH = sys.executable, "-m", "neonish"
PYTEST = sys.executable, "-m", "pytest", "-q", "--backends", "gpu"
#: Where input matters: (workload, precision, batch size)
FED = ("cifar-cnn", "fp32", 64), ("resnet50", "bf16", 256)


class Row(NamedTuple):
    what: str
    verdict: str  # "ok", "FAILED", "NOT RUN", or for a timing "timed"
    result: str


def run(args: argparse.Namespace, what: str, *command: object) -> tuple[Row, str]:
    """The row of a command that must succeed, and what it printed."""
    done = subprocess.run([*map(str, command)], cwd=ROOT, capture_output=True, text=True)
    (args.logs / f"{what.replace(' ', '-')}.log").write_text(done.stdout + done.stderr)
    lines = (done.stdout + done.stderr * bool(done.returncode)).strip().splitlines() or [""]
    return Row(what, "FAILED" if done.returncode else "ok", lines[-1][:100]), done.stdout


def tests(args: argparse.Namespace) -> Iterator[Row]:
    for folder in ("ops", "gpu", "distributed"):
        yield run(args, f"tests {folder}", *PYTEST, f"tests/{folder}")[0]


def check(args: argparse.Namespace) -> Iterator[Row]:
    for precision in ("fp32", "tf32", "bf16", "fp16"):
        options = "-b", "gpu", "--precision", precision, "-z", 8
        rows = [
            run(args, f"check {name} {precision}", *NEONISH, "check", name, *options)[0]
            for name in args.workloads
        ]
        failed = [row for row in rows if row.verdict != "ok"]
        yield from failed or [Row(f"check {precision}", "ok", ", ".join(args.workloads))]


def accuracy(args: argparse.Namespace) -> Iterator[Row]:
    folder = ("-w", args.data_dir.resolve()) if args.data_dir else ()
    command = *NEONISH, "train", "--model", "mnist-cnn", "--data", "mnist", *folder, "--json"
    for precision in ("fp32", "bf16", "fp16"):
        options = "-b", "gpu", "--precision", precision, "-e", 4, "-r", 0
        row, printed = run(args, f"mnist-cnn {precision}", *command, *options)
        if row.verdict == "ok":
            reached = json.loads(printed)["results"]["accuracy"]
            row = Row(row.what, "ok" if reached >= LEAST_ACCURACY else "FAILED", f"{reached:.2%}")
        yield row


def layers(args: argparse.Namespace) -> Iterator[Row]:
    options = "-b", "gpu", "--model", args.workloads[0], "--layers"
    row, _ = run(args, "bench layers", *NEONISH, "bench", *options)
    yield row._replace(result="see the log") if row.verdict == "ok" else row


def sanitizer(args: argparse.Namespace) -> Iterator[Row]:
    chosen = "tests/ops/test_backends.py", "tests/gpu", "-k", "test_plan or spans or follows_cpu"
    for tool in ("memcheck", "racecheck"):
        if not shutil.which("compute-sanitizer"):
            yield Row(tool, "NOT RUN", "compute-sanitizer, of the CUDA toolkit, is not on the PATH")
            continue
        options = "--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"
        yield run(args, tool, "compute-sanitizer", *options, *PYTEST, *chosen)[0]


def race(contenders: dict[str, Contender], args: argparse.Namespace) -> dict[str, float]:
    """Each contender's milliseconds a step. Nothing, if one of them fails."""
    try:
        return {name: result["ms"] for name, result in harness.race(contenders, args).items()}
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return {}


def feeding(args: argparse.Namespace) -> Iterator[Row]:
    for name, precision, batch_size in (entry for entry in FED if entry[0] in args.workloads):
        given = {"name": name, "precision": precision, "batch_size": batch_size}
        contenders = {"resident": Contender("cuda:train_resident", given)}
        for pinned in (True, False):
            for reading in (False, True):
                label = ("pinned" if pinned else "unpinned") + " with reads" * reading
                options = {"pinned": pinned, "reading": reading}
                contenders[label] = Contender("cuda:train_fed", given | options)
        rates = [
            f"{key} {1e3 * batch_size / ms:,.0f}" for key, ms in race(contenders, args).items()
        ]
        what = f"samples/s {name} {precision} batch {batch_size}"
        yield Row(what, "timed" if rates else "FAILED", ", ".join(rates))


def _pytorch_modes(name: str, compiled: bool) -> dict[str, dict[str, bool]]:
    modes = {"eager": {}, "graph": {"graph": True}}
    if networks.find(name).takes_images:
        modes["graph NHWC"] = {"graph": True, "channels_last": True}
    if compiled:
        modes["compiled"] = {**list(modes.values())[-1], "compiled": True}
    return modes


def peers(args: argparse.Namespace) -> Iterator[Row]:
    for precision in ("fp32", "bf16"):
        speedups = []
        for name in args.workloads:
            given, what = {"name": name, "precision": precision}, f"step {name} {precision}"
            contenders = {
                mode: Contender("pytorch_cuda:train", given | options)
                for mode, options in _pytorch_modes(name, args.compiled).items()
            }
            timed = race({OURS: Contender("cuda:train_resident", given), **contenders}, args)
            if not timed:
                yield Row(what, "FAILED", "see above")
                continue
            ms = timed.pop(OURS)
            best = min(timed, key=timed.__getitem__)
            speedups.append(timed[best] / ms)
            ratios = (
                f"{speedups[-1]:.2f}x PyTorch's best ({best}), {timed['eager'] / ms:.1f}x eager"
            )
            yield Row(what, "timed", f"{ms:.3g} ms: {ratios}")
        if speedups:
            mean, least = statistics.geometric_mean(speedups), min(speedups)
            result = f"geometric mean of {len(speedups)}: {mean:.2f}x, least {least:.2f}x"
            yield Row(f"steps {precision}", "timed", result)


PARTS = {p.__name__: p for p in (tests, check, accuracy, layers, sanitizer, feeding, peers)}


def main() -> int:
    parser = harness.make_parser(__doc__, seconds=1.0)
    harness.add_choices(parser, "--parts", list(PARTS))
    harness.add_choices(parser, "--workloads", list(networks.WORKLOADS))
    add = parser.add_argument
    add("--compiled", action="store_true", help="also try torch.compile, which takes minutes")
    add("-w", "--data-dir", type=Path, metavar="FOLDER", help="where MNIST is, or is put")
    add("--logs", type=Path, default=Path("build/gpu-logs"), metavar="FOLDER")
    args = parser.parse_args()
    try:  # or else every test would be skipped, and so pass
        card = create_backend("gpu").describe()
    except BackendUnavailable as error:
        raise SystemExit(error) from None
    args.logs.mkdir(parents=True, exist_ok=True)

    rows: list[Row] = []
    for part in args.parts:
        for row in PARTS[part](args):
            print(*row, sep=": ", file=sys.stderr, flush=True)
            rows.append(row)
            harness.save(args, card=card, rows=[one._asdict() for one in rows])
    print("; ".join(f"{key} {value}" for key, value in card.items()), end="\n\n")
    width = max((len(row.what) for row in rows), default=0)
    for row in rows:
        print(f"{row.what:{width}}  {row.verdict:7}  {row.result}")
    return int(any(row.verdict not in ("ok", "timed") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
