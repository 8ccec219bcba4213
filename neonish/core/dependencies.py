"""Find the Python state that a traced function can read, and make a guard for each piece.

The search is static, so it needs no hook that a debugger or a profiler might hold. It starts at the
traced function and at each layer, cost and optimizer that is called, and follows the access paths
in the user's code (see `bytecode`) through the live objects, with a guard on every step.

An object at the end of a path *escapes*, as in escape analysis: it may be passed on or put into a
local variable, where paths cannot follow it. An escaped collection or array is guarded as a whole.
For any other object, the guards cover the attribute names that some code reads from a value of
unknown origin. So a counter that is only stored beside a setting causes no new trace.

neonish's own objects report assignments through their revision, and need guards only for the
collections that they hold. The code of the standard library and of installed packages is not read,
unless a package supplies a layer, a cost, an optimizer or the traced function.
"""

from __future__ import annotations

import builtins
import gc
import sys
import time
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import date
from functools import cached_property, partial
from io import IOBase
from operator import attrgetter
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from neonish.core import guards
from neonish.core.bytecode import Access, Step, accesses
from neonish.core.configurable import Configurable, parts_in
from neonish.core.guards import BUFFERS, COLLECTIONS, GENERATORS, MISSING, SCALARS, Guard
from neonish.core.introspection import (
    computes_attributes,
    is_library,
    library_names,
    module_of,
    origin_of,
    package_of,
    stored_attribute,
)
from neonish.core.revision import Revised
from neonish.core.tensor import Tensor

GuardSource = Access | str

#: From these sizes on, comparing an array or a collection takes a millisecond or more.
LARGE_BYTES, LARGE_ITEMS = 1 << 22, 50_000

#: The methods through which neonish runs an object in a trace, besides its special methods.
_ENTRY_POINTS = {"__call__", "terms", "update"}
#: Methods that run once, or whose results do not reach a graph.
_NEVER_TRACED = {"build", "__init__", "__new__", "__post_init__", "__init_subclass__", "__del__"}
_NEVER_TRACED |= {"__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__"}
_NEVER_TRACED |= {"__getstate__", "__setstate__", "__getnewargs__", "__reduce__", "__deepcopy__"}
_ADDING = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}
_COMPUTED_DEPTH = 3  # a depth limit: a property such as `Path.parent` yields new objects forever
_INERT = (*SCALARS, Tensor)  # not followed; a tensor's contents are an input of the plan
_ARRAY_METADATA = {"shape", "ndim", "size", "dtype"}
#: Packages whose functions give the same result for the same arguments, `numpy.random` aside.
_DETERMINISTIC = {"builtins", "math", "operator", "_operator", "functools", "_functools", "numpy"}
_DETERMINISTIC |= {"itertools", "collections", "contextlib", "copy", "dataclasses", "typing"}
_ALLOCATING = {"array", "empty", "zeros", "ones", "empty_like", "zeros_like", "ones_like"}


class Dependencies:
    """The guards on the current state of some functions and objects.

    Guards are kept by location, so that two searches can be compared.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.read: dict[Hashable, Guard] = {}
        self.written: dict[Hashable, Guard] = {}  # locations that code changes without reading them
        self.drawn: dict[Hashable, Guard] = {}  # random generators and iterators
        self.watched: dict[int, Revised] = {}
        #: Calls whose result may differ each time: clocks, other libraries, tensor allocation.
        self.opaque_calls: list[Access] = []
        self.clocks: list[Access] = []  # the opaque calls that read the time and act on it
        self.large: list[GuardSource] = []  # state that is slow to compare
        self.has_user_code = False
        self._packages: set[str] = set()  # installed packages that count as user code
        self._seen: dict[Hashable, Any] = {}
        self._escaped: list[tuple[Any, GuardSource]] = []
        self._unknown_reads: dict[str, Access] = {}  # attributes read from values of unknown origin
        self._reflects = False  # set if code may read any attribute of such a value, like `vars`
        self._computed: dict[int, int] = {}  # by id: how many computed attributes led to an object
        self._work: deque[Callable[[], None]] = deque()

    def enter(self, root: Any) -> None:
        """Add a callable that neonish is about to call, or one of its arguments."""
        self._adopt(root)
        self._escape(root, _name_of(root))
        self._finish()

    def has_reached(self, root: Any) -> bool:
        return ("escaped", id(root)) in self._seen

    def watch(self, holder: Revised) -> None:
        """Depend on the layers and tensors that `holder` holds, without following its code."""
        self.watched[id(holder)] = holder
        if isinstance(holder, Configurable):
            self._settings_of(holder, with_code=False)
            self._finish()

    def _finish(self) -> None:
        while self._work:
            self._work.popleft()()

    def _is_new(self, task: str, *objects: Any) -> bool:
        """True the first time `task` is done for these objects.

        They are kept, so that no id is reused.
        """
        identity = (task, *map(id, objects))
        is_new = identity not in self._seen
        self._seen[identity] = objects
        return is_new

    def _guard(
        self,
        owner: Any,
        key: Hashable,
        read: Callable[[], Any],
        source: GuardSource,
        use: str = "read",
    ) -> Any:
        """Guard what `read` gives, and return it."""
        kept = self.written if use == "write" else self.drawn if use == "draw" else self.read
        if (id(owner), key) not in kept:
            kept[id(owner), key] = Guard(read, read(), source)
        return kept[id(owner), key].value

    # Telling user code from library code

    def _adopt(self, called: Any) -> None:
        called = called.func if isinstance(called, partial) else called
        if isinstance(called, (FunctionType, MethodType, Configurable)):
            module = module_of(called)
            if origin_of(module) == "installed" and package_of(module) not in _DETERMINISTIC:
                self._packages.add(package_of(module))

    def _is_user_code(self, thing: Any) -> bool:
        module = module_of(thing)
        return origin_of(module) == "user" or package_of(module) in self._packages

    # Following functions

    def _function(self, function: FunctionType, owner: Any, source: GuardSource) -> None:
        """Follow the paths in a function, whose first argument is `owner`, if that is known."""
        if not self._is_new("function", function, owner):
            return
        if not self._is_user_code(function):
            self._other_function(function, owner, source)
            return
        self.has_user_code = True
        self._guard(function, "__code__", partial(getattr, function, "__code__"), source)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                read = partial(getattr, function, name)
                self._escape(self._guard(function, name, read, source), source)
        code, namespace = function.__code__, function.__globals__
        if not code.co_argcount:  # a decorator's wrapper receives the owner in `*args`
            self._escape(owner, source)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for access in accesses(code, code.co_filename):
            name, use = access.name, "read" if access.steps else access.use
            variable = access._replace(steps=())
            if access.scope == "self" and owner is not MISSING:
                value = owner
            elif access.scope == "module":
                value = sys.modules.get(name, MISSING)
            elif access.scope == "closure":
                read = partial(guards.cell_contents, cells[name])
                value = self._guard(cells[name], "", read, variable, use)
            elif access.scope != "global":
                self._read_from_unknown(access, access.steps)
                continue
            elif name in namespace or name not in vars(builtins):
                read = partial(namespace.get, name, MISSING)
                value = self._guard(namespace, Step(name), read, variable, use)
            else:
                if name in ("next", "open", "input"):
                    self.opaque_calls.append(access)
                continue
            self._follow(value, access)

    def _other_function(self, function: FunctionType, owner: Any, source: GuardSource) -> None:
        """Search a library function only for the overrides and wrapped functions that it calls."""
        for cell in function.__closure__ or ():
            if callable(held := guards.cell_contents(cell)) and not isinstance(held, type):
                self._escape(held, _name_of(held))
        if not is_library(module_of(function)):
            self._note_call(function, source)
        elif owner is not MISSING and self._is_user_code(type(owner)):
            code = function.__code__
            for access in accesses(code, code.co_filename):
                if access.scope == "self" and access.steps:
                    self._override(owner, access.steps[0].key)

    def _override(self, owner: Any, name: str) -> None:
        """Follow an attribute that neonish reads, where the user's class may override it."""
        if name not in _NEVER_TRACED and self._is_new(f"override {name}", owner):
            source = f"{type(owner).__name__}.{name}"
            if any(self._is_user_code(base) and name in vars(base) for base in type(owner).__mro__):
                self._escape(self._attribute(owner, name, source), source)
            else:
                self._methods(owner, name, source)

    def _methods(self, owner: Any, name: str, source: GuardSource) -> None:
        """Follow every definition of a method or a property, since one may call the next."""
        kind = owner if isinstance(owner, type) else type(owner)
        for base in kind.__mro__:
            member, first = vars(base).get(name), MISSING if owner is kind else owner
            if isinstance(member, (staticmethod, classmethod)):
                member, first = member.__func__, kind if type(member) is classmethod else MISSING
            elif isinstance(member, (property, cached_property)):
                member = member.fget if isinstance(member, property) else member.func
            while callable(member):  # through decorators, to the function that has `self`
                if isinstance(member, FunctionType):
                    self._work.append(partial(self._function, member, first, source))
                member = getattr(member, "__wrapped__", None)

    def _note_call(self, function: Any, source: GuardSource) -> None:
        module = module_of(function)
        is_deterministic = package_of(module) in _DETERMINISTIC and "random" not in module
        if isinstance(source, Access) and not is_deterministic and not is_library(module):
            self.opaque_calls.append(source)

    # Following access paths

    def _follow(self, value: Any, access: Access) -> None:
        steps = access.steps
        for done, step in enumerate(steps):
            if value is MISSING or isinstance(value, SCALARS):
                break
            source, is_last = access._replace(steps=steps[: done + 1]), done + 1 == len(steps)
            use = "write" if is_last and access.use == "write" else "read"
            if isinstance(value, np.ndarray) and step.key in _ARRAY_METADATA and not step.is_item:
                self._guard(value, step, partial(getattr, value, step.key), source)
                return
            if isinstance(value, Mapping) and step == Step("get") and steps[-1].is_item:
                continue
            if step.is_item and _can_look_up(value, step.key):
                read = partial(guards.item_of, value, step.key)
                value = self._guard(value, step, read, source, use)
            elif not step.is_item and step.key in _ADDING and _is_standard_collection(value):
                self._guard(value, "contents", guards.contents_reader(value), source, "write")
                return
            elif use == "write" and step.is_item:
                return
            elif step.is_item or isinstance(value, (Tensor, *BUFFERS)):
                self._escape(value, access._replace(steps=steps[:done]))
                break
            else:
                value = self._attribute(value, step.key, source, use)
        else:
            self._use(value, access)
            return
        self._read_from_unknown(access, steps[done:])

    def _use(self, value: Any, access: Access) -> None:
        if access.decides and _is_clock(value):
            self.clocks.append(access)
        if access.use == "len" and isinstance(value, (*COLLECTIONS, *BUFFERS)):
            self._guard(value, "len", partial(len, value), access)
        elif access.use != "write":
            self._escape(value, access)
            if access.use == "reflect" and self._is_user_code(value):  # a class or a module too
                self._stored_attributes(value, access)
            elif access.use == "reflect":
                self._reflected(value, access)

    def _read_from_unknown(self, access: Access, steps: tuple[Step, ...]) -> None:
        """Record the attribute names that a path reads from an object of unknown origin."""
        for step in steps[:-1] if access.use == "write" else steps:
            if not step.is_item and step.key not in self._unknown_reads:
                self._unknown_reads[step.key] = access
                if step.key in _ALLOCATING:
                    self.opaque_calls.append(access)
                if step.key in ("be", "backend"):
                    self._escape(self.backend, access)
                for escaped, _ in self._escaped:
                    self._work.append(partial(self._guard_unknown_read, escaped, step.key))
        if access.use == "reflect" or Step("__dict__") in steps:
            self._reflect_on_all()

    def _reflect_on_all(self) -> None:
        if not self._reflects:
            self._reflects = True
            self._work.extend(partial(self._reflected, *pair) for pair in self._escaped)

    def _guard_unknown_read(self, owner: Any, name: str) -> None:
        stored = stored_attribute(owner, name)
        if stored is MISSING and not computes_attributes(owner):
            return
        value = self._attribute(owner, name, self._unknown_reads[name])
        if value is not stored and not isinstance(stored, (FunctionType, MemberDescriptorType)):
            depth = self._computed.setdefault(id(value), self._computed.get(id(owner), 0) + 1)
            self._is_new("computed", value)
            if depth > _COMPUTED_DEPTH:
                return
        self._escape(value, self._unknown_reads[name])

    def _reflected(self, owner: Any, source: GuardSource) -> None:
        if self._is_user_code(type(owner)) or isinstance(owner, (SimpleNamespace, Namespace)):
            self._stored_attributes(owner, source)

    def _stored_attributes(self, owner: Any, source: GuardSource) -> None:
        slots = (name for base in type(owner).__mro__ for name in getattr(base, "__slots__", ()))
        for name in (*getattr(owner, "__dict__", ()), *slots):
            if not name.startswith("__") and name not in getattr(owner, "live_attributes", ()):
                self._escape(self._attribute(owner, name, source), source)

    def _attribute(self, owner: Any, name: str, source: GuardSource, use: str = "read") -> Any:
        """Guard an attribute and return its value, or MISSING if it cannot be read statically."""
        if isinstance(owner, ModuleType) and not self._is_user_code(owner):
            return getattr(owner, name, MISSING)
        if owner is self.backend and name in _ALLOCATING and isinstance(source, Access):
            self.opaque_calls.append(source)
        kind = owner if isinstance(owner, type) else type(owner)
        member = stored_attribute(owner, name)
        if isinstance(member, (property, cached_property)) and self._is_user_code(kind):
            self._methods(owner, name, source)
            if isinstance(member, cached_property):
                read = partial(vars(owner).get, name, MISSING)
                return self._guard(owner, Step(name), read, source, use)
            if self._is_user_code(member.fget):
                return MISSING
        read = partial(getattr, owner, name, MISSING)
        try:
            value = read()
            is_stable = guards.same(value, read())
        except Exception:  # the traced function would raise too, so it never takes this path
            return MISSING
        if isinstance(value, (MethodType, BuiltinMethodType)) and value.__self__ is owner:
            if not self._is_user_code(value):
                return value
            self._methods(owner, name, source)
            if isinstance(member, FunctionType) and name in library_names(kind):
                # One guard for all layers of a class, since each reports an assignment itself.
                self._guard(kind, Step(name), partial(getattr, kind, name, MISSING), source)
                return value
        # A property of neonish, such as `layer.be`, may depend on where it is read from.
        is_computed = hasattr(member, "__get__") and is_library(module_of(_getter(member)))
        if is_stable and (not is_computed or isinstance(value, SCALARS)):
            return self._guard(owner, Step(name), read, source, use)
        return value

    # Following escaped objects

    def _escape(self, value: Any, source: GuardSource) -> None:
        if value is MISSING or isinstance(value, _INERT):
            return
        if self._is_new("escaped", value):
            self._work.append(partial(self._visit, value, source))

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

    def _track_escaped(self, value: Any, source: GuardSource) -> None:
        """Guard the attributes of `value` that code reads, now or later, from unknown owners."""
        self._escaped.append((value, source))
        for name in self._unknown_reads:
            self._work.append(partial(self._guard_unknown_read, value, name))
        if self._reflects:
            self._reflected(value, source)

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
            if isinstance(value, _INERT) or name in holder.live_attributes:
                continue
            if name in known:
                if name[0] != "_":
                    self._setting(value, f"{_name_of(holder)}.{name}", with_code)
            elif not with_code and isinstance(value, (list, dict)):
                self._guard(value, "parts", partial(parts_in, value), f"{_name_of(holder)}.{name}")

    def _setting(self, value: Any, source: str, with_code: bool) -> None:
        if isinstance(value, Configurable):
            if with_code and callable(value):
                self._escape(value, source)
        elif isinstance(value, COLLECTIONS):
            if self._is_new("setting", value, with_code):
                for item in self._contents(value, source):
                    if not isinstance(item, _INERT):
                        self._setting(item, source, with_code)
        elif isinstance(value, BUFFERS) or (with_code and callable(value)):
            self._adopt(value)
            self._escape(value, source)


def _can_look_up(container: Any, key: Any) -> bool:
    is_sequence = isinstance(container, (list, tuple, deque)) and type(key) is int
    return (is_sequence or isinstance(container, Mapping)) and _is_standard_collection(container)


def _is_standard_collection(value: Any) -> bool:
    """True for the standard library's collections. A subclass may redefine their methods."""
    return isinstance(value, COLLECTIONS) and origin_of(module_of(value)) == "standard"


def _is_clock(value: Any) -> bool:
    if not isinstance(value, BuiltinMethodType):
        return False
    owner, name = value.__self__, value.__name__
    if isinstance(owner, type) and issubclass(owner, date):
        return name in ("now", "utcnow", "today")
    return owner is time and name != "sleep"


def _getter(descriptor: Any) -> Any:
    return getattr(descriptor, "fget", descriptor)


def _name_of(thing: Any) -> str:
    if isinstance(thing, Configurable):
        return vars(thing).get("name") or type(thing).__name__
    return thing.__name__ if isinstance(thing, (FunctionType, MethodType)) else "an argument"
