"""`idsia` at 47, 48 and 49 pixels: a step's time should follow its arithmetic, with no cliff."""

from benchmarks import harness
from benchmarks.harness import OURS, Contender
from benchmarks.runners.ours import step_gflop


def main() -> None:
    parser = harness.make_parser(__doc__, seconds=12)
    parser.set_defaults(turns=49)  # the differences are smaller than the noise of a few turns
    args = parser.parse_args()
    sizes = {f"{OURS}-{pixels}": {"name": "idsia", "pixels": pixels} for pixels in (47, 48, 49)}
    timed = harness.race(
        {name: Contender("ours:train", size) for name, size in sizes.items()}, args
    )
    harness.print_header(args, "pixels", "ms", "GFLOP", "GFLOP/s")
    rates = {}
    for name, size in sizes.items():
        ms, gflop = timed[name]["ms"], step_gflop(**size)
        rates[size["pixels"]] = gflop / ms * 1e3
        harness.print_row(size["pixels"], ms, gflop, rates[size["pixels"]])
    spread = max(rates.values()) / min(rates.values()) - 1
    print(f"\nA FLOP takes {spread:.1%} longer at the slowest size than at the fastest.")
    harness.save(args, gflops=rates, spread=spread, contenders=timed)


if __name__ == "__main__":
    main()
