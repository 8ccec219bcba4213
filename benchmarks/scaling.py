"""Data-parallel `fit` on one thread a rank, beside PyTorch's DistributedDataParallel over gloo.

The global batch stays the same. The column "no exchange" runs as many independent processes on the
ranks' share of the batch: it is the most that this machine's cores and memory allow.

With --simulate 16 64 it is a simulation of one process on so many threads, which needs only one
core. "Efficiency" is one thread's time over that of all threads together. It loses what the other
columns show, as shares of the simulated step: work that the division adds, waiting for the largest
share, serial parts, and barriers. Threads that compete for memory bandwidth are not simulated.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from time import perf_counter

import numpy as np

from benchmarks import harness, networks, simulation
from neonish.cli.options import whole_number
from neonish.distributed import alone, world
from neonish.distributed.launch import launch_command

WARM_UP_STEPS = 6


def timed(batches, steps, times):
    """Yields batches, and notes how long the caller takes over each."""
    for batch in itertools.islice(itertools.cycle(batches), WARM_UP_STEPS + steps):
        start = perf_counter()
        yield batch
        times.append(perf_counter() - start)


def ours(name, steps, times, folder, exchange=True):
    from benchmarks.runners.ours import build
    from neonish.backends import gen_backend
    from neonish.distributed import shard
    from neonish.layers import GeneralizedCost
    from neonish.transforms import CrossEntropyMulti

    gen_backend("mkl", rng_seed=0, threads=1)
    inputs, labels = networks.find(name).random_batches()
    batches = list(zip(inputs, labels.astype(np.int32), strict=True))
    batches = batches if exchange else [shard(batch) for batch in batches]
    model, optimizer = build(name)
    with nullcontext() if exchange else alone():
        cost = GeneralizedCost(CrossEntropyMulti())
        model.fit(timed(batches, steps, times), cost=cost, optimizer=optimizer, num_epochs=1)


def ours_without_exchange(*arguments):
    ours(*arguments, exchange=False)


def pytorch(name, steps, times, folder):
    import torch

    from benchmarks.runners.pytorch import build, set_up, stepper

    set_up(threads=1)
    network, rank, size = networks.find(name), world().rank, world().size
    layout = torch.channels_last if network.takes_images else torch.preserve_format
    batches = [
        (torch.from_numpy(x[rank::size]).clone(memory_format=layout), torch.tensor(t[rank::size]))
        for x, t in zip(*network.random_batches(), strict=True)
    ]
    model = build(network, batches[0][0][:1]).to(memory_format=layout)
    if size > 1:
        torch.distributed.init_process_group("gloo", f"file://{folder}/group", None, size, rank)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    step = stepper(model, network)
    for batch in timed(batches, steps, times):
        step(*batch)
    if size > 1:
        torch.distributed.destroy_process_group()


TASKS = {task.__name__: task for task in (ours, ours_without_exchange, pytorch)}


def run_rank(task, name, steps, folder):
    times = []
    TASKS[task](name, int(steps), times, folder)
    slowest = max(world().all_gather(statistics.median(times[WARM_UP_STEPS:])))
    if world().rank == 0:
        print(json.dumps(1e3 * slowest))


def step_ms(task, ranks, args):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= harness.MALLOC if task == "pytorch" else {}
    environment |= harness.AVX2 if args.avx2 else {}
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-m", "benchmarks.scaling", "rank", task, args.workload, args.steps, folder]
        command = launch_command(ranks, list(map(str, arguments)))
        output = subprocess.check_output(command, cwd=harness.ROOT, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def print_simulation(args) -> None:
    titles = "threads", "simulated ms", "efficiency", "added work", "waiting", "serial", "barriers"
    harness.print_header(args, "workload", *titles)
    results, losses = {}, {}
    for name in args.workloads:
        single = simulation.total(simulation.simulate(name, 1, args.steps, args.avx2).values()).time
        for threads in args.simulate:
            nodes = simulation.simulate(name, threads, args.steps, args.avx2)
            step = simulation.total(nodes.values())
            waiting = step.longest_shares - (step.work - step.serial) / threads
            parts = single / threads, (step.work - single) / threads, waiting
            parts += step.serial * (1 - 1 / threads), step.barriers
            harness.print_row(name, threads, step.time, *(f"{p / step.time:.0%}" for p in parts))
            results[f"{name} on {threads}"] = {"one_thread_ms": single, "nodes": nodes}
            lost = losses[f"{name} on {threads}"] = Counter()
            for node, cost in nodes.items():
                lost[node.partition(" ")[2]] += (cost.time - cost.work / threads) / step.time
    for title, lost in losses.items() if args.worst else ():
        print(
            f"\n{title}: the share of the step that is lost to waiting, serial parts and barriers"
        )
        print("\n".join(f"{share:6.1%} {node}" for node, share in lost.most_common(args.worst)))
    harness.save(args, simulation=results)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.set_defaults(threads=1)
    parser.add_argument("--workload", choices=networks.WORKLOADS, default="cifar-cnn")
    parser.add_argument("--ranks", type=whole_number(1), nargs="+", default=[2])
    parser.add_argument("--steps", type=whole_number(1), help="to time (default: 20, simulated 3)")
    parser.add_argument("--simulate", type=whole_number(2), nargs="+", metavar="THREADS")
    harness.add_choices(parser, "--workloads", list(networks.WORKLOADS))
    parser.add_argument(
        "--worst", type=whole_number(0), default=0, help="simulated kernels to list"
    )
    args = parser.parse_args()
    args.steps = args.steps or (3 if args.simulate else 20)
    if args.simulate:
        return print_simulation(args)
    if args.threads != 1:
        parser.error("each rank has one thread here; use --ranks in the place of --threads")
    titles = "neonish ms", "speed-up", "no exchange", "PyTorch DDP ms", "speed-up"
    harness.print_header(args, "ranks", *titles)
    results = {}
    for ranks in [1, *args.ranks]:
        tasks = TASKS if ranks > 1 else ("ours", "pytorch")
        ms = results[ranks] = {task: step_ms(task, ranks, args) for task in tasks}
        ours_1, pytorch_1 = results[1]["ours"], results[1]["pytorch"]
        ceiling = ours_1 / ms.get("ours_without_exchange", ours_1)
        harness.print_row(
            ranks,
            ms["ours"],
            ours_1 / ms["ours"],
            ceiling,
            ms["pytorch"],
            pytorch_1 / ms["pytorch"],
        )
    harness.save(args, workload=args.workload, ms_by_ranks=results)


if __name__ == "__main__":
    run_rank(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main()
