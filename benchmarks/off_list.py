"""A training step of networks that are not among the workloads, beside PyTorch in both layouts."""

from benchmarks import harness, networks
from benchmarks.harness import OURS
from benchmarks.train_step import contenders


def main() -> None:
    parser = harness.make_parser(__doc__, seconds=0.7)
    harness.add_choices(parser, "--networks", [*networks.OFF_LIST, *networks.MODERN])
    args = parser.parse_args()
    harness.print_header(args, "network", "batch", "input", "neonish ms", "PyTorch ms", "speed-up")
    results = {}
    for name in args.networks:
        network = networks.find(name)
        timed = harness.race(contenders(name, ["torch", "torch-nhwc"]), args)
        best, speedup = harness.versus(timed)
        results[name] = {"best_peer": best, "speedup": speedup, "contenders": timed}
        sizes = network.batch_size, "x".join(map(str, network.in_shape))
        harness.print_row(name, *sizes, timed[OURS]["ms"], timed[best]["ms"], speedup)
    harness.save(args, networks=results)


if __name__ == "__main__":
    main()
