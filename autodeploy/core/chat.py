"""Renders a conversation with a chat template, in the form that the template expects, and loses no message.

Templates differ in whether content is a string or a list of parts, and in whether a call's arguments are an object or
JSON text. Given the other form, many drop or garble a message without an error. So each form is first tried with
markers in place of the text, which shows what the template does with every message.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from autodeploy.core.errors import summary
from autodeploy.core.images import PART_TYPES
from autodeploy.core.progress import logger

Json = dict[str, Any]
Template = Callable[[list[Json]], str]

_MARKER = re.compile(r"mark(\d+)(text|call)")
# A list of parts that was printed as it is, and arguments in Python's spelling or as JSON within JSON.
_GARBLED = re.compile(r"""["']text["']: ?["']mark\d+text|'markkey'|\\"markkey""")
_MADE_UP_ROLE = "markrole"


class _Form(NamedTuple):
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

    @classmethod
    def checked(cls, given: Any) -> "Message":
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise ValueError(f"each message must be a dict with a 'role' and a 'content'; got {given!r:.200}")
        calls = _checked_calls(given.get("tool_calls") or [])
        has_only_calls = calls and given.get("content") is None
        return cls(dict(given), [] if has_only_calls else _checked_parts(given.get("content")), calls)

    @property
    def num_characters(self) -> int:
        return sum(len(part["text"]) for part in self.parts if part["type"] == "text")

    def marked(self, index: int) -> "Message":
        """The same message, with a marker in place of each text that is not empty, and of each call."""
        parts = [part | {"text": f"mark{index}text"} if part.get("text") else part for part in self.parts]
        marker = {"name": f"mark{index}call", "arguments": {"markkey": f"mark{index}call"}}
        calls = [_with_function(call, lambda function: function | marker) for call in self.calls]
        return Message(self.fields, parts, calls)

    def in_form(self, form: _Form) -> Json:
        message = dict(self.fields)
        texts = [part["text"] if part["type"] == "text" else None for part in self.parts]
        is_string = form.content == "string" or (form.content == "given" and isinstance(message.get("content"), str))
        if message.get("content") is None:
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


class _Trial(NamedTuple):
    """What a template did with the markers. The least is the best."""

    dropped: list[int]
    num_garbled: int
    form: _Form


def _forms(messages: Sequence[Message], *, prefers_parts: bool) -> list[_Form]:
    contents = ["parts", "given", "string"] if prefers_parts else ["given", "string", "parts"]
    if all(isinstance(message.fields.get("content"), str | None) for message in messages):
        contents.remove("given")
    if not any(message.calls for message in messages):
        return [_Form(content, dict, None) for content in contents]
    return list(itertools.starmap(_Form, itertools.product(contents, (dict, str), (None, ""))))


def _try(template: Template, marked: Sequence[Message], form: _Form) -> _Trial | None:
    """`None` if the template fails."""
    try:
        text = template([message.in_form(form) for message in marked])
    except Exception:
        return None
    shown = {int(index) for index, _ in _MARKER.findall(text)}
    dropped = [
        index
        for index, message in enumerate(marked)
        if (message.num_characters or message.calls) and index not in shown
    ]
    num_nones = text.count("None") if any(message.calls for message in marked) else 0
    return _Trial(dropped, len(_GARBLED.findall(text)) + num_nones, form)


def _best_trial(template: Template, messages: Sequence[Message], forms: list[_Form]) -> _Trial | None:
    marked = [message.marked(index) for index, message in enumerate(messages)]
    trials = []
    for form in forms:
        if trial := _try(template, marked, form):
            trials.append(trial)
            if not trial.dropped and not trial.num_garbled:
                break
    return min(trials, key=lambda trial: (len(trial.dropped), trial.num_garbled), default=None)


def _knows_developer(template: Template, *, prefers_parts: bool) -> bool:
    """Whether the template shows that role, and in another way than any role that it has never heard of."""

    def conversation(role: str) -> list[Message]:
        return [Message.checked({"role": own, "content": "Hi"}).marked(at) for at, own in enumerate((role, "user"))]

    known = conversation("developer")
    trial = _best_trial(template, known, _forms(known, prefers_parts=prefers_parts))
    if trial is None or trial.dropped:
        return False
    try:
        unknown = template([message.in_form(trial.form) for message in conversation(_MADE_UP_ROLE)])
    except Exception:
        return True
    text = template([message.in_form(trial.form) for message in known])
    return text.lower() != unknown.lower().replace(_MADE_UP_ROLE, "developer")


def _refuse_dropping(messages: Sequence[Message], dropped: list[int]) -> None:
    problem = (
        f"the chat template leaves out message {dropped[0]}, whose role is {messages[dropped[0]].fields['role']!r}"
    )
    if any(message.num_characters and index not in dropped for index, message in enumerate(messages)):
        raise ValueError(f"{problem}: change or remove that message, or use another chat template")
    logger.warning("The text of no message is in the prompt: %s.", problem)  # It was not written to show any.


def render(template: Template, messages: Sequence[Message], *, prefers_parts: bool) -> str:
    """A developer's message becomes the system's, unless the template knows that role."""
    has_developer = any(message.fields["role"] == "developer" for message in messages)
    if has_developer and not _knows_developer(template, prefers_parts=prefers_parts):
        messages = [
            message._replace(fields=message.fields | {"role": "system"})
            if message.fields["role"] == "developer"
            else message
            for message in messages
        ]
    forms = _forms(messages, prefers_parts=prefers_parts)
    trial = _best_trial(template, messages, forms)
    try:
        text = template([message.in_form(trial.form if trial else forms[0]) for message in messages])
    except Exception as error:  # Templates raise whatever they like.
        raise ValueError(f"the chat template refused the conversation: {summary(error)}") from error
    if trial and trial.dropped:
        _refuse_dropping(messages, trial.dropped)
    return text
