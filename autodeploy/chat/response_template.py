"""The specs that transformers' response parser runs: written from a `Syntax`, or given, and split for reading."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import regex

from autodeploy.base.errors import summary
from autodeploy.chat.messages import Json
from autodeploy.chat.syntax import NAME, PROBE_ID, CallSyntax, Style, Syntax

_NOWHERE = "(?!)"
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
_NAME_AND_CONTENT = {"function": {"name": "{name}", "arguments": "{content}"}}


def _loose(text: str) -> str:
    """A pattern for the text, with any white space where it has some, and none around it."""
    if found := regex.search(
        rf"(\[[A-Z_]+\])?{PROBE_ID}", text
    ):  # Mistral's models may leave out the id and its marker.
        any_id = rf"(?:{regex.escape(found[1] or '')}[\w.:-]+)?"
        return _loose(text[: found.start()]) + any_id + _loose(text[found.end() :])
    return r"\s*".join(map(regex.escape, text.split()))


def _argument_pattern(calls: CallSyntax) -> str:
    """A value loses only the white space that the template puts around it. It may hold its own closing tag."""
    before = regex.escape(calls.key_close.removeprefix(calls.key_close.rstrip()))
    after = regex.escape(calls.value_close.removesuffix(calls.value_close.lstrip()))
    key = rf"{_loose(calls.key_open)}(?P<key>[^<>\n]+?){_loose(calls.key_close)}"
    following = rf"\s*(?:{_loose(calls.separator + calls.key_open)}|\Z)"
    return rf"{key}(?:{before})?(?P<value>.*?)(?:{after})?{_loose(calls.value_close)}(?={following})"


def _markers(calls: CallSyntax, call_open: str, call_close: str) -> Json:
    """A field for each call, which takes the section's opener or the text between calls with it."""
    leading = "|".join(_loose(text) for text in (calls.section_open, calls.between) if text.strip())
    opener = (rf"(?:(?:{leading})\s*)?" if leading else "") + _loose(call_open)
    next_call = f"(?={_loose(calls.between + call_open)})"
    return {"open_pattern": opener, "close_pattern": _loose(call_close) or next_call}


def _list_field(calls: CallSyntax) -> Json:
    """One field for a list of all the calls."""
    marker = calls.section_open.rstrip().removesuffix("[")
    field = {"open_pattern": _loose(marker) or r"\A\s*(?=\[)"}
    if closer := _loose(calls.section_close.lstrip().removeprefix("]")):
        field["close_pattern"] = closer
    return field


def _calls_field(calls: CallSyntax) -> Json:
    if calls.style is Style.PYTHON:
        return _list_field(calls) | {"content": "python-call-list"}
    if calls.object_keys:
        name, arguments = calls.object_keys
        marker = calls.call_open.rpartition("{")[0]
        if calls.is_list:
            transform = {"function": {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"}}
            return _list_field(calls) | {"content": "json", "transform": transform, "transform_each": True}
        if marker.strip():
            field = _markers(calls, marker, calls.call_close.rpartition("}")[2]) | {"content": "json"}
            transform = {"function": {"name": f"{{content.{name}}}", "arguments": f"{{content.{arguments}}}"}}
            return field if calls.object_keys == ("name", "arguments") else field | {"transform": transform}
        if not calls.section_open.strip():  # Without a marker, it is a call only if it is the whole answer.
            return {"open_pattern": r"\A\s*(?=\{)", "content": "json"}
    field = _markers(calls, calls.call_open, calls.call_close) | {"content": "json", "transform": _NAME_AND_CONTENT}
    field["open_pattern"] += rf"\s*(?P<name>{NAME})\s*{_loose(calls.name_close)}"
    if calls.style is Style.TAGGED:
        field |= {"content": "xml-inline", "content_args": {"tag_pattern": _argument_pattern(calls)}}
    return field


def template_for(syntax: Syntax) -> Json:
    fields: Json = {"content": {}}
    if syntax.reasoning:
        fields["reasoning_content"] = {"open": syntax.reasoning.open, "close": syntax.reasoning.close}
    if syntax.calls:
        fields["tool_calls"] = _calls_field(syntax.calls) | {"repeats": True}
        if (section_close := syntax.calls.section_close.strip()) and not syntax.calls.is_list:
            fields["content"] = {"close": section_close}
    return {"start_anchor_pattern": _NOWHERE, "fields": fields}


def check_template(spec: Any) -> None:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        json.dumps(spec)
        calls = load_response_template(spec).fields.get("tool_calls")
    except (ValueError, TypeError) as error:
        raise ValueError(f"response_template is not a spec for transformers' parser: {summary(error)}") from error
    if calls and calls.open_re is None:
        raise ValueError("response_template must give its tool_calls an open or an open_pattern")


def _pattern(field: Json, side: str) -> str | None:
    if (literals := field.get(side)) is None:
        return field.get(f"{side}_pattern")
    listed = [literals] if isinstance(literals, str) else literals
    return "|".join(map(regex.escape, sorted(listed, key=len, reverse=True)))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def is_reasoning(field: str) -> bool:
    return field in _REASONING_FIELDS


@dataclass(frozen=True)
class ResponseTemplate:
    """A spec is run in two stages. The first only finds regions, so it cannot fail. The second reads a call.

    `derived_from` is set if the spec was written here, and its calls may then be held to that syntax.
    """

    spec: Json
    derived_from: CallSyntax | None = None

    @property
    def calls(self) -> Json | None:
        return self.spec["fields"].get("tool_calls")

    @property
    def marker_text(self) -> str:
        """A text in which all its markers occur."""
        quote = self.derived_from.quote if self.derived_from else ""
        return "\n".join([*_strings(self.spec["fields"]), quote]).replace("\\", "")

    @property
    def has_regions(self) -> bool:
        """Whether an answer without calls can be more than its content."""
        return any(_pattern(field, "open") for name, field in self.spec["fields"].items() if name != "tool_calls")

    def open_reasoning(self, prompt: str) -> str:
        """The end of a prompt that has just opened the reasoning, or else nothing."""
        openers = (_pattern(field, "open") for name, field in self.spec["fields"].items() if is_reasoning(name))
        found = (regex.search(rf"(?:{opener})\s*\Z", prompt[-200:]) for opener in openers if opener)
        return next((match[0] for match in found if match), "")

    def answer_so_far(self, prompt: str, last_message: str) -> str:
        """What the parser must have seen, to go on with the last message."""
        anchors = list(regex.finditer(_pattern(self.spec, "start_anchor"), prompt))
        return prompt[anchors[-1].end() :] if anchors else last_message

    def for_regions(self, *, with_calls: bool) -> Json:
        """The first stage. Its value for a call is the call's opener, body and closer."""
        fields = {}
        for name, field in self.spec["fields"].items():
            opener, closer = _pattern(field, "open"), _pattern(field, "close")
            delimiters = {key: field[key] for key in ("open", "open_pattern", "close", "close_pattern") if key in field}
            transform: Any = "{content}"
            if name == "tool_calls":
                delimiters = {"open_pattern": f"(?P<opener>{opener})(?P<closer>)"}
                delimiters |= {"close_pattern": f"(?P<closer>{closer})"} if closer else {}
                transform = ["{opener}", "{content}", "{closer}"]
            elif is_reasoning(name) and opener and not field.get("repeats"):  # Later on, its marker is only text.
                delimiters.pop("open", None)
                delimiters["open_pattern"] = rf"\A\s*(?:{opener})"
            if with_calls or name != "tool_calls":
                fields[name] = delimiters | {"content_args": {"strip": False}, "transform": transform}
        return {"start_anchor_pattern": _NOWHERE, "fields": fields or {"content": {}}}

    def for_one_call(self) -> Json:
        """The second stage, for which a call ends where its text does."""
        assert self.calls
        field = {key: value for key, value in self.calls.items() if key not in ("close", "close_pattern", "join")}
        if closer := _pattern(self.calls, "close"):
            field["close_pattern"] = rf"(?:{closer})\Z"
        return {"start_anchor_pattern": _NOWHERE, "fields": {"tool_calls": field | {"repeats": True}}}
