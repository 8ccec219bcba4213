"""What is public: each module's `__all__`, the commands' flags, and the members that were chosen.

A member of a class is public only if public_names.txt lists it.
"""

import argparse
import collections
import functools
import importlib
import inspect
import types
from pathlib import Path
from typing import Any, NamedTuple

from neonish import cli
from neonish.util.argparser import NeonArgparser

NAMES = Path(__file__).with_name("public_names.txt")

#: In the order of the reference. An object is described under the first name that it has here.
MODULES = ["neonish"] + [
    f"neonish.{name}"
    for name in (
        "backends",
        "models",
        "layers",
        "transforms",
        "initializers",
        "optimizers",
        "callbacks",
        "data",
        "autograd",
        "ops",
        "consistency",
        "consistency.reproducer",
        "testing",
        "sklearn",
        "distributed",
        "kvstore",
        "formats.onnx",
        "visualizations.data",
        "visualizations.figures",
        "cli",
        "benchmark",
        "data.datasets",
        "data.hdf5iterator",
        "data.image",
        "data.text",
        "data.text_preprocessing",
        "backends.neon_functions",
        "util.argparser",
        "util.modeldesc",
        "util.persist",
        "util.compat",
    )
]

#: Classes whose objects users get, and do not make: their constructors are not public.
HANDED_OUT = "Backend ClassificationReport Fault History KVStore LoadedData Report Tensor World"

_MEMBERS = (types.FunctionType, property, functools.cached_property, classmethod, staticmethod)


class Entry(NamedTuple):
    """A public name. `home` is the first path of the same object, under which it is described."""

    module: str
    name: str
    item: Any
    home: str

    @property
    def path(self):
        return f"{self.module}.{self.name}"


@functools.cache
def entries():
    homes, found = {}, []
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__, key=str.lower):
            item = getattr(module, name)
            home = homes.setdefault(id(item), f"{module.__name__}.{name}")
            found.append(Entry(module.__name__, name, item, home))
    return found


def is_in_package(item):
    """Is it defined by neonish? `util.compat` passes on names from the standard library."""
    return getattr(item, "__module__", "").startswith("neonish")


def recorded_names():
    """Each public name, with the signature that users were promised."""
    lines = (line.partition("(") for line in NAMES.read_text(encoding="utf-8").splitlines())
    return {path: bracket + rest for path, bracket, rest in lines}


@functools.cache
def _chosen_members():
    chosen = collections.defaultdict(list)
    for owner, _, name in (path.rpartition(".") for path in recorded_names()):
        chosen[owner].append(name)
    return chosen


def members(entry):
    """Those members of a class that are recorded as public and exist. A field's is None."""
    cls, found = entry.item, {}
    for name in _chosen_members()[entry.path] if inspect.isclass(cls) else ():
        if isinstance(inspect.getattr_static(cls, name, None), _MEMBERS):
            found[name] = getattr(cls, name)
        elif hasattr(cls, name) or name in getattr(cls, "__dataclass_fields__", ()):
            found[name] = None
    return found


class _Source(str):
    """A default value, as it is written in code."""

    __repr__ = str.__str__


def _default(value):
    if value is inspect.Parameter.empty:
        return value
    if inspect.isclass(value) or inspect.isroutine(value):
        return _Source(value.__name__)
    return value


def signature(item):
    """The parameters as text, without `self` and annotations. Empty for what is not called."""
    if not is_in_package(item) or not callable(item):
        return ""
    if inspect.isclass(item) and not hasattr(item, "_fields"):
        if item.__name__ in HANDED_OUT.split() or not is_in_package(item.__init__):
            return ""
        item = item.__init__
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in inspect.signature(item).parameters.values()
    ]
    is_method = parameters and parameters[0].name in ("self", "be")
    return str(inspect.Signature(parameters[1:] if is_method else parameters))


def signatures():
    """Every public name, and every chosen member of a class, with its signature."""
    found = {}
    for entry in entries():
        found[entry.path] = signature(entry.item)
        if entry.home == entry.path:
            for name, member in members(entry).items():
                found[f"{entry.path}.{name}"] = signature(member)
    return found


@functools.cache
def parsers():
    """The parser of `neonish`, of each of its commands, and of scripts with neon's flags."""
    main = cli._parser(cli._commands(None))
    (commands,) = (a for a in main._actions if isinstance(a, argparse._SubParsersAction))
    own = {f"neonish {name}": parser for name, parser in commands.choices.items()}
    return {"neonish": main, **own, "NeonArgparser": NeonArgparser()}


def flags():
    """What each flag takes. Arguments without a flag are numbered, since their names are free."""
    found = {}
    for command, parser in parsers().items():
        positions = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            facts = {
                "nargs": action.nargs,
                "default": None if action.default is argparse.SUPPRESS else action.default,
                "choices": action.choices and sorted(action.choices),
                "required": action.required or None,
            }
            for name in action.option_strings or [f"#{positions.index(action) + 1}"]:
                found[f"{command} {name}"] = {k: v for k, v in facts.items() if v is not None}
    return found
