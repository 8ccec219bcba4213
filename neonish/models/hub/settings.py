"""Reading a config.json: each value is checked, and one that is not honoured is refused by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from neonish.transforms import Explin, Identity, Logistic, Rectlin, Rectlinclip, SiLU, Tanh
from neonish.transforms.gelu import GELU

#: By their names in timm and in transformers.
ACTIVATIONS: dict[str, Callable[[], Any]] = {
    "relu": Rectlin,
    "relu6": partial(Rectlinclip, xcut=6),
    "leaky_relu": partial(Rectlin, 0.01),
    "gelu": GELU,
    "sigmoid": Logistic,
    "tanh": Tanh,
    "identity": Identity,
    **dict.fromkeys(("elu", "celu"), Explin),
    **dict.fromkeys(("silu", "swish"), SiLU),
    **dict.fromkeys(
        ("gelu_tanh", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(GELU, "tanh")
    ),
}


def refuse_unsupported(
    name: str,
    settings: Mapping[str, Any],
    choices: Mapping[str, Sequence[Any]],
    caller: str = "pretrained",
) -> None:
    """Raise unless each of the `settings` has one of its `choices`."""
    if unusual := [f"{k}={v!r}" for k, v in settings.items() if v not in choices.get(k, ())]:
        raise ValueError(f"{name} has {', '.join(unusual)}, which {caller}() does not support")


class Settings:
    """A config's values. `aliases` leads from the usual keys to those of the config's family."""

    def __init__(
        self, name: str, values: Mapping[str, Any], aliases: Mapping[str, str] | None = None
    ) -> None:
        self.name, self.values, self.aliases = name, values, aliases or {}

    def own_key(self, key: str) -> str:
        return key if key in self.values else self.aliases.get(key, key)

    def __getitem__(self, key: str) -> Any:
        return self.values.get(self.own_key(key))

    def checked(self, key: str, holds: Callable[[Any], bool], wanted: str) -> Any:
        if self.own_key(key) not in self.values:
            raise ValueError(
                f"the config.json of {self.name} lacks the entry {self.own_key(key)!r}"
            )
        if not holds(value := self[key]):
            raise ValueError(
                f"{self.name} has {self.own_key(key)}={value!r}, which is not {wanted}"
            )
        return value

    def size(self, key: str, least: int = 1) -> int:
        wanted = f"a whole number of at least {least}"
        return self.checked(key, lambda n: type(n) is int and least <= n < 2**31, wanted)

    def optional_size(self, key: str) -> int | None:
        return None if self[key] is None else self.size(key)

    def sides(self, key: str) -> tuple[int, int]:
        """A height and a width, which may be given as one number."""
        if not isinstance(sides := self[key], list):
            return self.size(key), self.size(key)
        is_pair = len(sides) == 2 and all(type(n) is int and n > 0 for n in sides)
        height, width = self.checked(key, lambda _: is_pair, "a height and a width")
        return height, width

    def positive(self, key: str) -> float:
        return self.checked(key, lambda x: _is_real(x) and x > 0, "a positive number")

    def rate(self, key: str) -> float:
        """A probability of dropping, which is 0 if the family has no such key."""
        if self[key] is None:
            return 0.0
        return self.checked(key, lambda p: _is_real(p) and 0 <= p < 1, "a probability below 1")

    def flag(self, key: str) -> bool:
        return bool(self.checked(key, lambda on: on in (True, False), "true or false"))

    def token(self, key: str) -> int | None:
        """A row of the embedding, or None."""
        if self[key] is None:
            return None
        rows = self.size("vocab_size")
        wanted = f"one of its {rows} tokens"
        return self.checked(key, lambda i: type(i) is int and -rows <= i < rows, wanted) % rows

    def activation(self, key: str) -> Any:
        own = self.own_key(key)
        refuse_unsupported(self.name, {own: self[key]}, {own: list(ACTIVATIONS)})
        return ACTIVATIONS[self[key]]()


def _is_real(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
