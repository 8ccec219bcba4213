"""What an all-reduce costs between the ranks of this job, and a model of 64 nodes.

Run it under `mpiexec`. In a single process it prints only the model.
"""

import math
import os
import statistics
from time import perf_counter

from benchmarks import harness
from neonish.backends import gen_backend
from neonish.compiler.function import CompiledFunction
from neonish.distributed import exchange, world
from neonish.models.workloads import WORKLOADS
from neonish.ops.collective import all_reduce

NODES = 64
#: Assumed, not measured: the latency in seconds, and the bandwidth in bytes a second.
NETWORKS = {"10 Gbit/s, 30 us": (30e-6, 1.25e9), "100 Gbit/s, 2 us": (2e-6, 12.5e9)}
#: Assumed too: the seconds of a step on one node, in round figures for a small and a large one.
COMPUTE = {"cifar-cnn": (0.1, 0.01), "resnet50": (1.0, 0.1)}


def all_reduce_ms(backend, nbytes):
    """As a plan does it: the rendezvous, packing, the sum, and unpacking."""
    values = backend.zeros(nbytes // 4)
    plan, times = CompiledFunction(lambda: all_reduce(values), backend).run().plan, []
    for _ in range(20):
        start = perf_counter()
        plan.run()
        backend.synchronize()
        times.append(perf_counter() - start)
    return 1e3 * statistics.median(times)


def gradient_traffic(name):
    """The bytes of a workload's gradients, and the number of buckets that they go in."""
    model = WORKLOADS[name].model()
    model.initialize(WORKLOADS[name].in_shape)
    params = list(model.parameters())[::-1]
    return sum(param.value.nbytes() for param in params), len(exchange.buckets(params))


def print_model():
    titles = "gradients", "buckets", "network", "exchange", "compute", "efficiency"
    harness.print_row("workload", *titles)
    harness.print_row(*["---"] * (len(titles) + 1))
    for name, computes in COMPUTE.items():
        nbytes, buckets = gradient_traffic(name)
        for network, (latency, bandwidth) in NETWORKS.items():
            waiting = 4 * math.log2(NODES) * latency * buckets
            seconds = waiting + 2 * (NODES - 1) / NODES * nbytes / bandwidth
            for compute in computes:
                worst = compute / (compute + seconds)
                best = compute / (compute + max(seconds - 2 * compute / 3, 0))
                harness.print_row(
                    *(name, f"{nbytes / 1e6:.1f} MB", buckets, network, f"{1e3 * seconds:.1f} ms"),
                    *(f"{1e3 * compute:.0f} ms", f"{worst:.0%} to {best:.0%}"),
                )


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("-b", "--backend", default="cpu")
    args = parser.parse_args()
    os.environ.update(harness.AVX2 if args.avx2 else {})
    backend = gen_backend(args.backend, threads=args.threads)
    sizes = (4, 65_536, 1 << 21, 13_600_000) if world().size > 1 else ()
    timed = {nbytes: all_reduce_ms(backend, nbytes) for nbytes in sizes}
    if world().rank:
        return
    if timed:
        harness.print_header(args, f"bytes, on {world().size} ranks", "ms")
        for nbytes, ms in timed.items():
            harness.print_row(f"{nbytes:,}", ms)
    print(f"\nA model of {NODES} nodes, from assumed figures:\n")
    print_model()
    harness.save(args, ranks=world().size, ms_by_bytes=timed)


if __name__ == "__main__":
    main()
