"""Seconds from `gen_backend` to the end of the first step, with a cold and a warm kernel cache."""

import tempfile

from benchmarks import harness, networks
from benchmarks.harness import Contender, Process


def main() -> None:
    parser = harness.make_parser(__doc__)
    harness.add_choices(parser, "--workloads", list(networks.WORKLOADS))
    args = parser.parse_args()
    harness.print_header(args, "workload", "cold s", "warm s", "next step s")
    results = {}
    for name in args.workloads:
        seconds = results[name] = {}
        with tempfile.TemporaryDirectory() as cache:
            contender = Contender("ours:train", {"name": name}, {"NEONISH_CACHE": cache})
            for state in ("cold", "warm"):
                with Process(contender, args) as process:
                    seconds[state] = process.wait() + process.turn(1)
                    if state == "warm":
                        seconds["next_step"] = process.turn(1)
        harness.print_row(name, *seconds.values())
    harness.save(args, seconds=results)


if __name__ == "__main__":
    main()
