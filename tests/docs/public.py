"""What is public: the names in each module's `__all__`, their members, and the commands' flags."""

import argparse
import functools
import importlib
import inspect
import types
from typing import Any, NamedTuple

from neonish import cli
from neonish.backends.neon_functions import NeonFunctions
from neonish.util.argparser import NeonArgparser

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

#: Members for the library's own use, by the class that defines them. So are those whose docstring
#: says "Provisional", and those without one in a base class that has no public name.
PROVISIONAL = {
    "Configurable": "watch",
    "Tensor": "alias buffer is_placeholder make_plain move_to",
    "RowSparse": "with_rows",
    "Backend": """
        allocate read write copy read_later borrow feed dlpack_device hand_over passes build
        sequence launch time_ms duplicate convert is_overridden ban candidates kernel_for execute
        dtype_for first_row collective_route
    """,
    "Model": "get_outputs_beam set_batch_size set_seq_len",
    "Layer": "build_for initial_values label_tensors",
    "Convolution": "checked_geometry filters geometry",
    "BranchNode": "key",
    "MergeBroadcast": "join",
    "Recurrent": "outputs_in state_from",
    "GeneralizedCost": "label terms",
    "Optimizer": "advance_to",
    "Callbacks": """
        prepare wants_step close on_train_begin on_train_end on_epoch_begin on_epoch_end
        on_minibatch_begin on_minibatch_end on_progress on_interrupt add_deconv_callback
        add_watch_ticker_callback
    """,
    "EarlyStopCallback": "observe",
    "SaveBestStateCallback": "observe",
    "Augmentation": "move recolour",
    "ClassificationReport": "of ranks",
    "Fault": "at evidence",
    "World": "abort meet",
}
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


def is_ours(item):
    """Is it defined by neonish? `util.compat` passes on names from the standard library."""
    return getattr(item, "__module__", "").startswith("neonish")


def members(cls):
    """The fields, methods and properties that a class adds to those of its public base classes."""
    if not inspect.isclass(cls) or not is_ours(cls):
        return {}
    public = {id(entry.item) for entry in entries()}
    described = [base for base in cls.__mro__[1:] if id(base) in public or not is_ours(base)]
    found = dict.fromkeys(getattr(cls, "__dataclass_fields__", ()))
    for owner in cls.__mro__:
        for name, member in vars(owner).items():
            if isinstance(member, _MEMBERS) and not any(hasattr(base, name) for base in described):
                text = getattr(cls, name).__doc__ or ""
                is_offered = text or owner in (cls, NeonFunctions)
                if is_offered and "Provisional" not in text:
                    found.setdefault(name, getattr(cls, name))
    hidden = " ".join(PROVISIONAL.get(owner.__name__, "") for owner in cls.__mro__).split()
    return {name: found[name] for name in found if name not in hidden and name[0] != "_"}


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
    if not is_ours(item) or not callable(item):
        return ""
    if inspect.isclass(item) and not hasattr(item, "_fields"):
        if item.__name__ in HANDED_OUT.split() or not is_ours(item.__init__):
            return ""
        item = item.__init__
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in inspect.signature(item).parameters.values()
    ]
    is_method = parameters and parameters[0].name in ("self", "be")
    return str(inspect.Signature(parameters[1:] if is_method else parameters))


def signatures():
    """Every public name, and every member of a public class, with its signature."""
    found = {}
    for entry in entries():
        found[entry.path] = signature(entry.item)
        if entry.home == entry.path:
            for name, member in members(entry.item).items():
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
