"""The `neonish` command.

Each subcommand is a module of this package with a docstring, `configure(parser)` and
`run(args) -> int`. Only the one that is asked for is imported.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from types import ModuleType
from typing import Any, NoReturn

import neonish
from neonish.errors import BackendUnavailable, NumericalError
from neonish.terminal import PrintableStream
from neonish.workers import WorkerError

__all__ = ["main"]

#: Errors whose message is written for the user. Any other is a bug, and keeps its traceback.
USER_ERRORS = (
    ValueError,
    TypeError,
    OSError,
    ImportError,
    BackendUnavailable,
    NumericalError,
    WorkerError,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status. NEONISH_TRACEBACK=1 keeps tracebacks."""
    out: Any = PrintableStream(sys.stdout)
    err: Any = PrintableStream(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        return _run(sys.argv[1:] if argv is None else list(argv))


def _run(argv: list[str]) -> int:
    parser = _parser(_commands(argv[0] if argv else None))
    args = parser.parse_args(argv, argparse.Namespace(argv=argv))
    if args.command is None:
        parser.print_help()
        return 2
    prog = f"neonish {args.command}"
    try:
        with warnings.catch_warnings(), ExitStack() as args.claims:
            warnings.showwarning = lambda message, *_: print(
                f"{prog}: warning: {message}", file=sys.stderr
            )
            status = int(args.run(args))
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(f"{prog}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (*USER_ERRORS, MemoryError) as error:
        if os.environ.get("NEONISH_TRACEBACK"):
            raise
        print(f"{prog}: error: {_explain(error)}", file=sys.stderr)
        return 1
    return status


def _explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{os.fsdecode(error.filename)}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory ({error or 'no details'}); try a smaller batch with -z"
    return str(error) or type(error).__name__


def _commands(wanted: str | None) -> dict[str, ModuleType]:
    """The subcommand of that name, or all of them if there is none."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    for candidates in ([wanted] if wanted in names else [], names):
        modules = {name: importlib.import_module(f"{__name__}.{name}") for name in candidates}
        commands = {str(name): m for name, m in modules.items() if hasattr(m, "configure")}
        if commands:
            break
    return commands


def _parser(commands: dict[str, ModuleType]) -> argparse.ArgumentParser:
    parser = _Parser(prog="neonish", description=neonish.__doc__)
    parser.add_argument("--version", action="version", version=f"neonish {neonish.__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in commands.items():
        doc = (module.__doc__ or name).strip()
        subparser = subparsers.add_parser(
            name,
            help=doc.splitlines()[0].replace("%", "%%"),
            description=doc,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # otherwise a new flag could break a script's abbreviation
        )
        module.configure(subparser)
        subparser.set_defaults(run=module.run)
    return parser
