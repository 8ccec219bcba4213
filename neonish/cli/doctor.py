"""Say which backends start and with which libraries, and how to fix those that do not.

Each backend that starts also trains a tiny network for one step, and computes GEMMs and
convolutions that are large enough for all of its threads. It must match the known answers.
The exit status is 1 if one gives a wrong answer, or if one that -b names does not start.
"""

from __future__ import annotations

import argparse
import platform
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import neonish
from neonish import autograd, ops
from neonish.backends import BACKENDS, Backend, create_backend
from neonish.backends.codegen.cache import user_cache
from neonish.backends.known_answers import WrongAnswer, first_wrong_answer, threaded_questions
from neonish.backends.mkl.machine import cpu_field
from neonish.cli import options
from neonish.errors import BackendUnavailable, NumericalError

#: What some features need, by the extra that installs it.
EXTRAS = {
    "dist": ("mpi4py",),
    "onnx": ("onnx",),
    "pretrained": ("safetensors", "huggingface_hub", "tokenizers", "jinja2"),
    "torch": ("torch",),
    "sklearn": ("scikit-learn",),
    "plot": ("matplotlib",),
    "tensorboard": ("tensorboardX",),
}
#: The cost, and the norms of the gradients, that `known_answer` has in PyTorch in float64.
KNOWN_ANSWER = (6.687191, 5.725087, 5.794607)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        *("-b", "--backend"),
        type=options.names,
        metavar="NAME[,NAME...]",
        help="look at these alone, and fail unless they work",
    )
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    backends = {name: examine(name) for name in args.backend or BACKENDS}
    system, extras = describe_system(), describe_extras()
    if args.json:
        options.print_json({"system": system, "backends": backends, "extras": extras})
    else:
        _print_section("system", system)
        for name, found in backends.items():
            notes = {f"note {i}": note for i, note in enumerate(found["notes"], start=1)}
            _print_section(f"{name}: {found['status']}", found["details"] | notes)
        _print_section("extras", extras)
    accepted = ("ok",) if args.backend else ("ok", "unavailable")
    return int(any(found["status"] not in accepted for found in backends.values()))


def examine(name: str) -> dict[str, Any]:
    """The backend's status ("ok", "unavailable" or "broken"), its details, and its warnings."""
    status, details = "ok", {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            backend = create_backend(name)
        except (NumericalError, WrongAnswer) as error:
            status, details = "broken", {"why": str(error)}
        except BackendUnavailable as error:
            status, details = "unavailable", {"why": str(error)}
        else:
            problem = _find_problem(backend)
            details = backend.describe()  # afterwards, when all its libraries are loaded
            if problem:
                status, details = "broken", {"why": problem, **details}
    notes = list(dict.fromkeys(str(warning.message) for warning in caught))
    return {"status": status, "details": details, "notes": notes}


def _find_problem(backend: Backend) -> str | None:
    try:
        answer = known_answer(backend)
        if wrong := first_wrong_answer(backend, threaded_questions()):
            return f"on {backend.threads or 'its'} threads, {wrong}"
    except (NumericalError, RuntimeError, OSError) as error:
        return f"the known-answer run failed: {error}"
    if np.allclose(answer, KNOWN_ANSWER, rtol=1e-4, atol=0):
        return None
    return (
        f"the known-answer run gave {answer}, not {list(KNOWN_ANSWER)}; "
        f"`neonish check -b {backend.name}` names the kernel that is wrong"
    )


def known_answer(backend: Backend) -> list[float]:
    """Convolution, batch norm, pooling, a GEMM and a cost, forward and backward."""

    def wave(*shape: int) -> neonish.Tensor:
        return backend.array(np.sin(np.arange(np.prod(shape)) ** 1.5).reshape(shape))

    images, filters, weights = wave(4, 8, 6, 6), wave(16, 8, 3, 3), wave(5, 64)
    filters.attach_grad()
    weights.attach_grad()
    with backend, autograd.record():
        normed = ops.batch_norm(ops.conv2d(images, filters), None, None, training=True)
        features = ops.flatten(ops.max_pool2d(ops.relu(normed), 2))
        cost = ops.cross_entropy(ops.linear(features, weights), np.arange(4))
    cost.backward()
    return [float(cost), *(float(np.linalg.norm(p.grad.get())) for p in (filters, weights))]


def describe_system() -> dict[str, str]:
    return {
        "neonish": f"{neonish.__version__} in {Path(neonish.__file__).parent}",
        "python": f"{platform.python_version()} ({platform.python_implementation()})",
        "platform": platform.platform(),
        "processor": cpu_field("model name") or platform.machine(),
        "cache": str(user_cache()),
    }


def describe_extras() -> dict[str, str]:
    found = {}
    for extra, packages in EXTRAS.items():
        try:
            found[extra] = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
        except metadata.PackageNotFoundError:
            found[extra] = f'not installed; in the project\'s folder: pip install ".[{extra}]"'
    return found


def _print_section(title: str, entries: dict[str, str]) -> None:
    print(title)
    width = max(map(len, entries), default=0)
    for key, text in entries.items():
        print(f"  {key:{width}}  " + str(text).replace("\n", "\n" + " " * (width + 4)))
