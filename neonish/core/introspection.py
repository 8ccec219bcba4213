"""Inspect live Python objects: which code they come from, and how they store attributes."""

from __future__ import annotations

import sys
import threading
from functools import cache
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, Literal
from weakref import WeakKeyDictionary

from neonish.core.guards import MISSING

_library_names: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()


def module_of(thing: Any) -> str:
    if isinstance(thing, ModuleType):
        return thing.__name__
    if isinstance(thing, MethodType):
        return module_of(thing.__func__)
    if isinstance(thing, FunctionType):  # `functools.wraps` overwrites `__module__`
        return thing.__globals__.get("__name__") or "__main__"
    if isinstance(thing, BuiltinMethodType):
        return thing.__module__ or module_of(thing.__self__)
    module = (thing if isinstance(thing, type) else type(thing)).__module__
    if isinstance(module, str) and not module.startswith("_cython"):
        return module
    return "builtins" if isinstance(thing, type) else getattr(thing, "__module__", "") or "builtins"


def package_of(module: str) -> str:
    return module.partition(".")[0]


@cache
def origin_of(module: str) -> Literal["library", "standard", "installed", "user"]:
    if is_library(module):
        return "library"
    file = getattr(sys.modules.get(module), "__file__", None)
    if module == "__main__" or file is None:
        if package_of(module) in sys.stdlib_module_names - {"__main__"}:
            return "standard"
        return "user" if module == package_of(module) else origin_of(package_of(module))
    if {"site-packages", "dist-packages"} & set(Path(file).parts):
        return "installed"
    is_standard = package_of(module) in sys.stdlib_module_names
    return "standard" if is_standard and file.startswith(sys.base_prefix) else "user"


def is_library(module: str) -> bool:
    return module.partition(".")[0] == "neonish"


def library_names(kind: type) -> frozenset[str]:
    """The attributes that neonish's own classes among the bases of `kind` define or mention."""
    if kind not in _library_names:
        ours = (base for base in kind.__mro__ if is_library(base.__module__))
        members = [member for base in ours for member in vars(base).items()]
        codes = (getattr(getattr(one, "fget", one), "__code__", None) for _, one in members)
        _library_names[kind] = frozenset(dict(members)).union(*(c.co_names for c in codes if c))
    return _library_names[kind]


def stored_attribute(owner: Any, name: str) -> Any:
    """An attribute as it is stored, without running any code: `inspect.getattr_static`, faster."""
    kind = owner if isinstance(owner, type) else type(owner)
    own = getattr(owner, "__dict__", {}) if owner is not kind and kind.__dictoffset__ else {}
    for namespace in (own, *map(vars, kind.__mro__)):
        if name in namespace:
            return namespace[name]
    return MISSING


def computes_attributes(owner: Any) -> bool:
    """True if `owner` may have attributes that a static look-up does not find."""
    if not hasattr(type(owner), "__getattr__"):
        return isinstance(owner, threading.local)
    return origin_of(module_of(owner)) != "standard"  # a mock invents any attribute
