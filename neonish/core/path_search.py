"""Follow the access paths in the user's code through the live objects, with a guard on each step.

This is the half of the search for a trace's dependencies that reads code. `dependencies` has the
other half, and explains the whole.
"""

from __future__ import annotations

import builtins
import sys
import time
from abc import ABC, abstractmethod
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from datetime import date
from functools import cached_property, partial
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
from neonish.core.configurable import Configurable
from neonish.core.guards import BUFFERS, COLLECTIONS, MISSING, SCALARS, Guard
from neonish.core.introspection import (
    computes_attributes,
    is_library,
    library_names,
    module_of,
    origin_of,
    package_of,
    stored_attribute,
)
from neonish.core.tensor import Tensor

GuardSource = Access | str

#: Methods that run once, or whose results do not reach a graph.
_NEVER_TRACED = {"build", "__init__", "__new__", "__post_init__", "__init_subclass__", "__del__"}
_NEVER_TRACED |= {"__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__"}
_NEVER_TRACED |= {"__getstate__", "__setstate__", "__getnewargs__", "__reduce__", "__deepcopy__"}
_ADDING = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}
_COMPUTED_DEPTH = 3  # a depth limit: a property such as `Path.parent` yields new objects forever
INERT = (*SCALARS, Tensor)  # not followed; a tensor's contents are an input of the plan
_ARRAY_METADATA = {"shape", "ndim", "size", "dtype"}
#: Packages whose functions give the same result for the same arguments, `numpy.random` aside.
_DETERMINISTIC = {"builtins", "math", "operator", "_operator", "functools", "_functools", "numpy"}
_DETERMINISTIC |= {"itertools", "collections", "contextlib", "copy", "dataclasses", "typing"}
_ALLOCATING = {"array", "empty", "zeros", "ones", "empty_like", "zeros_like", "ones_like"}


class PathSearch(ABC):
    """The guards that were found so far, by location, so that two searches can be compared."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.read: dict[Hashable, Guard] = {}
        self.written: dict[Hashable, Guard] = {}  # locations that code changes without reading them
        self.drawn: dict[Hashable, Guard] = {}  # random generators and iterators
        #: Calls whose result may differ each time: clocks, other libraries, tensor allocation.
        self.opaque_calls: list[Access] = []
        self.clocks: list[Access] = []  # the opaque calls that read the time and act on it
        self.has_user_code = False
        self._packages: set[str] = set()  # installed packages that count as user code
        self._seen: dict[Hashable, Any] = {}
        self._escaped: list[tuple[Any, GuardSource]] = []
        self._unknown_reads: dict[str, Access] = {}  # attributes read from values of unknown origin
        self._reflects = False  # set if code may read any attribute of such a value, like `vars`
        self._computed: dict[int, int] = {}  # by id: how many computed attributes led to an object
        self._work: deque[Callable[[], None]] = deque()

    @abstractmethod
    def _visit(self, value: Any, source: GuardSource) -> None:
        """Guard an object that has escaped."""

    def _escape(self, value: Any, source: GuardSource) -> None:
        if value is MISSING or isinstance(value, INERT):
            return
        if self._is_new("escaped", value):
            self._work.append(partial(self._visit, value, source))

    def _track_escaped(self, value: Any, source: GuardSource) -> None:
        """Guard the attributes of `value` that code reads, now or later, from unknown owners."""
        self._escaped.append((value, source))
        for name in self._unknown_reads:
            self._work.append(partial(self._guard_unknown_read, value, name))
        if self._reflects:
            self._reflected(value, source)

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
                self._escape(held, name_of(held))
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


def name_of(thing: Any) -> str:
    if isinstance(thing, Configurable):
        return vars(thing).get("name") or type(thing).__name__
    return thing.__name__ if isinstance(thing, (FunctionType, MethodType)) else "an argument"
