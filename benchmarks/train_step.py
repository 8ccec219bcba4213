"""One training step of each workload, through `Model.fit`, beside PyTorch and JAX.

"Speed-up" is the best peer's median step over ours, and "by means" the same for the mean step.
"Of peak" is the direct algorithm's arithmetic over that of the fastest library's GEMM in the same
time, so that Winograd can take it past 100%.

With --precision bf16, on a CPU with AVX-512 BF16 or AMX, PyTorch runs under autocast, and neonish
also races its own float32.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks import harness, networks
from benchmarks.harness import MALLOC, OURS, Contender
from benchmarks.runners.ours import step_gflop
from neonish import BackendUnavailable
from neonish.backends.mkl.bf16 import choose_bf16
from neonish.backends.mkl.machine import ISAS, choose_isa

PEERS = {
    "torch": ("pytorch:train", {}),
    "torch-nhwc": ("pytorch:train", {"channels_last": True}),
    "torch-compiled": ("pytorch:train", {"channels_last": True, "compiled": True}),
    "jax": ("xla:train", {}),
}
GEMM_SIZE = 2048
OUR_FP32 = f"{OURS}-fp32"


def contenders(name: str, peers: list[str], precision: str = "fp32") -> dict[str, Contender]:
    if "torch" in peers and not networks.find(name).takes_images:
        peers = [peer for peer in peers if peer != "torch-nhwc"]  # it would be the same
    given = {"name": name} | ({} if precision == "fp32" else {"precision": precision})
    rivals = {peer: Contender(PEERS[peer][0], given | PEERS[peer][1], MALLOC) for peer in peers}
    if precision != "fp32":
        rivals[OUR_FP32] = Contender("ours:train", {"name": name})
    return {OURS: Contender("ours:train", given), **rivals}


def gemm_peak_gflops(args: argparse.Namespace) -> float:
    modules = {"ours", *(PEERS[peer][0].split(":")[0] for peer in args.peers)}
    if args.avx2:
        modules.discard("xla")  # whose GEMMs ignore the limit
    entries = {name: Contender(f"{name}:multiply", {"size": GEMM_SIZE}, MALLOC) for name in modules}
    results = harness.race(entries, args).values()
    return 2 * GEMM_SIZE**3 / min(min(result["turns_ms"]) for result in results) / 1e6


def draw_chart(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    workloads, machine = results["workloads"], results["machine"]
    figure = Figure(figsize=(7.5, 1.3 + 0.38 * len(workloads)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(workloads), [w["speedup"] for w in workloads.values()], color="#2a78b5")
    axes.bar_label(bars, [f" {w['speedup']:.2f} ({w['best_peer']})" for w in workloads.values()])
    axes.axvline(1, color="0.2", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("training steps a second, relative to the best peer (in brackets)")
    held = ", held to AVX2" * machine["held_to_avx2"]
    axes.set_title(
        f"neonish on {machine['processor']}, {machine['threads']} threads{held}", size=10
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = harness.make_parser(__doc__, seconds=2.5)
    harness.add_choices(parser, "--workloads", list(networks.WORKLOADS))
    harness.add_choices(parser, "--peers", list(PEERS), ["torch", "torch-nhwc", "jax"])
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the speed-ups (PNG or SVG)"
    )
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    args = parser.parse_args()
    is_bf16 = args.precision == "bf16"
    if is_bf16:
        args.peers = [peer for peer in args.peers if peer != "jax"]  # which has no autocast
        try:
            print(f"bf16: {choose_bf16(ISAS['avx2'] if args.avx2 else choose_isa())}")
        except BackendUnavailable as error:
            parser.error(str(error))

    peak, workloads = gemm_peak_gflops(args), {}
    columns = [OURS, *[OUR_FP32] * is_bf16, *args.peers]
    titles = *(f"{name} ms" for name in columns), "speed-up", "by means", "of peak"
    harness.print_header(args, "workload", *titles)
    for name in args.workloads:
        timed = harness.race(contenders(name, args.peers, args.precision), args)
        gflop = step_gflop(name)
        rivals = {contender: ms for contender, ms in timed.items() if contender != OUR_FP32}
        (best, speedup), by_means = harness.versus(rivals), harness.versus(rivals, "mean_ms")[1]
        share = gflop / timed[OURS]["ms"] * 1e3 / peak
        workloads[name] = {
            "best_peer": best,
            "speedup": speedup,
            "speedup_by_means": by_means,
            "gflop": gflop,
            "share_of_peak": share,
            "contenders": timed,
        }
        times = (timed[column]["ms"] if column in timed else "" for column in columns)
        harness.print_row(name, *times, speedup, by_means, f"{share:.0%}")

    # The headline is the mean over the image models and the GRU, without the transformer.
    counted = [name for name in workloads if name != "gpt-mini" or is_bf16] or list(workloads)
    means = {
        key: statistics.geometric_mean(workloads[name][key] for name in counted)
        for key in ("speedup", "speedup_by_means")
    }
    print(
        f"\nGeometric mean over {', '.join(counted)}: {means['speedup']:.2f} "
        f"({means['speedup_by_means']:.2f} by means). GEMM peak: {peak:.0f} GFLOP/s."
    )
    results = harness.save(args, geometric_mean=means, gemm_gflops=peak, workloads=workloads)
    if args.chart:
        draw_chart(results, args.chart)


if __name__ == "__main__":
    main()
