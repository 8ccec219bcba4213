"""Compare random programs, compiled on a backend, with eager `cpu` in float64.

python -m tests.programs --count 5000
python -m tests.programs --first 17 --count 1 --in-process    # one seed, with its traceback
"""

import argparse
import faulthandler
import json
import os
import signal
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

from neonish import SlowPathWarning
from tests.programs.comparing import Difference, compare
from tests.programs.drawing import Program

ROOT = Path(__file__).parents[2]
HANG_SECONDS = 600
SOUND = "same", "same within rounding"


def verdict_on(seed, backend):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SlowPathWarning)
        return SOUND[compare(seed, backend)]


def serve(seeds, backend):
    """In the child: print a line for each seed."""
    faulthandler.enable()
    for seed in seeds:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            outcome = verdict_on(seed, backend), ""
        except Difference as difference:
            outcome = "different", str(difference)
        except Exception as error:
            outcome = "error", f"{type(error).__name__}: {error}"
        print(json.dumps(outcome), flush=True)


def outcomes(seeds, backend, command=(sys.executable, "-m", "tests.programs", "--child")):
    """(seed, verdict, details) for a range of seeds, from a child that is restarted if it dies."""
    environment = {"OMP_WAIT_POLICY": "passive", **os.environ}  # more threads than cores
    while seeds:
        options = "--first", str(seeds[0]), "--count", str(len(seeds)), "--backend", backend
        with subprocess.Popen(
            [*command, *options], stdout=subprocess.PIPE, text=True, cwd=ROOT, env=environment
        ) as child:
            for line in child.stdout:
                yield seeds[0], *json.loads(line)
                seeds = seeds[1:]
        if seeds:
            code = child.returncode
            yield seeds[0], "crash", signal.Signals(-code).name if code < 0 else f"status {code}"
            seeds = seeds[1:]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-b", "--backend", default="mkl")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--in-process", action="store_true", help="for a debugger")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    if args.child:
        return serve(seeds, args.backend)
    here = ((seed, verdict_on(seed, args.backend), "") for seed in seeds)
    counts = Counter()
    for seed, verdict, details in here if args.in_process else outcomes(seeds, args.backend):
        counts[verdict] += 1
        if verdict not in SOUND:
            print(f"seed {seed}: {verdict}: {details}\n  {Program(seed)}", flush=True)
        if counts.total() % 100 == 0 or seed == seeds[-1]:
            tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
            print(f"{counts.total()} programs on {args.backend}: {tally}", flush=True)
    return any(verdict not in SOUND for verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
