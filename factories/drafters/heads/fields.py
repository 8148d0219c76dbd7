"""Typed reading of a config's fields, some of which lie in nested objects."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from autodeploy.base.validation import is_integer

_LARGEST = 2**31

Shapes = Mapping[str, tuple[int, ...]]
"""A checkpoint's keys, without a leading "model.", and their shapes. Empty when there is only a config."""


class Fields:
    """A typed reader of config fields, which looks a name up in each section in turn.

    Null counts as absent, and a default of `...` makes the field required.
    """

    def __init__(self, *sections: Mapping[str, Any]) -> None:
        self._sections = sections

    def get(self, name: str) -> Any:
        return next((section[name] for section in self._sections if section.get(name) is not None), None)

    def integer(self, name: str, default: Any = ..., *, low: int = 1, high: int = _LARGEST) -> Any:
        return self._read(
            name, default, f"an integer from {low} to {high}", lambda x: is_integer(x) and low <= x <= high
        )

    def number(self, name: str, default: Any = ...) -> Any:
        return self._read(name, default, "a positive number", lambda x: type(x) in (int, float) and 0 < x < math.inf)

    def flag(self, name: str, default: Any = False) -> Any:
        return self._read(name, default, "true or false", lambda x: isinstance(x, bool))

    def text(self, name: str, default: Any = ...) -> Any:
        return self._read(name, default, "a string", lambda x: isinstance(x, str))

    def section(self, name: str) -> dict[str, Any]:
        return self._read(name, {}, "an object", lambda x: isinstance(x, dict))

    def items(self, name: str, kind: type) -> list[Any]:
        wanted = f"a list of {kind.__name__}"
        return self._read(name, [], wanted, lambda x: isinstance(x, list) and all(type(item) is kind for item in x))

    def _read(self, name: str, default: Any, wanted: str, fits: Callable[[Any], bool]) -> Any:
        if (value := self.get(name)) is None:
            if default is ...:
                raise ValueError(f"its config has no {name}")
            return default
        if not fits(value):
            raise ValueError(f"{name} in its config must be {wanted}; got {value!r:.80}")
        return value
