"""Fine-tuning MiniLM and DistilBERT on labelled texts, beside transformers.

Both start from the published weights, and get the same split, token ids and recipe: neonish's
default one. Each groups its batches by length in its own way. transformers runs in a bare loop,
with its `LengthGroupedSampler`, padding to a batch's longest text, and fused AdamW.

By default both train for an epoch, in turns, and are then tested. The time includes neonish's
planning and audits. With --batches N each takes only N batches of its epoch, evenly spaced by
length, in three rounds. The fastest gives the time of an epoch's steps. What the
others took longer, to plan and audit each shape, is added once, scaled up for neonish to all the
shapes of an epoch.
"""

import itertools

from benchmarks import harness
from benchmarks.harness import MALLOC, OURS, Contender
from neonish.cli.options import whole_number

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
}
_STEPS_IN_A_TURN = 4


def in_turns(processes, steps):
    """The seconds that each contender takes for so many steps."""
    seconds = dict.fromkeys(processes, 0.0)
    turns = [min(_STEPS_IN_A_TURN, steps - done) for done in range(0, steps, _STEPS_IN_A_TURN)]
    for turn, (name, process) in itertools.product(turns, processes.items()):
        seconds[name] += process.turn(turn)
    return seconds


def estimate(processes, steps, args):
    rounds = [in_turns(processes, args.batches) for _ in range(3)]
    results = {}
    for name, process in processes.items():
        seconds = [each[name] for each in rounds]
        step, once = min(seconds) / args.batches, sum(seconds) - 3 * min(seconds)
        once /= process.report.get("share_of_shapes", 1)
        results[name] = {"step_ms": 1e3 * step, "once": once, "seconds": steps * step + once}
    return results


def train(processes, steps, args):
    seconds = in_turns(processes, args.epochs * steps)
    for process in processes.values():
        process.turn(0)
    return {
        name: {"accuracy": process.report["accuracy"], "seconds": seconds[name] / args.epochs}
        for name, process in processes.items()
    }


def main() -> None:
    parser = harness.make_parser(__doc__)
    add = parser.add_argument
    add("data", help="as for `neonish train --data`, such as the folder of the polarity sentences")
    harness.add_choices(parser, "--models", list(MODELS))
    add("--encoding", help="of its files")
    add("--samples", type=whole_number(32), help="train on only so many, and test on as many")
    add("--epochs", type=whole_number(1), default=1, help="(default: %(default)s)")
    add("--seed", type=whole_number(0), default=0, help="(default: %(default)s)")
    add("--batches", type=whole_number(1), metavar="N", help="estimate an epoch from so many")
    args = parser.parse_args()

    figures = ("step ms", "once s") if args.batches else ("accuracy",)
    harness.print_header(args, "model", "library", *figures, "epoch s", "speed-up")
    flags = "data", "encoding", "samples", "epochs", "seed", "batches"
    results = {}
    for model in args.models:
        given = {"model": MODELS[model], **{flag: getattr(args, flag) for flag in flags}}
        contenders = {
            OURS: Contender("finetuning_text:ours", given),
            "transformers": Contender("finetuning_text:transformers", given, MALLOC),
        }
        with harness.started(contenders, args) as processes:
            steps = processes[OURS].report["epoch_steps"]
            found = (estimate if args.batches else train)(processes, steps, args)
        results[model] = {"speedup": harness.versus(found, "seconds")[1], "contenders": found}
        for name, own in found.items():
            cells = (f"{value:.1%}" if key == "accuracy" else value for key, value in own.items())
            harness.print_row(
                model, name, *cells, found["transformers"]["seconds"] / own["seconds"]
            )
    harness.save(args, models=results)


if __name__ == "__main__":
    main()
