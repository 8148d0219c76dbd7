"""A checked chat message, and the forms in which templates take one."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autodeploy.core.images import PART_TYPES

Json = dict[str, Any]

THINKING_PART = "thinking part"


class Form(NamedTuple):
    content: str  # "given", "string" or "parts".
    arguments: type  # dict or str.
    no_content: str | None


def _checked_parts(content: Any) -> list[Json]:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple) or not all(
        isinstance(part, Mapping) and part.get("type") in ("text", *PART_TYPES) for part in parts
    ):
        raise ValueError(f"a message's 'content' must be text, or a list of text and image parts; got {content!r:.200}")
    if not all(isinstance(part.get("text"), str) for part in parts if part["type"] == "text"):
        raise ValueError("messages must have a string as the text of each text part")
    return list(map(dict, parts))


def _checked_calls(calls: Any) -> list[Json]:
    if not isinstance(calls, list | tuple) or not all(
        isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping) for call in calls
    ):
        raise ValueError(f"a message's 'tool_calls' must be a list of objects with a 'function'; got {calls!r:.200}")
    return list(map(dict, calls))


def _with_function(call: Json, change: Callable[[Json], Json]) -> Json:
    return call | {"function": change(dict(call["function"]))} if "function" in call else change(call)


def _with_arguments_as(kind: type, function: Json) -> Json:
    """A model may have written arguments that are not JSON, and those stay text."""
    arguments = function.get("arguments")
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if kind is dict and isinstance(arguments, str):
            return function | {"arguments": json.loads(arguments or "{}")}
        if kind is str and isinstance(arguments, Mapping):
            return function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    return function


class Message(NamedTuple):
    fields: Json
    parts: list[Json]
    calls: list[Json]
    thinking_part: str = ""  # Reasoning, for a template that takes it among the content's parts.

    @classmethod
    def checked(cls, given: Any) -> "Message":
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise ValueError(f"each message must be a dict with a 'role' and a 'content'; got {given!r:.200}")
        calls = _checked_calls(given.get("tool_calls") or [])
        if given.get("content") is None and (calls or given["role"] in ("assistant", "tool")):
            return cls(dict(given) if calls else {**given, "content": ""}, [], calls)
        return cls(dict(given), _checked_parts(given.get("content")), calls)

    @classmethod
    def of(cls, role: str, text: str) -> "Message":
        return cls.checked({"role": role, "content": text})

    @property
    def role(self) -> str:
        return self.fields["role"]

    @property
    def text(self) -> str:
        return "\n".join(part["text"] for part in self.parts if part["type"] == "text")

    @property
    def functions(self) -> list[Json]:
        """Each call's name and arguments, the latter as an object unless they are not JSON."""
        return [_with_arguments_as(dict, dict(call.get("function", call))) for call in self.calls]

    def with_functions(self, functions: list[Json]) -> "Message":
        pairs = zip(self.calls, functions, strict=True)
        return self._replace(calls=[call | ({"function": own} if "function" in call else own) for call, own in pairs])

    def with_fields(self, **fields: Any) -> "Message":
        return self._replace(fields=self.fields | fields)

    def without_fields(self, *names: str) -> "Message":
        return self._replace(fields={name: value for name, value in self.fields.items() if name not in names})

    def with_parts(self, parts: list[Json]) -> "Message":
        return self._replace(fields=self.fields | {"content": ""}, parts=parts)

    def followed_by(self, other: "Message", separator: str = "\n\n") -> "Message":
        """One message with the content and the calls of both."""
        parts = self.parts + other.parts
        if self.parts and other.parts and self.parts[-1]["type"] == other.parts[0]["type"] == "text":
            joined = separator.join(filter(None, (self.parts[-1]["text"], other.parts[0]["text"])))
            parts = [*self.parts[:-1], {"type": "text", "text": joined}, *other.parts[1:]]
        joint = Message(other.fields | self.fields, parts, self.calls + other.calls, self.thinking_part)
        return joint.with_parts(parts)

    @property
    def num_characters(self) -> int:
        return sum(len(part["text"]) for part in self.parts if part["type"] == "text")

    def marked(self, index: int) -> "Message":
        """The same message, with a marker in place of each text that is not empty, and of each call."""
        parts = [part | {"text": f"mark{index}text"} if part.get("text") else part for part in self.parts]
        marker = {"name": f"mark{index}call", "arguments": {"markkey": f"mark{index}call"}}
        calls = [_with_function(call, lambda function: function | marker) for call in self.calls]
        return self._replace(parts=parts, calls=calls)

    def in_form(self, form: Form) -> Json:
        message = dict(self.fields)
        texts = [part["text"] if part["type"] == "text" else None for part in self.parts]
        is_string = form.content == "string" or (form.content == "given" and isinstance(message.get("content"), str))
        if self.thinking_part:
            thinking = {"type": "thinking", "thinking": self.thinking_part}
            message["content"] = [thinking, *(part for part in self.parts if part["type"] == "text")]
        elif message.get("content") is None:
            message["content"] = form.no_content
        elif is_string and None not in texts:
            message["content"] = "\n".join(map(str, texts))
        else:
            message["content"] = [
                {"type": "image"} if text is None else {"type": "text", "text": text} for text in texts
            ]
        if self.calls:
            message["tool_calls"] = [
                _with_function(call, lambda function: _with_arguments_as(form.arguments, function))
                for call in self.calls
            ]
        return message
