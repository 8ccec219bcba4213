"""Find the Python state that a traced function can read, and make a guard for each piece.

The search is static, so it needs no hook that a debugger or a profiler might hold. It starts at the
traced function and at each layer, cost and optimizer that is called, and follows the access paths
in the user's code (see `bytecode`) through the live objects, with a guard on every step (see
`path_search`).

An object at the end of a path *escapes*, as in escape analysis: it may be passed on or put into a
local variable, where paths cannot follow it. An escaped collection or array is guarded as a whole.
For any other object, the guards cover the attribute names that some code reads from a value of
unknown origin. So a counter that is only stored beside a setting causes no new trace.

neonish's own objects report assignments through their revision, and need guards only for the
collections that they hold. The code of the standard library and of installed packages is not read,
unless a package supplies a layer, a cost, an optimizer or the traced function.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from io import IOBase
from operator import attrgetter
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from neonish.core import guards
from neonish.core.bytecode import Access
from neonish.core.configurable import Configurable, parts_in
from neonish.core.guards import BUFFERS, COLLECTIONS, GENERATORS, MISSING
from neonish.core.introspection import is_library, library_names, module_of, origin_of
from neonish.core.path_search import INERT, GuardSource, PathSearch, name_of
from neonish.core.revision import Revised

#: From these sizes on, comparing an array or a collection takes a millisecond or more.
LARGE_BYTES, LARGE_ITEMS = 1 << 22, 50_000

#: The methods through which neonish runs an object in a trace, besides its special methods.
_ENTRY_POINTS = {"__call__", "terms", "update"}


class Dependencies(PathSearch):
    """The guards on the current state of some functions and objects, by each object's kind."""

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self.watched: dict[int, Revised] = {}
        self.large: list[GuardSource] = []  # state that is slow to compare

    def enter(self, root: Any) -> None:
        """Add a callable that neonish is about to call, or one of its arguments."""
        self._adopt(root)
        self._escape(root, name_of(root))
        self._finish()

    def has_reached(self, root: Any) -> bool:
        return ("escaped", id(root)) in self._seen

    def watch(self, holder: Revised) -> None:
        """Depend on the layers and tensors that `holder` holds, without following its code."""
        self.watched[id(holder)] = holder
        if isinstance(holder, Configurable):
            self._settings_of(holder, with_code=False)
            self._finish()

    def _visit(self, value: Any, source: GuardSource) -> None:
        if isinstance(value, Configurable) and is_library(type(value).__module__):
            self._settings_of(value, with_code=True)  # the usual case
            self._track_escaped(value, source)
        elif isinstance(value, BUFFERS):
            self._guard(value, "contents", partial(guards.fingerprint, value), source)
            if np.asarray(value).nbytes > LARGE_BYTES and not guards.is_read_only(value):
                self.large.append(source)
        elif isinstance(value, (*GENERATORS, Iterator)) and not self._is_user_code(value):
            if not isinstance(value, IOBase):
                self._guard(value, "position", partial(guards.position, value), source, "draw")
        elif isinstance(value, FunctionType):
            self._function(value, MISSING, source)
        elif isinstance(value, (MethodType, BuiltinMethodType)):
            self._bound_method(value, source)
        elif isinstance(value, partial):
            self._escape((value.func, value.args, value.keywords), source)
        elif value is attrgetter or isinstance(value, attrgetter):
            self._reflect_on_all()
        elif isinstance(value, weakref.ref):
            self._escape(self._guard(value, "", value, source), source)
        elif isinstance(value, ContextVar):
            self._escape(self._guard(value, "", partial(value.get, MISSING), source), source)
        elif isinstance(value, COLLECTIONS):
            for item in self._contents(value, source):
                self._escape(item, source)
            if self._is_user_code(value):
                self._object(value, source)
        else:
            self._object(value, source)

    def _contents(self, collection: Any, source: GuardSource) -> tuple[Any, ...]:
        read = guards.contents_reader(collection)
        if isinstance(collection, Revised):
            self.watched[id(collection)] = collection
        elif not isinstance(collection, (tuple, frozenset)) and guards.same(read(), read()):
            if len(collection) > LARGE_ITEMS:
                self.large.append(source)
            return self._guard(collection, "contents", read, source)
        return read()

    def _bound_method(self, method: Any, source: GuardSource) -> None:
        owner, function = method.__self__, getattr(method, "__func__", None)
        if isinstance(function, FunctionType):
            self._function(function, owner, source)
        if isinstance(owner, Configurable):  # as in `layer.forward(x)`
            self._settings_of(owner, with_code=method.__name__ in _ENTRY_POINTS | {"forward"})
        if self._is_user_code(method) or is_library(module_of(method)):
            return
        if owner is None or isinstance(owner, (ModuleType, type)):
            self._note_call(method, source)
            return
        self._escape(owner, source)  # code that is not read here may use any part of it
        if origin_of(module_of(owner)) == "installed":
            self._stored_attributes(owner, source)

    def _object(self, value: Any, source: GuardSource) -> None:
        kind = type(value)
        if isinstance(value, Configurable):
            self._adopt(value)
            self._settings_of(value, with_code=True)
        if isinstance(value, type) and self._is_user_code(value):
            for name in ("__init__", "__post_init__", "__call__", "forward"):
                self._methods(value, name, source)
        elif self._is_user_code(kind):
            for base in kind.__mro__:
                if self._is_user_code(base):
                    names = [n for n in vars(base) if n[:2] == "__" and callable(vars(base)[n])]
                elif is_library(module_of(base)):
                    names = sorted(_ENTRY_POINTS & vars(base).keys())
                else:
                    continue
                for name in names:
                    self._override(value, name)
        elif callable(value):
            self._note_call(value, source)
            wraps = "function" if is_library(module_of(value)) else "__wrapped__"
            if callable(wrapped := getattr(value, "__dict__", {}).get(wraps)):
                if not isinstance(source, Access):
                    self._adopt(wrapped)
                self._escape(wrapped, source)
            if hasattr(value, "cache_info"):  # `functools.cache`, whose results are state too
                self._escape_cached_results(value, source)
        elif hasattr(kind, "__array__"):  # an array of another library
            with suppress(Exception):
                self._guard(value, "contents", partial(guards.fingerprint, value), source)
                return
        if not isinstance(value, ModuleType) or self._is_user_code(value):
            self._track_escaped(value, source)
        else:
            self._note_call(value, source)

    def _escape_cached_results(self, function: Any, source: GuardSource) -> None:
        for held in gc.get_referents(function):
            if held is not vars(function) and not callable(held):
                self._escape(tuple(held.values()) if type(held) is dict else held, source)

    def _settings_of(self, holder: Configurable, with_code: bool) -> None:
        """Guard the collections in the attributes that neonish's own code reads."""
        if not self._is_new("settings", holder, with_code):
            return
        self.watched[id(holder)] = holder
        known = library_names(type(holder))
        for name, value in list(vars(holder).items()):
            if isinstance(value, INERT) or name in holder.live_attributes:
                continue
            if name in known:
                if name[0] != "_":
                    self._setting(value, f"{name_of(holder)}.{name}", with_code)
            elif not with_code and isinstance(value, (list, dict)):
                self._guard(value, "parts", partial(parts_in, value), f"{name_of(holder)}.{name}")

    def _setting(self, value: Any, source: str, with_code: bool) -> None:
        if isinstance(value, Configurable):
            if with_code and callable(value):
                self._escape(value, source)
        elif isinstance(value, COLLECTIONS):
            if self._is_new("setting", value, with_code):
                for item in self._contents(value, source):
                    if not isinstance(item, INERT):
                        self._setting(item, source, with_code)
        elif isinstance(value, BUFFERS) or (with_code and callable(value)):
            self._adopt(value)
            self._escape(value, source)
