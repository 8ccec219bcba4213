"""Seconds of training until `cifar-cnn` reaches a test accuracy on CIFAR-10, beside PyTorch.

Both get the same standardised images, SGD with rate 0.01 and momentum 0.9, and no augmentation.
They take turns, an epoch at a time. The time includes compiling, but not the tests.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.harness import MALLOC, OURS, Contender
from neonish.cli.options import whole_number
from neonish.data import load


def write_arrays(name: str, data_dir: str | None, path: Path) -> None:
    data, arrays = load(name, data_dir, validation=0), {}
    for part, iterator in (("train", data.train), ("test", data.test)):
        images, labels = map(np.concatenate, zip(*iterator.batches(), strict=True))
        arrays |= {f"{part}_x": images.astype(np.float32), f"{part}_y": labels.astype(np.int64)}
    print(f"{len(arrays['train_y']):,} training and {len(arrays['test_y']):,} test images")
    np.savez(path, **arrays)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--data", choices=("cifar10", "cifar10-subset"), default="cifar10")
    parser.add_argument("-w", "--data-dir", help="where CIFAR-10 is, or is downloaded to")
    parser.add_argument("--accuracy", type=float, default=0.75, help="(default: %(default)s)")
    parser.add_argument("--epochs", type=whole_number(1), default=15, help="at most")
    parser.add_argument("--seed", type=whole_number(0), default=0)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        write_arrays(args.data, args.data_dir, path := Path(folder) / "cifar10.npz")
        given = {"path": str(path), "seed": args.seed}
        contenders = {
            OURS: Contender("ours:train_epochs", given),
            "torch-nhwc": Contender("pytorch:train_epochs", given, MALLOC),
        }
        curves = {name: [] for name in contenders}
        seconds, reached = dict.fromkeys(contenders, 0.0), {}
        harness.print_header(args, "library", "epoch", "seconds", "accuracy")
        with harness.started(contenders, args) as processes:
            for epoch in range(1, args.epochs + 1):
                for name in [name for name in processes if name not in reached]:
                    seconds[name] += processes[name].turn(1)
                    processes[name].turn(0)
                    accuracy = processes[name].report["accuracy"]
                    curves[name].append({"seconds": seconds[name], "accuracy": accuracy})
                    harness.print_row(name, epoch, seconds[name], f"{accuracy:.1%}")
                    if accuracy >= args.accuracy:
                        reached[name] = seconds[name]
    print()
    for name in contenders:
        outcome = f"after {reached[name]:.0f} s" if name in reached else "in none of its epochs"
        print(f"{name} reached {args.accuracy:.0%} {outcome}.")
    harness.save(args, seconds_to_accuracy=reached, curves=curves)


if __name__ == "__main__":
    main()
