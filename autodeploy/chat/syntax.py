"""How a model writes its reasoning and its calls. The parser's spec and the grammar are both made from this."""

import enum
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autodeploy.chat.messages import Json

NAME = r"""[^\s<>\[\]{}()"]+(?: [^\s<>\[\]{}()"]+)*"""
"""The pattern of a tool's name, which must end where any syntax's next marker starts."""
PROBE_ID = "call00000"
"""Stands where a template shows a call's id. A model may write any id there, and a grammar makes it write this one."""


class Reasoning(NamedTuple):
    open: str
    close: str


class Style(enum.Enum):
    """How a call's arguments are written."""

    JSON = '{"city": "Oslo"}'
    TAGGED = "<parameter=city>Oslo</parameter>"
    BRACED = "{city:<quote>Oslo<quote>}"
    PYTHON = '(city="Oslo")'


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """The text around each part of a turn's calls:

        section_open  call_open NAME name_close ARGUMENTS call_close  between  call_open ...  section_close

    Tagged and Python arguments are `key_open KEY key_close VALUE value_close`, with `separator` between them.
    """

    style: Style
    section_open: str = ""
    call_open: str
    name_close: str
    call_close: str
    between: str = ""
    section_close: str = ""
    key_open: str = ""
    key_close: str = ""
    value_close: str = ""
    separator: str = ""
    quote: str = ""  # Around the strings of braced arguments.
    object_keys: tuple[str, str] | None = None  # Those of the name and the arguments, if a call is one JSON object.
    is_parallel: bool = True

    @property
    def is_list(self) -> bool:
        return self.section_open.rstrip().endswith("[")

    @property
    def opener(self) -> str:
        """All that comes before the first name."""
        return self.section_open + self.call_open

    def write(self, functions: Sequence[Json]) -> str:
        """Calls as the model would write them. Each is a `name` and its `arguments`."""
        calls = (
            f"{self.call_open}{function.get('name')}{self.name_close}"
            f"{self._arguments(function.get('arguments') or {})}{self.call_close}"
            for function in functions
        )
        return self.section_open + self.between.join(calls) + self.section_close

    def _arguments(self, arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return arguments if isinstance(arguments, str) else _as_json(arguments)
        if self.style is Style.JSON:
            return _as_json(arguments)
        if self.style is Style.BRACED:
            return self.braced(arguments)
        return self.separator.join(
            f"{self.key_open}{key}{self.key_close}{self.value(value)}{self.value_close}"
            for key, value in arguments.items()
        )

    def value(self, value: Any) -> str:
        """One tagged or Python argument."""
        return value if isinstance(value, str) and self.style is Style.TAGGED else _as_json(value)

    def braced(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.braced(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.braced, value)) + "]"
        return self.quote + value + self.quote if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


@dataclass(frozen=True, kw_only=True)
class Syntax:
    reasoning: Reasoning | None = None
    content_open: str = ""
    calls: CallSyntax | None = None
