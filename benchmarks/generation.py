"""Tokens a second in decoding and in reading a prompt, beside llama.cpp and CTranslate2.

    python -m benchmarks.generation --llama-bench llama.cpp/build/bin/llama-bench

Decoding makes 64 greedy tokens after one token of prompt, and the whole call is timed. The limit is
the rate at which the same threads could merely read the weights. The peers' files are written once,
into --folder. With --perplexity, it compares int8 with float32 on a text instead.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness
from benchmarks.harness import MALLOC, OURS, Contender
from benchmarks.runners import generation as runners

SMOL, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
LLAMA_CPP, CTRANSLATE2, MEMORY = "llama.cpp", "CTranslate2", "memory"


class Row(NamedTuple):
    model: str
    weights: str | None  # of `pretrained`
    peers: dict[str, str]  # each with its type of weights
    prompt: int = 1
    count: int = 64


ROWS = {
    "bf16": Row(SMOL, None, {LLAMA_CPP: "BF16", CTRANSLATE2: "float32"}),
    "int8": Row(SMOL, "int8", {LLAMA_CPP: "Q8_0", CTRANSLATE2: "int8"}),
    "distilgpt2": Row(DISTILGPT2, None, {CTRANSLATE2: "float32"}),
    "prompt": Row(SMOL, "float32", {LLAMA_CPP: "F32", CTRANSLATE2: "float32"}, 512, 1),
    "prompt-bf16": Row(SMOL, None, {LLAMA_CPP: "BF16", CTRANSLATE2: "float32"}, 512, 1),
}


def contenders(row: Row, args: argparse.Namespace) -> dict[str, Contender]:
    work = {"prompt": row.prompt, "count": row.count}
    found = {OURS: Contender("generation:ours", work | {"name": row.model, "weights": row.weights})}
    if row.count > 1:  # right after ours, since a shared machine's bandwidth varies
        found[MEMORY] = Contender("generation:memory", {})
    if kind := row.peers.get(LLAMA_CPP):
        given = {
            "program": str(args.llama_bench),
            "file": runners.gguf_file(row.model, kind, args.folder),
        }
        found[LLAMA_CPP] = Contender("generation:llama_cpp", work | given, MALLOC)
    given = {
        "folder": runners.ctranslate2_folder(row.model, args.folder),
        "kind": row.peers[CTRANSLATE2],
    }
    found[CTRANSLATE2] = Contender("generation:ctranslate2", work | given, MALLOC)
    return found


def race(row: Row, args: argparse.Namespace) -> dict[str, float]:
    """Each contender's median tokens a second. They time themselves, as llama-bench does."""
    with harness.started(contenders(row, args), args) as processes:
        rates: dict[str, list[float]] = {name: [] for name in processes}
        for turn in range(-1, args.turns):  # the first is a warm-up
            for name, process in processes.items():
                process.turn(1)
                rates[name] += [process.report["rate"]] * (turn >= 0)
        medians = {name: statistics.median(found) for name, found in rates.items()}
        if MEMORY in medians:
            medians["limit"] = medians[MEMORY] / processes[OURS].report["weight_bytes"]
        return medians


def main() -> None:
    parser = harness.make_parser(__doc__)
    add = parser.add_argument
    harness.add_choices(parser, "--rows", list(ROWS))
    add("--llama-bench", type=Path, metavar="PROGRAM", help="built for this machine")
    add("--folder", type=Path, default=Path("build/generation"), help="(default: %(default)s)")
    add("--turns", type=harness.options.whole_number(1), default=5, help="(default: %(default)s)")
    add("--perplexity", type=Path, metavar="TEXT", help="on its first 4,096 tokens")
    args = parser.parse_args()
    if args.perplexity:
        harness.print_header(args, "weights", "perplexity", "over float32's")
        found = runners.perplexities(SMOL, args.perplexity.read_text("utf-8"), args.threads)
        for weights, value in found.items():
            harness.print_row(weights, f"{value:.3f}", f"{value / found['float32'] - 1:+.2%}")
        harness.save(args, perplexities=found)
        return
    if not args.llama_bench and any(LLAMA_CPP in ROWS[name].peers for name in args.rows):
        parser.error("these rows need --llama-bench; docs/generation.md says how to build it")
    args.folder = args.folder.resolve()
    args.llama_bench = args.llama_bench and args.llama_bench.resolve()

    peers = LLAMA_CPP, CTRANSLATE2
    titles = (title for peer in peers for title in (peer, "speed-up"))
    harness.print_header(args, "row", OURS, *titles, "memory GB/s", "of its limit")
    results = {}
    for name in args.rows:
        rates = results[name] = race(ROWS[name], args)
        cells = [(rates[p], rates[OURS] / rates[p]) if p in rates else ("", "") for p in peers]
        if MEMORY in rates:
            cells.append((rates[MEMORY] / 1e9, f"{rates[OURS] / rates['limit']:.0%}"))
        harness.print_row(name, rates[OURS], *(cell for pair in cells for cell in pair))
    harness.save(args, rows=results)


if __name__ == "__main__":
    main()
