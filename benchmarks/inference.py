"""`Model.get_outputs` of the convnets, beside ONNX Runtime on the same models."""

from benchmarks import harness, networks
from benchmarks.harness import MALLOC, OURS, Contender
from neonish.cli.options import whole_number


def main() -> None:
    parser = harness.make_parser(__doc__, seconds=0.7)
    harness.add_choices(parser, "--workloads", networks.CONVNETS)
    parser.add_argument(
        "--batches", type=whole_number(1), nargs="+", default=[1, 64], metavar="SIZE"
    )
    args = parser.parse_args()
    harness.print_header(args, "workload", "batch", "neonish ms", "ONNX Runtime ms", "speed-up")
    results = []
    for name in args.workloads:
        for batch_size in args.batches:
            given = {"name": name, "batch_size": batch_size}
            peer = Contender("onnx_runtime:infer", given, MALLOC)
            timed = harness.race({OURS: Contender("ours:infer", given), "onnxruntime": peer}, args)
            speedup = harness.versus(timed)[1]
            results.append(given | {"speedup": speedup, "contenders": timed})
            harness.print_row(name, batch_size, *(one["ms"] for one in timed.values()), speedup)
    harness.save(args, workloads=results)


if __name__ == "__main__":
    main()
