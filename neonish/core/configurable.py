"""The base of layers, costs, optimizers and the like: objects that their arguments describe."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, ClassVar

from neonish.core.context import context, current_backend, find_backend
from neonish.core.revision import Revised
from neonish.core.tensor import Tensor

if TYPE_CHECKING:
    from neonish.backends.base import Backend

_UNSET = object()


class _CurrentBackend:
    """A property that can also be read on the class, as in neon's `NervanaObject.be`."""

    def __get__(self, instance: object, owner: type) -> Backend | None:
        return find_backend() if instance is None else current_backend()


class Configurable(Revised):
    """Remembers its constructor's arguments, and notices when a public attribute is changed."""

    #: Attributes that no trace bakes in, so that changing them costs nothing.
    live_attributes: ClassVar[frozenset[str]] = frozenset()
    be: Any = _CurrentBackend()
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._arguments = args, kwargs
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name not in self.live_attributes:
            old = vars(self).get(name, _UNSET)
            same = old is value or (
                type(old) is type(value) and isinstance(old, (int, float, str)) and old == value
            )
            if not same:
                self.revise()
        super().__setattr__(name, value)

    def config(self) -> dict[str, Any]:
        """Arguments that make an object like this one, as it is now.

        An attribute with an argument's name stands for that argument, unless it is a tensor.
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
        """Tell the open trace, if there is one, that it depends on this object's attributes."""
        if context.trace:
            context.trace.watch(self)

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self).__init__).parameters
        shown = (
            f"{name}={value!r}"
            for name, value in self.config().items()
            if name not in defaults or repr(value) != repr(defaults[name].default)
        )
        return f"{type(self).__name__}({', '.join(shown)})"
