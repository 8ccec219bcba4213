"""The time and the peak memory of `pretrained`, for models that it downloads once."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import harness
from neonish.backends import gen_backend
from neonish.models import pretrained
from neonish.models.hub import PretrainedInfo, fetch

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "google/vit-base-patch16-224",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def status_mib(key: str) -> float:
    """`getrusage` would not do: a new process starts with its parent's peak."""
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) / 1024


def load(folder: Path) -> tuple[float, float, float]:
    """The seconds, the weights, and how far the process grows at its peak."""
    gen_backend("mkl", rng_seed=0)
    before, start = status_mib("VmRSS"), time.perf_counter()
    model = pretrained(folder)
    seconds = time.perf_counter() - start
    weights = sum(param.size * param.dtype.itemsize for param in model.parameters())
    return seconds, weights / 2**20, status_mib("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="repositories with one file")
    names = parser.parse_args().models
    harness.print_row("", "seconds", "weights, MiB", "peak, MiB", "ratio")
    for name in names:
        PretrainedInfo.read(name)  # which downloads the small files
        folder = fetch(name, "model.safetensors").parent
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, weights, peak = pool.submit(load, folder).result()
        harness.print_row(name.partition("/")[2], seconds, weights, peak, peak / weights)


if __name__ == "__main__":
    main()
