"""Follows an answer from a call's opener to its closer, and says what that stretch holds: calls, or only text."""

import json
from typing import Any, NamedTuple

import regex

from autodeploy.chat.calls.casting import Expected
from autodeploy.chat.calls.cursor import CUT, END, SPELLED, Cursor, Reading
from autodeploy.chat.calls.scanner import CallScanner, ScannedCall
from autodeploy.chat.response_template import ResponseTemplate
from autodeploy.chat.syntax import Style
from autodeploy.chat.tools import Tools
from autodeploy.core.outputs import ToolCall

_SELF_DELIMITING = "json", "python-call-list"
_STRING_END = regex.compile(rf'(?P<escape>\\[^\n{END}{CUT}])|["\n]|(?=[{END}{CUT}])')


class Outcome(NamedTuple):
    calls: list[ToolCall]
    malformed: str  # The text of a call that is cut off or malformed, with any that follow it in the same list.
    rest: str  # What has come after the closer.


class CallRegion:
    """A derived syntax is read here. A given spec is run by transformers once the text is whole.

    `name` is the one that the `opener` holds, if any.
    """

    def __init__(self, template: ResponseTemplate, tools: Tools, opener: str, name: str | None) -> None:
        self._template = template
        self._tools = {tool.name: tool.parameters for tool in tools.allowed}
        self._opener = opener
        self._cursor = Cursor("")
        self._scanned: list[ScannedCall] = []
        self._scanning: Reading[None] | None = None
        self._has_scan_failed = False
        self._keeps_each = False  # Whether the calls of a list are good whatever follows them.
        if syntax := template.call_syntax:
            scanner = CallScanner(self._cursor, syntax, tools, template.call_opener, template.call_closer)
            self._scanned, self._scanning = scanner.calls, scanner.read(name)
            self._keeps_each = template.is_derived and not syntax.is_bare
        self._end_cursor = Cursor("")
        self._finding_end = self._find_end()

    @property
    def is_malformed(self) -> bool:
        """It may be known to be, before its end has come."""
        return self._has_scan_failed and self._template.is_derived

    @property
    def so_far(self) -> list[ToolCall]:
        """All but the last are whole. That may still lack its name."""
        scanned = self._scanned if self._keeps_each else self._scanned[:1]
        return [ToolCall(call.name, call.arguments.text) for call in scanned]

    def feed(self, text: str) -> Outcome | None:
        """`None` while it goes on, which it never does after `END` or `CUT`."""
        whole = self._cursor.text = self._end_cursor.text = self._cursor.text + text
        if self._scan() and self._template.is_derived:
            calls = [ToolCall(call.name, call.arguments.text) for call in self._scanned]
            return Outcome(calls, "", whole[self._cursor.at :])
        if self._template.is_derived and not self.is_malformed:
            return None
        kept = self.so_far[:-1]
        start = self._scanned[-1].start if kept else 0
        self._end_cursor.at = max(self._end_cursor.at, start)
        try:
            next(self._finding_end)
        except StopIteration as found:
            body, closer, rest = found.value
            if not self._template.is_derived and (calls := self._read_by_spec(body, closer, is_cut=rest == CUT)):
                return Outcome(calls, "", rest)
            return Outcome(kept, (body[start:] if kept else self._opener + body) + closer, rest)
        return None

    def _scan(self) -> bool:
        """Whether the scanner has now come to a good end."""
        if scanning := self._scanning:
            self._scanning = None
            try:
                next(scanning)
            except StopIteration:
                return True
            except (ValueError, RecursionError):
                self._has_scan_failed = True
                return False
            self._has_scan_failed = self._cursor.text.endswith((END, CUT))
            self._scanning = None if self._has_scan_failed else scanning
        return False

    def _find_end(self) -> Reading[tuple[str, str, str]]:
        """The body, the first closer outside a JSON string, and the rest."""
        cursor, template = self._end_cursor, self._template
        closer = template.call_closer or (f"(?={template.call_opener})" if template.is_derived else "(?!)")
        quote = '"' if self._has_json_strings else "(?!)"
        pattern = regex.compile(f"(?:{closer})|(?P<quote>{quote})|(?=[{END}{CUT}])", regex.DOTALL)
        while True:
            _, found = yield from cursor.next_stretch(pattern)
            if found and not found["quote"]:
                return cursor.text[: found.start()], found[0], cursor.text[found.end() :]
            is_in_string = found is not None
            while is_in_string:
                _, found = yield from cursor.next_stretch(_STRING_END)
                is_in_string = found is None or bool(found["escape"])

    @property
    def _has_json_strings(self) -> bool:
        if self._template.is_derived and self._template.call_syntax:
            return self._template.call_syntax.style is Style.JSON
        field = self._template.calls or {}
        return field.get("content") == "json" and not field.get("content_args")

    @property
    def _ends_itself(self) -> bool:
        return (self._template.calls or {}).get("content") in _SELF_DELIMITING

    def _read_by_spec(self, body: str, closer: str, *, is_cut: bool) -> list[ToolCall]:
        from transformers.utils.chat_parsing import parse_response

        if not closer and (is_cut or (self._template.call_closer and not self._ends_itself)):
            return []
        try:
            spec = self._template.for_one_call()
            [value] = parse_response(self._opener + body + closer, spec, prefix="")["tool_calls"]
            return list(map(self._call, value if isinstance(value, list) else [value]))
        except (ValueError, KeyError, OverflowError, RecursionError):
            return []

    def _call(self, value: Any) -> ToolCall:
        function = value.get("function", value) if isinstance(value, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("it has no name")
        if function["name"] not in self._tools:
            raise ValueError("it calls a tool that was not offered")
        has_only_a_name = function.keys() <= {"name", "type", "id"}
        arguments = {} if has_only_a_name else function.get("arguments", function.get("parameters"))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are not an object")
        casts_itself = "value_parser_by" in (self._template.calls or {}).get("content_args", {})
        if not (self._ends_itself or casts_itself):
            expected = Expected(self._tools[function["name"]])
            arguments = {
                key: expected.of_property(key).cast(argument) if isinstance(argument, str) else argument
                for key, argument in arguments.items()
            }
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # JSON can spell half a surrogate pair, which no prompt could hold.
        return ToolCall(function["name"], text.replace(SPELLED, ""))
