"""The update of a large table, with its exchange, from a dense and from a row-sparse gradient.

What is timed is `Trainer.step`. Under `mpiexec` that includes the exchange between the ranks.
PyTorch's sparse update stands beside it on a single worker.
"""

import gc
import os
import statistics
from time import perf_counter

import numpy as np

from benchmarks import harness
from neonish import Trainer, autograd
from neonish.backends import gen_backend
from neonish.cli.options import whole_number
from neonish.distributed import world
from neonish.layers import LookupTable
from neonish.optimizers import Adagrad, Adam, GradientDescentMomentum

OPTIMIZERS = {
    "sgd": lambda: GradientDescentMomentum(0.01, 0),
    "momentum": lambda: GradientDescentMomentum(0.01, 0.9),
    "adagrad": Adagrad,
    "adam": Adam,
}
WARM_UP_STEPS = 3


def batches(args, rows, steps):
    """New ids at every step, so that the rows are not in the cache. `args.ids` is for all ranks."""
    rng = np.random.RandomState(world().rank)
    return rng.randint(rows, size=(WARM_UP_STEPS + steps, args.ids // world().size, 1))


def ours(args, rows, sparse):
    backend = gen_backend(args.backend, rng_seed=0, threads=args.threads)
    table = LookupTable(1, args.width, sparse_grad=sparse)
    table(np.zeros((1, 1), np.int32))
    table.W = backend.ones((rows, args.width))  # drawing so many numbers would take a while
    table.W.attach_grad()
    trainer, times = Trainer(table, OPTIMIZERS[args.optimizer]()), []
    for ids in batches(args, rows, 100 if sparse else 5):
        with autograd.record():
            y = table(ids)
        y.backward()
        backend.synchronize()
        world().barrier()
        start = perf_counter()
        trainer.step()
        backend.synchronize()
        times.append(perf_counter() - start)
    return max(world().all_gather(1e3 * statistics.median(times[WARM_UP_STEPS:])))


def pytorch(args, rows):
    import torch

    torch.set_num_threads(args.threads)
    table = torch.nn.Embedding.from_pretrained(torch.ones(rows, args.width), False, sparse=True)
    rule = {"adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}.get(args.optimizer)
    options = {"momentum": 0.9} if args.optimizer == "momentum" else {}
    optimizer, times = (rule or torch.optim.SGD)(table.parameters(), 0.01, **options), []
    for ids in batches(args, rows, 30):
        optimizer.zero_grad()
        table(torch.from_numpy(ids)).sum().backward()
        start = perf_counter()
        optimizer.step()
        times.append(perf_counter() - start)
    return 1e3 * statistics.median(times[WARM_UP_STEPS:])


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("-b", "--backend", default="mkl")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="sgd")
    parser.add_argument("--rows", type=whole_number(1), default=1_000_000)
    parser.add_argument("--width", type=whole_number(1), default=128)
    parser.add_argument("--ids", type=whole_number(1), default=4096, help="in a step")
    parser.add_argument(
        "--larger", type=whole_number(1), default=10, help="the factor of the second table"
    )
    args = parser.parse_args()
    os.environ.update(harness.AVX2 if args.avx2 else {})

    runs = {
        f"dense, {args.rows:,} rows": lambda: ours(args, args.rows, sparse=False),
        f"sparse, {args.rows:,} rows": lambda: ours(args, args.rows, sparse=True),
        f"sparse, {args.larger * args.rows:,} rows": lambda: ours(
            args, args.larger * args.rows, True
        ),
    }
    if world().size == 1 and args.backend != "gpu":
        runs[f"PyTorch sparse, {args.rows:,} rows"] = lambda: pytorch(args, args.rows)
    timed = {}
    for name, run in runs.items():
        timed[name] = run()
        gc.collect()
    if world().rank == 0:
        harness.print_header(args, f"{args.optimizer}, {world().size} ranks", "ms", "speed-up")
        for name, ms in timed.items():
            harness.print_row(name, ms, next(iter(timed.values())) / ms)
        harness.save(args, ranks=world().size, optimizer=args.optimizer, ms=timed)


if __name__ == "__main__":
    main()
