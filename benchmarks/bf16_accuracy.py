"""The test accuracy of bf16 beside float32's on `mkl`, over several seeds.

Every GEMM that can run in bf16 does, whether or not that pays. On a CPU without the instructions,
set NEONISH_BF16=emulated-avx512. FOLDER has MNIST's four files in `mnist`, and in `cifar10` the
files train*.bin and test*.bin of CIFAR-10's binary records, or those with .xz.
"""

import lzma
import statistics
from pathlib import Path

import numpy as np

from benchmarks import harness
from neonish.backends import gen_backend
from neonish.cli.options import whole_number
from neonish.data import ArrayIterator, load
from neonish.initializers import Constant
from neonish.layers import Affine, Conv, GeneralizedCost, Pooling
from neonish.models import Model
from neonish.models.workloads import WORKLOADS
from neonish.optimizers import ExpSchedule, GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Misclassification, Rectlin, Softmax


def mnist(folder):
    data = load("mnist", folder, batch_size=128)
    return WORKLOADS["mlp"].model(), data.train, data.validation, 3


def cifar10(folder):
    """Strided and 1x1 convolutions, which Winograd's method cannot take."""

    def images(pattern, **options):
        paths = sorted((folder / "cifar10").glob(pattern))
        data = ((lzma.decompress if p.suffix == ".xz" else bytes)(p.read_bytes()) for p in paths)
        records = np.frombuffer(b"".join(data), np.uint8).reshape(-1, 3073)
        x = (records[:, 1:].reshape(-1, 3, 32, 32).astype(np.float32) - 120) / 64
        return ArrayIterator(x, records[:, 0], nclass=10, batch_size=50, **options)

    block = {"batch_norm": True, "activation": Rectlin()}
    layers = [
        Conv((3, 3, 24), strides=2, padding=1, **block),
        Conv((3, 3, 48), strides=2, padding=1, **block),
        Conv((1, 1, 48), **block),
        Pooling(4, op="avg"),
        Affine(10, bias=Constant(0), activation=Softmax()),
    ]
    return Model(layers), images("train*.bin*", shuffle=True), images("test*.bin*"), 8


def accuracy(task, precision, seed, args):
    backend = gen_backend("mkl", rng_seed=seed, precision=precision, threads=args.threads)
    with backend.lowering_all():
        model, train, test, epochs = task(args.folder)
        optimizer = GradientDescentMomentum(0.1, 0.9, schedule=ExpSchedule(1))
        model.fit(train, GeneralizedCost(CrossEntropyMulti()), optimizer, num_epochs=epochs)
        rounding = sum(kernel.rounds_operands for kernel in backend._chosen.values())
        assert (rounding > 0) == (precision == "bf16")
        return 100 - 100 * float(model.eval(test, Misclassification()))


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--seeds", type=whole_number(2), default=5)
    args = parser.parse_args()
    harness.print_header(args, "data", "precision", "mean %", "deviation", "each seed")
    results = {}
    for task in (mnist, cifar10):
        for precision in ("fp32", "bf16"):
            found = [accuracy(task, precision, seed, args) for seed in range(args.seeds)]
            results[f"{task.__name__} {precision}"] = found
            summary = (f"{x:.2f}" for x in (statistics.fmean(found), statistics.stdev(found)))
            harness.print_row(
                task.__name__, precision, *summary, " ".join(f"{x:.2f}" for x in found)
            )
    harness.save(args, accuracies=results)


if __name__ == "__main__":
    main()
