"""A training step of PyTorch's models under `torch.compile(backend="neonish")`, with PyTorch's SGD.

The peers are eager PyTorch in both layouts, and Inductor. The first steps are taken side by side,
with whatever the compilers have cached. It needs timm and transformers.
"""

import statistics

from benchmarks import harness, torch_models
from benchmarks.harness import MALLOC, OURS, Contender

PEERS = {
    "torch": {},
    "torch-nhwc": {"channels_last": True},
    "inductor": {"compiler": "inductor"},
}


def main() -> None:
    parser = harness.make_parser(__doc__, seconds=3)
    harness.add_choices(parser, "--models", torch_models.ZOO)
    harness.add_choices(parser, "--peers", list(PEERS))
    args = parser.parse_args()
    titles = "neonish ms", "best peer", "its ms", "speed-up", "peak MB", "eager's", "first step s"
    harness.print_header(args, "model", *titles, "Inductor's")
    results = {}
    for name in args.models:
        has_images = name not in torch_models.LANGUAGE
        contenders = {OURS: Contender("torch_zoo:train", {"name": name, "compiler": OURS})} | {
            peer: Contender("torch_zoo:train", {"name": name, **PEERS[peer]}, MALLOC)
            for peer in args.peers
            if has_images or peer != "torch-nhwc"
        }
        timed = harness.race(contenders, args)
        best, speedup = harness.versus(timed)
        results[name] = {"best_peer": best, "speedup": speedup, "contenders": timed}
        ours = timed[OURS]
        memory = ours["peak_mb"], timed.get("torch", {}).get("peak_mb", "")
        first = ours["first_step_s"], timed.get("inductor", {}).get("first_step_s", "")
        harness.print_row(name, ours["ms"], best, timed[best]["ms"], speedup, *memory, *first)
    mean = statistics.geometric_mean(one["speedup"] for one in results.values())
    print(f"\nThe geometric mean of the speed-ups is {mean:.2f}.")
    harness.save(args, models=results, speedup=mean)


if __name__ == "__main__":
    main()
