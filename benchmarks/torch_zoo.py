"""A training step of PyTorch's models under `torch.compile(backend="neonish")`, with PyTorch's SGD.

The peers are eager PyTorch in both layouts, and Inductor. All contenders import the same libraries,
have the same settings of malloc, and fork a process for each model. First steps are taken one at a
time, with whatever the compilers have cached, or with --cold from empty caches. It needs timm and
transformers.
"""

import statistics
import tempfile

from benchmarks import harness, torch_models
from benchmarks.harness import MALLOC, OURS, Contender

PEERS = {
    "torch": {},
    "torch-nhwc": {"channels_last": True},
    "inductor": {"compiler": "inductor"},
}


def models_of(peer: str, names: list[str]) -> list[str]:
    return [name for name in names if peer != "torch-nhwc" or name not in torch_models.LANGUAGE]


def main() -> None:
    parser = harness.make_parser(__doc__, seconds=1.5)
    parser.set_defaults(turns=3)
    harness.add_choices(parser, "--models", torch_models.ZOO)
    harness.add_choices(parser, "--peers", list(PEERS))
    parser.add_argument("--cold", action="store_true", help="compile each model from nothing")
    args = parser.parse_args()
    titles = "neonish ms", "best peer", "its ms", "speed-up", "peak MB", "eager's", "first step s"
    harness.print_header(args, "model", *titles, "Inductor's")
    settings = {OURS: {"compiler": OURS}} | {peer: PEERS[peer] for peer in args.peers}
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        caches = folder if args.cold else None
        contenders = {
            who: Contender(
                "torch_zoo:train_each",
                {"names": models_of(who, args.models), "caches": caches, **own},
                MALLOC,
            )
            for who, own in settings.items()
            if models_of(who, args.models)
        }
        with harness.started(contenders, args) as processes:
            for name in args.models:
                racing = {who: one for who, one in processes.items() if models_of(who, [name])}
                results[name] = race(name, racing, args)
    mean = statistics.geometric_mean(one["speedup"] for one in results.values())
    print(f"\nThe geometric mean of the speed-ups is {mean:.2f}.")
    harness.save(args, models=results, speedup=mean)


def race(name: str, processes: dict[str, harness.Process], args) -> dict:
    first = {who: process.turn(1) for who, process in processes.items()}
    timed = harness.take_turns(processes, args)
    for process in processes.values():
        process.start(0)  # on to the next model
    for who, process in processes.items():
        process.wait()
        timed[who]["first_step_s"] = first[who]
    best, speedup = harness.versus(timed)
    eager = (one["peak_mb"] for who, one in timed.items() if who.startswith("torch"))
    ours, peak = timed[OURS], min(eager, default="")
    firsts = first[OURS], first.get("inductor", "")
    harness.print_row(
        name, ours["ms"], best, timed[best]["ms"], speedup, ours["peak_mb"], peak, *firsts
    )
    return {"best_peer": best, "speedup": speedup, "contenders": timed}


if __name__ == "__main__":
    main()
