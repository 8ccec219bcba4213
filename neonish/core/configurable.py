"""The base class of layers, costs and optimizers, which their constructor arguments describe."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, ClassVar

from neonish.core.context import context, current_backend, find_backend
from neonish.core.guards import MISSING, same
from neonish.core.introspection import is_library, library_names
from neonish.core.revision import Revised
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.backends.base import Backend


class _CurrentBackend:
    """A property that can also be read on the class, as in neon's `NervanaObject.be`."""

    def __get__(self, instance: object, owner: type) -> Backend | None:
        return find_backend() if instance is None else current_backend()


class Configurable(Revised):
    """Records its constructor's arguments, and invalidates traces when a setting changes."""

    #: Attributes that no trace bakes in, so changing them causes no new trace.
    live_attributes: ClassVar[frozenset[str]] = frozenset()
    be: Any = _CurrentBackend()
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._arguments = args, kwargs
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.live_attributes:
            old = vars(self).get(name, MISSING)
            if self._is_setting(name, old, value) and not same(old, value):
                self.revise(name)
        super().__setattr__(name, value)

    def _is_setting(self, name: str, *values: Any) -> bool:
        """True if neonish's own code reads the attribute. Guards cover what user code reads."""
        if name in library_names(type(self)):
            return not name.startswith("_")
        # built-in classes name some tensors at run time.
        is_builtin = is_library(type(self).__module__)
        return any(
            parts_in(value) or (is_builtin and isinstance(value, Tensor)) for value in values
        )

    def config(self) -> dict[str, Any]:
        """The constructor arguments that reproduce this object with its current settings.

        An attribute with an argument's name supplies that argument's value, unless it is a tensor.
        """
        args, kwargs = self._arguments
        signature = inspect.signature(type(self).__init__)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        config: dict[str, Any] = {}
        for name, given in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                config.update(given)
            elif kind is not inspect.Parameter.VAR_POSITIONAL or given:
                current = vars(self).get(name, given)
                config[name] = given if isinstance(current, Tensor) else current
        return config

    def watch(self) -> None:
        """Tell the open trace, if there is one, that this object is about to be called."""
        if context.trace:
            context.trace.enter(self)

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self).__init__).parameters
        shown = (
            f"{name}={value!r}"
            for name, value in self.config().items()
            if name not in defaults or repr(value) != repr(defaults[name].default)
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def parts_in(value: Any) -> tuple[Any, ...]:
    """The layers and parameters in a collection.

    One that starts with a number or a string is skipped.
    """
    if isinstance(value, Configurable) or (isinstance(value, Tensor) and value.grad_mode):
        return (value,)
    if not isinstance(value, (list, tuple, dict)):
        return ()
    items = value.values() if isinstance(value, dict) else value
    if isinstance(next(iter(items), None), (float, int, str)):
        return ()
    return tuple(part for item in items for part in parts_in(item))
