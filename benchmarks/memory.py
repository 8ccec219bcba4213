"""Resident memory: the peak of training beside PyTorch's, and its growth over steps and shapes.

"Above imports" leaves out what the process held once its library was imported. PyTorch runs here
without the allocator settings that trade memory for speed.
"""

import argparse

from benchmarks import harness, networks
from benchmarks.harness import OURS, Contender, Process
from neonish.cli.options import whole_number

PEAK_STEPS, READINGS = 3, 5


def peak(contender: Contender, args: argparse.Namespace) -> dict[str, float]:
    with Process(contender, args) as process:
        process.wait()
        process.turn(PEAK_STEPS)
        most, imported = process.report["peak_mb"], process.report["imported_mb"]
    return {"peak_mb": most, "above_imports_mb": most - imported}


def growth(contender: Contender, steps: int, args: argparse.Namespace) -> dict[int, float]:
    """The resident megabytes after each fifth of the steps."""
    each, readings = max(1, steps // READINGS), {}
    with Process(contender, args) as process:
        process.wait()
        for done in range(each, steps + 1, each):
            process.turn(each)
            readings[done] = process.report["resident_mb"]
    return readings


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument(
        "--workload", choices=networks.WORKLOADS, default="resnet50", help="the peak's"
    )
    parser.add_argument("--steps", type=whole_number(1), default=10_000)
    parser.add_argument("--shapes", type=whole_number(1), default=2_000)
    args = parser.parse_args()

    given = {"name": args.workload}
    contenders = {
        OURS: Contender("ours:train", given),
        "torch": Contender("pytorch:train", given),
        "torch-nhwc": Contender("pytorch:train", given | {"channels_last": True}),
    }
    harness.print_header(args, args.workload, "peak MB", "above imports")
    peaks = {}
    for name, contender in contenders.items():
        peaks[name] = peak(contender, args)
        harness.print_row(name, *peaks[name].values())
    shares = {key: 1 / harness.versus(peaks, key)[1] for key in peaks[OURS]}
    harness.print_row("ours / best", *shares.values())

    small_steps = Contender("ours:train", {"name": "mnist-cnn", "batch_size": 8})
    readings = {
        "steps": growth(small_steps, args.steps, args),
        "input shapes": growth(Contender("ours:infer_on_new_shapes", {}), args.shapes, args),
    }
    for what, series in readings.items():
        listed = ", ".join(f"{done:,}: {mb:.1f}" for done, mb in series.items())
        print(f"\nResident MB after so many {what}: {listed}")
    harness.save(args, peaks=peaks, share_of_best_peer=shares, resident_mb=readings)


if __name__ == "__main__":
    main()
