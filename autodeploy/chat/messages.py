"""A checked chat message, and the forms in which templates take one."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from autodeploy.base.errors import summary
from autodeploy.base.json_structures import broken_limit, whole_object
from autodeploy.chat.images import PART_TYPES

Json = dict[str, Any]

THINKING_PART = "thinking part"
INSTRUCTIONS = "system", "developer"
QUOTES_OTHERS = "quotes_others"
"""The field that marks an assistant's message with others' text, such as a web page, in which nothing is markup."""
_REASONING_FIELDS = "reasoning_content", "reasoning"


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


def _arguments_text(call: Json) -> str:
    arguments = call.get("function", call).get("arguments")
    if isinstance(arguments, str | None):
        return arguments or ""
    try:
        return json.dumps(arguments, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"a past call's 'arguments' are not JSON: {summary(error)}") from error


def _with_arguments_as(kind: type, function: Json) -> Json:
    """A model may have written arguments that no object can hold, and those stay text."""
    arguments = function.get("arguments")
    if arguments is None or (kind is dict and isinstance(arguments, Mapping)):
        return function
    text = _arguments_text(function)
    with contextlib.suppress(ValueError, RecursionError):
        if kind is dict and isinstance(parsed := json.loads(text or "{}", object_pairs_hook=whole_object), dict):
            return function | {"arguments": parsed}
    return function | {"arguments": text}


def _joined(first: Any, second: Any, separator: str = "\n\n") -> str:
    return separator.join(str(text) for text in (first, second) if text)


class Message(NamedTuple):
    fields: Json
    parts: list[Json]
    calls: list[Json]
    thinking_part: str = ""  # Reasoning, for a template that takes it among the content's parts.
    takes_no_text: bool = False  # The template cannot show text beside these calls.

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
    def texts(self) -> list[str]:
        return [part["text"] for part in self.parts if part["type"] == "text"]

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    @property
    def reasoning(self) -> Any:
        return next(filter(None, map(self.fields.get, _REASONING_FIELDS)), None)

    @property
    def functions(self) -> list[Json]:
        """Each call's name and arguments, the latter as an object if they are one."""
        return [_with_arguments_as(dict, dict(call.get("function", call))) for call in self.calls]

    def with_functions(self, functions: list[Json]) -> "Message":
        pairs = zip(self.calls, functions, strict=True)
        calls = [call | ({"function": function} if "function" in call else function) for call, function in pairs]
        return self._replace(calls=calls)

    def with_fields(self, **fields: Any) -> "Message":
        return self._replace(fields=self.fields | fields)

    def without_fields(self, *names: str) -> "Message":
        return self._replace(fields={name: value for name, value in self.fields.items() if name not in names})

    def with_parts(self, parts: list[Json]) -> "Message":
        return self._replace(fields=self.fields | {"content": ""}, parts=parts)

    def with_texts(self, texts: Sequence[str]) -> "Message":
        """With these in its text parts."""
        rest = iter(texts)
        parts = [part | {"text": next(rest)} if part["type"] == "text" else part for part in self.parts]
        return self._replace(parts=parts)

    def with_joined_parts(self, separator: str, joins: Callable[[str, str], bool]) -> "Message":
        """Neighbouring text parts become one, where `joins` says so of their texts."""
        runs: list[list[Json]] = []
        for part in (part for part in self.parts if part["type"] != "text" or part["text"]):
            if runs and runs[-1][-1]["type"] == part["type"] == "text" and joins(runs[-1][-1]["text"], part["text"]):
                runs[-1].append(part)
            else:
                runs.append([part])
        parts = [run[0] | {"text": separator.join(part["text"] for part in run)} if run[1:] else run[0] for run in runs]
        return self._replace(parts=parts or self.parts)

    def followed_by(self, other: "Message", separator: str = "\n\n") -> "Message":
        """One message with the reasoning, the content and the calls of both."""
        parts = self.parts + other.parts
        if self.parts and other.parts and self.parts[-1]["type"] == other.parts[0]["type"] == "text":
            joined = _joined(self.parts[-1]["text"], other.parts[0]["text"], separator)
            parts = [*self.parts[:-1], {"type": "text", "text": joined}, *other.parts[1:]]
        fields = other.fields | self.fields
        if reasoning := _joined(self.reasoning, other.reasoning):
            fields |= {name: reasoning for name in _REASONING_FIELDS if name in fields}
        thinking = _joined(self.thinking_part, other.thinking_part)
        return Message(fields, parts, self.calls + other.calls, thinking, self.takes_no_text).with_parts(parts)

    @property
    def num_characters(self) -> int:
        """Those of its text and of its calls' arguments."""
        return sum(map(len, [*self.texts, *map(_arguments_text, self.calls)]))

    def marked(self, index: int) -> "Message":
        """The same message with a word in place of each text that is not empty, and of each call.

        Only what a template is likeliest to leave out has the index in its word: the last text, or else the calls.
        """
        last = max((at for at, text in enumerate(self.texts) if text), default=None)
        texts = [text and f"mark{index if at == last else ''}text" for at, text in enumerate(self.texts)]
        word = f"mark{'' if self.text.strip() else index}call"
        marker = {"name": word, "arguments": {"markkey": word}}
        calls = [_with_function(call, lambda function: function | marker) for call in self.calls]
        return self.with_texts(texts)._replace(calls=calls)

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


def check_arguments(messages: Sequence[Message]) -> None:
    """Arguments in JSON text are parsed later, so they have the limits that a server's whole body has."""
    texts = [_arguments_text(call).encode(errors="replace") for message in messages for call in message.calls]
    if limit := broken_limit(texts):
        raise ValueError(f"the JSON in past calls' 'arguments' has more than the limit of {limit}")
