"""Reads what follows a call's opener in a known syntax: one call, or a list of them."""

import contextlib
import json
from dataclasses import dataclass, field

import regex

from autodeploy.chat.calls.casting import Expected
from autodeploy.chat.calls.cursor import END, SPELLED, Cursor, Pattern, Reading
from autodeploy.chat.calls.literals import LiteralReader, Members, Output, StringEnd, alternatives, whole_literal
from autodeploy.chat.calls.tags import TagReader
from autodeploy.chat.syntax import CallSyntax, Style
from autodeploy.chat.tools import Tools

LONG_ARGUMENTS = 256
"""A call whose arguments have more characters is shown as it comes. A shorter one waits until it is whole."""

_PYTHON_KEY = r"""[^\s=,()'"]+"""


@dataclass
class ScannedCall:
    start: int  # In the cursor's text.
    name: str = ""  # It is set only to that of a tool which may be called.
    arguments: Output = field(default_factory=Output)


class CallScanner:
    """`opener` and `closer` are the patterns of a call's two ends. `calls` grows as `read` goes on."""

    def __init__(self, cursor: Cursor, syntax: CallSyntax, tools: Tools, opener: str, closer: str) -> None:
        self._cursor = cursor
        self._syntax = syntax
        self._tools = {tool.name: tool for tool in tools.allowed}
        self._is_forced = tools.is_forced
        self._opener = opener
        self._closer = closer
        self._literals = LiteralReader(cursor, syntax.style, syntax.quote)
        self.calls: list[ScannedCall] = []

    def read(self, name: str | None) -> Reading[None]:
        """`name` is the one in the opener, if that has any. It raises a `ValueError` for anything malformed."""
        if name is not None:
            yield from self._named(self._begin(), name)
        elif self._syntax.style is Style.PYTHON:
            yield from self._python_calls()
        else:
            yield from self._objects()
        if not self.calls:
            raise ValueError("the list of calls is empty")
        yield from self._close()

    def _drop_repeated_keys(self, call: ScannedCall) -> None:
        """Long arguments may have been shown already, so they stay as they are."""
        if self._literals.has_repeated_key and len(call.arguments.text) <= LONG_ARGUMENTS:
            with contextlib.suppress(ValueError, RecursionError):
                call.arguments.text = json.dumps(json.loads(call.arguments.text), ensure_ascii=False, allow_nan=False)

    def _begin(self) -> ScannedCall:
        self.calls.append(ScannedCall(self._cursor.at))
        return self.calls[-1]

    def _name(self, call: ScannedCall, name: object) -> None:
        if not (isinstance(name, str) and name in self._tools and call.name in ("", name)):
            raise ValueError("it calls a tool that was not offered")
        call.name = name

    def _close(self) -> Reading[None]:
        """Arguments that show their own end may go without the closer, if the model ends its answer there."""
        cursor = self._cursor
        if self._syntax.is_bare and (yield from cursor.skip_space()) != END:
            raise ValueError("text follows a call that has no marker")
        if not self._closer:
            return
        yield from cursor.skip_space()
        if not (yield from cursor.match(regex.compile(self._closer))):
            rest = cursor.text[cursor.at :]
            is_cut_short = rest.endswith(END) and regex.fullmatch(self._closer, rest[:-1], partial=True)
            if not is_cut_short or self._syntax.style is Style.TAGGED:
                raise ValueError("the call is not closed")
            cursor.at = len(cursor.text) - 1

    def _named(self, call: ScannedCall, name: str) -> Reading[None]:
        self._name(call, name)
        tool = self._tools[name]
        if self._syntax.style is Style.TAGGED:
            is_held = self._is_forced or tool.is_strict
            expected = Expected(tool.parameters)
            tags = TagReader(
                self._cursor, call.arguments, self._syntax, expected, self._opener, self._closer, is_held=is_held
            )
            yield from self._cursor.skip_space()
            yield from tags.arguments()
        else:
            yield from self._arguments(call)

    def _arguments(self, call: ScannedCall) -> Reading[None]:
        """An object, or a string that holds one."""
        if (yield from self._cursor.skip_space()) == "{":
            yield from self._literals.value(call.arguments.write)
            return self._drop_repeated_keys(call)
        text = json.loads((yield from self._literals.whole_value()))
        inner = whole_literal(text, Style.JSON) if isinstance(text, str) else None
        if not (inner and inner.startswith("{")):
            raise ValueError("its arguments are not an object")
        call.arguments.write(inner)

    def _objects(self) -> Reading[None]:
        """A list of JSON objects, or some that follow each other."""
        cursor = self._cursor
        yield from cursor.skip_space()
        if (yield from cursor.accept("[")):
            while (yield from self._literals.has_member("]", is_first=not self.calls)):
                yield from self._object(self._begin())
            return
        yield from self._object(self._begin())
        while self._closer and (yield from cursor.skip_space()) == "{":
            yield from self._object(self._begin())

    def _object(self, call: ScannedCall) -> Reading[None]:
        name_key, arguments_key = self._syntax.object_keys or ("name", "arguments")
        yield from self._cursor.expect("{")
        keys: list[str] = []
        while (yield from self._literals.has_member("}", is_first=not keys)):
            keys.append(key := (yield from self._literals.key()))
            is_object = (yield from self._cursor.skip_space()) == "{"
            if is_object and key in self._tools and not (self._syntax.object_keys or call.name):
                yield from self._named(call, key)
            elif is_object and key == "function" and not call.name:
                yield from self._object(call)
            elif key in (arguments_key, "arguments", "parameters"):
                if call.arguments.text:
                    raise ValueError("its arguments are given twice")
                yield from self._arguments(call)
            elif key in (name_key, "name"):
                self._name(call, json.loads((yield from self._literals.whole_value())))
            else:
                yield from self._literals.whole_value()
        if not (call.name and (call.arguments.text or set(keys) <= {name_key, "name", "type", "id"})):
            raise ValueError("it lacks its name or its arguments")
        call.arguments.text = call.arguments.text or "{}"

    def _python_calls(self) -> Reading[None]:
        cursor = self._cursor
        named = rf"({alternatives(self._tools)})\s*\("
        yield from cursor.expect("[")
        while (yield from self._literals.has_member("]", is_first=not self.calls)):
            call = self._begin()
            if (yield from cursor.peek()) == "{":  # These models write JSON if their system message asks for it.
                yield from self._object(call)
                continue
            found = yield from cursor.match(regex.compile(named))
            self._name(call, found and found[1])
            yield from self._python_arguments(call, named)

    def _going_on(self, key: str, next_call: str) -> Pattern:
        """Looks ahead, after an argument, for the next key, the next call or the end of the list."""
        last = rf"\]\s*+(?:{self._closer or END}|{END})"
        after_call = rf"\)\s*+(?:,\s*+(?:{next_call})|,?\s*+{last})"
        return regex.compile(rf"(?=\s*+(?:,\s*+(?:{key})\s*+=|,?\s*+{after_call}))")

    def _python_arguments(self, call: ScannedCall, named: str) -> Reading[None]:
        """A string with bare quotes is often code, so only the tools' own names and keys are taken to follow one."""
        keys = Expected(self._tools[call.name].parameters).keys
        declared = alternatives(keys)
        heads = [regex.compile(rf"({key})\s*=") for key in (declared, _PYTHON_KEY)]
        after_string = StringEnd(
            of_escaped=self._going_on(f"{declared}|{_PYTHON_KEY}", rf"{named}|[\w.-]+\("),
            of_unescaped=self._going_on(declared if keys else _PYTHON_KEY, named),
        )
        members = Members(call.arguments.write)
        call.arguments.write("{")
        while (yield from self._literals.has_member(")", is_first=not members.count)):
            if not (head := (yield from self._cursor.match(heads[0])) or (yield from self._cursor.match(heads[1]))):
                raise ValueError("an argument has no name")
            members.add(head[1].replace(SPELLED, ""))
            yield from self._literals.value(call.arguments.write, after_string)
        self._literals.has_repeated_key |= members.has_repeated_key
        call.arguments.write("}")
        self._drop_repeated_keys(call)
