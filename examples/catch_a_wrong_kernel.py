"""A backend with a wrong layout conversion, and what `fit` does about it.

neon's MKL backend once gave a cost of 48 on German traffic signs where its other backends gave
3.51. The cause was a data conversion, and nothing told its user where to look.
This plants such a fault in `mkl`, and trains that user's network on the same kind of data.

    python examples/catch_a_wrong_kernel.py [--data FOLDER_OR_ARCHIVE]
"""

import argparse
import dataclasses
import itertools
import warnings

import neonish
from neonish.backends import gen_backend
from neonish.backends.mkl.backend import MklBackend
from neonish.data import load
from neonish.layers import GeneralizedCost
from neonish.models.workloads import WORKLOADS
from neonish.transforms import CrossEntropyMulti


class BrokenMkl(MklBackend):
    """Its first choice for leaving the blocked layout puts the batch last, as neon stored it."""

    def candidates(self, node, offered):
        leaves_blocks = node.op == "convert" and offered[0].kind == "blocked"
        for kernel in super().candidates(node, offered):
            if leaves_blocks and kernel.name != "reference":
                yield self.corrupted(kernel, node.output)
            yield kernel

    def corrupted(self, kernel, output):
        def bind(operands):
            def scramble():
                right = self.read(operands.outputs[0], output)
                self.write(operands.outputs[0], output, right.T.reshape(right.shape))

            return [*kernel.bind(operands), scramble]

        return dataclasses.replace(kernel, name="convert:batch_last", bind=bind)


def train(backend, batches, classes, **options):
    """The cost of each step."""
    workload, cost = WORKLOADS["gtsrb"], GeneralizedCost(CrossEntropyMulti())
    with backend:
        return workload.model(classes).fit(batches, cost, workload.optimizer(), 1, **options).costs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="gtsrb", help="by default it is downloaded")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()

    reference = gen_backend("cpu", rng_seed=0)
    data = load(args.data, batch_size=args.batch_size, image_size=49)
    batches, classes = list(itertools.islice(data.train.batches(0), args.steps)), len(data.classes)

    print("A plain fit on the broken backend:\n")
    try:
        train(BrokenMkl(rng_seed=0), batches, classes)
    except neonish.NumericalError as error:
        print(f"NumericalError: {error}\n")

    runs = {"cpu": train(reference, batches, classes)}
    runs["broken, no audit"] = train(BrokenMkl(rng_seed=0), batches, classes, audit=False)
    with warnings.catch_warnings(record=True) as caught:
        runs["broken, fallback"] = train(
            BrokenMkl(rng_seed=0), batches, classes, on_fault="fallback"
        )
    for warning in caught:
        print(f"{warning.category.__name__}: {warning.message}\n")

    print("step", *(f"{name:>17}" for name in runs))
    for step, costs in enumerate(zip(*runs.values(), strict=True)):
        print(f"{step:4}", *(f"{cost:17.6f}" for cost in costs))


if __name__ == "__main__":
    main()
