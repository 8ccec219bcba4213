"""Fuzz the readers for longer than the suite does, with caps on memory and on each case's time."""

import argparse
import faulthandler
import itertools
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.fuzz.targets import TARGETS, attempt

CASE_SECONDS = 5


class Hang(BaseException):
    """Not an `Exception`, so that no reader can turn it into a clear error."""


def hang(*_):
    raise Hang(f"the case took over {CASE_SECONDS} s of CPU time")


def fuzz(target, seconds, first, folder):
    """Returns the number of faults. Of each kind the first is shown, and its files are kept."""
    outcomes, seen, start = Counter(), set(), time.process_time()
    for number in itertools.count(first):
        case, is_new = folder / f"{target}-{number}", False
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            outcomes["refused" if attempt(target, number, case) else "read"] += 1
        except (Exception, Hang) as error:
            outcomes["faults"] += 1
            cause = error.__context__ or error
            place = traceback.extract_tb(cause.__traceback__)[-1]
            if is_new := (kind := f"{place.filename}:{place.lineno}") not in seen:
                seen.add(kind)
                print(f"{case}: {error!r:.200}\n  {kind}: {cause!r:.200}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        if not is_new:
            shutil.rmtree(case)
        if (spent := time.process_time() - start) >= seconds:
            break
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    counts = ", ".join(f"{outcomes[name]:,} {name}" for name in ("read", "refused", "faults"))
    print(f"{target}: {counts}; {spent:.0f} s of CPU; peak so far {peak_mib} MiB", flush=True)
    return outcomes["faults"]


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default all of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=120, help="of CPU time for each target")
    parser.add_argument("--memory-mib", type=int, default=2048, help="of address space")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()!r}")
    resource.setrlimit(resource.RLIMIT_AS, (args.memory_mib << 20,) * 2)
    signal.signal(signal.SIGPROF, hang)
    faulthandler.enable()
    folder = Path(tempfile.mkdtemp(prefix="neonish-fuzz-"))
    print(f"The files of a fault or a crash stay in {folder}", flush=True)
    faults = sum(fuzz(each, args.seconds, args.first, folder) for each in args.targets or TARGETS)
    if not faults:
        folder.rmdir()
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
