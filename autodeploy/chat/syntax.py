"""How a model writes its reasoning and its calls. The parser's spec and the grammar are both made from this."""

import enum
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autodeploy.chat.calls.casting import type_of
from autodeploy.chat.messages import Json

MAX_NAME_LENGTH = 256
_IN_A_NAME = r"""[^\s<>\[\]{}()"]"""
NAME = rf"{_IN_A_NAME}(?: ?{_IN_A_NAME}){{0,{MAX_NAME_LENGTH - 1}}}"
"""The pattern of a tool's name, which must end where any syntax's next marker starts.

Its length is bounded, since prose matches it too, and is held back and searched again for as long as it does.
"""
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
PROBE_ID = "call00000"
"""Stands where a template shows a call's id. A model may write any id there, and a grammar makes it write this one."""
# Noncharacters that stand in a marker for the call's number, for its name once more, and for the argument's key.
INDEX, SAME_NAME, SAME_KEY = "\ufdd3", "\ufdd4", "\ufdd5"
CDATA_OPEN, CDATA_CLOSE = "<![CDATA[", "]]>"


class Reasoning(NamedTuple):
    open: str
    close: str


class ReasoningSpan(NamedTuple):
    """How one answer's reasoning is told from the rest, in values that can go to the engine's process."""

    open: str  # It counts only at the start of the answer, after any white space.
    close: str
    is_open: bool  # The prompt has opened it.
    control_ids: dict[str, int]  # The control tokens in the markers, by their text.
    repeats: bool = False  # It may open again, anywhere in the answer.
    ends_line: bool = False  # The template has a line break before the closer.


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
    typed_key_closes: Mapping[str, str] = field(default_factory=dict)  # By JSON's types, if a tag names its value's.
    has_cdata: bool = False  # A tagged string may stand in XML's CDATA section.
    item_key: str = ""  # If lists and objects are written in tags too, the key of a list's items.
    first_index: int = 0
    quote: str = ""  # Around the strings of braced arguments.
    object_keys: tuple[str, str] | None = None  # Those of the name and the arguments, if a call is one JSON object.
    is_parallel: bool = True
    other_list_marker: str = ""  # One that some models write before a list of calls, in place of the template's.

    @property
    def is_list(self) -> bool:
        return self.section_open.rstrip().endswith("[")

    @property
    def opener(self) -> str:
        """All that comes before the first name."""
        return self.section_open + self.call_open

    @property
    def marker(self) -> str:
        """The start of the opener, by which calls are told from text. It is empty if they have none."""
        found = re.match(TAG, self.opener.lstrip())
        return found[0] if found else re.split(r"[\[{\n]", self.opener.lstrip())[0].strip()

    @property
    def is_bare(self) -> bool:
        """Whether calls are nothing but JSON or Python, and so count only as the whole answer."""
        return not self.marker and bool(self.object_keys or self.is_list)

    @property
    def texts(self) -> list[str]:
        """Those that it writes."""
        written = (value for name, value in vars(self).items() if name != "other_list_marker")
        return [text for text in (*written, *self.typed_key_closes.values()) if isinstance(text, str)]

    def head(self, name: str) -> str:
        """From a call's name to its arguments."""
        return name + self.name_close.replace(SAME_NAME, name)

    def key_close_for(self, type_name: str) -> str:
        return self.typed_key_closes.get(type_name, self.key_close)

    def write(self, functions: Sequence[Json]) -> str:
        """Calls as the model would write them. Each is a `name` and its `arguments`."""
        calls = (
            (self.call_open + self.head(str(function.get("name")))).replace(INDEX, str(index))
            + self._arguments(function.get("arguments") or {})
            + self.call_close.replace(INDEX, str(index))
            for index, function in enumerate(functions, self.first_index)
        )
        return self.section_open + self.between.join(calls) + self.section_close

    def _arguments(self, arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return arguments if isinstance(arguments, str) else _as_json(arguments)
        if self.style is Style.JSON:
            return _as_json(arguments)
        if self.style is Style.BRACED:
            return self.braced(arguments)
        return self.separator.join(self._member(key, value) for key, value in arguments.items())

    def _member(self, key: str, value: Any) -> str:
        head = f"{self.key_open}{key}{self.key_close_for(type_of(value))}"
        return head + self.value(value) + self.value_close.replace(SAME_KEY, key)

    def value(self, value: Any) -> str:
        """One tagged or Python argument."""
        if self.item_key and isinstance(value, dict):
            return self._arguments(value)
        if self.item_key and isinstance(value, list):
            return self.separator.join(self._member(self.item_key, item) for item in value)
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
    """With a `header`, an answer is a row of messages, each of which is reasoning, content or a call:

    reasoning.open ... reasoning.close  preamble_open ... content_close header  CALL ...

    The prompt, or else the model, writes the first header, and `reasoning.close` ends with the next.
    """

    reasoning: Reasoning | None = None
    content_open: str = ""
    content_close: str = ""
    preamble_open: str = ""  # Of content that calls follow, if it is not `content_open`.
    header: str = ""
    calls: CallSyntax | None = None

    @property
    def texts(self) -> list[str]:
        """All its markers."""
        around_content = self.content_open, self.content_close, self.preamble_open, self.header
        return [*(self.reasoning or ()), *around_content, *(self.calls.texts if self.calls else ())]
