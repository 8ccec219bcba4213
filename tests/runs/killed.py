"""Train in real processes, end each at another moment, and go on from what it left.

`python -m tests.runs.killed FOLDER` prints what happened as JSON. The processes are forked from
this one, which has compiled the step and never runs it, so that each costs milliseconds.
"""

import itertools
import json
import os
import signal
import sys
import traceback
from functools import cache
from pathlib import Path

from neonish.backends import create_backend
from neonish.callbacks import Callbacks, SerializeModelCallback
from neonish.compiler.plan import Plan
from neonish.formats.checkpoint import Checkpoint
from neonish.optimizers.schedules import Progress
from neonish.training.guard import Guard
from neonish.training.history import Epoch
from tests.runs import small

EPOCHS, KILLS = 10, 20
SEED, OTHER_SEED = 0, 1
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT)
#: The functions at whose calls a signal comes: around a step, inside one, and inside a save.
PLACES = ((Guard, "submit"), (Plan, "run_on"), (Epoch, "add"), (os, "fsync"), (os, "replace"))


def signal_at(owner, name, calls, signum):
    """Have the process signal itself at the given call of a function."""
    function, counter = getattr(owner, name), itertools.count(1)

    def counted(*args):
        if next(counter) == calls:
            os.kill(os.getpid(), signum)
        return function(*args)

    setattr(owner, name, counted)


@cache
def untrained(seed):
    """A model with its step compiled, and its data."""
    with create_backend("cpu", rng_seed=seed):
        model, data = small.model(), small.data()
        model.initialize(data)
        model.cost, model.optimizer = small.recipe()
        for batch in data.batches():
            model.training_step(model.cost, model.optimizer).prepare(batch, Progress())
    return model, data


def train(path, *moment):
    """Go on with the run in `path`."""
    if moment:
        signal_at(*moment)
    resuming = path.exists()
    model, data = untrained(OTHER_SEED if resuming else SEED)  # the file has to bring the seeds
    callbacks = Callbacks(model, progress_bar=False, model_file=path if resuming else None)
    callbacks.add_callback(SerializeModelCallback(path, minibatch_freq=[0, 2]))
    small.fit(model, EPOCHS, callbacks, data)


def in_a_process(*args):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        train(*args)
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(folder):
    untrained(SEED), untrained(OTHER_SEED)
    path, ends = folder / "broken.h5", []
    for kill in range(KILLS):
        signum, place = SIGNALS[kill % len(SIGNALS)], PLACES[kill % len(PLACES)]
        status = in_a_process(path, *place, 1 + kill % 3, signum)
        step = Checkpoint.read(path).manifest["training"]["step_index"] if path.exists() else 0
        ends.append({"signal": signum, "status": status, "step": step})
    finished = [in_a_process(path), in_a_process(folder / "unbroken.h5")]
    print(json.dumps({"ends": ends, "finished": finished}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
