"""Fine-tuning a pretrained ResNet on a folder of photos or a known data set, beside PyTorch.

Both start from the same weights and get the same batches of 32, with flips, from `neonish.data`.
They use Adam with a warm-up and a cosine. By default this times steps. With --epochs it runs the
whole recipe, an epoch each in turn, and reports the seconds (compiling included) and the accuracy.
"""

from benchmarks import harness
from benchmarks.harness import MALLOC, OURS, Contender
from neonish.cli.options import whole_number


def time_steps(contenders, args):
    timed = harness.race(contenders, args)
    speedup = harness.versus(timed)[1]
    harness.print_header(args, *(f"{name} ms" for name in timed), "speed-up")
    harness.print_row(*(result["ms"] for result in timed.values()), speedup)
    harness.save(args, speedup=speedup, contenders=timed)


def run_recipe(contenders, args):
    results = {name: {"seconds": 0.0} for name in contenders}
    harness.print_header(args, "library", "epoch", "seconds", "accuracy")
    with harness.started(contenders, args) as processes:
        for epoch in range(1, args.epochs + 1):
            for name, process in processes.items():
                results[name]["seconds"] += process.turn(process.report["epoch_steps"])
                process.turn(0)
                results[name]["accuracy"] = accuracy = process.report["accuracy"]
                harness.print_row(name, epoch, results[name]["seconds"], f"{accuracy:.1%}")
    harness.save(args, speedup=harness.versus(results, "seconds")[1], contenders=results)


def main() -> None:
    parser = harness.make_parser(__doc__, seconds=14)
    add = parser.add_argument
    add("data", help="as for `neonish train --data`")
    add("--model", default="timm/resnet18.a1_in1k", help="(default: %(default)s)")
    add("--image-size", type=whole_number(32), default=128, help="(default: %(default)s)")
    add("--freeze", action="store_true", help="train only the head")
    add("--epochs", type=whole_number(1), help="train so long, and test after each epoch")
    args = parser.parse_args()

    given = {name: getattr(args, name) for name in ("data", "model", "image_size", "freeze")}
    given["epochs"] = args.epochs or 4
    contenders = {
        OURS: Contender("finetuning:ours", given),
        "torch-nhwc": Contender("finetuning:pytorch", given, MALLOC),
    }
    (run_recipe if args.epochs else time_steps)(contenders, args)


if __name__ == "__main__":
    main()
