"""A step of `cifar-cnn` in the four ways of `examples/imperative.py`, beside eager PyTorch."""

from benchmarks import harness
from benchmarks.harness import MALLOC, OURS, Contender
from examples.imperative import WAYS


def main() -> None:
    parser = harness.make_parser(__doc__, seconds=4)
    parser.add_argument("-b", "--backend", default="mkl", help="PyTorch races only with mkl")
    args = parser.parse_args()
    contenders = {
        f"{OURS} {way}": Contender("imperative:train", {"way": way, "backend": args.backend})
        for way in WAYS
    }
    for layout in ("NCHW", "channels last") if args.backend == "mkl" else ():
        given = {"name": "cifar-cnn", "channels_last": layout != "NCHW"}
        contenders[f"PyTorch eager, {layout}"] = Contender("pytorch:train", given, MALLOC)
    timed = harness.race(contenders, args)
    harness.print_header(args, "way", "ms", "time against fit")
    for name, result in timed.items():
        harness.print_row(name, result["ms"], result["ms"] / timed[f"{OURS} fit"]["ms"])
    harness.save(args, contenders=timed)


if __name__ == "__main__":
    main()
