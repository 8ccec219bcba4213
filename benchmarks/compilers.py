"""A training step with the bundled compiler's kernels, beside the same step with gcc's.

"Speed" is gcc's median step over the other's. `slim` also lacks libgomp, as a slim container does,
and so runs on Intel's OpenMP runtime. `digits` is the job of a plain `python train.py`.
"""

import tempfile
from pathlib import Path

from benchmarks import harness, networks
from benchmarks.harness import OURS, Contender
from neonish.backends.mkl.compilers import BUNDLED


def main() -> None:
    parser = harness.make_parser(__doc__, seconds=2.5)
    default = "digits", "resnet20", "gpt-mini"
    harness.add_choices(parser, "--workloads", ["digits", *networks.NETWORKS], default)
    args = parser.parse_args()

    harness.print_header(args, "workload", "gcc ms", "bundled ms", "speed", "slim ms", "speed")
    workloads = {}
    with tempfile.TemporaryDirectory() as hiding:
        Path(hiding, "libgomp.so.1").touch()  # the loader finds this first, and gives up
        setups = {
            f"{OURS}-gcc": {"CC": "gcc"},
            f"{OURS}-bundled": {"CC": BUNDLED},
            f"{OURS}-slim": {"CC": BUNDLED, "LD_LIBRARY_PATH": hiding},
        }
        for name in args.workloads:
            task = ("digits:train", {}) if name == "digits" else ("ours:train", {"name": name})
            racing = {key: Contender(*task, environment) for key, environment in setups.items()}
            workloads[name] = harness.race(racing, args)
            gcc, bundled, slim = (result["ms"] for result in workloads[name].values())
            harness.print_row(name, gcc, bundled, gcc / bundled, slim, gcc / slim)
    harness.save(args, workloads=workloads)


if __name__ == "__main__":
    main()
