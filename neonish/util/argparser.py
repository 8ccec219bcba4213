"""neon's command line, for scripts of your own."""

from __future__ import annotations

import argparse
import inspect
import io
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import configargparse

import neonish
from neonish.backends import create_backend, gen_backend
from neonish.cli.options import DATATYPES, path, whole_number
from neonish.data.files import read_text
from neonish.errors import BackendUnavailable
from neonish.log import logger
from neonish.outputs import Output, require_distinct
from neonish.workers import world

__all__ = ["NeonArgparser", "extract_valid_args"]

_CALLBACK_ARGS = (
    *("output_file", "eval_freq", "progress_bar", "save_path"),
    *("serialize", "history", "model_file", "log_token", "overwrite"),
)
_BACKEND_ARGS = ("backend", "rng_seed", "datatype", "batch_size", "device_id", "compat_mode")


def extract_valid_args(args: Any, func: Callable[..., Any], startidx: int = 0) -> dict[str, Any]:
    """Those attributes of `args` that are named parameters of `func`, from number `startidx` on."""
    parameters = list(inspect.signature(func).parameters.values())[startidx:]
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return {name: value for name, value in vars(args).items() if name in named}


class NeonArgparser(configargparse.ArgumentParser):
    """A parser with neon's flags, to which a script adds its own.

    Args:
        doc: the description.
        default_config_files: files of `key = value` lines that are read if they exist. A file
            given with -c overrides them, and the command line overrides that.
        default_overrides: other defaults, by attribute.

    `work_dir` is neon's folder, `~/nervana`, in which data, logs and settings are by default.

    >>> args = NeonArgparser(__doc__).parse_args()  # which also starts the backend
    >>> callbacks = Callbacks(model, eval_set=test, **args.callback_args)
    """

    def __init__(
        self,
        doc: str | None = None,
        default_config_files: Sequence[str] = ("~/nervana/neon.cfg",),
        default_overrides: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("description", doc)
        options.setdefault("conflict_handler", "resolve")  # a script may have its own --overwrite
        options.setdefault("add_config_file_help", False)
        options.setdefault("config_file_open_func", _open_config)
        super().__init__(default_config_files=list(map(path, default_config_files)), **options)
        self.work_dir = path("~/nervana")
        self.add_argument("--version", action="version", version=neonish.__version__)
        self.add_argument("-c", "--config", is_config_file=True, help="`key = value` lines")
        self.add_argument("-v", "--verbose", action="count", default=1, help="log more")
        self._add_run_flags(self.add_argument_group("run").add_argument)
        self._add_backend_flags(self.add_argument_group("backend").add_argument)
        self.set_defaults(**default_overrides or {})

    @staticmethod
    def _add_run_flags(add: Callable[..., Any]) -> None:
        count, positive = whole_number(0), whole_number(1)
        add("-w", "--data_dir", type=path, default="~/nervana/data", help="where data sets are")
        add("-e", "--epochs", type=count, default=10, help="in all (default: %(default)s)")
        add("-s", "--save_path", type=path, help="the checkpoint to write")
        add("--serialize", type=count, nargs="?", default=0, const=1, help="save every N epochs")
        add("-H", "--history", type=positive, default=1, help="how many checkpoints to keep")
        add("--model_file", type=path, help="a checkpoint to go on from")
        add("-o", "--output_file", type=path, help="an HDF5 file for the costs and metrics")
        add("--overwrite", action="store_true", help="replace the files of another run")
        add("-eval", "--eval_freq", type=count, help="evaluate every so many epochs")
        add("--no_progress_bar", action="store_true", help="print no line for each epoch")
        add("-l", "--log", dest="logfile", type=path, nargs="?", const="~/nervana/neon_log.txt")
        add("--log_token", default="", help=argparse.SUPPRESS)
        add("--manifest", action="append", metavar="KEY:PATH", help="kept in args.manifest")
        add("--manifest_root", type=path, help="kept in args.manifest_root")

    @staticmethod
    def _add_backend_flags(add: Callable[..., Any]) -> None:
        count = whole_number(0)
        names = ("cpu", "mkl", "gpu", "cuda")
        add("-b", "--backend", choices=names, help="default: the first of gpu, mkl, cpu to start")
        add("-z", "--batch_size", type=whole_number(1), default=128, help="default: %(default)s")
        add("-r", "--rng_seed", type=count, help="for the weights, shuffling and dropout")
        add("-i", "--device_id", type=count, help="the GPU (default: 0, or the local rank)")
        add("-m", "--max_devices", type=count, help="without effect: a process uses one GPU")
        add("-d", "--datatype", choices=DATATYPES, default="f32")
        add("-u", "--rounding", type=int, nargs="?", default=False, const=True, help="refused")
        add("--caffe", action="store_true", help="pool and scale dropout as Caffe does")
        add("--deterministic", action="store_true", help="the same bits on every run on gpu too")

    def parse_args(
        self, gen_be: Any = True, args: Sequence[str] | None = None
    ) -> argparse.Namespace:
        """Read `args` or else the command line. Set up logging and, if `gen_be`, the backend."""
        if not isinstance(gen_be, (bool, int)):  # called with argparse's signature
            gen_be, args = True, gen_be
        parsed = super().parse_args(args)
        self._complete(parsed)
        self._protect_inputs(parsed)
        _set_up_logging(parsed.verbose, parsed.logfile)
        parsed.backend = parsed.backend or _best_backend()
        if gen_be:
            chosen = {name: getattr(parsed, name) for name in _BACKEND_ARGS}
            try:
                gen_backend(**chosen, deterministic=parsed.deterministic)
            except (BackendUnavailable, ValueError) as error:
                self.exit(1, f"{self.prog}: error: {error}\n")
        return parsed

    def _complete(self, args: argparse.Namespace) -> None:
        """Fill in what follows from the flags."""
        if args.rounding:
            self.error("stochastic rounding is not supported: weights are kept in float32 instead")
        if args.model_file and not os.path.isfile(args.model_file):
            raise FileNotFoundError(f"the model file {args.model_file} does not exist")
        args.datatype = DATATYPES.get(args.datatype, args.datatype)
        args.compat_mode = "caffe" if args.caffe else None
        args.progress_bar = not args.no_progress_bar
        if args.device_id is None and world().size == 1:
            args.device_id = 0
        if args.save_path or args.serialize:
            args.save_path, args.serialize = args.save_path or "neon_model.pkl", args.serialize or 1
        if args.manifest:
            pairs = [entry.strip().partition(":") for entry in args.manifest]
            if not all(location for _, _, location in pairs):
                self.error("--manifest takes KEY:PATH")
            args.manifest = {key: path(location) for key, _, location in pairs}
        args.callback_args = {name: vars(args).get(name) for name in _CALLBACK_ARGS}

    def _protect_inputs(self, args: argparse.Namespace) -> None:
        """Raise if an output is a file that another flag names. `Callbacks` checks the rest."""
        written = {"save_path": "-s", "output_file": "-o", "logfile": "--log"}
        named = {
            f"--{name}": value
            for name, value in (vars(args) | (args.manifest or {})).items()
            if name not in written and isinstance(value, str) and os.path.isfile(value)
        }
        model_file = ("--model_file", named.pop("--model_file", None))
        outputs = [Output(flag, vars(args)[n]) for n, flag in written.items() if vars(args)[n]]
        try:
            require_distinct(outputs, named.items())
            require_distinct([output for output in outputs if output.role != "-s"], [model_file])
        except ValueError as error:
            self.error(str(error))


def _open_config(name: str, mode: str = "r") -> Any:
    try:
        return io.StringIO(read_text(Path(name).expanduser()))
    except ValueError as error:  # ConfigArgParse shows the message
        raise OSError(f"{name} is not a text file in UTF-8 or UTF-16") from error


def _best_backend() -> str:
    for name in ("gpu", "mkl"):
        try:
            create_backend(name)
        except BackendUnavailable as error:
            logger.log(logging.INFO if name == "gpu" else logging.WARNING, "%s", error)
        else:
            return name
    return "cpu"


def _set_up_logging(verbosity: int, logfile: str | None) -> None:
    for handler in [own for own in logger.handlers if own.name == __name__]:
        logger.removeHandler(handler)
        handler.close()
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if logfile and world().rank == 0:
        os.makedirs(os.path.dirname(os.path.abspath(logfile)), exist_ok=True)
        handlers.append(logging.FileHandler(logfile, encoding="utf-8"))
    for handler in handlers:
        handler.name = __name__
        handler.setFormatter(
            logging.Formatter("%(asctime)s - %(name)s - %(levelname)s - %(message)s")
        )
        logger.addHandler(handler)
    logger.setLevel(max(logging.DEBUG, logging.ERROR - 10 * verbosity))
    logger.propagate = False
